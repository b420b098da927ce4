"""Write what was gathered from a notebook as one module, with a pickle beside it for the values that need one."""

import io
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from functools import cache
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from toolkit.config.secrets.hiding import SHORTEST_IN_TEXT, Secrets
from toolkit.config.secrets.rules import Place, is_plain, may_hold_a_secret
from toolkit.errors import ToolkitError, abbreviate
from toolkit.notebook.effects import notices_of_effects, settings_of_torch
from toolkit.notebook.gathering import DEFINITION, IMPORT, Gathering
from toolkit.notebook.secrets import named_texts, secrets_in
from toolkit.notebook.values import ValuePickler, literal
from toolkit.record.provenance.libraries import is_in_environment
from toolkit.record.provenance.source import CELLS_MODULE, MEGABYTE

_LONGEST_SETTING = 500
_HEADING = '"""What toolkit.launch took from the cells of a notebook."""'
# A reference in the pickle is an expression, such as the name of one of this module's classes.
_READER = """\
import builtins as _builtins, io as _io, pickle as _pickle


class _Values(_pickle.Unpickler):
    def persistent_load(self, expression):
        return _builtins.eval(expression, _builtins.globals())


_values = _Values(_io.BytesIO(__loader__.get_data(__file__.removesuffix("py") + "pickle")))"""


class CellsModule:
    """Raises a ToolkitError that names all that cannot be carried."""

    def __init__(self, shell: Any, wanted: list[str], known: Secrets) -> None:
        self._gathering = gathering = Gathering(shell, wanted)
        self._items, self._search_path = gathering.items, _added_to_search_path(shell)
        # Where two variables share a list, only the pickle can keep it so.
        shared = sum((each.survey.mutables for each in self._items.values() if each.survey), Counter[int]())
        for name, item in self._items.items():
            if (
                item.survey
                and all(shared[each] == 1 for each in item.survey.mutables)
                and (text := literal(item.value))
            ):
                item.source, item.survey = f"{name} = {text}", None
        self.secrets = known.with_values(self._typed_secrets())
        self._order = self._in_order()
        # The module's variable for each text that stays out of the pickle.
        self._texts: dict[str, str] = {}
        for refusal in gathering.refusals.items():
            self._refuse(*refusal)

    def notices(self) -> list[str]:
        taken = [name for name in self._order if self._items[name].kind != IMPORT]
        models = [name for name, item in self._items.items() if item.survey and item.survey.has_a_model]
        models = [name for name in models if _has_weights(self._items[name].value)]
        copies = (
            f"The ranks get copies, so {abbreviate(models)} will not change in the notebook. For the trained weights: "
            'toolkit.open_run("latest").weights()'
        )
        effects = notices_of_effects(self._gathering.cells, self._gathering.namespace)
        return [f"From the notebook: {abbreviate(taken, 20)}", *[copies] * bool(models), *effects]

    def files(self, limit_mb: float) -> dict[str, bytes]:
        """By their names."""
        sizes = Counter({name: item.survey.size for name, item in self._items.items() if item.survey})
        self._require_room(max(sizes.values(), default=0), sizes, limit_mb)
        pickler = ValuePickler(content := io.BytesIO(), self._refer)
        imports, others = list[str](), list[str]()
        for name in self._order:
            item, start = self._items[name], content.tell()
            if item.source is None:
                pickler.dump(item.value)
                self._require_room(content.tell(), sizes, limit_mb)  # what values share is there only once
            statement = item.source or f"{name} = _values.load()  # {type(item.value).__name__}"
            (imports if item.kind == IMPORT else others).append(statement)
            if _shows_a_secret(statement, content.getbuffer()[start:].tobytes(), self.secrets):
                self._refuse(name, "holds a secret in a form that cannot be hidden. Read it from os.environ")
        if sizes:
            others = [_READER, *(f"{name} = {text!r}" for text, name in self._texts.items()), *others, "del _values"]
        source = "\n".join([_HEADING, "", *self._preamble(), *imports, *self._submodule_imports()])
        for before, statement in pairwise(["\n", *others]):
            source += ("\n\n\n" if "\n" in before + statement else "\n") + statement
        pickled = {f"{CELLS_MODULE}.pickle": content.getvalue()} if sizes else {}
        return {f"{CELLS_MODULE}.py": f"{source}\n".encode()} | pickled

    def _refer(self, value: Any) -> str | None:
        """Text with a secret moves from the pickle to the module, where the record can hide it."""
        if type(value) is str:
            is_secret = self.secrets.hide(value) != value
            return self._texts.setdefault(value, f"_text_{len(self._texts)}") if is_secret else None
        expression = self._gathering.expression_for(value)
        return f"_builtins.eval({text})" if expression and (text := self._refer(expression)) else expression

    def _require_room(self, needed: int, sizes: Counter[str], limit_mb: float) -> None:
        if needed > limit_mb * MEGABYTE:
            ((largest, size),) = sizes.most_common(1)
            self._refuse(
                largest,
                f"has {size / MEGABYTE:.1f} MB, and the values exceed source_limit_mb={limit_mb}. Save it to a file "
                "and load that inside your function, or raise the limit",
            )

    def _preamble(self) -> Iterator[str]:
        if self._gathering.flags:
            yield "from __future__ import annotations"
        yield from self._search_path
        yield from settings_of_torch()

    def _submodule_imports(self) -> list[str]:
        modules = self._gathering.submodules
        return [
            f"__import__({each!r})" for each in sorted(modules) if not any(o.startswith(f"{each}.") for o in modules)
        ]

    def _typed_secrets(self) -> list[tuple[Place, str]]:
        """Those with a name come first, since a secret's variable is called after the first."""
        found: list[tuple[str, str]] = []
        for name, item in self._items.items():
            in_data = (pair for pair in item.survey.texts if _is_a_setting(*pair)) if item.survey else ()
            for label, text in (*named_texts(item.source or item.references), *in_data):
                secrets = secrets_in(label, text)
                found += [(label, each) for each in secrets if len(each) >= SHORTEST_IN_TEXT]
                if secrets == [text] and len(text) < SHORTEST_IN_TEXT:
                    why = f"has a {label} too short to hide. Put it in the config"
                    self._gathering.refusals[name] = why
        return [((label or "text",), secret) for label, secret in sorted(found, key=lambda pair: not pair[0])]

    def _in_order(self) -> list[str]:
        """Imports, values and definitions, each as early as what it needs allows."""
        items, order = self._items, list[str]()
        sorter = TopologicalSorter({name: self._needed_before(name) for name in items})
        try:
            sorter.prepare()
        except CycleError as cycle:
            first, *others, _ = cycle.args[1]
            self._refuse(first, f"and {abbreviate(others)} each need the other first. Put them in a .py file")
        ready: list[str] = []
        while sorter.is_active():
            ready = sorted([*ready, *sorter.get_ready()], key=lambda name: (items[name].kind, items[name].place, name))
            order.append(ready.pop(0))
            sorter.done(order[-1])
        return order

    def _needed_before(self, name: str) -> list[str]:
        items, needs = self._items, self._items[name].needs
        reached = [each for each in dict.fromkeys(needs.called) if each in items]
        for each in reached:
            reached += [other for other in items[each].needs.names if other in items and other not in reached]
        is_statement = items[name].kind == DEFINITION and "." not in name
        attributes = [each for each in items if is_statement and each.partition(".")[0] in set(needs.at_once) - {name}]
        return [each for each in (*needs.at_once, *reached, *attributes) if each in items and each != name]

    def _refuse(self, name: str, why: str) -> NoReturn:
        """And all else that is known to be refused."""
        users, refusals = self._gathering.users, self._gathering.refusals | {name: why}
        subjects = {each: f"{each}, which {users[each]} uses," if users[each] else each for each in refusals}
        lines = "".join(f"\n  - {subjects[each]} {reason}." for each, reason in refusals.items())
        raise ToolkitError(self.secrets.hide(f"toolkit.launch cannot take these from the notebook:{lines}"))


