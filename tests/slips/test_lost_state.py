"""State that the experiment did not register is carried through a resume, or the run stops."""

import numpy as np
import pytest

from harness import long, rows, show

CARRIED = ["scheduler", "generators", "buffered_stream"]
MORE_CARRIED = [
    *("running_mean", "patience", "best_copy", "objects", "coarse_optimizer", "counting_optimizer", "caches"),
    *("beside_much_data", "cart_pole", "many_records", "large_data_set", "schedule_in_a_schedule", "like_a_timer"),
    *("with_eval_mode", "changing_loaders", "reading_a_file", "timing_itself"),
    *("average", "added_group", "native_values"),
    *("compiled_average", "counted_by_enumerate", "unusual_holders", "relabelled_after_loading", "timings_in_a_tensor"),
]


@pytest.mark.parametrize("name", [*CARRIED, *map(long, MORE_CARRIED)])
def test_a_resume_gives_the_straight_runs_result(programs, name):
    programs.train(f"forgetful.{name}", into="straight")
    programs.preempt(f"forgetful.{name}")
    programs.toolkit("resume", "run", "nproc=2")
    assert programs.result() == programs.result("straight")
    assert show(programs.folder / "run")["attempts"][1]["from_step"] == 5


@pytest.mark.long
def test_carried_variables_are_carried_again(programs):
    programs.train("forgetful.objects", into="straight")
    programs.preempt("forgetful.objects")
    programs.toolkit("resume", "run", env={"PREEMPT": "9"}, code=75)
    programs.toolkit("resume", "run")
    assert programs.result() == programs.result("straight")


@pytest.mark.long
def test_a_tracked_metric_counts_each_step_once_through_a_resume_and_on_two_ranks(programs):
    pytest.importorskip("torchmetrics")
    programs.preempt("forgetful.summed_metric")
    programs.toolkit("resume", "run", "nproc=2")
    assert programs.result()[1] == 12


def test_a_changed_architecture_stops_a_sharded_run_in_that_step(programs):
    message = programs.stop_message("forgetful.pruned", "backend=fsdp", "nproc=1")
    assert "By step 3 the loop had added, removed, replaced or resized parameters" in message


def test_an_iterator_stops_the_run_with_its_line(programs):
    message = programs.stop_message("forgetful.own_iterator")
    assert programs.marked_line("forgetful.own_iterator") in message
    assert rows(programs.folder / "run") == []


@pytest.mark.parametrize("killed", [False, long(True)])
def test_the_seam_shows_what_no_look_at_the_variables_finds(programs, killed):
    if killed:
        env = {"PREEMPT": "11", "PREEMPT_BY": "SIGKILL"}
        run = programs.train("forgetful.out_of_sight", "checkpoint.every=5", env=env, code=1)
    else:
        run = programs.preempt("forgetful.out_of_sight")
    saved = show(run)["checkpoints"][-1]
    for _ in range(2):
        assert f"After the resume from step {saved}, step {saved + 1} differs" in programs.refused("resume", "run")
    programs.toolkit("resume", "run", "--allow-changes")
    assert (show(run)["status"], show(run)["guarantee"]) == ("finished", "recorded")


def test_the_steps_after_a_stop_are_evidence_and_not_part_of_the_record(programs):
    run = programs.preempt("mistaken.plain")
    assert (show(run)["step"], show(run)["checkpoints"]) == (5, [5])
    assert (run / "seam.jsonl").read_text().startswith('{"step": 6, "fingerprint": ')
    programs.toolkit("resume", "run")
    assert not (run / "seam.jsonl").exists()


@pytest.mark.long
def test_timers_bars_files_and_lists_for_printing_go_on_working(programs):
    straight = programs.train("forgetful.harmless", into="straight")
    run = programs.preempt("forgetful.harmless")
    programs.toolkit("resume", "run", "nproc=2", "workers=1")
    assert programs.result() == programs.result("straight")
    assert [row["mean"] for row in rows(run)] == [row["mean"] for row in rows(straight)]
    assert (run / "output" / "0.txt").read_text().split() == [str(step) for step in range(1, 13)]
    programs.toolkit("verify", "run")


