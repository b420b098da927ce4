"""Read a logged value as a number."""

import math
from typing import Any

# As `metrics.storable` spells them.
NOT_FINITE = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}


def as_number(value: Any) -> float | None:
    """None for text and for null."""
    if isinstance(value, str):
        return NOT_FINITE.get(value)
    try:
        return float(value) if isinstance(value, int | float) else None
    except OverflowError:
        return math.inf if value > 0 else -math.inf
