"""A local folder that stands for a stored run. Each file is fetched when it is first asked for."""

import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from toolkit.record.files import link_or_copy
from toolkit.store.client import Client
from toolkit.store.pieces import REQUESTS_AT_ONCE, File, Link, Listing, PieceLost, read_piece, side_by_side, size_in


class LocalCopy:
    def __init__(self, client: Client, root: Path, is_durable: bool) -> None:
        """`is_durable`: the files must outlast a power cut."""
        self._client, self.root, self._is_durable = client, root, is_durable
        self.listing: Listing = {}
        self.absent: Listing = {}
        self.lost_pieces: set[str] = set()
        self._requests = threading.Semaphore(REQUESTS_AT_ONCE)

    def follow(self, listing: Listing) -> list[str]:
        """Take up a later listing. Returns the files that were here and have changed, which stay until fetched."""
        changed = [name for name, entry in self.listing.items() if listing.get(name, False) != entry]
        outdated = [name for name in changed if name not in self.absent]
        for name in changed:
            if not (isinstance(self.listing[name], File) and isinstance(listing.get(name), File)):
                remove(self.root / name)
        here = self.listing.keys() - self.absent.keys() - set(changed)
        self.listing, self.absent = listing, {name: entry for name, entry in listing.items() if name not in here}
        return [name for name in outdated if name in listing]

    def whole_checkpoints(self) -> Listing:
        lacking = {name.rpartition("/")[0] for name in self.absent}
        places = {name for name in self.listing if name.rpartition("/")[0] == "checkpoints"} - lacking
        return {name: entry for name, entry in self.listing.items() if {name, name.rpartition("/")[0]} & places}

    def fetch(self, wanted: Callable[[str], bool]) -> list[str]:
        """Returns the files that the store has lost, or no longer keeps."""
        files: dict[File, list[str]] = {}
        for name in sorted(filter(wanted, self.absent)):
            entry, path = self.absent[name], self.root / name
            (path.parent if entry else path).mkdir(parents=True, exist_ok=True)
            if isinstance(entry, File):
                files.setdefault(entry, []).append(name)
                continue
            if isinstance(entry, Link):
                path.unlink(missing_ok=True)
                path.symlink_to(entry.target)
            del self.absent[name]
        if not files:
            return []
        # Checkpoints share frozen weights, and never change a file.
        here = {each: name for name, each in self.listing.items() if name not in self.absent and _never_changes(name)}
        side_by_side(lambda file: self._make(file, files[file], here.get(file)), files)
        return [name for names in files.values() for name in names if name in self.absent]

    def _make(self, file: File, names: list[str], twin: str | None) -> None:
        source = self.root / twin if twin and (self.root / twin).is_file() else None
        for name in names:
            path = self.root / name
            partial = path.with_name(f".{threading.get_ident()}.partial")
            try:
                if source and _never_changes(name):
                    link_or_copy(source, partial)
                else:
                    self._download(file, partial)
                partial.replace(path)
            except PieceLost as loss:
                self.lost_pieces.add(str(loss))
                return
            finally:
                partial.unlink(missing_ok=True)
            source = path if _never_changes(name) else source
            del self.absent[name]

    def _download(self, file: File, target: Path) -> None:
        def write(placed: tuple[str, int]) -> None:
            with self._requests:
                content, offset = memoryview(read_piece(self._client, placed[0])), placed[1]
                while content:
                    written = os.pwrite(opened.fileno(), content, offset)
                    content, offset = content[written:], offset + written

        mode = 0o777 if file.is_executable else 0o666
        with open(target, "wb", opener=lambda path, flags: os.open(path, flags, mode)) as opened:
            side_by_side(write, zip(file.pieces, accumulate(map(size_in, file.pieces), initial=0), strict=False))
            if self._is_durable:
                os.fsync(opened.fileno())


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()


def _never_changes(name: str) -> bool:
    return name.startswith(("checkpoints/", "parent/checkpoints/", "parent/weights/")) and name.endswith(".safetensors")
