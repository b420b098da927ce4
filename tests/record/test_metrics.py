import json

from hypothesis import given, settings
from hypothesis import strategies as st

from toolkit.record.metrics import MetricsWriter, rows, rows_backwards, rows_from


@settings(derandomize=True, deadline=None, database=None)
@given(sizes=st.lists(st.integers(0, 12_000), max_size=12), torn=st.integers(0, 9_000))
def test_reading_backwards_finds_every_whole_row(tmp_path_factory, sizes, torn):
    path = tmp_path_factory.mktemp("metrics") / "metrics.jsonl"
    written = [{"step": step, "text": "x" * size} for step, size in enumerate(sizes)]
    path.write_bytes("".join(json.dumps(row) + "\n" for row in written).encode() + b"\0" * torn)
    found = list(rows_backwards(path))
    assert [row for row, _, _ in found] == written[::-1]
    assert all(json.loads(path.read_bytes()[start:end]) == row for row, start, end in found)


def test_a_resume_drops_later_rows_and_restores_a_lost_one(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"step": 1}\n{"step": 2}\n{"step": 3}\n{"step": 4')
    MetricsWriter(path, {"step": 2}).write({"step": 3, "again": True})
    assert list(rows(path)) == [{"step": 1}, {"step": 2}, {"step": 3, "again": True}]
    path.write_text('{"step": 1}\n{"st')
    MetricsWriter(path, {"step": 2, "loss": 1})
    assert path.read_text() == '{"step": 1}\n{"step": 2, "loss": 1}\n'


@settings(derandomize=True, deadline=None, database=None)
@given(count=st.integers(0, 40), step=st.integers(0, 42))
def test_bisection_finds_any_step(tmp_path_factory, count, step):
    path = tmp_path_factory.mktemp("metrics") / "metrics.jsonl"
    path.write_text("".join(json.dumps({"step": n, "text": "x" * (n % 7)}) + "\n" for n in range(count)) + '{"st')
    assert [row["step"] for row in rows_from(path, step)] == list(range(step, count))
