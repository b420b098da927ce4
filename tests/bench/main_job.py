"""`toolkit train mipnerf_dyn`, as a whole, beside an earlier commit's."""

import statistics
import sys
from pathlib import Path

from toolkit import open_run

sys.path.append(str(Path(__file__).parents[1]))

import released
from harness import SHARED
from starting import cpu_seconds

CAPTURED = {"hand": SHARED / "data/nrnerf_hand", "chair": SHARED / "data/chair"}
SEEDS = 3


def train(folder, overrides, python_path):
    folder.mkdir()
    command = [sys.executable, "-m", "toolkit", "train", "mipnerf_dyn", "nproc=2", "run_dir=run", *overrides]
    seconds = cpu_seconds(*command, cwd=folder, python_path=python_path)
    return open_run(folder / "run").latest["val/psnr"], seconds


def measure(scratch):
    """For each scene: today's PSNRs, the release's, and the mean CPU time of each."""
    assert released.export(released.COMMITS[2], Path(scratch)), "git's history lacks the release"
    sides = {"today": "", "release": released.install(Path(scratch))}
    scenes = {"spheres": []} | {name: [f"data.root={root}"] for name, root in CAPTURED.items() if root.exists()}
    for scene, overrides in scenes.items():
        found = {side: [] for side in sides}
        for seed in range(SEEDS):
            for side in sorted(sides, reverse=seed % 2):
                folder = Path(scratch, f"{scene}-{side}-{seed}")
                found[side].append(train(folder, [*overrides, f"seed={seed}"], sides[side]))
        scores = ([score for score, _ in found[side]] for side in sides)
        yield scene, *scores, *(statistics.mean(seconds for _, seconds in found[side]) for side in sides)
