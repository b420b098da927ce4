"""Train again from a record alone, comparing each step with it. The original is only read."""

import contextlib
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from toolkit.attempts.attempt import run_attempt
from toolkit.attempts.attempt_record import Start
from toolkit.attempts.recorded import (
    changes_to_machine,
    describe_differences,
    moves_since,
    recorded_experiment,
    working_folder,
)
from toolkit.config.guarantee import EXACT, guarantee_of
from toolkit.config.keys import Config, data_root, differences, split_entry
from toolkit.config.loading import parse_override
from toolkit.errors import ToolkitError
from toolkit.launcher.placement import place, rank_environment
from toolkit.launcher.supervisor import Outcome
from toolkit.protocol.job import Replay
from toolkit.record.checkpoints import Checkpoint
from toolkit.record.files import now
from toolkit.record.findings import DATA, MACHINE, SOURCE
from toolkit.record.folder import Manifest, RunFolder
from toolkit.record.inheritance import branch_point, inherited
from toolkit.record.integrity import changes_to_copy
from toolkit.record.provenance import machine as provenance
from toolkit.record.provenance.data import DATA_ROOT, DataHashes
from toolkit.record.provenance.moves import binding_changes
from toolkit.record.provenance.schema import read_provenance
from toolkit.record.provenance.source import recorded_hashes, take_snapshot
from toolkit.replay.account import describe_source, point_to_tolerance
from toolkit.replay.history import History
from toolkit.replay.outputs import Outputs
from toolkit.replay.sandbox.root import SandboxRoot, sandbox_base_of

Say = Callable[[str], None]
_THREADS = "threads"


@dataclass(frozen=True)
class Layout:
    nproc: int
    workers: int

    def __str__(self) -> str:
        return f"nproc={self.nproc} workers={self.workers}"


@dataclass(frozen=True)
class Request:
    """What the user may ask of any replay."""

    overrides: list[str] = field(default_factory=list)
    # Patterns of the logged values, or of a script's files, that may differ.
    ignore: list[str] = field(default_factory=list)
    edited_source: bool = False
    unprotected: bool = False
    # The greatest relative difference that passes. None asks for equal bits.
    tolerance: float | None = None


