"""`exactgrad audit`. Faults are planted below the audit, so no test depends on the host's CPU."""

from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch.utils._python_dispatch import TorchDispatchMode

from exactgrad_cli.main import main
from support.torch_audits import audit, audit_json, row_of

aten = torch.ops.aten

LAYERS = """
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.full((2, 4), 1.5))
        def forward(self, x):
            return x * self.weight
    model = nn.Sequential()
    model.add_module({name!r}, nn.Sequential(*(Scale() for _ in range(30))))
    for step in range({steps}):
        model(torch.ones(2, 4)).backward(torch.ones(2, 4))
        with torch.no_grad():
            for p in model.parameters():
                p.sub_(p.grad * 0)
        print("step", step)
"""


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Kernel(TorchDispatchMode):
    """Stands in for one of PyTorch's kernels."""

    def __init__(self, operator, function):
        super().__init__()
        self.operator, self.function = operator, function

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return (self.function if operator is self.operator else operator)(*args, **kwargs or {})


def nudged_products(when):
    def multiply(a, b):
        product = a * b
        if when():
            product.view(torch.int32)[1, 2] += 3
        return product

    return Kernel(aten.mul.Tensor, multiply)


def test_plain_arithmetic_is_the_same():
    result = audit(LAYERS.format(name="layers", steps=2))
    assert result.exit_code == 0
    assert "step 1\n" in result.stdout
    assert result.stdout.splitlines()[-1] == "SAME: 3 operations, over 328 calls in 2 steps"


def test_the_first_difference_is_found_in_the_backward_pass():
    calls = iter(range(10**6))
    # A step has 30 products forward, 59 backward and 30 in the update.
    with nudged_products(lambda: next(calls) == 119 + 30 + 2):
        report = audit_json(LAYERS.format(name="layers", steps=3))
    first = report["first"]
    assert report["exit"] == 1
    assert (first["step"], first["phase"], first["module"]) == (2, "backward", "layers.28")
    assert (first["operation"], first["line"], first["element"]) == ("mul", "script.py:11", [1, 2])
    assert int(first["pytorch_bits"], 16) - int(first["exactgrad_bits"], 16) == 3
    (row,) = (row for row in report["rows"] if row["differing"])
    assert (row["module"], row["calls"], row["elements"]) == ("layers.28", 6, 48)
    assert (row["differing"], row["median_ulp"], row["largest_ulp"]) == (1, 3, 3)
    assert row["causes"][0]["evidence"] == "guess"


def test_numbered_layers_fold_unless_all_are_asked_for():
    source = LAYERS.format(name="layers", steps=1)
    with nudged_products(lambda: not torch._C._current_autograd_node()):
        folded, every = audit(source).stdout, audit(source, "--all").stdout
    (line,) = (line for line in folded.splitlines() if line.startswith("    layers."))
    assert line.split()[:5] == ["layers.*", "30", "12.5%", "3", "3"]
    assert sum(line.startswith("    layers.") for line in every.splitlines()) == 60


def test_steps_stop_an_endless_script_after_the_update():
    report = audit_json(LAYERS.format(name="layers", steps=10**9), "--steps", "2")
    assert (report["exit"], report["ending"], report["steps"]) == (0, "stopped", 2)
    assert row_of(report, "sub_", phase="optimizer")["calls"] == 60
    assert row_of(report, "mul", phase="forward", module="layers.0")["calls"] == 2


@pytest.mark.parametrize(
    ("end", "ending", "statuses"),
    [
        ("torch.ones(2) + torch.ones(3)", "failed", (2, 1)),
        ("sys.exit(3)", "failed", (2, 1)),
        ("raise KeyboardInterrupt", "interrupted", (130, 130)),
        ("sys.exit(0)", "finished", (0, 1)),
    ],
)
def test_a_script_that_breaks_off_gets_its_report(end, ending, statuses):
    for differs, status in enumerate(statuses):
        with nudged_products(lambda differs=differs: differs):
            report = audit_json(f"torch.ones(2, 4) * 3\n{end}", "--html", "a.html")
        assert (report["exit"], report["ending"], report["calls"]) == (status, ending, 1)
        assert ("so far" in Path("a.html").read_text("utf-8")) == (ending != "finished")


def test_what_is_not_covered_is_listed():
    source = """
        x = torch.rand(3, 3)
        x.to(torch.float8_e5m2).abs(), torch.linalg.ldl_factor(x), torch.linalg.svdvals(x.cfloat())
        x.to_sparse() * 2
    """
    report = audit_json(source)
    listed = {(x["operation"], x["kind"], x["line"]): x["reason"] for x in report["not_compared"]}
    assert (report["exit"], report["ending"], report["rows"]) == (2, "finished", [])
    assert ("rand", "random", "script.py:2") in listed
    assert ("linalg_ldl_factor_ex", "not covered", "script.py:3") in listed
    assert "being watched" in listed["_linalg_svd", "not covered", "script.py:3"]
    assert "float8" in listed["abs", "not covered", "script.py:3"]
    assert audit(source + "    x + x").exit_code == 2


def test_a_compared_operation_that_watching_changes_has_its_warning():
    report = audit_json("torch.linalg.svdvals(torch.eye(2))")
    assert [x["operation"] for x in report["rows"]] == ["_linalg_svd"]
    assert "being watched" in report["not_compared"][0]["reason"]


