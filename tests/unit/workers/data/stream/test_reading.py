"""Streaming each format from each store: the rows, the bytes that they cost, and faults."""

import os
import threading
import uuid

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from orchestrator.errors import JobError, OrchError
from orchestrator.references import is_uri
from orchestrator.storage import in_place, object_store
from tests.support.commands import eventually
from tests.support.streams import (
    WRITERS,
    column_of,
    feed_of,
    flat,
    picture,
    rows,
    setup_for,
    sources_of,
    upload,
    write,
)
from workers.data.stream import background

pytest_plugins = ["tests.support.stores", "tests.support.streams"]
pytestmark = pytest.mark.usefixtures("small_groups")


def placed(folder, location):
    return upload(folder, location) if is_uri(location) else folder


def in_s3(s3, folder):
    return upload(folder, s3.uri(uuid.uuid4().hex))


def assert_has_the_rows(source, table, form):
    x_name, label = ("npy", "cls") if form.startswith("tar") else ("x", "label")
    feed = feed_of(setup_for(source, label=label))
    ids, x, labels = (flat(column_of(feed, name)) for name in ("id", x_name, label))
    assert sorted(ids) == list(range(len(table))) != ids
    assert x == table["x"].take(ids).to_pylist()
    assert labels == table["label"].take(ids).to_pylist()


@pytest.mark.parametrize("form", WRITERS)
def test_each_format_gives_every_row_once(tmp_path, form):
    assert_has_the_rows(write(tmp_path / "rows", rows(), form), rows(), form)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["parquet", "feather", "arrow", "tfrecord", "tar"])
def test_and_so_it_does_from_a_bucket(tmp_path, form, uri):
    source = upload(write(tmp_path / "rows", rows(130), form, 50), uri)
    assert_has_the_rows(source, rows(130), form)


@pytest.mark.parametrize("form", ["feather", "arrow"])
def test_arrow_files_may_have_dictionaries(tmp_path, form):
    words = pa.array([f"word {number % 7}" for number in range(360)])
    folder = write(tmp_path / "rows", rows().append_column("w", words.dictionary_encode()), form)
    feed = feed_of(setup_for(folder))
    assert flat(column_of(feed, "w")) == words.take(flat(column_of(feed))).to_pylist()


def test_and_the_views_that_polars_writes(tmp_path):
    kind = pa.struct({"bytes": pa.binary_view(), "path": pa.string_view()})
    images = pa.array([{"bytes": picture(n), "path": None} for n in range(130)], kind)
    words = pa.array([f"word {n}" for n in range(130)], pa.string_view())
    folder = write(tmp_path / "rows", pa.table({"image": images, "w": words}), "feather")
    feed = feed_of(setup_for(folder, image={"size": 1, "channels": 1}))
    found = flat(column_of(feed, "w"))
    assert sorted(found) == sorted(words.to_pylist())
    assert found == [f"word {pixel}" for pixel in np.ravel(flat(column_of(feed, "image")))]


def test_partitions_and_other_spellings_read_as_when_prepared(tmp_path):
    write(tmp_path / "rows/year=2020", rows(40))
    write(tmp_path / "rows/year=2021", rows(40).rename_columns(["ID", "Label", "x"]))
    streamed, prepared = (
        feed_of(setup_for(tmp_path / "rows", shuffle=False, stream=stream, label="label"))
        for stream in (True, False)
    )
    assert streamed.names == prepared.names == ["id", "label", "x", "year"]
    assert all(column_of(streamed, name) == column_of(prepared, name) for name in streamed.names)


