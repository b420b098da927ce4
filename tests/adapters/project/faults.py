"""KILL=N in the environment kills a run's ranks in step N, and STOP=N asks them to stop."""

import os
import signal


def strike(step):
    for name, number in (("KILL", signal.SIGKILL), ("STOP", signal.SIGTERM)):
        if os.environ.get(name) == str(step):
            os.kill(os.getpid(), number)
