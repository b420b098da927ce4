"""Read the forms in which `configure_optimizers` may answer."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from toolkit.adapters.refusing import refuse

_KEYS = {"optimizer", "lr_scheduler", "monitor"}
_SCHEDULE_KEYS = {"scheduler", "name", "interval", "frequency", "reduce_on_plateau", "monitor", "strict"}


def read_optimizers(library: Any, made: Any) -> tuple[Optimizer, list[Any]]:
    """The optimizer, and a `LRSchedulerConfig` for each schedule."""
    if isinstance(made, Sequence) and len(made) == 2 and isinstance(made[0], list):
        parts = [{"optimizer": each} for each in made[0]]
        schedules = made[1] if isinstance(made[1], list) else [made[1]]
    else:
        given = made if isinstance(made, Sequence) else [] if made is None else [made]
        parts = [each if isinstance(each, Mapping) else {"optimizer": each} for each in given]  # type: ignore[misc]
        schedules = [each["lr_scheduler"] for each in parts if each.get("lr_scheduler") is not None]
    optimizer: Any = parts[0].get("optimizer") if len(parts) == 1 else None
    if not isinstance(optimizer, Optimizer):
        refuse("toolkit.lightning", ["configure_optimizers must give exactly one torch optimizer."])
    settings = [_settings_of(each, parts[0].get("monitor")) for each in schedules]
    unknown = (parts[0].keys() - _KEYS).union(*(each.keys() - _SCHEDULE_KEYS for each in settings))
    objections = [f"configure_optimizers gives the unknown key '{key}'. Remove it." for key in sorted(unknown)]
    for each in settings:
        if "scheduler" not in each or each.get("interval", "epoch") not in ("step", "epoch"):
            objections.append("A schedule needs the key 'scheduler', and its 'interval' must be 'step' or 'epoch'.")
        if each["reduce_on_plateau"] and each["monitor"] is None:
            objections.append("ReduceLROnPlateau needs the key 'monitor', with the name of a logged metric.")
    refuse("toolkit.lightning", objections)
    return optimizer, [library.utilities.types.LRSchedulerConfig(**each) for each in settings]


def _settings_of(schedule: Any, monitor: str | None) -> dict[str, Any]:
    given = dict(schedule) if isinstance(schedule, Mapping) else {"scheduler": schedule}
    return {"reduce_on_plateau": isinstance(given.get("scheduler"), ReduceLROnPlateau), "monitor": monitor} | given
