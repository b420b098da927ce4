"""One writer for each run, on a file system whose locks reach no other process."""

import contextlib
import errno
import fcntl
import json
import multiprocessing
import os
import shutil
import signal
import socket
import time

import psutil
import pytest

from toolkit import ToolkitError
from toolkit.record import lease, lock
from toolkit.record.folder import LOCK, Attempt, FolderLost, Manifest, RunFolder

from harness import assert_same_run, files_of, refused, rows, show, started, toolkit, wait_until

FORK = multiprocessing.get_context("fork")
NEVER = 10**6


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run that is noted as running here. No silence is long enough to take it over, unless a test says so."""
    monkeypatch.setattr(fcntl, "flock", lambda file, kind: None)
    monkeypatch.setattr(lock, "SECONDS_BETWEEN_BEATS", 0.02)
    monkeypatch.setattr(lock, "SILENT_BEATS", NEVER)
    with RunFolder(tmp_path / "run").owned():
        note_as_running(tmp_path / "run", socket.gethostname())
    return tmp_path / "run"


def note_as_running(run, host):
    attempt = Attempt("then", [], host, "ann", 1, "cpu", 0)
    manifest = Manifest("id", "name", "then", "identity", "exact", "/", attempts=[attempt])
    RunFolder(run).write_manifest(manifest)


def status(run):
    return RunFolder(run).status(RunFolder(run).read_manifest())


def move_to_another_machine(clock_error=0):
    lease._kernel, socket.gethostname = lambda: f"boot of {os.getpid()}", lambda: "node7"
    usual = os.utime
    os.utime = lambda file, *_: usual(file, (time.time() + clock_error,) * 2)


@contextlib.contextmanager
def writer(run, prepare=move_to_another_machine):
    """A process that holds the run. Asked through `link`, it says whether it may still write, and ends."""

    def hold():
        prepare()
        folder = RunFolder(run)
        with folder.owned():
            theirs.send("holding")
            theirs.recv()
            try:
                folder.result.touch()
                answer = "wrote"
            except FolderLost as loss:
                answer = str(loss)
        theirs.send(answer)

    ours, theirs = FORK.Pipe()
    process = FORK.Process(target=hold)
    process.start()
    theirs.close()
    try:
        assert ours.recv() == "holding"
        process.link = ours
        yield process
    finally:
        process.kill()
        process.join()


def last_word(process):
    process.link.send("write")
    return process.link.recv()


@pytest.mark.parametrize("clock_error", [0, -86400, 86400])
def test_a_writer_on_another_machine_keeps_its_run_whatever_its_clock_says(run, clock_error, capsys):
    with writer(run, lambda: move_to_another_machine(clock_error)) as first:
        with pytest.raises(ToolkitError, match=r"Another process is running .* on node7"), RunFolder(run).owned():
            pass
        assert "whether another process on node7 still runs" in capsys.readouterr().err
        assert last_word(first) == "wrote"
    assert sorted(path.name for path in run.iterdir()) == [LOCK, "manifest.json", "result.json"]


def test_a_run_on_another_machine_shows_as_running_until_its_heartbeat_is_old(run, monkeypatch):
    with writer(run):
        assert status(run) == "running"
    monkeypatch.setattr(lock, "SILENT_BEATS", 0)
    assert status(run) == "interrupted"


def test_a_silent_writer_loses_the_run_and_writes_nothing_when_it_wakes(run, monkeypatch):
    with writer(run, lambda: move_to_another_machine(86400)) as first:
        os.kill(first.pid, signal.SIGSTOP)
        monkeypatch.setattr(lock, "SILENT_BEATS", 5)
        with RunFolder(run).owned():
            before = files_of(run)
            os.kill(first.pid, signal.SIGCONT)
            assert f"A process on {socket.gethostname()} took over" in last_word(first)
            assert files_of(run) == before


def test_a_stall_of_the_disk_is_no_silence_of_the_writer(run, monkeypatch):
    """The writer's beat and our look at it both hang for an hour, and our look comes back first."""
    usual, clock, looks = lock._last_sign_of_life, time.monotonic, []

    def look(*arguments):
        looks.append(usual(*arguments))
        if len(looks) == 5:
            os.kill(first.pid, signal.SIGCONT)
        return looks[-1]

    with writer(run) as first:
        os.kill(first.pid, signal.SIGSTOP)
        monkeypatch.setattr(lock, "SILENT_BEATS", 3000)
        monkeypatch.setattr(lock, "_last_sign_of_life", look)
        monkeypatch.setattr(time, "monotonic", lambda: clock() + 3600 * (len(looks) > 2))
        with pytest.raises(ToolkitError, match="Another process"), RunFolder(run).owned():
            pass
        assert lease.newest(run).holder.pid == first.pid


