"""What went into two runs differently: config, source, data, packages and hardware."""

import difflib
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any

from toolkit.config.guarantee import EXACT
from toolkit.config.keys import differences, flatten
from toolkit.config.toolkit_keys import toolkit_keys
from toolkit.record.checkpoints import KEPT_VALUES
from toolkit.record.files import read_json
from toolkit.record.findings import standing_of
from toolkit.record.folder import FILLED_IN_FILE, RunFolder
from toolkit.record.provenance.data import DATA_ROOT
from toolkit.record.provenance.data_file import read_hashes
from toolkit.record.provenance.drift import machine_changes
from toolkit.record.provenance.machine import AFFECTS_BITS
from toolkit.record.provenance.moves import HASH_SEED
from toolkit.record.provenance.schema import read_provenance
from toolkit.record.provenance.source import may_have_run
from toolkit.record.provenance.source_files import CODE

# difflib can take minutes on longer files, which are generated ones anyway.
_MOST_LINES_COMPARED = 20_000


@dataclass(frozen=True)
class Difference:
    """`a` or `b` is None where that run has no such thing. Files are given by their SHA-256."""

    kind: str
    name: str
    a: Any
    b: Any
    can_change_result: bool
    # For a source file, the hunks of a unified diff.
    lines: list[str] = field(default_factory=list)


class _Inputs:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.manifest, self.config = folder, folder.read_manifest(), folder.read_config()
        self.guarantee = standing_of(folder, self.manifest).guarantee
        self.is_portable = folder.read_keys().is_portable
        self.machine = read_provenance(folder)
        self.source: dict[str, str] = _read_or(folder.source_index, {"files": {}})["files"]
        # None where the record does not say which modules ran.
        self.imports: list[str] | None = _read_or(folder.imports, None)
        self.data = {
            str(PurePath(label, name)): entry["sha256"]
            for label, files in read_hashes(folder).items()
            for name, entry in files.items()
        } | _read_or(folder.script_notes, {}).get("overwritten", {})
        self.filled_in = flatten(_read_or(folder.cfgs / FILLED_IN_FILE, {}))
        newest = folder.checkpoints.newest_first()
        self.kept: dict[str, str] = _read_or(newest[0].file(f"{KEPT_VALUES}.json"), {}) if newest else {}

    def may_have_read(self, source_file: str) -> bool:
        path = PurePath(source_file)
        if path.suffix == ".py" and path.parts[0] == "project" and self.imports is not None:
            # A script that was started by its path has no name.
            started = {PurePath(word).stem for each in self.manifest.attempts for word in each.command}
            return may_have_run(path.relative_to("project"), {*self.imports, *started})
        # Config files are read into hparams.json, which is compared by itself.
        return path.suffix in CODE or path.parts[:2] != ("project", "cfgs") or toolkit_keys(self.config).is_script


def input_differences(a: RunFolder, b: RunFolder) -> list[Difference]:
    """Those that can change a result come first."""
    pair = _Inputs(a), _Inputs(b)
    machine = _machine_of_portable_runs if all(each.is_portable for each in pair) else _machine
    found = [each for compare in (_config, _source, _data, machine, _launch) for each in compare(*pair)]
    return sorted(found, key=lambda difference: not difference.can_change_result)


def _config(a: _Inputs, b: _Inputs) -> Iterator[Difference]:
    decisive = set(differences(a.config, b.config))
    if all(any(name.startswith(DATA_ROOT) for name in run.data) for run in (a, b)):
        decisive.discard(DATA_ROOT)  # the files decide, wherever they lie
    for key, in_a, in_b in _unequal(flatten(a.config), flatten(b.config)):
        if key != "nproc":  # the launch has the counts that `auto` came to
            yield Difference("config", key, in_a, in_b, key in decisive)
    for key, in_a, in_b in _unequal(a.filled_in, b.filled_in):
        yield Difference("config", f"{key} (filled in)", in_a, in_b, True)


def _source(a: _Inputs, b: _Inputs) -> Iterator[Difference]:
    for name, in_a, in_b in _unequal(a.source, b.source):
        lines = _changed_lines(a.folder, b.folder, name) if in_a and in_b else []
        matters = bool(in_a and a.may_have_read(name)) or bool(in_b and b.may_have_read(name))
        yield Difference("source", name.removeprefix("project/"), in_a, in_b, matters, lines)


