"""Which of toolkit's files an ordinary step enters."""

import sys
from pathlib import Path

import torch
from torch import nn

import toolkit


def main(run):
    model = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.1), nn.Linear(8, 1))
    learner = run.learner("model", model, lambda parameters: torch.optim.AdamW(parameters, 0.01), clip=1.0)
    data, root = run.loader(torch.randn(512, 2), 8, 2), Path(toolkit.__file__).parent
    files = {step: set() for step in range(27, 31)}
    for step in run.steps(31):
        seen = files.get(step) if run.is_main else None
        sys.setprofile(None if seen is None else lambda frame, *_, seen=seen: seen.add(frame.f_code.co_filename))
        run.log(learner.update(lambda model, x: model(x).square().mean(), next(data)))
    # Now and then a step also reports its progress.
    ordinary = map(Path, set.intersection(*files.values()))
    return sorted(str(each.relative_to(root)) for each in ordinary if each.is_relative_to(root))
