"""Find the secrets that were typed into code or other text."""

import io
import re
import tokenize
from collections import defaultdict
from contextlib import suppress
from itertools import accumulate

from toolkit.config.secrets import rules
from toolkit.config.secrets.files import Found

_LITERAL = re.compile(r"""(?<!\w)(\w+)["']?\]? *[:=] *["']([^"'\s]{8,})["']""")
_LONGEST_LINE = 10_000
_DIGIT = re.compile(r"\d")


def secrets_in_code(code: str) -> list[Found]:
    """Only within strings and comments, since a keyword argument may pass a variable."""
    if not (found := secrets_in_text(code)):
        return []
    lines, names = io.StringIO(code, newline="").readlines(), set()
    starts = list(accumulate(map(len, lines), initial=0))
    with suppress(SyntaxError, tokenize.TokenError, UnicodeError):  # it need not be Python
        for token in tokenize.generate_tokens(iter(lines).__next__):
            if token.type in (tokenize.NAME, tokenize.NUMBER, tokenize.OP):
                names.add(starts[token.start[0] - 1] + token.start[1])
    return [each for each in found if each.span[0] not in names]


def secrets_in_text(text: str) -> list[Found]:
    """Those of eight characters or more with a digit. Each value has a place of its own, to name its variable."""
    found, offset, numbers = [], 0, defaultdict[str, dict[str, int]](dict)
    for line in text.splitlines(keepends=True):
        if len(line) < _LONGEST_LINE and _DIGIT.search(line) and rules.may_hold_a_secret(line):
            names = dict.fromkeys(rules.spans_within(line), "text")
            names |= {each.span(2): each[1] for each in _LITERAL.finditer(line) if rules.is_secret((each[1],), each[2])}
            for (start, end), name in names.items():
                if _is_written_out(value := line[start:end]):
                    number = numbers[name.upper()].setdefault(value, len(numbers[name.upper()]) + 1)
                    found.append(Found((offset + start, offset + end), (name, str(number))[: 1 + (number > 1)], value))
        offset += len(line)
    return found


def _is_written_out(value: str) -> bool:
    """`api_key=args.key` and `password=read("x")` only say where one comes from."""
    is_code = re.search(r"[(\[{<]", value) or re.fullmatch(r"\w+(\.\w{1,20})+[,)]*", value)
    return len(value) >= 8 and bool(_DIGIT.search(value)) and not is_code
