"""verify and reproduce: they say yes only to equal bits, and say where a run went astray."""

import os
import shutil
from types import SimpleNamespace

import pytest

from toolkit.launcher.cluster import joined
from toolkit.protocol.events import EXIT_INTERRUPTED
from toolkit.record.folder import RunFolder
from toolkit.replay.plan import Window
from toolkit.replay.replayer import Layout, replaying
from toolkit.replay.restore_check import check_restore
from toolkit.replay.verdict import Judge

from harness import edit_json, files_but_findings, long, refused, rows, show, toolkit

pytestmark = pytest.mark.usefixtures("forked_ranks")


@pytest.fixture
def planted(project):
    (project / "cfgs" / "scale.json").write_text("1")
    (project.parent / "targets.txt").write_text("\n".join(map(str, range(12))))

    def train(*overrides):
        toolkit("train", "planted", "run_dir=run", *overrides, cwd=project)
        return project / "run"

    return train


def test_a_run_is_reproduced_after_its_source_is_deleted_and_its_folder_moved(project, tmp_path):
    toolkit("train", "tricky", "nproc=1", "steps=12", "run_dir=run", cwd=project)
    toolkit("resume", "run", "steps=16", cwd=project)
    moved = (project / "run").rename(tmp_path / "moved")
    shutil.rmtree(project)
    before = files_but_findings(moved)
    done = toolkit("reproduce", "moved", "nproc=3", "--run-dir", "again", cwd=tmp_path)
    assert "Not as recorded" not in done.output
    assert (rows(tmp_path / "again")[-1], show(tmp_path / "again")["digest"]) == (
        rows(moved)[-1],
        show(moved)["digest"],
    )
    assert show(tmp_path / "again")["attempts"][1]["extended"] == {"steps": [12, 16]}
    assert files_but_findings(moved) == before


def test_verify_replays_a_window_and_checks_the_files(project, reference):
    run = shutil.copytree(reference, project / "run")
    before = files_but_findings(run)
    done = toolkit("verify", "run", "nproc=3", cwd=project)
    assert f"from step 91 to 100 is as recorded, and so is the digest {show(run)['digest']}" in done.stdout
    covered, missed = done.stdout.split("Not covered:")
    assert all(part in covered for part in ("after step 90, 95", "nproc=3, where the original had 1", "the evaluation"))
    assert "the first steps, 1 to 20, with nproc=3" in covered
    assert "steps 21 to 90" in missed
    assert files_but_findings(run) == before
    assert not (project / "runs").exists()
    assert "lr: was 0.01, is 0.5" in refused("verify", "run", "lr=0.5", cwd=project)

    (run / "checkpoints" / "step-00000100" / "average.safetensors").write_bytes(b"")
    (run / "hparams.json").write_text((run / "hparams.json").read_text().replace('"lr": 0.01', '"lr": 0.02'))
    done = toolkit("verify", "run", "--from", "start", "--steps", "5", cwd=project, code=1)
    for finding in ("average.safetensors does not match", "hparams.json is not the config", "Step 1 is the first"):
        assert finding in done.stdout


@pytest.mark.parametrize(
    ("fault", "step", "cause"), [("generator", 3, "without a seed"), long("clock", 5, "reads the clock")]
)
def test_locate_names_the_step_the_line_and_the_cause(project, planted, fault, step, cause):
    planted(f"fault={fault}")
    lines = (project / "planted.py").read_text().splitlines()
    line = 1 + next(number for number, text in enumerate(lines) if text.endswith(f"planted: {fault}"))
    said = toolkit("verify", "run", "nproc=1", "--locate", cwd=project, code=1).stdout
    assert f"Step {step} is the first that differs" in said
    assert f"in step {step}:\n  planted.py:{line}: " in said
    assert f"{cause}:\n  planted.py:{line}: " in said


@pytest.mark.long
def test_edited_data_is_named_and_an_edited_project_does_not_matter(project, planted):
    planted("+data.root=../targets.txt")
    (project / "cfgs" / "scale.json").write_text("2")
    (project / "planted.py").write_text("broken(")
    assert "Not as recorded" not in toolkit("verify", "run", cwd=project).stdout

    (project.parent / "targets.txt").write_text("\n".join(map(str, range(1, 13))))
    said = toolkit("reproduce", "run", "--run-dir", "again", cwd=project, code=1).stdout
    assert said.index("data, changed: ../targets.txt") < said.index("Training") < said.index("Step 1 is the first")
    assert len(rows(project / "again")) == 1


def test_data_root_moves_no_data_of_a_run_that_has_none(project, reference):
    assert "The run has no data.root" in refused("verify", reference, "+data.root=elsewhere", cwd=project)


@pytest.mark.long
def test_a_cause_outside_the_run_is_told_from_one_inside(project, planted):
    planted()
    said = toolkit("verify", "run", "nproc=1", "--locate", cwd=project, env={"HIDDEN_FACTOR": "2"}, code=1).stdout
    assert "The reruns agree with each other" in said


