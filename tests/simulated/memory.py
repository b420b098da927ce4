"""The device's tensors. They are plain torch.Tensors over the host's memory, so views and autograd are torch's own."""

import ctypes
import os
import sys
from collections import defaultdict
from functools import cache, wraps

import torch

from simulated import MEMORY, driver, streams
from simulated.streams import DeviceError

CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset
_NO_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
_DLPACK_OTHER_DEVICE = 12


def unobserved(function):
    """No mode of the program, and no autocast, sees how the device computes."""

    @wraps(function)
    def call(*arguments, **options):
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch._C._ExcludeDispatchKeyGuard(_NO_AUTOCAST),
        ):
            return function(*arguments, **options)

    return call


class Allocator:
    """One card's. As CUDA's caching allocator does, it keeps from the driver all that it has ever needed."""

    def __init__(self):
        self.capacity, self.fraction = int(os.environ.get(MEMORY, 2**30)), 1.0
        self.allocated = self.peak = self.reserved = self.failures = self.taken_by_others = 0

    def free_in_driver(self):
        return self.capacity - self.reserved - self.taken_by_others

    def take(self, size):
        if self.allocated + size > min(self.capacity - self.taken_by_others, self.capacity * self.fraction):
            self.failures += 1
            raise torch.OutOfMemoryError(f"sim out of memory. Tried to allocate {size} bytes.")
        self.allocated += size
        self.peak, self.reserved = max(self.peak, self.allocated), max(self.reserved, self.allocated)


allocators = defaultdict(Allocator)


class Block:
    """The memory of one storage, and which streams have used which of its bytes."""

    size = 0

    def __init__(self, memory, index):
        self.memory, self.index, self.home = memory, index, streams.current_stream(index)
        # For each stream, the tick of its last use of (first byte, end, is_write).
        self.uses, self.recorded = {}, set()
        self.account()

    def account(self):
        allocators[self.index].take(self.memory.nbytes() - self.size)
        self.size = self.memory.nbytes()

    def use(self, tensor, stream, tick, is_write, what):
        first, end = _bytes_of(tensor)
        for other, uses in list(self.uses.items()):
            for key, then in list(uses.items()) if other is not stream else ():
                if stream.is_after(other, then):
                    continue
                if (is_write or key[2]) and first < key[1] and key[0] < end:
                    raise DeviceError(
                        f"A wait is missing: {what} on {stream.name} {'writes' if is_write else 'reads'} memory "
                        f"that {other.name} may still be {'writing' if key[2] else 'reading'}."
                    )
        self.uses.setdefault(stream, {})[first, end, is_write] = tick

    def __del__(self, streams=streams, allocators=allocators):  # the globals may be gone as Python ends
        allocators[self.index].allocated -= self.size
        if self.recorded and streams.is_in_bad_fork():
            # CUDA's allocator records an event as it frees such a block.
            print("terminate called: sim error: initialization error, in insert_events", file=sys.stderr, flush=True)
            os.abort()
        for stream, uses in self.uses.items():
            is_safe = stream is self.home or stream in self.recorded or stream.keeps_tensors
            if not is_safe and not self.home.is_after(stream, max(uses.values())):
                streams.late_errors.append(
                    f"record_stream is missing: memory of {self.home.name} was freed while {stream.name} may use it."
                )


def block_of(tensor):
    storage = tensor.untyped_storage()
    if not hasattr(storage, "block"):  # torch made it, empty
        storage.block = Block(torch.UntypedStorage(0), tensor.device.index)
    return storage.block


def on_host(tensor):
    """The host's view of a tensor's memory, without a check or a wait."""
    view = torch.empty(0, dtype=tensor.dtype)
    view.set_(block_of(tensor).memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        view = view.conj()
    return view._neg_view() if tensor.is_neg() else view


def on_card(source, index):
    """A new tensor of the device, which takes over the memory of the host's `source`."""
    tensor = _empty(index, source.dtype).data
    _point(tensor, _storage_of(Block(source.untyped_storage(), index)), source)
    return tensor


def follow(tensor, view):
    """An operation has resized the host's `view` of `tensor`."""
    block, storage = block_of(tensor), tensor.untyped_storage()
    block.account()
    _point(tensor, storage if storage.nbytes() == block.size else _storage_of(block), view)


def clone_storage(storage):
    whole = _empty(storage.device.index, torch.uint8).data
    _SET.redispatch(CPU_KEY, whole, storage, 0, (storage.nbytes(),), (1,))
    return whole.clone().untyped_storage()


def pinned(tensor):
    tensor.untyped_storage().is_simulated_pinned = True
    return tensor


def is_pinned(tensor, device=None):
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "is_simulated_pinned")


def _point(tensor, storage, like):
    _SET.redispatch(CPU_KEY, tensor, storage, like.storage_offset(), like.shape, like.stride())


def _storage_of(block):
    device = torch.device("sim", block.index)
    storage = torch._C._construct_storage_from_data_pointer(block.memory.data_ptr(), device, block.size)
    storage.block = block
    return storage


def _bytes_of(tensor):
    size, first = tensor.element_size(), tensor.storage_offset()
    if tensor.is_contiguous():
        return first * size, (first + tensor.numel()) * size
    reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first * size, (first + reach + 1) * size


@cache
def _empty(index, dtype):
    """Only DLPack makes a tensor of a Python backend on another card than the first."""
    if index >= len(driver.visible_cards()):
        raise DeviceError(f"sim error: invalid device ordinal {index}")
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    with torch.inference_mode(False):
        capsule = torch.utils.dlpack.to_dlpack(torch.empty(1, dtype=dtype))
        header = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        (ctypes.c_int32 * 2).from_address(header + ctypes.sizeof(ctypes.c_void_p))[:] = _DLPACK_OTHER_DEVICE, index
        return torch.utils.dlpack.from_dlpack(capsule)
