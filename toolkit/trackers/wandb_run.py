"""The W&B run that mirrors one of ours, under the same id through every resume."""

import os
import re
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import wandb

from toolkit.config.toolkit_keys import toolkit_keys
from toolkit.record.anchor import Anchor
from toolkit.record.folder import FAILED, FolderLost, RunFolder
from toolkit.record.metrics import Row
from toolkit.record.summary import Summary
from toolkit.record.values import with_numbers
from toolkit.trackers.protocol import NOTICE, Picture, tell
from toolkit.trackers.wandb_log import mend_and_read_end

# These would tie the mirror to another run or another process's client.
_NOT_OURS = ("SERVICE", "RUN_ID", "RESUME", "RESUME_FROM", "FORK_FROM", "SWEEP_ID", "SWEEP_PARAM_PATH", "CONFIG_PATHS")
# W&B gets what we send it and nothing that it would gather itself, where a secret could lie.
_SETTINGS: dict[str, Any] = {
    "console": "off",
    # What the client prints goes to the log. While it finishes, that is its only public sign of progress.
    "silent": False,
    "quiet": True,
    "symlink": False,
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "sagemaker_disable": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    "x_transaction_log_flush_interval": 0.5,
}
_LONGEST_FILE_NAME = 50  # W&B names a file after the key, and a character may take four bytes


class WandbRun:
    def __init__(self, folder: RunFolder, mode: str) -> None:
        self._folder, self._online = folder, mode == "online"
        manifest, config = folder.read_manifest(), folder.read_config()
        # W&B's own processes write by path, so they need a real one, and must get nothing once it is stale.
        home = folder.part("wandb").resolve()
        home.mkdir(exist_ok=True)  # left to itself, W&B would fall back on a temporary folder
        self._home = Anchor(home)
        _isolate(mode, home)
        self.held = None if self._online else _held_offline(home, manifest.id)
        keys = toolkit_keys(config, manifest.format_version)
        fallback = os.environ.get("WANDB_PROJECT") or re.sub(r"[/\\#?%:,]", "_", Path(manifest.project).name)[:128]
        self._run = wandb.init(
            id=manifest.id,
            name=manifest.name,
            project=keys.wandb.project or fallback or None,
            entity=keys.wandb.entity,
            tags=keys.all_tags,
            config=config,
            allow_val_change=True,
            dir=home.parent,
            resume="allow" if self._online or self.held else None,
            settings=wandb.Settings(**_SETTINGS),
        )
        # A link to a temporary file, which would make some tools fail to copy the run.
        Path(self._run.dir).with_name("logs").joinpath("debug-core.log").unlink(missing_ok=True)
        self._next_index = self.held["_step"] + 1 if self.held else 0
        if self._online:
            self._next_index = self._run.step
            # A resumed run starts with the server's summary, which has the last value of each key.
            summary = dict(self._run.summary)
            self.held = summary if "step" in summary else None
            tell(NOTICE, f"W&B: {self._run.url}")
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")

    def keeps(self, row: Row) -> Row:
        return {_key(name): value for name, value in with_numbers(row).items() if name != "step"}

    def send(self, step: int, values: Row, pictures: list[Picture]) -> None:
        self._check_home()
        # W&B's own index is our step, so that offline parts do not collide when they are uploaded. It can only
        # rise, so it runs ahead once a step had to be sent again; the charts go by `step`.
        index = max(step, self._next_index)
        with ExitStack() as files:
            images = {_picture_key(picture): _image(picture, files) for picture in pictures}
            self._run.log({"step": step, **values, **images}, step=index, commit=True)
        self._next_index = index + 1

    def flush(self) -> None:
        """The client does, on its own clock."""

    def close(self, status: str) -> None:
        self._check_home()
        summary = Summary.read(self._folder)
        facts = {"status": status, "digest": summary.digest, "guarantee": summary.guarantee}
        self._run.summary.update({f"toolkit/{key}": value for key, value in facts.items()})
        self._run.finish(exit_code=int(status == FAILED))

    def _check_home(self) -> None:
        if self._home.has_left():
            raise FolderLost(f"{self._home.origin} was moved or deleted.")


def _isolate(mode: str, home: Path) -> None:
    for name in _NOT_OURS:
        os.environ.pop(f"WANDB_{name}", None)
    os.environ.update(WANDB_MODE=mode, WANDB_DIR=str(home.parent))
    os.environ.update(WANDB_CACHE_DIR=tempfile.gettempdir(), WANDB_DATA_DIR=tempfile.gettempdir())
    # The client would add the project's config-defaults.yaml to the config.
    os.chdir(home)


def _held_offline(home: Path, run_id: str) -> Row | None:
    """The newest row in the run's earlier offline parts, with all that was sent for its step."""
    ends = [row for path in home.glob(f"offline-run-*/run-{run_id}.wandb") for row in mend_and_read_end(path)[-2:]]
    held: Row | None = None
    for row in sorted(ends, key=lambda row: row["_step"]):
        held = held | row if held and held["step"] == row["step"] else row
    return held


def _key(name: str) -> str:
    """Keys that start with an underscore are W&B's own."""
    name = name.encode(errors="replace").decode()
    return f"logged/{name}" if name.startswith("_") or not name else name


def _picture_key(picture: Picture) -> str:
    """The client makes a path of it, so no part may be too long or lead upwards."""
    name = re.sub(r"[\\\0]", "_", picture.name.encode(errors="replace").decode())
    parts = [part[-_LONGEST_FILE_NAME:] if part.strip(".") else "_" for part in name.split("/")]
    return "/".join([picture.folder, *parts])


def _image(picture: Picture, files: ExitStack) -> wandb.Image:
    """From a file, which the client copies as it is: given pixels, it would drop a GIF's frames."""
    with tempfile.NamedTemporaryFile(suffix=picture.suffix, delete=False) as file:
        file.write(picture.content)
    files.callback(os.unlink, file.name)
    return wandb.Image(file.name, caption=picture.name.encode(errors="replace").decode())
