"""The ranks that one launcher started talk over Unix sockets and share memory. Both are far quicker than gloo's TCP."""

import contextlib
import marshal
import mmap
import os
import socket
import time
from multiprocessing.connection import Connection
from pathlib import Path

from toolkit.system.linux import memory_file


class Hub:
    """A star around rank 0. Its socket lies in the launcher's private folder, so no other user can reach it."""

    def __init__(self, scratch: Path, rank: int, size: int) -> None:
        self._rank = rank
        folder = os.open(scratch, os.O_RDONLY)
        address = f"/proc/self/fd/{folder}/hub"  # a socket's path may have only 107 bytes
        self._sockets = _accept(address, size) if rank == 0 else [_connect(address, rank)]
        os.close(folder)
        self._links = [Connection(os.dup(each.fileno())) for each in self._sockets]

    def gather(self, message: bytes) -> list[bytes]:
        if self._rank:
            self._links[0].send_bytes(message)
            everyone: list[bytes] = marshal.loads(self._links[0].recv_bytes())
            return everyone
        everyone = [message, *(link.recv_bytes() for link in self._links)]
        for link in self._links:
            link.send_bytes(marshal.dumps(everyone))
        return everyone

    def barrier(self) -> None:
        if self._rank:
            self._sockets[0].sendall(b"b")
        for each in self._sockets:
            if not each.recv(1):
                raise EOFError
        for each in [] if self._rank else self._sockets:
            each.sendall(b"b")

    def shared_zeros(self, size: int) -> mmap.mmap:
        """Memory that every rank sees. It takes none of /dev/shm, and goes when the last rank lets go of it."""
        if self._rank:
            descriptor = socket.recv_fds(self._sockets[0], 1, 1)[1][0]
        else:
            descriptor = memory_file("toolkit-gradients")
            os.ftruncate(descriptor, size)
            for each in self._sockets:
                socket.send_fds(each, [b"m"], [descriptor])
        try:
            return mmap.mmap(descriptor, size)
        finally:
            os.close(descriptor)


def _accept(address: str, size: int) -> list[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(size)
        sockets = [listener.accept()[0] for _ in range(size - 1)]
    return sorted(sockets, key=lambda each: each.recv(2, socket.MSG_WAITALL))


def _connect(address: str, rank: int) -> socket.socket:
    link = socket.socket(socket.AF_UNIX)
    while True:
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            link.connect(address)
            link.sendall(rank.to_bytes(2))
            return link
        time.sleep(0.002)
