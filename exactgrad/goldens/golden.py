"""What a golden holds. The format is frozen: docs/goldens.md defines it."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from exactgrad import softfloat as sf
from exactgrad.backends.arrays import Shape
from exactgrad.backends.elements import FLOAT32, ElementType
from exactgrad.backends.orders import DEFAULT_ORDER
from exactgrad.backends.selection import current_numerics
from exactgrad.goldens.sketches import Sketch
from exactgrad.io.documents import Format
from exactgrad.scripts.values import Value
from exactgrad.softfloat.conversion import convert
from exactgrad.softfloat.formats import BINARY64

GOLDEN = Format("golden", version=2)

LOSS, OUTPUTS, GRADIENTS, STATE = "loss", "outputs", "gradients", "state"
NAMED_KINDS = (OUTPUTS, GRADIENTS, STATE)
KINDS = (LOSS, *NAMED_KINDS)

MARK_DIGITS = 4
NODE_DIGITS = 16


class Pin(NamedTuple):
    """One tensor of one step. A brief entry knows only the first digits of the digest."""

    kind: str
    name: str
    shape: Shape
    digest: str
    values: tuple[int, ...] | None = None
    dtype: str = FLOAT32.name
    sketch: Sketch | None = None


class Marks(Sequence[Pin]):
    """A brief entry's pins, in four bytes each. Their names and shapes are another entry's."""

    def __init__(
        self, like: Sequence[Pin], digits: str, sketches: Sequence[Sketch | None] = ()
    ) -> None:
        self.like: Sequence[Pin] = like.like if isinstance(like, Marks) else like
        self.digits, self.sketches = digits, sketches

    def __len__(self) -> int:
        return len(self.like)

    def __iter__(self) -> Iterator[Pin]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        start = index % len(self) * MARK_DIGITS
        mark = self.digits[start : start + MARK_DIGITS]
        sketch = self.sketches[index] if self.sketches else None
        return self.like[index]._replace(digest=mark, values=None, sketch=sketch)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


def marks_of(pins: Sequence[Pin]) -> str:
    if isinstance(pins, Marks):
        return pins.digits
    return "".join(pin.digest[:MARK_DIGITS] for pin in pins)


def sketches_of(pins: Sequence[Pin]) -> Sequence[Sketch | None]:
    """One for each, or none at all."""
    if isinstance(pins, Marks):
        return pins.sketches
    return [pin.sketch for pin in pins] if any(pin.sketch for pin in pins) else ()


class NodePin(NamedTuple):
    phase: str  # "forward", "backward", or in a PyTorch script "optimizer"
    module: str
    op: str
    digest: str


@dataclass(frozen=True)
class Entry:
    """One step. Its digest covers all of its tensors and those of every step before it."""

    step: int
    digest: str
    name: str = ""
    loss: int | None = None
    pins: Sequence[Pin] = ()
    state_digest: str | None = None  # in the file: "checkpoint"
    is_brief: bool = False


@dataclass(frozen=True)
class DataFile:
    """An input, known by its contents. Only a bundled golden names the `file`."""

    size: int
    sha256: str
    sha256_lf: str  # with every line end as LF
    file: str | None = None


@dataclass(frozen=True)
class Header:
    """What ran."""

    recipe: str
    recipe_version: int
    settings: Mapping[str, Any]
    order: str = DEFAULT_ORDER
    data: Mapping[str, DataFile] = field(default_factory=dict)
    numerics: int = field(default_factory=current_numerics)


@dataclass(frozen=True)
class Golden:
    header: Header
    stride: int
    entries: Sequence[Entry]
    nodes: Sequence[NodePin]
    ending: Sequence[Value] = ()  # of a script, after its last step
    partial: Sequence[str] = ()  # the causes of the gaps that `--allow-partial` let pass
    is_stopped: bool = False  # by `record --steps`, so the script may have gone on

    @property
    def steps(self) -> int:
        return self.entries[-1].step

    @property
    def digest(self) -> str:
        return self.entries[-1].digest

    @property
    def format_version(self) -> int:
        """The lowest that can hold it, so that older readers open all that they can."""
        pins = (pin for entry in self.entries if not entry.is_brief for pin in entry.pins)
        is_new = self.ending or self.partial or any(pin.dtype != FLOAT32.name for pin in pins)
        return 2 if is_new or self.is_stopped or self.has_sketches else 1

    @property
    def has_sketches(self) -> bool:
        return any(sketches_of(entry.pins) for entry in self.entries)

    def without_sketches(self) -> "Golden":
        entries = [
            replace(entry, pins=[pin._replace(sketch=None) for pin in entry.pins])
            if sketches_of(entry.pins)
            else entry
            for entry in self.entries
        ]
        return replace(self, entries=entries)


class Change(NamedTuple):
    """One fact of what ran, in two runs. None stands for one that a run lacks."""

    what: str
    a: Any
    b: Any


def header_changes(a: Header, b: Header, steps: tuple[int, int] = (0, 0)) -> list[Change]:
    """What differs between two runs. Give their numbers of `steps` if those count."""
    left, right = (
        {
            "recipe": header.recipe,
            "recipe_version": header.recipe_version,
            "order": header.order,
            "numerics_version": header.numerics,
            "steps": count,
            **{f"settings.{key}": value for key, value in header.settings.items()},
            **{f"data.{role}.bytes": file.size for role, file in header.data.items()},
            **{f"data.{role}.sha256": file.sha256 for role, file in header.data.items()},
        }
        for header, count in zip((a, b), steps, strict=True)
    )
    changes = (Change(key, left.get(key), right.get(key)) for key in left | right)
    return [change for change in changes if change.a != change.b]


def hex_bits(bits: int, element: ElementType = FLOAT32) -> str:
    return f"{bits:0{element.digits}X}"


def describe_bits(bits: int, element: ElementType = FLOAT32) -> str:
    if element is FLOAT32:
        return f"{hex_bits(bits)} ({sf.to_decimal(bits)})"
    (value,) = struct.unpack(">d", convert(bits, element.format, BINARY64).to_bytes(8))
    return f"{hex_bits(bits, element)} ({element.name} {value!r})"


def loss_fields(bits: int | None) -> dict[str, str]:
    """Both as strings, because JSON has no NaN and its readers round decimals to binary64."""
    return {} if bits is None else {"loss_bits": hex_bits(bits), "loss": sf.to_decimal(bits)}
