"""Notice that the folder which a job writes into is no longer at the path that its ranks were given."""

import os
from pathlib import Path

from toolkit.protocol.job import TRAIN, Job
from toolkit.record.anchor import Anchor
from toolkit.record.folder import LOCK, describe_loss, take_hold

# Tells a rank which folder its launcher means, in case another has taken the path by the time that it looks.
IDENTITY = "TOOLKIT_FOLDER_IDENTITY"


class FolderWatch:
    """A training run's folder is known by its lock, and an evaluation's, which takes no lock, by itself."""

    def __init__(self, job: Job, lock: int | None = None, identity: str | None = None) -> None:
        self._training = job.mode == TRAIN
        self._folder = Path(job.run_dir if self._training else job.output_dir)
        path = self._folder / LOCK if self._training else self._folder
        is_locked = self._training and lock is not None
        self.anchor = Anchor(path, lock) if is_locked else take_hold(path, self._folder, identity)

    @classmethod
    def in_rank(cls, job: Job) -> "FolderWatch":
        return cls(job, identity=os.environ.get(IDENTITY))

    def loss(self) -> str | None:
        """What became of the folder, or None while it is in its place. This costs one stat."""
        if not self.anchor.has_left():
            return None
        return describe_loss(self._folder, self.anchor if self._training else None)
