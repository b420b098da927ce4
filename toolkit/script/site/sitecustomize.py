"""Python runs this first in each process of `toolkit run`: it seeds, sets torch's switches and notes file use.

It stands alone, since the script's interpreter need not have toolkit installed.
"""

# Importing pathlib would slow the start of every process.
# ruff: noqa: PTH120

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.util
import json
import os
import random
import socket
import sys
from typing import Any

SETTINGS = json.loads(os.environ["TOOLKIT_SCRIPT"])
RANK = int(os.environ.get("RANK", "0"))
# Unseeded ranks would each draw their own numbers, and the script may count on that.
SEED = (
    int.from_bytes(hashlib.sha256(f"{SETTINGS['seed']} {RANK}".encode()).digest()[:4], "big")
    if RANK
    else SETTINGS["seed"]
)
kept_alive: list[Any] = []


def note_native_open(path: Any, flags: int) -> None:
    """No audit hook sees native code."""
    with audit.own_work():
        notes.opened(audit.absolute(path), flags, os.getpid())


def noting_writes(usual: Any, option: str) -> Any:
    """For a function that opens its second argument in native code."""

    @functools.wraps(usual)
    def save(*arguments: Any, **options: Any) -> Any:
        if isinstance(path := arguments[1] if len(arguments) > 1 else options.get(option), (str, os.PathLike)):
            note_native_open(path, os.O_WRONLY | os.O_TRUNC)
        return usual(*arguments, **options)

    return save


def prepare_safetensors(safetensors: Any) -> None:
    usual = safetensors.safe_open

    class SafeOpen:
        """A class, as the real one is, since libraries name it in their annotations."""

        def __new__(cls, filename: Any, *more: Any, **options: Any) -> Any:
            note_native_open(filename, os.O_RDONLY)
            return usual(filename, *more, **options)

    safetensors.safe_open, safetensors.serialize_file = SafeOpen, noting_writes(safetensors.serialize_file, "filename")


def prepare_numpy(numpy_random: Any) -> None:
    numpy_random.seed(SEED)
    notes.note("version", f"numpy {sys.modules['numpy.version'].version}")


def load(name: str, file: str) -> Any:
    """One of toolkit's modules that stand alone."""
    spec: Any = importlib.util.spec_from_file_location(name, os.path.normpath(f"{__file__}/../../../{file}"))
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def prepare_torch(torch: Any) -> None:
    notes.note("version", f"torch {torch.__version__}")
    torch.manual_seed(SEED)
    torch.use_deterministic_algorithms(True)
    if torch.__version__ < "2.11":  # which may refuse a product on a GPU without it
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with contextlib.suppress(AttributeError):  # the script may have an older torch
        torch.utils.deterministic.fill_uninitialized_memory = False
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    if hasattr(getattr(torch, "library", None), "get_kernel"):  # from torch 2.9 on
        is_users = load("toolkit_libraries", "record/provenance/libraries.py").is_users
        kernels = load("toolkit_kernels", "arithmetic/kernels/__init__.py")
        kernels.start_vector_maths()
        kernels.make_repeatable(is_users)
    atexit.register(report_switches, torch)
    torch.save = noting_writes(torch.save, "f")
    if RANK == 0 and os.environ.pop("TOOLKIT_SERVE_STORE", ""):
        # As torchrun's agent would, but on loopback alone.
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        listener = socket.create_server((host, port)).detach()
        kept_alive.append(
            torch.distributed.TCPStore(host, port, None, True, wait_for_workers=False, master_listen_fd=listener)
        )


def report_switches(torch: Any) -> None:
    strict = torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    is_recent = hasattr(cudnn, "conv")
    turned = {
        "torch.use_deterministic_algorithms to False or warn_only": not strict,
        "torch.backends.cudnn.benchmark = True": torch.backends.cudnn.benchmark,
        "TF32 on": "tf32" in (matmul.fp32_precision, cudnn.conv.fp32_precision)
        if is_recent
        else matmul.allow_tf32 or cudnn.allow_tf32,
    }
    for setting in filter(turned.get, turned):
        notes.note("switch", setting)


class AfterImport:
    """Importing these here would slow every helper process, and come before the script sets its variables."""

    def __init__(self) -> None:
        self._pending: dict[str, Any] = {
            "torch": prepare_torch,
            "numpy.random": prepare_numpy,
            "safetensors": prepare_safetensors,
        }

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in self._pending else None
        if spec and spec.origin:
            usual = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                usual(module)
                self._pending[name](module)

            spec.loader.exec_module = exec_module
        return spec


def run_the_shadowed_sitecustomize() -> None:
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


run_the_shadowed_sitecustomize()
if "TOOLKIT_REPEATING" in os.environ:
    load("toolkit_trackers", "replay/sandbox/trackers.py").switch_off()
random.seed(SEED)
audit, file_notes = load("toolkit_audit", "checks/inputs/audit.py"), load("toolkit_notes", "script/file_notes.py")
# A process that outlives the run finds the folder gone, and has nobody to report to.
with contextlib.suppress(FileNotFoundError):
    notes = file_notes.FileNotes(SETTINGS["notes"], SETTINGS.get("copies"), SETTINGS.get("began", 0))
    sys.meta_path.insert(0, AfterImport())
    audit.audit_opens(notes, audit.FILE_EVENTS)
    notes.note("version", "python {}.{}".format(*sys.version_info))
