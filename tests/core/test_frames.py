import contextlib
import sys

from toolkit.system.bytecode import needed_variables
from toolkit.system.cpython import set_variable


class Peek:
    """An iterator that does something to the frame of the loop that draws from it, once."""

    def __init__(self, action):
        self.action, self.results = action, []

    def __iter__(self):
        return self

    def __next__(self):
        self.results.append(self.action(sys._getframe(1)))
        raise StopIteration


def loop(steps, total=0, best=None, last=None, fallback=None):
    for step in steps:
        with contextlib.nullcontext():
            batch = [step]
        total += len(batch)
        try:
            fallback = 1 / step
        except ZeroDivisionError:
            print(fallback)
        best = step if step % 2 else best
        last = step
    return total, last


def test_only_variables_that_are_read_before_they_are_set_are_needed():
    loop(peek := Peek(lambda frame: [needed_variables(frame.f_code, frame.f_lasti, flag) for flag in (True, False)]))
    assert peek.results == [[{"total", "best", "fallback"}, {"total", "best", "fallback", "last"}]]


def test_a_running_function_sees_a_variable_that_was_set():
    assert loop(Peek(lambda frame: set_variable(frame, "total", 7))) == (7, None)
