"""The campaign's faults for a run that lives in a store: lost machines, late wakers, and the store's own troubles."""

import contextlib
import itertools
import shutil
import time

import psutil

from toolkit.record.metrics import last_step
from toolkit.store.client import Client
from toolkit.store.head import Head
from toolkit.store.pieces import PIECES, pieces_in

from harness import copy_project, show, started, toolkit, wait_until
from stores import DEAF, DOWN, HUNG, SLOW, UP, Relay, listing_of, new_url, stored_step

LOSS, SLEEP = "lose the machine and its disk", "wake a writer late"
STRIKES = [*[LOSS] * 4, SLEEP, "kill the launcher", "kill a rank", "signal the launcher"]
TROUBLES = {DOWN: "cut the store off", HUNG: "hang the store", SLOW: "slow the store", DEAF: "lose the store's replies"}


class StoreCampaign:
    def __init__(self, campaign, disks, leftovers):
        self.campaign, self.random, self.faults = campaign, campaign.random, campaign.faults
        self.disks, self.leftovers = disks, leftovers
        self.numbers, self.project = itertools.count(), None

    def train_through_faults(self, wanted):
        """Returns a local copy of what the store has in the end."""
        self.url, self.campaign.history = new_url(), []
        self.lose_the_disk()
        while not self.attempt(self.random.choice(STRIKES) if self.faults.total() < wanted else None):
            wait_until(lambda: not self.leftovers(), seconds=10)
        self.check_the_store()
        toolkit("unpack", self.url, self.campaign.disk / "run", cwd=self.project)
        return self.campaign.disk / "run"

    def lose_the_disk(self, keeps_it=False):
        if self.project and not keeps_it:
            shutil.rmtree(self.project.parent, ignore_errors=True)  # the killed may still be ending
        self.project = copy_project(self.disks / str(next(self.numbers)))

    def attempt(self, strike, on_taking_over=lambda: None):
        """Whether the run finished."""
        choose, project, before = self.random, self.project, stored_step(self.url)
        backend = choose.choice(["exact", "fsdp"])
        layout = f"nproc={choose.randint(1, 3)}", f"backend={backend}", f"run_dir='{self.url}'"
        target = max(before, self.local_step()) + choose.randint(4, self.campaign.most_steps + 4)
        (marker := project.parent / "waiting").unlink(missing_ok=True)
        env = {"FAULT": f"wait {target} 0", "FAULT_ONCE": str(marker)} if strike else {}
        self.campaign.history.append(f"From stored step {before}, with {' '.join(layout)}: {strike} near step {target}")
        writer = self.writer()
        with Relay() as relay, started(*self.campaign.experiment, *layout, cwd=project, env=env | relay.env) as process:
            wait_until(lambda: process.poll() is not None or self.writer() != writer)
            while strike and process.poll() is None and not marker.exists():
                self.trouble(relay, chance=0.3)
            on_taking_over()
            while strike and process.poll() is None and choose.random() < 0.6:
                self.trouble(relay, chance=0.7)
            if strike == SLEEP and marker.exists():
                return self.sleep_through_a_takeover(process, relay, marker)
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):  # it has just finished
                how = "kill the launcher" if strike == LOSS else strike
                self.campaign.strike(how, psutil.Process(process.pid), choose.random())
            marker.write_text("go")
            output = process.communicate(timeout=300)[0]
        assert "Traceback" not in output, output
        assert stored_step(self.url) >= before
        self.check_the_store()
        if process.returncode == 2:  # a start needs the store
            assert "the store does not answer" in output, output
        elif process.returncode:
            assert strike, output
            self.faults[f"{strike}, with a store"] += 1
            self.campaign.strikes_by_backend[backend] += 1
        if process.returncode == 75:
            assert stored_step(self.url) == show(self.url)["step"] >= target - 1, output
        if process.returncode and (strike == LOSS or choose.random() < 0.3):
            self.lose_the_disk()
        return process.returncode == 0

    def trouble(self, relay, chance):
        """It counts only if a request has met it."""
        state = self.random.choice(list(TROUBLES)) if self.random.random() < chance else UP
        met, relay.state = relay.met[state], state
        time.sleep(self.random.expovariate(3))
        relay.state = UP
        if state != UP and relay.met[state] > met:
            self.faults[TROUBLES[state]] += 1
            self.campaign.history.append(TROUBLES[state])

    def sleep_through_a_takeover(self, process, relay, marker):
        """The requests that it has under way arrive late too."""
        relay.state, old = HUNG, self.project
        marker.write_text("go")
        time.sleep(self.random.random() / 4)
        asleep = [launcher := psutil.Process(process.pid), *launcher.children(recursive=True)]

        def tell_all(what):
            for each in asleep:
                with contextlib.suppress(psutil.NoSuchProcess):
                    what(each)

        def wake():
            relay.state = UP
            tell_all(psutil.Process.resume)

        tell_all(psutil.Process.suspend)
        time.sleep(0.2)  # or its last write, still on its way, would show the next writer that it lives
        self.lose_the_disk(keeps_it=True)
        has_finished = self.attempt(LOSS, on_taking_over=wake)
        output = process.communicate(timeout=300)[0]
        assert (process.returncode, "took over" in output) == (1, True), output
        self.faults[SLEEP] += 1
        self.check_the_store()
        shutil.rmtree(old.parent)
        return has_finished

    def writer(self):
        found = Head.read(Client(self.url))
        return found and found[0].writer

    def local_step(self):
        return max(map(last_step, self.project.glob("runs/.stored/*/metrics.jsonl")), default=0)

    def check_the_store(self):
        assert set(pieces_in(listing_of(self.url).values())) <= set(Client(self.url).names_below(PIECES))
