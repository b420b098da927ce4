"""A step is lean, and its exchange gives the bits of one process."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from harness import long, toolkit


@pytest.fixture
def result_of(tmp_path):
    project = shutil.copytree(Path(__file__).with_name("project"), tmp_path / "project")

    def result_of(entry, *overrides):
        toolkit("train", "base.yaml", f"entry={entry}", f"run_dir={tmp_path / 'run'}", *overrides, cwd=project)
        path = tmp_path / "run" / "result.json"
        return json.loads(path.read_text()) if path.exists() else None

    return result_of


def test_a_step_has_fewer_kernels_than_a_hand_written_one_and_two_reads(result_of):
    """ResNet-50's 53 BatchNorm layers, eight micro-batches, three metrics and clipping."""
    found = result_of("counted.main", "nproc=1", "+layers=53")
    assert found["counts"]["kernels"] <= 0.85 * found["by_hand"]
    assert found["counts"]["reads"] == 2


@pytest.mark.parametrize("precision", [long("fp32"), "fp16"])
def test_ranks_meet_twice_and_read_nothing_before_the_exchange(result_of, precision):
    found = result_of(
        "counted.main", "nproc=2", "+layers=3", "+weighted=true", "+network=true", f"precision={precision}"
    )
    events = found["events"]
    # The broadcasts are the buffers', before the update and after it. So small a gradient takes one hop.
    assert Counter(events) == {"gathers": 2, "reads": 2, "broadcast": 2, "send": 1, "recv": 1}
    assert events.index("send") < events.index("reads")


def test_buckets_leave_within_the_backward_pass_and_change_no_bit(result_of):
    early, in_all = zip(*result_of("summed.main", "nproc=3"), strict=True)
    assert early[0] == 0  # the first pass is only observed
    assert min(early[1:5]) > 0
    assert in_all[3] == 2 * in_all[2] == 2 * in_all[4]  # sent again once, when a gradient came late


def test_results_outlive_the_memory_that_they_came_in(result_of):
    assert result_of("habits.reused_outputs", "nproc=1") == [1.5, 0, 1, 2, 3]


def test_ddps_gradients_outlive_it_too(result_of):
    assert result_of("habits.reused_gradients", "nproc=1", "backend=ddp") == [-3.5]


def test_mapped_tensors_arrive_whole_and_in_memory_of_their_own(result_of):
    assert result_of("habits.mapped_tensors", "nproc=2") == "checked"


def test_a_cache_that_a_check_of_the_loader_filled_stays_out_of_checkpoints(result_of, tmp_path):
    result_of("habits.cache_under_workers", "nproc=1")
    (variables,) = tmp_path.glob("run/checkpoints/*/loop-variables.json")
    assert [each["graph"]["values"] for each in json.loads(variables.read_text())["carried"]] == [[]]
