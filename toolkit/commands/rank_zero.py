"""Do an action once, whether this process is alone or one of the ranks that torchrun or srun started."""

import hashlib
import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from toolkit.attempts.attempt import Ended
from toolkit.config.compose import Experiment
from toolkit.config.paths import typed_place
from toolkit.errors import ToolkitError, abbreviate
from toolkit.launcher.cluster import joined
from toolkit.launcher.cluster.rendezvous import Rendezvous
from toolkit.launcher.placement import choose_device
from toolkit.launcher.stopping import stoppable
from toolkit.launcher.supervisor import Outcome
from toolkit.launcher.warm import keeping_warm
from toolkit.record.find import folder_for, known_as
from toolkit.record.folder import FAILED, RunFolder
from toolkit.record.provenance import machine as provenance
from toolkit.record.provenance.drift import machine_changes
from toolkit.record.provenance.source import Snapshot, differing

_in_joined_launch = threading.Lock()


def on_rank_zero(experiment: Experiment, snapshot: Snapshot | None, action: Callable[[], Ended]) -> Ended:
    """Only rank 0's launcher does `action`; the others run their part of its jobs and learn how it ended.

    `experiment` and `snapshot` are as this process sees them. Ranks that disagree on them are refused.
    """
    rendezvous = joined.join()
    if rendezvous is None:
        with stoppable(), keeping_warm():
            return action()
    # The ranks match their launches by their order, which threads would not keep.
    if not _in_joined_launch.acquire(blocking=False):
        raise ToolkitError(
            "Under torchrun or srun, every rank works on one run at a time, but two threads launched runs. "
            "Launch them one after another, or start this script without torchrun or srun."
        )
    try:
        with stoppable(), keeping_warm():
            return _in_joined_world(rendezvous, experiment, snapshot, action)
    finally:
        _in_joined_launch.release()


def _in_joined_world(
    rendezvous: Rendezvous, experiment: Experiment, snapshot: Snapshot | None, action: Callable[[], Ended]
) -> Ended:
    topic = rendezvous.next_topic()
    rendezvous.put(f"{topic}/{rendezvous.rank}", _describe(experiment, snapshot))
    if rendezvous.rank:
        last_word = joined.follow(rendezvous, experiment.secrets)
        # Rank 0 shows the report, once.
        return Ended(folder_for(typed_place(last_word["path"])), replace(Outcome(**last_word["outcome"]), report=None))
    ended = Ended(RunFolder(Path()), Outcome(FAILED, "Rank 0 could not start the run.", bad_input=True))
    try:
        _refuse_disagreement(rendezvous.collect_all(topic))
        with joined.leading(rendezvous):
            ended = action()
        return ended
    finally:
        joined.dismiss(rendezvous, {"path": str(known_as(ended.folder)), "outcome": asdict(ended.outcome)})


def is_rank_zero() -> bool:
    rendezvous = joined.join()
    return rendezvous is None or rendezvous.rank == 0


def _describe(experiment: Experiment, snapshot: Snapshot | None) -> dict[str, Any]:
    try:
        device = choose_device(experiment.keys)
    except ToolkitError as error:
        return {"refusal": str(error)}
    code = {name: digest for name, digest in (snapshot.hashes() if snapshot else {}).items() if name.endswith(".py")}
    return {
        # Hashed, since a value may be a secret.
        "config": {key: hashlib.sha256(text.encode()).hexdigest() for key, text in experiment.spelling.items()},
        "code": code,
        "machine": provenance.collect(None, device, {}),
    }


def _refuse_disagreement(descriptions: list[dict[str, Any]]) -> None:
    ours = descriptions[0]
    for rank, theirs in enumerate(descriptions):
        if "refusal" in theirs:
            raise ToolkitError(f"On rank {rank}: {theirs['refusal']}")
        found = [
            f"{part}: {abbreviate(names)}"
            for part in ("config", "code")
            if (names := differing(ours[part], theirs[part]))
        ]
        if found := found + machine_changes(ours["machine"], theirs["machine"], imported=None):
            raise ToolkitError(
                f"Rank {rank} differs from rank 0 ({'; '.join(found)}). All ranks need the same command, code, "
                "libraries and kind of processor."
            )
