"""verify and reproduce: they say yes only to equal bits, and say where a run went astray."""

import shutil

import pytest

from harness import files_of, refused, rows, show, toolkit


@pytest.fixture
def planted(project):
    (project / "cfgs" / "scale.json").write_text("1")
    (project.parent / "targets.txt").write_text("\n".join(map(str, range(12))))

    def train(*overrides):
        toolkit("train", "planted", "run_dir=run", *overrides, cwd=project)
        return project / "run"

    return train


def test_a_run_is_reproduced_after_its_source_is_deleted_and_its_folder_moved(project, tmp_path):
    toolkit("train", "tricky", "nproc=1", "steps=30", "run_dir=run", cwd=project)
    toolkit("resume", "run", "steps=40", cwd=project)
    moved = (project / "run").rename(tmp_path / "moved")
    shutil.rmtree(project)
    before = files_of(moved)
    done = toolkit("reproduce", "moved", "nproc=3", "--run-dir", "again", cwd=tmp_path)
    assert "Not as recorded" not in done.output
    assert (rows(tmp_path / "again")[-1], show(tmp_path / "again")["digest"]) == (
        rows(moved)[-1],
        show(moved)["digest"],
    )
    assert show(tmp_path / "again")["attempts"][1]["extended"] == {"steps": [30, 40]}
    assert files_of(moved) == before


def test_verify_replays_a_window_and_checks_the_files(project, reference):
    run = shutil.copytree(reference, project / "run")
    before = files_of(run)
    done = toolkit("verify", "run", "nproc=3", cwd=project)
    assert f"from step 91 to 100 is as recorded, and so is the digest {show(run)['digest']}" in done.stdout
    assert files_of(run) == before
    assert not (project / "runs").exists()
    assert "lr: was 0.01, is 0.5" in refused("verify", "run", "lr=0.5", cwd=project)

    (run / "checkpoints" / "step-00000100" / "average.safetensors").write_bytes(b"")
    (run / "hparams.json").write_text((run / "hparams.json").read_text().replace('"lr": 0.01', '"lr": 0.02'))
    done = toolkit("verify", "run", "--from", "start", "--steps", "5", cwd=project, code=1)
    for finding in ("average.safetensors does not match", "hparams.json is not the config", "Step 1 is the first"):
        assert finding in done.stdout


@pytest.mark.parametrize(
    ("fault", "step", "cause"), [("generator", 3, "without a seed"), ("clock", 5, "reads the clock")]
)
def test_locate_names_the_step_the_line_and_the_cause(project, planted, fault, step, cause):
    planted(f"fault={fault}")
    lines = (project / "planted.py").read_text().splitlines()
    line = 1 + next(number for number, text in enumerate(lines) if text.endswith(f"planted: {fault}"))
    said = toolkit("verify", "run", "--locate", cwd=project, code=1).stdout
    assert f"Step {step} is the first that differs" in said
    assert f"in step {step}:\n  planted.py:{line}: " in said
    assert f"{cause}:\n  planted.py:{line}: " in said


def test_edited_data_is_named_and_an_edited_project_does_not_matter(project, planted):
    planted("+data.root=../targets.txt")
    (project / "cfgs" / "scale.json").write_text("2")
    (project / "planted.py").write_text("broken(")
    assert "Not as recorded" not in toolkit("verify", "run", cwd=project).stdout

    (project.parent / "targets.txt").write_text("\n".join(map(str, range(1, 13))))
    said = toolkit("reproduce", "run", "--run-dir", "again", cwd=project, code=1).stdout
    assert said.index("data, changed: ../targets.txt") < said.index("Training") < said.index("Step 1 is the first")
    assert len(rows(project / "again")) == 1


def test_a_cause_outside_the_run_is_told_from_one_inside(project, planted):
    planted()
    said = toolkit("verify", "run", "--locate", cwd=project, env={"HIDDEN_FACTOR": "2"}, code=1).stdout
    assert "The reruns agree with each other" in said


def test_a_replay_that_runs_longer_fails_and_spares_the_users_files(project, planted):
    (project / "out").mkdir()
    toolkit("train", "planted", "run_dir=run", cwd=project, env={"HIDDEN_BUDGET": "4"})
    before = files_of(project / "out")
    said = toolkit("reproduce", "run", cwd=project, code=1).stdout
    assert "Step 5 is the first that differs: the original ended before it" in said
    assert files_of(project / "out") == before != {}


def test_weights_that_are_only_tracked_are_compared_too(project):
    toolkit("train", "planted", "entry=planted.by_hand", "steps=200", "run_dir=run", cwd=project)
    assert "Step 1 is the first that differs: fingerprint" in toolkit("verify", "run", cwd=project, code=1).stdout
