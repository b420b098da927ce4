"""The keys that every config has, with their types. Their defaults are in cfgs/toolkit_defaults.yaml."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from toolkit.config.keys import Config
from toolkit.config.refusals import WORDING, explain, likeliest, place, schema_of
from toolkit.config.validate import MOST_RANKS, Precision, Rule
from toolkit.errors import ToolkitError


def _worded(wording: str, **bounds: Any) -> Any:
    return Field(json_schema_extra={WORDING: wording}, **bounds)


def _not_empty(text: str) -> str:
    """`min_length` would also refuse a path that is not UTF-8."""
    if not text:
        raise ValueError("it is empty")
    return text


Whole = Annotated[int, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Text = Annotated[str, AfterValidator(_not_empty)]
Entry = Annotated[
    str,
    _worded(
        "a function's dotted path, such as my_module.main, or a file and a function, such as scripts/train.py:main",
        pattern=r"^(\w+(\.\w+)+|(.*/)?[^/.]+\.py:\w+)$",
    ),
]
# The lengths and the characters are W&B's limits.
Tags = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=64)]],
    _worded("a list of texts of 1 to 64 characters, such as [baseline,'2024']"),
]
WandbName = Annotated[
    Annotated[str, Field(min_length=1, max_length=128, pattern=r"^[^/\\#?%:,]*$")] | None,
    _worded("text of up to 128 characters without / \\ # ? % : or a comma, or null"),
]


class Section(BaseModel):
    # Strict, because a config is stored as it was written: no value here is converted for those who read it later.
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid")


class Determinism(Section):
    kernels: bool
    tf32: bool
    cudnn_benchmark: bool


class DeepSpeed(Section):
    stage: Annotated[int, Field(ge=0, le=3)] | None
    config: dict[str, Any] | Text | None


class Checkpoint(Section):
    every: Whole | None
    minutes: Positive | None
    keep: Count | Literal["all"]
    keep_every: Count | None = None
    best_metric: Text | None
    best_mode: Literal["min", "max"]


class Wandb(Section):
    mode: Literal["disabled", "offline", "online"]
    project: WandbName
    entity: WandbName
    tags: Tags
    wait: Positive


class ToolkitKeys(Section):
    model_config = ConfigDict(extra="ignore")  # the other keys are the experiment's

    entry: Entry
    seed: Whole
    device: Literal["auto", "cpu", "cuda"]
    backend: Literal["exact", "fsdp", "ddp", "deepspeed"]
    precision: Precision
    determinism: Determinism
    threads: Annotated[int, Field(ge=1, le=1024)]
    deepspeed: DeepSpeed
    per_rank: Annotated[list[Text], _worded("a list of the names of variables, such as [seen,meter.total]")]
    # Not among the defaults, and of any type, since many experiments have an `init_from` of their own.
    init_from: Any = None
    init_digest: Text | None = None
    branch_digest: Text | None = None
    nproc: Annotated[int, Field(ge=1, le=MOST_RANKS)] | Literal["auto"]
    share_gpus: bool
    workers: Annotated[int, Field(ge=0, le=256)]
    prefetch: Count
    fsdp_blocks: Annotated[list[Text] | None, _worded("a list of module classes, such as [GPT2Block], or null")] = None
    timeout: Positive | None
    max_restarts: Whole
    run_dir: Text | None
    console: Literal["auto", "bar", "plain", "file"]
    source_limit_mb: Positive
    checkpoint: Checkpoint
    tags: Tags
    tensorboard: bool
    wandb: Wandb


def read_toolkit_keys(config: Config) -> ToolkitKeys:
    try:
        return ToolkitKeys.model_validate(config)
    except ValidationError as error:
        schema = schema_of(TypeAdapter(ToolkitKeys))
        refusal = likeliest([place(each, schema, config) for each in error.errors()])
    if refusal.is_missing:
        raise ToolkitError(f"'{refusal.key}' was removed from the config, but every run needs it. Leave it in.")
    raise ToolkitError(explain(refusal, schema))


def rules(section: type[Section] = ToolkitKeys) -> dict[str, Any]:
    """Each key's `Rule`, or for a section those of its own keys."""
    return {
        name: rules(field.annotation)
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
        else Rule(f"a value for '{name}'", partial(_accepts, section, name))
        for name, field in section.model_fields.items()
    }


def _accepts(section: type[Section], name: str, value: Any) -> bool:
    try:
        section.model_validate({name: value})
    except ValidationError as error:
        return all(each["loc"][0] != name for each in error.errors())
    return True
