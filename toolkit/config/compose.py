"""Turn an experiment's name and overrides into one resolved, validated config."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from toolkit.config.files import (
    BUILT_IN,
    DEFAULTS,
    PRIMARY,
    SUFFIXES,
    ConfigFolders,
    Repository,
    config_names,
    find_config,
    read_config,
)
from toolkit.config.keys import Config, flatten
from toolkit.config.overrides import parse_override
from toolkit.config.secrets.hiding import Secrets
from toolkit.config.validate import validate
from toolkit.deepspeed.config.document import read_deepspeed_config
from toolkit.errors import ToolkitError, abbreviate, did_you_mean

HPARAMS = "hparams.json"


@dataclass(frozen=True)
class Experiment:
    """`config` is as the record stores it: resolved, but for secrets, which name an environment variable."""

    name: str
    config: Config
    secrets: Secrets
    files: dict[str, Path] = field(default_factory=dict)
    # Each key's value before interpolation, on which ranks agree even when their clocks do not.
    spelling: dict[str, str] = field(default_factory=dict)
    # The dataclass in which a script stated the config, if it used one.
    given_class: str = ""


def compose(experiment: str, overrides: Sequence[str] = ()) -> Experiment:
    """`experiment` names a config in ./cfgs or a built-in one, or is the path of a YAML or JSON file."""
    primary, folders = _locate(experiment)
    source = ConfigFolders(primary, folders)
    parsed = [parse_override(text) for text in overrides]
    loaded = _load(source, parsed)
    config = _resolve(loaded, primary)
    files = dict(source.used)
    _check_override_types(source, parsed)
    name = primary.stem
    if primary.name == HPARAMS:
        name = primary.resolve().parent.name
        # A past run's config starts a new run; it must not point back at the old folder.
        if not any(override.key_or_group == "run_dir" for override in parsed):
            config["run_dir"] = None
    return _finish(name, config, loaded, files)


def compose_mapping(name: str, given: DictConfig, entry: str) -> Experiment:
    """A config that a script made itself, with our keys filled in where it has none."""
    setup_globals()
    defaults = read_config(BUILT_IN / f"{DEFAULTS}.yaml")[0]
    # argparse gives None for an option that was left out, and each rank is told its own local_rank.
    stated = {
        key: value
        for key, value in _resolve(given, "the config").items()
        if key != "local_rank" and (value is not None or key not in defaults)
    }
    config = cast(Config, OmegaConf.to_container(defaults))
    for key, value in stated.items():
        config[key] = config[key] | value if isinstance(config.get(key), dict) and isinstance(value, dict) else value
    try:
        return _finish(name, config | {"entry": entry}, given, {})
    except ToolkitError as error:
        named = re.match(r"'(\w+)", str(error))
        advice = (
            f" toolkit reads '{named[1]}' itself: if yours means something else, rename it."
            if named and named[1] in defaults
            else ""
        )
        raise ToolkitError(f"{error}{advice}") from None


def _finish(name: str, config: Config, unresolved: DictConfig, files: dict[str, Path]) -> Experiment:
    written = cast(Config, OmegaConf.to_container(unresolved))
    spelling = {key: repr(value) for key, value in flatten(written).items() if key != "local_rank"}
    engine = config.get("deepspeed")
    if isinstance(engine, dict) and isinstance(engine.get("config"), str):
        engine["config"] = read_deepspeed_config(engine["config"])  # the record must not depend on the file
    secrets = Secrets.find(config)
    return Experiment(name, validate(secrets.hide_in_config(config, written)), secrets, files, spelling)


def _locate(experiment: str) -> tuple[Path, list[Path]]:
    folders = [Path("cfgs"), BUILT_IN]
    path = Path(experiment).expanduser()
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


def _load(source: ConfigFolders, overrides: list[Override]) -> DictConfig:
    for override in overrides:
        if override.is_sweep_override():
            raise ToolkitError(
                f"'{override.key_or_group}' has several values. Pass -m to sweep, write a list as [a,b], or quote "
                f"text with a comma: \"{override.key_or_group}='a,b'\"."
            )
    version.setbase("1.3")
    setup_globals()
    # Hydra's compose() would claim its global instance, which a user's @hydra.main may hold.
    loader = ConfigLoaderImpl(create_config_search_path(None))
    loader.repository = Repository(source, loader.config_search_path)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*Defaults list is missing `_self_`")
            config = loader.load_configuration(PRIMARY, [str(each.input_line) for each in overrides], RunMode.RUN)
    except MissingConfigException as error:
        choices = f" Choose from: {', '.join(error.options)}." if error.options else " Check its name and folder."
        raise ToolkitError(f"The config '{error.missing_cfg_file}' does not exist.{choices}") from None
    except RecursionError:
        raise ToolkitError("A config's defaults list leads back to that config. Remove the entry that does.") from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise ToolkitError(_explain(error, source, overrides)) from None
    with open_dict(config):
        del config["hydra"]
    return config


def _explain(error: Exception, source: ConfigFolders, overrides: list[Override]) -> str:
    unknown = re.match(r"Could not override '(.+?)'\.\nTo append", str(error))
    if str(error).startswith("Could not override 'deepspeed'"):
        return "'deepspeed' is a section. Choose a preset or a file with deepspeed.config=NAME."
    if unknown:
        key = unknown[1]
        earlier = overrides[: [override.key_or_group for override in overrides].index(key)]
        known = flatten(cast(Config, OmegaConf.to_container(_load(source, earlier))))
        return f"The config has no key '{key}'.{did_you_mean(key, known)} To add a new key, write +{key}=VALUE."
    detail = f" ({str(error.__cause__).splitlines()[0]})" if error.__cause__ else ""
    return f"The config cannot be composed: {str(error).replace(PRIMARY, 'the experiment').strip()}{detail}"


def _resolve(config: DictConfig, path: Path | str) -> Config:
    try:
        return cast(Config, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except MissingMandatoryValue as error:
        example = "my_module.main" if error.full_key == "entry" else "VALUE"
        raise ToolkitError(
            f"'{error.full_key}' has no value. Set it in {path}, or pass {error.full_key}={example}."
        ) from None
    except OmegaConfBaseException as error:
        if variable := re.search(r"Environment variable '(.+?)' not found", str(error)):
            raise ToolkitError(
                f"'{error.full_key}' is read from the environment variable {variable[1]}, which is not set. Export it."
            ) from None
        raise ToolkitError(f"'{error.full_key}' in {path} cannot be resolved: {str(error).splitlines()[0]}.") from None


def _check_override_types(source: ConfigFolders, overrides: list[Override]) -> None:
    """Text in place of a number or a switch is a slip: `warp=no` would count as true."""
    texts = [each for each in overrides if isinstance(each.value(), str) and not each.is_force_add()]
    texts = [each for each in texts if not source.is_group(each.key_or_group) and "${" not in str(each.value())]
    texts = [each for each in texts if each.key_or_group not in ("nproc", "run_dir")]
    if not texts:
        return
    before = flatten(cast(Config, OmegaConf.to_container(_load(source, [o for o in overrides if o not in texts]))))
    for override in texts:
        key = override.key_or_group
        old: Any = before.get(key)
        if inner := [name for name in before if name.startswith(f"{key}.") and key != "deepspeed.config"]:
            raise ToolkitError(
                f"{key}={override.value()} would replace a whole section. Set its keys: {abbreviate(inner)}."
            )
        if isinstance(old, int | float):
            kind = "true or false" if isinstance(old, bool) else "a number"
            raise ToolkitError(
                f"{key}={override.value()} is text, but '{key}' is {kind}. If text is meant, write ++{key}=VALUE."
            )
