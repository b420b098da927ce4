import json

import pytest

from harness import toolkit

PROGRAM = """
import torch


def main(run):
    learner = run.learner("model", torch.nn.Linear(2, 1), lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    batches = run.loader(torch.ones(4, 2), 4, 2)
    for _ in run.steps(1):
        learner.update(lambda model, micro_batch: model(micro_batch).mean(), next(batches))
    groups = torch.distributed.distributed_c10d._world.pg_map
    return [group._get_backend(torch.device("cpu")).options._timeout.days for group in groups]
"""


@pytest.mark.long
@pytest.mark.parametrize("stage", [0, 3])
def test_the_groups_that_deepspeed_makes_wait_as_long_as_ours(tmp_path, stage):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "program.yaml").write_text("entry: program.main\n")
    settings = ("backend=deepspeed", f"deepspeed.stage={stage}", "device=cpu", "nproc=2", "run_dir=run")
    toolkit("train", "program.yaml", *settings, cwd=tmp_path)
    days = json.loads((tmp_path / "run" / "result.json").read_text())
    assert len(days) > 1
    assert set(days) == {20}
