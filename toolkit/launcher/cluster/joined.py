"""Work in a world that another tool started. Rank 0's launcher leads: it alone writes the record and decides."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from toolkit.config.secrets.hiding import Secrets
from toolkit.launcher import infiniband
from toolkit.launcher.cluster.environment import find_rank
from toolkit.launcher.cluster.heartbeat import Heartbeat
from toolkit.launcher.cluster.own_folder import with_own_folder
from toolkit.launcher.cluster.rendezvous import Rendezvous, RendezvousLost
from toolkit.launcher.console import Console
from toolkit.launcher.placement import rank_environment
from toolkit.launcher.supervisor import Outcome, supervise
from toolkit.launcher.waiting import waiting
from toolkit.protocol.events import Listener
from toolkit.protocol.job import Job, Store
from toolkit.record.folder import FAILED, FINISHED, INTERRUPTED
from toolkit.record.provenance.machine import AFFECTS_BITS

# A network file system may take this long to show a new file on another machine.
_VISIBLE_SECONDS = 65
_STRAGGLER_SECONDS = 20
_led: ContextVar[Rendezvous | None] = ContextVar("led", default=None)
_joining = threading.Lock()


def join() -> Rendezvous | None:
    """A process is one rank, so it joins once."""
    with _joining:
        return _join_once()


@cache
def _join_once() -> Rendezvous | None:
    info = find_rank(os.environ)
    return Rendezvous(info) if info else None


def joined_size() -> int | None:
    """The number of ranks, while this launcher leads a joined world."""
    return rendezvous.size if (rendezvous := _led.get()) else None


@contextlib.contextmanager
def leading(rendezvous: Rendezvous) -> Iterator[None]:
    """Jobs that this thread launches in the block run on all of the world's ranks."""
    token = _led.set(rendezvous)
    try:
        yield
    finally:
        _led.reset(token)


def launch_job(
    job: Job,
    environment: dict[str, str],
    secrets: Secrets,
    console: Console,
    on_event: Listener = lambda event: None,
    lock: int | None = None,
) -> Outcome:
    """Run `job` on ranks of our own or, while `leading`, on the world's."""
    rendezvous = _led.get()
    if rendezvous is None or job.replay:  # other machines see neither a replay's folder nor its sandbox
        return supervise(job, environment, secrets, console, on_event, lock)
    topic, info = rendezvous.next_topic(), rendezvous.info
    if job.device == "cuda" and not info.one_node and (obstacle := infiniband.obstacle()):
        console.say(obstacle)
    job = replace(job, store=Store(info.store_host, info.port, f"{rendezvous.prefix}{topic}/ranks"))
    token = Path(job.log_dir, "." + rendezvous.prefix.replace("/", "-"))
    token.touch()
    try:
        affecting = {name: value for name, value in environment.items() if AFFECTS_BITS.fullmatch(name)}
        rendezvous.put(topic, {"job": asdict(job), "environment": affecting, "token": str(token)})
        refusal = _get_ready(rendezvous, topic, None)
    finally:
        token.unlink()
    if refusal:
        return Outcome(FAILED, refusal, refusal, bad_input=True)
    own = _supervise_own_rank(rendezvous, topic, job, environment, secrets, console, on_event, lock)
    try:
        return _first_cause(
            [Outcome(**each) for each in rendezvous.collect(f"{topic}/outcome", _STRAGGLER_SECONDS).values()]
        )
    except RendezvousLost:
        return own


def follow(rendezvous: Rendezvous, secrets: Secrets) -> Any:
    """Run this rank's part of each job that the leader launches. Returns the leader's last word."""
    while "job" in (message := rendezvous.wait_for(topic := rendezvous.next_topic())):
        job, token, refusal = Job.from_json(message["job"]), Path(message["token"]), None
        if not job.url:
            refusal = _why_not_shared(rendezvous, job, token)
        elif not (token.exists() and Path(job.project).is_dir()):
            job = with_own_folder(job, f"{rendezvous.prefix}{topic}".replace("/", "-"))
        if not _get_ready(rendezvous, topic, refusal):
            environment = rank_environment(job.keys, message["environment"])
            _supervise_own_rank(rendezvous, topic, job, environment, secrets, Console("file", Path(os.devnull)))
    rendezvous.put(f"{topic}/heard/{rendezvous.rank}", True)
    return message["end"]


def dismiss(rendezvous: Rendezvous, last_word: Any) -> None:
    """The leader may be serving the store, so it stays until the others have heard."""
    with contextlib.suppress(RendezvousLost):
        rendezvous.put(topic := rendezvous.next_topic(), {"end": last_word})
        rendezvous.put(f"{topic}/heard/0", True)
        rendezvous.collect(f"{topic}/heard", 5)


def _why_not_shared(rendezvous: Rendezvous, job: Job, token: Path) -> str | None:
    deadline = time.monotonic() + (_VISIBLE_SECONDS if Path(job.run_dir).parent.exists() else 5)
    with waiting(f"Rank {rendezvous.rank} is waiting for rank 0's files to appear in {job.run_dir}"):
        while not token.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
    unseen = job.run_dir if not token.exists() else None if Path(job.project).is_dir() else job.project
    return unseen and (
        f"Rank {rendezvous.rank}, on {socket.gethostname()}, does not see rank 0's folder {unseen}. The run and the "
        "project must lie on a file system that all machines share, at the same path, unless run_dir names an object "
        "store."
    )


def _get_ready(rendezvous: Rendezvous, topic: str, refusal: str | None) -> str | None:
    """The first refusal of any launcher."""
    rendezvous.put(f"{topic}/ready/{rendezvous.rank}", refusal or "")
    if rendezvous.rank == 0:
        rendezvous.put(f"{topic}/go", next(filter(None, rendezvous.collect_all(f"{topic}/ready")), ""))
    return str(rendezvous.wait_for(f"{topic}/go")) or None


def _supervise_own_rank(
    rendezvous: Rendezvous,
    topic: str,
    job: Job,
    environment: dict[str, str],
    secrets: Secrets,
    console: Console,
    on_event: Listener = lambda event: None,
    lock: int | None = None,
) -> Outcome:
    heartbeat = Heartbeat(rendezvous, topic)
    chosen = {name: value for name, value in os.environ.items() if name.endswith("_SOCKET_IFNAME")}
    environment = {name: value for name, value in environment.items() if not name.endswith("_SOCKET_IFNAME")}
    outcome = supervise(
        job, environment | rendezvous.network_settings | chosen, secrets, console, on_event, lock, heartbeat
    )
    with contextlib.suppress(RendezvousLost):
        heartbeat.stop()
        rendezvous.put(f"{topic}/outcome/{rendezvous.rank}", asdict(outcome))
        if outcome.status != FINISHED and not outcome.saved:
            rendezvous.put(f"{topic}/ended", f"Rank {rendezvous.rank} ended early.")
    return outcome


def _first_cause(outcomes: list[Outcome]) -> Outcome:
    unfinished = [each for each in outcomes if each.status != FINISHED]
    # A rank that a stop signal ended is the cause of the others' errors; one that saved first is the cause of none.
    first = min(
        unfinished, key=lambda each: (each.status == INTERRUPTED and each.saved, each.time), default=outcomes[0]
    )
    return replace(first, stop_requested=any(each.stop_requested for each in outcomes))
