"""The commands that hand a run over: pack and unpack."""

import argparse
from pathlib import Path

from toolkit.cli.arguments import Commands, add_command, add_run
from toolkit.cli.terminal import say
from toolkit.config.paths import Url, typed_path, typed_place
from toolkit.errors import ToolkitError


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "pack", _pack, "write a run as one archive that names nobody")
    add_run(parser)
    parser.add_argument(
        "-o", "--output", type=typed_path, metavar="FILE", help="a .zip or .tar.gz file (default: ID.zip)"
    )
    parser.add_argument(
        "--checkpoint",
        action="append",
        default=[],
        metavar="WHICH",
        help="best (default), last, all or a step; the last is always packed",
    )
    parser.add_argument("--redact-code", action="store_true", help="replace names in your code and kept values too")
    parser.add_argument("--keep", action="append", default=[], metavar="TEXT", help="a name or address that may stay")

    parser = add_command(commands, "unpack", _unpack, "make a run folder of an archive")
    parser.add_argument(
        "archive", type=typed_place, metavar="FILE", help="a file that toolkit pack wrote, or the URL of a run"
    )
    parser.add_argument("folder", type=typed_path, metavar="DIR", help="a new or empty folder")


def _pack(options: argparse.Namespace) -> int:
    from toolkit.archive.pack import pack
    from toolkit.record.find import find_run

    folder = find_run(options.run)
    target = options.output or Path(f"{folder.read_manifest().id}.zip")
    pack(folder, target, say, options.checkpoint, options.keep, options.redact_code)
    return 0


def _unpack(options: argparse.Namespace) -> int:
    from toolkit.archive.unpack import unpack

    archive, folder = options.archive, options.folder
    if not (isinstance(archive, Url) or archive.is_file()):
        raise ToolkitError(f"'{archive}' is not a file. Give one that toolkit pack wrote.")
    unpack(archive, folder)
    say(f"Unpacked the run into {folder}")
    return 0
