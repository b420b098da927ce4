"""Keep a replay from changing the user's files, as far as Python and torch.save are concerned.

It stands alone, since a recorded script's interpreter need not have toolkit installed.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

# For each audit event that changes a file, the positions of its paths and of its dir_fd arguments.
_CHANGES = {
    "os.mkdir": ((0,), (2,)),
    "os.remove": ((0,), (1,)),
    "os.rename": ((0, 1), (2, 3)),
    "os.rmdir": ((0,), (1,)),
    "os.truncate": ((0,), ()),
    "shutil.rmtree": ((0,), ()),
}
_NO_ONES_RESULT = re.compile(r"^/(dev|proc|sys)/|/(\.cache|\.triton|__pycache__|torchinductor_\w+)/|^/cache/|\.lock$")


def watch_writes(on_write: Callable[[Path, str], None]) -> None:
    """Call `on_write(path, event)` before Python changes a file or folder."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            paths = [arguments[0]] if arguments[2] & (os.O_WRONLY | os.O_RDWR) else []
        elif event in _CHANGES:
            named, descriptors = _CHANGES[event]
            # A name within an open folder comes from rmtree, which was seen as a whole.
            paths = (
                []
                if any(arguments[each] not in (None, -1) for each in descriptors)
                else [arguments[each] for each in named]
            )
        else:
            return
        for path in paths:
            if not isinstance(path, int):
                on_write(Path(os.path.abspath(os.fsdecode(path))), event)  # noqa: PTH100

    sys.addaudithook(audit)


def announce_saves(torch: Any) -> None:
    """torch.save opens its file from C++, where no audit hook sees it."""
    usual = torch.save

    def save(obj: Any, f: Any, *more: Any, **options: Any) -> Any:
        if isinstance(f, (str, os.PathLike)):
            sys.audit("open", os.fspath(f), "w", os.O_WRONLY)
        return usual(obj, f, *more, **options)

    torch.save = save


class WriteGuard:
    """In the stage, a link becomes a copy before it is changed. Elsewhere, older files may not be changed."""

    def __init__(self, stage: str, own_folder: str) -> None:
        self._stage, self._own_folder = Path(stage), Path(own_folder)
        self._began = self._stage.stat().st_ctime_ns
        self._busy = False

    def __call__(self, path: Path, event: str) -> None:
        if (
            self._busy
            or self._own_folder in path.parents
            or _NO_ONES_RESULT.search(str(path).replace(str(self._stage), ""))
        ):
            return
        if self._stage in path.parents:
            self._busy = True
            try:
                for part in (
                    *reversed(path.parents),
                    *([path] if event in ("open", "os.truncate", "shutil.rmtree") else []),
                ):
                    if self._stage in part.parents and part.is_symlink():
                        _unlink_from_original(part)
            finally:
                self._busy = False
        elif event != "os.mkdir" and path.exists() and path.stat().st_ctime_ns < self._began:
            raise PermissionError(
                f"toolkit stopped this replay from changing {path}. Write under run.output_dir or the working folder."
            )


def _unlink_from_original(link: Path) -> None:
    original, own = link.resolve(), link.with_name(f".{link.name}.{os.getpid()}")
    if original.is_dir():
        own.mkdir()
        for child in original.iterdir():
            (own / child.name).symlink_to(child)
    elif original.is_file():
        shutil.copy(original, own)
    with contextlib.suppress(OSError):  # another rank got there first
        link.unlink()
        own.rename(link)
