import shutil

import pytest
import torch

from toolkit import ToolkitError, open_run
from toolkit.commands.init_from import pin_weights
from toolkit.config.compose import compose
from toolkit.config.keys import identity
from toolkit.record.folder import RunFolder
from toolkit.record.inheritance import HeldCheckpoint

from harness import assert_same_run, edit_json, long, refused, show, toolkit


def train(project, *overrides, **options):
    return toolkit("train", "heir.yaml", *overrides, cwd=project, **options).output


def first_weights(run):
    return torch.load(run / "output" / "first.pt")


def pinned(*overrides, goes_on=False):
    experiment = compose("heir.yaml", overrides)
    return experiment, pin_weights(experiment, goes_on)


def test_it_loads_what_fits_and_needs_its_parent_no_longer(project, parent):
    theirs, child = open_run(parent).weights(), project / "child"
    arguments = ("init_from=runs/parent", "classes=3", "run_dir=child")
    said = train(project, *arguments, env={"KILL_AT": "7"}, code=1)
    assert "head.weight was [2, 6] and is [3, 6]" in said
    assert all(first_weights(child)[name].equal(each) for name, each in theirs.items() if name.startswith("body"))
    assert torch.load(child / "output" / "optimized.pt").equal(theirs["body.0.weight"])
    assert [each.name for each in child.glob("parent/weights/*/*.safetensors")] == ["model.safetensors"]
    assert RunFolder(child).read_manifest().parent.step == 4
    shutil.rmtree(parent)
    assert "Resuming from step" in train(project, *arguments)
    toolkit("reproduce", child, "--run-dir", "again", cwd=project)
    assert_same_run(project / "again", child)


@pytest.mark.long
def test_its_copies_and_branches_keep_the_weights_too(project, parent):
    train(project, "init_from=runs/parent@12", "run_dir=child")
    shutil.rmtree(parent / "checkpoints/step-00000012")
    assert "finished already" in train(project, "init_from=runs/parent@12", "run_dir=child")
    shutil.rmtree(parent)
    toolkit("train", "child/hparams.json", "run_dir=anew", cwd=project)
    toolkit("branch", "child", "--step", 8, "run_dir=branch", cwd=project)
    shutil.rmtree(project / "child")
    assert_same_run(project / "branch", project / "anew")
    toolkit("verify", "branch", cwd=project)
    toolkit("eval", "branch", cwd=project)
    next(project.glob("anew/parent/weights/*/model.safetensors")).unlink()
    assert "model.safetensors is missing" in refused("resume", "anew", "steps=14", cwd=project)


@pytest.mark.parametrize(
    "backend",
    [long("backend=fsdp"), long("backend=ddp"), *(long(f"backend=deepspeed deepspeed.stage={n}") for n in (1, 3))],
)
def test_every_backend_starts_from_them(project, parent, backend):
    common = ("init_from=runs/parent@8", "classes=3", "steps=2")
    train(project, *common, "run_dir=plain")
    train(project, *common, *backend.split(), "nproc=2", "run_dir=child")
    torch.testing.assert_close(first_weights(project / "child"), first_weights(project / "plain"), rtol=0, atol=0)
    if show(project / "child")["guarantee"] == "exact":
        assert_same_run(project / "child", project / "plain")
    torch.testing.assert_close(*(open_run(project / each).weights()["head.weight"] for each in ("child", "plain")))


@pytest.mark.parametrize(
    ("form", "name"), [("wrapped", "0.head.weight"), long("lora", "base_model.model.head.base_layer.weight")]
)
def test_the_weights_are_found_inside_a_larger_model(project, parent, form, name):
    assert "Found under other names" in train(project, "init_from=runs/parent", f"form={form}", "steps=1", "run_dir=a")
    assert first_weights(project / "a")[name].equal(open_run(parent).weights()["head.weight"])


@pytest.mark.parametrize(
    ("override", "cause"),
    [("width=7", "do not fit 'model'"), long("name=net", "That run has 'model'"), long("form=twice", "several ways")],
)
def test_a_run_that_would_start_from_scratch_is_refused(project, parent, override, cause):
    assert cause in refused("train", "heir.yaml", "init_from=runs/parent", override, cwd=project)


def test_the_identity_rests_on_the_digest(project, parent, monkeypatch):
    monkeypatch.chdir(project)
    edit_json(parent / "manifest.json", lambda manifest: manifest.update(id="0012e345"))
    names = ("runs/parent", "latest@4", "0012e345", f"'{parent}@best'", "runs/parent/checkpoints/step-00000004")
    (same,) = {identity(pinned(f"init_from={name}")[0].config) for name in names}
    assert len({same, identity(pinned("init_from=latest@8")[0].config), identity(pinned()[0].config)}) == 3
    assert "init_from" not in pinned()[0].config
    for value, cause in (("runs/parnet", "is not a run"), ("latest@5", "has no checkpoint '5'")):
        with pytest.raises(ToolkitError, match=cause):
            pinned(f"init_from={value}")


def test_an_experiments_own_key_stays_its_own(project, parent, monkeypatch):
    monkeypatch.chdir(project)
    assert pinned("+init_from=scratch")[1] is None
    with (project / "heir.py").open("a") as code:
        code.write("\nRESUMES = lambda cfg: cfg.init_from == 'latest'\n")
    for value in ("gpt2", "org/model", "latest", "0", "runs/parent/checkpoints/step-00000004"):
        experiment, weights = pinned(f"init_from={value}")
        assert weights is None
        assert "init_digest" not in experiment.config
        assert "experiment's own" in experiment.notices[0]
    assert identity(pinned("init_from=gpt2")[0].config) != identity(pinned("init_from=scratch")[0].config)
    assert pinned("init_from=runs/parent")[1].parent.step == 4
    with pytest.raises(ToolkitError, match="is not a run"):
        pinned("init_from=runs/parnet")


def test_a_checkpoint_that_is_a_link_to_nowhere_is_damaged(tmp_path):
    checkpoints = RunFolder(tmp_path).checkpoints
    checkpoints.path.mkdir()
    checkpoints.at(4).path.symlink_to(tmp_path / "a disk that is gone")
    with pytest.raises(ToolkitError, match="is damaged"):
        HeldCheckpoint(checkpoints.at(4))


def test_no_other_weights_take_the_place_of_the_best_whose_index_is_damaged(project, parent, monkeypatch):
    monkeypatch.chdir(project)
    (parent / "checkpoints/step-00000004/checkpoint.json").write_text("{")
    with pytest.raises(ToolkitError, match="step-00000004 is damaged"):
        pinned("init_from=runs/parent")


def test_held_weights_outlive_their_checkpoint(project, parent, monkeypatch):
    monkeypatch.chdir(project)
    _, weights = pinned("init_from=runs/parent")
    shutil.rmtree(parent)
    weights.checkpoint.put_into(kept := RunFolder(project / "kept").checkpoints)
    assert kept.at(4).damage() is None
