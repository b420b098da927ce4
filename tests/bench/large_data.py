"""What data sets of many files or many Python objects cost, beside the same program in plain torch."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

from starting import HERE, cpu_seconds

BATCH = 100


def write_files(folder, count, content_of, suffix):
    generator = random.Random(0)
    for number in range(count):
        path = folder / f"{number % 100:02d}" / f"{number:07d}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        content_of(path, generator)
    os.sync()


def warm_up(folder):
    """Or whoever comes first would pay for the disk, and for the files' access times."""
    for path in folder.glob("*/*"):
        path.read_bytes()


def tiny_file(path, generator):
    path.write_bytes(generator.randbytes(64))


def small_jpeg(path, generator):
    from PIL import Image

    Image.frombytes("RGB", (16, 16), generator.randbytes(768)).resize((128, 128), Image.BICUBIC).save(path)


def label(path, generator):
    path.write_text(json.dumps({"class": generator.randrange(10), "box": [generator.random() for _ in range(4)]}))


def measure(scratch):
    """Yields a name, our figure, and what it stands against."""
    project = Path(scratch, "large")
    project.mkdir()
    shutil.copy(HERE / "large_data_programs.py", project / "programs.py")
    runs = (f"runs/{number}" for number in range(10**6))

    def train(entry, **keys):
        (project / "run.yaml").write_text(json.dumps({"entry": f"programs.{entry}", "nproc": 1} | keys))
        run = next(runs)
        return project / run, cpu_seconds(
            sys.executable, "-m", "toolkit", "train", "run.yaml", f"run_dir={run}", cwd=project
        )

    def epoch(folder, count, workers):
        keys = {"folder": folder, "steps": count // BATCH, "workers": workers}
        warm_up(project / folder)
        run, ours = train("epoch", **keys, checkpoint={"every": 100})
        warm_up(project / folder)
        return run, ours, cpu_seconds(sys.executable, "programs.py", json.dumps(keys), cwd=project)

    for count in (20_000, 200_000):
        shutil.rmtree(project / "tiny", ignore_errors=True)
        write_files(project / "tiny", count, tiny_file, ".bin")
        run, *seconds = epoch("tiny", count, 0)
        yield f"An epoch over {count:,} tiny files, in CPU time against plain torch", *seconds

    began = time.perf_counter()
    longer = [sys.executable, "-m", "toolkit", "resume", run, f"steps={count // BATCH + 1}"]
    subprocess.run(longer, cwd=project, check=True, capture_output=True)
    extending, began = time.perf_counter() - began, time.perf_counter()
    shutil.copytree(project / "tiny", project / "copy")
    yield "Extending that run by one step, against one copy of its data", extending, time.perf_counter() - began
    for name in ("tiny", "copy"):
        shutil.rmtree(project / name)

    write_files(project / "pictures", 20_000, small_jpeg, ".jpg")
    yield "An epoch over 20,000 small JPEGs with two workers, in CPU time", *epoch("pictures", 20_000, 2)[1:]
    shutil.rmtree(project / "pictures")

    write_files(project / "labels", 20_000, label, ".json")
    run, _ = train("epoch", folder="labels", steps=1, workers=0)
    yield "JSON labels that are copied as source, of all", len(list(run.glob("source/**/*.json"))), 20_000
    shutil.rmtree(project / "labels")

    train("records", count=10**6, checkpoint={"every": 30})
    first_steps, checkpoint, making = json.loads((project / "seconds.json").read_text())
    yield "A million Python records: the first 29 steps, against making the records", first_steps, making
    yield "The same: a checkpoint", checkpoint, making
