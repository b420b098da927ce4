"""A state that the loss hands to the next step."""

import pytest

from harness import rows


@pytest.mark.long
def test_the_manuals_rnn_learns_to_one_digest(loops):
    run = loops.through_kills(loops.recipe("nn.GRU"), [8])
    assert rows(run)[-1]["loss"] < 0.5 * rows(run)[0]["loss"]
    assert "Verified" in loops.toolkit("verify", run).output
