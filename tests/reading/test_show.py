"""toolkit show, on what training alone does not leave."""

import hashlib
import json
import random

import pytest
from reading.folders import as_json, command, script_run

from toolkit.record.metrics import latest_metrics


def test_a_script_has_the_digest_of_its_outputs(reference, tmp_path):
    run = script_run(reference, tmp_path / "script", {"model.pt": "weights"})
    summary = as_json("show", run)
    assert summary["digest"] == hashlib.sha256((run / "outputs.json").read_bytes()).hexdigest()
    assert (summary["status"], summary["step"], summary["metrics"]) == ("finished", 0, {})
    assert "model.pt" in command("show", run).out


@pytest.mark.parametrize("seed", range(8))
def test_latest_values_equal_those_of_a_plain_reading(tmp_path, seed):
    draw = random.Random(seed)
    rare = ["val/loss", "loss2", 'say "loss": 1', "é", "x" * 3000]
    rows = [
        {"step": step, "loss": draw.random()} | {name: f'"{step}": ' for name in rare if draw.random() < 0.001}
        for step in range(draw.choice([1, 40, 6000]))
    ]
    path = tmp_path / "metrics.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 9999, "torn": 1' * (seed % 2))

    def merged(some):
        return {name: value for row in some for name, value in row.items()}

    assert latest_metrics(path, {}) == merged(rows)
    assert latest_metrics(path, merged(rows[: len(rows) // 2])) == merged(rows)
