"""torch's private interfaces: fused operations, what a tensor or a module knows of itself, and autograd's engine."""

import multiprocessing
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from importlib.util import find_spec
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.system.cpython import caller
from toolkit.system.interfaces import CHANGED, interface

# The attributes in which a module keeps these.
SUBMODULES, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_SHARDING = "backend=fsdp and ZeRO stage 3"
_CUDA_GRAPHS = "torch._inductor.cudagraph_trees"


@interface("torch", "_flatten_dense_tensors", "joining many tensors in one call", "Steps are slower.")
def _flattening() -> bool:
    return flatten([torch.arange(4).view(2, 2).T, torch.tensor(4)]).tolist() == [0, 2, 1, 3, 4]


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Their elements in row-major order. A lone tensor that is contiguous is not copied."""
    try:
        return torch._utils._flatten_dense_tensors(tensors)  # type: ignore[no-any-return]
    except CHANGED as error:
        _flattening.do_without(error)
    flat = [each.contiguous().view(-1) for each in tensors]
    return torch.cat(flat) if len(flat) > 1 else flat[0]


@interface("torch", "_foreach_copy_, _add_ and _mul_", "changing many tensors in a few kernels", "Steps are slower.")
def _fusing() -> bool:
    targets, sources = [torch.zeros(1), torch.zeros(2)], [torch.ones(1), torch.ones(2)]
    copy_each(targets, sources)
    add_each(targets, sources)
    scale_each(targets, 1.5)
    return torch.cat(targets).tolist() == [3, 3, 3]


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    try:
        torch._foreach_copy_(targets, sources)
    except CHANGED as error:
        _one_by_one(Tensor.copy_, targets, sources, error)


def add_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    try:
        torch._foreach_add_(targets, sources)
    except CHANGED as error:
        _one_by_one(Tensor.add_, targets, sources, error)


def scale_each(targets: list[Tensor], factor: float) -> None:
    try:
        torch._foreach_mul_(targets, factor)
    except CHANGED as error:
        _one_by_one(Tensor.mul_, targets, [factor] * len(targets), error)


def _one_by_one(change: Callable[..., Any], targets: list[Tensor], operands: list[Any], error: Exception) -> None:
    for target, operand in zip(targets, operands, strict=True):
        change(target, operand)
    _fusing.do_without(error)


@interface("torch", "_foreach_norm", "clipping a sharded gradient")
def _norms() -> bool:
    return [each.item() for each in norm_of_each([torch.tensor([3.0, 4.0]), torch.ones(1)])] == [5, 1]


@_norms.required
def norm_of_each(tensors: list[Tensor]) -> list[Tensor]:
    """With the bits that `clip_grad_norm_` gets. On a GPU, `vector_norm` rounds differently."""
    return list(torch._foreach_norm(tensors)) if tensors else []


@interface("torch", "the layout of a CPU generator's state", "seeding a run")
def _generator_layout() -> bool:
    state, seed, words = _generator_state()
    numpys: Any = np.random.MT19937(0)
    seed[:], words[:] = 5, numpys.state["state"]["key"]
    numpys.state = numpys.state | {"state": {"key": words, "pos": len(words)}}
    generator = torch.Generator().set_state(state)
    drawn = torch.randint(2**16, (3,), generator=generator, device="cpu").tolist()
    return generator.initial_seed() == 5 and drawn == (numpys.random_raw(3) % 2**16).tolist()


def generator_state() -> tuple[Tensor, np.ndarray, np.ndarray]:
    """A state for a CPU generator's `set_state`, with views of its seed and of its Mersenne Twister's 624 words."""
    _generator_layout.require()
    return _generator_state()


def _generator_state() -> tuple[Tensor, np.ndarray, np.ndarray]:
    state = torch.Generator().manual_seed(0).get_state()
    words = state.numpy().view(np.uint64)  # two words of position lie between
    return state, words[:1], words[3 : 3 + 624]


@interface("torch", "Tensor._version", "noticing quickly that a tensor was edited", "Some edits go unnoticed.")
def _edits() -> bool:
    tensor = torch.ones(1)
    before = edit_count(tensor)
    return edit_counter(tensor)() == before != edit_count(tensor.add_(1))


def edit_count(tensor: Tensor) -> int:
    """For a check. It grows when the tensor is changed in place, or stays 0 if torch does not tell."""
    try:
        return tensor._version
    except CHANGED as error:
        _edits.do_without(error)
        return 0


def edit_counter(tensor: Tensor, weakly: bool = False) -> Callable[[], int | None]:
    """For a check that asks at every step. If `weakly`, the tensor may go, and the answer is then None."""
    edit_count(tensor)  # which says so if torch does not tell
    if not weakly:
        return partial(getattr, tensor, "_version", None)
    reference = weakref.ref(tensor)
    return lambda: getattr(reference(), "_version", None)


@interface("torch", "Tensor._version", _SHARDING)
def _versions() -> bool:
    return version_of(tensor := torch.empty(1)) == 0 and version_of(tensor.zero_()) == 1


@_versions.required
def version_of(tensor: Tensor) -> int:
    """How often it was changed in place."""
    return tensor._version


@interface("torch", "Tensor._base", f"saving the tensors that a loop carries, {_SHARDING}")
def _bases() -> bool:
    return base_of((whole := torch.ones(2))[:1]) is whole and base_of(whole) is whole


@_bases.required
def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


@interface("torch", "_storage_Use_Count and Tensor._use_count", _SHARDING)
def _use_counts() -> bool:
    whole = torch.ones(2)
    alone = users_of(whole), others_in_memory_of(whole)
    view = whole[:1]
    return alone == (1, 0) and (users_of(whole), others_in_memory_of(view)) == (2, 1)


@_use_counts.required
def users_of(tensor: Tensor) -> int:
    """Python counts as one, and so does each view and each node of a graph that holds it."""
    return tensor._use_count()  # type: ignore[attr-defined, no-any-return]


@_use_counts.required
def others_in_memory_of(tensor: Tensor) -> int:
    """How many other tensors lie in its storage."""
    return _others_in_memory_of(tensor)


@interface("torch", "_storage_Use_Count", "adding gradients in place", "Each is copied first.")
def _sharing() -> bool:
    return not may_share_memory(whole := torch.ones(2)) and may_share_memory(whole[:1])


def may_share_memory(tensor: Tensor) -> bool:
    try:
        return _others_in_memory_of(tensor) > 0
    except CHANGED as error:
        _sharing.do_without(error)
        return True


def _others_in_memory_of(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 2  # `tensor`, and `storage` itself


@interface("torch", _CUDA_GRAPHS, "adding a GPU's gradients in place", "Each is copied first.")
def _graphs() -> bool:
    return find_spec(_CUDA_GRAPHS) is not None


def may_replay_cuda_graphs() -> bool:
    """Whether `torch.compile` may have made any. It imports their module only then."""
    return _CUDA_GRAPHS in sys.modules or not _graphs.works


@interface("torch", "Tensor._make_subclass", "resuming a loop that carries a subclass of Tensor")
def _subclasses() -> bool:
    made = as_instance_of(nn.Parameter, torch.ones(1))
    return type(made) is nn.Parameter and made.item() == 1


@_subclasses.required
def as_instance_of(kind: type[Tensor], tensor: Tensor) -> Tensor:
    """In the same memory, but no view, and without a call of the class's constructor."""
    return Tensor._make_subclass(kind, tensor)


