"""Hooks into `torch.compile`, which has no setting that its own arguments cannot override."""

from collections.abc import Callable
from types import CodeType
from typing import Any, NoReturn

import torch

from toolkit.system.interfaces import CHANGED, interface


@interface("torch", "parts of torch._dynamo", "making torch.compile repeat")
def _hooks() -> bool:
    compiled: list[str] = []

    def note(code: CodeType) -> bool:
        compiled.append(code.co_name)
        return True

    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    steer_compilation(note, {"recompile_limit": 9}, {"deterministic": True})
    function = torch.compile(double, backend="eager", dynamic=True)
    for size in (2, 3):
        function(torch.ones(size))
    return compiled == ["double"] * 2 and torch._TorchCompileInductorWrapper(None, None, None).config["deterministic"]


def steer_compilation(admit: Callable[[CodeType], bool], tracing: dict[str, Any], inductor: dict[str, Any]) -> None:
    """From now on only what `admit` accepts is compiled, for static shapes, and with these settings.

    If torch no longer allows that, `torch.compile` is refused, and all else goes on.
    """
    try:
        _install(admit, tracing, inductor)
    except CHANGED as error:
        cause = error

        def refuse(*arguments: Any, **options: Any) -> NoReturn:
            raise _hooks.refusal(cause)

        torch.compile = refuse


def _install(admit: Callable[[CodeType], bool], tracing: dict[str, Any], inductor: dict[str, Any]) -> None:
    from torch._dynamo import config, convert_frame
    from torch._dynamo.types import ConvertFrameReturn
    from torch._dynamo.variables import builder

    def compile_frame(usual: Callable[..., Any], code: CodeType, *args: Any, **kwargs: Any) -> Any:
        if not admit(code):
            return ConvertFrameReturn()
        with config.patch(tracing):
            return usual(code, *args, **kwargs)

    def apply_options(usual: Callable[..., Any], compiler: Any, options: dict[str, Any] | None) -> None:
        usual(compiler, (options or {}) | inductor)

    for name in tracing:
        getattr(config, name)  # raises now, and not in the middle of a compilation
    _wrap(convert_frame, "_compile", compile_frame)
    _wrap(builder, "tensor_always_has_static_shape", _has_static_shape)
    _wrap(torch._TorchCompileInductorWrapper, "apply_options", apply_options)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    usual = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(usual, *args, **kwargs))


def _has_static_shape(usual: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Also overrules `mark_dynamic`. An unbacked size may vary, since its kernels are made without an example."""
    is_static, reason = usual(tensor, *args, **kwargs)
    may_vary = getattr(tensor, "_dynamo_unbacked_indices", None) or getattr(tensor, "is_nested", False)
    return is_static or not may_vary, reason
