"""`run.config`: give it to the set-up, and record the values that the set-up fills in for `???`."""

import json
from pathlib import Path
from typing import cast

from omegaconf import DictConfig, OmegaConf

from toolkit.config.keys import Config, differences
from toolkit.config.missing import filled_in, has_missing
from toolkit.config.secrets.hiding import Secrets
from toolkit.config.structured import as_hydra_gives
from toolkit.core.context import Context
from toolkit.protocol.job import TRAIN
from toolkit.record.files import read_json, write_json
from toolkit.record.folder import FILLED_IN_FILE, RunFolder


class RunConfig:
    """Made once the entry's module is imported, since that may define the config's classes."""

    def __init__(self, context: Context) -> None:
        self._context, self._job = context, context.job
        self.values: DictConfig = as_hydra_gives(self._job.config, context.notify)
        self._given = cast(Config, OmegaConf.to_container(self.values))
        self._is_open = has_missing(self._given)
        OmegaConf.set_struct(self.values, True)
        OmegaConf.set_readonly(self.values, not self._is_open)

    def close(self) -> None:
        """At the end of the set-up. A resume would lose what a step changed."""
        filled = filled_in(self.values, self._given)
        OmegaConf.set_readonly(self.values, True)
        if self._is_open and self._context.world.rank == 0:
            self._record(self._storable(filled))
        self._is_open = False

    def _record(self, filled: Config) -> None:
        job, path = self._job, RunFolder(Path(self._job.run_dir)).cfgs / FILLED_IN_FILE
        if path.exists() and (job.checkpoint or job.replay):
            # One level down, since a key of the experiment's may be named like one that cannot change a result.
            for key, values in differences({"": read_json(path)}, {"": filled}).items():
                if {} not in values:
                    old, new = ("nothing" if each is None else json.dumps(each, ensure_ascii=False) for each in values)
                    self._note_change(f"{key[1:]}, which the set-up fills in: was {old}, is {new}")
        if job.mode == TRAIN:
            write_json(path, filled)

    def _note_change(self, change: str) -> None:
        if self._job.mode != TRAIN or self._job.replay or (self._job.branches and self._job.changed):
            self._context.notify(f"Not as in training: {change}")
        else:
            self._context.accept_change(change)

    def _storable(self, filled: Config) -> Config:
        """Without secrets, and without the folders that differ once the run has been moved."""
        job, text = self._job, json.dumps(filled, default=repr)
        for name, folder in {"output_dir": job.output_dir, "run_dir": job.run_dir, "cwd": job.project}.items():
            spelt = json.dumps(folder)[:-1]
            text = text.replace(f'{spelt}"', f'"<{name}>"').replace(f"{spelt}/", f'"<{name}>/')
        filled = json.loads(text)
        secrets = Secrets(Secrets.named_by(job.config).values | Secrets.find(filled).values)
        hidden: Config = secrets.hide_in_config(filled, "${derived}")  # any part of a value may be a secret
        return hidden
