"""Several processes: every rank is exact and pinned, or there is no verdict.

Most ranks here are forks, which need not import PyTorch again.
"""

import json
import os
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
import torch._dynamo  # or every fork would import it

from exactgrad.scripts import ranks
from support.goldens import exactgrad
from support.watched import Scripts

PRELUDE = """
    import itertools, multiprocessing, os, signal, sys, tempfile, time
    import torch
    import torch.distributed as dist
    from torch import nn

    def join(rank, count, folder):
        open(f"{os.getpid()}.pid", "w").close()
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)

    def _main(rank, function, count, folder):
        assert torch.get_num_threads() == 1
        join(rank, count, folder)
        function(rank)
        dist.barrier()
        dist.destroy_process_group()

    def run(function, count=2, method="fork"):
        with tempfile.TemporaryDirectory() as folder:
            args = function, count, folder
            torch.multiprocessing.start_processes(_main, args, count, start_method=method)

    def train(rank, steps=range(3), each=lambda step: 1, **options):
        torch.manual_seed(rank)
        layers = nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 3)
        model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), **options)
        for step in steps:
            (model(torch.randn(4, 5) * each(step)) ** 2).mean().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.1 * weight.grad
                    weight.grad = None
        return model
"""


@pytest.fixture
def scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield Scripts(PRELUDE, "--torch")
    for file in tmp_path.glob("*.pid"):
        with pytest.raises(ProcessLookupError):
            os.kill(int(file.stem), 0)


def golden():
    return json.loads(Path("s.json").read_text())


def test_buckets_and_timing_change_no_byte(scripts):
    assert scripts.record("run(train, 3)")["steps"] == 3
    first = Path("s.json").read_bytes()
    gradients = {pin["name"]: pin["digest"] for pin in golden()["results"][0]["gradients"]}
    assert gradients["module.0.weight"] == gradients["rank2/module.0.weight"]
    assert [pin["name"] for pin in golden()["results"][0]["outputs"]] == [
        "rank1/loss",
        "rank2/loss",
    ]
    slow = "lambda step: time.sleep(0.05 * (step == rank)) or 1"
    scripts.record(f"run(lambda rank: train(rank, each={slow}, bucket_cap_mb=1e-5), 3)")
    assert Path("s.json").read_bytes() == first


def test_a_change_on_one_rank_is_found(scripts):
    source = "run(lambda rank: train(rank, each=lambda step: 1 + ((rank, step) == CHANGED)))"
    scripts.record(source.replace("CHANGED", "None"))
    assert scripts.verify()["exit"] == 0
    difference = scripts.verify(source.replace("CHANGED", "(1, 0)"))["difference"]
    assert (difference["step"], difference["tensors"][0]["name"]) == (1, "rank1/loss")
    assert "suspect a change in the program" in difference["notes"][-1]
    assert "cannot follow" in scripts.verify(None, "--spot-check=1")["error"]


def test_each_rank_has_its_own_ending(scripts):
    source = """
        def work(rank):
            global model
            model = train(rank, range(1))
            model.register_buffer("extra", torch.tensor(rank * {}))
        run(work)
        run(lambda rank: train(rank, range(1)))
    """
    scripts.record(source.format(0))
    assert scripts.verify()["exit"] == 0
    assert "on rank 1" in scripts.verify(source.format(1))["difference"]["notes"][0]


def test_rank_0s_weights_are_the_published_ones(scripts):
    scripts.record("""
        from safetensors.torch import save_file
        def work(rank):
            save_file(train(rank, range(1)).module.state_dict(), f"{rank}.safetensors")
        run(work)
    """)
    statuses = [exactgrad("verify", "s.json", f"--weights={n}.safetensors").exit_code for n in "01"]
    assert statuses == [0, 1]


def test_endless_ranks_stop(scripts):
    source = "run(lambda rank: train(rank, itertools.count(), lambda step: 1 / (step < 3)))"
    report = scripts.record(source, "--steps=2")
    assert (report["steps"], report["stopped"]) == (2, True)
    assert scripts.verify()["exit"] == 0


def test_ranks_may_take_unequal_numbers_of_steps(scripts, monkeypatch):
    monkeypatch.setattr(ranks, "_PATIENCE_SECONDS", 0.01)
    source = """
        def work(rank):
            for n in range(1 + 2 * rank):
                nn.Tanh()(torch.tensor(n + 0.5))
        nn.ReLU()(torch.ones(1))
        run(work)
        nn.GELU()(torch.ones(1))
    """
    assert scripts.record(source)["steps"] == 5
    names = [[pin["name"] for pin in entry.get("outputs", [])] for entry in golden()["results"]]
    assert names == [["ReLU"], ["Tanh", "rank1/Tanh"], ["rank1/Tanh"], ["rank1/Tanh"], ["GELU"]]
    assert scripts.verify()["exit"] == 0