def test_on_its_own_machine_a_writer_counts_as_alive_for_exactly_as_long_as_its_process(run, monkeypatch):
    monkeypatch.setattr(lock, "_SILENT_BEATS_IN_A_CONTAINER", NEVER)
    with writer(run, lambda: None) as first:
        os.kill(first.pid, signal.SIGSTOP)
        assert status(run) == "running"
        with pytest.raises(ToolkitError, match="Another process"), RunFolder(run).owned():
            pass
    assert status(run) == "interrupted"
    with RunFolder(run).owned():
        assert lease.newest(run).holder.pid == os.getpid()


def test_a_copy_of_a_live_run_is_free(run, tmp_path):
    with writer(run, lambda: None) as first, RunFolder(shutil.copytree(run, tmp_path / "copy")).owned():
        assert last_word(first) == "wrote"


def test_a_killed_container_of_this_machine_is_not_waited_for_like_another_machine(run):
    with writer(run, lambda: None):
        (path,) = run.glob(".toolkit.lease-*")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"namespace": "pid:[1]", "pid": 1}))
    with RunFolder(run).owned():
        assert lease.newest(run).number == 2


@pytest.mark.parametrize("left_behind", [None, "", '{"host": "node3", "kernel": "an earlier boot"}'])
def test_of_many_machines_that_start_at_once_one_gets_the_run(run, left_behind):
    if left_behind is not None:
        (run / ".toolkit.lease-1").write_text(left_behind)
    gate, results = FORK.Barrier(6), FORK.SimpleQueue()

    def contend():
        move_to_another_machine()
        earlier = lease.newest(run)
        gate.wait()
        try:
            with lease.taken(run, earlier):
                results.put("got it")
                gate.wait()
        except FileExistsError:
            results.put("refused")
            gate.wait()

    contenders = [FORK.Process(target=contend) for _ in range(6)]
    for each in contenders:
        each.start()
    assert sorted(results.get() for _ in contenders) == ["got it"] + ["refused"] * 5
    for each in contenders:
        each.join()


def test_a_file_system_without_locks_will_do(run, monkeypatch):
    def unsupported(file, kind):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with writer(run):
        assert status(run) == "running"
    # No lock says that another container's writer is gone, so it gets as long as another machine's.
    (path,) = run.glob(".toolkit.lease-*")
    path.write_text(json.dumps({"kernel": lease._kernel(), "namespace": "pid:[1]"}))
    monkeypatch.setattr(lock, "_SILENT_BEATS_IN_A_CONTAINER", 0)
    assert status(run) == "running"


MACHINE = """
import fcntl, os
from toolkit.record import lease
fcntl.flock = lambda file, kind: None
lease._kernel = lambda: os.environ["MACHINE"]
"""


@pytest.mark.long
def test_a_real_run_is_kept_while_its_ranks_live_and_handed_over_once_they_are_silent(project, reference, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(MACHINE)
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    run, gate = project / "run", project / ".gate"
    here = {"PYTHONPATH": path, "MACHINE": "a", "FAULT": "wait 38 0", "FAULT_ONCE": str(gate)}
    there = {"PYTHONPATH": path, "MACHINE": "b"}
    with started("train", "tricky", "nproc=1", "run_dir=run", cwd=project, env=here) as first:
        wait_until(lambda: gate.exists() and any(run.glob("checkpoints/step-*30")), first)
        launcher = psutil.Process(first.pid)
        family = [launcher, *launcher.children(recursive=True)]
        launcher.suspend()  # as by Ctrl-Z, after which the ranks train on
        assert "Another process is running" in refused("resume", "run", cwd=project, env=there)
        assert (show(run)["status"], len(rows(run))) == ("running", 38)

        for each in family:
            each.suspend()
        assert "Waiting up to 30 seconds" in toolkit("resume", "run", cwd=project, env=there).stderr
        record = {name: content for name, content in files_of(run).items() if not name.startswith("logs/")}
        gate.write_text("open")
        for each in reversed(family):
            each.resume()
        assert first.wait(120) == 1
    assert record.items() <= files_of(run).items()
    assert_same_run(run, reference)
