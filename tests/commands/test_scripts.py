"""Users' own scripts: through toolkit.launch, or unmodified under toolkit run."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from toolkit import open_run

import preloaded
from harness import code_block, copy_as_if_killed, edit_json, files_but_findings, files_of, long, refused, show, toolkit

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


def launched(script, *arguments, cwd):
    """The script's output. It runs in a process that has torch imported, where timeit serves to run a statement."""
    statement = f"import runpy, sys; sys.argv = {[script, *arguments]}; runpy.run_path({script!r}, None, '__main__')"
    command = [sys.executable, "-P", "-m", "timeit", "-n1", "-r1", statement]
    with preloaded.Popen(command, cwd=cwd, env=os.environ, stdout=subprocess.PIPE, text=True) as process:
        said = process.communicate(timeout=300)[0]
    assert process.returncode == 0, said
    return said


@pytest.mark.long
def test_both_versions_of_the_documented_port_run_and_learn(tmp_path):
    (tmp_path / "before.py").write_text(code_block("docs/guides/script.md", "DistributedDataParallel("))
    (tmp_path / "my scripts").mkdir()
    (tmp_path / "my scripts" / "after.py").write_text(
        code_block("docs/guides/script.md", "import argparse\n\nimport toolkit")
    )
    done = toolkit("run", "--run-dir", "before", "--nproc", "2", "--", sys.executable, "before.py", cwd=tmp_path)
    assert "The script set torch.backends.cudnn.benchmark = True" in done.stdout
    assert (
        "Equal bits in each file that the script wrote: out/model.pt"
        in toolkit("verify", "before", cwd=tmp_path).stdout
    )

    assert "final loss 0.0" in launched("my scripts/after.py", "--nproc=2", "--run-dir=after", cwd=tmp_path)
    old = torch.load(tmp_path / "out" / "model.pt")
    new = safetensors.torch.load_file(max(tmp_path.glob("after/checkpoints/*/model.safetensors")))
    torch.testing.assert_close(new, dict(old), atol=0.01, rtol=0)
    toolkit("resume", copy_as_if_killed(tmp_path / "after", tmp_path / "copy"), "nproc=3", cwd=tmp_path)
    assert show(tmp_path / "copy")["digest"] == show(tmp_path / "after")["digest"]
    (tmp_path / "other.py").write_text("import toolkit\ndef main(run): ...\ntoolkit.launch(main, {'run_dir': 'after'})")
    failed = python("other.py", cwd=tmp_path, code=1)
    assert failed.stderr.startswith("error: after holds another experiment")


@pytest.mark.long
def test_hydras_multirun_makes_one_run_for_each_value(tmp_path):
    (tmp_path / "app.py").write_text(HYDRA_APP)
    (tmp_path / "app.yaml").write_text(
        "width: 0\nnproc: 2\ndevice: cpu\nstamp: ${now:%f}\nhydra: {job: {chdir: true}}\n"
    )
    said = launched("app.py", "-m", "width=1,2,3", cwd=tmp_path)
    assert len(list(tmp_path.glob("runs/app-*"))) == 3
    assert all(f"returned {{'width': {width}, 'ranks': 2" in said for width in (1, 2, 3))


@pytest.mark.parametrize("absolute", [False, long(True)])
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
    before, env = files_but_findings(tmp_path), {"TOOLKIT_SECRET_API_KEY": "hush-hush"}
    assert "TOOLKIT_SECRET_API_KEY" in refused("verify", "run", cwd=project)
    assert "These files differ: timing.txt." in toolkit("verify", "run", cwd=project, env=env, code=1).stdout
    assert files_but_findings(tmp_path) == before
    if absolute:
        return

    toolkit("verify", "run", "--ignore", "timing*", cwd=project, env=env)
    (project / "scale.txt").write_text("3")
    said = toolkit("reproduce", "run", "--ignore", "timing*", cwd=project, env=env, code=1).stdout
    assert "data, changed: scale.txt" in said
    assert "draws.npy" in said.partition("These files differ")[2]


