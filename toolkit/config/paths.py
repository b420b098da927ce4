"""Paths as users type them."""

from pathlib import Path

from toolkit.errors import ToolkitError


def typed_path(text: str) -> Path:
    """A shell leaves the tilde in `--option=~/a` alone, and a config file has no shell."""
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ToolkitError(
            f"'{text}' begins with the home folder of an unknown user. Write ~/ for your own, or ./~ for a name that "
            "begins with a tilde."
        ) from None
