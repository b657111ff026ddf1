import hashlib
import struct

import numpy as np
import pytest

from exactgrad.backends import threads
from exactgrad.backends.selection import use_backend
from exactgrad.goldens.chain import ChainObserver, digest_of, digests_of
from exactgrad.goldens.runs import Computed, Named
from support.goldens import RUN, tiny_document


def floats(bits):
    return np.array(bits, np.uint32).view(np.float32)


def by_the_book(array):
    """The definition in docs/goldens.md, with no numpy in it."""
    bits = array.view(np.uint32).ravel().tolist()
    layout = f"<Q{array.ndim}Q{len(bits)}I"
    return hashlib.sha256(struct.pack(layout, array.ndim, *array.shape, *bits)).digest()


def test_a_digest_covers_the_shape_and_the_little_endian_bits():
    written = "0100000000000000 0200000000000000 0000803f 00000080"
    expected = hashlib.sha256(bytes.fromhex(written)).hexdigest()
    assert digest_of(floats([0x3F800000, 0x80000000])) == expected


def test_shapes_and_signs_of_zero_count():
    shapes = [(), (1,), (1, 1), (0,), (0, 1), (2, 3), (3, 2)]
    arrays = [*(np.zeros(shape, np.float32) for shape in shapes), floats([0x80000000])]
    assert len(set(map(digest_of, arrays))) == len(arrays)


@pytest.mark.parametrize("nan", [0xFFC00000, 0x7F800001, 0xFF800001, 0x7FFFFFFF])
def test_all_nans_are_one(nan):
    rest = [0x7F800000, 0xFF800000, 1]
    assert digest_of(floats([nan, *rest])) == by_the_book(floats([0x7FC00000, *rest])).hex()


def test_layout_and_threads_do_not_count(monkeypatch):
    monkeypatch.setattr(threads, "_count", 2)
    x = floats(range(1 << 20)).reshape(1024, -1)
    views = [x.T, x[::-3, 1::2], np.broadcast_to(x[0, 1], (2, 2)), x[0, 0, ...]]
    assert digests_of(views) == [by_the_book(view).hex() for view in views]


def test_hashing_ahead_changes_no_digest():
    a, b, c, small = (
        Named("state", str(n), floats(range(n, n + size)))
        for n, size in enumerate([1 << 17] * 3 + [5])
    )
    entries = []
    observer = ChainObserver(lambda record: not entries.append(record.entry))
    observer.hash_ahead("first", [c])
    observer.hash_ahead("first", [b, a])
    observer.hash_ahead("second", [small])
    observer.on_step(Computed([a, small, b, c._replace(name=a.name)]))
    expected = [by_the_book(x.array).hex() for x in (a, small, b, c)]
    assert [pin.digest for pin in entries[0].pins] == expected


def test_the_chain_and_the_checkpoint_follow_their_definition():
    def sha(parts):
        return hashlib.sha256(b"".join(parts)).digest()

    steps, chain = [], bytes(32)
    with use_backend("numpy"):
        RUN(steps.append)
    for step, entry in zip(steps, tiny_document()["results"], strict=True):
        ordered = sorted(step.tensors, key=lambda tensor: tensor.name)
        groups = [
            sha(by_the_book(tensor.array) for tensor in ordered if tensor.kind == kind)
            for kind in ("loss", "outputs", "gradients", "state")
        ]
        chain = sha([chain, *groups])
        assert entry["digest"] == chain.hex()
    assert entry["checkpoint"] == groups[-1].hex()
