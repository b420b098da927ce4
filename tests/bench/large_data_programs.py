"""The programs that `large_data.py` times. As a script, it is the first of them in plain torch."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

BATCH = 100


class Files(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(map(str, Path(folder).glob("*/*")))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if self.paths[index].endswith(".jpg"):
            pixels = np.array(Image.open(self.paths[index]).convert("RGB").resize((64, 64)))
            return torch.from_numpy(pixels).permute(2, 0, 1) / 255
        return torch.frombuffer(bytearray(Path(self.paths[index]).read_bytes()[:64]), dtype=torch.uint8) / 255


def model_for(folder):
    if folder != "pictures":
        return nn.Linear(64, 1)
    layers = (each for sizes in ((3, 16), (16, 32), (32, 64)) for each in (nn.Conv2d(*sizes, 3, 2), nn.ReLU()))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 1))


def loss(model, batch):
    return model(batch).square().mean()


def epoch(run):
    learner = run.learner("model", model_for(run.config.folder), torch.optim.Adam)
    data = run.loader(Files(run.config.folder), BATCH, workers=run.config.workers)
    for _ in run.steps(run.config.steps):
        run.log(learner.update(loss, next(data)))


def plain_epoch(folder, steps, workers):
    torch.set_num_threads(1)
    optimizer = torch.optim.Adam((model := model_for(folder)).parameters())
    for batch in torch.utils.data.DataLoader(Files(folder), BATCH, shuffle=True, num_workers=workers):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()


class Records(torch.utils.data.Dataset):
    def __init__(self, count):
        self.records = [{"text": f"sample {n}", "label": n % 10, "box": [n / count, 0.5]} for n in range(count)]

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return torch.tensor(self.records[index]["box"])


def records(run):
    began = time.process_time()
    dataset = Records(run.config.count)
    making = time.process_time() - began
    learner = run.learner("model", nn.Linear(2, 1), torch.optim.Adam)
    data = run.loader(dataset, BATCH)
    times = {0: time.process_time()}
    for step in run.steps(61):
        times[step] = time.process_time()
        learner.update(loss, next(data))
    Path("seconds.json").write_text(json.dumps([times[30] - times[0], times[61] - times[60], making]))


if __name__ == "__main__":
    plain_epoch(**json.loads(sys.argv[1]))
