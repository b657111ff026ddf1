"""The golden's bytes do not depend on who computed the batches."""

import json
import os
import signal
from pathlib import Path

import pytest

import exactgrad as eg
from support.clusters import assert_refused, finished, wait_until
from support.goldens import TINY_OPTIONS, exactgrad
from support.tiny_models import tiny_model

TRAIN = ["train", "text.txt", *TINY_OPTIONS, "--micro-batches=5", "--steps=6", "--sample=0"]


def golden_alone(*command):
    assert exactgrad(*command, "--backend=numpy", "--golden=alone.json").exit_code == 0
    return Path("alone.json").read_bytes()


def train_alike(processes, command, *options, **settings):
    """Gives the report on the cluster."""
    report = processes.report(*command, *options, "--golden=run.json", **settings)
    assert Path("run.json").read_bytes() == golden_alone(*command)
    return report["cluster"]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_any_number_of_workers_gives_the_golden_of_none(processes, count):
    workers = train_alike(processes, TRAIN, f"--workers={count}")["workers"]
    assert len(workers) == count
    assert sum(worker["jobs"] for worker in workers) == 5 * 5  # all steps but the first
    assert not list(processes.scratch.iterdir())


@pytest.mark.parametrize(
    ("options", "backends"), [([], ["numpy", "native"]), (["--backend=numpy"], ["numpy", "numpy"])]
)
def test_workers_use_their_own_backends_unless_one_is_named(processes, mixed, options, backends):
    # Over 256 positions a batch, so that the order, which must reach the workers, matters.
    command = [*TRAIN, "--order=sequential", "--context=40", "--batch=7"]
    workers = train_alike(processes, command, f"--scheduler={mixed}", *options)["workers"]
    assert [worker["backend"] for worker in workers] == backends


def test_a_worker_killed_in_the_middle_of_a_step_changes_nothing(processes):
    cluster = train_alike(processes, TRAIN, "--workers=2", PLANT="killed_at_second_job")
    assert len(cluster["lost"]) == 1
    assert sum(worker["jobs"] for worker in cluster["workers"]) == 5 * 5


def test_a_job_that_kills_every_worker_is_given_up(processes):
    result = processes.run(*TRAIN, "--workers=1", "--backend=numpy", PLANT="killed_by_every_job")
    assert result.returncode == 2
    assert result.stderr.endswith("error: 3 workers were lost on the same job; is memory short?\n")


def test_a_model_is_tuned_and_checked_by_workers_that_never_see_its_file(processes, mixed):
    eg.models.save(tiny_model(tie_word_embeddings=True), "base.safetensors")
    tune = ["train", "text.txt", "--from=base.safetensors", "--steps=3", "--micro-batches=2"]
    join = f"--scheduler={mixed}"
    train_alike(processes, [*tune, "--sample=0"], join, "--checkpoint-every=1")
    given = ["--data=text.txt", "--model=base.safetensors"]
    (result,) = processes.report("verify", "run.json", *given, join)["results"]
    assert [credit["last_step"] for credit in result["workers"]] == [1, 2, 3]


def test_workers_compute_under_the_numerics_version_of_the_command(processes, mixed):
    model = tiny_model(tie_word_embeddings=False)
    table = next(iter(model.parameters()))
    table.copy_(table.detach() * 1e25)  # its squares overflow, so the versions differ
    eg.models.save(model, "base.safetensors")
    tune = ["train", "text.txt", "--from=base.safetensors", "--steps=2", "--micro-batches=2"]
    tune, join = [*tune, "--sample=0"], f"--scheduler={mixed}"
    newest = json.loads(golden_alone(*tune))
    with eg.use_numerics(1):
        train_alike(processes, tune, join, EXACTGRAD_NUMERICS="1")
    assert json.loads(Path("run.json").read_bytes())["results"] != newest["results"]
    given = ["--data=text.txt", "--model=base.safetensors"]
    (result,) = processes.report("verify", "run.json", *given, join)["results"]
    assert result["status"] == "same"


def test_a_run_that_is_interrupted_on_one_cluster_is_resumed_on_another(processes, mixed):
    command, saving = [*TRAIN, "--steps=24"], ["--golden=run.json", "--checkpoint-every=2"]
    first = processes.start(*command, *saving, "--workers=1")
    wait_until(Path("run.checkpoints/step-00000002.safetensors").exists)
    os.killpg(first.pid, signal.SIGINT)
    assert finished(first).returncode == 130
    report = processes.report(*command, *saving, "--resume", f"--scheduler={mixed}")
    assert 2 <= report["resumed_after"] < 24
    assert Path("run.json").read_bytes() == golden_alone(*command)


def test_one_batch_a_step_cannot_be_shared(processes):
    assert_refused(processes.run("train", "text.txt", "--workers=2"), "--micro-batches 2 or more")
