"""Find what would give an author away. Scrubbing a record and scanning the finished archive both go by this."""

import os
import re
import shutil
import socket
import subprocess
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import IO

from toolkit.archive.placeholders import HOME, NOBODY, PROJECT, USER, blocks_of
from toolkit.config.keys import Config
from toolkit.config.secrets import rules
from toolkit.config.secrets.code import secrets_in_text
from toolkit.config.secrets.files import secrets_in_file
from toolkit.config.secrets.hiding import Secrets
from toolkit.config.secrets.spellings import spellings
from toolkit.config.toolkit_keys import toolkit_keys
from toolkit.record.folder import RunFolder
from toolkit.record.provenance.machine import user_name
from toolkit.record.provenance.schema import read_provenance
from toolkit.record.provenance.toolkit_code import installed_files

SECRET = "secret"
_GENERIC = {"admin", "debian", "local", "localdomain", "localhost", "root", "runner", "ubuntu", "user", "vm"}
# A word or a path may also begin after an escape such as \n.
_WORD = r"(?:(?<![^\W_])|(?<=\\[nt])){}(?![^\W_])"
_PATH_START = r"(?:(?<![\w.})\]~-])|(?<=\\[nt])|(?<=-[IL]))"
_PATH = re.compile(rf"{_PATH_START}[/~][^\s\"'`,;<>|]+")
_ANY_HOME = re.compile(rf"{_PATH_START}/(?:home|Users)/\w[\w.@-]*")
# The end must be a likely domain's, since `@` also multiplies matrices and names Hydra's packages.
_EMAIL = re.compile(
    r"(?<![\w.+-])[\w.+-]{2,64}@(?!self\.)(?:[A-Za-z0-9-]+\.)+"
    r"(?:com|org|net|edu|gov|mil|info|dev|example|[a-z]{2})(?![\w(\[]|\.\w)"
)
_PROSE = re.compile(r'""".*?"""|# [^\n]*', re.DOTALL)
_OF_TOOLKIT = re.compile(r"(^|/)toolkit/|^source/package/experiments/")
_PRINTABLE = re.compile(rb"[ -~]{16,}")
# Shorter text turns up in weights by chance.
_SHORTEST_IN_BINARY = 7
_HEAD, _BLOCK = 2**20, 2**24


@dataclass(frozen=True)
class Found:
    start: int
    end: int
    kind: str
    text: str
    placeholder: str

    def __str__(self) -> str:
        return "a secret" if self.kind == SECRET else f"the {self.kind} {self.text!r}"


@dataclass(frozen=True)
class _Known:
    kind: str
    text: str
    pattern: re.Pattern[str]
    placeholder: str = NOBODY


