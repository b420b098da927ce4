"""Load and resolve an experiment's config: in this process, or else in one that has imported the entry's module."""

import os
import re
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from hydra import __version__ as hydra_version
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from omegaconf import MISSING, DictConfig, OmegaConf, open_dict

from toolkit.config.clashes import OWN_VALUES, is_foreign
from toolkit.config.entry_process import call_after_import
from toolkit.config.files import HPARAMS, read_config
from toolkit.config.hydra_job import HydraJob
from toolkit.config.hydra_settings import override_dirname, take_settings
from toolkit.config.keys import LENGTHS, Config, dotted, flatten, split_entry
from toolkit.config.loading import check_override_types, load, parse_override
from toolkit.config.resolving import NeedsEntry, Resolver, as_written, deferred
from toolkit.config.secrets.hiding import Secrets
from toolkit.config.secrets.rules import DEFERRED, texts
from toolkit.config.sources import ConfigFolders
from toolkit.errors import ToolkitError

_CWD, _OUTPUT_DIR, _DIRNAME, _OVERRIDES = (
    deferred(f"${{hydra:{key}}}")
    for key in ("runtime.cwd", "runtime.output_dir", "job.override_dirname", "overrides.task")
)
_HYDRAS_RUN_DIR = "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}"
# In a record: any interpolation but a secret's.
_WAS_DEFERRED = re.compile(r"(?<!\\)(?:\\\\)*\$\{(?!oc\.env:\w+\})")


@dataclass(frozen=True)
class Reading:
    config: Config
    written: Config
    job: HydraJob
    files: dict[str, Path] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    # Importing the entry's module may have added to it, as dotenv does.
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)


def read_experiment(
    primary: Path, folders: list[Path], overrides: list[str], num: int, format_version: int | None
) -> Reading:
    entries: list[object] = []
    try:
        return _read(primary, folders, overrides, num, format_version, entries)
    except NeedsEntry as need:
        typed = [each.value() for each in map(parse_override, overrides) if each.key_or_group == "entry"]
        entry = [as_written(read_config(primary)[0]).get("entry"), *typed, *entries][-1]
        if primary.name == HPARAMS or not isinstance(entry, str) or entry.startswith(("???", "toolkit.")):
            raise
        try:
            return call_after_import(dotted(entry), _read, primary, folders, overrides, num, format_version, [])
        except ImportError as error:
            failure = Secrets.find({}).hide(str(error))
            raise ToolkitError(f"{need} The entry's module may supply it, but cannot be imported: {failure}") from None


def _read(
    primary: Path,
    folders: list[Path],
    overrides: list[str],
    num: int,
    format_version: int | None,
    entries: list[object],
) -> Reading:
    """`entries` gets the entry as soon as it is known."""
    parsed = list(map(_single, overrides))
    setup_globals()
    source = ConfigFolders(primary, folders, format_version)
    loaded = load(source, parsed)
    config, files = loaded.config, dict(source.used)
    settings, notices = take_settings(config, source.hydra_choices, parsed)
    if notices and primary.name == HPARAMS:  # a resume shows no notices
        raise ToolkitError(f"{notices[0]} Leave it out.")
    written = as_written(config)
    entries.append(entry := written.get("entry"))
    lines = [text for text, each in zip(overrides, parsed, strict=True) if not each.is_hydra_override()]
    name = split_entry(dotted(str(entry)))[1].rpartition(".")[2]
    job = HydraJob(name, primary.stem, lines, override_dirname(settings, lines), loaded.choices, num=num)
    _add_hydra_section(config, settings, job)
    past = texts(as_written(read_config(primary)[0])) if primary.name == HPARAMS else ()
    recorded = {text for _, text in past if _WAS_DEFERRED.search(text)}
    resolver = Resolver(config, str(primary), datetime.fromisoformat(job.started), recorded)
    resolved, name = _resolve(resolver, written, job, loaded.stated, source.defaults)
    check_override_types(source, parsed, [*loaded.choices, *_left_open(loaded.stated)])
    for key in resolved.get(OWN_VALUES, ()) if OWN_VALUES not in written else ():
        notices.append(
            f"'{key}' is the experiment's own. toolkit takes from it only the keys that are named like its own."
        )
    return Reading(resolved, written, replace(job, name=name), files, notices)


