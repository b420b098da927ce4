"""Which of the files that a program opens can be its inputs: all but the system's, the libraries' and the secrets."""

# Paths are plain text here, since a million of them may pass.
# ruff: noqa: PTH100, PTH111

import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from toolkit.config.secrets.credential_files import holds_a_credential
from toolkit.record.provenance.libraries import installed_paths

# What holds below a folder. The innermost folder that has a rule decides.
NOTHING, EVERYTHING, DATA = "nothing", "everything", "data"

_INSTALLED = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "etc")
_SYSTEM = (
    *("/proc", "/sys", "/dev", "/run", "/snap", "/nix/store", "/usr/local/cuda", "/opt/rocm"),
    *("/var/cache", "/var/db", "/var/lib/sss", "/var/lib/libuuid", "/var/run"),
)
_SHARED_MEMORY = tuple(f"/dev/shm/{name}" for name in ("torch_", "sem.", "psm_", "nccl", "cuda.", "__KMP"))
_CACHE_VARIABLES = (
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR"),
    *("CCACHE_DIR", "MPLCONFIGDIR", "XDG_CONFIG_HOME", "HF_TOKEN_PATH", "HF_XET_CACHE", "PYTORCH_KERNEL_CACHE_PATH"),
)
# Below ~/.cache, or wherever XDG_CACHE_HOME has moved that, as it has in our image.
_TOOL_CACHES = ("fontconfig", "matplotlib", "torch/kernels", "ccache", "pip", "uv")
_TOOL_FOLDER = re.compile(
    r"/((site|dist)-packages|lib/python3[^/]*|[^/]+\.(egg|dist)-info|torchinductor_[^/]*|torch_extensions"
    r"|\.(git|hg|svn|ssh|gnupg|aws|azure|kube|docker|kaggle|config|triton|nv|ccache|fonts|locks|local/share/fonts)"
    rf"|\.cache/({'|'.join(_TOOL_CACHES)})|huggingface/xet|hub/blobs"
    r"|(models|datasets|spaces)--[^/]+/(blobs|trees|\.no_exist))/"
)
_NEVER_DATA = re.compile(
    r"\..*|.*\.(lock|pid|nb[ic]|pem|crt)|.*-(journal|wal|shm)|lock\.mdb|pyvenv\.cfg|CACHEDIR\.TAG", re.IGNORECASE
)
_LIBRARY_OR_FONT = re.compile(r".*\.(so(\.\d+)*|ttf|ttc|otf|afm|pfb|h|hpp|cuh)")
HUB_REPO = re.compile(r".*/(?:models|datasets|spaces)--(?P<repo>[^/]+)")
_HUB_FILE = re.compile(rf"(?P<home>{HUB_REPO.pattern}/(?P<kind>snapshots|refs)/(?P<revision>[^/]+))(?P<name>.*)")
HUB = "hub:"


def normal(path: str) -> str:
    """Links keep their names, since one may be pointed elsewhere later. Only `..` has to follow them."""
    if "/." not in path and "//" not in path and path.startswith("/") and not path.endswith("/"):
        return path  # as nearly all are, and this runs for each open
    before, dots, after = path.rpartition("/../")
    return os.path.normpath(f"{os.path.realpath(before + dots)}/{after}" if dots else path).replace("//", "/")


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True)
class HubFile:
    """A file in the cache of the Hugging Face hub: part of a commit's snapshot, or a branch that names a commit."""

    # Such as `hub:owner/model@COMMIT`, which is the same wherever the cache lies.
    label: str
    home: str
    name: str
    is_branch: bool

    @classmethod
    def at(cls, path: str) -> "HubFile | None":
        if not (found := "--" in path and _HUB_FILE.fullmatch(path)):
            return None
        label = f"{HUB}{found['repo'].replace('--', '/')}@{found['revision']}"
        return cls(label, found["home"], found["name"], found["kind"] == "refs")


class Places:
    def __init__(self, rules: dict[str, str]) -> None:
        self.rules = rules
        self._rule_in = lru_cache(2**16)(self._find_rule)

    @classmethod
    def around(cls, project: str, named: Iterable[str], excluded: Iterable[str]) -> "Places":
        """An absolute path that is `named` counts even among installed files, as /usr/share/dict/words does."""
        programs = [each for each in os.get_exec_path() if each.startswith("/") and each.endswith("/bin")]
        systems = {"/usr", "/usr/local", sys.prefix, sys.base_prefix}
        prefixes = {"", *systems, *map(os.path.dirname, programs)} - {os.path.expanduser("~"), project}
        shared = tuple(f"{prefix}/share" for prefix in systems)
        installed = [*shared, *(f"{prefix}/{name}" for prefix in prefixes for name in _INSTALLED)]
        # An environment has no fixed layout, but may lie around the project or be the system itself.
        whole = systems - {"/usr", "/usr/local", os.path.expanduser("~")}
        installed += [prefix for prefix in whole if not project.startswith(prefix)]
        caches = [os.path.abspath(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)]
        if moved := os.environ.get("XDG_CACHE_HOME"):
            caches += [os.path.abspath(f"{moved}/{name}") for name in _TOOL_CACHES]
        rules = dict.fromkeys(["/dev/shm", "/run/media", *(each for each in named if each.startswith(shared))], DATA)
        for folder in (*_SYSTEM, *installed, *installed_paths(), *caches, *excluded):
            rules[normal(folder)] = rules[os.path.realpath(folder)] = NOTHING
        return cls(rules | dict.fromkeys([project, os.path.realpath(project)], EVERYTHING))

    def counts(self, path: str) -> bool:
        return self.is_watched(path) and not holds_a_credential(path)

    def is_watched(self, path: str) -> bool:
        """By its path alone. Whoever is told of each open cannot look into the file."""
        folder, _, name = path.rpartition("/")
        rule = self.rules.get(path) or self._rule_in(folder)
        if rule == NOTHING or path == "/dev/shm" or path.startswith(_SHARED_MEMORY) or _NEVER_DATA.fullmatch(name):
            return False
        return rule == EVERYTHING or not _LIBRARY_OR_FONT.fullmatch(name)

    def is_in_project(self, path: str) -> bool:
        return self._rule_in(path.rpartition("/")[0]) == EVERYTHING

    def _find_rule(self, folder: str) -> str:
        outer = folder
        while outer and outer not in self.rules:
            outer = outer.rpartition("/")[0]
        return NOTHING if _TOOL_FOLDER.search(folder[len(outer) :] + "/") else self.rules.get(outer, DATA)
