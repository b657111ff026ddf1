"""Traces of plain PyTorch runs: the file, and comparing two. Nothing here needs PyTorch."""