def _single(text: str) -> Override:
    override = parse_override(text)
    if override.is_sweep_override():
        raise ToolkitError(
            f"'{override.key_or_group}' has several values. Pass -m to sweep, write a list as [a,b], or quote "
            f"text with a comma: \"{override.key_or_group}='a,b'\"."
        )
    return override


def _left_open(stated: Config) -> list[str]:
    """A merge drops `checkpoint: ???` in favour of our section, but its author means a key of their own."""
    return [key for key, value in stated.items() if value == MISSING]


def _add_hydra_section(config: DictConfig, settings: Config, job: HydraJob) -> None:
    """The user's settings, under the facts. `hydra.run_dir` is the folder that Hydra would have chosen."""
    facts = replace(job, override_dirname=_DIRNAME, overrides=[]).section(_CWD, _OUTPUT_DIR)
    facts["overrides"]["task"], facts["runtime"]["version"] = _OVERRIDES, hydra_version
    facts["job"]["name"] = flatten(settings).get("job.name", job.name)
    for key, section in settings.items():
        if isinstance(section, dict) and isinstance(facts.get(key, {}), dict):
            facts[key] = section | facts.get(key, {})
    facts["run_dir"] = flatten(settings).get("run.dir", _HYDRAS_RUN_DIR)
    with open_dict(config):
        config["hydra"] = OmegaConf.create(facts)


def _resolve(
    resolver: Resolver, written: Config, job: HydraJob, stated: Config, defaults: Config
) -> tuple[Config, str]:
    """The launcher reads our keys, so they get their final values. Also returns the job's name."""
    known = {_CWD: str(Path.cwd()), _DIRNAME: job.without(Secrets.find({})).override_dirname}
    stated = {
        key: resolver.resolve(key) if isinstance(value, str) and "${" in value else value
        for key, value in stated.items()
        if key in written
    }
    # An override may have changed a section's kind.
    shared = [key for key in stated if is_foreign(stated[key], defaults[key])]
    shared = [key for key in shared if isinstance(stated[key], dict) == isinstance(written[key], dict)]
    ours = {*defaults, *LENGTHS} - {*shared}
    final = {key: resolver.resolve(key, known) for key in written if key in ours}
    own = {key: resolver.resolve(key) for key in shared}
    for key, value in own.items():
        names = [name for name in defaults[key] if isinstance(value, dict) and name in value]
        final[key] = defaults[key] | {name: resolver.resolve(f"{key}.{name}", known) for name in names}
        if isinstance(stated[key], dict):  # without our defaults, so that `wandb.init(**config.wandb)` works
            own[key] = {name: item for name, item in value.items() if name in stated[key] or name not in names}
    own = dict.fromkeys(_left_open(stated), MISSING) | own
    if _OUTPUT_DIR in (run_dir := str(final.get("run_dir"))):
        final["run_dir"] = run_dir.replace(_OUTPUT_DIR, str(resolver.resolve("hydra.run_dir", known)))
    config = {key: final[key] if key in final else resolver.resolve(key) for key in written}
    config |= ({OWN_VALUES: own} if own else {}) | resolver.classes(written)
    data = config.get("data")
    if isinstance(data, dict) and (DEFERRED in str(data.get("root")) or data.get("root") == MISSING):
        # A relative path, so that the working folder does not define the experiment.
        data["root"] = final["data.root"] = resolver.resolve("data.root", known | {_CWD: "."})
    for place, text in texts(final):
        if DEFERRED in text:
            raise ToolkitError(
                f"'{'.'.join(place)}' holds {text[text.index(DEFERRED) :].replace(DEFERRED, '$')}, but toolkit "
                "reads that key before the run has a folder. Give it another value or, if it is your own, rename it."
            )
    return config, str(resolver.resolve("hydra.job.name", known))
