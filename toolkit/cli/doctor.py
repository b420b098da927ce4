"""The command that checks the machine."""

import argparse
import json
from dataclasses import asdict

from toolkit.cli.arguments import Commands, add_command


def add_commands(commands: Commands) -> None:
    more = (
        "It looks at the driver, the GPUs, shared memory, InfiniBand, the disk, Docker and the libraries, and trains "
        "briefly on real ranks. It exits with 1 if a check fails. A note is about something that runs can do without."
    )
    parser = add_command(commands, "doctor", _doctor, "check that this machine can train", more)
    parser.add_argument("--require-gpu", action="store_true", help="fail unless torch can use a GPU")
    parser.add_argument("--json", action="store_true", help="print one JSON list")


def _doctor(options: argparse.Namespace) -> int:
    from toolkit.commands.doctor import FAIL, examine

    findings = []
    for finding in examine(options.require_gpu):
        findings.append(finding)
        if not options.json:
            print(f"{finding.status:4}  {finding.check:13}  {finding.text}", flush=True)
    if options.json:
        print(json.dumps([asdict(finding) for finding in findings], indent=2))
    return int(any(finding.status == FAIL for finding in findings))
