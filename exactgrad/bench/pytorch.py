"""Functions and whole models against PyTorch and transformers, which are both extras."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any

from exactgrad import models, nn, ops, optim
from exactgrad.backends.arrays import Indices
from exactgrad.backends.selection import current_backend, use_backend
from exactgrad.bench.peaks import with_peak
from exactgrad.bench.timing import Result, Work, in_turns
from exactgrad.io.packages import importing
from exactgrad.random import Generator
from exactgrad.tape import no_grad
from exactgrad.tensors import array_of

_SHAPE = (1024, 1024)

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
_TIME_GOAL, MEMORY_GOAL = 0.8, 1.1
_GRADIENTS, _BRIDGE_TOKENS = "gradients, 128 tokens", 128
_NARROW_GOAL, _NARROW, _WIDE = 1.2, "bfloat16", "float32"
_SMALL = models.LlamaConfig(hidden_size=128, intermediate_size=448, num_hidden_layers=4)
_SMALL_BATCH = (8, 128)
_PROMPT, _DECODED = 16, 32
_SLOW_ROUNDS = 3

_Task = Callable[[Any, Indices], None]

PEER = "PyTorch"


def _there_and_back(function: Callable[[Any], Any], x: Any, g: Any) -> None:
    x.grad = None
    function(x).backward(g)


def functions(threads: int, rounds: int) -> Iterator[Result]:
    """Against PyTorch's, whose exp is not correctly rounded."""
    x, g = (Generator(seed).normal(_SHAPE) for seed in range(2))
    with torch_on(threads) as torch:
        their_x, their_g = (torch.from_numpy(tensor.numpy()) for tensor in (x, g))
        leaf, their_leaf = x.detach().requires_grad_(), their_x.clone().requires_grad_()
        their_norm = partial(torch.layer_norm, normalized_shape=_SHAPE[-1:])
        cases: dict[str, tuple[Work, Work, float]] = {
            "exp": (partial(ops.exp, x), partial(torch.exp, their_x), 1.0),
            "softmax and back": (
                partial(_there_and_back, ops.softmax, leaf, g),
                partial(_there_and_back, partial(torch.softmax, dim=-1), their_leaf, their_g),
                1.1,
            ),
            "layer norm and back": (
                partial(_there_and_back, ops.layernorm, leaf, g),
                partial(_there_and_back, their_norm, their_leaf, their_g),
                1.0,
            ),
        }
        for name, (ours, theirs, goal) in cases.items():
            times = in_turns({"ours": ours, PEER: theirs}, rounds, threads)
            work = f"{name}, {_SHAPE[0]} × {_SHAPE[1]}"
            yield Result(work, threads, times["ours"], PEER, times[PEER], goal)


def _ids(*shape: int) -> Indices:
    return Generator(0).integers(0, _SMALL.vocab_size, shape)


def our_gradients(model: Any, ids: Indices) -> None:
    model.zero_grad()
    model.loss(ids).backward()


def their_gradients(model: Any, ids: Indices) -> None:
    tokens = peer_module("torch").from_numpy(ids)
    model.zero_grad()
    model(tokens, labels=tokens, use_cache=False).loss.backward()


def _our_decoding(model: Any, ids: Indices) -> None:
    be, cache = current_backend(), nn.KVCache()
    with no_grad():
        for _ in range(_DECODED):
            ids = be.argmax(array_of(model.last_logits(ids, cache=cache), be)).reshape(1, 1)


def _their_decoding(model: Any, ids: Indices) -> None:
    """A bare loop, which is quicker than `generate`."""
    torch = peer_module("torch")
    tokens, cache = torch.from_numpy(ids), None
    with torch.inference_mode():
        for _ in range(_DECODED):
            output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values


_SMOLLM_WORK: dict[str, tuple[int, _Task, _Task]] = {
    _GRADIENTS: (128, our_gradients, their_gradients),
    "gradients, 1,024 tokens": (1024, our_gradients, their_gradients),
    f"decoding {_DECODED} tokens": (_PROMPT, _our_decoding, _their_decoding),
}


def training_step(threads: int, rounds: int) -> Iterator[Result]:
    def step(gradients: _Task, model: Any, optimizer: Any) -> None:
        gradients(model, ids)
        optimizer.step()

    ids = _ids(*_SMALL_BATCH)
    ours = models.Llama(_SMALL, generator=Generator(0))
    with torch_on(threads) as torch, TemporaryDirectory() as folder:
        models.save(ours, folder)
        theirs = _peer_model(folder).train()
        sides = {
            "ours": partial(step, our_gradients, ours, optim.AdamW(ours.parameters())),
            PEER: partial(step, their_gradients, theirs, torch.optim.AdamW(theirs.parameters())),
        }
        times = in_turns(sides, rounds, threads)
    goal = 0.55 if threads == 1 else 0.6
    yield Result("AdamW step, 1M Llama", threads, times["ours"], PEER, times[PEER], goal)


