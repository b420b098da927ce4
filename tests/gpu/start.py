"""`make test-gpu`, with whichever Python runs this file. That needs torch, and nothing is installed into it.

What else it lacks comes from the wheels that `make wheels` has put into build/wheels, and goes to build/gpu-site.
The arguments are pytest's. This file imports only the standard library.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEELS, SITE = ROOT / "build" / "wheels", ROOT / "build" / "gpu-site"
REPORT = ROOT / "build" / "gpu-report.txt"
# Most of a claim's time goes to starting processes, of which it has up to four at once.
_CORES_FOR_A_CLAIM, _MOST_SIDE_BY_SIDE = 4, 4


def needs():
    """All but torch."""
    import tomllib  # not above, so that an older Python is told what is wrong

    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for_tests = ["hypothesis", "psutil", "pytest>=8", "pytest-xdist>=3.5"]
    return [each for each in dependencies if name_in(each) != "torch"] + for_tests


def name_in(requirement):
    return re.match(r"[\w.-]+", requirement)[0]


def main(arguments):
    version = "{}.{}".format(*sys.version_info)
    if sys.version_info < (3, 11) or not find_spec("torch"):
        lacks = f"is Python {version}, and toolkit needs 3.11 or later" if find_spec("torch") else "has no torch"
        sys.exit(f"error: {sys.executable} {lacks}. Name another: make test-gpu PYTHON=PATH")
    shutil.rmtree(SITE, ignore_errors=True)
    SITE.mkdir(parents=True)
    REPORT.unlink(missing_ok=True)
    remedy = f"On a machine with a network, run: make wheels FOR={version}. Then copy build/wheels to {WHEELS}."
    if any(WHEELS.glob("pip-*.whl")):
        add_from_wheels(remedy)
    elif absent := [name for name in map(name_in, needs()) if not any(metadata.distributions(name=name))]:
        sys.exit(f"error: {sys.executable} lacks {', '.join(absent)}. {remedy}")
    add_toolkit()
    path = [str(SITE)] * any(SITE.iterdir()) + os.environ.get("PYTHONPATH", "").split(os.pathsep)
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # a machine's own may do anything
    environment |= {"PYTHONPATH": os.pathsep.join(filter(None, path))} if any(path) else {}
    options = ["-q", "--tb=short", "-p", "xdist.plugin", "-p", "no:cacheprovider", "--dist=load", "--maxschedchunk=1"]
    options += [f"--numprocesses={side_by_side(environment)}", "--basetemp=build/gpu-records", f"--report={REPORT}"]
    os.chdir(ROOT)
    command = [sys.executable, "-P", "-m", "pytest", "tests/gpu", "--device=cuda", *options, *arguments]
    os.execve(sys.executable, command, environment)


def add_from_wheels(remedy):
    """The pip among the wheels does it, since this Python may have none."""
    pip = [sys.executable, f"{max(WHEELS.glob('pip-*.whl'))}/pip", "--isolated", "install", "--quiet", "--no-index"]
    pip += ["--find-links", str(WHEELS), "--no-cache-dir", "--disable-pip-version-check", "--root-user-action=ignore"]
    planned = subprocess.run([*pip, "--dry-run", "--report=-", *needs()], stdout=subprocess.PIPE, check=False)
    if planned.returncode:
        sys.exit(f"error: the wheels in {WHEELS} do not suffice for {sys.executable}. {remedy}")
    lacking = ["{name}=={version}".format(**each["metadata"]) for each in json.loads(planned.stdout)["install"]]
    if lacking and subprocess.run([*pip, "--no-deps", "--target", str(SITE), *lacking], check=False).returncode:
        sys.exit(f"error: the wheels could not be unpacked into {SITE}.")


def add_toolkit():
    """This checkout's, laid out as its wheel is, unless this Python imports it already."""
    found = find_spec("toolkit")
    if not (found and found.origin and Path(found.origin).resolve() == ROOT / "toolkit" / "__init__.py"):
        for source, target in (("toolkit", "toolkit"), ("cfgs", "toolkit/cfgs")):
            shutil.copytree(ROOT / source, SITE / target, ignore=shutil.ignore_patterns("__pycache__"))


def side_by_side(environment):
    """How many claims run at once; 0 for one at a time. NCCL's ranks should have their cards to themselves."""
    code = "from toolkit.record.provenance import hardware as h; print(h.usable_cores() * (len(h.gpus()) < 2))"
    asked = subprocess.run([sys.executable, "-P", "-c", code], env=environment, capture_output=True, text=True)
    if asked.returncode:
        sys.exit(f"error: {sys.executable} cannot import toolkit ({asked.stderr.strip().splitlines()[-1]}).")
    count = min(int(asked.stdout) // _CORES_FOR_A_CLAIM, _MOST_SIDE_BY_SIDE)
    return count if count > 1 else 0


if __name__ == "__main__":
    main(sys.argv[1:])
