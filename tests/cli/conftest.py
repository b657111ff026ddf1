import pytest

from exactgrad.backends import threads
from exactgrad.goldens.format import write_golden
from support.goldens import SCRIPT, TEXT, tiny_golden


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working folder, which holds text.txt, its golden g.json, and script.py."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(threads, "_count", threads._count)  # undoes --threads
    (tmp_path / "text.txt").write_bytes(TEXT)
    (tmp_path / "script.py").write_text(SCRIPT)
    write_golden(tiny_golden(), tmp_path / "g.json")
    return tmp_path
