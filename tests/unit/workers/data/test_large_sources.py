"""Preparing more than a window holds: mixing, the size of blocks, the disk, and downloads."""

import shutil
import uuid

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

from orchestrator.errors import JobError
from orchestrator.formats.files import File
from orchestrator.storage.object_store import ObjectStore
from tests.support.streams import (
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
from workers.data import block_file, blocks, disk_room
from workers.data.block_file import BlockFile
from workers.data.order import Order

pytest_plugins = ["tests.support.stores"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 800)
    monkeypatch.setattr(blocks, "WINDOW_BLOCKS", 16)


def prepared(source, **settings):
    return setup_for(source, stream=False, **settings)


def sorted_file(folder, count):
    table = pa.table({"id": np.arange(count), "label": np.arange(count) * 10 // count})
    parquet.write_table(table, folder / "sorted.parquet")
    return folder / "sorted.parquet"


@pytest.mark.parametrize("count", [10_000, 40_000], ids=["one pass", "two passes"])
def test_sorted_rows_give_batches_as_mixed_as_a_whole_shuffle_would(tmp_path, count):
    feed = feed_of(prepared(sorted_file(tmp_path, count), shards=1, batch_size=500))
    steps = column_of(feed)
    assert sorted(flat(steps)) == list(range(count))
    classes = np.array([np.bincount(np.array(ids) * 10 // count, minlength=10) for (ids,) in steps])
    assert classes.std() < 1.25 * np.sqrt(500 * 0.1 * 0.9)  # a binomial's


def test_rows_that_fit_a_window_keep_the_order_of_the_release(tmp_path):
    feed = feed_of(prepared(sorted_file(tmp_path, 1600), seed=5))
    ((_, expected),) = Order([100] * 16, 16, seed=5).locate(0, range(1600))
    assert flat(column_of(feed)) == expected.tolist()


def test_rows_that_are_not_shuffled_are_not_mixed(tmp_path):
    feed = feed_of(prepared(sorted_file(tmp_path, 5000), shuffle=False))
    assert flat(column_of(feed)) == list(range(5000))


def test_a_mixed_row_is_still_blamed_by_its_place_in_its_file(tmp_path):
    data = sources_of(prepared(write(tmp_path / "rows", rows()))).train
    assert data.load([0])["id"].tolist() != list(range(data.counts[0]))
    assert data.first("id", lambda id_: id_ == 250).endswith("part-2.parquet, row 11, holds 250")


def test_so_is_a_row_of_small_files_that_were_converted_together(tmp_path):
    folder = write(tmp_path / "rows", rows(50, 1), file_rows=10)
    data = sources_of(prepared(folder)).train
    assert data.load(range(len(data.counts)))["id"].tolist() == list(range(50))
    assert data.first("id", lambda id_: id_ == 30).endswith("part-3.parquet, row 1, holds 30")
    gap = rows(10, 1).set_column(0, "id", [[*range(9), None]])
    parquet.write_table(gap, folder / "part-3.parquet")
    with pytest.raises(JobError, match=r"part-3\.parquet, row 10: column 'id' has a missing"):
        _ = sources_of(prepared(folder)).train
    stamps = sources_of(prepared(folder, missing="drop")).train.stamps.values()
    assert [stamp.get("dropped", 0) for stamp in stamps] == [0, 0, 0, 1, 0]


def test_mixing_keeps_lists_text_and_exact_integers(tmp_path):
    count = 600
    columns = {
        "id": list(range(count)),
        "list": [[n] * (n % 4) for n in range(count)],
        "text": [f"row {n}" for n in range(count)],
        "large": [None if n == 300 else 2**60 + n for n in range(count)],
        "flag": [n % 3 == 0 for n in range(count)],
    }
    folder = write(tmp_path / "rows", pa.table(columns))
    data = sources_of(prepared(folder, missing="keep")).train
    found = data.load(range(len(data.counts)))
    order = np.argsort(found["id"])
    assert order.tolist() != columns["id"] and found["flag"].dtype == bool
    assert [row.tolist() for row in found.pop("list")[order]] == columns.pop("list")
    assert {name: array[order].tolist() for name, array in found.items()} == columns


@pytest.mark.parametrize("count", [1500, 5000])
def test_a_worker_holds_only_its_own_shards_rows(tmp_path, count):
    setup = prepared(sorted_file(tmp_path, count), shards=4, batch_size=64)
    steps = range(2 * feed_of(setup).steps_per_epoch)
    whole, part = feed_of(setup), feed_of(setup)
    expected = [shards[1:2] for shards in column_of(whole, steps=steps)]
    assert column_of(part, steps=steps, shards=range(1, 2)) == expected
    for feed, held in (whole, range(4)), (part, range(1, 2)):
        feed.batches(0, held)
    in_whole, in_part = (len(feed._reader._loaded.columns["id"]) for feed in (whole, part))
    assert in_part == pytest.approx(in_whole / 4, rel=0.05)


@pytest.mark.parametrize(("run_format", "most_rows"), [(1, 12), (2, 2)])
def test_blocks_keep_their_size_when_rows_grow_longer(tmp_path, run_format, most_rows):
    texts = np.array([""] * 64 + ["x" * 1000] * 100, object)
    block_file.write(tmp_path, [("texts", {"text": texts})], {}, run_format)
    data = BlockFile.open(tmp_path)
    assert max(data.counts[6:]) == most_rows
    assert data.load(range(len(data.counts)))["text"].tolist() == texts.tolist()


def test_a_source_too_large_for_the_disk_is_refused_long_before_it_is_full(tmp_path, monkeypatch):
    folder = write(tmp_path / "rows", rows(1200))
    usage = shutil.disk_usage(tmp_path)._replace(free=40_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(disk_room, "_CHECK_BYTES", 5000)
    monkeypatch.setattr(disk_room, "_LEFT_FREE", 0)
    notes = []
    sources = sources_of(prepared(folder), notes.append)
    with pytest.raises(JobError, match=r"Set data\.stream: true"):
        _ = sources.train
    assert len(notes) <= 2  # of 10 files


@pytest.mark.slow
@pytest.mark.parametrize("form", ["csv", "parquet", "images"])
def test_a_file_in_a_bucket_is_downloaded_once(tmp_path, s3, form, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 20)
    (folder := tmp_path / "rows").mkdir()
    table = pa.table({"x": np.random.default_rng(0).random(30_000)})
    for number in range(20):
        if form == "images":
            (folder / f"{number}.bmp").write_bytes(picture(number, "BMP") + bytes(20_000))
        else:
            {"csv": csv.write_csv, "parquet": parquet.write_table}[form](
                table, folder / f"{number}.{form}"
            )
    source = upload(folder, s3.uri(uuid.uuid4().hex))
    s3.reset()
    image = {"size": 2} if form == "images" else None
    assert sources_of(prepared(source, image=image)).train.rows == (20 if image else 600_000)
    assert 1 <= s3.sent / sum(path.stat().st_size for path in folder.iterdir()) < 1.2


def test_preparing_asks_for_each_file_s_version_once(tmp_path, monkeypatch):
    asked, look_up = [], File._look_up_status
    monkeypatch.setattr(File, "_look_up_status", lambda file: asked.append(file) or look_up(file))
    assert sources_of(prepared(write(tmp_path / "rows", rows()))).train.rows == 360
    assert len(asked) == len(set(asked)) == 3


@pytest.mark.parametrize("is_remote", [False, True])
def test_an_image_that_changes_is_read_again_though_the_first_file_is_empty(
    tmp_path, s3, is_remote
):
    (folder := tmp_path / "rows").mkdir()
    table = pa.table({"file": ["a.png"]})
    parquet.write_table(table.slice(0, 0), folder / "part-0.parquet")
    parquet.write_table(table, folder / "part-1.parquet")
    uri = upload(folder, s3.uri(uuid.uuid4().hex))
    for value, form in (1, "PNG"), (2, "BMP"):
        (folder / "a.png").write_bytes(picture(value, form))
        ObjectStore(uri).write("a.png", picture(value, form))
        data = sources_of(prepared(uri if is_remote else folder, image={"size": 1})).train
        assert data.load([0])["file"].ravel().tolist() == [value] * 3
