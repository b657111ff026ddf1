"""Sketches: their definition, their estimates, and what the commands say with them."""

import json
import math
from fractions import Fraction
from hashlib import shake_128

import numpy as np
import pytest

import exactgrad as eg
from exactgrad.backends.elements import ELEMENT_TYPES
from exactgrad.diff.goldens import compare_goldens
from exactgrad.errors import FileError
from exactgrad.goldens import bundled, regen
from exactgrad.goldens import record as recording
from exactgrad.goldens.format import golden_bytes, parse_golden, read_golden
from exactgrad.goldens.golden import Header, sketches_of
from exactgrad.goldens.runs import Computed, Named
from exactgrad.goldens.sketches import movement, sketch_of
from exactgrad.goldens.verify import Checker
from exactgrad.recipes import BUNDLED

X = np.random.default_rng(0).standard_normal(70_001).astype(np.float32)


def as_documented(values, least):
    finite = [Fraction(x) if math.isfinite(x) else 0 for x in values]
    largest = max(map(abs, finite))
    e = next(e for e in range(least, 1024) if largest < Fraction(2) ** (e + 30))
    octets, unit = shake_128(b"exactgrad sketch").digest(32768), Fraction(2) ** e
    terms = [
        int(x / unit) * (-1) ** octets[(i + 12347 * (i // 32768)) % 32768] if x else 0
        for i, x in enumerate(finite)
    ]
    norm = math.isqrt(sum(sum(terms[k::256]) ** 2 for k in range(256)))
    count = sum(not math.isfinite(x) for x in values)
    return e, count, norm, tuple(sum(terms[k::8]) for k in range(8))


@pytest.mark.parametrize("name", ELEMENT_TYPES)
def test_any_bits_give_the_documented_sketch(name):
    kind, random = ELEMENT_TYPES[name], np.random.default_rng(1)
    bits = np.frombuffer(random.bytes(600 * kind.word.itemsize), kind.word).copy()
    bits[:2] = kind.format.infinity, kind.format.infinity + 1
    sign = kind.format.sign_bit
    for words in (bits, bits | sign, bits >> 6, bits >> 12, bits & sign, bits.reshape(20, 30).T):
        array = words.view(kind.dtype)
        with np.errstate(invalid="ignore"):
            values = kind.values(array).ravel().tolist()
        with np.errstate(all="raise"):
            assert sketch_of(array) == as_documented(values, -1022 if name == "float64" else -126)


def test_so_do_several_blocks():
    sparse = X * (np.arange(X.size) % 97 == 0)
    assert sketch_of(sparse) == as_documented(sparse.tolist(), -126)


def ulps(x, count, where=...):
    y = x.copy()
    y.view(np.uint32)[where] += count
    return y


ONES = np.ones(1 << 16, np.float32)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (X, ulps(X, 1)),
        (X, ulps(X, 1, np.argmax(X))),
        (X, ulps(X, 1 << 25, 60_000)),
        (X, X * np.float32(1.001)),
        (X, np.roll(X, 8)),
        (X, -X),
        (0 * X, X),
        (X, X * np.float32(1e30)),
        (ONES, ulps(ONES, 1)),
        (ONES, ulps(ONES, (1 << 32) - 1)),  # the exponent changes
    ],
)
def test_the_estimate_is_near_the_distance(a, b):
    norm = np.linalg.norm
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    true = norm(wide_a - wide_b) / max(norm(wide_a), norm(wide_b))
    assert true / 2 < movement(sketch_of(a), sketch_of(b)).relative < 2 * true


def run_with(changed=None, since=1, steps=40, tensors=10):
    """From step `since` on, the last gradient is `changed`, and the first is one ULP off."""

    def run(on_step):
        for step in range(1, steps + 1):
            arrays = [X[:100]] * tensors
            if changed is not None and step >= since:
                arrays[0], arrays[-1] = ulps(X[:100], 1), changed
            on_step(Computed([Named("gradients", f"w{n}", x) for n, x in enumerate(arrays)]))

    return run


def golden_of(run, numerics=2):
    golden = recording.record(Header("test", 1, {}, numerics=numerics), run)
    return parse_golden(golden_bytes(golden), "g")


def difference(golden, run):
    checker = Checker(golden)
    checker.observer.follow(run, golden.header)
    return checker.difference()


def sketched_steps(golden):
    return [entry.step for entry in golden.entries if sketches_of(entry.pins)]


def test_which_steps_have_them(monkeypatch):
    assert sketched_steps(golden_of(run_with())) == [*range(1, 26), 40]
    assert sketched_steps(golden_of(run_with(steps=4, tensors=200))) == [1, 2, 4]
    monkeypatch.setattr(recording, "_MAX_HELD_ELEMENTS", 999)
    assert sketched_steps(golden_of(run_with())) == [1, 2]


def test_they_need_format_2_and_change_no_digest():
    old, new = golden_of(run_with(), numerics=1), golden_of(run_with())
    assert (old.format_version, new.format_version) == (1, 2)
    assert new.without_sketches().entries == old.entries
    assert difference(old, run_with(-X[:100])).lines()[1] == "gradient w0: its digest differs"


@pytest.mark.parametrize("step", [1, 5, 40])
def test_a_mismatch_says_how_far(step):
    found = difference(golden_of(run_with()), run_with(X[:100] * np.float32(1.001), step))
    assert found.step == step
    first, last = (tensor["moved"]["relative"] for tensor in found.as_json()["tensors"])
    assert 4e-8 < first < 2e-7
    assert found.lines()[1:] == [
        f"gradient w0: moved by about {first:.0e} of its norm",
        f"  and 1 more gradient; the furthest is w9: moved by about {last:.0e} of its norm",
    ]
    assert 5e-4 < last < 2e-3


def test_a_step_without_them_borrows_none_and_diff_tells_of_the_last():
    broken = X[:100].copy()
    broken[3] = np.nan
    golden, run = golden_of(run_with()), run_with(broken, 30)
    assert [tensor.moved for tensor in difference(golden, run).tensors] == [None, None]
    assert (
        "note: at step 40 the furthest is gradient w9: its NaNs and infinities went from 0 to 1"
        in compare_goldens(golden, golden_of(run)).lines()
    )


def test_a_sketch_that_stays_never_makes_a_pass():
    def run_of(array):
        return lambda on_step: on_step(Computed([Named("state", "w", array)]))

    zeros = np.zeros(100, np.float32)
    assert sketch_of(zeros) == sketch_of(-zeros)
    line = "state tensor w: its digest differs, by less than its sketch can show"
    assert line in difference(golden_of(run_of(zeros)), run_of(-zeros)).lines()
    assert compare_goldens(*(golden_of(run_of(x)) for x in (zeros, -zeros))).status == "different"


@pytest.mark.parametrize(
    "edit",
    [
        lambda results: results[0]["gradients"][0].update(sketch="1 2 3"),
        lambda results: results[0]["gradients"][0].update(sketch=f"{10**12}{' 1' * 10}"),
        lambda results: results[1]["sketches"].pop(),
        lambda results: results[1]["sketches"].append(7),
    ],
)
def test_a_damaged_one_is_refused(edit):
    document = json.loads(golden_bytes(golden_of(run_with(steps=3))))
    edit(document["results"])
    with pytest.raises(FileError, match=r"damaged.*sketch"):
        parse_golden(json.dumps(document).encode(), "g")


def test_regen_adds_them_only_to_a_golden_that_changes(tmp_path, monkeypatch):
    def propose(run):
        monkeypatch.setattr(bundled, "header_and_run", lambda item: (Header("test", 1, {}), run))
        with eg.use_numerics(2):
            return regen.propose(BUNDLED["mlp-affine"])

    monkeypatch.setattr(bundled, "folder", lambda: tmp_path)
    monkeypatch.setattr(regen, "BACKEND_NAMES", ())
    path = bundled.path_of("mlp-affine")
    path.write_bytes(golden_bytes(golden_of(run_with(steps=3)).without_sketches()))
    assert propose(run_with(steps=3)).changes == []
    path.write_bytes(propose(run_with(2 * X[:100], steps=3)).data)
    assert read_golden(path).has_sketches
    assert "the furthest is w9: moved by about" in propose(run_with(steps=3)).changes[2]
