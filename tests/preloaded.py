"""A `Popen` that forks toolkit's processes from a server that has imported torch, which saves most of a launch.

The launcher, the ranks and their workers are real processes with the real code, and children of whoever started them.
Only an interpreter's start and its orderly end are left out. So a command gets a new interpreter after all if its
environment differs from the server's in what Python or torch reads as it starts, or if FRESH_INTERPRETERS is set.
"""

import atexit
import contextlib
import ctypes
import fcntl
import functools
import gc
import inspect
import os
import pickle
import re
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from toolkit.config.files import read_defaults
from toolkit.config.toolkit_keys import ToolkitKeys
from toolkit.launcher.placement import rank_environment
from toolkit.record.provenance import hardware
from toolkit.record.provenance.machine import AFFECTS_BITS
from toolkit.record.provenance.toolkit_code import installed_hash

import simulated
from old_kernel import Without

FRESH = "FRESH_INTERPRETERS"
_PYTHON = [sys.executable, "-P", "-m"]
_MODULES = [
    *("toolkit.commands.sweep", "toolkit.commands.evaluate", "toolkit.replay.proof", "toolkit.cli.main"),
    *("toolkit.rank", "toolkit.trackers.tensorboard", "torch._dynamo", "torch._inductor.config"),
    *("toolkit.replay.image", "toolkit.script.replaying", "toolkit.config.secrets.files", "toolkit.trackers.feed"),
    *("numpy.ctypeslib", "pydantic.dataclasses"),
]
_READ_AT_THE_START = re.compile(r"(PYTHON|ATEN|MKL|OMP|TORCH_(?!EXTENSIONS_DIR)|DS_|LC_|LANG|HOME|XDG|CUDA|LD_).*")
_CHOOSES_KERNELS = re.compile(rf"{AFFECTS_BITS.pattern}|\w+_NUM_THREADS")
_USUAL_ENVIRONMENT = dict(os.environ)
_SERVERS_ENVIRONMENT = rank_environment(ToolkitKeys()) | {"DS_ACCELERATOR": "cpu"}
_ROOM_FOR_A_COMMAND = 2**10
_SET_CHILD_SUBREAPER = 36
_UsualPopen, _one_at_a_time = subprocess.Popen, threading.Lock()


@dataclass
class _Process:
    command: list[str]
    cwd: str
    env: dict[str, str]
    # Each number that the process has open, and the descriptor that it is a copy of.
    descriptors: dict[int, int]
    process_group: int
    preexec_fn: Without | None


class _ForkingPopen(_UsualPopen):
    """Subclasses say what `suits` a fork, and how to `fork` it."""

    def _execute_child(self, *arguments):
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        streams = [given[name] for name in ("p2cread", "c2pwrite", "errwrite")]
        is_plain = isinstance(given["args"], list) and given["uid"] is None and not given["start_new_session"]
        process = is_plain and _Process(
            list(map(str, given["args"])),
            str(Path(given["cwd"] or ".").absolute()),
            {name: os.fspath(value) for name, value in (os.environ if given["env"] is None else given["env"]).items()},
            {number: number if descriptor == -1 else descriptor for number, descriptor in enumerate(streams)}
            | {number: number for number in given["pass_fds"]},
            given["process_group"],
            given["preexec_fn"],
        )
        if not (process and process.command[:3] == _PYTHON and self.suits(process)):
            return super()._execute_child(*arguments)
        self.pid, self._child_created = self.fork(process), True
        if process.process_group == 0:  # the child does so too, but perhaps too late for our first signal
            with contextlib.suppress(ProcessLookupError):
                os.setpgid(self.pid, self.pid)
        pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        return self._close_pipe_fds(*(given[name] for name in pipes))


class Popen(_ForkingPopen):
    """Starts a launcher, or the ranks of a test that is their launcher.

    `preload` names more modules to import, in a server of their own.
    """

    def __init__(self, command, *, preload=(), **options):
        self._preload = tuple(preload)
        super().__init__(command, **options)

    def suits(self, process):
        if process.env.get(FRESH) or hardware.gpus() or not isinstance(process.preexec_fn, Without | None):
            return False
        if process.command[3] == "toolkit":
            return _agree(simulated.without_site(process.env), _USUAL_ENVIRONMENT, _READ_AT_THE_START)
        return _is_a_helper_that_suits(process)

    def fork(self, process):
        prctl = ctypes.CDLL(None).prctl
        with _one_at_a_time:
            server = _server(self._preload)
            # The process is born an orphan, and so becomes our child.
            prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
            try:
                socket.send_fds(server, [pickle.dumps(process)], process.descriptors.values())
                answer = server.recv(32)
            finally:
                prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))
        assert answer, "the fork server has ended"
        return int(answer)


