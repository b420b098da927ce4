"""Run a job to its end: keep the ranks' logs, pass on stop signals, and end all ranks when one fails."""

import math
import signal
import sys
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from toolkit.config.secrets.hiding import Secrets
from toolkit.launcher.cluster.heartbeat import Heartbeat
from toolkit.launcher.console import Console, LogFolder
from toolkit.launcher.folder_watch import IDENTITY, FolderWatch
from toolkit.launcher.processes import EVENTS, STDOUT, RankProcesses
from toolkit.launcher.stopping import Requests, stop_requests
from toolkit.protocol.events import (
    EXIT_INTERRUPTED,
    STACK_SIGNAL,
    STOP_SIGNALS,
    Breakpoint,
    Event,
    Exit,
    Failure,
    Listener,
    Notice,
    Patience,
    Progress,
    decode,
)
from toolkit.protocol.job import SCRIPT, Job
from toolkit.record.folder import FAILED, FINISHED, INTERRUPTED, RunFolder
from toolkit.record.performance import Performance
from toolkit.record.provenance.originals import with_typed_secrets
from toolkit.record.silence import Silence

_START_SECONDS = 600
FIRST_SILENCE_SECONDS = 60.0


@dataclass(frozen=True)
class Outcome:
    status: str
    # One line for the record, and all that the user should see.
    error: str | None = None
    report: str | None = None
    # The experiment was refused its input: running it again would end the same way.
    bad_input: bool = False
    # The ranks stopped together, after a checkpoint.
    saved: bool = False
    # When it went wrong, by the wall clock; 0 for a death without a word, which comes before all that it causes.
    time: float = 0.0
    exit_code: int = 0
    # Whatever became of the job, nothing else is to be started after it.
    stop_requested: bool = False

    @property
    def calls_for_a_restart(self) -> bool:
        return self.status == FAILED and not (self.bad_input or self.stop_requested)


def supervise(
    job: Job,
    environment: dict[str, str],
    secrets: Secrets,
    console: Console,
    on_event: Listener = lambda event: None,
    lock: int | None = None,
    heartbeat: Heartbeat | None = None,
) -> Outcome:
    """`on_event` sees every event. The ranks inherit `lock`, so that it is held for as long as any of them lives."""
    # A script knows nothing of its record and cannot be resumed, so it goes on, and the record follows the folder.
    watch = None if job.mode == SCRIPT else FolderWatch(job, lock)
    of_this_attempt = {IDENTITY: watch.anchor.identity} if watch else {}
    with tempfile.TemporaryDirectory(prefix="toolkit-") as scratch, stop_requests() as requests:
        processes = RankProcesses(
            job,
            environment | secrets.values,
            of_this_attempt,
            Path(scratch),
            lock,
            heartbeat.info if heartbeat else None,
        )
        try:
            hidden = with_typed_secrets(secrets, RunFolder(Path(job.run_dir)), Path(job.project))
            return _Supervisor(job, processes, hidden, console, on_event, heartbeat, watch).run(requests)
        finally:
            processes.close()
            console.close()


