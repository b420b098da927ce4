"""batches.jsonl: for each step of a portable run, a hash of its updates' batches and one of their learning rates.

numpy and Python make these, so unlike torch's operations they may come out otherwise on another machine.
"""

from toolkit.record.folder import RunFolder
from toolkit.record.logged import differing_values
from toolkit.record.metrics import Row, unequal_rows

BATCHES, RATES = "batches", "rates"
_WORDS = {BATCHES: "batches", RATES: "learning rates"}
_TORCH_ALONE = "arithmetic=portable covers torch's operations only"


def what_differs(a: Row, b: Row) -> str | None:
    """Of two rows of one step, in words."""
    return " and ".join(_WORDS[name] for name in _WORDS if name in differing_values(a, b)) or None


def first_difference(a: RunFolder, b: RunFolder) -> tuple[int, str] | None:
    """The first step of both runs with other batches or rates, and which of the two differ."""
    found = ((row["step"], what_differs(row, other)) for row, other in unequal_rows(a.batches, b.batches))
    return next(((step, what) for step, what in found if what), None)


def cause_after_a_move(what: str | None) -> str:
    """Why a portable run gives other bits on another machine. `what` is from `what_differs`."""
    if what:
        return f"{_TORCH_ALONE}, and numpy, Python or a library has made other {what} on this machine"
    return (
        f"{_TORCH_ALONE}, so a library may have changed a formula, or numpy or Python may compute a part of the "
        "set-up, the model or a logged value"
    )
