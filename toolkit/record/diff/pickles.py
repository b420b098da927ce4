"""Read a pickle as plain data. Nothing that it names is imported or called."""

import pickle
from dataclasses import dataclass
from typing import IO, Any

_ITEM_BYTES = {
    **dict.fromkeys(("HalfStorage", "BFloat16Storage", "ShortStorage"), 2),
    **dict.fromkeys(("FloatStorage", "IntStorage", "QInt32Storage"), 4),
    **dict.fromkeys(("DoubleStorage", "LongStorage", "ComplexFloatStorage"), 8),
    "ComplexDoubleStorage": 16,
}


class Inert:
    """Stands for any class or function that a pickle names, and keeps what it is given."""

    name = ""
    arguments: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any, **options: Any) -> "Inert":
        made = super().__new__(cls)
        made.arguments, made.state, made.items = arguments, None, options
        return made

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value

    add = append


@dataclass(frozen=True)
class Storage:
    """torch keeps a tensor's bytes outside the pickle, under `key`."""

    key: str
    kind: str
    length: int

    @property
    def item_bytes(self) -> int:
        return _ITEM_BYTES.get(self.kind, 1)


class InertUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin-1")
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        # This is how protocol 2, which torch uses, spells bytes.
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _: text.encode("latin-1")
        return type("Inert", (Inert,), {"name": f"{module}.{name}"})

    def persistent_load(self, saved: Any) -> Any:
        if saved[0] != "storage":  # the legacy format also notes a module's class and its source
            return saved[1]
        _, kind, key, _, length, *_ = saved
        return self.storages.setdefault(key, Storage(key, kind.name.rpartition(".")[2], length))
