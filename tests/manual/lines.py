"""The command lines in the manual's `sh`, `bash` and `console` blocks, and how each is tested.

Each page with such lines has a file of its name in pages/, which lists every line without its comment:

    [lines]
    'toolkit ls' = {}                                   # run it, and expect exit code 0
    'toolkit diff A B' = { code = 1, says = "differ" }  # expect this exit code, and this text in the output
    'toolkit show RUN' = { before = "toolkit train tricky", replace = { RUN = "latest" } }
    'srun toolkit doctor' = { needs = "slurm" }         # or "docker", or "s3"
    'make lint' = { test = "tests/test_a.py::test_b" }  # another test runs it
    'nvidia-smi' = { why_not = "It needs a GPU." }

A page's lines run in their order, in one copy of tests/project. Above `[lines]`, `replace` applies to every line, and
`files = { "a.py" = "text in its block" }` writes code blocks to files, from `files_from` if that names another page.
`before` is a shell script, in which $ROOT is the repository and $PORT a free port. The built-in experiments are trained
at a tiny size. fragments.py explains the table `[code]`.
"""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from cluster.worlds import free_port
from experiments import tiny

from harness import ROOT, code_block, toolkit, wait_until

PAGES = (
    {name: ROOT / f"{name}.md" for name in ("README", "CHANGELOG")}
    | {str(page.relative_to(ROOT / "docs").with_suffix("")): page for page in sorted(ROOT.glob("docs/**/*.md"))}
    | {f"experiments/{page.parent.name}": page for page in sorted(ROOT.glob("toolkit/experiments/*/README.md"))}
)
PLANS = Path(__file__).with_name("pages")
_LANGUAGES = {".py": "python", ".yaml": "yaml", ".json": "json", "": "dockerfile"}
_PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
_QUOTED = r"""'[^']*'|"[^"]*\""""


@dataclass(frozen=True)
class Entry:
    code: int = 0
    says: str = ""
    before: str = ""
    replace: dict[str, str] = field(default_factory=dict)
    needs: str | None = None
    test: str | None = None
    why_not: str | None = None

    def runs_with(self, tool):
        return not (self.test or self.why_not) and self.needs == tool


def command_lines(text):
    for language, block in re.findall(r"^ *```(sh|bash|shell|console)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE):
        for line in map(str.strip, re.sub(r" *\\\n *", " ", block).splitlines()):
            if language != "console" or line.startswith("$ "):
                command = re.sub(rf"({_QUOTED})|(^|\s+)#.*", r"\1", line.removeprefix("$ "))
                yield from filter(None, [command])


def plan_of(name):
    path = PLANS / f"{name}.toml"
    plan = tomllib.loads(path.read_text()) if path.exists() else {}
    return plan | {"lines": {line: Entry(**entry) for line, entry in plan.get("lines", {}).items()}}


def exists(test):
    file, _, function = test.partition("::")
    return f"def {function}(" in (ROOT / file).read_text()


def pages_that_need(tool):
    return [name for name in PAGES if any(entry.runs_with(tool) for entry in plan_of(name)["lines"].values())]


def follow(name, tool, project, once):
    """Run the page's lines that need `tool`."""
    plan, source = plan_of(name), PAGES[plan_of(name).get("files_from", name)]
    for file, containing in plan.get("files", {}).items():
        (project / file).write_text(code_block(source, containing, _LANGUAGES[Path(file).suffix]))
    for line in command_lines(PAGES[name].read_text()):
        if not (entry := plan["lines"][line]).runs_with(tool):
            continue
        _in_a_shell(entry.before, project)
        command = line
        for old, new in (plan.get("replace", {}) | entry.replace).items():
            command = re.sub(rf"(?<!\w){re.escape(old)}(?!\w)", new, command)
        command, preload = _made_tiny(command, once)
        if command.startswith("toolkit ") and not re.search(r"[$&|;<>*]", re.sub(r"'[^']*'", "", command)):
            words = shlex.split(command)[1:]
            said = toolkit(*words, cwd=project, env={"PATH": _PATH}, code=entry.code, preload=preload).output
        else:
            said = _in_a_shell(command, project, entry.code)
        assert entry.says in said, command
        if tool == "slurm":
            wait_until(lambda: not _in_a_shell("sleep 1; squeue --noheader", project))


def _made_tiny(command, once):
    found = re.search(r"toolkit (?:train|submit) (mipnerf_dyn|mipnerf_pose|dialog_lm|ppo_sentiment)\b", command)
    if not found:
        return command, ()
    sizes = {"mipnerf_dyn": tiny.DYN, "mipnerf_pose": tiny.SNARF, "dialog_lm": tiny.DIALOG}
    size = sizes.get(found[1]) or tiny.sentiment(once, "bc" if "alg=bc" in command else "ppo")
    return command.replace(found[0], f"{found[0]} {shlex.join([*size.overrides, 'steps=2'])}"), size.preload


def _in_a_shell(script, project, code=0):
    env = os.environ | {"PATH": _PATH, "ROOT": str(ROOT), "PORT": str(free_port())}
    done = subprocess.run(["bash", "-ec", script], cwd=project, env=env, capture_output=True, text=True, timeout=1200)
    assert done.returncode == code, f"{script}\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr
