"""The differences between two machines' provenance that can change a run's bits."""

from importlib import metadata
from typing import Any

from toolkit.record.provenance.machine import package_name
from toolkit.record.provenance.schema import Provenance

# Imported by every run, and no part of its arithmetic.
_INERT = frozenset(
    {"antlr4-python3-runtime", "certifi", "charset-normalizer", "filelock", "hydra-core", "idna", "omegaconf"}
    | {"packaging", "pathspec", "pip", "psutil", "pyyaml", "requests", "safetensors", "setuptools", "toolkit"}
    | {"tqdm", "typing-extensions", "urllib3", "wandb"}
    | {"annotated-types", "pydantic", "pydantic-core", "typing-inspection"}
)


def machine_changes(old: Provenance, new: Provenance, imported: list[str] | None) -> list[str]:
    """`imported` lists the top-level modules that the run loaded: other packages may change freely.

    Where that is not known, every package that both machines have counts.
    """
    before, after = _decisive(old), _decisive(new)
    changes = [_change(name, before[name], after[name]) for name in before if before[name] != after[name]]
    flags = set(old["hardware"]["cpu_instructions"]) ^ set(new["hardware"]["cpu_instructions"])
    if flags:
        changes.append(f"CPU instruction sets: {', '.join(sorted(flags))} on one machine only")
    moved = [name for name, version in old["packages"].items() if new["packages"].get(name) != version]
    moved = [name for name in moved if name not in _INERT and name != "torch"]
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
        "processor": ", ".join(sorted(set(machine["gpus"]))) if on_gpu else machine["cpu"],
        "python": versions["python"].rpartition(".")[0],
        "torch": versions["torch"],
        "toolkit's numerics version": versions["numerics"],
    }


def _change(name: str, old: Any, new: Any) -> str:
    return f"{name}: was {old}, is {'not installed' if new is None else new}"
