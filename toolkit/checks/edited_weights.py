"""A forward pass that edits a weight, as `nn.Embedding(max_norm=1)` does, edits it for one rank's samples alone."""

from collections.abc import Callable, Iterable
from operator import attrgetter

from torch import nn

from toolkit.checks.pulse import MOST_ALARMS
from toolkit.core.checksum import begin_checksum, read_checksums
from toolkit.core.context import Context
from toolkit.errors import abbreviate

_VERSION = attrgetter("_version")


class EditedWeights:
    """An edit that is the same for any samples and does nothing the second time, such as a clamp, is harmless.

    Sharded weights have a check of their own.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._weights: dict[str, nn.Parameter] = {}
        self._versions: list[int] = []
        self._checksums: list[int] | None = None
        self._alarms, self._is_alerted = 0, False
        self.names: list[str] = []

    def begin(self, thoroughly: bool) -> None:
        """An edit through `.data` leaves a weight's version as it is, so only a thorough look finds it."""
        if thoroughly or not self._weights:
            self._weights = weights_by_name(self._context)
        self._versions = list(map(_VERSION, self._weights.values()))
        self._checksums = _read(self._weights.values()) if thoroughly or self._is_alerted else None

    def end(self) -> bool:
        before, now = self._versions, list(map(_VERSION, self._weights.values()))
        self._is_alerted = now != before and self._alarms < MOST_ALARMS
        self._alarms += self._is_alerted
        if self._checksums is not None:
            before, now = self._checksums, _read(self._weights.values())
        elif not self._is_alerted:
            now = before
        self.names = [] if now == before else [name for name, old, new in zip(self._weights, before, now) if old != new]  # noqa: B905
        return bool(self.names)

    def finding(self, names: list[str], function: str, items: list[Callable[[], object]]) -> str | None:
        """All ranks call it, with the `names` that any has seen. One rank tries no repeat, which may edit again."""
        world, weights = self._context.world, [self._weights[name] for name in names]
        if world.size > 1:
            edited = _read(weights)
            for run_again in items[:1]:
                run_again()
            by_rank = world.gather("the weights that were edited", (edited, _read(weights)))
            if all(each == (edited, edited) for each in by_rank):
                return None
        elif self._checksums is None:
            return None
        return (
            f"{function} edits the weight {abbreviate(map(repr, names), 3)} in place, as a layer with max_norm does. "
            "Each rank does so for its own share, so on several ranks the result would depend on their number. Edit "
            f"the weight in the loop, after the update.{self._context.own_code.here()}"
        )


def weights_by_name(context: Context) -> dict[str, nn.Parameter]:
    modules = {} if context.sharder else context.modules
    return {name: each for key, module in modules.items() for name, each in module.named_parameters(key)}


def differing_weights(context: Context) -> list[str]:
    """Between the ranks, all of which must call it."""
    weights = weights_by_name(context)
    by_rank = context.world.gather("the weights that differ", dict(zip(weights, _read(weights.values()), strict=True)))
    return [name for name in by_rank[0] if any(each.get(name) != by_rank[0][name] for each in by_rank)]


def _read(weights: Iterable[nn.Parameter]) -> list[int]:
    return read_checksums([begin_checksum([([each], 0)]) for each in weights])
