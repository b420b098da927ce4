"""Start an unmodified script as ranks."""

import json
import os
import signal
import socket
from pathlib import Path

from toolkit.config.secrets.hiding import reveal
from toolkit.config.toolkit_keys import ScriptKeys
from toolkit.launcher.cluster.environment import LOOPBACK
from toolkit.protocol.events import Events
from toolkit.protocol.job import JOB_FILE, Job

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def with_own_network(environment: dict[str, str], nproc: int | None) -> dict[str, str]:
    """Loopback suits only the ranks that we start. Any other script may span machines, and the user's choice stands."""
    ours = {name: value for name, value in environment.items() if nproc or not name.endswith("_SOCKET_IFNAME")}
    return ours | {name: value for name, value in os.environ.items() if name.endswith("_SOCKET_IFNAME")}


def script_environment(seed: int, nproc: int | None, notes: Path, copies: Path | None = None) -> dict[str, str]:
    """The script's processes append to `notes`, and keep the inputs that they overwrite in the new folder `copies`."""
    keeping = {"copies": str(copies), "began": copies.stat().st_ctime_ns} if copies else {}
    paths = [str(Path(__file__).with_name("site")), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {
        "TOOLKIT_SCRIPT": json.dumps({"seed": seed, "notes": str(notes), **keeping}),
        # For the script alone: the process that forks its ranks needs no seeding.
        "TOOLKIT_SCRIPT_PYTHONPATH": os.pathsep.join(paths),
    }
    if nproc is None:
        given = {name: os.environ[name] for name in _RANK_VARIABLES if name in os.environ}
        return variables | {"TOOLKIT_SCRIPT_RANK": json.dumps(given)}
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    return variables | {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "GROUP_RANK": "0",
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TOOLKIT_SERVE_STORE": "1",
    }


def become_script(scratch: str, events: Events) -> None:
    job = Job.read(Path(scratch, JOB_FILE))
    environment = {**os.environ, "PYTHONPATH": os.environ["TOOLKIT_SCRIPT_PYTHONPATH"]}
    if ScriptKeys(**job.config).nproc is None:  # a script that finds RANK takes itself to be distributed
        for name in _RANK_VARIABLES:
            del environment[name]
        environment |= json.loads(environment.pop("TOOLKIT_SCRIPT_RANK"))
    command = [reveal(os.fsencode(word)) for word in job.argv]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a shell's pipes count on it
    os.execvpe(command[0], command, environment)
