"""The best value of the main metric, the lineage and the pace, in ls, show, the log and the report."""

import random
import re
import shutil
from pathlib import Path

import pytest
from reading.folders import as_json, command, copy_run, drop_checkpoints, editing, write_rows

import toolkit
from toolkit.config.compose import compose
from toolkit.launcher.console import Console
from toolkit.record.metrics import lowest_row
from toolkit.record.performance import Performance, PerformanceWriter

from harness import ROOT, rows


def run_with(reference, name, values, metric="val/loss", best_metric="val/loss", mode="min"):
    run = copy_run(reference, Path("runs", name), checkpoint={"best_metric": best_metric, "best_mode": mode})
    write_rows(drop_checkpoints(run), [{"step": step, metric: value} for step, value in enumerate(values, 1)])
    return run


def names(*arguments):
    return "".join(run["name"] for run in as_json("ls", *arguments))


def test_the_checkpoints_give_what_a_plain_reading_does(reference):
    lowest = min((row for row in rows(reference) if "val/loss" in row), key=lambda row: row["val/loss"])
    best = toolkit.open_run(reference).best
    assert (best.metric, best.value, best.step) == ("val/loss", lowest["val/loss"], lowest["step"])
    assert best.step == toolkit.open_run(reference).best_checkpoint


def test_a_row_after_the_newest_checkpoint_counts(reference):
    run = copy_run(reference, Path("run"))
    write_rows(run, [*rows(run), {"step": 101, "val/loss": 1e-9}, {"step": 102, "val/loss": 5}])
    assert "val/loss 1e-09 at step 101" in command("show", run).out


def test_a_folder_of_format_1_has_a_best_value_and_a_duration():
    run = shutil.copytree(ROOT / "tests/release/stored/format-1", Path("run"))
    assert "loss 0.208774, its latest value" in command("show", run).out
    with editing(run / "hparams.json") as config:
        config["checkpoint"] |= {"best_metric": "loss", "best_mode": "max"}
    shown = as_json("show", run)
    assert (shown["best"]["step"], shown["performance"]) == (4, None)
    assert shown["duration_seconds"] > 0


@pytest.mark.parametrize("sign", [1, -1])
def test_the_search_passes_over_text_torn_lines_and_other_names(tmp_path, sign):
    draw = random.Random(sign)
    found = [{"step": step, "a": round(draw.gauss(0, 1), 1) * 1e-7, "ba": -sign * 99} for step in range(9000)]
    write_rows(tmp_path, [*found, {"step": 9000, "a": "nan", "note": f', "a": {-sign * 99}'}])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write(f'{{"step": 9001, "a": {-sign * 99}')
    for first in (0, 8990):
        expected = min(found[first:], key=lambda row: sign * row["a"])
        assert lowest_row(tmp_path / "metrics.jsonl", "a", sign, first) == expected


def test_ls_ranks_by_the_best_value_and_not_by_the_last(reference):
    for name, values in {"a": [3, 2, 2], "b": [4, 1, 9], "c": ["nan"], "d": [1.5, "nan"]}.items():
        run_with(reference, name, values)
    assert names("--sort", "best") == names("--sort", "val/loss") == "bdac"
    assert names("--sort", "best", "--descending") == "adbc"
    assert names("--sort", "metrics.val/loss", "--limit", "2") == "ab"
    assert names("--where", "best<1.2") == "b"
    heading, first, *_ = (line.split() for line in command("ls", "--sort", "best").out.splitlines())
    assert (heading[4:7], first[4:7]) == (["val/loss", "best", "best_step"], ["9", "1", "2"])


def test_higher_may_be_better_and_another_metric_is_named(reference):
    for name, values in {"a": [0.5, 0.7], "b": [0.9, 0.1]}.items():
        run_with(reference, name, values, "score", "score", "max")
    run_with(reference, "c", [0.01, 0.2], "loss")
    assert names("--sort", "best") == "bac"
    assert "0.2 (latest loss)" in command("ls").out


def test_show_and_the_report_give_the_lineage(reference):
    run = copy_run(reference, Path("run"))
    first = {"kind": "init_from", "id": "aaaa", "name": "<i>", "step": 7, "digest": "1" * 64, "parent": None}
    with editing(run / "manifest.json") as manifest:
        manifest["parent"] = first | {"kind": "branch", "id": "bbbb", "changes": ["lr: was 1, is 2"], "parent": first}
    lines = r"lineage +branch of <i> bbbb at step 7, digest 1{12}; lr: was 1, is 2\n +weights of <i> aaaa at step 7"
    assert re.search(lines, command("show", run).out)
    assert as_json("show", run)["parent"]["parent"]["id"] == "aaaa"
    command("report", run)
    assert "weights of &lt;i&gt; aaaa" in Path("report.html").read_text()


def test_the_time_left_leaves_out_the_slow_first_step(capsys, monkeypatch):
    monkeypatch.setattr("toolkit.launcher.console._SECONDS_BETWEEN_LINES", -1)
    console = Console("plain", Path("launcher.log"))
    console.progress({"step": 501, "loss": 1}, 8011, False, Performance(1, 90.0, 64, 9.0, 2**29))
    console.progress({"step": 511, "loss": 1}, 8011, False, Performance(11, 95.0, 704, 9.5, 3 * 2**30))
    assert capsys.readouterr().out.splitlines()[1] == (
        "step 511/8011  loss 1  |  step time 500 ms  samples/s 128  data wait 10%  peak memory 3.0 GiB  "
        "time left 1 h 2 min"
    )


def test_steps_that_are_run_again_count_once_and_keep_their_peak(reference):
    run = copy_run(reference, Path("run"))
    (run / "performance.jsonl").unlink()
    killed = PerformanceWriter(run / "performance.jsonl", -1)
    killed.write(4, Performance(4, 8.0, 40, 1.0, 100))
    killed.write(7, Performance(3, 50.0, 30, 9.0, 900))
    PerformanceWriter(run / "performance.jsonl", 4).write(6, Performance(2, 4.0, 20, 0.5, 200))
    assert toolkit.open_run(run).performance == Performance(6, 12.0, 60, 1.5, 900)


@pytest.mark.parametrize(
    ("overrides", "mode"),
    [
        ([], "min"),
        (["checkpoint.best_metric=val/top1_Accuracy"], "max"),
        (["checkpoint.best_metric=val/reward_loss"], "min"),
        (["checkpoint.best_metric=val/acceleration"], "min"),
        (["checkpoint.best_metric=val/acc", "checkpoint.best_mode=min"], "min"),
    ],
)
def test_a_metrics_name_says_which_way_is_better_unless_the_config_does(overrides, mode):
    Path("a.yaml").write_text("entry: a.main")
    assert compose("a.yaml", overrides).config["checkpoint"]["best_mode"] == mode
