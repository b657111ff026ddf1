"""What the solver proves, and in which pieces. Planning a proof or showing one needs no z3."""

from itertools import product

# Each operation's functions in the soft-float.
FUNCTIONS = {
    **{name: (name,) for name in ("add", "sub", "mul", "div", "fma", "sqrt")},
    "compare": ("eq", "eq_signaling", "lt", "lt_quiet", "le", "le_quiet"),
    "minimum": ("minimum",),
    "maximum": ("maximum",),
    "narrow": ("to_binary16", "to_bfloat16", "from_binary64", "convert"),
    "round": ("round_to_format",),
}
_CONVERTED_TO = ("tf32", "fp8_e5m2")  # these have no function of their own

# The rounder is proved for significands of so many bits, and for these exponents. Each of the
# other operations is proved to hand it no more than its own number of bits.
LONGEST = {"round": 427, "fma": 427, "add": 279, "sub": 279, "sqrt": 62, "mul": 48, "div": 27}
EXPONENTS = range(-304, 304)

KINDS = ("+normal", "+subnormal", "-normal", "-subnormal")
_ARITIES = {"add": 2, "sub": 2, "fma": 3}


def rounders_pieces(longest: int) -> list[str]:
    return ["cover", "jam", *map(str, range(longest + 1))]


def piece_names(name: str) -> list[str]:
    """Where there are several cases, `cover` proves that they leave out no input."""
    if name == "round":
        return rounders_pieces(LONGEST[name])
    if name in _ARITIES:
        return ["cover", "non-finite", *map(",".join, product(KINDS, repeat=_ARITIES[name]))]
    if name == "div":
        return ["cover", "special", "normal", *map(str, range(1, 24))]
    if name == "narrow":
        return [*FUNCTIONS[name][:-1], *_CONVERTED_TO]
    return list(FUNCTIONS[name])
