"""Every command takes a stored run, and fetches only what it needs. `tuned` has 16 MB of frozen weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from toolkit import find_runs, open_run

from harness import assert_same_run, copy_project, refused, show, toolkit
from stores import needs_s3, new_url

pytestmark = needs_s3
LITTLE, WEIGHTS = 300e3, 17.5e6


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Its machine is gone."""
    url, disk = new_url(), tmp_path_factory.mktemp("gone")
    project = shutil.copytree(Path(__file__).with_name("project"), copy_project(disk), dirs_exist_ok=True)
    toolkit("train", "tuned", f"run_dir='{url}'", cwd=project)
    shutil.rmtree(disk)
    return url


@pytest.fixture
def run(relay, new_machine):
    project = new_machine()

    def run(*words, most, **options):
        relay.received = 0
        done = toolkit(*words, cwd=project, env=relay.env, **options)
        assert relay.received < most
        assert "toolkit-stored-" not in done.output
        return done

    run.project = project
    return run


def test_reading_fetches_no_weights(stored, run, tuned):
    shown, local = json.loads(run("show", stored, "--json", most=LITTLE).stdout), show(tuned)
    same = ("status", "step", "digest", "checkpoints", "best_checkpoint", "metrics", "best", "guarantee")
    assert {key: shown[key] for key in same} == {key: local[key] for key in same}
    assert shown["path"] == stored
    for place in (stored, stored.rpartition("/")[0] + "/"):
        assert [each["path"] for each in json.loads(run("ls", place, "--json", most=LITTLE).stdout)] == [stored]
    assert "The results are the same" in run("diff", stored, tuned, most=LITTLE).stdout
    run("report", stored, tuned, most=LITTLE)
    page = (run.project / "report.html").read_text()
    assert "my expérience" in page
    assert page.count("data:image/png") >= 2
    assert not (run.project / "runs").exists()
    assert "is not a run" in refused("show", f"{stored}/absent", cwd=run.project)


def test_open_run(stored, tuned):
    record, local = open_run(stored), open_run(tuned)
    assert (record.path, record.result, record.metrics()) == (stored, local.result, local.metrics())
    for which in ("best", "last"):
        torch.testing.assert_close(record.weights(checkpoint=which), local.weights(checkpoint=which), rtol=0, atol=0)
    assert [each.id for each in find_runs(stored.rpartition("/")[0])] == [record.id]


def test_verify_keeps_its_finding_in_the_store(stored, run):
    assert "Verified" in run("verify", stored, most=WEIGHTS + 3 * LITTLE).stdout
    assert [each["outcome"] for each in show(stored)["verified"]] == ["equal"]


@pytest.mark.long
def test_branch_and_init_from(stored, run, tuned, url):
    run("branch", stored, "--step", "10", f"run_dir='{url}'", most=WEIGHTS + 3 * LITTLE)
    assert show(url)["digest"] == show(tuned)["digest"]
    assert "lies in it" in refused("branch", stored, f"run_dir='{stored}/inner'", cwd=run.project)
    run("train", "tuned", f"init_from='{stored}@last'", "steps=2", "run_dir=from-store", most=WEIGHTS)
    run("train", "tuned", f"init_from='{tuned}@last'", "steps=2", "run_dir=from-disk", most=1)
    assert_same_run(run.project / "from-store", run.project / "from-disk")


@pytest.mark.long
def test_a_run_that_began_from_a_local_one_resumes_without_it(url, new_machine, tuned):
    words = "train", "tuned", "init_from=parent", f"run_dir='{url}'"
    shutil.copytree(tuned, (project := new_machine()) / "parent")
    toolkit(*words, cwd=project, env={"STOP_AT": "5"}, code=75)
    assert "Resuming from step 5" in toolkit(*words, cwd=new_machine()).output


@pytest.mark.long
def test_eval_reproduce_pack_and_unpack(stored, run, tuned, url):
    assert "Restoring step 2" in run("eval", stored, most=WEIGHTS + LITTLE).stdout
    assert any(run.project.glob("runs/*-output/eval-step2"))
    assert f"Reproduced in {url}" in run("reproduce", stored, "--run-dir", url, most=WEIGHTS + 3 * LITTLE).stdout
    assert (show(url)["digest"], len(show(url)["verified"])) == (show(tuned)["digest"], 1)
    run("pack", stored, "-o", "run.zip", most=WEIGHTS + 3 * LITTLE)
    assert show(run.project / "run.zip")["digest"] == show(tuned)["digest"]
    run("unpack", stored, "copy", most=WEIGHTS + 3 * LITTLE)
    assert_same_run(run.project / "copy", tuned)
    assert "Verified" in run("verify", "copy", most=1).stdout


@pytest.mark.long
def test_a_sweep_a_script_and_an_extension(run, url):
    sweep = "train", "tricky", "-m", "seed=1,2", "steps=25", "nproc=1", f"run_dir='{url}'"
    first = run(*sweep, most=LITTLE).stdout
    shutil.rmtree(run.project / "runs")
    again = run(*sweep, most=10 * LITTLE)
    assert again.stderr.count("finished already") == 2
    assert again.stdout.splitlines()[-3:] == first.splitlines()[-3:]
    one = find_runs(url)[0]
    run("resume", one.path, "steps=30", most=10 * LITTLE)
    assert show(one.path)["step"] == 30
    (run.project / "script.py").write_text("import random; open('out.txt', 'w').write(str(random.random()))")
    run("run", "--run-dir", f"{url}/script", "--", "python3", "script.py", most=LITTLE)
    run("verify", f"{url}/script", most=LITTLE)
