"""Files as the store has them: cut into pieces that never change, and named in one listing.

A piece's name has its hash, its size and a random part. So no name is ever used twice, and a delete that arrives late
cannot hit a piece that was sent again.
"""

import json
import re
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from xxhash import xxh3_128_hexdigest

from toolkit.store.client import Client

T = TypeVar("T")
R = TypeVar("R")
PIECES = "pieces"
REQUESTS_AT_ONCE = 16
_NAME = re.compile(r"[0-9a-f]{32}-\d{1,9}-[0-9a-f]{12}")


@dataclass(frozen=True)
class File:
    pieces: tuple[str, ...]
    is_executable: bool = False


@dataclass(frozen=True)
class Link:
    target: str


# By their paths in the run's folder. None stands for a folder.
Entry = File | Link | None
Listing = dict[str, Entry]


def piece_size(file_size: int) -> int:
    """A file that grows sends its last piece again each time, and a large one goes fastest in large pieces."""
    return 2**20 if file_size < 64 * 2**20 else 8 * 2**20


def key_of(content: bytes) -> str:
    return f"{xxh3_128_hexdigest(content)}-{len(content)}"


def new_name(key: str) -> str:
    return f"{key}-{secrets.token_hex(6)}"


def key_in(piece: str) -> str:
    return piece.rpartition("-")[0]


def size_in(piece: str) -> int:
    return int(piece.split("-")[1])


def is_piece(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def pieces_in(entries: Iterable[Entry]) -> Iterator[str]:
    return (piece for each in entries if isinstance(each, File) for piece in each.pieces)


class PieceLost(Exception):
    """The piece that it names is gone or damaged."""


def read_piece(client: Client, piece: str) -> bytes:
    for _ in range(2):  # the damage may have come on the way
        if (found := client.get(f"{PIECES}/{piece}", is_large=True)) and key_of(found.content) == key_in(piece):
            return found.content
    raise PieceLost(piece)


def encode(listing: Listing) -> bytes:
    return json.dumps({name: entry and vars(entry) for name, entry in sorted(listing.items())}).encode()


def decode(content: bytes) -> Listing:
    """Raises ValueError for one that could lead out of its folder, since it may be someone else's."""
    try:
        listing = {name: _entry(fields) for name, fields in json.loads(content).items()}
    except (TypeError, AttributeError, KeyError):
        raise ValueError("it is no listing of files") from None
    for name in listing:
        folder, slash, last = name.rpartition("/")
        if last in ("", ".", "..") or "\0" in name or (slash and listing.get(folder, False) is not None):
            raise ValueError(f"it names {name!r}")
    return listing


def _entry(fields: dict[str, list[str]] | None) -> Entry:
    if fields is None:
        return None
    if "target" in fields:
        return Link(str(fields["target"]))
    if not all(map(is_piece, fields["pieces"])):
        raise ValueError("it names an object that is no piece")
    return File(tuple(fields["pieces"]), bool(fields["is_executable"]))


def side_by_side(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """As `map`, but none is begun after an error. An executor's threads would hold up the exit for a hung request."""
    queue = list(enumerate(items))[::-1]
    count = len(queue)
    results: dict[int, R] = {}
    errors: list[BaseException] = []

    def work() -> None:
        while not errors:
            try:
                number, item = queue.pop()
            except IndexError:
                return
            try:
                results[number] = function(item)
            except BaseException as error:
                errors.append(error)

    helpers = [threading.Thread(target=work, daemon=True) for _ in range(min(count, REQUESTS_AT_ONCE) - 1)]
    for thread in helpers:
        thread.start()
    work()
    for thread in helpers:
        if not any(isinstance(each, KeyboardInterrupt) for each in errors):
            thread.join()
    if errors:
        raise next((each for each in errors if isinstance(each, KeyboardInterrupt)), errors[0])
    return [results[number] for number in range(count)]
