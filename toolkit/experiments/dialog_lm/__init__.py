"""Pre-train a transformer on multi-turn dialogue, from JSONL or from text with speaker labels."""

from toolkit.experiments.dialog_lm.experiment import main

__all__ = ["main"]
