"""Find the secrets that were typed into cells. Once they are known, the record hides them as it does any other."""

import ast
import io
import tokenize
from collections.abc import Iterator
from typing import Any

from toolkit.config.secrets import rules
from toolkit.config.secrets.files import secrets_in_file
from toolkit.config.secrets.hiding import SHORTEST_IN_TEXT, Secrets
from toolkit.notebook.cells import parse

_LONGEST_KEY = 10_000


def secrets_of_variables(namespace: dict[str, Any]) -> Secrets:
    """With the environment's. A variable counts even if no function uses it, since the config may have its value."""
    texts = [(name, text) for name, text in namespace.items() if type(text) is str and not name.startswith("_")]
    return Secrets.find({}).with_values(
        ((name,), secret)
        for name, text in texts
        if len(text) <= _LONGEST_KEY
        for secret in secrets_in(name, text)
        if len(secret) >= SHORTEST_IN_TEXT and not rules.is_plain(secret)  # a word would be hidden in all of the source
    )


def secrets_in(name: str, text: str) -> list[str]:
    """`name` is that of the variable, argument or key that holds `text`, or empty."""
    is_word = rules.is_plain(text)
    if (
        name
        and not (is_word and name.lower() == "token")
        and not rules.stands_in(text)
        and rules.is_secret((name,), text)
    ):
        return [text]
    return [] if is_word else [text[start:end] for start, end in rules.spans_within(text)]


def named_texts(source: str) -> Iterator[tuple[str, str]]:
    """Each text in the source, and once more with its name if it has one."""
    for node in ast.walk(parse(source)):
        pairs: list[tuple[object, object]] = [("", node)]
        match node:
            case ast.Assign(targets=targets, value=value):
                pairs = [(target, value) for target in targets]
            case ast.AnnAssign(target=name, value=value) | ast.keyword(arg=name, value=value):
                pairs = [(name, value)]
            case ast.Dict(keys=keys, values=values):
                pairs = list(zip(keys, values, strict=True))
            case ast.arguments():
                pairs = [*zip((node.posonlyargs + node.args)[::-1], node.defaults[::-1], strict=False)]
                pairs += zip(node.kwonlyargs, node.kw_defaults, strict=True)
            case ast.Call(func=ast.Attribute(attr="get" | "getenv" | "setdefault"), args=[name, default]):
                pairs = [(name, default)]
        for holder, held in pairs:
            for each in held.elts if isinstance(held, ast.List | ast.Tuple) else [held]:
                if isinstance(each, ast.Constant) and isinstance(each.value, str):
                    yield _name_of(holder), each.value


def without_secret_comments(source: str) -> str:
    """A comment does not run, so nobody should have to export its secret to verify the run."""
    lines = source.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT and secrets_in_file(token.string):
            number, column = token.start
            lines[number - 1] = f"{lines[number - 1][:column]}# (a secret was here)"
    return "\n".join(lines)


def _name_of(holder: object) -> str:
    match holder:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.arg(arg=name) | ast.Constant(str(name)) | str(name):
            return name
        case ast.Subscript(slice=key):
            return _name_of(key)
    return ""
