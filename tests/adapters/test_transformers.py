"""`toolkit.transformers`, against the trainers' own `train` and against itself on other ranks."""

import pytest
from adapters.results import assert_same_weights, refusal, result

from harness import assert_same_run, code_block, long, refused, rows, show, toolkit

PRELOAD = (
    "transformers.trainer",
    "transformers.models.llama.modeling_llama",
    "trl.trainer.sft_trainer",
    "trl.trainer.dpo_trainer",
)
TIMINGS = ("_runtime", "_per_second", "_preparation_time")


def comparable(log):
    return [{key: value for key, value in row.items() if not key.endswith(TIMINGS)} for row in log]


@pytest.mark.parametrize(
    "case",
    [
        "plain",
        "dpo_lora",
        *map(long, ["ragged", "one_batch", "stopping", "stream", "classifying", "habits", "sft", "sft_lora", "dpo"]),
    ],
)
def test_weights_logs_and_events_are_the_trainers(train, case):
    found = result(train("hf.beside_the_trainer", f"case={case}"))
    ours, theirs = found["ours"], found["theirs"]
    assert_same_weights(ours, theirs)
    assert ours["events"] == theirs["events"]
    assert ours["output"] == pytest.approx(theirs["output"], abs=1e-5)
    for own, other in zip(comparable(ours["log"]), comparable(theirs["log"]), strict=True):
        assert own == pytest.approx(other, abs=1e-4)


@pytest.mark.parametrize("case", ["plain", long("habits"), long("sft"), long("dpo")])
def test_one_digest_on_three_ranks_and_through_a_kill(train, case):
    straight = train("hf.noisy", f"case={case}", "nproc=1")
    last = show(straight)["step"]
    kill = {"KILL": str(last - 1)}
    run = train("hf.noisy", f"case={case}", "nproc=3", "checkpoint.every=4", fault=kill, resume=["nproc=2"])
    assert_same_run(run, straight)
    assert result(run) == result(straight)
    (weights,) = (run / "output/model").glob("*.safetensors")
    assert weights.read_bytes() == (straight / weights.relative_to(run)).read_bytes()
    if case == "plain":
        assert last < 40, "it did not stop early"
        assert result(run)["loss"] == result(run)["best"] == min(row.get("val/loss", 9) for row in rows(run))


@pytest.mark.long
def test_a_sharded_run_has_that_digest_through_a_stop_and_verifies(programs, train):
    run = train("hf.noisy", "case=sft", "nproc=2", "backend=fsdp", fault={"STOP": "4"})
    assert_same_run(run, train("hf.noisy", "case=sft", "nproc=1"))
    toolkit("verify", run, cwd=programs, preload=PRELOAD)


def test_all_that_cannot_be_honoured_is_named_before_the_first_step(programs):
    message = refusal(programs, "hf.refused", PRELOAD)
    for part in (
        *("Meddling.training_step", "Peeking.on_pre_optimizer_step", "TensorBoardCallback", "needs precision=fp16"),
        *("auto_find_batch_size=True", "optim='schedule_free_sgd'", "resume_from_checkpoint='x'"),
        "checkpoint.best_metric=val/accuracy checkpoint.best_mode=max",
    ):
        assert part in message


@pytest.mark.long
@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("stream", "eval_strategy is 'epoch', but the stream has no length"),
        ("optimizer", "does not hold model.embed_tokens.weight"),
        ("twice", "has trained already"),
    ],
)
def test_what_would_give_another_result_than_the_trainer_is_named(programs, case, cause):
    assert cause in refused("train", "base.yaml", "entry=hf.mistaken", f"case={case}", cwd=programs, preload=PRELOAD)


@pytest.mark.long
def test_the_manuals_example_learns(tmp_path):
    (tmp_path / "counting.py").write_text(code_block("docs/guides/transformers.md", "rows = "))
    (tmp_path / "counting.yaml").write_text("entry: counting.main\nrun_dir: run\nnproc: 2\ntensorboard: false\n")
    output = toolkit("train", "counting.yaml", cwd=tmp_path, preload=PRELOAD).output
    assert output.count("A step takes 16 samples") == 1
    assert result(tmp_path / "run") < 1
