"""Errors that users can act on. They are shown as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class ToolkitError(Exception):
    """Bad input or a refused request. Its message is shown once, without a traceback. Your code may raise it too."""

    exit_code = 2
    # The same request may well succeed later.
    may_pass = False


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence (with a leading space) that names the nearest known word, or "" if none is near."""
    nearest = get_close_matches(word, list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def abbreviate(names: Iterable[str], most: int = 5) -> str:
    """Join names for a message, counting those past `most` instead of listing them."""
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
