"""Start an unmodified script as ranks."""

import json
import os
import signal
import socket
from pathlib import Path

from toolkit.config.secrets.hiding import reveal
from toolkit.launcher.cluster.environment import LOOPBACK
from toolkit.protocol.events import Events
from toolkit.protocol.job import JOB_FILE, Job


def script_environment(seed: int, nproc: int | None, notes: Path) -> dict[str, str]:
    """The script's processes append to `notes`."""
    paths = [str(Path(__file__).with_name("site")), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {
        "TOOLKIT_SCRIPT": json.dumps({"seed": seed, "notes": str(notes)}),
        # For the script alone: the process that forks its ranks needs no seeding.
        "TOOLKIT_SCRIPT_PYTHONPATH": os.pathsep.join(paths),
    }
    if nproc is None:
        return variables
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
    if job.config["nproc"] is None:  # a script that finds RANK takes itself to be distributed
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del environment[name]
    command = [reveal(os.fsencode(word)) for word in job.argv]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a shell's pipes count on it
    os.execvpe(command[0], command, environment)
