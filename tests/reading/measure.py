"""The timings of a long run: `PYTHONPATH=tests python tests/reading/measure.py RUN EMPTY_FOLDER`."""

import resource
import subprocess
import sys
import time
from pathlib import Path

from reading.folders import copy_run, drop_checkpoints, long_rows, write_rows

REPEATS = 3


def measure(label, arguments, folder):
    """The best wall and CPU time of a few starts."""
    walls, cpus = [], []
    for _ in range(REPEATS):
        before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        done = subprocess.run([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
        assert done.returncode in (0, 1)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        walls.append(time.perf_counter() - began)
        cpus.append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
    print(f"{label:28} {min(walls):5.2f} s  {min(cpus):5.2f} CPU-s  peak so far {after.ru_maxrss / 1024:.0f} MiB")


def main(run, folder):
    if not (folder / "runs").exists():
        for number in range(1000):
            copy_run(run, folder / "runs" / f"run{number}", seed=number)
        write_rows(drop_checkpoints(copy_run(run, folder / "long")), long_rows(10**6))
        write_rows(drop_checkpoints(copy_run(run, folder / "late")), long_rows(10**6, diverge_at=999_000))
    for line in ("--help", "show runs/run0", "ls runs/run0", "ls", "show long", "diff long late", "report long"):
        measure(f"toolkit {line}", ["-m", "toolkit", *line.split()], folder)
    measure("import torch", ["-c", "import torch"], folder)
    for name in ("long/metrics.jsonl", "report.html"):
        print(f"{name}: {(folder / name).stat().st_size:,} bytes")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
