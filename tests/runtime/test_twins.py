"""Twins find what does not repeat, and leave their process and all that it shares as it was."""

import mmap
import os
import random
import socket
import subprocess
import threading
import time

import pytest

from toolkit.runtime.checks.twins import twins_differ


@pytest.mark.parametrize("work", [lambda: random.Random().random(), lambda: int(time.time())])
def test_an_unseeded_generator_and_the_time_differ(work):
    assert twins_differ(work, work)


def test_each_twin_reads_on_from_where_a_file_and_an_iterator_were(tmp_path):
    (tmp_path / "data").write_text("abcdef")
    with (tmp_path / "data").open("rb", buffering=0) as file:
        file.read(1)
        numbers = iter(range(3))
        assert not twins_differ(lambda: (file.read(2), next(numbers)), lambda: (b"bc", 0))
        assert twins_differ(lambda: file.read(2), lambda: b"ab")
        assert (file.read(), next(numbers)) == (b"bcdef", 0)


def test_a_twin_that_does_more_than_read_files_has_no_say_and_no_effect(tmp_path):
    path, shared = tmp_path / "log", mmap.mmap(-1, 1)
    path.write_text("kept")
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "pipe").open("r+b", buffering=0) as pipe, path.open("ab", buffering=0) as log:
        pipe.write(b"sample")
        for work in (
            lambda: os.read(pipe.fileno(), 1),
            lambda: (tmp_path / "pipe").open("rb").read(1),
            lambda: log.write(b"more") / 0,
            lambda: path.open("w"),
            lambda: os.truncate(path, 0),
            lambda: subprocess.run(["rm", path], check=True),
            lambda: shared.write(b"x"),
            path.unlink,
            socket.socket,
        ):
            assert not twins_differ(work, lambda: "another result")
        pipe.write(b".")
        assert (pipe.read(9), path.read_text(), shared[:]) == (b"sample.", "kept", b"\0")


def test_a_twin_that_waits_for_a_thread_is_soon_given_up():
    def poll():
        while True:
            time.sleep(0.01)

    began = time.monotonic()
    assert not twins_differ(threading.Event().wait, poll, seconds=60)
    assert time.monotonic() - began < 30


def test_a_twin_that_computes_for_too_long_is_given_up():
    assert not twins_differ(lambda: sum(range(10**12)), lambda: "another result", seconds=0.05)


def test_both_twins_begin_at_one_moment_though_a_thread_reads_on(tmp_path):
    with (tmp_path / "data").open("w+b", buffering=0) as file:
        ahead, done = [], threading.Event()

        def prefetch():
            while not done.wait(0.0001):
                ahead.append(file.seek(1, os.SEEK_CUR))

        def work():
            return len(ahead), file.tell()

        (thread := threading.Thread(target=prefetch)).start()
        verdicts = [twins_differ(work, work) for _ in range(3)]
        done.set()
        thread.join()
    assert ahead and not any(verdicts)