def test_a_folder_of_images_is_mixed_although_it_is_sorted(tmp_path, location):
    for number in range(80):
        path = tmp_path / f"images/{'ab'[number // 40]}/{number:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(number))
    source = placed(tmp_path / "images", location)
    feed = feed_of(setup_for(source, 1, 20, epochs=1, label="label", image={"size": 2}))
    steps = [feed.batch(step, 0).arrays for step in range(4)]
    numbers = np.concatenate([pixels[:, 0, 0, 0] for pixels, _ in steps])
    assert sorted(numbers) == list(range(80))
    assert [label for _, labels in steps for label in labels] == ["ab"[n // 40] for n in numbers]
    assert all(set(labels) == {"a", "b"} for _, labels in steps)


@pytest.mark.slow
class TestDownloads:
    @pytest.fixture
    def source(self, tmp_path, s3):
        folder = write(tmp_path / "rows", rows(2400, 256), group_rows=40, file_rows=800)
        self.size = sum(path.stat().st_size for path in folder.iterdir())
        return in_s3(s3, folder)

    def sent_during(self, s3, setup, steps, held):
        before = s3.sent
        feed = feed_of(setup)
        column_of(feed, steps=steps, shards=held)
        feed._data.background.close(wait=True)
        return (s3.sent - before) / self.size

    def test_workers_together_download_the_data_once(self, s3, source):
        setup = setup_for(source, 4, 64, epochs=1, cache_limit=0, label="label")
        shares = [self.sent_during(s3, setup, range(38), range(s, s + 1)) for s in range(4)]
        assert max(shares) < 0.3 and 0.99 < sum(shares) < 1.1

    def test_a_worker_that_joins_reads_no_earlier_data(self, s3, source):
        setup = setup_for(source, 4, 64, epochs=1, cache_limit=0, label="label")
        before = s3.sent
        feed_of(setup).examples().batches(0)
        assert s3.sent == before
        assert self.sent_during(s3, setup, range(34, 38), range(4)) < 0.25

    def test_the_cache_serves_later_epochs_within_its_limit(self, s3, source, small_groups):
        setup = setup_for(source, 2, 64, epochs=1, cache_limit="1.3MB")
        first, second = (self.sent_during(s3, setup, range(38), range(2)) for _ in range(2))
        assert 1.2e6 < sum(path.stat().st_blocks * 512 for path in small_groups.iterdir()) <= 1.3e6
        assert second < 0.6 < first

    def test_what_earlier_runs_left_makes_way(self, s3, source, small_groups):
        small_groups.mkdir()
        for number in range(20):
            (small_groups / str(number)).write_bytes(bytes(100_000))
            os.utime(small_groups / str(number), (number, number))
        column_of(feed_of(setup_for(source, 2, 64, epochs=1, cache_limit="1.3MB")))
        assert 1.2e6 < sum(path.stat().st_blocks * 512 for path in small_groups.iterdir()) <= 1.3e6
        assert not (small_groups / "19").exists()

    def test_a_damaged_cache_changes_no_row(self, source, small_groups):
        setup = setup_for(source, 2, 64, epochs=1)
        expected = column_of(feed_of(setup), "x")
        for path in small_groups.iterdir():
            with path.open("r+b") as file:
                file.seek(path.stat().st_size // 2)
                file.write(bytes(8))
        assert column_of(feed_of(setup), "x") == expected

    def test_a_second_scan_of_records_reads_only_its_sample(self, tmp_path, s3):
        source = in_s3(s3, write(tmp_path / "rows", rows(), "tfrecord"))
        setup_for(source)
        s3.reset()
        setup_for(source, seed=1)
        assert not [each for each in s3.requests if each.startswith("GET") and "part-2" in each]


class TestTrouble:
    def test_a_file_that_changes_is_refused_by_its_version(self, tmp_path, location):
        folder = write(tmp_path / "rows", rows())
        setup = setup_for(placed(folder, location), cache_limit=0)
        path = folder / "part-1.parquet"
        path.write_bytes(path.read_bytes().replace(b"arrow", b"arrox"))
        os.utime(path, (1, 1))
        placed(folder, location)
        with pytest.raises(JobError, match=r"part-\d.parquet.* has changed since the run began"):
            column_of(feed_of(setup))

    def test_a_file_that_is_gone_is_named(self, tmp_path):
        setup = setup_for(write(tmp_path / "rows", rows()))
        (tmp_path / "rows/part-2.parquet").unlink()
        with pytest.raises(JobError, match=r"part-2\.parquet is gone from the node"):
            column_of(feed_of(setup))

    @pytest.fixture
    def sources(self, tmp_path, s3, monkeypatch):
        monkeypatch.setattr(object_store, "_FIRST_PAUSE", 0.01)
        self.setup = setup_for(in_s3(s3, write(tmp_path / "rows", rows())), 1, cache_limit=0)
        return sources_of(self.setup)

    def test_a_failing_store_is_retried_and_reported(self, s3, sources):
        s3.fail(3)
        assert sorted(flat(column_of(feed_of(self.setup, sources.train)))) == list(range(360))
        assert "503" in sources.store_warnings["failing store"]

    def test_a_store_that_stays_down_ends_the_run(self, s3, sources, monkeypatch):
        monkeypatch.setattr(in_place, "PATIENCE", 0.05)
        s3.fail(10**6)
        with pytest.raises(OrchError, match=r"can't read s3://.*part-\d.parquet, after 0.05 s"):
            column_of(feed_of(self.setup, sources.train))

    def test_a_slow_store_is_reported_while_it_is_waited_for(self, s3, sources, monkeypatch):
        monkeypatch.setattr(background, "SLOW_SECONDS", 0.1)
        released = threading.Event()
        s3.meddle = lambda request: released.wait(30) and None
        reading = threading.Thread(target=feed_of(self.setup, sources.train).batch, args=(0, 0))
        reading.start()
        eventually(lambda: "slow store" in sources.store_warnings)
        released.set()
        reading.join()

    @pytest.mark.parametrize("form", WRITERS)
    def test_a_file_that_is_cut_short_is_refused_before_the_first_step(self, tmp_path, form):
        folder = write(tmp_path / "rows", rows(), form)
        path = folder / f"part-2.{form}"
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 1024 * 512])
        with pytest.raises(JobError, match=r"part-2\."):
            setup_for(folder)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda t: t.drop_columns("x"), "lacks a column 'x'"),
            (lambda t: t.set_column(1, "label", [[0] * 5 + [None]]), "row 6: .*missing value"),
        ],
    )
    def test_so_is_a_late_file_that_lacks_a_column_or_a_label(self, tmp_path, change, message):
        folder = write(tmp_path / "rows", rows())
        parquet.write_table(change(rows(6)), folder / "part-9.parquet")
        with pytest.raises(JobError, match=f"part-9.parquet.*{message}"):
            setup_for(folder, label="label")

    @pytest.mark.parametrize(
        ("column", "message"),
        [
            ({"id": ["seven"]}, "'id' holds text, but the first rows hold numbers"),
            ({"x": [[1.0]]}, r"'x' has another shape .*data.max_length: \{x: LENGTH\}"),
        ],
    )
    def test_rows_unlike_the_sample_are_refused_when_read(self, tmp_path, column, message):
        folder = write(tmp_path / "rows", rows())
        parquet.write_table(pa.table(rows(1).to_pydict() | column), folder / "part-9.parquet")
        with pytest.raises(JobError, match=f"part-9.parquet: column {message}"):
            column_of(feed_of(setup_for(folder)))

    def test_a_late_fraction_among_integers_is_kept(self, tmp_path):
        folder = write(tmp_path / "rows", rows())
        parquet.write_table(pa.table(rows(1).to_pydict() | {"id": [0.5]}), folder / "z.parquet")
        assert sorted(flat(column_of(feed_of(setup_for(folder))))) == [0, 0.5, *range(1, 360)]
