"""`random="pytorch"` against plain PyTorch: the same values to rounding, and the same state."""

import hashlib
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import exactgrad as eg
from exactgrad.torch import exact
from support.watched import Scripts

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
SPARE = slice(5024, 5032)  # the cached normal, a binary64


@pytest.fixture(autouse=True)
def on_numpy():
    with eg.use_backend("numpy"):
        yield


def blanks(dtype):
    """Below, at and past a block of normals, and in every kind of layout."""
    dense = [torch.zeros(shape, dtype=dtype) for shape in [(), 0, 3, 0, 15, 16, 17, (5, 9), 64]]
    cube = torch.zeros(2, 3, 4, 5, dtype=dtype)
    return [*dense, cube.clone().permute(2, 0, 3, 1), cube.clone()[:, :, ::2].mT, cube[0, 0, 0]]


def ramp(x):
    """Probabilities in x's layout."""
    steps = torch.arange(1, x.numel() + 1, dtype=torch.float64).view(x.shape) % 15 + 1
    return x.copy_(steps / 16)


def rows(x):
    return ramp(x.new_zeros(7, 5) if x.is_contiguous() else x.new_zeros(5, 7).T)


DRAWS = {
    "uniform_": lambda x: x.uniform_(-0.3, 1.7),
    "rand": lambda x: torch.rand(x.shape, dtype=x.dtype),
    "rand_like": torch.rand_like,
    "normal_": lambda x: x.normal_(0.5, 1.3),
    "randn": lambda x: torch.randn(x.shape, dtype=x.dtype),
    "randn out": lambda x: torch.randn(x.shape, out=x.new_empty(0)),
    "randn_like": torch.randn_like,
    "normal of floats": lambda x: torch.normal(1, 2, x.shape, dtype=x.dtype),
    "normal of means": lambda x: torch.normal(ramp(x), 0.3),
    "normal of deviations": lambda x: torch.normal(0.3, ramp(x)),
    "normal of both": lambda x: torch.normal(x.new_ones(1), ramp(x)),
    "log_normal_": lambda x: x.log_normal_(0.1, 0.4),
    "exponential_": lambda x: x.exponential_(1.5),
    "cauchy_": lambda x: x.cauchy_(1, 2),
}
EXACT_DRAWS = {
    "geometric_": lambda x: x.geometric_(0.3),
    "bernoulli_": lambda x: x.bernoulli_(0.3),
    "bernoulli_ of a tensor": lambda x: x.bernoulli_(ramp(x.new_empty(x.shape[-1:]))),
    "bernoulli": lambda x: torch.bernoulli(ramp(x)),
    "bernoulli of a number": lambda x: torch.bernoulli(x, 0.6),
    "dropout": lambda x: F.dropout(ramp(x), 0.5),
    "native_dropout": lambda x: torch.native_dropout(ramp(x), 0.5, True)[0],
    "random_": lambda x: x.random_(),
    "random_ from": lambda x: x.random_(-3, None),
    "randint": lambda x: torch.randint(-5, 1 << x.numel() % 50, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 9),
    "randperm": lambda x: torch.randperm(x.numel(), dtype=x.dtype),
    "multinomial": lambda x: torch.multinomial(rows(x), 1 + x.numel() % 2),
    "multinomial with replacement": lambda x: torch.multinomial(rows(x), 1 + x.numel() % 9, True),
}


def assert_follows(run, tolerance):
    torch.manual_seed(3)
    expected, expected_state = run(), torch.get_rng_state()
    torch.manual_seed(3)
    with exact(random="pytorch"):
        found = run()
    state = torch.get_rng_state()
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    spares = (x[SPARE].clone().view(torch.float64) for x in (state, expected_state))
    torch.testing.assert_close(*spares, rtol=1e-15, atol=0)
    state[SPARE] = expected_state[SPARE]
    assert torch.equal(state, expected_state)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", DRAWS | EXACT_DRAWS)
def test_values_and_state_are_pytorchs(name, dtype):
    draw = (DRAWS | EXACT_DRAWS)[name]
    roundings = 0 if name in EXACT_DRAWS else 2 if dtype.itemsize == 2 else 16
    assert_follows(lambda: [draw(x) for x in blanks(dtype)], roundings * torch.finfo(dtype).eps)


def test_a_uniform_draw_never_reaches_its_end():
    assert_follows(lambda: torch.rand(4000, dtype=torch.bfloat16), 0)


def test_a_generator_of_ones_own_keeps_the_spare_normal():
    def run():
        generator = torch.Generator().manual_seed(1)
        first, state = torch.randn(3, generator=generator), generator.get_state()
        other = torch.Generator().set_state(state)
        return first, torch.randn(2, generator=other), torch.randperm(9, generator=generator)

    assert_follows(run, 1e-6)


