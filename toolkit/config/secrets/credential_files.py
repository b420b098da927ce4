"""Tell a file that holds a credential from an input with a similar name, such as `train_token.txt`."""

import re
from pathlib import Path

from toolkit.config.secrets import rules

_NAME = re.compile(
    r"(?P<key>(.*[_.-])?(token|secrets?|credentials?|api.?keys?|password|service.?account))"
    r"(\.(txt|json|ya?ml|toml|ini|env))?|stored_tokens",
    re.IGNORECASE,
)
_OF_THE_HUB = ("token", "stored_tokens")
_LARGEST = 2**16


def is_named_like_a_credential(path: str) -> bool:
    return bool(_NAME.fullmatch(path.rpartition("/")[2]))


def holds_a_credential(path: str) -> bool:
    """Such a file may be replaced at any time, and its hash would let a weak password be guessed.

    Its name is taken for a key, and its content for the value.
    """
    if not (name := _NAME.fullmatch(path.rpartition("/")[2])):
        return False
    file = Path(path)
    try:
        if not file.is_file() or file.stat().st_size > _LARGEST:
            return False
        text = file.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError:
        return False
    if file.name in _OF_THE_HUB:
        return True
    from toolkit.config.secrets.files import secrets_in_file  # it imports YAML, which the listener of opens lacks

    key = re.sub(r"\W", "_", name["key"])
    takes_any_value = rules.is_secret((key,), "word")  # as `password` does
    is_token = len(text.split()) == 1 and not rules.is_number(text) and rules.is_secret_variable(key, text)
    return takes_any_value or is_token or bool(secrets_in_file(text))
