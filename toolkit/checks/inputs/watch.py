"""Watch what an experiment reads, keep the record of its inputs, and stop it if they change."""

# Paths are plain text here, since a million of them may pass.
# ruff: noqa: PTH100, PTH110, PTH111, PTH112, PTH120

import fcntl
import json
import os
import re
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit.checks.inputs.audit import ALL_EVENTS, UNWATCHED, audit_opens
from toolkit.checks.inputs.fallback import InotifyWatch
from toolkit.checks.inputs.ledger import HELD, InputLedger, LedgerUpdate, Line, held_files, stamp_at
from toolkit.checks.inputs.log import PROCESS, READ, OpenLog
from toolkit.checks.inputs.own_files import OwnFiles
from toolkit.checks.inputs.seccomp import report_opens
from toolkit.config.keys import data_root, flatten
from toolkit.config.secrets.credential_files import holds_a_credential
from toolkit.errors import ToolkitError
from toolkit.launcher.folder_watch import FolderWatch
from toolkit.record.folder import RunFolder
from toolkit.record.provenance.data import DataHashes, Notes
from toolkit.record.provenance.data_file import additions_of
from toolkit.record.provenance.journal import journal_of
from toolkit.record.provenance.places import EVERYTHING, Places, normal
from toolkit.record.provenance.source_files import TOOLKIT
from toolkit.system.linux import memory_file

if TYPE_CHECKING:
    from toolkit.core.context import Context

_RANKS_STORE = re.compile(r".*/toolkit-\w+/store")