def test_weights_masks_and_shuffles_of_a_training_run():
    def run():
        front = nn.Sequential(nn.Conv1d(6, 6, 1), nn.Dropout1d(0.2), nn.AlphaDropout(0.2))
        attention = nn.TransformerEncoderLayer(8, 2, 8, 0.3, batch_first=True)
        embedding, lstm = nn.Embedding(9, 8), nn.LSTM(8, 4, 2, dropout=0.3, batch_first=True)
        nn.init.trunc_normal_(embedding.weight)
        for ids in torch.utils.data.DataLoader(torch.randint(9, (6, 6)), 3, shuffle=True):
            x = checkpoint(attention, front(embedding(ids)), use_reentrant=False)
            F.gumbel_softmax(F.dropout(lstm(x)[0], 0.3)).square().sum().backward()
        return embedding.weight, embedding.weight.grad

    assert_follows(run, 1e-4)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.poisson(torch.ones(3)),
        lambda: torch.binomial(torch.ones(3), torch.ones(3) / 2),
        lambda: torch.distributions.Gamma(1.0, 1.0).sample(),
        lambda: torch.distributions.Beta(1.0, 1.0).sample(),
        lambda: F.rrelu(-torch.ones(3), training=True),
        lambda: torch.randn(3, dtype=torch.complex64),
        lambda: torch.rand(4, 5, out=torch.empty(5, 4).T),
    ],
)
def test_what_is_not_followed_is_refused_and_draws_nothing(draw):
    state = torch.get_rng_state()
    with exact(random="pytorch"), pytest.raises(eg.NotCoveredError):
        draw()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_wrong_call_gets_pytorchs_error():
    with exact(random="pytorch"), pytest.raises(RuntimeError, match="expects to return a"):
        torch.empty(3).uniform_(1, 0)


def test_an_inner_block_inherits_the_choice_and_the_default_stays():
    def drawn(**choice):
        with exact(**choice):
            return torch.rand(4, generator=torch.Generator().manual_seed(0)).tolist()

    ours, theirs = drawn(), drawn(random="pytorch")
    with exact(random="pytorch"):
        assert (drawn(), drawn(random="exactgrad")) == (theirs, ours)
    assert drawn() == ours != theirs
    with pytest.raises(eg.ArgumentError, match="not 'numpy'"):
        drawn(random="numpy")


@pytest.mark.parametrize("backend", ["reference", "numpy", "native"])
def test_the_bits_are_pinned(backend):
    digest = hashlib.sha256()
    torch.manual_seed(0)
    with eg.use_backend(backend), exact(random="pytorch"):
        for dtype in FLOATS:
            for name in ("uniform_", "normal_", "normal of both", "log_normal_", "exponential_"):
                for count in (3, 17):
                    drawn = DRAWS[name](torch.zeros(count, dtype=dtype))
                    digest.update(str([x.hex() for x in drawn.tolist()]).encode())
    assert digest.hexdigest()[:16] == "617fd163efde5cff"


SCRIPT = """
    def draw():
        torch.manual_seed(1)
        drawn.append(torch.rand(3).tolist())

    drawn = []
    thread = threading.Thread(target=draw)
    thread.start()
    thread.join()
    Path("drawn.json").write_text(str(drawn))
    torch.manual_seed(2)
    F.dropout(nn.Linear(4, 9)(torch.randn(5, 4))).square().mean().backward()
"""
IMPORTS = """
    import threading, torch, torch.nn.functional as F
    from pathlib import Path
    from torch import nn
"""


def test_the_golden_names_the_choice_and_verify_follows_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scripts, path = Scripts(IMPORTS, "--torch"), Path("s.json")
    scripts.record(SCRIPT)
    default = path.read_bytes()
    scripts.record(SCRIPT, "--random=exactgrad")
    assert path.read_bytes() == default
    assert json.loads(default)["settings"] == {"args": []}

    scripts.record(SCRIPT, "--random=pytorch")
    golden, in_thread = json.loads(path.read_bytes()), json.loads(Path("drawn.json").read_text())
    assert golden["settings"] == {"args": [], "random": "pytorch"}
    torch.manual_seed(1)
    assert in_thread == [torch.rand(3).tolist()]
    torch.manual_seed(2)
    plain = F.dropout(nn.Linear(4, 9)(torch.randn(5, 4))).square().mean().item()
    assert float(golden["results"][0]["loss"]) == pytest.approx(plain, rel=1e-5)
    assert scripts.verify()["status"] == "same"

    for settings, status in [({}, 1), ({"random": "numpy"}, 2), ({"random": None}, 2)]:
        path.write_text(json.dumps(golden | {"settings": {"args": [], **settings}}))
        assert scripts.verify()["exit"] == status
    assert "--random needs --torch" in str(Scripts("").record("", "--random=pytorch"))
