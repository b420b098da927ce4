"""Batch samplers, and sizes that change in the loop."""

import json
from statistics import mean

import pytest

from harness import long, rows


@pytest.mark.parametrize("backend", ["exact", long("fsdp")])
def test_samplers_and_sizes_that_change_give_one_digest_and_lose_no_sample(loops, backend):
    run = loops.through_kills("sampled.three_loaders", [5], f"backend={backend}", then=("nproc=3", "workers=1"))
    batches = {name: [json.loads(row[name]) for row in rows(run)] for name in ("listed", "indexed", "stream")}
    samples = {name: [index for batch in each for part in batch for index in part] for name, each in batches.items()}
    lengths = {name: [list(map(len, batch)) for batch in each[:4]] for name, each in batches.items()}
    assert lengths == {
        "listed": [[4, 4, 4, 4], [4, 3, 4, 4], [4, 4, 4], [3, 3, 3]],
        "indexed": [[2], [2], [3], [3]],
        "stream": [[2], [2], [3, 3, 3], [3, 3, 3]],
    }
    epochs = [samples["listed"][start : start + 23] for start in (0, 23, 46)]
    assert [sorted(each) for each in epochs] == [list(range(23))] * 3
    assert epochs[0] != epochs[1] != epochs[2]
    assert (samples["indexed"], samples["stream"]) == (list(range(22)), list(range(58)))
    assert rows(run)[1]["listed/mean"] == pytest.approx(mean(samples["listed"][16:31]))
    assert "is read again" not in (run / "logs/launcher.log").read_text()


@pytest.mark.long
@pytest.mark.parametrize("backend", ["exact", "fsdp"])
@pytest.mark.parametrize("marker", ["class ByTokens", "data.batch_size *= 2"])
def test_the_manuals_recipes_learn_to_one_digest(loops, marker, backend):
    run = loops.through_kills(loops.recipe(marker), [8], f"backend={backend}")
    assert rows(run)[-1]["loss"] < 0.5 * rows(run)[0]["loss"]
    assert "Verified" in loops.toolkit("verify", run).output


@pytest.mark.long
def test_mistakes_are_named(loops):
    messages = json.loads((loops.train("sampled.mistakes") / "result.json").read_text())
    assert {expected: found for expected, found in messages.items() if expected not in found} == {}
    assert "gave the ranks different lists" in loops.refused("sampled.split_by_rank", "nproc=2")
