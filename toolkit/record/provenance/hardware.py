"""Describe this machine's processors without importing torch, which takes seconds."""

import math
import os
import platform
import re
import runpy
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from toolkit.errors import ToolkitError
from toolkit.record.provenance.schema import Hardware
from toolkit.system.linux import gpu_names

# The instruction sets by which maths libraries choose their kernels.
_VECTOR_FLAG = re.compile(r"avx.*|amx.*|fma|f16c|sse4.*|asimd.*|sve.*|bf16|i8mm")


@cache
def torch_build() -> dict[str, str | None]:
    """torch's version, and the CUDA version that it was built for."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise ToolkitError("torch is not installed. Install it with: pip install 'torch>=2.11'.")
    names = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return {"torch": names["__version__"], "cuda": names["cuda"]}


@cache
def gpus() -> list[str]:
    """The names of the GPUs that the NVIDIA driver shows to this process."""
    return gpu_names()


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


def describe() -> Hardware:
    first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    cpu = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_core.splitlines())}
    flags = (cpu.get("flags") or cpu.get("Features", "")).split()
    name = cpu.get("model name") or f"{platform.machine()} {cpu.get('CPU part', '')}".strip()
    if "vendor_id" in cpu and platform.machine() == "aarch64":  # an emulator shows its x86 host's file
        name, flags = f"aarch64, emulated on {name}", []
    driver = Path("/sys/module/nvidia/version")
    return {
        "platform": platform.platform(),
        "cpu": name,
        "cpu_instructions": sorted(filter(_VECTOR_FLAG.fullmatch, flags)),
        "cores": usable_cores(),
        "memory_bytes": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "gpus": gpus(),
        "nvidia_driver": driver.read_text().strip() if driver.exists() else None,
    }
