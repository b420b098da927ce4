"""Read dialogues from JSONL, or from text with speaker labels, one at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from toolkit import ToolkitError
from toolkit.experiments.text_files import text_files

# Each turn is "Speaker: text", or the text alone where the speaker is unknown.
Dialogue = list[str]

_SUFFIXES = (".jsonl", ".ndjson", ".txt")
_TURNS_KEYS = ("turns", "messages", "dialog", "dialogue", "conversations")
_TEXT_KEYS = ("text", "content", "value")
_SPEAKER_KEYS = ("speaker", "role", "from")
_EXAMPLE = '{"turns": [{"speaker": "Ann", "text": "Hello."}, {"speaker": "Bo", "text": "Hi."}]}'
_LABEL = re.compile(r"(\w[\w .,'&#-]{0,39}?) ?:(?:\s+(.*))?")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SEPARATOR = "---"
# A transcript may be endless. Cut up, it fits in memory and has parts that can be held out.
PASSAGE_TURNS = 16


def corpus_files(root: Path) -> list[Path]:
    return text_files(root, _SUFFIXES, "a .jsonl or .txt file of dialogue")


def read_dialogues(files: Iterable[Path]) -> Iterator[Dialogue]:
    for path in files:
        yield from filter(None, _from_text(path) if path.suffix.lower() == ".txt" else _from_jsonl(path))


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line's place, for messages, and its text."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                place = f"{path}, line {number},"
                if "\0" in line or _SURROGATE.search(line):
                    raise ToolkitError(f"{place} is not UTF-8 text. Save the file as UTF-8.")
                yield place, line.lstrip("\ufeff").strip()  # joined files have byte order marks in the middle
    except OSError as error:
        raise ToolkitError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None


def _from_jsonl(path: Path) -> Iterator[Dialogue]:
    for place, line in _lines(path):
        if not line:
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise ToolkitError(
                f"{place} is not JSON ({error.msg}: column {error.colno}). Put one dialogue on each line: {_EXAMPLE}"
            ) from None
        turns = _first_of(record, _TURNS_KEYS) if isinstance(record, dict) else record
        if not isinstance(turns, list):
            raise ToolkitError(f"{place} has no list of turns under {' or '.join(_TURNS_KEYS)}. Write it as {_EXAMPLE}")
        yield [_json_turn(turn, f"{place} turn {number},") for number, turn in enumerate(turns, 1)]


def _json_turn(turn: Any, place: str) -> str:
    fields = turn if isinstance(turn, dict) else {"text": turn}
    speaker, text = _first_of(fields, _SPEAKER_KEYS), _first_of(fields, _TEXT_KEYS)
    if not isinstance(text, str) or not isinstance(speaker, str | int | None):
        raise ToolkitError(f"{place} must be a string, or an object with a speaker's name and text, as in {_EXAMPLE}")
    said = text.strip() if speaker in (None, "") else f"{str(speaker).strip()}: {text.strip()}".strip()
    if _SURROGATE.search(said):
        raise ToolkitError(f"{place} has half of a \\u surrogate pair, such as a cut emoji. Remove it.")
    return said


def _first_of(fields: dict[str, Any], keys: Iterable[str]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _from_text(path: Path) -> Iterator[Dialogue]:
    turns: list[list[str]] = []
    after_blank, in_speech = True, False
    for place, line in _lines(path):
        # Below a label that stands alone, a speech runs to the next blank line: verse is full of colons.
        label = _LABEL.fullmatch(line) if after_blank or not in_speech else None
        if line == _SEPARATOR or (label and len(turns) == PASSAGE_TURNS):
            yield _joined(turns)
            turns = []
        if label:
            in_speech = not label[2]
            turns.append([label[1]] if in_speech else [label[1], label[2]])
        elif line not in ("", _SEPARATOR):
            if not turns:
                raise ToolkitError(f"{place} has no speaker: '{line[:40]}'. Begin it with a label such as 'Ann: '.")
            turns[-1].append(line)
        after_blank = line in ("", _SEPARATOR)
    yield _joined(turns)


def _joined(turns: list[list[str]]) -> Dialogue:
    return [(f"{speaker}: " + "\n".join(lines)).strip() for speaker, *lines in turns]
