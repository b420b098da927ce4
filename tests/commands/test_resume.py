"""What a resume runs, what it refuses, and what it records."""

import math
import shutil

import pytest

from toolkit import open_run

from harness import copy_as_if_killed, edit_json, files_of, long, refused, rows, show, toolkit


@pytest.fixture
def unfinished(project, reference):
    run = copy_as_if_killed(reference, project / "run")
    edit_json(run / "manifest.json", lambda manifest: manifest.update(project=str(project)))
    return run


def test_the_recorded_source_runs_while_the_user_edits(project, unfinished, reference):
    (project / "tricky.py").write_text("raise SystemError('half-finished edit')\n")
    assert "Edited since the run began: tricky.py" in toolkit("resume", "run", cwd=project).stderr
    assert show(unfinished)["digest"] == show(reference)["digest"]


def test_edited_source_runs_on_request_and_ends_the_guarantee(project, unfinished, reference):
    source = project / "tricky.py"
    source.write_text(source.read_text().replace("0.01 * noise", "0.5 * noise"))
    toolkit("resume", "run", "--edited-source", cwd=project)
    summary = show(unfinished)
    assert summary["digest"] != show(reference)["digest"]
    assert (summary["guarantee"], summary["attempts"][1]["changes"]) == (
        "recorded",
        ["source: edited project/tricky.py"],
    )
    assert "0.01 * noise" in (unfinished / "provenance/source-until-attempt-1/project/tricky.py").read_text()


def test_each_change_that_voids_the_guarantee_is_named(project, unfinished):
    def as_on_another_machine(provenance):
        provenance["versions"]["torch"] = "2.11.0"
        provenance["device"] = "cuda"
        provenance["packages"].update(numpy="1.26.0", ruff="0.0.1")

    edit_json(unfinished / "provenance" / "attempt-1.json", as_on_another_machine)
    with (unfinished / "source" / "project" / "tricky.py").open("a") as copy:
        copy.write("# edited\n")
    before = files_of(unfinished)
    message = refused("resume", "run", "lr=0.5", cwd=project)
    for change in ("lr: was 0.01, is 0.5", "torch: was 2.11.0", "device: was cuda", "numpy: was 1.26.0", "tricky.py"):
        assert change in message
    assert "ruff" not in message
    assert files_of(unfinished) == before

    toolkit("resume", "run", "--allow-changes", cwd=project)
    assert show(unfinished)["guarantee"] == "recorded"
    assert any(change.startswith("torch") for change in show(unfinished)["attempts"][1]["changes"])


def test_a_damaged_checkpoint_is_skipped_for_the_newest_sound_one(project, unfinished, reference):
    weights = unfinished / "checkpoints" / "step-00000090" / "model.safetensors"
    content = bytearray(weights.read_bytes())
    content[-1] ^= 1
    weights.write_bytes(content)
    (unfinished / "checkpoints" / ".partial-100").mkdir()
    assert "model.safetensors does not match its checksum" in toolkit("resume", "run", cwd=project).stderr
    assert show(unfinished)["attempts"][1]["from_step"] == 80
    assert rows(unfinished) == rows(reference)


@pytest.mark.parametrize(("kept", "notice"), [long(89, None), (87, "the rows of steps 88 to 89 are missing")])
def test_the_checkpoints_own_row_is_put_back_and_earlier_lost_rows_are_named(
    project, unfinished, reference, kept, notice
):
    lines = (unfinished / "metrics.jsonl").read_text().splitlines(keepends=True)
    (unfinished / "metrics.jsonl").write_text("".join(lines[: kept + 1]) + lines[kept + 1][:20])
    printed = toolkit("resume", "run", cwd=project).stderr
    assert notice in printed if notice else "missing" not in printed
    assert rows(unfinished) == [row for row in rows(reference) if not kept < row["step"] < 90]
    assert show(unfinished)["digest"] == show(reference)["digest"]


def test_a_folder_with_other_content_is_left_alone(project, unfinished):
    before = files_of(project)
    assert "another experiment (lr: was 0.01, is 0.1)" in refused(
        "train", "tricky", "lr=0.1", "run_dir=run", cwd=project
    )
    assert "steps: was 100, is 50" in refused("train", "tricky", "steps=50", "run_dir=run", cwd=project)
    assert "not a run" in refused("train", "tricky", "run_dir=cfgs", cwd=project)
    assert "not a run" in refused("resume", "cfgs", cwd=project)
    assert files_of(project) == before


def test_raising_steps_extends_a_run_along_its_new_schedule(project):
    toolkit("train", "checks", cwd=project)
    assert "finished already" in toolkit("train", "checks", "--resume", cwd=project).stderr
    toolkit("resume", "latest", "steps=12", cwd=project)
    (run,) = project.glob("runs/checks-*")
    assert [row["step"] for row in rows(run)] == list(range(1, 13))
    assert [row["lr"] for row in rows(run)[6:]] == pytest.approx(
        [0.05 + 0.05 * math.cos(math.pi * n / 12) for n in range(6, 12)]
    )
    assert (show(run)["guarantee"], show(run)["attempts"][1]["extended"]) == ("exact", {"steps": [6, 12]})


@pytest.mark.parametrize("backend", ["exact", long("deepspeed")])
def test_a_loop_left_by_break_is_saved_there_and_stays_ended(project, backend):
    engine = (
        f"backend={backend}",
        "deepspeed.config={zero_optimization:{stage:3,stage3_param_persistence_threshold:0}}",
    )
    toolkit("train", "checks", "case=break", "nproc=2", *engine, "checkpoint.every=0", "run_dir=run", cwd=project)
    logged = rows(project / "run")
    assert (len(logged), show(project / "run")["checkpoints"]) == (4, [4])
    assert open_run(project / "run").weights(checkpoint="last")["weight"].all()
    edit_json(project / "run" / "manifest.json", lambda manifest: manifest["attempts"][0].update(status="running"))
    toolkit("resume", "run", cwd=project)
    assert rows(project / "run") == logged


def test_eval_restores_the_chosen_checkpoint_and_changes_no_record(project, reference):
    run = shutil.copytree(reference, project / "run")
    before, best = files_of(run), min(rows(run)[25::25], key=lambda row: row["val/loss"])
    toolkit("eval", "run", "nproc=3", cwd=project)
    toolkit("predict", "run", "--checkpoint", "80", cwd=project)
    (evaluated,) = rows(run / "output" / f"eval-step{best['step']}")
    assert (evaluated["step"], evaluated["bias"], evaluated["mode"]) == (best["step"], best["bias"], "eval")
    assert rows(run / "output" / "predict-step80")[0]["mode"] == "predict"
    assert {name: content for name, content in files_of(run).items() if not name.startswith("output")} == before
    assert "one of the steps" in refused("eval", "run", "--checkpoint", "7", cwd=project)