def test_a_replay_that_runs_longer_fails_and_spares_the_users_files(project, planted):
    (project / "out").mkdir()
    toolkit("train", "planted", "run_dir=run", cwd=project, env={"HIDDEN_BUDGET": "4"})
    before = files_but_findings(project / "out")
    said = toolkit("reproduce", "run", cwd=project, code=1).stdout
    assert "Step 5 is the first that differs: the original ended before it" in said
    assert files_but_findings(project / "out") == before != {}


@pytest.mark.long
def test_weights_that_are_only_tracked_are_compared_too(project):
    toolkit("train", "planted", "entry=planted.by_hand", "steps=200", "run_dir=run", cwd=project)
    said = toolkit("verify", "run", cwd=project, code=1).stdout
    assert said.index("The ranks' weights differ") < said.index("Step 1 is the first that differs: fingerprint")


def test_state_that_the_original_lost_at_its_resume_is_found(project, planted):
    """The state acts only in the last step, where any replay with a restore in it would have lost it too."""
    toolkit("train", "planted", "fault=state", "run_dir=run", cwd=project, env={"STOP_AT": "2"}, code=EXIT_INTERRUPTED)
    toolkit("resume", "run", cwd=project)
    said = toolkit("verify", "run", "nproc=1", "--locate", cwd=project, code=1).stdout
    assert "Step 8 is the first that differs" in said
    assert "The cause is lost state: the original was resumed at step 2" in said
    assert "model/weight" in said


@pytest.mark.long
def test_each_cause_is_named_in_a_run_that_never_stopped(project, planted):
    run = RunFolder(planted("fault=state_and_ranks", "checkpoint.every=6"))
    said = toolkit("verify", "run", "--from", "start", "--locate", cwd=project, code=1).stdout
    assert [line.partition(" changes")[0] for line in said.splitlines() if "The cause" in line] == [
        "The cause is lost state: a restore after step 4",
        "The cause is the rank count: nproc=2",
    ]

    before = files_but_findings(run.path)
    # As in the leader of a joined world. Any use of this rendezvous would raise.
    with joined.leading(SimpleNamespace(size=4)), run.owned():
        mismatch = check_restore(run, run.checkpoints.at(8), run.read_config() | {"steps": 20, "workers": 1}, print)
    assert mismatch.startswith("after a restore at step 6, step 8 differs from the record: loss was")
    assert files_but_findings(run.path) == before


def test_timings_pass_under_any_name_and_other_values_do_not(project, planted):
    planted("entry=planted.timed")
    said = toolkit("reproduce", "run", "nproc=2", "--ignore", "non*", cwd=project, code=1).stdout.splitlines()
    assert {line for line in said if line.startswith("Not compared")} == {
        "Not compared, as they follow the clock: lap, on, result.pace, stamp",
        "Not compared, as their names measure the machine: peak_memory_mb",
        "Not compared, as they hold the replay's own folder: saved",
        "Not compared, as --ignore asks: nonce",
    }
    assert "Step 0 is the first that differs: ranks_seen was 1, is 2." in said
    assert "These differ later: result.scores.unseeded, result.scores.clock_seeded" in said


def test_a_replay_from_a_checkpoint_has_the_outputs_of_that_moment(project, planted):
    run = planted("entry=planted.with_files", "checkpoint.every=4")
    before = files_but_findings(run)
    said = toolkit("verify", "run", "nproc=1", cwd=project).stdout
    assert "Replaying steps 1 to 4 too" in said
    assert "Not compared" not in said
    assert "what depends on files" not in said
    assert files_but_findings(run) == before

    said = toolkit("eval", "run", "nproc=1", cwd=project, code=1).output
    assert 'Read the file from run.dir / "output" / "best.txt"' in said


@pytest.mark.long
def test_far_from_the_start_only_what_follows_the_changed_files_is_left_out(project, planted):
    run = RunFolder(planted("entry=planted.with_files", "fault=generator", "checkpoint.every=7"))
    os.utime(run.output / "log.txt")  # as if the last step had outlasted the save before it
    # No replay can begin before an attempt that changed a setting.
    changed = {"from_step": 7, "changes": ["lr"]}
    edit_json(run.path / "manifest.json", lambda stored: stored["attempts"].append(stored["attempts"][0] | changed))
    shutil.copy(run.provenance(1), run.provenance(2))
    with replaying(run, ["nproc=1"]) as replayer:
        window = Window(run.checkpoints.at(7), 8, Layout(1, 0), evaluates=True)
        with Judge(replayer, (), print).replay(window) as (_, verdict):
            assert (verdict.unknowable, verdict.values) == ({"result.lines"}, ["result.chance"])


@pytest.mark.long
def test_the_restore_check_has_the_files_that_the_steps_need(planted):
    run, said = RunFolder(planted("entry=planted.with_history", "checkpoint.every=6")), []
    os.utime(run.output / "history.json")  # as if the last step had outlasted the save before it
    assert check_restore(run, run.checkpoints.at(8), run.read_config() | {"steps": 20}, said.append) is None
    assert [line.split()[0] for line in said] == ["Checking", "Replaying"]


@pytest.mark.long
def test_outputs_that_a_restore_changes_are_no_excuse(project, planted):
    planted("entry=planted.counting")
    assert "result was 1, is 2" in toolkit("verify", "run", "nproc=1", cwd=project, code=1).stdout
