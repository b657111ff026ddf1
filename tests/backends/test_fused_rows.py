"""A fused kernel of rows has the bits of its steps. `prove rows` covers shapes and layouts."""

import numpy as np
import pytest

from exactgrad.arith.softmax import safe_softmax
from exactgrad.backends.arrays import canonical_bits, to_host
from exactgrad.backends.formula import log
from exactgrad.backends.selection import current_backend, use_backend, why_unavailable
from exactgrad.backends.spans import causal_rows
from exactgrad.backends.threads import using_threads
from exactgrad.prove.proof import QUICK, DisprovedError
from exactgrad.prove.rows import Rows
from support.floats import assert_same_bits, awkward, from_bits, moderate
from support.spots import spoil, spot_checked

pytestmark = pytest.mark.skipif(bool(why_unavailable("native")), reason="only native fuses")

CLOSE_CALL = from_bits(0x41178FEB)  # of log


def logarithms(be, x, spans=None):
    y = be.map(log, x, spans=spans)
    return y, be.sum(y, spans=spans), be.map(log, be.max(x, spans))


def on(backend, function, x, spans=None):
    with use_backend(backend):
        be = current_backend()
        return list(map(to_host, be.rows(function, be.cast(x), spans=spans)))


def assert_like(peer, function, x, spans=None):
    sides = (on(name, function, x, spans) for name in ("native", peer))
    for found, right in zip(*sides, strict=True):
        assert_same_bits(found, right)


@pytest.fixture
def spoiled(monkeypatch):
    from exactgrad.backends.native import NativeKernels

    spoil(monkeypatch, "rows", kernels=NativeKernels)


@pytest.mark.parametrize("spans", [None, causal_rows(7, 19)], ids=["whole", "masked"])
def test_awkward_rows_have_the_references_bits(spans):
    x = awkward(np.random.default_rng(0), (3, 7, 19))
    x[1, 2] = -np.inf
    assert_like("reference", safe_softmax, x, spans)


@pytest.mark.parametrize("spans", [None, causal_rows(7, 19)], ids=["whole", "masked"])
def test_a_close_call_reaches_all_that_follows_from_it(spans):
    x = np.abs(moderate(np.random.default_rng(1), (3, 7, 19))) % 8
    x[0, 0], x[2, 6, 3], x[1, 4, 18] = CLOSE_CALL, CLOSE_CALL, CLOSE_CALL
    assert_like("reference", logarithms, x, spans)
    assert canonical_bits(on("native", logarithms, x, spans)[0])[2, 6, 3] == 0x400FE5E7


@pytest.mark.parametrize("threads", [1, 3])
def test_more_close_rows_than_the_list_has_room_for(threads):
    with using_threads(threads):
        assert_like("numpy", logarithms, np.full((300, 5), CLOSE_CALL))


def test_a_spot_check_catches_a_faulty_fused_kernel(spoiled):
    x = moderate(np.random.default_rng(2), (4, 9))
    with use_backend("native"):
        report = spot_checked(lambda be: safe_softmax(be, be.cast(x)), count=1)
    assert {mismatch.primitive for mismatch in report.mismatches} == {"rows"}


def test_the_proof_catches_it_too(spoiled):
    with pytest.raises(DisprovedError, match="native gives"):
        Rows().check(QUICK, ["native"])
