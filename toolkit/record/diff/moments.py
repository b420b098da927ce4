"""The parts of a name or a text that tell only when and where a run took place."""

import re

# A date, a Unix time, or the version that Lightning adds to a name that is taken.
_DATED = re.compile(r"(?<![\d.])(20\d\d[-_]?[01]\d[-_]?[0-3]\d|1\d{9})([-_T:. ]?\d)*|-v\d+(?=\.ckpt$)")
_ABSOLUTE_PATH = re.compile(r"""(?<![\w./])(?:/([^\s/"',]+)){2,}/?""")
# A UUID, an object's address, a time of day, and the usual ways to spell a day.
_PASSING = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<= at )0x[0-9a-f]+|(?<!\d)\d\d?(:\d\d:|-\d\d-)\d\d(\.\d+)?(?!\d)"
    r"|((Mon|Tue|Wed|Thu|Fri|Sat|Sun) )?(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec) {0,2}\d\d?"
    r"|\d\d?[./]\d\d?[./]20\d\d|20\d\d/\d\d/\d\d"
)
_NAMES_THE_RUN = re.compile(
    r"(.*_)?((run|job|exp|experiment|session|wandb)_?(id|name)|uuid|host|date|stamp|(created|saved|started)(_at)?)",
    re.IGNORECASE,
)


def undated(name: str) -> str:
    return _DATED.sub("", name)


def lasting_part(text: str) -> str:
    """Of an absolute path only a file's name stays."""
    text = _ABSOLUTE_PATH.sub(lambda path: path[1] if "." in path[1] else "", text)
    return _PASSING.sub("", undated(text))


def names_the_run(key: str) -> bool:
    return _NAMES_THE_RUN.fullmatch(key) is not None
