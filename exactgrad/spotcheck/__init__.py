"""Spot checks: the reference recomputes a few results of every primitive call of a run."""
