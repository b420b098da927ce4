"""Turn an experiment's name and overrides into one resolved, validated config."""

import json
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import setup_globals
from omegaconf import DictConfig

from toolkit.config.clashes import fill_nulls, with_advice
from toolkit.config.deepspeed.document import read_deepspeed_config
from toolkit.config.deepspeed.known_keys import ignored_keys
from toolkit.config.files import BUILT_IN, HPARAMS, SUFFIXES, config_names, find_config, read_defaults
from toolkit.config.hydra_job import HydraJob
from toolkit.config.keys import LENGTHS, Config, differences, flatten
from toolkit.config.loading import load, parse_override
from toolkit.config.paths import typed_path
from toolkit.config.reading import Reading, read_experiment
from toolkit.config.resolving import Resolver, as_written
from toolkit.config.secrets.hiding import Secrets
from toolkit.config.sources import ConfigFolders
from toolkit.config.toolkit_keys import OPERATIONAL, ToolkitKeys, added_after, toolkit_keys
from toolkit.config.validate import validate
from toolkit.errors import ToolkitError, did_you_mean


@dataclass(frozen=True)
class Experiment:
    """`config` is as the record stores it: resolved, but for secrets and for the values that ranks resolve."""

    name: str
    config: Config
    secrets: Secrets
    files: dict[str, Path] = field(default_factory=dict)
    # Each key's value before interpolation, on which ranks agree even when their clocks do not.
    spelling: dict[str, str] = field(default_factory=dict)
    # The dataclass in which a script stated the config, if it used one.
    given_class: str = ""
    hydra_job: HydraJob = field(default_factory=HydraJob)
    # Each names a setting that has no effect, or not the one that its author may expect.
    notices: list[str] = field(default_factory=list)
    # Of the stored run whose config this is. None for a new run.
    format_version: int | None = None
    # The files that toolkit.launch has made of a notebook's cells, by their names.
    cells: dict[str, bytes] = field(default_factory=dict, repr=False)
    # By the monotonic clock. `max_minutes` counts from here, so a command's restarts and a sweep's runs share it.
    composed_at: float = field(default_factory=monotonic, compare=False)

    @property
    def keys(self) -> ToolkitKeys:
        return toolkit_keys(self.config, self.format_version)


def compose(
    experiment: str, overrides: Sequence[str] = (), num: int = 0, format_version: int | None = None
) -> Experiment:
    """`experiment` names a config in ./cfgs or a built-in one, or is a file's path. `num` is its place in a sweep."""
    primary, folders = _locate(experiment)
    reading = read_experiment(primary, folders, list(overrides), num, format_version)
    typed = {parse_override(text).key_or_group for text in overrides}
    # A stored run may have keys of its own whose names toolkit has taken since.
    unchecked = added_after(format_version) - (OPERATIONAL & typed)
    # A past run's config starts a new run; it must not point back at the old folder.
    if primary.name == HPARAMS and not typed & {"run_dir", "hydra.run.dir"}:
        reading.config["run_dir"] = None
    name = primary.resolve().parent.name if primary.name == HPARAMS else primary.stem
    return replace(_finish(name, reading, unchecked), format_version=format_version)


def compose_mapping(
    name: str, given: DictConfig, entry: str, job: HydraJob, known: Secrets | None = None
) -> Experiment:
    """A config that a script made itself, with our keys filled in where it has none. It may hold `known` secrets."""
    setup_globals()
    config, resolver = read_defaults(), Resolver(given, "the config")
    ours = {*config, *LENGTHS}
    for key in as_written(given):
        value = resolver.resolve(key, {} if key in ours else None)
        # argparse gives None for an option that was left out, and each rank is told its own local_rank.
        if key != "local_rank" and (value is not None or key not in config):
            is_section = isinstance(config.get(key), dict) and isinstance(value, dict)
            config[key] = config[key] | value if is_section else value
    reading = Reading(config | {"entry": entry} | resolver.classes(config), as_written(given), job)
    reading.environment.update(known.values if known else {})
    return _finish(name, reading)


