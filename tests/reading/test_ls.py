"""toolkit ls."""

import subprocess
import sys

import pytest
from reading.folders import as_json, command, copy_run, drop_checkpoints, editing, script_run, write_rows

from toolkit.record.lock import hold


@pytest.fixture
def runs(reference, tmp_path):
    table = {
        "a": (0.1, 0.5, "finished", ["base"]),
        "b": (0.001, 0.25, "failed", ["base", "wide"]),
        "c": (0.001, "nan", "running", []),
        "d": (1e-5, 2.0, "finished", ["wide"]),
    }
    for day, (name, (lr, loss, status, tags)) in enumerate(table.items(), 1):
        run = copy_run(reference, tmp_path / "runs" / name, status=status, lr=lr, tags=tags, net={"wide": name == "b"})
        write_rows(drop_checkpoints(run), [{"step": day, "val/loss": loss, "lr": 1 / day}])
        with editing(run / "manifest.json") as manifest:
            manifest["created"] = f"2026-01-0{day}T00:00:00+00:00"
    return tmp_path / "runs"


def names(*arguments):
    return "".join(run["name"] for run in as_json("ls", *arguments))


def test_filters(runs):
    expected = {
        "": "abcd",
        "--status finished": "ad",
        "--status failed --status interrupted": "bc",
        "--tag base": "ab",
        "--tag base --tag wide": "b",
        "--where lr=1e-3": "bc",
        "--where lr!=1e-3 --where val/loss<1": "a",
        "--where metrics.lr>=0.5": "ab",
        "--where net.wide=true": "b",
        "--where entry=tri* --where step>2": "cd",
        "--where tags=[base,wide]": "b",
        "--where created>2026-01-03": "cd",
        "--limit 2": "cd",
    }
    assert {line: names(*line.split()) for line in expected} == expected


def test_sorting_puts_nan_last_either_way(runs):
    assert names("--sort", "val/loss") == "badc"
    assert names("--sort", "val/loss", "--descending") == "dabc"
    assert names("--sort", "val/loss", "--limit", "1") == "b"
    assert names("--sort", "config.lr") == "dbca"
    assert names("--descending") == "dcba"


def test_the_table_has_the_settings_that_vary_and_the_main_metric(runs):
    heading, first, *_ = (line.split() for line in command("ls").out.splitlines())
    assert " ".join(heading) == "id name status step config.lr net.wide val/loss best best_step tags created path"
    assert first[1:10] == ["a", "finished", "1", "0.1", "false", "0.5", "0.5", "1", "base"]
    assert command("ls", "--column", "batch_size").out.splitlines()[1].split()[4] == "28"


def test_a_run_is_running_only_while_its_lock_is_held(runs):
    assert names("--status", "running") == ""
    with hold(runs / "c" / ".toolkit.lock"):
        assert names("--status", "running") == "c"


@pytest.mark.parametrize(
    ("file", "content"), [("manifest.json", "{"), ("manifest.json", "[]"), ("hparams.json", "7"), ("hparams.json", "")]
)
def test_a_damaged_run_is_named_and_hides_no_other(runs, file, content):
    (runs / "b" / file).write_text(content)
    assert names("--status", "damaged") == "b"
    assert names("--sort", "val/loss") == "adbc"
    assert "runs/b" in command("ls").err
    assert "damaged" in command("show", "runs/b", code=2).err
    assert as_json("show", "latest")["name"] == "d"


def test_scripts_nested_folders_and_infinite_settings(runs, reference, tmp_path):
    script_run(reference, runs / "deep" / "er" / "s", {"model.pt": "1"})
    copy_run(reference, tmp_path / "elsewhere" / "e", clip=float("inf"))
    assert names("--where", "guarantee=recorded") == "s"
    assert "runs/deep/er/s" in command("ls").out
    assert as_json("ls", "elsewhere")[0]["config"]["clip"] == "inf"
    assert names("elsewhere/e", "runs/a") == "ae"


def test_bad_input(runs):
    assert "Did you mean 'val/loss'?" in command("ls", "--sort", "val/los", code=2).err
    assert "such as lr=1e-3" in command("ls", "--where", "lr", code=2).err
    assert "is a number" in command("ls", "--where", "lr<fast", code=2).err
    assert "--where 'lr=0.1'" in command("ls", "lr=0.1", code=2).err
    assert "from 1 up" in command("ls", "--limit", "0", code=2).err


def test_no_runs():
    assert as_json("ls") == []
    assert "No runs under runs" in command("ls").err


def test_text_from_a_record_cannot_drive_the_terminal(reference, tmp_path):
    hostile = "\x1b[2Jé\nx\u202e\udcff"
    run = copy_run(reference, tmp_path / "runs" / "a", name=hostile, tags=[hostile], note=hostile)
    write_rows(run, [{"step": 101, hostile: hostile}])
    for printed in (command("ls"), command("show", run), command("diff", reference, run, code=1)):
        assert r"\x1b[2Jé\nx\u202e\udcff" in printed.out
        assert printed.out.replace("\n", "").isprintable()


def test_reading_imports_no_large_library(runs):
    script = (
        "import sys; from toolkit.cli.main import main\n"
        "main(['ls']), main(['show', 'latest'])\n"
        "assert 'pydantic' not in sys.modules\n"  # diff checks the provenance with it
        "main(['diff', 'runs/a', 'runs/b'])\n"
        "large = {'torch', 'numpy', 'hydra', 'omegaconf', 'yaml', 'wandb', 'tensorboardX', 'jinja2', 'PIL'}\n"
        "assert not large & set(sys.modules), large & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)
