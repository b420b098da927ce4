"""Start a contender's ranks, and give them turns."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Listener
from pathlib import Path

import psutil

from toolkit.config.toolkit_keys import ToolkitKeys
from toolkit.launcher.placement import rank_environment
from toolkit.system.linux import adopt_orphans

HERE = Path(__file__).parent
TOOLS = ("ddp", "accelerate", "lightning")
# Beside those: a plain loop over the whole batch; the micro-batches and the optimizer with nothing else, not even an
# exchange; and toolkit with the exchange that GPUs use, in place of shared memory.
PEERS = (*TOOLS, "one_piece", "floor", "over_gloo")
OURS = ("toolkit", "over_gloo", "our_fsdp", "portable", "native", "saving", "stored")
# Our checks watch each of a process's first 24 steps, which a real run soon leaves behind.
OUR_FIRST_STEPS = 24
_DEFAULTS = {"workers": 0, "address": None, "scale": 1, "size": "cpu", "clock": "wall", "program": "contenders.py"}


@contextlib.contextmanager
def contender(tool, workload, ranks, scratch, folder=None, steps=10**9, **options):
    """Yields its processes. Every tool gets our ranks' environment: one thread each, and the same malloc settings."""
    if workload == "mipnerf_dyn":
        from toolkit.experiments.mipnerf_dyn.spheres import ensure_scene

        ensure_scene(Path(scratch, "scene"))
    own = Path(tempfile.mkdtemp(dir=scratch))
    task = {"tool": tool, "workload": workload, "ranks": ranks, "steps": steps} | _DEFAULTS | options
    task |= {
        "scratch": str(scratch),
        "folder": str(folder or own / "run"),
        "store": str(own / "store"),
    }
    world = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    seats = [{}] if tool in OURS else [world | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(ranks)]
    command = [sys.executable, task["program"], json.dumps(task)]
    if tool not in OURS and task.get("restarts"):
        torchrun = ["--standalone", f"--nproc-per-node={ranks}", f"--max-restarts={task['restarts']}"]
        # With torchrun's own store, restarted ranks would look for each other at their old addresses.
        seats = [{"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}]
        command[1:1] = ["-m", "torch.distributed.run", *torchrun]
    environment = rank_environment(ToolkitKeys()) | ({} if tool in OURS else {"MALLOC_MMAP_MAX_": "0"})
    with (own / "log").open("w") as log:
        processes = [
            subprocess.Popen(command, cwd=HERE, env=environment | seat, stdout=log, stderr=log) for seat in seats
        ]
    try:
        yield processes
    except BaseException:
        print((own / "log").read_text()[-3000:], file=sys.stderr)
        raise
    finally:
        for process in processes:
            children = psutil.Process(process.pid).children() if process.poll() is None else []
            process.kill()
            for child in children:  # torchrun's ranks would outlive it
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            process.wait()


def cpu_seconds(*command, cwd, python_path=""):
    """Of the command and all that it starts, with the processes that outlive their parents."""
    code = "import sys, starting; starting.wait_for_all(sys.argv[1:])"
    env = os.environ | {"PYTHONPATH": str(HERE), "BENCH_PYTHONPATH": str(python_path)}
    done = subprocess.run([sys.executable, "-c", code, *command], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return float(done.stdout)


def wait_for_all(command):
    adopt_orphans()
    env = os.environ | {"PYTHONPATH": os.environ["BENCH_PYTHONPATH"]}
    subprocess.run(command, env=env, stdout=sys.stderr, check=True)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    print(os.times().children_user + os.times().children_system)


def train(*arguments, **options):
    with contender(*arguments, **options) as processes:
        assert [process.wait() for process in processes] == [0] * len(processes)


class Player:
    """A contender that stands before a step, and takes steps when told to."""

    def __init__(self, links):
        self.links = links
        self.memory = max(link.recv()[1] for link in links)

    def seconds_a_step(self, steps):
        for link in self.links:
            link.send(steps)
        seconds, memories = zip(*(link.recv() for link in self.links), strict=True)
        self.memory = max(memories)
        return max(seconds) / steps


@contextlib.contextmanager
def players(tools, workload, ranks, scratch, **options):
    """One for each tool. They start side by side."""
    with contextlib.ExitStack() as stack:
        listeners, processes = {}, []
        for tool in tools:
            address = str(Path(scratch, f"turns-{os.getpid()}-{time.monotonic_ns()}"))
            listener = listeners[tool] = stack.enter_context(Listener(address, backlog=ranks))
            listener._listener._socket.settimeout(1)
            processes += stack.enter_context(contender(tool, workload, ranks, scratch, address=address, **options))
        yield {
            tool: Player([_accept(listener, processes) for _ in range(ranks)]) for tool, listener in listeners.items()
        }


def _accept(listener, processes):
    while all(each.poll() is None for each in processes):
        with contextlib.suppress(TimeoutError):
            return listener.accept()
    raise RuntimeError("A contender ended before its first step")


@contextlib.contextmanager
def player(tool, *arguments, **options):
    with players([tool], *arguments, **options) as started:
        yield started[tool]
