"""The record keeps what verify and reproduce find, and a run claims only what is known."""

import json
import os
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from toolkit import open_run
from toolkit.record.findings import Finding, append_finding, read_findings, standing_of
from toolkit.record.folder import RunFolder

from harness import assert_same_run, edit_json, files_of, show, started, toolkit, wait_for_step

PROGRAM = """\
import os
import time

import torch


def main(run):
    learner = run.learner("model", torch.nn.Linear(1, 1), lambda params: torch.optim.SGD(params, 0.01))
    data = run.loader(torch.arange(4.0)[:, None] * int(open("scale.txt").read()), 4, 2)
    total = 0
    for step in run.steps(run.config.steps):
        assert "CRASH" not in os.environ
        total += step
        factor = int(os.environ.get("FACTOR", 1)) * (int(os.environ["WORLD_SIZE"]) if step == run.config.odd else 1)
        run.log(learner.update(lambda model, x: factor * (model(x) - x).square().mean(), next(data)), total=total)
        while step == 3 and os.path.exists(os.environ.get("WAIT_WHILE", "")):
            time.sleep(0.05)
    run.log(visitor=os.environ.get("VISITOR", "none"))
"""
QUICK = ["nproc=1", "--from", "start", "--steps", "1"]


def write_project(folder):
    (folder / "line.py").write_text(PROGRAM)
    (folder / "scale.txt").write_text("1")
    (folder / "line.yaml").write_text("entry: line.main\ndevice: cpu\nsteps: 4\nodd: 0\ntensorboard: false\nnproc: 1\n")


@pytest.fixture
def run(tmp_path):
    write_project(tmp_path)
    toolkit("train", "line.yaml", "run_dir=runs/a", "checkpoint.every=3", cwd=tmp_path)
    return tmp_path / "runs/a"


def outcomes(run):
    return [each["outcome"] for each in show(run)["verified"]]


def test_other_bits_under_the_recorded_conditions_withdraw_exact_everywhere(run, tmp_path):
    assert show(run)["verified"] == []
    assert "verified" not in toolkit("ls", cwd=tmp_path).stdout.split()
    toolkit("verify", run, *QUICK, cwd=tmp_path)
    assert (outcomes(run), show(run)["guarantee"]) == (["equal"], "exact")
    said = toolkit("reproduce", run, "--run-dir", "copy", cwd=tmp_path, env={"FACTOR": "2"}, code=1).stdout
    assert "was 'exact', and is now 'recorded'" in said
    toolkit("verify", run, *QUICK, cwd=tmp_path)

    assert outcomes(run) == [each.outcome for each in open_run(run).verified] == ["equal", "different", "equal"]
    assert show(run)["guarantee"] == open_run(run).guarantee == show(tmp_path / "copy")["guarantee"] == "recorded"
    assert toolkit("ls", cwd=tmp_path).stdout.splitlines()[1].split()[4:6] == ["recorded", "equal"]
    (listed,) = json.loads(toolkit("ls", "--json", "--where", "verified=equal", cwd=tmp_path).stdout)
    assert (listed["guarantee"], listed["verified"]) == ("recorded", show(run)["verified"])
    toolkit("report", run, cwd=tmp_path)
    for text in (toolkit("show", run, cwd=tmp_path).stdout, (tmp_path / "report.html").read_text()):
        assert "was withdrawn, since a replay was different at step 1 (reproduce of steps 1 to 4, nproc=1)" in text
    assert "(recorded)" in toolkit("resume", run, "steps=5", cwd=tmp_path).stdout
    assert str(tmp_path) not in (run / "verified.jsonl").read_text()


def test_no_other_failure_withdraws_it(run, tmp_path):
    def fails(*options, **env):
        toolkit("verify", run, *QUICK, *options, cwd=tmp_path, env=env, code=1)
        shown = show(run)
        assert shown["guarantee"] == "exact"
        return shown["verified"][-1]["outcome"], shown["verified"][-1]["not_as_recorded"]

    assert fails(CRASH="1") == ("failed", [])
    (tmp_path / "line.py").write_text(PROGRAM.replace("0.01", "0.02"))
    assert fails("--edited-source") == ("different", ["source"])
    (tmp_path / "scale.txt").write_text("2")
    assert fails() == ("different", ["data"])
    (tmp_path / "scale.txt").write_text("1")
    edit_json(run / "provenance/attempt-1.json", lambda stored: stored["hardware"].update(cpu="another"))
    assert fails(FACTOR="2") == ("different", ["machine"])
    edit_json(run / "hparams.json", lambda config: config.update(seed=1))
    assert fails()[0] == "damaged"


@pytest.mark.long
def test_a_logged_value_that_differs_counts_until_a_passing_replay_ignores_it(run, tmp_path):
    replay = {"cwd": tmp_path, "env": {"VISITOR": "someone"}}
    toolkit("reproduce", run, **replay, code=1)
    assert (show(run)["guarantee"], show(run)["verified"][0]["differing_values"]) == ("recorded", ["visitor"])
    toolkit("reproduce", run, "--ignore", "visit*", **replay)
    assert show(run)["guarantee"] == "exact"


def test_verify_covers_the_first_steps_of_a_long_run(tmp_path):
    write_project(tmp_path)
    toolkit("train", "line.yaml", "run_dir=run", "steps=30", "odd=2", "checkpoint.every=28", cwd=tmp_path)
    said = toolkit("verify", "run", cwd=tmp_path, code=1).stdout
    assert "Step 2 is the first that differs" in said
    assert show(tmp_path / "run")["verified"][0]["steps"] == [[1, 20]]


