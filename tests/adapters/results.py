"""Read what the adapters' test programs leave behind."""

import json

import numpy as np

from harness import refused, rows


def result(run):
    return json.loads((run / "result.json").read_text())


def assert_same_weights(ours, theirs):
    assert theirs["moved"] > 0.01
    assert np.abs(np.subtract(ours["weights"], theirs["weights"])).max() < 1e-6


def refusal(programs, entry, preload):
    message = refused("train", "base.yaml", f"entry={entry}", "run_dir=refused", cwd=programs, preload=preload)
    assert not rows(programs / "refused")
    return message
