"""One tracker's process: `python -m toolkit.trackers.worker TRACKER MODE RUN LOCK_IDENTITY LIFELINE`.

It follows the run until its standard input closes, and then sends the rest.
"""

import os
import re
import select
import signal
import sys
import traceback
from pathlib import Path

from toolkit.launcher.parent import die_with_launcher
from toolkit.protocol.events import STOP_SIGNALS
from toolkit.record.folder import INTERRUPTED, LOCK, RUNNING, RunFolder, take_hold
from toolkit.record.values import shorten
from toolkit.trackers.feed import Feed
from toolkit.trackers.protocol import ALIVE, FAILURE, WANDB, Tracker, tell

_SECONDS_BETWEEN_LOOKS = 0.5
_LONGEST_REASON = 300


def follow(name: str, mode: str, folder: RunFolder) -> None:
    tracker: Tracker
    if name == WANDB:
        from toolkit.trackers.wandb_run import WandbRun

        tracker, ledger = WandbRun(folder, mode), folder.path / "wandb" / "pictures.json"
    else:
        from toolkit.trackers.tensorboard import EventFiles

        tracker, ledger = EventFiles(folder), folder.summaries / "pictures.json"
    tell(ALIVE)
    feed = Feed(folder, tracker, ledger)
    while not select.select([sys.stdin], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
        feed.advance(ended=False)
    feed.advance(ended=True)
    status = folder.read_manifest().attempts[-1].status
    tracker.close(INTERRUPTED if status == RUNNING else status)


def main(name: str, mode: str, run: str, lock_identity: str, lifeline: str) -> int:
    die_with_launcher(int(lifeline), -os.getpid())
    for number in STOP_SIGNALS:  # a scheduler signals every process of a job, and the launcher ends this one
        signal.signal(number, lambda number, frame: None)
    # tensorboardX imports torch if it can, which would take ten times as long as all else here.
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        follow(name, mode, RunFolder.pinned(take_hold(Path(run, LOCK), Path(run), lock_identity)))
    except Exception as error:
        traceback.print_exc()
        reason = re.sub(r"/proc/self/fd/\d+/", "", str(error))  # the way to the pinned folder means nothing to a user
        tell(FAILURE, shorten(reason, _LONGEST_REASON) or type(error).__name__)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
