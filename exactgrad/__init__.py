"""Neural-network losses and gradients that are the same bits on every machine.

The names of `exactgrad.api` and the subpackages load on first use, so that `exactgrad.softfloat`
needs only the standard library and the command line starts at once.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
# The newest version of the contract in docs/numerics.md. Each keeps its bits for ever.
NUMERICS_VERSION = 2

if TYPE_CHECKING:
    from exactgrad import autograd as autograd
    from exactgrad import foreign as foreign
    from exactgrad import formula as formula
    from exactgrad import models as models
    from exactgrad import nn as nn
    from exactgrad import optim as optim
    from exactgrad import random as random
    from exactgrad import teach as teach
    from exactgrad.api import *  # noqa: F403
    from exactgrad.teach.gradient_check import gradcheck as gradcheck
else:

    def __getattr__(name: str) -> Any:
        if name.isidentifier() and not name.startswith("_") and find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        if name == "gradcheck":  # not in `api`, which would then load mpmath
            return import_module(f"{__name__}.teach").gradcheck
        api = import_module(f"{__name__}.api")
        if name == "__all__":  # programs that import * from the first release use Python's min
            return [each for each in api.__all__ if each != "min"]
        if name not in api.__all__:
            raise import_module(f"{__name__}.suggestions").missing(__name__, name)
        return globals().setdefault(name, getattr(api, name))

    def __dir__() -> list[str]:
        subpackages = ("autograd", "foreign", "models", "nn", "optim", "random", "teach")
        return sorted({*globals(), *__getattr__("__all__"), *subpackages, "gradcheck", "min"})
