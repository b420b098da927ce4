"""What `verify` and `reproduce` have found about a run, and the guarantee that stands after it."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from toolkit.config.guarantee import EXACT, RECORDED, REPEATABLE
from toolkit.errors import abbreviate
from toolkit.record.files import now
from toolkit.record.folder import Manifest, RunFolder
from toolkit.record.metrics import last_step

VERIFY, REPRODUCE = "verify", "reproduce"
# The replay gave the recorded bits, gave others, or ended before it could tell; or the stored files are not sound.
EQUAL, DIFFERENT, FAILED, DAMAGED = "equal", "different", "failed", "damaged"
# Under a tolerance, these take the place of the first two. They neither prove nor refute equal bits.
WITHIN, BEYOND = "within_tolerance", "beyond_tolerance"
# What may not be as recorded in a replay. `MACHINE` is the libraries and the processor, and `OUTPUTS` the files that
# `run.output_dir` held at the window's start.
SOURCE, DATA, MACHINE, OUTPUTS = "source", "data", "machine", "outputs"


@dataclass(frozen=True)
class Finding:
    """It names no user, host or path, so that it can be handed on as it is."""

    command: str
    outcome: str
    # How many attempts the run had, and the ranks of the replay.
    attempts: int
    nproc: int
    # The first and last step of each window. A script has none.
    steps: list[tuple[int, int]] = field(default_factory=list)
    not_as_recorded: list[str] = field(default_factory=list)
    first_differing_step: int | None = None
    # The logged values that differ where no tensor does, and those that differ and that --ignore passed over.
    differing_values: list[str] = field(default_factory=list)
    ignored_values: list[str] = field(default_factory=list)
    time: str = field(default_factory=now)
    # That of --tolerance, and the greatest relative difference that was found, if it is a finite one.
    tolerance: float | None = None
    relative_difference: float | None = None

    def __str__(self) -> str:
        outcome = self.outcome + (f" at step {step}" if (step := self.first_differing_step) is not None else "")
        if self.tolerance is not None:
            found = "" if self.relative_difference is None else f"{self.relative_difference:.2g} found, "
            outcome += f", {found}{self.tolerance:g} allowed"
        windows = " and ".join(f"{first} to {last}" if first < last else str(last) for first, last in self.steps)
        changed = f", not as recorded: {', '.join(self.not_as_recorded)}" if self.not_as_recorded else ""
        changed += f", ignored: {abbreviate(self.ignored_values)}" if self.ignored_values else ""
        return f"{outcome} ({self.command}{f' of steps {windows}' * bool(windows)}, nproc={self.nproc}{changed})"


def append_finding(folder: RunFolder, finding: Finding) -> None:
    """One write to the file's end, which needs no lock. It also closes a line that was torn."""
    line, path = json.dumps(asdict(finding)).encode() + b"\n", folder.findings
    folder.share_finding(line)
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    with os.fdopen(descriptor, "wb", buffering=0) as file:
        is_torn = os.pread(descriptor, 1, max(0, os.fstat(descriptor).st_size - 1)) not in (b"", b"\n")
        file.write(b"\n" * is_torn + line)


def read_findings(folder: RunFolder) -> list[Finding]:
    """The oldest first. A line that is no finding is passed over."""
    if not folder.findings.is_file():
        return []
    from pydantic import TypeAdapter, ValidationError  # slow to import, and most runs have no such file

    findings, adapter = [], TypeAdapter(Finding)
    for line in folder.findings.read_bytes().splitlines():
        with suppress(ValidationError):
            findings.append(adapter.validate_json(line))
    return findings


@dataclass(frozen=True)
class Standing:
    """The manifest has the guarantee that the config and the resumes allow. Doubts and findings may lower it."""

    guarantee: str
    # Why it is lower than the manifest's.
    reason: str | None = None
    # The doubts that no replay has settled.
    doubts: tuple[str, ...] = ()


def standing_of(folder: RunFolder, manifest: Manifest) -> Standing:
    if manifest.guarantee == RECORDED:
        return Standing(RECORDED)
    # An attempt that began again with other code or settings is not the one that earlier replays tested.
    began = max((index for index, each in enumerate(manifest.attempts) if each.changes), default=0)
    findings = [each for each in read_findings(folder) if each.attempts > began]
    is_doubted = bool(manifest.doubts) and manifest.guarantee == EXACT
    counts = _unproven_rank_counts(folder, manifest, findings) if is_doubted else set()
    doubts = tuple(manifest.doubts) if counts else ()
    for finding in _refutations(findings):
        had = {nproc for _, nproc in _stretches(manifest)}
        if had != {finding.nproc} and (manifest.guarantee == REPEATABLE or is_doubted):
            # That only shows what the run was not known to promise.
            if is_doubted:
                counts, doubts = had, tuple(manifest.doubts)
            continue
        return Standing(RECORDED, f"'{manifest.guarantee}' was withdrawn, since a replay was {finding}", doubts)
    if len(counts) > 1:
        return Standing(RECORDED, "the result may depend on the number of ranks, which changed midway", doubts)
    if counts:
        return Standing(REPEATABLE, "the result may depend on the number of ranks", doubts)
    return Standing(manifest.guarantee)


def _refutations(findings: list[Finding]) -> list[Finding]:
    """Other bits under the recorded conditions. A logged value no longer counts once a passing replay ignores it."""
    meant_to_differ = {name for each in findings if each.outcome == EQUAL for name in each.ignored_values}
    return [
        each
        for each in findings
        if each.outcome == DIFFERENT and not each.not_as_recorded
        if not (each.differing_values and meant_to_differ.issuperset(each.differing_values))
    ]


def _stretches(manifest: Manifest) -> list[tuple[int, int]]:
    """The number and the rank count of each attempt that the record's rows come from, the latest first."""
    found, earliest = [], None
    for number, attempt in reversed(list(enumerate(manifest.attempts, 1))):
        if earliest is None or attempt.from_step < earliest:
            found.append((number, attempt.nproc))
            earliest = attempt.from_step
    return found


def _unproven_rank_counts(folder: RunFolder, manifest: Manifest, findings: list[Finding]) -> set[int]:
    """Those of the attempts whose steps have not all been reproduced on other ranks."""
    passed = [
        each
        for each in findings
        if (each.command, each.outcome) == (REPRODUCE, EQUAL) and SOURCE not in each.not_as_recorded and each.steps
    ]
    counts, end = set(), last_step(folder.metrics) if passed else 0
    for number, nproc in _stretches(manifest):
        if not any(each.nproc != nproc and each.attempts >= number and each.steps[-1][-1] >= end for each in passed):
            counts.add(nproc)
        end = manifest.attempts[number - 1].from_step
    return counts
