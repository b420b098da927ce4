"""`toolkit.launch`: train from a user's own argparse or Hydra script, or from a notebook."""

import argparse
import dataclasses
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from enum import Enum
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from toolkit.commands.side_by_side import share_of, shares_for
from toolkit.commands.train import train
from toolkit.config.compose import Experiment, compose_mapping
from toolkit.config.entry_process import IMPORTING_ENTRY
from toolkit.config.hydra_job import HydraJob
from toolkit.config.keys import Config
from toolkit.config.limits import Budget
from toolkit.config.validate import whole
from toolkit.errors import ToolkitError
from toolkit.launcher.kernel import running_shell, shown_briefly
from toolkit.launcher.plain_text import plain
from toolkit.launcher.share import using
from toolkit.launcher.stopping import stoppable
from toolkit.notebook.experiment import is_from_a_notebook, notebook_experiment
from toolkit.protocol.events import EXIT_INTERRUPTED, IN_RANK
from toolkit.record.files import read_json
from toolkit.record.find import known_as
from toolkit.record.folder import FINISHED, INTERRUPTED

if TYPE_CHECKING:
    from toolkit.core.run import Run


# Hydra's resolvers are global, and so is the working folder.
_composing = threading.Lock()
_launches = 0
_callers_folder = Path()
# By the number of runs side by side, the places among them that are taken.
_taken: dict[int, set[int]] = defaultdict(set)
_place_freed = threading.Condition()


def launch(main: Callable[["Run"], Any], config: Any = None, *, jobs: int = 1) -> Any:
    """Run `main(run)` on ranks that this starts, or on those of torchrun or srun, and return rank 0's result.

    `config` is a dict, an argparse namespace, a dataclass or Hydra's config, and toolkit's keys in it take effect. The
    result comes back as JSON would give it, so tensors and tuples are lists. A failure raises `ToolkitError`. An
    interruption exits with 75, or in a notebook raises `KeyboardInterrupt`. Where `jobs` threads launch runs side by
    side, each run gets its share of the GPUs and cores.
    """
    if IN_RANK in os.environ or IMPORTING_ENTRY in os.environ:
        raise ToolkitError("Each rank imports your script. Put its toolkit.launch under: if __name__ == '__main__':")
    sys.excepthook = _without_our_tracebacks(sys.excepthook)
    try:
        return _launch(main, config, jobs)
    except ToolkitError as error:
        shown_briefly(error)
        raise


def _launch(main: Any, config: Any, jobs: int) -> Any:
    whole(1).check("jobs", jobs)
    with _in_the_project():
        with _composing:
            experiment = _experiment_of(main, config)
        argv = [] if experiment.cells else sys.argv
        secrets, given_class = experiment.secrets.with_command(argv), type(config).__name__
        with _one_share_of(jobs, experiment.config) if jobs > 1 else nullcontext():
            ended = train(dataclasses.replace(experiment, secrets=secrets, given_class=given_class), argv=argv)
        if ended.outcome.status == INTERRUPTED and running_shell():  # it stops the cell, and those that wait for it
            raise shown_briefly(KeyboardInterrupt(f"The run in {known_as(ended.folder)} has stopped."))
        if ended.outcome.status == INTERRUPTED:
            raise SystemExit(EXIT_INTERRUPTED)
        if ended.outcome.status != FINISHED:
            raise ToolkitError(ended.outcome.report or ended.outcome.error)
        return read_json(ended.folder.result) if ended.folder.result.exists() else None


def _experiment_of(main: Any, config: Any) -> Experiment:
    if (shell := running_shell()) and is_from_a_notebook(main, shell):
        return notebook_experiment(shell, main.__name__, _as_config(config))
    entry, name = _entry_of(main)
    return compose_mapping(name, _as_config(config), entry, _hydra_job(name))


@contextmanager
def _in_the_project() -> Iterator[None]:
    """Hydra may have moved into its output folder, which is neither the project nor where relative paths start."""
    global _launches, _callers_folder
    with _composing:
        if not _launches:
            _callers_folder = Path.cwd()
            os.chdir(HydraConfig.get().runtime.cwd if HydraConfig.initialized() else _callers_folder)
        _launches += 1
    try:
        yield
    finally:
        with _composing:
            _launches -= 1
            if not _launches:
                os.chdir(_callers_folder)


