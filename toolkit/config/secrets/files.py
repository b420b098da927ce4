"""Find where a config file spells out the values of keys that are named like secrets."""

import contextlib
import json
import re
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from toolkit.config.secrets.rules import Place, Span, children, is_secret, spans_within, stands_in, texts

# Parsing is slow, and most files have no such word.
_HINT = re.compile(r"key|token|pass|pw|pat(?![a-z])|secret|cred|auth(?!ors?\b)|login|curl|cookie|sig(\b|nat)", re.I)
_LITERAL = re.compile(
    r'''"""(?:\\.|[^\\])*?"{3,5}|\'\'\'.*?'{3,5}|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|#[^\n]*|(?<![\w.])\d{4,}(?![\w.])''',
    re.DOTALL,
)
_SETTING = re.compile(
    r"""(?<![\w.<-])(?=(?P<name>[\w.-]+)["']?[ \t]*[:?]?[:=][ \t]*"""
    r"""(?:"(?P<double>(?:\\.|[^"\\\n])*)"|'(?P<single>[^'\n]*)'|(?P<bare>[^\s"'{\[|>][^\r\n]{0,4096})))"""
)

# A key whose value is a list in brackets, or the lines that are indented below it.
_BLOCK = re.compile(
    r"""^(?=(?P<indent>[ \t]*)["']?(?P<name>[\w.-]+)["']?[ \t]*[:=][ \t]*"""
    r"""(?:\[(?P<list>[^\]]+)\]|[|>{]?[+-]?\r?\n(?P<lines>(?:(?P=indent)[ \t-].*\n?)+)))""",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Found:
    span: Span
    place: Place
    # As the parser reads it, which escapes and folded lines make differ from the file's text.
    value: str


def secrets_in_file(text: str) -> list[Found]:
    """JSON, TOML and YAML are parsed. Comments, and files that are none of these, are searched line by line."""
    found, numbers = [], dict[str, int]()
    for start, end in spans_within(text):  # each value needs a variable of its own to bring it back
        number = numbers.setdefault(text[start:end], len(numbers) + 1)
        found.append(Found((start, end), ("text", str(number)) if number > 1 else ("text",), text[start:end]))
    if not _HINT.search(text):
        return found
    # Not every parser takes these characters. Their stand-ins keep the positions.
    body = re.sub(r"^\ufeff|\r(?!\n)", "\n", text).replace("\xa0", " ")
    for read in (_in_json, _in_toml, _in_yaml):
        with contextlib.suppress(ValueError, yaml.YAMLError, RecursionError):
            comments = (comment.span() for comment in re.finditer(r"(?<!\S)#.*", body))
            return [*read(body), *(each for span in comments for each in _in_lines(body, span)), *found]
    return [*_in_lines(body, (0, len(body))), *_in_blocks(body), *found]


def _in_json(text: str) -> list[Found]:
    return _literals_of(json.loads(text, object_pairs_hook=_section), text, json.loads)


def _in_toml(text: str) -> list[Found]:
    return _literals_of(tomllib.loads(text), text, lambda literal: tomllib.loads(f"value = {literal}")["value"])


def _literals_of(content: Any, text: str, read: Callable[[str], Any]) -> list[Found]:
    """These parsers give no positions, so each literal is read again on its own."""
    places = {value: place for place, value in texts(content) if _is_written_out(place, value)}
    found = []
    for literal in _LITERAL.finditer(text) if places else []:
        is_key = text[literal.end() : literal.end() + 9].lstrip().startswith((":", "="))
        with contextlib.suppress(ValueError):
            if (value := str(read(literal[0]))) in places and not is_key:
                found.append(Found(_inside_quotes(text, literal.span()), places[value], value))
    return found


class _Scalar(str):
    node: yaml.Node


def _in_yaml(text: str) -> list[Found]:
    documents = [_content(node, {}) for node in yaml.compose_all(text, yaml.SafeLoader)]
    if not all(isinstance(document, dict | list | None) for document in documents):
        raise ValueError("YAML takes nearly any text for one long scalar")
    return [
        Found(_span_of(value.node, text), place, str(value))
        for document in documents
        for place, value in _scalars(document, (), set())
        if _is_written_out(place, value)
    ]


def _content(node: Any, known: dict[int, Any]) -> Any:
    """`known` keeps aliases from being expanded."""
    if id(node) not in known:
        known[id(node)] = None
        if isinstance(node, yaml.MappingNode):
            pairs = [(key.value, _content(item, known)) for key, item in node.value if isinstance(key.value, str)]
            known[id(node)] = _section(pairs)
        elif isinstance(node, yaml.SequenceNode):
            known[id(node)] = [_content(item, known) for item in node.value]
        elif not node.tag.endswith((":null", ":bool", ":float")):
            known[id(node)] = scalar = _Scalar(node.value)
            scalar.node = node
    return known[id(node)]


def _section(pairs: list[tuple[str, Any]]) -> Any:
    """A key that stands twice must not shield its first value."""
    section = dict(pairs)
    return section if len(section) == len(pairs) else [{key: value} for key, value in pairs]


def _scalars(value: Any, place: Place, seen: set[tuple[int, Place]]) -> Iterator[tuple[Place, _Scalar]]:
    name = tuple(key for key in place if not key.isdigit())[-1:]
    if isinstance(value, _Scalar):
        yield place, value
    elif value and (id(value), name) not in seen:
        seen.add((id(value), name))
        for _, inner, item in children(value, place):
            yield from _scalars(item, inner, seen)


def _span_of(node: Any, text: str) -> Span:
    start, end = node.start_mark.index, node.end_mark.index
    # Anchors, tags and a block's header stay, so that the copy is still YAML.
    lead = re.match(r"(?:[&!]\S*\s+)*" + (r"[|>].*\s*" if node.style in ("|", ">") else ""), text[start:end])
    span = (start + (lead.end() if lead else 0), start + len(text[start:end].rstrip()))
    return _inside_quotes(text, span) if node.style in ("'", '"') else span


def _inside_quotes(text: str, span: Span) -> Span:
    start, end = span
    quotes = (
        3
        if text.startswith(('"""', "'''"), start) and text[end - 3 : end] == text[start] * 3
        else int(text[start] in "\"'")
    )
    return start + quotes, end - quotes


def _in_lines(text: str, span: Span) -> Iterator[Found]:
    for setting in _SETTING.finditer(text, *span):
        place, start = tuple(setting["name"].split(".")), setting.start(str(setting.lastgroup))
        whole = setting[str(setting.lastgroup)].rstrip()
        # A token ends at the first blank; a password may hold some.
        for value in (whole, *whole.split()[:1]):
            if len(value) >= 6 and _is_written_out(place, value):
                yield Found((start, start + len(value)), place, value)
                break


def _in_blocks(text: str) -> Iterator[Found]:
    for block in _BLOCK.finditer(text):
        place, kind = (block["name"],), "list" if block["list"] else "lines"
        value = block[kind].strip()
        if _is_written_out(place, value):
            start = text.index(value, block.start(kind))
            yield Found((start, start + len(value)), place, value)


def _is_written_out(place: Place, value: str) -> bool:
    is_count = value.isdigit() and len(value) < 4
    return is_secret(place, value) and not (stands_in(value) or is_count)
