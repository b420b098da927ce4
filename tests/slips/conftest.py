import shutil
from pathlib import Path

import pytest

from harness import refused, rows, show, toolkit


class Programs:
    def __init__(self, folder):
        self.folder = shutil.copytree(Path(__file__).with_name("project"), folder / "project")

    def toolkit(self, *arguments, **options):
        return toolkit(*arguments, cwd=self.folder, **options)

    def refused(self, *arguments, **options):
        return refused(*arguments, cwd=self.folder, **options)

    def train(self, entry, *overrides, into="run", **options):
        self.toolkit("train", "base.yaml", f"entry={entry}", f"run_dir={into}", *overrides, **options)
        return self.folder / into

    def preempt(self, entry, *overrides):
        return self.train(entry, *overrides, env={"PREEMPT": "5"}, code=75)

    def stop_message(self, entry, *overrides):
        return self.refused("train", "base.yaml", f"entry={entry}", "run_dir=run", *overrides)

    def marked_line(self, entry):
        """How a message quotes the line that has the comment `slip: NAME`."""
        module, name = entry.split(".")
        lines = (self.folder / f"{module}.py").read_text().splitlines()
        (number,) = [number for number, line in enumerate(lines, 1) if f"slip: {name}" in line]
        return f"{module}.py:{number}: "

    def result(self, name="run"):
        summary = show(self.folder / name)
        assert (summary["status"], summary["guarantee"]) == ("finished", "exact")
        return summary["digest"], rows(self.folder / name)[-1]["score"]


@pytest.fixture
def programs(tmp_path):
    return Programs(tmp_path)
