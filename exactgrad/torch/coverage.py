"""Which calls the bridge covers, and how PyTorch runs those that are exact as they stand.

An operation is exact if it only makes, moves or compares values. Any other needs a kernel of ours.
"""

from enum import Enum
from functools import cache, reduce
from typing import Any, NamedTuple

import torch

from exactgrad.backends import fpstate
from exactgrad.errors import FloatingPointStateError, NotCoveredError
from exactgrad.torch.arrays import resize
from exactgrad.torch.kernels.table import KERNELS, Kernel, Operator, aten
from exactgrad.torch.schemas import (
    Args,
    Kwargs,
    by_name,
    functional_form,
    name_of,
    out_names,
    tensors_in,
    without_options,
    written,
)

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
UNKNOWN = "it is neither replaced nor known to be exact"

_MAKING = """
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided zeros zeros_like
    new_zeros ones ones_like new_ones full full_like new_full scalar_tensor eye fill zero
    _efficientzerotensor lift lift_fresh lift_fresh_copy _new_zeros_with_same_feature_meta
"""
_MOVING = """
    clone copy _to_copy cat stack _stack repeat flip roll rot90 tril triu where masked_fill
    masked_select masked_scatter masked_scatter_backward index _unsafe_index index_select gather
    take index_fill index_copy embedding constant_pad_nd diag_embed block_diag
    reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d im2col
    pixel_shuffle pixel_unshuffle channel_shuffle copysign
    select_backward slice_backward diagonal_backward
    select_scatter slice_scatter diagonal_scatter as_strided_scatter
    _unsafe_view unsafe_split unsafe_split_with_sizes _reshape_copy set resize resize_as
    _local_scalar_dense is_pinned is_same_size is_set_to _has_same_storage_numel
    _assert_async _assert_tensor_metadata _pack_padded_sequence
"""
_COMPARING = """
    eq ne lt le gt ge equal isnan isinf isposinf isneginf isin signbit any all
    nonzero nonzero_static count_nonzero logical_and logical_or logical_xor logical_not
    searchsorted bucketize _is_all_true _is_any_true _nested_tensor_from_mask_left_aligned
"""
_EXACT_NAMES = frozenset((_MAKING + _MOVING + _COMPARING).split())
# These only move values, unless they are asked to add them up.
_PLACING = frozenset({"index_put", "_index_put_impl", "_unsafe_index_put", "scatter"})
# Even on integers these compute in floats inside, or leave ties to a library or to the threads.
_NEVER = """
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa logspace mode put
"""
_NEVER_EXACT = frozenset(_NEVER.split())

# Threads race for an index that comes twice.
_RACING = frozenset({"index_put", "_index_put_impl", "_unsafe_index_put", "index_copy"})


class Kind(Enum):
    EXACT = "exact"
    REPLACED = "replaced"
    RANDOM = "random"
    COMPOSITE = "composite"  # PyTorch spells it in other operations; seen under inference_mode
    NOT_COVERED = "not covered"


class Verdict(NamedTuple):
    kind: Kind
    reason: str = ""  # why it is not covered


_EXACT, _REPLACED = Verdict(Kind.EXACT), Verdict(Kind.REPLACED)


def classify(operator: Operator, args: Args, kwargs: Kwargs) -> Verdict:
    """An unknown operation on integers counts as exact here; see `made_unknown_floats`."""
    usual = _usual_verdict(operator)
    if usual is _EXACT or (usual and not kwargs and _is_usual(args)):
        return usual
    tensors = list(tensors_in((*args, *kwargs.values())))
    if verdict := _by_device(tensors, kwargs.get("device")):
        return verdict
    if (form := functional_form(operator)) is not None:
        named = by_name(operator, args, kwargs)
        for name in out_names(operator):
            del named[name]
        kernel = KERNELS[form]
        if kernel.when is None or kernel.when(*without_options(named)):
            return _by_dtype(kernel, named, written(operator, args, kwargs))
    if _is_composite(operator):
        return Verdict(Kind.COMPOSITE)
    if _is_exact(operator, args, kwargs):
        return _EXACT
    if _plain_name(operator).startswith("_foreach_"):
        return _REPLACED
    has_floats = any(_is_float(x.dtype) for x in tensors) or _is_float(kwargs.get("dtype"))
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    if has_floats or is_random or _plain_name(operator) in _NEVER_EXACT:
        return Verdict(Kind.NOT_COVERED, UNKNOWN)
    return _EXACT


@cache
def _usual_verdict(operator: Operator) -> Verdict | None:
    """Most calls need no closer look: views, and kernels whose tensors are all `_is_usual`."""
    if _only_views(operator) and not _is_composite(operator):
        return _EXACT
    kernel = KERNELS.get(functional_form(operator))
    return _REPLACED if kernel and kernel.style != "random" and not kernel.when else None


def _is_usual(args: Args) -> bool:
    for x in args:
        if isinstance(x, torch.Tensor):
            is_dense = x.layout is torch.strided and not x.is_nested
            if not (x.dtype is torch.float32 and x.is_cpu and is_dense):
                return False
        elif type(x) not in (int, float, bool):
            return False
    return bool(args) and isinstance(args[0], torch.Tensor)


def _by_device(tensors: list[torch.Tensor], device: Any) -> Verdict | None:
    devices = {x.device.type for x in tensors if not x.is_cpu}
    if device is not None:
        devices.add(torch.device(device).type)
    if "meta" in devices:  # no values, so no bits
        return _EXACT
    if others := devices - {"cpu"}:
        return Verdict(Kind.NOT_COVERED, f"it runs on {min(others)}, and only the CPU is covered")
    if any(x.layout is not torch.strided or x.is_nested or x.is_quantized for x in tensors):
        return Verdict(Kind.NOT_COVERED, "sparse, nested and quantized tensors are not covered")
    return None


