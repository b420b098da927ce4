"""`reproduce --rebuild`: a virtual environment with a run's packages and its toolkit."""

import fcntl
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from toolkit.archive.pack import Say, needs_of
from toolkit.archive.requirements import OWN_NEEDS
from toolkit.config.paths import typed_path
from toolkit.errors import ToolkitError
from toolkit.record.files import sha256_of
from toolkit.record.folder import RunFolder
from toolkit.record.provenance.machine import package_name
from toolkit.record.provenance.schema import read_provenance

# Its presence says that the environment was made to the end, so it can be used again.
_COMPLETE = "complete"
# Compiling all of torch takes longer than installing it, and a run imports a small part.
_INSTALL = ("-m", "pip", "install", "--no-user", "--no-compile", "--no-input", "--quiet")


@dataclass(frozen=True)
class Environment:
    path: Path

    @property
    def python(self) -> str:
        return str(self.path / "bin" / "python")

    def variables(self) -> dict[str, str]:
        """As if it were activated, and without what would let another environment's packages in."""
        kept = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
        return kept | {
            "VIRTUAL_ENV": str(self.path),
            "PATH": os.pathsep.join([f"{self.path}/bin", *os.get_exec_path()]),
        }

    def create(self, interpreter: str) -> None:
        self._require(self._run(interpreter, "-m", "venv", "--clear", str(self.path)), "No environment could be made")
        # pip finds the user's other settings by itself.
        if (settings := Path(sys.prefix, "pip.conf")).is_file():
            shutil.copy(settings, self.path)

    def install(self, wanted: dict[str, str], say: Say) -> None:
        """Where a version cannot be had, the nearest takes its place."""
        if not self._pip(*(f"{name}=={version}" for name, version in wanted.items())).returncode:
            return
        say("pip cannot install all of them as recorded, so it takes them one by one.")
        # Those that a rerun cannot do without come first, so that an index which is down ends this soon.
        for name in sorted(wanted, key=lambda name: name not in OWN_NEEDS):
            public = wanted[name].partition("+")[0]
            for version in dict.fromkeys([f"=={wanted[name]}", f"=={public}", f"=={_minor(public)}.*", ""]):
                if not (done := self._pip("--no-deps", name + version)).returncode:
                    break
            if name in OWN_NEEDS:
                self._require(done, f"pip can install no version of {name}")
        self._add_dependencies(wanted)

    def retry_unmatched(self, wanted: dict[str, str]) -> None:
        """pip's settings may have changed since, or an index may be back."""
        found = self.packages()
        unmatched = [f"{name}=={version}" for name, version in wanted.items() if found.get(name) != version]
        if [each for each in unmatched if not self._pip("--no-deps", each).returncode]:
            self._add_dependencies(wanted)

    def add_toolkit(self, files: dict[str, Path]) -> None:
        (site,) = self.path.glob("lib/python*/site-packages")
        for name, path in files.items():
            (copy := site / "toolkit" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)

    def packages(self) -> dict[str, str]:
        listed = self._run(self.python, "-m", "pip", "list", "--format=json")
        self._require(listed, "The environment does not work")
        return {package_name(each["name"]): each["version"] for each in json.loads(listed.stdout)}

    def python_version(self) -> str:
        return self._run(self.python, "--version").stdout.split()[-1]

    def _add_dependencies(self, wanted: dict[str, str]) -> None:
        """Another build may depend on more. If the versions conflict, they may have done so in the run too."""
        self._pip(*(f"{name}=={version}" for name, version in self.packages().items() if name in wanted))

    def _pip(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return self._run(self.python, *_INSTALL, *arguments)

    def _run(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(command, env=self.variables(), capture_output=True, text=True, errors="replace")

    def _require(self, done: subprocess.CompletedProcess[str], failure: str) -> None:
        if done.returncode:
            said = "\n".join((done.stdout + done.stderr).strip().splitlines()[-6:])
            raise ToolkitError(
                f"{failure} in {self.path}:\n{said}\nCheck pip's settings and the network, or leave out --rebuild."
            )


def rebuild(folder: RunFolder, say: Say) -> Environment:
    """It is kept in the user's cache, since a first rerun often fails for want of the data."""
    requirements, code = needs_of(folder, say)
    wanted, python = requirements.packages, read_provenance(folder)["versions"]["python"]
    interpreter = _interpreter_for(python)
    key = json.dumps([interpreter, wanted, {name: sha256_of(path) for name, path in code.items()}], sort_keys=True)
    cache = typed_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").absolute() / "toolkit" / "environments"
    environment = Environment(cache / hashlib.sha256(key.encode()).hexdigest()[:12])
    cache.mkdir(parents=True, exist_ok=True)
    with environment.path.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (environment.path / _COMPLETE).exists():
            say(f"Using the environment in {environment.path}")
            environment.retry_unmatched(wanted)
        else:
            say(f"Installing {len(wanted)} packages in {environment.path}")
            environment.create(interpreter)
            environment.install(wanted, say)
            environment.add_toolkit(code)
            (environment.path / _COMPLETE).touch()
        unmatched = describe_unmatched(wanted, environment.packages())
    if (found := environment.python_version()) != python:
        unmatched.append(f"Python was {python}, and is {found}")
    unmatched += [f"{name} {each} came from a folder or a repository" for name, each in requirements.local.items()]
    for each in unmatched:
        say(f"Not matched: {each}.")
    if not unmatched:
        say(f"Python and all {len(wanted)} packages are as recorded.")
    return environment


def describe_unmatched(wanted: dict[str, str], found: dict[str, str]) -> list[str]:
    def describe(name: str, version: str) -> str:
        if name not in found:
            return f"{name} was {version}, and pip can install no version of it"
        is_other_build = version.partition("+")[0] == found[name].partition("+")[0]
        advice = ". To get that build, add its index to pip's settings" * is_other_build
        return f"{name} was {version}, and is {found[name]}{advice}"

    return [describe(name, version) for name, version in wanted.items() if found.get(name) != version]


def _interpreter_for(version: str) -> str:
    """One of the same minor version, if this machine has one that works."""
    other = _minor(version) != _minor(platform.python_version()) and shutil.which(f"python{_minor(version)}")
    works = other and subprocess.run([other, "-c", "import ensurepip"], capture_output=True).returncode == 0
    return other if other and works else os.path.realpath(sys.executable)


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])
