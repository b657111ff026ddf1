"""Which line of an installed library made the call that is running."""

import re
import sys
from pathlib import Path
from traceback import walk_stack

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)")
# These only hand a call on.
_PLUMBING = re.compile(r"exactgrad|torch/(_|autograd/|utils/|overrides|nn/modules/module\.py)")


def library_line(caller: str | None) -> str | None:
    """PACKAGE/FILE:LINE, the innermost below the line `caller`; PyTorch's if there is no other."""
    lines = []
    for frame, number in walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if f"{file}:{number}" == caller:
            break
        if (found := _INSTALLED.fullmatch(Path(file).as_posix())) and not _PLUMBING.match(found[1]):
            lines.append(f"{found[1]}:{number}")
    return min(lines, key=lambda line: line.startswith("torch/"), default=None)
