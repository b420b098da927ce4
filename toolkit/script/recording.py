"""`toolkit run`: record and seed an unmodified script, and run it again to compare the files that it writes."""

import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from fnmatch import fnmatch
from pathlib import Path

from toolkit.commands.attempt import Ended, make_job
from toolkit.commands.attempt_record import AttemptRecord, Start
from toolkit.commands.recorded import outside_changes, working_folder
from toolkit.config.compose import Experiment
from toolkit.config.guarantee import RECORDED
from toolkit.config.keys import identity
from toolkit.config.secrets.hiding import Secrets, reveal
from toolkit.config.validate import MOST_RANKS, NULL, whole
from toolkit.errors import ToolkitError, abbreviate
from toolkit.launcher.console import Console
from toolkit.launcher.placement import choose_device, rank_environment
from toolkit.launcher.supervisor import Outcome, supervise
from toolkit.protocol.events import Change
from toolkit.protocol.job import SCRIPT, Replay
from toolkit.record.files import now, read_json, sha256_of, write_json
from toolkit.record.find import new_run_path
from toolkit.record.folder import FINISHED, Manifest, RunFolder
from toolkit.record.integrity import stored_problems
from toolkit.record.provenance import hardware
from toolkit.record.provenance import machine as provenance
from toolkit.record.provenance.data import DataHashes
from toolkit.record.provenance.source import snapshot_of
from toolkit.record.provenance.source_files import Tree
from toolkit.replay.replayer import begin_copy
from toolkit.replay.sandbox.confinement import COPY
from toolkit.replay.sandbox.paths import named_by
from toolkit.replay.sandbox.sandbox import Sandbox
from toolkit.replay.sandbox.stage import Stage, staged
from toolkit.script import outputs
from toolkit.script.ranks import script_environment


def record_script(
    command: list[str], seed: int, nproc: int | None, run_dir: Path | None, source_limit_mb: float
) -> Ended:
    whole(0, 2**32 - 1).check("--seed", seed)
    (whole(1, MOST_RANKS) | NULL).check("--nproc", nproc)
    if not command or not shutil.which(command[0]):
        found = f"'{command[0]}' is not a program that can be run" if command else "No command was given"
        raise ToolkitError(f"{found}. Write it after two dashes: toolkit run -- python train.py")
    project, hidden = Path.cwd(), Secrets.find_in_command(command)
    # Kept as the script's own command line; in hparams.json it is for reading and comparing.
    argv = [hidden.hide_in_argument(word) for word in command]
    threads = 1 if nproc else hardware.usable_cores()
    stated = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    config = {"command": argv, "seed": seed, "nproc": nproc, "threads": int(stated) if stated.isdigit() else threads}
    snapshot = snapshot_of([Tree("project", project)], None, source_limit_mb, hidden)
    name = next((Path(word).stem for word in argv if word.endswith((".py", ".sh"))), Path(argv[0]).name)
    run_id = secrets.token_hex(4)
    folder = RunFolder(run_dir or new_run_path(name, run_id))
    with folder.owned() as lock:
        if folder.holds_a_run():
            raise ToolkitError(
                f"{folder.path} holds a run already, and a script cannot be resumed. Choose another --run-dir."
            )
        folder.make_subfolders()
        snapshot.store(folder)
        manifest = Manifest(run_id, name, now(), identity(config), RECORDED, str(project), argv=argv)
        execution = _Execution(folder, manifest, Experiment(name, config, hidden))
        watch = outputs.Watch(project, named_by(argv, project))
        execution.run(lock)
        own = folder.path.absolute()
        changed = watch.changed() | {
            path for path in map(Path, execution.noted["write"]) if not path.is_relative_to(own)
        }
        files = outputs.name_outputs(changed, project)
        ended = execution.end(files, watch.made(changed, files), execution.noted["read"] - set(map(str, changed)))
    written = abbreviate(read_json(folder.outputs)) or "no file"
    print(f"The script wrote {written}. To test whether it repeats: toolkit verify {folder.path}")
    return ended


