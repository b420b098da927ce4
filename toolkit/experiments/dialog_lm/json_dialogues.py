"""Read dialogues from JSON, under the keys that chat APIs and public corpora use."""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from toolkit import ToolkitError
from toolkit.experiments.dialog_lm.transcripts import PASSAGE_TURNS, Dialogue, has_marks, labelled_turns, marked_turns
from toolkit.experiments.notices import notify
from toolkit.experiments.text_files import numbered_lines

# In each list, the first key that an object has counts.
_TURNS_KEYS = (
    *("turns", "messages", "dialog", "dialogue", "conversations"),
    *("conversation", "utterances", "chat", "log", "contents", "content"),
)
_TEXT_KEYS = ("text", "content", "value", "utterance", "message", "parts")
_SPEAKER_KEYS = ("speaker", "role", "from", "name", "author", "sender", "agent", "character", "speaker_id", "user")
_CALL_KEYS = ("tool_calls", "function_call")
_COLLECTION_KEYS = ("data", "dialogues", "dialogs", *_TURNS_KEYS)
_DIALOGUE_ID = re.compile(r"(conv|conversation|dialog|dialogue|chat|session|thread)_?id", re.IGNORECASE)
_SYSTEM_PROMPT = re.compile(r"system(_?(prompt|message|instruction))?", re.IGNORECASE)
# Some corpora keep a part of the dialogue beside its list of turns.
_BESIDE_TURNS = ("speakers", "roles", "response", "chosen")
_REMEMBERED_IDS = 1000
_EXAMPLE = '{"turns": [{"speaker": "Ann", "text": "Hello."}, {"speaker": "Bo", "text": "Hi."}]}'
_SURROGATE = re.compile("[\ud800-\udfff]")

# Its place, for messages, and a dialogue or a single turn.
Record = tuple[str, Any]


def read_json_lines(path: Path) -> Iterator[Dialogue]:
    return _dialogues(_line_records(path), path)


def read_json(path: Path) -> Iterator[Dialogue]:
    try:
        document = _parse("".join(line for _, line in numbered_lines(path)), str(path))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # JSON lines are often named .json
            return read_json_lines(path)
        raise ToolkitError(
            f"{path}, line {error.lineno}, is not JSON ({error.msg}: column {error.colno}). Correct it."
        ) from None
    records = enumerate(_document_records(document), 1)
    return _dialogues(((f"{path}, entry {number},", record) for number, record in records), path)


def _line_records(path: Path) -> Iterator[Record]:
    for number, line in numbered_lines(path):
        place = f"{path}, line {number},"
        try:
            if line.strip():
                yield place, _parse(line.strip(), place)
        except json.JSONDecodeError as error:
            raise ToolkitError(
                f"{place} is not JSON ({error.msg}: column {error.colno}). Put one dialogue on each line, or all of "
                f"them in one array in a .json file: {_EXAMPLE}"
            ) from None


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ToolkitError(f"{place} is nested too deeply to read. Write each dialogue as {_EXAMPLE}") from None


