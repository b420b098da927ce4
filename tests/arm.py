"""toolkit on a real other architecture, with another torch and numpy: an emulated 64-bit Arm."""

import compileall
import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

from toolkit.record.provenance.toolkit_code import installed_files

from harness import SHARED

PYTHON = SHARED / "tools" / "arm-python"
needed = pytest.mark.skipif(not PYTHON.exists(), reason="needs ../shared/tools/arm-python")
# What it lacks of toolkit's needs and of transformers'.
_PACKAGES = """xxhash transformers tokenizers regex huggingface-hub httpx2 httpcore2 h11 anyio idna certifi truststore
    click typer"""


def _install(site):
    for name, path in installed_files().items():
        (site / "toolkit" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, site / "toolkit" / name)
    compileall.compile_dir(site, quiet=2)
    platforms = [f"--platform=manylinux{each}_aarch64" for each in ("2014", "_2_28")]
    wheels = [f"{name}=={version(name)}" for name in _PACKAGES.split()]
    options = ["-q", "--no-deps", "--only-binary=:all:", "--python-version=3.11", *platforms, "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *wheels], check=True)


def toolkit(once, *arguments, cwd):
    """Returns what the command printed."""
    words, env = [PYTHON, "-P", "-m", "toolkit", *arguments], os.environ | {"PYTHONPATH": str(once("arm", _install))}
    done = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True, timeout=3600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr
