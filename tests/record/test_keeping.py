"""Which checkpoints stay, and which configs count as one experiment."""

import pytest

from toolkit.config.keys import differences, identity
from toolkit.config.toolkit_keys import CheckpointKeys
from toolkit.record.checkpoints import INTERIM, Checkpoints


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


def save(checkpoints, step, settings):
    """Only each third one is regular. Returns the steps that are kept."""
    with checkpoints.writing(step, {"row": {"step": step}} | ({INTERIM: True} if step % 3 else {})):
        pass
    checkpoints.prune(settings)
    return [each.step for each in checkpoints.newest_first()]


@pytest.mark.parametrize(("keep", "regular"), [(1, [9]), (2, [9, 6]), ("all", [9, 6, 3])])
def test_an_interim_checkpoint_pushes_none_out_and_goes_with_the_next(tmp_path, keep, regular):
    kept = [save(Checkpoints(tmp_path), step, CheckpointKeys(keep=keep)) for step in range(1, 12)]
    assert kept[-3:] == [regular, [10, *regular], [11, *regular]]


def test_an_interim_checkpoint_stays_while_a_command_has_chosen_it(tmp_path):
    checkpoints, settings = Checkpoints(tmp_path), CheckpointKeys()
    save(checkpoints, 1, settings)
    chosen = checkpoints.choose("last", settings, print)
    assert save(checkpoints, 2, settings) == [2, chosen.step]
    del chosen
    assert save(checkpoints, 3, settings) == [3]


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