def _by_dtype(kernel: Kernel, named: Kwargs, targets: list[torch.Tensor]) -> Verdict:
    if kernel.style == "random":
        return Verdict(Kind.RANDOM)
    tensors = list(tensors_in(named.values()))
    floats = [x for x in tensors if _is_float(x.dtype)]
    dtypes = [x.dtype for x in floats]
    if asked := named.get("dtype"):
        dtypes = [asked] if floats or _is_float(asked) or kernel.floats_integers else []
    elif not tensors and targets:
        dtypes = [x.dtype for x in targets if _is_float(x.dtype)]
    elif kernel.style == "elementwise":
        dtypes = _promoted(kernel, named, floats)
    if not dtypes:
        return _EXACT
    for dtype in (*dtypes, *(x.dtype for x in targets if _is_float(x.dtype))):
        if dtype is not torch.float32:
            name = str(dtype).removeprefix("torch.")
            return Verdict(Kind.NOT_COVERED, f"it computes in {name}, and only float32 is covered")
    return _REPLACED


def _promoted(kernel: Kernel, named: Kwargs, floats: list[torch.Tensor]) -> list[torch.dtype]:
    """PyTorch's rule: tensors with axes outrank those without, which outrank Python's numbers."""
    kinds = {type(value) for name, value in named.items() if name != "alpha"}
    if complex in kinds or any(x.is_complex() for x in floats):
        return [torch.complex64]
    if floats:
        leading = [x for x in floats if x.ndim] or floats
        return [reduce(torch.promote_types, {x.dtype for x in leading})]
    divides = kernel.floats_integers and not named.get("rounding_mode")
    return [torch.get_default_dtype()] if divides or float in kinds else []


def _is_float(dtype: Any) -> bool:
    return isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)


@cache
def _is_composite(operator: Operator) -> bool:
    if not torch._C._dispatch_has_kernel(operator.name()):
        return False
    has = operator.has_kernel_for_dispatch_key
    own = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), COMPOSITE)
    return bool(own) and not has(torch._C.DispatchKey.CPU)


def _is_exact(operator: Operator, args: Args, kwargs: Kwargs) -> bool:
    name = _plain_name(operator)
    if name in _PLACING:
        named = by_name(operator, args, kwargs)
        return not named.get("accumulate") and not named.get("reduce")
    return name in _EXACT_NAMES or _only_views(operator)


@cache
def _only_views(operator: Operator) -> bool:
    reshapes = {torch.Tag.inplace_view, torch.Tag.view_copy}.intersection(operator.tags)
    return operator.namespace == "aten" and (operator.is_view or bool(reshapes))


@cache
def _plain_name(operator: Operator) -> str:
    """The name that the plain and the in-place form share; none outside PyTorch's own."""
    return name_of(operator).removesuffix("_") if operator.namespace == "aten" else ""


def pass_on(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Lets PyTorch run an exact operation, and closes the gaps in which even those can differ."""
    if operator is aten.resize_.default and args[0].is_cpu:
        return resize(*args, **kwargs)
    if _only_views(operator):
        return operator(*args, **kwargs)
    if problem := fpstate.fault():  # which reaches comparisons and conversions too
        raise FloatingPointStateError(f"{operator} cannot be exact: {problem}")
    name = _plain_name(operator)
    if name == "topk" and args[0].is_cpu:
        return _top_integers(operator, args, kwargs)
    if name == "_to_copy" and kwargs.get("dtype"):
        _check_conversion(args[0], kwargs["dtype"])
    elif name == "copy" and isinstance(args[1], torch.Tensor):
        _check_conversion(args[1], args[0].dtype)
    result = _in_order(operator, args, kwargs) if name in _RACING else operator(*args, **kwargs)
    if made_unknown_floats(operator, args, kwargs, result):
        raise NotCoveredError(UNKNOWN)
    return result


def made_unknown_floats(operator: Operator, args: Args, kwargs: Kwargs, result: Any) -> bool:
    """Only its result shows that an unknown operation on integers computes in floats."""
    if _is_exact(operator, args, kwargs):
        return False
    return any(_is_float(x.dtype) and not x.is_meta for x in tensors_in([result]))


def _check_conversion(source: torch.Tensor, dtype: torch.dtype) -> None:
    """Each CPU has its own answer for a float that the integer type cannot hold."""
    if not source.is_floating_point() or _is_float(dtype) or dtype is torch.bool:
        return
    if source.is_cpu and source.numel():
        limits = torch.iinfo(dtype)
        for value in (source.min().item(), source.max().item()):
            if not limits.min - 1 < value < limits.max + 1:
                raise NotCoveredError(f"{value} is outside the range of {dtype}")


def _top_integers(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Ties go to the lower index, where otherwise the C++ library would choose."""
    results = operator(*args, **kwargs)
    x, k, dim, largest, *_ = by_name(operator, args, kwargs).values()
    if x.ndim:
        ranked = x.sort(dim=dim, descending=largest, stable=True)
        for result, whole in zip(results, ranked, strict=True):
            result.copy_(whole.narrow(dim, 0, k))
    return results


def _in_order(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Of equal indices the last wins, where otherwise the last thread would."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True)
    try:
        return operator(*args, **kwargs)
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=only_warned)
