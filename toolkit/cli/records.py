"""The commands that only read records: show, ls, diff and report."""

import argparse
from typing import Any

from toolkit.cli.arguments import RUN, Commands, add_command, add_run
from toolkit.config.paths import typed_path

_STATUSES = ("running", "finished", "interrupted", "failed", "damaged")


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "show", _show, "show a run's status, digest, speed, and best and latest metrics")
    add_run(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    more = (
        "A KEY is a config key, a metric, or a field such as status, step or best. Where a name is both a setting and "
        "a metric, write config.lr or metrics.lr. The main metric sorts by its best value, and others by their latest."
    )
    parser = add_command(commands, "ls", _ls, "list, filter and sort runs", more)
    parser.add_argument("folders", metavar="FOLDER", nargs="*", default=[], help="where to look (default: ./runs)")
    several: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("--status", choices=_STATUSES, help="keep runs with any of these statuses", **several)
    parser.add_argument("--tag", help="keep runs with all of these tags", **several)
    parser.add_argument(
        "--where", metavar="CONDITION", help="with = != < <= > or >=, such as 'val/loss<0.5' or 'name=mip*'", **several
    )
    parser.add_argument("--sort", metavar="KEY", help="a metric or config key, lowest first; or 'best', best first")
    parser.add_argument("--descending", action="store_true", help="highest or newest first")
    parser.add_argument("--limit", type=int, metavar="N", help="the first N when sorted, or else the newest N")
    parser.add_argument("--column", metavar="KEY", help="a config key or metric to show", **several)
    parser.add_argument("--json", action="store_true", help="print one JSON list")

    parser = add_command(commands, "diff", _diff, "show what differs between two runs; exit 1 if their results do")
    parser.add_argument("a", metavar="RUN", help=RUN)
    parser.add_argument("b", metavar="RUN", help=RUN)
    parser.add_argument("--ignore", metavar="PATTERN", help="metrics or written files that may differ", **several)
    parser.add_argument("--all", action="store_true", help="shorten nothing")
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    parser = add_command(commands, "report", _report, "write one self-contained HTML page about some runs")
    parser.add_argument("runs", metavar="RUN", nargs="+", help=RUN)
    parser.add_argument(
        "-o", "--output", type=typed_path, default="report.html", metavar="FILE", help="the page (default: report.html)"
    )
    parser.add_argument("--title", help="the page's heading")
    parser.add_argument("--together", action="store_true", help="rank and chart runs of different experiments as one")
    parser.add_argument("--pictures", type=int, default=12, metavar="N", help="the most for each run (default: 12)")


def _ls(options: argparse.Namespace) -> int:
    from toolkit.cli.listing import print_runs

    print_runs(options)
    return 0


def _diff(options: argparse.Namespace) -> int:
    from toolkit.cli.difference import print_difference

    return int(print_difference(options))


def _report(options: argparse.Namespace) -> int:
    from toolkit.cli.terminal import say
    from toolkit.record.find import find_run
    from toolkit.report.page import write_report

    path = options.output
    write_report([find_run(name) for name in options.runs], path, options.title, options.pictures, options.together)
    say(f"Wrote {path} ({path.stat().st_size / 1000:,.0f} kB)")
    return 0


def _show(options: argparse.Namespace) -> int:
    from toolkit.cli.showing import print_run

    print_run(options)
    return 0
