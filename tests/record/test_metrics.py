import json

from hypothesis import given, settings
from hypothesis import strategies as st

from toolkit.record.metrics import (
    MetricsWriter,
    latest_metrics,
    row_batches,
    rows,
    rows_backwards,
    rows_from,
    unequal_rows,
)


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


_TORN = [
    '{"step": 99, "x": 1, "y{"step": 9}',
    '{"step": 9},{"step": 9}',
    '{"step": true}',
    "[1]",
    "",
    "\0\0",
    '{"x": 1}',
]


@settings(derandomize=True, deadline=None, database=None)
@given(
    gaps=st.lists(st.lists(st.sampled_from(_TORN), max_size=2), min_size=1, max_size=6),
    end=st.sampled_from(["", '{"step": 9}', '{"step": 9} ', '{"step": 9}\r', '{"st']),
    cut=st.integers(0, 200),
)
def test_every_way_of_reading_passes_over_the_same_torn_lines(tmp_path_factory, gaps, end, cut):
    path, other = (tmp_path_factory.mktemp("metrics") / "metrics.jsonl" for _ in range(2))
    whole = [{"step": step, "x": step} for step in range(len(gaps))]
    lines = [line for gap, row in zip(gaps, whole, strict=True) for line in (*gap, json.dumps(row))]
    path.write_text("\n".join([*lines, end]))
    other.write_text("".join(json.dumps({"step": step}) + "\n" for step in range(10)))
    assert list(rows(path)) == whole
    assert [row for batch in (*row_batches(path, 0, cut), *row_batches(path, cut)) for row in batch] == whole
    assert [row for row, _, _ in rows_backwards(path)] == whole[::-1]
    assert list(rows_from(path, 2)) == whole[2:]
    assert latest_metrics(path, {}) == whole[-1]
    assert [row for row, _ in unequal_rows(path, other)] == [row for _, row in unequal_rows(other, path)] == whole
