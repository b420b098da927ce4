"""A mistyped key of ours is refused, unless the experiment reads it."""

import runpy
import sys

import pytest

from toolkit import ToolkitError
from toolkit.commands.train import prepare
from toolkit.config.compose import compose
from toolkit.record.provenance.source import take_snapshot

from harness import refused

NOTHING = "def main(run):\n    pass\n"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Makes a run's record, and starts no rank."""
    monkeypatch.chdir(tmp_path)

    def start(settings, code=NOTHING, overrides=(), **modules):
        for name, text in (modules | {"mine": code}).items():
            (tmp_path / f"{name}.py").write_text(text)
        (tmp_path / "mine.yaml").write_text(f"entry: mine.main\n{settings}\n")
        experiment = compose("mine.yaml", overrides)
        return prepare(experiment, take_snapshot(experiment.config, tmp_path, experiment.secrets), False)

    return start


@pytest.mark.parametrize(
    ("setting", "meant"),
    [
        ("precison: bf16", "precision"),
        ("percision: 16", "precision"),
        ("Seed: 3", "seed"),
        ("sede: 3", "seed"),
        ("chekpoint: {every: 5}", "checkpoint"),
        ("chekpoint:", "checkpoint"),
        ("checkpoints: {every: 5}", "checkpoint"),
        ("checkpoint.every: 5", "checkpoint: {every: ...}"),
        ("run-dir: here", "run_dir"),
        ("n_proc: 2", "nproc"),
        ("worker: 2", "workers"),
        ("determinsm: {tf32: true}", "determinism"),
    ],
)
def test_a_slip_is_refused_before_anything_is_written(start, tmp_path, setting, meant):
    with pytest.raises(ToolkitError) as error:
        start(setting)
    assert f"Did you mean '{meant}'?" in str(error.value)
    assert not (tmp_path / "runs").exists()


def test_only_code_that_the_entry_reaches_counts(start):
    code = '"""Seed is set."""\ndef other(run):\n    run.config.Seed\n' + NOTHING + "# Seed\n"
    with pytest.raises(ToolkitError, match="Did you mean 'seed'"):
        start("", code, ["+Seed=3"], unrelated="def main(run):\n    run.config.Seed\n")


@pytest.mark.parametrize(
    ("settings", "code", "helper"),
    [
        ("Seed: 3", "def main(run):\n    run.config.Seed\n", ""),
        ("Seed: 3", "def main(run):\n    run.config.get('Seed', 1)\n", ""),
        ("Seed: 3", "def main(run):\n    '{Seed}'.format(**run.config)\n", ""),
        ("Seed: 3\nseed: ${Seed}", NOTHING, ""),
        ("Seed: 3\nnames: ['a${Seed}']", NOTHING, ""),
        ("Seed: 3", "from helper import Settings\n" + NOTHING, "class Settings:\n    Seed: int\n"),
        ("Seed: 3", "import helper\ndef main(run):\n    helper.f(**run.config)\n", "def f(Seed, **rest): ...\n"),
        ("Seed: 3\nmodel: {_target_: helper.f}", NOTHING, "def f(config):\n    config.Seed\n"),
        ("Seed: 3", "import sys\nsys.path.append('..')\nimport a_neighbour\n" + NOTHING, ""),
        ("seeds: [1, 2]\nspeed: 3\ndevices: auto\ncheckpoints: /a\nnum_workers: 2\nentropy: 0.1\ntag: a", NOTHING, ""),
    ],
)
def test_a_harmless_config_starts(start, settings, code, helper):
    assert start(settings, code, helper=helper).holds_a_run()


def test_code_that_git_ignores_counts(start, tmp_path):
    (tmp_path / ".gitignore").write_text("private.py\n")
    assert start("Seed: 3", "import private\n" + NOTHING, private="class Settings:\n    Seed: int\n").holds_a_run()


def test_a_past_runs_config_is_taken_as_it_is(start, tmp_path):
    experiment = compose(str(start("Seed: 3\nseed: ${Seed}").hparams))
    assert prepare(experiment, take_snapshot(experiment.config, tmp_path, experiment.secrets), False).holds_a_run()


def test_the_command_refuses_it(project):
    assert "Did you mean 'precision'?" in refused("train", "checks", "+precison=bf16", cwd=project)
    assert not (project / "runs").exists()


@pytest.mark.parametrize(
    "config",
    [
        "{'precison': 'bf16'}",
        "dict(precison='bf16')",
        "Settings()",
        "parser.parse_args([])",
    ],
)
def test_launch_refuses_a_key_that_a_script_only_states(tmp_path, monkeypatch, config):
    fields = "@dataclasses.dataclass\nclass Settings:\n    precison: str = 'bf16'" if config == "Settings()" else ""
    script = f"""\
import argparse, dataclasses, toolkit
{fields}
parser = argparse.ArgumentParser()
parser.add_argument("--precison", default="bf16")
{NOTHING}
toolkit.launch(main, {config})
"""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    (tmp_path / "mine.py").write_text(script)
    with pytest.raises(ToolkitError, match="Did you mean 'precision'"):
        runpy.run_path("mine.py", run_name="__main__")
    assert not (tmp_path / "runs").exists()
