"""Config trees that were written for @hydra.main."""

import json
import sys

import pytest
from omegaconf import OmegaConf

from toolkit import ToolkitError
from toolkit.cli.main import main
from toolkit.commands.sweep import expand
from toolkit.commands.train import train
from toolkit.config.clashes import with_own_values
from toolkit.config.compose import compose, compose_mapping
from toolkit.config.entry_process import end_entry_processes
from toolkit.config.hydra_job import HydraJob
from toolkit.config.keys import identity
from toolkit.config.missing import filled_in
from toolkit.core.source_import import load_entry

from harness import assert_same_run, copy_as_if_killed, files_of, refused, rows, toolkit

TREE = {
    "conf/train.yaml": """\
# @package _global_
defaults:
  - _self_
  - net: small.yaml
  - hydra: usual
  - search: null
  - optional local: mine
entry: app.main
seed: null
width: 3
""",
    "conf/net/small.yaml": "_target_: torch.nn.Linear\nin_features: ${width}\nout_features: ???\n",
    "conf/hydra/usual.yaml": "defaults: [override job_logging: colorlog]\nrun: {dir: 'logs/${now:%H-%M}'}\n",
    "conf/search/wide.yaml": """\
# @package _global_
defaults: [override /hydra/sweeper: optuna, override /hydra/sweeper/sampler: tpe]
hydra: {sweeper: {n_trials: 9}, job: {chdir: true, name: 'w${width}'}}
""",
}


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.chdir(tmp_path)
    write(TREE)
    yield write
    end_entry_processes()


def tree(*overrides):
    return compose("conf/train.yaml", overrides)


def flat(write, text, *overrides):
    write({"flat.yaml": f"entry: app.main\n{text}"})
    return compose("flat.yaml", overrides)


def test_a_null_seed_is_the_default_and_a_target_may_lack_an_argument():
    experiment = tree()
    assert experiment.config["seed"] == 0
    assert experiment.config["net"] == {"_target_": "torch.nn.Linear", "in_features": 3, "out_features": "???"}
    assert "seed is null, so the run uses seed=0" in experiment.notices[-1]


def test_each_unused_setting_is_named_with_what_takes_its_place():
    said = "\n".join(tree("search=wide", "hydra.job.env_set.A=1", "hydra/hydra_logging=none").notices)
    assert "hydra.run.dir: run_dir=" in said
    assert "hydra/job_logging=colorlog, hydra/hydra_logging=none: what a run prints" in said
    assert "hydra.sweeper.n_trials, hydra/sweeper=optuna, hydra/sweeper/sampler=tpe: toolkit train -m" in said
    assert "hydra.job.chdir: ranks stay" in said
    assert "hydra.job.env_set: export" in said
    assert "job.name" not in said


def test_a_typed_setting_is_obeyed_or_refused(write):
    write({"old/hparams.json": '{"entry": "app.main"}'})
    with pytest.raises(ToolkitError, match=r"does not use hydra\.job\.chdir"):
        compose("old/hparams.json", ["hydra.job.chdir=true"])
    assert tree("hydra.run.dir=elsewhere").config["run_dir"] == "elsewhere"
    assert tree("hydra/launcher=basic", "hydra.job.chdir=false").notices == tree().notices
    with pytest.raises(ToolkitError, match=r"hydra/launcher: nproc=.*toolkit submit"):
        tree("hydra/launcher=joblib")


def test_facts_that_define_the_experiment_are_recorded():
    label = "+label=${hydra:job.name}-${hydra:job.config_name}-${hydra:runtime.choices.net}"
    assert tree(label).config["label"] == "app-train-small.yaml"
    assert tree(label, "search=wide").config["label"] == "w3-train-small.yaml"
    assert tree("+logger=${hydra:runtime.choices.logger}").config["logger"] is None
    with pytest.raises(ToolkitError, match=r"sets no hydra\.launcher\.nodes"):
        tree("+nodes=${hydra:launcher.nodes}")


