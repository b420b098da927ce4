"""Parse overrides, and merge them with a config's files, as Hydra does. Nothing is resolved yet."""

import re
import warnings
from dataclasses import dataclass
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, IConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from omegaconf import MISSING, DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from toolkit.config.clashes import SHARED_SECTIONS
from toolkit.config.files import DEFAULTS
from toolkit.config.keys import INIT_KEY, Config, flatten
from toolkit.config.limits import MOST_CONFIGS, Budget, bracket_depth
from toolkit.config.resolving import NeedsEntry, as_written
from toolkit.config.schema import rules
from toolkit.config.sources import HYDRAS_OWN, PRIMARY, ConfigFolders, Repository
from toolkit.errors import ToolkitError, abbreviate, did_you_mean


@dataclass(frozen=True)
class Loaded:
    """`config` still has the user's `hydra` section. `choices` is the option that each group got."""

    config: DictConfig
    choices: dict[str, Any]
    # What the user's files say under the sections that they may share with us.
    stated: Config


class _CountingRepository(CachingConfigRepository):
    """Defaults lists that name each other can multiply before any config is merged."""

    # Hydra asks for a config twice for each place that it has in the tree.
    _requests_left = 2 * MOST_CONFIGS

    def load_config(self, config_path: str) -> ConfigResult | None:
        self._requests_left -= 1
        if self._requests_left < 0:
            remedy = "Shorten them, and let none lead back to itself."
            Budget("The tree of defaults lists").refuse(f"has more than {MOST_CONFIGS} entries", remedy)
        return super().load_config(config_path)


def load(source: ConfigFolders, overrides: list[Override]) -> Loaded:
    version.setbase("1.3")
    # In a config that does not use a built-in group, such as `size`, that name is free for a key.
    doubtful = [each for each in overrides if source.lacks_built_in_option(each.key_or_group, each.value())]
    if doubtful:
        used = load(source, [each for each in overrides if each not in doubtful]).choices
        source.shadowed |= {each.key_or_group for each in doubtful} - {*used, "deepspeed"}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*Defaults list is missing `_self_`")
            return _merge(source, overrides)
    except MissingConfigException as error:
        missing = f"The config '{error.missing_cfg_file}' does not exist."
        if error.options:
            raise ToolkitError(f"{missing} Choose from: {', '.join(error.options)}.") from None
        raise NeedsEntry(f"{missing} Check its name and folder.") from None  # it may be in the ConfigStore
    except RecursionError:
        raise ToolkitError("A config's defaults list leads back to that config. Remove the entry that does.") from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise ToolkitError(_explain(error, source, overrides)) from None


def _merge(source: ConfigFolders, overrides: list[Override]) -> Loaded:
    """Hydra's compose() would claim its global instance, which a user's @hydra.main may hold."""
    loader = ConfigLoaderImpl(create_config_search_path(None))
    counting = _CountingRepository(Repository(source, loader.config_search_path))
    loader._process_config_searchpath(PRIMARY, overrides, counting)
    tasks = [each for each in overrides if not each.is_hydra_override()]
    listed = create_defaults_list(counting, PRIMARY, tasks, prepend_hydra=True, skip_missing=False)
    defaults = [each for each in listed.defaults if each.config_path != HYDRAS_OWN]
    repository = CachingConfigRepository(counting.delegate)
    repository.cache = counting.cache
    _refuse_too_much([str(each.config_path) for each in defaults], repository)
    stated: Config = {}
    ours = list(source.defaults)
    for default in (each for each in defaults if each.config_path != DEFAULTS):
        _note_stated(loader._load_single_config(default, repository).config, ours, stated)
    config = loader._compose_config_from_defaults_list(defaults, repository)
    for key in stated.keys() - {*SHARED_SECTIONS}:
        if stated.pop(key) == MISSING:  # its author wants it chosen, and the merge has let our default stand
            config[key] = MISSING
    # It needs no `+`, yet has no default: `config.get("init_from", "scratch")` must give the experiment's own.
    if any(each.key_or_group == INIT_KEY for each in listed.config_overrides) and INIT_KEY not in as_written(config):
        with open_dict(config):
            config[INIT_KEY] = None
    OmegaConf.set_struct(config, True)
    loader._apply_overrides_to_config(listed.config_overrides, config)
    return Loaded(config, dict(listed.overrides.known_choices), stated)


