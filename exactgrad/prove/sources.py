"""A digest of some definitions in exactgrad's source, and of all that they can reach.

Files are parsed and never imported, so every machine finds the same digest. Comments, docstrings,
annotations, layout and the definitions that nothing reaches do not count. A class's method is
reached once anything that is reached names an attribute like it.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from hashlib import sha256
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]

_IGNORED = ("annotation", "returns", "type_comment", "kind", "ctx")
_ALWAYS = ""  # the name of the statements that do more than bind a name


class _Import(NamedTuple):
    module: str
    name: str | None


def digest_of(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]


def source_digest(
    roots: Iterable[str], attributes: Iterable[str] = (), leaving_out: Iterable[str] = ()
) -> str:
    return digest_of(ascii(sorted(reached(roots, attributes, leaving_out).items())))


def modules_digest(modules: Iterable[str]) -> str:
    """Of these modules whole, and of nothing that they import."""
    walk = _Walk((), ())
    return digest_of(ascii([walk.whole(module) for module in modules]))


def reached(
    roots: Iterable[str], attributes: Iterable[str] = (), leaving_out: Iterable[str] = ()
) -> dict[str, Any]:
    """Each definition's syntax. One is named like `exactgrad.backends.backend:Backend.sum`."""
    return _Walk(attributes, leaving_out).starting_at(roots)


@lru_cache(maxsize=1)
def _files(root: Path) -> dict[str, Path]:
    """By their modules' names."""
    return {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (root / "exactgrad").rglob("*.py")
    }


@lru_cache(maxsize=512)
def _definitions(source: bytes, package: str) -> dict[str, list[Any]]:
    """A module's statements by the names that they bind. Methods are apart from their class."""
    found: dict[str, list[Any]] = defaultdict(list)
    for node in _statements(ast.parse(source).body):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name, imported in _imports(node, package):
                found[name].append(imported)
        elif isinstance(node, ast.ClassDef):
            for method in _plain_methods(node):
                found[f"{node.name}.{method.name}"].append(method)
                node.body.remove(method)
            found[node.name].append(node)
        else:
            for name in _bound_names(node):
                found[name].append(node)
    return dict(found)


def _statements(body: list[Any]) -> Iterator[Any]:
    """Without docstrings, and without what is only for type checkers."""
    for node in body:
        if isinstance(node, ast.If) and getattr(node.test, "id", None) == "TYPE_CHECKING":
            yield from _statements(node.orelse)
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            yield node


def _plain_methods(node: ast.ClassDef) -> list[ast.FunctionDef]:
    """Python calls the others without naming them."""
    return [it for it in node.body if isinstance(it, ast.FunctionDef) and it.name[:2] != "__"]


def _bound_names(node: Any) -> list[str]:
    if isinstance(node, ast.FunctionDef):
        return [node.name]
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return [_ALWAYS]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    parts = [part for it in targets for part in (it.elts if isinstance(it, ast.Tuple) else [it])]
    return [part.id if isinstance(part, ast.Name) else _ALWAYS for part in parts]


def _imports(node: ast.Import | ast.ImportFrom, package: str) -> Iterator[tuple[str, _Import]]:
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield alias.asname or alias.name, _Import(module, alias.name)
        else:
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            yield alias.asname or module, _Import(module, None)


class _Place(NamedTuple):
    module: str
    name: str
    statement: Any


