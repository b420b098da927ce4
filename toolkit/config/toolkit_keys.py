"""toolkit's own keys of a config, as the launcher, the readers and the ranks all see them.

`schema.py` checks a config against these classes. They need neither pydantic nor OmegaConf, which are slow to import.
The defaults are those of cfgs/toolkit_defaults.yaml. Here they stand in for the keys that a stored config lacks.
"""

from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar, get_args

T = TypeVar("T")


class Limits:
    """pydantic's constraints on a value, and the words for a rule that they do not tell by themselves."""

    def __init__(self, wording: str = "", **constraints: float | str) -> None:
        self._wording, self._constraints = wording, constraints

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return handler(source) | self._constraints

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return handler(schema) | ({WORDING: self._wording} if self._wording else {})


class NotEmpty:
    """`min_length` would also refuse a path that is not UTF-8."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core.core_schema import no_info_after_validator_function

        return no_info_after_validator_function(self._check, handler(source))

    @staticmethod
    def _check(text: str) -> str:
        if not text:
            raise ValueError("it is empty")
        return text


class Since:
    """Marks a key that came with this format of the run folder. Any config may lack it."""

    def __init__(self, format_version: int) -> None:
        self.format_version = format_version


# A field's JSON Schema may word its own rule under this name.
WORDING = "wording"
MOST_RANKS = 256

# Marks a top-level key that cannot change a result, so that a resume may change it.
Operational = Annotated[T, "operational"]
Whole = Annotated[int, Limits(ge=0)]
Count = Annotated[int, Limits(ge=1)]
Positive = Annotated[float, Limits(gt=0)]
Text = Annotated[str, NotEmpty()]
Precision = Literal["fp32", "fp64", "bf16", "fp16"]
WandbMode = Literal["disabled", "offline", "online"]
Entry = Annotated[
    str,
    Limits(
        "a function's dotted path, such as my_module.main, or a file and a function, such as scripts/train.py:main",
        pattern=r"^(\w+(\.\w+)+|(.*/)?[^/.]+\.py:\w+)$",
    ),
]
VariableNames = Annotated[list[Text], Limits("a list of the names of variables, such as [seen,meter.total]")]
ClassNames = Annotated[list[Text] | None, Limits("a list of module classes, such as [GPT2Block], or null")]
# The lengths and the characters are W&B's limits.
Tags = Annotated[
    list[Annotated[str, Limits(min_length=1, max_length=64)]],
    Limits("a list of texts of 1 to 64 characters, such as [baseline,'2024']"),
]
WandbName = Annotated[
    Annotated[str, Limits(min_length=1, max_length=128, pattern=r"^[^/\\#?%:,]*$")] | None,
    Limits("text of up to 128 characters without / \\ # ? % : or a comma, or null"),
]


@dataclass(frozen=True)
class DeterminismKeys:
    kernels: bool = True
    """Whether torch must use deterministic kernels. With false the run is `recorded`."""
    tf32: bool = False
    """Lets NVIDIA GPUs multiply float32 matrices faster, with 10 bits of mantissa. The guarantee stays."""
    cudnn_benchmark: bool = False
    """Lets cuDNN choose kernels by timing them. With true the run is `recorded`."""


@dataclass(frozen=True)
class DeepSpeedKeys:
    stage: Annotated[int, Limits(ge=0, le=3)] | None = None
    """ZeRO's stage. Null means that of `deepspeed.config`, or else 1."""
    config: dict[str, Any] | Text | None = None
    """A JSON file, a section, or one of `zero0` to `zero3`, `zero2_offload` and `zero3_offload`."""


@dataclass(frozen=True)
class CheckpointKeys:
    every: Whole | None = 1000
    """Save after this many steps. Null turns that off. The last step is always saved."""
    minutes: Positive | Literal["auto"] | None = "auto"
    """Save after this many minutes, or null. `auto` means 15, with extra saves about once a minute."""
    keep: Count | Literal["all"] = 3
    """How many of the newest to keep, or `all`. The best one is kept too, and the extra saves do not count."""
    keep_every: Annotated[Count | None, Since(2)] = None
    """Save at each multiple of this many steps, and keep those for good."""
    best_metric: Text | None = "val/loss"
    """A step that improves this metric is the best checkpoint. If none logs it, the last one is."""
    best_mode: Literal["min", "max"] = "min"
    """`min` or `max`. `auto` is `max` for a name with `acc`, `f1`, `psnr`, `reward` or their like, and else `min`."""


@dataclass(frozen=True)
class WandbKeys:
    mode: WandbMode = "disabled"
    """`disabled`, `offline` or `online`. `WANDB_MODE` is ignored."""
    project: WandbName = None
    """Null means `WANDB_PROJECT`, or else the name of the working folder."""
    entity: WandbName = None
    """Null means `WANDB_ENTITY`, or else the account's default."""
    tags: Tags = field(default_factory=list)
    """More labels, which are added to `tags`."""
    wait: Positive = 60
    """How many seconds a finished run waits while W&B shows no progress."""


