"""IEEE-754 binary32 in Python integers: bit patterns in, bit patterns out.

Nothing here uses the CPU's floating-point unit, so no process state can change a result.
An operation that can round or raise a flag takes an optional argument, a `Context`.
After that, `fmt=BINARY64` makes an arithmetic or elementary function work in binary64.
"""

from exactgrad.softfloat.arithmetic import abs, add, div, fma, mul, neg, rsqrt, sqrt, sub
from exactgrad.softfloat.comparison import (
    eq,
    eq_signaling,
    le,
    le_quiet,
    lt,
    lt_quiet,
    maximum,
    minimum,
    ulp_distance,
)
from exactgrad.softfloat.context import Context, Flags
from exactgrad.softfloat.conversion import (
    from_bfloat16,
    from_binary16,
    from_binary64,
    from_int32,
    round_to_integer,
    to_bfloat16,
    to_binary16,
    to_binary64,
    to_int32,
)
from exactgrad.softfloat.error_function import erf
from exactgrad.softfloat.exponential import exp, expm1, tanh
from exactgrad.softfloat.logarithm import log, log1p
from exactgrad.softfloat.nan import is_nan
from exactgrad.softfloat.power import pow
from exactgrad.softfloat.python_numbers import from_number, to_float, to_fraction
from exactgrad.softfloat.tensor_cores import mma
from exactgrad.softfloat.text import parse, to_decimal, to_hex
from exactgrad.softfloat.trigonometric import cos, sin

__all__ = [
    "Context",
    "Flags",
    "abs",
    "add",
    "cos",
    "div",
    "eq",
    "eq_signaling",
    "erf",
    "exp",
    "expm1",
    "fma",
    "from_bfloat16",
    "from_binary16",
    "from_binary64",
    "from_int32",
    "from_number",
    "is_nan",
    "le",
    "le_quiet",
    "log",
    "log1p",
    "lt",
    "lt_quiet",
    "maximum",
    "minimum",
    "mma",
    "mul",
    "neg",
    "parse",
    "pow",
    "round_to_integer",
    "rsqrt",
    "sin",
    "sqrt",
    "sub",
    "tanh",
    "to_bfloat16",
    "to_binary16",
    "to_binary64",
    "to_decimal",
    "to_float",
    "to_fraction",
    "to_hex",
    "to_int32",
    "ulp_distance",
]
