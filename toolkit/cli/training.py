"""The commands that start ranks: train, resume, branch, eval and predict."""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit.cli.arguments import Commands, add_command, add_experiment, add_overrides, add_run
from toolkit.config.paths import names_a_store
from toolkit.errors import ToolkitError

if TYPE_CHECKING:
    from toolkit.commands.sweep import Point
    from toolkit.launcher.supervisor import Outcome


def add_commands(commands: Commands) -> None:
    more = "If run_dir already holds the same experiment, that run is resumed."
    parser = add_command(commands, "train", _train, "train an experiment", more)
    add_experiment(parser)
    parser.add_argument(
        "--debug", action="store_true", help="run 3 steps in one process and a new folder; breakpoint() works"
    )
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="train N of a sweep's runs side by side")
    parser.add_argument("--image", help="train this folder's project in that Docker image")

    more = "You may change operational keys, such as nproc, and raise steps or epochs."
    parser = add_command(commands, "resume", _resume, "go on from a run's newest sound checkpoint", more)
    add_run(parser)
    add_overrides(parser)
    parser.add_argument(
        "--allow-changes",
        action="store_true",
        help="accept other config, data, libraries or hardware, and give up the guarantee",
    )
    parser.add_argument(
        "--edited-source",
        action="store_true",
        help="run the working files, not the record's copy, and give up the guarantee",
    )
    parser.add_argument(
        "--debug", action="store_true", help="go on in one process, where breakpoint() works, and change nothing"
    )
    parser.add_argument("--step", type=int, metavar="N", help="with --debug: open the debugger as step N begins")
    parser.add_argument(
        "--unprotected", action="store_true", help="replay steps even where the kernel cannot protect your files"
    )

    parser = add_command(commands, "branch", _branch, "start a new run from a run's checkpoint, with other settings")
    add_run(parser)
    add_overrides(parser)
    parser.add_argument("--step", default="last", metavar="N", help="a checkpoint's step, best, or last (default)")
    parser.add_argument("--edited-source", action="store_true", help="run the working files, not the record's copy")

    more = "It runs the code after the loop, with any overrides, and writes to a new folder in the run's output/."
    for name, job in (("eval", "evaluate a checkpoint"), ("predict", "write a checkpoint's predictions")):
        parser = add_command(commands, name, _evaluate, job, more)
        add_run(parser)
        add_overrides(parser)
        parser.add_argument("--checkpoint", default="best", metavar="WHICH", help="best (default), last, or a step")
        parser.add_argument("--edited-source", action="store_true", help="run the working files, not the record's copy")


def exit_code(outcome: "Outcome") -> int:
    """Also shows why a job failed."""
    from toolkit.protocol.events import EXIT_INTERRUPTED
    from toolkit.record.folder import FINISHED, INTERRUPTED

    if outcome.report:
        print(f"error: {outcome.report}", file=sys.stderr)
    return {FINISHED: 0, INTERRUPTED: EXIT_INTERRUPTED}.get(outcome.status, 2 if outcome.bad_input else 1)


def _train(options: argparse.Namespace) -> int:
    from toolkit.commands.sweep import expand
    from toolkit.commands.train import train
    from toolkit.config.compose import compose

    if options.multirun and options.debug:
        raise ToolkitError("--debug runs one config. Leave out -m, and give each key one value.")
    if options.jobs < 1:
        raise ToolkitError(f"--jobs is {options.jobs}, but must be a whole number from 1 up.")
    if options.jobs > 1 and not options.multirun:
        raise ToolkitError("--jobs runs a sweep side by side, so it needs -m. For one run on more ranks, set nproc.")
    points = expand(options.experiment, options.overrides) if options.multirun else []
    experiment = points[0].experiment if points else compose(options.experiment, options.overrides)
    if options.image is not None:
        from toolkit.launcher.container.run import train_in_image

        if points and (run_dir := experiment.keys.run_dir) and not names_a_store(run_dir):
            experiment.config["run_dir"] = str(Path(run_dir).parent)  # all of the sweep's runs are to be written
        if isinstance(parent := experiment.keys.init_from, str):  # its folder is to be mounted
            experiment.config["init_from"] = [parent, parent.rpartition("@")[0]]
        flags = [f"--{flag}" for flag in ("debug", "resume", "multirun") if getattr(options, flag)]
        flags += [f"--jobs={options.jobs}"] if options.jobs > 1 else []
        return train_in_image(options.image, experiment, [*flags, options.experiment, *options.overrides])
    if points:
        return _sweep(points, options.jobs)
    return exit_code(train(experiment, debug=options.debug, continue_twin=options.resume).outcome)


def _sweep(points: list["Point"], jobs: int) -> int:
    from tqdm import tqdm

    from toolkit.commands.rank_zero import is_rank_zero
    from toolkit.commands.sweep import run_sweep, title_of
    from toolkit.commands.sweep_table import results_table
    from toolkit.protocol.events import EXIT_INTERRUPTED

    def say(text: str) -> None:
        if is_rank_zero():
            with tqdm.external_write_mode():  # one write, above the runs' progress bars
                print(f"{text}\n", end="", flush=True)

    ends, codes = {}, []
    for index, ended in run_sweep(points, say, jobs):
        ends[index] = ended
        if jobs > 1:
            say(f"{title_of(points, index)}: {ended.outcome.status}")
        codes.append(exit_code(ended.outcome))
    say("\n".join(["", *results_table([(points[index], ends[index]) for index in sorted(ends)])]))
    # A stop between two runs interrupts neither, but the sweep is still to be resumed.
    return max(codes) if len(ends) == len(points) else max(codes, default=0) or EXIT_INTERRUPTED


def _resume(options: argparse.Namespace) -> int:
    from toolkit.commands.resume import resume
    from toolkit.record.find import find_run

    if options.debug:
        return _debug(options)
    if options.step is not None:
        raise ToolkitError(
            "--step goes with --debug. To train on from an earlier checkpoint: toolkit branch RUN --step N"
        )
    folder = find_run(options.run)
    ended = resume(folder, options.overrides, options.allow_changes, options.edited_source, options.unprotected)
    return exit_code(ended.outcome)


def _debug(options: argparse.Namespace) -> int:
    from toolkit.record.find import find_run
    from toolkit.replay.debugging import debug
    from toolkit.replay.replayer import Request

    if options.step is not None and options.step < 1:
        raise ToolkitError(f"--step is {options.step}, but steps count from 1.")
    request = Request(options.overrides, edited_source=options.edited_source, unprotected=options.unprotected)
    return exit_code(debug(find_run(options.run), request, options.step, partial(print, flush=True)))


def _branch(options: argparse.Namespace) -> int:
    from toolkit.commands.branch import branch
    from toolkit.record.find import find_run

    return exit_code(branch(find_run(options.run), options.step, options.overrides, options.edited_source).outcome)


def _evaluate(options: argparse.Namespace) -> int:
    from toolkit.commands.evaluate import evaluate
    from toolkit.record.find import find_run

    ended = evaluate(
        find_run(options.run), options.command, options.checkpoint, options.overrides, options.edited_source
    )
    return exit_code(ended.outcome)