@interface("torch", "a module's tables of parts and hooks", "finding the state that a model keeps")
def _tables() -> bool:
    module = nn.Module()
    module.part, module.weight, module.count = nn.Identity(), nn.Parameter(torch.ones(1)), nn.Buffer(torch.ones(1))
    module.register_forward_hook(print)
    module.register_forward_pre_hook(print)
    return all(len(vars(module)[name]) == 1 for name in (SUBMODULES, PARAMETERS, BUFFERS, *FORWARD_HOOKS))


@interface("torch", "a module's _buffers and _non_persistent_buffers_set", "keeping a model's buffers")
def _buffers() -> bool:
    module = nn.Module()
    module.register_buffer("saved", None)
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    return list(buffer_table(module)) == ["saved", "unsaved"] and unsaved_buffers(module) == {"unsaved"}


def tables_of_parts(model: nn.Module) -> list[dict[str, Any]]:
    """Those of its parameters and layers, at any depth. TorchScript's are no dicts, and cannot change."""
    tables = (vars(each).get(name) for each in model.modules() for name in (PARAMETERS, SUBMODULES))
    return [each for each in tables if isinstance(each, dict)]


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table. The public methods skip a buffer that is None."""
    try:
        return module._buffers
    except CHANGED as error:  # and not through `required`, which would cost each buffer of each step a call
        raise _buffers.refusal(error) from error


def unsaved_buffers(module: nn.Module) -> set[str]:
    try:
        return module._non_persistent_buffers_set
    except CHANGED as error:
        raise _buffers.refusal(error) from error


@interface("torch", "a loader's _shutdown_workers", "ending a loader's workers at once", "They end a little later.")
def _workers() -> bool:
    batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1))  # type: ignore[arg-type]
    (worker,) = multiprocessing.active_children()
    stop_workers(batches)
    return not worker.is_alive()


def stop_workers(batches: Any) -> None:
    """Of a `DataLoader`'s iterator. They would otherwise live until that is collected."""
    try:
        batches._shutdown_workers()
    except CHANGED as error:
        _workers.do_without(error)


