"""Blocks are the sets of parameters that are gathered and freed together. Cut a model into them, and hold one."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from toolkit.core.checksum import checksum
from toolkit.core.tensors import address_of, as_bytes
from toolkit.errors import ToolkitError, abbreviate, did_you_mean
from toolkit.parallel.fsdp.absent import Absent, make_absent, make_plain, stand_in_for
from toolkit.parallel.fsdp.flat import Flat
from toolkit.parallel.fsdp.requests import ShardedWorld
from toolkit.parallel.fsdp.saved import Casts
from toolkit.parallel.routes import routes_of
from toolkit.system.pytorch import others_in_memory_of, users_of

MakeFlats = Callable[[list[nn.Parameter], ShardedWorld], list[Flat]]
_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
# A repeated module with more of the model than this is cut further.
_LARGEST_SHARE = 1 / 3


class Block:
    """Its memory is dropped and never resized, so a view that the experiment has taken stays valid."""

    def __init__(self, name: str, number: int, flats: list[Flat], world: ShardedWorld, absent: type[Absent]) -> None:
        self.name, self.number, self.flats, self._world, self._absent = name, number, flats, world, absent
        self.parameters = [each for flat in flats for each in flat.parameters]
        self.nbytes = sum(flat.values.nbytes for flat in flats) * world.size
        self.casts = Casts()
        # How many calls of its modules are under way.
        self.running = 0
        self.is_present = False
        # It holds an edit that the other ranks did not make, so it must stay.
        self.is_private = False
        # One for each flat, from the start of a gather until the block is freed.
        self.wholes: list[Tensor] = []
        self._arrivals: list[Callable[[], None]] = []
        self._stand_ins = [stand_in_for(like, world.device) for flat in flats for like in flat.likes]
        # Of the weights as the shards have them; None while edits are not looked for.
        self._checksum: int | None = None

    @torch.inference_mode(False)
    def start_gathering(self, keep: bool) -> Callable[[], None]:
        """All ranks must call it, also those that do not `keep` the result. Returns what waits for its end."""
        wholes = self.wholes if keep and self.wholes else [flat.new_whole() for flat in self.flats]
        pairs = zip(wholes, self.flats, strict=True)
        arrivals = [routes_of(self._world).start_gather(whole, flat.values) for whole, flat in pairs]
        if keep:
            self.wholes, self._arrivals = wholes, arrivals
        return self._wait if keep else lambda: _wait_for(arrivals)

    @torch.inference_mode(False)
    def attach(self) -> None:
        """Give the parameters the gathered elements."""
        self._wait()
        for parameter, view in zip(self.parameters, self._views(), strict=True):
            make_plain(parameter, view)
        self.casts.refill()
        self.is_present = True

    @torch.inference_mode(False)
    def detach(self) -> None:
        self.is_present, self.is_private, self._checksum = False, False, None
        for parameter, stand_in in zip(self.parameters, self._stand_ins, strict=True):
            make_absent(parameter, stand_in, self._absent)

    def free(self) -> None:
        self._wait()
        if self.is_present:
            self.casts.empty(self.parameters)
            self.detach()
        self.wholes = []

    def has_views(self) -> bool:
        """Whether anything but the model refers to the gathered elements, such as a `state_dict` or a graph."""
        if not self.is_present:
            return False
        # Outside an update, autograd saves a parameter itself. Python is one user, and its gradient's node another.
        if any(users_of(each) > 1 + each.requires_grad for each in self.parameters):
            return True
        own = [address_of(each) for each in self.parameters]
        return any(others_in_memory_of(whole) > own.count(address_of(whole)) for whole in self.wholes)

    def is_converted(self) -> bool:
        """Whether the experiment has moved a parameter to another device or dtype."""
        pairs = zip(self.parameters, self._stand_ins, strict=True) if self.is_present else ()
        return any((a.dtype, a.device, a.shape) != (b.dtype, b.device, b.shape) for a, b in pairs)

    def watch_for_edits(self) -> None:
        if self._checksum is None:
            self._checksum = checksum(self.parameters)

    def stop_watching(self) -> None:
        self._checksum = None

    def edit(self) -> int | None:
        """The weights' checksum, if they are no longer as the shards have them."""
        if self._checksum is None or (now := checksum(self.parameters)) == self._checksum:
            return None
        return now

    def own_part_differs(self) -> Tensor:
        """It reads far less than `edit` does, and the host does not wait for the answer."""
        found = self.wholes[0].new_zeros((), dtype=torch.uint8)
        for flat in self.flats:
            for parameter, shard in zip(flat.parameters, flat.shards, strict=True):
                if len(shard.values):
                    part = as_bytes(shard.part_of(parameter.detach(), self._world.rank))
                    found |= (part ^ as_bytes(shard.values).to(part.device)).max()
        return found

    def keep_edit(self, edit: int) -> None:
        for flat in self.flats:
            flat.keep_own_parts()
        self._checksum = edit

    def _views(self) -> Iterator[Tensor]:
        for flat, whole in zip(self.flats, self.wholes, strict=True):
            yield from flat.views_of(whole)

    def _wait(self) -> None:
        arrivals, self._arrivals = self._arrivals, []
        _wait_for(arrivals)


