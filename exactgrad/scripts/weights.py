"""The names of the weights that a script ends with, by which a published file is compared."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple, TypeAlias, TypeVar

from exactgrad.models.storage import COMPILED
from exactgrad.scripts.values import HELD, Value

LOOSE = ""  # in place of a model, for the tensors that no module owns

# A module's parameters and persistent buffers by their paths; a tied one has several.
Paths: TypeAlias = Sequence[tuple[str, Any]]
_Item = TypeVar("_Item")


class _Model(NamedTuple):
    label: str
    paths: Paths

    @property
    def ids(self) -> set[int]:
        return {id(tensor) for _, tensor in self.paths}


def held_values(
    objects: Sequence[Any],
    modules: Iterable[tuple[Any, Paths]],
    trainable: Iterable[Any],
    others: Iterable[Any],
    value_of: Callable[[Any], Value | None],
    address_of: Callable[[Any], int],
) -> Iterator[tuple[Value, int]]:
    """For `Ending.add`, from the `objects` that a script leads to. The `others` get no name."""
    scopes = [it for it in objects if issubclass(type(it), dict)]
    variables, global_names = _variables(scopes), _variables(filter(_is_global, scopes))

    def label_of(module: Any) -> str:
        names = global_names[id(module)] or variables[id(module)] - {"self"}
        return min(names, default=type(module).__name__)

    models = _outermost(_Model(label_of(module), paths) for module, paths in modules)
    # Sorted by content, since the order in which objects are found may be luck.
    described = sorted((model.label, _values(model.paths, value_of)) for model in models)
    uses: Counter[str] = Counter()
    for label, values in described:
        uses[label] += 1
        model = f"{label}#{uses[label]}" if uses[label] > 1 else label
        yield from ((value._replace(model=model), 0) for value in values)
    named = {id(tensor): tensor for model in models for _, tensor in model.paths}
    loose = {id(tensor): tensor for tensor in trainable if id(tensor) not in named}
    paths = [(name, x) for key, x in loose.items() for name in variables[key] or ["leaf"]]
    uses = Counter()
    for value in _values(paths, value_of):
        uses.update(value.names)
        names = (f"{name}#{uses[name]}" if uses[name] > 1 else name for name in value.names)
        yield value._replace(names=tuple(names)), 0
    named |= loose
    rest = [(it, x) for x in others if id(x) not in named and (it := value_of(x))]
    at = {address_of(x): x for x in named.values()} if rest else {}
    for value, tensor in rest:
        weight = at.get(address := address_of(tensor))
        if weight is None or value_of(weight) != value:  # no mere view, as from `state_dict`
            yield value, address


def _is_global(scope: dict[Any, Any]) -> bool:
    return dict.__contains__(scope, "__name__")


def _variables(scopes: Iterable[dict[Any, Any]]) -> defaultdict[int, set[str]]:
    """By an object's id, the variables, attributes and keys that refer to it."""
    variables = defaultdict(set)
    for scope in scopes:
        for name, it in list(dict.items(scope)):
            if type(name) is str and name.isidentifier():
                variables[id(it)].add(name)
    return variables


def _outermost(models: Iterable[_Model]) -> list[_Model]:
    def size(model: _Model) -> tuple[Any, ...]:
        names = [name for name, _ in model.paths]
        return -len(model.ids), -sum(map(len, names)), names, model.label

    kept: list[tuple[_Model, set[int]]] = []
    for model in sorted(models, key=size):
        if (ids := model.ids) and not any(ids <= outer for _, outer in kept):
            kept.append((model, ids))
    return [model for model, _ in kept]


def _values(paths: Paths, value_of: Callable[[Any], Value | None]) -> list[Value]:
    tensors, names = {id(tensor): tensor for _, tensor in paths}, defaultdict(list)
    for name, tensor in paths:
        names[id(tensor)].append(name)
    values = ((value_of(tensor), sorted(names[key])) for key, tensor in tensors.items())
    return sorted(value._replace(names=tuple(aliases)) for value, aliases in values if value)


def models_in(ending: Iterable[Value]) -> dict[str, dict[str, Value]]:
    """Each model's weights by name."""
    models: dict[str, dict[str, Value]] = {}
    for value in ending:
        label = value.model
        if value.rank is not None:
            label = f"{label or 'tensors'} on rank {value.rank}"
        for name in value.names if value.kind == HELD else ():
            models.setdefault(label, {})[name] = value
    return dict(sorted(models.items()))


def spellings(
    items: Mapping[str, _Item], wrapper: str = r"[^.]+\."
) -> Iterator[Mapping[str, _Item]]:
    """As they are, and without one wrapper after another. No two names ever become one."""
    yield items
    bare = {COMPILED.sub("", name): item for name, item in items.items()}
    if len(bare) == len(items) and bare.keys() != items.keys():
        yield (items := bare)
    while (first := re.match(wrapper, min(items))) and max(items).startswith(first[0]):
        yield (items := {name.removeprefix(first[0]): item for name, item in items.items()})


def misplaced_weights(expected: Iterable[Value], actual: Iterable[Value]) -> Iterator[str]:
    """Of a model that has kept its names, those that now stand for other weights."""
    ours = _digests(actual)
    ours.pop(LOOSE, None)
    for label, digests in _digests(expected).items():
        found = {key: _misplaced(digests, model, label) for key, model in ours.items()}
        alike = {key: names for key, names in found.items() if names is not None}
        yield from alike.get(label, min(alike.values(), key=len, default=[]))


def _misplaced(theirs: dict[str, str], ours: dict[str, str], label: str) -> list[str] | None:
    """None for another model. A file could stand for both despite a wrapper, or a name more."""
    has_all, found = set(theirs.values()) <= set(ours.values()), []
    for old, new in product(spellings(theirs), spellings(ours)):
        is_nested = old.keys() <= new.keys() or new.keys() <= old.keys()
        if (has_all and is_nested) or (label != LOOSE and theirs.keys() == ours.keys()):
            found.append(sorted(name for name in old.keys() & new if old[name] != new[name]))
    return max(found, key=len, default=None)


def unnamed_models(expected: Iterable[Value], actual: Iterable[Value]) -> list[str]:
    """Those of the run with weights that the golden leaves out, if it names any."""
    named = {digest for model in _digests(expected).values() for digest in model.values()}
    models = _digests(actual).items() if named else ()
    return [label for label, model in models if label != LOOSE and set(model.values()) - named]


def are_renamed(expected: Iterable[Value], actual: Iterable[Value]) -> bool:
    """Whether the run fails to bear out a name, which a refactoring may well cause."""
    ours, theirs = _digests(actual), _digests(expected)
    loose = theirs.pop(LOOSE, {}).items() <= ours.get(LOOSE, {}).items()
    return not (loose and all(model in ours.values() for model in theirs.values()))


def _digests(ending: Iterable[Value]) -> dict[str, dict[str, str]]:
    return {
        label: {name: value.digest for name, value in weights.items()}
        for label, weights in models_in(ending).items()
    }
