"""What a script's models return is pinned, whether or not it trains."""

import json
from pathlib import Path

import pytest

from support.goldens import exactgrad
from support.watched import Scripts, as_first_version

PRELUDE = """
    import collections, dataclasses, itertools, multiprocessing, types
    from concurrent.futures import ThreadPoolExecutor
    import numpy, torch
    from torch import nn

    model = nn.Sequential(nn.Linear(3, 2), nn.Tanh())
    x = torch.randn(4, 3)

    @torch.no_grad()
    def evaluate(scale=1):
        model(x * scale)

    def step():
        model(x).sum().backward()

    def returning(result):
        type("Model", (nn.Module,), {"forward": lambda self: result})()()
"""
OPTIMIZER = "torch.optim.SGD(model.parameters())\n"


@pytest.fixture
def scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Scripts(PRELUDE, "--torch")


def outputs():
    entries = json.loads(Path("s.json").read_text())["results"]
    return [[pin["name"] for pin in entry.get("outputs", [])] for entry in entries]


@pytest.mark.parametrize(
    "call",
    [
        "evaluate(n)",
        "model(x * n)",
        "torch.inference_mode()(model)(x * n)",
        "torch.vmap(model)(x * n)",
        "ThreadPoolExecutor(1).submit(evaluate, n).result()",
    ],
)
@pytest.mark.parametrize("before", ["", OPTIMIZER])
def test_each_call_is_a_step(scripts, call, before):
    assert scripts.record(f"{before}for n in 1, 2, 3: {call}")["steps"] == 3
    assert outputs() == [["Sequential"]] * 3
    assert scripts.verify()["exit"] == 0
    difference = scripts.verify(f"{before}for n in 1, 2.5, 3: {call}")["difference"]
    assert (difference["step"], difference["tensors"][0]["kind"]) == (2, "outputs")
    assert "suspect a change in the program" in difference["notes"][0]


@pytest.mark.parametrize(
    "source",
    [
        "while True: evaluate()",
        "while True: model(x)",
        f"{OPTIMIZER}while True: returning(x)",
        f"{OPTIMIZER}while True: evaluate(); step()",
    ],
)
def test_an_endless_script_stops(scripts, source):
    assert scripts.record(source, "--steps=3")["steps"] == 3
    assert scripts.verify()["exit"] == 0


@pytest.mark.parametrize(
    "result",
    [
        "(None, [{'a': x * N}])",
        "types.SimpleNamespace(a=(x * N).bfloat16())",
        "dataclasses.make_dataclass('Out', ['a'], slots=True)(x * N)",
        "torch.distributions.Normal(x * N, 1)",
        "torch.tensor([2**60 + N])",
        "torch.tensor(N == 1)",
        "torch.complex(x, x * N)",
        "N / 2",
        "str(N)",
        "bytes([N])",
        "2**70 + N",
        "collections.deque([x * N])",
        "{'a': x * N}.values()",
        "{x * N, *(x + n for n in range(5))}",
        "numpy.array([N, None])",
        "numpy.array([str(N)])",
        "[out := type('Out', (), {'__slots__': ['a']})(), setattr(out, 'a', x * N)]",
    ],
)
def test_every_number_in_a_result_counts(scripts, result):
    assert scripts.record(f"N = 1\nreturning({result})")["exit"] == 0
    assert scripts.verify()["exit"] == 0
    assert scripts.verify(f"N = 2\nreturning({result})")["difference"]["tensors"]


@pytest.mark.parametrize("call", ["evaluate(n)", "model(x * n)"])
@pytest.mark.parametrize("changed", [0, 39])
def test_evaluation_between_steps_goes_with_the_next(scripts, call, changed):
    source = f"step()\nfor i in range(40): n = 1 + (i == CHANGED); {call}\nstep()"
    assert scripts.record(source.replace("CHANGED", "-1"))["steps"] == 2
    first, second = outputs()
    assert (first, len(second), second[-1]) == ([], 33, "later calls")
    assert scripts.verify()["exit"] == 0
    assert scripts.verify(source.replace("CHANGED", str(changed)))["difference"]["step"] == 2


def test_evaluation_after_the_last_step_is_in_the_ending(scripts):
    assert scripts.record("step(); evaluate(1)")["steps"] == 1
    assert scripts.verify("step(); evaluate(1); print(model(x))")["exit"] == 0
    assert scripts.verify("step(); evaluate(2)")["difference"]["is_ending"]
    longer = scripts.verify("step(); evaluate(1); evaluate(3)")["difference"]
    assert longer["notes"][0].startswith("this run returned a float32 tensor")


def test_a_metric_between_steps_is_pinned(scripts):
    source = """
        for labels in 0, {}:
            with torch.no_grad():
                print((model(x) - labels).abs().mean().item())
            loss = model(x).sum()
            {}
            loss.backward()
    """
    scripts.record(source.format(1, "print(loss.item())"))
    assert scripts.verify(source.format(1, ""))["exit"] == 0
    assert scripts.verify(source.format(2, ""))["exit"] == 1
    report = exactgrad("verify", "s.json", "--script=script.py").output
    assert "in an evaluation between steps" in report
    assert "script.py:4" in report


def test_a_backward_that_fails_hides_no_evaluation(scripts):
    source = "step(); evaluate({})\ntry: x.sum().backward()\nexcept RuntimeError: pass"
    scripts.record(source.format(1))
    assert [scripts.verify(source.format(n))["exit"] for n in (1, 2)] == [0, 1]


def test_a_golden_of_the_first_version_sees_no_calls(scripts):
    scripts.record("step(); step()")
    as_first_version()
    assert scripts.verify("evaluate(); step(); evaluate(); step()")["exit"] == 0


def test_a_loaders_transforms_are_no_models(scripts):
    loader = "torch.utils.data.DataLoader(x, 4, collate_fn=lambda _: nn.ReLU()(x), num_workers={})"
    assert scripts.record(f"for batch in {loader.format(0)}: model(batch)")["steps"] == 1
    assert scripts.verify(f"for batch in {loader.format(1)}: model(batch)")["exit"] == 0


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("pool = ThreadPoolExecutor(2)\npool.submit(evaluate); pool.submit(evaluate)", "race"),
        (
            "evaluate()\nmultiprocessing.get_context('fork').Process(target=evaluate).start()",
            "another process",
        ),
        ("print(x + 1)", "never called, nor any module"),
    ],
)
def test_what_cannot_be_pinned_is_refused(scripts, source, cause):
    report = scripts.record(source)
    assert (report["exit"], cause in report["error"]) == (2, True)


GENERATE = """
    from transformers import GPT2Config, GPT2LMHeadModel
    config = GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2, eos_token_id=None)
    model = GPT2LMHeadModel(config).eval()
    tokens = model.generate(torch.tensor([[1, 2]]), max_new_tokens=4, do_sample=True, top_k=50)
    print(tokens)
"""


def test_each_generated_token_is_a_step(scripts):
    assert scripts.record(GENERATE)["steps"] == 4
    assert outputs() == [["GPT2LMHeadModel.logits"]] * 4
    assert scripts.verify()["exit"] == 0
    assert scripts.verify(GENERATE.replace("top_k=50", "top_k=1"))["difference"]["step"] == 2
