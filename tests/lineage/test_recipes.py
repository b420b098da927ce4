"""The manual's recipes, as they are written there."""

import shlex
import subprocess
import sys

import pytest
from manual.lines import PAGES, command_lines

from toolkit import find_runs

from harness import code_block, rows, show, toolkit


def test_pre_train_then_fine_tune(tmp_path):
    (tmp_path / "transfer.py").write_text(code_block("docs/guides/fine-tune.md", "def denoise"))
    (tmp_path / "transfer.yaml").write_text(code_block("docs/guides/fine-tune.md", "transfer.main", "yaml"))
    _, tuning = lines = [shlex.split(line)[1:] for line in command_lines(PAGES["guides/fine-tune"].read_text())]
    for words in lines:
        said = toolkit(*words, cwd=tmp_path).output
    assert "init_from loaded 4 of the 6 tensors" in said
    assert show(tmp_path / "runs/tuned")["guarantee"] == "exact"
    toolkit(*tuning, "init_from=null", "run_dir=scratch", cwd=tmp_path)
    assert rows(tmp_path / "runs/tuned")[-1]["loss"] < rows(tmp_path / "scratch")[-1]["loss"]


@pytest.mark.long
def test_optuna(tmp_path):
    (tmp_path / "tune.py").write_text(
        code_block("docs/guides/search.md", "import optuna").replace("n_trials=8", "n_trials=3")
    )
    done = subprocess.run([sys.executable, "tune.py"], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    runs = find_runs(tmp_path / "runs")
    assert [run.status for run in runs] == ["finished"] * 3
    assert f"Best: {min(run.result for run in runs)} " in done.stdout
    assert runs[1].attempts[0].started < runs[0].attempts[0].ended
