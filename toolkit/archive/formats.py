"""Write and read zip and tar files whose headers say nothing of who made them, or when."""

import gzip
import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Generator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

# What the standard library raises on a file that is cut short, garbled, encrypted or of another kind.
UNREADABLE = (
    *(zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, lzma.LZMAError),
    *(EOFError, RuntimeError, ValueError),
)
_IS_UTF_8 = 0x800


@dataclass(frozen=True)
class Member:
    name: str
    size: int
    # All the text in its header.
    header: str
    # None for a link, a device or a folder.
    content: IO[bytes] | None


def write_archive(path: Path, name: str, members: Mapping[str, Path]) -> None:
    """`name` decides the format: tar where it ends like a tar file's, and zip otherwise."""
    with path.open("wb") as file:
        if name.lower().endswith((".tar", ".tar.gz", ".tgz")):
            is_plain = name.lower().endswith(".tar")
            with nullcontext(file) if is_plain else gzip.GzipFile("", "wb", 1, file, mtime=0) as stream:
                _write_tar(stream, members)
        else:
            _write_zip(file, members)


def read_archive(path: Path) -> Generator[Member, None, None]:
    """The first bytes decide the format. A member's content can be read until the next is taken."""
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    return _read_zip(path) if is_zip else _read_tar(path)


def _write_tar(stream: IO[bytes] | gzip.GzipFile, members: Mapping[str, Path]) -> None:
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, path in members.items():
            header = tarfile.TarInfo(name)
            header.size = path.stat().st_size
            with path.open("rb") as content:
                archive.addfile(header, content)


def _write_zip(file: IO[bytes], members: Mapping[str, Path]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, path in members.items():
            header = zipfile.ZipInfo(name)
            header.file_size, header.external_attr = path.stat().st_size, (stat.S_IFREG | 0o644) << 16
            # Weights hardly shrink, and take long to try.
            header.compress_type = zipfile.ZIP_STORED if name.endswith(".safetensors") else zipfile.ZIP_DEFLATED
            with path.open("rb") as content, archive.open(header, "w") as stored:
                shutil.copyfileobj(content, stored)


def _read_tar(path: Path) -> Generator[Member, None, None]:
    with tarfile.open(path) as archive:
        for each in archive:
            header = "\n".join([each.name, each.uname, each.gname, *each.pax_headers.values()])
            yield Member(each.name, each.size, header, archive.extractfile(each) if each.isfile() else None)


def _name_in_zip(member: zipfile.ZipInfo) -> str:
    """Many programs write UTF-8 without saying so, and some on Windows write backslashes."""
    name = member.filename if "/" in member.filename else member.filename.replace("\\", "/")
    with suppress(UnicodeError):
        return name if member.flag_bits & _IS_UTF_8 else name.encode("cp437").decode()
    return name


def _read_zip(path: Path) -> Generator[Member, None, None]:
    with zipfile.ZipFile(path) as archive:
        for each in archive.infolist():
            header = "\n".join([each.filename, (each.comment + archive.comment).decode(errors="replace")])
            is_file = not each.is_dir() and stat.S_IFMT(each.external_attr >> 16) in (0, stat.S_IFREG)
            with archive.open(each) as content:
                yield Member(_name_in_zip(each), each.file_size, header, content if is_file else None)
