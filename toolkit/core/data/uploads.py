"""Copy inputs to a GPU from pinned memory and on a stream of their own, while it computes with earlier ones."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from toolkit.core.tensors import map_tensors


class Uploads:
    """Of the items that `fetch` gives. Each is copied once, when it is asked for or announced."""

    def __init__(self, fetch: Callable[[int], Any], device: torch.device) -> None:
        self._fetch, self._device = fetch, device
        self._under_way: dict[int, Callable[[], Any]] = {}

    def announce(self, index: int) -> None:
        self._under_way[index] = start_upload(self._fetch(index), self._device)

    def take(self, index: int) -> Any:
        return (self._under_way.pop(index, None) or start_upload(self._fetch(index), self._device))()


def start_upload(inputs: Any, device: torch.device) -> Callable[[], Any]:
    """Returns a function that gives the copy, and has the device wait for it. The host waits for nothing."""
    if device.type != "cuda":
        return lambda: inputs
    copying, computing = _copy_stream(device), torch.cuda.current_stream(device)

    def send(tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor or not tensor.is_cpu or tensor.layout != torch.strided or tensor.requires_grad:
            return tensor
        pinned = tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        with torch.cuda.stream(copying):
            copy = pinned.to(device, non_blocking=True)
        copy.record_stream(computing)  # or its memory could go to the next copy while a kernel still reads it
        return copy

    copies, done = map_tensors(send, inputs), copying.record_event()

    def arrived() -> Any:
        computing.wait_event(done)
        return copies

    return arrived


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
