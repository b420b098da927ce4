"""A learner's model on its way to the device: built if need be, checked, and sharded if the backend does that."""

from collections.abc import Callable
from typing import Any

from torch import nn

from toolkit.core.context import Context
from toolkit.errors import ToolkitError
from toolkit.parallel.backends import backend_of
from toolkit.parallel.fsdp.placing import refuse_unshardable

ModelFactory = Callable[[], nn.Module]


def place_model(context: Context, name: str, given: nn.Module | ModelFactory) -> nn.Module:
    is_factory = callable(given) and not isinstance(given, nn.Module)

    def build() -> nn.Module:
        model = _checked(name, given() if is_factory else given)
        if context.keys.backend == "fsdp":
            refuse_unshardable(name, model)
        return model

    return backend_of(context.job).place(context.resources(), name, build, in_turns=is_factory)


def _checked(name: str, model: Any) -> nn.Module:
    if not isinstance(model, nn.Module) or isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise ToolkitError(
            f"The model of '{name}' is {type(model).__name__}. Pass the plain nn.Module, or a function that returns it."
        )
    if any(isinstance(parameter, nn.UninitializedParameter) for parameter in model.parameters()):
        raise ToolkitError(f"The model of '{name}' has lazy layers. Run it once on a sample before run.learner.")
    if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        raise ToolkitError(
            f"The model of '{name}' has SyncBatchNorm, whose statistics depend on the ranks. Use BatchNorm, with "
            "a micro_batch_size that is large enough for it."
        )
    return model
