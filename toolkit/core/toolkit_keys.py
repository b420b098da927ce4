"""toolkit's own keys of a config, with the schema's types. A rank does without pydantic, which is slow to import."""

from typing import TYPE_CHECKING, Any, cast

from toolkit.config.keys import Config

if TYPE_CHECKING:
    from toolkit.config.schema import ToolkitKeys


def toolkit_keys(config: Config) -> "ToolkitKeys":
    """The launcher has checked them. Only the keys can be read, and none of a pydantic model's methods."""
    return cast("ToolkitKeys", _Section(config))


class _Section:
    def __init__(self, values: Config) -> None:
        self._values = values

    def __getattr__(self, key: str) -> Any:
        value = self._values.get(key)  # the schema lets a key be absent only if its default is None
        return _Section(value) if isinstance(value, dict) else value