class _Walk:
    def __init__(self, attributes: Iterable[str], leaving_out: Iterable[str]) -> None:
        self._attributes, self._left_out = set(attributes), set(leaving_out)
        self._modules: dict[str, tuple[str, dict[str, list[Any]]]] = {}
        self._found: dict[str, Any] = {}
        # Those of the classes that were reached, by name.
        self._methods: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._waiting: list[tuple[str, str]] = []

    def starting_at(self, roots: Iterable[str]) -> dict[str, Any]:
        for module, _, name in (root.partition(":") for root in roots):
            if name not in self._module(module)[1]:
                raise LookupError(f"{module} defines no {name}")
            self._waiting.append((module, name))
        while self._waiting:
            while self._waiting:
                self._reach(*self._waiting.pop())
            for name in self._attributes & self._methods.keys():
                self._waiting += self._methods.pop(name)
        return self._found

    def whole(self, module: str) -> Any:
        tree = ast.parse(_files(ROOT)[module].read_bytes())
        return self._syntax(tree, _Place(module, _ALWAYS, tree))

    def _module(self, module: str) -> tuple[str, dict[str, list[Any]]]:
        """Its package, and its definitions."""
        if module not in self._modules:
            file = _files(ROOT).get(module)
            package = module if file and file.stem == "__init__" else module.rpartition(".")[0]
            self._modules[module] = (
                package,
                _definitions(file.read_bytes() if file else b"", package),
            )
        return self._modules[module]

    def _reach(self, module: str, name: str) -> None:
        definitions, full = self._module(module)[1], f"{module}:{name}"
        if name in definitions and full not in self._found and full not in self._left_out:
            self._found[full] = [
                self._syntax(node, _Place(module, name, node)) for node in definitions[name]
            ]
            for method in (it for it in definitions if it.startswith(f"{name}.")):
                self._methods[method.partition(".")[2]].append((module, method))
        if name != _ALWAYS:
            self._reach(module, _ALWAYS)

    def _syntax(self, node: Any, place: _Place) -> Any:
        """As nested lists that are alike in every version of Python. It notes what is named."""
        if isinstance(node, _Import):
            self._waiting += [(node.module, node.name)] if node.name else []
            return list(node)
        if isinstance(node, list):
            return [self._syntax(item, place) for item in _statements(node)]
        if not isinstance(node, ast.AST):
            return node
        if isinstance(node, ast.Attribute) and (module := self._module_named(node.value, place)):
            self._waiting.append((module, node.attr))
            return [module, node.attr]
        self._note(node, place)
        fields = [(name, it) for name, it in ast.iter_fields(node) if name not in _IGNORED]
        given = [[name, self._syntax(it, place)] for name, it in fields if it not in (None, [])]
        return [type(node).__name__, *given]

    def _note(self, node: ast.AST, place: _Place) -> None:
        if module := self._module_named(node, place):
            self._use_whole(module, place.statement)
        if isinstance(node, ast.Name):
            self._waiting.append((place.module, node.id))
            # In a class's body, its methods are plain names.
            self._waiting.append((place.module, f"{place.name}.{node.id}"))
        elif isinstance(node, ast.Attribute):
            self._attributes.add(node.attr)
            if isinstance(node.value, ast.Name) and node.value.id == "self":
                self._waiting.append((place.module, f"{place.name.partition('.')[0]}.{node.attr}"))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            self._attributes.add(node.value)  # it may be meant for getattr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for _, imported in _imports(node, self._module(place.module)[0]):
                self._syntax(imported, place)
                if module := _module_of(imported):
                    self._use_whole(module, None)

    def _use_whole(self, module: str, statement: ast.AST | None) -> None:
        """`getattr(module, name)` takes the names that its statement spells out, or else any."""
        names = self._module(module)[1]
        nodes = ast.walk(statement) if statement else ()
        spelled = [it.value for it in nodes if isinstance(it, ast.Constant) and it.value in names]
        self._waiting += [(module, str(name)) for name in spelled or names]

    def _module_named(self, node: ast.AST, place: _Place) -> str | None:
        """One of exactgrad's."""
        if isinstance(node, ast.Attribute):
            outer = self._module_named(node.value, place)
            return outer and _module_of(_Import(outer, node.attr))
        if isinstance(node, ast.Name):
            first, *others = self._module(place.module)[1].get(node.id, [None])
            return _module_of(first) if isinstance(first, _Import) and not others else None
        return None


def _module_of(imported: _Import) -> str | None:
    module = ".".join(filter(None, imported))
    return module if module in _files(ROOT) else None
