"""The inverse trigonometric functions, and the hyperbolic ones with their inverses."""

from fractions import Fraction
from math import factorial

from exactgrad.arith.elementary import log1p
from exactgrad.arith.representation import copysign, has_sign_bit
from exactgrad.arith.rounding import nearest
from exactgrad.arith.series import LOG_TWO, PI, pieces, polynomial
from exactgrad.backends.formula import Operand, Scalar, exp, log, select, sin, sqrt

_ATAN = [Fraction((-1) ** k, 2 * k + 1) for k in range(1, 23)]
_SINH = [Fraction(1, factorial(2 * k + 1)) for k in range(1, 10)]
# From each bound on, the centre c and atan c.
_CENTRES = (
    ("0.4375", "0.5", Fraction("0.46364760900080611621425623146121440202853705428612")),
    ("0.6875", "1", PI / 4),
    ("1.1875", "1.5", Fraction("0.98279372324732906798571061101466601449687745363163")),
)
_LAST_BOUND = "2.4375"
_HUGE = 1 << 28  # from here on, 1 is lost beside a square even in binary64


def atan(x: Scalar) -> Scalar:
    """atan c + atan((a − c) / (1 + a · c)) for a near centre c, by Taylor's series."""
    a = abs(x)
    above = a
    below: Operand = 1
    head: Operand = 0
    tail: Operand = 0
    steps: list[tuple[str, Operand, Scalar, Fraction]] = [
        (bound, a - c, 1 + a * c, angle) for bound, c, angle in _CENTRES
    ]
    steps.append((_LAST_BOUND, -1, a, PI / 2))
    for bound, difference, divisor, angle in steps:
        is_past, (high, low) = a >= bound, pieces(angle)
        above, below = select(is_past, difference, above), select(is_past, divisor, below)
        head, tail = select(is_past, high, head), select(is_past, low, tail)
    u = above / below
    return copysign(head + (u + (tail + u * ((u * u) * polynomial(u * u, _ATAN)))), x)


def atan2(y: Scalar, x: Scalar) -> Scalar:
    slope = select(abs(y) == abs(x), select(y == 0, 0, 1), abs(y / x))  # no 0 / 0 or ∞ / ∞
    angle, (high, low) = atan(slope), pieces(PI)
    return copysign(select(has_sign_bit(x), high - (angle - low), angle), y)


def asin(x: Scalar) -> Scalar:
    return atan(x / sqrt(select(abs(x) < "0.5", 1 - x * x, (1 - x) * (1 + x))))


def acos(x: Scalar) -> Scalar:
    return 2 * atan(sqrt((1 - x) / (1 + x)))


def _half_exponentials(x: Scalar) -> tuple[Scalar, Scalar]:
    """exp(|x|) / 2, which must not overflow early, and exp(−|x|) / 2."""
    is_large = abs(x) > 80
    e = exp(select(is_large, abs(x) / 2, abs(x)))
    return select(is_large, (e / 2) * e, e / 2), select(is_large, 0, "0.5" / e)


def sinh(x: Scalar) -> Scalar:
    rising, falling = _half_exponentials(x)
    near_zero = x + x * ((x * x) * polynomial(x * x, _SINH))
    return select(abs(x) < 1, near_zero, copysign(rising - falling, x))


def cosh(x: Scalar) -> Scalar:
    rising, falling = _half_exponentials(x)
    return rising + falling


def asinh(x: Scalar) -> Scalar:
    a = abs(x)
    size = log1p(a + (a * a) / (1 + sqrt(1 + a * a)))
    return copysign(select(a < _HUGE, size, log(a) + LOG_TWO), x)


def acosh(x: Scalar) -> Scalar:
    t = x - 1
    size = select(x < _HUGE, log1p(t + sqrt(t * (x + 1))), log(x) + LOG_TWO)
    return select(x < 1, "nan", size)


def atanh(x: Scalar) -> Scalar:
    a = abs(x)
    return copysign(select(a > 1, "nan", log1p((a + a) / (1 - a)) / 2), x)


def sinc(x: Scalar) -> Scalar:
    """sin(πx) / (πx), with x reduced exactly, so that it is right near its zeros too."""
    whole = nearest(x)
    sine = sin(PI * (x - whole))
    sine = select(nearest(whole / 2) * 2 == whole, sine, -sine)
    y = select(whole == 0, sine / (PI * x), select(sine == 0, 0, (sine / PI) / x))
    return select(abs(x) < "1e-9", 1, y)


def hypot(a: Scalar, b: Scalar) -> Scalar:
    """Scaled by a power of two. The outer two cases cannot arise in binary32."""
    size, two = select(abs(a) < abs(b), abs(b), abs(a)), Fraction(2)
    scale = select(size > two**50, two**-70, select(size < two**-50, two**90, 1))
    scale = select(size > two**500, two**-600, select(size < two**-400, two**700, scale))
    length = sqrt((a * scale) * (a * scale) + (b * scale) * (b * scale)) / scale
    return select((abs(a) == "inf") | (abs(b) == "inf"), "inf", length)
