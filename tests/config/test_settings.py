"""run.settings fills a dataclass or a model from the config, and refuses a mistake by name."""

import enum
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, make_dataclass
from datetime import date
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, BeforeValidator, Field, create_model, field_validator, model_validator

from toolkit import ToolkitError
from toolkit.config.compose import compose
from toolkit.config.settings import read_settings

from harness import code_block, rows, toolkit

PAGE = "docs/guides/config.md"


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclass
class Adam:
    name: Literal["adam"]
    lr: Annotated[float, Field(gt=0)]
    warmup: int = 0


class Sgd(BaseModel):
    name: Literal["sgd"]
    momentum: Annotated[float, Field(ge=0, lt=1)]


class Open(BaseModel, extra="allow"):
    size: int


class Renaming(BaseModel):
    sizes: tuple[int, int]

    @model_validator(mode="before")
    @classmethod
    def rename(cls, given):
        return {"sizes": given["shape"]}


@dataclass
class Span:
    low: int
    high: int

    def __post_init__(self):
        if self.low > self.high:
            raise ValueError("low must not exceed high")


Tagged = Annotated[Adam | Sgd, Field(discriminator="name")]


@pytest.fixture(params=["dataclass", "model"])
def read(request):
    """The key `x` of a config, declared with the given type."""

    def read(kind, value):
        is_model = request.param == "model"
        declared = create_model("Settings", x=kind) if is_model else make_dataclass("Settings", [("x", kind)])
        return read_settings(declared, {"x": value, "undeclared": 1}).x

    return read


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (int, 1e6, 1_000_000),
        (float, 2, 2.0),
        (float, 1e300, 1e300),
        (float, float("inf"), float("inf")),
        (int | str, "5", "5"),
        (str, "${undeclared}th", "1th"),
        (Path | None, "a/\udcff", Path("a/\udcff")),
        (Colour, "red", Colour.RED),
        (tuple[int, float], [1, 2], (1, 2.0)),
        (dict[int, float], {"5": 0.1}, {5: 0.1}),
        (Adam | Sgd, {"name": "adam", "lr": 1, "warmup": 1e3}, Adam("adam", 1.0, 1000)),
        (list[Tagged], [{"name": "sgd", "momentum": 0}], [Sgd(name="sgd", momentum=0)]),
        (Open, {"size": 1, "more": 2}, Open(size=1, more=2)),
        (Renaming, {"shape": [1, 2]}, Renaming(shape=[1, 2])),
        (Annotated[int, BeforeValidator(lambda text: int(text[:-1]) * 1000)], "2k", 2000),
        (Callable | None, None, None),
        (Adam, {"name": "adam", "lr": 1, "warmup": "???", "other": "${.warmup}"}, Adam("adam", 1.0, 0)),
    ],
)
def test_a_value_gets_its_declared_type(read, kind, value, expected):
    assert repr(read(kind, value)) == repr(expected)


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        (int, "5", "'x' is \"5\", but must be a whole number. Set x=VALUE."),
        (int, True, "'x' is true, but must be a whole number."),
        (int, 1.5, "'x' is 1.5, but must be a whole number."),
        (float | None, "0.1", "'x' is \"0.1\", but must be a number, or null."),
        (bool, "no", "'x' is \"no\", but must be true or false."),
        (bool, 1, "'x' is 1, but must be true or false."),
        (str, 5, "'x' is 5, but must be text."),
        (str, "???", "'x' has no value, since it is or needs a ???. Set x=VALUE."),
        (list[str], ["a", "???"], "'x' has no value"),
        (Path, 5, "'x' is 5, but must be text."),
        (Colour, "green", "must be one of red, blue."),
        (int | Literal["auto"], "4", "'x' is \"4\", but must be a whole number, or auto."),
        (Annotated[int, Field(ge=1, le=8)], 9, "must be a whole number from 1 to 8."),
        (Annotated[int, Field(multiple_of=8)], 9, "'x' is 9, but must be a multiple of 8."),
        (list[int] | int, [1, "2"], "'x.1' is \"2\", but must be a whole number."),
        (tuple[int, int], [1, 2, 3], "'x' is [1, 2, 3], but must have at most 2 items"),
        (tuple[int, int], [1], "'x' is [1], but must have 2 items"),
        (dict[str, float], {"a": "1"}, "'x.a' is \"1\", but must be a number."),
        (dict[int, float], {"a": 1}, "The key 'a' in 'x' must be a valid integer"),
        (date, "soon", "'x' is \"soon\", but must be a valid date"),
        (Adam, 5, "'x' is 5, but must be a section with the keys name, lr, warmup."),
        (Adam, {"name": "adam"}, "The config has no 'x.lr', which must be a number above 0. Add it with +x.lr=VALUE."),
        (Adam, {"name": "adam", "lrr": 1}, "'x.lrr' is not a known key. Did you mean 'lr'? 'x' takes: name, lr, warm"),
        (Adam | None, {"name": "adam", "lr": 1, "warmpu": 1}, "Did you mean 'warmup'?"),
        (Sgd, {"name": "sgd", "momentum": 0, "momentun": 0}, "Did you mean 'momentum'?"),
        (Adam | Sgd, {"name": "sgd", "momentum": 1}, "'x.momentum' is 1, but must be a number from 0 and below 1."),
        (Tagged | None, {"name": "adam", "lr": "1"}, "'x.lr' is \"1\", but must be a number above 0."),
        (Tagged, {"name": "lion"}, "'x.name' is \"lion\", but must be one of adam, sgd."),
        (Tagged, {"lr": 1}, "The config has no 'x.name', which must be one of adam, sgd."),
        (Open, {"size": "1", "more": 2}, "'x.size' is \"1\""),
        (Span, {"low": 2, "high": 1}, "'x' is refused: low must not exceed high."),
    ],
)
def test_a_mistake_is_refused(read, kind, value, message):
    with pytest.raises(ToolkitError) as error:
        read(kind, value)
    assert message in str(error.value)


