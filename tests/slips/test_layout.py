"""A result that would depend on the ranks or the workers is made right, or the run stops: on one rank if it can."""

import numpy as np
import pytest


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mean_in_the_loss", "The loss function changes 'state['mean']'"),
        ("late_count_in_the_loss", "The loss function changes 'hits'"),
        ("last_value_of_the_loss", "The loss function changes 'last['size']'"),
        ("generator_in_the_loss", "The loss function changes 'noise'"),
        ("unsaved_buffer", "The loss function changes 'model.0.middle'"),
        ("counting_buffer", "changes the buffer 'model.0.total'"),
        ("averaging_buffer", "changes the buffer 'model.0.total'"),
        ("gathering", "calls torch.distributed.all_gather"),
        ("list_in_map", "run.map's function changes 'sizes'"),
        ("table_in_map", "run.map's function changes 'self.sizes'"),
        ("scaled_rate", "comes from the number of ranks"),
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
        ("cached_augmentation", "nproc=1", "has cached a random one"),
        ("loss_by_rank", "nproc=2", "gives one micro-batch different results on different ranks"),
        ("map_by_rank", "nproc=2", "gives one item different results on different ranks"),
        ("score_by_rank", "nproc=2", "The ranks logged different values of 'score'"),
        ("data_out_of_sight", "workers=2", "in a worker and in its rank"),
    ],
)
def test_a_comparison_stops_the_run(programs, name, layout, cause):
    assert cause in programs.stop_message(f"scattered.{name}", layout)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("edited_data", "workers=2"),
        ("edited_global", "workers=2"),
        ("stray_batch_norm", "nproc=3"),
        ("unseeded_loss", "nproc=2"),
        ("unseeded_stream", "nproc=2"),
        ("stream_unseeded_later", "nproc=2"),
    ],
)
def test_the_result_is_that_of_one_rank_without_workers(programs, name, layout):
    programs.train(f"scattered.{name}", into="straight")
    programs.train(f"scattered.{name}", layout)
    assert programs.result() == programs.result("straight")


def test_a_streams_collate_function_may_keep_state(programs):
    programs.train("scattered.generator_in_a_streams_collate", into="straight")
    programs.preempt("scattered.generator_in_a_streams_collate", "nproc=2")
    programs.toolkit("resume", "run", "nproc=3")
    assert programs.result() == programs.result("straight")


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