class _LaunchersPopen(_ForkingPopen):
    """Starts the ranks' parent and the mirror to TensorBoard."""

    def suits(self, process):
        # Where runs go side by side, a fork would inherit locks that the other runs' threads hold, such as tempfile's.
        is_beside_others = threading.current_thread() is not threading.main_thread()
        is_a_parent = process.command[3] == "toolkit.launcher.parent"
        return _is_a_helper_that_suits(process) and not (is_a_parent and is_beside_others)

    def fork(self, process):
        # Until the child has handlers of its own, the launcher's would swallow a signal.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if not (pid := os.fork()):
            _become(process)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pid


def _is_a_helper_that_suits(process):
    if process.command[3] == "toolkit.launcher.parent":
        return _agree(process.env, _SERVERS_ENVIRONMENT, _CHOOSES_KERNELS)
    return process.command[3:5] == ["toolkit.trackers.worker", "tensorboard"]


def is_a_server(command):
    return any("preloaded.serve(" in word for word in command)


def _agree(one, other, names):
    return all(one.get(name) == other.get(name) for name in {*one, *other} if names.fullmatch(name))


@functools.cache
def _server(preload):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    code = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import preloaded; sys.path.pop(); "
    code += f"preloaded.serve({[*_MODULES, *preload]})"
    with theirs:
        command = [sys.executable, "-P", "-c", code, " " * _ROOM_FOR_A_COMMAND]
        server = _UsualPopen(command, env=_SERVERS_ENVIRONMENT, stdin=theirs, stdout=subprocess.DEVNULL)
    atexit.register(server.wait)
    atexit.register(ours.shutdown, socket.SHUT_RDWR)
    assert ours.recv(32), "the fork server did not start"
    return ours


def serve(modules):
    gc.disable()
    for module in modules:
        import_module(module)
    _warm_up_hydra()
    read_defaults()
    installed_hash()
    tests = socket.socket(fileno=os.dup(0))
    tests.send(b"ready")
    while (received := socket.recv_fds(tests, 2**20, 253))[0]:
        process = pickle.loads(received[0])
        process.descriptors = dict(zip(process.descriptors, received[1], strict=True))
        if "deepspeed" in " ".join(process.command) and find_spec("deepspeed"):
            _warm_up_deepspeed()
        gc.freeze()  # or each collection in a fork would copy every page
        answer, answering = os.pipe()
        if not os.fork():
            if not (pid := os.fork()):
                gc.enable()
                _become(process)
            os.write(answering, b"%d" % pid)
            os._exit(0)
        os.wait()
        tests.send(os.read(answer, 32))
        for descriptor in (answer, answering, *received[1]):
            os.close(descriptor)
    os._exit(0)


def _warm_up_hydra():
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.core.plugins import Plugins
    from omegaconf.grammar_parser import parse

    Plugins.instance()
    for text in ("${hydra.job.name}/${a.b_c}", "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}", "${oc.env:A_B,null}"):
        parse(text)
    OverridesParser.create().parse_overrides(["run_dir=runs/a-1", "steps=20", "+a.b_c=0.5", "entry=a.b", "a=[true]"])


@functools.cache
def _warm_up_deepspeed():
    """Each rank would spend two seconds on these as its engine starts."""
    import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    assert import_module("deepspeed.ops").__compatible_ops__


def _become(process):
    """What exec does, and then what `python -m` does. It never returns."""
    code = 1
    try:
        _take(process.descriptors)
        _show_as(process.command)
        os.chdir(process.cwd)
        os.environ.clear()
        os.environ.update(process.env)
        subprocess.Popen = _LaunchersPopen if process.command[3] == "toolkit" else _UsualPopen
        if process.command[3] == "toolkit":  # DeepSpeed's warm-up has added setuptools' own packages
            sys.path[:] = [each for each in sys.path if not each.endswith("_vendor")]
        tempfile.tempdir, sys.argv = None, process.command[3:]
        if simulated.CARDS in process.env:
            simulated.install()
        if process.process_group != -1:
            os.setpgid(0, process.process_group)
        if process.preexec_fn:
            process.preexec_fn()
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        runpy.run_module(process.command[3], run_name="__main__")
        code = 0
    except SystemExit as request:
        if isinstance(request.code, int | None):
            code = request.code or 0
        else:
            print(request.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _take(descriptors):
    aside = {number: fcntl.fcntl(each, fcntl.F_DUPFD, max(descriptors) + 1) for number, each in descriptors.items()}
    for number, descriptor in aside.items():
        os.dup2(descriptor, number)
        os.close(descriptor)
    # The others are covered and not closed, since objects that came along still know their numbers.
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in {*map(int, os.listdir("/proc/self/fd"))} - {nothing, *descriptors}:  # noqa: PTH208
        os.dup2(nothing, number, inheritable=False)


def _show_as(command):
    """Write over the server's command line, by which tests tell one process from another."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    ctypes.memmove(start, b"\0".join(map(os.fsencode, command)).ljust(end - start, b"\0"), end - start - 1)
