"""One run of an unmodified script, and what its record says of the files."""

import json
import tempfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from toolkit.attempts.attempt import Ended, make_job
from toolkit.attempts.attempt_record import AttemptRecord, Start
from toolkit.checks.inputs.ledger import InputLedger, stamp_at
from toolkit.checks.inputs.log import READ
from toolkit.config.compose import Experiment
from toolkit.config.toolkit_keys import ScriptKeys, ToolkitKeys
from toolkit.launcher.console import Console
from toolkit.launcher.placement import choose_device, rank_environment
from toolkit.launcher.supervisor import Outcome, supervise
from toolkit.protocol.events import Change
from toolkit.protocol.job import SCRIPT, Replay
from toolkit.record.diff.contents import ContentReader, Contents
from toolkit.record.diff.written import Written, span_of
from toolkit.record.files import sha256_of, write_json
from toolkit.record.folder import Manifest, RunFolder
from toolkit.record.provenance import machine as provenance
from toolkit.record.provenance.data import DataHashes
from toolkit.record.provenance.places import Places
from toolkit.record.provenance.source_files import TOOLKIT
from toolkit.replay.sandbox.root import SandboxRoot
from toolkit.script.ranks import script_environment, with_own_network


@dataclass(frozen=True)
class ScriptNotes:
    """script.json. A file's name counts from the project, or is absolute."""

    # What a replay must not find.
    made: list[str]
    versions: list[str] = field(default_factory=list)
    # The inputs that it overwrote, with the hashes of their copies in the record.
    overwritten: dict[str, str] = field(default_factory=dict)
    # The files that it replaced and may have read first, of which there is no copy.
    lost: list[str] = field(default_factory=list)
    # What was there already of the numbered series that it added to. None in an older record.
    beside: list[str] | None = None
    # The names of the folders that it wrote in, where another run's may differ.
    folders: list[str] = field(default_factory=list)
    contents: dict[str, Contents | None] = field(default_factory=dict)
    # Of the outputs' contents, so that equal runs share it. None in an older record.
    digest: str | None = None


class Execution:
    """One run of the script. With a sandbox's base, it is a replay."""

    def __init__(
        self,
        folder: RunFolder,
        manifest: Manifest,
        experiment: Experiment,
        sandbox_base: SandboxRoot | None = None,
        recorded_environment: dict[str, str] | None = None,
    ) -> None:
        self._folder, self._manifest, self._experiment = folder, manifest, experiment
        self._project = project = Path(manifest.project)
        environment = rank_environment(experiment.keys, recorded_environment)
        self._keys = ScriptKeys(**experiment.config)
        self.environment = with_own_network(environment, self._keys.nproc)
        machine = provenance.collect(project, choose_device(ToolkitKeys(device="auto")), self.environment)
        start = Start(project, self._keys.nproc or 1, self.environment, machine)
        self._record = AttemptRecord(folder, manifest, experiment, start)
        replay = Replay(rows="", sandbox_base=str(sandbox_base.root)) if sandbox_base else None
        self.job = replace(make_job(SCRIPT, folder, manifest, experiment, start), replay=replay)
        self._console = Console("plain", folder.logs / "launcher.log")
        # What the script's processes reported, by kind.
        self.noted: dict[str, set[str]] = {kind: set() for kind in ("read", "write", "overwrite", "switch", "version")}
        self._outcome: Outcome

    def run(self, lock: int, copies: Path | None = None) -> None:
        self._console.say(f"Recording {self._manifest.name} in {self._folder.path}")
        # A replay can really write to its own folder alone.
        place = self._folder.path.absolute() if self.job.replay else None
        with tempfile.NamedTemporaryFile(prefix=".toolkit-notes-", dir=place) as notes:
            own = script_environment(self._keys.seed, self._keys.nproc, Path(notes.name), copies)
            self._outcome = supervise(
                self.job, self.environment | own, self._experiment.secrets, self._console, lock=lock
            )
            for kind, text in map(json.loads, notes.read().splitlines()):
                self.noted[kind].add(text)

    def end(self, files: dict[str, Path], notes: ScriptNotes, read: set[str], prefix: str = "") -> Ended:
        """A sandbox put `prefix` before the absolute paths that the script saw."""
        folder = self._folder
        reader = ContentReader(notes.folders, span_of(self._manifest), prefix)
        contents = {name: reader.read(path) for name, path in sorted(files.items())}
        hashes = {name: sha256_of(path) for name, path in sorted(files.items())}
        digest, versions = Written(hashes, contents, set(notes.folders)).digest(), sorted(self.noted["version"])
        write_json(folder.outputs, hashes)
        write_json(folder.script_notes, asdict(replace(notes, versions=versions, contents=contents, digest=digest)))
        self._record_inputs(read)
        for setting in sorted(self.noted["switch"]):
            self._console.say(f"The script set {setting}, so it may not repeat on a GPU.")
            self._record.on_event(Change(f"the script set {setting}"))
        self._record.end(self._outcome)
        return Ended(folder, self._outcome)

    def _record_inputs(self, read: set[str]) -> None:
        """In the ledger that an experiment has. A script is not stopped, so the files count as they are at its end."""
        data = DataHashes(self._folder, self._experiment.config, self._project)
        named = [word.rpartition("=")[2] for word in self._manifest.argv]
        places = Places.around(data.project, named, [str(TOOLKIT), str(self._folder.path.absolute())])
        lines = [(READ, path, stamp) for path in sorted(read) if places.counts(path) and (stamp := stamp_at(path))]
        InputLedger(data, copies=[], sees_all=False).enter(lines, imported=set(), searched=set(), expects_no_more=False)
        data.save()
