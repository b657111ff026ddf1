"""Teaching: lessons, gradient checks at high precision, single roundings, and pictures."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Each public name, and the module that is loaded on its first use. No module may share a name
# with one of these: importing it would replace the function.
_MODULES = {
    "Comparison": "identities",
    "Exercise": "exercises",
    "Grade": "exercises",
    "GradCheck": "verdicts",
    "Rounding": "rounding",
    "Roundings": "rounding",
    "Tape": "pictures",
    "compare": "identities",
    "exercise": "exercises",
    "explain": "explanation",
    "gradcheck": "gradient_check",
    "roundings": "rounding_log",
}
__all__ = [
    "Comparison",
    "Exercise",
    "GradCheck",
    "Grade",
    "Rounding",
    "Roundings",
    "Tape",
    "compare",
    "exercise",
    "explain",
    "gradcheck",
    "roundings",
]

if TYPE_CHECKING:
    from exactgrad.teach.exercises import Exercise, Grade, exercise
    from exactgrad.teach.explanation import explain
    from exactgrad.teach.gradient_check import gradcheck
    from exactgrad.teach.identities import Comparison, compare
    from exactgrad.teach.pictures import Tape
    from exactgrad.teach.rounding import Rounding, Roundings
    from exactgrad.teach.rounding_log import roundings
    from exactgrad.teach.verdicts import GradCheck
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
