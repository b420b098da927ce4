"""Arguments that several commands share."""

import argparse
from collections.abc import Callable
from typing import TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
RUN = "a run's folder, archive or URL, or under ./runs the start of its id or 'latest'"


def add_command(
    commands: Commands, name: str, handler: Callable[[argparse.Namespace], int], job: str, more: str = ""
) -> argparse.ArgumentParser:
    """These texts, and those of its arguments, are also the manual's reference."""
    description = f"{job[0].upper()}{job[1:]}. {more}".strip()
    parser = commands.add_parser(name, help=job, description=description, allow_abbrev=False)
    parser.set_defaults(handler=handler, command=name)
    return parser


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=RUN)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="overrides, in Hydra's grammar")


def add_experiment(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "experiment", metavar="EXP", help="a config in ./cfgs or else a built-in one, or a YAML or JSON file"
    )
    add_overrides(parser)
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep: one run for each of key=a,b,c")
    parser.add_argument("--resume", action="store_true", help="go on with this experiment's newest run under ./runs")
