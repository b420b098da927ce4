"""Seeds for the generators that are made without one: from the run's position, and from how many came before there."""

import itertools
import random
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from toolkit.core.own_code import OwnCode
from toolkit.core.seeds import Made, RandomStreams, key_words
from toolkit.errors import ToolkitError

Key = tuple[object, ...]

_PERHAPS_SEEDED = ", perhaps seeded"
# Their names, ids and delays must differ between two runs of one seed.
_KEEP_ENTROPY = frozenset(
    (
        *("tempfile", "uuid", "secrets", "multiprocessing", "multiprocess", "filelock", "datasets.fingerprint"),
        *("wandb", "mlflow", "comet_ml", "neptune", "clearml", "aim", "trackio", "swanlab", "dvclive", "coolname"),
        *("tensorboard", "tensorboardX", "sentry_sdk", "opentelemetry"),
        *("urllib3", "requests", "httpx", "httpcore", "aiohttp", "grpc", "tenacity", "backoff", "fsspec"),
        *("huggingface_hub", "botocore", "boto3", "s3transfer", "google", "azure", "redis", "pymongo", "bson"),
    )
)
# They make a generator only to give it the state of another.
_COPIERS = ("copy", "numpy.random._pickle")
# Functions that make up a seed from the clock, each with a test of its variables for whether it was given none.
_SEED_BY_THE_CLOCK: dict[tuple[str, str], Callable[[Mapping[str, Any]], bool]] = {
    ("webdataset.filters", "_shuffle"): lambda given: given.get("seed") is None,
    ("webdataset.shardlists", "resampled_"): lambda given: True,
    ("webdataset.shardlists", "ResampledShards.__iter__"): lambda given: not given["self"].deterministic,
}


def invents_its_seed(caller: FrameType) -> bool:
    has_none = _SEED_BY_THE_CLOCK.get((caller.f_globals.get("__name__", ""), caller.f_code.co_qualname))
    return has_none is not None and has_none(caller.f_locals)


class Unseeded:
    """The experiment, each library, and the other threads count apart, so that none shifts another's seeds.

    No seed depends on a line or a name in the experiment's source.
    """

    def __init__(self, streams: RandomStreams, own_code: OwnCode, ranks: int) -> None:
        self._streams, self._own_code, self._ranks = streams, own_code, ranks
        self._imports: defaultdict[str, itertools.count[int]] = defaultdict(itertools.count)
        self._fork_key: Key = ()

    def seed_for(self, caller: FrameType, bits: int, perhaps_seeded: bool = False) -> int:
        """If `perhaps_seeded`, the generator may get its caller's own seed a moment later."""
        module = str(caller.f_globals.get("__name__"))
        is_own = self._own_code.has_namespace(caller.f_globals)
        package = "" if is_own else module.partition(".")[0]
        if module in _COPIERS or not (is_own or _KEEP_ENTROPY.isdisjoint((module, package))):
            return secrets.randbits(bits)
        frame = caller
        while frame.f_back and not self._own_code.has_namespace(frame.f_globals):
            if frame.f_code.co_name == "<module>" and frame.f_back.f_code.co_name == "_call_with_frames_removed":
                # A library is imported wherever a process first needs it, which for a resume is another step.
                name = frame.f_globals["__name__"]
                return self._bits(("import", name, next(self._imports[name])), bits, self._streams.place.seed)
            frame = frame.f_back
        line = f"{frame.f_globals.get('__name__')}, line {frame.f_lineno}"
        return self._bits(self._next_key(package + _PERHAPS_SEEDED * perhaps_seeded, line), bits, self._streams.root)

    def before_fork(self) -> None:
        self._fork_key = self._next_key("a fork", "")

    def after_fork_in_child(self) -> None:
        """Or the workers of a pool would all make the same generators."""
        self._streams.place.move_to(self._fork_key)
        random.seed()  # Python has just seeded it from the system

    def follow_rank_zero(self, by_rank: list[dict[Key, Made]]) -> None:
        """What rank 0 has made alone shifts none of the seeds from here on. A shift before this stops the run."""
        first, *others = by_rank
        for key, made in (each for other in others for each in other.items()):
            for maker, lines in made.items():
                for line, on_rank_zero in zip(lines, first.get(key, {}).get(maker, []), strict=False):
                    if line != on_rank_zero and not maker.endswith(_PERHAPS_SEEDED):
                        raise ToolkitError(
                            f"Rank 0 made a generator without a seed ({on_rank_zero}) where another rank made a "
                            f"different one ({line}), so their seeds would depend on the number of ranks. Give a "
                            "seed to the one that only some ranks make."
                        )
        if (place := self._streams.place).key in first:
            place.made = first[place.key]

    def _next_key(self, maker: str, line: str) -> Key:
        place = self._streams.place
        if threading.current_thread() is not threading.main_thread():
            return (*place.key, "unseeded in a thread", next(place.made_in_threads))
        lines = place.made.setdefault(maker, [])
        lines.append(line)
        if self._ranks > 1 and not place.is_aside:
            place.not_compared[place.key] = place.made
        return (*place.key, "unseeded", maker, len(lines))

    @staticmethod
    def _bits(key: Key, bits: int, seed: object) -> int:
        return int.from_bytes(key_words(seed, key, -(-bits // 32)).tobytes(), "little") & ((1 << bits) - 1)