class DataWatch:
    """Every rank watches itself and all that it starts. The first rank of each machine hashes, and rank 0 writes."""

    def __init__(self, context: "Context") -> None:
        self._context, job = context, context.job
        self._folder = RunFolder.pinned(FolderWatch.in_rank(job).anchor)
        self._declared: list[Path] = []
        self._processes = {os.getpid()}
        self._imported: set[str] = set()
        self._ledger: InputLedger | None = None
        self._own_files: OwnFiles | None = None
        self._is_set_up, self._read_up_to = True, 0
        self._said: set[str] = set()
        source = str(RunFolder(Path(job.run_dir)).source)
        self._copies = list({normal(source), os.path.realpath(source)})
        # Started before the watch, so that the record's own reading is neither slowed nor taken for the experiment's.
        self._unwatched = ThreadPoolExecutor(1, UNWATCHED)
        self._unwatched.submit(int).result()

        named = [os.path.expanduser(value) for value in flatten(job.config).values() if isinstance(value, str)]
        original = [os.path.dirname(job.replay.rows)] if job.replay else []
        restored = [job.checkpoint] if job.checkpoint else []
        places = Places.around(job.project, named, [str(TOOLKIT), job.run_dir, job.output_dir, *original, *restored])
        places.rules |= dict.fromkeys(self._copies, EVERYTHING)
        self.lines, self._loop_began = memory_file("toolkit-opens"), memory_file("toolkit-loop")
        fcntl.fcntl(self.lines, fcntl.F_SETFL, os.O_APPEND)
        journal = journal_of(self._folder, context.world.rank)
        appending = os.open(journal, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._journal = journal.name, appending
        self._log = OpenLog(places, os.path.realpath(job.project), self.lines, appending, self._loop_began)
        self._obstacle = "a debug run" if job.debug else report_opens(self._log)
        self._inotify = self._fall_back(named) if self._obstacle else None

    def declare(self, path: Path) -> None:
        self._declared.append(path)

    def record(self, is_last: bool = False) -> None:
        """All ranks call this together: at the loop's start, before each checkpoint, and at the experiment's end."""
        world, machine = self._context.world, socket.gethostname()
        if self._inotify:
            self._unwatched.submit(self._inotify.catch_up).result()
        journal = self._journal[0], os.fstat(self._journal[1]).st_size
        os.ftruncate(self._loop_began, os.fstat(self._loop_began).st_size + 1)
        lines, declared = self._unwatched.submit(self._collect).result(), self._declared
        everyone = world.gather("the record of inputs", (machine, lines, declared, self._obstacle, journal))
        self._declared, update = [], LedgerUpdate()
        if [each[0] for each in everyone].index(machine) == world.rank:
            lines = [line for each in everyone if each[0] == machine for line in each[1]]
            declared = [path for each in everyone for path in each[2]]
            sees_all = not any(each[3] for each in everyone)
            journals = dict(each[4] for each in everyone if each[0] == machine)
            update = self._unwatched.submit(self._enter, lines, declared, sees_all, journals).result()
        self._is_set_up = False
        if world.rank == 0:
            update.files = {}
        reports = world.gather("the hashes of inputs", update)
        changes = [change for each in reports for change in each.changes]
        if any(each.files for each in reports):
            mine = []
            if self._ledger and world.rank == 0:
                for each in reports:
                    mine += self._unwatched.submit(self._ledger.adopt, each.files).result()
            changes += world.gather("the inputs of other machines", mine)[0]
        self._report([notice for each in reports for notice in each.notices], changes)
        if self._ledger and world.rank == 0 and (self._ledger.is_unsaved or (is_last and additions_of(self._folder))):
            self._unwatched.submit(self._ledger.data.save, whole=is_last).result()
            self._ledger.is_unsaved = False

    def _fall_back(self, named: list[str]) -> InotifyWatch:
        job = self._context.job
        if not job.debug:
            self._context.notify(
                f"The kernel cannot report every file that is opened ({self._obstacle}). What native code or a child "
                "program reads is covered only in the project, the caches, and the folders that the config names."
            )
        paths = [os.path.abspath(text) for text in named if text.strip("/") and os.path.exists(text)]
        caches = [os.environ.get(name) for name in ("HF_HUB_CACHE", "HF_HOME", "TORCH_HOME", "XDG_CACHE_HOME")]
        roots = [path if os.path.isdir(path) else os.path.dirname(path) for path in paths]
        roots = [self._log.project, *roots, *filter(None, caches), os.path.expanduser("~/.cache")]
        root = data_root(job.config)
        watch = InotifyWatch(self._log, roots, root and os.path.abspath(root))
        audit_opens(self._log, ALL_EVENTS, normal)
        return watch

    def _collect(self) -> list[Line]:
        held = set()
        content = os.pread(self.lines, os.fstat(self.lines).st_size - self._read_up_to, self._read_up_to)
        content = content[: content.rfind(b"\n") + 1]
        self._read_up_to += len(content)
        lines: list[Line] = [each[:3] for each in json.loads(b"[" + content[:-1].replace(b"\n", b",") + b"]")]
        self._processes.update(process for kind, _, process in lines if kind == PROCESS)
        for process in list(self._processes):
            if process != os.getpid() and os.path.exists(f"/proc/self/task/{process}"):
                self._processes.remove(process)  # one of this rank's threads
            elif files := held_files(process):
                held |= files
            else:
                self._processes.remove(process)
        lines += [(HELD, path, stamp) for path in held if self._may_be_data(path) and (stamp := stamp_at(path))]
        lines = [line for line in lines if line[0] != PROCESS and not _RANKS_STORE.fullmatch(line[1])]
        return [line for line in lines if not holds_a_credential(line[1])]

    def _may_be_data(self, path: str) -> bool:
        return "/blobs/" in path or self._log.places.is_watched(path)  # a hub's files are links to its blobs

    def _enter(self, lines: list[Line], declared: list[Path], sees_all: bool, journals: dict[str, int]) -> LedgerUpdate:
        job = self._context.job
        if self._ledger is None:
            data = DataHashes(self._folder, job.config, Path(job.project))
            if job.checkpoint is None:  # all of the result comes from this attempt
                data.trees, data.files, data.notes = {}, {}, Notes(complete=True, code=[])
            data.notes.complete &= sees_all
            self._ledger = InputLedger(data, self._copies, sees_all)
            self._own_files = OwnFiles(data, sees_all) if self._context.world.rank == 0 else None
        if self._is_set_up or declared:
            self._ledger.data.record_whole(declared)
            self._ledger.is_unsaved = True
        # A module that runs from its copy is read in the project too, for tracebacks and the like.
        for base, copy in ((normal(base), normal(copy)) for base, copy in job.source_copies.items() if base != copy):
            ran = (path for kind, path, _ in lines if kind == READ and path.startswith(copy + "/"))
            self._imported.update(base + path.removeprefix(copy) for path in ran)
        searched = {os.path.abspath(each) for each in [*sys.path, *sys.path_importer_cache, tempfile.gettempdir()]}
        searched |= {self._log.project, os.path.expanduser("~"), os.path.dirname(normal(job.run_dir))}
        resumed = self._is_set_up and job.checkpoint is not None and not job.changed
        update = self._ledger.enter(lines, self._imported, searched, resumed and self._ledger.data.notes.complete)
        if self._own_files:
            changes, is_unsaved = self._own_files.enter(lines, journals, self._context.step is not None)
            update.changes += changes
            self._ledger.is_unsaved |= is_unsaved
        return update

    def _report(self, notices: list[str], changes: list[str]) -> None:
        context, job = self._context, self._context.job
        if job.replay or job.debug:  # whether a change matters is what a replay finds out
            return
        if changes and not (job.allow_changes and job.checkpoint):
            raise ToolkitError(
                f"The run's inputs are not those that it began with ({'; '.join(dict.fromkeys(changes))}). Undo that "
                f"and resume, or go on without the guarantee: toolkit resume --allow-changes {job.run_dir}"
            )
        for say, texts in ((context.notify, notices), (context.accept_change, changes)):
            for text in texts:
                if text not in self._said:
                    self._said.add(text)
                    say(text)
