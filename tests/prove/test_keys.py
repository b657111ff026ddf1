"""A certificate is current until the code that it is about changes, whichever machine asks."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from exactgrad import ops
from exactgrad.arith import activations
from exactgrad.backends.estimates import EXPANSIONS
from exactgrad.backends.formula import select
from exactgrad.backends.selection import use_backend
from exactgrad.prove import keys, runner, sources, sweeps
from exactgrad.prove.certificate import read_certificate
from exactgrad.prove.solver.proof import Solved
from exactgrad.tensors import wrap
from support.goldens import assert_refused, exactgrad

PROJECT = Path(__file__).parents[2]
needs_native = pytest.mark.parametrize("fast_backend", ["native"], indirect=True)


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    shutil.copytree(PROJECT / "exactgrad", root / "exactgrad", ignore=lambda *_: ["__pycache__"])
    return root


@pytest.fixture
def edit(copy, monkeypatch, tmp_path):
    """Edits a copy of the source, which keys are then taken from."""
    originals = {}

    def replace(name, old, new):
        path = copy / "exactgrad" / name
        text = path.read_text("utf-8")
        originals.setdefault(path, text)
        assert old in text
        path.write_text(text.replace(old, new, 1), "utf-8")

    monkeypatch.setattr(sources, "ROOT", copy)
    monkeypatch.chdir(tmp_path)
    yield replace
    for path, text in originals.items():
        path.write_text(text, "utf-8")


def key_of(name):
    name, _, by_solver = name.partition(" ")
    proof = Solved(name) if by_solver else runner.find_proof(name)
    return proof.key(["numpy", "native"])


def changed(before, after):
    return [part for part in before if before[part] != after[part]]


@needs_native
@pytest.mark.parametrize(
    ("proof", "part", "file", "old", "new"),
    [
        ("exp", "reference", "softfloat/ziv.py", "SPARE_BITS = ", "SPARE_BITS = 1 + "),
        ("gelu", "reference", "softfloat/error_function.py", "return ", "return 0 + "),
        ("pow", "reference", "backends/reference.py", "sf.pow(x, y", "sf.pow(y, x"),
        ("maximum", "reference", "softfloat/comparison.py", "> _rank(b", ">= _rank(b"),
        ("exp", "numpy", "backends/numpy/formulas.py", '"add": np.add', '"add": np.subtract'),
        ("exp", "numpy", "backends/settle.py", "= bits", "= bits + 1"),
        ("exp", "native", "backends/native/compiler.py", "_OPTIMISATION = 2", "_OPTIMISATION = 3"),
        ("exp", "native", "backends/native/maps.py", "is None:\n        plan", ":\n        plan"),
        ("matmul", "kernels", "backends/native/tiles.py", "return ", "return None and "),
        ("sum", "kernels", "backends/spans.py", "return ", "return None and "),
        ("rows", "kernels", "arith/softmax.py", "exp(x - m)", "exp(x + m)"),
        ("add solver", "soft-float", "softfloat/formats.py", "- bias -", "- bias +"),
        ("mul solver", "soft-float", "softfloat/context.py", "return self._r", "return self.r"),
        ("narrow solver", "soft-float", "softfloat/formats.py", '"tf32": TF32', '"tf32": BINARY16'),
        (
            "sqrt solver",
            "soft-float",
            "softfloat/arithmetic.py",
            "import isqrt",
            "import log as isqrt",
        ),
        ("div solver", "soft-float", "softfloat/nan.py", "\ndef ", "\nBINARY32.infinity = 0\ndef "),
        ("add solver", "soft-float", "softfloat/__init__.py", "abs, add,", "abs, sub as add,"),
        ("round solver", "theorems", "prove/solver/scope.py", "-304", "-303"),
    ],
)
def test_an_edit_to_what_was_proved_changes_the_key(
    fast_backend, edit, proof, part, file, old, new
):
    before = key_of(proof)
    edit(file, old, new)
    assert part in changed(before, key_of(proof))


@needs_native
def test_an_unrelated_edit_changes_no_key(fast_backend, edit):
    proofs = ["exp", "add", "sum", "add solver"]
    before = list(map(key_of, proofs))
    edit("softfloat/rounding.py", "    length =", '    """Prose."""\n    # More.\n\n    length =')
    edit("softfloat/arithmetic.py", "def add(a: int", "def add(\n    a: object")
    edit("softfloat/arithmetic.py", "\ndef neg(", "\ndef unused():\n    pass\ndef neg(")
    edit("softfloat/error_function.py", "return ", "return 0 + ")
    edit("backends/estimates/error_function.py", "return ", "return 0 + ")
    edit("backends/dual.py", "return ", "return 0 + ")
    edit("ops/functions.py", "lambda g, y: g * y", "lambda g, y: y * g")
    edit("__init__.py", '__version__ = "', '__version__ = "9')
    assert list(map(key_of, proofs)) == before


@needs_native
def test_another_formula_or_other_generated_code_changes_the_key(fast_backend, monkeypatch):
    from exactgrad.backends.native import formulas, vectors

    relu = key_of("relu")
    with monkeypatch.context() as patch:
        patch.setattr(activations, "relu", lambda x: select(x < 0, 0, x))
        assert "program" in changed(relu, key_of("relu"))
    with monkeypatch.context() as patch:
        patch.setitem(formulas._OPERATORS, "le", formulas._OPERATORS["lt"])
        assert changed(relu, key_of("relu")) == ["native"]
    with monkeypatch.context() as patch:  # at a level that this machine may never use
        splat = vectors.load_splat
        patch.setattr(
            vectors, "load_splat", lambda at: splat(at + (vectors.target().name == "neon"))
        )
        assert changed(relu, key_of("relu")) == ["native"]


def test_another_estimate_or_constant_operand_changes_the_key(monkeypatch):
    def key(operation):
        return keys.elementwise_key(operation, 1, ["numpy"])

    assert changed(key(ops.softplus), key(lambda x: ops.softplus(x, 1, 21))) == ["program"]
    before = key(lambda x: 2 * ops.exp(x))
    monkeypatch.setattr("exactgrad.backends.trace._library_programs", {})
    monkeypatch.setitem(EXPANSIONS, "exp", EXPANSIONS["tanh"])
    assert changed(before, key(lambda x: 2 * ops.exp(x))) == ["program"]


@needs_native
def test_a_key_asks_nothing_of_the_host(fast_backend, monkeypatch):
    launch, target = (
        import_module(f"exactgrad.backends.native.{it}") for it in ("launch", "target")
    )
    before = list(map(key_of, ["exp", "matmul"]))
    monkeypatch.setattr(target, "_chosen_target", None)
    monkeypatch.setattr(target, "_HOST_CPU", "cascadelake")
    monkeypatch.setattr(launch, "ITEMS_OFFSET", 1024)
    monkeypatch.setattr(launch, "DATA_OFFSET", 1024)
    assert list(map(key_of, ["exp", "matmul"])) == before


@needs_native
@pytest.mark.parametrize("name", ["neg", "softplus"])
def test_the_kernel_that_a_sweep_runs_is_in_its_key(fast_backend, monkeypatch, name):
    from exactgrad.backends.native import maps

    write, written = maps.write_map, []

    def noting(f, program, accesses, has_spans):
        written.append((program, tuple(accesses), has_spans, maps.target()))
        return write(f, program, accesses, has_spans)

    monkeypatch.setattr(maps, "write_map", noting)
    maps._kernel.cache_clear()
    maps._plan_map.cache_clear()
    with use_backend("native"):
        getattr(ops, name)(wrap(np.ones(sweeps._CHUNK, np.float32)))
    launched = written.pop()
    key_of(name)
    assert launched in written


def report(*args):
    return json.loads(exactgrad("prove", *args, "--json").stdout)


def test_a_refresh_proves_only_what_is_stale_and_says_where_the_rest_ran(edit, monkeypatch):
    first = report("neg", "sqrt", "--slices=00,80", "--backend=numpy", "--out=c.json")
    assert (first["current"], first["stale"]) == (True, {})
    text = Path("c.json").read_text().replace('"processor": "', '"processor": "other ')
    Path("c.json").write_text(text)
    assert exactgrad("prove", "--refresh=c.json").exit_code == 0
    assert Path("c.json").read_text() == text

    edit("softfloat/arithmetic.py", "return canonical_nan(fmt) if", "return canonical_nan() if")
    shown = report("--show=c.json")
    assert (shown["current"], shown["stale"]) == (False, {"neg": ["reference"]})
    assert "neg: changed since: reference" in exactgrad("prove", "--show=c.json").stdout

    check, checked = sweeps.Sweep.check, []
    monkeypatch.setattr(
        sweeps.Sweep, "check", lambda self, *args: checked.append(self.name) or check(self, *args)
    )
    after = report("--refresh=c.json")
    assert (checked, after["current"], after["digest"]) == (["neg"] * 2, True, first["digest"])
    (earlier,) = after["workers"]
    assert earlier["pieces"] == {"sqrt": "00 80"}
    assert earlier["machine"]["processor"].startswith("other ")


def test_a_run_never_resumes_from_results_about_other_code(edit):
    request = ["prove", "neg", "--slices=00,80", "--backend=numpy", "--out=c.json"]
    begun = runner.plan(["neg"], ["numpy"], ["00", "80"])
    begun.claims["neg"].done["00"] = runner.find_proof("neg").check("00", ["numpy"])
    runner.write_certificate(begun, "c.json")
    edit("softfloat/arithmetic.py", "return canonical_nan(fmt) if", "return canonical_nan() if")
    assert_refused(exactgrad(*request), "a sweep of other code")
    assert runner.refreshed(read_certificate("c.json")).claims["neg"].done == {}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"neg"', '"cosh"'),
        ('[\n    "numpy"', '[\n    "abacus"'),
        ('[\n    "numpy"', '["numpy", "cuda"'),
    ],
)
def test_a_certificate_of_something_else_is_not_current(edit, old, new):
    report("neg", "--backend=numpy", "--out=c.json")
    Path("c.json").write_text(Path("c.json").read_text().replace(old, new))
    assert report("--show=c.json")["current"] is False


def test_a_released_certificate_is_not_current_until_it_is_refreshed(edit):
    shutil.copy(PROJECT / "tests/data/release-0.1.0/certificate.json", "c.json")
    before, after = report("--show=c.json"), report("--refresh=c.json")
    assert (before["current"], after["current"]) == (False, True)
    assert before["digest"] == after["digest"]


def test_without_the_generator_of_native_code_there_is_no_verdict(edit, monkeypatch):
    def missing(programs):
        raise ImportError("No module named 'llvmlite'")

    monkeypatch.setattr(keys, "native_code", missing)
    assert report("--show", PROJECT / "docs/certificates/one-argument.json")["current"] is None
