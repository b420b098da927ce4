"""Keep the store up to date beside a run that trains: in threads, through outages, and to the end before the exit."""

import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from toolkit.errors import ToolkitError
from toolkit.record.files import now
from toolkit.record.folder import FINISHED, LOCK, LOSS, MANIFEST, FolderLost, RunFolder
from toolkit.record.values import spell_seconds
from toolkit.store.client import Client, StoreError
from toolkit.store.head import SECONDS_BETWEEN_BEATS, Lease
from toolkit.store.upload import Incomplete, Overtaken, Uploader

# Between checkpoints, the rows, logs and outputs are sent this often.
_SECONDS_BETWEEN_UPLOADS = 30
_SECONDS_BETWEEN_LOOKS = 0.2
_LONGEST_PAUSE = 5.0
# A store that is this far behind is worth a word.
SLOW_SECONDS = 20.0
# No spot machine gives a longer warning.
SECONDS_AFTER_A_STOP = 120.0
_TRY_AGAIN_LATER = 75


class NotUploaded(ToolkitError):
    exit_code = _TRY_AGAIN_LATER


class _LostAtTheEnd(FolderLost):
    exit_code = 1


class Writer:
    def __init__(self, client: Client, lease: Lease, folder: RunFolder) -> None:
        self._url, self._lease, self._folder, self._path = client.url, lease, folder, folder.path
        self.uploader = Uploader(client, lease, folder, self._say)
        self._ending, self._ended, self._closed = threading.Event(), threading.Event(), threading.Event()
        # Why the run is no longer ours, and why nothing more can be sent.
        self._loss: str | None = None
        self._failure: str | None = None
        # When the upload that is under way was first tried, what hinders it, and whether the user knows.
        self._behind_since: float | None = None
        self._cause: str | None = None
        self._has_warned = self._was_signalled = self.has_sent_all = False

    @contextmanager
    def holding_the_lease(self) -> Iterator[None]:
        _start(self._beat)
        try:
            yield
        finally:
            self._closed.set()
            if not (self._loss or self._behind_since):
                with suppress(StoreError, FolderLost):
                    self._lease.give_back()

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """Leaving the block waits until the store has all of the folder."""
        _start(self._upload_until_the_end)
        with _handling_fatal_stops(self._on_stop):
            try:
                yield
            finally:
                self._ending.set()
                was_lost = self._loss  # in which case the attempt has said so
                self._wait_for_the_end()
        if self._loss and not was_lost:
            raise _LostAtTheEnd(self._loss)
        if self._failure and not self._loss:
            raise self._not_uploaded(self._failure)
        if self._was_signalled:
            raise SystemExit(_TRY_AGAIN_LATER)

    def _on_stop(self, number: int, frame: object) -> None:
        """While no rank runs, as between two attempts."""
        self._was_signalled = True
        if not self._ending.is_set():
            raise SystemExit(_TRY_AGAIN_LATER)

    def _beat(self) -> None:
        while not self._closed.wait(SECONDS_BETWEEN_BEATS):
            try:
                self._lease.beat()
            except FolderLost as loss:
                self._stop_the_run(str(loss))
                return
            except ToolkitError as error:
                self._cause = error.cause if isinstance(error, StoreError) else str(error)
            if (since := self._behind_since) and time.monotonic() - since > SLOW_SECONDS:
                self._warn()

    def _upload_until_the_end(self) -> None:
        try:
            self._keep_up()
        except FolderLost as loss:  # of the lease, or of the local folder
            self._stop_the_run(str(loss))
        except Exception as error:
            self._failure = f"{type(error).__name__}: {error}"
            self._say(f"Nothing more can be uploaded to {self._url} ({self._failure}).")
        finally:
            self._ended.set()

    def _keep_up(self) -> None:
        sent, due, pause = None, 0.0, _SECONDS_BETWEEN_LOOKS
        while not self._closed.is_set():
            is_last, news = self._ending.is_set(), self._news()
            if is_last or news != sent or time.monotonic() > due:
                sent, self._behind_since = None, self._behind_since or time.monotonic()
                try:
                    is_whole = self.uploader.upload()
                except Overtaken:
                    continue
                except (StoreError, Incomplete, OSError) as error:
                    self._cause = _cause_of(error)
                    if is_last and not isinstance(error, StoreError):
                        self._failure = self._cause
                        return
                    self._warn()
                    time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
                    continue
                if not is_whole and is_last:
                    continue
                self._note_success()
                sent, due = news if is_whole else None, time.monotonic() + _SECONDS_BETWEEN_UPLOADS
                pause = _SECONDS_BETWEEN_LOOKS
                with suppress(StoreError):  # the next commit or the next writer deletes them
                    self.uploader.delete_unused(at_once=is_last)
                if is_last:
                    self.has_sent_all = True
                    return
            self._ending.wait(_SECONDS_BETWEEN_LOOKS)

    def _news(self) -> object:
        """Changes with each checkpoint, and with each start and end of an attempt."""
        with suppress(FileNotFoundError):
            return self._folder.part(MANIFEST).stat().st_mtime_ns, self._folder.checkpoints.newest_first()[:1]
        return ()

    def _wait_for_the_end(self) -> None:
        """Only Ctrl-C gives the upload up."""
        patience, uploader = self._patience(), self.uploader
        began, has_spoken = time.monotonic(), False
        try:
            while not (self._ended.wait(0.1) or self._loss):
                if not has_spoken and time.monotonic() - began > 2:
                    has_spoken = True
                    self._say(f"Uploading the rest to {self._url}. Ctrl-C gives that up.")
                most = min(patience, SECONDS_AFTER_A_STOP) if self._was_signalled else patience
                if time.monotonic() - max(began, uploader.last_progress) > most:
                    self._failure = f"{self._cause or 'the store does not answer'}, for {spell_seconds(most)}"
                    break
        except KeyboardInterrupt:
            self._failure = "Ctrl-C was pressed"
        if self.has_sent_all and has_spoken:
            self._say(f"{self._url} has all of the run.")

    def _patience(self) -> float:
        """A finished run may be worth more than its machine's time."""
        with suppress(ToolkitError):
            timeout = self._folder.read_keys().timeout or float("inf")
            is_finished = self._folder.read_manifest().attempts[-1].status == FINISHED
            return timeout if is_finished else min(timeout, SECONDS_AFTER_A_STOP)
        return SECONDS_AFTER_A_STOP

    def _not_uploaded(self, cause: str) -> NotUploaded:
        return NotUploaded(
            f"The upload to {self._url} is not complete ({cause}). {self._what_the_store_has()} The rest is in "
            f"{self._path}. To send it, run this in the same folder of this machine: "
            f"toolkit resume {shlex.quote(self._url)}"
        )

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._say(
                f"The upload to {self._url} is behind, since {self._cause or 'the store is slow'}. "
                f"{self._what_the_store_has()} The run goes on, and the upload catches up when it can."
            )

    def _note_success(self) -> None:
        """A store that is always slow gets one notice, and not one for each checkpoint."""
        seconds = time.monotonic() - (self._behind_since or 0)
        if self._has_warned and (self._cause or seconds < SLOW_SECONDS / 2):
            self._has_warned = False
            self._say(f"The upload to {self._url} has caught up. {self._what_the_store_has()}")
        self._behind_since = self._cause = None

    def _what_the_store_has(self) -> str:
        step = self.uploader.step
        return f"The store has {'no checkpoint yet' if step is None else f'the checkpoint of step {step}'}."

    def _stop_the_run(self, loss: str) -> None:
        """The launcher and the ranks stop once the lock's file has left its place."""
        self._loss = self._loss or loss
        with suppress(FolderLost, OSError):
            self._folder.part(LOSS).write_text(loss, encoding="utf-8")
        with suppress(FolderLost, OSError):
            self._folder.part(LOCK).unlink()

    def _say(self, text: str) -> None:
        from tqdm import tqdm

        with suppress(OSError):
            tqdm.write(text, sys.stderr)
        with suppress(OSError, FolderLost), (self._folder.logs / "launcher.log").open("a", encoding="utf-8") as log:
            log.write(f"{now()} {text}\n")


def _cause_of(error: Exception) -> str:
    if isinstance(error, Incomplete):
        return f"the local folder has lost {error}"
    return error.cause if isinstance(error, StoreError) else f"the local folder cannot be read: {error}"


def _start(work: Callable[[], None]) -> None:
    def run() -> None:
        # A signal that came to this thread would not wake the main one.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        work()

    threading.Thread(target=run, daemon=True).start()


@contextmanager
def _handling_fatal_stops(handler: Callable[[int, object], None]) -> Iterator[None]:
    """In any other thread than the main one, the launch is listening for them already."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [each for each in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP) if is_main]
    fatal = [each for each in numbers if signal.getsignal(each) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, handler)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
