"""What a run folder says about its run, as one typed value. Notebooks, ls, show, diff and the report read this."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Self

from toolkit.config.keys import Config
from toolkit.config.paths import Place
from toolkit.config.toolkit_keys import ToolkitKeys, toolkit_keys
from toolkit.errors import ToolkitError
from toolkit.record.best import Best, find_best
from toolkit.record.checkpoints import Checkpoint
from toolkit.record.files import read_json, sha256_of
from toolkit.record.find import folder_at, known_as
from toolkit.record.findings import Finding, read_findings, standing_of
from toolkit.record.folder import BRANCH, RUNNING, Attempt, Parent, RunFolder
from toolkit.record.metrics import Row, latest_metrics, rows
from toolkit.record.performance import Performance, durations, read_performance
from toolkit.record.values import spell_seconds, with_numbers


@dataclass(frozen=True)
class Summary:
    """A run as it stood when it was read. What a list of many runs does not need is read on first use."""

    id: str
    """It stays the same through every resume, and is the run's id in W&B too."""
    name: str
    """The name of its config."""
    path: Place
    """Its folder, or its URL as text."""
    status: str
    """`running`, `finished`, `interrupted` or `failed`."""
    step: int
    """The last logged step."""
    created: str = field(repr=False)
    """When it began, in UTC."""
    fingerprint: str | None = field(repr=False)
    """The checksum of the weights after the last step."""
    digest: str | None = field(repr=False)
    """The newest checkpoint's digest. For a script, a hash of what its files hold."""
    guarantee: str = field(repr=False)
    """`exact`, `repeatable` or `recorded`, after any doubts and replays."""
    guarantee_reason: str | None = field(repr=False)
    """Why a doubt or a replay has lowered the guarantee, or None."""
    doubts: tuple[str, ...] = field(repr=False)
    """Why the result may depend on the number of ranks, until a replay has settled that."""
    needs_one_rank: tuple[str, ...] = field(repr=False)
    """What the program does that is right only on one rank."""
    tags: tuple[str, ...] = field(repr=False)
    """Its labels."""
    format_version: int = field(repr=False)
    config: Config = field(repr=False, compare=False)
    """The resolved config as nested dicts, without its secrets."""
    attempts: tuple[Attempt, ...] = field(repr=False, compare=False)
    """Each start and resume: when, where, by which command, and what it changed."""
    parent: Parent | None = field(repr=False, compare=False)
    """The run that it was branched or initialized from, or None."""
    # As `latest`, but with NaN and infinities as the texts that the record holds.
    latest_as_stored: Row = field(repr=False, compare=False)
    _newest_first: list[Checkpoint] = field(repr=False, compare=False)
    _keys: ToolkitKeys = field(repr=False, compare=False)

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        with reading(folder):
            manifest, config = folder.read_manifest(), folder.read_config()
            # The status comes first, so that a run which ends meanwhile is never finished at an earlier step.
            status = str(folder.status(manifest))
            stored = folder.checkpoints.newest_first()
            newest = next((each.index for each in stored if each.index), None)
            latest = latest_metrics(folder.metrics, newest["latest"] if newest else {})
            keys = toolkit_keys(config, manifest.format_version)
            standing = standing_of(folder, manifest)
            return cls(
                id=str(manifest.id),
                name=str(manifest.name),
                path=known_as(folder),
                status=status,
                step=latest.pop("step", 0),
                created=str(manifest.created),
                fingerprint=latest.pop("fingerprint", None),
                digest=newest["digest"] if newest else _digest_of_outputs(folder),
                guarantee=standing.guarantee,
                guarantee_reason=standing.reason,
                doubts=standing.doubts,
                needs_one_rank=tuple(manifest.needs_one_rank),
                tags=tuple(keys.all_tags),
                format_version=manifest.format_version,
                config=config,
                attempts=tuple(manifest.attempts),
                parent=manifest.parent,
                latest_as_stored=latest,
                _newest_first=stored,
                _keys=keys,
            )

    @property
    def folder(self) -> RunFolder:
        return folder_at(self.path)

    @property
    def arithmetic(self) -> str:
        """`portable` if the bits should be the same on any processor, and otherwise `native`."""
        return self._keys.arithmetic

    @cached_property
    def latest(self) -> Row:
        """The latest value of each metric."""
        return with_numbers(self.latest_as_stored)

    @property
    def checkpoints(self) -> list[int]:
        """The steps of the stored checkpoints, oldest first."""
        return [each.step for each in reversed(self._newest_first) if each.index]

    @cached_property
    def best_checkpoint(self) -> int | None:
        """The step of the best one. None if no checkpoint's step logged `checkpoint.best_metric`."""
        with reading(self.folder):
            best = self.folder.checkpoints.best_first(self._keys.checkpoint)
        return best[0].step if best else None

    @cached_property
    def best(self) -> Best | None:
        """The main metric's `metric`, `value`, `step`, `mode` and `is_latest`. None if it has no finite value."""
        if self._keys.is_script:
            return None
        with reading(self.folder):
            latest = self.latest_as_stored | {"step": self.step}
            return find_best(self.folder, self._keys.checkpoint, self._newest_first, latest)

    @cached_property
    def performance(self) -> Performance | None:
        """The totals `steps`, `seconds`, `samples`, `data_wait_seconds` and `peak_memory_bytes`, or None."""
        with reading(self.folder):
            return read_performance(self.folder)

    @cached_property
    def durations(self) -> list[float | None]:
        """Each attempt's seconds, or None for one that was killed and left no time."""
        with reading(self.folder):
            return durations(self.folder, self.attempts, self.status == RUNNING)

    @property
    def duration(self) -> float | None:
        """The seconds of all attempts, without the pauses between them."""
        known = [each for each in self.durations if each is not None]
        return sum(known) if known else None

    @cached_property
    def outputs(self) -> dict[str, str] | None:
        """The SHA-256 of each file that an unmodified script wrote. None for other runs."""
        with reading(self.folder):
            return dict(read_json(self.folder.outputs)) if self.folder.outputs.exists() else None

    @cached_property
    def verified(self) -> list[Finding]:
        """What `verify` and `reproduce` have found, the oldest first.

        Each `outcome` is `equal`, `different`, `within_tolerance`, `beyond_tolerance`, `failed` or `damaged`.
        """
        return read_findings(self.folder)

    @cached_property
    def result(self) -> Any:
        """What the experiment's function returned, or None."""
        return read_json(self.folder.result) if self.folder.result.exists() else None

    def metrics(self) -> list[Row]:
        """A dict for each step that is logged by now. Step 0 has what the set-up logged."""
        self.folder.refresh()
        self.folder.read_manifest()  # a folder that was moved away must not pass for a run without rows
        return [with_numbers(row) for row in rows(self.folder.metrics)]

    def describe_lineage(self) -> list[str]:
        """A line for the parent, one for its parent, and so on."""
        return [
            f"{'branch of' if each.kind == BRANCH else 'weights of'} {each.name} {each.id} at step {each.step}, "
            f"digest {each.digest[:12]}{''.join(f'; {change}' for change in each.changes)}"
            for each in (self.parent.lineage() if self.parent else [])
        ]

    def describe_performance(self) -> dict[str, str]:
        """The duration and the steps' figures, by their titles."""
        found = self.performance.spelled() if self.performance else {}
        if self.duration is None:
            return found
        return {"duration": "at least " * (None in self.durations) + spell_seconds(self.duration)} | found

    def brief_json(self) -> dict[str, Any]:
        """What `ls --json` and `show --json` share."""
        names = ("id", "name", "path", "created", "status", "step", "fingerprint", "digest", "guarantee", "tags")
        fields = {name: getattr(self, name) for name in names}
        best = asdict(self.best) if self.best else None
        fields["verified"] = [asdict(each) for each in self.verified]
        return fields | {"path": str(self.path), "metrics": self.latest_as_stored, "best": best}

    def full_json(self) -> dict[str, Any]:
        return self.brief_json() | {
            "arithmetic": self.arithmetic,
            "guarantee_reason": self.guarantee_reason,
            "doubts": self.doubts,
            "needs_one_rank": self.needs_one_rank,
            "checkpoints": self.checkpoints,
            "best_checkpoint": self.best_checkpoint,
            "parent": asdict(self.parent) if self.parent else None,
            "duration_seconds": self.duration,
            "performance": self.performance.figures() if self.performance else None,
            "outputs": self.outputs,
            "attempts": [asdict(attempt) for attempt in self.attempts],
        }


@contextmanager
def reading(*folders: RunFolder) -> Iterator[None]:
    """A file that parses may still have been edited out of shape."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        paths = " or ".join(str(known_as(folder)) for folder in folders)
        raise ToolkitError(f"The record in {paths} is damaged ({error!r}). Restore it from a copy.") from None


def _digest_of_outputs(folder: RunFolder) -> str | None:
    """A record of the first release knows only the files' bytes."""
    notes = read_json(folder.script_notes) if folder.script_notes.exists() else {}
    return notes.get("digest") or (sha256_of(folder.outputs) if folder.outputs.exists() else None)
