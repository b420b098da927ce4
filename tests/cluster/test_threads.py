"""`toolkit.launch` from several threads of one script."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from toolkit import ToolkitError
from toolkit.config.toolkit_keys import toolkit_keys
from toolkit.launcher.console import Console
from toolkit.launcher.placement import choose_nproc, rank_environment
from toolkit.launcher.share import Share, divide, using
from toolkit.record.provenance import hardware

from harness import files_of, show, wait_until

SEARCH = """
import os, sys, threading, time
from concurrent.futures import ThreadPoolExecutor

import toolkit


def main(run):
    import torch

    learner = run.learner("model", torch.nn.Linear(2, 1), lambda parameters: torch.optim.SGD(parameters, 0.1))
    data = run.loader(torch.randn(16, 2), batch_size=4)
    print("my token is", run.config.token, "and I see", sum("hush-" in value for value in os.environ.values()))
    for step in run.steps(run.config.steps):
        run.log(learner.update(lambda model, x: model(x).square().mean(), next(data)))
        time.sleep(0.01)
    return run.config.seed


def trial(seed):
    config = {"seed": seed, "steps": int(sys.argv[2]), "token": f"hush-{seed}-0123456789", "run_dir": f"runs/{seed}"}
    return toolkit.launch(main, config | {"device": "cpu", "nproc": 1, "tensorboard": False})


if __name__ == "__main__":
    if sys.argv[1] == "pool":
        with ThreadPoolExecutor(2) as pool:
            futures = [pool.submit(trial, seed) for seed in range(3)]
            print("results", [future.result() for future in futures])
    else:
        thread = threading.Thread(target=trial, args=(0,), daemon=True)
        thread.start()
        trial(1) if sys.argv[1] == "main too" else thread.join()
"""

LISTENERS = """
import os, signal, sys, threading, time
from toolkit.launcher.stopping import stop_requests, stoppable

number, ready, heard = int(sys.argv[1]), threading.Barrier(3), []


def launch():
    with stoppable(), stop_requests() as requests:
        ready.wait()
        while len(requests()) < 2:
            heard.append(len(requests()))
            time.sleep(0.01)
        print(requests() == [number] * 2)
    try:
        with stoppable():
            print("started another")
    except SystemExit as refusal:
        print(refusal.code)


threads = [threading.Thread(target=launch) for _ in range(2)]
for thread in threads:
    thread.start()
ready.wait()
for count in (1, 2):
    try:
        signal.raise_signal(number)
    except KeyboardInterrupt:
        print("interrupted")
    while count == 1 and 1 not in heard:
        time.sleep(0.01)
for thread in threads:
    thread.join()
sys.stdout.flush()
signal.raise_signal(signal.SIGTERM)
"""


def as_in_a_terminal():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_each_thread_hears_each_signal_and_the_usual_handlers_come_back(number):
    command = [sys.executable, "-c", LISTENERS, str(int(number))]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, preexec_fn=as_in_a_terminal)
    counts = [done.stdout.count(word) for word in ("True", "75", "interrupted")]
    assert counts == [2, 2, 2 * (number == signal.SIGINT)], done.stdout + done.stderr
    assert done.returncode == -signal.SIGTERM


def search(folder, way, steps):
    (folder / "search.py").write_text(SEARCH)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, "search.py", way, str(steps)]
    return subprocess.Popen(command, cwd=folder, preexec_fn=as_in_a_terminal, **pipes)


@pytest.mark.long
def test_each_thread_gets_its_own_result_secret_and_lines(tmp_path):
    output = search(tmp_path, "pool", 5).communicate(timeout=300)[0]
    assert "results [0, 1, 2]" in output
    for seed in range(3):
        assert f"[{seed}] Finished at step 5" in output
        assert "and I see 1" in (tmp_path / f"runs/{seed}/logs/rank0.log").read_text()
    assert "hush-1" not in output
    assert b"hush-1" not in b"".join(files_of(tmp_path / "runs").values())


@pytest.mark.parametrize(
    ("way", "number", "runs"),
    [
        ("pool", signal.SIGINT, 2),
        pytest.param("pool", signal.SIGTERM, 2, marks=pytest.mark.long),
        pytest.param("main too", signal.SIGINT, 2, marks=pytest.mark.long),
        pytest.param("daemon", signal.SIGINT, 1, marks=pytest.mark.long),
    ],
)
def test_a_stop_signal_saves_every_run_and_starts_no_other(tmp_path, way, number, runs):
    folders = [tmp_path / "runs" / str(seed) for seed in range(runs)]
    with search(tmp_path, way, 10**6) as process:
        try:
            for folder in folders:
                path = folder / "metrics.jsonl"
                wait_until(lambda path=path: path.exists() and path.read_text().count("\n") > 2, process)
            process.send_signal(number)
            output = process.communicate(timeout=120)[0]
        finally:
            process.kill()
    assert sorted(tmp_path.glob("runs/*")) == folders
    for folder in folders:
        assert json.loads((folder / "manifest.json").read_text())["attempts"][-1]["status"] == "interrupted", output
        assert show(folder)["checkpoints"] == [show(folder)["step"]]


def test_only_a_threads_lines_name_their_run(tmp_path, capsys):
    def say():
        Console("plain", tmp_path / "trial-3" / "logs" / "launcher.log").say("one\ntwo")

    say()
    thread = threading.Thread(target=say)
    thread.start()
    thread.join()
    assert capsys.readouterr().out == "one\ntwo\n[trial-3] one\n[trial-3] two\n"


@pytest.fixture
def five_gpus(monkeypatch):
    monkeypatch.setattr(hardware, "gpus", lambda: ["H100"] * 5)
    monkeypatch.setattr(hardware, "usable_cores", lambda: 8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,6,GPU-ab,2,0")


def test_each_thread_places_its_run_within_its_share(five_gpus):
    config = {"nproc": "auto", "threads": 2, "batch_size": 64, "micro_batch_size": 1}
    both = threading.Barrier(2)

    def place(share):
        with using(share):
            both.wait()
            visible = rank_environment(toolkit_keys(config))["CUDA_VISIBLE_DEVICES"]
            return visible, choose_nproc(config, "cuda"), choose_nproc(config, "cpu")

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(place, divide(2, "cuda"))) == [("7,6", 2, 2), ("GPU-ab,2", 2, 2)]
    assert rank_environment(toolkit_keys(config))["CUDA_VISIBLE_DEVICES"] == os.environ["CUDA_VISIBLE_DEVICES"]
    assert (choose_nproc(config, "cuda"), choose_nproc(config, "cpu")) == (5, 4)


def test_more_runs_than_gpus_share_them_only_on_request(five_gpus):
    with pytest.raises(ToolkitError, match="share_gpus=true"):
        divide(6, "cuda")
    assert divide(6, "cuda", share_gpus=True) == [Share(1, (index,)) for index in (0, 1, 2, 3, 4, 0)]
    assert {share.cores for share in divide(16, "cpu")} == {1}
