"""The solver's proof of one operation, as pieces that the runner can work through."""

import threading
from collections.abc import Sequence
from hashlib import sha256
from types import ModuleType

from exactgrad.io.packages import importing
from exactgrad.prove.keys import Key
from exactgrad.prove.proof import Proof, Result
from exactgrad.prove.solver.scope import FUNCTIONS, piece_names
from exactgrad.prove.sources import modules_digest, source_digest

SECONDS = 600

_DIRECT = "every input in five rounding modes, against SMT-LIB's IEEE-754"
_HANDED = (
    "every input in five rounding modes: SMT-LIB's result, or the exact one handed to the rounder"
)
_PRODUCT = "Python's product of two integers is exact"
# The steps that defeat the solver.
ASSUMPTIONS = {
    "mul": _PRODUCT,
    "fma": _PRODUCT,
    "div": "Python's divmod is exact",
    "sqrt": "Python's isqrt, and the product of two integers, are exact",
}

_MODULES = ("following", "replay", "scope", "search", "symbols", "theorems")
_UNEXPORTED = {
    "round_to_format": [".rounding:round_to_format"],
    "convert": [".conversion:convert", ".formats:NARROW_FORMATS"],
}

# z3 has one context, and a run lends stand-ins to the soft-float's modules.
_lock = threading.Lock()


def _search() -> ModuleType:
    with importing("z3", advice="the solver needs z3: pip install 'exactgrad[solver]'"):
        from exactgrad.prove.solver import search
    return search


def solver_version() -> str:
    return f"z3 {_search().z3.get_version_string()}"


class Solved(Proof):
    def __init__(self, name: str, seconds: int = SECONDS) -> None:
        self.name, self._seconds = name, seconds
        self.method = _HANDED if name in ("add", "sub", *ASSUMPTIONS) else _DIRECT
        if name in ASSUMPTIONS:
            self.method += f"; it assumes that {ASSUMPTIONS[name]}"

    def pieces(self, exhaustive: bool) -> Sequence[str]:
        return piece_names(self.name)

    def key(self, backends: Sequence[str]) -> Key:
        functions = [
            f"exactgrad.softfloat{place}"
            for function in FUNCTIONS[self.name]
            for place in _UNEXPORTED.get(function, [f":{function}"])
        ]
        solver = modules_digest(f"{__package__}.{module}" for module in _MODULES)
        return {"soft-float": source_digest(functions), "theorems": solver}

    def check(self, piece: str, backends: Sequence[str]) -> Result:
        with _lock:
            paths = _search().prove_piece(self.name, piece, self._seconds)
        return Result(paths, 0, digest=sha256(f"{self.name} {piece}".encode()).hexdigest())
