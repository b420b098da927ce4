"""The paths of a folder whose lock is held lead to that folder, or nowhere."""

import shutil
import threading

import pytest

from toolkit.record.folder import LOCK, MANIFEST, FolderLost, RunFolder


def make_run(path):
    path.mkdir(parents=True, exist_ok=True)
    (path / LOCK).touch()
    (path / MANIFEST).touch()


def empty(path):
    for file in path.iterdir():
        file.unlink()


@pytest.fixture
def folder(tmp_path):
    make_run(tmp_path / "runs" / "a")
    return RunFolder(tmp_path / "runs" / "a")


@pytest.mark.parametrize(("old", "new", "place"), [("runs/a", "old", "old"), ("runs", "kept", "kept/a")])
def test_they_follow_a_move(folder, tmp_path, old, new, place):
    with folder.owned():
        (tmp_path / old).rename(tmp_path / new)
        make_run(tmp_path / "runs" / "a")
        assert folder.result == tmp_path / place / "result.json"
        assert folder.checkpoints.path == tmp_path / place / "checkpoints"
    assert folder.path == tmp_path / place


@pytest.mark.parametrize("lose", [shutil.rmtree, empty, lambda path: (path / LOCK).unlink()])
@pytest.mark.parametrize("made_again", [False, True])
def test_a_lost_folder_gives_none(folder, lose, made_again):
    with folder.owned():
        lose(folder.path)
        if made_again:
            make_run(folder.path)
        for part in ("result", "checkpoints", "outputs"):
            with pytest.raises(FolderLost, match="was deleted, replaced or moved"):
                getattr(folder, part)


def test_a_link_at_the_old_place_is_no_loss(folder, tmp_path):
    path = folder.path
    with folder.owned():
        path.symlink_to(path.rename(tmp_path / "elsewhere"))
        assert not folder.held_lock.has_left()
        assert folder.result == path / "result.json"


def test_a_start_that_waits_for_the_lock_does_not_take_over_the_moved_run(folder, tmp_path):
    path, holding = folder.path, threading.Event()

    def hold_and_move():
        with folder.owned():
            holding.set()
            threading.Event().wait(1)
            path.rename(tmp_path / "old")

    first = threading.Thread(target=hold_and_move)
    first.start()
    holding.wait()
    with pytest.raises(FolderLost, match="during this start"), RunFolder(path).owned():
        pass
    first.join()