def smollm(threads: int, rounds: int) -> Iterator[Result]:
    with torch_on(threads):
        theirs, ours = _peer_model(SMOLLM), models.load(SMOLLM)
        for work, (length, our_task, their_task) in _SMOLLM_WORK.items():
            ids = _ids(1, length)
            sides = {"ours": partial(our_task, ours, ids), PEER: partial(their_task, theirs, ids)}
            times = in_turns(sides, min(rounds, _SLOW_ROUNDS), threads)
            yield Result(f"SmolLM2 {work}", threads, times["ours"], PEER, times[PEER], _TIME_GOAL)


def bridge(threads: int, rounds: int) -> Iterator[Result]:
    """One transformers model outside `exact()`, inside it, and inside it in bfloat16."""
    with torch_on(threads):
        from exactgrad.torch import exact

        plain, narrow = (
            partial(their_gradients, _peer_model(SMOLLM, dtype), _ids(1, _BRIDGE_TOKENS))
            for dtype in (_WIDE, _NARROW)
        )
        sides = {"ours": exact()(plain), _NARROW: exact()(narrow), PEER: plain}
        times = in_turns(sides, min(rounds, _SLOW_ROUNDS), threads)
    work = f"SmolLM2 in exact(), {_BRIDGE_TOKENS} tokens"
    yield Result(work, threads, times["ours"], PEER, times[PEER], _TIME_GOAL)
    work = f"SmolLM2 in exact(), {_NARROW}"
    yield Result(work, threads, times[_NARROW], _WIDE, times["ours"], _NARROW_GOAL)
    if sys.platform == "linux" and threads == 1:
        ours, wide = (_peak_of(current_backend().name, dtype) for dtype in (_NARROW, _WIDE))
        yield Result(work, None, ours, _WIDE, wide, 1.0, unit="B")
        work, theirs = f"SmolLM2 in exact(), {_BRIDGE_TOKENS} tokens", _peak_of(PEER, _GRADIENTS)
        yield Result(work, None, wide, PEER, theirs, MEMORY_GOAL, unit="B")


def small_models(threads: int, rounds: int) -> Iterator[Result]:
    """A training step inside `exact()` and outside it. The goals are for one thread."""
    with torch_on(threads):
        from exactgrad.bench import small_models as small
        from exactgrad.torch import exact

        for work, task, goal in (
            ("encoder layer", small.encoder_layer, 1.2),
            ("nanoGPT", small.nano_gpt, 1.2),
            ("CNN", small.cnn, 1.5),
            ("LSTM", small.lstm, 2.5),
            ("MLP", small.mlp, 4.5),
        ):
            sides = {"ours": small.training_step(task), PEER: small.training_step(task)}
            times = in_turns(sides, rounds, threads, within={"ours": exact})
            own_goal = goal if threads == 1 else None
            yield Result(f"{work} in exact()", threads, times["ours"], PEER, times[PEER], own_goal)


def memory(rounds: int) -> Iterator[Result]:
    """The peak resident size of a process that loads the model and does the work once."""
    peer_module("transformers")
    for work in _SMOLLM_WORK:
        ours, theirs = (_peak_of(side, work) for side in (current_backend().name, PEER))
        yield Result(f"SmolLM2 {work}", None, ours, PEER, theirs, MEMORY_GOAL, unit="B")


def _peak_of(side: str, work: str) -> float:
    return with_peak(partial(_work_once, side, work))[1]


def _work_once(side: str, work: str) -> None:
    """`work` may also be a type, for the gradients inside `exact()`."""
    if work in (_NARROW, _WIDE):
        from exactgrad.torch import exact

        model = _peer_model(SMOLLM, work)
        with use_backend(side), exact():
            their_gradients(model, _ids(1, _BRIDGE_TOKENS))
    elif side == PEER:
        length, _, their_task = _SMOLLM_WORK[work]
        their_task(_peer_model(SMOLLM), _ids(1, length))
    else:
        length, our_task, _ = _SMOLLM_WORK[work]
        with use_backend(side):
            our_task(models.load(SMOLLM), _ids(1, length))


def peer_module(name: str) -> Any:
    with importing(name, advice=f"this benchmark needs: pip install {name}"):
        return import_module(name)


@contextmanager
def torch_on(threads: int) -> Iterator[Any]:
    torch = peer_module("torch")
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield torch
    finally:
        torch.set_num_threads(before)


def _peer_model(name: str, dtype: str = _WIDE) -> Any:
    """As a user gets it: eager PyTorch with its own fused attention."""
    transformers = peer_module("transformers")
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
