import pytest

from toolkit.parallel.disks import _Folder


@pytest.fixture
def machines(tmp_path):
    """Three, which all have `shared.txt` from rank 0."""
    folders = [_Folder(tmp_path / str(rank)) for rank in range(3)]
    for folder in folders:
        folder.root.mkdir()
    (folders[0].root / "shared.txt").write_text("first")
    parts = list(folders[0].changes(["."]))
    for folder in folders[1:]:
        folder.take(parts, sender=0)
    return folders


def collect(machines):
    for rank in (1, 2):
        machines[0].take(machines[rank].changes(["."]), rank)
    return (machines[0].root / "shared.txt").read_text(), machines[0].in_conflict


def test_a_clash_between_two_other_machines_is_noticed(machines):
    for rank in (1, 2):
        (machines[rank].root / "shared.txt").write_text(f"by {rank}")
    assert collect(machines) == ("by 1", {"shared.txt"})


def test_deleting_a_stale_copy_keeps_what_another_machine_wrote(machines):
    (machines[1].root / "shared.txt").write_text("by 1")
    (machines[2].root / "shared.txt").unlink()
    assert collect(machines)[0] == "by 1"


def test_one_machine_may_write_a_file_again_and_again(machines):
    for text in ("once", "and again"):
        (machines[2].root / "shared.txt").write_text(text)
        assert collect(machines) == (text, set())
