"""Print what a run records of its image: `describe_image.py FLAVOR BASE_IMAGE BASE_DIGEST`, during the build."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from toolkit.record.files import now, sha256_of


def hash_of_files(paths: Iterable[Path]) -> str:
    files = sorted(path for path in paths if path.is_file() and path.suffix != ".pyc")
    return hashlib.sha256("".join(f"{sha256_of(path)}  {path}\n" for path in files).encode()).hexdigest()


if __name__ == "__main__":
    flavor, base, base_digest = sys.argv[1:]
    description = {
        "flavor": flavor,
        "built": now(),
        "base": base,
        "base_digest": base_digest or base.partition("@")[2] or None,
        "system_packages_sha256": hashlib.sha256(subprocess.check_output(["dpkg-query", "--show"])).hexdigest(),
        "locks_sha256": hash_of_files(Path("requirements").glob("*.txt")),
        "source_sha256": hash_of_files([*Path("toolkit").rglob("*"), *Path("cfgs").rglob("*")]),
    }
    print(json.dumps(description, indent=2))
