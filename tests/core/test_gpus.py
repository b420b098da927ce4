import pytest

from toolkit import ToolkitError
from toolkit.parallel.joining import assign_gpus


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (["abcd"] * 4, [0, 1, 2, 3]),
        (["a", "b", "c"], [0, 0, 0]),
        (["ab", "cd", "ab", "cd"], [0, 0, 1, 1]),
        (["ab", "ab", "xy", "xy"], [0, 1, 0, 1]),
        (["ab", "a"], [1, 0]),
    ],
)
def test_each_rank_gets_a_card_of_its_own(visible, expected):
    assert assign_gpus([list(each) for each in visible], may_share=False) == expected


def test_cards_are_shared_only_on_request_and_then_evenly():
    with pytest.raises(ToolkitError, match="share_gpus=true"):
        assign_gpus([["a"], ["a"]], may_share=False)
    assert assign_gpus([["a", "b"]] * 4, may_share=True) == [0, 1, 0, 1]
