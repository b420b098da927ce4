"""Runs the function that `program` names, and dies as it logs in the step that KILL_AT names."""

import os
import signal
import time
from importlib import import_module


def main(run):
    log, (module, function) = run.log, run.config.program.split(".")

    def log_or_die(*values, **named):
        if os.environ.get("KILL_AT") == str(run.step) and run.is_main:
            while any(run.dir.glob("checkpoints/.partial-*")) or not any(run.dir.glob("checkpoints/step-*")):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        log(*values, **named)

    run.log = log_or_die
    return getattr(import_module(module), function)(run)
