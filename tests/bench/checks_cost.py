"""The share of `mipnerf_dyn`'s loop that goes to the run's checks.

Two runs differ by more than that share from noise alone, so the checks are timed inside one run.
"""

import functools
import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from starting import HERE


def timed_run(run):
    from toolkit.core.checkpoint.state import RunState
    from toolkit.core.data.loader import Loader
    from toolkit.core.loop import Loop
    from toolkit.core.plugins import Hooks, Plugins
    from toolkit.core.update.buffers import Buffers
    from toolkit.core.update.learner import Learner
    from toolkit.core.variables.carried import Variables
    from toolkit.core.variables.snapshot import Snapshot
    from toolkit.experiments import mipnerf_dyn

    parts = {
        "fingerprint": [(RunState, "fingerprint")],
        "variables": [(RunState, "refuse_what_cannot_be_saved"), (Variables, "capture")],
        "plug-ins": [
            (Plugins, "tell"),
            (Plugins, "start"),
            (Hooks, "resume"),
            (Snapshot, "__init__"),
            (Buffers, "adopt"),
        ],
        "step": [(Learner, "update"), (Loader, "__next__"), (Loop, "_end_step")],
    }
    under_way = set()
    seconds = Counter()

    def timing(name, method):
        @functools.wraps(method)
        def timed(*arguments, **options):
            # A check's time counts once, under the outermost one.
            if not run._context.step or (name != "step" and under_way - {"step"}):
                return method(*arguments, **options)
            began = time.thread_time()
            under_way.add(name)
            result = method(*arguments, **options)
            under_way.remove(name)
            seconds[name] += time.thread_time() - began
            return result

        return timed

    for name, methods in parts.items():
        for kind, method in methods:
            setattr(kind, method, timing(name, getattr(kind, method)))
    mipnerf_dyn.main(run)
    return seconds


def measure(scratch, ranks):
    """Each check's part of the steps' CPU time in rank 0, over the default run."""
    folder = Path(scratch, f"checks-{ranks}")
    settings = ["entry=checks_cost.timed_run", f"nproc={ranks}", f"run_dir={folder}", "evaluation.animation_frames=1"]
    subprocess.run(
        [sys.executable, "-m", "toolkit", "train", "mipnerf_dyn", *settings], cwd=HERE, capture_output=True, check=True
    )
    seconds = json.loads((folder / "result.json").read_text())
    step = seconds.pop("step")
    return {name: each / step for name, each in seconds.items()} | {"all": sum(seconds.values()) / step}
