"""A seeded campaign of faults: `python tests/chaos/campaign.py --faults 200 --seed 0`.

Each run is struck again and again, and resumed on a random rank count and backend, until it finishes. It must end on
the reference's digest and rows, and leave no process. The seed fixes the faults, and the clock where they land.
Beside an S3 server, half of the faults go to runs that live in it, which `in_a_store.py` strikes.
The campaign moves into a mount namespace of its own, where a small tmpfs is the disk that fills up.
Its starts are forks of one process, unless --fresh-interpreters is given.
"""

import argparse
import contextlib
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from toolkit.record.metrics import last_step

sys.path.insert(0, str(Path(__file__).parents[1]))

import preloaded
from chaos.in_a_store import StoreCampaign
from harness import FRESH, ROOT, assert_same_run, copy_project, is_alive, rows, show, started, toolkit, wait_until
from stores import HAS_A_SERVER

EXPERIMENT = ("train", "tricky", "checkpoint.every=4", "checkpoint.keep=2")
EVIDENCE = ROOT / "build" / "chaos-failure"
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
STRIKES = [
    "kill the launcher",
    "kill a rank",
    "kill inside a save",
    "kill inside a shared save",
    "signal the launcher",
    "signal a rank",
    "fill the disk",
]
DAMAGES = [
    "flip a bit in a checkpoint",
    "truncate a checkpoint's file",
    "delete a checkpoint's file",
    "tear the last row",
]


