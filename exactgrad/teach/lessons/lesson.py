"""What a lesson is made of."""

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from exactgrad import ops
from exactgrad.teach.lessons.notation import Equation, parse, sides


class Passage(NamedTuple):
    """A paragraph of a derivation, and the lines that it leads to, by their numbers."""

    text: str
    lines: dict[int, str]


@dataclass(frozen=True)
class Lesson:
    name: str
    title: str
    # Equations in the notation, one on each line. They define y, and dx for each operand x.
    forward: str
    backward: str
    # Paragraphs, with an empty line between them. Each may end in lines of the notation that start
    # with `>`: first the Jacobian, `d(y[i], x[j]) = …`, then the chain rule, `d(L, x[j]) = … = …`.
    derivation: str
    # The numbers of the worked example. Without a `g`, the output's gradient is 1, 2, 3, …
    operands: Mapping[str, Any]
    settings: Mapping[str, Any] = field(default_factory=dict)
    g: Any = None
    group: str = ""
    # The operation, if it is not the one of this name called with these keywords.
    call: Callable[..., Any] | None = None
    # Whether the formulas number all elements in one row-major sequence.
    is_flat: bool = False
    # Further arrays that the formulas read, from the operands and settings.
    tables: Callable[..., Mapping[str, Any]] | None = None
    # Settings that the formulas do not name, but hold for at any value.
    free_settings: tuple[str, ...] = ()
    is_derivative: bool = True

    @property
    def operation(self) -> Callable[..., Any]:
        return self.call or getattr(ops, self.name)

    @property
    def formulas(self) -> dict[str, list[str]]:
        parts = {"forward": self.forward, "backward": self.backward}
        return {
            part: [x.strip() for x in text.strip().splitlines()] for part, text in parts.items()
        }

    @property
    def equations(self) -> list[Equation]:
        return [parse(line) for lines in self.formulas.values() for line in lines]

    @property
    def legend(self) -> str:
        x = next(iter(self.operands))
        text = f"For a loss L, g = ∂L/∂y is given, and d{x} stands for ∂L/∂{x}."
        parts = [equation.right for equation in self.equations]
        parts += [side for line in self.lines.values() for side in sides(line)]
        if any(isinstance(node, ast.List) for part in parts for node in ast.walk(part)):
            text += " A condition in square brackets is 1 if it holds, and 0 if not."
        return text

    @property
    def passages(self) -> list[Passage]:
        passages, first = [], 1
        for paragraph in self.derivation.split("\n\n"):
            parts = re.split(r"^ *> ", paragraph, flags=re.MULTILINE)
            text, *lines = (" ".join(part.split()) for part in parts)
            passages.append(Passage(text, dict(enumerate(lines, first))))
            first += len(lines)
        return passages

    @property
    def lines(self) -> dict[int, str]:
        return {number: line for x in self.passages for number, line in x.lines.items()}

    @property
    def sections(self) -> dict[str, list[Passage]]:
        """The Jacobian's passages end where a line first speaks of the loss."""
        passages = self.passages
        of_loss = (i for i, x in enumerate(passages) if "d(L," in "".join(x.lines.values()))
        end = next(of_loss, len(passages))
        return {"Jacobian": passages[:end], "Vector-Jacobian product": passages[end:]}
