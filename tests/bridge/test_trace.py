"""`exactgrad trace`, and `diff` of what it writes. No verdict here depends on the host's CPU."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from exactgrad.torch_audit.sketches import sketch_of
from exactgrad.traces.format import Trace
from exactgrad.traces.snapshots import distance
from exactgrad_cli.main import main
from support import verdicts
from support.torch_audits import write_script

TRAINING = """
import numpy as np
flags = sys.argv[1:]
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1001 if "lr" in flags else 0.1)
data = np.linspace(-1, 1, 24, dtype="f4").reshape(6, 4)
for step in range(1, 6 if "longer" in flags else 5):
    if step == 3 and "data" in flags:
        data[0, 0] = 0.5
    if step == 3 and "seed" in flags:
        torch.manual_seed(1)
    if step == 3 and "fail" in flags:
        raise ValueError("planted")
    y = model(torch.from_numpy(data))
    if step == 3 and "extra" in flags:
        y = y.clone()
    loss = (y * y).sum() / 12 if "refactored" in flags else y.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    result = CliRunner().invoke(main, [arguments[0], "--json", *arguments[1:]])
    return json.loads(result.stdout) | {"exit": result.exit_code}


def trace(name, *options, source=TRAINING):
    return run("trace", write_script(source), "--out", name, *options)


def diff_of(a, b, source=TRAINING):
    for name, options in (("a", a), ("b", b)):
        assert trace(name, *options.split(), source=source)["error"] is None
    return run("diff", "a", "b")


def place(report):
    return tuple(report["first"][key] for key in ("step", "phase", "module", "operation", "cause"))


def test_a_run_is_the_same_as_itself_with_or_without_noise():
    report = diff_of("--noise 1", "")
    assert (report["exit"], report["verdict"], report["first"]) == (0, "same", None)


@pytest.mark.parametrize(
    ("flag", "first"),
    [
        ("data", (3, "forward", "", "lift_fresh", "data")),
        ("seed", (3, "forward", "2", "bernoulli_", "random")),
        ("extra", (3, "forward", "", "clone", "sequence")),
        ("lr", (1, "optimizer", "", "add_", "data")),
        ("longer", (5, "forward", "", "lift_fresh", "sequence")),
    ],
)
def test_the_first_difference_and_its_cause(flag, first):
    report = diff_of("", f"-- {flag}")
    assert (report["exit"], report["verdict"], place(report)) == (1, "different", first)
    assert run("diff", "a", "b", "--allow-rounding")["exit"] == 1


