"""No worker gets work before it has passed its checks, whenever it joins."""

import os
import shutil
from pathlib import Path

import exactgrad
from support.clusters import SITE, assert_refused, finished

PROOF = ["prove", "neg", "abs", "relu", "--backend=numpy"]


def test_each_unfit_worker_is_refused_by_name_and_reason(processes):
    edited = Path("edited").resolve()
    shutil.copytree(Path(exactgrad.__file__).parent, edited / "exactgrad")
    with (edited / "exactgrad" / "optim.py").open("a") as file:
        file.write("# an edit\n")
    join = f"--scheduler={processes.scheduler()}"
    assert_refused(processes.run(*PROOF, join, "--cluster-timeout=1"), "no workers for 1 s")

    processes.worker("sloppy", PLANT="wrong_sums")
    processes.worker("newer", PLANT="other_numerics")
    processes.worker("bare", PLANT="no_exactgrad")
    processes.worker("edited", PYTHONPATH=f"{edited}{os.pathsep}{SITE}")
    processes.wait_for_workers("sloppy", "newer", "bare", "edited")
    result = processes.run(*PROOF, join)
    assert (result.returncode, result.stdout) == (2, "")
    bare, changed, newer, sloppy = sorted(result.stderr.splitlines()[:-1])
    assert bare.startswith("worker bare is refused: it cannot import exactgrad")
    assert changed.startswith("worker edited is refused: its code digest is")
    assert newer == "worker newer is refused: its numerics version is 3, and this one's is 2"
    assert sloppy.startswith("worker sloppy is refused: it fails the self-test: numpy gets")
    assert result.stderr.endswith("error: every worker was refused\n")

    processes.worker("sound")
    processes.wait_for_workers("sound")
    cluster = processes.report(*PROOF, join)["cluster"]
    assert cluster["workers"] == [{"name": "sound", "backend": "numpy", "jobs": 3}]
    assert sorted(cluster["refused"]) == ["bare", "edited", "newer", "sloppy"]


def test_a_worker_that_restarts_at_its_old_address_is_examined_again(processes):
    join = f"--scheduler={processes.scheduler()}"
    first = processes.worker("ann")
    command = processes.start("prove", "neg", "--exhaustive", "--backend=numpy", join)
    assert command.stdout.readline().startswith("exactgrad")
    (port,) = processes.wait_for_workers("ann")
    first.kill()
    assert command.stderr.readline().startswith("worker ann was lost")
    processes.worker("ann", "--no-nanny", f"--worker-port={port}", PLANT="wrong_sums")
    assert command.stderr.readline().startswith("worker ann is refused: it fails the self-test")

    processes.scheduler_process.kill()
    result = finished(command)
    assert (result.returncode, result.stderr) == (2, "error: the scheduler no longer answers\n")
