import json

import pytest
from omegaconf import OmegaConf

from toolkit import ToolkitError
from toolkit.config.compose import compose, dependent_overrides
from toolkit.config.keys import identity

BASE = "entry: mine.main\nlr: 1e-3\nwarp: true\nsteps: 10\nbatch_size: 64\nmicro_batch_size: 8\ndata: {root: null}\n"


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    write("cfgs/mine.yaml", BASE)
    return write


def test_the_common_keys_need_no_plus():
    config = compose("mine", ["seed=0", "checkpoint.every=5", "deepspeed.stage=null", "steps=1e3"]).config
    assert (config["seed"], config["checkpoint"]["every"], config["checkpoint"]["keep"]) == (0, 5, 3)
    assert (config["lr"], repr(config["steps"])) == (0.001, "1000")


def test_groups_defaults_lists_and_interpolation(write):
    write("cfgs/model/small.yaml", "width: 8\n")
    write("cfgs/model/big.yml", "\ufeff# @package _global_\r\nmodel: {width: 64}\r\nlr: 0.5\r\n")
    write("cfgs/full.yaml", "defaults:\n  - mine\n  - model: small\nhidden: ${model.width}\n")
    assert compose("full").config["hidden"] == 8
    big = compose("full", ["model=big"]).config
    assert (big["hidden"], big["lr"]) == (64, 0.5)
    with pytest.raises(ToolkitError, match="Choose from: big, small"):
        compose("full", ["model=huge"])


def test_a_users_file_wins_over_a_built_in_one(write):
    write("cfgs/mipnerf_dyn.yaml", BASE)
    assert compose("mipnerf_dyn").config["entry"] == "mine.main"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("un été/a b.yml", "\ufeff" + BASE.replace("\n", "\r\n")),
        ("v1.2.yaml", "---\n# Note:\xa0copied\n" + BASE),
        ("tabs.json", "\ufeff" + json.dumps(OmegaConf.to_container(OmegaConf.create(BASE)), indent="\t")),
    ],
)
def test_files_as_users_save_them(write, name, content):
    write(name, content)
    assert compose(name).config == compose("mine").config


@pytest.mark.parametrize("path", ["/data/mes scènes", "a=b/c", "take (2)", "it's", "日本/x"])
def test_paths_as_users_type_them(path):
    assert compose("mine", [f"data.root={path}"]).config["data"]["root"] == path


def test_a_past_runs_config_keeps_its_values_and_starts_a_new_run(write, monkeypatch):
    monkeypatch.setenv("PLACE", "first")
    past = compose("mine", ["+place=${oc.env:PLACE}", r"+template='\${kept}'", "run_dir=old"]).config
    write("old/hparams.json", json.dumps(past))
    monkeypatch.setenv("PLACE", "second")
    assert compose("old/hparams.json").config == past | {"run_dir": None}
    assert (past["place"], OmegaConf.create(past).template) == ("first", "${kept}")


def test_a_branchs_override_reaches_the_keys_that_interpolate_it(write, tmp_path):
    text = r"""{prompt: "it's \"${lr}\"\n\t\\ \\${kept}", groups: [{lr: '${lr}', on_it: null}]}"""
    write("cfgs/mine.yaml", f"{BASE}more: {text}")
    old = compose("mine").config
    write("old/hparams.json", json.dumps(old))
    implied = dependent_overrides(old, old | {"lr": 2}, tmp_path / "cfgs", "mine", [])
    assert compose("old/hparams.json", ["lr=2", *implied]).config == compose("mine", ["lr=2"]).config


def test_identity_ignores_what_cannot_change_a_result():
    plain = identity(compose("mine").config)
    assert identity(compose("mine", ["nproc=3", "workers=2", "run_dir=x", "checkpoint.keep=9"]).config) == plain
    assert identity(compose("mine", ["threads=2"]).config) != plain


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mien"], "No experiment is named 'mien'. Did you mean 'mine'?"),
        (["nowhere.yaml"], "does not exist"),
        (["mine", "setps=5"], "no key 'setps'. Did you mean 'steps'?"),
        (["mine", "checkpoint.evry=5"], "Did you mean 'checkpoint.every'?"),
        (["mine", "+checkpoint.evry=5"], "'checkpoint.evry' is not a known key. Did you mean 'every'?"),
        (["mine", "micro_batch_size=7"], "micro_batch_size=7 does not divide batch_size=64"),
        (["mine", "nproc=0"], "'nproc' is 0, but must be a whole number from 1"),
        (["mine", "seed=-1"], "'seed' is -1"),
        (["mine", "seed=1.0"], "'seed' is 1.0, but must be a whole number from 0 up."),
        (["mine", "nproc=many"], "must be a whole number from 1 to 256, or auto."),
        (["mine", "timeout=nan"], "'timeout' is NaN, but must be a number above 0, or null."),
        (["mine", "tags=[a,2024]"], """'tags' is ["a", 2024], but must be a list of texts"""),
        (["mine", "entry=main"], "must be a function's dotted path"),
        (["mine", "~checkpoint.keep"], "'checkpoint.keep' was removed"),
        (["mine", "steps=2.5"], "'steps' is 2.5"),
        (["mine", "precision=half"], "must be one of fp32, fp64, bf16, fp16"),
        (["mine", "data=other"], "would replace a whole section"),
        (["mine", "deepspeed=zero2"], "deepspeed.config=NAME"),
        (["mine", "data.root=[a,b]"], "'data.root' is"),
        (["mine", "lr=fast"], "'lr' is a number"),
        (["mine", "warp=no"], "'warp' is true or false"),
        (["mine", "lr=1,2"], "several values"),
        (["mine", "checkpoint.keep=0"], "or all. toolkit reads"),
        (["mine", "lr"], "not an override"),
        (["mine", "~seed"], "every run needs it"),
        (["mine", "lr=${nothing}"], "cannot be resolved"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ToolkitError) as error:
        compose(arguments[0], arguments[1:])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", "lr: 1\n", "'entry' has no value"),
        ("a.yaml", "", "'entry' has no value"),
        ("a.yaml", "model:\n\twidth: 1\n", "Indent with spaces"),
        ("a.yaml", BASE + "lr: 2\n", "duplicate key lr"),
        ("a.yaml", BASE.encode("utf-16"), "Save it as UTF-8"),
        ("a.yaml", BASE + "lr_at: {5: 0.1}\n", "'lr_at' has the key 5"),
        ("a.yaml", BASE + "defaults: [a]\n", "leads back"),
        ("a.yaml", BASE + "name:\xa0x\n", "no-break space"),
        *(
            ("a.yaml", f"{BASE}model:\n{line}\n", "no-break space or its like in line 9")
            for line in ("\xa0\xa0a: 1", "\u3000a: 1", "  a:\xa01", "  a\xa0: 1", "  a: false\xa0", "  a: 1\xa0# b")
        ),
        ("a.yaml", BASE + "sizes:\n  -\xa01\n", "no-break space or its like in line 9"),
        ("a.yaml", BASE + "\xa0\na: 1\n", "Line 8 has a no-break space"),
        ("a.yaml", "- 1\n", "'key: value' pairs"),
        ("a.yaml", BASE + "determinism: full\n", "'determinism' is \"full\", but must be a section"),
        ("a.json", '{"entry": "a.b",}', "line 1"),
        ("a.json", '{"lr": 1, "lr": 2}', "duplicate key lr"),
    ],
)
def test_bad_files(write, name, content, message):
    write(name, content)
    with pytest.raises(ToolkitError) as error:
        compose(name)
    assert message in str(error.value)
