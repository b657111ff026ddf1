"""PyTorch's own samples of every operator, forward and backward, on the bridge and without it.

    PYTHONPATH=tests python -m support.operator_samples [--type float32] [PATTERN ...]

prints what is not right, and the counts. A pattern is a name such as `linalg.*`.
"""

import argparse
import hashlib
import json
import re
import textwrap
import time
import traceback
import warnings
from collections import Counter
from contextlib import nullcontext, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from exactgrad import NotCoveredError
from exactgrad.torch import exact
from exactgrad.torch.kernels.table import KERNELS
from exactgrad.torch.mode import observing, outputs
from exactgrad.torch.schemas import by_name, functional_form

# Both relative and absolute. The last is far below an error of binary32.
TOLERANCES = {"float32": 2e-5, "bfloat16": 2**-6, "float64": 1e-11}
SAMPLES, MOST_ELEMENTS = 8, 10_000
PAGE = Path(__file__).parents[2] / "docs" / "torch.md"
_GENERATED = re.compile(r"(?<=<!-- operator samples -->\n).*?(?=<!-- end -->)", re.DOTALL)
# Samples are made on the bridge, to be the same everywhere. These are huge, and plain PyTorch
# draws them alike at every SIMD level, since their ranges are powers of two.
_MADE_PLAINLY = {"grid_sampler_3d"}
# The bridge refuses these, and a step in making their samples too.
_MADE_PLAINLY |= {"sparse.sampled_addmm", "sparse.mm", "linalg.ldl_solve"}
# Of equal elements these may pick any, and the gradient follows the pick.
_FREE_TIES = {"topk", "kthvalue", "median", "nanmedian", "mode"}
# These may give any vector the other sign. Their samples name results that do not depend on it.
_FREE_SIGNS = {"svd", "linalg.svd", "linalg.eigh"}
# In float64, PyTorch's trigamma has a short series, and its hard sigmoid the slope of float32.
_COARSE = {"digamma", "polygamma", "special.polygamma", "nn.functional.hardsigmoid"}
# Absolute errors allowed besides. This gradient is 1 / x less itself, each rounded to 8 bits.
_CANCELLING = {("nn.functional.normalize", "bfloat16"): 0.5}


class Result(NamedTuple):
    operator: str
    type: str
    status: str  # right, unjudged, refused, wrong or crashed
    detail: str = ""
    digest: str = ""
    seconds: float = 0


class Run(NamedTuple):
    values: list
    gradients: list
    returned: list


def name_of(op):
    return op.name + (f".{op.variant_test_name}" if op.variant_test_name else "")


def selected(types, patterns):
    """Without the `empty` family, whose values are what was in memory, and the CUDA jiterator."""
    return [
        (op, type_name)
        for type_name in types
        for op in op_db
        if getattr(torch, type_name) in op.supported_dtypes("cpu")
        and not any(word in op.name for word in ("empty", "jiterator"))
        and any(fnmatchcase(name_of(op), pattern) for pattern in patterns)
    ]


def check(op, type_name, count=SAMPLES, with_oracle=True):
    """An operator is right if every sample that is tried runs and is right, and one could fail."""
    dtype, digest, refusal = getattr(torch, type_name), hashlib.sha256(), None
    label, judged, is_random = (name_of(op), type_name), {}, False
    try:
        with nullcontext() if op.name in _MADE_PLAINLY else exact():
            samples = _samples(op, dtype, count)
        for number, sample in enumerate(samples):
            draws = []
            try:
                with exact(), observing(_keeping(draws)):
                    ours = _run(op, sample, dtype, dtype)
            except NotCoveredError as error:
                refusal = refusal or re.sub(r" (at|via) \S+:\d+", "", str(error))
                continue
            digest.update(_encoded(ours.returned + ours.gradients))
            is_random |= bool(draws)
            if with_oracle and (fault := _fault(op, sample, type_name, ours, draws, judged)):
                return Result(*label, "wrong", f"sample {number}: {fault}")
    except Exception:
        return Result(*label, "crashed", traceback.format_exc(-3))
    if refusal or not samples:
        return Result(*label, "refused", refusal or "it has no samples", digest.hexdigest()[:16])
    doubts = [f"no sample would show a wrong {part}" for part in judged if not judged[part]]
    doubt = "it draws random numbers" if is_random else "".join(doubts[:1])
    status = "right" if judged and not doubt else "unjudged"
    return Result(*label, status, doubt, digest.hexdigest()[:16])


