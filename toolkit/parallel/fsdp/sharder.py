"""Keep a rank's few gathered blocks: fetch one when it is used, and free the others.

A rank asks the others for their parts of a block, as requests.py describes.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, compress
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from toolkit.core.own_code import OwnCode
from toolkit.core.tensors import address_of
from toolkit.errors import ToolkitError
from toolkit.parallel.collectives import Collective, before_collectives
from toolkit.parallel.fsdp.absent import absent_class
from toolkit.parallel.fsdp.blocks import Block, MakeFlats, Part
from toolkit.parallel.fsdp.last_gradients import LastGradients
from toolkit.parallel.fsdp.requests import Request, ShardedWorld, grant
from toolkit.parallel.fsdp.saved import give_other_hooks_views, saving_places
from toolkit.parallel.shards import Shard
from toolkit.system.host_memory import HeapCeiling

# This many bytes of idle blocks may always stay, since gathering small ones again costs more than they weigh.
LEAST_SPARE = 2**23


class Backward(Protocol):
    """The micro-batch that an update is running."""

    is_descending: bool

    def note_use(self, block: Block) -> None: ...

    def note_gradient(self, parameter: Tensor) -> None: ...

    def finished(self) -> int: ...

    def send(self, finished: int) -> None: ...


class Sharder:
    """One for each rank, since one learner's loss may run another's model."""

    def __init__(self, world: ShardedWorld, own_code: OwnCode) -> None:
        self.blocks: list[Block] = []
        self.gradients = LastGradients(world)
        self.backward: Backward | None = None
        self.was_compiled = False
        # After the loop, one rank may edit its weights alone, such as to evaluate or export them.
        self.is_training = True
        self.lent: set[Block] = set()
        self._world, self._own_code, self._pid = world, own_code, os.getpid()
        self._block_of: dict[int, Block] = {}
        self._heard: set[int] = set()
        self._parts: dict[int, tuple[nn.Module, list[Block]]] = {}
        # Those that take memory here, the least recently used first.
        self._held: dict[int, Block] = {}
        self._by_address: dict[tuple[int, torch.dtype], tuple[Block, int]] = {}
        self._successors: dict[tuple[bool, int], Block] = {}
        self._last_used: Block | None = None
        self._discarded: list[Callable[[], None]] = []
        self._is_working = self._refuses_edits = False
        # For each block that the present work has used, whether it has edited this rank's part.
        self._edited_in_work: dict[Block, Tensor] = {}
        self._heap = HeapCeiling()
        self.absent = absent_class(self)
        before_collectives(self._meet_before)
        # Hooks on the modules themselves would turn off the fused path of torch's transformer layers.
        register_module_forward_pre_hook(self._enter)
        register_module_forward_hook(self._leave, always_call=True)

    def shard(self, parts: list[Part], flats: MakeFlats) -> None:
        """Keep this rank's share of the parameters, and drop the rest. It needs no other rank."""
        for part in parts:
            if new := [each for each in part.parameters if id(each) not in self._block_of]:
                block = Block(part.name, len(self.blocks), flats(new, self._world), self._world, self.absent)
                self.blocks.append(block)
                self._block_of |= {id(each): block for each in new}
                block.detach()
            self._parts[id(part.module)] = (part.module, self.blocks_of(part.parameters))
        # This one chooses its fused path by its first layer's weights, before it calls that layer.
        for module in (each for part in parts for each in part.module.modules()):
            if isinstance(module, nn.TransformerEncoder) and id(module) not in self._parts:
                self._parts[id(module)] = (module, self.blocks_of(module.layers[0].parameters()))

    def block_of(self, parameter: Tensor) -> Block | None:
        block = self._block_of.get(id(parameter))
        return None if block in self.lent else block

    def blocks_of(self, parameters: Iterable[Tensor]) -> list[Block]:
        return list(dict.fromkeys(filter(None, map(self.block_of, parameters))))

    def shards_of(self, parameters: Iterable[Tensor]) -> dict[int, Shard]:
        """By a parameter's id, in the order of `parameters`. Those that are not sharded are left out."""
        wanted = list(parameters)
        flats = (flat for block in self.blocks_of(wanted) for flat in block.flats)
        shards = {id(each): shard for flat in flats for each, shard in zip(flat.parameters, flat.shards, strict=True)}
        return {id(each): shards[id(each)] for each in wanted if id(each) in shards}

    def own_parts(self) -> Iterator[Tensor]:
        """This rank's part of each parameter, with any edit that has not been taken in yet."""
        for block in self.blocks:
            is_edited_here = block.is_present and not block.is_converted()
            for flat in block.flats:
                for parameter, shard in zip(flat.parameters, flat.shards, strict=True):
                    yield shard.part_of(parameter.detach(), self._world.rank) if is_edited_here else shard.values

    def flat_behind(self, view: Tensor) -> tuple[Block, int] | None:
        """The gathered block that a tensor is a view of, and the number of that flat."""
        return self._by_address.get((address_of(view), view.dtype))

    def wholes_of(self, block: Block) -> list[Tensor]:
        self._use([block])
        return block.wholes

    def bring(self, parameters: list[Tensor]) -> None:
        if os.getpid() != self._pid:
            raise ToolkitError(
                "A loader's worker uses the model's weights, which are spread over the ranks. Run the model in the "
                "loss or in run.map, or set workers=0."
            )
        self._use(self.blocks_of(parameters))

    def keeps_gradient_of(self, parameter: Tensor) -> bool:
        return not self._is_working and self.gradients.has(self._block_of[id(parameter)])

    @contextmanager
    def working(self, refuses_edits: bool = False) -> Iterator[None]:
        """An update or run.map, in which each rank has items of its own, and weights are only read."""
        if self._is_working:
            yield
            return
        self.settle()
        self._is_working, self._refuses_edits = True, refuses_edits
        for block in self._held.values():
            block.stop_watching()
        try:
            with saving_places(self):
                yield
        finally:  # the experiment may catch an error, and go on to edit
            self.backward = None
            self.settle()
            self._is_working = self._refuses_edits = False
            for block in self._held.values():
                if block.is_present:
                    block.watch_for_edits()
            edited, self._edited_in_work = self._edited_in_work, {}
        if edited and any(flags := torch.stack(list(edited.values())).tolist()):
            raise _edit_refusal(next(compress(edited, flags)))

    def settle(self) -> None:
        """Take in the experiment's edits, and free all that can be. All ranks must call it."""
        if self.lent and not self._is_working:
            raise ToolkitError(
                "The experiment caught an error from learner.update, but ZeRO stage 3 cannot go on after one, since "
                "its engine still has the weights. Check the batch before the update, or use backend=fsdp."
            )
        self._make_room([], spare=0, is_settling=True)
        self._last_used = None
        self.forget_casts()
        while self._discarded:
            self._discarded.pop()()

    def resume_training(self) -> None:
        """As a later loop begins. All ranks must call it."""
        self.settle()
        private = self._world.gather("the start of run.steps", [each.name for each in self.blocks if each.is_private])
        if name := next(chain.from_iterable(private), None):
            raise ToolkitError(
                f"The ranks' weights differ in '{name}' as a later loop begins. Between two loops, make each edit on "
                "all ranks, or in a copy of the model."
            )
        self.is_training = True

    def synchronize(self) -> None:
        """Afterwards every rank's shards are up to date, and no rank is still asking for any."""
        self.settle()
        self._world.meet()

    def forget_casts(self) -> None:
        for block in self.blocks:
            block.casts.forget()

    def stop_refusing_edits(self) -> None:
        """Looking for them costs two passes over each block."""
        for block in self._held.values() if self._refuses_edits else ():
            self._take_in_edit(block, is_settling=False)
            block.stop_watching()
        self._refuses_edits = False

    @contextmanager
    def changing_shards(self) -> Iterator[None]:
        """Afterwards, the views that the experiment holds show the new weights."""
        self.synchronize()
        for block in self._held.values():
            block.detach()
        yield
        self.refresh()

    @contextmanager
    def lending(self, blocks: list[Block]) -> Iterator[None]:
        """A stretch in which DeepSpeed gathers these blocks' parameters, and may change their shards."""
        self.synchronize()
        viewed = {each.number: self._held.pop(each.number) for each in blocks if each.number in self._held}
        self.lent = set(blocks)
        yield
        self.lent = set()
        for block in blocks:
            block.detach()
        self._held |= viewed
        self.refresh()

    def refresh(self) -> None:
        for block in list(self._held.values()):
            block.detach()
            while not self._ask(Request(needed=block.number)):
                pass
            block.attach()
            self._hand_over(block)

    def listen_for_gradients(self) -> None:
        """Before each update, since the loop may have unfrozen a parameter."""
        for parameter in (each for block in self.blocks for each in block.parameters):
            if id(parameter) not in self._heard and parameter.requires_grad:
                self._heard.add(id(parameter))
                parameter.register_post_accumulate_grad_hook(self._note_gradient)

    def _note_gradient(self, parameter: Tensor) -> None:
        if self.backward:
            self.backward.note_gradient(parameter)

    def ask_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            self._ask(Request(edits_no_more=True))

    def _meet_before(self, collective: Collective) -> None:
        """A rank that waits in a collective of DeepSpeed's or the experiment's sends no weights to one that asks."""
        # In DeepSpeed's engine, only another learner's weights can be asked for.
        if len(self.lent) < len(self.blocks) if self.lent else collective.involves_all(self._world.size):
            self._world.meet()

    def _enter(self, module: nn.Module, arguments: Any) -> None:
        if torch.compiler.is_compiling():
            self.was_compiled |= id(module) in self._parts
        elif part := self._parts.get(id(module)):
            for block in part[1]:
                block.running += 1
            self._use(part[1])

    def _leave(self, module: nn.Module, arguments: Any, result: Any) -> None:
        if not torch.compiler.is_compiling() and (part := self._parts.get(id(module))):
            for block in part[1]:
                block.running -= 1

    def _use(self, blocks: list[Block]) -> None:
        give_other_hooks_views(self)
        for block in (each for each in blocks if each not in self.lent):
            if self.backward:
                self.backward.note_use(block)
            if block is not self._last_used or not block.is_present:
                ahead = self._follow(block)
                if not block.is_present:
                    self._fetch(block, blocks, ahead)
                self._held[block.number] = self._held.pop(block.number)

    def _follow(self, block: Block) -> Block | None:
        """Note the order in which blocks are used, and tell what came after this one the last time."""
        is_descending = self.backward is not None and self.backward.is_descending
        if self._last_used is not None:
            self._successors[is_descending, self._last_used.number] = block
        self._last_used = block
        return self._successors.get((is_descending, block.number)) if self._is_working else None

    def _fetch(self, block: Block, needed: list[Block], ahead: Block | None) -> None:
        spare = max(LEAST_SPARE, *(each.nbytes for each in self.blocks)) if self._is_working else 0
        self._make_room([*needed, *filter(None, [ahead])], spare)
        early = ahead.number if ahead and ahead is not block and not ahead.wholes else None
        if block.wholes and early is not None:
            self._ask(Request(ahead=early))
        while not block.wholes:
            self._ask(Request(block.number, early))
        block.attach()
        self._by_address |= {(address_of(each), each.dtype): (block, at) for at, each in enumerate(block.wholes)}
        if self._refuses_edits:
            block.watch_for_edits()
        self._hand_over(block)

    def _hand_over(self, block: Block) -> None:
        """The experiment's loop may edit the weights, and read their gradients."""
        if block.is_present and not self._is_working:
            block.watch_for_edits()
            while self.gradients.has(block) and not self.gradients.is_shown(block):
                self._ask(Request(gradient_of=block.number))

    def _make_room(self, needed: list[Block], spare: int, is_settling: bool = False) -> None:
        """Up to `spare` bytes of the last used blocks stay, for a model that goes to and fro between small ones."""
        idle = [each for each in reversed(self._held.values()) if not each.running and each not in needed]
        while idle and idle[0].nbytes <= spare:
            spare -= idle.pop(0).nbytes
        for block in sorted(idle, key=lambda each: each.number):
            if block.is_converted() or block.is_private:
                continue
            is_freed = self._take_in_edit(block, is_settling) and not block.has_views()
            if self._is_working and block.is_present and (is_freed or is_settling):
                self._edited_in_work[block] = block.own_part_differs() | self._edited_in_work.get(block, 0)
            if is_freed:
                for whole in block.wholes:
                    self._by_address.pop((address_of(whole), whole.dtype), None)
                self.gradients.hide(block)
                self._held.pop(block.number).free()

    def _take_in_edit(self, block: Block, is_settling: bool) -> bool:
        """Returns whether the shards now have the block's weights. Ranks that are out of step try again later."""
        if (edit := block.edit()) is None:
            return True
        if self._is_working:
            raise _edit_refusal(block)
        if self._is_made_by_all(Request(edit=(block.number, edit), edits_no_more=is_settling)):
            block.keep_edit(edit)
            return True
        if is_settling and self.is_training:
            raise ToolkitError(
                f"The ranks' weights differ in '{block.name}'. Look for an edit that depends on run.rank or on an "
                f"unrepeatable seed.{self._own_code.here()}"
            )
        block.is_private = is_settling
        return False

    def _is_made_by_all(self, own: Request) -> bool:
        """A rank that is still reading weights may yet come to the same edit. So may one that is still editing."""
        while True:
            self.serve(asked := self._world.ask(own))
            if all(each and each.edit == own.edit for each in asked):
                return True
            if all(each is None or each.edits_no_more or (each.edit and not own.edits_no_more) for each in asked):
                return False

    def _ask(self, request: Request) -> bool:
        """Returns whether the needed block is on its way."""
        request = request._replace(finished=self.backward.finished() if self.backward else 0)
        return request.needed in self.serve(self._world.ask(request))

    def serve(self, asked: list[Request | None]) -> list[int]:
        """Every rank does the same here. Returns the numbers of the blocks that are on their way."""
        requests = [each or Request() for each in asked]
        own, (numbers, shown, finished) = requests[self._world.rank], grant(requests)
        while self._discarded:
            self._discarded.pop()()
        if self._world.device.type == "cpu":
            self._heap.enforce(allowance=sum(each.nbytes for each in self.blocks) // self._world.size)
        for number in numbers:
            block, keep = self.blocks[number], number in (own.needed, own.ahead)
            keep &= number == own.needed or not block.wholes
            wait = block.start_gathering(keep)
            if keep:
                self._held[number] = block
            else:
                self._discarded.append(wait)
        if shown is not None:
            self.gradients.gather(self.blocks[shown], show=shown == own.gradient_of)
        if self.backward and finished:
            self.backward.send(finished)
        return numbers


def _edit_refusal(block: Block) -> ToolkitError:
    return ToolkitError(
        f"A forward pass changes the weights of '{block.name}', which are spread over the ranks. Change them in the "
        "loop, and not in the loss or in run.map's function, or use backend=exact."
    )
