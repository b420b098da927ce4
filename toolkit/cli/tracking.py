"""The command that brings a run's trackers up to date."""

import argparse

from toolkit.cli.arguments import Commands, add_command, add_run


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "mirror", _mirror, "send TensorBoard and W&B what they lack of an ended run")
    add_run(parser)
    parser.add_argument("--wandb", choices=("online", "offline", "disabled"), help="in place of the run's wandb.mode")


def _mirror(options: argparse.Namespace) -> int:
    from toolkit.cli.terminal import say
    from toolkit.record.find import find_run, known_as
    from toolkit.trackers.catch_up import catch_up

    folder = find_run(options.run)
    if not catch_up(folder, options.wandb):
        return 1
    say(f"The mirrors of {known_as(folder)} are up to date.")
    return 0
