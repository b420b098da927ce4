import pytest

from toolkit import open_run

from harness import assert_same_run, copy_as_if_killed, toolkit


@pytest.mark.parametrize("width", [32, pytest.param(300_000, marks=pytest.mark.long)])
def test_an_int8_layer_and_sparse_and_complex_state_train_and_resume(project, width):
    run = project / f"odd{width}"
    toolkit("train", "cut.yaml", "entry=odd.main", f"width={width}", f"run_dir={run}", cwd=project)
    resumed = copy_as_if_killed(run, project / f"resumed{width}")
    toolkit("resume", resumed, cwd=project)
    assert_same_run(resumed, run)
    assert (open_run(resumed).weights()["1.0.weight.qdata"][0] == 7).all()
