"""The one place that speaks to a GPU. It does so through torch's module for the device, and names no kind of device."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from toolkit.core.tensors import map_tensors
from toolkit.system.cpython import keep_garbage_from_forks

HOST = torch.device("cpu")


def is_on_gpu(tensor: Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


def visible_cards() -> list[Any]:
    """The properties of each GPU that torch can use."""
    module = _accelerators_module()
    count = module.device_count() if module and module.is_available() else 0
    return [module.get_device_properties(index) for index in range(count)]


def take_card(index: int) -> torch.device:
    """Make it this thread's current one."""
    accelerator = torch.accelerator.current_accelerator()
    assert accelerator
    _module(accelerator).set_device(index)
    keep_garbage_from_forks()  # freeing an uploaded tensor calls the driver, which aborts a loader's worker
    return torch.device(accelerator.type, index)


def collectives_backend(device: torch.device) -> str:
    """NCCL, or what stands for it on this device."""
    return dist.get_default_backend_for_device(device)


def library_versions(device: torch.device) -> dict[str, Any]:
    is_cuda = device.type == "cuda"
    return {
        "cudnn": torch.backends.cudnn.version() if is_cuda else None,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if is_cuda else None,
    }


def generator_of(device: torch.device) -> torch.Generator | None:
    """A GPU's global one."""
    return None if device == HOST else _module(device).default_generators[device.index]


def gpu_generators() -> tuple[torch.Generator, ...]:
    return tuple(getattr(_accelerators_module(), "default_generators", ()))


def peak_memory(device: torch.device) -> int:
    return int(_module(device).max_memory_allocated(device))


def total_memory(device: torch.device) -> int:
    return int(_module(device).get_device_properties(device).total_memory)


def release_unused_memory(device: torch.device) -> None:
    _module(device).empty_cache()


def failed_allocations(device: torch.device) -> int | None:
    """How often the GPU's memory has not sufficed. None if its allocator does not count that."""
    module = _module(device)
    counts = module.get_allocator_backend() == "native"
    return module.memory_stats_as_nested_dict(device)["num_ooms"] if counts else None


def mark_work_so_far(device: torch.device) -> Callable[[], None]:
    """Returns a function with which any thread of the host can wait for what the GPU has been given until now."""
    return _module(device).current_stream(device).record_event().synchronize  # type: ignore[no-any-return]


def start_upload(inputs: Any, device: torch.device) -> Callable[[], Any]:
    """Copy from pinned memory and on a stream of its own, while the GPU computes with earlier inputs.

    Returns a function that gives the copies, and has the GPU wait for them. The host waits for nothing.
    """
    module = _module(device)
    copying, computing = _side_stream(device, "uploads"), module.current_stream(device)

    def send(tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor or not tensor.is_cpu or tensor.layout != torch.strided or tensor.requires_grad:
            return tensor
        pinned = tensor if tensor.is_pinned() else torch.empty_like(tensor, device=HOST, pin_memory=True).copy_(tensor)
        with module.stream(copying):
            copy = pinned.to(device, non_blocking=True)
        copy.record_stream(computing)  # or its memory could go to the next copy while a kernel still reads it
        return copy

    copies, done = map_tensors(send, inputs, movable=lambda each: each), copying.record_event()

    def arrived() -> Any:
        computing.wait_event(done)
        return copies

    return arrived


def start_aside(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """On a GPU, `work` comes after what it has been given so far, and runs beside what follows. The host just does it.

    Returns a function that has the GPU wait for its end. Until then, that keeps the tensors that `work` refers to.
    """
    if device == HOST:
        work()
        return lambda: None
    module, side = _module(device), _side_stream(device, "work")
    side.wait_stream(module.current_stream(device))
    with module.stream(side):
        work()
    done, kept = side.record_event(), [work]

    def wait() -> None:
        module.current_stream(device).wait_event(done)
        kept.clear()

    return wait


@cache
def _side_stream(device: torch.device, purpose: str) -> Any:
    return _module(device).Stream(device)


def _module(device: torch.device) -> Any:
    return torch.get_device_module(device.type)


def _accelerators_module() -> Any:
    """None if torch is built for the CPU alone."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator and _module(accelerator)
