"""What the launcher says: in any locale, and during a long wait."""

import sys
import threading

import pytest
from cluster.worlds import free_port

from toolkit.launcher import supervisor, waiting
from toolkit.launcher.cluster.environment import RankInfo
from toolkit.launcher.cluster.rendezvous import Rendezvous

from harness import rows, toolkit, wait_until

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
PROGRAM = """
import time
from pathlib import Path


def main(run):
    for step in run.steps(2):
        run.log({"größe": step})
        print("schön")
        while step == 2 and run.config.get("waits") and "No rank" not in Path(run.dir, "logs/launcher.log").read_text():
            time.sleep(0.01)
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM, encoding="utf-8")
    (tmp_path / "program.yaml").write_text("entry: program.main\ndevice: cpu\nnproc: 1\ntensorboard: false\n")
    return tmp_path


@pytest.mark.long
def test_a_metric_with_umlauts_is_logged_under_an_ascii_locale(project):
    said = toolkit("train", "-m", "program.yaml", "seed=0", cwd=project, env=ASCII).output
    (run,) = project.glob("runs/program-*")
    assert [row["größe"] for row in rows(run)] == [1, 2]
    assert r"gr\xf6\xdfe 2" in said
    assert "größe 2" in (run / "logs" / "launcher.log").read_text(encoding="utf-8")
    assert "schön" in (run / "logs" / "rank0.log").read_text(encoding="utf-8")


@pytest.mark.long
def test_ranks_that_report_nothing_are_mentioned_long_before_the_timeout(project, monkeypatch, capsys):
    from toolkit.cli.main import main

    monkeypatch.chdir(project)
    monkeypatch.setattr(supervisor, "FIRST_SILENCE_SECONDS", 0.05)
    assert main(["train", "program.yaml", "+waits=true"]) == 0
    assert "No rank has reported for" in capsys.readouterr().out


@pytest.mark.parametrize("first", [0, 1])
def test_a_rank_says_where_it_waits_for_the_others(first, monkeypatch):
    said, port = [], free_port()
    monkeypatch.setattr(waiting, "FIRST_NOTICE_SECONDS", 0.05)
    monkeypatch.setattr(sys.stderr, "write", said.append)
    joined = []

    def join(rank):
        joined.append(Rendezvous(RankInfo(rank, 2, rank, True, "127.0.0.1", port, False, False)))

    early = threading.Thread(target=join, args=(first,), daemon=True)
    early.start()
    wait_until(lambda: f"Rank {first} of 2 is waiting for the other ranks at 127.0.0.1:{port}" in "".join(said))
    join(1 - first)
    early.join()
    assert joined[0].prefix == joined[1].prefix