def _document_records(document: Any) -> list[Any]:
    """A document is an array, an object that holds one, an object of dialogues by their ids, or one dialogue."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if (listed := _first_of(document, _COLLECTION_KEYS)) is None:
        are_dialogues = all(isinstance(each, dict) or _holds_turns(each) for each in document.values())
        return list(document.values()) if are_dialogues else [document]
    is_collection = isinstance(listed, list) and not any(isinstance(each, str) or _is_turn(each) for each in listed)
    return listed if is_collection else [document]


def _dialogues(records: Iterable[Record], path: Path) -> Iterator[Dialogue]:
    recent: deque[list[Any]] = deque(maxlen=_REMEMBERED_IDS)
    for (are_turns, identity), group in groupby(records, lambda record: _grouping(record[1])):
        if not are_turns:
            yield from (dialogue for place, record in group for dialogue in _from_record(record, place, path))
            continue
        if identity and identity in recent:
            notify(f"In {path}, turns with one dialogue's id stand apart, and count as several dialogues. Sort by id.")
        recent.append(identity)
        turns = (_turn(record, place, path) for place, record in group)
        while passage := list(islice(turns, None if identity else PASSAGE_TURNS)):
            yield passage


def _grouping(record: Any) -> tuple[bool, list[Any]]:
    """Whether the record is a single turn, and if so the id of its dialogue."""
    if not _is_turn(record) or _first_of(record, _SPEAKER_KEYS) is None:
        return False, []
    return True, [value for key, value in record.items() if _DIALOGUE_ID.fullmatch(key)]


def _is_turn(value: Any) -> bool:
    if not isinstance(value, dict) or _first_of(value, _TEXT_KEYS) is None:
        return False
    # `content` names both a turn's parts and, in Topical-Chat, a dialogue's turns.
    listed = [key for key in _TURNS_KEYS if value.get(key) is not None]
    return not listed or (listed == ["content"] and ("role" in value or isinstance(value["content"], str)))


def _holds_turns(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_turn, value))


def _from_record(record: Any, place: str, path: Path) -> Iterable[Dialogue]:
    turns = _first_of(record, _TURNS_KEYS) if isinstance(record, dict) else record
    for key in filter(_SYSTEM_PROMPT.fullmatch, record if isinstance(record, dict) else ()):
        if record[key]:
            notify(f"In {path}, the field {key} is left out. To train on it, make it each dialogue's first turn.")
    if isinstance(turns, list):
        for key in filter(record.get, _BESIDE_TURNS) if isinstance(record, dict) else ():
            notify(f"In {path}, the field {key} is left out. To train on it, write it into the turns.")
        return [[_turn(turn, f"{place} turn {number},", path) for number, turn in enumerate(turns, 1)]]
    if isinstance(turns, str) and isinstance(record, dict):  # a transcript, as in SAMSum
        lines = [(place, line.strip()) for line in _checked(turns, place).split("\n")]
        return [marked_turns(place, turns)] if has_marks(turns) else labelled_turns(lines, path)
    raise ToolkitError(f"{place} has no list of turns under {', '.join(_TURNS_KEYS)}. Write it as {_EXAMPLE}")


def _turn(turn: Any, place: str, path: Path) -> str:
    fields = turn if isinstance(turn, dict) else {"text": turn if isinstance(turn, str) else None}
    speaker, text = _first_of(fields, _SPEAKER_KEYS), _first_of(fields, _TEXT_KEYS)
    if isinstance(speaker, dict):
        speaker = _first_of(speaker, _SPEAKER_KEYS) or speaker
    if isinstance(text, list):
        text = "\n".join(filter(None, (_part(each, place, path) for each in text)))
    if calls := _first_of(fields, _CALL_KEYS):
        if text is None:
            text = json.dumps(calls, ensure_ascii=False)
        else:
            notify(f"In {path}, the tool calls of turns that also have a text are left out.")
    if not isinstance(text, str) or not isinstance(speaker, str | int | None):
        raise ToolkitError(f"{place} must be a string, or an object with a speaker's name and text, as in {_EXAMPLE}")
    if fields.get("name") and speaker == fields.get("role") != fields["name"]:
        notify(f"In {path}, a turn's role is its speaker, and its name is left out. To use that, rename it to speaker.")
    if speaker is None and (unread := sorted(fields.keys() - {*_TEXT_KEYS, *_SPEAKER_KEYS})):
        notify(f"In {path}, turns have no speaker. If one of {', '.join(unread)} names it, rename that to speaker.")
    return _checked(text.strip() if speaker in (None, "") else f"{str(speaker).strip()}: {text.strip()}".strip(), place)


def _part(part: Any, place: str, path: Path) -> str:
    text = _first_of(part, _TEXT_KEYS) if isinstance(part, dict) else part
    if isinstance(text, str):
        return text.strip()
    if not (isinstance(part, dict) and isinstance(part.get("type"), str)) or part["type"] == "text":
        raise ToolkitError(f'{place} has a part that is neither a string nor like {{"type": "text", "text": "Hi."}}.')
    notify(f"In {path}, parts of the type {part['type']} are left out, since the model reads only text.")
    return ""


def _checked(text: str, place: str) -> str:
    if _SURROGATE.search(text):
        raise ToolkitError(f"{place} has half of a \\u surrogate pair, such as a cut emoji. Remove it.")
    return text


def _first_of(fields: dict[str, Any], keys: Iterable[str]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)
