"""The paths outside its project that a job is known to use. These only choose what to copy and to redirect."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.protocol.job import Job
from toolkit.record.provenance.libraries import is_installed
from toolkit.replay.sandbox.reach import as_path
from toolkit.replay.sandbox.root import Subject

_PATH_IN_CODE = re.compile(r"""["' =>]((?:~|\.\.)?(?:/[\w.-]+)+)""")
_CACHE_VARIABLE = re.compile(r"(HF|TORCH|TORCHINDUCTOR|TRANSFORMERS|TRITON)_\w*(HOME|CACHE|DIR)")
# The first two say where the code and the replay's own folder are. A script's command is in its arguments too.
OWN_KEYS = ("entry", "run_dir", "command")


@dataclass(frozen=True)
class KnownPaths:
    # From the config, the arguments, the variables that the code reads, and relative paths in the code.
    named: list[Path]
    # Absolute paths in the code, which cannot be redirected.
    fixed: list[Path]
    caches: list[Path]
    # The names of the variables that lead to any of these.
    variables: list[str]

    @classmethod
    def of(cls, job: Job, environment: dict[str, str], subject: Subject) -> "KnownPaths":
        def paths(texts: list[str]) -> set[Path]:
            return {path for text in texts if (path := as_path(text, subject.project))}

        # toolkit's checkout may be the project, and its code names the system's folders and those of credentials.
        own = (each for each in subject.sources() if not is_installed(str(each[0]), str(subject.project)))
        sources = [os.fsdecode(content) for real, content in own if real.suffix in (".py", ".sh")]
        code = "\n".join([*sources, *(word for word in job.argv if " " in word)])
        literals, words = _PATH_IN_CODE.findall(code), set(re.findall(r"\w+", code))
        # Search paths and the places of installed software are for reading.
        read = [
            name
            for name in sorted(words & environment.keys())
            if not name.endswith("PATH") and not os.path.exists(f"{environment[name]}/bin")  # noqa: PTH110
        ]
        named = {*named_by(job.argv, subject.project)} | paths(
            _texts([value for key, value in job.config.items() if key not in OWN_KEYS])
            + [environment[name] for name in read]
            + [text for text in literals if not text.startswith("/")]
        )
        # Comments name paths too, so a bare /tmp or /usr is passed over.
        fixed = paths([text for text in literals if text.startswith("/") and text.count("/") > 1]) - named
        of_caches = list(filter(_CACHE_VARIABLE.fullmatch, environment))
        cache = environment.get("XDG_CACHE_HOME") or "~/.cache"
        usual = ["~/.triton", *(f"{cache}/{name}" for name in ("huggingface", "torch", "torch_extensions"))]
        caches = paths([*usual, *(environment[name] for name in of_caches)])
        variables = ["HOME", "PWD", "XDG_CACHE_HOME", *of_caches, *read]
        return cls(sorted(named), sorted(fixed), sorted(caches), variables)


def named_by(argv: list[str], project: Path) -> list[Path]:
    return [path for word in argv if not is_program(word) and (path := as_path(word.rpartition("=")[2], project))]


def is_program(word: str) -> bool:
    return os.access(word, os.X_OK) and Path(word).is_file() and Path(word).suffix not in (".py", ".sh")


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [text for each in (value.values() if isinstance(value, dict) else value) for text in _texts(each)]
    return [value] if isinstance(value, str) else []
