"""PyTorch scripts: recording them on our arithmetic, and auditing PyTorch's own kernels."""
