"""Every order of summation restated with plain loops over numpy's float32 and exact fractions."""

from fractions import Fraction

import gmpy2
import numpy as np

import exactgrad as eg
from exactgrad.backends.selection import current_backend

F = np.float32
ZERO = F(0)
FOREIGN_ORDERS = ["pairwise", "exact", "lanes:4", "lanes:4:fma", "warp:4", "strided:3"]


def primitive(order, name, *arrays, **masks):
    with eg.use_order(order):
        be = current_backend()
    return getattr(be, name)(*[x if x is None else be.kernels.adopt(x) for x in arrays], **masks)


def total(order, a, b=None, start=None):
    """Σ[start] of a, or of a · b."""
    terms = list(a if b is None else a * b)
    if order == "runs:fma":
        return _fused_runs(a, np.ones_like(a) if b is None else b, ZERO if start is None else start)
    if order in ("runs", "sequential"):
        return (_runs if order == "runs" else _chain)(terms, ZERO if start is None else start)
    return _plus(start, _foreign(order, terms, a, b))


def _runs(terms, start=ZERO):
    if len(terms) <= 256:
        return _chain(terms, start)
    cuts = range(0, len(terms), 256)
    return _runs([_chain(terms[i : i + 256], ZERO if i else start) for i in cuts])


def _fused_runs(a, b, start):
    totals = [start] + [ZERO] * ((len(a) - 1) // 256)
    for k, (x, y) in enumerate(zip(a, b, strict=True)):
        totals[k // 256] = _fma(x, y, totals[k // 256])
    return _runs(totals) if len(totals) > 1 else totals[0]


def _foreign(order, terms, a, b):
    kind, *settings = order.split(":")
    if not terms:
        return ZERO
    if kind in ("pairwise", "exact"):
        return _pairwise(terms) if kind == "pairwise" else _exact(terms)
    width = int(settings[0])
    if kind == "warp":
        return _halving_tree([_chain(terms[i::width], None) for i in range(width)])
    if kind == "strided":
        return _chain([_chain(terms[i::width]) for i in range(width)])
    slots, whole = [ZERO] * width, len(terms) // width * width
    for j in range(whole):
        is_fused = "fma" in settings and b is not None
        lane = slots[j % width]
        slots[j % width] = _fma(a[j], b[j], lane) if is_fused else lane + terms[j]
    return _chain(terms[whole:], _halving_tree(slots))


def _plus(a, b):
    """None is a slot with no term."""
    return b if a is None else a if b is None else a + b


def _chain(terms, start=ZERO):
    for term in terms:
        start = _plus(start, term)
    return start


def _halving_tree(slots):
    while half := len(slots) // 2:
        slots = [_plus(slots[i], slots[i + half]) for i in range(half)]
    return slots[0]


def _pairwise(terms):
    while len(terms) > 1:
        terms = [_chain(terms[i : i + 2], None) for i in range(0, len(terms), 2)]
    return terms[0]


def _exact(terms):
    if non_finite := [term for term in terms if not np.isfinite(term)]:
        return _chain(non_finite)
    with gmpy2.ieee(32):
        return F(float(gmpy2.mpfr(gmpy2.mpq(sum(Fraction(float(term)) for term in terms)))))


def _fma(a, b, c):
    with gmpy2.ieee(32):
        return F(float(gmpy2.fma(float(a), float(b), float(c))))
