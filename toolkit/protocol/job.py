"""What the launcher tells its ranks."""

import json
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from toolkit.config.keys import Config
from toolkit.config.toolkit_keys import ToolkitKeys, toolkit_keys
from toolkit.record.formats import Format

# Two of the modes of a job. The others are "eval" and "predict".
TRAIN, SCRIPT = "train", "script"
DEBUG_STEPS = 3
JOB_FILE = "job.json"
# Where a rank begins. A new interpreter can be handed only its name.
RANK_MODULE = "toolkit.rank"
# For the ranks' process groups. The launcher finds hangs, and knows when a long wait is in order.
COLLECTIVE_TIMEOUT = timedelta(days=20)


@dataclass(frozen=True)
class Replay:
    """Train again what a record holds, and stop at the first step that differs from `rows`, its metrics.jsonl."""

    rows: str
    # The root of the stand-in for the project.
    sandbox_base: str
    # Save and stop after this step.
    until_step: int | None = None
    # Write each operation of the set-up, and of step `until_step`, to the log folder.
    traced: bool = False
    # Show the experiment's own code a synthetic clock, which starts at this many seconds.
    clock_origin: float | None = None
    # Off to test a checkpoint of the first release, which lacks them.
    carries_variables: bool = True
    # For `resume --debug`: the step to stop at, or 0. Rows are compared up to `until_step`, and nothing ends the run.
    debug_step: int | None = None
    # Off under a tolerance, where other bits are expected.
    is_bitwise: bool = True


@dataclass(frozen=True)
class Store:
    """Where the ranks of a joined world meet."""

    host: str
    port: int
    prefix: str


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
    # The command line of the script that holds the experiment, with its secrets hidden.
    argv: list[str] = field(default_factory=list)
    checkpoint: str | None = None
    # The checkpoint that holds the weights of `init_from`.
    initial_weights: str | None = None
    debug: bool = False
    allow_changes: bool = False
    format_version: int = 1
    # The config or the source differs from what the restored checkpoint was made with.
    changed: bool = False
    # The config or the data differs from training's. Unlike `changed`, this is also set for an evaluation.
    has_other_inputs: bool = False
    # Its `steps` or `epochs` were raised, which does not count as a change.
    extended: bool = False
    # The checkpoint is another run's, at which this one branches off.
    branches: bool = False
    # When `max_minutes` are over, by the monotonic clock of rank 0's machine.
    deadline: float | None = None
    # How the machine of a portable run differs from the one that made the checkpoint.
    moved: list[str] = field(default_factory=list)
    # Of a run that lives in an object store; and whether `run_dir` is this machine's own, and not rank 0's.
    url: str | None = None
    has_own_folder: bool = False
    replay: Replay | None = None
    store: Store | None = None

    @property
    def format(self) -> Format:
        return Format(self.format_version)

    @property
    def keeps_terminal(self) -> bool:
        """Whether it is one process, in which a debugger works."""
        return self.debug or self.is_debug_session

    @property
    def loads_in_the_rank(self) -> bool:
        """Neither a debugger nor a trace can follow a loader's workers."""
        return self.keeps_terminal or (self.replay is not None and self.replay.traced)

    @property
    def is_debug_session(self) -> bool:
        return self.replay is not None and self.replay.debug_step is not None

    @cached_property
    def keys(self) -> ToolkitKeys:
        return toolkit_keys(self.config, self.format_version)

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> "Job":
        return cls.from_json(json.loads(path.read_text()))

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Job":
        nested: dict[str, Any] = {
            name: content[name] and kind(**content[name]) for name, kind in (("replay", Replay), ("store", Store))
        }
        return cls(**content | nested)
