import json

import pytest


@pytest.mark.long
@pytest.mark.alone
def test_step_times(machine, record_property):
    """Steps can be timed beside a hand-written loop."""
    machine.toolkit("train", "step_times", *machine.one_rank, f"tiny={machine.kind != 'cuda'}", "run_dir=run")
    times = json.loads((machine.folder / "run/result.json").read_text())
    assert len(times) == 2
    assert all(seconds > 0 for each in times.values() for seconds in each.values())
    record_property("step_times", times)
