"""Vectors in the IR: loads and stores that stop at an array's edge, and shuffles."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from exactgrad.backends.axes import FLOAT_BYTES
from exactgrad.backends.native.ir import F32, I32, Function, Integer, Type, Value
from exactgrad.backends.native.target import broadcasts_in_multiply, target

LINE_BYTES = 64


def vector_of(element: str = "float") -> Type:
    return Type(element, target().lanes)


def _numbers(f: Function, element: str, numbers: Sequence[int]) -> Value:
    listed = ", ".join(f"{element} {number}" for number in numbers)
    return Value(f, Type(element, len(numbers)), f"<{listed}>")


def lane_numbers(f: Function, element: str) -> Value:
    return _numbers(f, element, range(target().lanes))


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    f = a.function
    kind = Type(a.type.element, len(picks))
    return f.emit(kind, f"shufflevector {a}, {b}, {_numbers(f, 'i32', picks)}")


def joined(parts: Sequence[Value]) -> Value:
    """One or two vectors as one value, which LLVM keeps in as many registers."""
    return shuffle(parts[0], parts[-1], range(len(parts) * target().lanes))


def split(value: Value) -> list[Value]:
    lanes = target().lanes
    return [shuffle(value, value, range(i, i + lanes)) for i in range(0, value.type.lanes, lanes)]


def splat(scalar: Value) -> Value:
    kind = vector_of(scalar.type.element)
    first = scalar.function.emit(kind, f"insertelement {kind} poison, {scalar}, i32 0")
    return shuffle(first, first, [0] * kind.lanes)


def lane_of(vector: Value, lane: Integer) -> Value:
    f = vector.function
    return f.emit(Type(vector.type.element), f"extractelement {vector}, {f.lift(lane)}")


def lanes_below(count: Value) -> Value:
    """The mask of the first `count` lanes; any count will do."""
    lanes = target().lanes
    bounded = count.max(0).min(lanes).convert("trunc", I32)
    return lane_numbers(count.function, "i32") < splat(bounded)


def any_lane(mask: Value) -> Value:
    return ~mask.convert("bitcast", Type(f"i{mask.type.lanes}")).equals(0)


@contextmanager
def each_lane_of(mask: Value) -> Iterator[Value]:
    """A loop over the lanes that are set, which is cheap where there is none."""
    f = mask.function
    with f.when(any_lane(mask)), f.loop(0, mask.type.lanes) as lane, f.when(lane_of(mask, lane)):
        yield lane


def _spread(address: Value, stride: Value) -> Value:
    return address + splat(stride) * lane_numbers(address.function, "i64")


def gather(addresses: Value, kind: Type, mask: Value | None = None) -> Value:
    f = addresses.function
    name = f"masked.gather.{kind.suffix}.{addresses.type.suffix}"
    live = f.lift(1, kind.of("i1")) if mask is None else mask
    return f.call(name, addresses, f.lift(1, I32), live, f.lift(0, kind), returns=kind)


def load(address: Value, mask: Value | None = None, stride: Value | None = None) -> Value:
    """Floats, side by side unless a stride is given. Masked lanes are not read, and are +0."""
    f, kind = address.function, vector_of()
    if stride is not None:
        return gather(_spread(address, stride), kind, mask)
    if mask is None:
        return address.load(kind)
    name = f"masked.load.{kind.suffix}.p0"
    return f.call(name, address, f.lift(1, I32), mask, f.lift(0, kind), returns=kind)


def load_splat(address: Value) -> Value:
    return splat(address.load(F32))


def times_float_at(address: Value, vector: Value) -> Value:
    if not broadcasts_in_multiply():
        return load_splat(address) * vector
    # As assembly, because LLVM would share one broadcast between a row's multiplications.
    multiply = f'asm "vmulps $2{{1to{vector.type.lanes}}}, $1, $0", "=v,v,*m"'
    operands = f"{vector}, ptr elementtype(float) {address.text}"
    return address.function.emit(vector.type, f"call {vector.type} {multiply}({operands})")


def store(
    address: Value, vector: Value, mask: Value | None = None, stride: Value | None = None
) -> None:
    f, kind = address.function, vector.type
    if stride is not None:
        addresses = _spread(address, stride)
        live = f.lift(1, kind.of("i1")) if mask is None else mask
        name = f"masked.scatter.{kind.suffix}.{addresses.type.suffix}"
        f.call(name, vector, addresses, f.lift(1, I32), live)
    elif mask is None:
        address.store(vector)
    else:
        f.call(f"masked.store.{kind.suffix}.p0", vector, address, f.lift(1, I32), mask)


def prefetch(address: Value, *, soon: bool = True) -> None:
    """Into the first cache, or else the second. Any address is safe."""
    f = address.function
    read, locality, data = (f.lift(flag, I32) for flag in (0, 3 if soon else 2, 1))
    f.call("prefetch.p0", address, read, locality, data)


def each_vector(f: Function, start: Integer, stop: Value) -> Iterator[tuple[Value, Value | None]]:
    """Write the loop's body twice: for the whole vectors, then with a mask for what is left."""
    lanes = target().lanes
    index = f.variable(start)
    with f.repeat(lambda: index + lanes <= stop):
        yield index.get(), None
        index.add(lanes)
    with f.when(index < stop):
        yield index.get(), lanes_below(stop - index)


def clear(address: Value, start: Integer, stop: Value) -> None:
    """Set the floats from `start` to `stop` to +0."""
    f = address.function
    for index, mask in each_vector(f, start, stop):
        store(address + index * FLOAT_BYTES, f.lift(0, vector_of()), mask)


def transposed(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square of vectors."""
    columns = [column for i in range(0, len(rows), 4) for column in _in_fours(rows[i : i + 4])]
    lanes = len(rows)
    for width in (4, 8)[: lanes // 8]:
        # Exchange the off-diagonal blocks of this width.
        low = [lanes + j - width if j & width else j for j in range(lanes)]
        high = [pick + width for pick in low]
        for i in (i for i in range(lanes) if not i & width):
            a, b = columns[i], columns[i + width]
            columns[i], columns[i + width] = shuffle(a, b, low), shuffle(a, b, high)
    return columns


def _in_fours(rows: Sequence[Value]) -> list[Value]:
    """Transpose each 4 × 4 block of four rows, with the shuffles that every processor has."""
    lanes = rows[0].type.lanes

    def mix(a: Value, b: Value, pattern: tuple[int, ...]) -> Value:
        picks = [p // 4 * lanes + block + p % 4 for block in range(0, lanes, 4) for p in pattern]
        return shuffle(a, b, picks)

    return [
        mix(mix(rows[0], rows[1], singles), mix(rows[2], rows[3], singles), pairs)
        for singles in ((0, 4, 1, 5), (2, 6, 3, 7))
        for pairs in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]
