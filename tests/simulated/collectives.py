"""`simccl`, which stands for NCCL: it runs on a stream of its own, and all ranks must make the same calls."""

import pickle
import socket
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from simulated import driver, memory, streams
from simulated.memory import block_of, on_host, unobserved
from simulated.streams import DeviceError

# What the first call of each kind takes from the driver, beside torch's allocator.
BUFFER_BYTES = 2**16
_LONGEST_CALL = 2**11
_ALL_TO_ALL = ("all_to_all_single", "alltoall_base")
_ALL_GATHER = ("all_gather_single", "_allgather_base")
# A group's methods, under the names of all releases of torch. The first argument is written, and the second read.
_METHODS = (
    *_ALL_TO_ALL,
    *_ALL_GATHER,
    *("allgather", "allreduce", "broadcast", "reduce"),
    *("reduce_scatter_single", "_reduce_scatter_base", "send", "recv"),
)
_communicators = {}
# The names of this rank's calls so far, for tests to read.
calls = []


def install():
    dist.Backend.register_backend("simccl", _make_gloo, devices=["sim"])
    for name in _METHODS:
        if usual := getattr(dist.ProcessGroup, name, None):
            setattr(dist.ProcessGroup, name, _method(name, usual))
    dist.ProcessGroup.barrier = _barrier(dist.ProcessGroup.barrier)


def _make_gloo(store, rank, size, timeout):
    gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
    gloo.set_timeout(timedelta(seconds=240))  # a collective that lacks a rank then counts as hung
    return gloo


def _method(name, usual):
    def call(group, *arguments, **options):
        tensors = _tensors_in(arguments)
        if all(each.is_cpu for each in tensors):
            return usual(group, *arguments, **options)
        if group not in _communicators:
            _communicators[group] = _Communicator(group, tensors[0].device)
        return _communicators[group].start(name, partial(usual, **options), arguments)

    return call


def _barrier(usual):
    def call(group, opts=None):
        opts = opts or dist.BarrierOptions()
        opts.device = torch.device("cpu")
        return usual(group, opts)

    return call


class _Communicator:
    def __init__(self, group, device):
        self._gloo = group._get_backend(torch.device("sim"))
        # The same calls are made on it, with the host's copies.
        self._twin = dist.ProcessGroup(group.rank(), group.size())
        self._twin._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, self._gloo)
        self._device, self._connected = device, set()
        self._stream = streams.Stream(device, name="a collective")
        self._stream.keeps_tensors = True

    @unobserved
    def start(self, name, usual, arguments):
        streams.enter_driver()
        calls.append(name)
        tensors = _tensors_in(arguments)
        if not all(each.device == self._device and each.is_contiguous() for each in tensors):
            raise DeviceError(f"{name}: tensors must be contiguous and on {self._device}")
        if name in (*_ALL_TO_ALL, *_ALL_GATHER):
            self._refuse_overlap(name, *tensors)
        self._connect(name)
        if name not in ("send", "recv"):
            self._compare(name, arguments)
        outputs = [] if name == "send" else _tensors_in(arguments[:1])
        self._stream.wait_stream(streams.current_stream(self._device))
        tick = self._stream.tick()
        for place, tensor in enumerate(tensors):
            block_of(tensor).use(tensor, self._stream, tick, place < len(outputs), name)
        copies = {id(each): on_host(each).clone() for each in tensors}
        exchange = usual(self._twin, *_replaced(arguments, copies))
        results = [(on_host(each), copies[id(each)]) for each in outputs]
        return _Work(exchange, results, self._stream.record_event(), self._device, tensors)

    def _refuse_overlap(self, name, output, sent):
        start = sent.data_ptr() - output.data_ptr()
        is_in_its_place = name in _ALL_GATHER and start == self._twin.rank() * sent.nbytes
        if sent.nbytes and output.nbytes and -sent.nbytes < start < output.nbytes and not is_in_its_place:
            raise DeviceError(f"{name}: NCCL would overwrite the input while it reads it")

    def _connect(self, name):
        if name not in self._connected:
            allocator = memory.allocators[self._device.index]
            if allocator.free_in_driver() < BUFFER_BYTES:
                raise DeviceError(f"simccl error in its first {name}: unhandled device error, out of memory")
            allocator.taken_by_others += BUFFER_BYTES
            self._connected.add(name)

    def _compare(self, name, arguments):
        size, tensors = self._twin.size(), _tensors_in(arguments)
        own = {"call": (name, str(tensors[0].dtype), getattr(arguments[-1], "rootRank", None))}
        own["card"] = socket.gethostname(), driver.visible_cards()[self._device.index]
        if name in _ALL_TO_ALL:
            own["received"], own["sent"] = (_split(tensors[side], arguments[2 + side], size) for side in (0, 1))
        else:
            own["call"] += tuple(each.numel() for each in tensors)
        message = torch.frombuffer(bytearray(pickle.dumps(own).ljust(_LONGEST_CALL)), dtype=torch.uint8)
        messages = [torch.empty_like(message) for _ in range(size)]
        try:
            self._gloo.allgather([messages], [message]).wait()
        except RuntimeError as error:
            raise DeviceError(f"NCCL would hang, since not all ranks have joined this {name}") from error
        everyone = [pickle.loads(each.numpy().tobytes()) for each in messages]
        if len({each["card"] for each in everyone}) < size:
            raise DeviceError("Duplicate GPU detected: NCCL refuses two ranks on one card")
        is_matched = all(each["call"] == own["call"] for each in everyone)
        if is_matched and name in _ALL_TO_ALL:
            sent = zip(*(each["sent"] for each in everyone), strict=True)
            is_matched = list(map(list, sent)) == [each["received"] for each in everyone]
        if not is_matched:
            raise DeviceError(f"NCCL would hang or corrupt memory, since the ranks call {everyone}")


class _Work:
    def __init__(self, exchange, results, done, device, tensors):
        self._exchange, self._results, self._done, self._device = exchange, results, done, device
        self._kept = tensors

    @unobserved
    def wait(self, timeout=None):
        """Only the current stream waits, and not the host."""
        if self._exchange:
            self._exchange.wait()
        for output, result in self._results:
            output.copy_(result)
        streams.current_stream(self._device).wait_event(self._done)
        self._exchange, self._results, self._kept = None, [], []
        return True


def _split(tensor, rows, size):
    """In elements."""
    return [each * tensor.numel() // max(1, len(tensor)) for each in rows] if rows else [tensor.numel() // size] * size


def _tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def _replaced(value, copies):
    if isinstance(value, list | tuple):
        return [_replaced(each, copies) for each in value]
    return copies.get(id(value), value)