@pytest.mark.parametrize(("dtype", "bits"), [("bfloat16", "3F8"), ("float16", "3C0")])
def test_narrow_results_are_compared_in_their_own_ulp(dtype, bits):
    """PyTorch rounds the number to the narrow type first, and so lands on a tie."""
    report = audit_json(f"""
        x = torch.ones(3, dtype=torch.{dtype})
        x + torch.finfo(x.dtype).eps * (0.5 + 2**-12)
    """)
    first, (row,) = report["first"], report["rows"]
    assert (report["exit"], row["largest_ulp"]) == (1, 1)
    assert (first["pytorch_bits"], first["exactgrad_bits"]) == (f"{bits}0", f"{bits}1")


def test_arguments_reach_the_script_and_its_output_stays_out_of_json():
    result = audit("print(sys.argv[1:], torch.ones(1) + 1)", "--json", "--", "--steps", "a b")
    assert "['--steps', 'a b']" in result.stderr
    assert result.stdout.startswith('{\n  "status": "same"')


def test_a_page_replaces_only_a_page():
    for _ in range(2):
        assert audit("torch.ones(2) + 1", "--html", "a.html").exit_code == 0
    Path("a.html").write_text(notes := "<!DOCTYPE html><p>My notes")
    result = audit("torch.ones(2) + 1", "--html", "a.html")
    assert (result.exit_code, Path("a.html").read_text()) == (2, notes)


@pytest.mark.parametrize("page", ["script.py", "missing/a.html"])
def test_a_bad_page_is_refused_before_the_script_runs(page):
    result = audit("print('ran')", "--html", page)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def test_a_missing_script_is_one_line():
    result = CliRunner().invoke(main, ["audit", "absent.py"])
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert "absent.py" in result.stderr


def test_names_stay_text():
    name, tags, texts = "<img src=x>&amp;\x1b[2J", set(), []
    with nudged_products(lambda: True):
        result = audit(LAYERS.format(name=name, steps=1), "--html", "a.html")
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(Path("a.html").read_text("utf-8"))
    assert tags.isdisjoint({"img", "script", "link", "src", "href"})
    assert "<img src=x>&amp;\\x1b[2J.*" in texts
    assert "<img src=x>&amp;\\x1b[2J.*" in result.stdout


def fused(a, b, c):
    return (a.double() * b + c).float()


def chained_product(a, b):
    total = torch.zeros(len(a), b.shape[1])
    for k in range(len(b)):
        total = fused(a[:, k, None], b[k], total)
    return total


def pairwise_sum(x, dims):
    while x.shape[1] > 1:
        x = x[:, 0::2] + x[:, 1::2]
    return x[:, 0]


def next_to_exp(x):
    return torch.nextafter(x.double().exp().to(x.dtype), torch.zeros_like(x))


@pytest.mark.parametrize(
    ("call", "operator", "kernel", "text", "evidence"),
    [
        (
            "x.add(y, alpha=1.75)",
            aten.add.Tensor,
            lambda x, y, alpha: fused(y, alpha, x),
            "a fused multiply-add",
            "reproduced",
        ),
        ("x / y", aten.div.Tensor, lambda x, y: x * (1 / y), "reciprocal", "reproduced"),
        ("x @ y.T", aten.mm.default, chained_product, "one chain of fused", "reproduced"),
        ("x.sum(1)", aten.sum.dim_IntList, pairwise_sum, "order pairwise", "reproduced"),
        # Too few elements to rule out luck.
        ("x[:12].sum(1)", aten.sum.dim_IntList, pairwise_sum, "order pairwise", "guess"),
        ("x @ y.T", aten.mm.default, lambda a, b: a.flip(1) @ b.flip(0), "perhaps", "guess"),
        ("x.exp()", aten.exp.default, next_to_exp, "exp is off by up to 1 ULP", "observed"),
        ("x * 0", aten.mul.Tensor, lambda x, _: torch.zeros_like(x), "signs of zeros", "observed"),
    ],
)
def test_causes(call, operator, kernel, text, evidence):
    with Kernel(operator, kernel):
        cause = audit_json(f"x, y = torch.randn(2, 80, 64)\n{call}")["first"]["cause"]
    assert text in cause["text"]
    assert cause["evidence"] == evidence


@pytest.mark.parametrize(
    ("call", "operator", "kernel", "text"),
    [
        ("x / y", aten.div.Tensor, lambda x, y: x * (1 / y), "reciprocal"),
        ("x.sum(1)", aten.sum.dim_IntList, pairwise_sum, "order pairwise"),
        ("x * y", aten.mul.Tensor, lambda x, y: (x * y).nextafter(x * 0), "perhaps"),
    ],
)
def test_float64_is_compared_and_explained_in_its_own_ulp(call, operator, kernel, text):
    with Kernel(operator, kernel):
        report = audit_json(f"x, y = torch.randn(2, 80, 16, dtype=torch.float64)\n{call}")
    assert text in report["first"]["cause"]["text"]
    assert len(report["first"]["pytorch_bits"]) == 16
    assert call == "x.sum(1)" or report["rows"][0]["largest_ulp"] == 1
