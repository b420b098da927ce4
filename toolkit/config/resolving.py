"""Resolve a config's interpolations once, within the limits, and defer those that only a rank can resolve.

A value is deferred if it holds the run's folder, the working folder, the time or the command line, none of which may
define the experiment, if it is an object that JSON cannot store, or if it needs a `???` that the program may fill in.
It then stays an interpolation in the record.
"""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator
from datetime import datetime
from enum import Enum
from typing import Any, cast

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import MISSING, Container, DictConfig, Node, OmegaConf, UnionNode
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from toolkit.config.clashes import CLASSES
from toolkit.config.keys import Config
from toolkit.config.limits import Budget
from toolkit.config.missing import missing_key, plain_value
from toolkit.config.secrets.hiding import escape
from toolkit.config.secrets.rules import DEFERRED
from toolkit.config.structured import class_name
from toolkit.errors import ToolkitError

# These hand a default on without looking at it.
_TRANSPARENT = ("oc.env", "oc.select")


class NeedsEntry(ToolkitError):
    """The config lacks something that importing the entry's module may supply."""


class _Escape(BaseException):
    """Passes through OmegaConf, which rewords or swallows any `Exception`. Without a refusal, it defers the value."""


def as_written(config: DictConfig) -> Config:
    return cast(Config, OmegaConf.to_container(config, enum_to_str=True))


def deferred(interpolation: str) -> str:
    return interpolation.replace("${", DEFERRED + "{")


