"""Loader workers and NCCL pass tensors through /dev/shm. When it is full, they die of a bare bus error."""

import shutil

_FOLDER = "/dev/shm"
_MEGABYTE = 2**20
# Docker's default is 64 MiB.
_ENOUGH = 512 * _MEGABYTE


def free_bytes() -> int:
    try:
        return shutil.disk_usage(_FOLDER).free
    except OSError:
        return 0


def shortage() -> str | None:
    """What to tell a user whose machine has too little."""
    free = free_bytes()
    if free >= _ENOUGH:
        return None
    return (
        f"{_FOLDER} has {free // _MEGABYTE} MiB free, and below {_ENOUGH // _MEGABYTE} MiB loader workers and NCCL "
        "may die of a bus error. Start the container with --shm-size=16g (SHM_SIZE for compose), or clear the folder."
    )
