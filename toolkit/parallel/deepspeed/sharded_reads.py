"""Within ZeRO stage 3's engine a parameter is empty, unless its module is running. Computing with that is wrong."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from toolkit.core.own_code import OwnCode
from toolkit.core.tensors import tensors_in
from toolkit.errors import ToolkitError
from toolkit.system.cpython import caller

_USES_NO_ELEMENTS = ("__get__", "__set__", "new_", "requires_grad_", "to", "type_as", "register_")


class ShardedReads(TorchFunctionMode):
    def __init__(self, own: OwnCode) -> None:
        super().__init__()
        self._own = own

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_data = name == "__get__" and getattr(func, "__self__", None) is Tensor.data
        if (is_data or not name.startswith(_USES_NO_ELEMENTS)) and any(map(_is_empty_shard, tensors_in(args))):
            frame = caller()
            while frame.f_back and frame.f_globals["__name__"].startswith("torch."):
                frame = frame.f_back
            if self._own.has_namespace(frame.f_globals) and name not in ("numel", "size", "dim", "element_size"):
                raise ToolkitError(
                    "The loss computes with a parameter that ZeRO stage 3 has sharded, and which is empty here. Read "
                    "it as its module's attribute and not from parameters(), or use the optimizer's weight_decay or "
                    "backend=fsdp." + self._own.here()
                )
        return func(*args, **(kwargs or {}))


def _is_empty_shard(tensor: Tensor) -> bool:
    return bool(vars(tensor).get("ds_numel")) and not tensor.numel()
