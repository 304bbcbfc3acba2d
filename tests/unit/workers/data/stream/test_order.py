"""The order of a stream's rows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.streams import column_of, feed_of, flat, rows, setup_for, write
from workers.data.batching import Batching
from workers.data.stream import order

pytest_plugins = ["tests.support.streams"]
MB = 1 << 20
GROUPS = st.lists(st.tuples(st.integers(0, 40), st.integers(1, 200)), min_size=1, max_size=60)


@given(
    GROUPS.filter(lambda groups: any(rows for rows, _ in groups)),
    st.integers(1, 9),
    st.integers(1, 50),
    st.integers(0, 2**32 - 1),
)
def test_the_shards_lanes_hold_every_row_once_and_share_few_row_groups(groups, shards, size, seed):
    counts, sizes = [rows for rows, _ in groups], [size * MB for _, size in groups]
    batching = Batching(sum(counts), size, shards)
    quotas = [batching.rows_of(shard) for shard in range(shards)]
    lanes = order.shuffled(counts, sizes, quotas, seed, epoch=1)
    portions = [portion for lane in lanes for window in lane.windows for portion in window]
    taken = sorted((portion.group, row) for portion in portions for row in portion.rows)
    assert taken == [(group, row) for group, count in enumerate(counts) for row in range(count)]
    assert [lane.rows for lane in lanes] == quotas
    assert len(portions) < np.count_nonzero(counts) + shards
    at_positions = batching.shard_at(np.arange(sum(counts)))
    assert np.bincount(at_positions, minlength=shards).tolist() == quotas


def test_the_windows_in_use_together_span_the_files_evenly():
    """Of 640 row groups in 8 sorted classes, 32 are in use at a time."""
    lanes = order.shuffled([100] * 640, [4 * MB] * 640, [16_000] * 4, seed=1, epoch=0)
    assert {len(lane.windows) for lane in lanes} == {20}
    for windows in zip(*(lane.windows for lane in lanes), strict=True):
        classes = [portion.group // 80 for window in windows for portion in window]
        assert np.bincount(classes).tolist() == [4] * 8


@pytest.mark.usefixtures("small_groups")
class TestFeeds:
    @pytest.fixture
    def folder(self, tmp_path):
        return write(tmp_path / "rows", rows(350))

    def test_the_order_follows_the_seed_and_the_epoch(self, folder):
        feed = feed_of(setup_for(folder))
        first, second = (flat(column_of(feed, steps=range(22 * e, 22 * e + 22))) for e in (0, 1))
        assert sorted(first) == sorted(second) == list(range(350))
        assert first != second
        assert flat(column_of(feed_of(setup_for(folder, seed=1)))) != first

    def test_any_worker_can_start_any_shards_at_any_step(self, folder):
        setup = setup_for(folder)
        whole = column_of(feed_of(setup), steps=range(44))
        for first_step, held in (0, range(1)), (13, range(1, 3)), (21, range(2, 3)):
            found = column_of(feed_of(setup), steps=range(first_step, 44), shards=held)
            assert found == [shards[held.start : held.stop] for shards in whole[first_step:]]

    def test_unshuffled_rows_keep_their_order(self, folder):
        assert flat(column_of(feed_of(setup_for(folder, shuffle=False)))) == list(range(350))

    def test_the_order_of_a_release_stays_that_of_the_next(self, folder):
        """A paused run goes on with whatever version is installed then."""
        feed = feed_of(setup_for(folder, shards=2, batch_size=4, seed=7))
        assert column_of(feed, steps=[0, 174]) == [[[185, 183], [28, 282]], [[336, 2], [203, 210]]]
