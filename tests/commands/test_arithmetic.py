"""Equal bits do not show that the numbers are right. These compare with plain PyTorch."""

import pytest

from harness import long, show, toolkit


@pytest.mark.parametrize("nproc", [long(1), 3])
def test_the_gradient_is_that_of_the_whole_batch(project, nproc):
    toolkit("train", "checks", "entry=checks.gradient", "precision=fp64", f"nproc={nproc}", "run_dir=run", cwd=project)
    errors = show(project / "run")["metrics"]
    assert len(errors) == 8
    assert max(errors.values()) < 1e-14, errors


@pytest.mark.parametrize("nproc", [long(1), 3])
def test_micro_batches_are_added_in_the_fixed_tree(project, nproc):
    toolkit("train", "checks", "entry=checks.tree_sum", f"nproc={nproc}", "run_dir=run", cwd=project)
    wrong_elements = show(project / "run")["metrics"]
    assert wrong_elements == {f"of{count}": 0 for count in (1, 2, 3, 4, 5, 7, 8, 11, 16)}


def test_map_visits_each_item_once_with_its_own_randomness(project):
    for nproc in (1, 3):
        toolkit("train", "checks", "entry=checks.mapping", f"nproc={nproc}", f"run_dir={nproc}", cwd=project)
    shares = [path.read_text().split() for path in sorted((project / "3" / "output").glob("seen*"))]
    assert [len(share) for share in shares] == [34, 34, 33]
    assert [int(item) for share in shares for item in share] == list(range(101))
    assert show(project / "3")["metrics"] == show(project / "1")["metrics"]
    assert show(project / "3")["metrics"]["distinct"] == 404