def test_folders_and_the_command_line_are_no_part_of_the_identity(write, monkeypatch):
    text = """\
out: ${hydra:runtime.output_dir}
best: ${out}/${oc.env:PART}/\\${kept}
name: ${hydra:job.override_dirname}-${now:%f}
data: {root: '${hydra:runtime.cwd}/data'}
cache: ${oc.env:PART,${hydra:runtime.cwd}}
"""
    monkeypatch.setenv("PART", "one")
    config = flat(write, text).config
    assert config["best"] == "${hydra:runtime.output_dir}/one/\\${kept}"
    assert (config["data"]["root"], config["cache"]) == ("./data", "one")
    monkeypatch.chdir("conf")
    assert identity(compose("../flat.yaml", ["nproc=2", "run_dir=x"]).config) == identity(config)


def test_our_keys_get_final_values(write):
    text = "run_dir: ${hydra:runtime.output_dir}\nhydra: {run: {dir: 'at/${hydra.job.override_dirname}'}}\n"
    config = flat(write, text + "tags: ['${hydra:job.name}']", "seed=2").config
    assert (config["run_dir"], config["tags"]) == ("at/seed=2", ["app"])
    with pytest.raises(ToolkitError, match=r"'data.root' holds .* before the run has a folder"):
        flat(write, "data: {root: '${hydra:runtime.output_dir}'}")


REGISTERING = """\
import os, random
from dataclasses import dataclass
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

@dataclass
class Sgd:
    lr: float = 0.5

print("imported", file=open("imports.txt", "a"))
os.environ["DB_PASSWORD"] = "from-dotenv-Zq7"
ConfigStore.instance().store(group="optimizer", name="sgd", node=Sgd)
OmegaConf.register_new_resolver("times", lambda a, b: a * b)
OmegaConf.register_new_resolver("draw", lambda: random.getrandbits(30))
OmegaConf.register_new_resolver("pair", lambda *items: items)
OmegaConf.register_new_resolver("parent", os.path.dirname)

def main(run):
    raise AssertionError
"""


def test_what_the_entrys_module_registers_is_used_without_importing_it_here(write, tmp_path):
    write({"app.py": REGISTERING})
    text = """\
defaults: [optimizer: sgd]
name: run-${seed}
seed: ${draw:}
steps: ${times:3,4}
shape: {size: '${pair:${steps},1}'}
above: ${parent:${hydra:runtime.cwd}}
dsn: db/${oc.env:DB_PASSWORD}
"""
    config = flat(write, text).config
    assert (config["steps"], config["name"], config["optimizer"]) == (12, f"run-{config['seed']}", {"lr": 0.5})
    assert (config["shape"]["size"], config["above"]) == ("${pair:${steps},1}", "${parent:${hydra:runtime.cwd}}")
    assert config["dsn"] == "db/${oc.env:DB_PASSWORD}"
    assert flat(write, text, "optimizer.lr=2").config["optimizer"] == {"lr": 2.0}
    assert (tmp_path / "imports.txt").read_text() == "imported\n"
    assert "app" not in sys.modules
    with pytest.raises(ToolkitError, match=r"'a' in flat.yaml uses the resolver 'tims', which is not registered"):
        flat(write, "a: ${tims:1,2}")


def test_a_module_that_cannot_be_imported_is_named(write):
    write({"app.py": "import no_such_library"})
    with pytest.raises(ToolkitError, match=r"resolver 'times'.* cannot be imported: .*no_such_library"):
        flat(write, "a: ${times:1,2}")


def test_the_search_path_adds_folders_without_importing_them(write):
    write({"shared/__init__.py": "raise SystemExit", "shared/conf/loss/l1.yaml": "p: 1"})
    experiment = flat(write, "defaults: [loss: l1]\nhydra: {searchpath: ['pkg://shared.conf']}")
    assert (experiment.config["loss"], experiment.notices) == ({"p": 1}, [])
    assert "loss/l1.yaml" in experiment.files


def test_a_key_may_have_the_name_of_a_built_in_group(write):
    assert flat(write, "size: 1\nalg: a", "size=2", "alg=b").config.items() >= {"size": 2, "alg": "b"}.items()


def test_a_typed_secret_stays_out_of_the_overrides(write):
    job = flat(write, "password: none", "password=Zq7", "seed=1").hydra_job
    assert job.override_dirname == "password=<secret:TOOLKIT_SECRET_PASSWORD>,seed=1"
    assert "Zq7" not in str(job)