def _samples(op, dtype, count):
    """A few, evenly spread over those that are small. Each is (arguments, keywords, finish)."""
    has_backward = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    made = [
        ((x.input, *x.args), x.kwargs, x.output_process_fn_grad)
        for x in op.sample_inputs("cpu", dtype, requires_grad=has_backward)
    ]
    sizes = [sum(x.numel() for x in _tensors(sample)) for sample in made]
    limit = max(MOST_ELEMENTS, min(sizes, default=0))
    small = [sample for sample, size in zip(made, sizes, strict=True) if size <= limit]
    places = {i * (len(small) - 1) // max(count - 1, 1) for i in range(count if small else 0)}
    return [small[place] for place in sorted(places)]


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _run(op, sample, dtype, working):
    """On copies of the operands, in which `working` stands for `dtype`."""

    def copied(x):
        own, source = working if x.dtype is dtype else x.dtype, x.detach()
        if x.layout is not torch.strided:
            return source.to(own, copy=True).requires_grad_(x.requires_grad)
        memory = source.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)
        copy = memory.to(own, copy=True).as_strided(x.shape, x.stride(), x.storage_offset())
        return copy.requires_grad_(x.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, copied, sample[:2])
    sources = [x for x in _tensors((args, kwargs)) if x.requires_grad]
    torch.manual_seed(0)
    returned = op(*args, **kwargs)
    finished = sample[2](returned)
    ends = [y for y in _tensors(finished) if y.requires_grad] if sources else []
    ends = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in ends]
    seeds = [(torch.arange(y.numel()) * 5 % 7 - 2).to(y.dtype).view(y.shape) for y in ends]
    gradients = torch.autograd.grad(ends, sources, seeds, allow_unused=True) if ends else []
    values = tree_leaves(finished if op.name in _FREE_SIGNS else returned)
    return Run(values, list(gradients), tree_leaves(returned))


def _real(x):
    x = x.detach().to_dense().resolve_conj().resolve_neg()
    return torch.view_as_real(x) if x.is_complex() else x


def _encoded(values):
    """Types, shapes and bits, with one pattern for every NaN."""
    parts = []
    for x in values:
        if isinstance(x, torch.Tensor):
            wide = _real(x).double() if _real(x).is_floating_point() else _real(x)
            wide = wide.masked_fill(wide.isnan(), torch.nan) if wide.is_floating_point() else wide
            parts += [f"{x.dtype}{list(x.shape)}".encode(), wide.numpy().tobytes()]
        elif isinstance(x, int | float):
            parts.append(repr(x).encode())
    return b"".join(parts)


# The oracle


def _is_random(operator):
    kernel = KERNELS.get(functional_form(operator))
    return kernel is not None and kernel.style == "random"


def _keeping(draws):
    def keep(operator, args, kwargs, result):
        if _is_random(operator):
            draws.append([x.detach().clone() for x in outputs(operator, args, kwargs, result)])

    return keep


class _SameChoices(TorchDispatchMode):
    """Gives plain PyTorch a stable sort and the bridge's random numbers, so that the rest compares.

    Of a sampler itself this checks the shape and the type. Its values have statistical tests.
    """

    def __init__(self, draws):
        super().__init__()
        self.draws = iter(draws)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.sort.default or operator is torch.ops.aten.sort.stable:
            x, *options = by_name(operator, args, kwargs or {}).values()
            return x.sort(stable=True, dim=options[-2], descending=options[-1])
        result = operator(*args, **(kwargs or {}))
        if _is_random(operator):
            own = outputs(operator, args, kwargs or {}, result)
            for target, drawn in zip(own, next(self.draws), strict=True):
                target.detach().copy_(drawn.view(target.shape))
        return result


def _plain_run(op, sample, dtype, working, draws):
    with _SameChoices(draws) if draws or "sort" in op.name else nullcontext():
        return _run(op, sample, dtype, working)


def _fault(op, sample, type_name, ours, draws, judged):
    """What is wrong with our run, or None. `judged` notes the parts that could have failed."""
    dtype = getattr(torch, type_name)
    plain = wide = _plain_run(op, sample, dtype, dtype, draws)
    if dtype is not torch.float64:
        with suppress(RuntimeError):  # an argument may name the narrow type
            wide = _plain_run(op, sample, dtype, torch.float64, draws)
    tolerance = max(TOLERANCES[type_name], 1e-7 if op.name in _COARSE else 0)
    if op.name in _FREE_TIES and _picks_other_ties(sample, ours.values, plain.values):
        ours, plain, wide = (Run(run.values[:1], [], []) for run in (ours, plain, wide))
    for part, *lists in zip(("result", "gradient"), ours, plain, wide, strict=False):
        if len(lists[0]) != len(lists[1]):
            return f"{len(lists[0])} {part}s in place of {len(lists[1])}"
        slack = _CANCELLING.get((op.name, type_name), 0) if part == "gradient" else 0
        for place, values in enumerate(zip(*lists, strict=False)):
            if fault := difference(*values, tolerance, slack):
                return f"{part} {place} {fault}"
            if values[0] is not None and not judged.get(part):
                judged[part] = _could_fail(*values, tolerance, slack)
    return None


def _could_fail(ours, plain, wide, tolerance, slack):
    """Whether we have PyTorch's very values, or a slightly larger result would be caught."""
    if not isinstance(ours, torch.Tensor):
        return True
    if _encoded([ours + 0]) == _encoded([plain + 0]):
        return bool((ours == ours).any())
    return bool(difference(ours * (1 + 8 * tolerance), plain, wide, tolerance, slack))


