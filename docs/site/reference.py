"""Write the reference of the API, the commands and the config keys from the code. `make docs` runs this."""

import argparse
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import griffe

import toolkit
from toolkit.cli.main import make_parser
from toolkit.config.files import read_defaults
from toolkit.config.toolkit_keys import OPERATIONAL, ToolkitKeys, section_of

FOLDER = Path(__file__).parents[1] / "reference"
NOTICE = "<!-- Written by make docs. To change this page, edit the docstring or the help text in the code. -->"
# Each class with the name that its instances go by, and a pattern for those of its methods that users call.
CLASSES = {
    "Run": ("run", "[a-z].*"),
    "Learner": ("learner", "update"),
    "Loader": ("loader", "steps_for"),
    "RunRecord": ("record", "metrics|weights"),
    "lightning.Trainer": ("trainer", "save_checkpoint"),
}
ADAPTERS = ("lightning.fit", "lightning.Trainer", "transformers.fit")


def api_page(package: Any) -> Iterator[str]:
    yield "# Python API"
    yield "[Write an experiment](../guides/experiment.md) shows these in use."
    names = sorted([*toolkit.__all__, *ADAPTERS], key=lambda name: [*CLASSES, name].index(name))
    for name in names:
        described = package[name]
        yield f"## `toolkit.{name}`"
        if described.is_function:
            yield signature(f"toolkit.{name}", described)
        yield described.docstring.value
        if name in CLASSES:
            yield from members(described, *CLASSES[name])


def members(described: Any, instance: str, methods: str) -> Iterator[str]:
    everything = described.all_members.items()
    attributes = {name: each.docstring for name, each in everything if each.is_attribute and name[0] != "_"}
    if rows := [(f"`{instance}.{name}`", text.value) for name, text in attributes.items() if text]:
        yield table(("Attribute", "Meaning"), rows)
    for name, method in everything:
        if method.is_function and re.fullmatch(methods, name):
            yield f"### `{instance}.{name}`"
            yield signature(f"{instance}.{name}", method)
            yield method.docstring.value


def signature(name: str, function: Any) -> str:
    words: list[str] = []
    for each in function.parameters:
        if each.kind is griffe.ParameterKind.keyword_only and "*" not in words:
            words.append("*")
        if each.kind is griffe.ParameterKind.var_keyword:
            words.append(f"**{each.name}")
        elif each.name != "self":
            words.append(each.name if each.default is None else f"{each.name}={each.default}")
    return f"`{name}({', '.join(words)})`"


def commands_page() -> Iterator[str]:
    parser, commands = make_parser()
    yield "# Commands"
    yield f"`toolkit COMMAND --help` prints the same as this page, and `toolkit --version` the version. {parser.epilog}"
    arguments = {
        f"`{action.metavar}`": sentence(action.help)
        for command in commands.choices.values()
        for action in actions_of(command)
        if not action.option_strings
    }
    yield table(("Argument", "Meaning"), list(arguments.items()))
    for name, command in commands.choices.items():
        positional = (synopsis(action) for action in actions_of(command) if not action.option_strings)
        yield f"## {name}"
        yield f"`{command.usage or ' '.join(['toolkit', name, *positional])}`"
        yield str(command.description)
        options: dict[str, list[str]] = {}
        for action in actions_of(command):
            if action.option_strings:
                repeats = " You may repeat it." if isinstance(action, argparse._AppendAction) else ""
                options.setdefault(sentence(action.help) + repeats, []).append(f"`{synopsis(action)}`")
        if options:
            yield table(("Option", "Meaning"), [(", ".join(spelt), meaning) for meaning, spelt in options.items()])


def actions_of(command: argparse.ArgumentParser) -> list[argparse.Action]:
    return [action for action in command._actions if action.dest != "help" and action.help != argparse.SUPPRESS]


def synopsis(action: argparse.Action) -> str:
    value = "{" + ",".join(action.choices) + "}" if action.choices else str(action.metavar or action.dest.upper())
    if action.option_strings:
        return ", ".join(action.option_strings) + ("" if action.nargs == 0 else f" {value}")
    return {"*": f"[{value} ...]", "+": f"{value} [{value} ...]"}.get(str(action.nargs), value)


def config_page(package: Any) -> Iterator[str]:
    yield "# Config keys"
    yield (
        "Every config has these keys, so you override them without Hydra's `+`. "
        "[Configure an experiment](../guides/config.md) covers the files."
    )
    rows = list(keys_of(ToolkitKeys, read_defaults(), package["config.toolkit_keys"]))
    yield "## Keys that define the experiment"
    yield (
        "Your own keys define it too. Three of them have a meaning to toolkit: a resume may raise `steps` and "
        "`epochs`, and every file under `data.root` is hashed."
    )
    header = ("Key", "Default", "Meaning")
    yield table(header, [row for top, row in rows if top not in OPERATIONAL])
    yield "## Operational keys"
    yield "These say how to run the experiment, and a resume may change them."
    yield table(header, [row for top, row in rows if top in OPERATIONAL])


def keys_of(section: Any, defaults: Any, module: Any, prefix: str = "") -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each key's top-level name, and its row."""
    for each in fields(section):
        key, default = prefix + each.name, defaults.get(each.name)
        if inner := section_of(each.type):
            yield from keys_of(inner, default, module, f"{key}.")
        else:
            meaning = module[section.__name__][each.name].docstring.value
            spelt = default if isinstance(default, str) else json.dumps(default)
            yield key.partition(".")[0], (f"`{key}`", f"`{spelt}`", meaning)


def sentence(text: str | None) -> str:
    assert text, "Each argument needs a help text."
    return f"{text[0].upper()}{text[1:]}."


def table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> str:
    first, *rest = (f"| {' | '.join(' '.join(cell.split()) for cell in row)} |" for row in [header, *rows])
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def pages() -> dict[Path, str]:
    package = griffe.load("toolkit", search_paths=[Path(toolkit.__file__).parents[1]])
    parts = {"api.md": api_page(package), "commands.md": commands_page(), "config.md": config_page(package)}
    return {FOLDER / name: "\n\n".join([*blocks, NOTICE]) + "\n" for name, blocks in parts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
