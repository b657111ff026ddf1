"""Calls a function on Python's own integers. Only what goes wrong there is a counterexample."""

from hashlib import shake_128
from itertools import product
from typing import Any

import z3

from exactgrad.prove.proof import Counterexample, DisprovedError
from exactgrad.prove.solver.symbols import Path, Term, value_of
from exactgrad.prove.solver.theorems import MODE, MODES, Theorem, bits_of, size_of
from exactgrad.softfloat.context import Context

_NOISY_BITS = range(24)


def evaluated(model: Any, term: Term) -> Term:
    return model.eval(term, model_completion=True)


def replay(theorem: Theorem, model: Any) -> None:
    arguments = list(map(value_of, theorem.arguments(Path(model), theorem.inputs)))
    mode = MODES[evaluated(model, MODE).as_long()]
    expected = bits_of(evaluated(model, theorem.standard))
    try:
        found = theorem.function(*arguments, Context(mode) if mode else None)
    except Exception as error:
        found = error
    if type(found) is type(expected) and found == expected:
        return
    if theorem.name == "round_to_format":
        operands = "{}{:#x} · 2**{}".format("-" * arguments[0], *arguments[1:])
    else:
        operands = " and ".join(map(_shown, arguments, (x.size() for x in theorem.inputs)))
    case = f"{theorem.name} of {operands}" + (f", rounding {mode}" if mode else "")
    ours, theirs = (_shown(x, size_of(theorem.standard)) for x in (found, expected))
    raise DisprovedError(Counterexample(case, "the soft-float", ours, "SMT-LIB", theirs))


def replay_nearby(theorem: Theorem, model: Any) -> None:
    """In each mode, and with other last bits: that shows most faults sooner than a solver can."""
    for noisy, mode in product(_NOISY_BITS, range(len(MODES))):
        nearby = z3.Model()
        nearby.update_value(MODE, z3.BitVecVal(mode, MODE.size()))
        for bits in theorem.inputs:
            noise = int.from_bytes(shake_128(f"{bits} {noisy} {mode}".encode()).digest(3))
            nearby.update_value(bits, evaluated(model, bits ^ noise % (1 << noisy)))
        replay(theorem, nearby)


def _shown(value: Any, size: int) -> str:
    return f"{value:0{-(-size // 4)}X}" if type(value) is int else repr(value)
