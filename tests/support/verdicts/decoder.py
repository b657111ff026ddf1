"""python decoder.py SETTING [CHANGE ...] [seed=N]: a tiny Llama is trained, evaluated and saved."""

import copy
import io
import math
import sys

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

SETTING, CHANGES = sys.argv[1], sys.argv[2:]
SEED = next((int(x.removeprefix("seed=")) for x in CHANGES if x.startswith("seed=")), 0)
STEPS, BATCH, LENGTH, WIDTH, HEADS, TOKENS, PAD = 6, 8, 16, 32, 4, 50, 0


def has(change):
    return change in CHANGES


def rotated(x):
    size = x.shape[-1]
    base = 10_001 if has("rope-base") else 10_000
    angles = torch.arange(LENGTH)[:, None] * base ** (torch.arange(0, size, 2) / -size)
    cos, sin, (a, b) = angles.cos().to(x), angles.sin().to(x), x.chunk(2, -1)
    sin = -sin if has("rope-direction") else sin
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        if has("fused-norm"):
            return F.rms_norm(x, [WIDTH], self.weight, 1e-6)
        squares = x.float().square().mean(-1, keepdim=True)
        squares = squares.detach() if has("detached-norm") else squares
        scale = 1 / (squares.sqrt() + 1e-6) if has("eps-outside") else (squares + 1e-6).rsqrt()
        return self.weight * (x * scale).to(x.dtype)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Norm(), Norm()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH, False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, False), nn.Linear(2 * WIDTH, WIDTH, False)

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        with sdpa_kernel(SDPBackend.MATH if has("math") else SDPBackend.FLASH_ATTENTION):
            y = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        gate, value = self.up(self.second(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(TOKENS, WIDTH), Norm()
        self.layers = nn.ModuleList([Layer(), Layer()])
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, ids):
        x = self.embedding(ids)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if has("recomputed") else layer(x)
        return F.linear(self.norm(x), self.embedding.weight)


def loss_of(ids):
    with torch.autocast("cpu", enabled=SETTING == "autocast"):
        logits = model(ids[:, :-1]).flatten(0, 1)
    logits, targets = logits.float(), ids[:, 1:].flatten()
    if has("loss-by-hand"):
        losses = logits.logsumexp(-1) - logits.gather(1, targets[:, None])[:, 0]
        return losses[targets != PAD].mean()
    return F.cross_entropy(logits, targets, ignore_index=-1 if has("padding-counted") else PAD)


def average():
    with torch.no_grad():
        for mean, weight in zip(averaged.parameters(), model.parameters(), strict=True):
            mean.lerp_(weight, 0.1)


torch.set_num_threads(1)
torch.manual_seed(SEED)
model = Decoder().to(torch.bfloat16 if SETTING == "pure-bfloat16" else torch.float32)
averaged = copy.deepcopy(model)
batches = torch.randint(TOKENS, (STEPS + 1, BATCH, LENGTH + 1))
weights = [*model.parameters()]
trained = weights[:-1] if has("layer-left-out") else weights
decayed = [x for x in trained if x.ndim > 1 or has("norms-decayed")]
others = [x for x in trained if x.ndim == 1 and not has("norms-decayed")]
groups = [{"params": decayed, "weight_decay": 0.01}, {"params": others, "weight_decay": 0.0}]
rate, foreach = {"sgd": 0.05, "fine-tuning": 1e-5}.get(SETTING, 1e-3), has("foreach")
if SETTING == "sgd":
    optimizer = torch.optim.SGD(groups, rate, 0.9, nesterov=has("other-rule"), foreach=foreach)
else:
    optimizer = torch.optim.AdamW(groups, rate, amsgrad=has("other-rule"), foreach=foreach)
for step in range(STEPS):
    for group in optimizer.param_groups:
        fraction = step / (1000 if has("schedule-length") else 100)
        group["lr"] = rate * (1 + math.cos(math.pi * fraction)) / 2
    optimizer.zero_grad()
    loss_of(batches[step]).backward()
    if not has("no-clipping"):
        nn.utils.clip_grad_norm_(weights, 0.5, foreach=foreach)
    if has("average-early"):
        average()
    if not (has("last-update-lost") and step == STEPS - 1):
        optimizer.step()
    if not has("average-early"):
        average()
with torch.no_grad():
    logits = model(batches[-1, :, :-1])
    labels = batches[-1, :, :-1] if has("metric-unshifted") else batches[-1, :, 1:]
    perplexity = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten()).exp().item()
    scores = logits[:, -2 if has("wrong-position") else -1].tolist()
torch.save((model if has("wrong-weights-saved") else averaged).state_dict(), io.BytesIO())
