"""One step's tensors and nodes as a safetensors file, to compare with another machine's."""

from collections.abc import Callable
from typing import Any

import numpy as np

from exactgrad.backends.arrays import canonical_bits
from exactgrad.errors import MissingDependencyError
from exactgrad.goldens.chain import StepRecord
from exactgrad.goldens.golden import LOSS
from exactgrad.io.files import PathLike, write_atomically


def require_safetensors() -> Callable[..., Any]:
    try:
        from safetensors.numpy import save
    except ImportError as error:
        raise MissingDependencyError("saving tensors needs: pip install safetensors") from error
    return save


def write_dump(seen: StepRecord, path: PathLike) -> None:
    """Machines that agree write the same bytes."""
    arrays = {kind if kind == LOSS else f"{kind}/{name}": x for kind, name, x in seen.tensors}
    for number, event in enumerate(seen.events, 1):
        stem = "/".join(
            filter(None, ["nodes", f"{number:06}", event.phase, event.module, event.op])
        )
        for index, array in enumerate(event.arrays):
            arrays[stem if event.phase == "forward" else f"{stem}/{index}"] = array
    tensors = {name: canonical_bits(array).view(np.float32) for name, array in arrays.items()}
    # One key only: safetensors writes several in no fixed order.
    write_atomically(path, require_safetensors()(tensors, {"step": str(seen.entry.step)}))
