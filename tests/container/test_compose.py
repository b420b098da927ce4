"""`docker compose up trainer`, against a real engine."""

import json
import os
import shlex
import shutil
import subprocess
import uuid

import pytest

from harness import ROOT, rows, show, toolkit, wait_until
from stores import needs_s3, new_url, stored_step


@pytest.fixture
def compose(image, project):
    """Runs docker compose in the project's folder."""
    command = ["docker", "compose", "--file", ROOT / "docker-compose.yml", "--project-name", f"test-{uuid.uuid4().hex}"]
    host = {name: value for name, value in os.environ.items() if name not in ("ARGS", "DATA", "EXP", "OUTPUTS")}

    def run(*arguments, code=0, **variables):
        env = host | {"FLAVOR": "cpu", "IMAGE": image, "PWD": str(project), **variables}
        done = subprocess.run([*command, *arguments], cwd=project, env=env, capture_output=True, text=True, timeout=600)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    yield run
    run("down", "--volumes", "--timeout", "0")


def up(compose, **options):
    return compose("up", "--exit-code-from", "trainer", "trainer", **options)


def test_the_default_experiment_trains_to_the_digest_that_it_has_outside(
    compose, project, owner, provenance, require_same_torch, tmp_path
):
    short = ["steps=5", "evaluation.animation_frames=0", "nproc=1"]
    key = "0123456789abcdef-test-key"
    up(compose, ARGS=shlex.join([*short, "run_dir=my runs/it's; $HOME"]), WANDB_API_KEY=key)

    run = project / "my runs/it's; $HOME"
    assert {path.stat().st_uid for path in project.rglob("*")} == {owner}
    assert not [path for path in run.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]
    recorded = provenance(run)["image"]
    assert (recorded["name"], recorded["flavor"]) == ("toolkit:cpu", "cpu")
    assert recorded["base_digest"].startswith("sha256:")

    require_same_torch(run)
    toolkit("train", "mipnerf_dyn", *short, "run_dir=outside", cwd=tmp_path)
    assert show(run)["step"] == 5
    assert show(run)["digest"] == show(tmp_path / "outside")["digest"]


def test_a_stopped_container_saves_and_the_next_up_ends_on_the_same_digest(compose, project, tmp_path):
    # Only the stop can make a checkpoint before the end.
    experiment = "steps=400 checkpoint.every=0"
    compose("up", "--detach", "trainer", EXP="tricky", ARGS=f"{experiment} nproc=2 workers=1")
    wait_until(lambda: any(len(rows(run)) > 5 for run in project.glob("runs/tricky-*")), seconds=120)
    compose("stop")
    [run] = project.glob("runs/tricky-*")
    stopped = show(run)
    assert (stopped["status"], stopped["checkpoints"]) == ("interrupted", [stopped["step"]])
    assert 5 <= stopped["step"] < 400

    up(compose, EXP="tricky", ARGS=f"{experiment} nproc=1")
    straight = tmp_path / "straight"
    up(compose, EXP="tricky", ARGS=f"{experiment} nproc=1 run_dir={straight}", OUTPUTS=str(tmp_path))
    assert [attempt["from_step"] for attempt in show(run)["attempts"]] == [0, stopped["step"]]
    assert (show(run)["status"], show(run)["digest"]) == ("finished", show(straight)["digest"])


@needs_s3
def test_a_run_in_a_store_goes_on_in_a_new_container_without_its_disk(compose, project, tmp_path):
    (beside := tmp_path / "beside.yml").write_text("services: {trainer: {network_mode: host}}")  # the test server's
    url, experiment = new_url(), "steps=400 checkpoint.every=0 nproc=1"
    variables = {"EXP": "tricky", "ARGS": f"{experiment} " + shlex.quote(f"run_dir='{url}'")}
    compose("--file", beside, "up", "--detach", "trainer", **variables)
    wait_until(lambda: any(len(rows(run)) > 5 for run in project.glob("runs/.stored/*")), seconds=120)
    compose("stop")
    assert 5 <= stored_step(url) < 400
    shutil.rmtree(project / "runs")

    compose("--file", beside, "up", "--exit-code-from", "trainer", "trainer", **variables)
    up(compose, EXP="tricky", ARGS=f"{experiment} run_dir=straight")
    assert show(url)["attempts"][1]["from_step"] > 0
    assert show(url)["digest"] == show(project / "straight")["digest"]


def test_data_is_read_only_and_caches_persist(compose, owner, tmp_path):
    (tmp_path / "data").mkdir(mode=0o777)
    (tmp_path / "data" / "scene").write_text("the data")
    mark = '"$XDG_CACHE_HOME/mark"'
    script = 'id -u; cat "$1/scene"; touch "$1/new"; df --output=size -h /dev/shm; echo "$WANDB_API_KEY"'
    said = compose(
        *("run", "--rm", "-T", "shell", "bash", "-c", f"{script}; touch ~/file {mark}", "-", tmp_path / "data"),
        DATA=str(tmp_path / "data"),
        WANDB_API_KEY="passed-through",
    )
    for expected in (f"{owner}\n", "the data", "Read-only file system", "16G", "passed-through"):
        assert expected in said
    compose("run", "--rm", "-T", "shell", "bash", "-c", f"rm {mark}")


def test_the_cuda_flavour_asks_for_every_gpu_and_for_nccls_limits(compose):
    trainer = json.loads(compose("config", "--format", "json", FLAVOR="cuda"))["services"]["trainer"]
    [request] = trainer["deploy"]["resources"]["reservations"]["devices"]
    assert (request["driver"], request["count"]) == ("nvidia", -1)
    assert trainer["ulimits"] == {"memlock": -1, "stack": 2**26}


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [("run_dir=/tmp/lost", "Set OUTPUTS"), ("data.root=/srv/scenes", "Set DATA=/srv/scenes"), ("a='b", "Close its")],
)
def test_what_the_container_cannot_do_is_refused(compose, arguments, remedy):
    assert remedy in up(compose, ARGS=arguments, code=2)
