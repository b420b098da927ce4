"""Stop a run that has gone on after its GPU's memory ran out.

If a convolution's workspace does not fit, torch takes cuDNN's next algorithm without a word, and keeps it for that
shape. It rounds differently, so the bits would follow the free memory, and with it the ranks and the sharding.
"""

from typing import Any

from toolkit.core.context import Context
from toolkit.core.device import failed_allocations
from toolkit.core.plugins import Plugin
from toolkit.errors import ToolkitError
from toolkit.record.metrics import Row


class MemoryCheck(Plugin):
    """It looks before anything enters the record, so a resume goes on from sound bits."""

    def __init__(self, context: Context) -> None:
        self._context = context
        if failed_allocations(context.world.device) is None:
            raise ToolkitError(
                "The GPU's allocator does not count failed allocations, after which cuDNN gives other bits. Remove "
                "'backend:' from PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF, or set determinism.kernels=false."
            )

    def set_up_ended(self) -> None:
        self._look()

    def logged(self, given: dict[str, Any], values: Row) -> None:
        if self._context.step is None:  # such a row is written at once
            self._look()

    def step_ended(self, row: Row, left_early: bool) -> None:
        self._look()

    def saving(self) -> None:
        self._look()

    def finished(self, result: object) -> None:
        self._look()

    def _look(self) -> None:
        world, step = self._context.world, self._context.step
        if failed_allocations(world.device):
            raise ToolkitError(
                f"Rank {world.rank} ran out of GPU memory {'outside the loop' if step is None else f'in step {step}'}, "
                "and went on. A convolution then takes another algorithm, so the bits would depend on the free "
                "memory. Nothing computed since has been kept. Free the card of other programs, or use "
                "backend=fsdp or a smaller micro_batch_size. To go on regardless, set determinism.kernels=false, "
                "which lowers the guarantee to recorded."
            )