class Private:
    """The names of those who made a run or pack it, their paths, and anybody's e-mail address or secret."""

    def __init__(self, folder: RunFolder, keep: Collection[str] = ()) -> None:
        """`keep` holds texts that the author has declared harmless."""
        manifest, config = folder.read_manifest(), folder.read_config()
        self._keep = {text.lower() for text in keep}
        makers = [each.rpartition("@") for each in manifest.makers()]
        users = {user_name(), *(user for user, _, _ in makers)}
        people = users | _git_user(manifest.project) | {toolkit_keys(config).wandb.entity or ""}
        hosts = {socket.gethostname(), *(host for _, _, host in makers)}
        hosts |= {part for host in hosts for part in host.split(".", 1)}
        names = dict.fromkeys(hosts, "host") | dict.fromkeys(people, "name")
        names = {name: kind for name, kind in names.items() if name != NOBODY and re.search(r"[^\W\d]", name)}
        # A user may be called max or data. Such a word says nothing, and code needs it.
        self._in_toolkit = {name.lower() for name in names if _own_code_has(_word(name), name)}
        needed = {name for name in self._in_toolkit if _word(name).search(_own_code(bare=True))}
        self.ordinary = sorted(name for name in names if name.lower() in _GENERIC | needed)
        self._users = [_Known("name", name, _word(name), USER) for name in users & names.keys()]
        self._project = _paths("project's folder", {manifest.project, os.path.realpath(manifest.project)}, PROJECT)
        homes = _paths("home folder", {str(Path.home()), str(Path.home().resolve())}, HOME)
        secrets = {*Secrets.named_by(config).values.values(), *_written_out(config)}
        self._known = [
            # In a container, the home may be a folder of the system.
            *(each for each in homes if not _own_code_has(each.pattern, each.text)),
            *(_Known("git remote", each, _word(each)) for each in _remotes(folder)),
            *_spelt(SECRET, {each for each in secrets if len(each) > 5 and not rules.is_plain(each)}),
            *(each for name in names.keys() - self.ordinary for each in _spelt(names[name], {name})),
        ]

    def scrub(self, text: str) -> str:
        """The project's folder goes too, so that paths in it can follow the reader."""
        pieces, done = [], 0
        for each in self._find(text, self._project + self._known):
            pieces += [text[done : each.start], each.placeholder]
            done = each.end
        return "".join([*pieces, text[done:]])

    def scrub_config(self, text: str) -> str:
        """Also of the secrets that only their keys give away, which an earlier release may have copied."""
        spans = [each.span for each in secrets_in_file(text) if each.value.lower() not in self._keep]
        for start, end in reversed(rules.without_overlaps(spans)):
            text = text[:start] + ("0" if text[start:end].isdigit() else NOBODY) + text[end:]
        return self.scrub(text)

    def in_text(self, text: str) -> list[Found]:
        return self._find(text, self._known)

    def in_file(self, name: str, file: IO[bytes]) -> Iterator[tuple[int | None, Found]]:
        """Each with its line's number, unless the file is binary. A name that every toolkit holds tells nothing."""
        harmless = self._in_toolkit if _OF_TOOLKIT.search(name) else set()
        return ((line, each) for line, each in self._in_content(file) if each.text.lower() not in harmless)

    def _in_content(self, file: IO[bytes]) -> Iterator[tuple[int | None, Found]]:
        head = file.read(_HEAD)
        if is_text(head):
            lines = 1
            for block in chain([(head + file.readline()).decode(errors="surrogateescape")], blocks_of(file)):
                yield from ((lines + block.count("\n", 0, each.start), each) for each in self.in_text(block))
                lines += block.count("\n")
            return
        # Headers and metadata come first. In the numbers that follow, only long and known texts are looked for.
        yield from ((None, each) for each in self.in_text(b"\n".join(_PRINTABLE.findall(head)).decode()))
        long = {os.fsencode(each.text): each for each in self._known if len(each.text) >= _SHORTEST_IN_BINARY}
        rest = b""
        for chunk in chain([head], iter(partial(file.read, _BLOCK), b"")):
            joined, rest = rest + chunk, chunk[-4096:]
            for text, each in long.items():
                if text in joined and each.text.lower() not in self._keep:
                    yield None, Found(0, 0, each.kind, each.text, each.placeholder)

    def _find(self, text: str, known: list[_Known]) -> list[Found]:
        """In their order. Of those that overlap, the earliest and then the longest stands."""
        found: list[Found] = []
        for each in sorted(self._candidates(text, known), key=lambda each: (each.start, -each.end)):
            if each.start >= (found[-1].end if found else 0):
                found.append(each)
        return [each for each in found if each.text.lower() not in self._keep]

    def _candidates(self, text: str, known: list[_Known]) -> Iterator[Found]:
        def matches(each: _Known, start: int = 0, end: int = len(text)) -> Iterator[Found]:
            found = each.pattern.finditer(text, start, end)
            return (Found(*match.span(), each.kind, match[0], each.placeholder) for match in found)

        lower = text.lower()
        for user in (each for each in self._users if each.text.lower() in lower):
            yield from (each for path in _PATH.finditer(text) for each in matches(user, *path.span()))
        general = [_Known("home folder", start, _ANY_HOME, HOME) for start in ("/home/", "/users/")]
        for each in (*known, *general, _Known("e-mail address", "@", _EMAIL)):
            if each.text.lower() in lower:  # many times quicker than the pattern
                yield from matches(each)
        yield from (Found(*each.span, SECRET, each.value, NOBODY) for each in secrets_in_text(text))


def _written_out(config: Config) -> Iterator[str]:
    """An earlier release knew fewer secrets, and stored the others as they were."""
    found = (text[start:end] for place, text in rules.texts(config) for start, end in rules.secret_spans(place, text))
    return (each for each in found if not rules.stands_in(each))


def is_text(head: bytes) -> bool:
    return b"\0" not in head


@cache
def _own_code(bare: bool = False) -> str:
    """`bare` leaves out the comments and the built-in experiments, whose texts have people in them."""
    paths = (path for name, path in installed_files().items() if not (bare and name.startswith("experiments/")))
    code = b"".join(map(Path.read_bytes, paths)).decode(errors="replace").lower()
    return _PROSE.sub("", code) if bare else code


def _own_code_has(pattern: re.Pattern[str], text: str) -> bool:
    return text.lower() in _own_code() and bool(pattern.search(_own_code()))


def _word(text: str) -> re.Pattern[str]:
    return re.compile(_WORD.format(re.escape(text)), re.IGNORECASE)


def _spelt(kind: str, texts: set[str]) -> list[_Known]:
    return [_Known(kind, form, _word(form)) for text in texts for form in spellings(text)]


def _paths(kind: str, paths: set[str], placeholder: str) -> list[_Known]:
    forms = [form for path in paths - {"/"} for form in spellings(path)]
    # A path of one part may also be the end of another.
    starts = {form: _PATH_START * (form.count("/") == 1) for form in forms}
    return [
        _Known(kind, form, re.compile(rf"{starts[form]}{re.escape(form)}(?![\w-]|\.\w)"), placeholder) for form in forms
    ]


def _remotes(folder: RunFolder) -> set[str]:
    """Each as it was recorded, and its `owner/repository`, which all its other spellings hold."""
    count = len(folder.read_manifest().attempts)
    states = (read_provenance(folder, number)["git"] for number in range(1, count + 1))
    remotes = {git["remote"] for git in states if git and git["remote"]}
    return remotes | {"/".join(re.split("[/:]", each.rstrip("/").removesuffix(".git"))[-2:]) for each in remotes}


def _git_user(project: str) -> set[str]:
    if not shutil.which("git"):
        return set()
    command = ["git", "config", "--get-regexp", r"^user\.(name|email)$"]
    place = project if os.access(project, os.X_OK) else None
    listed = subprocess.run(command, cwd=place, capture_output=True, encoding="utf-8", errors="replace").stdout
    return {line.partition(" ")[2] for line in listed.splitlines()}
