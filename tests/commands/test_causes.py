"""A replay that fails points to the true cause."""

import pytest

from harness import long, toolkit

PROGRAM = """\
import copy, os, pathlib, torch

def main(run):
    scale = float(pathlib.Path("scale.txt").read_text())
    model = torch.nn.Linear(2, 1)
    copies = [copy.deepcopy(torch.zeros(size)) for size in range(1, 200)]
    learner = run.learner("model", model, torch.optim.Adam)
    for step in run.steps(2):
        noise = int.from_bytes(os.urandom(2)) if run.config.noisy else 0
        run.log(learner.update(lambda model, x: (model(x * scale + noise) - 1).square().mean(), [torch.ones(1, 2)]))
"""


def train(folder, noisy):
    (folder / "a.py").write_text(PROGRAM)
    (folder / "a.yaml").write_text("{entry: a.main, tensorboard: false, run_dir: run}")
    (folder / "scale.txt").write_text("2")
    toolkit("train", "a.yaml", f"+noisy={noisy}", cwd=folder)


def test_the_new_memory_of_a_deep_copy_is_no_difference(tmp_path):
    train(tmp_path, noisy=True)
    said = toolkit("verify", "run", "--locate", "nproc=1", cwd=tmp_path, code=1).output
    assert "The first operation whose output differs is aten.add.Tensor, in step" in said


OWN_WORKERS = """\
import os, torch

class Samples(list):
    def __getitem__(self, index):
        return torch.randn(2)

def main(run):
    learner, own = run.learner("model", torch.nn.Linear(2, 1), torch.optim.Adam), torch.Generator()
    data = run.loader(batches=torch.utils.data.BatchSampler(range(8), 4, False), dataset=Samples(range(8)), workers=1)
    own.manual_seed(os.getpid())
    for step in run.steps(4):
        batch = next(data)
        noise = torch.randn(2, generator=own) if step == 3 else 0
        run.log(learner.update(lambda model, x: model(x + noise).square().mean(), batch))
"""


@pytest.mark.long
def test_a_loaders_own_workers_stay_out_of_the_trace(tmp_path):
    (tmp_path / "a.py").write_text(OWN_WORKERS)
    (tmp_path / "a.yaml").write_text("{entry: a.main, tensorboard: false, run_dir: run, nproc: 1}")
    toolkit("train", "a.yaml", cwd=tmp_path)
    said = toolkit("verify", "run", "--locate", "nproc=1", cwd=tmp_path, code=1).stdout
    assert "aten.randn.generator, in step 3:\n  a.py:13: " in said
    assert "A likely cause" not in said


STOPPED = """\
import os, time, torch

class Samples(list):
    def __getitem__(self, index):
        return torch.tensor([float(os.urandom(1)[0]), float(os.urandom(1)[0])])

def main(run):
    learner = run.learner("model", torch.nn.Linear(2, 1), torch.optim.Adam)
    data = run.loader(Samples(range(8)) if run.config.where == "data" else torch.ones(8, 2), 4, 2)
    for step in run.steps(17):
        def loss(model, x):
            return model(x).square().mean() * (time.time() % 1 if step == 16 else 1)
        assert (step, run.config.where) != (3, "nowhere")
        run.log(learner.update(loss, next(data)))
"""


@pytest.mark.parametrize(("where", "line"), [("data", 5), ("loss", 12), long("nowhere", None)])
def test_locate_goes_into_the_step_that_a_run_failed_in(tmp_path, where, line):
    (tmp_path / "a.py").write_text(STOPPED)
    (tmp_path / "a.yaml").write_text(f"{{entry: a.main, tensorboard: false, run_dir: run, nproc: 2, where: {where}}}")
    stop = toolkit("train", "a.yaml", cwd=tmp_path, code=None).stderr
    assert ("toolkit verify --locate" in stop) == bool(line)
    said = toolkit("verify", "run", "--locate", cwd=tmp_path, code=int(where == "data")).stdout
    assert "The failure came after step" in said
    assert ("holds no step" if where == "data" else "after which the run failed") in said.splitlines()[-1]
    assert (
        f":\n  a.py:{line}: " if line else "No operation differs between the reruns.\nThe replay ended at step 2"
    ) in said


RARE = """\
import os, torch

def main(run):
    learner = run.learner("model", torch.nn.Linear(2, 1), torch.optim.Adam)
    for step in run.steps(4):
        noise = int.from_bytes(os.urandom(3)) / 2**24
        struck = step == 3 and os.environ["STRIKE"] == os.environ["WORLD_SIZE"]
        run.log(learner.update(lambda model, x: (model(x) - noise * struck).square().mean(), [torch.ones(1, 2)] * 2))
"""


@pytest.mark.parametrize(
    ("nproc", "original", "replays", "words"), [(1, 1, 0, "a rare chance in the original"), (2, 0, 1, "now and then")]
)
def test_chance_that_the_reruns_do_not_meet_is_not_blamed_on_something_else(tmp_path, nproc, original, replays, words):
    """It strikes where STRIKE is the number of ranks."""
    (tmp_path / "a.py").write_text(RARE)
    (tmp_path / "a.yaml").write_text("{entry: a.main, tensorboard: false, run_dir: run}")
    toolkit("train", "a.yaml", f"nproc={nproc}", cwd=tmp_path, env={"STRIKE": str(original)})
    said = toolkit("verify", "run", "--locate", "nproc=1", cwd=tmp_path, env={"STRIKE": str(replays)}, code=1).stdout
    assert words in said
    assert "The cause is the rank count" not in said
    assert "without a seed:\n  a.py:6: noise" in said


def test_data_that_is_changed_or_missing_is_named_last(tmp_path):
    train(tmp_path, noisy=False)
    (tmp_path / "scale.txt").write_text("3")
    changed = toolkit("verify", "run", cwd=tmp_path, code=1).stdout
    assert "different (other data)" in toolkit("ls", ".", cwd=tmp_path).stdout
    assert "so send that too: scale.txt" in toolkit("pack", "run", cwd=tmp_path).stdout
    (tmp_path / "scale.txt").unlink()
    missing = toolkit("verify", "run", cwd=tmp_path, code=1).stdout
    assert "(data, changed: scale.txt). Put those in place." in changed.splitlines()[-2]
    assert "(data, missing: scale.txt). Put those in place." in missing.splitlines()[-2]
    assert "--locate" not in changed
    assert "due to the workers" not in missing
