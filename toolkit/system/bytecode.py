"""What code does with its variables, read from CPython's bytecode, which changes with each version."""

import dis
import inspect
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from toolkit.system.cpython import caller
from toolkit.system.interfaces import CHANGED, PYTHON, interface

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


@interface(PYTHON, "the bytecode of a loop", "telling which variables a loop carries", "All of them count as carried.")
def _flow() -> bool:
    def loop(total: int, rate: int, fallback: int) -> Iterator[int]:
        while True:
            yield 0
            try:
                part = 2 * rate
                total += part
            except OverflowError:
                total = fallback

    running: Any = loop(0, 1, 2)
    next(running)
    place = running.gi_code, running.gi_frame.f_lasti
    return _needed(*place, True) == {"total", "rate", "fallback"} and _set_in_loop(*place) == {"total", "part"}


@cache
def needed_variables(code: CodeType, offset: int, in_loop: bool = False) -> frozenset[str]:
    """Those that the code may read, from the instruction at `offset` on, before it sets them. The rest are temporary.

    With `in_loop`, only a read counts after which that instruction can come again.
    """
    return _needed(code, offset, in_loop) if _flow.works else _variables(code)


@cache
def variables_set_in_loop(code: CodeType, offset: int) -> frozenset[str]:
    return _set_in_loop(code, offset) if _flow.works else _variables(code)


@cache
def names_used(code: CodeType, offset: int | None = None) -> list[tuple[object, bool, int]]:
    """Each name, whether it is being set, and the line. With `offset`, only in the loop around that instruction."""
    if not _flow.works:
        return []
    return [
        (each.argval, each.opname.startswith("STORE"), each.positions.lineno)
        for each in (dis.get_instructions(code) if offset is None else _in_loop(code, offset))
        if each.positions and each.positions.lineno and "CONST" not in each.opname
    ]


@interface(PYTHON, "the bytecode of `break`", "saving a loop as it is left", "It is saved when the experiment returns.")
def _breaks() -> bool:
    answers = []

    def steps() -> Iterator[None]:
        try:
            yield
        finally:
            answers.append(is_leaving_in_order(caller()))

    for _ in steps():
        break
    try:
        for _ in steps():
            raise StopIteration
    except StopIteration:
        pass
    return answers == [True, False]


def is_leaving_in_order(frame: FrameType | None) -> bool:
    """`frame` is the caller of a generator that is being closed, which gets the same GeneratorExit either way.

    `break` and `return` drop the loop's iterator with an instruction that cannot raise. Generators in between,
    such as tqdm's, are being closed too.
    """
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    try:
        return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")
    except CHANGED as error:
        _breaks.do_without(error)
        return False


@interface(PYTHON, "the bytecode that reads a global variable", "toolkit.launch in a notebook")
def _globals() -> bool:
    code = compile("def later(): return a\nnow = [b for _ in later]", "<probe>", "exec")
    return set(_globals_read(code, True)) == {("a", False), ("b", True)}


@_globals.required
def globals_read(code: CodeType) -> list[tuple[str, bool]]:
    """Each name, and whether it is read as the code runs, and not only once one of its functions is called."""
    return list(_globals_read(code, True))


def _globals_read(code: CodeType, is_at_once: bool) -> Iterator[tuple[str, bool]]:
    own = set()  # a class's body reads its own names in the same way
    for each in dis.get_instructions(code):
        if each.opname == "STORE_NAME":
            own.add(each.argval)
        elif each.opname in _GLOBAL_LOADS and each.argval not in own and not re.fullmatch("__.*__", each.argval):
            yield each.argval, is_at_once
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            waits_for_a_call = inner.co_flags & inspect.CO_OPTIMIZED and inner.co_name not in _COMPREHENSIONS
            yield from _globals_read(inner, is_at_once and not waits_for_a_call)


def _variables(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_varnames + code.co_cellvars + code.co_freevars)


def _needed(code: CodeType, offset: int, in_loop: bool) -> frozenset[str]:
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

    return frozenset(filter(is_read, _variables(code)))


def _set_in_loop(code: CodeType, offset: int) -> frozenset[str]:
    in_loop, names = _in_loop(code, offset), code.co_varnames + code.co_cellvars
    return frozenset(name for name in names for each in in_loop if "STORE" in _accesses(each, name))


def _in_loop(code: CodeType, offset: int) -> list[dis.Instruction]:
    """The instructions that may run between two passes of the one at `offset`."""
    after, instructions = _successors(code), {each.offset: each for each in dis.get_instructions(code)}
    start = max(each for each in instructions if each <= offset)
    before: dict[int, list[int]] = {place: [] for place in after}
    for place, following in after.items():
        for each in following:
            before[each].append(place)
    return [instructions[place] for place in sorted(_leading_to(start, after) & _leading_to(start, before))]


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
