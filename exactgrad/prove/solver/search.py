"""Proves a theorem path by path: the solver names an input that no path so far takes, until there
is none. That last answer is the proof that the paths cover every input.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import z3

from exactgrad.prove.proof import UndecidedError
from exactgrad.prove.solver.following import Run
from exactgrad.prove.solver.replay import evaluated, replay, replay_nearby
from exactgrad.prove.solver.scope import EXPONENTS, LONGEST
from exactgrad.prove.solver.symbols import (
    Integer,
    Term,
    Unfollowed,
    relation,
    term_of,
    width_of,
)
from exactgrad.prove.solver.theorems import (
    MODE,
    MODES,
    ROUNDING,
    Theorem,
    has_length,
    is_right,
    piece_of,
    rounded,
    signed,
    size_of,
)
from exactgrad.softfloat.formats import BINARY32

_MOST_PATHS = 5000
_MOST_GUESSES = 8
_TO_CIRCUIT = ("simplify", "fpa2bv", "simplify", "propagate-values", "solve-eqs", "simplify")


def prove_piece(name: str, piece: str, seconds: int) -> int:
    """The number of paths, or of lemmas. `seconds` is for each question to the solver."""
    claim = piece_of(name, piece)
    if isinstance(claim, Theorem):
        try:
            return _Search(claim, LONGEST.get(name, 0), seconds).prove()
        except Unfollowed as error:
            raise UndecidedError(f"its code cannot be followed: {error}") from None
    if any(model_of([z3.Not(lemma)], seconds) is not None for lemma in claim):
        raise UndecidedError("a lemma is false")
    return len(claim)


def model_of(facts: Sequence[Term], seconds: int) -> Any:
    """None if there is none."""
    solver = z3.Then(*_TO_CIRCUIT, "bit-blast", "sat").solver()
    solver.add(*facts)
    return _answer(solver, seconds)


def _answer(solver: Any, seconds: int) -> Any:
    solver.set(timeout=1000 * seconds, ctrl_c=False)
    answer = solver.check()
    if answer == z3.unsat:
        return None
    if answer == z3.sat:
        return solver.model()
    raise UndecidedError(f"the solver gave up: {solver.reason_unknown()}")


class _Search:
    def __init__(self, theorem: Theorem, longest: int, seconds: int) -> None:
        self._theorem, self._longest, self._seconds = theorem, longest, seconds
        self._result = z3.BitVec("result", size_of(theorem.standard))
        self._is_wrong = z3.Not(is_right(self._result, theorem.standard))
        self._given = z3.And(theorem.condition, z3.ULT(MODE, len(MODES)))

    def prove(self) -> int:
        untaken, count, direct, doubts = z3.SimpleSolver(), 0, [], []
        untaken.add(self._given)
        while (model := _answer(untaken, self._seconds)) is not None:
            if (count := count + 1) > _MOST_PATHS:
                raise UndecidedError(f"it has more than {_MOST_PATHS:,} paths")
            replay(self._theorem, model)
            run = Run(self._theorem, model)
            claim = self._claim(run) if run.path.unknowns else None
            taken = z3.And(run.path.conditions)  # the claim may have added some
            if not z3.is_true(evaluated(model, taken)):
                raise UndecidedError("its terms do not say what its integers did")
            untaken.add(z3.Not(taken))
            if claim is None:
                direct.append(z3.And(taken, self._gives(run.result)))
            elif (model := self._model_of(taken, z3.Not(claim))) is not None:
                if self._theorem.exact:  # so its standard holds outside its condition too
                    replay_nearby(self._theorem, model)
                doubts.append((run, z3.And(taken, z3.Not(claim))))
        # Together, so that SMT-LIB's operation is turned into a circuit only once.
        if direct and (model := self._model_of(z3.Or(direct), self._is_wrong)) is not None:
            replay(self._theorem, model)
            raise UndecidedError("its terms are wrong for an input on which its integers are right")
        if doubts:
            with suppress(UndecidedError):
                for run, doubt in doubts[:_MOST_GUESSES]:
                    self._seek_counterexample(run, doubt)
            raise UndecidedError("on some path it does not hand the rounder the exact result")
        if not count:
            raise UndecidedError("no input meets its condition")
        return count

    def _model_of(self, *facts: Term) -> Any:
        return model_of([self._given, *facts], self._seconds)

    def _gives(self, result: Integer) -> Term:
        """That self._result is `result`; or anything at all, if that is no bit pattern."""
        size = self._result.size()
        whole = term_of(result, max(width_of(result), size + 1))
        is_pattern = z3.Extract(whole.size() - 1, size, whole) == 0
        return z3.Implies(is_pattern, self._result == z3.Extract(size - 1, 0, whole))

    def _claim(self, run: Run) -> Term:
        """For a path with unknowns: the rounder gets the exact result, or that is zero."""
        exact = self._theorem.exact(*run.arguments) if self._theorem.exact else None
        if exact is None:
            return z3.BoolVal(False)
        if run.rounding is None:
            if exact.zero is None:
                return z3.BoolVal(False)
            is_zero = z3.Implies(self._gives(run.result), is_right(self._result, exact.zero))
            return z3.And(relation(operator.eq, exact.whole, 0), is_zero)
        negative, significand, exponent, ctx, fmt, result = run.rounding
        return z3.And(
            type(negative) is bool and ctx is run.ctx and fmt is BINARY32,
            relation(operator.eq, run.result, result),
            relation(operator.eq, signed(negative, significand), exact.whole),
            relation(operator.eq, exponent, exact.exponent),
            relation(operator.lt, 0, significand),
            relation(operator.lt, significand, 1 << self._longest),
            relation(operator.le, EXPONENTS.start, exponent),
            relation(operator.lt, exponent, EXPONENTS.stop),
        )

    def _seek_counterexample(self, run: Run, doubt: Term) -> None:
        """Rounding hides most wrong digits, so ask for an input on which it does not."""
        facts = [doubt, *run.path.definitions]
        for _ in range(_MOST_GUESSES):
            if (model := self._model_of(*facts)) is None:
                return
            replay(self._theorem, model)
            shows, is_alike = [self._gives(run.result), self._is_wrong], z3.BoolVal(True)
            if run.rounding:
                negative, significand, exponent, ctx, _, result = run.rounding
                bits = term_of(significand, width_of(significand))
                length = evaluated(model, bits).as_long().bit_length()
                power = z3.Extract(10, 0, term_of(exponent, width_of(exponent, 1 << 10)))
                sign, mode = z3.BitVecVal(int(bool(negative)), 1), ROUNDING if ctx else z3.RNE()
                pattern = z3.Extract(31, 0, term_of(result, width_of(result, 1 << 32)))
                is_alike = has_length(bits, length)
                shows += [is_alike, is_right(pattern, rounded(sign, bits, length, power, mode))]
            if (model := self._model_of(*facts, *shows)) is not None:
                replay(self._theorem, model)
            facts.append(z3.Not(is_alike))
