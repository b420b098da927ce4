"""`init_from=RUN[@STEP]`: find the weights that a new run starts from, and make their digest a part of its config."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from toolkit.config.compose import Experiment
from toolkit.config.files import HPARAMS
from toolkit.config.keys import BRANCH_DIGEST, INIT_DIGEST, INIT_KEY
from toolkit.config.paths import names_a_store, typed_place, with_home
from toolkit.errors import ToolkitError
from toolkit.record.find import RUNS, find_run, folder_for, runs_at_or_under, runs_under
from toolkit.record.folder import INIT_FROM, Manifest, Parent, RunFolder
from toolkit.record.inheritance import HeldCheckpoint, hold, weights_of
from toolkit.record.provenance.source_names import unread_keys

_WITH_STEP = re.compile(r"(.+)@(\d+|best|last)")
_CHECKPOINT = re.compile(r"(.+)/checkpoints/step-(\d+)/?")
# As in nanoGPT, whose configs many projects have taken over.
_NO_RUN = re.compile(r"scratch|resume|gpt2[\w-]*")
_SHORTEST_ID = 4


@dataclass(frozen=True)
class InitialWeights:
    parent: Parent
    checkpoint: HeldCheckpoint


def pin_weights(
    experiment: Experiment, goes_on: bool, known: dict[str, InitialWeights | None] | None = None
) -> InitialWeights | None:
    """`goes_on`: the start may continue an earlier run. The runs of a sweep share what is `known`."""
    config, known = experiment.config, {} if known is None else known
    # A past run's config starts a new run, from the first step.
    config.pop(BRANCH_DIGEST, None)
    config.pop(INIT_DIGEST, None)
    if not (text := _as_typed(experiment)):
        return None
    if (key := f"{experiment.keys.entry} {text}") not in known:
        known[key] = _find(experiment, text, goes_on)
    if weights := known[key]:
        config.update({INIT_KEY: text, INIT_DIGEST: weights.parent.digest})
    return weights


def parent_at(kind: str, manifest: Manifest, checkpoint: HeldCheckpoint) -> Parent:
    step, digest = checkpoint.step, checkpoint.index["digest"]
    return Parent(kind, manifest.id, manifest.name, step, digest, parent=manifest.parent, makers=manifest.makers())


def _as_typed(experiment: Experiment) -> str:
    """Hydra takes an id such as 00123456 or 1234e567 for a number."""
    value = experiment.keys.init_from
    if isinstance(value, str) or value is None or value is False:
        return value or ""
    lines = (each.lstrip("+").partition("=") for each in reversed(experiment.hydra_job.overrides))
    return next((text for key, _, text in lines if key == INIT_KEY), json.dumps(value))


def _find(experiment: Experiment, text: str, goes_on: bool) -> InitialWeights | None:
    if (past := experiment.files.get(HPARAMS)) and (weights := _kept_by([RunFolder(past.parent)], text)):
        return weights
    name, which = _split(text.replace("${hydra:runtime.cwd}", "."))
    try:
        folder, refusal = find_run(name), None
    except ToolkitError as error:
        if error.may_pass:  # so it says nothing about what the value means
            raise
        folder, refusal = None, error
    if (folder is None or name == "latest") and (weights := _of_an_earlier_start(experiment, text, goes_on)):
        return weights
    if _is_the_experiments_own(experiment, text, folder is not None):
        experiment.notices.append(f"{INIT_KEY}={text} is the experiment's own setting, so toolkit loads no weights.")
        return None
    if folder is None:
        raise ToolkitError(
            f"{INIT_KEY}={text}: {refusal} If '{INIT_KEY}' is your own key, read it by its name in your code."
        )
    try:
        checkpoint = hold(folder, which, weights_only=True)
    except ToolkitError:
        if weights := _of_an_earlier_start(experiment, text, goes_on):
            return weights
        raise
    return InitialWeights(parent_at(INIT_FROM, folder.read_manifest(), checkpoint), checkpoint)


def _of_an_earlier_start(experiment: Experiment, text: str, goes_on: bool) -> InitialWeights | None:
    """A second start must find its run, although the parent is pruned or gone by now, or the latest run is another."""
    run_dir = typed_place(experiment.keys.run_dir or str(RUNS))
    return _kept_by(runs_at_or_under([run_dir]) if goes_on else [folder_for(run_dir)], text, experiment.name)


def _split(text: str) -> tuple[str, str]:
    found = _WITH_STEP.fullmatch(text) or _CHECKPOINT.fullmatch(text)
    return (found[1], found[2]) if found and not RunFolder(Path(text)).holds_a_run() else (text, "best")


def _is_the_experiments_own(experiment: Experiment, text: str, names_a_run: bool) -> bool:
    """Code that reads the key may only be asking whether it fine-tunes, so the value counts too."""
    if _WITH_STEP.fullmatch(text):
        return False
    unread = unread_keys([INIT_KEY, text], experiment.config, Path.cwd(), experiment.given_class)
    if INIT_KEY in unread:
        return not names_a_run and bool(_NO_RUN.fullmatch(text))
    if names_a_store(text):
        return not names_a_run
    path = with_home(text)
    if names_a_run and not (RunFolder(path).holds_a_run() or (path.suffix and path.is_file())):
        # A checkpoint's folder is there to be loaded by the code, and a word that the code names is one of its choices.
        return bool(_CHECKPOINT.fullmatch(text)) or text not in unread or len(text) < _SHORTEST_ID
    return not (names_a_run or _is_a_mistyped_run(Path(text)))


def _is_a_mistyped_run(path: Path) -> bool:
    return path.parent.name == RUNS.name and not path.exists() and any(runs_under(path.parent))


def _kept_by(folders: list[RunFolder], text: str, name: str | None = None) -> InitialWeights | None:
    """The weights that the newest of these runs got for the same value."""
    found = []
    for folder in folders:
        try:
            manifest, keys = folder.read_manifest(), folder.read_keys()
        except ToolkitError:
            continue
        if keys.init_digest and keys.init_from == text and name in (None, manifest.name):
            parents = [
                each for each in (manifest.parent.lineage() if manifest.parent else []) if each.kind == INIT_FROM
            ]
            found += [(manifest.created, parent, folder) for parent in parents[:1]]
    if not found:
        return None
    _, parent, folder = max(found, key=lambda each: each[0])
    return InitialWeights(parent, HeldCheckpoint(weights_of(folder).at(parent.step)))
