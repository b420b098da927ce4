"""Renew the locks from pyproject.toml and pins.txt: `lock.py UV [OPTION ...]`, with options for `uv pip compile`.

One resolution is cut up, so that a machine without a GPU can take another build of torch and share the rest.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent
# A package goes to the first lock whose pattern matches it.
LOCKS = {
    FOLDER / "uv.txt": r"uv==",
    FOLDER / "cuda.txt": r"(torch|triton|nvidia-[\w-]+|cuda-[\w-]+)==",
    FOLDER / "common.txt": r"",
}
HEADER = "# Written by make lock, from pyproject.toml and requirements/pins.txt.\n"


def resolve(uv: str, options: list[str]) -> list[str]:
    """Each requirement with its hashes."""
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as output:
        # uv keeps the versions that it finds in its output file, unless it is told to upgrade.
        Path(output.name).write_text("".join(lock.read_text() for lock in LOCKS if lock.exists()))
        command = [uv, "pip", "compile", "pyproject.toml", "-", "--all-extras", "-c", "requirements/pins.txt"]
        command += ["--universal", "--python-version", "3.11", "--generate-hashes", "--no-annotate", "--no-header"]
        command += ["--quiet", "--output-file", output.name, *options]
        if subprocess.run(command, input=b"uv", cwd=FOLDER.parent).returncode:
            sys.exit("The locks are unchanged. Make pyproject.toml and requirements/pins.txt agree.")
        return re.findall(r"^\w.*\n(?: .*\n)*", Path(output.name).read_text(), re.MULTILINE)


def write_if_changed(lock: Path, requirements: list[str]) -> None:
    text = HEADER + "".join(requirements)
    changed = not lock.exists() or lock.read_text() != text
    if changed:
        lock.write_text(text)
    print(f"{lock.name}: {len(requirements)} packages, {'renewed' if changed else 'unchanged'}")


if __name__ == "__main__":
    resolved = resolve(sys.argv[1], sys.argv[2:])
    for path, pattern in LOCKS.items():
        write_if_changed(path, [each for each in resolved if re.match(pattern, each)])
        resolved = [each for each in resolved if not re.match(pattern, each)]
