"""Register the device with torch, as its accelerator."""

import os
import socket
import warnings
from functools import cache
from types import ModuleType, SimpleNamespace

import torch
from torch.utils import backend_registration

from simulated import collectives, composites, driver, kernels, memory, streams
from simulated.streams import index_of

# A kernel stays registered for as long as its library lives.
_libraries = []


class _Module(ModuleType):
    """`torch.sim`, with the names and the meanings of `torch.cuda`."""

    Stream, Event = streams.Stream, streams.Event
    stream, current_stream = staticmethod(streams.on_stream), staticmethod(streams.current_stream)
    default_stream, synchronize = staticmethod(streams.default_stream), staticmethod(streams.synchronize)
    is_initialized, _is_in_bad_fork = staticmethod(streams.is_initialized), staticmethod(streams.is_in_bad_fork)

    @property
    def default_generators(self):
        return tuple(kernels.generators[index] for index in range(self.device_count()))

    def is_available(self):
        return self.device_count() > 0

    def device_count(self):
        return len(driver.visible_cards())

    def current_device(self):
        return streams.current.card

    def set_device(self, device):
        streams.enter_driver()
        streams.current.card = index_of(device)

    def get_device_properties(self, device=None):
        number, capacity = driver.visible_cards()[index_of(device)], self._allocator(device).capacity
        place = {"pci_domain_id": 0, "pci_bus_id": number, "pci_device_id": 0}
        uuid = f"{socket.gethostname()}-{number}"
        return SimpleNamespace(name=driver.NAME, uuid=uuid, major=0, minor=0, total_memory=capacity, **place)

    def get_arch_list(self):
        return ["sm_0"]

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def manual_seed_all(self, seed):
        for generator in self.default_generators:
            generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return kernels.generators[index_of(device)].get_state()

    def set_rng_state(self, state, device=None):
        kernels.generators[index_of(device)].set_state(state)

    def memory_allocated(self, device=None):
        return self._allocator(device).allocated

    def memory_reserved(self, device=None):
        return self._allocator(device).reserved

    def set_per_process_memory_fraction(self, fraction, device=None):
        self._allocator(device).fraction = fraction

    def max_memory_allocated(self, device=None):
        return self._allocator(device).peak

    def memory_stats_as_nested_dict(self, device=None):
        return {"num_ooms": self._allocator(device).failures}

    def get_allocator_backend(self):
        return "cudaMallocAsync" if "cudaMallocAsync" in os.environ.get("PYTORCH_ALLOC_CONF", "") else "native"

    def mem_get_info(self, device=None):
        return self._allocator(device).free_in_driver(), self._allocator(device).capacity

    def empty_cache(self):
        for allocator in memory.allocators.values():
            allocator.reserved = allocator.allocated

    def _allocator(self, device):
        streams.enter_driver()
        return memory.allocators[index_of(device)]


@cache
def install():
    module = _Module("torch.sim")
    backend_registration._setup_privateuseone_for_python_backend("sim", module)
    # A Python backend has no thread of its own for backward passes.
    torch.autograd.set_multithreading_enabled(False)
    _register_kernels()
    _replace_what_needs_a_native_backend(module)
    collectives.install()


def _register_kernels():
    _libraries.extend([everything := torch.library.Library("_", "IMPL"), aten := torch.library.Library("aten", "IMPL")])
    everything.fallback(kernels.compute, "PrivateUse1")
    everything.m.fallback("AutocastPrivateUse1", torch.library.fallthrough_kernel, False)
    by_key = {
        "PrivateUse1": kernels.all_kernels(),
        "AutogradPrivateUse1": composites.fused_cells(),
        "AutocastPrivateUse1": composites.autocast_kernels(),
    }
    with warnings.catch_warnings(action="ignore"):
        for key, named in by_key.items():
            for name, kernel in named.items():
                aten.m.impl(name, key, kernel, False)  # `aten.impl` would forbid anyone to replace it


def _replace_what_needs_a_native_backend(module):
    """A Python backend has no allocator, no pinned memory, and no current card or stream."""
    empty_like, clone, clear_casts = torch.empty_like, torch.UntypedStorage.clone, torch.clear_autocast_cache

    def empty_like_or_pinned(*arguments, pin_memory=False, **options):
        tensor = empty_like(*arguments, **options)
        return memory.pinned(tensor) if pin_memory else tensor

    def pin_memory(tensor, device=None):
        streams.enter_driver()
        if not tensor.is_cpu:
            raise RuntimeError(f"cannot pin a tensor of {tensor.device}: only dense CPU tensors can be pinned")
        copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
        return tensor if tensor.is_pinned() else memory.pinned(copy.copy_(tensor))

    torch.empty_like = empty_like_or_pinned
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = pin_memory, memory.is_pinned
    torch.Tensor.record_stream = lambda tensor, stream: memory.block_of(tensor).recorded.add(stream)
    torch.UntypedStorage.clone = lambda self: (memory.clone_storage if self.device.type == "sim" else clone)(self)
    torch.clear_autocast_cache = lambda: (composites.casts.of_weights.clear(), clear_casts())[1]
    accelerator = torch.accelerator
    accelerator.set_device_index, accelerator.current_device_index = module.set_device, module.current_device
    accelerator.synchronize = module.synchronize
