import subprocess
import sys
from pathlib import Path

import pytest

from harness import long, needs_mount_namespaces


@needs_mount_namespaces
@pytest.mark.parametrize(
    ("faults", "starts"), [(4, []), long(10, []), long(10, ["--fresh-interpreters"])], ids=["few", "forked", "fresh"]
)
def test_a_short_campaign(faults, starts):
    command = [
        sys.executable,
        Path(__file__).with_name("campaign.py"),
        f"--faults={faults}",
        "--seed=1",
        "--steps=120",
        *starts,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "one digest, and no process left" in done.stdout
