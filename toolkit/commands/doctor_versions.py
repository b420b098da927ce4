"""The library versions that Python really loads, which a system's own NCCL or cuDNN can make differ from pip's list.

It imports torch, so it runs as a process of its own: with no argument it prints the versions as JSON, and with a file
of pins it fails unless they match. The image's build runs it before toolkit is there, hence no import of toolkit.
"""

import ctypes
import json
import os
import re
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def read_pins(path: Path) -> dict[str, str]:
    """A lock lists a package's versions from the oldest Python's up, so the last that admits this Python counts."""
    lines = re.findall(r"^([\w.-]+)==([^\s;]+)(?:.*python_full_version >= '3\.(\d+))?", path.read_text(), re.MULTILINE)
    return {name: version for name, version, minor in lines if int(minor or 0) <= sys.version_info.minor}


def mismatches(pins: dict[str, str], found: dict[str, str]) -> list[str]:
    """A build's label (`+cpu`) does not count, nor the fourth number that only the wheel of cuDNN knows."""
    return [
        f"{name} is {version}, but should be {pins[name]}"
        for name, version in found.items()
        if name in pins and not _release(pins[name]).startswith(_release(version))
    ]


def _release(version: str) -> str:
    return version.partition("+")[0] + "."


def loaded_versions() -> dict[str, str]:
    """By the name of the package that should supply each."""
    torch: Any = import_module("torch")
    versions = {"torch": str(torch.__version__)}
    if torch.version.cuda:
        suffix = f"cu{torch.version.cuda.partition('.')[0]}"
        nccl = ctypes.c_int()
        # Asked of the libraries themselves: torch.cuda.nccl.version() may be the one that torch was compiled against.
        _as_torch_finds("ncclGetVersion", torch)(ctypes.byref(nccl))
        versions[f"nvidia-nccl-{suffix}"] = _dotted(nccl.value)
        versions[f"nvidia-cudnn-{suffix}"] = _dotted(_as_torch_finds("cudnnGetVersion", torch)())
    if find_spec("deepspeed"):
        versions["deepspeed"] = import_module("deepspeed").__version__
    return versions


def _as_torch_finds(function: str, torch: Any) -> Any:
    """Two copies of a library may be loaded. The linker looks in the whole process first, then in what torch links."""
    linked = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"))
    return getattr(ctypes.CDLL(None), function, None) or getattr(linked, function)


def _dotted(code: int) -> str:
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


def _require(pins: Path) -> None:
    versions = {"deepspeed": "not installed"} | loaded_versions()
    if wrong := mismatches(read_pins(pins), versions):
        sys.exit(
            f"error: as loaded, {'; '.join(wrong)}. After a change to {pins.name}, run make lock. If the locks agree "
            "with it, a library of the base image is in the way: look at LD_LIBRARY_PATH and LD_PRELOAD."
        )
    print("As pinned:", ", ".join(f"{name} {version}" for name, version in versions.items()))


if __name__ == "__main__":
    if sys.argv[1:]:
        _require(Path(sys.argv[1]))
    else:
        print(json.dumps(loaded_versions()), flush=True)
        os._exit(0)  # the answer must be the last line, and DeepSpeed may print at its exit
