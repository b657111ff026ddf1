"""A golden as JSON. The reader takes any spelling, and nothing that contradicts itself.

The writer gives ASCII and LF, and for the sake of diffs a line to each step, tensor or node.
"""

import json
from collections.abc import Sequence
from itertools import chain, zip_longest
from math import prod
from typing import Any

import numpy as np

from exactgrad import softfloat as sf
from exactgrad.backends.arrays import Shape
from exactgrad.backends.elements import ELEMENT_TYPES, FLOAT32
from exactgrad.errors import ExactGradError, FileError
from exactgrad.goldens.chain import digest_of
from exactgrad.goldens.golden import (
    GOLDEN,
    MARK_DIGITS,
    NAMED_KINDS,
    NODE_DIGITS,
    DataFile,
    Entry,
    Golden,
    Header,
    Marks,
    NodePin,
    Pin,
    hex_bits,
    loss_fields,
    marks_of,
    sketches_of,
)
from exactgrad.goldens.sketches import Sketch, parse_sketch
from exactgrad.io.documents import MAX_DOCUMENT_BYTES, DamageError, Fields, excerpt
from exactgrad.io.files import PathLike, write_atomically
from exactgrad.scripts.values import VALUE_KINDS, Value

_MAX_AXES = 32
_MAX_DECIMAL_LENGTH = 200


def read_golden(path: PathLike) -> Golden:
    return GOLDEN.read(path, _golden)


def parse_golden(data: bytes, name: str) -> Golden:
    return GOLDEN.parse(data, name, _golden)


def take_header(fields: Fields) -> Header:
    return Header(
        recipe=fields.take("recipe", str),
        recipe_version=fields.count("recipe_version"),
        settings=fields.take("settings", dict),
        order=fields.take("order", str),
        data={role: _data(role, file) for role, file in fields.take("data", dict).items()},
        numerics=fields.numerics,
    )


def _golden(fields: Fields) -> Golden:
    header = take_header(fields)
    entries: list[Entry] = []
    for entry in fields.each("results"):
        entries.append(take_entry(entry, entries[-1].pins if entries else ()))
    if not entries:
        raise DamageError("it has no results, so there is nothing to compare")
    steps, stride = fields.count("steps"), fields.count("stride")
    _check_none_is_missing(entries, steps, stride)
    nodes = take_nodes(fields)
    ending = [_value(value) for value in fields.each("ending")] if "ending" in fields else []
    named = [(value.rank, value.model, name) for value in ending for name in value.names]
    if len(set(named)) < len(named):
        raise DamageError("two weights of its ending have one name")
    partial = fields.take("partial", list, [])
    if not all(type(cause) is str for cause in partial):
        raise fields.damage("partial", "is not a list of strings")
    is_stopped = fields.take("stopped", bool, False)
    fields.finish()
    return Golden(header, stride, entries, nodes, tuple(ending), tuple(partial), is_stopped)


def _value(fields: Fields) -> Value:
    kind, dtype = fields.take("kind", str), fields.take("dtype", str)
    if kind not in VALUE_KINDS:
        raise fields.damage("kind", f"cannot be {excerpt(kind)}")
    shape, digest = take_shape(fields), fields.hex("digest", 64)
    number, model = fields.take("value", str, ""), fields.take("model", str, "")
    names = fields.take("names", list, [])
    if not all(type(name) is str for name in names):
        raise fields.damage("names", "is not a list of strings")
    rank = fields.count("rank", least=0) if "rank" in fields else None
    return Value(kind, dtype, shape, digest, number, None, model, tuple(names), rank)


def _data(role: str, value: Any) -> DataFile:
    fields = Fields(value, f"data.{excerpt(role)}")
    file = DataFile(
        size=fields.count("bytes", least=0),
        sha256=fields.hex("sha256", 64),
        sha256_lf=fields.hex("sha256_lf", 64),
        file=fields.take("file", str) if "file" in fields else None,
    )
    fields.finish()
    return file


