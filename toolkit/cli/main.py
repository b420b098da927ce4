"""The `toolkit` command's entry point. Each command imports what it needs when it runs, so that all start quickly."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

import toolkit
from toolkit.cli import doctor, packing, proof, records, submit, tracking, training
from toolkit.cli.arguments import Commands
from toolkit.cli.terminal import plain_output
from toolkit.errors import ToolkitError

_EXIT_CODES = (
    "A command exits with 0 if it finished, 1 if it failed or found a difference, 2 if it was refused, and 75 if the "
    "run was interrupted and can be resumed."
)


def make_parser() -> tuple[argparse.ArgumentParser, Commands]:
    parser = argparse.ArgumentParser(prog="toolkit", description=toolkit.__doc__, epilog=_EXIT_CODES)
    parser.add_argument("--version", action="version", version=f"toolkit {toolkit.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for group in (training, proof, packing, submit, records, tracking, doctor):
        group.add_commands(commands)
    return parser, commands


@plain_output()
def main(arguments: Sequence[str] | None = None) -> int:
    parser, commands = make_parser()
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words and words[0].startswith(("--local_rank=", "--local-rank=")):  # the DeepSpeed launcher puts it first
        del words[0]
    # Only a command's own parser can take options between its overrides. What follows `run` is another program's.
    mixes = bool(words) and words[0] in commands.choices and words[0] != "run"
    try:
        options = commands.choices[words[0]].parse_intermixed_args(words[1:]) if mixes else parser.parse_args(words)
        return int(options.handler(options))
    except ToolkitError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"error: {error}. Check the path, its permissions and the free space on its disk.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
