"""A proof on workers has the digest of one without, and its certificate says who checked what."""

import json
from pathlib import Path

from exactgrad.prove import runner
from exactgrad.prove.certificate import write_certificate
from support.goldens import assert_refused, exactgrad

PROOF = ["prove", "neg", "--slices=00-03", "--backend=numpy", "--out=c.json"]


def test_a_proof_begun_alone_is_finished_by_workers(processes, mixed):
    alone = json.loads(exactgrad(*PROOF[:-1], "--out=alone.json", "--json").stdout)
    assert "workers" not in alone
    begun = runner.plan(["neg"], ["numpy"], ["00", "01", "02", "03"])
    begun.claims["neg"].done["00"] = runner.find_proof("neg").check("00", ["numpy"])
    write_certificate(begun, "c.json")

    report = processes.report(*PROOF, f"--scheduler={mixed}")
    assert (report["status"], report["digest"]) == ("proved", alone["digest"])
    assert [share["pieces"] for share in report["workers"]] == [{"neg": "01 02 03"}]
    workers = report.pop("cluster")["workers"]
    assert [(one["name"], one["backend"]) for one in workers] == [
        ("ann", "numpy"),
        ("bob", "numpy"),
    ]
    assert json.loads(exactgrad("prove", "--show=c.json", "--json").stdout) == report

    Path("c.json").write_text(Path("c.json").read_text().replace("01 02 03", "01 02 04"))
    assert_refused(exactgrad("prove", "--show=c.json"), "not among those that were done")


def test_a_fault_that_the_self_test_misses_is_a_counterexample(processes):
    result = processes.run(*PROOF, "--workers=1", PLANT="one_wrong_negation")
    assert (result.returncode, result.stderr) == (1, "")
    assert "COUNTEREXAMPLE on worker local-1, neg of 01234567" in result.stdout


def test_the_solver_works_on_workers(processes, mixed):
    report = processes.report("prove", "compare", "--solver", f"--scheduler={mixed}")
    assert (report["status"], report["current"]) == ("proved", True)
    assert sum(worker["jobs"] for worker in report["cluster"]["workers"]) == 6