def test_one_ulp_in_a_kernel_is_located_and_dumped():
    class Nudged(torch.utils._python_dispatch.TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            self.calls += (is_it := operator is torch.ops.aten.tanh_backward.default)
            if is_it and self.calls == 3:
                result.view(torch.int32)[1, 2] += 1
            return result

    trace("a.trace", "--dump-step=3")
    with Nudged():
        assert trace("b.trace", "--dump-step=3")["dump"] == "b.step3.safetensors"
    report = run("diff", "a.trace", "b.trace")
    assert place(report) == (3, "backward", "1", "tanh_backward", "result")
    assert report["first"]["line"] == "script.py:19"
    first = run("diff", "a.step3.safetensors", "b.step3.safetensors")["first"]
    assert first["name"].endswith("/backward/1/tanh_backward/result0")
    assert first["index"] == [1, 2]
    assert {"gradients/0.weight", "weights/3.bias"} <= set(load_file("a.step3.safetensors"))


@pytest.mark.parametrize(
    "taking",
    [
        "y[n].tolist()",
        "y[n].numpy()",
        "print(y[n])",
        "torch.save(y[n], 'y')",
        "import safetensors.torch as st; st.save({'y': y[n]})",
    ],
)
def test_taking_another_part_of_the_same_result_is_a_difference(taking):
    source = f"n, y = len(sys.argv), torch.arange(6.0).view(3, 2)\n{taking}\n"
    report = diff_of("", "-- other", source)
    assert (report["exit"], report["first"]["operation"] in ("(read)", "(saved)")) == (1, True)
    assert diff_of("", "", source)["verdict"] == "same"


def test_a_checkpoint_or_a_print_hides_no_later_difference():
    source = (
        TRAINING + "    if step == 1 and flags: torch.save(model, 'last'); print(loss.item())\n"
    )
    assert place(diff_of("", "-- data", source)) == (3, "forward", "", "lift_fresh", "data")
    report = diff_of("--noise 1", "-- refactored", source)
    assert (report["verdict"], "has saved" in report["reason"]) == ("different", True)


def test_reveal_probes_a_dumped_operation():
    class Sums(torch.utils._python_dispatch.TorchDispatchMode):
        """In an order that shows which terms and which element it was given."""

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.sum.dim_IntList:
                return sum(args[0].unbind(0)[::-1])
            if operator is torch.ops.aten.addmm.default:
                terms = (args[1][:, None] * args[2].T).unbind(2)
                result = sum(terms)
                result[1, 2] = sum(terms[::-1] if not args[2].is_contiguous() else terms)[1, 2]
                return result + args[0]
            return operator(*args, **kwargs or {})

    def first_added(node, *options):
        report = run("reveal", f"a.step1.safetensors:{node}", *options)
        return report["terms"], report["kind"], sorted(report["additions"][0]["operands"])

    source = "nn.Linear(9, 30)(torch.randn(7, 9)).tanh().sum(0)"
    with Sums():
        trace("a", "--dump-step=1", source=source)
        names = {name.split("/")[-2]: name for name in load_file("a.step1.safetensors")}
        assert first_added(names["addmm"]) == (9, "dot product", [0, 1])
        assert first_added(names["addmm"], "--at=[1, 2]") == (9, "dot product", [7, 8])
        assert first_added(int(names["sum"].split("/")[1]), "--at=4") == (7, "sum", [5, 6])
        for options, cause in (
            ([names["tanh"]], "is no sum"),
            (["99"], "has no nodes/000099"),
            (["x"], "number"),
            ([names["addmm"], "--at=7,0"], "[7, 30]"),
            ([names["addmm"], "-n9"], "no -n"),
        ):
            assert (
                cause in run("reveal", f"a.step1.safetensors:{options[0]}", *options[1:])["error"]
            )
    assert "other bits" in run("reveal", f"a.step1.safetensors:{names['sum']}")["error"]
    Path("b.safetensors").write_text("none")
    assert "no usable dump" in run("reveal", "b.safetensors:1")["error"]


def test_stopped_runs():
    assert diff_of("--steps 2", "--steps 2 -- data")["verdict"] == "same"
    assert diff_of("--steps 1", "--steps 1 -- lr")["exit"] == 1
    report = diff_of("--steps 2", "")
    assert (report["exit"], report["verdict"]) == (2, "different")


def test_a_script_that_catches_everything_is_stopped():
    source = """
        model = nn.Linear(2, 1)
        while True:
            try:
                model(torch.ones(2)).backward()
            except BaseException:
                pass
    """
    assert trace("a", "--steps=2", source=source)["steps"] == 2


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("torch.ones(2) * 2; 1 / 0", "ZeroDivisionError"),
        ("torch.ones(2) * 2; import os; os._exit(0)", "os._exit"),
        ("torch.ones(2) * 2; torch.compile(backend='eager')", "torch.compile"),
        ("from exactgrad.torch import exact\ntorch.ones(1)\nwith exact(): pass", "exact()"),
        ("pass", "no operation"),
    ],
)
def test_what_was_not_seen_is_never_the_same(source, cause):
    report = trace("a", source=source)
    assert (report["exit"], cause in report["error"]) == (2, True)
    report = run("diff", "a", "a", "--allow-rounding")
    assert (report["exit"], cause in report["error"]) == (2, True)


def test_no_other_file_is_overwritten():
    Path("notes").write_text("mine")
    Path("a.step1.safetensors").write_text("mine")
    for arguments in (["notes"], ["script.py"], ["a", "--dump-step=1"]):
        assert trace(*arguments)["exit"] == 2
    assert Path("notes").read_text() == Path("a.step1.safetensors").read_text() == "mine"


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_tracing_changes_no_bit_and_scratch_memory_no_digest(dtype):
    source = f"""
        layers = nn.LSTM(4, 4), nn.BatchNorm1d(3), nn.TransformerEncoderLayer(4, 2, 8)
        lstm, norm, encoder = model = nn.ModuleList(layers).to(torch.{dtype})
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        for step in range(2):
            x = torch.randn(5, 3, 4, dtype=torch.{dtype})
            encoder(norm(lstm(x)[0])).sin().sum().backward()
            optimizer.step()
        with torch.inference_mode():
            seen = [encoder.eval()(x), torch.fft.fft(torch.rand(4)).conj().imag]
        seen += [*model.state_dict().values(), x.to_sparse().to_dense(), torch.get_rng_state()]
        with open("bits", "wb") as file:
            file.write(repr([x.tolist() for x in seen]).encode())
    """
    runpy.run_path(write_script(source))
    alone = Path("bits").read_bytes()
    Path("bits").unlink()
    assert diff_of("--noise 1", "--dump-step 1", source)["verdict"] == "same"
    assert Path("bits").read_bytes() == alone


