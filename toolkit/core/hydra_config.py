"""Give the experiment what `@hydra.main` would: `HydraConfig.get()`, `${hydra:...}` and `${now:...}`."""

from dataclasses import replace
from datetime import datetime
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import OmegaConf

from toolkit.config.hydra_job import HYDRA_JOB_FILE, HydraJob
from toolkit.config.secrets.hiding import escape
from toolkit.protocol.job import Job
from toolkit.record.files import read_json
from toolkit.record.folder import RunFolder


def set_hydra_config(job: Job) -> None:
    """The folders are this attempt's. The time and the overrides are those of the run's first start."""
    path = RunFolder(Path(job.run_dir)).cfgs / HYDRA_JOB_FILE
    facts = HydraJob(**read_json(path)) if path.exists() else HydraJob()
    facts = replace(
        facts, overrides=list(map(escape, facts.overrides)), override_dirname=escape(facts.override_dirname)
    )
    section = facts.section(escape(job.project), escape(job.output_dir)) | {"mode": RunMode.RUN}
    HydraConfig.instance().cfg = OmegaConf.create({"hydra": section}, flags={"readonly": True, "struct": True})  # type: ignore[assignment]
    setup_globals()
    OmegaConf.register_new_resolver("now", datetime.fromisoformat(facts.started).strftime, replace=True)