def flats_of(parameters: list[nn.Parameter], world: ShardedWorld) -> list[Flat]:
    """Frozen parameters lie apart, so that no room for their gradients is ever sent."""
    alike: dict[tuple[torch.dtype, bool], list[nn.Parameter]] = {}
    for each in parameters:
        alike.setdefault((each.dtype, each.requires_grad), []).append(each)
    return [Flat.cut_from(members, world) for members in alike.values()]


def _wait_for(arrivals: list[Callable[[], None]]) -> None:
    while arrivals:
        arrivals.pop()()


@dataclass(frozen=True)
class Part:
    """A module, and the parameters that must be present while it runs."""

    name: str
    module: nn.Module
    parameters: list[nn.Parameter]


def find_parts(name: str, model: nn.Module, classes: list[str] | None) -> list[Part]:
    """The repeated modules, or those of the named `classes`, and the largest pieces of what lies around them."""
    blocks = _of_classes(model, classes or []) or _repeated(model)
    return [part for part in _cut(name, model, {id(each) for each in blocks}) if part.parameters]


def refuse_unknown_classes(classes: list[str], models: list[nn.Module]) -> None:
    present = {type(part).__name__ for model in models for part in model.modules() if _size(part)}
    for name in classes:
        if name not in present:
            raise ToolkitError(
                f"fsdp_blocks names {name}, but no learner's model has a module of that class with parameters."
                f"{did_you_mean(name, present)} Choose from: {abbreviate(sorted(present), 20)}."
            )


def _cut(name: str, module: nn.Module, blocks: set[int]) -> Iterator[Part]:
    holds_blocks = any(id(each) in blocks for each in module.modules() if each is not module)
    # TorchScript calls its children without Python, and a list or dict of modules is never called itself.
    is_closed = isinstance(module, torch.jit.ScriptModule) or not (holds_blocks or isinstance(module, _CONTAINERS))
    if is_closed or id(module) in blocks:
        yield Part(name, module, list(module.parameters()))
        return
    yield Part(name, module, list(module.parameters(recurse=False)))
    for key, child in module.named_children():
        yield from _cut(f"{name}.{key}", child, blocks)


def _repeated(model: nn.Module) -> list[nn.Module]:
    """Also the model's own children, so that one without any repeats is not gathered whole."""
    most, found = _size(model) * _LARGEST_SHARE, list(model.children())
    for container in model.modules():
        kinds = Counter(type(each) for each in container.children() if _size(each))
        if isinstance(container, _CONTAINERS):
            found += [each for each in container.children() if kinds[type(each)] > 1]
    declared = {name for each in model.modules() for name in getattr(each, "_no_split_modules", None) or ()}
    fitting = [each for each in found if _size(each) <= most or not any(map(_size, each.children()))]
    return [each for each in fitting if not isinstance(each, nn.ModuleList | nn.ModuleDict)] + _of_classes(
        model, list(declared)
    )


def _of_classes(model: nn.Module, classes: list[str]) -> list[nn.Module]:
    return [each for each in model.modules() if type(each).__name__ in classes]


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())
