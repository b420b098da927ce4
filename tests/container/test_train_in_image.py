"""`toolkit train --image`, against a real engine."""

import json
import subprocess

import pytest

from toolkit.launcher.container import engine as container_engine

from harness import ROOT, refused, show, started, toolkit, wait_for_step

PROBE = """
import os
from pathlib import Path

def main(run):
    print("read", Path(run.config.data.root, "scene").read_text(), "as", os.getuid())
    print("writable:", os.access(run.config.data.root, os.W_OK), "private:", os.environ.get("PRIVATE"))
    print("greeting:", run.config.greeting, "key:", os.environ["WANDB_API_KEY"])
    raise ValueError("planted fault")
"""


def docker(*arguments):
    return subprocess.run(["docker", *map(str, arguments)], capture_output=True, text=True, check=True).stdout


def test_a_signal_saves_and_the_run_ends_on_the_digest_that_it_has_outside(
    image, project, provenance, require_same_torch, tmp_path
):
    run, train = tmp_path / "elsewhere" / "run", ["train", "tricky", "steps=400", "nproc=1"]
    with started(*train, "--image", image, "run_dir=../elsewhere/run", cwd=project) as process:
        assert "Training tricky" in process.stdout.readline()
        wait_for_step(run, 1, process)
        process.terminate()
        assert process.wait() == 75
    assert show(run)["status"] == "interrupted"
    assert "Finished at step 400" in toolkit(*train, "--image", image, f"run_dir={run}", cwd=project).stdout

    assert provenance(run)["image"]["id"] == docker("image", "inspect", "--format", "{{.Id}}", image).strip()
    assert not docker("ps", "--all", "--quiet", "--filter", f"volume={project}")
    said = toolkit("verify", run, cwd=tmp_path).stdout
    assert "Replaying in the run's image" in said
    assert "Not as recorded" not in said
    require_same_torch(run)
    toolkit(*train, "run_dir=outside", cwd=project)
    assert provenance(project / "outside")["image"] is None
    assert show(run)["digest"] == show(project / "outside")["digest"]


def test_data_variables_and_a_failure_cross_the_container(image, project, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "scene").write_text("the scene")
    (project / "probe.py").write_text(PROBE)
    config = {"entry": "probe.main", "nproc": 1, "data": {"root": "~/data"}, "greeting": "${oc.env:GREETING}"}
    (tmp_path / "probe.json").write_text(json.dumps(config))
    env = {"HOME": str(tmp_path), "GREETING": "hello", "PRIVATE": "mine", "WANDB_API_KEY": "0123456789abcdef"}
    done = toolkit("train", "--image", image, "../probe.json", cwd=project, env=env, code=1)
    assert f"read the scene as {project.stat().st_uid}\nwritable: False private: None" in done.stdout
    assert "greeting: hello key: <secret:WANDB_API_KEY>" in done.stdout
    assert "planted fault" in done.stderr


def test_any_uid_trains_and_too_little_shared_memory_is_reported_first(image, project, owner):
    options = ["--rm", "--user", f"{owner}:{owner}", "--volume", f"{project}:/project"]
    said = docker("run", *options, image, "toolkit", "train", "tricky", "steps=2", "nproc=1", "workers=1")
    assert said.index("/dev/shm has 64 MiB free") < said.index("step 2/2")
    assert {path.stat().st_uid for path in project.rglob("*")} == {owner}


def test_the_cuda_image_has_what_nccl_needs_for_infiniband(engine):
    if not docker("images", "--quiet", "toolkit:cuda"):
        pytest.skip("needs the image: make build")
    script = "import ctypes; ctypes.CDLL('libibverbs.so.1'); print(open('/etc/libibverbs.d/mlx5.driver').read())"
    assert "driver mlx5" in docker("run", "--rm", "toolkit:cuda", "python", "-c", script)


def test_a_missing_image_is_named(engine, project):
    assert "no image 'toolkit:absent'" in refused("train", "--image", "toolkit:absent", "tricky", cwd=project)


def test_gpus_without_an_nvidia_runtime_are_an_error(image, project):
    with container_engine.connected() as client:
        if container_engine.has_nvidia_support(client.info()):
            pytest.skip("needs an engine without NVIDIA support")
    assert "no NVIDIA runtime" in refused("train", "--image", image, "tricky", "device=cuda", cwd=project)
    assert not docker("ps", "--all", "--quiet", "--filter", f"volume={project}")


def test_in_a_checkout_the_working_files_run_and_elsewhere_the_images(image):
    script = "import toolkit.cfgs; print(*toolkit.__path__, *toolkit.cfgs.__path__)"
    where = ["--volume", f"{ROOT}:/checkout:ro", image, "python", "-P", "-c", script]
    assert docker("run", "--rm", "--workdir", "/checkout", *where) == "/checkout/toolkit /checkout/cfgs\n"
    assert docker("run", "--rm", *where) == "/opt/toolkit/toolkit /opt/toolkit/cfgs\n"
