"""Read dialogues from text: turns with speaker labels, or DailyDialog's lines."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile
from pathlib import Path

from toolkit import ToolkitError
from toolkit.experiments.notices import notify
from toolkit.experiments.text_files import numbered_lines

# Each turn is "Speaker: text", or the text alone where the speaker is unknown.
Dialogue = list[str]
# A transcript may be endless. Cut up, it fits in memory and has parts that can be held out.
PASSAGE_TURNS = 16

_WIDE_COLON = "\uff1a"
_NAME = r"(#?\w[\w .,'\u2019\u00b7&#-]{0,39}?(?:\([^()]{1,40}\)|\uff08[^\uff09]{1,40}\uff09)?)"
_LABEL = re.compile(rf"{_NAME}[ \xa0]?(?::(?=\s|$)|{_WIDE_COLON})\s*(.*)")
# With no space after the colon. It is not a time of day, an address or a path.
_TIGHT_LABEL = re.compile(rf"{_NAME} ?:(?!(?<=\d:)\d|[/\\:])(.+)")
_MOST_WORDS_IN_TIGHT_LABEL = 3
_BEFORE_A_MARK = re.compile(rf"(.{{1,50}}?) ?[:\t{_WIDE_COLON}]")
_EARLY_MARK = re.compile(rf".{{1,50}}?(?::(?![\d/])|[\t{_WIDE_COLON}])")
_SEPARATOR = "---"
_END_OF_UTTERANCE, _END_OF_TURN = "__eou__", "__eot__"


def read_text(path: Path) -> Iterator[Dialogue]:
    stripped = ((f"{path}, line {number},", line.strip()) for number, line in numbered_lines(path))
    lines = dropwhile(lambda each: not each[1], stripped)
    if first := next(lines, None):
        every = chain([first], lines)
        yield from (marked_turns(*each) for each in every) if has_marks(first[1]) else labelled_turns(every, path)


def has_marks(text: str) -> bool:
    return _END_OF_UTTERANCE in text


def marked_turns(place: str, line: str) -> Dialogue:
    """DailyDialog ends each turn with a mark. The Ubuntu corpus has a second one, for turns of several utterances."""
    if line and not has_marks(line):
        raise ToolkitError(f"{place} has no {_END_OF_UTTERANCE}, unlike the first. End each of its turns with one.")
    turns = line.split(_END_OF_TURN if _END_OF_TURN in line else _END_OF_UTTERANCE)
    joined = ("\n".join(map(str.strip, turn.split(_END_OF_UTTERANCE))).strip() for turn in turns)
    return list(filter(None, joined))


def labelled_turns(lines: Iterable[tuple[str, str]], path: Path) -> Iterator[Dialogue]:
    """`lines` holds each line's place, for messages, and its text."""
    turns: list[list[str]] = []
    speakers: set[str] = set()
    after_blank, in_speech, has_notified = True, False, False
    for place, line in lines:
        # Below a label that stands alone, a speech runs to the next blank line: verse is full of colons.
        may_be_label = after_blank or not in_speech
        label = _label(line, speakers, turns[-1][0] if turns else None) if may_be_label else None
        if line == _SEPARATOR or (label and len(turns) == PASSAGE_TURNS):
            yield _joined(turns)
            turns = []
        if label:
            in_speech = not label[2]
            speakers.add(label[1])
            turns.append([label[1]] if in_speech else [label[1], label[2]])
        elif line not in ("", _SEPARATOR):
            if not turns:
                raise ToolkitError(f"{place} has no speaker: '{line[:40]}'. Begin it with a label such as 'Ann: '.")
            turns[-1].append(line)
            if not has_notified and (_names_one_of(speakers, line) or (may_be_label and _EARLY_MARK.match(line))):
                has_notified = True
                notify(
                    f"{place} continues the turn above it, as do the lines like it in {path.name}: '{line[:40]}'. "
                    "To begin a turn, write a blank line and then a plain label such as 'Ann: '."
                )
        after_blank = line in ("", _SEPARATOR)
    yield _joined(turns)


def _label(line: str, speakers: set[str], previous: str | None) -> re.Match[str] | None:
    if label := _LABEL.fullmatch(line):
        return label
    if not (label := _TIGHT_LABEL.fullmatch(line)) or label[1] in speakers or previous is None:
        return label
    # `key:value` within a turn is no label, so a new name must be written as the names around it are.
    words = label[1].split()
    is_name = len(words) == 1 if previous[0].islower() else not any(word[0].islower() for word in words)
    return label if is_name and len(words) <= _MOST_WORDS_IN_TIGHT_LABEL else None


def _names_one_of(speakers: set[str], line: str) -> bool:
    return bool((start := _BEFORE_A_MARK.match(line)) and start[1] in speakers)


def _joined(turns: list[list[str]]) -> Dialogue:
    return [(f"{speaker}: " + "\n".join(lines)).strip() for speaker, *lines in turns]
