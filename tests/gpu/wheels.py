"""`make wheels`: fetch the locked versions of what `make test-gpu` needs beside torch, to carry to a machine."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from start import ROOT, WHEELS, needs

# It is published only as source, and is pure Python.
_BUILT_HERE = "antlr4-python3-runtime"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", choices=["3.11", "3.12", "3.13"], help="the version on that machine")
    parser.add_argument("--processor", choices=["x86_64", "aarch64"], default="x86_64", help="that machine's")
    options = parser.parse_args()
    # torch's own wheels need glibc 2.28.
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    target = [f"--platform={each}_{options.processor}" for each in platforms] + [f"--python-version={options.python}"]
    with tempfile.TemporaryDirectory() as scratch:
        pins, fetched = Path(scratch, "pins.txt"), Path(scratch, "wheels")
        locked = re.findall(r"^[\w.-]+==[^\s;]+", (ROOT / "requirements" / "common.txt").read_text(), re.MULTILINE)
        pins.write_text("\n".join(locked))
        pip("wheel", "-c", pins, "--wheel-dir", fetched, _BUILT_HERE)
        pip("download", "-c", pins, "--only-binary=:all:", *target, "-f", fetched, "-d", fetched, "pip", *needs())
        shutil.rmtree(WHEELS, ignore_errors=True)
        shutil.copytree(fetched, WHEELS)
    megabytes = sum(each.stat().st_size for each in WHEELS.iterdir()) / 1e6
    print(
        f"{WHEELS} has {megabytes:.0f} MB for Python {options.python}. Copy it with the checkout to the GPU's machine."
    )


def pip(command, *arguments):
    if subprocess.run([sys.executable, "-m", "pip", command, "--quiet", *map(str, arguments)], check=False).returncode:
        sys.exit(f"error: pip {command} failed. It needs a network, and a Python that has pip.")


if __name__ == "__main__":
    main()
