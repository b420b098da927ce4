import json
import resource
import subprocess
import sys

import pytest
from omegaconf import Container

from toolkit import ToolkitError
from toolkit.config.compose import compose
from toolkit.config.limits import MOST_LEVELS

ENTRY = "entry: mine.main\n"


def tower(first, line, order=1):
    """Nine levels, each of which names the one below nine times."""
    return "\n".join([first, *(line(level, level - 1) for level in range(1, 10))][::order])


ALIASES = tower("a0: &a0 [x]", lambda n, m: f"a{n}: &a{n} [{','.join([f'*a{m}'] * 9)}]")
LISTS = lambda n, m: f"a{n}: {json.dumps([f'${{a{m}}}'] * 9)}"  # noqa: E731
TEXTS = lambda n, m: f"a{n}: {f'${{a{m}}}' * 9}"  # noqa: E731
TOO_MUCH = {
    "aliases": {"a.yaml": ALIASES},
    "merge keys": {"a.yaml": tower("a0: &a0 {x: 1}", lambda n, m: f"a{n}: &a{n} {{<<: [{f'*a{m},' * 9}]}}")},
    "aliases of a long text": {"a.yaml": f"a: &a {'x' * 10**5}\nb: [{'*a,' * 1000}]"},
    "an alias within its anchor": {"a.yaml": "a: &a [*a]"},
    "aliases in a group": {"a.yaml": "defaults: [b]", "b.yaml": ALIASES},
    "aliases on the search path": {
        "a.yaml": "defaults: [b]\nhydra: {searchpath: ['file://more']}",
        "more/b.yaml": ALIASES,
    },
    "aliases in a DeepSpeed file": {"a.yaml": "deepspeed: {config: b.yaml}", "b.yaml": ALIASES},
    "aliases in a resolver": {"a.yaml": f"text: {json.dumps(ALIASES)}\nmade: ${{oc.create:${{text}}}}"},
    "interpolated lists": {"a.yaml": tower("a0: [x]", LISTS)},
    "interpolated lists, largest first": {"a.yaml": tower("a0: [x]", LISTS, -1)},
    "interpolated texts": {"a.yaml": tower("a0: lol", TEXTS)},
    "interpolated texts, largest first": {"a.yaml": tower("a0: lol", TEXTS, -1)},
    "sections that hold each other": {"a.yaml": "a: {x: '${b}'}\nb: {y: '${a}'}"},
    "a chain": {"a.yaml": "".join(f"a{n}: ${{a{n + 1}}}\n" for n in range(99)) + "a99: 1"},
    "nested resolvers": {"a.yaml": f"a: {'${oc.decode:' * 500}1{'}' * 500}"},
    "deep YAML": {"a.yaml": f"a: {'[' * 10**5}{']' * 10**5}"},
    "deep JSON": {"a.yaml": "defaults: [b]", "b.json": '{"a":' * 10**5 + "1" + "}" * 10**5},
    "a long list": {"a.yaml": f"a: [{'1,' * 10**6}]"},
    "a large file": {"a.yaml": "#" * 10**7},
    "defaults lists": {"a.yaml": "defaults: [b0]", "b9.yaml": "x: 1"}
    | {f"b{n}.yaml": f"defaults: {[f'b{n + 1}@p{each}' for each in range(9)]}" for n in range(9)},
    "one file in many places": {
        "a.yaml": f"defaults: {[f'b@p{each}' for each in range(200)]}",
        "b.yaml": f"x: {list(range(600))}",
    },
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(ENTRY * (name == "a.yaml") + text)


REFUSE_EACH = """
import os, sys
from toolkit import ToolkitError
from toolkit.config.compose import compose

for folder in sys.argv[1:]:
    os.chdir(folder)
    try:
        print("accepted", len(compose("a.yaml").config))
    except ToolkitError as error:
        print(error)
"""


def test_too_much_is_refused_under_a_memory_cap(tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))  # a fault here would otherwise never end

    for kind, files in TOO_MUCH.items():
        write(tmp_path / kind, files)
    command = [sys.executable, "-c", REFUSE_EACH, *(tmp_path / kind for kind in TOO_MUCH)]
    done = subprocess.run(command, preexec_fn=cap, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    answers = dict(zip(TOO_MUCH, done.stdout.splitlines(), strict=True))
    assert {kind: said for kind, said in answers.items() if "which is the limit for a config" not in said} == {}
    assert "nested more than 40 levels" in answers["deep YAML"]


def test_a_deep_override_is_refused(tmp_path):
    write(tmp_path, {"a.yaml": ""})
    with pytest.raises(ToolkitError, match="nested more than"):
        compose(str(tmp_path / "a.yaml"), [f"+a={'[' * 999}{']' * 999}"])


def test_a_config_within_the_limits_is_whole_and_each_value_is_resolved_once(tmp_path, monkeypatch):
    resolved, usual = [], Container.resolve_parse_tree
    monkeypatch.setattr(Container, "resolve_parse_tree", lambda *a, **k: resolved.append(1) or usual(*a, **k))
    deep = f"deep: {'{a: ' * (MOST_LEVELS - 1)}1{'}' * (MOST_LEVELS - 1)}\n"
    write(tmp_path, {"a.yaml": deep + "one: &one [1, 2]\ntwo: *one\n" + tower("a0: ''", TEXTS, -1)})
    config = compose(str(tmp_path / "a.yaml")).config
    assert (config["two"], config["a9"], str(config["deep"]).count("{")) == ([1, 2], "", MOST_LEVELS - 1)
    assert len(resolved) == 9
