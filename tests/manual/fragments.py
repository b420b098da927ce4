"""The manual's blocks of Python, and how each is tested.

A block is either one of the `files` that a page's command lines use, or has an entry under some text of its own:

    [code]
    'def main' = { test = "tests/test_a.py::test_b" }        # another test runs it
    'run.log(' = {}                                          # run it in the program below, and expect an exact run
    'wrong' = { after = "train()", code = 2, says = "..." }  # add a line after it, and expect this stop

`before` is a line before it, and `overrides` go to the command. With `parent`, the run has an `init_from`.
"""

import re
import textwrap
from dataclasses import dataclass

from manual.lines import PAGES, plan_of

from harness import code_block, toolkit

PROGRAM = """\
import copy, itertools, types
import numpy as np, torch
from torch import nn


def main(run):
    points, losses = torch.randn(64, 4), []

    def loss_fn(model, x):
        return model(x).square().mean()

    def train(dataset=points):
        batches = run.loader(dataset, 8, 2)
        for step in run.steps(3):
            learner.update(loss_fn, next(batches))

{body}
"""
LEARNER = "learner, data = run.learner('model', nn.Linear(4, 4), torch.optim.Adam), run.loader(points, 8, 2)"


@dataclass(frozen=True)
class Fragment:
    before: str = ""
    after: str = ""
    overrides: str = ""
    parent: bool = False
    code: int = 0
    says: str = "(exact)"
    test: str | None = None
    why_not: str | None = None


def blocks_of(name):
    return re.findall(r"```python\n(.*?)```", PAGES[name].read_text(), re.DOTALL)


def fragments_of(name):
    return {text: Fragment(**entry) for text, entry in plan_of(name).get("code", {}).items()}


def run_fragment(name, text, folder):
    fragment, block = fragments_of(name)[text], code_block(PAGES[name], text)

    def train(lines, *overrides, code=0):
        (folder / "shown.py").write_text(PROGRAM.format(body=textwrap.indent("\n".join(lines), "    ")))
        (folder / "shown.yaml").write_text("{entry: shown.main, nproc: 2, device: cpu, tensorboard: false}")
        return toolkit("train", "shown.yaml", *overrides, cwd=folder, code=code).output

    overrides = fragment.overrides.split()
    if fragment.parent:
        train([LEARNER, "train()"], "run_dir=parent")
        overrides.append("init_from=parent")
    lines = ["" if "run.learner(" in block else LEARNER, fragment.before, block, fragment.after]
    assert fragment.says in train(lines, *overrides, code=fragment.code)
