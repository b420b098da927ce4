"""The `submit` command."""

import argparse
import os
import sys

from toolkit.cli.arguments import Commands, add_command, add_experiment

# Handed to sbatch as they are. Any other goes through --sbatch.
_SBATCH_OPTIONS = (
    *("nodes", "ntasks", "ntasks-per-node", "gpus", "gpus-per-node", "gpus-per-task", "gres"),
    *("cpus-per-task", "mem", "time", "partition", "account", "qos", "constraint"),
)


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "submit", _submit, "send a run or a sweep to Slurm, with its source frozen")
    add_experiment(parser)
    for name in _SBATCH_OPTIONS:
        parser.add_argument(f"--{name}", dest=name, metavar="VALUE", help="as for sbatch")
    parser.add_argument("--sbatch", action="append", default=[], metavar="NAME=VALUE", help="any other sbatch option")
    parser.add_argument(
        "--grace", type=int, default=120, metavar="SECONDS", help="time to save before the limit (default: 120)"
    )
    parser.add_argument("--image", help="run in this image")
    parser.add_argument(
        "--runtime", choices=["pyxis", "apptainer"], default="pyxis", help="what runs the image (default: pyxis)"
    )
    parser.add_argument(
        "--print", action="store_true", help="prepare the run and print its batch script; submit nothing"
    )


def _submit(options: argparse.Namespace) -> int:
    from toolkit.commands.submit import queue, write_batch_script
    from toolkit.commands.sweep import expand, single
    from toolkit.launcher.cluster import slurm

    given = [f"--{name}={value}" for name in _SBATCH_OPTIONS if (value := vars(options)[name]) is not None]
    given += ["--" + option.lstrip("-") for option in options.sbatch]
    request = slurm.Request(given, options.grace, options.image, options.runtime)
    if not options.print:
        slurm.require_sbatch()
    name, overrides = options.experiment, options.overrides
    for point in expand(name, overrides) if options.multirun else [single(name, overrides, options.resume)]:
        folder, script = write_batch_script(point, request, options.multirun or options.resume)
        if script is None:
            print(f"{folder.path} is finished, running or queued; nothing to submit.", file=sys.stderr)
        elif options.print:
            print(os.fsdecode(script.read_bytes()), end="")
            typed = [variable for variable in point.experiment.secrets.values if variable not in os.environ]
            print(f"To submit it{''.join(f', export {each}' for each in typed)}: sbatch {script}", file=sys.stderr)
        else:
            print(f"Submitted job {queue(point, folder, script)} for {folder.path}")
    return 0
