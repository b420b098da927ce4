"""The GPU's code paths, on the simulated device. `make test-gpu ARGS=--device=sim` goes further."""

import json
import shutil

import pytest
import torch

from toolkit.core.device import start_upload, take_card
from toolkit.parallel.tree_sum import in_own_memory

import simulated
from harness import assert_same_run, long, rows, show, toolkit

NO_ENGINE = {"DOCKER_HOST": "unix:///nonexistent/docker.sock"}


@pytest.fixture
def run(programs, tmp_path):
    """Runs a command on two cards of 128 MiB."""
    project = shutil.copytree(programs, tmp_path, dirs_exist_ok=True)

    def command(*arguments, env=None, **options):
        return toolkit(*arguments, cwd=project, env=simulated.environment(2, 2**27) | (env or {}), **options)

    return command


def train(entry, *overrides):
    return ["train", "base.yaml", f"entry=hazards.{entry}", "run_dir=run", *overrides]


def test_a_run_stops_before_it_keeps_bits_that_follow_the_free_memory(run, tmp_path):
    said = run(*train("pictures"), env={"CROWDED": "3 1"}, code=None).output
    assert "Rank 1 ran out of GPU memory in step 3" in said
    assert "Traceback" not in said
    assert max(row["step"] for row in rows(tmp_path / "run")) == 2
    run("resume", "run", "backend=fsdp")
    run(*train("pictures", "nproc=1", "run_dir=roomy"))
    assert_same_run(tmp_path / "run", tmp_path / "roomy")


@pytest.mark.long
def test_without_the_check_they_would_differ(run, tmp_path):
    unchecked = train("pictures", "determinism.kernels=false", "nproc=1")
    run(*unchecked, env={"CROWDED": "3 0"})
    run(*unchecked, "run_dir=roomy")
    assert show(tmp_path / "run")["digest"] != show(tmp_path / "roomy")["digest"]


def test_an_allocator_that_hides_its_failures_is_refused(run):
    said = run(*train("pictures", "nproc=1"), env={"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}, code=2).stderr
    assert "Remove 'backend:' from PYTORCH_ALLOC_CONF" in said


def test_the_collectives_have_their_memory_before_the_run_takes_it_all(run):
    assert "gloo" not in run(*train("at_the_peak")).output


@pytest.mark.parametrize("cards", [1, long(2)], ids=["gloo", "nccl"])
def test_a_metrics_calls_are_exchanged_while_buckets_are_under_way(run, tmp_path, cards):
    pytest.importorskip("torchmetrics")
    run(*train("metric_beside_buckets", "nproc=2", "share_gpus=true"), env={simulated.CARDS: str(cards)})
    run(*train("metric_beside_buckets", "nproc=1", "run_dir=alone"))
    assert_same_run(tmp_path / "run", tmp_path / "alone")


def test_a_late_worker_leaves_the_ranks_garbage_alone(run):
    run(*train("late_workers", "nproc=1"))


def test_lengths_can_stay_on_the_host_and_a_shared_card_is_announced(run):
    said = run(*train("host_lengths", "nproc=2", "share_gpus=true"), env={simulated.CARDS: "1"}).output
    assert "through the host, over gloo" in said


@pytest.mark.long
def test_a_program_may_set_the_default_device(run, tmp_path):
    run(*train("default_device", "nproc=1", "run_dir=straight"))
    run(*train("default_device", "steps=2", "backend=fsdp"))
    run("resume", "run", "steps=4", "backend=exact")
    assert show(tmp_path / "run")["digest"] == show(tmp_path / "straight")["digest"]
    run("verify", "run")


@pytest.mark.long
def test_the_doctor_trains_on_the_cards_and_misses_a_compiler(run):
    said = run("doctor", "--json", "--require-gpu", env=NO_ENGINE | {"CC": "/nonexistent/cc"}, code=1).stdout
    findings = {each["check"]: each for each in json.loads(said)}
    assert [check for check, each in findings.items() if each["status"] == "fail"] == ["triton"]
    assert "Python.h" in findings["triton"]["text"]
    assert "an update work on 2 ranks (cuda, NCCL)" in str(findings["collective"])


@simulated.in_a_fork()
def test_an_upload_is_waited_for_and_may_be_freed_while_a_kernel_reads_it():
    total = start_upload(torch.ones(3), take_card(0))().sum()
    torch.sim.synchronize()  # it raises what freeing the upload has found
    assert total.item() == 3


@simulated.in_a_fork()
def test_gradients_are_copied_only_where_their_memory_may_be_used_again():
    own, whole = torch.ones(2, device="sim"), torch.ones(4, device="sim")
    kept = in_own_memory([own, part := whole[:2]])
    assert (kept[0] is own, kept[1] is part) == (True, False)
    import torch._inductor.cudagraph_trees as _  # noqa: F401  # as torch.compile does for its first CUDA graph

    assert in_own_memory([own])[0] is not own
