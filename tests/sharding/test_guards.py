"""What a rank holds under backend=fsdp, and what the backend refuses."""

import json
import re

import pytest
import torch
from torch import nn

from toolkit.parallel.fsdp.blocks import find_parts
from toolkit.parallel.fsdp.requests import Grant, Request, grant
from toolkit.parallel.fsdp.rounds import RunningSum
from toolkit.parallel.tree_sum import fold

from harness import assert_same_run, long, refused, rows, toolkit


def test_no_rank_holds_the_whole_model_and_they_build_it_in_turns(programs):
    command = ("train", "probes.yaml", "entry=probes.residency", "precision=bf16", "run_dir=held")
    held = json.loads(re.search("Held: (.*)", toolkit(*command, cwd=programs).output)[1])
    assert held.keys() == {"set-up", "forward", "backward", "map", "afterwards"}
    assert max(held.values()) <= 8, held  # of 16 weights, each with a gradient and a copy in bf16
    first, second = sorted(json.loads(each.read_text()) for each in (programs / "held/output").glob("built-*"))
    assert first[1] <= second[0]


def test_a_frozen_weight_lasts_until_a_checkpointed_or_offloaded_pass_has_used_it(programs):
    toolkit("train", "probes.yaml", "entry=probes.hooked", "run_dir=hooked", cwd=programs)
    assert [row["is_right"] for row in rows(programs / "hooked")] == [True, True]


def test_what_cannot_be_exact_is_refused_before_the_first_step(programs):
    toolkit("train", "probes.yaml", "entry=probes.refusals", "run_dir=refused", cwd=programs)
    messages = json.loads((programs / "refused/result.json").read_text())
    assert "depends on the others" in messages["normalised"]
    assert "draws no random numbers" in messages["noisy"]
    assert "closure" in messages["closure"]
    assert "is compiled" in messages["compiled"]
    assert "is NoneType" in messages["nothing"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["entry=probes.edit_in_forward"], "A forward pass changes the weights of 'model.1'"),
        long(["entry=probes.late_edit_in_forward"], "A forward pass changes the weights of 'model.1'"),
        long(["entry=probes.edit_in_map"], "A forward pass changes the weights of 'model.1'"),
        (["entry=probes.edit_on_one_rank"], "The ranks' weights differ in 'model.1'"),
        long(["entry=probes.edit_on_one_rank_before_an_update"], "The ranks' weights differ in 'model.1'"),
        pytest.param(["entry=probes.train_small", "fsdp_blocks=[Liner]"], "Linear", marks=pytest.mark.long),
    ],
)
def test_an_edit_is_never_lost_in_silence(programs, overrides, message):
    output = toolkit("train", "probes.yaml", *overrides, cwd=programs, code=2, timeout=60).output
    assert message in output
    assert "Traceback" not in output


@pytest.mark.long
@pytest.mark.parametrize("probe", ["edits_out_of_step", "edit_ahead_of_a_failing_map"])
def test_edits_count_while_the_ranks_are_out_of_step(programs, probe):
    for ranks in (1, 2):
        overrides = (f"entry=probes.{probe}", f"nproc={ranks}", f"run_dir={probe}-{ranks}")
        toolkit("train", "probes.yaml", *overrides, cwd=programs, timeout=60)
    assert_same_run(programs / f"{probe}-2", programs / f"{probe}-1")


@pytest.mark.parametrize("backend", ["fsdp", "exact", long("ddp"), long("deepspeed")])
def test_an_error_in_the_loss_that_one_rank_catches_does_not_hang_the_others(programs, backend):
    overrides = ("entry=probes.catch_on_one_rank", f"backend={backend}", "nproc=3")
    message = refused("train", "probes.yaml", *overrides, cwd=programs, timeout=60)
    assert "caught an error from learner.update (ZeroDivisionError" in message


@pytest.mark.parametrize("kernels", [True, long(False)])  # without them the check of collectives is off
def test_a_rank_that_waits_in_a_barrier_still_sends_its_weights(programs, kernels):
    overrides = ("entry=probes.barrier_while_rank_zero_reads", f"determinism.kernels={kernels}")
    toolkit("train", "probes.yaml", *overrides, cwd=programs, timeout=60)


def test_ranks_that_are_out_of_step_are_granted_the_earliest_need():
    forward = [Request(needed=2, ahead=3), Request(needed=1, ahead=2), Request(gradient_of=4)]
    assert grant(forward) == Grant(blocks=[1, 2], gradient_of=4, finished=0)
    backward = [Request(needed=1, ahead=0, finished=0b1100), Request(needed=2, ahead=1, finished=0b1000)]
    assert grant(backward) == Grant(blocks=[2, 1], gradient_of=None, finished=0b1000)


def test_an_exception_on_one_rank_is_all_that_is_reported(programs):
    output = toolkit("train", "probes.yaml", "entry=probes.fail_on_one_rank", cwd=programs, code=1).output
    assert "ZeroDivisionError" in output
    assert output.count("Traceback") == 1


@pytest.mark.parametrize("count", range(1, 14))
@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_leaves_that_arrive_in_rounds_are_summed_in_the_tree(count, ranks):
    leaves, total = torch.randn(count, 64, generator=torch.Generator().manual_seed(0)), RunningSum(count)
    expected = fold((0, count), (), lambda leaf: leaves[leaf[0]], torch.add)
    for first in range(0, count, ranks):
        total.add({(index, index + 1): leaf for index, leaf in enumerate(leaves[first : first + ranks].clone(), first)})
    assert torch.equal(total.result(), expected)


def test_repeated_blocks_are_found_and_the_config_overrides_them():
    layer = nn.TransformerEncoderLayer(8, 2, 16)
    model = nn.Sequential(nn.Embedding(5, 8), nn.TransformerEncoder(layer, 4, enable_nested_tensor=False))
    names = [part.name for part in find_parts("m", model, None)]
    assert names == ["m.0", *(f"m.1.layers.{number}" for number in range(4))]
    assert "m.1.layers.3.linear1" in [part.name for part in find_parts("m", model, ["Linear"])]


@pytest.mark.long
def test_the_blocks_of_a_hugging_face_model_are_found():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2)
    names = [part.name for part in find_parts("m", LlamaForCausalLM(config), None)]
    assert names == ["m.model.embed_tokens", "m.model.layers.0", "m.model.layers.1", "m.model.norm", "m.lm_head"]
