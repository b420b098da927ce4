"""`toolkit run`: record and seed an unmodified script, and run it again to compare the files that it writes."""

import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from toolkit.actions.attempt import Ended, make_job
from toolkit.actions.attempt_record import AttemptRecord, Start
from toolkit.actions.replay import begin_copy
from toolkit.actions.resume import outside_changes, working_folder
from toolkit.config.compose import Experiment
from toolkit.config.guarantee import RECORDED
from toolkit.config.keys import identity
from toolkit.config.secrets import Secrets, reveal
from toolkit.config.validate import MOST_RANKS, NULL, whole
from toolkit.errors import ToolkitError, abbreviate
from toolkit.launcher.console import Console
from toolkit.launcher.job import SCRIPT
from toolkit.launcher.placement import choose_device, rank_environment
from toolkit.launcher.script import script_environment
from toolkit.launcher.supervisor import supervise
from toolkit.record import hardware, outputs, provenance
from toolkit.record.data import DataHashes
from toolkit.record.files import now, read_json, write_json
from toolkit.record.find import new_run_path
from toolkit.record.folder import FINISHED, Manifest, RunFolder
from toolkit.record.integrity import stored_problems
from toolkit.record.source import snapshot_of
from toolkit.record.source_files import Tree
from toolkit.record.stage import Stage, staged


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
        ended = _execute(folder, manifest, Experiment(name, config, hidden), lock, Stage(Path("/")), None, [])
    written = abbreviate(read_json(folder.outputs)) or "no file"
    print(f"The script wrote {written}. To test whether it repeats: toolkit verify {folder.path}")
    return ended


def replay_script(original: RunFolder, folder: RunFolder, ignored: list[str], say: Callable[[str], None]) -> bool:
    """Run the recorded script into `folder`, in a stand-in for its project, and compare what it writes."""
    manifest, config = original.read_manifest(), original.read_config()
    expected = read_json(original.outputs) if original.outputs.exists() else {}
    expected = {name: digest for name, digest in expected.items() if not any(fnmatch(name, each) for each in ignored)}
    if not expected or manifest.attempts[-1].status != FINISHED:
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
    originals = [project / name for name in notes["made"]]
    _refuse_unguarded(originals, project, manifest.argv)
    with staged(original, project, originals) as stage, folder.owned() as lock:
        machine = provenance.collect(None, choose_device({"device": "auto"}), {})
        for change in outside_changes(original, recorded, machine, DataHashes(original, config, stage.of(project))):
            say(f"Not as recorded: {change}")
        copy = begin_copy(original, folder)
        experiment = Experiment(manifest.name, config, Secrets.find({}))
        ended = _execute(folder, copy, experiment, lock, stage, recorded["environment"], originals)
        found, versions = read_json(folder.outputs), read_json(folder.script_notes)["versions"]
        for name in found:
            kept = folder.output / name.lstrip("/")
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(stage.of(project / name) if stage.of(project / name).exists() else project / name, kept)
    if versions != notes["versions"]:
        say(f"Not as recorded: the script had {', '.join(notes['versions'])}, and has {', '.join(versions)}")
    if ended.outcome.status != FINISHED:
        say(f"The replay did not finish. {ended.outcome.report or ''}".rstrip())
        return False
    found = {name: digest for name, digest in found.items() if not any(fnmatch(name, each) for each in ignored)}
    if changed := outputs.differing_outputs(expected, found):
        say(f"These files differ: {abbreviate(changed, 20)}. If one only holds times or names, pass --ignore PATTERN.")
    else:
        say(f"Equal bits in each file that the script wrote: {abbreviate(expected)}")
    return not changed and not problems


def _execute(
    folder: RunFolder,
    manifest: Manifest,
    experiment: Experiment,
    lock: int,
    stage: Stage,
    recorded_environment: dict[str, str] | None,
    originals: list[Path],
) -> Ended:
    config, project = experiment.config, Path(manifest.project)
    working = stage.of(project)
    environment = rank_environment(config, recorded_environment)
    machine = provenance.collect(project, choose_device({"device": "auto"}), environment)
    start = Start(working, config["nproc"] or 1, environment, machine)
    record = AttemptRecord(folder, manifest, experiment, start)
    argv = [_restage(word, stage, [project, *originals]) for word in manifest.argv]
    job = replace(make_job(SCRIPT, folder, manifest, experiment, start), argv=argv)
    console = Console("plain", folder.logs / "launcher.log")
    console.say(f"Recording {manifest.name} in {folder.path}")
    before = outputs.stamps(working)
    with tempfile.NamedTemporaryFile(prefix="toolkit-notes-") as notes:
        guard = [str(stage.root), str(folder.path.absolute())] if originals else None
        environment |= script_environment(config["seed"], config["nproc"], Path(notes.name), guard)
        outcome = supervise(job, environment, experiment.secrets, console, lock=lock)
        noted = [json.loads(line) for line in notes.read().splitlines()]
    kinds = ("read", "write", "switch", "version")
    read, written, switches, versions = ({text for each, text in noted if each == kind} for kind in kinds)
    changed = {path for path, stamp in outputs.stamps(working).items() if before.get(path) != stamp}
    changed |= {Path(path) for path in written if not Path(path).is_relative_to(folder.path.absolute())}
    hashes = outputs.hash_outputs(changed, working)
    write_json(
        folder.outputs, {name.removeprefix(str(stage.root).rstrip("/")): digest for name, digest in hashes.items()}
    )
    # What a replay must not find: the outputs, the project's logs, and the folders that the script made for them.
    around = {parent for name in hashes for parent in (working / name).parents}
    made = {path for path in changed if path.exists() and (working in path.parents or path in around)}
    made -= {path for path in made if path.is_dir() and path in before}
    names = {str(path.relative_to(working) if working in path.parents else path) for path in made} | set(hashes)
    write_json(folder.script_notes, {"made": sorted(names), "versions": sorted(versions)})
    DataHashes(folder, config, working).record_reads(
        read - set(map(str, changed)), [word.rpartition("=")[2] for word in argv], []
    )
    for setting in sorted(switches):
        console.say(f"The script set {setting}, so it may not repeat on a GPU.")
        record.on_event({"kind": "change", "text": f"the script set {setting}"})
    record.end(outcome)
    return Ended(folder, outcome)


def _refuse_unguarded(made: list[Path], project: Path, argv: list[str]) -> None:
    """A path outside the project can be redirected only if the command names it."""
    named = [Path(os.path.normpath(project / word.rpartition("=")[2])) for word in argv]
    for path in made:
        if path.is_file() and not any(map(path.is_relative_to, [project, *named])):
            raise ToolkitError(
                f"The script writes {path}, outside its project, and a replay would overwrite that. "
                "Move the file away first, or have the script take its output path as an argument."
            )


def _restage(word: str, stage: Stage, places: list[Path]) -> str:
    """An argument that leads into the project, or to an output, must lead to its stand-in."""
    option, equals, value = word.rpartition("=")
    path = Path(value)
    leads_there = path.is_relative_to(places[0]) or any(place.is_relative_to(path) for place in places[1:])
    is_program = os.access(value, os.X_OK) and path.is_file() and path.suffix not in (".py", ".sh")
    return f"{option}{equals}{stage.of(path)}" if path.is_absolute() and leads_there and not is_program else word