class Replayer:
    def __init__(
        self,
        original: RunFolder,
        overrides: list[str],
        sandbox_base: SandboxRoot,
        project: Path,
        scratch: Path,
        edited_source: bool,
        is_bitwise: bool,
    ) -> None:
        self.is_bitwise, keys = is_bitwise, original.read_keys()
        # Whether the replay takes this machine as it is, and not the recorded device and kernels.
        self._is_for_any_machine = keys.is_portable or not is_bitwise
        self.sandbox_base, working = sandbox_base, sandbox_base.of(project)
        self.original, self.manifest, self._project = original, original.read_manifest(), working
        last_attempt = self.manifest.attempts[-1]
        # Whether any number of ranks should give the bits. A doubt about that is for a replay to settle.
        self.takes_any_ranks = guarantee_of(keys) == EXACT and not self.manifest.needs_one_rank
        nproc = "auto" if self.takes_any_ranks else last_attempt.nproc
        device = "auto" if self._is_for_any_machine and last_attempt.device == "cuda" else last_attempt.device
        as_recorded = [f"nproc={nproc}", f"device={device}", "wandb.mode=disabled", "max_restarts=0"]
        self.experiment = recorded_experiment(original, [*as_recorded, *overrides])
        recorded = original.read_config()
        changed = differences(recorded, self.experiment.config, self.manifest.format_version)
        has_root = data_root(recorded) is not None
        free = [DATA_ROOT] * has_root + [_THREADS] * self._is_for_any_machine
        if changed := {key: pair for key, pair in changed.items() if key not in free}:
            hint = f" {point_to_tolerance(original)}" if changed.keys() == {_THREADS} else ""
            if DATA_ROOT in changed:
                hint = " The run has no data.root, so put its data where it was."
            raise ToolkitError(
                f"A replay runs the recorded config, but {'; '.join(describe_differences(changed))}. Override only "
                f"what cannot change a result, such as nproc or device{', or the place of data.root' * has_root}.{hint}"
            )
        config, hidden = self.experiment.config, self.experiment.secrets
        # The working files, where they run in place of the recorded source.
        self.edits = take_snapshot(config, project, hidden) if edited_source else None
        self.source_note = describe_source(original, project, edited_source)
        self._recorded = read_provenance(original)
        self._environment = rank_environment(self.experiment.keys, self._recorded["environment"], not is_bitwise)
        try:
            device = place(config)[0]
        except ToolkitError as error:  # this machine lacks the GPUs
            if self._is_for_any_machine:
                raise
            raise ToolkitError(f"{error} {point_to_tolerance(original)}") from None
        self._machine = provenance.collect(working, device, self._environment)
        self.history = History(original, self.manifest)
        # Where the run's own steps begin: at a branch's first checkpoint, or else at none.
        self.origin = branch_point(original, self.manifest)
        self.carries_variables = True
        # Working files that run in place of those with these names in the record's copy.
        self.swapped: Mapping[str, Path] = {}
        # By a checkpoint's path: the outputs that a replay from it begins with, where the likeliest would not do.
        self.outputs_at: dict[Path, Outputs] = {}
        if self.origin:
            self.outputs_at[self.origin.path] = Outputs.all_in(inherited(original).output)
        self.scratch = scratch
        # The keys that the user gave a value.
        self.named = {parse_override(each).key_or_group for each in overrides}

    def not_as_recorded(self, step: int | None = None) -> dict[str, list[str]]:
        """How the libraries and the processor, the data and the source differ from the original's.

        A portable run may have had several machines. For the weights of `step`, any that it had by then is as
        recorded: on that one it would have come to other bits by staying, which `exact` rules out.
        """
        has_had_it = step is not None and any(not each for first, each in self._moves.items() if first < step)
        found = self._changes | {MACHINE: self._changes[MACHINE] + ([] if has_had_it else self.moves())}
        return {kind: changes for kind, changes in found.items() if changes}

    def moves(self) -> list[str]:
        """How this machine differs from those of the original, where the replay is meant for any machine."""
        return list(dict.fromkeys(move for each in self._moves.values() for move in each))

    @cached_property
    def _changes(self) -> dict[str, list[str]]:
        compare = binding_changes if self._is_for_any_machine else partial(changes_to_machine, self.original)
        return {
            MACHINE: compare(self._recorded, self._machine),
            DATA: DataHashes(self.original, self.experiment.config, self._project).changes(),
            SOURCE: ["the source is your working files"] if self.edits else changes_to_copy(self.original),
        }

    @cached_property
    def _moves(self) -> dict[int, list[str]]:
        """From the machine of each attempt, by the step that it began at."""
        makers = self.history.makers if self._is_for_any_machine else {}
        return {first: moves_since(self.original, number, self._machine) for first, number in makers.items()}

    def known_changes(self) -> list[str]:
        """What is known beforehand to differ from the original."""
        later = [each for each in self.manifest.attempts if each.from_step]
        midway = [
            f"at step {each.from_step} the original changed {change}" for each in later for change in each.changes
        ]
        return [change for changes in self.not_as_recorded().values() for change in changes] + midway

    def run(
        self,
        folder: RunFolder,
        lock: int,
        after: Checkpoint | None,
        until: int | None,
        settings: Config,
        traced: bool = False,
        clock_origin: float | None = None,
        debug_step: int | None = None,
    ) -> Outcome:
        """Replay into `folder` from `after` (None: the start) through `until` (None: the experiment's end)."""
        manifest = folder.read_manifest() if folder.holds_a_run() else self._begin(folder)
        first = after.step if after else 0
        config = self.experiment.config | self.history.lengths_after(first) | settings
        if self.experiment.keys.run_dir:  # the experiment may write there itself
            config["run_dir"] = str(folder.path.absolute())
        experiment = replace(self.experiment, config=config)
        extended = differences(config | self.history.lengths_after(max(0, first - 1)), config)
        rows, root = str(self.original.metrics.absolute()), str(self.sandbox_base.root)
        start = Start(
            self._project,
            place(config)[1],
            self._environment,
            self._machine,
            after,
            extended={key: list(pair) for key, pair in extended.items()},
            allow_changes=True,  # whether a change matters is what the replay finds out
            replay=Replay(rows, root, until, traced, clock_origin, self.carries_variables, debug_step, self.is_bitwise),
            original=self.original,
        )
        return run_attempt(folder, manifest, experiment, start, lock).outcome

    def _begin(self, folder: RunFolder) -> Manifest:
        manifest = begin_copy(self.original, folder)
        if self.edits:
            self.edits.store(folder)
        for name, working in self.swapped.items():
            shutil.copyfile(working, folder.source / name)
        return manifest


@contextlib.contextmanager
def replaying(
    original: RunFolder,
    overrides: list[str],
    edited_source: bool = False,
    unprotected: bool = False,
    swapped: Mapping[str, Path] | None = None,
    is_bitwise: bool = True,
) -> Iterator[Replayer]:
    project = working_folder(original.read_manifest())
    if edited_source and _holds_the_entry(Path.cwd(), original):  # such as another clone, or a git worktree
        project = Path.cwd()
    stay = {working: working for working in (swapped or {}).values()}
    with (
        sandbox_base_of(
            original, project, (), stay, edited_source=edited_source, unprotected=unprotected
        ) as sandbox_base,
        tempfile.TemporaryDirectory(prefix="toolkit-verify-") as scratch,
    ):
        replayer = Replayer(original, overrides, sandbox_base, project, Path(scratch), edited_source, is_bitwise)
        replayer.swapped = swapped or {}
        yield replayer


def _holds_the_entry(folder: Path, original: RunFolder) -> bool:
    module = split_entry(original.read_keys().entry)[1].rpartition(".")[2]
    own = (Path(name.removeprefix("project/")) for name in recorded_hashes(original) if name.startswith("project/"))
    return any(each.name == f"{module}.py" and (folder / each).is_file() for each in own)


def begin_copy(original: RunFolder, folder: RunFolder) -> Manifest:
    """Give `folder` the original's source and configs. Returns a manifest for it, which has no attempt yet."""
    copy_source_and_configs(original, folder)
    manifest = original.read_manifest()
    return replace(
        manifest,
        id=secrets.token_hex(4),
        created=now(),
        project=str(working_folder(manifest)),
        reproduces=manifest.id,
        original_makers=manifest.makers(),
        launch_id=None,
        attempts=[],
    )


def copy_source_and_configs(original: RunFolder, folder: RunFolder) -> None:
    folder.make_subfolders()
    folder.source.mkdir()
    for file in (original.source_index, *original.source.rglob("*"), *original.cfgs.rglob("*")):
        if file.is_file():
            copy = folder.path / file.relative_to(original.path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
