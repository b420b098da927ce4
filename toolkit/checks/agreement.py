"""Before the first step and after each: the ranks compare what must be equal, and decide together to save or stop."""

from typing import NamedTuple

import torch

from toolkit.arithmetic.determinism import switches_turned_back
from toolkit.checks.edited_weights import differing_weights
from toolkit.core.context import Context
from toolkit.core.meter import Usage
from toolkit.errors import ToolkitError, abbreviate


class Wishes(NamedTuple):
    save: bool = False
    stop: bool = False


class Agreed(NamedTuple):
    save: bool
    stop: bool
    usage_by_rank: tuple[Usage, ...]


def agree(context: Context, moment: str, fingerprint: str | None, own: Wishes, usage: Usage = (0.0, 0)) -> Agreed:
    """What any rank wishes for. It takes one small collective, in which `usage` travels too."""
    _refuse_changed_switches(context)
    numbers = context.rank_numbers
    mine = (fingerprint, *own, numbers.take_logged(), usage)
    fingerprints, saves, stops, logged, usages = zip(*context.world.gather(moment, mine), strict=True)
    if len(set(fingerprints)) > 1:
        names = differing_weights(context)
        raise ToolkitError(
            f"The ranks' weights differ at {moment}{f' ({abbreviate(names, 3)})' if names else ''}. Look for weights "
            "that depend on run.rank, that only rank 0 sets, or that a forward pass changes, as with max_norm."
        )
    if not context.keys.per_rank:
        numbers.refuse_unequal(list(logged))
    return Agreed(any(saves), any(stops), usages)


def refuse_unequal_data(context: Context, moment: str, loader_states: object) -> None:
    if any(other != loader_states for other in context.world.gather(moment, loader_states)):
        raise ToolkitError(
            "The ranks' data sets differ. Look for one that depends on run.rank or on the clock, or "
            "for a random draw that only rank 0 makes before it."
        )


def _refuse_changed_switches(context: Context) -> None:
    switches = context.keys.determinism
    for setting, override in switches_turned_back(switches.kernels, switches.tf32, switches.cudnn_benchmark).items():
        raise ToolkitError(
            f"The experiment set {setting}, which would void the run's guarantee. Remove that, or choose "
            f"speed openly with {override}."
        )
    if torch.get_num_threads() != context.keys.threads:
        raise ToolkitError(
            f"The experiment set torch's thread count to {torch.get_num_threads()}, but results depend on it. "
            f"Remove that, and set threads={torch.get_num_threads()} in the config."
        )