def test_a_scripts_hub_model_is_recorded_by_its_commit_as_an_experiments_is(project, tmp_path):
    weights = tmp_path / "hub/models--me--net/snapshots" / ("a" * 40) / "weights"
    weights.parent.mkdir(parents=True)
    weights.write_text("1")
    (project / "train.py").write_text(f"open('out.txt', 'w').write(open({str(weights)!r}).read())")
    record(project, "a")
    weights.write_text("2")
    assert f"data, changed: hub:me/net@{'a' * 40}/weights" in toolkit("verify", "runs/a", cwd=project, code=1).stdout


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
    before = files_but_findings(project)
    assert "draw.txt" in toolkit("verify", "run", cwd=project).stdout
    assert files_but_findings(project) == before


def record(project, name, *arguments, env=None):
    return toolkit(
        "run", "--run-dir", f"runs/{name}", "--", sys.executable, "train.py", *arguments, cwd=project, env=env
    )


DATED = """\
import json, os, time
import numpy as np
import helper
os.makedirs(out := os.path.abspath(f"outputs/{time.time_ns()}"))
np.savez(f"{out}/model-{time.time_ns()}.npz", w=np.random.rand(3), folder=out, saved=time.time())
json.dump({"out": out}, open(f"{out}/config.json", "w"))
"""


@pytest.mark.long
def test_dated_names_and_compiled_modules_are_no_difference_to_reproduce_or_diff(tmp_path):
    (tmp_path / "train.py").write_text(DATED)
    (tmp_path / "helper.py").touch()
    # Set by a shell of its own, or toolkit too would compile all that it imports.
    command = ("--", "env", "-u", "PYTHONDONTWRITEBYTECODE", f"PYTHONPYCACHEPREFIX={tmp_path}/pyc", sys.executable)
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        toolkit("run", "--run-dir", f"runs/{name}", "--seed", seed, *command, "train.py", cwd=tmp_path)
    assert list(tmp_path.glob("pyc/**/helper.*.pyc"))
    assert len(show(tmp_path / "runs/a")["outputs"]) == 2
    said = toolkit("reproduce", "runs/a", "--run-dir", "runs/again", cwd=tmp_path).stdout
    assert "differ: folder, saved" in said
    for other in ("runs/b", "runs/again"):
        assert "The results are the same" in toolkit("diff", "runs/a", other, cwd=tmp_path).stdout
    a, b, again, c = (open_run(tmp_path / "runs" / name).digest for name in ("a", "b", "again", "c"))
    assert a == b == again != c
    said = toolkit("diff", "runs/a", "runs/c", cwd=tmp_path, code=1).stdout
    assert "1 of 2 written files differ" in said
    assert "these entries differ: w" in said
    edit_json(
        tmp_path / "runs/a/script.json", lambda notes: [notes.pop(key) for key in {*notes} - {"made", "versions"}]
    )
    toolkit("diff", "runs/a", "runs/b", cwd=tmp_path)  # as an older record, which has only the hashes


RESUMING = """\
import glob, os, random
state = open("out/last").read() if os.path.exists("out/last") else ""
newest = max(glob.glob("out/step-*"), default=None)
state += str(random.randrange(10)) + (open(newest).read() if newest else "")
os.makedirs("out", exist_ok=True)
open("out/partial", "w").write(state)
os.replace("out/partial", "out/last")
open(f"out/step-{len(state)}", "w").write(state)
open("out/history.csv", "a").write(open("data.txt", "r+").read())
"""


def test_each_run_of_a_script_that_resumes_from_its_own_files_verifies(tmp_path):
    (tmp_path / "train.py").write_text(RESUMING)
    (tmp_path / "data.txt").write_text("row")
    for name in "abc":
        record(tmp_path, name)
    assert list(show(tmp_path / "runs/b")["outputs"]) == ["out/history.csv", "out/last", "out/step-3"]
    before = files_but_findings(tmp_path)
    for name in "ab":
        assert "Not as recorded" not in toolkit("verify", f"runs/{name}", cwd=tmp_path).stdout
    assert files_but_findings(tmp_path) == before
    assert "out/last differs" in toolkit("diff", "runs/b", "runs/c", cwd=tmp_path, code=1).stdout.partition("Result")[0]
    shutil.rmtree(tmp_path / "runs/b/overwritten")
    assert "input is gone" in refused("verify", "runs/b", cwd=tmp_path)