def _note_stated(config: Any, keys: list[str], stated: Config) -> None:
    found = as_written(OmegaConf.masked_copy(config, keys)) if OmegaConf.is_dict(config) else {}
    for key, value in found.items():
        is_merged = isinstance(value, dict) and isinstance(stated.get(key), dict)
        if value != MISSING or key not in stated:
            stated[key] = stated[key] | value if is_merged else value


def _refuse_too_much(paths: list[str], repository: IConfigRepository) -> None:
    total = Budget("The config, with its defaults lists,")
    for path in dict.fromkeys(paths):
        if loaded := repository.load_config(path):
            size = Budget(path).add(OmegaConf.to_container(loaded.config))
            total.spend(size.values * paths.count(path), size.characters * paths.count(path))


def _explain(error: Exception, source: ConfigFolders, overrides: list[Override]) -> str:
    unknown = re.match(r"Could not override '(.+?)'\.\nTo append", str(error))
    if str(error).startswith("Could not override 'deepspeed'"):
        return "'deepspeed' is a section. Choose a preset or a file with deepspeed.config=NAME."
    if unknown:
        key = unknown[1]
        earlier = overrides[: [override.key_or_group for override in overrides].index(key)]
        known = _flat(source, earlier)
        return f"The config has no key '{key}'.{did_you_mean(key, known)} To add a new key, write +{key}=VALUE."
    detail = f" ({str(error.__cause__).splitlines()[0]})" if error.__cause__ else ""
    return f"The config cannot be composed: {str(error).replace(PRIMARY, 'the experiment').strip()}{detail}"


def check_override_types(source: ConfigFolders, overrides: list[Override], untyped: list[str]) -> None:
    """Text in place of a number or a switch is a slip: `warp=no` would count as true. `untyped` keys take any."""
    texts = [each for each in overrides if isinstance(each.value(), str) and not each.is_force_add()]
    texts = [each for each in texts if not source.is_group(each.key_or_group) and "${" not in str(each.value())]
    texts = [each for each in texts if each.key_or_group not in (INIT_KEY, *untyped) and not each.is_hydra_override()]
    # Some of our own keys take either, as checkpoint.keep=all does.
    ours = flatten(rules())
    texts = [each for each in texts if not (each.key_or_group in ours and ours[each.key_or_group].holds(each.value()))]
    if not texts:
        return
    before = _flat(source, [each for each in overrides if each not in texts])
    for override in texts:
        key = override.key_or_group
        old: Any = before.get(key)
        if inner := [name for name in before if name.startswith(f"{key}.")]:
            raise ToolkitError(
                f"{key}={override.value()} would replace a whole section. Set its keys: {abbreviate(inner)}."
            )
        if isinstance(old, int | float):
            kind = "true or false" if isinstance(old, bool) else "a number"
            raise ToolkitError(
                f"{key}={override.value()} is text, but '{key}' is {kind}. If text is meant, write ++{key}=VALUE."
            )


def _flat(source: ConfigFolders, overrides: list[Override]) -> Config:
    return flatten(as_written(load(source, overrides).config))


def parse_override(text: str) -> Override:
    """Hydra cannot parse a bare value with an accent, `=` or brackets inside; such a value is plain text."""
    key, equals, value = text.partition("=")
    Budget(f"The override of '{key[:40]}'").add(value).spend(
        value.count(","), level=key.count(".") + bracket_depth(value)
    )
    spellings = [text]
    if equals and not value.startswith(("[", "{", "'", '"')):
        spellings.append(f"{key}={QuotedString(value, Quote.single).with_quotes()}")
    for spelling in spellings:
        try:
            return OverridesParser.create().parse_overrides([spelling])[0]
        except HydraException:
            continue
    raise ToolkitError(
        f"'{key}{equals and '=...'}' is not an override. Write key=value, with no spaces around '=' and with "
        "quotes and brackets closed, such as lr=3e-4 or 'layers=[64,64]'."
    )
