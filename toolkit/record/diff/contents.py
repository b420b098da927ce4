"""What a file that a script wrote holds, in a form that two equal runs share although their bytes may differ."""

import hashlib
import json
import mmap
import re
import struct
import zipfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import IO, TypedDict

import numpy as np

from toolkit.record.diff.entries import Entries
from toolkit.record.diff.pickles import InertUnpickler

# What torch.save's legacy format begins with, after the pickle's own header.
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
# A tensor's bytes, a random id, and the source lines of TorchScript.
_NO_ENTRY = re.compile(r"data/.*|data\.pkl|\.data/serialization_id|.*\.debug_pkl")
_LARGEST_TEXT = 2**20
_FORM = ("dtype", "shape")


class Contents(TypedDict):
    # By name, the hashes of the entries that must be equal, and of those that need not: folders, dates and timings.
    compared: dict[str, str]
    passed_over: dict[str, str]
    # The run's own folders that its text mentions, in order. `compared` has that text with numbers in their place.
    folders: list[str]


class ContentReader:
    def __init__(self, folders: Iterable[str], during: tuple[float, float], prefix: str = "") -> None:
        """`folders` are the names of those that the run wrote in. A sandbox put `prefix` before each absolute path."""
        names = "|".join(map(re.escape, sorted(folders, key=len, reverse=True))) or "(?!)"
        self._folder, self._prefix = re.compile(rf"(?<!\w)(?:{names})(?!\w)"), prefix
        self._new_entries = partial(Entries, during, self._folder, prefix)

    def read(self, path: Path) -> Contents | None:
        """None if only the bytes can be compared."""
        try:
            with path.open("rb") as file:
                if (entries := self._entries(file)) is None:
                    file.seek(0)
                    is_small = path.stat().st_size <= _LARGEST_TEXT
                    return self._with_text({}, file.read().decode()) if is_small else None
        except Exception:  # a damaged or foreign file can fail in any way, and its bytes then decide
            return None
        if entries.has_tensors:
            return {
                "compared": entries.digests(True),
                "passed_over": entries.digests(False),
                "folders": [*entries.folders],
            }
        contents = self._with_text(entries.digests(True), "\n".join(entries.texts))
        return contents | {"passed_over": entries.digests(False)}

    def _with_text(self, compared: dict[str, str], text: str) -> Contents:
        folders: dict[str, int] = {}
        numbered = self._folder.sub(
            lambda found: f"\0{folders.setdefault(found[0], len(folders))}\0", text.replace(self._prefix, "")
        )
        digest = hashlib.sha256(numbered.encode(errors="backslashreplace")).hexdigest()[:16]
        return {"compared": compared | {"": digest}, "passed_over": {}, "folders": list(folders)}

    def _entries(self, file: IO[bytes]) -> Entries | None:
        """The format shows in the first bytes, whatever the file is called."""
        head = file.read(32)
        file.seek(0)
        if head.startswith(b"PK\3\4"):
            archive = zipfile.ZipFile(file)
            is_npz = all(name.endswith(".npy") for name in archive.namelist())
            return self._npz(archive) if is_npz else self._torch_zip(archive, _mapped(file))
        if _LEGACY_MAGIC in head:
            return self._torch_legacy(file)
        return self._safetensors(file) if head[5:9] == b"\0\0\0{" else None

    def _torch_zip(self, archive: zipfile.ZipFile, whole: memoryview) -> Entries:
        members = {each.filename.partition("/")[2]: each for each in archive.infolist()}

        def stored(name: str) -> memoryview:
            if (member := members[name]).compress_type != zipfile.ZIP_STORED:
                return memoryview(archive.read(member))
            start = member.header_offset + 30 + sum(struct.unpack_from("<2H", whole, member.header_offset + 26))
            return whole[start : start + member.file_size]

        entries = self._new_entries(lambda storage: stored(f"data/{storage.key}"))
        with archive.open(members["data.pkl"]) as pickled:
            entries.add((), InertUnpickler(pickled).load())
        for name in sorted(name for name in members if not _NO_ENTRY.fullmatch(name)):
            entries.add(("archive", name), bytes(stored(name)))
        return entries

    def _torch_legacy(self, file: IO[bytes]) -> Entries:
        """Five pickles: three of a header, the object, and the order of the storages that follow."""
        readers = [InertUnpickler(file) for _ in range(5)]
        *_, saved, keys = (reader.load() for reader in readers)
        whole, start, stored = _mapped(file), file.tell(), {}
        for key in keys:
            storage = readers[3].storages[key]
            end = start + 8 + storage.length * storage.item_bytes
            stored[key], start = whole[start + 8 : end], end
        if start != len(whole):
            raise ValueError("The storages do not fill the file")
        entries = self._new_entries(lambda storage: stored[storage.key])
        entries.add((), saved)
        return entries

    def _safetensors(self, file: IO[bytes]) -> Entries:
        whole, entries = _mapped(file), self._new_entries(lambda _: b"")
        start = 8 + int.from_bytes(whole[:8], "little")
        header = json.loads(bytes(whole[8:start]))
        entries.add(("metadata",), dict(sorted((header.pop("__metadata__", None) or {}).items())))
        for name, tensor in header.items():
            begin, end = tensor["data_offsets"]
            entries.add_tensor((name,), [tensor[key] for key in _FORM], whole[start + begin : start + end])
        return entries

    def _npz(self, archive: zipfile.ZipFile) -> Entries:
        entries, loaded = self._new_entries(lambda _: b""), []
        for name in archive.namelist():
            with archive.open(name) as member:
                place, is_first = (name.removesuffix(".npy"),), np.lib.format.read_magic(member) == (1, 0)
                read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
                shape, by_columns, dtype = read(member)
                if dtype.hasobject:
                    loaded.append(InertUnpickler(member).load())  # kept, since entries know objects by their ids
                    entries.add(place, loaded[-1])
                elif not shape and dtype.kind in "iufU":
                    entries.add(place, np.frombuffer(member.read(), dtype).item())
                else:
                    content = hashlib.file_digest(member, "sha256").digest()  # type: ignore[call-overload]
                    entries.add_tensor(place, (dtype.descr, shape, by_columns), content)
        return entries


def _mapped(file: IO[bytes]) -> memoryview:
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
