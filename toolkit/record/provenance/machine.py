"""Where, by whom and with what an attempt ran."""

import getpass
import json
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

import toolkit
from toolkit.config.guarantee import NUMERICS_VERSION
from toolkit.record.provenance import hardware
from toolkit.record.provenance.image import describe_image
from toolkit.record.provenance.schema import Git, Provenance
from toolkit.record.provenance.toolkit_code import installed_hash

# Variables that choose kernels or their precision. A resume gets the recorded values back.
AFFECTS_BITS = re.compile(
    r"ATEN_CPU_CAPABILITY|MKL_(CBWR|ENABLE_INSTRUCTIONS|DEBUG_CPU_TYPE)|OPENBLAS_(CORETYPE|L2_SIZE)"
    r"|(ONEDNN|DNNL|MKLDNN)_(MAX_CPU_ISA|CPU_ISA_HINTS|DEFAULT_FPMATH_MODE)|NPY_(DIS|EN)ABLE_CPU_FEATURES"
    r"|NVIDIA_TF32_OVERRIDE|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE|CUBLAS(LT)?_WORKSPACE_(CONFIG|SIZE)"
    r"|TORCH_(BLAS_PREFER_CUBLASLT|CUBLASLT_UNIFIED_WORKSPACE|LINALG_PREFER_CUSOLVER)|DISABLE_ADDMM_CUDA_LT"
    r"|TORCH_CUDNN_(V8_API_DISABLED|USE_HEURISTIC_MODE_B|SDPA_(DEPRIORITIZED|AVOID_RECOMPILE|NESTED_TENSOR_ENABLED))"
    r"|CUDNN_(CONV_WSCAP_DBG|FRONTEND_ATTN_DP_WORKSPACE_LIMIT|RESCALE_THRESHOLD)|PYTORCH_TUNABLEOP_ENABLED"
    r"|TORCH_(DISABLE_NATIVE_JIT|NATIVE_SKIP_VERSION_CHECK|PYTHON_NATIVE_USER_GRAPH_ORDER_FN)|PYTORCH_SUM_INNER_TREE"
    r"|TORCH_(LINEAR_FLATTEN_3D|MKLDNN_MATMUL_MIN_(DIM|SIZE))|PYTHONHASHSEED"
)
# Recorded too, as a help when two runs differ. The rest of the environment may be private.
_OF_INTEREST = re.compile(r"(CUDA|CUDNN|CUBLAS|NCCL|GLOO|TORCH|PYTORCH|TORCHINDUCTOR|OMP|MKL|OPENBLAS|DS)_\w+")


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run under a uid that has no name
        return str(os.getuid())


def packages() -> dict[str, str]:
    found: dict[str, str] = {}
    for distribution in metadata.distributions():
        # Parsing each package's whole METADATA, README and all, would take longer than the rest of a start.
        text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
        name, version = (re.search(rf"^{field}: (\S+)", text, re.MULTILINE) for field in ("Name", "Version"))
        if name and version:
            found.setdefault(package_name(name[1]), version[1])
    return dict(sorted(found.items()))


def local_packages() -> list[str]:
    """Those that came from a folder or a repository. An index may have a stranger's package under such a name."""
    origins = ((each, json.loads(each.read_text("direct_url.json") or "{}")) for each in metadata.distributions())
    return sorted({package_name(each.name) for each, origin in origins if origin.keys() & {"dir_info", "vcs_info"}})


def package_name(spelling: str) -> str:
    return re.sub(r"[-_.]+", "-", spelling).lower()


def git_state(project: Path) -> Git | None:
    def git(*arguments: str) -> str | None:
        command = ["git", "--no-optional-locks", "-c", "core.quotePath=false", *arguments]
        done = subprocess.run(command, cwd=project, capture_output=True, encoding="utf-8", errors="replace")
        return done.stdout.rstrip("\n") if done.returncode == 0 else None

    status = git("status", "--porcelain") if shutil.which("git") else None
    if status is None:
        return None
    remote = git("remote", "get-url", "origin")
    return {
        "commit": git("rev-parse", "--verify", "HEAD"),
        "branch": git("branch", "--show-current") or None,
        "remote": remote and re.sub(r"://.*@", "://", remote),
        "dirty": bool(status),
        "status": status.splitlines()[:1000],
    }


def collect(project: Path | None, device: str, environment: Mapping[str, str]) -> Provenance:
    """Rank 0 adds `cudnn` and `nccl` to `versions`, since only torch knows them."""
    build = hardware.torch_build()
    return {
        "device": device,
        "versions": {
            "python": platform.python_version(),
            "toolkit": toolkit.__version__,
            "numerics": NUMERICS_VERSION,
            "torch": str(build["torch"]),
            "cuda": build["cuda"],
        },
        "hardware": hardware.describe(),
        "image": describe_image(),
        "git": git_state(project) if project else None,
        "environment": {
            name: value
            for name, value in sorted(environment.items())
            if AFFECTS_BITS.fullmatch(name) or _OF_INTEREST.fullmatch(name)
        },
        "packages": packages(),
        "local_packages": local_packages(),
        "toolkit_sha256": installed_hash(),
    }
