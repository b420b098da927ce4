"""The commands that run a record again: verify and reproduce. And `run`, which records a script for them."""

import argparse
import math
import os
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from toolkit.cli.arguments import Commands, add_command, add_overrides, add_run
from toolkit.config.paths import typed_place
from toolkit.errors import ToolkitError

# `git bisect run` skips a commit for this code, and would take any other failure for a bad commit.
EXIT_UNTESTABLE = 125
_say = partial(print, flush=True)


def add_commands(commands: Commands) -> None:
    more = "You may override operational keys and data.root."
    verify = add_command(commands, "verify", _verify, "check a run's files and replay a short window of it", more)
    reproduce = add_command(commands, "reproduce", _replay, "rerun a whole run, comparing each step", more)
    for parser in (verify, reproduce):
        add_run(parser)
        add_overrides(parser)
        parser.add_argument("--no-image", action="store_true", help="replay here, though the run was made in an image")
        parser.add_argument(
            "--unprotected", action="store_true", help="replay even where the kernel cannot protect your files"
        )
        parser.add_argument(
            "--ignore",
            action="append",
            default=[],
            metavar="PATTERN",
            help="what may differ: logged values, a script's files and their entries, or under --tolerance a tensor's "
            "full name",
        )
    verify.add_argument(
        "--from",
        dest="after",
        metavar="STEP",
        help="a checkpoint's step, start or last (default: before a resume, or near the end)",
    )
    verify.add_argument("--steps", type=_positive, metavar="N", help="the window's length")
    verify.add_argument(
        "--locate", action="store_true", help="find the cause: lost state, ranks, workers or an operation"
    )
    verify.add_argument(
        "--edited-source",
        action="store_true",
        help="replay with your working files; exit with 125 if they cannot be tested",
    )
    verify.add_argument(
        "--tolerance",
        type=_tolerance,
        metavar="X",
        help="on another machine: pass if short windows stay within this relative difference, such as 1e-3",
    )
    reproduce.add_argument(
        "--run-dir", type=typed_place, metavar="DIR", help="the new run's folder (default: under ./runs)"
    )
    reproduce.add_argument("--rebuild", action="store_true", help="rerun in a new environment with the run's packages")

    parser = add_command(commands, "run", _run, "record and seed an unmodified script", "Its exit code is passed on.")
    parser.usage = "toolkit run [--run-dir DIR] [--seed N] [--nproc N] [--source-limit-mb MB] -- COMMAND ..."
    parser.add_argument(
        "--run-dir", type=typed_place, metavar="DIR", help="the record's folder (default: under ./runs)"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="the seed (default: 0)")
    parser.add_argument("--nproc", type=int, metavar="N", help="start N ranks, with torchrun's variables")
    parser.add_argument(
        "--source-limit-mb", type=float, default=50, metavar="MB", help="the most source to copy (default: 50)"
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 1 up")
    return int(text)


def _tolerance(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (tolerance := float(text)) < math.inf:
            return abs(tolerance)
    raise argparse.ArgumentTypeError(
        f"'{text}' is not a relative difference. Give a finite number from 0 up, with a point and no percent sign, "
        "such as 0.01 for 1 percent, or 1e-4"
    )


def _verify(options: argparse.Namespace) -> int:
    try:
        if options.locate and options.tolerance is not None:
            raise ToolkitError("--locate looks for the first bit that differs, so it takes no --tolerance. Drop one.")
        return _replay(options)
    except (ToolkitError, OSError) as error:
        if not options.edited_source or isinstance(error, BrokenPipeError):
            raise
        print(f"error: {error}", file=sys.stderr)
        return EXIT_UNTESTABLE


def _replay(options: argparse.Namespace) -> int:
    from toolkit.record.find import find_run
    from toolkit.record.folder import RunFolder
    from toolkit.replay import proof
    from toolkit.replay.image import replay_in_image
    from toolkit.replay.replayer import Request
    from toolkit.script.replaying import replay_script

    verifies = options.command == "verify"
    if not verifies and options.rebuild:
        _reproduce_rebuilt(options)
    original = find_run(options.run)
    if (
        not options.no_image
        and (code := replay_in_image(original, sys.argv[1:], getattr(options, "run_dir", None), _say)) is not None
    ):
        return code
    edited_source, tolerance = (options.edited_source, options.tolerance) if verifies else (False, None)
    request = Request(options.overrides, options.ignore, edited_source, options.unprotected, tolerance)
    if not original.read_keys().is_script:
        if not verifies:
            return not proof.reproduce(original, request, _say, options.run_dir)
        outcome = proof.verify(original, request, _say, options.after, options.steps, options.locate)
        return _exit_code(outcome, edited_source)
    if options.overrides or tolerance is not None or (verifies and (options.locate or options.after or options.steps)):
        raise ToolkitError(
            f"{original.path} is a recorded script, which is run again whole and as it was. Pass only --ignore or "
            "--edited-source."
        )
    with tempfile.TemporaryDirectory(prefix="toolkit-verify-") as scratch:
        folder = RunFolder(Path(scratch)) if verifies else proof.new_folder_for_copy(original, options.run_dir)
        return _exit_code(replay_script(original, folder, request, _say, keeps_files=not verifies), edited_source)


def _exit_code(outcome: str, edited_source: bool) -> int:
    from toolkit.record.findings import BEYOND, DIFFERENT, EQUAL, WITHIN

    if outcome in (EQUAL, WITHIN):
        return 0
    return EXIT_UNTESTABLE if edited_source and outcome not in (DIFFERENT, BEYOND) else 1


def _reproduce_rebuilt(options: argparse.Namespace) -> NoReturn:
    """The rebuilt toolkit takes this process's place, so that it gets the signals and gives the exit code."""
    from toolkit.archive.rebuild import rebuild
    from toolkit.record.find import delete_unpacked, find_run, known_as

    original = find_run(options.run)
    if original.url:
        raise ToolkitError(f"--rebuild needs a local run. Fetch it first: toolkit unpack {original.url} DIR")
    environment = rebuild(original, _say)
    words = [os.path.join(os.curdir, known_as(original)), *options.overrides, "--no-image"]  # noqa: PTH118 (a path must not begin with a dash)
    words += [f"--ignore={each}" for each in options.ignore] + [f"--run-dir={options.run_dir}"] * bool(options.run_dir)
    words += ["--unprotected"] * options.unprotected
    delete_unpacked()
    command = [environment.python, "-P", "-m", "toolkit", "reproduce", *words]
    os.execve(environment.python, command, environment.variables())


def _run(options: argparse.Namespace) -> int:
    from toolkit.cli.training import exit_code
    from toolkit.script.recording import record_script

    command = options.words[options.words[:1] == ["--"] :]
    outcome = record_script(command, options.seed, options.nproc, options.run_dir, options.source_limit_mb).outcome
    code = exit_code(outcome)
    return outcome.exit_code or code
