"""Which file of a checkpoint holds each tensor, and which rank writes it."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field

from torch import Tensor

from toolkit.parallel.shards import Shard, owners_of

Source = Tensor | Shard


@dataclass
class File:
    stem: str
    rank: int
    # For each tensor's name, the number of its source. Tied weights have one source.
    numbers: dict[str, int] = field(default_factory=dict)
    # Of a file of frozen weights, each tensor's signature.
    signatures: dict[str, str] = field(default_factory=dict)
    # Its name in the previous checkpoint, if it is taken from there and not written.
    earlier_name: str | None = None
    # The tensors that were finite when the loop began.
    finite: list[str] = field(default_factory=list)
    name: str = ""


def identity(source: Source) -> Hashable:
    """Equal for the same elements, although each call of `state_dict` makes new tensors of them."""
    if isinstance(source, Shard):
        return id(source)
    return source.device, source.data_ptr(), source.dtype, source.shape, source.stride(), source.is_conj()


def bytes_in(source: Source) -> int:
    return (source.like if isinstance(source, Shard) else source).nbytes


def writers_of(sources: list[Source], wanted: Collection[int], common: int, size: int) -> dict[int, int]:
    """A rank for each wanted source. All ranks have the first `common` sources, and only rank 0 has the others."""
    shards = {number: source for number in wanted if isinstance(source := sources[number], Shard)}
    writers = dict(zip(shards, owners_of(list(shards.values()), size), strict=True))
    writers |= {number: 0 for number in wanted if number >= common}
    loads = [0] * size
    for number, rank in writers.items():
        loads[rank] += bytes_in(sources[number])
    for number in sorted(set(wanted) - writers.keys(), key=lambda each: -bytes_in(sources[each])):
        writers[number] = loads.index(min(loads))
        loads[writers[number]] += bytes_in(sources[number])
    return writers


def by_stem(files: Iterable[File]) -> dict[str, list[File]]:
    found = defaultdict(list)
    for file in files:
        found[file.stem].append(file)
    return found


def name_files(files: list[File]) -> None:
    """As Hugging Face names them, so that `from_pretrained` finds them."""
    for stem, parts in by_stem(files).items():
        for number, file in enumerate(parts, 1):
            file.name = f"{stem}-{number:05d}-of-{len(parts):05d}.safetensors" if parts[1:] else f"{stem}.safetensors"
