"""The S3 server that `with-s3` starts, behind a relay that counts bytes and breaks down on request."""

import contextlib
import functools
import os
import re
import secrets
import socket
import threading
import time
from collections import Counter
from urllib.parse import urlsplit

import pytest

from toolkit.config.paths import Url
from toolkit.store.client import Client, Unreachable
from toolkit.store.head import Head
from toolkit.store.upload import newest_step

HAS_A_SERVER = "S3_PID" in os.environ
needs_s3 = pytest.mark.skipif(not HAS_A_SERVER, reason="needs an S3 server: run it under ../shared/tools/with-s3")
UP, DOWN, HUNG, SLOW, DEAF = "up", "down", "hung", "slow", "deaf"


@functools.cache
def wait_for_the_server():
    """SeaweedFS takes a first write, and then none until it has elected itself its leader."""
    client, deadline, in_a_row = Client(Url("s3://runs")), time.monotonic() + 120, 0
    while in_a_row < 8:
        try:
            client.put(f"ready-{secrets.token_hex(4)}", b"ready")
            time.sleep(0.5)
            in_a_row += 1
        except Unreachable:
            assert time.monotonic() < deadline
            in_a_row = 0


def new_url():
    wait_for_the_server()
    return Url(f"s3://runs/{secrets.token_hex(4)}/my expérience")


def listing_of(url):
    head, _ = Head.read(Client(url)) or (Head(), None)
    return head.read_listing(Client(url))


def stored_step(url):
    return newest_step(listing_of(url)) or 0


class Relay:
    """DOWN drops connections, HUNG holds them, SLOW delays each block, and DEAF loses replies to what has arrived."""

    def __init__(self):
        self.state, self.delay, self.sent, self.received = UP, 0.1, 0, 0
        # The blocks that have met each state.
        self.met = Counter()
        # The relay goes DOWN at the first block that this pattern matches.
        self.goes_down_at = None
        server = urlsplit(os.environ["AWS_ENDPOINT_URL"])
        self._server, self._listener = (server.hostname, server.port), socket.create_server(("127.0.0.1", 0))
        self.env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._listener.getsockname()[1]}"}
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.state = DOWN
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(self._server)
                for ends in ((client, server, "sent"), (server, client, "received")):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target, counter):
        with source, contextlib.suppress(OSError):
            while block := source.recv(2**20):
                if self.goes_down_at and re.match(self.goes_down_at, block):
                    self.state = DOWN
                self.met[self.state] += 1
                while self.state == HUNG:
                    time.sleep(0.02)
                if self.state == DOWN or (self.state, counter) == (DEAF, "received"):
                    break
                time.sleep(self.delay * (self.state == SLOW))
                setattr(self, counter, getattr(self, counter) + len(block))
                target.sendall(block)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
