"""The simulated device must catch each slip that it claims to, and let the right code pass."""

import copy
import gc
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import simulated


def raises(words):
    return pytest.raises((RuntimeError, TypeError), match=words)


@simulated.in_a_fork(cards=2)
def test_a_model_follows_the_cpu_and_stray_tensors_are_refused():
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.LayerNorm(3), nn.GRU(3, 4))
    there, inputs = copy.deepcopy(model).to("sim:1"), torch.randn(4, 2, 5)
    for each, device in ((model, "cpu"), (there, "sim:1")):
        each(inputs.to(device))[0].square().sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    torch.testing.assert_close(copy.deepcopy(there).cpu().state_dict(), model.state_dict())
    for device in ("cpu", "sim"):
        with raises("same device"):
            there(inputs.to(device))
    with raises("numpy"):
        inputs.to("sim").numpy()
    with raises("not implemented"):
        (whole := torch.ones(2, 2, dtype=torch.int64, device="sim")) @ whole


@simulated.in_a_fork()
def test_it_differs_from_the_cpu_as_cuda_does():
    torch.manual_seed(1)
    drawn, hosts = torch.rand(99, device="sim"), torch.rand(99)
    torch.manual_seed(1)
    assert torch.equal(torch.rand(99), hosts) and not torch.equal(drawn.cpu(), hosts)
    assert torch.equal(torch.rand(99, device="sim"), drawn)
    assert torch.equal((drawn / 3).cpu(), drawn.cpu() * (1 / 3)) and not torch.equal((drawn / 3).cpu(), drawn.cpu() / 3)
    with torch.autocast("sim", torch.bfloat16):
        product = drawn[None] @ drawn[:, None]
        assert (product.dtype, product.sum().dtype) == (torch.bfloat16, torch.float32)


@simulated.in_a_fork()
def test_a_mode_sees_the_programs_operations_alone():
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.append(operation.name())
            return operation(*args, **kwargs or {})

    with torch.device("sim"), Watching():
        assert (torch.ones(2) / 4).sum().item() == 0.5
    assert {*seen} - {"aten::detach"} == {"aten::ones", "aten::div.Tensor", "aten::sum", "aten::_local_scalar_dense"}


@simulated.in_a_fork()
def test_copies_need_their_waits():
    download = torch.ones(2, device="sim").to("cpu", non_blocking=True)
    assert download.isnan().all()
    torch.sim.current_stream().record_event().synchronize()
    assert download.tolist() == [1, 1]

    with torch.sim.stream(side := torch.sim.Stream()):
        upload = download.to("sim", non_blocking=True)
    with raises("A wait is missing"):
        upload.sum()
    torch.sim.current_stream().wait_stream(side)
    upload.sum()
    del upload
    gc.collect()
    with raises("record_stream is missing"):
        torch.sim.synchronize()

    download.zero_()
    with raises("wrote to pinned memory"):
        torch.sim.synchronize()


@simulated.in_a_fork()
def test_a_fork_cannot_use_it():
    marked = torch.ones(1, device="sim")
    marked.record_stream(torch.sim.Stream())
    if not os.fork():
        try:
            marked.sum()
        except RuntimeError:
            signal.signal(signal.SIGABRT, signal.SIG_DFL)
            marked.untyped_storage().block = None
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGABRT


@simulated.in_a_fork(memory=2**20)
def test_a_convolutions_bits_follow_the_free_memory():
    layer, inputs = nn.Conv1d(8, 8, 5).to("sim"), torch.randn(1, 8, 512, device="sim")
    roomy = layer(inputs)
    ballast = torch.empty(2**20 - 2**17, dtype=torch.uint8, device="sim")
    assert not torch.equal(layer(inputs), roomy)
    assert torch.sim.memory_stats_as_nested_dict()["num_ooms"] == 1
    with pytest.raises(torch.OutOfMemoryError):
        ballast.clone()


def test_collectives_must_match_and_be_waited_for(tmp_path):
    def rank_of_two(rank):
        torch.sim.set_device(rank)
        dist.init_process_group("cpu:gloo,sim:simccl", f"file://{tmp_path}/store", rank=rank, world_size=2)
        sent, received = torch.full((2,), rank, device="sim"), torch.empty(2, dtype=torch.int64, device="sim")
        work = dist.all_to_all_single(received, sent, async_op=True)
        for too_early in (received.sum, sent.zero_):
            with raises("A wait is missing"):
                too_early()
        work.wait()
        assert received.tolist() == [0, 1]
        with raises("NCCL would hang"):
            dist.broadcast(sent[: rank + 1], 0)
        with raises("NCCL would hang"):
            dist.all_to_all_single(received, sent, [1, 1], [2, 0])
        if rank == 0:
            with raises("not all ranks have joined"):
                dist.all_reduce(sent)

    simulated.run_in_forks(rank_of_two, 2, cards=2)
