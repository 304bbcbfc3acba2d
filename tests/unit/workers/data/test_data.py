"""From sources to batches: the order of rows, the cache, and memory."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from orchestrator.errors import JobError
from orchestrator.spec.job import Spec
from workers.data import blocks
from workers.data.feed import RowFeed
from workers.data.order import Order
from workers.data.prepare import Preparer
from workers.data.selection import Selection
from workers.data.summary import Summary

EVERYTHING = Selection(lambda names, origin: list(names), None)


def prepare(*sources, call=None, attempt="one", note=lambda _: None):
    return Preparer(call, attempt, note).prepare([str(s) for s in sources], EVERYTHING)


def feed_of(data, batch_size, shards, transform=None, seed=0):
    train = {"steps": 1, "batch_size": batch_size, "shards": shards}
    spec = Spec.parse({"model": "m.py:f", "seed": seed, "data": {"train": "t"}, "train": train})
    return RowFeed(data, spec, transform, lambda columns: columns, training=True)


def epoch_of(feed, shards, epoch=0):
    steps = range(epoch * feed.steps_per_epoch, (epoch + 1) * feed.steps_per_epoch)
    batches = (feed.batch(step, shard) for step in steps for shard in range(shards))
    return [row for batch in batches if batch.rows for row in batch.arrays[0].tolist()]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 40)
    monkeypatch.setattr(blocks, "WINDOW_BLOCKS", 4)


@pytest.fixture
def numbered(tmp_path, small_blocks):
    np.savez(tmp_path / "rows.npz", row=np.arange(203))
    return prepare(tmp_path / "rows.npz")


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=30).filter(sum),
    st.integers(1, 8),
    st.integers(1, 25),
    st.none() | st.integers(0, 2**32 - 1),
    st.integers(0, 5),
)
def test_an_epoch_visits_every_row_once_however_it_is_cut(counts, window, size, seed, epoch):
    starts, total = np.cumsum([0, *counts]), sum(counts)

    def rows(positions):
        found = []
        for held, indices in Order(counts, window, seed).locate(epoch, positions):
            assert len(held) <= window
            found += np.concatenate([np.arange(*starts[b : b + 2]) for b in held])[indices].tolist()
        return found

    whole = rows(range(total))
    assert (whole if seed is None else sorted(whole)) == list(range(total))
    cuts = (range(total)[start : start + size] for start in range(0, total, size))
    assert [row for cut in cuts for row in rows(cut)] == whole


def test_the_order_follows_the_seed_and_the_epoch_but_not_the_shards(numbered):
    first = epoch_of(feed_of(numbered, 16, 3), 3)
    assert sorted(first) == list(range(203)) != first
    assert epoch_of(feed_of(numbered, 16, 5), 5) == first
    assert epoch_of(feed_of(numbered, 16, 3), 3, epoch=1) != first
    assert epoch_of(feed_of(numbered, 16, 3, seed=1), 3) != first


def test_the_order_of_a_release_stays_that_of_the_next():
    """A paused run goes on with whatever version is installed then."""
    ((window, rows),) = Order([3, 3, 3, 3], 2, seed=7).locate(1, range(6))
    assert (window, rows.tolist()) == ((0, 3), [2, 4, 5, 1, 3, 0])


def test_a_transform_may_change_its_batch_and_draws_by_step_and_shard(numbered):
    def transform(batch, rng, training):
        batch["row"][:] = rng.integers(1 << 30, size=len(batch["row"]))
        return batch

    feed = feed_of(numbered, 8, 2, transform)
    drawn = [feed.batch(*place).arrays[0].tolist() for place in [(0, 0), (0, 1), (1, 0), (0, 0)]]
    assert drawn[0] == drawn[3] and len({tuple(each) for each in drawn}) == 3


@pytest.mark.parametrize(
    ("result", "message"), [(None, "must return the batch"), ({"row": [1]}, "has 1 rows")]
)
def test_a_transform_that_loses_the_batch_is_refused(numbered, result, message):
    with pytest.raises(JobError, match=message):
        feed_of(numbered, 8, 2, lambda *_: result).batch(0, 0)


def test_a_split_is_exact_and_shares_no_row(numbered):
    kept, held = (epoch_of(feed_of(part, 7, 2), 2) for part in numbered.split(0.25, seed=3))
    assert len(held) == 51 and sorted(kept + held) == list(range(203))
    with pytest.raises(JobError, match="leaves none"):
        numbered.split(0.001, seed=3)


def test_files_may_differ_in_their_types_of_number(tmp_path, small_blocks):
    (tmp_path / "a.csv").write_text("x,flag\n" + "1,true\n" * 12)
    (tmp_path / "b.jsonl").write_text('{"flag": 2, "x": 0.5}\n')
    data = prepare(tmp_path)
    columns = data.load(range(len(data.counts)))
    assert (columns["x"].tolist(), columns["flag"].tolist()) == ([1] * 12 + [0.5], [1] * 12 + [2])


def test_a_file_is_read_again_only_when_it_changes(tmp_path):
    path, notes = tmp_path / "rows.csv", []
    for text in "x\n1\n", None, "x\n2\n":
        if text:
            path.write_text(text)
        data = prepare(path, note=notes.append)
    assert len(notes) == 2 and data.load([0])["x"].tolist() == [2]


def test_a_function_runs_once_an_attempt_and_its_rows_are_stamped(tmp_path):
    values = iter([[1], [1], [2]])
    stamps = [
        prepare(f"{tmp_path}/m.py:f", call=lambda _: {"x": next(values)}, attempt=attempt).stamps
        for attempt in "aabc"
    ]
    assert stamps[0] == stamps[1] == stamps[2] != stamps[3]


def test_the_summary_agrees_with_numpy_and_survives_its_files(tmp_path, small_blocks):
    x = np.random.default_rng(0).normal(1e6, 2, (50, 2))
    np.savez(tmp_path / "rows.npz", x=x, y=np.arange(50) % 3, word=np.array(["b", "a"] * 25))
    summary = Summary.from_files(Summary.full(prepare(tmp_path), ["y"], seed=0).to_files())
    assert (summary.rows, summary.shapes["x"]) == (50, (2,))
    assert (summary.classes, summary.vocabularies) == ({"y": [0, 1, 2]}, {"word": ["a", "b"]})
    np.testing.assert_allclose([summary.mean["x"], summary.std["x"]], [x.mean(0), x.std(0)])
    np.testing.assert_array_equal(summary.sample["x"], x)


CAPPED = """
import resource, sys
from tests.unit.workers.data.test_data import blocks, feed_of, prepare

blocks.WINDOW_BLOCKS = 8
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
feed = feed_of(prepare(sys.argv[1]), 4096, 1)
total = sum(int(feed.batch(step, 0).arrays[0][:, 0].sum()) for step in range(feed.steps_per_epoch))
print(total, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
"""


@pytest.mark.slow
def test_data_streams_through_far_less_memory_than_it_fills(tmp_path):
    rows = pa.FixedSizeListArray.from_arrays(np.ones(256 << 15, np.float32), 256)  # 32 MiB
    table = pa.table({"x": rows})
    with parquet.ParquetWriter(tmp_path / "large.parquet", table.schema) as writer:
        for _ in range(24):
            writer.write_table(table)
    command = [sys.executable, "-c", CAPPED, tmp_path / "large.parquet"]
    total, megabytes = map(int, subprocess.check_output(command, timeout=300).split())
    assert total == 24 << 15 and megabytes < 768 / 3
