"""How a portable run's machine differs from an earlier one. Such a move is allowed, but it has to be checked."""

from toolkit.record.provenance.drift import INSTRUCTIONS, NUMERICS, PROCESSOR, machine_changes
from toolkit.record.provenance.machine import AFFECTS_BITS
from toolkit.record.provenance.schema import Provenance

# It orders Python's sets, which no arithmetic makes up for.
HASH_SEED = "PYTHONHASHSEED"
# The launcher sets it to the config's `threads`.
THREADS = "OMP_NUM_THREADS"


def chooses_kernels(variable: str) -> bool:
    return variable != HASH_SEED and bool(AFFECTS_BITS.fullmatch(variable))


def moves(old: Provenance, new: Provenance, imported: list[str] | None) -> list[str]:
    """The processor, the libraries, the threads and the variables that choose kernels."""
    # Another processor has other instructions as a matter of course, and their list is long.
    changes = machine_changes(old, new, imported)
    unsaid = (NUMERICS, INSTRUCTIONS) if any(each.startswith(PROCESSOR) for each in changes) else NUMERICS
    found = [each for each in changes if not each.startswith(unsaid)]
    before, after = old["environment"], new["environment"]
    if THREADS in before and before[THREADS] != after.get(THREADS):
        found.append(f"threads: was {before[THREADS]}, is {after.get(THREADS)}")
    for name in sorted(filter(chooses_kernels, before | after)):
        if before.get(name) != after.get(name):
            found.append(f"{name}: was {before.get(name, 'not set')}, is {after.get(name, 'not set')}")
    return found


def binding_changes(old: Provenance, new: Provenance) -> list[str]:
    """What changes a portable run's bits all the same."""
    return [each for each in machine_changes(old, new, []) if each.startswith(NUMERICS)]
