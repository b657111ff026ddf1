"""Checkpoints of a training run: saving them, resuming from one, and verifying from one."""
