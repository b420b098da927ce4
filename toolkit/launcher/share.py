"""A run's share of this machine, for runs that train side by side."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from toolkit.errors import ToolkitError
from toolkit.record.provenance import hardware


@dataclass(frozen=True)
class Share:
    # How many cores `nproc=auto` may count on.
    cores: int
    # Indexes into the GPUs that this process sees.
    gpus: tuple[int, ...]

    def environment(self) -> dict[str, str]:
        """Hides the other GPUs from the ranks."""
        if len(self.gpus) == len(hardware.gpus()):
            return {}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [visible.split(",")[index].strip() if visible else str(index) for index in self.gpus]
        return {"CUDA_VISIBLE_DEVICES": ",".join(names)}


_current: ContextVar[Share | None] = ContextVar("share", default=None)


def current_share() -> Share:
    return _current.get() or Share(hardware.usable_cores(), tuple(range(len(hardware.gpus()))))


@contextmanager
def using(share: Share) -> Iterator[None]:
    """The runs that this thread starts in the block are placed within `share`."""
    token = _current.set(share)
    try:
        yield
    finally:
        _current.reset(token)


def divide(jobs: int, device: str, share_gpus: bool = False) -> list[Share]:
    """Equal shares, since a `repeatable` run's bits depend on its rank count."""
    whole = current_share()
    cores, gpus = max(1, whole.cores // jobs), whole.gpus
    if device != "cuda":
        return [Share(cores, gpus)] * jobs
    if each := len(gpus) // jobs:
        return [Share(cores, gpus[job * each : (job + 1) * each]) for job in range(jobs)]
    if not share_gpus:
        raise ToolkitError(
            f"{jobs} runs side by side need as many GPUs, and {len(gpus)} can be seen. "
            "Run fewer at once, or pass share_gpus=true to put several on one card."
        )
    return [Share(cores, (gpus[job % len(gpus)],)) for job in range(jobs)]
