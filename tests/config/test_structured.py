"""Structured configs, and the values that a set-up fills in for `???`."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from enum import Enum, StrEnum
from pathlib import Path
from typing import Any, Literal

import pytest
from omegaconf import MISSING, OmegaConf

from toolkit import ToolkitError
from toolkit.commands.launch import _as_config
from toolkit.config.compose import compose_mapping
from toolkit.config.hydra_job import HydraJob
from toolkit.config.keys import identity
from toolkit.config.structured import as_hydra_gives

from harness import assert_same_run, copy_as_if_killed, edit_json, files_of, refused, rows, show, toolkit


class Act(Enum):
    relu = 1
    tanh = 2


class Norm(StrEnum):
    LAYER = "layer norm"
    NONE = "none"


@dataclass(frozen=True)
class Layer:
    width: int = 1
    act: Act = Act.relu


@dataclass(frozen=True)
class Gated(Layer):
    gates: int = 2


@dataclass
class Auth:
    token_file: Path = Path("token.txt")


@dataclass
class Everything:
    nproc: int = 1
    act: Act = Act.tanh
    norm: Norm = Norm.LAYER
    same_norm: Norm = "${norm}"
    folder: Path = Path("a/b")
    below: Path = "${folder}/c"
    either: str | Path = Path("d")
    anything: Any = field(default_factory=lambda: {"act": Act.relu, "paths": [Path("e")], "layer": Layer(7)})
    head: Layer = Gated(3)
    same_head: Layer = "${head}"
    spare: Layer | None = None
    layers: list[Layer] = field(default_factory=lambda: [Layer(), Gated(act=Act.tanh)])
    by_name: dict[str, Layer] = field(default_factory=lambda: {"first": Gated()})
    by_act: dict[Act, Path] = field(default_factory=lambda: {Act.tanh: Path("f")})
    betas: tuple[float, float] = (0.9, 1)
    auth: Auth = field(default_factory=Auth)


def stored(config):
    return json.loads(json.dumps(compose_mapping("app", _as_config(config), "app.main", HydraJob()).config))


def test_the_record_gives_back_what_omegaconf_makes_of_the_dataclass():
    expected = OmegaConf.to_object(OmegaConf.structured(Everything))
    for given in (Everything(), OmegaConf.structured(Everything)):
        config = as_hydra_gives(stored(given), pytest.fail)
        assert repr(OmegaConf.to_object(config)) == repr(expected)
        assert (OmegaConf.get_type(config), OmegaConf.get_type(config, "head"), config.seed) == (Everything, Gated, 0)


def test_a_later_override_gets_the_declared_type():
    changed = {"act": "relu", "spare": {"act": "tanh"}, "nproc": "auto", "folder": MISSING}
    record = stored(Everything()) | changed
    record["layers"].append({"width": 5})
    config = as_hydra_gives(record, pytest.fail)
    assert (config.act, config.nproc, OmegaConf.is_missing(config, "folder")) == (Act.relu, "auto", True)
    assert OmegaConf.to_object(config.spare) == Layer(act=Act.tanh)
    assert OmegaConf.to_object(config.layers)[1:] == [Gated(act=Act.tanh), Layer(5)]
    with pytest.raises(ToolkitError, match=r"'head.act' does not fit .* expected one of \[relu, tanh\]"):
        as_hydra_gives(record | {"head": {"act": "gelu"}}, pytest.fail)


def test_classes_with_equal_values_make_other_experiments():
    @dataclass(frozen=True)
    class Twin(Layer):
        pass

    assert identity(stored(Everything(head=Layer()))) != identity(local := stored(Everything(head=Twin())))
    notices = []
    assert as_hydra_gives(local, notices.append).head.act == Act.relu
    assert "'head' arrives as plain data" in notices[0]


def test_a_dataclass_that_omegaconf_does_not_take_keeps_the_classes_within_it():
    @dataclass
    class Loose:
        mode: Literal["a", "b"] = "a"
        folder: Path = Path("a")
        head: Layer = Gated()

    config = as_hydra_gives(stored(Loose()), pytest.fail)
    assert (config.mode, config.folder, OmegaConf.to_object(config.head)) == ("a", Path("a"), Gated())


APP = """\
import enum, pathlib, torch, toolkit
from dataclasses import dataclass, field
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

class Act(enum.Enum):
    relu = 1
    tanh = 2

@dataclass
class Net:
    act: Act = Act.tanh

@dataclass
class Schema:
    steps: int = 2
    notes: pathlib.Path = pathlib.Path("notes")
    net: Net = field(default_factory=Net)

