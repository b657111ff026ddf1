"""Detects a thread whose floating-point unit flushes subnormals or rounds another way."""

import numpy as np

from exactgrad.errors import FloatingPointStateError

# Left operand, right operand and IEEE sum, as bits: a literal would be flushed when compiled.
_FLUSH_CASES = [
    (0x00C00000, 0x80800000, 0x00400000),  # a subnormal result
    (0x00800000, 0x00000001, 0x00800001),  # a subnormal operand
]
_ROUNDING_CASES = [
    (0x3F800000, 0x33800000, 0x3F800000),  # a tie that goes down
    (0x3F800001, 0x33800000, 0x3F800002),  # a tie that goes up
]
# Sixteen elements, so that numpy's vector loop does the work.
_LEFT, _RIGHT, _SUMS = np.array((_FLUSH_CASES + _ROUNDING_CASES) * 4, np.uint32).T.copy()
_LEFT_FLOATS, _RIGHT_FLOATS = _LEFT.view(np.float32), _RIGHT.view(np.float32)
_EXPECTED = _SUMS.tobytes()

_FLUSHING = (
    "flush-to-zero is on in this thread; call torch.set_flush_denormal(False), "
    "or do not load libraries built with -ffast-math"
)
_ROUNDING = "this thread does not round to nearest even; call fesetround(FE_TONEAREST)"


def fault() -> str | None:
    """What is wrong with this thread's state, and the cure; None if it is IEEE's default."""
    try:
        sums = _LEFT_FLOATS + _RIGHT_FLOATS
    except FloatingPointError:  # only a flushed sum underflows
        return _FLUSHING
    if sums.tobytes() == _EXPECTED:
        return None
    flushed = (sums.view(np.uint32) != _SUMS)[: len(_FLUSH_CASES)]
    return _FLUSHING if flushed.any() else _ROUNDING


def require_default(backend: str) -> None:
    if problem := fault():
        raise FloatingPointStateError(f"the {backend} backend cannot be exact: {problem}")
