"""Programs that list a folder, or keep a file open."""

import glob
import json
import os
import shutil
import time
from pathlib import Path

import torch
from parts import train


def listings(run):
    with os.scandir("shelf") as entries:
        scanned = [each.name for each in entries if each.is_file()]
    found = {
        "listdir": os.listdir("shelf"),  # noqa: PTH208
        "bytes": [each.decode() for each in os.listdir(b"shelf")],  # noqa: PTH208
        "scandir": scanned,
        "walk": next(os.walk("shelf"))[2],
        "glob": glob.glob("*", root_dir="shelf"),  # noqa: PTH207
        "iterdir": [each.name for each in Path("shelf").iterdir()],
        "rglob": [each.name for each in Path("shelf").rglob("*")],
    }
    shutil.rmtree(shutil.copytree("shelf", run.output_dir / "copy"))
    (run.output_dir / "found.json").write_text(json.dumps(found))


class Records:
    def __init__(self, file):
        self.file = file

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.file.seek(100 + index)
        time.sleep(0.001)
        return torch.tensor([self.file.read(1)[0] / 256, 1.0])


def open_records(run):
    with Path("records.bin").open(run.config.way, buffering=0) as file:
        train(run, samples=Records(file))


def own_workers(run):
    with Path("records.bin").open("rb", buffering=0) as file:
        file.seek(7)
        loader = torch.utils.data.DataLoader(Records(file), 200, num_workers=1, multiprocessing_context="fork")
        run.log(rows=len(*loader), position=file.tell())
