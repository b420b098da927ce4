"""Collect the secrets of the environment and the config, and keep their values out of whatever is stored."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import TYPE_CHECKING, Any

from toolkit.config.keys import Config
from toolkit.config.secrets import rules
from toolkit.config.secrets.rules import Place
from toolkit.config.secrets.spellings import spellings, spelt
from toolkit.errors import ToolkitError

if TYPE_CHECKING:
    from toolkit.config.secrets.files import Found

MARK = re.compile(rb"<secret:(?::|(\w+)((?::\w+)*)>)")
# Replacing a shorter value wherever it occurs would garble ordinary text.
SHORTEST_IN_TEXT = 6
# As in the override db={password:abc}.
_IN_A_SECTION = re.compile(r"(?<=[{,])(?P<lead> *(?P<name>\w+) *: *['\"]?)(?P<value>[^\s'\",{}]+)")


class Secrets:
    """Secret values, each under the name of the environment variable that supplies it."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self.values = dict(values)
        self._names = {value: name for name, value in sorted(self.values.items(), reverse=True)}
        forms = {
            text: f"<secret:{name}{label}>"
            for value, name in self._names.items()
            for text, label in spellings(value).items()
            if len(value) >= SHORTEST_IN_TEXT
        }
        forms |= {value: f"<secret:{name}>" for value, name in self._names.items()}
        self._marks = {text: mark for text, mark in forms.items() if len(text) >= SHORTEST_IN_TEXT}
        self._pattern = _any_of(self._marks)
        self._pattern_or_mark = _any_of([*self._marks, "<secret:"])

    @classmethod
    def find(cls, config: Config, environment: Mapping[str, str] = os.environ) -> "Secrets":
        variables = {name: value for name, value in environment.items() if rules.is_secret_variable(name, value)}
        return cls(variables)._and_those_in(rules.texts(config))

    @classmethod
    def named_by(cls, stored: Config) -> "Secrets":
        """The environment's secrets, and those that a stored config takes from it."""
        names = re.findall(r"(?<!\\)(?:\\{4})*\$\{oc\.env:(\w+)\}", json.dumps(stored, default=str))
        return cls(cls.find({}).values | {name: os.environ[name] for name in names if name in os.environ})

    @classmethod
    def find_in_command(cls, words: list[str]) -> "Secrets":
        return cls.find({}).with_command(words)

    def with_command(self, words: list[str]) -> "Secrets":
        """Options count as config keys: `--api-key VALUE`, `--api-key=VALUE` and `api_key=VALUE`."""
        settings = filter(None, (re.fullmatch(r"[+-]*([\w.-]+)=(.+)", word, re.DOTALL) for word in words))
        whole = [(tuple(setting[1].split(".")), setting[2]) for setting in settings]
        return self._and_those_in([*whole, *rules.texts(words, ("command",))])

    def with_values(self, found: Iterable[tuple[Place, str]]) -> "Secrets":
        """Each new one goes by a variable that holds it, or else by its place."""
        values = dict(self.values)
        for place, secret in found:
            if secret not in values.values():
                holders = (name for name, value in os.environ.items() if value == secret and name.isidentifier())
                own = (rules.own_name(place if number == 1 else (*place, str(number))) for number in count(1))
                values[min(holders, default=next(name for name in own if name not in values))] = secret
        return self if values == self.values else Secrets(values)

    def hide(self, text: str) -> str:
        """Put `<secret:VARIABLE>` in place of each secret, escaped or not. `reveal` undoes this for any text."""
        return self._pattern_or_mark.sub(lambda match: self._marks.get(match[0], "<secret::"), text)

    def hide_in_bytes(self, content: bytes) -> bytes:
        """`reveal` undoes this for any bytes."""
        return self.hide(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def hide_in_values(self, value: Any) -> Any:
        """A copy of what `json.loads` gave, with the secrets in its keys and values hidden."""
        if isinstance(value, dict):
            return {self.hide(key): self.hide_in_values(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide_in_values(item) for item in value]
        return self.hide(value) if isinstance(value, str) else self._marks.get(str(value), value)

    def hide_in_file(self, content: bytes, find: "Callable[[str], list[Found]] | None") -> bytes:
        """The same bytes if they hold no secret. `find` gives those of the file that this run does not know of."""
        text = content.decode(errors="surrogateescape")
        found = {each.span: each for each in reversed(find(text))} if find else {}
        if not found and not self._pattern.search(text):
            return content
        pieces, done = [], 0
        for start, end in rules.without_overlaps(list(found)):
            written, each = text[start:end], found.get((start, end))
            # No variable can bring back what was escaped or folded in a way of the file's own.
            label = "" if each and each.value == written else ":written"
            mark = self._marks.get(written, f"<secret:{rules.own_name(each.place if each else ('text',))}{label}>")
            pieces += [self.hide(text[done:start]), mark]
            done = end
        return "".join([*pieces, self.hide(text[done:])]).encode(errors="surrogateescape")

    def hide_in_argument(self, argument: str) -> str:
        """Secrets too short to be hidden in running text are known here by their place."""
        key, equals, value = ("", "", argument) if argument in self._names else argument.partition("=")
        if value in self._names:
            return f"{key}{equals}<secret:{self._names[value]}>"
        name, hidden = rules.own_name((key.lstrip("+-"),)), self.hide(argument)
        if name in self.values and value[:1] in ("'", '"') and value[1:-1] == self.values[name]:
            return f"{key}={value[0]}<secret:{name}>{value[-1]}"
        if name in self.values and hidden == argument and "${" not in value and "\\" in value:
            return f"{key}=<secret:{name}>"  # Hydra has escapes of its own
        for start, end in reversed(rules.spans_within(hidden)):
            if hidden[start:end] in self._names:
                hidden = f"{hidden[:start]}<secret:{self._names[hidden[start:end]]}>{hidden[end:]}"
        return _IN_A_SECTION.sub(self._hide_setting, hidden)

    def _hide_setting(self, setting: re.Match[str]) -> str:
        value = setting["value"]
        is_secret = value in self._names and rules.is_secret((setting["name"],), value)
        return f"{setting['lead']}<secret:{self._names[value]}>" if is_secret else setting[0]

    def hide_in_config(self, value: Any, written: Any = None, place: Place = ()) -> Any:
        """A copy that OmegaConf resolves back to `value`, given the secrets' variables.

        `written` is the same config before interpolation.
        """
        if isinstance(value, dict | list | tuple):
            hidden = {
                key: self.hide_in_config(item, _part_of(written, key), inner)
                for key, inner, item in rules.children(value, place)
            }
            return hidden if isinstance(value, dict) else list(hidden.values())
        if not isinstance(text := rules.as_text(value, place), str):
            return value
        spans = rules.secret_spans(place, text)
        # A setting that merely equals a password such as `postgres` must not follow that variable on a resume.
        is_derived = isinstance(written, str) and "${" in written
        for match in self._pattern.finditer(text):
            is_new = not any(start < match.end() and match.start() < end for start, end in spans)
            if is_new and (is_derived or not rules.is_plain(match[0])):
                spans.append(match.span())
        stored, done = "", 0
        for start, end in sorted(spans):
            before = re.sub(r"\\+$", lambda slashes: slashes[0] * 2, escape(text[done:start]))
            stored, done = f"{stored}{before}${{oc.env:{self._names[text[start:end]]}}}", end
        return (stored + escape(text[done:])).replace(rules.DEFERRED, "$")

    def as_recorded(self, hidden: Any, recorded: Any) -> Any:
        """`hidden`, but for the secrets that an earlier release wrote out. Its run must need no new variable."""
        if isinstance(hidden, dict) and isinstance(recorded, dict):
            return {key: self.as_recorded(item, recorded.get(key)) for key, item in hidden.items()}
        if isinstance(hidden, list) and isinstance(recorded, list) and len(hidden) == len(recorded):
            return list(map(self.as_recorded, hidden, recorded))
        if not (isinstance(hidden, str) and isinstance(recorded, str | int) and "${oc.env:" in hidden):
            return hidden
        variable = re.compile(r"\$\{oc\.env:(\w+)\}")
        old, new = (
            variable.sub(lambda each: self.values.get(each[1], each[0]), str(text)) for text in (recorded, hidden)
        )
        return recorded if old == new else hidden

    def _and_those_in(self, texts: Iterable[tuple[Place, str]]) -> "Secrets":
        texts, escaped = list(texts), []
        known = self.with_values(
            (place, text[start:end]) for place, text in texts for start, end in rules.secret_spans(place, text)
        )
        for place, text in texts:  # a config can take only whole variables, so an escaped form needs its own
            spans = rules.secret_spans(place, text)
            for match in known._pattern.finditer(text):
                if not any(start < match.end() and match.start() < end for start, end in spans):
                    escaped.append((place, match[0]))
        return known.with_values(escaped)


def reveal(content: bytes, variables: Mapping[str, str] = os.environ) -> bytes:
    """Undo `hide`, `hide_in_bytes` and `hide_in_file`."""

    def value(mark: re.Match[bytes]) -> bytes:
        if mark[1] is None:
            return b"<secret:"
        name = mark[1].decode()
        if name not in variables:
            raise ToolkitError(f"The record held the secret {name}, which is not set now. Export it.")
        if (text := spelt(variables[name], mark[2].decode())) is None:
            raise ToolkitError(f"The record held the secret {name} in another form. Export it as it was.")
        return text.encode(errors="surrogateescape")

    return MARK.sub(value, content)


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """The longest first. A password of digits is not looked for within a longer number."""
    longest_first = sorted(texts, key=len, reverse=True)
    choices = (rf"(?<![\d.]){text}(?!\.?\d)" if text.isdigit() else re.escape(text) for text in longest_first)
    return re.compile("|".join(choices) or "(?!)")


def _part_of(written: Any, key: Any) -> Any:
    """All that lies below an interpolation comes from it."""
    if isinstance(written, dict):
        return written.get(key)
    return written[key] if isinstance(written, list) and isinstance(key, int) and key < len(written) else written


def escape(text: str) -> str:
    """So that OmegaConf finds no interpolation in it."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)