@interface("torch", "the nodes of autograd's graph", "finding the parameters that a loss reaches")
def _graph() -> bool:
    from torch.utils.checkpoint import checkpoint

    leaf = torch.ones(1, requires_grad=True)
    reached, is_reentrant = leaves_of(leaf.sum())
    is_cast_seen = cast_from(leaf.half()) is leaf and cast_from(leaf * 2) is None
    is_checkpoint_seen = leaves_of(checkpoint(torch.sum, leaf, use_reentrant=True))[1]
    return id(leaf) in reached and not is_reentrant and is_checkpoint_seen and is_cast_seen


def leaves_of(loss: Tensor) -> tuple[set[int], bool]:
    """The ids of the tensors that the backward pass will reach, and whether it starts further backward passes."""
    seen, waiting = {loss.grad_fn}, [loss.grad_fn]
    while waiting:
        for node, _ in getattr(waiting.pop(), "next_functions", ()):
            if node not in seen:
                seen.add(node)
                waiting.append(node)
    is_reentrant = any("Checkpoint" in kind.__name__ for kind in set(map(type, seen)))
    return {id(getattr(node, "variable", loss)) for node in seen}, is_reentrant


def cast_from(tensor: Tensor) -> Tensor | None:
    """The leaf of which it is a copy in another dtype, if it is one."""
    node: Any = tensor.grad_fn
    is_cast = type(node).__name__ == "ToCopyBackward0"
    return getattr(node.next_functions[0][0], "variable", None) if is_cast else None


@interface("torch", "autograd's queue_callback", "DeepSpeed's ZeRO stages 2 and 3")
def _callbacks() -> bool:
    order, leaf = [], torch.ones(1, requires_grad=True)
    leaf.register_hook(lambda gradient: after_backward(lambda: order.append(leaf.grad is not None)))
    leaf.sum().backward()
    return order == [True]


@_callbacks.required
def after_backward(callback: Callable[[], None]) -> None:
    """Call it during a backward pass, and `callback` runs as that ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@interface("torch", "the stack of hooks for saved tensors", _SHARDING)
def _saving_hooks() -> bool:
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(id, torch.tensor):
        before = saved_tensors_hooks_in_force()
        replace_saved_tensors_hooks(saved.append, torch.tensor)
        torch.ones(1, requires_grad=True).sin()
    return before == (id, torch.tensor) and len(saved) == 1 and saved_tensors_hooks_in_force() is None


@_saving_hooks.required
def saved_tensors_hooks_in_force() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


@_saving_hooks.required
def replace_saved_tensors_hooks(pack: Callable[..., Any], unpack: Callable[..., Any]) -> None:
    """Whoever pushed those in force will pop these in their place."""
    torch._C._autograd._pop_saved_tensors_default_hooks()
    torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)


@interface("torch", "TorchDispatchMode and _current_autograd_node", "toolkit verify --locate")
def _dispatch() -> bool:
    seen = []
    loss = torch.ones(1, requires_grad=True).sin()
    with watching_operations(lambda operation, *_: seen.append((str(operation), running_backward_node()))):
        loss.backward()
    return ("aten.cos.default", "SinBackward0") in seen


@_dispatch.required
def watching_operations(note: Callable[[Any, Any, Any, FrameType], None]) -> AbstractContextManager[Any]:
    """After each operation, `note` gets it, its arguments, its result and its caller."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            note(func, args, result, caller())
            return result

    return Watching()  # type: ignore[no-untyped-call]


@_dispatch.required
def running_backward_node() -> str | None:
    node = torch._C._current_autograd_node()
    return node.name() if node else None


@interface("torch", "a compiled module's _orig_mod and _compiled_call_impl", "saving or sharding a compiled model")
def _compiled() -> bool:
    plain, in_place = nn.Identity(), nn.Identity()
    in_place.compile(backend="eager")
    wrapped: Any = torch.compile(plain, backend="eager")
    return uncompiled(wrapped) is plain and [is_compiled([each]) for each in (plain, wrapped, in_place)] == [0, 1, 1]


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` has wrapped in this one, or else itself."""
    return getattr(module, "_orig_mod", module)


@_compiled.required
def is_compiled(modules: Iterable[nn.Module]) -> bool:
    """Whether any is, by `torch.compile` or by its own `compile`."""
    return any(uncompiled(each) is not each or each._compiled_call_impl for each in modules)
