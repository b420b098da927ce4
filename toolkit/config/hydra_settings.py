"""Obey the user's `hydra` settings, or name them together with what toolkit has instead."""

from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict

from toolkit.config.keys import Config, flatten
from toolkit.errors import ToolkitError

_OBEYED = ("searchpath", "job.name", "job.config")
# With these values, Hydra does what toolkit does.
_AS_OURS: dict[str, tuple[Any, ...]] = {
    "job.chdir": (False, None),
    "mode": ("RUN", None),
    "output_subdir": (None,),
    "verbose": (False,),
    "launcher": ("basic",),
    "sweeper": ("basic",),
}
_LOGGING = "what a run prints goes to its logs/, and console= says what you see"
_INSTEAD = {
    "run": "run_dir= chooses the run's folder",
    "sweep": "run_dir= chooses the folder for a sweep's runs",
    "output": "run_dir= chooses the run's folder",
    "output_subdir": "the config is saved as the run's hparams.json",
    "launcher": "nproc= sets the number of ranks, and toolkit submit sends runs to Slurm",
    "sweeper": "toolkit train -m key=a,b sweeps",
    "mode": "toolkit train -m key=a,b sweeps",
    "job.chdir": "ranks stay in the working folder, so write to run.output_dir",
    "job.env_set": "export the variables",
    "job.env_copy": "ranks get all of your variables",
    "callbacks": "call that code from your entry",
} | dict.fromkeys(("job_logging", "hydra_logging", "verbose"), _LOGGING)
# Whoever types one of these would get other runs, or runs elsewhere, than they asked for.
_REFUSED_IF_TYPED = ("launcher", "sweeper", "mode")


def take_settings(config: DictConfig, choices: dict[str, Any], overrides: list[Override]) -> tuple[Config, list[str]]:
    """Remove the `hydra` section from `config`. Returns it with the typed settings applied, and the notices."""
    with open_dict(config):
        stated = OmegaConf.to_container(OmegaConf.masked_copy(config, "hydra"), enum_to_str=True)
        config.pop("hydra", None)
    section = stated.get("hydra") or {}  # type: ignore[union-attr]
    if not isinstance(section, dict):
        raise ToolkitError("'hydra' must be a section: Hydra reserves the key. Mend or rename it.")
    settings, choices = OmegaConf.create(section), dict(choices)
    typed_keys = [each.key_or_group for each in overrides]
    for override in (each for each in overrides if each.is_hydra_override()):
        key, value = override.key_or_group, None if override.is_delete() else override.value()
        if key == "hydra.run.dir" and "run_dir" not in typed_keys:
            config["run_dir"] = value
            settings.pop("run", None)
        elif _topic(key) in _REFUSED_IF_TYPED and not _is_as_ours(key, value):
            raise ToolkitError(f"toolkit has no use for {key}: {_INSTEAD[_topic(key)]}. Leave it out.")
        elif key.startswith("hydra/"):
            choices[key] = value
        else:
            OmegaConf.update(settings, key.removeprefix("hydra."), value)
    section = OmegaConf.to_container(settings)
    return section, _notices(flatten(section, "hydra.") | choices)  # type: ignore[arg-type, return-value]


def override_dirname(settings: Config, lines: list[str]) -> str:
    """As Hydra spells it."""
    form = flatten(settings)
    excluded, separator, equals = (
        form.get(f"job.config.override_dirname.{key}", usual)
        for key, usual in (("exclude_keys", ()), ("item_sep", ","), ("kv_sep", "="))
    )
    kept = sorted(line for line in lines if line.partition("=")[0].lstrip("+~") not in (excluded or ()))
    return str(separator).join(kept).replace("=", str(equals))


def _notices(settings: Config) -> list[str]:
    unused: dict[str, dict[str, None]] = {}
    for key, value in settings.items():
        if not (_topic(key) in _OBEYED or _is_as_ours(key, value) or value == {}):
            name = f"{key}={value}" if key.startswith("hydra/") else ".".join(key.split(".")[:3])
            unused.setdefault(_INSTEAD.get(_topic(key), "it has no such setting"), {})[name] = None
    return [f"toolkit does not use {', '.join(names)}: {instead}." for instead, names in unused.items()]


def _topic(key: str) -> str:
    first, *rest = key.replace("/", ".").split(".")[1:]
    return ".".join([first, *rest[:1]]) if first == "job" else first


def _is_as_ours(key: str, value: Any) -> bool:
    return value in _AS_OURS.get(key[len("hydra.") :], ()) or (key.startswith("hydra/") and value is None)
