"""Pooling in three axes, reductions at indices, distances, and the losses that pick by class."""

from math import inf

import torch
from torch.nn import functional as F

from support.bridge_pins.case import Cases, Floats, Integers, aten, fractions, tied

cases = Cases()
add = cases.add

volume, tied_volume = Floats(2, 2, 5, 6, 7), tied(2, 2, 5, 6, 7)
add("max_pool3d", F.max_pool3d, tied_volume, 3, 2, 1, return_indices=True)
add("adaptive_max_pool3d", F.adaptive_max_pool3d, tied_volume, (2, 4, 3), True)
add("avg_pool3d", F.avg_pool3d, volume, 3, 2, 1, True, sums=True)
add("adaptive_avg_pool3d", F.adaptive_avg_pool3d, volume, (2, 4, 3))
offsets = fractions(2, 2, 2, grad=False), fractions(2, 2, 3, grad=False)
add("", aten.fractional_max_pool2d.default, tied(2, 2, 11, 13), (2, 3), (6, 7), offsets[0])
add("", aten.fractional_max_pool3d.default, tied_volume, (2, 2, 2), (3, 4, 4), offsets[1])
add("", aten.max_unpool2d.default, Floats(2, 3, 3), Integers(16, 2, 3, 3), (4, 4))
add("max_unpool3d", F.max_unpool3d, Floats(1, 2, 2, 2), Integers(64, 1, 2, 2, 2), 2)

x, index, source = Floats(5, 4), Integers(5, 12, 4), Floats(12, 4)
for how in ("sum", "prod", "mean", "amax", "amin"):
    for own in (False, True):
        operands = x, 0, index, source, how
        options = {"include_self": own, "backward": how != "prod"}
        add(f"scatter_reduce {how} {own}", torch.scatter_reduce, *operands, special=5, **options)
add("", aten.index_reduce.default, x, 0, Integers(5, 12), source, "mean")
add("", aten.scatter.reduce, x, 0, index, source, reduce="multiply", backward=False)
add("", aten.scatter.value_reduce, x, 0, index, 0.3, reduce="add", backward=False)

words, starts = Integers(5, 20), torch.tensor([0, 7, 7, 12])
for mode in ("sum", "mean", "max"):
    add(f"embedding_bag {mode}", F.embedding_bag, words, x, starts, mode=mode, padding_idx=1)
weights = {"mode": "sum", "per_sample_weights": Floats(20), "scale_grad_by_freq": True}
add("embedding_bag weighted", F.embedding_bag, words, x, starts, **weights)
add("embedding_bag frozen", F.embedding_bag, words, Floats(5, 4, grad=False), starts)
add("embedding max_norm", F.embedding, words, x, max_norm=2.5)

for p in (0, 0.5, 1, 2, 3, inf):
    add(f"cdist {p}", torch.cdist, Floats(2, 4, 11), Floats(9, 11), p, sums=p == 2)
add("cdist by a product", torch.cdist, Floats(27, 5), Floats(4, 5))
add("pdist", F.pdist, Floats(7, 5))
add("weight_norm first", torch._weight_norm, Floats(6, 3, 4), Floats(6, 1, 1), 0, sums=True)
add("weight_norm last", torch._weight_norm, Floats(6, 3, 4), Floats(1, 1, 4), 2)
add("bilinear", F.bilinear, Floats(5, 3), Floats(5, 4), Floats(2, 3, 4))

ctc = Floats(12, 3, 5, signed=False, high=0), Integers(4, 3, 4)
add("", aten._ctc_loss.default, *ctc, (12, 9, 12), (4, 2, 0), 4)
add("", aten._ctc_loss.Tensor, *ctc, torch.tensor([12, 2, 7]), torch.tensor([4, 4, 1]), 4, True)


def ctc_backward(g, x, labels):
    settings = labels, (12, 9, 12), (4, 2, 0)
    return aten._ctc_loss_backward.default(g, x, *settings, *aten._ctc_loss(x, *settings, 4), 4)


add("ctc_loss backward", ctc_backward, Floats(3), *ctc, backward=False)
scores = Floats(9, 6)
for reduction in ("none", "mean"):
    options = {"reduction": reduction}
    add(f"soft_margin {reduction}", F.soft_margin_loss, scores, Floats(9, 6, grad=False), **options)
    for p in (1, 2):
        operands = scores, Integers(6, 9), p, 0.7, Floats(6, grad=False)
        add(f"multi_margin {p} {reduction}", F.multi_margin_loss, *operands, **options)
    add(
        f"multilabel_margin {reduction}",
        lambda x, t, **options: F.multilabel_margin_loss(x, t - 1, **options),
        *(scores, Integers(7, 9, 6)),
        **options,
    )
