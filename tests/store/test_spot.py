"""Machines come and go, and the store has its troubles, while one run goes on to the local run's bits."""

import json
import os
import random
import shutil
import signal
import time

import psutil
import pytest

from toolkit import open_run
from toolkit.record.find import find_run
from toolkit.record.integrity import stored_problems
from toolkit.store.client import Client
from toolkit.store.pieces import PIECES, pieces_in

from harness import kill_9, long, refused, rows, show, started, toolkit, wait_until
from stores import DEAF, DOWN, HUNG, SLOW, UP, listing_of, needs_s3, stored_step

pytestmark = needs_s3


def tricky(url, *overrides):
    return "train", "tricky", f"run_dir='{url}'", *overrides


def working_copy(project):
    return next(project.glob("runs/.stored/*"), project / "none")


def local_step(project):
    return max((row["step"] for row in rows(working_copy(project))), default=0)


def assert_same(url, reference):
    run = open_run(url)
    assert (run.status, run.guarantee, run.digest) == ("finished", "exact", show(reference)["digest"])
    assert run.metrics() == rows(reference)


def held_at(step, marker):
    """The run waits in that step until something is written to `marker`."""
    return {"FAULT": f"wait {step} 0", "FAULT_ONCE": str(marker)}


@pytest.mark.parametrize(("backend", "kills"), [("exact", 2), long("exact", 20), long("fsdp", 20)])
def test_a_run_outlives_its_machines(url, relay, new_machine, backend, kills):
    choose, steps = random.Random(kills), 15 * kills
    reference = new_machine()
    toolkit("train", "tricky", f"steps={steps}", "nproc=1", "run_dir=run", cwd=reference)
    project, in_uploads = new_machine(loses_the_last=False), 0
    for kill in range(kills):
        ranks, stored = choose.randint(1 + (backend == "fsdp"), 3), stored_step(url)
        words = tricky(url, f"steps={steps}", "checkpoint.every=4", f"nproc={ranks}", f"backend={backend}")
        target = min(stored + choose.randint(9, 12), steps - 1)
        with started(*words, cwd=project, env=relay.env | held_at(target, project.parent / "marker")) as process:
            if kill % 2:
                wait_until(lambda: stored_step(url) > stored, process)  # noqa: B023
            else:  # while a checkpoint is on its way
                wait_until(lambda: listing_of(url) and local_step(project) > stored, process)  # noqa: B023
                relay.state = SLOW
                wait_until(lambda: any(working_copy(project).glob(".toolkit.outbox/*")), process)  # noqa: B023
                time.sleep(choose.random() / 2)
                in_uploads += any(working_copy(project).glob(".toolkit.outbox/*"))
            kill_9(process)
        relay.state, project = UP, new_machine()
        assert show(url)["status"] == "interrupted"
    toolkit(*words, cwd=project)
    assert_same(url, reference / "run")
    assert len(show(url)["attempts"]) > kills // 2
    assert in_uploads >= kills // 10
    listing = listing_of(url)
    unused = set(Client(url).names_below(PIECES)) - set(pieces_in(listing.values()))
    assert len(unused) == 1  # the listing's own


def test_a_machine_that_is_lost_before_anything_has_arrived_leaves_room_for_the_next(
    url, relay, new_machine, reference
):
    relay.goes_down_at, project = rf"PUT \S*/{PIECES}/".encode(), new_machine()
    with started(
        *tricky(url, "nproc=1"), cwd=project, env=relay.env | held_at(5, project.parent / "marker")
    ) as process:
        wait_until(lambda: relay.state == DOWN and local_step(project), process)
        kill_9(process)
    project = new_machine()
    assert "is not a run" in refused("show", url, cwd=project)
    toolkit(*tricky(url), cwd=project)
    assert_same(url, reference)


def test_a_stop_uploads_before_the_exit_and_frozen_weights_go_once(url, relay, new_machine, tuned):
    relay.state, relay.delay = SLOW, 0.02
    words = "train", "tuned", f"run_dir='{url}'"
    done = toolkit(*words, cwd=new_machine(), env=relay.env | {"STOP_AT": "9"}, code=75)
    assert f"toolkit resume '{url}'" in done.output
    assert stored_step(url) == 9
    relay.state = UP
    done = toolkit(*words, "nproc=2", cwd=new_machine(), env=relay.env)
    assert "Resuming from step 9" in done.output
    assert_same(url, tuned)
    assert open_run(url).result == open_run(tuned).result
    assert open_run(url).result["best"] == 2
    assert 16e6 < relay.sent < 20e6
    assert 16e6 < relay.received < 20e6