def test_verify_says_which_source_it_ran_and_can_run_a_refactoring(run, tmp_path):
    (tmp_path / "line.py").write_text(PROGRAM.replace("    total", "    so_far").replace("=total", "=so_far"))
    assert "the recorded source, not your edited line.py" in toolkit("verify", run, *QUICK, cwd=tmp_path).stdout
    said = toolkit("verify", run, "nproc=1", "--edited-source", cwd=tmp_path).stdout
    assert "runs your working files, with the recorded config. Edited since the run: line.py." in said
    assert "from step 1 to 4 is as recorded" in said
    assert (run / "source/project/line.py").read_text() == PROGRAM


def test_a_script_gets_findings_and_can_be_verified_as_edited(tmp_path):
    (tmp_path / "s.py").write_text("open('out.txt', 'w').write('1')")
    toolkit("run", "--run-dir", "run", "--", sys.executable, "s.py", cwd=tmp_path)
    (tmp_path / "s.py").write_text("open('out.txt', 'w').write('2')")
    assert "not your edited s.py" in toolkit("reproduce", "run", cwd=tmp_path).stdout
    toolkit("verify", "run", "--edited-source", cwd=tmp_path, code=1)
    found = [(each["command"], each["outcome"], each["not_as_recorded"]) for each in show(tmp_path / "run")["verified"]]
    assert found == [("reproduce", "equal", []), ("verify", "different", ["source"])]
    assert (tmp_path / "out.txt").read_text() == "1"


def test_a_record_that_cannot_be_written_still_verifies(run, tmp_path):
    (tmp_path / "private").write_text("mine")
    (run / "verified.jsonl").symlink_to(tmp_path / "private")
    before = files_of(tmp_path)
    assert "This finding is not kept" in toolkit("verify", run, *QUICK, cwd=tmp_path).stdout
    assert files_of(tmp_path) == before


@pytest.mark.long
def test_an_archive_hands_findings_on_and_takes_none(run, tmp_path):
    append_finding(RunFolder(run), Finding("verify", "different", attempts=1, nproc=2))
    toolkit("pack", run, "-o", "a.zip", cwd=tmp_path)
    assert "This finding is not kept" in toolkit("verify", "a.zip", *QUICK, cwd=tmp_path).stdout
    assert (outcomes(tmp_path / "a.zip"), show(tmp_path / "a.zip")["guarantee"]) == (["different"], "recorded")


@pytest.mark.long
def test_a_live_run_is_not_disturbed(run, tmp_path):
    (gate := tmp_path / ".gate").touch()
    with started("train", "line.yaml", "run_dir=live", cwd=tmp_path, env={"WAIT_WHILE": str(gate)}) as process:
        wait_for_step(tmp_path / "live", 2, process)
        toolkit("verify", "live", *QUICK, cwd=tmp_path)
        gate.unlink()
        assert process.wait() == 0, process.stdout.read()
    assert_same_run(tmp_path / "live", run)
    assert outcomes(tmp_path / "live") == ["equal"]


@pytest.mark.parametrize("seed", range(20))
def test_torn_lines_and_appends_at_once_lose_no_whole_finding(tmp_path, seed):
    chance, folder, whole = random.Random(seed), RunFolder(tmp_path), []
    for _ in range(4):
        names = ["".join(chance.choices('aé\n"\u2028', k=3))]
        batch = [
            Finding("verify", "equal", 1, len(whole) + each, [(1, 2)], differing_values=names) for each in range(4)
        ]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda each: append_finding(folder, each), batch))
        whole += batch
        size = folder.findings.stat().st_size
        append_finding(folder, batch[0])
        os.truncate(folder.findings, chance.randrange(size, folder.findings.stat().st_size - 1))
        with folder.findings.open("ab") as file:
            file.write(chance.choice([b"", b"\xff\0\0", b"\n[]", b'\n{"outcome": 3}\n']))
    assert sorted(read_findings(folder), key=lambda each: each.nproc) == whole


def passed(nproc, attempts=1, last=100, **more):
    return replace(Finding("reproduce", "equal", attempts, nproc, [(1, last)]), **more)


@pytest.mark.parametrize(
    ("stretches", "findings", "guarantee"),
    [
        ({0: 1}, [passed(2)], "exact"),
        ({0: 1}, [passed(1)], "repeatable"),
        ({0: 1}, [passed(2, command="verify")], "repeatable"),
        ({0: 1}, [passed(2, not_as_recorded=["source"])], "repeatable"),
        ({0: 1}, [passed(2, last=99)], "repeatable"),
        ({0: 1}, [passed(2, outcome="different"), passed(3)], "repeatable"),
        ({0: 1}, [passed(1, outcome="different")], "recorded"),
        ({0: 1, 50: 2}, [], "recorded"),
        ({0: 1, 50: 2}, [passed(1, 2)], "repeatable"),
        ({0: 1, 50: 2}, [passed(1, 2), passed(2, 2)], "exact"),
        ({0: 1, 50: 2}, [passed(3, last=50)], "repeatable"),
    ],
)
def test_a_doubt_is_settled_only_for_steps_that_other_ranks_gave_too(
    reference, tmp_path, stretches, findings, guarantee
):
    shutil.copy(reference / "metrics.jsonl", tmp_path)
    folder, manifest = RunFolder(tmp_path), RunFolder(reference).read_manifest()
    attempts = [replace(manifest.attempts[0], from_step=step, nproc=nproc) for step, nproc in stretches.items()]
    for finding in findings:
        append_finding(folder, finding)
    assert standing_of(folder, replace(manifest, attempts=attempts, doubts=["a line"])).guarantee == guarantee
