"""`toolkit pack`: write a run as one archive, and scan that archive for whatever would give its author away."""

import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from toolkit.archive import scrub
from toolkit.archive.formats import read_archive, write_archive
from toolkit.archive.index import ARCHIVE_FORMAT, CODE_FOLDER, INDEX, REQUIREMENTS, File, Index, Requirements
from toolkit.archive.private import Private
from toolkit.archive.requirements import as_text, requirements_of
from toolkit.archive.unpack import index_in, require_plausible_size
from toolkit.config.keys import flatten
from toolkit.errors import ToolkitError, abbreviate
from toolkit.record.files import sha256_of, sync
from toolkit.record.folder import RUNNING, RunFolder
from toolkit.record.integrity import stored_problems
from toolkit.record.provenance import toolkit_code
from toolkit.record.provenance.data_file import read_hashes
from toolkit.record.provenance.places import HUB
from toolkit.record.provenance.schema import read_provenance
from toolkit.record.provenance.source_files import CODE

Say = Callable[[str], None]
# Smaller files are stored each time, so that more of an archive is whole when it is unzipped by hand.
_WORTH_SHARING = 2**20
_MOST_FINDINGS = 20
# A change to any other file is news to the author.
_OUR_NOTES = ("cfgs/", "provenance/", "hparams.json", "manifest.json", "outputs.json", "script.json", "source.json")
_OF_THE_RECORD = re.compile(
    rf"(cfgs|checkpoints|overwritten|parent|provenance|source|weights|{CODE_FOLDER})(/.*)?|"
    r"(data|hparams|imports|manifest|outputs|result|script|source)\.json|(batches|broadcasts|metrics|verified)\.jsonl"
)


def pack(
    folder: RunFolder,
    target: Path,
    say: Say,
    checkpoints: Sequence[str] = (),
    keep: Sequence[str] = (),
    redact_code: bool = False,
) -> None:
    """`checkpoints` holds best, last, all or steps. `keep` holds texts that may stay in the archive."""
    manifest = folder.read_manifest()
    _require_free(target, folder)
    if folder.status(manifest) == RUNNING:
        raise ToolkitError(f"{folder.path} is still running. Pack it once it has ended, or stop it first.")
    steps, private = _choose_steps(folder, checkpoints, say), Private(folder, keep)
    requirements, code = needs_of(folder, say)
    with (
        tempfile.TemporaryDirectory(prefix="toolkit-pack-") as scratch,
        tempfile.TemporaryDirectory(prefix=".toolkit-pack-", dir=target.parent) as beside,
    ):
        copy, partial = RunFolder(Path(scratch)), Path(beside, target.name)
        _account_for_links(folder, scrub.link_parts(folder, steps, copy), say)
        # Checked first, since scrubbing renews some hashes.
        if problems := stored_problems(copy):
            raise ToolkitError(f"{folder.path} is damaged: {'; '.join(problems)}. Restore it from a copy of the run.")
        if not copy.part(CODE_FOLDER).exists():
            for name, path in code.items():
                scrub.link(copy.part(CODE_FOLDER) / "toolkit" / name, path)
        copy.part(REQUIREMENTS).write_text(as_text(requirements, read_provenance(folder)["versions"]["python"]))
        changed = scrub.scrub(copy, private, {*requirements.packages, *requirements.local}, redact_code)
        index = Index(format=ARCHIVE_FORMAT, requirements=requirements, scrubbed=changed, files=_describe(copy))
        copy.part(INDEX).write_text(index.model_dump_json(indent=1, exclude_none=True))
        stored = [INDEX, *(name for name, file in index.files.items() if not file.same_as)]
        write_archive(partial, target.name, {f"{manifest.id}/{name}": copy.part(name) for name in stored})
        require_plausible_size(index, partial.stat().st_size, target)
        _scan(partial, private)
        _say_changes(folder, copy, changed, private, say)
        if marked := scrub.code_with_secrets(copy):
            say(
                f"The archive lacks the secrets in {abbreviate(marked)}, so only someone who has them can run that "
                "code. To put a harmless text in their place, pack again with --redact-code."
            )
        sync(partial)
        partial.replace(target)
    held = (
        f"the checkpoint{'s' * (len(steps) > 1)} of step {abbreviate(map(str, steps), 10)}"
        if steps
        else "no checkpoint"
    )
    say(f"Wrote {target} ({target.stat().st_size / 1e6:,.1f} MB), with {held}.")
    if data := [label for label in read_hashes(folder) if not label.startswith(HUB)]:
        say(f"It does not hold the data that the run read, so send that too: {abbreviate(data, 10)}")
    but = f", apart from {abbreviate(keep)}" if keep else ""
    say(f"A scan of it found no user name, host, home folder, git remote, e-mail address or secret{but}.")


