"""torch's table of operators, and the places where its Python code chooses a formula by the device."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, Literal, get_args

import torch

from toolkit.system.interfaces import interface

_FEATURE = "arithmetic=portable"
# Kernels that serve every device, by calling other operators.
FOR_ANY_DEVICE = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
InnerOperator = Literal["euclidean_dist", "safe_softmax", "unsafe_view", "weight_norm"]


@interface("torch", "the dispatcher's table of kernels", _FEATURE)
def _table() -> bool:
    with torch.autocast("cpu"):
        is_seen = is_within_autocast()
    return (
        "aten::mm" in with_kernels(dispatch_key(torch.device("cpu")))
        and has_kernel("aten::rand", "CPU")
        and schema_of("aten::add.out").arguments[-1].alias_info.is_write
        and [draws_random_numbers(f"aten::{each}") for each in ("poisson", "mm")] == [True, False]
        and is_seen
        and not is_within_autocast()
    )


@_table.required
def dispatch_key(device: torch.device) -> str:
    return torch._C._dispatch_key_for_device(device.type)


@_table.required
def with_kernels(key: str) -> set[str]:
    """Names such as `aten::add.Tensor`."""
    return set(torch._C._dispatch_get_registrations_for_dispatch_key(key))


@_table.required
def has_kernel(name: str, key: str) -> bool:
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    return torch._C._dispatch_has_kernel(name) and any(map(has, (key, *FOR_ANY_DEVICE)))


@_table.required
def before_first_use(note: Callable[[str], None]) -> tuple[Any, str, Any]:
    """A class, a name in it, and the value with which `note` gets each operator that Python finds in `torch.ops`."""
    usual = torch._ops._OpNamespace.__getattr__

    def find(namespace: Any, name: str) -> Any:
        packet = usual(namespace, name)
        for overload in packet.overloads():
            note(f"{namespace.name}::{name}.{overload}".removesuffix(".default"))
        return packet

    return torch._ops._OpNamespace, "__getattr__", find


@_table.required
def schema_of(name: str) -> Any:
    return torch._C._get_schema(*name.partition(".")[::2])


@_table.required
def draws_random_numbers(name: str) -> bool:
    tags = torch._C._get_operation_overload(*name.partition(".")[::2])[2]
    return torch.Tag.nondeterministic_seeded in tags


@_table.required
def remove_kernels(library: torch.library.Library) -> None:
    library._destroy()


def is_within_autocast() -> bool:
    """Below the dispatcher's autocast, `torch.is_autocast_enabled` is always false."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


@interface("torch", "the operators within its layers", _FEATURE)
def _inner() -> bool:
    return all(hasattr(torch.ops.aten, f"_{name}") for name in get_args(InnerOperator))


@cache
@_inner.required
def inner_operator(name: InnerOperator) -> Callable[..., torch.Tensor]:
    operator: Callable[..., torch.Tensor] = getattr(torch.ops.aten, f"_{name}")
    return operator


@interface("torch", "the names behind its choices by device", _FEATURE)
def _choices() -> bool:
    return len(choices_by_device(torch.nn.init.trunc_normal_)) >= 4


@_choices.required
def choices_by_device(truncated_normal: Callable[..., torch.Tensor]) -> list[tuple[Any, str, Any]]:
    """Each is a module, a name in it, and the value that makes every device and release go the CPU's way."""
    decompositions, native = import_module("torch._decomp.decompositions"), torch._C._nn

    def interpolate(inputs: torch.Tensor, *rest: Any) -> Any:
        return (native.upsample_bilinear2d if inputs.dim() == 4 else native.upsample_trilinear3d)(inputs, *rest)

    choices = [
        # On a GPU, an optimizer takes its `foreach` form by default, which has other formulas.
        (import_module("torch.optim.optimizer"), "_foreach_supported_types", []),
        # In deterministic mode, `torch.nn.functional` calls these on a GPU.
        (decompositions, "_upsample_linear_vec", interpolate),
        (decompositions, "_replication_pad", lambda inputs, pads: native.pad(inputs, pads, "replicate")),
        # Its method differs between releases.
        (torch.nn.init, "_no_grad_trunc_normal_", truncated_normal),
    ]
    for module, name, _ in choices:
        getattr(module, name)
    if hasattr(decompositions, "max_pool3d_with_indices"):
        choices.append((decompositions, "max_pool3d_with_indices", native.max_pool3d_with_indices))
    return choices
