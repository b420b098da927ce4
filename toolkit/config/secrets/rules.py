"""Tell a secret from a setting, by its name and by its look."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

OWN_PREFIX = "TOOLKIT_SECRET_"
# The keys and list positions that lead to a value.
Place = tuple[str, ...]
Span = tuple[int, int]
# A noncharacter. While a config is searched and escaped, it stands for the `$` of an interpolation that ranks resolve.
DEFERRED = "\ufdd0"

_SERVICE = (
    "access|anthropic|api|auth|aws|azure|bearer|bot|claude|cohere|comet|deepseek|gemini|github|gitlab|google|groq|hf|"
    "hub|huggingface|kaggle|mistral|neptune|openai|openrouter|refresh|slack|wandb"
)
_CERTAIN = re.compile(
    r"(password|passwd|passphrase|secret|api_?key|(^|_)(credentials?|authorization|(access|secret|private|auth)_?key))$"
)
_SERVICE_KEY = re.compile(rf"(^|_)({_SERVICE}|encryption|license|signing)_?keys?$")
_SERVICE_TOKEN = re.compile(rf"^token$|(^|_)({_SERVICE}|session)_?(token|pat)$")
_SHORT_FOR_PASSWORD = re.compile(
    r"(^|_)pwd$|(^|(admin|db|ftp|login|mail|proxy|redis|root|sql|smtp|user)_?)(pass|pwd?)$"
)
# What `pass` holds where it is no password.
_PASSES = {"backward", "both", "clean", "final", "first", "forward", "last", "second", "single"}
_PASSES |= {"eval", "inference", "predict", "test", "train", "val", "valid", "validation"}
_SECTION = re.compile(r"(^|_)(secrets|credentials?|creds|passwords|(api|access|secret|private)_?(keys|tokens))$")
_BESIDE_A_SECRET = re.compile(
    r"(^|_)(backend|dir|endpoint|env|file|host|method|mode|name|path|port|profile|project|provider|region|target|type|"
    r"url|user|username)_?$"
)
# After a secret's name, these make the name of a setting that is about it.
_ABOUT_A_SECRET = re.compile(
    r"_(col|column|data|dataset|field|format|hash|header|ids?|label|len|length|model|pattern|policy|prefix|prompt|"
    r"source|var|variable)$"
)
_STORAGE_KEY = re.compile(r"(^|_)(s3|gcs|minio|oss|r2)_keys?$")
_LOGIN = re.compile(r"(^|_)(auth|login|userpwd)$")
_USER_AND_PASSWORD = re.compile(r"[^\s:]*:(?!//)\S+")
_CURLS_LOGIN = r"-[A-Za-z]*[uU]|--(?:proxy-)?user"
_POSSIBLE = re.compile(r"(^|_)(keys?|pass|pat|secret|auth|cookie|sig|signature)$")
# What these keys select or name is part of the experiment, however odd their values look.
_DATA = re.compile(
    r"(^|_)(answer|audio|batch|blob|bos|cache|checkpoint|class|cls|column|config|data|dataset|eos|experiment|feature|"
    r"field|foreign|group|hash|id|image|index|input|instance|join|label|loss|mask|metric|model|monitor|object|obs|"
    r"output|pad|partition|placeholder|primary|prng|prompt|public|random|reward|rng|run|sample|scene|seed|sep|sort|"
    r"special|split|state|stop|target|task|text|unk)_(key|token)s?$"
)
_WORD = r"(?:[A-Z]?[a-z]{1,14}|[A-Z]{1,12})"
_PLAIN = re.compile(rf"{_WORD}(?:[A-Z][a-z]{{2,12}}){{0,3}}(?:[_./](?:{_WORD}\d{{0,2}}|\d{{1,4}})){{0,5}}")
_ISSUED = re.compile(
    r"(?<![\w-])(?:(?:sk-|[sr]k_(?:live|test)_)(?=[\w-]*[A-Za-z0-9]{16})[\w-]+|(?:gh[oprsu]|hf|gsk)_[A-Za-z0-9]{20,}|"
    r"(?:github_pat_|glpat-|xox[abprs]-|AIza)[\w-]{20,}|A[KS]IA[A-Z0-9]{16}\b|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)"
)
_IN_TEXT = [
    # Digits and a slash are a port and a path.
    re.compile(r"://[^/\s:@\[]*:(?!\d{1,5}/)((?:(?!://)[^\s@])+(?:@[^/\s@\"',]+)*)@"),
    re.compile(rf"""\bcurl\b(?:\\\n|[^\n|;]){{0,999}}?\s(?:{_CURLS_LOGIN})[ =]*["']?([^\s"':]*:[^\s"']+)"""),
    re.compile(r"\blogin +(?:--[\w-]+ +)*((?:[a-z]+-)?[0-9a-f]{32,})\b"),
    re.compile(r"://((?:gh[oprsu]_|github_pat_|glpat-|hf_)[\w-]+|(?=[A-Za-z]*\d)[A-Za-z0-9]{20,})[:@]"),
    re.compile(r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]+)"),
    re.compile(r"(?i:authorization)[\"']?: *[\"']?(?:[A-Za-z]+ +)?([\w.~+/=-]{6,})(?![\w ]*[\w$<{])"),
    re.compile(r"\bBearer +((?=[\w.~+/-]*\d)[\w.~+/=-]{8,})"),
]
# `name=value` in a URL, a connection string or a shell line; `--name value`; and an HTTP header.
_NAMED_IN_TEXT = re.compile(
    r"(?<![\w.-])(?=(?:(?P<name>[\w.-]+)=|--(?P<option>[\w.-]+) +(?!-)|(?P<header>[Xx]-[\w-]+): *)"
    r"""(?:"(?P<double>[^"\n]+)"|'(?P<single>[^'\n]+)'|(?P<bare>[^\s"'&;]+)))"""
)
_MAY_HOLD_A_SECRET = re.compile(
    r"key|token|pass|pw|secret|cred|auth|bearer|://|sk[-_]|gh\w_|_pat_|hf_|gsk_|glpat|xox|aiza|a[ks]ia|eyj"
)
_SHELL_VARIABLE = re.compile(r"([^:]*:)?\$[A-Z_]+")
_STAND_IN = re.compile(
    r"<secret:|\$\{[\w.]+(:[\w.?-]*)?(,\s*(null|''|\"\"|\$\{.*))?\}|\$\(\w+\)|\{\{.*\}\}|^(\$?\{\{|\$\(\w+|\{\w*\})$|"
    rf"^(\?\?\?|~|(?i:null|none|true|false))$|{DEFERRED}"
)


