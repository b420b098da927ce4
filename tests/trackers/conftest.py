import select
import socket
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="module")
def silent_server():
    """A loopback port that takes connections and never answers, and the variables that send all traffic to it."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        names = ("WANDB_BASE_URL", "HTTPS_PROXY", "HTTP_PROXY", "https_proxy", "http_proxy")
        env = dict.fromkeys(names, url) | {"NO_PROXY": "", "no_proxy": ""}
        yield SimpleNamespace(env=env, was_called=lambda: bool(select.select([server], [], [], 0)[0]))