def _check_none_is_missing(entries: Sequence[Entry], steps: int, stride: int) -> None:
    between = range(max(stride, 2), steps, stride)
    due = chain([1], between, [steps] if steps > 1 else [])
    for entry, step in zip_longest(entries, due):
        if step is None:
            raise DamageError(f"it has {steps} steps, and yet results for step {entry.step}")
        if entry is None or entry.step != step:
            raise DamageError(f"the results of step {step} of {steps} are missing or misplaced")


def take_entry(fields: Fields, earlier: Sequence[Pin]) -> Entry:
    is_brief = "marks" in fields
    entry = Entry(
        step=fields.count("step"),
        digest=fields.hex("digest", 64),
        name=fields.take("name", str) if "name" in fields else "",
        loss=_loss(fields) if "loss" in fields or "loss_bits" in fields else None,
        pins=_marked_pins(fields, earlier) if is_brief else _pins(fields),
        state_digest=fields.hex("checkpoint", 64) if "checkpoint" in fields else None,
        is_brief=is_brief,
    )
    if entry.loss is None and not entry.pins:
        raise DamageError(f"step {entry.step} has no loss and no tensor: nothing to compare")
    return entry


def _loss(fields: Fields) -> int:
    bits, decimal = int(fields.hex("loss_bits", 8), 16), fields.take("loss", str)
    try:
        agrees = len(decimal) <= _MAX_DECIMAL_LENGTH and sf.parse(decimal) == bits
    except ExactGradError:
        agrees = False
    if not agrees:
        problem = f"is {excerpt(decimal)}, but loss_bits {hex_bits(bits)} is {sf.to_decimal(bits)}"
        raise fields.damage("loss", problem)
    return bits


def _marked_pins(fields: Fields, earlier: Sequence[Pin]) -> Marks:
    marks = fields.hex("marks", MARK_DIGITS * len(earlier))
    sketches = [_sketch(fields, "sketches", text) for text in fields.take("sketches", list, [])]
    if len(sketches) not in (0, len(earlier)):
        raise fields.damage("sketches", "must be as many as the marks")
    return Marks(earlier, marks, sketches)


def _sketch(fields: Fields, key: str, text: Any) -> Sketch | None:
    if text is None:
        return None
    if type(text) is not str or (sketch := parse_sketch(text)) is None:
        raise fields.damage(key, f"cannot be {excerpt(text)}")
    return sketch


def _pins(fields: Fields) -> list[Pin]:
    return [_pin(kind, pin) for kind in NAMED_KINDS if kind in fields for pin in fields.each(kind)]


def take_shape(fields: Fields) -> Shape:
    shape = tuple(fields.take("shape", list))
    if len(shape) > _MAX_AXES or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
        raise fields.damage("shape", "is not a list of sizes")
    return shape


def _pin(kind: str, fields: Fields) -> Pin:
    name, shape = fields.take("name", str), take_shape(fields)
    digest, dtype = fields.hex("digest", 64), fields.take("dtype", str, FLOAT32.name)
    if (element := ELEMENT_TYPES.get(dtype)) is None:
        raise fields.damage("dtype", f"cannot be {excerpt(dtype)}")
    if "values" not in fields:
        sketch = _sketch(fields, "sketch", fields.take("sketch", str, None))
        return Pin(kind, name, shape, digest, None, dtype, sketch)
    data = bytes.fromhex(fields.hex("values", element.digits * prod(shape)))
    bits = np.frombuffer(data, element.word.newbyteorder(">")).astype(element.word)
    if not data or digest_of(bits.view(element.dtype).reshape(shape)) != digest:
        raise fields.damage("values", f"and the digest of {excerpt(name)} contradict each other")
    return Pin(kind, name, shape, digest, tuple(bits.tolist()), dtype)


def take_nodes(fields: Fields) -> list[NodePin]:
    return [_node(node) for node in fields.each("nodes")] if "nodes" in fields else []


def _node(fields: Fields) -> NodePin:
    phase, module, op = (fields.take(key, str) for key in ("phase", "module", "op"))
    return NodePin(phase, module, op, fields.hex("digest", NODE_DIGITS))


def write_golden(golden: Golden, path: PathLike) -> None:
    write_atomically(path, golden_bytes(golden))


