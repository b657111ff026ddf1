"""python planted.py MODEL [CHANGE ...] [seed=N]: five steps of a tiny model, with those changes."""

import math
import sys

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

MODEL, CHANGES = sys.argv[1], sys.argv[2:]
SEED = next((int(x.removeprefix("seed=")) for x in CHANGES if x.startswith("seed=")), 0)
STEPS, BATCH, LENGTH, WIDTH, CLASSES = 5, 16, 12, 32, 20


def choose(change, planted, usual):
    return planted if change in CHANGES else usual


def gelu():
    return nn.GELU(choose("tanh-gelu", "tanh", "none"))


def dropout():
    return nn.Dropout(choose("dropout-rate", 0.101, 0.1))


class Norm(nn.LayerNorm):
    def __init__(self):
        super().__init__(WIDTH, eps=choose("norm-eps", 1e-6, 1e-5))

    def forward(self, x):
        is_unbiased = "unbiased-variance" in CHANGES
        if not (is_unbiased or "norm-by-hand" in CHANGES):
            return super().forward(x)
        variance, mean = torch.var_mean(x.float(), -1, keepdim=True, correction=int(is_unbiased))
        return ((x - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias).to(x.dtype)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = Norm(), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        layers = Norm(), nn.Linear(WIDTH, 4 * WIDTH), gelu(), nn.Linear(4 * WIDTH, WIDTH), dropout()
        self.mlp = nn.Sequential(*layers)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).view(BATCH, LENGTH, 3, 2, -1).permute(2, 0, 3, 1, 4)
        mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(choose("mask-off-by-one", 1, 0))
        scale = 1 / math.sqrt(q.shape[-1] - choose("attention-scale", 1, 0))
        if "attention-by-hand" in CHANGES:
            y = (q @ k.mT * scale).masked_fill(~mask, -math.inf).softmax(-1) @ v
        else:
            with sdpa_kernel(choose("math-attention", SDPBackend.MATH, SDPBackend.FLASH_ATTENTION)):
                y = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        x = x + self.out(y.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(x)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def batch_norm():
    return nn.BatchNorm2d(8, choose("norm-eps", 1e-6, 1e-5), choose("norm-momentum", 0.101, 0.1))


def make_model():
    if MODEL == "mlp":
        body = nn.Linear(LENGTH, WIDTH), Norm(), gelu(), dropout(), nn.Linear(WIDTH, WIDTH), gelu()
    elif MODEL == "cnn":
        first = nn.Conv2d(3, 8, 3, padding=1, bias=False), batch_norm(), nn.ReLU(), nn.MaxPool2d(2)
        second = nn.Conv2d(8, 8, 3, bias=False), batch_norm(), gelu()
        body = *first, *second, nn.Flatten(), dropout()
    elif MODEL == "lstm":
        lstm = Recurrent(WIDTH, WIDTH, batch_first=True)
        body = nn.Embedding(CLASSES, WIDTH), lstm, Norm(), gelu(), dropout()
    else:
        body = nn.Embedding(CLASSES, WIDTH), Block(), Norm()
    model = nn.Sequential(*body, nn.Linear(WIDTH, CLASSES))
    return model.bfloat16() if MODEL == "bfloat16" else model


def make_batch():
    if MODEL in ("mlp", "cnn"):
        shape = (LENGTH,) if MODEL == "mlp" else (3, 8, 8)
        return torch.randn(BATCH, *shape), torch.randint(CLASSES, (BATCH,))
    tokens = torch.randint(CLASSES, (BATCH, LENGTH + 1))
    return tokens[:, :-1], tokens[:, 1:]


torch.set_num_threads(choose("two-threads", 2, 1))
torch.manual_seed(SEED)
model = make_model()
batches = [make_batch() for _ in range(STEPS)]
if "frozen-bias" in CHANGES:
    model[-1].bias.requires_grad_(False)
if "repeated-example" in CHANGES:
    for tensor in batches[2]:
        tensor[1] = tensor[0]
optimizer = choose("coupled-decay", torch.optim.Adam, torch.optim.AdamW)(
    model.parameters(),
    lr=choose("learning-rate", 3.003e-3, 3e-3),
    betas=(choose("beta1", 0.901, 0.9), choose("beta2", 0.98, 0.99)),
    eps=choose("adam-eps", 1e-7, 1e-8),
    weight_decay=choose("no-decay", 0.0, 0.1),
    fused="fused-optimizer" in CHANGES,
)
delay = choose("schedule-off-by-one", 1, 0)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - (step + delay) / 500)
with torch.backends.mkldnn.flags(enabled="no-mkldnn" not in CHANGES, allow_tf32=None):
    for step, (x, y) in enumerate(batches, 1):
        smoothing = choose("label-smoothing", 1e-3, 0.0)
        loss = F.cross_entropy(
            model(x).flatten(0, -2).float(), y.flatten(), label_smoothing=smoothing
        )
        if not (step == 4 and "stale-gradient" in CHANGES):
            optimizer.zero_grad()
        (loss * 1.001 if "loss-scale" in CHANGES else loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), choose("clip-threshold", 0.101, 0.1))
        optimizer.step()
        schedule.step()