def _is_a_setting(label: str, text: str) -> bool:
    """Other text in a copied value is data, which may well quote a URL. It is searched only for the known secrets."""
    return len(text) <= _LONGEST_SETTING and may_hold_a_secret(f"{label} {text}")


def _has_weights(value: Any) -> bool:
    """A loss is a module too."""
    return not isinstance(value, sys.modules["torch.nn"].Module) or any(True for _ in value.parameters())


def _shows_a_secret(statement: str, pickled: bytes, secrets: Secrets) -> bool:
    """As one does that is written in two pieces, or lies in bytes."""
    texts = [text.encode(errors="replace") for _, text in named_texts(secrets.hide(statement))]
    known = [
        os.fsencode(each) for each in secrets.values.values() if len(each) >= SHORTEST_IN_TEXT and not is_plain(each)
    ]
    return any(secret in text for secret in known for text in (pickled, *texts))


def _added_to_search_path(shell: Any) -> list[str]:
    """Statements that add what cells have added to sys.path, such as the folder above the notebook's."""
    usual, statements, place = {*_usual_search_path(), str(Path.cwd()), str(shell.ipython_dir)}, [], 0
    is_ahead = True
    for entry in map(os.path.abspath, sys.path):
        is_ahead &= not is_in_environment(entry)
        if entry not in usual and Path(entry).is_dir() and not is_in_environment(entry):
            usual.add(entry)
            folder = f"__import__('os').path.abspath({os.path.relpath(entry)!r})"
            statements.append(f"__import__('sys').path.{f'insert({place}, ' if is_ahead else 'append('}{folder})")
            place += 1
    return statements


@cache
def _usual_search_path() -> list[str]:
    command = [sys.executable, "-P", "-c", "import sys; print(*sys.path, sep='\\0', end='')"]
    return os.fsdecode(subprocess.run(command, capture_output=True, check=True).stdout).split("\0")
