"""`toolkit run`: record and seed an unmodified script."""

import os
import secrets
import shutil
from dataclasses import asdict
from pathlib import Path

from toolkit.attempts.attempt import Ended
from toolkit.config.compose import Experiment
from toolkit.config.guarantee import RECORDED
from toolkit.config.keys import identity
from toolkit.config.paths import Place
from toolkit.config.secrets.hiding import Secrets
from toolkit.config.toolkit_keys import MOST_RANKS, ScriptKeys
from toolkit.config.validate import NULL, whole
from toolkit.errors import ToolkitError, abbreviate
from toolkit.record.diff.written import NO_RESULT, own_folders
from toolkit.record.files import now, read_json
from toolkit.record.find import folder_for, known_as, new_run_path
from toolkit.record.folder import Manifest, RunFolder
from toolkit.record.provenance import hardware
from toolkit.record.provenance.source import snapshot_of
from toolkit.record.provenance.source_files import Tree
from toolkit.replay.sandbox.paths import named_by
from toolkit.script import earlier, outputs
from toolkit.script.execution import Execution, ScriptNotes


def record_script(
    command: list[str], seed: int, nproc: int | None, run_dir: Place | None, source_limit_mb: float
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
    config = asdict(ScriptKeys(argv, seed, nproc, int(stated) if stated.isdigit() else threads))
    snapshot = snapshot_of([Tree("project", project)], None, source_limit_mb, hidden)
    name = next((Path(word).stem for word in argv if word.endswith((".py", ".sh"))), Path(argv[0]).name)
    run_id = secrets.token_hex(4)
    folder = folder_for(run_dir or new_run_path(name, run_id))
    with folder.owned() as lock:
        if folder.holds_a_run():
            raise ToolkitError(
                f"{known_as(folder)} holds a run already, and a script cannot be resumed. Choose another --run-dir."
            )
        folder.make_subfolders()
        snapshot.store(folder)
        manifest = Manifest(run_id, name, now(), identity(config), RECORDED, str(project), argv=argv)
        execution = Execution(folder, manifest, Experiment(name, config, hidden))
        watch = outputs.Watch(project, named_by(argv, project))
        # Private until the copies have been searched for secrets, which a kill would prevent.
        (copies := earlier.copies_in(folder).absolute()).mkdir(0o700)
        began = copies.stat().st_ctime_ns
        execution.run(lock, copies)
        _count_untouched_as_read(execution.noted, began)
        ended = _end(execution, folder, watch, project, hidden)
    written = abbreviate(read_json(folder.outputs)) or "no file"
    print(f"The script wrote {written}. To test whether it repeats: toolkit verify {known_as(folder)}")
    return ended


def _count_untouched_as_read(noted: dict[str, set[str]], began: int) -> None:
    """A file may be opened for writing and only read. `began` is by the clock of the files."""
    untouched = {
        name
        for name in noted["write"] | noted["overwrite"]
        if os.path.realpath(name) in noted["overwrite"]
        if (path := Path(name)).is_file() and max(path.stat().st_ctime_ns, path.lstat().st_ctime_ns) < began
    }
    noted["read"] |= untouched
    noted["write"] -= untouched
    noted["overwrite"] -= untouched


def _end(execution: Execution, folder: RunFolder, watch: outputs.Watch, project: Path, hidden: Secrets) -> Ended:
    noted = execution.noted
    written = {path for path in map(Path, noted["write"]) if not path.is_relative_to(folder.path.absolute())}
    changed = watch.changed() | written
    files = outputs.name_outputs(changed, project)
    made = watch.made(changed, files)
    overwritten = earlier.accept_copies(folder, noted["overwrite"], project, hidden)
    # What native code or another program replaced, it may also have read unseen.
    unseen = (path for path in files.values() if watch.existed(path) and path not in written)
    places = {*map(Path, noted["overwrite"]), *(path.resolve() for path in unseen)}
    lost = {outputs.name_in(project, path) for path in places} - overwritten.keys()
    notes = ScriptNotes(
        made,
        overwritten=overwritten,
        lost=sorted(name for name in lost if not NO_RESULT.search(name)),
        beside=sorted(earlier.alike_beside(made, project)),
        folders=sorted(own_folders(made, project)),
    )
    return execution.end(files, notes, noted["read"] - set(map(str, changed)) - noted["overwrite"])