@contextmanager
def _one_share_of(jobs: int, config: Config) -> Iterator[None]:
    """With more threads than `jobs`, a launch waits for its turn."""
    shares = shares_for([config], jobs)
    with stoppable():
        with _place_freed:
            _place_freed.wait_for(lambda: len(_taken[jobs]) < jobs)
            _taken[jobs].add(place := min(set(range(jobs)) - _taken[jobs]))
        try:
            with using(share_of(config, shares[place])):
                yield
        finally:
            with _place_freed:
                _taken[jobs].remove(place)
                _place_freed.notify_all()


def _entry_of(main: Any) -> tuple[str, str]:
    """How a rank finds `main`, and a name for the run."""
    name, module = getattr(main, "__name__", ""), sys.modules.get(getattr(main, "__module__", ""))
    if module is None or getattr(module, name, None) is not main or not getattr(module, "__file__", None):
        raise ToolkitError(
            f"toolkit.launch got {main!r}, but each rank must be able to import it. Pass a function that is "
            "defined at the top level of a .py file or of a notebook's cell, and give it its settings through the "
            "config."
        )
    if module.__spec__ is not None:
        return f"{module.__spec__.name}.{name}", module.__spec__.name.rpartition(".")[2]
    script = Path(str(module.__file__)).absolute()
    return f"{script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script}:{name}", script.stem


def _as_config(config: Any) -> DictConfig:
    if isinstance(config, argparse.Namespace):
        config = vars(config)
    elif dataclasses.is_dataclass(config) and not isinstance(config, type):
        Budget("The config").add(dataclasses.asdict(config))
        return _structured(config, "config")
    if not isinstance(config, Mapping | None):
        raise ToolkitError(f"toolkit.launch takes a dict, a namespace or a dataclass, not {type(config).__name__}.")
    if isinstance(config, DictConfig):
        return config
    Budget("The config").add(config)
    return _section(_plain(config or {}, "config"))


def _structured(instance: Any, key: str) -> DictConfig:
    """A dataclass whose types OmegaConf does not take, such as a `Literal`, becomes a plain section."""
    try:
        return DictConfig(instance)
    except OmegaConfBaseException:
        fields = {each.name: getattr(instance, each.name) for each in dataclasses.fields(instance)}
        return _section(_plain(fields, key, is_structured=True))


def _section(values: dict[Any, Any]) -> DictConfig:
    try:
        return DictConfig(values)
    except OmegaConfBaseException as error:  # its own words may quote a secret
        raise ToolkitError(
            f"toolkit.launch cannot take the config's '{error.full_key or error.key}'. Keys must be text, and a "
            "'${' that begins no interpolation must be written as '\\${'."
        ) from None


def _hydra_job(name: str) -> HydraJob:
    if not HydraConfig.initialized():
        return HydraJob(name)
    # Unresolved, since an override's text may hold an interpolation.
    hydra: Any = OmegaConf.to_container(HydraConfig.get())
    job, choices = hydra["job"], hydra["runtime"]["choices"]
    name, num = HydraConfig.get().job.name, HydraConfig.get().job.get("num", 0)  # type: ignore[attr-defined]
    return HydraJob(name, job["config_name"], hydra["overrides"]["task"], job["override_dirname"], choices, num=num)


def _plain(value: Any, key: str, is_structured: bool = False) -> Any:
    """Within a dataclass, paths and other dataclasses keep their classes."""
    if is_structured and dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _structured(value, key)
    if isinstance(value, Enum) or (is_structured and isinstance(value, Path)):
        return value
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(item, name, is_structured) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, key, is_structured) for item in value]
    if not isinstance(value, os.PathLike | str | int | float | None):
        raise ToolkitError(
            f"'{key}' is {type(value).__name__}, but a config holds numbers, text, paths, lists and dicts."
        )
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _without_our_tracebacks(usual: Callable[..., Any]) -> Callable[..., Any]:
    def show(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if isinstance(error, ToolkitError):
            print(plain(f"error: {error}"), file=sys.stderr)
        else:
            usual(kind, error, frames)

    return usual if getattr(usual, "__module__", None) == __name__ else show
