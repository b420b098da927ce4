"""Run the `toolkit` command in forks of one process that has imported torch already, which saves most of a launch.

The launcher, the ranks and their workers are real processes with the real code. Only the start of a new interpreter
is left out, so `suits` says no to whatever an interpreter or torch reads as it starts.
"""

import functools
import multiprocessing.forkserver
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from unittest import mock

from toolkit.launcher.placement import rank_environment
from toolkit.protocol.events import STOP_SIGNALS
from toolkit.record.provenance import hardware

_PARENT = "toolkit.launcher.parent"
_MODULES = [
    *("toolkit.commands.sweep", "toolkit.commands.evaluate", "toolkit.replay.proof", "toolkit.cli.main"),
    *("toolkit.runtime.rank", "torch._dynamo", "torch._inductor.config", "deepspeed"),
]
_READ_AT_THE_START = re.compile(r"(PYTHON|MKL|OMP|TORCH|DS|HF|LC|LANG|TMPDIR|HOME|PATH|XDG|CUDA).*")


def suits(words, env):
    starts_ranks = words[0] in ("train", "resume", "eval", "predict", "verify", "reproduce")
    is_special = {"--debug", "--image"} & set(words) or any(map(_READ_AT_THE_START.fullmatch, env))
    return starts_ranks and not is_special and not hardware.gpus()


def run(words, cwd, env, timeout):
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        process = _server().Process(target=_command, args=(words, cwd, env, stdout.name, stderr.name))
        process.start()
        process.join(timeout)
        process.kill()
        return subprocess.CompletedProcess(words, process.exitcode, stdout.read(), stderr.read())


@functools.cache
def _server():
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(_MODULES)
    with mock.patch.dict(os.environ, rank_environment({"threads": 1}) | {"DS_ACCELERATOR": "cpu"}):
        multiprocessing.forkserver.ensure_running()
    return server


def _command(words, cwd, env, *outputs):
    from toolkit.cli.main import main

    _become(["toolkit", *words], cwd, env, *(os.open(each, os.O_WRONLY | os.O_APPEND) for each in outputs))
    usual = _Fork.usual = subprocess.Popen
    subprocess.Popen = lambda command, **options: (_Fork if _PARENT in command else usual)(command, **options)
    sys.exit(main(words))


def _become(argv, cwd, env, stdout, stderr):
    sys.argv = argv
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, descriptor in ((1, stdout), (2, stderr)):
        os.dup2(descriptor, number)
    sys.stdout.reconfigure(write_through=True, line_buffering=True)


class _Fork:
    def __init__(self, command, *, cwd, env, stdout, stderr, pass_fds, **_):
        self.pid = os.fork()
        if self.pid:
            os.setpgid(self.pid, self.pid)
            return
        try:
            os.setpgid(0, 0)
            subprocess.Popen = self.usual
            _become(command[command.index(_PARENT) :], cwd, env, stdout, stderr)
            # Covered and not closed, since the launcher's objects still know these numbers.
            nothing = os.open(os.devnull, os.O_RDWR)
            for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {1, 2, *pass_fds}:  # noqa: PTH208
                os.dup2(nothing, descriptor)
            multiprocessing.set_start_method(None, force=True)
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            runpy.run_module(_PARENT, run_name="__main__")
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)

    def wait(self):
        os.waitpid(self.pid, 0)
