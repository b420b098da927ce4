"""A notebook's values, as they are now: plain ones as source, and all others in one pickle."""

import math
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

_SCALARS = (type(None), bool, int, float, str, bytes)
_MOST_PARTS, _LONGEST = 400, 20_000


class NotCarried(Exception):
    """The message says why, and follows the variable's name."""


def literal(value: Any) -> str | None:
    """Source that gives a short, plain value again, in the same words in any kernel."""
    parts = iter(range(_MOST_PARTS))

    def spell(each: Any) -> str:
        kind = type(each)
        if next(parts, None) is None or kind not in (*_SCALARS, list, tuple, set, dict):
            raise ValueError
        if kind is dict:
            return "{" + ", ".join([f"{spell(key)}: {spell(item)}" for key, item in each.items()]) + "}"
        if kind in _SCALARS:
            return f"float('{each}')" if kind is float and not math.isfinite(each) else repr(each)
        items = list(map(spell, each))
        if kind is set:
            return f"{{{', '.join(sorted(items))}}}" if items else "{*()}"
        return f"[{', '.join(items)}]" if kind is list else f"({', '.join(items)}{',' * (len(items) == 1)})"

    try:
        return text if len(text := spell(value)) <= _LONGEST else None
    except (ValueError, RecursionError):
        return None


class ValuePickler(pickle.Pickler):
    """`refer` gives an expression of the generated module for what is to stay out of the pickle."""

    def __init__(self, file: Any, refer: Callable[[Any], str | None]) -> None:
        super().__init__(file, protocol=4)
        self._refer = refer

    def persistent_id(self, value: Any) -> str | None:
        return self._refer(value)

    def reducer_override(self, value: Any) -> Any:
        """torch's own way writes a tensor's address, so equal values would not give equal files."""
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(value, torch.Tensor):
            return NotImplemented
        if value.device.type not in ("cpu", "meta"):
            raise NotCarried(
                f"has a tensor on {value.device}. Keep it on the CPU, and move it to run.device in the run"
            )
        try:
            is_channels_last = not value.is_contiguous() and value.is_contiguous(memory_format=torch.channels_last)
            is_plain = type(value) is torch.Tensor and not vars(value) and not is_channels_last
            return (torch.tensor, (value.numpy(),)) if is_plain else NotImplemented
        except (TypeError, RuntimeError):  # numpy lacks its type or its layout, or it needs a gradient
            return NotImplemented


class Survey:
    """What a value's pickle would hold. It is also the file that such a pickle is written to."""

    def __init__(self, value: Any, refer: Callable[[Any], str | None]) -> None:
        self.size, self.has_a_model = 0, False
        # Each text, with the key or attribute that it stands under, if it has one.
        self.texts: dict[tuple[str, str], None] = {}
        # By id, how often it holds each list, dict and set. They are kept, so that no id is used twice.
        self.mutables: Counter[int] = Counter()
        self._kept: list[Any] = []
        self._refer, self._module = refer, getattr(sys.modules.get("torch.nn"), "Module", ())
        try:
            ValuePickler(self, self._note).dump(value)
        except NotCarried:
            raise
        except Exception as error:  # any class may refuse in its own way
            raise NotCarried(f"cannot be copied to another process ({error}). Make it inside your function") from None

    def write(self, content: Any) -> None:
        self.size += memoryview(content).nbytes

    def _note(self, value: Any) -> str | None:
        if (kind := type(value)) in _SCALARS:
            if kind is str:
                self.texts["", value] = None
            return None
        if kind in (list, dict, set):
            self.mutables[id(value)] += 1
            self._kept.append(value)
        if isinstance(value, dict):
            self.texts |= {pair: None for pair in dict.items(value) if type(pair[0]) is type(pair[1]) is str}
        self.has_a_model |= isinstance(value, self._module)
        return self._refer(value)
