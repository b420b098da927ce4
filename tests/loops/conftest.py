import shutil
from pathlib import Path

import pytest

from harness import assert_same_run, code_block, refused, show, toolkit


class Loops:
    """The programs of project/, and the recipes of the manual as they are written there."""

    def __init__(self, folder):
        self.folder = shutil.copytree(Path(__file__).with_name("project"), folder / "project")

    def recipe(self, containing):
        (self.folder / "recipe.py").write_text(code_block("docs/guides/recipes.md", containing))
        return "recipe.main"

    def toolkit(self, *arguments, **options):
        return toolkit(*arguments, cwd=self.folder, **options)

    def train(self, program, *overrides, into="run", **options):
        self.toolkit("train", "base.yaml", f"program={program}", f"run_dir={into}", *overrides, **options)
        return self.folder / into

    def refused(self, program, *overrides):
        return refused("train", "base.yaml", f"program={program}", *overrides, cwd=self.folder)

    def through_kills(self, program, steps, *overrides, then=("nproc=3",)):
        """Train on one rank, and on two with a kill in each of `steps` and resumes with `then`. Both must agree."""
        straight = self.train(program, into="straight")
        run = self.train(program, "nproc=2", *overrides, env={"KILL_AT": str(steps[0])}, code=1)
        for step in steps[1:]:
            assert "killed by signal 9" in self.toolkit("resume", run, *then, env={"KILL_AT": str(step)}, code=1).output
        self.toolkit("resume", run, *then)
        assert show(run)["attempts"][-1]["from_step"] > 0
        assert_same_run(run, straight)
        return run


@pytest.fixture
def loops(tmp_path):
    return Loops(tmp_path)