def _picks_other_ties(sample, ours, plain):
    """Whether our indices differ from PyTorch's, but are distinct and name the same values."""
    if len(ours) != 2 or ours[1].shape != plain[1].shape or ours[1].equal(plain[1]):
        return False
    x, picks = sample[0][0].detach(), ours[1]
    for axis in range(x.ndim):
        index, values = (y if y.ndim == x.ndim else y.unsqueeze(axis) for y in (picks, ours[0]))
        with suppress(RuntimeError):
            are_distinct = index.sort(axis).values.diff(dim=axis).all()
            if are_distinct and not difference(x.gather(axis, index), values, values, 0):
                return True
    return False


def difference(ours, plain, wide, tolerance, slack=0):
    """How `ours` differs from PyTorch's result in its own type and from that in float64, or None.

    An element must be near one of the two. PyTorch's own error is allowed twice over, since the
    steps of a composite operator round as they do in PyTorch.
    """
    if not (isinstance(ours, torch.Tensor) and isinstance(plain, torch.Tensor)):
        is_same = type(ours) is type(plain) and (ours == plain or repr(ours) == repr(plain))
        return None if is_same else f"is {ours!r}, not {plain!r}"
    if (ours.dtype, ours.shape) != (plain.dtype, plain.shape):
        return f"is {ours.dtype}{list(ours.shape)}, not {plain.dtype}{list(plain.shape)}"
    if not isinstance(wide, torch.Tensor) or wide.shape != plain.shape:
        wide = plain
    ours, plain, wide = map(_real, (ours, plain, wide))
    if ours.is_floating_point():
        ours, plain, wide = ours.double(), plain.double(), wide.double()
        errors = (plain - wide).abs().nan_to_num(0, 0, 0)
        slack += tolerance + 2 * (errors.max().item() if errors.numel() else 0)
        is_near = ours.isclose(plain, tolerance, tolerance, equal_nan=True)
        is_near |= ours.isclose(wide, tolerance, slack, equal_nan=True)
    else:
        is_near = (ours == plain) | (ours == wide)
    if is_near.all():
        return None
    at = tuple((~is_near).nonzero()[0].tolist())
    found = f"{ours[at].item()}, not {plain[at].item()} (in float64 {wide[at].item()})"
    return f"differs at {int((~is_near).sum())} of {ours.numel()}: at {list(at)} it is {found}"


# The docs


def documented():
    return _GENERATED.search(PAGE.read_text("utf-8")).group()


def documentation(results):
    """The counts, and the operators that are refused, each under the types in which it is."""
    lines = ["", "| Type | Operators | Right | Unjudged | Refused |", "| --- " * 5 + "|"]
    for type_name in TOLERANCES:
        counts = Counter(x.status for x in results if x.type == type_name)
        cells = type_name, counts.total(), counts["right"], counts["unjudged"], counts["refused"]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    groups = {}
    for name in sorted({x.operator for x in results if x.status == "refused"}):
        own = [x for x in results if x.operator == name]
        types = [x.type for x in own if x.status == "refused"]
        title = "Refused" if len(types) == len(own) else f"Refused only in {' and '.join(types)}"
        groups.setdefault(title, []).append(f"`{name.removeprefix('nn.functional.')}`")
    for title, names in sorted(groups.items()):
        lines += ["", *textwrap.wrap(f"**{title}:** {', '.join(names)}.", 100)]
    return "\n".join([*lines, "", ""])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--type", action="append", choices=TOLERANCES, dest="types")
    parser.add_argument("--samples", type=int, default=SAMPLES, help="the most for an operator")
    parser.add_argument("--no-oracle", action="store_true", help="only run and digest")
    parser.add_argument("--json", type=Path, help="write every result to this file")
    parser.add_argument("--write-docs", action="store_true", help="rewrite the list in torch.md")
    options = parser.parse_args()
    if options.write_docs and (options.types or options.patterns != ["*"] or options.no_oracle):
        parser.error("--write-docs needs the whole run")
    torch.set_num_threads(1)
    # Each sample is seeded, and seeding the absent accelerators would take a third of the time.
    torch.manual_seed = torch.default_generator.manual_seed
    warnings.simplefilter("ignore")
    results = []
    for op, type_name in selected(options.types or TOLERANCES, options.patterns):
        start = time.process_time()
        result = check(op, type_name, options.samples, not options.no_oracle)
        results.append(result._replace(seconds=time.process_time() - start))
        if result.detail:
            print(f"{result.status} {type_name} {result.operator}: {result.detail}", flush=True)
    for type_name in options.types or TOLERANCES:
        print(type_name, dict(Counter(x.status for x in results if x.type == type_name)))
    if options.json:
        options.json.write_text(json.dumps(results), "utf-8")
    if options.write_docs:
        page = _GENERATED.sub(lambda _: documentation(results), PAGE.read_text("utf-8"))
        PAGE.write_text(page, "utf-8")
    return any(x.status in ("wrong", "crashed") for x in results)


if __name__ == "__main__":
    raise SystemExit(main())
