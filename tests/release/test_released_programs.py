"""The built-in experiments and the released manuals' programs end on the same bits with each release and today."""

import os
import shutil
import subprocess
import sys

import pytest

from harness import TOOLKIT, code_block, rows, show

pytestmark = pytest.mark.long

# Each at its default size, so that the shipped configs are compared too.
BUILT_IN = {
    "mipnerf_dyn": ["mipnerf_dyn", "data.downscale=4", "evaluation.animation_frames=2"],
    "mipnerf_pose-snarf": ["mipnerf_pose", "pos_enc=snarf", "data.downscale=8"],
    "mipnerf_pose-narf": ["mipnerf_pose", "pos_enc=narf", "data.downscale=8"],
    "dialog_lm": ["dialog_lm", "data.held_out=0.02", "samples={count:2,new_tokens:10}"],
}
# Today's defaults are quicker. These are the released ones.
RELEASED_RECIPES = {
    "mipnerf_dyn": [
        "data.object_repeats=1",
        "model={intervals:24,train_coarse:true}",
        "optimizer={name:adam,lr:1e-2,final_lr:1e-3,decay:exponential,warmup_steps:50,warp_lr_factor:0.2}",
    ]
}
FEW_STEPS = ["steps=6", "nproc=2", "run_dir=run"]


@pytest.fixture
def compare(release, tmp_path):
    """Runs a command that records into ./run, first with the release and then with today's code."""

    def end_of(command, files, env):
        # One path serves both, since a config or an output may hold it.
        project = tmp_path / "project"
        shutil.rmtree(project, ignore_errors=True)
        project.mkdir()
        for name, text in files.items():
            (project / name).write_text(text)
        done = subprocess.run(command, cwd=project, env=os.environ | env, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        shown = show(project / "run")
        assert shown["digest"]
        # The release's digest of a script is of its files' bytes, and today's is of their contents.
        outputs = project / "run/outputs.json"
        bits = outputs.read_text() if outputs.exists() else shown["digest"]
        return bits, shown["guarantee"], [row | {"fingerprint": None} for row in rows(project / "run")]

    def compare(*command, files=None, only_today=()):
        assert end_of(command, files or {}, release.env) == end_of([*command, *only_today], files or {}, {})

    return compare


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_experiment(compare, name):
    compare(*TOOLKIT, "train", *BUILT_IN[name], *FEW_STEPS, only_today=RELEASED_RECIPES.get(name, ()))


@pytest.mark.parametrize("alg", ["ppo", "bc"])
def test_ppo_sentiment(compare, tmp_path, alg):
    from experiments.tiny_models import save_tiny_models

    save_tiny_models(tmp_path)
    models = [f"policy.model={tmp_path / 'policy'}", f"reward.model={tmp_path / 'reward'}"]
    sizes = ["policy={tuned_layers:1,new_tokens:12}", "evaluation.episodes=40"]
    compare(*TOOLKIT, "train", "ppo_sentiment", f"alg={alg}", *models, *sizes, *FEW_STEPS)


def test_the_readmes_experiment(compare, release):
    page = release.checkout / "README.md"
    files = {"sine.py": code_block(page, "def main"), "sine.yaml": code_block(page, "entry:", language="yaml")}
    compare(*TOOLKIT, "train", "sine.yaml", "nproc=3", "run_dir=run", files=files)


@pytest.mark.parametrize("release", [2], ids=["0.2.0"], indirect=True)
@pytest.mark.parametrize(
    ("page", "containing"), [("tutorial", "def main"), ("recipes", "def contrast"), ("recipes", "def optimizers")]
)
def test_a_program_of_the_later_manual(compare, release, page, containing):
    files = {
        "program.py": code_block(release.checkout / "docs" / f"{page}.md", containing),
        "program.yaml": code_block(release.checkout / "docs" / "tutorial.md", "entry:", language="yaml"),
    }
    compare(*TOOLKIT, "train", "program.yaml", "entry=program.main", *FEW_STEPS, files=files)


def test_the_script_before_its_port(compare, release):
    files = {"before.py": code_block(release.checkout / "docs" / "porting.md", "DistributedDataParallel(")}
    compare(*TOOLKIT, "run", "--run-dir", "run", "--nproc", "2", "--", sys.executable, "before.py", files=files)


def test_the_script_after_its_port(compare, release):
    files = {"after.py": code_block(release.checkout / "docs" / "porting.md", "toolkit.launch(")}
    compare(sys.executable, "after.py", "--nproc=2", "--run-dir=run", files=files)
