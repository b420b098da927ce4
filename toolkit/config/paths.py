"""Paths, and the URLs of object stores, as users type them."""

import re
from pathlib import Path

from toolkit.errors import ToolkitError

# As fsspec spells them too: `simplecache::s3://bucket`.
_URL = re.compile(r"[A-Za-z][\w+.:-]*://")
_STORE = re.compile(r"(s3|gs|az)://(.*)", re.IGNORECASE | re.DOTALL)
_LONGEST_PATH = 900


class Url(str):
    """`SCHEME://BUCKET/PATH` in an object store, with no slash at its end."""

    __slots__ = ()

    @property
    def scheme(self) -> str:
        return self[:2]

    @property
    def bucket(self) -> str:
        return self.split("/")[2]

    @property
    def path(self) -> str:
        return "/".join(self.split("/")[3:])

    @property
    def name(self) -> str:
        return self.rpartition("/")[2]

    @property
    def of_bucket(self) -> "Url":
        return Url(f"{self.scheme}://{self.bucket}")

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self}/{name}")


Place = Path | Url


def names_a_store(text: object) -> bool:
    return isinstance(text, str) and bool(_STORE.match(text))


def typed_place(text: str) -> Place:
    """Where a run is, or is to be."""
    if not (found := _STORE.fullmatch(text)):
        if _URL.match(text):
            raise ToolkitError(
                f"'{text.partition('://')[0]}://' begins a URL, but a run lives in a folder, or in an object store "
                "under s3://, gs:// or az://. Give one of those."
            )
        return with_home(text)
    scheme, (bucket, *parts) = found[1].lower(), found[2].split("/")
    # The text is not repeated, since these are the ways to write a secret into a URL.
    if re.search(r"[@:]", bucket) or "?" in found[2]:
        raise ToolkitError(
            f"A URL must be {scheme}://BUCKET/PATH, without a key, a port or a query. Export the credentials and the "
            "endpoint as variables."
        )
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", bucket, re.ASCII):
        raise ToolkitError(f"'{text}' names no bucket. Write {scheme}://BUCKET/PATH.")
    if {".", ".."} & {*parts} or not text.isprintable() or len(text.encode()) > _LONGEST_PATH:
        raise ToolkitError(
            f"The path in {text[:200]!r} must be printable text of up to {_LONGEST_PATH} bytes, without "
            "'.' or '..' as a part. Choose another."
        )
    return Url("/".join([f"{scheme}://{bucket}", *filter(None, parts)]))


def typed_path(text: str) -> Path:
    """The place of a file that toolkit itself reads or writes."""
    if _URL.match(text):
        raise ToolkitError(
            f"'{text}' is a URL, but this must be a path on a file system. Give one, and copy it to or from the "
            "store yourself."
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
