"""A portable run may change machines, for as long as that is seen to change nothing."""

import json
import shutil

import pytest

import simulated
from harness import assert_same_run, edit_json, files_of, long, refused, show, toolkit
from machines import OLD_PROCESSOR, made_elsewhere

PORTABLE = "arithmetic=portable"
# After a stop there are later steps to compare, and after this kill there is one. The last kill leaves none.
STOPPED, KILLED, KILLED_AT_ONCE = {"STOP_AT": "6"}, {"KILL_AT": "10"}, {"KILL_AT": "9"}
CAUSES = {
    "batches": "has made other batches on this machine",
    "rates": "has made other learning rates on this machine",
    "formula": "a library may have changed a formula",
}


@pytest.mark.parametrize(
    ("ending", "drift"),
    [
        (STOPPED, "rates"),
        (KILLED_AT_ONCE, "formula"),
        long(STOPPED, "batches"),
        long(STOPPED, "formula"),
        long(KILLED, "batches"),
        long(KILLED, "rates"),
        long(KILLED, "formula"),
        long(KILLED_AT_ONCE, "batches"),
        long(KILLED_AT_ONCE, "rates"),
    ],
)
def test_a_move_that_computes_otherwise_is_refused_and_loses_nothing(copy_of, trained, programs, ending, drift):
    run = made_elsewhere(copy_of(PORTABLE, **ending))
    before = files_of(run / "checkpoints")
    done = toolkit("resume", run, cwd=programs, env={"DRIFT": drift}, code=None)
    assert done.returncode in (1, 2)
    assert CAUSES[drift] in done.stderr
    assert "processor: was Other CPU" in done.stderr
    assert ("Checking that this machine" in done.output) == (ending == KILLED_AT_ONCE)
    assert (files_of(run / "checkpoints"), show(run)["guarantee"]) == (before, "exact")

    assert "The run has moved" in toolkit("resume", run, cwd=programs).stdout
    assert_same_run(run, trained(PORTABLE))
    assert (run / "batches.jsonl").read_text() == (trained(PORTABLE) / "batches.jsonl").read_text()
    assert "moved, torch: was 2.0.0" in toolkit("show", run, cwd=programs).stdout


@pytest.mark.long
def test_a_refused_move_is_refused_again_unless_the_guarantee_is_given_up(copy_of, programs):
    run, resume = made_elsewhere(copy_of(PORTABLE, **STOPPED)), {"cwd": programs, "env": {"DRIFT": "batches"}}
    for _ in range(2):
        assert CAUSES["batches"] in toolkit("resume", run, **resume, code=None).stderr
    toolkit("resume", run, "--allow-changes", **resume)
    assert show(run)["guarantee"] == "recorded"


@pytest.mark.long
def test_steps_that_do_not_train_are_no_evidence_for_a_move(copy_of, programs):
    run = made_elsewhere(copy_of(PORTABLE, "update_every=4", **KILLED))
    said = refused("resume", run, cwd=programs, env={"DRIFT": "formula"})
    assert "step 8 differs from the record" in said


@pytest.mark.long
def test_an_extension_elsewhere_is_checked_and_so_is_data_that_the_set_up_computes(copy_of, trained, programs):
    run = made_elsewhere(copy_of(PORTABLE))
    assert CAUSES["formula"] in refused("resume", run, "steps=14", cwd=programs, env={"DRIFT": "formula"})
    said = toolkit("resume", run, "steps=14", cwd=programs, env={"DRIFT": "table"}, code=None).stderr
    assert "differs" in said
    assert "what numpy or Python computes may come out otherwise here" in said
    toolkit("resume", run, "steps=14", cwd=programs)
    assert show(run)["digest"] == show(trained(PORTABLE, "steps=14"))["digest"]


@pytest.mark.long
def test_a_move_that_cannot_be_checked_is_refused(copy_of, programs):
    run = made_elsewhere(copy_of(PORTABLE, **KILLED_AT_ONCE))
    env = {"DRIFT": "formula", "BY": "nan"}
    for options in ([], ["--edited-source"]):  # nothing was edited
        assert "could not be compared" in refused("resume", run, *options, cwd=programs, env=env)


def test_a_native_run_may_not_move_and_no_run_may_change_its_numerics(copy_of, trained, programs, tmp_path):
    run = made_elsewhere(copy_of(PORTABLE, **STOPPED))
    assert 'arithmetic: was "portable"' in refused("resume", run, "arithmetic=native", cwd=programs)
    edit_json(run / "provenance/attempt-1.json", lambda stored: stored["versions"].update(numerics=0))
    said = refused("resume", run, "threads=2", cwd=programs)
    assert [line for line in said.splitlines() if line.startswith("  - ")] == [
        "  - toolkit's numerics version: was 0, is 1"
    ]
    native = made_elsewhere(shutil.copytree(trained(), tmp_path / "native"))
    said = refused("resume", native, "steps=14", "threads=2", cwd=programs)
    assert all(part in said for part in ("threads: was 1, is 2", "processor: was Other CPU"))
    assert not (native / "batches.jsonl").exists()


