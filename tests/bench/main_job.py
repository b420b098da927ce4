"""`toolkit train mipnerf_dyn`, as a whole, beside an earlier commit's."""

import statistics
import subprocess
import sys
from pathlib import Path

from toolkit import open_run

from starting import HERE, cpu_seconds

ROOT = HERE.parents[1]
RELEASE = "774dd02"
CAPTURED = {"hand": ROOT.parent / "shared/data/nrnerf_hand", "chair": ROOT.parent / "shared/data/chair"}


def install_release(scratch):
    checkout, installed = Path(scratch, "release"), Path(scratch, "installed")
    checkout.mkdir()
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x"], cwd=checkout, input=archive, check=True)
    offline = ["-q", "--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", installed, checkout], check=True)
    return installed


def train(folder, overrides, python_path):
    folder.mkdir()
    command = [sys.executable, "-m", "toolkit", "train", "mipnerf_dyn", "nproc=2", "run_dir=run", *overrides]
    seconds = cpu_seconds(*command, cwd=folder, python_path=python_path)
    return open_run(folder / "run").latest["val/psnr"], seconds


def measure(scratch, seeds=3):
    """For each scene: today's PSNRs, the release's, and the mean CPU time of each."""
    sides = {"today": "", "release": install_release(scratch)}
    scenes = {"spheres": []} | {name: [f"data.root={root}"] for name, root in CAPTURED.items() if root.exists()}
    for scene, overrides in scenes.items():
        found = {side: [] for side in sides}
        for seed in range(seeds):
            for side in sorted(sides, reverse=seed % 2):
                folder = Path(scratch, f"{scene}-{side}-{seed}")
                found[side].append(train(folder, [*overrides, f"seed={seed}"], sides[side]))
        scores = ([score for score, _ in found[side]] for side in sides)
        yield scene, *scores, *(statistics.mean(seconds for _, seconds in found[side]) for side in sides)
