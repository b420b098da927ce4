"""Where a replay runs: a layer that takes its writes, and the kernel's guard over all else."""

import hashlib
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolkit.protocol.job import Job
from toolkit.record.provenance.libraries import is_in_environment
from toolkit.replay.sandbox.confinement import OVERLAY
from toolkit.replay.sandbox.layer import fill_layer
from toolkit.replay.sandbox.paths import OWN_KEYS, KnownPaths, is_program
from toolkit.replay.sandbox.reach import as_path
from toolkit.replay.sandbox.root import SandboxRoot, Subject


class Sandbox:
    """The launches into one run folder share their files. No other launch sees them."""

    def __init__(self, sandbox_base: SandboxRoot, job: Job, environment: dict[str, str]) -> None:
        subject = Subject.of(sandbox_base)
        self._job, self._environment, self._project = job, environment, subject.project.resolve()
        self._paths = KnownPaths.of(job, environment, subject)
        self.method = subject.method
        # Its path starts as the base's does, by which `verify` knows a logged value that holds it.
        self.layer = SandboxRoot(
            Path(f"{sandbox_base.root}-{hashlib.sha256(os.fsencode(job.run_dir)).hexdigest()[:8]}", "fs")
        )
        if not self.layer.root.exists():
            fill_layer(self.layer, subject, self._paths)

    def job(self) -> Job:
        """With its paths as they must be in here."""
        job, project = self._job, str(self._inside(self._project))
        copies = {project: job.source_copies[job.project]} if job.project in job.source_copies else {}
        job = replace(job, project=project, source_copies=job.source_copies | copies)
        if self.method == OVERLAY:
            return job
        config = {key: value if key in OWN_KEYS else self._redirect(value) for key, value in job.config.items()}
        return replace(job, config=config, argv=list(map(self._redirect_argument, job.argv)))

    def environment(self) -> dict[str, str]:
        if self.method == OVERLAY:
            return self._environment | {"PWD": str(self._project)}
        # Short, since it will hold sockets, whose paths may have 107 bytes.
        (temporary := self.layer.root / "t").mkdir(exist_ok=True)
        given = {"HOME": str(Path.home())} | self._environment | {"PWD": str(self._project)}
        moved = {name: self._redirect(given[name]) for name in self._paths.variables if name in given}
        return given | {"TMPDIR": str(temporary)} | moved

    def moved_imports(self) -> dict[str, str]:
        """An editable install points at the real project, and its modules would write beside their own files."""
        own = (each for each in sys.path if Path(each).is_relative_to(self._project) and not is_in_environment(each))
        return {each: str(self._inside(Path(each))) for each in own if not Path(each).is_relative_to(sys.base_prefix)}

    def plan(self, scratch: Path) -> dict[str, Any]:
        """The arguments of `confinement.enter`."""
        own = {os.path.realpath(each) for each in (self._job.run_dir, self._job.output_dir, self._job.log_dir, scratch)}
        writable = sorted(filter(os.path.isdir, own))
        return {
            "method": self.method,
            "layer": str(self.layer.root),
            "project": str(self._project),
            "writable": writable,
        }

    def _inside(self, real: Path) -> Path:
        return real if self.method == OVERLAY else self.layer.of(real)

    def _redirect(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._redirect(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._redirect(each) for each in value]
        if isinstance(value, str) and value.startswith("/") and as_path(value, self._project):
            return f"{self.layer.root}{value}"
        return value

    def _redirect_argument(self, word: str) -> str:
        option, equals, value = ("", "", word) if word.startswith("/") else word.partition("=")
        # A program finds its libraries from the path that it was started by.
        return word if is_program(word) else f"{option}{equals}{self._redirect(value)}"
