"""Settings that would have no effect, without anything going wrong, are named."""

from harness import toolkit

PROGRAM = """\
import torch

def main(run):
    torch.manual_seed(run.config.own)
    learner = run.learner("model", torch.nn.Linear(2, 1), torch.optim.Adam)
    for step in run.steps(1):
        run.log({"val/accuracy": 0.5})
"""


def train(folder, *overrides):
    (folder / "a.py").write_text(PROGRAM)
    (folder / "a.yaml").write_text("{entry: a.main, own: 7, tensorboard: false}")
    return toolkit("train", "a.yaml", *overrides, cwd=folder).output


def test_a_fixed_seed_and_a_metric_that_is_never_logged(tmp_path):
    said = train(tmp_path, "seed=1", "checkpoint.best_metric=val/acc")
    assert said.count("seeds its generators with 7, and the config has seed=1") == 1
    assert "'val/acc', which no step logged" in said
    assert "Did you mean 'val/accuracy'?" in said


def test_neither_is_named_where_all_is_well(tmp_path):
    said = train(tmp_path, "seed=7", "checkpoint.best_metric=val/accuracy")
    assert "seeds its generators" not in said
    assert "no step logged" not in said