def golden_bytes(golden: Golden) -> bytes:
    document = {
        **GOLDEN._replace(version=golden.format_version).heading(golden.header.numerics),
        **header_fields(golden.header),
        **({"partial": list(golden.partial)} if golden.partial else {}),
        "steps": golden.steps,
        **({"stopped": True} if golden.is_stopped else {}),
        "stride": golden.stride,
        "results": [entry_fields(entry) for entry in golden.entries],
        **({"ending": list(map(_value_fields, golden.ending))} if golden.ending else {}),
        "nodes": [node._asdict() for node in golden.nodes],
    }
    data = f"{_lay_out(document, 0)}\n".encode("ascii")
    if len(data) > MAX_DOCUMENT_BYTES:
        raise TooLargeError
    return data


class TooLargeError(FileError):
    def __init__(self) -> None:
        limit = f"{MAX_DOCUMENT_BYTES:,} bytes"
        super().__init__(f"this run's golden would be over the limit of {limit}")


def size_of(entry: Entry) -> int:
    """Its bytes in a golden."""
    return len(_lay_out(entry_fields(entry), 2)) + len("    ,\n")


def _value_fields(value: Value) -> dict[str, Any]:
    kind, dtype, shape, digest, number, _, model, names, rank = value
    fields: dict[str, Any] = {} if rank is None else {"rank": rank}
    fields |= {"kind": kind, "dtype": dtype, "shape": list(shape), "digest": digest}
    optional = {"value": number, "model": model, "names": list(names)}
    return fields | {key: field for key, field in optional.items() if field}


def header_fields(header: Header) -> dict[str, Any]:
    return {
        "recipe": header.recipe,
        "recipe_version": header.recipe_version,
        "settings": dict(sorted(header.settings.items())),
        "order": header.order,
        "data": {role: _data_fields(file) for role, file in sorted(header.data.items())},
    }


def _data_fields(file: DataFile) -> dict[str, Any]:
    named = {"file": file.file} if file.file else {}
    return {**named, "bytes": file.size, "sha256": file.sha256, "sha256_lf": file.sha256_lf}


def entry_fields(entry: Entry) -> dict[str, Any]:
    fields: dict[str, Any] = {"step": entry.step}
    if entry.name:
        fields["name"] = entry.name
    fields |= loss_fields(entry.loss)
    fields["digest"] = entry.digest
    if entry.state_digest:
        fields["checkpoint"] = entry.state_digest
    if entry.is_brief:
        sketches = [sketch and str(sketch) for sketch in sketches_of(entry.pins)]
        return (
            fields | {"marks": marks_of(entry.pins)} | ({"sketches": sketches} if sketches else {})
        )
    for kind in NAMED_KINDS:
        if pins := [_pin_fields(pin) for pin in entry.pins if pin.kind == kind]:
            fields[kind] = pins
    return fields


def _pin_fields(pin: Pin) -> dict[str, Any]:
    element = ELEMENT_TYPES[pin.dtype]
    dtype = {} if element is FLOAT32 else {"dtype": pin.dtype}
    fields = {"name": pin.name, "shape": list(pin.shape), **dtype, "digest": pin.digest}
    if pin.values:
        fields["values"] = " ".join(hex_bits(bits, element) for bits in pin.values)
    if pin.sketch:
        fields["sketch"] = str(pin.sketch)
    return fields


def _lay_out(value: Any, depth: int) -> str:
    if not isinstance(value, dict | list) or not value or (depth > 1 and _is_flat(value)):
        return json.dumps(value)
    indent = "  " * depth
    if isinstance(value, dict):
        lines = [f"{json.dumps(key)}: {_lay_out(item, depth + 1)}" for key, item in value.items()]
    else:
        lines = [_lay_out(item, depth + 1) for item in value]
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    body = ",\n".join(f"{indent}  {line}" for line in lines)
    return f"{opening}\n{body}\n{indent}{closing}"


def _is_flat(value: Any) -> bool:
    """Whether no object is nested in it."""
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return all(not isinstance(item, dict) and _is_flat(item) for item in items)
