"""At ZeRO stage 3 no rank holds the whole model, whatever the program does with it."""

import functools

import pytest

from harness import copy_as_if_killed, refused, rows, show, toolkit

pytest.importorskip("deepspeed")

ZERO_3 = ("backend=deepspeed", "deepspeed.stage=3")


@pytest.fixture(scope="module")
def train(programs):
    @functools.cache
    def train(*overrides):
        folder = programs / "runs" / str(train.cache_info().misses)
        toolkit("train", "uneven.yaml", *overrides, f"run_dir={folder}", cwd=programs)
        return folder

    return train


def numbers_of(run):
    return [{name: value for name, value in row.items() if name != "fingerprint"} for row in rows(run)]


@pytest.mark.long
@pytest.mark.parametrize(
    "overrides",
    [
        "deepspeed.stage=3 nproc=3",
        "deepspeed.stage=1 nproc=2",
        "deepspeed.stage=2 nproc=2",
        "deepspeed.config=zero3_offload nproc=1",
    ],
)
def test_uneven_work_edits_and_combine_give_the_default_backends_numbers(train, overrides):
    ours, reference = numbers_of(train("backend=deepspeed", *overrides.split())), numbers_of(train("nproc=1"))
    assert ours == [pytest.approx(row, rel=1e-4) for row in reference]
    assert ours[-1]["widest"] == pytest.approx(0.1)
    assert ours[-1]["temperature"] != ours[0]["temperature"]


@pytest.mark.long
def test_shared_saves_are_resumed_and_evaluated(train, programs):
    run = train(*ZERO_3, "nproc=3")
    copy = copy_as_if_killed(run, programs / "runs" / "resumed")
    toolkit("resume", copy, cwd=programs)
    assert (rows(copy), show(copy)["digest"]) == (rows(run), show(run)["digest"])
    toolkit("eval", run, "nproc=2", cwd=programs)
    assert rows(run / "output" / "eval-step4")[0]["alone"] == rows(run)[-1]["alone"]


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp32", marks=pytest.mark.long)])
def test_a_forward_pass_keeps_few_weights(programs, precision):
    config = "deepspeed.config={zero_optimization:{stage:3,stage3_prefetch_bucket_size:0}}"
    arguments = ("backend=deepspeed", config, f"precision={precision}", "nproc=2", f"run_dir={precision}")
    toolkit("train", "weighed.yaml", *arguments, cwd=programs)
    shares = show(programs / precision)["metrics"]
    assert 0 < shares["in_loss"] < 0.2
    assert 0 < shares["in_map"] < 0.6


@pytest.mark.long
def test_a_caught_error_in_the_loss_stops_the_run_before_an_edit_is_lost(programs):
    message = refused("train", "uneven.yaml", "entry=uneven.catch", *ZERO_3, "nproc=1", cwd=programs)
    assert "caught an error from learner.update" in message


def test_a_list_of_optimizers_is_refused_above_stage_0(programs):
    assert "takes only one" in refused("train", "weighed.yaml", "muon=true", *ZERO_3, "nproc=1", cwd=programs)


@pytest.mark.long
def test_a_list_of_optimizers_has_the_default_backends_bits_at_stage_0(programs):
    for name, overrides in {"plain": [], "engine": ["backend=deepspeed", "deepspeed.stage=0"]}.items():
        toolkit("train", "weighed.yaml", "muon=true", *overrides, "nproc=1", f"run_dir={name}", cwd=programs)
    assert show(programs / "engine")["digest"] == show(programs / "plain")["digest"]