def test_rounding_and_change():
    report = diff_of("--noise 3", "-- refactored")
    assert (report["exit"], report["verdict"]) == (1, "rounding")
    assert run("diff", "b", "a", "--allow-rounding")["exit"] == 0
    trace("b", "--", "refactored", "lr")
    report = run("diff", "a", "b", "--allow-rounding")
    assert (report["exit"], report["verdict"]) == (1, "changed")
    assert (report["outside"]["step"], report["outside"]["kind"]) == (1, "weight")
    assert report["outside"]["parameter"] in ("0.weight", "0.bias", "3.weight", "3.bias")
    assert report["arguments"][0]["b"] == "0.1001"
    assert report["provenance"]["source arguments"] == ["", "refactored lr"]
    for flag, verdict in (("data", "changed"), ("longer", "different"), ("fail", "different")):
        trace("b", "--", "refactored", flag)
        assert run("diff", "a", "b")["verdict"] == verdict, flag


def test_steps_beyond_the_envelope_are_not_rounding():
    report = diff_of("--noise 3 --noise-steps 2", "-- refactored")
    assert (report["verdict"], report["rounding_until"]) == ("different", 2)


def test_drift_is_not_rounding():
    source = """
        w = torch.linspace(0.1, 0.4, 9, requires_grad=True)
        for step in range(20):
            loss = ((w * 3 / 3 if sys.argv[1:] else w) * 3.1).sin().sum()
            w.grad = None
            loss.backward()
            with torch.no_grad():
                w -= 1.7 * w.grad
    """
    report = diff_of("--noise 3", "-- refactored", source)
    assert (report["verdict"], "drifted" in report["reason"]) == ("different", True)


@pytest.mark.parametrize("mode", ["torch.no_grad", "torch.enable_grad"])
def test_a_change_after_the_last_step_is_not_rounding(mode):
    ending = f"model.train('no-eval' in flags)\nwith {mode}(): model(torch.from_numpy(data))\n"
    assert diff_of("--noise 3", "-- refactored no-eval", TRAINING + ending)["verdict"] == "changed"


def test_renamed_modules_and_an_update_by_hand_are_rounding():
    source = """
        layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1)
        model = nn.Sequential(nn.Sequential(*layers)) if sys.argv[1:] else nn.Sequential(*layers)
        for step in range(2):
            model.zero_grad()
            model(torch.randn(16, 4)).square().mean().backward()
            if sys.argv[1:]:
                for p in model.parameters():
                    p.data -= 0.01 * p.grad
            else:
                torch.optim.SGD(model.parameters(), lr=0.01).step()
    """
    assert diff_of("--noise 3", "-- refactored", source)["verdict"] == "rounding"


@pytest.mark.parametrize(
    "jitter",
    [
        "data = data + np.random.default_rng().normal(0, 1e-4, (6, 4)).astype('f4')",
        "model[0].bias.data.mul_(np.random.default_rng().normal(1, 1e-4))",
        "model[0].bias.data += torch.rand(10**6)[np.random.default_rng().integers(1e6)] / 1e3",
        "model[0].bias.data.add_(next(iter(torch.utils.data.DataLoader([0], None, num_workers=1, "
        "collate_fn=lambda _: torch.tensor(np.random.default_rng().normal(0, 1e-4, 8))))))",
        "import concurrent.futures as cf; model[0].bias.data += cf.ThreadPoolExecutor().submit("
        "lambda: torch.tensor(np.random.default_rng().normal(0, 1, 8)).float() / 1e4).result()",
        "import concurrent.futures as cf; x = torch.zeros(8); cf.ThreadPoolExecutor().submit("
        "lambda: x.fill_(np.random.default_rng().normal(0, 1e-4))).result(); "
        "model[0].bias.data += x",
    ],
    ids=["array", "number", "slice", "worker", "thread", "thread's buffer"],
)
def test_data_that_vary_from_run_to_run_give_no_envelope(jitter):
    report = diff_of("--noise 3 -- data", "-- data", TRAINING.replace("data[0, 0] = 0.5", jitter))
    assert report["verdict"] == "different"
    assert report["warnings"][-1].startswith("from step 3 each run has other data")


def test_seeded_data_from_a_second_thread_keep_the_envelope():
    fetch = "cf.ThreadPoolExecutor().submit(lambda: torch.from_numpy(data) * 1.1).result()"
    source = "import concurrent.futures as cf" + TRAINING.replace("torch.from_numpy(data)", fetch)
    assert diff_of("--noise 3", "-- refactored", source)["verdict"] == "rounding"


