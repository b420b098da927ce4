"""Neither the order of a folder nor a position in an open file reaches a result."""

import json
import random

import pytest

from harness import assert_same_run, long, rows


@pytest.fixture(scope="module", autouse=True)
def records(programs):
    (programs / "records.bin").write_bytes(random.Random(0).randbytes(300))


def test_every_way_to_list_a_folder_sorts_it(programs, train):
    names = [f"{number:02d}" for number in range(30)]
    (programs / "shelf").mkdir()
    for name in random.Random(0).sample(names, len(names)):
        (programs / "shelf" / name).touch()
    found = json.loads((train("files.listings") / "output/found.json").read_text())
    assert list(found.values()) == [names] * 7


@pytest.mark.parametrize("mode", ["rb", long("r+b")])
def test_workers_read_an_open_file_as_their_rank_does(train, mode):
    with_workers = train("files.open_records", f"way={mode}", "workers=3", resume=["workers=2"])
    assert_same_run(with_workers, train("files.open_records", f"way={mode}"))


def test_a_worker_leaves_its_ranks_position_alone(train):
    assert rows(train("files.own_workers")) == [{"step": 0, "rows": 200, "position": 7}]
