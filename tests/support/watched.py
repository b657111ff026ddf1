"""Records and verifies a few lines in the current folder, as a user would."""

import json
import textwrap
from pathlib import Path

from support.goldens import exactgrad


class Scripts:
    """Each script is the prelude, which is one line, and then its own lines from line 2."""

    def __init__(self, prelude, *options):
        Path("prelude.py").write_text(textwrap.dedent(prelude), encoding="utf-8")
        self._options = options

    def write(self, source):
        text = "from prelude import *\n" + textwrap.dedent(source).lstrip("\n")
        Path("script.py").write_text(text, encoding="utf-8")

    def record(self, source, *options):
        self.write(source)
        return _report("record", "script.py", "--golden=s.json", *self._options, *options)

    def verify(self, source=None, *options):
        if source is not None:
            self.write(source)
        report = _report("verify", "s.json", "--script=script.py", *options)
        return report | report.get("results", [{}])[0]

    def audit(self, source, *options):
        self.write(source)
        return _report("audit", "script.py", *options)


def _report(command, *args):
    result = exactgrad(command, "--json", "--backend=numpy", *args)
    return json.loads(result.stdout) | {"exit": result.exit_code, "stderr": result.stderr}


def lines_of(notes):
    return [note["line"] for note in notes]


def as_first_version():
    """Makes s.json what the first version of its recipe wrote."""
    golden = json.loads(Path("s.json").read_text("utf-8"))
    golden.pop("ending", None)
    Path("s.json").write_text(json.dumps(golden | {"recipe_version": 1, "format_version": 1}))