def replay_script(original: RunFolder, folder: RunFolder, ignored: list[str], say: Callable[[str], None]) -> bool:
    """Run the recorded script into `folder`, in a sandbox, and compare what it writes."""
    manifest, config = original.read_manifest(), original.read_config()
    expected = read_json(original.outputs) if original.outputs.exists() else {}
    if not _without(expected, ignored) or manifest.attempts[-1].status != FINISHED:
        raise ToolkitError(
            f"The script of {original.path} did not finish, or wrote no file to compare. Have it save its result."
        )
    for word in manifest.argv:
        reveal(os.fsencode(word))  # refuses now if a secret's variable is not set
    problems = stored_problems(original)
    for problem in problems:
        say(f"Damaged: {problem}")
    project, recorded = working_folder(manifest), read_json(original.provenance(1))
    notes = read_json(original.script_notes)
    # Format 1 lists the temporary folder too, if the script opened a nameless file there.
    made = [project / name for name in notes["made"] if name != tempfile.gettempdir()]
    with staged(original, project, made) as stage, folder.owned() as lock:
        machine = provenance.collect(None, choose_device({"device": "auto"}), {})
        for change in outside_changes(original, recorded, machine, DataHashes(original, config, stage.of(project))):
            say(f"Not as recorded: {change}")
        experiment = Experiment(manifest.name, config, Secrets.find({}))
        execution = _Execution(folder, begin_copy(original, folder), experiment, stage, recorded["environment"])
        sandbox = Sandbox(stage, execution.job, execution.environment)
        if sandbox.method == COPY:
            _refuse_unguarded(notes["made"], project, manifest.argv)
        layer, before = sandbox.layer, outputs.layer_stamps(sandbox.layer)
        execution.run(lock)
        written = [path for path, stamp in outputs.layer_stamps(layer).items() if before.get(path) != stamp]
        files, unrecorded = outputs.name_replayed(written, layer, project, read_json(original.outputs), _span(manifest))
        read = {str(layer.real(Path(path))) for path in execution.noted["read"]}
        ended = execution.end(files, notes["made"], read - set(map(str, [*made, *map(layer.real, written)])))
        for name, path in files.items():
            (kept := folder.output / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, kept)
    found, versions = read_json(folder.outputs), read_json(folder.script_notes)["versions"]
    if versions != notes["versions"]:
        say(f"Not as recorded: the script had {', '.join(notes['versions'])}, and has {', '.join(versions)}")
    if ended.outcome.status != FINISHED:
        say(f"The replay did not finish. {ended.outcome.report or ''}".rstrip())
        return False
    expected, found = _without(expected | unrecorded, ignored), _without(found, ignored)
    if changed := outputs.differing_outputs(expected, found):
        say(f"These files differ: {abbreviate(changed, 20)}. If one only holds times or names, pass --ignore PATTERN.")
    else:
        say(f"Equal bits in each file that the script wrote: {abbreviate(expected)}")
    return not changed and not problems


class _Execution:
    """One run of the script. With a stage, it is a replay."""

    def __init__(
        self,
        folder: RunFolder,
        manifest: Manifest,
        experiment: Experiment,
        stage: Stage | None = None,
        recorded_environment: dict[str, str] | None = None,
    ) -> None:
        self._folder, self._manifest, self._experiment = folder, manifest, experiment
        self._project = project = Path(manifest.project)
        self.environment = rank_environment(experiment.config, recorded_environment)
        machine = provenance.collect(project, choose_device({"device": "auto"}), self.environment)
        start = Start(project, experiment.config["nproc"] or 1, self.environment, machine)
        self._record = AttemptRecord(folder, manifest, experiment, start)
        replay = Replay(rows="", stage=str(stage.root)) if stage else None
        self.job = replace(make_job(SCRIPT, folder, manifest, experiment, start), replay=replay)
        self._console = Console("plain", folder.logs / "launcher.log")
        # What the script's processes reported, by kind.
        self.noted: dict[str, set[str]] = {kind: set() for kind in ("read", "write", "switch", "version")}
        self._outcome: Outcome

    def run(self, lock: int) -> None:
        config = self._experiment.config
        self._console.say(f"Recording {self._manifest.name} in {self._folder.path}")
        # A replay can really write to its own folder alone.
        place = self._folder.path.absolute() if self.job.replay else None
        with tempfile.NamedTemporaryFile(prefix=".toolkit-notes-", dir=place) as notes:
            environment = self.environment | script_environment(config["seed"], config["nproc"], Path(notes.name))
            self._outcome = supervise(self.job, environment, self._experiment.secrets, self._console, lock=lock)
            for kind, text in map(json.loads, notes.read().splitlines()):
                self.noted[kind].add(text)

    def end(self, files: dict[str, Path], made: list[str], read: set[str]) -> Ended:
        folder = self._folder
        write_json(folder.outputs, {name: sha256_of(path) for name, path in sorted(files.items())})
        write_json(folder.script_notes, {"made": made, "versions": sorted(self.noted["version"])})
        named = [word.rpartition("=")[2] for word in self._manifest.argv]
        DataHashes(folder, self._experiment.config, self._project).record_reads(read, named, [])
        for setting in sorted(self.noted["switch"]):
            self._console.say(f"The script set {setting}, so it may not repeat on a GPU.")
            self._record.on_event(Change(f"the script set {setting}"))
        self._record.end(self._outcome)
        return Ended(folder, self._outcome)


def _without(hashes: dict[str, str], ignored: list[str]) -> dict[str, str]:
    return {name: digest for name, digest in hashes.items() if not any(fnmatch(name, each) for each in ignored)}


def _span(manifest: Manifest) -> tuple[float, float]:
    began, ended = (datetime.fromisoformat(each or now()) for each in (manifest.created, manifest.attempts[-1].ended))
    return began.timestamp(), ended.timestamp()


def _refuse_unguarded(made: list[str], project: Path, argv: list[str]) -> None:
    """Without the kernel's help, a path outside the project can be redirected only if the command names it."""
    named = named_by(argv, project)
    for path in map(Path, made):
        if path.is_absolute() and path.is_file() and not any(str(path).startswith(str(each)) for each in named):
            raise ToolkitError(
                f"The script writes {path}, outside its project, and here a replay would overwrite that. "
                "Move the file away first, or have the script take its output path as an argument."
            )
