"""What `diff` says of harmless changes and of planted bugs: the table in docs/differences.md."""

import os
import subprocess
import sys
from pathlib import Path

from exactgrad.torch_audit.trace import trace_script
from exactgrad.traces.comparison import compare_traces
from exactgrad.traces.format import Trace

SCRIPT = Path(__file__).with_name("planted.py")
MODELS = ("mlp", "cnn", "lstm", "transformer", "bfloat16")
_ATTENDING, _LAYER_NORMED = ("transformer", "bfloat16"), ("mlp", "lstm", "transformer", "bfloat16")
OTHER_SIMD = "other-simd"
# PyTorch reads these when it starts.
_OLDEST_SIMD = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
}

# Each with what the table calls it, and the models that have the part.
HARMLESS = {
    OTHER_SIMD: ("Another SIMD level", MODELS),
    "two-threads": ("Two threads", MODELS),
    "no-mkldnn": ("No oneDNN", MODELS),
    "fused-optimizer": ("The fused optimizer", MODELS),
    "math-attention": ("The math kernel of attention", _ATTENDING),
    "attention-by-hand": ("Attention written out", _ATTENDING),
    "norm-by-hand": ("Layer norm written out", _LAYER_NORMED),
}
HARMFUL = {
    "norm-eps": ("A norm's eps of 1e-6 for 1e-5", MODELS),
    "learning-rate": ("The learning rate × 1.001", MODELS),
    "tanh-gelu": ("The tanh GELU", MODELS),
    "no-decay": ("No weight decay", MODELS),
    "coupled-decay": ("Adam for AdamW", MODELS),
    "beta1": ("β₁ of 0.901 for 0.9", MODELS),
    "beta2": ("β₂ of 0.98 for 0.99", MODELS),
    "adam-eps": ("Adam's eps of 1e-7 for 1e-8", MODELS),
    "schedule-off-by-one": ("The schedule one step early", MODELS),
    "clip-threshold": ("Clipping at 0.101 for 0.1", MODELS),
    "loss-scale": ("The loss × 1.001", MODELS),
    "label-smoothing": ("Label smoothing of 0.001", MODELS),
    "dropout-rate": ("Dropout of 0.101 for 0.1", MODELS),
    "frozen-bias": ("One bias frozen", MODELS),
    "stale-gradient": ("No `zero_grad()` at step 4", MODELS),
    "repeated-example": ("One example twice at step 3", MODELS),
    "unbiased-variance": ("The unbiased variance in layer norm", _LAYER_NORMED),
    "norm-momentum": ("Batch norm's momentum of 0.101 for 0.1", ("cnn",)),
    "mask-off-by-one": ("The causal mask off by one", _ATTENDING),
    "attention-scale": ("Attention scaled by 1/√15 for 1/√16", _ATTENDING),
}


# A second model, which is also evaluated and saved, in five settings.
DECODER = SCRIPT.with_name("decoder.py")
SETTINGS = ("adamw", "sgd", "fine-tuning", "autocast", "pure-bfloat16")
DECODER_HARMLESS = ("math", "fused-norm", "recomputed", "loss-by-hand", "foreach")
DECODER_HARMFUL = """
    rope-base rope-direction detached-norm eps-outside padding-counted layer-left-out norms-decayed
    other-rule schedule-length no-clipping average-early last-update-lost metric-unshifted
    wrong-position wrong-weights-saved
""".split()  # noqa: SIM905


def trace(folder, seed, model, change, noise=0):
    """The decoder's bugs come with another kernel of attention, to hide among."""
    args = [model, change, f"seed={seed}", *["math"] * (change in DECODER_HARMFUL)]
    script = DECODER if model in SETTINGS else SCRIPT
    traced = trace_script(script, _path(folder, model, change), args, noise=noise)
    assert traced.problem is None, traced.problem


def compared(folder, model, change):
    return compare_traces(*(Trace(_path(folder, model, it)) for it in ("plain", change)))


def measure(folder, seed, cases):
    """The bugs come with another SIMD level, as they would with an upgrade, to hide among."""
    elsewhere = [case for case in cases if case[1] in (OTHER_SIMD, *HARMFUL)]
    command = [
        sys.executable,
        "-m",
        __name__,
        "--into",
        folder,
        str(seed),
        *map(":".join, elsewhere),
    ]
    subprocess.run(command, env=os.environ | _OLDEST_SIMD, check=True)
    for model in dict(cases):
        trace(folder, seed, model, "plain", noise=3)
    for case in cases:
        if case not in elsewhere:
            trace(folder, seed, *case)
    return {case: compared(folder, *case) for case in cases}


def _path(folder, model, change):
    return os.path.join(folder, f"{model}-{change}.trace")