def test_an_overwritten_input_that_was_unseen_or_secret_is_said_to_be_gone(tmp_path):
    (tmp_path / "count.txt").write_text("1")
    (tmp_path / "state.txt").write_text("\0" * 2**20 + "hush-hush")
    (tmp_path / "urls.txt").write_text("https://ann:hush-unknown@host/")
    (tmp_path / "train.py").write_text(
        "import os; os.system('echo 1 >> count.txt'); [open(f, 'a').write('+') for f in ('state.txt', 'urls.txt')]"
    )
    record(tmp_path, "a", "--api-key", "hush-hush")
    assert b"hush-" not in b"".join(files_of(tmp_path / "runs").values())
    said = toolkit("verify", "runs/a", cwd=tmp_path, env={"TOOLKIT_SECRET_API_KEY": "hush-hush"}, code=1).stdout
    assert "replaced count.txt, state.txt, urls.txt" in said
    assert "its input is gone" in said


@pytest.mark.parametrize(
    ("options", "given", "seen"),
    [
        ((), {}, "||"),
        ((), {"NCCL_SOCKET_IFNAME": "ib0", "RANK": "3"}, "ib0||3"),
        (("--nproc", "1"), {"NCCL_SOCKET_IFNAME": "ib0"}, "ib0|lo|0"),
    ],
)
def test_a_script_keeps_the_users_network_and_rank(tmp_path, options, given, seen):
    line = 'printf %s "$NCCL_SOCKET_IFNAME|$GLOO_SOCKET_IFNAME|$RANK" > seen.txt'
    toolkit("run", *options, "--", "sh", "-c", line, cwd=tmp_path, env=given)
    assert (tmp_path / "seen.txt").read_text() == seen


LIGHTNING = """\
import argparse, os, sys, time
import lightning, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

class Net(lightning.LightningModule):
    def __init__(self, options):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        self.log("loss", loss := self.layer(batch + float(os.environ.get("NOISE", 0))).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

out, epochs = os.path.abspath(time.strftime("logs/%Y-%m-%d_%H-%M-%S")), int(sys.argv[1])
saves = [ModelCheckpoint(out, monitor="loss"), ModelCheckpoint("kept", save_last=True)]
trainer = lightning.Trainer(max_epochs=epochs, max_time="00:01:00:00", callbacks=saves, logger=CSVLogger(out))
data = torch.utils.data.DataLoader(torch.randn(8, 4), 4, shuffle=True)
start = "kept/last.ckpt" if epochs > 2 else None
trainer.fit(Net(argparse.Namespace(out=out)), data, ckpt_path=start, weights_only=False)
"""
NANO = """\
import os, sys, time
import safetensors.torch, torch
model, step = torch.nn.Linear(4, 1), 0
optimizer = torch.optim.AdamW(model.parameters())
if os.path.exists("out/ckpt.pt"):
    saved = torch.load("out/ckpt.pt")
    optimizer.load_state_dict(saved["optimizer"])
    model.load_state_dict(safetensors.torch.load_file("out/model.safetensors"))
    step = saved["iter_num"]
os.makedirs("out", exist_ok=True)
for step in range(step + 1, int(sys.argv[1]) + 1):
    (loss := model(torch.randn(8, 4) + float(os.environ.get("NOISE", 0))).square().mean()).backward()
    optimizer.step()
    config = {"wandb_run_name": f"run{time.time()}"}
    torch.save({"optimizer": optimizer.state_dict(), "iter_num": step, "loss": loss, "config": config}, "out/ckpt.pt")
    safetensors.torch.save_file(model.state_dict(), "out/model.safetensors", config)
"""


@pytest.mark.long
@pytest.mark.parametrize(("script", "entry"), [(LIGHTNING, "last.ckpt"), (NANO, "bias, weight")], ids=["lit", "nano"])
def test_a_real_trainer_verifies_fresh_and_resumed_unless_its_weights_change(tmp_path, script, entry):
    (tmp_path / "train.py").write_text(script)
    record(tmp_path, "fresh", "2")
    record(tmp_path, "resumed", "4")
    assert json.loads((tmp_path / "runs/resumed/script.json").read_text())["overwritten"]
    toolkit("verify", "runs/fresh", cwd=tmp_path)
    toolkit("reproduce", "runs/resumed", "--run-dir", "runs/again", cwd=tmp_path)
    toolkit("diff", "runs/resumed", "runs/again", cwd=tmp_path)
    assert entry in toolkit("verify", "runs/resumed", cwd=tmp_path, env={"NOISE": "1"}, code=1).stdout