@pytest.mark.parametrize(
    ("drift", "words"),
    [
        ("batches", "The batches already differ from the record's in step 1."),
        long("formula", "The batches and the learning rates are as recorded."),
    ],
)
def test_a_replay_elsewhere_says_what_differed_first_and_withdraws_nothing(copy_of, programs, drift, words):
    run = made_elsewhere(copy_of(PORTABLE), device="cuda")
    said = toolkit("verify", run, "nproc=1", cwd=programs, env={"DRIFT": drift}, code=1).stdout
    assert words in said
    assert CAUSES[drift] in said
    assert "as arithmetic=portable allows: device: was cuda, is cpu" in said
    assert (show(run)["guarantee"], show(run)["verified"][0]["not_as_recorded"]) == ("exact", ["machine"])


@pytest.mark.long
@pytest.mark.parametrize(("other", "guarantee"), [(1, "exact"), (2, "recorded")])
def test_other_bits_count_on_a_machine_that_the_run_had_by_then(copy_of, programs, other, guarantee):
    """The steps up to 6 come from this machine or the other, and a replay differs in its first."""
    run = copy_of(PORTABLE, "checkpoint.keep=all", **STOPPED)
    toolkit("resume", run, cwd=programs)
    made_elsewhere(run, attempt=other)
    toolkit("verify", run, "nproc=1", cwd=programs, env={"DRIFT": "formula"}, code=1)
    assert show(run)["guarantee"] == guarantee


@pytest.mark.long
def test_a_logged_value_from_another_machine_withdraws_nothing(copy_of, programs):
    run = copy_of(PORTABLE, **STOPPED)
    toolkit("resume", run, cwd=programs)
    made_elsewhere(run, attempt=2)
    said = toolkit("reproduce", run, "--run-dir", run.with_name("again"), cwd=programs, env={"DRIFT": "score"}, code=1)
    assert "result.score" in said.stdout
    assert show(run)["guarantee"] == "exact"


def test_diff_show_and_the_report_know_a_portable_run(copy_of, trained, tmp_path):
    run = made_elsewhere(copy_of(PORTABLE))
    edit_json(run / "hparams.json", lambda config: config.update(threads=2))
    found = json.loads(toolkit("diff", run, trained(PORTABLE), "--json", cwd=tmp_path).stdout)["differences"]
    assert {"threads", "cpu", "torch", "numpy"} <= {each["name"] for each in found}
    assert not any(each["can_change_result"] for each in found)
    found = json.loads(toolkit("diff", run, trained(), "--json", cwd=tmp_path, code=None).stdout)["differences"]
    assert {"arithmetic", "threads", "cpu"} <= {each["name"] for each in found if each["can_change_result"]}

    assert (show(run)["arithmetic"], show(trained())["arithmetic"]) == ("portable", "native")
    assert "portable, for any processor" in toolkit("show", run, cwd=tmp_path).stdout
    toolkit("report", run, cwd=tmp_path)
    assert "<td>exact, portable" in (tmp_path / "report.html").read_text()


@pytest.mark.long
def test_the_hashes_of_the_batches_do_not_depend_on_the_layout_and_diff_reads_them(trained, programs):
    run, spread = trained(PORTABLE), trained(PORTABLE, "nproc=3", "workers=1", "backend=fsdp")
    assert (spread / "batches.jsonl").read_text() == (run / "batches.jsonl").read_text()
    said = toolkit("diff", run, trained(PORTABLE, DRIFT="batches"), cwd=programs, code=1).stdout
    assert "The batches first differ at step 1." in said


@pytest.mark.long
def test_a_run_moves_to_other_kernels_and_threads_and_is_verified_on_both(copy_of, trained, programs):
    run = copy_of(PORTABLE, **KILLED)
    said = toolkit("resume", run, "threads=2", cwd=programs, env=OLD_PROCESSOR).stdout
    assert "threads: was 1, is 2; ATEN_CPU_CAPABILITY: was not set, is default" in said
    assert_same_run(run, trained(PORTABLE))
    toolkit("verify", run, "threads=1", cwd=programs)
    toolkit("reproduce", run, "--run-dir", run.with_name("again"), cwd=programs, env=OLD_PROCESSOR)
    assert [each["outcome"] for each in show(run)["verified"]] == ["equal", "equal"]


@pytest.mark.long
@pytest.mark.parametrize("ending", [STOPPED, KILLED_AT_ONCE])
def test_a_run_moves_to_the_simulated_gpu_and_is_verified_without_it(copy_of, trained, programs, ending):
    run = copy_of(PORTABLE, **ending)
    said = toolkit("resume", run, "device=cuda", cwd=programs, env=simulated.environment()).stdout
    assert "device: was cpu, is" in said
    assert_same_run(run, trained(PORTABLE))
    toolkit("verify", run, "nproc=1", cwd=programs)
