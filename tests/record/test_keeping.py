"""Which checkpoints stay, and which configs count as one experiment."""

import pytest

from toolkit.config.keys import differences, identity
from toolkit.config.toolkit_keys import CheckpointKeys
from toolkit.record.checkpoints import Checkpoints


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"keep": 2}, [7, 6]),
        ({"keep": "all"}, [7, 6, 5, 4, 3, 2, 1]),
        ({"keep": 1, "keep_every": 3}, [7, 6, 3]),
        ({"keep": 1, "best_metric": "loss"}, [7, 3]),
        ({"keep": 2, "best_metric": "loss", "best_mode": "max"}, [7, 6]),
    ],
)
def test_pruning_leaves_what_is_to_be_kept(tmp_path, settings, kept):
    checkpoints = Checkpoints(tmp_path)
    for step in range(1, 8):
        with checkpoints.writing(step, {"row": {"step": step, "loss": abs(step - 3)}}):
            pass
        checkpoints.prune(CheckpointKeys(**settings))
    assert [each.step for each in checkpoints.newest_first()] == kept


def test_an_added_key_at_its_default_and_sharding_leave_an_experiment_the_same():
    old = {"entry": "a.main", "backend": "exact"}
    same = old | {"init_from": None, "compile": False, "backend": "fsdp"}
    assert (identity(same), differences(old, same)) == (identity(old), {})
    assert differences(old, old | {"compile": True}) == {"compile": (None, True)}


def test_a_checkpoint_that_names_a_file_outside_its_folder_is_damaged(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    with checkpoints.writing(1, {"row": {"step": 1}, "files": {"../elsewhere": "0"}}):
        (tmp_path / "elsewhere").touch()
    assert checkpoints.at(1).damage() == "checkpoint.json is missing or damaged"
