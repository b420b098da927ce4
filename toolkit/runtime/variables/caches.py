"""What a data set or a mapped function fills in by itself, and can fill in again. No checkpoint holds that."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from toolkit.runtime.own_code import OwnCode
from toolkit.runtime.variables.parts import ABSENT
from toolkit.runtime.variables.watch import CONTENTS, Change, Watch

# A data set's arrays are not watched beyond this size, and its changes are taken for a cache.
MOST_BYTES_OF_A_DATA_SET = 2**26


class Caches:
    def __init__(self, own: OwnCode) -> None:
        self._own = own
        # The holders are kept, so that their ids stay theirs.
        self._holders: dict[tuple[int, Any], Any] = {}

    def __contains__(self, change: Change) -> bool:
        return _slot(change) in self._holders

    def add(self, changes: Iterable[Change]) -> None:
        self._holders |= {_slot(change): change.holder.thing for change in changes}

    @contextmanager
    def filled_in(self, data: Any) -> Iterator[None]:
        """A stretch in which `data` is only read, so whatever changes in it is a cache."""
        watch = Watch(self._own).add({"data": data}, MOST_BYTES_OF_A_DATA_SET)
        yield
        self.add(watch.changes())


def _slot(change: Change) -> tuple[int, Any]:
    """A dict that has gained one key will gain others."""
    is_added = change.old is ABSENT and isinstance(change.holder.thing, dict)
    return id(change.holder.thing), CONTENTS if is_added else change.key
