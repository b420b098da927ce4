import copy
import json
import subprocess
import sys

import pytest
from omegaconf import OmegaConf

from toolkit import ToolkitError, patch_deepspeed_config
from toolkit.config.deepspeed.document import PRESETS
from toolkit.config.deepspeed.plan import plan_engine
from toolkit.config.toolkit_keys import toolkit_keys

from harness import code_block, show, toolkit


def patch(config, **arguments):
    return patch_deepspeed_config(config, **{"world_size": 2, "batch_size": 64, "micro_batch_size": 8} | arguments)


def nested(key, value):
    return OmegaConf.to_container(OmegaConf.from_dotlist([f"{key}={value}"]))


def test_the_copy_is_patched_and_each_change_reported():
    config = {
        "fp16": {"enabled": True, "auto_cast": True},
        "zero_optimization": {"stage": 2},
        "amp": {"enabled": False},
    }
    original, changes = copy.deepcopy(config), []
    assert patch(config, parameters=10_000, on_change=changes.append) == {
        "fp16": {"enabled": True, "auto_cast": False},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_048, "allgather_bucket_size": 10_048},
        "train_batch_size": 64,
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": 4,
        "gradient_clipping": 0.0,
    }
    assert config == original
    assert len(changes) == 8
    assert any(change.startswith("fp16.auto_cast: true -> false") for change in changes)


def test_a_file_a_preset_and_a_hydra_node_work_like_a_dict(tmp_path):
    config = json.loads((PRESETS / "zero2.json").read_text())
    (tmp_path / "é.json").write_text("\ufeff" + json.dumps(config, indent=1), newline="\r\n")
    assert patch(config) == patch(tmp_path / "é.json") == patch("zero2") == patch(OmegaConf.create(config))


@pytest.mark.parametrize("preset", [path.stem for path in PRESETS.glob("*.json")])
def test_patching_twice_changes_nothing(preset):
    changes = []
    patch(patch(preset), on_change=changes.append)
    assert changes == []


@pytest.mark.parametrize(
    ("key", "resolved"),
    [
        ("train_batch_size", 64),
        ("gradient_accumulation_steps", 4),
        ("gradient_clipping", 0),
        ("fp16.enabled", False),
        ("bf16.enabled", True),
        ("torch_autocast.enabled", True),
        ("zero_optimization.stage", 3),
        ("zero_optimization.reduce_bucket_size", 256 * 256),
        ("zero_optimization.stage3_param_persistence_threshold", 2560),
        ("optimizer.params.lr", 0.5),
        ("scheduler.params.warmup_max_lr", 0.5),
        ("optimizer.params.betas", None),
        ("scheduler.params.total_num_steps", None),
        ("zero_optimization.offload_param.device", None),
        ("steps_per_print", None),
    ],
)
def test_every_auto_is_resolved_or_refused_by_name(key, resolved):
    arguments = {"precision": "bf16", "stage": 3, "hidden_size": 256, "auto": {"lr": 0.5}}
    if resolved is None:
        with pytest.raises(ToolkitError, match=key):
            patch(nested(key, "auto"), **arguments)
    else:
        assert OmegaConf.select(OmegaConf.create(patch(nested(key, "auto"), **arguments)), key) == resolved


@pytest.mark.parametrize(
    ("key", "value", "arguments", "other"),
    [
        ("train_micro_batch_size_per_gpu", 4, {}, "micro_batch_size=8"),
        ("gradient_accumulation_steps", 1, {}, "world_size=2"),
        ("gradient_clipping", 1.0, {"clip": 0.5}, "clip=0.5"),
        ("fp16.enabled", "true", {"precision": "bf16"}, "precision=bf16"),
        ("bf16.enabled", "false", {"precision": "bf16"}, "precision=bf16"),
        ("zero_optimization.stage", 2, {"stage": 3}, "deepspeed.stage=3"),
    ],
)
def test_a_conflict_names_both_sides(key, value, arguments, other):
    with pytest.raises(ToolkitError, match=f"{key}={value}, which conflicts with .*{other}"):
        patch(nested(key, value), **arguments)


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({}, {"world_size": 3}, "not a multiple"),
        ({"gradient_cliping": 1}, {}, "Did you mean 'gradient_clipping'"),
        ({"pf16": {}}, {}, "Did you mean 'fp16'"),
        ({"offload_optimizer": {}}, {}, "Did you mean 'zero_optimization.offload_optimizer'"),
        ({"zero_stage": 2}, {}, "Did you mean 'zero_optimization.stage'"),
        ({"deepspeed_config": {"zero_stage": 2}}, {}, "a launch file of Accelerate's"),
        ({"torch_autocast": {"enable": True}}, {}, "Did you mean 'enabled'"),
        ({"amp": {"enabled": True}}, {}, "no longer has"),
        ({"fp16": True}, {}, "must be a section"),
        ("zero4", {}, "a preset: zero0"),
    ],
)
def test_bad_configs(config, arguments, message):
    with pytest.raises(ToolkitError, match=message):
        patch(config, **arguments)


