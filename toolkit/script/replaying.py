"""Run a recorded script again in a sandbox, and compare the files that it writes."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from toolkit.attempts.recorded import changes_to_machine, working_folder
from toolkit.config.compose import Experiment
from toolkit.config.secrets.hiding import Secrets, reveal
from toolkit.config.toolkit_keys import ToolkitKeys
from toolkit.errors import ToolkitError, abbreviate
from toolkit.launcher.placement import choose_device
from toolkit.record.diff.written import Written, compare_written, own_folders, span_of
from toolkit.record.files import read_json
from toolkit.record.findings import DAMAGED, DATA, DIFFERENT, EQUAL, FAILED, MACHINE, REPRODUCE, SOURCE, VERIFY, Finding
from toolkit.record.folder import FINISHED, RunFolder
from toolkit.record.integrity import stored_problems
from toolkit.record.provenance import machine as provenance
from toolkit.record.provenance.data import DataHashes
from toolkit.record.provenance.originals import original as as_written
from toolkit.record.provenance.schema import read_provenance
from toolkit.replay.account import describe_source, edited_files, keep_finding
from toolkit.replay.replayer import Request, begin_copy
from toolkit.replay.sandbox.root import sandbox_base_of
from toolkit.replay.sandbox.sandbox import Sandbox
from toolkit.script import earlier, outputs
from toolkit.script.execution import Execution, ScriptNotes


def replay_script(
    original: RunFolder, folder: RunFolder, request: Request, say: Callable[[str], None], keeps_files: bool
) -> str:
    """The replay's record goes into `folder`, and with `keeps_files` so do the files that it writes.

    Returns the outcome. For edited source that is FAILED if the data or the machine may be the cause.
    """
    manifest, expected, ignored = original.read_manifest(), Written.of(original), request.ignore
    if not compare_written(expected, expected, ignored).equal or manifest.attempts[-1].status != FINISHED:
        raise ToolkitError(
            f"The script of {original.path} did not finish, or wrote no file to compare. Have it save its result."
        )
    for word in manifest.argv:
        reveal(os.fsencode(word))  # refuses now if a secret's variable is not set
    problems = stored_problems(original)
    for problem in problems:
        say(f"Damaged: {problem}")
    notes = ScriptNotes(**read_json(original.script_notes))
    unrecorded, changed = _run_again(original, notes, folder, request, say, keeps_files)
    is_equal = unrecorded is not None and _compare(Written.of(original, unrecorded), Written.of(folder), ignored, say)
    if notes.lost and not is_equal:
        say(
            f"The script replaced {abbreviate(notes.lost)}, and the record has no copy of what was there. If the "
            "script read that first, its input is gone, and this run cannot be repeated."
        )
    outcome = DAMAGED if problems else EQUAL if is_equal else FAILED if unrecorded is None else DIFFERENT
    command, attempts = REPRODUCE if keeps_files else VERIFY, manifest.attempts
    keep_finding(original, Finding(command, outcome, len(attempts), attempts[-1].nproc, not_as_recorded=changed), say)
    if request.edited_source and outcome == DIFFERENT and changed != [SOURCE]:
        say("More than the source is not as recorded, so the edits cannot be tested here.")
        return FAILED
    return outcome


def _run_again(
    original: RunFolder,
    notes: ScriptNotes,
    folder: RunFolder,
    request: Request,
    say: Callable[[str], None],
    keeps_files: bool,
) -> tuple[dict[str, str] | None, list[str]]:
    """The hashes of the original's files that its record turns out to lack, and what was not as recorded.

    The hashes are None if the replay did not finish.
    """
    manifest, config = original.read_manifest(), original.read_config()
    project, recorded = working_folder(manifest), read_provenance(original)
    copies = earlier.sound_copies(original, notes.overwritten, project)
    later = set() if notes.beside is None else earlier.alike_beside(notes.made, project) - {*notes.beside}
    # Format 1 lists the temporary folder too, if the script opened a nameless file there.
    absent = [project / name for name in (*notes.made, *later) if name != tempfile.gettempdir()]
    options = {"edited_source": request.edited_source, "unprotected": request.unprotected}
    with sandbox_base_of(original, project, absent, copies, **options) as sandbox_base, folder.owned() as lock:
        say(describe_source(original, project, request.edited_source))
        machine = provenance.collect(None, choose_device(ToolkitKeys(device="auto")), {})
        changes = {
            MACHINE: changes_to_machine(original, recorded, machine),
            DATA: DataHashes(original, config, sandbox_base.of(project)).changes(),
            SOURCE: [] if request.edited_source else list(_unrestored_files(original, project)),
        }
        for change in (*changes[MACHINE], *changes[DATA], *changes[SOURCE]):
            say(f"Not as recorded: {change}")
        experiment = Experiment(manifest.name, config, Secrets.find({}))
        execution = Execution(folder, begin_copy(original, folder), experiment, sandbox_base, recorded["environment"])
        sandbox = Sandbox(sandbox_base, execution.job, execution.environment)
        layer, before = sandbox.layer, outputs.layer_stamps(sandbox.layer)
        execution.run(lock)
        written = [path for path, stamp in outputs.layer_stamps(layer).items() if before.get(path) != stamp]
        expected = read_json(original.outputs)
        files, unrecorded = outputs.name_replayed(written, layer, project, expected, span_of(manifest))
        read = {str(layer.real(Path(path))) for path in execution.noted["read"]}
        read -= set(map(str, [*absent, *copies, *map(layer.real, written)]))
        names = (outputs.name_in(project.resolve(), layer.real(path)) for path in written)
        folders = sorted(own_folders([*files, *(name for name in names if not name.startswith("/"))], project))
        ended = execution.end(files, replace(notes, folders=folders), read, str(layer.root))
        for name, path in files.items() if keeps_files else []:
            (kept := folder.output / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, kept)
        if keeps_files and copies:
            shutil.copytree(earlier.copies_in(original), earlier.copies_in(folder))
    if (versions := sorted(execution.noted["version"])) != notes.versions:
        changes[MACHINE].append(f"the script had {', '.join(notes.versions)}, and has {', '.join(versions)}")
        say(f"Not as recorded: {changes[MACHINE][-1]}")
    changed = [kind for kind in changes if changes[kind]] + [SOURCE] * request.edited_source
    if ended.outcome.status != FINISHED:
        say(f"The replay did not finish. {ended.outcome.report or ''}".rstrip())
        return None, changed
    return unrecorded, changed


def _unrestored_files(original: RunFolder, project: Path) -> Iterator[str]:
    """The sandbox has the edited working file where the record's copy lacks a secret."""
    for name, working in edited_files(original, project).items():
        try:
            as_written(original, name, working)
        except ToolkitError as error:
            yield f"the edited file takes the place of the recorded one. {error}"
        except FileNotFoundError:  # the record is damaged, which has been said
            continue


def _compare(expected: Written, found: Written, ignored: list[str], say: Callable[[str], None]) -> bool:
    comparison = compare_written(expected, found, ignored)
    if changed := comparison.unequal:
        say(f"These files differ: {abbreviate(changed, 20)}. If one only holds times or names, pass --ignore PATTERN.")
    else:
        what = "results" if comparison.passed_over else "bits"
        say(f"Equal {what} in each file that the script wrote: {abbreviate(comparison.equal)}")
    for remark in comparison.remarks():
        say(remark)
    return not changed
