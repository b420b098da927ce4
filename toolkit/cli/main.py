"""The `toolkit` command's entry point. Each command imports what it needs when it runs, so that all start quickly."""

import argparse
import sys
from collections.abc import Sequence

import toolkit
from toolkit.cli import doctor, records, tracking, training
from toolkit.errors import ToolkitError

EXIT_BAD_INPUT = 2


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="toolkit", description=toolkit.__doc__)
    parser.add_argument("--version", action="version", version=f"toolkit {toolkit.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for group in (training, records, tracking, doctor):
        group.add_commands(commands)
    words = list(sys.argv[1:] if arguments is None else arguments)
    # Only a command's own parser can take options between its overrides.
    known = bool(words) and words[0] in commands.choices
    options = commands.choices[words[0]].parse_intermixed_args(words[1:]) if known else parser.parse_args(words)
    try:
        return int(options.handler(options))
    except ToolkitError as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return 0
    except OSError as error:
        print(f"error: {error}. Check the path, its permissions and the free space on its disk.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