OTHER_PROJECTS_FILE = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": 1,
    "zero_optimization": {"stage": 1, "offload_param": {"device": "cpu"}},
    "cuda_visible_devices": "0,1",
    "comms_config": {"verbose": False},
}


def test_a_stated_accumulation_gives_way_to_auto_batch_sizes():
    assert patch(OTHER_PROJECTS_FILE)["gradient_accumulation_steps"] == 4


@pytest.mark.parametrize(("ranks", "accumulation"), [(1, 2), (2, 1), (3, 1)])
@pytest.mark.parametrize("sizes", [{}, {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 4}])
def test_the_engine_accumulates_as_the_rank_count_requires(ranks, accumulation, sizes):
    config = {"precision": "fp32", "deepspeed": {"stage": None, "config": OTHER_PROJECTS_FILE | sizes}}
    assert plan_engine(toolkit_keys(config), ranks, (8, 4)).engine_config["gradient_accumulation_steps"] == accumulation


def test_keys_that_deepspeed_ignores_are_dropped_by_name():
    changes = []
    assert not patch(OTHER_PROJECTS_FILE, on_change=changes.append).keys() & {"cuda_visible_devices", "comms_config"}
    assert "comms_config: removed (DeepSpeed has no such setting)" in changes


FIT = """
import torch

def main(run):
    data = torch.utils.data.TensorDataset(torch.randn(16, 2), torch.randn(16, 1))
    learner = run.learner("model", torch.nn.Linear(2, 1), lambda parameters: torch.optim.AdamW(parameters))
    loader = run.loader(data, batch_size=8, micro_batch_size=4)
    for _ in run.steps(2):
        learner.update(lambda model, part: (model(part[0]) - part[1]).square().mean(), next(loader))
"""


@pytest.mark.long
def test_another_projects_file_trains_at_any_rank_count(tmp_path):
    (tmp_path / "fit.py").write_text(FIT)
    (tmp_path / "fit.yaml").write_text("entry: fit.main\ndevice: cpu\nbackend: deepspeed\ndeepspeed: {config: ds.json}")
    (tmp_path / "ds.json").write_text(json.dumps(OTHER_PROJECTS_FILE))
    for ranks in (1, 3):
        said = toolkit("train", "fit.yaml", f"nproc={ranks}", f"run_dir=on{ranks}", cwd=tmp_path).stderr
        assert "these have no effect: comms_config, cuda_visible_devices." in said
    assert show(tmp_path / "on1")["digest"] == show(tmp_path / "on3")["digest"]


AROUND_THE_DOCUMENTED_SCRIPT = """
import os, deepspeed, torch
from accelerate.state import AcceleratorState
# As a launcher would, but with no port open and nothing compiled.
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

def prepared(precision):
    model = torch.nn.Linear(2, 1)
    names = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    try:
        exec(SCRIPT.replace('"fp16"', repr(precision)), names)
    except ValueError as error:  # DeepSpeed's fp16 runs on few CPUs; the config has reached it by then
        assert "fp16 is not supported" in str(error)
    return names

assert prepared("fp16")["accelerator"].deepspeed_config["fp16"] == {"enabled": True, "auto_cast": False}
AcceleratorState._reset_state(True)
names = prepared("bf16")
engine = names["model"]
assert (engine.train_batch_size(), engine.gradient_clipping(), engine.zero_optimization_stage()) == (64, 0, 2)
for _ in range(8):
    with names["accelerator"].accumulate(engine):
        names["accelerator"].backward(engine(torch.ones(8, 2).to(engine.module.weight)).sum())
assert engine.global_steps == 1
"""


@pytest.mark.long
def test_the_documented_accelerate_script_runs(tmp_path):
    script = f"SCRIPT = {code_block('docs/guides/shard.md', 'DeepSpeedPlugin')!r}\n{AROUND_THE_DOCUMENTED_SCRIPT}"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
