"""The forms that a secret takes once a program has quoted, escaped or split it."""

import html
import json
import os
import re
from collections.abc import Callable
from urllib.parse import quote, quote_plus, unquote

from toolkit.config.secrets.rules import is_plain, spans_within


def _repr(text: str) -> str:
    """As within single quotes. Python picks its quotes by the whole text, of which the secret may be a part."""
    return repr('"' + text)[2:-1]


# Marks in checkpoints hold these names, so none may change its meaning.
_ESCAPES: dict[str, Callable[[str], str]] = {
    "json": lambda text: json.dumps(text)[1:-1],
    "utf8json": lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    "repr": _repr,
    "repr2": lambda text: "'".join(map(_repr, text.split("'"))),
    "bytes": lambda text: repr(b'"' + os.fsencode(text))[3:-1],
    "bytes2": lambda text: "'".join(repr(os.fsencode(part))[2:-1] for part in text.split("'")),
    "ascii": lambda text: text.encode("ascii", "backslashreplace").decode(),
    "asciirepr": lambda text: ascii('"' + text)[2:-1],
    "url": lambda text: quote(os.fsencode(text), safe=""),
    "path": lambda text: quote(os.fsencode(text)),
    "form": lambda text: quote_plus(os.fsencode(text)),
    "uri": lambda text: quote(os.fsencode(text), safe="!#$%&'()*+,/:;=?@[]"),
    "unquoted": unquote,
    "shell": lambda text: text.replace("'", "'\"'\"'"),
    "yaml": lambda text: text.replace("'", "''"),
    "yaml2": lambda text: "".join(
        f"\\x{ord(each):02X}" if "\xa0" < each <= "\xff" else f"\\u{ord(each):04X}" if each > "\xff" else each
        for each in json.dumps(text, ensure_ascii=False)[1:-1]
    ),
    "csv": lambda text: text.replace('"', '""'),
    "html": html.escape,
}


def spellings(secret: str) -> dict[str, str]:
    """Each form, with the shortest label that leads to it, such as `:url:json`. The secret's own label is empty."""
    forms: dict[str, str] = {}
    for label, part in _parts(secret).items():
        forms.setdefault(part, label)
    for _ in range(2):  # a repr or a URL that then goes into JSON is escaped twice
        for text, label in list(forms.items()):
            for name, escape in _ESCAPES.items():
                forms.setdefault(escape(text), f"{label}:{name}")
    return forms


def spelt(secret: str, label: str) -> str | None:
    """The form that `label` names, if this secret has it."""
    parts, text = _parts(secret), secret
    for name in label.split(":")[1:]:
        if name not in _ESCAPES and f":{name}" not in parts:
            return None
        text = _ESCAPES[name](text) if name in _ESCAPES else parts[f":{name}"]
    return text


def _parts(secret: str) -> dict[str, str]:
    # Output is searched line by line. A login's password and the token behind `Bearer` get printed on their own.
    lines = [line.strip() for line in secret.splitlines()]
    inner = [secret[start:end] for start, end in spans_within(secret)]
    inner += secret.split()[1:2] if secret.lower().startswith(("bearer ", "basic ", "token ")) else []
    inner += re.findall(r"^[\w.@-]*:(?!//)(\S+)$", secret)
    return (
        {"": secret}
        | {f":line{number}": line for number, line in enumerate(lines, 1)}
        | {f":part{number}": part for number, part in enumerate(inner, 1) if not is_plain(part)}
    )