def test_an_extension_has_no_step_to_compare_and_so_tests_a_restore_on_earlier_ones(programs):
    run = programs.train("forgetful.out_of_sight")
    assert "after a restore at step 3, step 4 differs" in programs.refused("resume", "run", "steps=20")
    assert (show(run)["step"], show(run)["guarantee"], len(show(run)["attempts"])) == (12, "exact", 1)


@pytest.mark.parametrize(
    ("name", "has_evidence"),
    [("appending", False), long("writing_to_an_open_file", True), long("appending_and_reading", True)],
)
def test_the_steps_after_a_stop_add_nothing_to_the_experiments_files(programs, name, has_evidence):
    run = programs.preempt(f"forgetful.{name}")
    assert (run / "seam.jsonl").exists() == has_evidence
    assert ("Checking that a restore loses nothing" in programs.toolkit("resume", "run").output) != has_evidence
    assert (run / "output" / "steps.txt").read_text().split() == [str(step) for step in range(1, 13)]


def test_no_checkpoint_holds_a_cache_so_an_evaluation_sees_other_data(programs):
    run = programs.train("forgetful.caches", "+shift=0")
    assert "remembered" not in (run / "checkpoints/step-00000012/loop-variables.json").read_text()
    programs.toolkit("eval", "run", "shift=3")
    assert rows(run / "output" / "eval-step12")[0]["score"] > 10 * programs.result()[1]


def test_a_variable_that_each_step_sets_first_is_left_out(programs):
    run = programs.train("forgetful.with_eval_mode")
    assert (run / "checkpoints/step-00000012/loop-variables.safetensors").stat().st_size < 2**12


@pytest.mark.long
def test_a_program_that_times_itself_resumes_from_a_kill(programs):
    programs.train("forgetful.timing_itself", into="straight")
    env = {"PREEMPT": "11", "PREEMPT_BY": "SIGKILL"}
    programs.train("forgetful.timing_itself", "checkpoint.every=4", "nproc=2", env=env, code=1)
    programs.toolkit("resume", "run")
    assert programs.result() == programs.result("straight")


def test_what_cannot_be_saved_is_named_and_a_resume_needs_leave(programs):
    arguments = ("train", "base.yaml", "entry=forgetful.native_object_made", "run_dir=run", "checkpoint.every=2")
    assert programs.toolkit(*arguments, env={"PREEMPT": "5"}, code=75).output.count("'kept['sum']' (HASH)") == 1
    assert "'kept['sum']' (HASH)" in programs.refused("resume", "run")
    programs.toolkit("resume", "run", "--allow-changes")
    assert show(programs.folder / "run")["guarantee"] == "recorded"


@pytest.mark.parametrize(("signal", "code"), [long("SIGTERM", 75), ("SIGKILL", 1)])
def test_the_seam_compares_variables_that_have_not_reached_the_weights(programs, signal, code):
    env = {"PREEMPT": "5" if code == 75 else "8", "PREEMPT_BY": signal}
    programs.train("forgetful.native_object_changed", "checkpoint.every=2", env=env, code=code)
    assert "(in 'seen')" in programs.refused("resume", "run")


@pytest.mark.long
def test_data_that_the_loop_loaded_is_not_scored_under_another_files_name(programs):
    for name, shift in (("near", 0), ("far", 3)):
        np.save(programs.folder / f"{name}.npy", np.full((4, 2), shift, "float32"))
    programs.preempt("forgetful.loading_on_first_use", "+held_out=near.npy")
    programs.toolkit("resume", "run")
    programs.toolkit("eval", "run", "lr=0.5")
    for command in (["eval", "run"], ["branch", "run", "steps=14"]):
        message = programs.refused(*command, "held_out=far.npy")
        assert "when it filled 'held_out', which" in message
    np.save(programs.folder / "near.npy", np.ones((4, 2), "float32"))
    assert "near.npy has changed" in programs.refused("eval", "run")


def test_a_second_resume_tells_lost_state_from_timings(programs):
    programs.preempt("forgetful.native_object_beside_timings")
    assert "(in 'seen')" in programs.refused("resume", "run")


@pytest.mark.long
def test_a_zip_around_the_steps_is_named(programs):
    programs.preempt("forgetful.zipped_with_a_list")
    assert "'the for line' (zip)" in programs.refused("resume", "run")
