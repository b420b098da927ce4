"""Bring models and inputs to the device, in the dtypes that `precision` asks for."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.core.device import HOST, start_upload
from toolkit.core.tensors import aligned, map_tensors

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self._device = name, device
        if name == "fp64":
            torch.set_default_dtype(torch.float64)

    def place_model(self, model: nn.Module) -> None:
        self.widen_model(model.to(self._device))

    def widen_model(self, model: nn.Module) -> None:
        """The dtypes of `place_model`, wherever the model is."""
        if self.name == "fp64":
            model.double()

    def place_inputs(self, inputs: Any) -> Any:
        """Move tensors to the device. Only fp64 changes a dtype, and only that of floats."""
        return map_tensors(self._place, inputs, None if self._device == HOST else self._move)

    def start_upload(self, inputs: Any) -> Callable[[], Any]:
        """Returns a function that gives the inputs on a GPU and has it wait for them. The host waits for nothing."""
        return (lambda: inputs) if self._device == HOST else start_upload(inputs, self._device)

    def widen(self, inputs: Any) -> Any:
        """The dtypes of `place_inputs`, wherever the tensors are."""
        return map_tensors(lambda tensor: tensor.to(dtype=self._dtype_for(tensor)), inputs)

    def computing(self) -> AbstractContextManager[Any]:
        """The context of a forward pass. Half precision is autocast: weights, gradients and inputs stay fp32."""
        return torch.autocast(self._device.type, _HALVES[self.name]) if self.name in _HALVES else nullcontext()

    def _place(self, tensor: Tensor) -> Tensor:
        if tensor.device != self._device or self.name == "fp64":
            tensor = tensor.to(self._device, self._dtype_for(tensor), non_blocking=True)
        return aligned(tensor)

    def _move(self, movable: Any) -> Any:
        """It knows which of its tensors stay on the host. Some move in place, and the original may be used again."""
        duplicate = copy.copy(self.widen(movable))
        moved = duplicate.to(self._device)
        return duplicate if moved is None else moved

    def _dtype_for(self, tensor: Tensor) -> torch.dtype:
        return torch.float64 if self.name == "fp64" and tensor.is_floating_point() else tensor.dtype
