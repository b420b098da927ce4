"""Run the real `toolkit` command, as a user would, and read what it leaves behind."""

import contextlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from toolkit.cli.main import main

import preloaded

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
TOOLKIT = [sys.executable, "-P", "-m", "toolkit"]
# As `env`, for a test of what happens as an interpreter starts or ends.
FRESH = {preloaded.FRESH: "1"}
needs_mount_namespaces = pytest.mark.skipif(
    subprocess.run("unshare -rm true", shell=True, capture_output=True).returncode != 0, reason="needs mount namespaces"
)
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the ../shared folder")


def long(*values):
    """One case of a parametrised test, left to `make test-all`."""
    return pytest.param(*values, marks=pytest.mark.long)


def toolkit(*arguments, cwd, env=None, code=0, timeout=300, input=None, **options):
    """Run the command to its end and check its exit code. `.output` is stdout and stderr together."""
    options = {"stderr": subprocess.PIPE} | ({} if input is None else {"stdin": subprocess.PIPE}) | options
    with started(*arguments, cwd=cwd, env=env, **options) as process:
        stdout, stderr = process.communicate(input, timeout)
    done = subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
    done.output = done.stdout + done.stderr
    assert code in (None, done.returncode), done.output
    return done


def refused(*arguments, cwd, **options):
    """The one message with which the command turns down bad input."""
    done = toolkit(*arguments, cwd=cwd, code=2, **options)
    assert "Traceback" not in done.output
    assert done.stderr.count("error: ") == 1, done.output
    return done.stderr


@contextlib.contextmanager
def started(*arguments, cwd, env=None, **options):
    """The command, running in the background. It is killed, if it still lives, when the block ends."""
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
    command = [*TOOLKIT, *map(str, arguments)]
    process = preloaded.Popen(command, cwd=cwd, env=os.environ | (env or {}), text=True, **options)
    with process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process=None, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None or condition(), process.stdout.read()
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def wait_for_step(run_dir, step, process):
    wait_until(lambda: any(row["step"] >= step for row in rows(run_dir)), process)


def kill_9(process):
    """Kill the launcher alone, and check that all that it started goes with it."""
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    wait_until(lambda: not any(map(is_alive, descendants)), seconds=10)


def is_alive(process):
    """A zombie's other threads may still be ending, and holding its files."""
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False


def show(run_dir):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["show", str(run_dir), "--json"]) == 0
    return json.loads(printed.getvalue())


def rows(run_dir):
    path = Path(run_dir, "metrics.jsonl")
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def files_but_findings(folder):
    """What a replay must leave as it is."""
    return {name: content for name, content in files_of(folder).items() if not name.endswith("verified.jsonl")}


def copy_project(folder):
    return shutil.copytree(
        ROOT / "tests" / "project", folder / "my projét", ignore=shutil.ignore_patterns("__pycache__")
    )


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def copy_as_if_killed(run_dir, copy):
    """A copy of a finished run, as a kill just before its last checkpoint would have left it."""
    shutil.copytree(run_dir, copy)
    shutil.rmtree(max(copy.glob("checkpoints/step-*")))
    edit_json(copy / "manifest.json", lambda manifest: manifest["attempts"][-1].update(status="running"))
    return copy


def code_block(page, containing, language="python"):
    """The one code block of a docs page that contains the given text."""
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (block,) = [each for each in blocks if containing in each]
    return block


def assert_same_run(run_dir, reference):
    assert rows(run_dir) == rows(reference)
    assert show(run_dir)["digest"] == show(reference)["digest"]
    assert (show(run_dir)["status"], show(run_dir)["guarantee"]) == ("finished", "exact")
