"""The proofs' own parts: the oracle is right, and the operands are as hard as they claim."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from exactgrad import softfloat as sf
from exactgrad.prove import arithmetic, oracle, runner, sweeps
from exactgrad.prove.certificate import read_certificate
from exactgrad.prove.proof import QUICK, SLICES
from exactgrad.prove.solver import scope
from exactgrad.prove.sums import LAYOUTS, ON_REQUEST
from support.floats import assert_same_bits, moderate

CERTIFICATES = sorted((Path(__file__).parents[2] / "docs" / "certificates").glob("*.json"))


def test_the_oracle_settles_a_call_that_float64_gets_wrong():
    bits, is_close = oracle.right_results("log", np.array([0x41178FEB, 0x40E00000], np.uint32))
    assert (bits.tolist(), is_close.tolist()) == ([0x400FE5E7, 0x3FF91395], [True, False])


def kinds_of_results(name, piece):
    """How often a sample of the piece's cases ties, raises each flag, and cancels."""
    a, b = (bits[::23].tolist() for bits in arithmetic.Arithmetic(name)._inputs(piece))
    operation, counts = getattr(sf, name), Counter()
    for x, y in zip(a, b, strict=True):
        even, away = sf.Context(), sf.Context(rounding="nearest_away")
        result = operation(x, y, even)
        counts.update(flag.name.lower() for flag in sf.Flags if flag & even.flags)
        counts["tie"] += result != operation(x, y, away)
        counts["cancelled"] += (result >> 23 & 255) + 12 < min(x >> 23 & 255, y >> 23 & 255)
    return counts


@pytest.mark.parametrize(
    ("name", "piece", "kinds"),
    [
        ("add", "80", ["tie", "cancelled"]),
        ("sub", "FE", ["tie", "overflow"]),
        ("mul", "40", ["tie", "underflow"]),
        ("mul", "C0", ["tie", "overflow"]),
        ("div", "40", ["tie", "underflow"]),
    ],
)
def test_the_operands_reach_the_hard_cases(name, piece, kinds):
    counts = kinds_of_results(name, piece)
    assert min(counts[kind] for kind in kinds) >= 3, counts


@pytest.mark.parametrize("name", ["add", "pow"])
def test_every_pair_of_exponents_is_met_and_there_are_10_to_the_8_cases(name):
    proof = arithmetic.Arithmetic(name)
    a, b = proof._inputs(QUICK)
    assert len(np.unique((a >> 23 & 255) << 8 | b >> 23 & 255)) == 256 * 256
    assert len(proof._inputs("00")[0]) * len(SLICES) >= 10**8


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_keeps_the_values(layout):
    x = moderate(np.random.default_rng(0), (2, 3, 4))
    assert_same_bits(LAYOUTS[layout](x), x)


@pytest.mark.parametrize("fast_backend", ["native"], indirect=True)
@pytest.mark.parametrize("path", CERTIFICATES, ids=lambda path: path.name)
def test_a_committed_certificate_is_current(fast_backend, path):
    certificate = read_certificate(path)
    assert (certificate.status, runner.stale_parts(certificate)) == ("proved", {}), (
        "run `make certificates`"
    )


def test_the_committed_certificates_cover_everything_and_agree_with_the_pins():
    (solved,) = (it for it in map(read_certificate, CERTIFICATES) if it.is_by_solver)
    pieces = {name: list(claim.done) for name, claim in solved.claims.items()}
    assert pieces == {name: scope.piece_names(name) for name in scope.FUNCTIONS}
    certificates = [it for it in map(read_certificate, CERTIFICATES) if not it.is_by_solver]
    assert all(it.backends == ["numpy", "native"] for it in certificates)
    claims = {name: claim for one in certificates for name, claim in one.claims.items()}
    assert set(claims) == {*runner.NAMES, *ON_REQUEST}
    assert all(QUICK not in claim.pieces for claim in claims.values())
    for name in oracle.NAMES:
        assert claims[name].total.cases == 2**32
        digests = {piece: result.digest for piece, result in claims[name].done.items()}
        assert digests == sweeps.read_pins(name)
