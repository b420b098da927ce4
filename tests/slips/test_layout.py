"""A result that would depend on the ranks or the workers is made right, or the run stops, or it claims less."""

import numpy as np
import pytest

from harness import long, rows, show

ACCUMULATING = [
    ("mean_in_the_loss", "The loss function changes 'state['mean']'"),
    long("late_count_in_the_loss", "The loss function changes 'hits'"),
    long("printed_count", "The loss function changes 'seen'"),
    long("brief_calibration", "The loss function changes 'scale'"),
    long("running_maximum", "The loss function changes 'widest['x']'"),
    long("large_table_in_the_loss", "The loss function changes 'visits'"),
    long("generator_in_the_loss", "The loss function changes 'noise'"),
    ("unsaved_buffer", "The loss function changes 'model.0.middle'"),
    long("late_large_accumulator", "The loss function changes 'bank'"),
    ("table_in_map", "run.map's function changes 'self.sizes'"),
    long("total_of_a_metric", "the total of a torchmetrics metric"),
    long("list_in_map", "run.map's function changes 'sizes'"),
]


@pytest.mark.parametrize(("name", "cause"), ACCUMULATING)
def test_what_accumulates_gets_a_notice_on_one_rank_and_a_stop_on_two(programs, name, cause):
    train = (
        "train",
        "base.yaml",
        f"entry=scattered.{name}",
        f"steps={30 if name.startswith(('brief', 'late_large')) else 12}",
    )
    notice = programs.toolkit(*train, "run_dir=run").output
    assert show(programs.folder / "run")["guarantee"] == "exact"
    for message in (notice, programs.refused(*train, "run_dir=two", "nproc=2")):
        assert message.count(cause) == 1
        assert programs.marked_line(f"scattered.{name}") in message


@pytest.mark.parametrize(("name", "score"), [("large_table_in_the_loss", 48), long("mean_in_the_loss", None)])
def test_on_one_rank_a_checks_repeats_leave_no_trace(programs, name, score):
    programs.train(f"scattered.{name}", "backend=ddp", into="unchecked")
    programs.preempt(f"scattered.{name}")
    programs.toolkit("resume", "run")
    assert programs.result()[1] == pytest.approx(score or rows(programs.folder / "unchecked")[-1]["score"], 1e-5)
    programs.toolkit("verify", "run")


def test_per_rank_lets_each_rank_keep_its_share_through_a_resume(programs):
    options = ("scattered.mean_of_a_share", "nproc=2", "per_rank=[state]")
    straight, run = programs.train(*options, into="straight"), programs.preempt(*options)
    programs.toolkit("resume", "run")
    assert (show(run)["digest"], show(run)["guarantee"]) == (show(straight)["digest"], "repeatable")
    assert "changes 'seen'" in programs.stop_message("scattered.printed_count", *options[1:], "run_dir=other")


@pytest.mark.parametrize("name", ["scaled_rate", long("rate_from_the_environment")])
def test_reading_the_number_of_ranks_lowers_the_guarantee_and_names_the_line(programs, name):
    output = programs.toolkit("train", "base.yaml", f"entry=scattered.{name}", "run_dir=run").output
    assert programs.marked_line(f"scattered.{name}") in output
    assert show(programs.folder / "run")["guarantee"] == "repeatable"


def test_a_weight_that_the_forward_pass_edits_is_named(programs):
    train = ("train", "base.yaml", "entry=scattered.limited_embedding")
    assert "edits the weight 'model.0.weight'" in programs.toolkit(*train, "run_dir=run").output
    assert "edits the weight 'model.0.weight'" in programs.refused(*train, "run_dir=two", "nproc=2")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("counting_buffer", "changes the buffer 'model.0.total'"),
        long("averaging_buffer", "changes the buffer 'model.0.total'"),
        ("gathering", "calls torch.distributed.all_gather"),
        ("generator_in_the_data", "loading changes 'dataset.noise'"),
    ],
)
def test_one_rank_stops_with_the_cause_and_its_line(programs, name, cause):
    message = programs.stop_message(f"scattered.{name}")
    assert cause in message
    assert programs.marked_line(f"scattered.{name}") in message


@pytest.mark.parametrize(
    ("name", "layout", "cause"),
    [
        long("cached_augmentation", "nproc=1", "has cached a random one"),
        ("loss_by_rank", "nproc=2", "gives one micro-batch different results on different ranks"),
        long("map_by_rank", "nproc=2", "gives one item different results on different ranks"),
        ("score_by_rank", "nproc=2", "The ranks logged different values of 'score'"),
        long("last_value_of_the_loss", "nproc=2", "The ranks logged different values of 'size'"),
        long("timed_and_overwritten", "nproc=2", "The ranks logged different values of 'size'"),
        ("random_bytes_in_the_loss", "nproc=1", "two results for one micro-batch"),
        long("growing_rope", "nproc=2", "changes 'model.model.rotary_emb."),
        ("data_out_of_sight", "workers=2", "in a worker and in its rank"),
    ],
)
def test_a_comparison_stops_the_run(programs, name, layout, cause):
    assert cause in programs.stop_message(f"scattered.{name}", layout)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("edited_data", "workers=2"),
        long("edited_global", "workers=2"),
        ("stray_batch_norm", "nproc=3"),
        long("clamped_weight", "nproc=2"),
        long("features_and_a_cache", "nproc=2"),
        long("edited_inputs", "nproc=2"),
        long("large_metric", "nproc=2"),
        ("metrics_in_the_loss", "nproc=3"),
        long("unseeded_loss", "nproc=2"),
        long("unseeded_stream", "nproc=2"),
        long("stream_unseeded_later", "nproc=2"),
    ],
)
def test_the_result_is_that_of_one_rank_without_workers(programs, name, layout):
    programs.train(f"scattered.{name}", into="straight")
    programs.train(f"scattered.{name}", layout)
    assert programs.result() == programs.result("straight")


@pytest.mark.long
def test_a_streams_collate_function_may_keep_state(programs):
    programs.train("scattered.generator_in_a_streams_collate", into="straight")
    programs.preempt("scattered.generator_in_a_streams_collate", "nproc=2")
    programs.toolkit("resume", "run", "nproc=3")
    assert programs.result() == programs.result("straight")


@pytest.mark.long
def test_webdataset_with_its_defaults_gives_two_ranks_the_result_of_one(programs):
    webdataset = pytest.importorskip("webdataset")
    for shard, points in enumerate(np.random.default_rng(0).normal(size=(2, 15, 2)).astype("float32")):
        with webdataset.TarWriter(str(programs.folder / f"shard-{shard}.tar")) as writer:
            for index, point in enumerate(points):
                writer.write({"__key__": f"{shard}-{index}", "x.npy": point})
    programs.train("sharded_files.tar_files", into="straight")
    programs.train("sharded_files.tar_files", "nproc=2")
    assert programs.result() == programs.result("straight")


def test_a_penalty_on_sharded_parameters_stops_with_its_line(programs):
    pytest.importorskip("deepspeed")
    config = "deepspeed.config={zero_optimization:{stage:3,stage3_param_persistence_threshold:0}}"
    message = programs.stop_message("scattered.penalty", "backend=deepspeed", config, "nproc=2")
    assert "ZeRO stage 3 has sharded" in message
    assert programs.marked_line("scattered.penalty") in message