def _data(a: _Inputs, b: _Inputs) -> Iterator[Difference]:
    for name, in_a, in_b in _unequal(a.data, b.data):
        yield Difference("data", name, in_a, in_b, True)
    for name, *texts in _unequal(a.kept, b.kept):
        if None not in texts:  # a run may have no checkpoint yet
            in_a, in_b = (hashlib.sha256(text.encode()).hexdigest() for text in texts)
            yield Difference("data", f"run.keep({name!r})", in_a, in_b, True)


def _machine(a: _Inputs, b: _Inputs) -> Iterator[Difference]:
    old, new = a.machine, b.machine
    used = [name for run in (a, b) for name in (run.machine["packages"] if run.imports is None else run.imports)]
    # By the rule with which a resume refuses another machine.
    refused = {change.partition(":")[0] for pair in ((old, new), (new, old)) for change in machine_changes(*pair, used)}
    on_gpu = "cuda" in (old["device"], new["device"])
    decisive = refused | {"numerics"} | ({"cuda", "cudnn", "nccl"} if on_gpu else set())
    for name, in_a, in_b in _unequal(*({**each["packages"], **each["versions"]} for each in (old, new))):
        yield Difference("package", name, in_a, in_b, name in decisive)
    decisive = {"device", "cpu_instructions"} | ({"gpus" if on_gpu else "cpu"} if "processor" in refused else set())
    for name, in_a, in_b in _unequal(*({**each["hardware"], "device": each["device"]} for each in (old, new))):
        if name == "cpu_instructions":
            in_a, in_b = sorted({*in_a} - {*in_b}), sorted({*in_b} - {*in_a})
        yield Difference("hardware", name, in_a, in_b, name in decisive)
    for name, in_a, in_b in _unequal(old["environment"], new["environment"]):
        yield Difference("environment", name, in_a, in_b, bool(AFFECTS_BITS.fullmatch(name)))
    for kind, ours, theirs, keys in (
        ("image", old["image"], new["image"], ("name", "id")),
        ("git", old["git"], new["git"], ("commit", "branch", "dirty")),
    ):
        for name, in_a, in_b in _unequal(ours or {}, theirs or {}):
            if name in keys:  # what they hold is compared by itself
                yield Difference(kind, name, in_a, in_b, False)


def _machine_of_portable_runs(a: _Inputs, b: _Inputs) -> Iterator[Difference]:
    return (replace(each, can_change_result=each.name in ("numerics", HASH_SEED)) for each in _machine(a, b))


def _launch(a: _Inputs, b: _Inputs) -> Iterator[Difference]:
    any_rank_count = a.guarantee == b.guarantee == EXACT
    decisive = {"changed on resume", "extended"} | (set() if any_rank_count else {"nproc"})
    for name, in_a, in_b in _unequal(_history(a), _history(b)):
        yield Difference("launch", name, in_a, in_b, name in decisive)


def _history(run: _Inputs) -> dict[str, Any]:
    attempts = run.manifest.attempts
    counts = list(dict.fromkeys(each.nproc for each in attempts))
    resumes = [each for each in attempts if each.from_step]
    return {
        "guarantee": run.guarantee,
        "nproc": counts if len(counts) > 1 else counts[0],
        "host": ", ".join(dict.fromkeys(each.host for each in attempts)),
        "resumed from": [each.from_step for each in resumes],
        "changed on resume": [f"after step {each.from_step}: {text}" for each in resumes for text in each.changes],
        # A schedule that was laid out for fewer steps has taken other values on the way.
        "extended": [f"{key} from {old} to {new}" for each in resumes for key, (old, new) in each.extended.items()],
    }


def _changed_lines(a: RunFolder, b: RunFolder, name: str) -> list[str]:
    old, new = _source_lines(a, name), _source_lines(b, name)
    if old is None or new is None or max(len(old), len(new)) > _MOST_LINES_COMPARED:
        return []
    return list(difflib.unified_diff(old, new, n=1, lineterm=""))[2:]


def _source_lines(folder: RunFolder, name: str) -> list[str] | None:
    path = (folder.source / name).resolve()
    if not (path.is_file() and path.is_relative_to(folder.path.resolve())):
        return None
    return [line.decode(errors="replace") for line in path.read_bytes().splitlines()]


def _unequal(a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    for key in sorted(a.keys() | b.keys()):
        # NaN differs from itself; its spelling does not.
        if a.get(key) != b.get(key) and repr(a.get(key)) != repr(b.get(key)):
            yield key, a.get(key), b.get(key)


def _read_or(path: Path, default: Any) -> Any:
    return read_json(path) if path.exists() else default
