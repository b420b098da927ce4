"""What every replay says of the source that it runs, and how its finding gets into the record."""

import shlex
from collections.abc import Callable
from pathlib import Path

from toolkit.errors import ToolkitError, abbreviate
from toolkit.record.files import sha256_of
from toolkit.record.find import PackedRun, known_as
from toolkit.record.findings import DIFFERENT, Finding, append_finding, standing_of
from toolkit.record.folder import RunFolder
from toolkit.record.provenance.source import copies_by_base, recorded_hashes
from toolkit.record.provenance.source_files import CODE


def edited_files(original: RunFolder, project: Path) -> dict[str, Path]:
    """The working files of code that differ from the record's, by their names in its copy."""
    bases = {Path(copy).name: Path(base) for base, copy in copies_by_base(original, project).items()}
    edited = {}
    for name, recorded in recorded_hashes(original).items():
        tree, _, inside = name.partition("/")
        working = bases.get(tree, project) / inside
        if working.suffix in CODE and working.is_file() and sha256_of(working) != recorded:
            edited[name] = working
    return edited


def describe_source(original: RunFolder, project: Path, edited_source: bool) -> str:
    edited = [name.partition("/")[2] for name in edited_files(original, project)]
    if edited_source:
        since = f"Edited since the run: {abbreviate(edited)}." if edited else "None of the run's code files was edited."
        where = "" if project == Path.cwd() else f" in {project}"
        return f"The replay runs your working files{where}, with the recorded config. {since}"
    if not edited:
        return "The replay runs the recorded source."
    return (
        f"The replay runs the recorded source, not your edited {abbreviate(edited)}. To test the edits: "
        f"toolkit verify {shlex.quote(str(known_as(original)))} --edited-source"
    )


def point_to_tolerance(original: RunFolder) -> str:
    return (
        "A native run has its bits only on the machine that it had. To see how close this one comes: "
        f"toolkit verify {shlex.quote(str(known_as(original)))} --tolerance 1e-3"
    )


def keep_finding(folder: RunFolder, finding: Finding, say: Callable[[str], None]) -> None:
    """Add it to the record if that can be written, and say what it does to the guarantee."""
    if isinstance(folder, PackedRun):
        say("This finding is not kept, since an archive cannot be written.")
        return
    manifest = folder.read_manifest()
    before = standing_of(folder, manifest)
    try:
        append_finding(folder, finding)
    except ToolkitError as error:  # such as a store that this user may only read
        say(f"This finding is not kept. {error}")
        return
    except OSError as error:
        say(f"This finding is not kept, since {folder.findings} cannot be written ({error.strerror}).")
        return
    after = standing_of(folder, manifest)
    if after.guarantee != before.guarantee:
        say(f"The run's guarantee was '{before.guarantee}', and is now '{after.guarantee}'.")
    elif after.doubts and finding.outcome == DIFFERENT:
        say(
            "\n".join([f"The run stays '{after.guarantee}'. The number of ranks may be the cause:", *after.doubts])
            + f"\nTo test it on its own: toolkit verify {shlex.quote(str(known_as(folder)))} "
            f"nproc={manifest.attempts[-1].nproc}"
        )
