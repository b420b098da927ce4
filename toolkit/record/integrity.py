"""Check a run folder's files against each other."""

from toolkit.config.keys import has_identity
from toolkit.errors import abbreviate
from toolkit.record.folder import FINISHED, RunFolder
from toolkit.record.metrics import rows
from toolkit.record.provenance import source


def stored_problems(folder: RunFolder) -> list[str]:
    manifest = folder.read_manifest()
    problems = changes_to_copy(folder)
    if not has_identity(folder.read_config(), manifest.identity):
        problems.append("hparams.json is not the config that the run was made with")
    stored = {each.step: each for each in folder.checkpoints.newest_first()}
    damaged = [(each, damage) for each in stored.values() if (damage := each.damage())]
    # A live run may prune one meanwhile.
    problems += [f"{each.path.name}: {damage}" for each, damage in damaged if each.path.exists()]
    stored = {each.step: each for each in folder.checkpoints.newest_first()}
    last = 0
    for row in rows(folder.metrics):
        step = row["step"]
        if step not in (last + 1, 0):
            problems.append(f"metrics.jsonl goes from step {last} to step {step}")
        if (
            step in stored
            and stored[step].index
            and row.get("fingerprint") != stored[step].index["row"].get("fingerprint")
        ):
            problems.append(f"metrics.jsonl and {stored[step].path.name} disagree on the weights")
        last = step
    if last < max(stored, default=0):
        problems.append(f"metrics.jsonl ends at step {last}, before the last checkpoint")
    elif last and last not in stored and manifest.attempts[-1].status == FINISHED and folder.imports.exists():
        problems.append(f"the checkpoint of the last step, {last}, is missing")
    return problems


def changes_to_copy(folder: RunFolder) -> list[str]:
    edited = source.differing(source.recorded_hashes(folder), source.hashes_of_copy(folder))
    return [f"the record's copy of the source was edited: {abbreviate(edited)}"] if edited else []
