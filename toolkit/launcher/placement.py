"""Choose the device and the rank count, and the environment that ranks start in."""

import os
from collections.abc import Mapping
from importlib.util import find_spec

from toolkit.config.deepspeed.plan import plan_engine
from toolkit.config.keys import Config
from toolkit.config.toolkit_keys import ToolkitKeys, toolkit_keys
from toolkit.config.validate import batch_sizes
from toolkit.errors import ToolkitError
from toolkit.launcher.share import current_share
from toolkit.record.provenance import hardware
from toolkit.record.provenance.machine import AFFECTS_BITS
from toolkit.record.provenance.moves import HASH_SEED

_MOST_AUTO_CPU_RANKS = 8


def place(config: Config, earlier_nproc: int | None = None, joined_size: int | None = None) -> tuple[str, int]:
    """The device and the rank count. On CPUs, `nproc=auto` keeps `earlier_nproc`. A joined world has its own size."""
    keys = toolkit_keys(config)
    device = choose_device(keys)
    keep = earlier_nproc if device == "cpu" and keys.nproc == "auto" else None
    nproc = joined_size or keep or choose_nproc(config, device)
    if keys.backend == "deepspeed":
        if find_spec("deepspeed") is None:
            raise ToolkitError("backend=deepspeed needs DeepSpeed. Install it with: pip install 'deepspeed==0.20.*'.")
        sizes = [(batch, micro) for _, batch, micro in batch_sizes(config)]
        plan_engine(keys, nproc, sizes[0] if len(sizes) == 1 else None)  # refuses a bad config before ranks start
    return device, nproc


def choose_device(keys: ToolkitKeys) -> str:
    has_cuda = hardware.torch_build()["cuda"] is not None
    if keys.device == "cpu" or (keys.device == "auto" and not (has_cuda and hardware.gpus())):
        return "cpu"
    if not has_cuda:
        raise ToolkitError(
            f"device=cuda was asked for, but torch {hardware.torch_build()['torch']} is built without CUDA. "
            "Install a CUDA build of torch, or pass device=cpu."
        )
    if not hardware.gpus():
        raise ToolkitError(
            "device=cuda was asked for, but no GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            "or pass device=cpu."
        )
    return "cuda"


def choose_nproc(config: Config, device: str) -> int:
    keys, share = toolkit_keys(config), current_share()
    nproc = keys.nproc
    if isinstance(nproc, int):
        if device == "cuda" and nproc > len(share.gpus) and not keys.share_gpus:
            raise ToolkitError(
                f"nproc={nproc} needs as many GPUs, and {len(share.gpus)} can be seen. "
                "Lower nproc, or pass share_gpus=true to put several ranks on one card."
            )
        return nproc
    if device == "cuda":
        return len(share.gpus)
    # A CPU rank helps only if it has a micro-batch to work on and cores to itself.
    micro_batches = max((batch // micro for _, batch, micro in batch_sizes(config)), default=1)
    return max(1, min(int(micro_batches), share.cores // keys.threads, _MOST_AUTO_CPU_RANKS))


def rank_environment(
    keys: ToolkitKeys, recorded: Mapping[str, str] | None = None, any_machine: bool = False
) -> dict[str, str]:
    """`recorded` is an earlier attempt's environment: whatever in it affects the bits is put back as it was.

    For `any_machine`, and for a portable run, this machine chooses the kernels: it may lack the recorded ones.
    """
    # CUBLAS_WORKSPACE_CONFIG is not set: torch repeats without it, and would parse it again for every product.
    environment = {"PYTHONHASHSEED": "0", **os.environ}
    if not environment["PYTHONHASHSEED"].isdigit():
        environment["PYTHONHASHSEED"] = "0"
    environment |= current_share().environment()
    environment.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
    if recorded is not None:
        is_put_back = HASH_SEED.__eq__ if any_machine or keys.is_portable else AFFECTS_BITS.fullmatch
        environment = {name: value for name, value in environment.items() if not is_put_back(name)}
        environment |= {name: value for name, value in recorded.items() if is_put_back(name)}
    environment |= {f"{library}_NUM_THREADS": str(keys.threads) for library in ("OMP", "MKL", "OPENBLAS")}
    # By default glibc returns each freed activation to the kernel, and the next step pays to fault it in again.
    environment.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**25))
    environment.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**29))
    if keys.backend == "fsdp" and choose_device(keys) == "cpu":
        # Scraps in glibc's caches keep the gaps that gathered weights leave from merging, so the heap would only grow.
        environment.setdefault("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0")
    # A thread pool that a tokenizer starts would not survive the fork of the loader's workers.
    environment.setdefault("TOKENIZERS_PARALLELISM", "false")
    return environment | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"}