@pytest.mark.parametrize("trouble", [DOWN, long(HUNG), long(DEAF)])
def test_training_goes_on_without_the_store_and_catches_up(url, relay, new_machine, reference, trouble):
    project = new_machine()
    marker, log = project.parent / "marker", project.parent / "log"
    with (
        log.open("w") as output,
        started(*tricky(url, "nproc=1"), cwd=project, env=relay.env | held_at(15, marker), stdout=output) as process,
    ):
        wait_until(lambda: stored_step(url) == 10 and marker.exists())
        assert show(url)["status"] == "running"
        relay.state = trouble
        marker.write_text("go")
        wait_until(lambda: "Finished at step 100" in (said := log.read_text()) and "is behind" in said)
        assert stored_step(url) == 10
        relay.state = UP
        assert process.wait(200) == 0, log.read_text()
    assert "has caught up" in log.read_text()
    assert_same(url, reference)


def finish_without_the_store(url, relay, project):
    marker = project.parent / "marker"
    with started(*tricky(url, "nproc=1"), cwd=project, env=relay.env | held_at(15, marker)) as process:
        wait_until(lambda: stored_step(url) == 10 and marker.exists(), process)
        relay.state = DOWN
        marker.write_text("go")
        while "Uploading the rest" not in (line := process.stdout.readline()):
            assert line
        process.send_signal(signal.SIGINT)
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 75
    assert "is not complete" in output
    assert "the checkpoint of step 10" in output


def test_what_could_not_be_uploaded_goes_with_the_next_start(url, relay, new_machine, reference):
    finish_without_the_store(url, relay, project := new_machine())
    refused(*tricky(url, "lr=0.5"), cwd=new_machine(loses_the_last=False))
    assert "finished already" in toolkit("resume", url, cwd=project).output
    assert_same(url, reference)


@pytest.mark.long
def test_it_is_kept_aside_if_the_run_has_gone_on_elsewhere(url, relay, new_machine, reference):
    finish_without_the_store(url, relay, project := new_machine())
    toolkit(*tricky(url), cwd=new_machine(loses_the_last=False), env={"FAULT": "SIGTERM 25 0"}, code=75)
    assert "Resuming from step 25" in toolkit("resume", url, cwd=project).output
    assert_same(url, reference)
    assert show(next(project.glob("runs/*was-stored*")))["digest"] == show(reference)["digest"]


def test_making_room_in_an_uploaded_working_copy_takes_nothing_from_the_store(url, new_machine):
    toolkit(*tricky(url, "steps=30", "nproc=1"), cwd=(project := new_machine()))
    before, copy = listing_of(url), working_copy(project)
    for each in [*sorted(copy.glob("checkpoints/step-*"))[:-1], copy / "source"]:
        shutil.rmtree(each)
    (copy / "metrics.jsonl").unlink()
    assert "finished already" in toolkit("resume", url, cwd=project).output
    assert listing_of(url) == before


@pytest.mark.long
def test_a_stop_between_two_attempts_uploads_too(url, relay, project, tmp_path):
    relay.state, fault = SLOW, {"FAULT": "SIGKILL 43 0", "FAULT_ONCE": str(tmp_path / "marker")}
    with started(*tricky(url, "nproc=1", "max_restarts=2"), cwd=project, env=relay.env | fault) as process:
        while "Restart 1" not in (line := process.stdout.readline()):
            assert line
        process.terminate()
        assert process.wait(200) == 75
    assert stored_step(url) >= 30


def test_a_reader_keeps_the_checkpoint_that_it_has_and_finds_no_damage_in_a_pruned_one(url, project, tmp_path):
    words = tricky(url, "nproc=1", "checkpoint={every:10,keep:2,best_metric:null}")
    with started(*words, cwd=project, env=held_at(25, tmp_path / "marker")) as process:
        wait_until(lambda: any(name.endswith("10") for name in listing_of(url)) and stored_step(url) == 20, process)
        newest, _ = (folder := find_run(url)).checkpoints.newest_first()
        assert not newest.damage()
        (tmp_path / "marker").write_text("go")
        assert process.wait(200) == 0
    assert stored_problems(folder) == []
    assert [each.step for each in folder.checkpoints.newest_first()] == [100, 90, 20]
    assert not newest.damage()


@pytest.mark.long
def test_there_is_one_writer_even_if_the_old_machine_wakes_up(url, new_machine, reference):
    old, new = new_machine(), new_machine(loses_the_last=False)
    marker = old.parent / "marker"
    with started(*tricky(url, "nproc=1"), cwd=old, env=held_at(25, marker)) as process:
        wait_until(lambda: stored_step(url) == 20 and marker.exists(), process)
        assert "Another process is running" in refused(*tricky(url), cwd=new)
        asleep = [launcher := psutil.Process(process.pid), *launcher.children(recursive=True)]
        for each in asleep:
            each.suspend()
        assert "Resuming from step 20" in toolkit(*tricky(url, "nproc=2"), cwd=new).output
        before = listing_of(url)
        marker.write_text("go")
        for each in asleep:
            each.resume()
        output = process.communicate(timeout=100)[0]
    assert process.returncode == 1
    assert f"took over {url}" in output
    assert listing_of(url) == before
    assert_same(url, reference)
    assert "finished already" in toolkit(*tricky(url), cwd=old).output
    assert_same(url, reference)


