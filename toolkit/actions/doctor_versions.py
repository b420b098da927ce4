"""The library versions that Python really loads, which a system's own NCCL or cuDNN can make differ from pip's list.

It imports torch, so it runs as a process of its own: with no argument it prints the versions as JSON, and with a file
of pins it fails unless they match. The image's build runs it before toolkit is there, hence no import of toolkit.
"""

import ctypes
import json
import re
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def read_pins(path: Path) -> dict[str, str]:
    return dict(re.findall(r"^([\w.-]+)==([^\s;]+)", path.read_text(), re.MULTILINE))


def mismatches(pins: dict[str, str], found: dict[str, str]) -> list[str]:
    """`found` may lack a build's label (`+cpu`), or the fourth number that only a wheel of cuDNN has."""
    return [
        f"{name} is {version}, but {pins[name]} is pinned"
        for name, version in found.items()
        if name in pins and not f"{pins[name]}.".startswith(f"{version.partition('+')[0]}.")
    ]


def loaded_versions() -> dict[str, str]:
    """By the name of the package that should supply each."""
    torch: Any = import_module("torch")
    versions = {"torch": str(torch.__version__)}
    if torch.version.cuda:
        suffix = f"cu{torch.version.cuda.partition('.')[0]}"
        versions[f"nvidia-nccl-{suffix}"] = _nccl_version()
        versions[f"nvidia-cudnn-{suffix}"] = _dotted(_loaded_library("libcudnn.so").cudnnGetVersion())
    if find_spec("deepspeed"):
        versions["deepspeed"] = import_module("deepspeed").__version__
    return versions


def _nccl_version() -> str:
    # Asked of the library itself: torch.cuda.nccl.version() may be the one that torch was compiled against.
    code = ctypes.c_int()
    _loaded_library("libnccl.so").ncclGetVersion(ctypes.byref(code))
    return _dotted(code.value)


def _loaded_library(name: str) -> ctypes.CDLL:
    mapped = re.search(rf" (/.*/{re.escape(name)}[.\d]*)$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return ctypes.CDLL(mapped[1]) if mapped else sys.exit(f"error: this CUDA build of torch did not load {name}.")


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
        print(json.dumps(loaded_versions()))
