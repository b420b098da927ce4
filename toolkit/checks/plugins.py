"""The checks that a run gets. To add one, subclass `Plugin` in a file of this folder, and list it here."""

from toolkit.checks.batches import BatchLog
from toolkit.checks.between_loops import BetweenLoopsCheck
from toolkit.checks.broadcasts import BroadcastRecord
from toolkit.checks.buffers import BufferCheck
from toolkit.checks.clocks import Clocks
from toolkit.checks.data import DataCheck
from toolkit.checks.inputs.plugin import InputCheck
from toolkit.checks.memory import MemoryCheck
from toolkit.checks.ranks import RankCheck
from toolkit.checks.seam import SeamCheck
from toolkit.checks.side_effects import SideEffectCheck
from toolkit.config.guarantee import RECORDED, guarantee_of
from toolkit.core.checkpoint.state import RunState
from toolkit.core.context import Context
from toolkit.core.device import HOST
from toolkit.core.plugins import Plugin
from toolkit.core.variables.caches import Slots
from toolkit.protocol.job import TRAIN


def checks_for(context: Context, state: RunState) -> list[Plugin]:
    """Call it before the experiment is imported. At each point they are called in this order."""
    job, trains = context.job, context.job.mode == TRAIN
    is_synthetic = job.replay is not None and job.replay.clock_origin is not None
    clocks = Clocks(context.own_code, lambda: context.step is not None, is_synthetic)
    # What losses and mapped functions leave behind, which differs by rank.
    leftovers = Slots()
    ranks = RankCheck(context, state, clocks)
    checks: list[Plugin] = [ranks, BufferCheck(context), DataCheck(context)]
    if context.world.device != HOST and job.keys.determinism.kernels:
        checks.insert(0, MemoryCheck(context))  # the others would blame the program for what it finds
    if context.is_exact:
        checks.append(SideEffectCheck(context, clocks, ranks, leftovers))
    if trains:
        checks.append(InputCheck(context, state))
    batches = BatchLog(context, state) if trains and job.keys.is_portable else None
    if trains and not (job.replay or job.debug) and guarantee_of(job.keys) != RECORDED:
        checks.append(BetweenLoopsCheck(context, state, clocks))
        checks.append(SeamCheck(context, state, clocks, leftovers, batches))
    if batches:  # after the seam, which reads the rows that this drops
        checks.append(batches)
    if trains and context.world.rank == 0:  # last, so that the others have one number on all ranks
        checks.append(BroadcastRecord(context, clocks))
    return checks
