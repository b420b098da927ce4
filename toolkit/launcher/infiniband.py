"""Where NCCL cannot use a machine's InfiniBand, it falls back to TCP without a word."""

from pathlib import Path

from toolkit.system.linux import shared_library

_LIBRARY = "libibverbs.so.1"


def adapters(root: Path = Path("/")) -> list[str]:
    return sorted(path.name for path in root.glob("sys/class/infiniband/*"))


def obstacle(root: Path = Path("/"), library: str = _LIBRARY) -> str | None:
    """What to tell a user whose machine has InfiniBand that this process cannot use."""
    if not adapters(root):
        return None
    consequence = "so NCCL will use TCP between machines, which is much slower"
    if not any(root.glob("dev/infiniband/uverbs*")):
        return f"/dev/infiniband is missing, {consequence}. Give the container that device."
    if not shared_library(library):
        return f"{library} cannot be loaded, {consequence}. Install libibverbs1 and ibverbs-providers."
    return None
