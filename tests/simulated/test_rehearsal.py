"""The collectives that a world makes as it is joined."""

import pytest
import torch
import torch.distributed as dist

from toolkit import ToolkitError
from toolkit.core.device import take_card
from toolkit.parallel.rehearsal import rehearse
from toolkit.parallel.world import World

import simulated


def test_it_gathers_into_one_tensor_and_names_a_collective_that_fails(tmp_path):
    def rank_of_two(rank):
        from simulated import collectives

        dist.init_process_group("cpu:gloo,sim:simccl", f"file://{tmp_path}/store", rank=rank, world_size=2)
        world = World(rank, 2, take_card(rank), uses_nccl=True, hub=None)
        ballast = torch.empty(2**22 - 2**12, dtype=torch.uint8, device="sim")
        with pytest.raises(ToolkitError, match=r"first broadcast between 2 ranks failed .*out of memory.*NCCL_DEBUG"):
            rehearse(world, with_sums=True)
        del ballast
        torch.sim.empty_cache()
        rehearse(world, with_sums=True)
        assert "allgather" not in collectives.calls
        world.all_gather = lambda whole, shard: whole.zero_()
        with pytest.raises(ToolkitError, match=r"first all_gather .*wrong bytes"):
            rehearse(world, with_sums=False)

    simulated.run_in_forks(rank_of_two, 2, cards=2, memory=2**22)