REDUCTIONS = """
    def work(rank):
        terms, results = torch.load("terms.pt"), {}
        own = lambda name: results.setdefault(name, terms[rank].clone())
        third = lambda name: results.setdefault(name, torch.empty(100))
        for name in "SUM", "AVG", "PRODUCT", "MAX":
            dist.all_reduce(own(name), getattr(dist.ReduceOp, name))
        dist.all_reduce(results.setdefault("narrow", terms[rank].bfloat16()))
        dist.all_reduce(results.setdefault("integers", torch.tensor(rank + 1)))
        dist.all_reduce(results.setdefault("strided", terms[rank].clone()[::2]))
        dist.reduce(own("reduce"), 1)
        dist.reduce_scatter(third("list"), list(terms[rank].chunk(3)))
        dist.reduce_scatter_single(third("whole"), terms[rank])
        dist.group.WORLD.allreduce_coalesced([own("many")]).wait()
        future = dist.all_reduce(terms[rank].clone(), async_op=True).get_future()
        results["future"] = future.then(lambda done: done.value()[0] * 2).wait()
        torch.save(results, f"{rank}.pt")
        nn.ReLU()(terms)
    run(work, 3)
"""


def test_reductions_go_from_the_lowest_rank_up(scripts):
    a, b, c = terms = np.random.default_rng(0).standard_normal((3, 300), np.float32)
    torch.save(torch.from_numpy(terms), "terms.pt")
    assert scripts.record(REDUCTIONS)["exit"] == 0
    total = (a + b) + c
    assert (total != a + (b + c)).any()
    narrow = torch.from_numpy(terms).bfloat16().float()
    for rank in range(3):
        expected = {
            **dict.fromkeys(["SUM", "many"], total),
            **dict.fromkeys(["list", "whole"], total.reshape(3, -1)[rank]),
            "AVG": total / np.float32(3),
            "PRODUCT": (a * b) * c,
            "MAX": terms.max(0),
            "narrow": (narrow[0] + narrow[1] + narrow[2]).bfloat16(),
            "integers": 6,
            "strided": total[::2],
            "reduce": total if rank == 1 else terms[rank],
            "future": total * 2,
        }
        actual = {name: x.tolist() for name, x in torch.load(f"{rank}.pt").items()}
        assert actual == {name: torch.as_tensor(x).tolist() for name, x in expected.items()}


@pytest.mark.parametrize(
    ("death", "cause"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "rank 1 died by signal 9"),
        ("os._exit(0)", "rank 1 died with status 0"),
        ("sys.exit(3)", "rank 1 exited with 3"),
        ("1 / 0", "rank 1 failed at script.py:2: ZeroDivisionError"),
    ],
)
def test_a_rank_that_dies_leaves_no_verdict_and_no_process(scripts, death, cause):
    report = scripts.record(f"""
        def each(rank, step): return 1 if step < 2 else {death} if rank else time.sleep(1000)
        try: run(lambda rank: train(rank, each=lambda step: each(rank, step)))
        except Exception: pass
    """)
    assert (report["exit"], Path("s.json").exists()) == (2, False)
    assert cause in report["error"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("dist.send(x, 0) if rank else dist.recv(x)", "timing decides"),
        ("dist.all_reduce(x.to_sparse())", "dense|sparse"),
        ("dist.group.WORLD._get_backend(x.device).allreduce([x]).wait()", "on gloo itself"),
        ("torch.ops._c10d_functional.all_reduce(x, 'sum', '0')", "cannot be exact"),
    ],
)
def test_a_collective_that_is_not_exact_is_a_gap(scripts, call, cause):
    report = scripts.record(f"run(lambda rank: [x := nn.ReLU()(torch.ones(2)), {call}])")
    assert report["exit"] == 2
    assert any(word in report["error"] for word in cause.split("|"))


def test_ranks_that_train_the_same_memory_are_a_gap(scripts):
    source = "model = nn.Linear(1, 1){}\nrun(lambda rank: model(torch.ones(1)).backward())"
    assert scripts.record(source.format(""))["exit"] == 0
    assert "shared memory" in scripts.record(source.format(".share_memory()"))["error"]


def test_ranks_that_were_started_otherwise_are_a_gap(scripts, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    report = scripts.record("""
        def work(rank):
            join(rank, 2, os.getcwd()); dist.barrier(); nn.ReLU()(torch.ones(1)) if rank else 0
        other = multiprocessing.get_context("fork").Process(target=work, args=(0,))
        other.start()
        torch.multiprocessing.start_processes(lambda _: work(1), start_method="fork")
    """)
    assert (report["exit"], "some ranks are not pinned" in report["error"]) == (2, True)


def test_nproc_starts_fresh_ranks_whose_generators_start_from_their_numbers(scripts):
    work = "def work(): dist.all_reduce(x := nn.ReLU()(torch.rand(3))); nn.ReLU()(x)\n"
    forked = scripts.record(f"{work}run(lambda rank: [torch.manual_seed(rank), work()])")
    launch = "dist.init_process_group('gloo'); work(); dist.destroy_process_group()"
    launched = scripts.record(work + launch, "--nproc=2")
    assert (launched["steps"], launched["digest"]) == (2, forked["digest"])
    assert golden()["settings"] == {"args": [], "nproc": 2}


@pytest.mark.parametrize("count", [0, 1000, True, "2"])
def test_a_bad_number_of_ranks_is_refused(scripts, count):
    assert "--nproc needs" in scripts.record("", "--nproc=0")["error"]
    scripts.record("nn.ReLU()(torch.ones(1))")
    Path("s.json").write_text(json.dumps(golden() | {"settings": {"args": [], "nproc": count}}))
    assert "nproc must be" in scripts.verify()["error"]