@pytest.mark.parametrize("secret", ["Zq7", "Zq7-and-much-more"])
def test_a_typed_secret_stays_out_of_the_folders_name(write, secret):
    text = "password: none\nrun_dir: at/${hydra:job.override_dirname}"
    config = flat(write, text, f"password={secret}", "seed=1").config
    assert config["run_dir"] == "at/password=<secret:TOOLKIT_SECRET_PASSWORD>,seed=1"


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("device: cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("precision: 16-mixed", "are fp32, fp16 and bf16 here"),
        ("deepspeed: ds.json", "deepspeed.config=FILE"),
        ("tags: dev", "must be a list of texts"),
        ("backend: nccl", "one of exact"),
    ],
)
def test_a_value_that_does_not_fit_our_key_gets_the_remedy(write, text, remedy):
    with pytest.raises(ToolkitError, match=f"{remedy}.* if yours means something else, rename it"):
        flat(write, text)


def test_other_spellings_of_our_values(write):
    config = flat(write, "device: cuda:0\ntags: null\nprecision: null").config
    assert (config["device"], config["tags"], config["precision"]) == ("cuda", [], "fp32")


def test_a_section_of_another_form_is_the_experiments_own(write):
    text = "checkpoint: last.pt\nwandb: {project: p, entity: null, name: '${now:%f}'}"
    config = flat(write, text, "wandb.mode=offline").config
    assert (config["checkpoint"]["keep"], config["wandb"]["project"], config["wandb"]["mode"]) == (3, "p", "offline")
    seen = with_own_values(config)
    assert (seen["checkpoint"], seen["wandb"]) == ("last.pt", {"project": "p", "entity": None, "name": "${now:%f}"})
    write({"old/hparams.json": json.dumps(config), "app.py": "def main(run): pass"})
    assert compose("old/hparams.json").config == config
    with pytest.raises(ToolkitError, match="Did you mean 'project'"):
        flat(write, "wandb: {projet: p, name: n}")
    with pytest.raises(ToolkitError, match="must be a section with only the keys every, minutes"):
        train(flat(write, "checkpoint: {interval: 5}"))


APP = """\
import os, random
import hydra, torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

OmegaConf.register_new_resolver("draw", random.SystemRandom().random)
OmegaConf.register_new_resolver("pair", lambda *items: items)

def main(run):
    config, job = run.config, HydraConfig.get()
    assert config.out == job.runtime.output_dir == str(run.output_dir)
    assert os.path.samefile(config.here, ".") and config.here == hydra.utils.get_original_cwd()
    assert (job.job.name, job.runtime.choices.net, config.shape) == ("app", "small.yaml", (4, config.width))
    assert dict(config.wandb) == {"name": config.label}
    net = hydra.utils.instantiate(config.net, out_features=1)
    learner = run.learner("model", net, lambda parameters: torch.optim.SGD(parameters, lr=config.lr / 10))
    data = run.loader(torch.randn(8, config.width), batch_size=4, micro_batch_size=2)
    for _ in run.steps(4):
        run.log(learner.update(lambda model, x: model(x).square().mean(), next(data)), label=config.label)
"""
APPS_KEYS = """\
out: ${hydra:runtime.output_dir}
here: ${hydra:runtime.cwd}
label: ${now:%M %f}/${hydra:job.override_dirname}
wandb: {name: '${label}'}
lr: ${draw:}
shape: ${pair:4,${width}}
checkpoint: {every: 2}
device: cpu
"""


@pytest.fixture
def trained(write, tmp_path):
    write({"app.py": APP, "conf/train.yaml": TREE["conf/train.yaml"] + APPS_KEYS})
    said = toolkit("train", "conf/train.yaml", "width=2", "hydra.run.dir=first", cwd=tmp_path).stderr
    assert "does not use hydra/job_logging=colorlog" in said
    return tmp_path / "first"


def test_a_tree_trains_and_resumes_in_another_folder(trained, tmp_path):
    assert rows(trained)[0]["label"].endswith("/width=2")
    toolkit("resume", copy_as_if_killed(trained, tmp_path / "moved"), cwd=tmp_path)
    assert_same_run(tmp_path / "moved", trained)


