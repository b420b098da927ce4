"""The files of a text corpus."""

from pathlib import Path

from toolkit import ToolkitError

_NOT_DATA = (".", "readme", "license", "licence")


def text_files(root: Path, suffixes: tuple[str, ...], wanted: str) -> list[Path]:
    """`root` itself, or the files in it. `wanted` says in a message what such a file is."""
    if not root.exists():
        raise ToolkitError(f"data.root is '{root}', which does not exist. Check the path; it counts from {Path.cwd()}.")
    found = (
        [path for path in root.iterdir() if not path.name.lower().startswith(_NOT_DATA)] if root.is_dir() else [root]
    )
    if files := sorted(path for path in found if path.suffix.lower() in suffixes and path.is_file()):
        return files
    raise ToolkitError(f"data.root is '{root}', but must be {wanted}, or a folder of them.")
