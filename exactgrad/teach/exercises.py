"""An exercise: a numpy function that a student is to write again, with its gradient."""

import inspect
import os
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from exactgrad.errors import ArgumentError, ExactGradError, FileError
from exactgrad.goldens.scripts import guarded_function
from exactgrad.io.files import PathLike, write_atomically
from exactgrad.teach.array_functions import adapted, as_array, is_real, quietly
from exactgrad.teach.claims import is_stacked
from exactgrad.teach.gradient_check import gradcheck
from exactgrad.teach.user_functions import parameter_names
from exactgrad.teach.verdicts import GradCheck

Status: TypeAlias = Literal["right", "inconclusive", "missing", "wrong"]  # from best to worst
_STATUSES: tuple[Status, ...] = ("right", "inconclusive", "missing", "wrong")
_DRAWS = 2  # of each case
_FINDINGS = 4  # lines of a check's report
_BINARY32_DIGITS = 2.0**-20
_NEGLIGIBLE = 1e-12

_STARTER = '''\
"""{statement}

{shapes}

Grade it with: exactgrad exercise {address} {path}
"""

import numpy as np


def {name}({parameters}):
    raise NotImplementedError


def {name}_gradient({parameters}, g):
    """g is the gradient of the result, and has its shape. Return {gradients}."""
    raise NotImplementedError
'''


@dataclass(frozen=True)
class Part:
    """The grade of the value, or of the gradient."""

    name: str
    status: Status
    report: str = ""
    check: GradCheck | None = None


@dataclass(frozen=True, repr=False)
class Grade:
    """True if both the value and the gradient are right."""

    exercise: str
    parts: tuple[Part, ...]
    hint: str = ""

    @property
    def status(self) -> Status:
        return max((part.status for part in self.parts), key=_STATUSES.index)

    def __bool__(self) -> bool:
        return self.status == "right"

    def __str__(self) -> str:
        lines = [f"{self.exercise}: {'PASSED' if self else 'NOT PASSED'}"]
        for part in self.parts:
            lines.append(f"  {part.name}: {part.status}")
            lines += [f"    {line.strip()}" for line in part.report.splitlines()]
        return "\n".join(lines + [f"  hint: {self.hint}"] * bool(self.hint))

    __repr__ = __str__