class _Supervisor:
    def __init__(
        self,
        job: Job,
        processes: RankProcesses,
        secrets: Secrets,
        console: Console,
        on_event: Listener,
        heartbeat: Heartbeat | None,
        watch: FolderWatch | None,
    ) -> None:
        self._job, self._processes, self._secrets = job, processes, secrets
        self._console, self._on_event, self._heartbeat = console, on_event, heartbeat
        self._watch, self._logs = watch, LogFolder(Path(job.log_dir))
        self._first_rank = heartbeat.info.rank if heartbeat else 0
        self._exits: dict[int, int] = {}
        self._errors: dict[int, Failure] = {}
        self._last_words: dict[int, deque[str]] = defaultdict(lambda: deque(maxlen=30))
        self._last_sign_of_life = time.monotonic()
        self._patience, self._silence = 0, Silence()
        self._last_event, self._notable_silence = time.monotonic(), FIRST_SILENCE_SECONDS
        self._started = False
        self._breakpoints: set[str] = set()

    def run(self, received: Requests) -> Outcome:
        def requests() -> list[int]:
            # In debug mode Ctrl-C belongs to the debugger.
            return [number for number in received() if not (self._job.keeps_terminal and number == signal.SIGINT)]

        verdict, forwarded = None, False
        while verdict is None and self._processes.exit_code() is None and not self._one_is_lost():
            self._read(0.05)
            self._mention_silence()
            if verdict := self._report_lost_folder():
                # No last step and no save: whatever the experiment still wrote by path would land in another folder.
                self._processes.kill()
            elif requests().count(signal.SIGINT) > 1:
                verdict = Outcome(INTERRUPTED)
            elif requests() and not forwarded:
                forwarded = True
                limit = self._heartbeat.info.stop_limit if self._heartbeat else ""
                self._console.say(f"Stopping after this step. Press Ctrl-C twice to stop at once. {limit}".rstrip())
                self._processes.signal(signal.SIGTERM)
            elif self._is_hung():
                verdict = self._report_hang()
            elif self._heartbeat and (trouble := self._heartbeat.trouble()):
                self._dump_stacks()
                verdict = None if self._exits or self._errors else Outcome(FAILED, trouble, trouble, time=math.inf)
                break
        parent_code = self._processes.exit_code()
        self._read_for(0.2, while_=self._processes.has_unread)
        self._processes.kill()
        # Bounded, since a process that left the group could hold a pipe open for ever.
        self._read_for(2, while_=self._processes.is_open)
        if parent_code is not None and (parent_code or self._job.keeps_terminal):
            self._exits.setdefault(self._first_rank, parent_code)
        outcome = self._report_lost_folder() or verdict or self._judge()
        if requests() and self._job.mode == SCRIPT and outcome.status == FINISHED:
            outcome = Outcome(INTERRUPTED)  # a script that saves and quits on a signal exits with 0
        return replace(
            outcome, stop_requested=outcome.stop_requested or bool(requests()) or outcome.status == INTERRUPTED
        )

    def _read_for(self, seconds: float, while_: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while while_() and time.monotonic() < deadline:
            self._read(0.05)

    def _read(self, seconds: float) -> None:
        for rank, kind, content in self._processes.read(seconds):
            if kind == EVENTS:
                for line in content.splitlines(keepends=True):
                    if line.endswith(b"\n"):
                        self._handle(rank, decode(line))
                continue
            text = self._secrets.hide(content.decode(errors="replace"))
            self._log(rank, text)
            self._last_words[rank].extend(text.splitlines())
            if rank == 0:
                self._console.echo(text, sys.stdout if kind == STDOUT else sys.stderr)

    def _handle(self, rank: int, event: Event) -> None:
        self._last_sign_of_life = self._last_event = time.monotonic()
        self._started = True
        match event:
            case Progress(row, total, notable, so_far):
                self._console.progress(row, total, notable, Performance(**so_far))
            case Notice(text, shown):
                (self._console.say if shown else self._console.log)(self._secrets.hide(text))
            case Breakpoint(line, command) if line not in self._breakpoints:
                self._breakpoints.add(line)
                passed = f"The ranks have no terminal, so the run goes past this breakpoint:{line}"
                self._console.say(self._secrets.hide(f"{passed}\nTo stop there, now or later: {command}"))
            case Patience(begins):
                self._patience += 1 if begins else -1
            case Failure():
                self._errors[rank] = event
            case Exit():
                self._exits[event.rank] = event.code
        self._on_event(event)

    def _log(self, rank: int, text: str) -> None:
        self._logs.append(f"rank{rank}.log", text)

    def _report_lost_folder(self) -> Outcome | None:
        loss = self._watch and self._watch.loss()
        return Outcome(FAILED, loss, loss, stop_requested=True) if loss else None

    def _one_is_lost(self) -> bool:
        return any(code not in (0, EXIT_INTERRUPTED) for code in self._exits.values())

    def _mention_silence(self) -> None:
        """Each notice needs a silence twice as long as the last, so that slow steps do not fill the log."""
        seconds = time.monotonic() - self._last_event
        if seconds < self._notable_silence or self._job.keeps_terminal or self._job.mode == SCRIPT:
            return
        self._notable_silence *= 2
        timeout = self._job.keys.timeout
        if not self._started:
            state = "The ranks are still importing torch or connecting to each other."
        elif self._patience:
            state = "The ranks are in run.main_first, hashing data or saving, which may take any time."
        else:
            state = f"The run fails once that reaches timeout={timeout}." if timeout else ""
        self._console.say(f"No rank has reported for {seconds:.0f} seconds. {state}".rstrip())

    def _is_hung(self) -> bool:
        if self._patience:
            self._last_sign_of_life = time.monotonic()
        last = self._last_sign_of_life
        if self._heartbeat:
            self._heartbeat.own_sign_of_life = last
            last = max(last, self._heartbeat.last_sign_of_life)
        timeout = None if self._job.keeps_terminal else self._job.keys.timeout
        # Until a rank has spoken, the time goes to importing torch, which a short timeout should not have to cover.
        return timeout is not None and self._silence.seconds(last) > (
            timeout if self._started else max(timeout, _START_SECONDS)
        )

    def _dump_stacks(self) -> None:
        self._processes.signal(STACK_SIGNAL)
        self._read_for(1, while_=self._processes.is_open)

    def _report_hang(self) -> Outcome:
        self._dump_stacks()
        error = (
            f"No rank made progress for timeout={self._job.keys.timeout} seconds. Each rank's stack is in "
            f"{self._job.log_dir}. If the work is only slow, raise timeout."
        )
        return Outcome(FAILED, error, error)

    def _judge(self) -> Outcome:
        # A rank that died without a word is the cause; the others' errors only say that it went away.
        lost = {rank: code for rank, code in self._exits.items() if code not in (0, EXIT_INTERRUPTED)}
        for rank, code in lost.items():
            if rank not in self._errors:
                return Outcome(INTERRUPTED) if -code in STOP_SIGNALS else self._report_death(rank, code)
        if self._errors:
            rank, event = min(self._errors.items(), key=lambda item: item[1].time)
            message, trace = self._secrets.hide(event.message), self._secrets.hide(event.traceback)
            self._log(rank, trace or message + "\n")
            report = f"Rank {rank} failed:\n{trace.rstrip()}" if trace else message
            return Outcome(FAILED, message, report, bad_input=not trace, time=event.time)
        return Outcome(INTERRUPTED, saved=True) if any(self._exits.values()) else Outcome(FINISHED)

    def _report_death(self, rank: int, code: int) -> Outcome:
        cause = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        hint = " The system may have run out of memory." if -code == signal.SIGKILL else ""
        error = f"Rank {rank} {cause}.{hint}"
        # Rank 0's output is on the screen already.
        last_words = list(self._last_words[rank]) if rank else []
        return Outcome(FAILED, error, "\n".join([error, *last_words]), exit_code=code if code > 0 else 0)
