"""The promise, on the GPUs of this machine. `make test-gpu ARGS=--device=cpu` runs the same logic without one."""

import json
import shutil
from pathlib import Path

import pytest

from harness import rows, show, started, toolkit, wait_for_step

pytestmark = pytest.mark.gpu

BACKENDS = {
    "exact": ["backend=exact"],
    "fsdp": ["backend=fsdp"],
    "ddp": ["backend=ddp"],
    **{f"zero{stage}": ["backend=deepspeed", f"deepspeed.stage={stage}"] for stage in range(4)},
}
AT_ANY_RANK_COUNT = {"exact", "fsdp", "zero0", "zero1"}
CASES = [(backend, precision) for backend in BACKENDS for precision in ("fp32", "bf16", "fp16")] + [("exact", "fp64")]


def result(run, device):
    summary = show(run)
    assert summary["status"] == "finished"
    assert {attempt["device"] for attempt in summary["attempts"]} == {device}
    assert summary["digest"]
    return summary["digest"], [(row["step"], row["loss"]) for row in rows(run) if "loss" in row]


def test_doctor_finds_nothing_wrong(device, tmp_path):
    toolkit("doctor", *(["--require-gpu"] if device == "cuda" else []), cwd=tmp_path)


def test_a_run_repeats_at_any_rank_and_worker_count(device, one_rank, many_ranks, project):
    for name, placement in {"first": one_rank, "again": one_rank, "spread": [*many_ranks, "workers=2"]}.items():
        toolkit("train", "tricky", *placement, f"run_dir={name}", cwd=project)
    assert result(project / "again", device) == result(project / "first", device)
    assert result(project / "spread", device) == result(project / "first", device)
    versions = json.loads((project / "first/provenance/attempt-1.json").read_text())["versions"]
    assert bool(versions["nccl"] and versions["cudnn"]) == (device == "cuda")


def test_a_killed_run_resumes_on_other_ranks(device, one_rank, many_ranks, project):
    toolkit("train", "tricky", *one_rank, "run_dir=straight", cwd=project)
    toolkit("train", "tricky", *many_ranks, "run_dir=killed", cwd=project, env={"FAULT": "SIGKILL 47 1"}, code=1)
    toolkit("resume", "killed", *one_rank, cwd=project)
    assert show(project / "killed")["attempts"][-1]["from_step"] > 0
    assert result(project / "killed", device) == result(project / "straight", device)


@pytest.mark.parametrize(("backend", "precision"), CASES)
def test_each_backend_and_precision(backend, precision, device, one_rank, many_ranks, every_card, tmp_path):
    project = shutil.copytree(Path(__file__).with_name("project"), tmp_path / "project")
    exact = backend in AT_ANY_RANK_COUNT
    first, second = (one_rank, many_ranks) if exact else (every_card, every_card)
    train = ["train", "cuda_kernels", *BACKENDS[backend], f"precision={precision}"]
    toolkit(*train, *first, "run_dir=straight", cwd=project)
    toolkit(*train, *second, "run_dir=resumed", "steps=25", cwd=project)
    toolkit("resume", "resumed", "steps=60", *first, cwd=project)

    digest, losses = result(project / "straight", device)
    assert result(project / "resumed", device) == (digest, losses)
    assert show(project / "resumed")["guarantee"] == ("exact" if exact else "repeatable")
    # Runs that skip every update would agree too.
    assert losses[-1][1] < 0.9 * losses[0][1]


@pytest.mark.parametrize(
    ("backend", "precision"), [(each, "fp32") for each in BACKENDS] + [("zero2", "fp16"), ("zero3", "bf16")]
)
def test_each_backend_follows_plain_torch_and_leaves_inputs_alone(backend, precision, every_card, project):
    half = "deepspeed.config={fp16:{enabled:auto,auto_cast:true,initial_scale_power:8}}"
    toolkit(
        "train", "versus", *BACKENDS[backend], half, f"precision={precision}", *every_card, "run_dir=run", cwd=project
    )
    assert show(project / "run")["metrics"]["gap"] < (1e-5 if precision == "fp32" else 2e-2)


def test_mipnerf_dyn(device, one_rank, many_ranks, tmp_path):
    train = ["train", "mipnerf_dyn", "steps=60", "checkpoint.every=10", "evaluation.animation_frames=2"]
    toolkit(*train, *one_rank, "run_dir=straight", cwd=tmp_path)
    with started(*train, *many_ranks, "run_dir=stopped", cwd=tmp_path) as process:
        wait_for_step(tmp_path / "stopped", 15, process)
        process.terminate()
        assert process.wait() == 75
    toolkit("resume", "stopped", *one_rank, cwd=tmp_path)

    assert show(tmp_path / "stopped")["attempts"][-1]["from_step"] > 0
    assert result(tmp_path / "stopped", device) == result(tmp_path / "straight", device)
    assert show(tmp_path / "stopped")["metrics"]["val/psnr"] == show(tmp_path / "straight")["metrics"]["val/psnr"]
