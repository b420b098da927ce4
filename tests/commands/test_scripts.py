"""Users' own scripts: through toolkit.launch, or unmodified under toolkit run."""

import json
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from harness import code_block, copy_as_if_killed, files_of, refused, show, toolkit

HYDRA_APP = """\
import hydra
import toolkit

def main(run):
    assert run.map(lambda _: run.config.width, range(2)) == [run.config.width] * 2
    return {"width": run.config.width, "ranks": run.world_size, "stamp": run.config.stamp}

@hydra.main(config_path=".", config_name="app", version_base="1.3")
def app(cfg):
    print("returned", toolkit.launch(main, cfg))

if __name__ == "__main__":
    app()
"""
SLOPPY = """\
import random, sys, time
import numpy as np
print("key", sys.argv[-1])
scale = float(open("scale.txt").read())
np.save(sys.argv[2] + "/draws.npy", scale * np.random.rand(3) + random.random())
open("timing.txt", "w").write(str(time.time()))
"""


def python(*arguments, cwd, code=0):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def test_both_versions_of_the_documented_port_run_and_learn(tmp_path):
    (tmp_path / "before.py").write_text(code_block("docs/porting.md", "DistributedDataParallel("))
    (tmp_path / "my scripts").mkdir()
    (tmp_path / "my scripts" / "after.py").write_text(
        code_block("docs/porting.md", "import argparse\n\nimport toolkit")
    )
    done = toolkit("run", "--run-dir", "before", "--nproc", "2", "--", sys.executable, "before.py", cwd=tmp_path)
    assert "The script set torch.backends.cudnn.benchmark = True" in done.stdout
    assert (
        "Equal bits in each file that the script wrote: out/model.pt"
        in toolkit("verify", "before", cwd=tmp_path).stdout
    )

    assert "final loss 0.0" in python("my scripts/after.py", "--nproc=2", "--run-dir=after", cwd=tmp_path).stdout
    old = torch.load(tmp_path / "out" / "model.pt")
    new = safetensors.torch.load_file(max(tmp_path.glob("after/checkpoints/*/model.safetensors")))
    torch.testing.assert_close(new, dict(old), atol=0.01, rtol=0)
    toolkit("resume", copy_as_if_killed(tmp_path / "after", tmp_path / "copy"), "nproc=3", cwd=tmp_path)
    assert show(tmp_path / "copy")["digest"] == show(tmp_path / "after")["digest"]
    failed = python("my scripts/after.py", "--run-dir=after", "--lr=9", cwd=tmp_path, code=1)
    assert failed.stderr.startswith("error: after holds another experiment")


def test_hydras_multirun_makes_one_run_for_each_value(tmp_path):
    (tmp_path / "app.py").write_text(HYDRA_APP)
    (tmp_path / "app.yaml").write_text(
        "width: 0\nnproc: 2\ndevice: cpu\nstamp: ${now:%f}\nhydra: {job: {chdir: true}}\n"
    )
    said = python("app.py", "-m", "width=1,2,3", cwd=tmp_path).stdout
    assert len(list(tmp_path.glob("runs/app-*"))) == 3
    assert all(f"returned {{'width': {width}, 'ranks': 2" in said for width in (1, 2, 3))


@pytest.mark.parametrize("absolute", [False, True])
def test_a_replay_compares_a_scripts_files_and_spares_the_originals(project, tmp_path, absolute):
    out = tmp_path / "elsewhere" if absolute else project / "out"
    out.mkdir()
    (project / "sloppy.py").write_text(SLOPPY)
    (project / "scale.txt").write_text("2")
    command = (sys.executable, "sloppy.py", "--out", out if absolute else "out", "--api-key", "hush-hush")
    toolkit("run", "--run-dir", "run", "--seed", "0", "--", *command, cwd=project)
    outputs = json.loads((project / "run" / "outputs.json").read_text())
    assert set(outputs) == {os.path.join(command[3], "draws.npy"), "timing.txt"}  # noqa: PTH118
    assert b"hush-hush" not in b"".join(files_of(project / "run").values())
    before, env = files_of(tmp_path), {"TOOLKIT_SECRET_API_KEY": "hush-hush"}
    assert "TOOLKIT_SECRET_API_KEY" in refused("verify", "run", cwd=project)
    assert "These files differ: timing.txt." in toolkit("verify", "run", cwd=project, env=env, code=1).stdout
    toolkit("verify", "run", "--ignore", "timing*", cwd=project, env=env)
    assert files_of(tmp_path) == before

    (project / "scale.txt").write_text("3")
    said = toolkit("reproduce", "run", "--ignore", "timing*", cwd=project, env=env, code=1).stdout
    assert "data, changed: scale.txt" in said
    assert "draws.npy" in said.partition("These files differ")[2]


def test_a_scripts_exit_code_is_passed_on(project):
    toolkit("run", "--run-dir", "run", "--", sys.executable, "-c", "raise SystemExit(7)", cwd=project, code=7)
    assert show(project / "run")["status"] == "failed"
    assert "not a program" in refused("run", "--", "pyhton", "x.py", cwd=project)


UNTIDY = f"""\
#!{sys.executable}
import os, random, shutil, time
shutil.rmtree("cache")
os.makedirs("cache")
os.makedirs("out")
os.makedirs(folder := f"outputs/{{time.time_ns()}}")
open(f"{{folder}}/draw.txt", "w").write(str(random.random()))
open("train.log", "w").write(str(time.time()))
"""


def test_an_untidy_script_repeats_and_its_replay_deletes_nothing(project):
    (project / "cache").mkdir()
    (project / "untidy.py").write_text(UNTIDY)
    (project / "untidy.py").chmod(0o755)
    toolkit("run", "--run-dir", "run", "--", "./untidy.py", cwd=project)
    (project / "cache" / "added.bin").write_text("mine")
    before = files_of(project)
    assert "draw.txt" in toolkit("verify", "run", cwd=project).stdout
    assert files_of(project) == before
