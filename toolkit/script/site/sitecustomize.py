"""Python runs this first in each process of `toolkit run`: it seeds, sets torch's switches and notes file use.

It stands alone, since the script's interpreter need not have toolkit installed.
"""

# Paths are plain text here, since every open passes.
# ruff: noqa: PTH100, PTH104, PTH110, PTH112, PTH113, PTH114, PTH118, PTH119, PTH120, PTH123, PTH202

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.util
import json
import math
import os
import random
import shutil
import socket
import sys
import threading
from typing import Any

SETTINGS = json.loads(os.environ["TOOLKIT_SCRIPT"])
RANK = int(os.environ.get("RANK", "0"))
# Unseeded ranks would each draw their own numbers, and the script may count on that.
SEED = (
    int.from_bytes(hashlib.sha256(f"{SETTINGS['seed']} {RANK}".encode()).digest()[:4], "big")
    if RANK
    else SETTINGS["seed"]
)
LARGEST_EDITED = 2**30
noted: set[tuple[str, str]] = set()
kept_alive: list[Any] = []
own_work = threading.local()


def note(kind: str, text: str) -> None:
    if (kind, text) not in noted:
        noted.add((kind, text))
        os.write(notes, json.dumps([kind, text]).encode() + b"\n")


def note_file(kind: str, path: Any) -> None:
    if not isinstance(path, int):
        name = os.path.abspath(os.fsdecode(path))
        if kind == "write" or not name.endswith((".py", ".pyc")):
            note(kind, name)


def note_use(event: str, arguments: tuple[Any, ...]) -> None:
    """The launcher finds most writes by the files' times. These add the ones in places where it does not look."""
    if event not in ("open", "os.rename", "os.remove", "os.mkdir") or getattr(own_work, "is_on", False):
        return
    if event == "open" and not arguments[2] & os.O_DIRECTORY:  # as a temporary file without a name is opened
        path, _, flags = arguments
        if writes := flags & (os.O_WRONLY | os.O_RDWR):
            # numpy maps a data set for editing unless it is told otherwise, and that may be far too large to copy.
            most = math.inf if flags & (os.O_TRUNC | os.O_APPEND) else LARGEST_EDITED
            before_change(path, follows_link=True, is_input=not flags & os.O_TRUNC, most=most)
        note_file("write" if writes else "read", path)
    elif event == "os.rename":
        before_change(arguments[0], arguments[2], is_input=True)
        before_change(arguments[1], arguments[3])
        if not os.path.isdir(arguments[0]):
            note_file("write", arguments[1])
    elif event == "os.remove":
        before_change(*arguments)
    elif event == "os.mkdir" and not os.path.exists(arguments[0]):
        note_file("write", arguments[0])


def before_change(
    path: Any, folder: int = -1, follows_link: bool = False, is_input: bool = False, most: float = math.inf
) -> None:
    """If an older file is about to be lost and the run has read it, copy it into the record for a replay."""
    if "copies" not in SETTINGS or isinstance(path, int):
        return
    own_work.is_on = True
    try:
        name = os.path.join(f"/proc/self/fd/{folder}" if folder >= 0 else "", os.fsdecode(path))
        name = os.path.realpath(name) if follows_link else physical(name)
        if os.path.isdir(name) and not os.path.islink(name):
            inputs = [each for each in read_so_far() if each.startswith(name + "/")]
        elif is_older(name) and not name.endswith((".log", ".lock", ".pyc")):
            inputs = [name] if is_input or name in read_so_far() else []
        else:
            inputs = []
        for each in filter(is_older, inputs):
            note("overwrite", each)
            if os.path.getsize(each) <= most:
                keep_copy(each)
    except (OSError, ValueError):  # the script's own call goes on, and a replay says that the input is gone
        pass
    finally:
        own_work.is_on = False


def physical(path: str) -> str:
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def is_older(path: str) -> bool:
    return os.path.isfile(path) and os.lstat(path).st_ctime_ns < SETTINGS["began"]


class ReadSoFar:
    """The files that any process of the run has read, since one rank may load what another saves."""

    def __init__(self) -> None:
        self._paths: set[str] = set()
        self._position = 0

    def __call__(self) -> set[str]:
        with open(SETTINGS["notes"], "rb") as file:
            file.seek(self._position)
            lines = [line for line in file if line.endswith(b"\n")]
            end = self._position + sum(map(len, lines))
        read = [text for kind, text in map(json.loads, lines) if kind == "read"]
        self._paths.update([*map(physical, read), *map(os.path.realpath, filter(os.path.islink, read))])
        self._position = end
        return self._paths


read_so_far = ReadSoFar()


def keep_copy(path: str) -> None:
    copy = os.path.join(SETTINGS["copies"], hashlib.sha256(os.fsencode(path)).hexdigest())
    # The script's own save needs room too.
    if not os.path.exists(copy) and 4 * os.path.getsize(path) < shutil.disk_usage(SETTINGS["copies"]).free:
        partial = shutil.copy2(path, f"{copy}.{os.getpid()}.{threading.get_ident()}")
        if is_older(path):  # another rank may have begun to write it meanwhile
            os.rename(partial, copy)


def noting_writes(usual: Any, option: str) -> Any:
    """For a function that opens its second argument in native code, where no audit hook sees it."""

    @functools.wraps(usual)
    def save(*arguments: Any, **options: Any) -> Any:
        if isinstance(path := arguments[1] if len(arguments) > 1 else options.get(option), (str, os.PathLike)):
            before_change(path, follows_link=True)
            note_file("write", path)
        return usual(*arguments, **options)

    return save


def prepare_safetensors(safetensors: Any) -> None:
    usual = safetensors.safe_open

    class SafeOpen:
        """A class, as the real one is, since libraries name it in their annotations."""

        def __new__(cls, filename: Any, *more: Any, **options: Any) -> Any:
            note_file("read", filename)
            return usual(filename, *more, **options)

    safetensors.safe_open, safetensors.serialize_file = SafeOpen, noting_writes(safetensors.serialize_file, "filename")


def prepare_numpy(numpy_random: Any) -> None:
    numpy_random.seed(SEED)
    note("version", f"numpy {sys.modules['numpy.version'].version}")


def load(name: str, file: str) -> Any:
    """One of toolkit's modules that stand alone."""
    spec: Any = importlib.util.spec_from_file_location(name, os.path.normpath(f"{__file__}/../../../{file}"))
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def prepare_torch(torch: Any) -> None:
    note("version", f"torch {torch.__version__}")
    torch.manual_seed(SEED)
    torch.use_deterministic_algorithms(True)
    with contextlib.suppress(AttributeError):  # the script may have an older torch
        torch.utils.deterministic.fill_uninitialized_memory = False
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    if hasattr(getattr(torch, "library", None), "get_kernel"):  # from torch 2.9 on
        is_users = load("toolkit_libraries", "record/provenance/libraries.py").is_users
        load("toolkit_kernels", "arithmetic/kernels/__init__.py").make_repeatable(is_users)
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
        note("switch", setting)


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
# A process that outlives the run finds the folder gone, and has nobody to report to.
with contextlib.suppress(FileNotFoundError):
    notes = os.open(SETTINGS["notes"], os.O_WRONLY | os.O_APPEND)
    sys.meta_path.insert(0, AfterImport())
    sys.addaudithook(note_use)
    note("version", "python {}.{}".format(*sys.version_info))
