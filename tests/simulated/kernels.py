"""The device's operations: the CPU's kernels, behind CUDA's refusals."""

import contextlib
import os
import shutil
from collections import defaultdict
from functools import cache, partial

import torch
from torch import Tensor

from simulated import memory, streams
from simulated.memory import CPU_KEY, block_of, on_card, on_host, unobserved
from simulated.streams import DeviceError

aten = torch.ops.aten
# They read or change only a tensor's geometry.
_GEOMETRY = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
# torch's generic kernels for these would ask the backend for others.
_GENERIC = ("convolution", "convolution_backward", "native_layer_norm", "native_group_norm")
_TAKE_HOST_INDICES = {"index", "index_put_", "_index_put_impl_"}
_NOT_FOR_INTEGERS = {"mm", "bmm", "addmm", "baddbmm", "addmv", "dot"}
_WAIT_FOR_THE_DEVICE = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim"}
# As a multiple of its input.
WORKSPACE = 16


class Generator(torch.Generator):
    """One seed gives it other numbers than it gives the CPU's."""

    def manual_seed(self, seed):
        return super().manual_seed(seed ^ 0x51D)

    def initial_seed(self):
        return super().initial_seed() ^ 0x51D


generators = defaultdict(lambda: Generator().manual_seed(0))


def all_kernels():
    """By the names of their operations."""
    names = {name.removeprefix("aten::") for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU")}
    names = {name for name in names if "::" not in name} | {*_GENERIC}
    kernels = {name: partial(_geometry if name.partition(".")[0] in _GEOMETRY else _compute, name) for name in names}
    return kernels | {
        "_to_copy": _to_copy,
        "copy_": _copy,
        "_has_compatible_shallow_copy_type": lambda one, other: one.layout == other.layout,  # for `weight.data = ...`
    }


@cache
def operation_named(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _geometry(name, *args, **kwargs):
    return operation_named(name).redispatch(CPU_KEY, *args, **kwargs)


def _compute(name, *args, **kwargs):
    return compute(operation_named(name), *args, **kwargs)


@cache
def _facts(operation):
    schema = operation._schema
    written = {each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write}
    tensors = {each.name for each in schema.arguments if str(each.type) == "Tensor"}
    draws = torch.Tag.nondeterministic_seeded in operation.tags
    return schema.name.partition("::")[2], [each.name for each in schema.arguments], written, tensors, draws


@unobserved
def compute(operation, /, *args, **kwargs):
    streams.enter_driver()
    name, parameters, written, tensors, draws = _facts(operation)
    given = dict(zip(parameters, args, strict=False)) | kwargs
    found = [(key, each) for key, value in given.items() for each in _tensors_in(value)]
    index = _card_of(name, found, given, written)
    stream = streams.current_stream(index)
    tick, views = stream.tick(), {}
    for key, tensor in found:
        if not tensor.is_cpu:
            block_of(tensor).use(tensor, stream, tick, key in written, name)
            views[id(tensor)] = on_host(tensor)
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    # A number that torch had wrapped in a tensor arrives as a plain one.
    call = operation if all(isinstance(given[key], Tensor | None) for key in tensors) else operation.overloadpacket
    call = _as_on_cuda(name, given, index) or call
    with _drawing_on(index) if draws else contextlib.nullcontext():
        result = call(*[_replaced(each, views) for each in args], **{k: _replaced(v, views) for k, v in kwargs.items()})
    if name in _WAIT_FOR_THE_DEVICE:
        stream.synchronize()
    originals = {id(views.get(id(tensor), tensor)): tensor for _, tensor in found}
    for key, tensor in found:
        if key in written and _geometry_of(view := views[id(tensor)]) != _geometry_of(tensor):
            memory.follow(tensor, view)

    def placed(value):
        if not isinstance(value, Tensor):
            return value
        if id(value) in originals:
            return originals[id(value)]
        tensor = on_card(value, index)
        block_of(tensor).use(tensor, stream, tick, True, name)
        return tensor

    def all_placed(value):
        return list(map(placed, value)) if isinstance(value, list) else placed(value)

    return tuple(map(all_placed, result)) if isinstance(result, tuple) else all_placed(result)


def _card_of(name, found, given, written):
    on_either = "indices" if name in _TAKE_HOST_INDICES else None
    devices = {each.device for key, each in found if each.is_sim or key in written or (each.dim() and key != on_either)}
    if len(devices) > 1:
        raise DeviceError(
            f"Expected all tensors to be on the same device, but {name} got {' and '.join(sorted(map(str, devices)))}"
        )
    if given.get("generator") is not None:
        raise DeviceError("Expected a 'sim' device type for generator but found 'cpu'")
    if name in _NOT_FOR_INTEGERS and not (found[0][1].is_floating_point() or found[0][1].is_complex()):
        raise NotImplementedError(f"{name} is not implemented for {found[0][1].dtype} on a GPU")
    return streams.index_of(given.get("device") or (devices.pop() if devices else None))


def _as_on_cuda(name, given, index):
    """What computes in place of the CPU's kernel, if anything."""
    if name in ("div", "div_") and given.get("rounding_mode") is None and isinstance(given["self"], Tensor):
        divisor = given["other"]
        if given["self"].is_floating_point() and (divisor.is_cpu if isinstance(divisor, Tensor) else True):
            return None if isinstance(divisor, complex) else partial(_times_reciprocal, name == "div_")
    if name == "bmm" and given["self"].shape[2] == 1 and "CC" in os.environ and not shutil.which(os.environ["CC"]):
        raise RuntimeError("Failed to find C compiler.")  # torch leaves an outer product to Triton
    if name == "convolution":
        try:
            memory.allocators[index].take(size := WORKSPACE * given["input"].nbytes)
            memory.allocators[index].take(-size)
        except torch.OutOfMemoryError:
            return _convolution_without_workspace
    return None


def _times_reciprocal(in_place, values, divisor, rounding_mode=None, out=None):
    reciprocal = torch.as_tensor(divisor, dtype=torch.promote_types(values.dtype, torch.float32)).reciprocal().item()
    return torch.mul(values, reciprocal, out=values if in_place else out)


def _convolution_without_workspace(values, weight, bias, *settings):
    """cuDNN goes on to its next algorithm without a word, and that one rounds differently."""
    wide = [each if each is None else each.double() for each in (values, weight, bias)]
    return aten.convolution(*wide, *settings).to(values.dtype)


@contextlib.contextmanager
def _drawing_on(index):
    hosts = torch.default_generator.get_state()
    torch.default_generator.set_state(generators[index].get_state())
    try:
        yield
    finally:
        generators[index].set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(hosts)


@unobserved
def _to_copy(source, *, device=None, non_blocking=False, pin_memory=None, **options):
    streams.enter_driver()
    device = source.device if device is None else device
    like = aten._to_copy(on_host(source) if source.is_sim else source, **options)
    if device.type == "meta":
        return like.to(device)
    if device.type == "sim":
        # torch has put 0 for a missing index, since it takes that for a Python backend's current card.
        index = device.index if device == source.device else streams.index_of(device.index or None)
        return _copy(on_card(like, index), source, non_blocking)
    return _copy(memory.pinned(like) if non_blocking else like, source, non_blocking)


@unobserved
def _copy(target, source, non_blocking=False):
    streams.enter_driver()
    source = torch.as_tensor(source)
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    stream = streams.current_stream((source if target.is_cpu else target).device)
    tick = stream.tick()
    for tensor in (source, target):
        if not tensor.is_cpu:
            block_of(tensor).use(tensor, stream, tick, tensor is target, "a copy")
    into, values = (each.data if each.is_cpu else on_host(each) for each in (target, source))
    if target.is_cpu and non_blocking and memory.is_pinned(target):
        stream.when_done(partial(unobserved(Tensor.copy_), into, values.clone()))
        into.copy_(torch.full((into.element_size(),), 255, dtype=torch.uint8).view(into.dtype)[0])
        return target
    into.copy_(values)
    if source.is_cpu and non_blocking and memory.is_pinned(source):
        stream.when_done(partial(_check_unchanged, values, _content(values)))
    elif target.is_cpu or (source.is_cpu and not non_blocking):
        stream.synchronize()
    return target


@unobserved
def _check_unchanged(source, content):
    if not torch.equal(_content(source), content):
        raise DeviceError("A wait is missing: the host wrote to pinned memory that an upload may still be reading.")


def _content(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1).view(torch.uint8)


def _tensors_in(value):
    if isinstance(value, Tensor):
        return (value,)
    return [each for each in value if isinstance(each, Tensor)] if isinstance(value, list | tuple) else ()


def _replaced(value, views):
    return [views.get(id(each), each) for each in value] if isinstance(value, list) else views.get(id(value), value)


def _geometry_of(tensor):
    return tensor.data_ptr(), tensor.shape, tensor.stride()
