"""The one object of a run that changes. It names the listing of the run's files, and the writer.

Every write to it is conditional. So a commit is all or nothing, and a writer that was taken over can make none.
"""

import json
import secrets
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from toolkit.errors import ToolkitError, abbreviate
from toolkit.record.folder import FolderLost
from toolkit.record.lease import Holder
from toolkit.store.client import Client, Conflict, Object, StoreError, Version
from toolkit.store.pieces import Listing, PieceLost, decode, is_piece, read_piece, side_by_side

HEAD = "toolkit-run.json"
SECONDS_BETWEEN_BEATS = 2.0
# This can be short, since a live writer that is taken for gone only stops.
LONGEST_SILENCE = 10.0
_LAYOUT = 1
_PROBE = "toolkit-probe-"


class ListingLost(ToolkitError):
    """A piece of the listing that a head names is gone or damaged."""


@dataclass(frozen=True)
class Head:
    # The pieces of the listing. There are none before the first commit.
    listing: tuple[str, ...] = ()
    # The random name of the working copy that they were sent from.
    sent_from: str = ""
    # The last writer's random name, and its process for as long as it writes.
    writer: str = ""
    holder: Holder | None = None
    # Gives each write its own tag.
    beat: int = 0
    layout: int = _LAYOUT

    @classmethod
    def read(cls, client: Client) -> "tuple[Head, Object] | None":
        if (found := client.get(HEAD)) is None:
            return None
        try:
            fields = json.loads(found.content)
            if fields["layout"] > _LAYOUT:
                raise ToolkitError(f"{client.url} was written by a later toolkit. Upgrade toolkit.")
            holder = fields["holder"] and Holder(**fields["holder"])
            head = cls(**fields | {"listing": tuple(fields["listing"]), "holder": holder})
            if all(map(is_piece, head.listing)):
                return head, found
        except (ValueError, TypeError, KeyError):
            pass
        raise damaged(client, f"{HEAD} cannot be read")

    def read_listing(self, client: Client) -> Listing:
        """Raises ListingLost, which for a live run may only mean that there is a newer one."""
        try:
            return decode(b"".join(side_by_side(lambda piece: read_piece(client, piece), self.listing)) or b"{}")
        except PieceLost:
            raise ListingLost(damaged(client, "the listing of its files is gone")) from None
        except ValueError as error:
            raise damaged(client, f"its listing is refused, since {error}") from None

    def is_being_written(self, found: Object, folder: Path) -> bool:
        """A quick answer, for which the clocks must roughly agree. `Lease.take` does not rely on them."""
        is_recent = (datetime.now(UTC) - found.written).total_seconds() < 3 * LONGEST_SILENCE
        return self.holder is not None and self.holder.still_holds(folder) is not False and is_recent


def damaged(client: Client, how: str) -> ToolkitError:
    return ToolkitError(f"{client.url} is damaged: {how}. Restore it from a copy, or from the bucket's older versions.")


class Lease:
    """The right to write the head."""

    def __init__(self, client: Client, folder: Path) -> None:
        self._client, self._folder = client, folder
        self._head = Head(writer=secrets.token_hex(16), holder=Holder.this_process(folder))
        self.writer = self.working_copy = self._head.writer
        self._version: Version | None = None
        self._guard, self._last_write = threading.Lock(), 0.0

    def take(self, writer_that_is_gone: str | None) -> Head:
        """Returns what the last writer left."""
        client, first = self._client, Head.read(self._client)
        if first is None:
            _require_no_files(client)
        store_time, began, has_spoken = _test_conditional_writes(client), time.monotonic(), False
        while True:
            head, found = Head.read(client) or (Head(), None)
            if found and head.holder and head.writer not in (writer_that_is_gone, self.writer):
                if first is None or first[1].version != found.version:
                    raise ToolkitError(
                        f"Another process is running {client.url} on {head.holder.host}. Stop it first, or use "
                        "another run_dir."
                    )
                silence = (store_time - found.written).total_seconds() + time.monotonic() - began
                if head.holder.still_holds(self._folder) is not False and silence < LONGEST_SILENCE:
                    if not has_spoken:
                        has_spoken, host = True, head.holder.host
                        wait = f"Waiting up to {LONGEST_SILENCE:g} seconds to see whether another process"
                        print(f"{wait} on {host} still runs {client.url}.", file=sys.stderr)
                    time.sleep(SECONDS_BETWEEN_BEATS / 8)
                    continue
            self._head = replace(self._head, listing=head.listing, sent_from=head.sent_from)
            with suppress(Conflict):
                self._swap(found.version if found else None)
                return head

    def beat(self) -> None:
        if time.monotonic() - self._last_write > SECONDS_BETWEEN_BEATS / 2:
            self._write()

    def commit(self, listing: tuple[str, ...]) -> None:
        self._write(listing=listing, sent_from=self.working_copy)

    def give_back(self) -> None:
        self._write(holder=None)

    def _write(self, **changes: object) -> None:
        """Raises FolderLost if the run is no longer ours."""
        with self._guard:
            self._head = replace(self._head, **changes)  # type: ignore[arg-type]
            while True:
                with suppress(Conflict):
                    return self._swap(self._version)
                # A write of our own may have arrived, although its answer did not.
                head, found = Head.read(self._client) or (None, None)
                if not (head and found and head.writer == self.writer):
                    raise FolderLost(self._describe_loss(head))
                self._version = found.version

    def _swap(self, expected: Version | None) -> None:
        self._head = replace(self._head, beat=self._head.beat + 1)
        self._version = self._client.swap(HEAD, json.dumps(asdict(self._head), indent=2).encode(), expected)
        self._last_write = time.monotonic()

    def _describe_loss(self, head: Head | None) -> str:
        url = self._client.url
        if head is None:
            return f"{url} was deleted while toolkit was writing to it. What this machine has is in {self._folder}."
        return (
            f"A process{f' on {head.holder.host}' if head.holder else ''} took over {url}, since this one had given "
            "no sign of life for too long. The run goes on there, and nothing more is written from here."
        )


def _require_no_files(client: Client) -> None:
    folders, objects = client.children()
    names = [
        *islice(filter(client.holds_objects, folders), 4),
        *(each for each in objects if not each.startswith(_PROBE)),
    ]
    if names and HEAD not in objects:
        raise ToolkitError(
            f"{client.url} holds files that are not a run ({abbreviate(names, 3)}). Give run_dir a new or empty place."
        )


def _test_conditional_writes(client: Client) -> datetime:
    """Some servers ignore the conditions in silence. Returns the time by the store's clock."""
    name = _PROBE + secrets.token_hex(8)

    def is_refused(content: bytes, expected: Version | None) -> bool:
        with suppress(Conflict):
            client.swap(name, content, expected)
            return False
        return True

    # What the object holds counts, since a write that is sent twice is refused although it has arrived.
    is_refused(b"first", None)
    version = first.version if (first := client.get(name)) else None
    is_refused(b"second", version)
    refusals = side_by_side(lambda expected: is_refused(b"third", expected), [None, version])
    last = client.get(name)
    client.delete([name])
    if not (all(refusals) and last and last.content == b"second"):
        raise StoreError(
            client.url,
            "the store does not honour conditional writes, so two machines could write the run at once",
            "Use a store, or a version of it, that honours If-Match and If-None-Match.",
        )
    return last.written
