"""The command of compose's trainer: train EXP with ARGS, or go on with its unfinished run."""

import os
import shlex
import sys
from pathlib import Path

from toolkit.config.compose import compose
from toolkit.config.keys import data_root
from toolkit.config.paths import typed_place
from toolkit.errors import ToolkitError
from toolkit.record.find import RUNS


def arguments() -> list[str]:
    try:
        words = shlex.split(os.environ.get("ARGS", ""))
    except ValueError as error:
        raise ToolkitError(f"ARGS cannot be split into words ({error}). Close its quotes.") from None
    # With device=auto, a container that lost its GPUs would go on with the CPU.
    device = ["device=cuda"] if os.environ.get("FLAVOR") == "cuda" else []
    return [os.environ["EXP"], *device, *words]


def check_paths(experiment: str, overrides: list[str]) -> None:
    """A run outside the mounted folders would be lost with the container."""
    config = compose(experiment, overrides).config
    place = typed_place(config["run_dir"] or str(RUNS))
    run_dir = place.resolve() if isinstance(place, Path) else RUNS.absolute()
    if not any(run_dir.is_relative_to(kept) for kept in (Path.cwd(), os.environ.get("OUTPUTS")) if kept):
        raise ToolkitError(
            f"{run_dir} lies outside the project, so the host would not keep it. "
            "Set OUTPUTS to the absolute path of a folder that holds it."
        )
    root = data_root(config)
    if root and not Path(root).exists() and not Path(root).resolve().is_relative_to(Path.cwd()):
        raise ToolkitError(f"data.root={root} is not in the container. Set DATA={Path(root).resolve()} to mount it.")


if __name__ == "__main__":
    try:
        given = arguments()
        # With options among them, only the command itself can tell which words are overrides.
        if not any(word.startswith("-") for word in given):
            check_paths(given[0], given[1:])
    except ToolkitError as refusal:
        print(f"error: {refusal}", file=sys.stderr)
        sys.exit(2)
    os.execvp("toolkit", ["toolkit", "train", "--resume", *given])
