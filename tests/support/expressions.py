"""Everyday PyTorch expressions. Each runs with `torch` bound to PyTorch, or to exactgrad.

`x` and `z` are [3, 4], `w` is [4, 2], `v` and `u` are [4], `b` is [2, 3, 4], `p` and `t` are [3, 4]
between 0 and 1, `ids` holds three classes, and `np` is numpy.
"""

import numpy as np

from support import floats

# Of these, the value has the bits that the bridge gives.
AS_THE_BRIDGE = """
torch.min(x)
x.min()
torch.argmin(x)
x.argmin(dim=1)
x.argmin(0, keepdim=True)
x.var()
x.var(False)
x.var(dim=0, unbiased=False)
torch.var(b, dim=(0, 2), keepdim=True)
torch.var(x, 1, correction=0)
x.std()
torch.std(x, dim=1, keepdim=True)
(x - x.mean(0)) / x.std(0)
x.norm()
x.norm(dim=1, keepdim=True)
torch.norm(x, p=1)
torch.norm(b, 3, (0, 2))
x.norm(p=float("inf"))
x.norm(0)
x.clamp(min=0)
torch.clamp(x, -0.5, 0.5)
x.clip(max=z)
x.clone()
torch.clone(x).detach()
x.cumsum(0)
torch.cumsum(b, dim=-1)
torch.outer(v, u)
v.dot(u)
torch.dot(v, v)
torch.tril(x)
b.tril(-1)
torch.triu(x, diagonal=1)
torch.squeeze(x[None, :, None])
torch.unsqueeze(x, 1).squeeze(1)
x.split(3, dim=1)
torch.split(x, [1, 2])
x.chunk(3, dim=1)
torch.log1p(p)
p.log1p()
torch.expm1(x)
F.softplus(x)
F.softplus(x, beta=2, threshold=1)
x.log_softmax(0)
F.log_softmax(b, dim=1)
torch.logsumexp(x, dim=1)
b.logsumexp((0, 1), keepdim=True)
F.binary_cross_entropy(p, t)
F.binary_cross_entropy(p, t, weight=v.detach(), reduction="sum")
F.binary_cross_entropy_with_logits(x, t)
F.binary_cross_entropy_with_logits(x, t, reduction="none", pos_weight=v.detach().abs())
nn.BCELoss()(torch.sigmoid(x), t)
nn.BCEWithLogitsLoss(reduction="sum")(x, t)
nn.MSELoss()(x, z)
F.mse_loss(x, z, reduction="sum")
F.mse_loss(x, z, reduction="none")
nn.L1Loss()(x, z)
nn.CrossEntropyLoss()(x, ids)
F.cross_entropy(x, torch.tensor([0, 3, 1]))
F.cross_entropy(x[0], torch.tensor(2))
F.cross_entropy(x, ids, weight=v.detach().abs())
F.cross_entropy(x, ids, ignore_index=3, reduction="none")
F.cross_entropy(b, torch.tensor([[0, 1, 2, 0], [2, -100, 1, 1]]))
nn.NLLLoss(reduction="sum")(nn.LogSoftmax(dim=1)(x), ids)
nn.BatchNorm1d(4)(x)
nn.BatchNorm1d(3, affine=False)(b)
nn.BatchNorm1d(4).eval()(x)
nn.BatchNorm2d(3)(b.view(2, 3, 2, 2))
torch.arange(5)
torch.arange(0.1, 1.5, 0.3)
torch.arange(5, 0, step=-2)
torch.linspace(-1, 0.7, steps=7)
torch.eye(3) @ x
torch.eye(2, 3)
torch.zeros_like(x)
torch.ones_like(x) + torch.full_like(x, 3)
x.sort(dim=1, descending=True).values
torch.argsort(v)
F.leaky_relu(x, 0.2)
"""

OTHERS = """
torch.einsum("ij,jk->ik", x, w)
torch.einsum("bij,bkj->bik", b, b)
torch.einsum("ij,ij", x, z)
torch.einsum("i,j", v, u)
torch.einsum("ii->i", x[:, :3])
torch.einsum("ii", x[:, :3])
torch.einsum("...ij->...ji", b)
torch.einsum("...j,j...", b, v)
torch.einsum("b i j, j k, i l -> l b", [b, w, x])
torch.einsum("ij,ij->ij", x, z[:1])
torch.einsum("...ij,...ij->...", b, x)
F.cross_entropy(x, t.softmax(1), weight=v.detach().abs())
F.softmax(x, 0)
nn.Softmax(dim=0)(x)
F.one_hot(ids, 4).float() * x
F.linear(x, w.T, v[:2])
nn.Sequential(nn.Identity(), nn.Sigmoid(), nn.Softplus(), nn.LeakyReLU())(x)
nn.Dropout(0.5).eval()(x)
F.dropout(x, 0.0)
F.dropout(x, 1.0)
x.t().contiguous().view(-1)
torch.flatten(b, 1)
x.mm(w)
torch.bmm(b, b.transpose(1, 2))
x.matmul(w)
x.add(z).sub(1).mul(z).div(2).neg()
x.sin() + x.cos()
x.square().sum().sqrt()
x.dim() + x.size(0) + x.numel()
x.masked_fill(torch.tril(torch.ones(3, 4)) == 0, float("-inf")).softmax(-1)
torch.where(x > 0, x, torch.zeros_like(x))
x[x > 0].mean()
x[np.arange(3), ids]
(x.argmax(1) == ids).sum().item()
torch.cat([x, z], dim=1)
torch.stack([v, u]).mean(0)
torch.allclose(x, x + 1e-9), torch.allclose(x, z)
torch.equal(x, x.clone()), x.equal(z), x.equal(v)
torch.isnan(x.log())
x.detach().cpu().numpy()
torch.randn(2, 3).shape, torch.rand((2, 3)).shape, torch.randn_like(x).shape
torch.randn(3, requires_grad=True).requires_grad
torch.randint(5, (2, 3)).shape, torch.randint(1, 2, size=(3,)), torch.randint(0, 1, (2,))
sorted(torch.randperm(5).tolist())
"""

BRIDGED = AS_THE_BRIDGE.strip().splitlines()
EXPRESSIONS = BRIDGED + OTHERS.strip().splitlines()
IDS = [0, 3, 1]


def operands():
    rng = np.random.default_rng(8)
    shapes = {"x": (3, 4), "z": (3, 4), "w": (4, 2), "v": (4,), "u": (4,), "b": (2, 3, 4)}
    arrays = {name: floats.in_binades(rng, shape, -2, 1) for name, shape in shapes.items()}
    return arrays | {name: rng.uniform(0.05, 0.95, (3, 4)).astype(np.float32) for name in "pt"}


def evaluate(expression, library, tensors, ids):
    names = {"torch": library, "nn": library.nn, "F": library.nn.functional, "np": np, "ids": ids}
    return eval(expression, names | tensors)
