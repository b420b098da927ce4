"""Probe each private interface, and print what was found as JSON. It imports torch, so it is a process of its own."""

import contextlib
import json
import logging
import os
import pkgutil
import signal
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from toolkit import system
from toolkit.system.interfaces import Interface, interface

_PATIENCE_SECONDS = 90


# These three lie outside system/: kernels/ is loaded without toolkit, and config/ is built on Hydra's internals.
@interface("torch", "Library.m.impl, _schema and some operators' names", "the repeatable stand-ins for its kernels")
def _stand_ins() -> bool:
    torch: Any = import_module("torch")
    kernels = import_module("toolkit.arithmetic.kernels")
    import_module("toolkit.arithmetic.determinism").seed_everything(0)
    for error in kernels.dispatch.left_out.values():
        raise error
    for name in (*kernels.refused_on_cuda(), *kernels.unchecked_on_cuda(), "_ctc_loss"):
        kernels.dispatch.operation(name)
    return bool(torch.zeros(2).put_(torch.tensor([1]), torch.ones(1)).tolist() == [0, 1])


@interface("hydra-core", "hydra._internal", "composing a config")
def _composition() -> bool:
    return bool(_composed("number: 1", "number=2")["number"] == 2)


@interface("omegaconf", "the private methods of its nodes", "resolving a config's interpolations")
def _interpolation() -> bool:
    return bool(_composed("number: 3\nnumbers: ['${number}', '${oc.select:absent,4}']")["numbers"] == [3, 4])


def _composed(text: str, *overrides: str) -> Any:
    from toolkit.config.compose import compose

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # away from a project's config groups
        Path("probe.yaml").write_text(f"entry: toolkit.commands.doctor_probe.main\n{text}\n")
        return compose("probe.yaml", overrides).config


def declared() -> list[Interface]:
    room = [import_module(each.name) for each in pkgutil.iter_modules(system.__path__, f"{system.__name__}.")]
    modules: list[ModuleType] = [*room, sys.modules[__name__]]
    return [each for module in modules for each in vars(module).values() if isinstance(each, Interface)]


def fault_of(probed: Interface) -> str | None:
    """In a fork, since a probe may confine its process, patch a library or crash."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            signal.alarm(_PATIENCE_SECONDS)
            os.write(writer, (probed.fault() or "").encode())
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writer)
    with os.fdopen(reader) as answer:
        fault = answer.read()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return f"its probe ended with code {code}" if code else fault or None


def main() -> None:
    logging.disable()
    with contextlib.suppress(ImportError):
        import_module("torch._dynamo")  # once, and not in each fork that needs it
    found = [
        {"is_optional": bool(each.otherwise), "fault": (fault := fault_of(each)) and each.describe(fault)}
        for each in declared()
    ]
    print(json.dumps(found), flush=True)
    os._exit(0)  # the answer must be the last line


if __name__ == "__main__":
    main()
