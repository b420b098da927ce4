"""Which of toolkit's files an ordinary step enters, and which of its packages a run has loaded."""

import sys
from pathlib import Path

import torch
from torch import nn

import toolkit


def main(run):
    model = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.1), nn.Linear(8, 1))
    learner = run.learner("model", model, lambda parameters: torch.optim.AdamW(parameters, 0.01), clip=1.0)
    data, files, root = run.loader(torch.randn(512, 2), 8, 2), set(), Path(toolkit.__file__).parent
    for step in run.steps(31):
        sys.setprofile((lambda frame, *_: files.add(frame.f_code.co_filename)) if step == 29 and run.is_main else None)
        run.log(learner.update(lambda model, x: model(x).square().mean(), next(data)))
    return sorted(str(Path(each).relative_to(root)) for each in files if Path(each).is_relative_to(root))
