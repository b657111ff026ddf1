"""Kernels that compute in binary32 and keep their tensors in a narrower format."""

from exactgrad.ops.functions import round_to
from exactgrad.tensors import Tensor, TensorLike, as_tensor


def stored(x: TensorLike, storage: str | None) -> Tensor:
    """x as it comes back from memory of that format; None is binary32."""
    return as_tensor(x) if storage is None else round_to(x, storage)
