"""Find secrets in the environment and the config, and keep their values out of whatever is stored."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from toolkit.config.keys import Config
from toolkit.errors import ToolkitError

_OWN_PREFIX = "TOOLKIT_SECRET_"
_SECRET_NAME = re.compile(
    r"(^|_)(password|passwd|passphrase|secret|credentials?|(api|access|secret|private|wandb|auth)_?key)$"
)
_TOKEN_NAME = re.compile(r"(^|_)token$")
_VOCABULARY_NAME = re.compile(
    r"(^|_)(pad|eos|bos|unk|sep|cls|mask|start|end|stop|special|image|turn|blank|placeholder|trigger|class)_token$"
)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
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
                values[min(holders, default=_OWN_PREFIX + re.sub(r"\W", "_", key, flags=re.ASCII).upper())] = secret
        return cls(values)

    @classmethod
    def find_in_command(cls, words: list[str]) -> "Secrets":
        """Options count as config keys: `--api-key VALUE`, `--api-key=VALUE` and `api_key=VALUE`."""
        pairs = [word.partition("=")[::2] for word in words]
        pairs += [
            (name, value) for name, value in pairwise(words) if name.startswith("-") and not value.startswith("-")
        ]
        return cls.find({name.lstrip("+-"): value for name, value in pairs if value} | {"command": words})

    def hide(self, text: str) -> str:
        """Put `<secret:VARIABLE>` in place of each secret."""
        return self._pattern.sub(lambda match: f"<secret:{self._names[match[0]]}>", text)

    def hide_in_bytes(self, content: bytes) -> bytes:
        return os.fsencode(self.hide(os.fsdecode(content)))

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
            return {str(name): self.hide_in_config(item, str(name)) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide_in_config(item, key) for item in value]
        if not isinstance(value, str):
            return value
        secrets = [value] if _is_secret(key, value) else _URL_PASSWORD.findall(value)
        names = {text: name for name, text in sorted(self.values.items()) if text in secrets} | self._names
        pieces = re.split("(" + ("|".join(map(re.escape, names)) or "(?!)") + ")", value)
        return "".join(f"${{oc.env:{names[piece]}}}" if piece in names else _escape(piece) for piece in pieces)


def reveal(content: bytes) -> bytes:
    """Undo `hide_in_bytes`, from this process's environment."""

    def value(mark: re.Match[bytes]) -> bytes:
        if mark[1] not in os.environb:
            name = mark[1].decode()
            raise ToolkitError(f"The recorded source held the secret {name}, which is not set now. Export it.")
        return os.environb[mark[1]]

    return _MARK.sub(value, content)


def _escape(text: str) -> str:
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _texts(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _texts(item, f"{index}.{key}")
    elif isinstance(value, str):
        yield key, value


def _is_secret(name: str, value: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    if _TOKEN_NAME.search(name):
        # A tokenizer's tokens are part of the experiment, not credentials.
        return not _VOCABULARY_NAME.search(name) and bool(re.fullmatch(r"[^\s<\[]{8,}", value))
    return bool(value and _SECRET_NAME.search(name))


def _is_secret_variable(name: str, value: str) -> bool:
    named = name.startswith(_OWN_PREFIX) or name.upper().endswith("_KEY") or _is_secret(name, value)
    holds_password = bool(_URL_PASSWORD.search(value))
    return name.isidentifier() and len(value) >= 8 and not value.startswith("/") and (named or holds_password)
