"""What the launcher tells its ranks."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from toolkit.config.keys import Config

TRAIN, EVAL, PREDICT = "train", "eval", "predict"
DEBUG_STEPS = 3


@dataclass(frozen=True)
class Job:
    """Paths are absolute, since the ranks work in `project`."""

    mode: str
    config: Config
    run_dir: str
    output_dir: str
    log_dir: str
    project: str
    # For each folder that the run imports its code from, the record's copy that stands in for it.
    source_copies: dict[str, str]
    device: str
    world_size: int
    # The checkpoint to restore.
    from_step: int | None = None
    debug: bool = False
    allow_changes: bool = False

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> "Job":
        return cls(**json.loads(path.read_text()))
