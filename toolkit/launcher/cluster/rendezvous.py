"""The launchers of a world that another tool started, one for each rank. They talk through torch's key-value store."""

import fcntl
import json
import secrets
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

from toolkit.errors import ToolkitError, abbreviate
from toolkit.launcher.cluster.environment import LOOPBACK, RankInfo
from toolkit.launcher.waiting import waiting

JOIN_SECONDS = 900
_GET_INTERFACE_ADDRESS = 0x8915  # Linux's SIOCGIFADDR


class RendezvousLost(ToolkitError):
    def __init__(self) -> None:
        super().__init__("The connection to rank 0's machine was lost. Once that is back, resume the run.")


class Rendezvous:
    def __init__(self, info: RankInfo) -> None:
        self.info, self.rank, self.size = info, info.rank, info.size
        self._round = 0
        self.prefix = ""
        with waiting(
            f"Rank {info.rank} of {info.size} is waiting for the other ranks at {info.store_host}:{info.port}",
            "Every rank must run the same command. To train alone, unset RANK and SLURM_STEP_NUM_TASKS.",
        ):
            self._store = _open_store(info)
            self.prefix = self._agree_on_prefix()
            self.network_settings = self._choose_interfaces()

    def next_topic(self) -> str:
        """A name that is new, and the same on every launcher, since all of them ask in the same order."""
        self._round += 1
        return f"/{self._round}"

    def put(self, key: str, value: Any) -> None:
        with _reaching_store():
            self._store.set(self.prefix + key, json.dumps(value))

    def peek(self, key: str) -> Any:
        """None while nothing is there."""
        with _reaching_store():
            return json.loads(self._store.get(self.prefix + key)) if self._store.check([self.prefix + key]) else None

    def add(self, key: str, amount: int) -> int:
        with _reaching_store():
            return int(self._store.add(self.prefix + key, amount))

    def wait_for(self, key: str) -> Any:
        """What rank 0 will put there. The ranks share one log, so only the next one says that it waits."""
        with waiting("The other ranks are waiting for rank 0") if self.rank == 1 else nullcontext():
            while (value := self.peek(key)) is None:
                time.sleep(0.02)
        return value

    def collect(self, topic: str, seconds: float) -> dict[int, Any]:
        """What each launcher has put under `topic` and its rank, as far as that arrives in time."""
        deadline, found = time.monotonic() + seconds, {}
        for rank in range(self.size):
            if (value := self.peek(f"{topic}/{rank}")) is None:
                with waiting(f"Rank 0 is waiting for rank {rank}") if self.rank == 0 else nullcontext():
                    while (value := self.peek(f"{topic}/{rank}")) is None and time.monotonic() < deadline:
                        time.sleep(0.02)
            if value is not None:
                found[rank] = value
        return found

    def collect_all(self, topic: str) -> list[Any]:
        found = self.collect(topic, JOIN_SECONDS)
        if absent := [str(rank) for rank in range(self.size) if rank not in found]:
            raise ToolkitError(
                f"Ranks {abbreviate(absent)} of {self.size} did not join within {JOIN_SECONDS} seconds. "
                "Look at their output, and run the same command on every rank."
            )
        return list(found.values())

    def _choose_interfaces(self) -> dict[str, str]:
        """gloo listens wherever the host's name points, which is often an address that no other machine reaches."""
        if self.info.one_node:
            return {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        # On rank 0's own machine its name may lead to loopback, so there the way to another machine decides.
        own = _address_toward(self.info.host)
        self.put(f"/address/{self.rank}", own)
        addresses = [each for each in self.collect_all("/address") if each and not each.startswith("127.")]
        interface = _interface_with(own if own in addresses or not addresses else _address_toward(addresses[0]))
        return {"GLOO_SOCKET_IFNAME": interface} if interface else {}

    def _agree_on_prefix(self) -> str:
        """torchrun's store outlives a restart. Only an answer to a fresh token shows that a key is not a stale one."""
        token, rank = secrets.token_hex(8), self.rank
        if rank == 0:
            self.put("toolkit/call", token)
            self.put(f"toolkit/{token}/hello/0", token)
            for answer in self.collect_all(f"toolkit/{token}/hello"):
                self.put(f"toolkit/welcome/{answer}", token)
        deadline = time.monotonic() + JOIN_SECONDS
        while (agreed := self.peek(f"toolkit/welcome/{token}")) is None:
            if time.monotonic() > deadline:
                raise ToolkitError(
                    f"Rank 0 did not gather all ranks within {JOIN_SECONDS} seconds. Look at its output."
                )
            if call := self.peek("toolkit/call"):
                self.put(f"toolkit/{call}/hello/{rank}", token)
            time.sleep(0.05)
        return f"toolkit/{agreed}"


def _open_store(info: RankInfo) -> Any:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    serves = info.rank == 0 and not info.store_is_served
    host = info.store_host
    try:
        # Given a socket of ours, since torch's own listens on every interface.
        listener = socket.create_server((host, info.port)).detach() if serves and host == LOOPBACK else None
        timeout = timedelta(seconds=JOIN_SECONDS)
        return TCPStore(host, info.port, None, serves, timeout, wait_for_workers=False, master_listen_fd=listener)
    except (OSError, RuntimeError) as error:
        raise ToolkitError(
            f"Rank {info.rank} cannot {'listen on' if serves else 'reach'} {host}:{info.port} "
            f"({str(error).splitlines()[0]}). Set MASTER_ADDR to rank 0's machine and MASTER_PORT to a free port."
        ) from None


@contextmanager
def _reaching_store() -> Iterator[None]:
    try:
        yield
    except RuntimeError:
        raise RendezvousLost from None


def _address_toward(host: str) -> str:
    """Empty where there is no IPv4 route."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.connect((host, 9))  # picks a route; sends nothing
        return str(probe.getsockname()[0])
    return ""


def _interface_with(address: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            try:
                answer = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
            except OSError:  # it has no address
                continue
            if socket.inet_ntoa(answer[20:24]) == address:
                return name
    return None