@pytest.mark.long
def test_a_damaged_checkpoint_in_the_store_is_made_and_sent_again(url, new_machine, reference):
    toolkit(*tricky(url, "nproc=1"), cwd=new_machine(), env={"FAULT": "SIGTERM 40 0"}, code=75)
    [piece] = listing_of(url)["checkpoints/step-00000040/model.safetensors"].pieces
    Client(url).put(f"{PIECES}/{piece}", b"rubbish")
    done = toolkit(*tricky(url, "nproc=1", "checkpoint.keep=all"), cwd=(project := new_machine()))
    assert "Resuming from step 30" in done.output
    assert "is behind" not in done.output
    assert_same(url, reference)
    assert "Verified" in toolkit("verify", url, cwd=project).output


@pytest.mark.long
def test_deleting_the_local_folder_or_its_checkpoints_takes_nothing_from_the_store(url, new_machine):
    project = new_machine()
    with started(*tricky(url, "nproc=1"), cwd=project, env=held_at(25, project.parent / "marker")) as process:
        wait_until(lambda: stored_step(url) == 20, process)
        for each in working_copy(project).glob("checkpoints/step-*"):
            shutil.rmtree(each)
        while "has lost the checkpoint of step 20" not in (line := process.stdout.readline()):
            assert line
        shutil.rmtree(project / "runs")
        assert process.wait(60)
    assert stored_step(url) == 20


@pytest.mark.long
def test_a_run_that_was_deleted_in_the_store_begins_anew(url, new_machine):
    project, client = new_machine(), Client(url)
    toolkit(*tricky(url, "steps=3", "nproc=1"), cwd=project)
    client.delete(["toolkit-run.json", *(f"{PIECES}/{each}" for each in client.names_below(PIECES))])
    assert "holds no run any more" in toolkit(*tricky(url, "steps=2", "nproc=1"), cwd=project).output
    assert (show(url)["step"], show(next(project.glob("runs/*was-stored*")))["step"]) == (2, 3)


@pytest.mark.parametrize(
    ("place", "env", "cause"),
    [
        ("s3://mistyped/run", {}, "there is no bucket 'mistyped'"),
        ("s3://runs/run", {"AWS_SECRET_ACCESS_KEY": "wrong-Secret-12345"}, "refuses the credentials (403"),
        ("s3://runs/run", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no credentials were found"),
        ("s3://runs/run", {"AWS_ACCESS_KEY_ID": "", "AWS_PROFILE": "absent"}, "ProfileNotFound"),
        ("s3://runs/run", {"AWS_SESSION_TOKEN": "wrong-Secret-12345\n"}, "AWS_SESSION_TOKEN holds a line break"),
        ("s3://runs/run", {"AWS_ENDPOINT_URL": "http://127.0.0.1:8333x"}, "no web address"),
        ("s3://tester:wrong-Secret-12345@runs/run", {}, "without a key"),
    ],
)
def test_a_wrong_bucket_or_key_is_refused_before_the_first_step(project, tmp_path, place, env, cause):
    nowhere = dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], str(tmp_path / "none"))
    message = refused(*tricky(place), cwd=project, env=env | nowhere)
    assert cause in message
    assert "wrong-Secret" not in message
    assert not (project / "runs").exists()


def test_a_store_that_is_down_or_a_place_that_is_taken_is_refused(url, relay, project):
    Client(url).put("data.csv", b"1")
    assert "holds files that are not a run (data.csv)" in refused(*tricky(url), cwd=project)
    relay.state = DOWN
    assert "does not answer" in refused(*tricky(url), cwd=project, env=relay.env)


@pytest.mark.long
@pytest.mark.parametrize("source", ["variables", "profile"])
def test_credentials_come_from_the_usual_places_and_reach_no_record(url, project, tmp_path, source):
    key, secret = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    (file := tmp_path / "credentials").write_text(f"[lab]\naws_access_key_id={key}\naws_secret_access_key={secret}\n")
    profile = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": "", "AWS_PROFILE": "lab"}
    env = profile | {"AWS_SHARED_CREDENTIALS_FILE": str(file)} if source == "profile" else {}
    done = toolkit(*tricky(url, "steps=3", "nproc=1"), cwd=project, env=env)
    toolkit("unpack", url, "copy", cwd=project)
    files = [each.read_bytes() for each in project.glob("copy/**/*") if each.is_file()]
    assert len(files) > 20
    assert not any(secret.encode() in each for each in [*files, done.output.encode()])
    assert json.loads((project / "copy/hparams.json").read_text())["run_dir"] == url
