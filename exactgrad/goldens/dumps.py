"""One step's tensors and nodes as a safetensors file, to compare with another machine's."""

from exactgrad.backends.elements import type_of
from exactgrad.goldens.chain import StepRecord
from exactgrad.goldens.golden import LOSS
from exactgrad.io.files import Output, PathLike, write_atomically
from exactgrad.io.safetensors import serialize

DUMP = Output("dump", rb'.{8}\{"__metadata__":\{"step":"\d+"\}')


def write_dump(record: StepRecord, path: PathLike) -> None:
    """Machines that agree write the same bytes."""
    arrays = {kind if kind == LOSS else f"{kind}/{name}": x for kind, name, x in record.tensors}
    for number, event in enumerate(record.events, 1):
        stem = "/".join(
            filter(None, ["nodes", f"{number:06}", event.phase, event.module, event.op])
        )
        for index, array in enumerate(event.arrays):
            arrays[stem if event.phase == "forward" else f"{stem}/{index}"] = array
    metadata = {"step": str(record.entry.step)}
    codes = {name: type_of(x).code for name, x in arrays.items()}
    data = serialize(arrays, metadata, lambda x: type_of(x).canonical_bits(x), codes)
    write_atomically(path, data)