@dataclass(frozen=True)
class ToolkitKeys:
    """Each key's docstring is its entry in the manual."""

    entry: Entry = ""
    """Your function: `module.function`, from the working folder, or `path/script.py:function`."""
    seed: Whole = 0
    """The seed of all random numbers."""
    device: Operational[Literal["auto", "cpu", "cuda"]] = "auto"
    """`cpu`, `cuda`, or `auto` for a GPU if there is one. A resume compares the hardware itself."""
    backend: Literal["exact", "fsdp", "ddp", "deepspeed"] = "exact"
    """How ranks share the training: `exact`, `fsdp`, `ddp` or `deepspeed`."""
    precision: Precision = "fp32"
    """`fp32`, `bf16`, `fp16`, or `fp64`, which turns models, new tensors and inputs into float64."""
    arithmetic: Annotated[Literal["native", "portable"], Since(3)] = "native"
    """`native`, or `portable` for the same bits on any processor."""
    determinism: DeterminismKeys = field(default_factory=DeterminismKeys)
    threads: Annotated[int, Limits(ge=1, le=1024)] = 1
    """Each rank's threads. A native run's bits depend on them, so scale up with `nproc` instead."""
    deepspeed: DeepSpeedKeys = field(default_factory=DeepSpeedKeys)
    per_rank: Annotated[VariableNames, Since(3)] = field(default_factory=list)
    """Names of variables that may hold one rank's share. The run is then `repeatable`."""
    # These three are absent unless used. The first takes any type, since many experiments have one of their own.
    init_from: Annotated[Any, Since(2)] = None
    """A run whose weights to start from, with `@STEP`, `@best` (the default) or `@last`."""
    init_digest: Annotated[Text | None, Since(2)] = None
    """toolkit writes the digest of that checkpoint here."""
    branch_digest: Annotated[Text | None, Since(2)] = None
    """toolkit writes the digest of the checkpoint that a branch starts from here."""
    nproc: Operational[Annotated[int, Limits(ge=1, le=MOST_RANKS)] | Literal["auto"]] = "auto"
    """The number of ranks. `auto` is one for each GPU. On CPUs it is up to 8, one for each core and each micro-batch
    that the config's `batch_size` and `micro_batch_size` give, or 1 without those keys.
    """
    share_gpus: Operational[bool] = False
    """Lets several ranks use one GPU."""
    workers: Operational[Annotated[int, Limits(ge=0, le=256)]] = 0
    """Each rank's dataloader workers."""
    prefetch: Operational[Count] = 2
    """How many batches they load ahead."""
    fsdp_blocks: Operational[Annotated[ClassNames, Since(2)]] = None
    """The classes of the modules that `backend=fsdp` gathers one at a time. Null finds them."""
    timeout: Operational[Positive | None] = 1800
    """The run fails if no rank makes progress for this many seconds."""
    max_minutes: Operational[Annotated[Positive | None, Since(3)]] = None
    """After this long, all ranks save and stop, and the command exits with 75."""
    max_restarts: Operational[Whole] = 0
    """How often the run resumes by itself after a rank has died."""
    run_dir: Operational[Text | None] = None
    """The run's folder, or its URL in an object store. Null means `runs/NAME-DATE-TIME-ID`."""
    console: Operational[Literal["auto", "bar", "plain", "file"]] = "auto"
    """`bar`, `plain`, or `file` for errors alone. `auto` is `bar` on a terminal."""
    source_limit_mb: Operational[Positive] = 50
    """The most source code that a run copies."""
    checkpoint: Operational[CheckpointKeys] = field(default_factory=CheckpointKeys)
    tags: Operational[Tags] = field(default_factory=list)
    """Labels for `toolkit ls --tag`, the report and W&B."""
    tensorboard: Operational[bool] = True
    """Whether to write TensorBoard's events to `summaries/`."""
    wandb: Operational[WandbKeys] = field(default_factory=WandbKeys)

    @property
    def is_script(self) -> bool:
        """Whether this is the record of an unmodified script, made by `toolkit run`."""
        return not self.entry

    @cached_property
    def is_portable(self) -> bool:
        """Whether the bits are the same on any processor, with any number of threads."""
        return self.arithmetic == "portable"

    @property
    def all_tags(self) -> list[str]:
        return list(dict.fromkeys(map(str, [*self.tags, *self.wandb.tags])))


@dataclass(frozen=True)
class ScriptKeys:
    """The whole config of a recorded script."""

    command: list[str] = field(default_factory=list)
    seed: int = 0
    # None for a script that is not distributed.
    nproc: int | None = None
    threads: int = 1


def format_that_added(annotation: Any) -> int:
    return next((mark.format_version for mark in get_args(annotation) if isinstance(mark, Since)), 1)


def section_of(annotation: Any) -> type | None:
    """The class of a section's keys, or None for a plain value."""
    declared = getattr(annotation, "__origin__", annotation)
    return declared if isinstance(declared, type) and is_dataclass(declared) else None


_TYPES = {each.name: each.type for each in fields(ToolkitKeys)}
_SECTIONS = {name: section for name, each in _TYPES.items() if (section := section_of(each))}
_ADDED = {name: added for name, each in _TYPES.items() if (added := format_that_added(each)) > 1}
# The last format that added a key.
NEWEST_KEYS = max(_ADDED.values())
OPERATIONAL = frozenset(name for name, each in _TYPES.items() if "operational" in get_args(each))


def added_after(format_version: int | None) -> set[str]:
    """The top-level keys that a run of this format began without. None stands for a new run."""
    return {name for name, added in _ADDED.items() if format_version and added > format_version}


def left_to_the_experiment(format_version: int | None) -> set[str]:
    """In a run of this format, these names are the experiment's own. It may still take up a new operational key."""
    return added_after(format_version) - OPERATIONAL


def toolkit_keys(config: dict[str, Any], format_version: int | None = None) -> ToolkitKeys:
    """Of a config that has been checked, now or when its run began. `format_version` is a stored run's."""
    values = {name: config[name] for name in (config.keys() & _TYPES.keys()) - left_to_the_experiment(format_version)}
    for name in values.keys() & _SECTIONS.keys():
        values[name] = _SECTIONS[name](**values[name])
    if "entry" not in values:  # a script reports no progress, and may not know of ranks
        values |= {"timeout": None, "nproc": values.get("nproc") or 1}
    return ToolkitKeys(**values)