class Resolver:
    """Without `started`, only what needs a `???` is deferred. With it, `config.hydra` answers `${hydra:...}`.

    The texts in `recorded` were deferred by an earlier run, and stay so.
    """

    def __init__(
        self, config: DictConfig, origin: str, started: datetime | None = None, recorded: Collection[str] = ()
    ) -> None:
        self._config, self._origin, self._started, self._recorded = config, origin, started, recorded
        self._subject = f"With its interpolations, {origin}"
        self._budget, self._total = Budget(self._subject), Budget(self._subject)
        # By the node's id. Each entry holds its node too, so that no other gets that id.
        self._results: dict[int, tuple[Node, Any, Budget]] = {}
        self._sections: dict[int, tuple[Node, Any, bool]] = {}
        self._level = 0
        self._known: dict[str, str] | None = None
        self._is_required = False
        self._times: dict[str, str] = {}

    def resolve(self, key: Any, known: dict[str, str] | None = None) -> Any:
        """`key` may have dots. With `known`, the text for each deferred part, the value is final and has no `???`."""
        self._known, self._is_required = known if self._started else {}, known is not None
        self._sections.clear()
        try:
            with self._watching():
                node: Any = self._config
                for part in [key] if key in self._config.keys() else key.split("."):  # noqa: SIM118 (`in` resolves)
                    node = node._dereference_node()._get_child(part)
                value = self._value(node, 1)[0]
        except _Escape as escaped:
            raise escaped.args[0] from None
        self._total.add(value, level=1)
        return _map_texts(value, _template if self._known is None else self._filled)

    def classes(self, keys: Collection[str]) -> Config:
        """What the record notes of a structured config, once these top-level keys have been resolved."""
        found = [["", name]] if (name := class_name(self._config)) else []
        for key in (key for key in self._config if key in keys):
            found += self._classes_in(self._config._get_child(key), str(key))
        return {CLASSES: sorted(found)} if found else {}

    def _classes_in(self, node: Any, key: str) -> Iterator[list[str]]:
        if id(node) in self._results:
            node = self._results[id(node)][1]
        if node._is_missing() or node._is_interpolation() or node._is_none():
            return
        if name := class_name(cast(Node, node._value()) if isinstance(node, UnionNode) else node):
            yield [key, name]
        if isinstance(node, Container):
            for inner in _keys_of(node):
                yield from self._classes_in(node._get_child(inner), f"{key}.{_plain(inner)}")

    def _value(self, node: Any, level: int) -> tuple[Any, bool]:
        """Plain data, and whether a `???` or an interpolation in it stays as it was written."""
        self._budget.spend(level=level)
        if node._is_missing():
            self._refuse_if_required(node._get_full_key(None))
            return MISSING, True
        if node._is_interpolation():
            return self._interpolated(node, level)
        if not isinstance(node, Container) or node._is_none():
            return _plain(node._value()), False
        if id(node) not in self._sections:
            is_dict = isinstance(node, DictConfig)
            keys = _keys_of(node)
            items = [self._value(node._get_child(key), level + 1) for key in keys]
            values = [value for value, _ in items]
            content = dict(zip(map(_plain, keys), values, strict=True)) if is_dict else values
            self._sections[id(node)] = node, content, any(stays for _, stays in items)
        return self._sections[id(node)][1:]

    def _interpolated(self, node: Node, level: int) -> tuple[Any, bool]:
        try:
            target = node._dereference_node()
            value, stays = self._value(target, level) if isinstance(target, Container) else (target._value(), False)
            if not stays and self._known is not None:
                return _plain(value), False
            if not stays and (isinstance(target, Container) or _is_storable(value)):
                return value, False
        except _Escape as escaped:
            if escaped.args:
                raise
        except OmegaConfBaseException as error:
            if not (key := missing_key(error)):
                raise self._explain(node._get_full_key(None), str(error)) from None
            self._refuse_if_required(key)
        return _Verbatim(deferred(node._value())), True

    def _refuse_if_required(self, key: str) -> None:
        if self._is_required:
            example = "my_module.main" if key == "entry" else "VALUE"
            raise ToolkitError(f"'{key}' has no value. Set it in {self._origin}, or pass {key}={example}.") from None

    def _explain(self, key: str, error: str) -> ToolkitError:
        if variable := re.search(r"Environment variable '(.+?)' not found", error):
            return NeedsEntry(
                f"'{key}' is read from the environment variable {variable[1]}, which is not set. Export it."
            )
        if name := re.search(r"Unsupported interpolation type (\S+)", error):
            remedy = "Call OmegaConf.register_new_resolver when the entry's module is imported."
            remedy = "Write ${oc.env:NAME}, which is its name since Hydra 1.1." if name[1] == "env" else remedy
            return NeedsEntry(
                f"'{key}' in {self._origin} uses the resolver '{name[1]}', which is not registered. {remedy}"
            )
        return ToolkitError(f"'{key}' in {self._origin} cannot be resolved: {error.splitlines()[0].rstrip('.')}.")

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """OmegaConf has no hook, and resolves a value anew for each reference to it."""
        watchers = {"_resolve_interpolation_from_parse_tree": self._once, "_evaluate_custom_resolver": self._call}
        usual = {name: getattr(Container, name) for name in watchers}
        for name, watcher in watchers.items():
            setattr(Container, name, _method(watcher, usual[name]))
        try:
            yield
        finally:
            for name, method in usual.items():
                setattr(Container, name, method)

    def _once(self, usual: Callable[..., Any], container: Container, *, value: Node, **arguments: Any) -> Any:
        text = value._value()
        if text in self._recorded and self._known is None:
            raise _Escape
        if id(value) not in self._results:
            self._level += 1
            try:
                self._budget.spend(level=self._level)
                result = usual(container, value=value, **arguments)
            finally:
                self._level -= 1
            if result is None:
                return None
            content = OmegaConf.to_container(result) if isinstance(result, Container) else result._value()
            self._results[id(value)] = value, result, Budget(self._subject).add(content).add(text)
        _, result, size = self._results[id(value)]
        self._budget.spend(size.values, size.characters)
        return result

    def _call(self, usual: Callable[..., Any], container: Container, **call: Any) -> Any:
        name, arguments = call["inter_type"], call["inter_args"]
        if name == "oc.create" and arguments and isinstance(arguments[0], str):
            with contextlib.suppress(YAMLError):
                self._budget.add_yaml(arguments[0])
        if self._started and name == "now":
            (pattern,) = arguments
            spelt = (
                pattern
                if re.fullmatch(r"[\w./-]*%[\w%.:/-]+", pattern)
                else QuotedString(pattern, Quote.single).with_quotes()
            )
            self._times[mark := deferred(f"${{now:{spelt}}}")] = self._started.strftime(pattern)
            return mark
        if self._started and name == "hydra":
            (key,) = arguments
            absent = None if key.startswith("runtime.choices.") else ...  # a group may be left out
            if (found := OmegaConf.select(self._config, f"hydra.{key}", default=absent)) is ...:
                raise ToolkitError(
                    f"The config uses ${{hydra:{key}}}, but sets no hydra.{key}. Set it, or use a key of your own."
                )
            return found
        if name not in _TRANSPARENT and _holds_deferred(arguments):
            if self._known is None:
                raise _Escape
            call["inter_args"] = tuple(_map_texts(list(arguments), self._filled))
        return usual(container, **call)

    def _filled(self, text: str) -> str:
        for mark, value in ((self._known or {}) | self._times).items() if DEFERRED in text else ():
            text = text.replace(mark, value)
        return text


class _Verbatim(str):
    """An interpolation as it was written, with its own escapes."""


def _method(watcher: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
    def method(container: Container, **arguments: Any) -> Any:
        try:
            return watcher(usual, container, **arguments)
        except ToolkitError as refusal:
            raise _Escape(refusal) from None

    return method


def _keys_of(node: Any) -> list[Any]:
    return list(node.keys() if isinstance(node, DictConfig) else range(len(node)))


def _plain(value: Any) -> Any:
    return list(map(_plain, value)) if isinstance(value, tuple) else plain_value(value)


def _template(text: str) -> str:
    """Text around a deferred part must come back as it is when a rank resolves the whole."""
    if isinstance(text, _Verbatim) or DEFERRED not in text:
        return str(text)
    return deferred(re.sub(rf"\\+(?={DEFERRED})", lambda slashes: slashes[0] * 2, escape(text)))


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _holds_deferred(value: Any) -> bool:
    if isinstance(value, Container):
        value = OmegaConf.to_container(value, resolve=True)
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_deferred, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and DEFERRED in value


def _is_storable(value: Any) -> bool:
    if isinstance(value, Enum):  # JSON would keep the value of a StrEnum, but a config knows it by its name
        return False
    if type(value) is dict:
        return all(type(key) is str and _is_storable(item) for key, item in value.items())
    return all(map(_is_storable, value)) if type(value) is list else isinstance(value, str | int | float | None)
