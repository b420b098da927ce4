"""Paths as users type them."""

import re
from pathlib import Path

from toolkit.errors import ToolkitError

# As fsspec spells them too: `simplecache::s3://bucket`.
_URL = re.compile(r"[A-Za-z][\w+.:-]*://")


def typed_path(text: str) -> Path:
    """The place of a run, or of another file that toolkit itself reads or writes."""
    if _URL.match(text):
        raise ToolkitError(
            f"'{text}' is a URL, but toolkit works only with files and folders on a file system. Give a local path, "
            "and copy it to or from the store yourself, or mount the store."
        )
    return with_home(text)


def with_home(text: str) -> Path:
    """A shell leaves the tilde in `--option=~/a` alone, and a config file has no shell."""
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ToolkitError(
            f"'{text}' begins with the home folder of an unknown user. Write ~/ for your own, or ./~ for a name that "
            "begins with a tilde."
        ) from None
