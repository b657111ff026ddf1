import errno
import os
import stat

import pytest

from exactgrad.errors import FileError
from exactgrad.io.files import check_writable, read_bytes, write_atomically

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes, links and pipes")


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "old.json"
    path.write_bytes(b"old")
    return path


def test_reading_stops_at_the_limit(old):
    assert read_bytes(old, 3, "golden") == b"old"
    with pytest.raises(FileError, match=r"the golden .*old.json is over the limit of 2 bytes"):
        read_bytes(old, 2, "golden")


@posix_only
def test_an_endless_file_is_refused():
    with pytest.raises(FileError, match="over the limit"):
        read_bytes("/dev/zero", 1000)


@pytest.mark.parametrize(("name", "cause"), [("", "folder"), ("no", "no such"), ("\0", "null")])
def test_reading_names_the_cause(tmp_path, name, cause):
    with pytest.raises(FileError, match=f"cannot read the text .*{cause}"):
        read_bytes(tmp_path / name, 10, "text")


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize(
    ("fault", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), FileError)],
)
def test_a_failed_write_leaves_the_old_file_and_no_litter(old, monkeypatch, step, fault, raised):
    def fail(*_):
        raise fault

    monkeypatch.setattr(os, step, fail)
    with pytest.raises(raised):
        write_atomically(old, b"new")
    assert old.read_bytes() == b"old"
    assert list(old.parent.iterdir()) == [old]


@posix_only
def test_writing_follows_links_and_keeps_the_mode(old):
    link = old.with_name("link")
    link.symlink_to(old)
    old.chmod(0o640)
    write_atomically(link, b"new")
    assert link.is_symlink()
    assert old.read_bytes() == b"new"
    assert stat.S_IMODE(old.stat().st_mode) == 0o640


def test_a_new_file_gets_the_usual_mode(old):
    write_atomically(old.with_name("new"), b"new")
    assert old.with_name("new").stat().st_mode == old.stat().st_mode


@posix_only
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, b"new")
        assert reader.read() == b"new"
    assert pipe.is_fifo()


def test_outputs_are_checked_early(old):
    folder = old.parent
    check_writable(folder / "new", keep=[old])
    for path, cause in [
        (folder, "it is a folder"),
        (f"{folder}/new/", "no file name"),
        (folder / "no" / "new", "there is no folder"),
        (f"{folder}/./old.json", "would overwrite"),
    ]:
        with pytest.raises(FileError, match=cause):
            check_writable(path, keep=[old])
    assert list(folder.iterdir()) == [old]
