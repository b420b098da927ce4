"""Which of PEFT's adapters were made from the weights that they adapt, and so do not fit other weights."""

import warnings
from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.core.seeds import RandomStreams

# These choose the layers to adapt, and say nothing of how an adapter begins.
_CHOOSING_LAYERS = (
    *("target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern", "feedforward_modules"),
    *("modules_to_save", "trainable_token_indices", "task_type"),
)
# These begin from the base's activations or gradients, which a lone layer does not have.
_FROM_DATA = ("eva", "lora_ga")


@dataclass(frozen=True)
class Adapter:
    name: str
    config: Any
    # The model that it adapts, and that model's path.
    path: str
    model: nn.Module

    def is_stale(self, loaded: Collection[str], replaced: Collection[str], streams: RandomStreams) -> bool:
        """`replaced` are those of the `loaded` tensors that get other values."""
        if getattr(self.config, "prompt_tuning_init", "RANDOM") != "RANDOM":  # a prompt of the base's embeddings
            return bool(replaced) and self._has_new_tensors(self.path, self.model, loaded)
        changed = {key.rpartition(".base_layer.")[0] for key in replaced if ".base_layer." in key}
        for path, layer in self.model.named_modules(prefix=self.path):
            if path in changed and self._has_new_tensors(path, layer, loaded):
                return _depends_on_its_base(self.config, layer, streams)
        return False

    def _has_new_tensors(self, path: str, part: nn.Module, loaded: Collection[str]) -> bool:
        keys = (key for key, _ in (*part.named_parameters(path), *part.named_buffers(path)))
        return any(self.name in key.split(".") and key not in loaded for key in keys)


def adapters_in(module: nn.Module) -> list[Adapter]:
    """Each once, although PEFT gives its config to several nested modules."""
    found = {
        id(config): Adapter(name, config, path, owner)
        for path, owner in reversed(list(module.named_modules()))
        if isinstance(configs := getattr(owner, "peft_config", None), dict)
        for name, config in configs.items()
        if hasattr(config, "peft_type")
    }
    return list(found.values())


def _depends_on_its_base(config: Any, layer: nn.Module, streams: RandomStreams) -> bool:
    """Tried out, since PEFT has dozens of methods: adapt two layers that differ only in their weights."""
    if getattr(config, "init_lora_weights", None) in _FROM_DATA:
        return True
    try:
        with streams.aside(), warnings.catch_warnings(action="ignore"):
            first, second = (_added_and_changed(config, layer, streams, number) for number in (1, 2))
    except Exception:  # it needs more of the base than a layer's shape
        return True
    return first.keys() != second.keys() or not all(torch.equal(first[key], second[key]) for key in first)


def _added_and_changed(config: Any, layer: nn.Module, streams: RandomStreams, number: int) -> dict[str, Tensor]:
    streams.seed("a layer to adapt", number)
    base = nn.Linear(getattr(layer, "in_features", None) or 64, getattr(layer, "out_features", None) or 64)
    before, config = [each.detach().clone() for each in base.parameters()], deepcopy(config)
    vars(config).update({name: None for name in _CHOOSING_LAYERS if hasattr(config, name)}, target_modules={"layer"})
    if hasattr(config, "feedforward_modules"):
        config.feedforward_modules = set()
    streams.seed("its adapter")
    adapted = import_module("peft").get_peft_model(nn.ModuleDict({"layer": base}), config)
    tensors = dict(adapted.named_parameters()) | dict(adapted.named_buffers())
    untouched = {id(now) for now, old in zip(base.parameters(), before, strict=False) if torch.equal(now, old)}
    return {key: each for key, each in tensors.items() if id(each) not in untouched}