class Campaign:
    def __init__(self, options, project, disk):
        self.random, self.project, self.disk = random.Random(options.seed), project, disk
        self.experiment = (*EXPERIMENT, f"steps={options.steps}")
        self.most_steps = options.strike_within
        self.seconds_to_start = 3 if options.fresh_interpreters else 0.4
        self.faults, self.strikes_by_backend = Counter(), Counter()
        self.history = []

    def train_through_faults(self, wanted):
        run, self.history = self.disk / "run", []
        while not self.attempt(run, self.random.choice(STRIKES) if self.faults.total() < wanted else None):
            if self.random.random() < 0.6:
                self.damage(run, self.random.choice(DAMAGES))
        return run

    def attempt(self, run, strike):
        """Whether the run finished. A strike counts only if it came in time to stop the run."""
        choose = self.random
        is_shared = strike == "kill inside a shared save"
        ranks, backend = choose.randint(1 + is_shared, 4), "fsdp" if is_shared else choose.choice(["exact", "fsdp"])
        layout = (f"nproc={ranks}", f"backend={backend}", f"workers={choose.choice([0, 0, 1])}", f"run_dir={run}")
        reached = show(run)["step"] if (run / "manifest.json").exists() else 0
        target, delay = reached + choose.randint(1, self.most_steps), choose.random()
        in_start_up = strike == "kill the launcher" and choose.random() < 0.25
        point = "share" if is_shared else choose.choice(["open", "os.rename", "shutil.rmtree"])
        env = {"KILL_IN_SAVE": f"{point} {target + -target % 4}"} if strike and "save" in strike else {}
        self.history.append(f"After step {reached}, with {' '.join(layout[:3])}: {strike} near step {target}")
        with started(*self.experiment, *layout, cwd=self.project, env=env) as process:
            if in_start_up:
                time.sleep(self.seconds_to_start * delay)
            elif strike and not env:
                wait_until(lambda: process.poll() is not None or last_step(run / "metrics.jsonl") >= target)
                time.sleep(0.05 * delay)
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):  # it has just finished
                self.strike(strike, psutil.Process(process.pid), delay)
            output = process.communicate(timeout=300)[0]
        wait_until(lambda: not leftovers(), seconds=10)
        (self.disk / "ballast").unlink(missing_ok=True)
        assert "Traceback" not in output, output
        if process.returncode:
            assert strike, output
            self.faults[strike] += 1
            self.strikes_by_backend[backend] += 1
            self.check_aftermath(run, strike, process.returncode, output)
        return process.returncode == 0

    def strike(self, strike, launcher, chance):
        number = STOP_SIGNALS[int(chance * 1000) % 3] if strike and "signal" in strike else signal.SIGKILL
        if strike in ("kill the launcher", "signal the launcher"):
            launcher.send_signal(number)
        elif strike in ("kill a rank", "signal a rank"):
            parent = [child for child in launcher.children() if "toolkit.launcher.parent" in child.cmdline()]
            ranks = parent[0].children()
            ranks[int(chance * len(ranks))].send_signal(number)
        elif strike == "fill the disk":
            with contextlib.suppress(OSError), (self.disk / "ballast").open("wb", buffering=0) as ballast:
                while True:
                    ballast.write(bytes(2**16))

    def check_aftermath(self, run, strike, code, output):
        if not (run / "manifest.json").exists():
            return
        # A process that is ending has left the namespace before it lets go of the lock.
        wait_until(lambda: show(run)["status"] != "running", seconds=10)
        summary = show(run)
        if "signal" in strike:
            assert (code, summary["checkpoints"][-1]) == (75, summary["step"]), output
        if strike == "fill the disk":
            assert "space" in output, output
            assert summary["checkpoints"] or summary["step"] < 20 or any(run.glob("checkpoints/damaged-*")), output

    def damage(self, run, damage):
        newest = max(run.glob("checkpoints/step-*"), default=None)
        if newest is None:
            return
        file = self.random.choice(sorted(newest.iterdir()))
        content = bytearray(file.read_bytes())
        if damage == "tear the last row":
            metrics = run / "metrics.jsonl"
            if last_step(metrics) < int(newest.name.removeprefix("step-")) or show(run)["status"] == "finished":
                return  # that row has been synced, so no crash can tear it
            os.truncate(metrics, metrics.read_bytes().rindex(b"\n") - self.random.randint(1, 40))
        elif damage == "flip a bit in a checkpoint" and content:
            content[self.random.randrange(len(content))] ^= 1 << self.random.randrange(8)
            file.write_bytes(content)
        elif damage == "truncate a checkpoint's file":
            os.truncate(file, len(content) // 2)
        else:
            file.unlink()
        self.faults[damage] += 1
        self.history.append(f"At {newest.name}: {damage}")

    def keep_evidence(self):
        shutil.rmtree(EVIDENCE, ignore_errors=True)
        shutil.copytree(self.disk, EVIDENCE, ignore=shutil.ignore_patterns("ballast"))
        (EVIDENCE / "faults.txt").write_text("\n".join(self.history))
        print(f"The run that failed is in {EVIDENCE}, with a list of its faults.")


def leftovers():
    """Whatever the campaign starts stays in its mount namespace."""
    found, ours = [], Path("/proc/self/ns/mnt").readlink()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            is_ours = Path(f"/proc/{process.pid}/ns/mnt").readlink() == ours and process.pid != os.getpid()
            if is_ours and not preloaded.is_a_server(process.cmdline()) and is_alive(process):
                found.append(process)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=300, help="the length of each run")
    parser.add_argument("--strike-within", type=int, default=20, help="the most steps from a start to its strike")
    parser.add_argument("--fresh-interpreters", action="store_true", help="start Python anew each time, as users do")
    parser.add_argument("--only", choices=["disk", "store"], help="where the runs live (default: both)")
    options = parser.parse_args()
    if "CHAOS_UNSHARED" not in os.environ:
        os.execvpe("unshare", ["unshare", "-rm", sys.executable, *sys.argv], os.environ | {"CHAOS_UNSHARED": "1"})
    if not HAS_A_SERVER and options.only != "disk":
        print("The store is not struck, since no S3 server is here. ../shared/tools/with-s3 starts one.")
        if options.only:
            sys.exit(2)
        options.only = "disk"
    with tempfile.TemporaryDirectory(prefix="chaos-") as scratch:
        os.environ.update(FRESH if options.fresh_interpreters else {}, TMPDIR=scratch)
        project, disk = copy_project(Path(scratch)), Path(scratch, "disk")
        disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", disk], check=True)
        campaign, runs, starts = Campaign(options, project, disk), 0, 0
        in_a_store, in_store = StoreCampaign(campaign, Path(scratch, "machines"), leftovers), 0
        try:
            toolkit(*campaign.experiment, "nproc=1", "run_dir=../reference", cwd=project)
            while campaign.faults.total() < options.faults:
                before = campaign.faults.total()
                is_stored = options.only == "store" or (not options.only and 2 * in_store < before)
                run = (in_a_store if is_stored else campaign).train_through_faults(options.faults)
                in_store += (campaign.faults.total() - before) * is_stored
                for ours, theirs in itertools.zip_longest(rows(run), rows(Path(scratch, "reference"))):
                    assert ours == theirs, f"{ours} is not {theirs}"
                assert_same_run(run, Path(scratch, "reference"))
                assert len(rows(run)) == options.steps + 1
                runs, starts = runs + 1, starts + len(show(run)["attempts"])
                print(f"Run {runs} ended on the reference digest; {campaign.faults.total()} faults so far", flush=True)
                shutil.rmtree(run)
        except Exception:
            campaign.keep_evidence()
            raise
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)
    for fault, count in sorted(campaign.faults.items()):
        print(f"{count:5}  {fault}")
    print("Strikes on each backend:", dict(campaign.strikes_by_backend))
    print(f"{campaign.faults.total()} faults in {runs} runs and {starts} starts: one digest, and no process left")


if __name__ == "__main__":
    main()