@dataclass(frozen=True)
class Exercise:
    """Make one with `@exercise`. It can still be called, as the function was."""

    solution: Callable[..., Any]
    cases: Sequence[Mapping[str, Any]]
    constants: Sequence[str] = ()
    hint: str = ""

    def __call__(self, *arguments: Any) -> Any:
        return self.solution(*arguments)

    @property
    def name(self) -> str:
        return self.solution.__name__

    @property
    def statement(self) -> str:
        return inspect.getdoc(self.solution) or self.name

    def inputs(self) -> Iterator[list[Any]]:
        """The same every time."""
        random, names = np.random.default_rng(0), parameter_names(self.solution)
        for case in self.cases:
            is_random = any(isinstance(x, tuple) or callable(x) for x in case.values())
            for _ in range(_DRAWS if is_random else 1):
                yield [as_array(_drawn(case[name], random)) for name in names]

    def _variables(self, inputs: Sequence[Any]) -> list[str]:
        named = zip(parameter_names(self.solution), inputs, strict=True)
        return [name for name, x in named if is_real(x) and name not in self.constants]

    def write_starter(self, path: PathLike, address: str | None = None) -> None:
        """Never over a file, which may hold an answer. `address` names the exercise in commands."""
        if os.path.lexists(path):
            raise FileError(f"{os.fspath(path)} exists already: name another file, or grade it")
        names, inputs = parameter_names(self.solution), next(self.inputs())
        shapes = ", ".join(f"{n} {np.shape(x)}" for n, x in zip(names, inputs, strict=True))
        text = _STARTER.format(
            statement=_in_docstring(self.statement),
            shapes=textwrap.fill(f"The shapes are, for example: {shapes}.", 100),
            address=_in_docstring(address or self.name),
            path=_in_docstring(_script(path)),
            name=self.name,
            parameters=", ".join(names),
            gradients=", ".join(f"d{name}" for name in self._variables(inputs)),
        )
        write_atomically(path, text.encode())

    def grade(self, path: PathLike) -> Grade:
        """Runs the file, and checks its functions `NAME` and `NAME_gradient`."""
        script, parts = _script(path), []
        self._require_a_solution()
        for name, suffix, check in (
            ("value", "", self._value),
            ("gradient", "_gradient", self._gradient),
        ):
            try:
                with guarded_function(f"{script}:{self.name}{suffix}") as answer, quietly():
                    found = [check(answer, inputs) for inputs in self.inputs()]
                parts.append(max(found, key=lambda part: _STATUSES.index(part.status)))
            except FileError:
                raise
            except ExactGradError as error:
                is_missing = isinstance(error.__cause__, NotImplementedError)
                parts.append(
                    Part(name, "missing") if is_missing else Part(name, "wrong", str(error))
                )
        is_wrong = any(part.status == "wrong" for part in parts)
        return Grade(self.name, tuple(parts), self.hint * is_wrong)

    def _require_a_solution(self) -> None:
        """So that a teacher's mistake is not taken for the student's."""
        for inputs in self.inputs():
            try:
                with quietly():
                    is_finite = np.isfinite(adapted(self.solution, inputs, ())(inputs)).all()
            except Exception as error:
                raise ArgumentError(f"the solution of {self.name} fails: {error!r}") from error
            if not is_finite or not self._variables(inputs):
                raise ArgumentError(
                    f"the solution of {self.name} lacks a real input or a finite result "
                    + self._where(inputs)
                )

    def _value(self, answer: Callable[..., Any], inputs: Sequence[Any]) -> Part:
        expected = np.asarray(adapted(self.solution, inputs, ())(inputs), np.float64)
        given = as_array(adapted(answer, inputs, ())(inputs))
        if not is_real(given):
            return Part("value", "wrong", f"it must return real numbers, not {given!r:.40}")
        if given.shape != expected.shape:
            return Part("value", "wrong", f"it has shape {given.shape}, not {expected.shape}")
        slack = _BINARY32_DIGITS * (abs(expected) + np.median(abs(expected)))
        for index in np.argwhere(~(abs(given - expected) <= slack)).tolist():
            at, element = tuple(index), f"element {index}" if index else "it"
            report = f"{element} is {given[at]:.10g}, not {expected[at]:.10g}"
            if not np.isfinite(given[at]):
                report += ": something overflows or underflows on the way"
            return Part("value", "wrong", f"{report}\n{self._where(inputs)}")
        return Part("value", "right")

    def _gradient(self, answer: Callable[..., Any], inputs: Sequence[Any]) -> Part:
        """Against the solution, so that it cannot be the right gradient of a wrong function."""
        names, variables = parameter_names(self.solution), self._variables(inputs)

        def gradient(*arguments: Any) -> dict[str, Any]:
            found = answer(*arguments)
            if not isinstance(found, dict):
                is_several = isinstance(found, tuple | list) or is_stacked(found, inputs)
                found = found if is_several else [found]
                keys = names if len(found) == len(names) else variables
                found = dict(zip(keys, found, strict=True)) if len(found) == len(keys) else {}
            if any(found.get(name) is None for name in variables):
                raise ArgumentError(f"it must return {', '.join(f'd{name}' for name in variables)}")
            return {name: found[name] for name in variables}

        positional = inspect.Parameter.POSITIONAL_ONLY
        parameters = [inspect.Parameter(name, positional) for name in (*names, "g")]
        gradient.__dict__["__signature__"] = inspect.Signature(parameters)
        check = gradcheck(self.solution, *inputs, gradient=gradient)
        if check or _is_only_saturated(check):
            return Part("gradient", "right", check=check)
        findings = check.findings()[:_FINDINGS] or check.notes
        report = "\n".join([*findings, self._where(inputs)])
        is_wrong = check.verdict == "wrong"
        return Part("gradient", "wrong" if is_wrong else "inconclusive", report, check)

    def _where(self, inputs: Sequence[Any]) -> str:
        def shown(x: Any) -> str:
            if np.size(x) > 6:
                return f"of shape {x.shape}, from {x.min():.4g} to {x.max():.4g}"
            return "= " + " ".join(
                np.array2string(np.asarray(x), precision=4, separator=", ").split()
            )

        named = zip(parameter_names(self.solution), inputs, strict=True)
        return "at " + "; ".join(f"{name} {shown(x)}" for name, x in named)


def exercise(
    *cases: Mapping[str, Any], constants: Sequence[str] = (), hint: str = ""
) -> Callable[[Callable[..., Any]], Exercise]:
    """Makes an exercise of a numpy function, whose docstring states the task.

    A case gives each parameter a shape to fill with random numbers, a function of a numpy
    generator, or a value. Real inputs need a gradient, unless they are among the `constants`.
    """
    if not cases or not all(isinstance(case, Mapping) for case in cases):
        raise ArgumentError('an exercise needs a case, as in @exercise({"x": (3, 4)})')

    def make(solution: Callable[..., Any]) -> Exercise:
        names = parameter_names(solution)
        if (
            "g" in names
            or any(set(case) != set(names) for case in cases)
            or set(constants) - set(names)
        ):
            raise ArgumentError(
                f"each case of {solution.__name__} must give its parameters, {', '.join(names)}; "
                "constants must be among them, and g must not"
            )
        return Exercise(solution, cases, constants, hint)

    return make


def _is_only_saturated(check: GradCheck) -> bool:
    """A sigmoid that clips x to ±500 has a slope of 1e-218 at −1000, which is as good as none."""
    if check.verdict != "inconclusive" or not check.elements:
        return False
    floor = _NEGLIGIBLE * max(abs(element.right) for element in check.elements)
    doubted = [element for element in check.elements if element.verdict == "inconclusive"]
    return all(abs(e.rule) + abs(e.right) + (e.error or 0) < floor for e in doubted)


def _drawn(given: Any, random: np.random.Generator) -> Any:
    if isinstance(given, tuple):
        return random.standard_normal(given)
    return given(random) if callable(given) else given


def _script(path: PathLike) -> str:
    if Path(path).suffix.lower() != ".py":
        raise FileError(f"an answer is a Python file, and {os.fspath(path)} does not end in .py")
    return os.fspath(path)


def _in_docstring(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"""', r"\"\"\"")