@pytest.mark.long
def test_a_trees_run_is_verified_reproduced_evaluated_and_swept(trained, tmp_path):
    for command in ("verify", "reproduce", "eval"):
        toolkit(command, trained, "nproc=2", cwd=tmp_path)
    for _ in range(2):
        toolkit("train", "conf/train.yaml", "-m", "width=2,3", "lr=0.1", "run_dir=sweep", cwd=tmp_path)
    assert len(list(tmp_path.glob("sweep/*"))) == 2


def test_a_key_of_ours_that_takes_a_number_or_a_word_takes_the_word_typed(write):
    config = flat(write, "nproc: 2", "checkpoint.keep=all", "nproc=auto").config
    assert (config["checkpoint"]["keep"], config["nproc"]) == ("all", "auto")
    with pytest.raises(ToolkitError, match="is text"):
        flat(write, "", "seed=all")


def test_a_sweep_numbers_its_jobs(write):
    write({"app.py": "", "flat.yaml": "entry: app.main\nlr: 0\nseed: ${hydra:job.num}\n"})
    points = expand("flat.yaml", ["lr=1,2,3"])
    assert [(each.experiment.config["seed"], each.experiment.hydra_job.num) for each in points] == [
        (0, 0),
        (1, 1),
        (2, 2),
    ]


def test_an_entry_that_hydra_still_decorates_is_told_what_to_change(write, tmp_path, monkeypatch):
    write({"decorated.py": "import hydra\n@hydra.main(version_base=None)\ndef main(cfg): ...\n"})
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ToolkitError, match="Remove the decorator"):
        load_entry("decorated.main")


def test_a_typed_secret_that_the_config_lacks_or_that_is_short_reaches_no_record(write, tmp_path, monkeypatch):
    write({"app.py": "", "flat.yaml": "entry: app.main\n"})
    typed = ["hydra.job.env_set.HF_TOKEN=hush12345678", "+db={user:ann,password:hush1}", "run_dir=run"]
    monkeypatch.setattr(sys, "argv", ["toolkit", "submit", "flat.yaml", "--print", *typed])
    assert main(sys.argv[1:]) == 0
    stored = b"".join(files_of(tmp_path / "run").values())
    assert b"hush" not in stored
    assert b"{user:ann,password:<secret:" in stored


LEFT_OPEN = """\
checkpoint: ???
task: ???
title: ${task}-${seed}
env: {size: '???'}
copy_of: ${env}
batch_size: ???
micro_batch_size: 2
"""
FILLING = """\
import dataclasses, pytest
from omegaconf import ReadonlyConfigError

def main(run):
    config = run.config
    config.task, config.env.size = "walk", 3
    assert run.settings(dataclasses.make_dataclass("Settings", [("task", str, "stand")])).task == "walk"
    assert (config.title, config.copy_of.size, config.get("checkpoint")) == ("walk-0", 3, None)
    for _ in run.steps(1):
        with pytest.raises(ReadonlyConfigError):
            config.env.size = 4
    return config.batch_size
"""


def test_the_set_up_fills_in_missing_values_and_reading_another_stops_the_run(write, tmp_path):
    write({"app.py": FILLING, "flat.yaml": f"entry: app.main\n{LEFT_OPEN}"})
    said = refused("train", "flat.yaml", "run_dir=run", cwd=tmp_path)
    assert f"'batch_size' has no value, and {tmp_path / 'app.py'}:12 reads it" in said
    assert compose("run/hparams.json").config == compose("flat.yaml").config


def test_the_set_up_may_not_change_a_value_that_the_record_holds(write, tmp_path):
    code = "def main(run):\n    run.config.task, run.config.seed, run.config.sizes[1] = 'walk', 5, 3\n"
    write({"app.py": code, "flat.yaml": f"entry: app.main\nsizes: [.nan, 2]\n{LEFT_OPEN}"})
    assert "The set-up changed seed, sizes.1 in run.config" in refused("train", "flat.yaml", cwd=tmp_path)


INTERPOLATING = OmegaConf.to_container(OmegaConf.create(LEFT_OPEN)) | {
    "seed": 0,
    "near": {"a": 1, "b": ["${..a}", "${oc.env:HOME}/x"], "cost": "\\${kept}", "all": "${oc.dict.values:env}"},
}


