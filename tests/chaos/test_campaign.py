import subprocess
import sys
from pathlib import Path

from harness import needs_mount_namespaces


@needs_mount_namespaces
def test_a_short_campaign():
    command = [sys.executable, Path(__file__).with_name("campaign.py"), "--faults=10", "--seed=1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "one digest, and no process left" in done.stdout