ConfigStore.instance().store(name="schema", node=Schema)

def main(run):
    cfg = run.config
    run.track(model=torch.nn.Linear(1, 1))
    seen = [cfg.net.act, cfg.notes, OmegaConf.get_type(cfg).__name__, OmegaConf.to_object(cfg.net)]
    if isinstance(cfg.net.act, Act):
        assert run.settings(Schema) == OmegaConf.to_object(cfg)
    for _ in run.steps(cfg.steps):
        run.log(seen=repr(seen))
    print("seen", seen)

if __name__ == "__main__":
    toolkit.launch(main, OmegaConf.merge(OmegaConf.create({"run_dir": "run"}), OmegaConf.structured(Schema)))
"""
TYPED = "[<Act.tanh: 2>, PosixPath('notes'), 'Schema', Net(act=<Act.tanh: 2>)]"
TRAIN = ("train", "app.yaml", "checkpoint.every=1", "run_dir=run")


@pytest.fixture
def project(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "app.yaml").write_text("defaults: [schema, _self_]\nentry: app.main")
    return tmp_path


def test_a_structured_config_arrives_typed_in_training_resuming_evaluating_and_replaying(project):
    toolkit(*TRAIN, cwd=project)
    assert [row["seen"] for row in rows(project / "run")] == [TYPED] * 2
    toolkit("resume", copy_as_if_killed(project / "run", project / "copy"), cwd=project)
    assert_same_run(project / "copy", project / "run")
    assert TYPED.replace("tanh: 2", "relu: 1") in toolkit("eval", "run", "net.act=relu", cwd=project).output
    toolkit("reproduce", "run", cwd=project)


@pytest.mark.long
def test_the_classes_of_a_launching_script_are_found(project):
    subprocess.run([sys.executable, "app.py"], cwd=project, check=True)
    assert rows(project / "run")[-1]["seen"] == TYPED


@pytest.mark.long
def test_a_run_of_an_earlier_format_goes_on_with_plain_data(project):
    toolkit(*TRAIN, cwd=project)
    edit_json(project / "run/hparams.json", lambda config: config.pop("config_classes"))
    edit_json(project / "run/manifest.json", lambda manifest: manifest.update(format_version=2))
    shutil.rmtree(project / "run/checkpoints")
    edit_json(project / "run/manifest.json", lambda manifest: manifest["attempts"][-1].update(status="running"))
    toolkit(*TRAIN, cwd=project)
    assert rows(project / "run")[-1]["seen"] == "['tanh', 'notes', 'dict', {'act': 'tanh'}]"


FILLING = """\
import os, torch

def main(run):
    run.config.loss.shift, run.config.plots = float(os.environ["SHIFT"]), str(run.output_dir / "plots")
    run.config.db.password = os.environ["SHIFT"] + "-hush-Zq7"
    run.track(model=torch.nn.Linear(1, 1))
    for _ in run.steps(2):
        pass
"""


def test_what_the_set_up_fills_in_is_recorded_and_a_resume_must_fill_in_the_same(tmp_path):
    (tmp_path / "app.py").write_text(FILLING)
    (tmp_path / "app.yaml").write_text("entry: app.main\nloss: {shift: '???'}\nplots: ???\ndb: {password: '???'}")
    toolkit(*TRAIN, cwd=tmp_path, env={"SHIFT": "1"})
    filled = json.loads((tmp_path / "run/cfgs/filled-in.json").read_text())
    assert (filled["loss"], filled["plots"]) == ({"shift": 1.0}, "<output_dir>/plots")
    assert not [name for name, content in files_of(tmp_path / "run").items() if b"1-hush" in content]
    same, other = (copy_as_if_killed(tmp_path / "run", tmp_path / name) for name in ("same", "other"))
    toolkit("resume", same, cwd=tmp_path, env={"SHIFT": "1.0"})  # in another folder, and with another password
    assert_same_run(same, tmp_path / "run")
    change = "loss.shift, which the set-up fills in: was 1.0, is 2.0"
    assert change in refused("resume", other, cwd=tmp_path, env={"SHIFT": "2"})
    toolkit("resume", other, "--allow-changes", cwd=tmp_path, env={"SHIFT": "2"})
    assert show(other)["guarantee"] == "recorded"
    assert json.loads((other / "cfgs/filled-in.json").read_text())["loss"] == {"shift": 2.0}
    compared = toolkit("diff", "run", other, cwd=tmp_path).stdout
    assert [line for line in compared.splitlines() if "loss.shift (filled in)" in line and "2.0" in line]
