"""The reward: a frozen classifier's probability for one of its labels."""

from typing import Any

import torch
from torch import Tensor

from toolkit import ToolkitError


class Reward:
    def __init__(self, network: Any, tokenizer: Any, label: str) -> None:
        labels = {name.casefold(): index for index, name in network.config.id2label.items()}
        if len(labels) < 2 or label.casefold() not in labels:
            raise ToolkitError(
                f"reward.label is {label}, but the reward model has {', '.join(network.config.id2label.values())}. "
                "Choose one label of a model that has two or more."
            )
        if tokenizer.pad_token is None:
            raise ToolkitError("The tokenizer of reward.model has no pad_token, which batches need. Give it one.")
        self._network, self._tokenizer, self._label = network, tokenizer, labels[label.casefold()]

    def __call__(self, texts: list[str]) -> Tensor:
        inputs = self._tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(self._network.device)
        logits: Tensor = self._network(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        return logits.softmax(-1, dtype=torch.get_default_dtype())[:, self._label]
