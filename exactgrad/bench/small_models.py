"""PyTorch models so small that the cost of each call counts. Each comes with a batch's loss."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

_Task: TypeAlias = tuple[nn.Module, Callable[[], Tensor]]


def _classifier(model: nn.Module, x: Tensor, classes: int, *labels: int) -> _Task:
    ids = torch.randint(classes, labels)
    return model, lambda: functional.cross_entropy(model(x).flatten(0, -2), ids.flatten())


def encoder_layer() -> _Task:
    model = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    x, target = torch.randn(2, 8, 64, 128)
    return model, lambda: functional.mse_loss(model(x), target)


class _Block(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(128, bias=False), nn.Linear(128, 384, False)
        self.out, up, down = (nn.Linear(*n, False) for n in ((128, 128), (128, 512), (512, 128)))
        self.mlp = nn.Sequential(nn.LayerNorm(128, bias=False), up, nn.GELU(), down)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm(x)).split(128, 2)
        q, k, v = (part.unflatten(2, (4, 32)).transpose(1, 2) for part in parts)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(x)


def nano_gpt() -> _Task:
    """In the sizes that it trains on a CPU."""
    blocks, norm = (_Block() for _ in range(4)), nn.LayerNorm(128, bias=False)
    model = nn.Sequential(nn.Embedding(65, 128), *blocks, norm, nn.Linear(128, 65, False))
    return _classifier(model, torch.randint(65, (12, 64)), 65, 12, 64)


def cnn() -> _Task:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    model = nn.Sequential(*stage(3, 16), *stage(16, 32), nn.Flatten(), nn.Linear(32 * 8 * 8, 10))
    return _classifier(model, torch.randn(32, 3, 32, 32), 10, 32)


class _Lstm(nn.LSTM):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Any:
        return super().forward(x)[0]


def lstm() -> _Task:
    model = nn.Sequential(
        nn.Embedding(65, 64), _Lstm(64, 128, batch_first=True), nn.Linear(128, 65)
    )
    return _classifier(model, torch.randint(65, (32, 32)), 65, 32, 32)


def mlp() -> _Task:
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    return _classifier(model, torch.randn(32, 16), 4, 32)


def training_step(task: Callable[[], _Task]) -> Callable[[], None]:
    """With AdamW, of a new model."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, loss = task()
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step
