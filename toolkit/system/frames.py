"""The variables of a function that is running. Python has no plain way to set one, or to ask whether one is needed."""

import ctypes
import dis
from collections.abc import Collection, Iterator
from functools import cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")


def read_variables(frame: FrameType, needed: Collection[str] | None = None) -> dict[str, Any]:
    live = frame.f_locals
    found = {name: value for name, value in live.items() if needed is None or name in needed}
    if type(live) is dict and live is not frame.f_globals and "locals" not in frame.f_code.co_names:
        live.clear()  # before Python 3.13 this is a copy, which would keep the step's tensors alive
    return found


def set_variable(frame: FrameType, name: str, value: Any) -> None:
    live = frame.f_locals
    live[name] = value
    if type(live) is dict:  # before Python 3.13 the copy has to be written back
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


@cache
def needed_variables(code: CodeType, offset: int, in_loop: bool = False) -> frozenset[str]:
    """Those that the code may read, from the instruction at `offset` on, before it sets them. The rest are temporary.

    With `in_loop`, only a read counts after which that instruction can come again.
    """
    names = frozenset(code.co_varnames + code.co_cellvars + code.co_freevars)
    instructions = {each.offset: each for each in dis.get_instructions(code)}
    start, after = max(each for each in instructions if each <= offset), _successors(code)
    places = _leading_to(start, after) if in_loop else set(instructions)

    def is_read(name: str) -> bool:
        seen, waiting = set(), list(after[start])
        while waiting:
            if (place := waiting.pop()) in seen or place not in places:
                continue
            seen.add(place)
            access = next(_accesses(instructions[place], name), None)
            if access == "LOAD":
                return True
            waiting += after[place] if access is None else []
        return False

    return frozenset(filter(is_read, names))


@cache
def instructions_in_loop(code: CodeType, offset: int) -> list[dis.Instruction]:
    """Those that may run between two passes of the instruction at `offset`."""
    after, instructions = _successors(code), {each.offset: each for each in dis.get_instructions(code)}
    start = max(each for each in instructions if each <= offset)
    before: dict[int, list[int]] = {place: [] for place in after}
    for place, following in after.items():
        for each in following:
            before[each].append(place)
    return [instructions[place] for place in sorted(_leading_to(start, after) & _leading_to(start, before))]


@cache
def variables_set_in_loop(code: CodeType, offset: int) -> set[str]:
    in_loop = instructions_in_loop(code, offset)
    return {
        name for name in code.co_varnames + code.co_cellvars for each in in_loop if "STORE" in _accesses(each, name)
    }


def _accesses(instruction: dis.Instruction, name: str) -> Iterator[str]:
    """LOAD, STORE or DELETE. From Python 3.13 on, one instruction can make two accesses."""
    if _reads_all_variables(instruction):
        yield "LOAD"
    if instruction.opcode in (*dis.haslocal, *dis.hasfree) and "CLEAR" not in instruction.opname:
        kinds = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
        names = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        yield from (kind for kind, each in zip(kinds, names, strict=False) if each == name)


def _reads_all_variables(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_GLOBAL" and instruction.argval == locals.__name__


def _successors(code: CodeType) -> dict[int, list[int]]:
    listing: Any = dis.Bytecode(code)
    instructions = list(listing)
    # A `with` block is taken to finish, or every variable that is set in one would seem to be needed.
    of_with = {each.offset for each, following in pairwise(instructions) if following.opname == "WITH_EXCEPT_START"}
    handlers = [handler for handler in listing.exception_entries if handler.target not in of_with]
    after = {}
    for each, following in zip(instructions, [*instructions[1:], None], strict=True):
        after[each.offset] = [
            *([following.offset] if following and each.opname not in _ENDS + _ALWAYS_JUMPS else []),
            *([each.argval] if each.opcode in dis.hasjrel else []),
            *(handler.target for handler in handlers if handler.start <= each.offset < handler.end),
        ]
    return after


def _leading_to(goal: int, after: dict[int, list[int]]) -> set[int]:
    found = {goal}
    while more := {place for place, following in after.items() if not found.isdisjoint(following)} - found:
        found |= more
    return found
