"""What is promised to be exact: ZeRO stages 0 and 1, and half precision through overflows."""

import pytest

from harness import copy_as_if_killed, long, rows, show, toolkit


def train(project, name, *overrides):
    toolkit("train", "tricky", f"run_dir={name}", *overrides, cwd=project)
    return project / name


def assert_resumes_exactly(run, *overrides):
    copy = copy_as_if_killed(run, run.with_name("resumed"))
    toolkit("resume", copy, *overrides, cwd=run.parent)
    assert rows(copy) == rows(run)
    assert (show(copy)["digest"], show(copy)["guarantee"]) == (show(run)["digest"], "exact")


@pytest.mark.parametrize(
    ("stage", "steps", "counts"),
    [long(0, 12, (1, 3)), (1, 12, (1, 3)), long(0, 100, (1, 2, 3)), long(1, 100, (1, 2, 3))],
)
def test_one_digest_on_1_2_and_3_ranks(project, stage, steps, counts):
    engine = ("backend=deepspeed", f"deepspeed.stage={stage}", f"steps={steps}", "checkpoint.every=7")
    runs = [train(project, f"on{n}", *engine, f"nproc={n}") for n in counts]
    assert len({show(run)["digest"] for run in runs}) == 1
    exact = train(project, "exact", f"steps={steps}", "nproc=1")
    assert (show(runs[0])["digest"] == show(exact)["digest"]) == (stage == 0)
    assert_resumes_exactly(runs[-1], "nproc=2")


@pytest.mark.long
@pytest.mark.parametrize("stage", [0, 1])
def test_bf16_resumes_on_another_rank_count(project, stage):
    run = train(
        project, "run", "backend=deepspeed", f"deepspeed.stage={stage}", "precision=bf16", "steps=20", "nproc=1"
    )
    assert_resumes_exactly(run, "nproc=3")


@pytest.mark.parametrize("backend", ["exact", long("deepspeed")])
def test_fp16_is_exact_through_overflows(project, backend):
    one, three = (
        train(project, f"on{n}", f"backend={backend}", "precision=fp16", "+gain=8", "steps=20", f"nproc={n}")
        for n in (1, 3)
    )
    assert rows(one) == rows(three)
    first, second = rows(one)[1:3]
    assert (first["overflows"], "grad_norm" in first, first["loss_scale"], second["loss_scale"]) == (
        1,
        False,
        2**16,
        2**15,
    )
    assert "grad_norm" in rows(one)[-1]
    assert_resumes_exactly(three, "nproc=2")
