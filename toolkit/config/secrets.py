"""Find secrets in the environment and the config, and keep their values out of whatever is stored."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from toolkit.config.keys import Config
from toolkit.errors import ToolkitError

_OWN_PREFIX = "TOOLKIT_SECRET_"
_SECRET_NAME = re.compile(
    r"(^|_)(password|passwd|passphrase|secret|credentials?|authorization|(api|access|secret|private|wandb|auth)_?key)$"
)
_TOKEN_NAME = re.compile(r"(^|_)token$")
_CREDENTIAL_TOKEN_NAME = re.compile(
    r"^token$|(^|_)(access|api|auth|bearer|bot|github|gitlab|hf|hub|huggingface|refresh|session|slack|wandb)_token$"
)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:(?!<secret:|\$\{)([^/\s@]+)@")
_SETTING = re.compile(
    r"""(?P<lead>(?<![\w-])(?P<name>[\w-]+)["']?[ \t]*[:=][ \t]*["']?)(?P<value>[^\s"'<$,{}\[\]][^\s"',}]*)"""
)
_MARK = re.compile(rb"<secret:(\w+)>")
# Replacing a shorter value wherever it occurs would garble ordinary text.
_SHORTEST_IN_TEXT = 6


class Secrets:
    """Secret values, each under the name of the environment variable that supplies it."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self.values = dict(values)
        longest_first = sorted(self.values.items(), key=lambda item: (-len(item[1]), item[0]))
        self._names = {value: name for name, value in longest_first if len(value) >= _SHORTEST_IN_TEXT}
        self._pattern = re.compile("(" + ("|".join(map(re.escape, self._names)) or "(?!)") + ")")

    @classmethod
    def find(cls, config: Config) -> "Secrets":
        values = {name: value for name, value in os.environ.items() if _is_secret_variable(name, value)}
        for key, text in _texts(config):
            for secret in [text] if _is_secret(key.rpartition(".")[2], text) else _URL_PASSWORD.findall(text):
                holders = (name for name, value in os.environ.items() if value == secret and name.isidentifier())
                values[min(holders, default=_own_name(key))] = secret
        return cls(values)

    @classmethod
    def named_by(cls, stored: Config) -> "Secrets":
        """The environment's secrets, and those that a stored config takes from it."""
        names = re.findall(r"\$\{oc\.env:(\w+)\}", json.dumps(stored))
        return cls(cls.find({}).values | {name: os.environ[name] for name in names if name in os.environ})

    @classmethod
    def find_in_command(cls, words: list[str]) -> "Secrets":
        """Options count as config keys: `--api-key VALUE`, `--api-key=VALUE` and `api_key=VALUE`."""
        words = [
            *words,
            *(part.strip("'\"") for word in words if " " in word for part in word.split()),
        ]  # bash -c '...'
        pairs = [word.partition("=")[::2] for word in words]
        pairs += [
            (name, value) for name, value in pairwise(words) if name.startswith("-") and not value.startswith("-")
        ]
        return cls.find({name.lstrip("+-"): value for name, value in pairs if value} | {"command": words})

    def hide(self, text: str) -> str:
        """Put `<secret:VARIABLE>` in place of each secret."""
        return self._pattern.sub(lambda match: f"<secret:{self._names[match[0]]}>", text)

    def hide_in_file(self, content: bytes, is_config: bool) -> bytes:
        """A config file may hold secrets that this run does not use. Those are known by their keys."""

        def hide_setting(setting: re.Match[str]) -> str:
            name, value = setting["name"], setting["value"]
            is_secret = len(value) >= _SHORTEST_IN_TEXT and _is_secret(name, value)
            return f"{setting['lead']}<secret:{_own_name(name)}>" if is_secret else setting[0]

        text = self.hide(os.fsdecode(content))
        if is_config:
            text = _URL_PASSWORD.sub(
                lambda url: url[0].replace(url[1], f"<secret:{_OWN_PREFIX}URL>"), _SETTING.sub(hide_setting, text)
            )
        return os.fsencode(text)

    def hide_in_argument(self, argument: str) -> str:
        """Secrets too short to be hidden in running text are known here by their place."""
        key, equals, value = argument.rpartition("=")
        names = {secret: name for name, secret in self.values.items()}
        if value in names:
            return f"{key}{equals}<secret:{names[value]}>"
        return self.hide(argument)

    def hide_in_config(self, value: Any, key: str = "") -> Any:
        """A copy that OmegaConf resolves back to `value`, given the secrets' variables."""
        if isinstance(value, dict):
            return {name: self.hide_in_config(item, str(name)) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide_in_config(item, key) for item in value]
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(value := _as_text(value, key), str):
            return value
        secrets = [value] if _is_secret(key, value) else _URL_PASSWORD.findall(value)
        names = {text: name for name, text in sorted(self.values.items()) if text in secrets} | self._names
        pieces = re.split("(" + ("|".join(map(re.escape, names)) or "(?!)") + ")", value)
        return "".join(f"${{oc.env:{names[piece]}}}" if piece in names else _escape(piece) for piece in pieces)


def reveal(content: bytes) -> bytes:
    """Undo `hide_in_file`, from this process's environment."""

    def value(mark: re.Match[bytes]) -> bytes:
        if mark[1] not in os.environb:
            name = mark[1].decode()
            raise ToolkitError(f"The recorded source held the secret {name}, which is not set now. Export it.")
        return os.environb[mark[1]]

    return _MARK.sub(value, content)


def _own_name(key: str) -> str:
    return _OWN_PREFIX + re.sub(r"\W", "_", key, flags=re.ASCII).upper()


def _as_text(value: Any, key: str) -> Any:
    """YAML reads a password of digits as a number."""
    return (
        str(value)
        if type(value) is int and value > 999 and _SECRET_NAME.search(key.rpartition(".")[2].lower())
        else value
    )


def _escape(text: str) -> str:
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _texts(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _texts(item, f"{index}.{key}")
    elif isinstance(value := _as_text(value, key), str):
        yield key, value


def _is_secret(name: str, value: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    if _TOKEN_NAME.search(name):
        # A tokenizer's tokens are part of the experiment. A credential is named as one, or is long and has digits.
        is_named = _CREDENTIAL_TOKEN_NAME.search(name)
        return bool(re.fullmatch(r"[^\s<\[]{8,}" if is_named else r"(?=.*\d)[^\s<\[]{20,}", value))
    return bool(value and _SECRET_NAME.search(name))


def _is_secret_variable(name: str, value: str) -> bool:
    named = name.startswith(_OWN_PREFIX) or name.upper().endswith(("_KEY", "_TOKEN")) or _is_secret(name, value)
    holds_password = bool(_URL_PASSWORD.search(value))
    return name.isidentifier() and len(value) >= 8 and not value.startswith("/") and (named or holds_password)