def needs_of(folder: RunFolder, say: Say) -> tuple[Requirements, dict[str, Path]]:
    """The packages and the files of toolkit with which to run it again. A run that was packed brings its own."""
    if folder.part(INDEX).exists():
        requirements = index_in(folder.part(INDEX).read_bytes(), folder.path).requirements
        code, which = toolkit_code.files_below(folder.part(CODE_FOLDER) / "toolkit"), "packed"
    else:
        requirements, code, which = requirements_of(folder), toolkit_code.installed_files(), "installed"
    provenance = read_provenance(folder)
    if provenance.get("toolkit_sha256") != toolkit_code.hash_of(code):
        say(
            f"The {which} toolkit is not the code that made this run (toolkit {provenance['versions']['toolkit']}), "
            "and takes its place. toolkit verify shows whether it gives the same bits."
        )
    return requirements, code


def _require_free(target: Path, folder: RunFolder) -> None:
    if target.is_dir() or not target.parent.is_dir():
        raise ToolkitError(f"-o is '{target}', but must name a file in a folder that exists, such as run.zip.")
    if os.path.lexists(target):
        raise ToolkitError(f"{target} exists already. Delete it, or give -o another name.")
    if target.resolve().is_relative_to(folder.path.resolve()):
        raise ToolkitError(f"{target} would lie in the run itself. Give -o a place outside {folder.path}.")


def _account_for_links(folder: RunFolder, links: list[Path], say: Say) -> None:
    names = [str(path.relative_to(folder.path)) for path in links]
    if needed := list(filter(_OF_THE_RECORD.fullmatch, names)):
        raise ToolkitError(
            f"pack follows no links, but these parts of {folder.path} are links: {abbreviate(needed)}. Put the files "
            "themselves there, or pack a copy that has them."
        )
    if names:
        say(f"These are links, so they are left out: {abbreviate(names, 20)}")


def _choose_steps(folder: RunFolder, wanted: Sequence[str], say: Say) -> list[int]:
    """The last is always among them, since it holds the run's digest."""
    stored = folder.checkpoints.newest_first()
    if not (stored or wanted):
        return []
    settings = folder.read_keys().checkpoint
    named = [each for each in wanted or ["best"] if each not in ("all", "last")]
    chosen = [folder.checkpoints.choose(each, settings, say) for each in named]
    return sorted({each.step for each in chosen + (stored if "all" in wanted else stored[:1])})


def _describe(copy: RunFolder) -> dict[str, File]:
    """Backwards, so that a shared file is stored in the newest checkpoint that has it."""
    files, first = {}, dict[str, str]()
    for name in sorted(scrub.names_in(copy), key=lambda name: (name.startswith("checkpoints/"), name), reverse=True):
        size, digest = copy.part(name).stat().st_size, sha256_of(copy.part(name))
        files[name] = File(size=size, sha256=digest, same_as=first.get(digest) if size >= _WORTH_SHARING else None)
        first.setdefault(digest, name)
    return dict(sorted(files.items()))


def _scan(archive: Path, private: Private) -> None:
    """Reads the finished file, so nothing depends on which parts scrubbing thought of."""
    findings: dict[str, None] = {}
    needs_consent = False
    for member in read_archive(archive):
        name = member.name.partition("/")[2]
        findings |= dict.fromkeys(f"the name of {name} holds {each}" for each in private.in_text(member.header))
        for line, each in private.in_file(name, member.content) if member.content else []:
            findings[f"{name}{f':{line}' if line else ''} holds {each}"] = None
            needs_consent |= scrub.needs_consent(name)
    if findings:
        rest = [f"and {len(findings) - _MOST_FINDINGS} more"] * (len(findings) > _MOST_FINDINGS)
        redact = "Code and the values of run.keep are rewritten only if you pass --redact-code.\n" * needs_consent
        raise ToolkitError(
            "\n  ".join(
                ["Nothing was written, since the archive would give you away:", *[*findings][:_MOST_FINDINGS], *rest]
            )
            + f"\n{redact}To let a text stay in the archive, pass --keep TEXT."
        )


def _say_changes(folder: RunFolder, copy: RunFolder, changed: list[str], private: Private, say: Say) -> None:
    old, new = flatten(folder.read_config()), flatten(copy.read_config())
    if keys := [key for key in old if repr(old[key]) != repr(new.get(key))]:
        say(f"Names and paths were replaced in these settings: {abbreviate(keys, 20)}")
    if files := [name for name in changed if not name.startswith(_OUR_NOTES)]:
        say(f"Names and paths were replaced in these files: {abbreviate(files, 20)}")
    names = (name for name in scrub.names_in(copy) if name.startswith(("source/", "overwritten/")))
    if others := [name for name in names if Path(name).suffix not in (*CODE, ".yaml", ".yml", ".toml", "")]:
        say(f"Beside the code, the archive has these files, which may hold data: {abbreviate(others, 20)}")
    if private.ordinary:
        words = abbreviate(private.ordinary)
        say(f"These names of users or hosts are ordinary words, so they may stay in code and settings: {words}")
