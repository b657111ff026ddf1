"""The project's own rules: what is packaged, who imports whom, and what git may not convert."""

import ast
import subprocess
import sys
import tomllib
from fnmatch import fnmatch
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]

# A module imports only from its own layer and earlier ones. `torch` is the PyTorch bridge.
LAYERS = [
    "exactgrad exactgrad_golden errors scopes suggestions io",
    "softfloat",
    "backends formula",
    "arith",
    "observers tape",
    "shapes tensors ops",
    "hyperparameters random api",
    "nn optim autograd",
    "models foreign",
    "scripts provenance",
    "torch",
    "recipes",
    "goldens",
    "checkpoints spotcheck prove traces diff reveal doctor",
    "torch_audit",
    "record",
    "cluster teach",
    "train verify review",
    "bench",
    "exactgrad_cli __main__",
]
LAYER_OF = {part: rank for rank, parts in enumerate(LAYERS) for part in parts.split()}


def files_by_package():
    for top, folder in SETUPTOOLS["package-dir"].items():
        for path in sorted((ROOT / folder).rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts and path.name[0] != ".":
                yield ".".join((top, *path.parent.relative_to(ROOT / folder).parts)), path


SOURCES = {
    f"{package}.{path.stem}".removesuffix(".__init__"): (package, path)
    for package, path in files_by_package()
    if path.suffix == ".py"
}


def imports(source, package):
    """Every name imported anywhere in the source, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imports_of(module):
    package, path = SOURCES[module]
    return set(imports(path.read_text("utf-8"), package))


def part(name):
    """The entry of LAYERS that an imported name belongs to; None for another project's."""
    top, child, *_ = [*name.split("."), ""]
    if top != "exactgrad":
        return top if top in SETUPTOOLS["package-dir"] else None
    if f"{top}.{child}" in SOURCES:
        return child
    # The package forwards every other name but its version numbers to `api`.
    return top if child in ("__version__", "NUMERICS_VERSION") else "api"


def from_later_layers(module, names):
    own = LAYER_OF[part(module)]
    return sorted(name for name in names if part(name) and LAYER_OF[part(name)] > own)


def test_every_subpackage_is_listed():
    packages = {package for package, _ in SOURCES.values()}
    assert sorted(SETUPTOOLS["packages"]) == sorted(packages)
    assert packages <= set(SOURCES), "a folder lacks its __init__.py"


def test_every_data_file_is_shipped():
    data = [(package, path) for package, path in files_by_package() if path.suffix != ".py"]
    assert data
    for package, path in data:
        patterns = SETUPTOOLS["package-data"].get(package, [])
        assert any(fnmatch(path.name, pattern) for pattern in patterns), path


def test_every_module_has_a_layer():
    assert {part(module) for module in SOURCES} <= set(LAYER_OF)


def test_layers_import_only_from_earlier_layers():
    # The package itself names every layer, for type checkers; at run time it loads them lazily.
    modules = SOURCES.keys() - {"exactgrad"}
    found = {module: from_later_layers(module, imports_of(module)) for module in modules}
    assert {module: names for module, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "planted",
    [
        "import exactgrad.tape",
        "from exactgrad import tape",
        "from exactgrad import Tensor",
        "def later():\n    from ..ops.define import operation",
    ],
)
def test_an_import_from_a_later_layer_is_noticed(planted):
    assert from_later_layers("exactgrad.backends.host", imports(planted, "exactgrad.backends"))


def circle_in(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def import_graph():
    """Each source file, with the files that it imports from."""

    def file_of(name):
        while name and name not in SOURCES:
            name = name.rpartition(".")[0]
        return name

    graph = {module: set(map(file_of, imports_of(module))) - {"", module} for module in SOURCES}
    graph["exactgrad"] = set()  # it loads its names lazily
    return graph


def test_no_files_import_each_other_in_a_circle():
    graph = import_graph()
    assert circle_in(graph), "Tensor's methods call ops/, which imports Tensor"
    tensors = "exactgrad.tensors"
    graph[tensors] = {module for module in graph[tensors] if part(module) != "ops"}
    assert circle_in(graph) == []


def test_softfloat_names_only_the_standard_library():
    modules = [module for module in SOURCES if part(module) in ("softfloat", "errors")]
    outside = {name for module in modules for name in imports_of(module) if not part(name)}
    assert outside
    assert {name.split(".")[0] for name in outside} <= sys.stdlib_module_names


def test_softfloat_runs_with_no_site_packages():
    program = "from exactgrad import softfloat as sf; print(f'{sf.exp(0x3F800000):08X}')"
    run = subprocess.run([sys.executable, "-S", "-c", program], cwd=ROOT, capture_output=True)
    assert run.stdout.split() == [b"402DF854"], run.stderr


@pytest.mark.parametrize("name", ["golden/corpus.txt", "golden/a.json", "tests/data/a.txt"])
@pytest.mark.parametrize("content", [b"one\ntwo\n", b"one\r\ntwo\r\n"], ids=["lf", "crlf"])
def test_git_never_converts_the_line_ends_of_goldens_and_data(tmp_path, name, content):
    def git(*arguments):
        command = ["git", "-c", "core.autocrlf=true", *arguments]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    (tmp_path / ".gitattributes").write_bytes((ROOT / ".gitattributes").read_bytes())
    path = tmp_path / name
    path.parent.mkdir(parents=True)
    path.write_bytes(content)
    git("init")
    git("add", name)
    path.unlink()
    git("checkout-index", name)
    assert path.read_bytes() == content
