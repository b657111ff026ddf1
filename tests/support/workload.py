"""A little of all that a hostile process could spoil. Importing it imports the whole library."""

import json
from hashlib import sha256

import exactgrad as eg
from exactgrad.goldens.chain import digest_of
from exactgrad.goldens.format import golden_bytes
from exactgrad.goldens.record import record
from exactgrad.models.configs import config_to_json
from exactgrad.models.llama import LlamaConfig
from support.goldens import HEADER, RUN
from support.seam import threads


def product(order="runs"):
    """Worth several threads, with sums that cross a run; half of the rows are subnormal."""
    with eg.use_order(order), threads(3):
        x = eg.tensor(eg.random.Generator(1).integers(-(2**30), 2**30, (2, 300)))
        rows = eg.tensor([["1e-9"], ["1e-39"]] * 60) * eg.pattern_init((120, 300), 3)
        return digest_of((rows @ (eg.pattern_init((120, 300), 5) * x[0]).T).numpy())


def training():
    """A whole golden as it is written, then the library's default literals, and printing."""
    w = eg.random.Generator(2).normal((2, 3))
    w.requires_grad = True
    optimizer, norm = eg.optim.AdamW([w]), eg.nn.RMSNorm(3)
    eg.sum(norm(w * 1e-3) * [0.1, 0.7, 1e-40]).backward()
    eg.optim.clip_grad_norm_(w, 0.01)
    optimizer.step()
    tiny = eg.tensor([1e-40, 3e-45, 0.1]) * 0.3
    return {
        "golden": sha256(golden_bytes(record(HEADER, RUN))).hexdigest(),
        "printed": f"{w} {w.grad} {tiny} {tiny.tolist()} {tiny[0]:.6e} {bool(tiny[1])}",
        "config": json.dumps(config_to_json(LlamaConfig())),
    }


def outcome(backend):
    """The results, or the message of the refusal."""
    try:
        with eg.use_backend(backend):
            return training() | ({} if backend == "reference" else {"product": product()})
    except eg.FloatingPointStateError as error:
        return str(error)
