"""Which calls the bridge covers, and in which type it computes them.

An operation is exact if it only makes, moves or compares values. Any other needs a kernel of ours.
"""

from enum import Enum
from functools import cache, reduce
from typing import Any, NamedTuple

import torch

from exactgrad.torch.dtypes import COMPUTED_IN, is_float, promoted, why_not_covered
from exactgrad.torch.kernels.table import KERNELS, Kernel, Operator, complex_kernel
from exactgrad.torch.schemas import (
    Args,
    Kwargs,
    by_name,
    functional_form,
    name_of,
    tensors_in,
    without_options,
    without_outs,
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
    _assert_async _assert_tensor_metadata _pack_padded_sequence _chunk_cat
"""
_COMPARING = """
    eq ne lt le gt ge equal isnan isinf isposinf isneginf isin signbit any all
    nonzero nonzero_static count_nonzero logical_and logical_or logical_xor logical_not
    cummax cummin unique_consecutive unique_dim_consecutive
    searchsorted bucketize _is_all_true _is_any_true _nested_tensor_from_mask_left_aligned
"""
_EXACT_NAMES = frozenset((_MAKING + _MOVING + _COMPARING).split())
# These only move values, unless they are asked to add them up.
_PLACING = frozenset({"index_put", "_index_put_impl", "_unsafe_index_put", "scatter"})
# Asked for an integer type, these convert their operand first.
TOTALS = ("sum", "nansum", "cumsum", "prod", "cumprod")
# Even on integers these compute in floats inside, or leave ties to a library or to the threads.
_NEVER = """
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa logspace mode put
"""
_NEVER_EXACT = frozenset(_NEVER.split())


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
        if complex_kernel(form, args):  # its steps on the real parts are judged in turn
            return _REPLACED
        kernel, named = KERNELS[form], by_name(form, args, without_outs(operator, args, kwargs)[0])
        if plain_name(operator) in TOTALS and named.get("dtype") and not is_float(named["dtype"]):
            return _EXACT
        if kernel.when is None or kernel.when(*without_options(named)):
            verdict = _by_dtype(kernel, named, written(operator, args, kwargs))
            if verdict is not _EXACT or plain_name(operator) not in _NEVER_EXACT:
                return verdict
    if is_composite(operator):
        return Verdict(Kind.COMPOSITE)
    if _is_exact(operator, args, kwargs):
        return _EXACT
    if plain_name(operator).startswith("_foreach_"):
        return _REPLACED
    has_floats = any(is_float(x.dtype) for x in tensors) or is_float(kwargs.get("dtype"))
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    if has_floats or is_random or plain_name(operator) in _NEVER_EXACT:
        return Verdict(Kind.NOT_COVERED, UNKNOWN)
    return _EXACT


@cache
def _usual_verdict(operator: Operator) -> Verdict | None:
    """Most calls need no closer look: views, and kernels whose tensors are all `_is_usual`."""
    if _only_views(operator) and not is_composite(operator):
        return _EXACT
    kernel = KERNELS.get(functional_form(operator))
    return _REPLACED if kernel and kernel.style != "random" and not kernel.when else None


def _is_usual(args: Args) -> bool:
    for x in args:
        if isinstance(x, torch.Tensor):
            is_dense = x.layout is torch.strided and not x.is_nested
            if not (x.dtype in COMPUTED_IN and x.is_cpu and is_dense):
                return False
        elif type(x) not in (int, float, bool):
            return False
    return bool(args) and isinstance(args[0], torch.Tensor)


def is_on_meta(tensors: list[torch.Tensor], device: Any) -> bool:
    """A call that names another device, as `to_empty` does, takes only a shape from there."""
    if device is not None:
        return bool(torch.device(device).type == "meta")
    return any(x.is_meta for x in tensors)


def _by_device(tensors: list[torch.Tensor], device: Any) -> Verdict | None:
    if is_on_meta(tensors, device):  # no values, so no bits
        return _EXACT
    devices = {x.device.type for x in tensors if not x.is_cpu}
    if device is not None:
        devices.add(torch.device(device).type)
    if others := devices - {"cpu", "meta"}:
        return Verdict(Kind.NOT_COVERED, f"it runs on {min(others)}, and only the CPU is covered")
    if any(x.layout is not torch.strided or x.is_nested or x.is_quantized for x in tensors):
        return Verdict(Kind.NOT_COVERED, "sparse, nested and quantized tensors are not covered")
    return None


def _by_dtype(kernel: Kernel, named: Kwargs, targets: list[torch.Tensor]) -> Verdict:
    if kernel.style == "random":
        return Verdict(Kind.RANDOM)
    if not kernel.widened:  # each of its steps is judged
        return _REPLACED
    if (dtype := result_type(kernel, named)) is None:
        return _EXACT
    if kernel.typed and not is_float(dtype):
        return _REPLACED
    for own in (dtype, *(x.dtype for x in targets if is_float(x.dtype))):
        if own not in COMPUTED_IN:
            return Verdict(Kind.NOT_COVERED, why_not_covered(own))
    return _REPLACED


def result_type(kernel: Kernel, named: Kwargs) -> torch.dtype | None:
    """The type that a call's operands are promoted to; None if it works on integers alone."""
    tensors = list(tensors_in(named.values()))
    dtypes = {x.dtype for x in tensors if is_float(x.dtype)}
    if asked := named.get("dtype"):
        return asked if dtypes or is_float(asked) or kernel.floats_integers else None
    if kernel.style != "elementwise":
        uncovered = [dtype for dtype in dtypes if dtype not in COMPUTED_IN]
        return reduce(torch.promote_types, uncovered[:1] or dtypes) if dtypes else None
    kinds = {type(value) for name, value in named.items() if name != "alpha"}
    if complex in kinds:
        return torch.complex64
    if dtypes:
        return dtypes.pop() if len(dtypes) == 1 else promoted(tensors)
    divides = kernel.floats_integers and not named.get("rounding_mode")
    return torch.get_default_dtype() if divides or float in kinds else None


@cache
def is_composite(operator: Operator) -> bool:
    if not torch._C._dispatch_has_kernel(operator.name()):
        return False
    has = operator.has_kernel_for_dispatch_key
    own = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), COMPOSITE)
    return bool(own) and not has(torch._C.DispatchKey.CPU)


def _is_exact(operator: Operator, args: Args, kwargs: Kwargs) -> bool:
    if plain_name(operator) in _PLACING:
        named = by_name(operator, args, kwargs)
        return not named.get("accumulate") and not named.get("reduce")
    return only_moves(operator)


def only_moves(operator: Operator) -> bool:
    """Whether it only makes, moves or compares values, whatever its arguments are."""
    return plain_name(operator) in _EXACT_NAMES or _only_views(operator)


@cache
def _only_views(operator: Operator) -> bool:
    reshapes = {torch.Tag.inplace_view, torch.Tag.view_copy}.intersection(operator.tags)
    return operator.namespace == "aten" and (operator.is_view or bool(reshapes))


@cache
def plain_name(operator: Operator) -> str:
    """The name that the plain and the in-place form share; none outside PyTorch's own."""
    return name_of(operator).removesuffix("_") if operator.namespace == "aten" else ""


def made_unknown_floats(operator: Operator, args: Args, kwargs: Kwargs, result: Any) -> bool:
    """Only its result shows that an unknown operation on integers computes in floats."""
    if _is_exact(operator, args, kwargs) or any(x.is_floating_point() for x in tensors_in(args)):
        return False
    return any(is_float(x.dtype) and not x.is_meta for x in tensors_in([result]))
