"""Streams and events. Work is done at once, and a clock for each stream tells what would be known to be done.

A clock maps each stream to the last of its ticks that has certainly passed.
"""

import contextlib
import os
import threading
import time
import weakref

import torch


class DeviceError(RuntimeError):
    """What would be a wrong result, a crash or a hang on CUDA."""


_owner = None
_host_clock = {}
# Copies to or from the host, each with its stream, its tick, and what happens as it ends.
_under_way = []
_lock = threading.RLock()
# Found where nothing can be raised. As CUDA's errors, they come with a later call.
late_errors = []


class _Current(threading.local):
    """Each new thread starts on card 0, and on the default streams."""

    def __init__(self):
        self.card, self.streams = 0, {}


current = _Current()
_default_streams, _all_streams = {}, weakref.WeakSet()


def is_initialized():
    return _owner is not None


def is_in_bad_fork():
    return _owner is not None and _owner != os.getpid()


def enter_driver():
    global _owner
    _owner = _owner or os.getpid()
    if _owner != os.getpid():
        raise DeviceError("Cannot re-initialize sim in forked subprocess")
    if late_errors:
        raise DeviceError(late_errors.pop())


def index_of(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return current.card if index is None else index


class Stream:
    # As a process group does, until their collective has ended.
    keeps_tensors = False

    def __init__(self, device=None, priority=0, name="a side stream"):
        enter_driver()
        self.device, self.name, self.clock = torch.device("sim", index_of(device)), name, {}
        _all_streams.add(self)

    def tick(self):
        self.clock[self] = tick = self.clock.get(self, 0) + 1
        return tick

    def is_after(self, stream, tick):
        return tick <= self.clock.get(stream, 0) or tick <= _host_clock.get(stream, 0)

    def when_done(self, ending):
        """`ending` is called once the host has waited for all that this stream has been given."""
        with _lock:
            _under_way.append((self, self.tick(), ending))

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event):
        _advance(self.clock, event.clock)

    def wait_stream(self, stream):
        _advance(self.clock, stream.clock)

    def synchronize(self):
        _wait_on_host(self.clock)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.clock = {}

    def record(self, stream=None):
        enter_driver()
        self.clock, self._time = dict((stream or current_stream()).clock), time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        _wait_on_host(self.clock)

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


def default_stream(device=None):
    index = index_of(device)
    if index not in _default_streams:
        _default_streams[index] = Stream(index, name="the default stream")
    return _default_streams[index]


def current_stream(device=None):
    return current.streams.get(index := index_of(device)) or default_stream(index)


def synchronize(device=None):
    for stream in list(_all_streams):
        if stream.device.index == index_of(device):
            stream.synchronize()


@contextlib.contextmanager
def on_stream(stream):
    index = stream.device.index
    before, current.streams[index] = current.streams.get(index), stream
    try:
        yield
    finally:
        current.streams[index] = before


def _advance(clock, other):
    for stream, tick in list(other.items()):
        clock[stream] = max(tick, clock.get(stream, 0))


def _wait_on_host(clock):
    enter_driver()
    with _lock:
        _advance(_host_clock, clock)
        ended = [each for each in _under_way if each[1] <= _host_clock.get(each[0], 0)]
        _under_way[:] = [each for each in _under_way if each[1] > _host_clock.get(each[0], 0)]
        for _, _, ending in ended:
            ending()
