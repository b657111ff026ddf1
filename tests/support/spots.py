"""Faulty kernels, and spot checks of a few primitive calls."""

import numpy as np

from exactgrad.backends.numpy import NumpyKernels
from exactgrad.backends.selection import current_backend, use_order
from exactgrad.spotcheck.checker import SpotChecker
from exactgrad.spotcheck.plan import SpotPlan


def spot_checked(compute, count=10_000, seed=0, order="runs"):
    """The report on `compute(backend)`."""
    checker = SpotChecker(SpotPlan(count, seed))
    with use_order(order):
        checker.checking(lambda on_step: compute(current_backend()))(None)
    return checker.report


def spoil(monkeypatch, kernel, when=lambda *arguments: True, kernels=NumpyKernels):
    """Make a kernel flip the last bit of all its results; of a map's, only the last array's."""
    sound = getattr(kernels, kernel)

    def flipped(x):
        x = np.array(x)
        x.view(f"u{x.itemsize}")[...] ^= 1
        return x

    def faulty(self, *arguments):
        result = sound(self, *arguments)
        if not when(*arguments):
            return result
        return (*result[:-1], flipped(result[-1])) if type(result) is tuple else flipped(result)

    monkeypatch.setattr(kernels, kernel, faulty)
