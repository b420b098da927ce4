"""backend=fsdp ends on the default backend's digest, and logs the same numbers."""

import functools
import json
import shutil

import pytest

from harness import assert_same_run, copy_as_if_killed, show, toolkit


@pytest.fixture(scope="module")
def train(programs):
    @functools.cache
    def train(*overrides):
        folder = programs / "runs" / "-".join(overrides).replace("=", "_")
        toolkit("train", "awkward.yaml", *overrides, f"run_dir={folder}", cwd=programs)
        return folder

    return train


def assert_same_tensors(run, reference):
    ours, theirs = (json.loads(max(each.glob("checkpoints/*/digests.json")).read_text()) for each in (run, reference))
    assert ours == theirs
    assert_same_run(run, reference)


def test_three_ranks_give_the_bits_of_one(train):
    assert_same_tensors(train("backend=fsdp", "nproc=3"), train("nproc=1"))


@pytest.mark.long
def test_a_sharded_run_is_resumed_on_another_count_and_verified_on_one_rank(train, programs):
    run = copy_as_if_killed(train("backend=fsdp", "nproc=3"), programs / "runs" / "resumed")
    toolkit("resume", run, "nproc=2", cwd=programs)
    assert_same_tensors(run, train("nproc=1"))
    toolkit("verify", run, "nproc=1", "backend=exact", cwd=programs)


@pytest.mark.long
def test_spectral_norms_view_of_a_weight_does_not_undo_a_restore(project):
    """Under fsdp the view is cut off from its weight. On the default backend it is not."""
    overrides = ("nproc=2", "checkpoint.every=1", "checkpoint.keep=9", "run_dir=run")
    toolkit("train", "tricky", "steps=4", *overrides, cwd=project)
    run = project / "run"
    for backend, dropped in (("fsdp", 3), ("exact", 1)):
        run = copy_as_if_killed(run, project / backend)
        for checkpoint in sorted(run.glob("checkpoints/step-*"), reverse=True)[: dropped - 1]:
            shutil.rmtree(checkpoint)
        toolkit("resume", run, f"backend={backend}", cwd=project)
        assert show(run)["digest"] == show(project / "run")["digest"]


@pytest.mark.long
@pytest.mark.parametrize(("first", "then"), [("exact", "fsdp"), ("fsdp", "exact")])
def test_a_resume_may_change_the_backend(train, programs, first, then):
    run = copy_as_if_killed(train(f"backend={first}", "nproc=3"), programs / "runs" / f"to-{then}")
    toolkit("resume", run, f"backend={then}", "nproc=2", cwd=programs)
    assert_same_tensors(run, train("nproc=1"))
    shutil.rmtree(run)


@pytest.mark.long
@pytest.mark.parametrize(
    ("setting", "ranks"),
    [
        ("precision=bf16", 2),
        ("precision=fp16", 3),
        ("precision=fp64", 8),
        ("threads=2", 2),
        ("fsdp_blocks=[Linear]", 5),
    ],
)
def test_other_settings_and_rank_counts(train, programs, setting, ranks):
    sharded = programs / "runs" / f"sharded-{ranks}-{len(setting)}"
    toolkit("train", "awkward.yaml", setting, "backend=fsdp", f"nproc={ranks}", f"run_dir={sharded}", cwd=programs)
    assert_same_tensors(sharded, train("nproc=1", *[setting] * ("fsdp" not in setting)))
