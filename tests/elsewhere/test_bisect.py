"""`verify --edited-source` tells `git bisect run` which commits are good, which are bad and which to skip."""

import shutil
import subprocess

import pytest

from harness import TOOLKIT, show, toolkit

QUICK = ["--edited-source", "nproc=1", "--from", "start", "--steps", "1"]
HARMLESS, BROKEN, HARMFUL = ("average", "mean_so_far"), ("def main(run)", "def main(run"), ("2**-7", "2**-6")


def edit(folder, old, new):
    file = folder / "mover.py"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture
def clone(programs, tmp_path):
    """The run was trained in another folder, which stays as it is."""
    return shutil.copytree(programs, tmp_path / "clone")


def test_the_exit_code_tells_other_bits_from_what_cannot_be_tested(copy_of, clone):
    run = copy_of()
    edit(clone, *HARMFUL)
    assert "That passes, so they are." in toolkit("verify", run, *QUICK, cwd=clone, code=1).stdout
    edit(clone, *BROKEN)
    assert "SyntaxError" in toolkit("verify", run, *QUICK, cwd=clone, code=125).stdout
    assert "is not a run" in toolkit("verify", "nowhere", *QUICK, cwd=clone, code=125).stderr
    assert show(run)["guarantee"] == "exact"


@pytest.mark.long
def test_edits_are_not_blamed_for_what_the_recorded_source_does_too(copy_of, clone):
    run = copy_of()
    edit(clone, *HARMLESS)
    said = toolkit("verify", run, *QUICK, cwd=clone, env={"DRIFT": "formula"}, code=125).stdout
    assert "the edits cannot be tested here" in said
    assert show(run)["guarantee"] == "exact"


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_bisect_finds_the_commit_that_changed_a_bit(clone):
    def git(*words):
        command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *words]
        done = subprocess.run(command, cwd=clone, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    git("init")
    git("add", "mover.py", "mover.yaml")
    git("commit", "-m", "first")
    toolkit("train", "mover.yaml", "run_dir=runs/a", cwd=clone)
    # The first commit that bisect tries is the broken one, in the middle.
    mended, comments = ("(run:", "(run):"), [("A small", "One small"), ("One small", "A tiny")]
    for number, change in enumerate([HARMLESS, comments[0], BROKEN, mended, HARMFUL, comments[1]]):
        edit(clone, *change)
        git("commit", "-am", f"change {number}")
    git("bisect", "start", "HEAD", "HEAD~6")
    git("bisect", "run", *TOOLKIT, "verify", "runs/a", "--edited-source", "nproc=1")
    assert git("log", "-1", "--format=%s", "refs/bisect/bad") == "change 4\n"
    assert all(f"git bisect {verdict} " in git("bisect", "log") for verdict in ("skip", "good", "bad"))
    assert show(clone / "runs/a")["guarantee"] == "exact"
