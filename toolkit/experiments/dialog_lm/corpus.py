"""Prepare the tokenizer and the windows in the run's folder: rank 0 makes them, and the others find them there."""

import hashlib
import os
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import toolkit
from toolkit.experiments.dialog_lm.cafe import cafe_lines
from toolkit.experiments.dialog_lm.dialogues import corpus_files
from toolkit.experiments.dialog_lm.settings import Settings, TokenizerSettings
from toolkit.experiments.dialog_lm.split import Split
from toolkit.experiments.dialog_lm.tokenizer import TurnTokenizer
from toolkit.experiments.dialog_lm.windows import Windows, cut_windows, write_windows

TOKENIZER, WINDOWS = Path("data", "tokenizer.json"), Path("data", "windows")
# The windows are the corpus in another form. This standard mark keeps them out of archives.
_CACHE_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"


class Corpus(NamedTuple):
    tokenizer: TurnTokenizer
    train: Windows
    val: Windows


def prepare_corpus(run: toolkit.Run, settings: Settings) -> Corpus:
    data, shape = settings.data, settings.model
    with run.main_first():
        files = corpus_files(data.root or _generated_corpus(run.dir / "data" / "cafe.jsonl"))
    split = cache(lambda: Split(files, data.held_out))
    tokenizer = TurnTokenizer(run.keep("tokenizer", lambda: _make_tokenizer(run, settings.tokenizer, split)))
    with run.main_first():
        stats = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        inputs = (stats, data.held_out, shape.context, shape.turns, tokenizer.definition)
        stamp = hashlib.sha256(repr(inputs).encode()).hexdigest()
        folder = run.dir / WINDOWS
        if run.mode != "train" and not _is_stamped(folder, stamp):
            folder = run.output_dir / WINDOWS  # evaluating other data must leave the run's own alone
        if run.is_main and not _is_stamped(folder, stamp):
            windows = (
                (side, window)
                for side, dialogue in split()
                for window in cut_windows(map(tokenizer.encode, dialogue), shape.context, shape.turns)
            )
            if run.mode == "train":
                _write_atomically(run.dir / TOKENIZER, tokenizer.definition)
            _replace_windows(folder, windows, stamp)
    return Corpus(tokenizer, Windows(folder, "train"), Windows(folder, "val"))


def _generated_corpus(path: Path) -> Path:
    if not path.exists():
        _write_atomically(path, "".join(cafe_lines()))
    return path


def _make_tokenizer(run: toolkit.Run, settings: TokenizerSettings, split: Callable[[], Split]) -> str:
    """Weights that exist already are tied to their tokenizer, so a new one would not fit them."""
    if not (run.config.get("init_digest") or any(run.dir.glob("checkpoints/step-*"))):
        return TurnTokenizer.train(split().training_turns(settings.characters), settings.vocabulary).definition
    if not (run.dir / TOKENIZER).exists():
        raise toolkit.ToolkitError(
            "The checkpoint that this run starts from holds no tokenizer, so its embeddings cannot be matched to "
            "tokens. Train its run again with this version of dialog_lm."
        )
    return (run.dir / TOKENIZER).read_text(encoding="utf-8")


def _is_stamped(folder: Path, stamp: str) -> bool:
    return (folder / "stamp").exists() and (folder / "stamp").read_text() == stamp


def _replace_windows(folder: Path, windows: Iterable[tuple[str, list[int]]], stamp: str) -> None:
    """The stamp goes first and comes last, so files that a kill cut short are never trusted."""
    (folder / "stamp").unlink(missing_ok=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "CACHEDIR.TAG").write_text(_CACHE_TAG)
    write_windows(folder, windows)
    for path in folder.iterdir():
        _flush(path)
    _write_atomically(folder / "stamp", stamp)


def _write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    _flush(partial)
    partial.replace(path)


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
