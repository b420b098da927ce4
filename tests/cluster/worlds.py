"""Worlds of ranks that a test starts, by hand or through Slurm."""

import os
import socket
from pathlib import Path

import pytest

# Tests submit jobs, so no other cluster will do.
needs_slurm = pytest.mark.skipif(
    "SLURM_CONF" not in os.environ or "ClusterName=test\n" not in Path(os.environ["SLURM_CONF"]).read_text(),
    reason="needs a Slurm cluster named test, in SLURM_CONF",
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def as_rank(rank, port, size=2):
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    return {name: str(number) for name, number in numbers.items()} | {"MASTER_ADDR": "127.0.0.1"}
