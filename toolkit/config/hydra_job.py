"""What Hydra would tell a job about itself. It is kept beside the run's config, and does not define the experiment."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from toolkit.config.keys import Config
from toolkit.config.secrets.hiding import Secrets

# In the run's cfgs/.
HYDRA_JOB_FILE = "hydra-job.json"


@dataclass(frozen=True)
class HydraJob:
    name: str = ""
    config_name: str | None = None
    overrides: list[str] = field(default_factory=list)
    override_dirname: str = ""
    choices: dict[str, Any] = field(default_factory=dict)
    started: str = field(default_factory=lambda: datetime.now().astimezone().isoformat())
    # Its place in a sweep, from 0.
    num: int = 0

    def without(self, secrets: Secrets) -> "HydraJob":
        """With marks in place of these secrets, and of those among the overrides."""
        secrets = secrets.with_command(self.overrides)
        dirname, overrides = secrets.hide(self.override_dirname), list(map(secrets.hide_in_argument, self.overrides))
        for typed, hidden in zip(self.overrides, overrides, strict=True):  # short secrets are known only by their place
            dirname = dirname.replace(typed.partition("=")[2], hidden.partition("=")[2])
        return replace(self, name=secrets.hide(self.name), overrides=overrides, override_dirname=dirname)

    def section(self, cwd: str, output_dir: str) -> Config:
        """In the shape of `HydraConfig.get()`."""
        job = {"name": self.name, "config_name": self.config_name, "override_dirname": self.override_dirname}
        return {
            "mode": "RUN",
            "run": {"dir": output_dir},
            "sweep": {"dir": output_dir, "subdir": "."},
            "launcher": {"_target_": "hydra._internal.core_plugins.basic_launcher.BasicLauncher"},
            "sweeper": {"_target_": "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"},
            "output_subdir": None,
            "verbose": False,
            "overrides": {"hydra": [], "task": self.overrides},
            "job": job | {"chdir": False, "id": str(self.num), "num": self.num},
            "runtime": {"cwd": cwd, "output_dir": output_dir, "choices": self.choices},
        }
