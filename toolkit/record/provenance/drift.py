"""The differences between two machines' provenance that can change a run's bits."""

import re
from importlib import metadata
from typing import Any

from toolkit.record.provenance.machine import package_name
from toolkit.record.provenance.schema import Provenance

# Three of the names with which a change begins.
NUMERICS, PROCESSOR, INSTRUCTIONS = "toolkit's numerics version", "processor", "CPU instruction sets"
# Imported by every run, and no part of its arithmetic.
_INERT = frozenset(
    {"antlr4-python3-runtime", "certifi", "charset-normalizer", "filelock", "hydra-core", "idna", "omegaconf"}
    | {"packaging", "pathspec", "pip", "psutil", "pyyaml", "requests", "safetensors", "setuptools", "toolkit"}
    | {"tqdm", "typing-extensions", "urllib3", "wandb"}
    | {"annotated-types", "pydantic", "pydantic-core", "typing-inspection"}
)
# On a GPU, torch takes kernels from those of the first line if it finds them, and Hugging Face's models from the rest.
_BRINGS_KERNELS = re.compile(
    r"(pytorch-)?triton|helion|nvidia-cutlass-dsl|apache-tvm-ffi|nvmath-python"
    r"|apex|causal-conv1d|mamba-ssm|flash-linear-attention|fla-core|flash-attn(-\d)?|xformers|kernels"
)


def machine_changes(old: Provenance, new: Provenance, imported: list[str] | None) -> list[str]:
    """`imported` lists the top-level modules that the run loaded: other packages may change freely.

    Where that is not known, every package that both machines have counts.
    """
    before, after = _decisive(old), _decisive(new)
    changes = [_change(name, before[name], after[name]) for name in before if before[name] != after[name]]
    flags = set(old["hardware"]["cpu_instructions"]) ^ set(new["hardware"]["cpu_instructions"])
    if flags:
        changes.append(f"{INSTRUCTIONS}: {', '.join(sorted(flags))} on one machine only")
    # Their mere presence chooses kernels, so they count even if they are new, or were never imported.
    either = old["packages"] | new["packages"] if old["device"] == new["device"] == "cuda" else {}
    for name in (kernels := list(filter(_BRINGS_KERNELS.fullmatch, either))):
        if (was := old["packages"].get(name)) != (now := new["packages"].get(name)):
            changes.append(_change(name, was, now))
    moved = [name for name, version in old["packages"].items() if new["packages"].get(name) != version]
    moved = [name for name in moved if name not in _INERT and name not in ("torch", *kernels)]
    if imported is None:
        changes += [
            _change(name, old["packages"][name], new["packages"][name]) for name in moved if name in new["packages"]
        ]
    elif moved:
        owners = metadata.packages_distributions()
        used = {package_name(owner) for module in imported for owner in owners.get(module, [module])} | {"numpy"}
        for name in moved:
            if name in used or (old["device"] == "cuda" and name.startswith(("nvidia-", "triton"))):
                changes.append(_change(name, old["packages"][name], new["packages"].get(name)))
    return changes


def _decisive(provenance: Provenance) -> dict[str, Any]:
    versions, machine = provenance["versions"], provenance["hardware"]
    on_gpu = provenance["device"] == "cuda"
    return {
        "device": provenance["device"],
        PROCESSOR: ", ".join(sorted(set(machine["gpus"]))) if on_gpu else machine["cpu"],
        "python": versions["python"].rpartition(".")[0],
        "torch": versions["torch"],
        NUMERICS: versions["numerics"],
    }


def _change(name: str, old: Any, new: Any) -> str:
    return f"{name}: was {'not installed' if old is None else old}, is {'not installed' if new is None else new}"
