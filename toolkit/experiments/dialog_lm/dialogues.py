"""Read dialogues from JSON or from text, one at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from toolkit.experiments.dialog_lm.json_dialogues import read_json, read_json_lines
from toolkit.experiments.dialog_lm.transcripts import Dialogue, read_text
from toolkit.experiments.text_files import text_files

_READERS = {".txt": read_text, ".json": read_json, ".jsonl": read_json_lines, ".ndjson": read_json_lines}


def corpus_files(root: Path) -> list[Path]:
    return text_files(root, (".jsonl", ".ndjson", ".txt"), ".json", "a .json, .jsonl or .txt file of dialogue")


def read_dialogues(files: Iterable[Path]) -> Iterator[Dialogue]:
    for path in files:
        yield from filter(None, _READERS[path.suffix.lower()](path))
