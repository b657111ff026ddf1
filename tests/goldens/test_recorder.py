"""A long run is recorded in little memory, and a large one is thinned or refused at once."""

import tracemalloc

import numpy as np
import pytest

from exactgrad.errors import FileError
from exactgrad.goldens import record as recording
from exactgrad.goldens.format import golden_bytes, parse_golden
from exactgrad.goldens.runs import Computed, Named
from exactgrad.goldens.scripts import script_header
from exactgrad.goldens.verify import verify


def run_of(steps, tensors, taken=None):
    def run(on_step):
        for step in range(1, steps + 1):
            array = np.full(8, step, np.float32)
            if taken is not None:
                taken.append(step)
            on_step(Computed([Named("gradients", f"w{n}", array) for n in range(tensors(step))]))

    return run


def test_memory_hardly_grows_with_the_steps():
    def peak(steps):
        tracemalloc.start()
        try:
            recording.record(script_header(), run_of(steps, lambda step: 30))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert (peak(120) - peak(20)) / (100 * 30) < 60  # bytes for a tensor of a step


@pytest.mark.parametrize("period", [3, 7, 10, 25])
def test_thinning_keeps_the_lists_that_it_comes_to_need(monkeypatch, period):
    monkeypatch.setattr(recording, "MAX_STRIDES", 20)
    run = run_of(230, lambda step: 9 + step // period % 3)
    golden = parse_golden(golden_bytes(recording.record(script_header(), run)), "g")
    assert [entry.step for entry in golden.entries] == [1, 100, 200, 230]
    assert verify(golden, run, "numpy").difference is None


def test_a_golden_that_would_be_too_large_gets_a_longer_stride(monkeypatch):
    monkeypatch.setattr(recording, "MAX_DOCUMENT_BYTES", 40_000)
    run = run_of(60, lambda step: 9 + step % 2)
    data = golden_bytes(recording.record(script_header(), run))
    golden = parse_golden(data, "g")
    assert (golden.stride, len(data) < 40_000) == (10, True)
    assert verify(golden, run, "numpy").difference is None


def test_one_that_no_stride_can_help_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(recording, "MAX_DOCUMENT_BYTES", 40_000)
    taken = []
    with pytest.raises(FileError, match="over the limit"):
        recording.record(script_header(), run_of(500, lambda step: 120, taken))
    assert taken == [1, 2]
