"""One platform's folder: the Python and the wheels installed for it, and the log of what ran."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
COMMAND_SECONDS = 1200
# numpy's own sqrt and maximum are wrong on armhf, and i386 rounds exp's float64 estimate twice.
PROOFS = ("sqrt", "exp", "maximum")
# All that a guest can import, apart from numpy and the wheels installed for it.
_COPIED = ("exactgrad", "exactgrad_cli", "exactgrad_golden", "mpmath", "click")
_MANYLINUX = ("manylinux2014", "manylinux_2_27", "manylinux_2_28")
_NOT_INHERITED = ("EXACTGRAD_", "NPY_", "QEMU_", "PYTHON")

Command = Sequence[str | Path]


class Failure(Exception):
    """This platform did not pass; the others go on."""


def require(*tools: str) -> None:
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        raise Failure(f"{' and '.join(missing)} must be on the PATH")


class Workspace:
    def __init__(self, folder: Path) -> None:
        # Afresh every time, so that the newest wheels are the newest and each kernel is compiled.
        shutil.rmtree(folder, ignore_errors=True)
        self.folder, self.log = folder, folder / "log.txt"
        self.facts: dict[str, str] = {}
        self.passed: list[str] = []
        self._wheels, self.source = folder / "wheels", folder / "source"
        self.path = os.pathsep.join(map(str, (self._wheels, self.source)))
        for name in _COPIED:
            package, caches = import_module(name).__path__[0], shutil.ignore_patterns("__pycache__")
            shutil.copytree(package, self.source / name, ignore=caches)
        self.log.touch()

    def run(self, command: Command, **variables: str) -> str:
        """Returns what the command printed, which also goes to the log."""
        environment = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
        environment |= {"EXACTGRAD_CACHE_DIR": str(self.folder / "kernels"), **variables}
        with self.log.open("ab", buffering=0) as log:
            log.write(f"$ {shlex.join(map(str, command))}\n".encode())
            start = log.tell()
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            try:
                status = process.wait(COMMAND_SECONDS)
            except subprocess.TimeoutExpired:
                process.terminate()  # not killed, so that Wine's launcher can end its server
                process.wait()
                raise Failure(f"no answer in {COMMAND_SECONDS} s") from None
        if status:
            raise Failure(f"exit status {status}")
        return self.log.read_bytes()[start:].decode(errors="replace")

    def conda_python(self, version: str) -> Command:
        require("micromamba")
        prefix = self.folder / "python"
        create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge"]
        self.run([*create, "--prefix", prefix, f"python={version}"])
        return [prefix / "bin" / "python", "-s"]

    def install(self, python: Command, machine: str, *requirements: str) -> None:
        """PyPI's wheels for that Python. The host's pip fetches them, as a guest has none."""
        version = self.run([*python, "-c", "import sys; print(*sys.version_info[:2], sep='.')"])
        tags = ["win"] if machine == "amd64" else _MANYLINUX
        options = [
            *("--quiet", "--disable-pip-version-check", "--no-compile", "--no-warn-conflicts"),
            *("--only-binary=:all:", "--upgrade", f"--target={self._wheels}"),
            "--ignore-requires-python",  # which an old pip holds against the host's Python
            f"--python-version={version.split()[-1]}",
            *(f"--platform={tag}_{machine}" for tag in tags),
        ]
        self.run([sys.executable, "-m", "pip", "install", *options, *requirements])

    def check(
        self,
        python: Command,
        claims: str,
        backends: str,
        goldens: str = "*",
        proofs: Sequence[str] = PROOFS,
        **variables: str,
    ) -> None:
        """Has that Python confirm the claims about itself and write goldens."""
        out = self.folder / "written"
        (out / "report.json").unlink(missing_ok=True)
        options = ["--goldens", goldens, "--backends", *backends.split()]
        options += ["--claims", *claims.split(), "--prove", *proofs]
        self.run([*python, HERE / "guest.py", out, *options], PYTHONPATH=self.path, **variables)
        report = json.loads((out / "report.json").read_text())
        self.facts = self.facts or report["facts"]
        counts = ", ".join(f"{count} on {backend}" for backend, count in report["same"].items())
        self.passed.append(
            f"{counts} as {variables['QEMU_CPU']}" if "QEMU_CPU" in variables else counts
        )
