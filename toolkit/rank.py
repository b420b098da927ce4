"""A rank's life: join the others, run the experiment, and tell the launcher how that ended."""

import errno
import faulthandler
import os
import signal
import sys
import traceback
from bdb import BdbQuit
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from toolkit.arithmetic.determinism import set_switches
from toolkit.arithmetic.kernels.refusals import explain_refusal
from toolkit.checks.plugins import checks_for
from toolkit.config.missing import missing_key
from toolkit.config.secrets.hiding import reveal
from toolkit.core.breakpoints import pass_over_breakpoints, way_to_debug
from toolkit.core.checkpoint.state import RunState
from toolkit.core.context import Context
from toolkit.core.device import library_versions
from toolkit.core.hazards import remove_hazards
from toolkit.core.hydra_config import set_hydra_config
from toolkit.core.own_code import from_the_experiment
from toolkit.core.run import Run
from toolkit.core.source_import import import_from_copies, load_entry
from toolkit.core.stopping import Interrupted
from toolkit.errors import ToolkitError
from toolkit.launcher import cores
from toolkit.parallel.backends import backend_of
from toolkit.parallel.joining import join_world, slow_exchange
from toolkit.protocol.events import EXIT_INTERRUPTED, IN_RANK, STACK_SIGNAL, Events
from toolkit.protocol.job import JOB_FILE, Job
from toolkit.record.provenance.libraries import is_users


def main(scratch: str, events: Events) -> None:
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL)
    try:
        _run(Job.read(Path(scratch, JOB_FILE)), Path(scratch), events)
    except Interrupted:
        _exit(EXIT_INTERRUPTED)
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    except BaseException as error:
        events.error(**_describe(error))
        _exit(1)


def _run(job: Job, scratch: Path, events: Events) -> None:
    keys = job.keys
    torch.set_num_threads(keys.threads)
    set_switches(keys.determinism.kernels, keys.determinism.tf32, keys.determinism.cudnn_benchmark)
    world = join_world(job, scratch, backend_of(job).world_type)
    context = Context(job, world, events)
    context.disks.begin()
    if world.rank == 0:
        events.versions(library_versions(world.device))
    if notice := slow_exchange(world):
        context.notify(notice)
    state = RunState(context)
    _mention_too_few_cores(context)
    replaying = _plug_in_replay(context)
    if not job.is_debug_session:  # they would call the loss again, and take what its user types for a slip
        context.plugins.add(checks_for(context, state))
    if not job.keeps_terminal:
        pass_over_breakpoints(context)
    import_from_copies(job.source_copies, job.project, partial(context.plugins.tell, "named_data"))
    # A script that parses its arguments as it is imported must get the same ones as in the launcher.
    sys.argv = [os.fsdecode(reveal(os.fsencode(word))) for word in job.argv] or ["toolkit"]
    os.environ[IN_RANK] = "1"
    if context.removes_hazards:
        remove_hazards(context.unseeded, context.own_seed, world.device)
    events.alive()
    with _arithmetic(keys.arithmetic, world.device), replaying():
        context.streams.seed("import")
        run, entry = Run(context, state), load_entry(keys.entry)
        set_hydra_config(job)
        context.own_seed.enter_streams(world, "the experiment's start")  # those at the top of its module
        run._execute(partial(_call, entry))
    world.leave()


@contextmanager
def _arithmetic(kind: str, device: torch.device) -> Iterator[None]:
    if kind == "native":
        yield
        return
    from toolkit.arithmetic.portable.install import portable_arithmetic
    from toolkit.arithmetic.portable.probe import require_stored_hashes

    with portable_arithmetic(device):
        require_stored_hashes(device)
        yield


def _mention_too_few_cores(context: Context) -> None:
    job, world = context.job, context.world
    if job.device == "cuda" and job.replay is None:
        by_rank = world.gather("the ranks' meeting", cores.Allowance.own())
        by_machine = [[by_rank[rank] for rank in ranks] for ranks in world.machines]
        if notice := cores.shortage(job.keys, world.uses_nccl, by_machine):
            context.notify(notice)


def _plug_in_replay(context: Context) -> Callable[[], AbstractContextManager[None]]:
    if context.job.replay is None:
        return nullcontext
    if context.job.is_debug_session:
        from toolkit.replay.in_rank.debugging import Debugging

        context.plugins.add([debugging := Debugging(context, context.job.replay)])
        return debugging.installed
    from toolkit.replay.in_rank.plugin import Replaying

    context.plugins.add([replaying := Replaying(context.job, context.job.replay, context.world.rank)])
    return replaying.installed


def _call(entry: Callable[[Run], Any], run: Run) -> Any:
    try:
        return entry(run)
    except BdbQuit:
        if run._context.job.keeps_terminal:
            raise
        way = way_to_debug(str(run.dir), run.step)
        raise ToolkitError(f"The experiment started a debugger, but the ranks have no terminal. Use: {way}") from None
    except SystemExit as exit_request:
        if exit_request.code:
            raise ToolkitError(f"The experiment called sys.exit({exit_request.code!r}).") from None
        return None


def _describe(error: BaseException) -> dict[str, str]:
    if isinstance(error, ToolkitError):
        return {"message": str(error), "traceback": ""}
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        advice = "The earlier checkpoints are untouched. Free some space, then resume the run."
        return {"message": f"A file could not be written ({error}). {advice}", "traceback": ""}
    way_out = "set determinism.kernels=false, which lowers the guarantee to recorded"
    if refusal := explain_refusal(error, way_out, is_users):
        return {"message": refusal, "traceback": ""}
    if key := missing_key(error):
        return {"message": _explain_missing(key, error), "traceback": ""}
    frames = from_the_experiment(error.__traceback__)
    return {
        "message": traceback.format_exception_only(error)[-1].strip().splitlines()[0],
        "traceback": "".join(traceback.format_exception(type(error), error, frames)),
    }


def _explain_missing(key: str, error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    reader = [each for each in frames if not {"omegaconf", "hydra"} & {*Path(each.filename).parts}][-1]
    return (
        f"'{key}' has no value, and {reader.filename}:{reader.lineno} reads it. Replace its ??? in the config, "
        f"pass {key}=VALUE, or have your code set it first."
    )


def _exit(code: int) -> NoReturn:
    """At once: an orderly shutdown would wait for ranks and workers that may never answer."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
