"""Whole portable runs, each with the digest that every machine must give it."""

import dataclasses
import json
import shutil
from pathlib import Path

from experiments.tiny import DIALOG, DYN, NARF, SNARF, Tiny, sentiment

PROJECT = Path(__file__).with_name("project")
DIGESTS = json.loads(Path(__file__).with_name("digests.json").read_text())
# torch, MKL and numpy without their vector kernels.
PLAIN_CPU = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "NPY_ENABLE_CPU_FEATURES": "X86_V2"}
_SHORT = ["steps=4", "evaluation.every=0"]
_MODELS = tuple(f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "vit", "resnet"))


def prepare(name, once, folder):
    """The run of this name, ready to be trained in `folder`."""
    shutil.copytree(PROJECT, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    tiny, overrides = {
        "zoo": lambda: (Tiny(name, "zoo.yaml", []), []),
        "hub_models": lambda: (Tiny(name, "hub_models.yaml", [], _MODELS), []),
        "mipnerf_dyn": lambda: (DYN, [*_SHORT, "evaluation.animation_frames=1", "evaluation.chunk_size=64"]),
        "snarf": lambda: (SNARF, [*_SHORT, "evaluation.views=1"]),
        "narf": lambda: (NARF, [*_SHORT, "evaluation.views=1"]),
        "dialog_lm": lambda: (DIALOG, ["epochs=0.02", "data.held_out=0.005"]),
        "ppo_sentiment": lambda: (sentiment(once, "ppo"), ["steps=2", "evaluation={every:0,episodes:6}"]),
    }[name]()
    return dataclasses.replace(tiny, overrides=[*tiny.overrides, *overrides, "arithmetic=portable"])
