import json
import os
import subprocess
import sys

import pytest

from exactgrad import __version__
from support.goldens import TINY_OPTIONS, assert_refused, exactgrad


def without(modules, *args, **streams):
    """Run the command in a process where these modules cannot be imported."""
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({modules!r}));"
        "from exactgrad_cli.main import main; main()"
    )
    env = {key: value for key, value in os.environ.items() if key != "EXACTGRAD_BACKEND"}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run([sys.executable, "-c", program, *args], env=env, text=True, **streams)


@pytest.mark.parametrize("command", [[], ["verify"], ["train"], ["record"], ["regen"]])
def test_help_needs_no_numpy(command):
    result = without(["numpy"], *command, "--help")
    assert (result.returncode, result.stdout[:6]) == (0, "Usage:"), result.stderr


def test_verify_needs_only_numpy_mpmath_and_click():
    extras = ["rich", "safetensors", "llvmlite", "threadpoolctl"]
    result = without(extras, "verify", "g.json", "--data", "text.txt", "--backend", "all")
    assert (result.returncode, result.stderr) == (0, "")
    assert "numpy: 1 same\nreference: 1 same\nnative: not run, because" in result.stdout
    assert "llvmlite" in result.stdout


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("missing", [[], ["rich"]])
def test_a_terminal_gets_a_progress_bar(missing, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = os.openpty()
    arguments = ["train", "text.txt", *TINY_OPTIONS, "--steps=2", "--sample=0", "--backend=numpy"]
    try:
        assert without(missing, *arguments, stderr=terminal).returncode == 0
        os.write(terminal, b"\0")
        shown = b""
        while not shown.endswith(b"\0"):
            shown += os.read(screen, 1 << 16)
    finally:
        os.close(screen)
        os.close(terminal)
    assert b"2/2" in shown
    assert b"loss 5." in shown


def test_version():
    assert exactgrad("--version").output == f"exactgrad {__version__} (numerics 2)\n"


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["prove-it"], "No such command"),
        (["verify", "--bogus"], "--bogus"),
        (["train"], "TEXT"),
        (["train", "text.txt", "--steps", "many"], "--steps"),
        (["verify", "--threads", "0"], "from 1 to"),
        (["verify", "a\x1b[2J\nb"], r"a\x1b[2J\nb"),
    ],
)
def test_misuse_gets_one_line(args, cause):
    assert_refused(exactgrad(*args), cause)


def test_an_error_is_also_reported_as_json():
    report = json.loads(exactgrad("verify", "none.json", "--json").stdout)
    assert report["status"] == "error"
    assert "none.json" in report["error"]


@pytest.mark.parametrize(
    ("fault", "status"), [(KeyboardInterrupt, 130), (MemoryError, 2), (ZeroDivisionError, 2)]
)
def test_no_failure_passes_for_a_verdict(monkeypatch, fault, status):
    def fail(*_):
        raise fault

    monkeypatch.setattr("exactgrad.verify.load_targets", fail)
    assert exactgrad("verify").exit_code == status
