"""The order of an optimizer's parameters does not count, and its state keeps its layout in memory."""

from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from toolkit.core.tensors import map_tensors
from toolkit.core.update.optimizers import sort_groups

from harness import assert_same_run, long, refused, rows, show

FSDP, DDP = ["backend=fsdp", "nproc=2"], ["backend=ddp", "nproc=2"]
ZERO = [["backend=deepspeed", f"deepspeed.stage={stage}", "nproc=2"] for stage in range(4)]


def assert_same_bits(folder, reference):
    assert (rows(folder), show(folder)["digest"]) == (rows(reference), show(reference)["digest"])


@pytest.mark.parametrize("layout", [["nproc=2"], long(FSDP), long(DDP), *map(long, ZERO[1:])], ids=" ".join)
def test_a_groups_order_does_not_count(train, layout):
    assert_same_bits(train("weights.groups", *layout, resume=[]), train("weights.groups", "way=in order", *layout))


@pytest.mark.long
@pytest.mark.parametrize("layout", [["nproc=2"], long(FSDP)], ids=" ".join)
def test_nor_does_that_of_a_group_that_the_loop_adds(train, layout):
    assert_same_run(train("weights.late_group", *layout, resume=[]), train("weights.late_group"))


def test_ranks_with_other_groups_are_stopped(programs):
    message = refused("train", "base.yaml", "entry=weights.groups_by_rank", *FSDP, cwd=programs)
    assert "have other parameter groups" in message


def test_sorting_keeps_each_parameter_with_what_belongs_to_it():
    model = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 3))
    named = torch.optim.Adam([*model.named_parameters()][::-1])
    sort_groups(named, model)
    assert [*zip(*map(named.param_groups[0].get, ("param_names", "params")), strict=True)] == [
        *model.named_parameters()
    ]
    with_a_list = torch.optim.SGD([*model.parameters()][::-1])
    with_a_list.shapes = [each.shape for each in with_a_list.param_groups[0]["params"]]
    sort_groups(with_a_list, model)
    assert with_a_list.shapes == [each.shape for each in with_a_list.param_groups[0]["params"]]


@pytest.mark.parametrize(
    ("way", "first", "then"),
    [
        long("fused", [], []),
        ("fused", FSDP, ["backend=exact"]),
        long("own", FSDP, ["backend=exact"]),
        long("own", [], FSDP),
        long("fused", ZERO[0], []),
    ],
)
def test_optimizer_state_comes_back_with_its_strides(train, way, first, then):
    resumed = train("weights.channels_last", f"way={way}", *first, resume=then)
    assert_same_run(resumed, train("weights.channels_last", f"way={way}"))


@pytest.mark.long
@pytest.mark.parametrize("layout", [DDP, *ZERO[2:]], ids=" ".join)
def test_channels_last_resumes_under_the_other_backends(train, layout):
    assert_same_bits(train("weights.channels_last", *layout, resume=[]), train("weights.channels_last", *layout))


@pytest.mark.long
def test_channels_last_is_exact_under_zero_stage_1(train):
    resumed = train("weights.channels_last", *ZERO[1], resume=["nproc=3"])
    assert_same_run(resumed, train("weights.channels_last", *ZERO[1], "nproc=1"))
    assert rows(resumed)[-1]["loss"] == pytest.approx(rows(train("weights.channels_last"))[-1]["loss"], rel=1e-5)


def test_a_micro_batch_may_be_a_packed_sequence(train):
    assert_same_run(train("weights.packed", "nproc=2", "workers=1", resume=["nproc=1"]), train("weights.packed"))


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host():
    moved = map_tensors(lambda each: each.to("meta"), pack_sequence([torch.ones(2), torch.ones(1)]))
    assert (moved.data.is_meta, moved.batch_sizes.tolist()) == (True, [2, 1])


class Span(tuple):
    def __new__(cls, start, length):
        span = super().__new__(cls, (start, start + length))
        span.unit = "frames"
        return span


class Scaled(namedtuple("Scaled", "value")):
    def __new__(cls, value):
        return super().__new__(cls, 10 * value)


class Labelled(list):
    def __init__(self, label, items):
        super().__init__(items)
        self.label = label


def test_sequences_with_constructors_of_their_own_keep_their_type_and_attributes():
    one = torch.ones(1)
    given = [Span(one, 2), Scaled(one), Labelled("cats", [one]), one.sort(), one.shape]
    mapped = map_tensors(torch.neg, given)
    assert [*map(type, mapped)] == [*map(type, given)]
    assert [[*map(int, each)] for each in mapped] == [[-1, -3], [-10], [-1], [-1, 0], [1]]
    assert (mapped[0].unit, mapped[2].label) == ("frames", "cats")