def is_plain(value: str) -> bool:
    """A word or a field's name, such as `category` or `val/top_1`, which any text may hold by chance."""
    return bool(_PLAIN.fullmatch(value))


def may_hold_a_secret(text: str) -> bool:
    """A quick look, for those who search much text."""
    return bool(_MAY_HOLD_A_SECRET.search(text.lower()))


def is_number(value: str) -> bool:
    return bool(re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", value))


def _is_made_of_words(text: str) -> bool:
    """As `AutoModelForCausalLM` is. Random text changes its case too often, and has too many rare letters."""
    letters = re.sub(r"^hf_|[^A-Za-z]", "", text)
    words = [
        word for word in re.findall(r"[A-Z]?[a-z]+", text) if 3 <= len(word) <= 15 and re.search("[aeiouyAEIOU]", word)
    ]
    rare = re.findall(r"[bfjkqvwxyz]", letters.lower())
    in_words, breaks = len("".join(words)), re.findall(r"\d+|[A-Z]+", text)
    return (
        len(words) > 1
        and not (text.isalnum() and text.islower())
        and in_words >= max(0.7 * len(letters), 0.6 * len(text), 4 * len(breaks) - 4)
        and len(rare) <= 3 + 0.1 * len(letters)
        and len(re.findall(r"[aeiouy]", letters.lower())) >= 0.28 * in_words
    )


def stands_in(value: str) -> bool:
    """Whether this is no value, or only says where one will come from, as `${oc.env:KEY}` does."""
    return bool(_STAND_IN.search(value))


def is_secret(place: Place, value: str) -> bool:
    *sections, name = [_snake_case(key) for key in place if not key.isdigit()] or [""]
    if not value.strip() or DEFERRED in value or value == "???":
        return False
    longer = [name, *(f"{section}_{name}" for section in sections[-1:])]
    return _is_secret_under(sections, name, value) or any(_is_one_of_several(each, value) for each in longer)


def _is_one_of_several(name: str, value: str) -> bool:
    """Whether a secret's name is followed by which one it is, as in `api_key_2` and `password: {prod: ...}`."""
    if _BESIDE_A_SECRET.search(name) or _ABOUT_A_SECRET.search(name) or _is_path(value) or is_number(value):
        return False
    for head in (name[: end.start()] for end in re.finditer(r"(?<=[a-z])[_\d]", name)):
        if _CERTAIN.search(head) and not head.endswith(("secret", "authorization")):
            return True
        # A word such as `token` or `pass` also begins the names of many settings.
        if _is_secret_under([], head, value) and (not is_plain(value) if "_" in head else _looks_random(value)):
            return True
    return False


def _is_secret_under(sections: list[str], name: str, value: str) -> bool:
    if _CERTAIN.search(name) or (_LOGIN.search(name) and _USER_AND_PASSWORD.fullmatch(value)):
        return True
    if any(map(_SECTION.search, [*sections, name])) and not _BESIDE_A_SECRET.search(name):
        return not _is_path(value)
    if name in ("key", "keys") and sections:
        name = f"{sections[-1]}_{name}"
    if _SHORT_FOR_PASSWORD.search(name):
        return not (_is_path(value) or value in _PASSES or re.fullmatch(r"\d{0,3}(\.\d+)?", value))
    if _SERVICE_KEY.search(name) or _SERVICE_TOKEN.search(name):
        return bool(re.fullmatch(r"[^\s<\[]{8,}", value.strip()))
    if _STORAGE_KEY.search(name):  # it may as well name an object, whose path has a suffix or a word in it
        is_object = any(is_plain(part) and part.islower() and len(part) > 3 for part in value.split("/"))
        return (
            bool(re.fullmatch(r"[A-Za-z0-9/+=]{16,}", value))
            and not is_object
            and _looks_random(value.replace("/", ""))
        )
    if _DATA.search(name):
        return False
    if name.endswith("_token"):  # a tokenizer's tokens are part of the experiment
        return bool(re.fullmatch(r"(?=.*\d)[^\s<\[]{20,}", value)) and not _is_made_of_words(value)
    return bool(_POSSIBLE.search(name)) and _looks_random(value)


def is_secret_variable(name: str, value: str) -> bool:
    if name.startswith(OWN_PREFIX):
        return bool(value)
    if not name.isidentifier() or len(value) < 8 or value.startswith("/"):
        return False
    # A variable is likelier to hold a credential than a config key is, so here the doubt counts against it.
    suspect = name.upper().endswith(("_KEY", "_TOKEN", "_PASS")) and not _DATA.search(name.lower())
    suspect = suspect and not _STORAGE_KEY.search(name.lower())  # its look decides
    is_word = is_plain(re.sub(r"\d\d?$", "", value)) or value[0] in "<["
    return (suspect and not is_word) or bool(secret_spans((name,), value))


def secret_spans(place: Place, text: str) -> list[Span]:
    """All of a value whose key is named like a secret, or else the secrets within it."""
    return [(0, len(text))] if is_secret(place, text) else spans_within(text)


def spans_within(text: str) -> list[Span]:
    """The secrets that show by their look or their neighbours: in URLs, headers and command lines."""
    spans = [match.span() for match in _ISSUED.finditer(text) if not _is_made_of_words(match[0])]
    spans += [match.span(1) for pattern in _IN_TEXT for match in pattern.finditer(text)]
    for match in _NAMED_IN_TEXT.finditer(text):
        name, value = match["name"] or match["option"] or match["header"], str(match.lastgroup)
        in_url = text[match.start() - 1 : match.start()] in ("?", "&")
        opens_a_url = in_url and (name == "pass" or (name in ("key", "token") and not is_plain(match[value])))
        if opens_a_url or is_secret(tuple(name.split(".")), match[value]):
            spans.append(match.span(value))
    found = {(start, end): text[start:end] for start, end in spans}
    return without_overlaps(
        [span for span, value in found.items() if not (stands_in(value) or _SHELL_VARIABLE.fullmatch(value))]
    )


def without_overlaps(spans: Sequence[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def texts(value: Any, place: Place = ()) -> Iterator[tuple[Place, str]]:
    """Each text in a config, with the place that names it."""
    if isinstance(value, dict | list | tuple):
        for _, inner, item in children(value, place):
            yield from texts(item, inner)
    elif isinstance(text := as_text(value, place), str):
        yield place, text


def children(value: Any, place: Place) -> Iterator[tuple[Any, Place, Any]]:
    """Each key or index, place and item. `[--api-key, X]` and `{name: API_KEY, value: X}` name their X too.

    So does `auth: [user, X]`, the form that HTTP and database clients take.
    """
    if isinstance(value, dict):
        for key, item in value.items():
            named = key == "value" and isinstance(value.get("name"), str) and value["name"].isupper()
            yield key, (*place, str(value["name"] if named else key)), item
        return
    if len(value) == 2 and place and _LOGIN.search(_snake_case(place[-1])) and isinstance(value[0], str):
        yield 0, (*place, "0"), value[0]
        yield 1, (*place, "password"), value[1]
        return
    is_curl = "curl" in (item for item in value[:8] if isinstance(item, str))
    for index, item in enumerate(value):
        before = value[index - 1] if index and isinstance(item, str) and not item.startswith("-") else None
        if is_curl and isinstance(before, str) and re.fullmatch(_CURLS_LOGIN, before):
            before = "--auth"
        option = isinstance(before, str) and re.fullmatch(r"--?([\w.-]+)", before)
        yield index, tuple(option[1].split(".")) if option else (*place, str(index)), item


def as_text(value: Any, place: Place) -> Any:
    """YAML reads a password of digits as a number."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    name = _snake_case(place[-1]) if place else ""
    is_password = type(value) is int and value > 999 and (_CERTAIN.search(name) or _SHORT_FOR_PASSWORD.search(name))
    return str(value) if is_password else value


def own_name(place: Place) -> str:
    """The variable that supplies a secret which the user typed."""
    return OWN_PREFIX + re.sub(r"\W", "_", "_".join(place), flags=re.ASCII).upper()


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower().lstrip("_")


def _is_path(value: str) -> bool:
    return value.startswith(("/", "./", "../", "~/")) and not _looks_random(value)


def _looks_random(value: str) -> bool:
    if re.match(r"sk[-_]\S{6}|-----BEGIN [A-Z ]*PRIVATE|[0-9a-f]{8}(-[0-9a-f]{4}){3}-", value):
        return True
    runs = re.findall(r"[A-Za-z0-9]{12,}", value)
    runs = [run for run in runs if not _is_made_of_words(run)]
    return any(len(re.findall(r"\d+|[A-Z]*[a-z]+|[A-Z]+", run)) >= 4 and not is_plain(run) for run in runs)
