import math

import mpmath
import numpy as np
import pytest

import exactgrad as eg
from exactgrad import softfloat as sf
from exactgrad.backends.philox import philox
from exactgrad.random import Generator
from support.floats import assert_same_bits

# Random123's known answers for philox4x32 with 10 rounds: counter, key, block.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]
# Those that a generator can reach: the last position of a stream is never drawn.
REACHABLE = [KNOWN_ANSWERS[0], KNOWN_ANSWERS[2]]


def joined(words):
    return sum(word << 32 * place for place, word in enumerate(words))


def generator_at(counter, key):
    return Generator(joined(key), stream=joined(counter[2:]), position=joined(counter[:2]))


@pytest.mark.parametrize(("counter", "key", "block"), KNOWN_ANSWERS)
def test_philox_gives_the_known_answers(counter, key, block):
    words = philox([np.array([word], np.uint64) for word in counter], tuple(key))
    assert [word.item() for word in words] == block


@pytest.mark.parametrize(("counter", "key", "block"), REACHABLE)
def test_each_sampler_reads_its_block_as_documented(backend, counter, key, block):
    a, b, c = (word >> 8 for word in block[:3])
    assert generator_at(counter, key).uniform().item() == a / 2**24
    with mpmath.workprec(100):
        radius = mpmath.sqrt(-2 * mpmath.log((a + mpmath.mpf(b + 1) / 2**24) / 2**24))
        expected = 3 + 2 * float(radius * mpmath.cospi(mpmath.mpf(c) / 2**23))
    assert generator_at(counter, key).normal((), 3, 2).item() == pytest.approx(expected, abs=2e-6)
    for low, high in [(0, 1), (-7, 1000), (0, 2**32), (5, 2**32 + 6), (-(2**63), 2**63)]:
        drawn = generator_at(counter, key).integers(low, high)
        assert drawn.dtype == np.int64
        assert drawn.item() == low + joined(block) % (high - low)


def test_the_normal_sampler_rounds_where_the_docs_say(backend):
    counter, key, block = KNOWN_ANSWERS[2]
    a, b, c = (sf.from_number(word >> 8) for word in block[:3])
    scale, one, two_pi = (sf.from_number(x) for x in (2**24, 1, 2 * math.pi))
    u = sf.div(sf.add(a, sf.div(sf.add(b, one), scale)), scale)
    radius = sf.sqrt(sf.mul(sf.from_number(-2), sf.log(u)))
    z = sf.mul(radius, sf.cos(sf.mul(sf.div(c, scale), two_pi)))
    expected = sf.add(sf.parse("0.1"), sf.mul(sf.parse("0.3"), z))
    assert generator_at(counter, key).normal((), "0.1", "0.3").bits() == expected


@pytest.mark.parametrize("sampler", ["normal", "uniform"])
def test_backends_agree(fast_backend, sampler):
    with eg.use_backend("reference"):
        expected = getattr(Generator(7, 3), sampler)((20, 25), -1, 3)
    assert_same_bits(getattr(Generator(7, 3), sampler)((20, 25), -1, 3), expected)


def test_a_draw_depends_only_on_its_position(fast_backend):
    first = 2**32 - 20_000  # the low word of the counter wraps, in the second chunk
    whole = Generator(1, 2, first).normal(40_000).numpy()
    pieces = Generator(1, 2, first)
    assert_same_bits(pieces.normal((3, 5)), whole[:15].reshape(3, 5))
    pieces.integers(0, 9, 19_980)
    assert pieces.uniform((0, 4)).shape == (0, 4)
    resumed = Generator(pieces.seed, pieces.stream, pieces.position)
    assert_same_bits(resumed.normal(20_005), whole[19_995:])


def test_every_half_of_seed_and_stream_matters():
    pairs = [(0, 0), (1, 0), (0, 1), (2**32, 0), (0, 2**32)]
    assert len({Generator(*pair).integers(0, 2**62).item() for pair in pairs}) == len(pairs)


def kolmogorov_distance(levels):
    return np.abs(np.sort(levels) - (np.arange(len(levels)) + 0.5) / len(levels)).max()


def test_the_samples_have_their_distributions(fast_backend):
    n = 100_000
    z = Generator(11).normal(n).numpy().astype(np.float64)
    bound = 1.95 / math.sqrt(n)  # passed by 999 true samples in 1,000
    assert kolmogorov_distance([(1 + math.erf(x / math.sqrt(2))) / 2 for x in z]) < bound
    assert abs(np.mean(z**4) - 3) < 0.12
    assert abs(np.mean(z[1:] * z[:-1])) < 4 / math.sqrt(n)
    assert kolmogorov_distance((Generator(12).uniform(n, -1, 3).numpy() + 1) / 4) < bound
    counts = np.bincount(Generator(13).integers(-3, 7, n) + 3, minlength=10)
    assert np.sum((counts - n / 10) ** 2 / (n / 10)) < 27.9  # χ² with 9 degrees, likewise


def test_uniform_never_rounds_up_to_high(backend):
    assert set(Generator(0).uniform(40, 2**24, 2**24 + 2).tolist()) == {2**24}


def test_manual_seed_restarts_the_default_generator():
    assert eg.random.manual_seed(5) is eg.random.default_generator
    assert_same_bits(eg.nn.Embedding(3, 2).weight, Generator(5).normal((3, 2)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Generator(-1), "seed must be at least 0"),
        (lambda: Generator(1.5), "seed must be a whole number"),
        (lambda: Generator(0, 2**64), "stream must be below"),
        (lambda: Generator(0, 0, 2**64 - 1).normal(2), "position must be below"),
        (lambda: Generator(0).normal((2, -1)), "negative size"),
        (lambda: Generator(0).normal((2**20, 2**20)), "past the limit"),
        (lambda: Generator(0).normal(2, std=-1), "deviation must be at least 0"),
        (lambda: Generator(0).normal(2, mean="nan"), "mean must be finite"),
        (lambda: Generator(0).uniform(2, 1, 0), "low must not be above high"),
        (lambda: Generator(0).uniform(2, -3e38, 3e38), "too far apart"),
        (lambda: Generator(0).integers(3, 3), "low < high"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(eg.ExactGradError, match=message):
        call()