def test_toolkits_own_keys_need_not_be_declared():
    class Closed(BaseModel, extra="forbid"):
        lr: float = 1.0
        data: create_model("Data", size=(int, 1))
        checkpoint: create_model("Checkpoint", keep=int)

    config = compose("dialog_lm").config
    config = {key: config[key] for key in ("entry", "seed", "wandb", "checkpoint")} | {"data": {"root": None}}
    assert read_settings(Closed, config).checkpoint.keep == 3
    with pytest.raises(ToolkitError, match=r"'lrr' is not a known key\. Did you mean 'lr'"):
        read_settings(Closed, config | {"lrr": 2})


@pytest.mark.parametrize("secret", ["s3c", "a-long-secret-9481"])
def test_a_message_names_a_secret_by_its_variable(read, monkeypatch, secret):
    monkeypatch.setenv("MY_PASSWORD", secret)
    assert read(str, "${oc.env:MY_PASSWORD}") == secret
    with pytest.raises(ToolkitError, match="MY_PASSWORD") as error:
        read(int, {"password": "${oc.env:MY_PASSWORD}"})
    assert secret not in str(error.value)
    assert error.value.__context__ is None


def test_a_validator_cannot_print_a_secret(monkeypatch):
    class Login(BaseModel):
        password: str

        @field_validator("password")
        @classmethod
        def refuse(cls, value):
            raise ValueError(f"{value} is too weak")

    monkeypatch.setenv("MY_PASSWORD", "a-long-secret-9481")
    with pytest.raises(ToolkitError, match="<secret:MY_PASSWORD> is too weak"):
        read_settings(Login, {"password": "${oc.env:MY_PASSWORD}"})


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (Span(1, 2), "got an instance of Span"),
        (dict, "got the class dict"),
        (make_dataclass("Odd", [("x", subprocess.Popen)]), "A config cannot fill Odd: .*subprocess.Popen"),
        (make_dataclass("Odd", [("x", "Undefined")]), "A config cannot fill Odd"),
    ],
)
def test_a_class_that_cannot_be_filled(declared, message):
    with pytest.raises(ToolkitError, match=message):
        read_settings(declared, {"x": 1})


def test_the_manuals_example(tmp_path):
    (tmp_path / "tuned.py").write_text(code_block(PAGE, "def main"))
    (tmp_path / "tuned.yaml").write_text(code_block(PAGE, "entry:", language="yaml"))
    toolkit("train", "tuned.yaml", "nproc=1", "run_dir=run", cwd=tmp_path)
    assert [row["lr"] for row in rows(tmp_path / "run")] == [1e-3] * 3
    done = toolkit("train", "tuned.yaml", "nproc=1", "optimizer.lr=-1", cwd=tmp_path, code=2)
    assert code_block(PAGE, "is -1", language="text").splitlines()[0] in done.stderr
    assert "Traceback" not in done.stderr
