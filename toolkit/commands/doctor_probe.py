"""The experiment that `toolkit doctor` launches: its ranks add up their numbers on the devices that a run would use."""

from importlib import import_module
from typing import Any

from toolkit.errors import ToolkitError

# Long enough to leave the libraries' paths for small messages.
_LENGTH = 2**20


def main(run: Any) -> None:
    # Here and not above, since only a rank may import torch.
    torch: Any = import_module("torch")
    numbers = torch.full((_LENGTH,), run.rank + 1.0, device=run.device)
    torch.distributed.all_reduce(numbers)
    expected = run.world_size * (run.world_size + 1) / 2
    if not numbers.eq(expected).all():
        raise ToolkitError(f"Rank {run.rank} got a wrong sum from all_reduce.")
