"""The PyTorch bridge: `with exactgrad.torch.exact():` gives PyTorch code our arithmetic."""

from exactgrad.io.packages import importing

with importing("torch", advice="the PyTorch bridge needs PyTorch: pip install 'exactgrad[torch]'"):
    import torch as _torch  # noqa: F401

from exactgrad.torch.mode import exact

__all__ = ["exact"]
