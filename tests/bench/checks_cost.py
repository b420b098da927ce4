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
    from toolkit.checks.inputs.watch import DataWatch
    from toolkit.checks.side_effects import SideEffects
    from toolkit.checks.whole_batch import BufferChanges
    from toolkit.core.checkpoint.state import RunState
    from toolkit.core.data.indexed import IndexedLoader
    from toolkit.core.loop import Clock
    from toolkit.core.update.learner import Learner
    from toolkit.core.update.micro_batches import MicroBatches
    from toolkit.core.variables.carried import Variables
    from toolkit.experiments import mipnerf_dyn

    parts = {
        "fingerprint": [(RunState, "fingerprint")],
        "variables": [(RunState, "check"), (Variables, "capture"), (Variables, "digests")],
        "side effects": [(SideEffects, "begin"), (SideEffects, "end"), (MicroBatches, "check")],
        "buffers and loader": [(BufferChanges, "note"), (BufferChanges, "check"), (IndexedLoader, "_load_again")],
        "inputs": [(DataWatch, "record")],
        "step": [(Learner, "update"), (IndexedLoader, "_load"), (Clock, "_end_step")],
    }
    seconds = Counter()

    def timing(name, method):
        @functools.wraps(method)
        def timed(*arguments, **options):
            began, in_the_loop = time.thread_time(), run._context.step
            result = method(*arguments, **options)
            seconds[name] += time.thread_time() - began if in_the_loop else 0
            return result

        return timed

    for name, methods in parts.items():
        for kind, method in methods:
            setattr(kind, method, timing(name, getattr(kind, method)))
    mipnerf_dyn.main(run)
    return seconds


def measure(scratch, ranks):
    """Each check's part of the steps' CPU time in rank 0, over the default 1,000 steps."""
    folder = Path(scratch, f"checks-{ranks}")
    settings = ["entry=checks_cost.timed_run", f"nproc={ranks}", f"run_dir={folder}", "evaluation.animation_frames=1"]
    subprocess.run(
        [sys.executable, "-m", "toolkit", "train", "mipnerf_dyn", *settings], cwd=HERE, capture_output=True, check=True
    )
    seconds = json.loads((folder / "result.json").read_text())
    step = seconds.pop("step")
    return {name: each / step for name, each in seconds.items()} | {"all": sum(seconds.values()) / step}