def test_data_made_of_results_keep_the_envelope():
    source = TRAINING + "    torch.tensor(loss.item()) * loss.item()\n"
    assert diff_of("--noise 3", "-- refactored", source)["verdict"] == "rounding"


@pytest.mark.parametrize("term", ["1e-3", "np.nan"])
def test_another_loss_between_two_snapshots_is_not_rounding(term):
    source = TRAINING.replace("else 5", "else 24").replace(
        "loss.backward", f"(loss + {term} if step == 22 and 'term' in flags else loss).backward"
    )
    report = diff_of("--noise 1", "-- refactored term", source)
    assert (report["verdict"], report["rounding_until"]) == ("different", 21)
    trace("b", "--", "refactored", source=source)
    assert run("diff", "a", "b")["verdict"] == "rounding"


def test_a_loss_that_is_infinite_in_both_is_no_change():
    source = TRAINING.replace("loss.backward", "(loss + np.inf).backward")
    assert diff_of("--noise 1", "-- refactored", source)["verdict"] == "different"


def test_what_follows_the_shorter_loop_is_no_change():
    source = TRAINING + "model[0].weight.data *= 2\n"
    assert diff_of("--noise 1", "-- longer", source)["reason"] == "A takes 4 steps, and B 5"


def test_dropout_in_another_layout_is_no_change():
    source = """
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5))
        y = model[0](torch.randn(8, 8))
        model[1](y.T.contiguous().T if sys.argv[1:] else y).square().sum().backward()
    """
    report = diff_of("--noise 3", "-- transposed", source)
    assert (report["verdict"], "other random numbers" in report["reason"]) == ("different", True)


def test_a_term_that_bfloat16_hides_is_not_rounding():
    source = """
        model = nn.Linear(8, 8).bfloat16()
        y = model(torch.randn(8, 8).bfloat16()).float()
        loss = y.square().mean()
        (loss + 1e-5 * y.square().mean() if sys.argv[1:] else loss).backward()
    """
    report = diff_of("--noise 3", "-- term", source)
    assert (report["verdict"], "B only adds" in report["reason"]) == ("different", True)


def test_runs_with_noise_leave_the_scripts_files_alone():
    source = """
        import os, shutil
        is_first = not os.path.exists("out")
        shutil.rmtree("out", ignore_errors=True)
        os.makedirs("out")
        w = torch.full((4,), 0.3, requires_grad=True)
        w.sin().sum().backward()
        torch.save(w.grad, "out/part")
        os.replace("out/part", "out/first" if is_first else "out/later")
        torch.save(w.grad, "last")
        with open("log", "a") as log:
            print("line", file=log)
    """
    assert trace("a", "--noise=2", source=source)["noise"] == {"runs": 2, "steps": 1}
    assert [path.name for path in Path("out").iterdir()] == ["first"]
    assert Path("log").read_text() == "line\n"
    for name in ("last", "out/first"):
        assert torch.equal(torch.load(name), torch.full((4,), 0.3).cos())
    assert Trace("a").end.warnings == []


@pytest.mark.parametrize("size", [1, 50, 1021, 200_000])
def test_a_sketch_estimates_the_distance(size):
    x, noise = torch.randn(2, size, generator=torch.Generator().manual_seed(0)).double()
    one = torch.zeros_like(x).index_fill(0, torch.tensor(size - 1), 1)
    assert sketch_of(x)[0] == pytest.approx(x.norm().item())
    for change in (noise, one, torch.ones_like(x)):
        assert 0.4 < distance(sketch_of(x), sketch_of(x + change)) / change.norm().item() < 2


@pytest.mark.parametrize(
    ("setting", "bugs"),
    [
        ("fine-tuning", "rope-base other-rule norms-decayed metric-unshifted average-early"),
        ("pure-bfloat16", "no-clipping"),
    ],
)
def test_bugs_that_barely_move_the_weights_are_not_rounding(tmp_path, setting, bugs):
    verdicts.trace(tmp_path, 0, setting, "plain", noise=2)
    for bug in bugs.split():
        verdicts.trace(tmp_path, 0, setting, bug)
        assert verdicts.compared(tmp_path, setting, bug).verdict in ("changed", "different"), bug


def test_a_sample_of_the_table(tmp_path):
    verdicts.trace(tmp_path, 0, "mlp", "plain", noise=3)
    for change in ("norm-by-hand", "fused-optimizer", "tanh-gelu", "no-decay"):
        verdicts.trace(tmp_path, 0, "mlp", change)
        found = verdicts.compared(tmp_path, "mlp", change)
        assert found.verdict == ("rounding" if change in verdicts.HARMLESS else "changed"), change
    assert verdicts.compared(tmp_path, "mlp", "tanh-gelu").judgement.outside.module == "2"
