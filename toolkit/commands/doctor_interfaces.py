"""Probe each private interface, and print what was found as JSON. It imports torch, so it is a process of its own."""

import json
import logging
import os
import pkgutil
import signal
import sys
from importlib import import_module
from types import ModuleType

from toolkit import system
from toolkit.system.interfaces import Interface

_PATIENCE_SECONDS = 90


def declared() -> list[Interface]:
    room = [import_module(each.name) for each in pkgutil.iter_modules(system.__path__, f"{system.__name__}.")]
    modules: list[ModuleType] = [*room, sys.modules[__name__]]
    return [each for module in modules for each in vars(module).values() if isinstance(each, Interface)]


def fault_of(interface: Interface) -> str | None:
    """In a fork, since a probe may confine its process, patch a library or crash."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            signal.alarm(_PATIENCE_SECONDS)
            os.write(writer, (interface.fault() or "").encode())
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
    found = [(each, fault_of(each)) for each in declared()]
    print(json.dumps([[bool(each.otherwise), fault and each.describe(fault)] for each, fault in found]), flush=True)
    os._exit(0)  # the answer must be the last line


if __name__ == "__main__":
    main()
