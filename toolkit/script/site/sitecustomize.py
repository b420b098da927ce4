"""Python runs this first in each process of `toolkit run`: it seeds, sets torch's switches and notes file use.

It stands alone, since the script's interpreter need not have toolkit installed.
"""

from __future__ import annotations

import atexit
import contextlib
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
noted: set[tuple[str, str]] = set()
kept_alive: list[Any] = []


def note(kind: str, text: str) -> None:
    if (kind, text) not in noted:
        noted.add((kind, text))
        os.write(notes, json.dumps([kind, text]).encode() + b"\n")


def note_file(kind: str, path: Any) -> None:
    if not isinstance(path, int):
        name = os.path.abspath(os.fsdecode(path))  # noqa: PTH100
        if kind == "write" or not name.endswith((".py", ".pyc")):
            note(kind, name)


def note_use(event: str, arguments: tuple[Any, ...]) -> None:
    """The launcher finds most writes by the files' times. These add the ones in places where it does not look."""
    if event == "open" and arguments[2] & os.O_DIRECTORY:  # as a temporary file without a name is opened
        return
    if event == "open":
        note_file("write" if arguments[2] & (os.O_WRONLY | os.O_RDWR) else "read", arguments[0])
    elif event == "os.rename" and not os.path.isdir(arguments[0]):  # noqa: PTH112
        note_file("write", arguments[1])
    elif event == "os.mkdir" and not os.path.exists(arguments[0]):  # noqa: PTH110
        note_file("write", arguments[0])


def note_saves(torch: Any) -> None:
    """torch.save opens its file from C++, where no audit hook sees it."""
    usual = torch.save

    def save(obj: Any, f: Any, *more: Any, **options: Any) -> Any:
        if isinstance(f, (str, os.PathLike)):
            note_file("write", f)
        return usual(obj, f, *more, **options)

    torch.save = save


def prepare_numpy(numpy_random: Any) -> None:
    numpy_random.seed(SEED)
    note("version", f"numpy {sys.modules['numpy.version'].version}")


def load_kernels() -> Any:
    """toolkit's stand-ins for the kernels that torch refuses."""
    path = os.path.normpath(f"{__file__}/../../../runtime/kernels/__init__.py")
    spec: Any = importlib.util.spec_from_file_location("toolkit_kernels", path)
    sys.modules[spec.name] = kernels = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(kernels)
    return kernels


def prepare_torch(torch: Any) -> None:
    note("version", f"torch {torch.__version__}")
    torch.manual_seed(SEED)
    torch.use_deterministic_algorithms(True)
    with contextlib.suppress(AttributeError):  # the script may have an older torch
        torch.utils.deterministic.fill_uninitialized_memory = False
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    if hasattr(getattr(torch, "library", None), "get_kernel"):  # from torch 2.9 on
        load_kernels().make_repeatable()
    atexit.register(report_switches, torch)
    note_saves(torch)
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
        note("switch", setting)


class AfterImport:
    """Importing these here would slow every helper process, and come before the script sets its variables."""

    def __init__(self) -> None:
        self._pending: dict[str, Any] = {"torch": prepare_torch, "numpy.random": prepare_numpy}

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
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]  # noqa: PTH120
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


run_the_shadowed_sitecustomize()
random.seed(SEED)
# A process that outlives the run finds the folder gone, and has nobody to report to.
with contextlib.suppress(FileNotFoundError):
    notes = os.open(SETTINGS["notes"], os.O_WRONLY | os.O_APPEND)
    sys.meta_path.insert(0, AfterImport())
    sys.addaudithook(note_use)
    note("version", "python {}.{}".format(*sys.version_info))