def group_options(experiment: str, group: str, overrides: Sequence[str]) -> list[str]:
    """The names of a group's files. A user's experiment gets built-in ones only if it has none of its own."""
    source = ConfigFolders(*_locate(experiment))
    # This adds the folders of hydra.searchpath, also if it then fails for want of the group's choice.
    with suppress(ToolkitError):
        load(source, list(map(parse_override, overrides)))
    own = [each for each in source.folders if each != BUILT_IN or source.primary.is_relative_to(BUILT_IN)]
    return config_names(own, group) or config_names([BUILT_IN], group)


def _finish(name: str, reading: Reading, unchecked: Collection[str] = ()) -> Experiment:
    config, written, defaults = reading.config, reading.written, read_defaults()
    spelling = {key: repr(value) for key, value in flatten(written).items() if key != "local_rank"}
    notices = reading.notices + fill_nulls(config, defaults)
    engine = config.get("deepspeed")
    if isinstance(engine, dict) and isinstance(engine.get("config"), str):
        engine["config"] = read_deepspeed_config(engine["config"])  # the record must not depend on the file
    secrets = Secrets.find(config, reading.environment)
    try:
        config = validate(secrets.hide_in_config(config, written), unchecked)
    except ToolkitError as error:
        raise ToolkitError(with_advice(str(error), defaults)) from None
    keys = toolkit_keys(config)
    if keys.backend == "deepspeed" and (ignored := ignored_keys(read_deepspeed_config(keys.deepspeed.config or {}))):
        notices.append(f"DeepSpeed has no such settings, so these have no effect: {', '.join(ignored)}.")
    return Experiment(name, config, secrets, reading.files, spelling, "", reading.job.without(secrets), notices)


def _locate(experiment: str) -> tuple[Path, list[Path]]:
    folders = [Path("cfgs"), BUILT_IN]
    path = typed_path(experiment)
    if path.suffix.lower() in SUFFIXES and path.is_file():
        # In a subfolder of ./cfgs, a file's defaults list may count from either place.
        return path, [path.parent, *folders]
    if found := find_config(experiment, folders):
        return found, folders
    if "=" in experiment:
        raise ToolkitError("The experiment's name comes before the overrides: toolkit train EXP key=value.")
    if path.suffix.lower() in SUFFIXES:
        raise ToolkitError(f"The config file '{experiment}' does not exist. Check the path.")
    names = config_names(folders)
    raise ToolkitError(
        f"No experiment is named '{experiment}'.{did_you_mean(experiment, names)} "
        f"Give the path of a YAML or JSON file, or a name from ./cfgs or the built-in ones: {', '.join(names)}."
    )


def dependent_overrides(
    old: Config, new: Config, folder: Path, name: str, overrides: list[str], format_version: int | None = None
) -> list[str]:
    """Overrides for the keys that interpolate a changed one, which a record's resolved config no longer shows.

    `old` was composed from the config `name` in `folder`, with `overrides`.
    """
    primary, changed = find_config(name, [folder]), differences(old, new)
    files = (path for path in folder.rglob("*") if path.suffix in SUFFIXES)
    if not (primary and changed and any(b"${" in path.read_bytes() for path in files)):
        return []
    composed = partial(compose, str(primary), format_version=format_version)
    first = composed(overrides)
    interpolated = {key for key, text in first.spelling.items() if "${" in text}
    # An extension or an earlier branch has changed these since.
    moved = _setting(old, (differences(first.config, old).keys() & first.spelling.keys()) - interpolated)
    before = flatten(composed([*overrides, *moved]).config if moved else first.config)
    after = flatten(composed([*overrides, *moved, *_setting(new, changed)]).config)
    recorded = flatten(old)
    # A value that does not come out as recorded was overridden since, or drawn at random.
    followers = [key for key in sorted(interpolated - changed.keys()) if before.get(key, ...) == recorded.get(key)]
    return _setting(after, [key for key in followers if after.get(key) != before[key]])


def _setting(config: Config, keys: Iterable[str]) -> list[str]:
    flat = flatten(config)
    return [f"++{key}={_spelt(flat[key])}" for key in keys if key in flat]


def _spelt(value: Any) -> str:
    """In Hydra's grammar, which has neither JSON's escapes nor its quoted keys."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spelt(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_spelt, value))}]"
    return QuotedString(value, Quote.single).with_quotes() if isinstance(value, str) else json.dumps(value)
