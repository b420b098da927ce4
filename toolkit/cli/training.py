"""The commands that start ranks: train, resume, eval and predict."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit.cli.arguments import Commands, add_command, add_experiment, add_overrides, add_run
from toolkit.errors import ToolkitError

if TYPE_CHECKING:
    from toolkit.commands.sweep import Point
    from toolkit.launcher.supervisor import Outcome


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "train", _train, "train an experiment")
    add_experiment(parser)
    parser.add_argument(
        "--debug", action="store_true", help="run 3 steps in one process and a new folder; breakpoint() works"
    )
    parser.add_argument("--image", help="train this folder's project in that Docker image")

    parser = add_command(commands, "resume", _resume, "go on from a run's newest sound checkpoint")
    add_run(parser)
    add_overrides(parser)
    parser.add_argument(
        "--allow-changes", action="store_true", help="accept other config, data, libraries or hardware (recorded)"
    )
    parser.add_argument(
        "--edited-source", action="store_true", help="run the working files, not the record's copy (recorded)"
    )

    for name, job in (("eval", "evaluate a checkpoint"), ("predict", "write a checkpoint's predictions")):
        parser = add_command(commands, name, _evaluate, job)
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
    points = expand(options.experiment, options.overrides) if options.multirun else []
    experiment = points[0].experiment if points else compose(options.experiment, options.overrides)
    if options.image is not None:
        from toolkit.launcher.container.run import train_in_image

        if points and (run_dir := experiment.config["run_dir"]):
            experiment.config["run_dir"] = str(Path(run_dir).parent)  # all of the sweep's runs are to be written
        flags = [f"--{flag}" for flag in ("debug", "resume", "multirun") if getattr(options, flag)]
        return train_in_image(options.image, experiment, [*flags, options.experiment, *options.overrides])
    if points:
        return _sweep(points)
    return exit_code(train(experiment, debug=options.debug, continue_twin=options.resume).outcome)


def _sweep(points: list["Point"]) -> int:
    from toolkit.commands.rank_zero import is_rank_zero
    from toolkit.commands.sweep import results_table, run_sweep

    def say(text: str) -> None:
        if is_rank_zero():
            print(text, flush=True)

    results, codes = [], []
    for point, ended in run_sweep(points, say):
        results.append((point, ended))
        codes.append(exit_code(ended.outcome))
    table = results_table(results)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    say("\n".join(["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]))
    return max(codes)


def _resume(options: argparse.Namespace) -> int:
    from toolkit.commands.resume import resume
    from toolkit.record.find import find_run

    ended = resume(find_run(options.run), options.overrides, options.allow_changes, options.edited_source)
    return exit_code(ended.outcome)


def _evaluate(options: argparse.Namespace) -> int:
    from toolkit.commands.evaluate import evaluate
    from toolkit.record.find import find_run

    ended = evaluate(
        find_run(options.run), options.command, options.checkpoint, options.overrides, options.edited_source
    )
    return exit_code(ended.outcome)
