"""The typed view of toolkit's own keys."""

import json
import re
import subprocess
import sys
from dataclasses import asdict, fields

import pytest

from toolkit.config.compose import compose
from toolkit.config.files import read_defaults
from toolkit.config.guarantee import guarantee_of
from toolkit.config.keys import differences, flatten, has_identity, identity
from toolkit.config.toolkit_keys import ToolkitKeys, toolkit_keys
from toolkit.config.validate import validate
from toolkit.errors import ToolkitError

from harness import ROOT

ABSENT_UNLESS_USED = dict.fromkeys(["init_from", "init_digest", "branch_digest"])


@pytest.fixture
def stored(tmp_path):
    """Composes a stored run's config, which lacks the later keys but for those of its `own`."""

    def compose_stored(format_version, own, *overrides):
        later = ("per_rank", "fsdp_blocks", "arithmetic")
        config = {key: value for key, value in read_defaults().items() if key not in later}
        (tmp_path / "hparams.json").write_text(json.dumps(config | {"entry": "mine.main"} | own))
        return compose(str(tmp_path / "hparams.json"), overrides, format_version=format_version)

    return compose_stored


def test_the_classes_and_the_defaults_file_have_the_same_keys_and_values():
    settled = validate(read_defaults() | {"entry": "a.main"}, ())
    assert asdict(ToolkitKeys(entry="a.main")) == settled | ABSENT_UNLESS_USED


def test_a_script_has_the_usual_values_but_no_timeout():
    keys = toolkit_keys({"command": ["python", "train.py"], "seed": 3, "nproc": None, "threads": 2})
    assert keys == ToolkitKeys(seed=3, nproc=1, threads=2, timeout=None)
    assert (keys.is_script, guarantee_of(keys)) == (True, "recorded")


@pytest.mark.parametrize("value", [4, None, ["loss"], {"batch": 2}, "???", "${hydra:runtime.output_dir}"])
def test_a_key_that_came_after_a_runs_format_is_the_experiments_own(stored, value):
    experiment = stored(2, {"per_rank": value})
    assert experiment.config["per_rank"] == value
    assert (experiment.keys.per_rank, guarantee_of(experiment.keys)) == ([], "exact")


def test_an_older_run_does_not_gain_such_a_key(stored):
    assert "per_rank" not in stored(2, {}).config
    assert stored(3, {"per_rank": ["seen"]}).keys.per_rank == ["seen"]
    with pytest.raises(ToolkitError, match="'per_rank' is 4, but must be a list"):
        stored(3, {"per_rank": 4})


def test_an_older_run_may_take_up_a_later_operational_key(stored):
    keys = stored(1, {}, "fsdp_blocks=[Block]", "checkpoint.keep_every=5").keys
    assert (keys.fsdp_blocks, keys.checkpoint.keep_every) == (["Block"], 5)
    with pytest.raises(ToolkitError, match="'fsdp_blocks' is 3, but must be a list"):
        stored(1, {}, "fsdp_blocks=3")


@pytest.mark.parametrize("value", ["portable", "modular", {"base": 10}])
def test_an_older_runs_own_arithmetic_is_not_ours(stored, value):
    experiment = stored(2, {"arithmetic": value, "precision": "bf16"})
    assert (experiment.config["arithmetic"], experiment.keys.is_portable) == (value, False)
    assert differences(experiment.config, experiment.config | {"threads": 2}, 2) == {"threads": (1, 2)}


def test_only_a_portable_runs_identity_leaves_out_the_threads(stored):
    before, native, portable = (
        stored(*each).config for each in [(2, {}), (3, {}), (3, {}, "arithmetic=portable", "backend=fsdp")]
    )
    assert identity(before) == identity(native) != identity(portable)
    assert differences(native, native | {"threads": 2}) == {"threads": (1, 2)}
    assert differences(portable, portable | {"threads": 2}) == {}
    assert has_identity(portable | {"threads": 2}, identity(portable))


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [
        ("precision=bf16", "precision=fp32"),
        ("precision=fp64", "precision=fp32"),
        ("backend=ddp", "backend=exact or backend=fsdp"),
        ("backend=deepspeed", "backend=exact or backend=fsdp"),
        ("determinism.tf32=true", "determinism.tf32=false"),
        ("determinism.cudnn_benchmark=true", "determinism.cudnn_benchmark=false"),
        ("determinism.kernels=false", "determinism.kernels=true"),
    ],
)
def test_what_cannot_be_portable_is_refused(stored, setting, remedy):
    with pytest.raises(ToolkitError, match=f"^{setting} does not go with arithmetic=portable: .* Set {remedy}, or"):
        stored(3, {}, "arithmetic=portable", setting)


def test_a_rank_gets_its_keys_without_the_libraries_that_check_them():
    script = "import sys, toolkit.protocol.job; assert not {'pydantic', 'pydantic_core', 'omegaconf'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_no_code_reads_one_of_the_keys_by_a_string():
    """Apart from experiments, and from the code that composes a config, which has not been checked by then."""
    names = "|".join({*flatten(read_defaults()), *(each.name for each in fields(ToolkitKeys))})
    read = re.compile(rf"""config(\(\))?(\.get\(|\[)["']({names})["'](?!\] = )""")
    composing = {
        ROOT / "toolkit" / "config" / name for name in ("clashes.py", "compose.py", "loading.py", "validate.py")
    }
    files = set((ROOT / "toolkit").rglob("*.py")) - composing - set((ROOT / "toolkit/experiments").rglob("*.py"))
    assert [f"{path}: {found[0]}" for path in files for found in read.finditer(path.read_text())] == []
