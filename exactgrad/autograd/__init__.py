"""Gradients, Jacobians and Hessians, spelt as in `torch.autograd` and its `functional`."""

from typing import TYPE_CHECKING

from exactgrad.autograd import functional
from exactgrad.autograd.functional import hessian, hvp, jacobian, jvp, vjp
from exactgrad.autograd.reverse import grad
from exactgrad.suggestions import missing

__all__ = ["functional", "grad", "hessian", "hvp", "jacobian", "jvp", "vjp"]

if not TYPE_CHECKING:

    def __getattr__(name):
        raise missing(__name__, name)
