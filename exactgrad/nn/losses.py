"""The losses of `functional` as modules, each called with an input and a target."""

from typing import Any

from exactgrad.nn import functional
from exactgrad.nn.module import Module
from exactgrad.ops.losses import IGNORED_ID, checked_reduction
from exactgrad.tensors import Tensor, TensorLike


class _Loss(Module):
    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = checked_reduction(reduction)


class MSELoss(_Loss):
    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return functional.mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return functional.l1_loss(input, target, reduction=self.reduction)


class BCELoss(_Loss):
    def __init__(self, weight: TensorLike | None = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.weight = weight

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return functional.binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_Loss):
    def __init__(
        self,
        weight: TensorLike | None = None,
        *,
        reduction: str = "mean",
        pos_weight: TensorLike | None = None,
    ) -> None:
        super().__init__(reduction=reduction)
        self.weight, self.pos_weight = weight, pos_weight

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return functional.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class _ClassLoss(_Loss):
    def __init__(
        self,
        weight: TensorLike | None = None,
        *,
        ignore_index: int = IGNORED_ID,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        self.weight, self.ignore_index = weight, ignore_index


class NLLLoss(_ClassLoss):
    def forward(self, input: TensorLike, target: Any) -> Tensor:
        return functional.nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class CrossEntropyLoss(_ClassLoss):
    def forward(self, input: TensorLike, target: Any) -> Tensor:
        return functional.cross_entropy(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )
