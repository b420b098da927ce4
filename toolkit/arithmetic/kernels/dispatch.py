"""Put stand-ins into torch's dispatcher, below autograd and autocast, so that neither notices them."""

import logging
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .refusals import refused_operation

# It takes the arguments of an operation but for its outputs, changes none of them, and returns new tensors.
StandIn = Callable[..., Any]

# A kernel stays registered for as long as its library lives.
_libraries: list[torch.library.Library] = []
# The operations whose stand-ins this version of torch does not take, each with the error.
left_out: dict[str, Exception] = {}


def install(key: str, stand_ins: Mapping[str, StandIn]) -> None:
    """Each operation tries torch's own kernel first, and so keeps its bits wherever torch does not refuse."""
    _register(key, stand_ins, _after_a_refusal)


def replace(key: str, stand_ins: Mapping[str, StandIn]) -> None:
    """For kernels that do not repeat, but that torch forgets to refuse. A stand-in may return NotImplemented."""
    _register(key, stand_ins, _whenever_strict)


def is_strict() -> bool:
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()


def operation(name: str) -> Any:
    """The aten operation with a name such as `cumsum` or `cumsum.out`."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def override(library: torch.library.Library, name: str, key: str, kernel: StandIn) -> None:
    """For as long as `library` lives. The kernel's first argument is the call's set of dispatch keys."""
    # In torch 2.11, `library.impl` would forbid anyone else to register a kernel for the same operation.
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is overridden
        library.m.impl(name, key, kernel, True)  # type: ignore[union-attr]


def with_outputs(schema: Any, stand_in: StandIn) -> StandIn:
    """Writes the results where an in-place or `out=` variant wants them. It hands on `NotImplemented`."""
    written = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    if not written or not schema.returns:
        return stand_in

    def in_place(target: Any, *args: Any, **kwargs: Any) -> Any:
        result = stand_in(target, *args, **kwargs)
        return result if result is NotImplemented or result is target else target.copy_(result)

    def into_outputs(*args: Any, **kwargs: Any) -> Any:
        outputs = [kwargs.pop(each.name) for each in written]
        if (results := stand_in(*args, **kwargs)) is NotImplemented:
            return results
        for output, result in zip(outputs, results if len(outputs) > 1 else [results], strict=True):
            (output if output.shape == result.shape else output.resize_(result.shape)).copy_(result)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    return into_outputs if written[0].kwarg_only else in_place


def _register(key: str, stand_ins: Mapping[str, StandIn], choose: Callable[[Any, StandIn], StandIn]) -> None:
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for name, stand_in in stand_ins.items():
        try:
            op = operation(name)
            writing = with_outputs(op._schema, _without_autocast(stand_in))
            kernel = choose(torch.library.get_kernel(op, key), writing)
            # Called from within a compiled function, a kernel must not be compiled in its turn.
            override(library, op.name(), key, torch.compiler.disable(kernel))
        except (AttributeError, TypeError, RuntimeError) as error:
            left_out[name] = error
    if names := [name for name in stand_ins if name in left_out]:
        logging.getLogger("toolkit").warning(
            f"torch {torch.__version__} does not take toolkit's repeatable {key} kernels for {', '.join(names)} "
            f"({left_out[names[0]]}). A run that uses one is refused, or may not repeat. Upgrade toolkit, or go back "
            "to a version of torch with which `toolkit doctor` passes."
        )


def _after_a_refusal(original: Any, stand_in: StandIn) -> StandIn:
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original.call_boxed(keys, *args, **kwargs)
        except RuntimeError as error:
            if not refused_operation(error):
                raise
        return stand_in(*args, **kwargs)

    return kernel


def _whenever_strict(original: Any, stand_in: StandIn) -> StandIn:
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = stand_in(*args, **kwargs) if is_strict() else NotImplemented
        return original.call_boxed(keys, *args, **kwargs) if result is NotImplemented else result

    return kernel


def _without_autocast(stand_in: StandIn) -> StandIn:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(args[0].device.type, enabled=False):
            return stand_in(*args, **kwargs)

    return kernel