@pytest.mark.parametrize("order", ["resolve", "resolve fill", "fill resolve", "title"])
def test_the_set_up_may_resolve_the_config_or_fill_in_a_key_that_needs_a_missing_value(order):
    config = OmegaConf.create(INTERPOLATING)
    acts = {
        "resolve": lambda: OmegaConf.resolve(config),
        "fill": lambda: config.merge_with({"task": "walk", "env": {"size": 3}}),
        "title": lambda: setattr(config, "title", "mine"),
    }
    for act in order.split():
        acts[act]()
    for _ in range(2):  # as the loop begins, and at the end
        filled_in(config, INTERPOLATING)
        OmegaConf.set_readonly(config, True)
    assert OmegaConf.to_container(config) != INTERPOLATING


@pytest.mark.parametrize("key", ["title", "copy_of", "near.b.0", "near.b.1", "near.cost"])
def test_the_set_up_may_not_replace_an_interpolation_by_another_value(key):
    config = OmegaConf.create(INTERPOLATING)
    config.task = "walk"
    OmegaConf.update(config, key, "other")
    with pytest.raises(ToolkitError, match=f"changed {key} in"):
        filled_in(config, INTERPOLATING)


def test_a_missing_checkpoint_is_the_experiments_own_key(write):
    for typed, value in (("checkpoint=last.pt", "last.pt"), ("checkpoint.keep=3", "???")):
        config = flat(write, LEFT_OPEN, typed).config
        assert (config["checkpoint"]["keep"], with_own_values(config)["checkpoint"]) == (3, value)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("seed: ???", "seed"),
        ("steps: ???", "steps"),
        ("data: {root: '???'}", "data.root"),
        ("seed: ${a}", "a"),
        ("data: {root: 'x${a}'}", "a"),
    ],
)
def test_what_toolkit_reads_must_have_a_value_at_the_start(write, text, key):
    with pytest.raises(ToolkitError, match=f"'{key}' has no value. Set it in flat.yaml"):
        flat(write, f"a: ???\n{text}")
    assert flat(write, f"a: ???\n{text}", f"{key}=1").config["entry"] == "app.main"


def test_a_scripts_config_may_have_missing_values_too():
    given = OmegaConf.create(LEFT_OPEN.replace("checkpoint", "weights") + "seed: 1")
    config = compose_mapping("app", given, "app.main", HydraJob()).config
    assert (config["task"], config["title"], config["copy_of"]) == ("???", "${task}-${seed}", "${env}")
    with pytest.raises(ToolkitError, match="'seed' has no value"):
        compose_mapping("app", OmegaConf.create({"seed": "???"}), "app.main", HydraJob())


def test_a_sweep_takes_a_groups_options_by_glob(write):
    write({"app.py": "", "conf/net/wide.yaml": "in_features: 9", "conf/net/old.yaml": "in_features: 1"})
    points = expand("conf/train.yaml", ["net=glob(*,exclude=old)"])
    assert [each.values for each in points] == [["net=small"], ["net=wide"]]
    write({"flat.yaml": "entry: app.main\ndefaults: [size: '???']\nhydra: {searchpath: ['file://more']}"})
    write({"size/a.yaml": "x: 1", "more/size/b.yaml": "x: 2"})
    assert [each.values for each in expand("flat.yaml", ["size=glob(*)"])] == [["size=a"], ["size=b"]]
    write({"size/50.yaml": "x: 50", "size/._a.yaml": "\0"})  # macOS leaves the second one
    assert [each.experiment.config["size"]["x"] for each in expand("flat.yaml", ["size=glob(*)"])] == [50, 1, 2]
    for empty in ("net=glob(big*)", "width=glob(*)", "width=range(3,1)", "width=range(1,3,0)"):
        with pytest.raises(ToolkitError, match="has no values to sweep over"):
            expand("conf/train.yaml", [empty])


def test_a_sweep_misreads_neither_a_repeated_key_nor_values_with_accents(write):
    write({"app.py": ""})
    points = expand("conf/train.yaml", ["width=1,2", "+who='José','Ann'", "+city=Köln", "width=5"])
    assert [(each.experiment.config["width"], each.experiment.config["who"]) for each in points] == [
        (5, "José"),
        (5, "Ann"),
    ]
    with pytest.raises(ToolkitError, match="Put each value in quotes"):
        expand("conf/train.yaml", ["+who=José,Ann"])
