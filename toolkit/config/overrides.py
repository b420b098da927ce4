"""Command-line overrides in Hydra's grammar, with paths accepted as users type them."""

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from toolkit.config.limits import Budget, bracket_depth
from toolkit.errors import ToolkitError


def parse_override(text: str) -> Override:
    """Hydra cannot parse a bare value with an accent, `=` or brackets inside; such a value is plain text."""
    key, equals, value = text.partition("=")
    Budget(f"The override of '{key[:40]}'").add(value).spend(
        value.count(","), level=key.count(".") + bracket_depth(value)
    )
    spellings = [text]
    if equals and not value.startswith(("[", "{", "'", '"')):
        spellings.append(f"{key}={QuotedString(value, Quote.single).with_quotes()}")
    for spelling in spellings:
        try:
            return OverridesParser.create().parse_overrides([spelling])[0]
        except HydraException:
            continue
    raise ToolkitError(
        f"'{key}{equals and '=...'}' is not an override. Write key=value, with no spaces around '=' and with "
        "quotes and brackets closed, such as lr=3e-4 or 'layers=[64,64]'."
    )
