"""Small streams in every format, and feeds over them that need no model.

PYTEST_DONT_REWRITE
"""

import io
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import feather, parquet

from orchestrator.bundle.code import Code
from orchestrator.protocols import Setup
from orchestrator.spec.job import Spec
from orchestrator.storage.object_store import ObjectStore
from workers.data.feed import RowFeed
from workers.data.prepare import Preparer
from workers.data.sources import Sources, scanned
from workers.data.stream import order, sampling
from workers.data.stream.background import Background

FILE_ROWS = 120
GROUP_ROWS = 20


@pytest.fixture
def small_groups(monkeypatch, tmp_path):
    """A few kilobytes then make many row groups and windows, and are only sampled."""
    for module in "columnar", "records":
        monkeypatch.setattr(f"orchestrator.formats.row_groups.{module}.GROUP_BYTES", 2000)
    for name in "WINDOW_BYTES", "LEAST_WINDOW_BYTES", "UNSHUFFLED_WINDOW_BYTES":
        monkeypatch.setattr(order, name, 2 * order.REQUEST_BYTES)
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", 100)
    cache = tmp_path / "cache"
    cache.mkdir()
    monkeypatch.setenv("ORCH_CACHE", str(cache))
    opened, start = [], Background.__init__
    monkeypatch.setattr(Background, "__init__", lambda *a: opened.append(a[0]) or start(*a))
    yield cache / "stream"
    for each in opened:  # while the variables that name the test's own store are still set
        each.close(wait=True)


def rows(count=3 * FILE_ROWS, width=16):
    """They are sorted by their label."""
    number = np.arange(count)
    x = np.random.default_rng(0).normal(size=(count, width)).astype("float32")
    lists = pa.FixedSizeListArray.from_arrays(x.ravel(), width)
    return pa.table({"id": number, "label": number * 4 // count, "x": lists})


def write(folder, table, form="parquet", group_rows=GROUP_ROWS, file_rows=FILE_ROWS):
    folder.mkdir(parents=True, exist_ok=True)
    for number, start in enumerate(range(0, len(table), file_rows)):
        WRITERS[form](folder / f"part-{number}.{form}", table.slice(start, file_rows), group_rows)
    return folder


def _arrow_stream(path, table, group_rows):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=group_rows)


def _tfrecord(path, table, _):
    import tensorflow as tf

    def feature(value):
        values = value if isinstance(value, list) else [value]
        if isinstance(values[0], str | bytes):
            return {"bytes_list": {"value": list(map(tf.compat.as_bytes, values))}}
        return {"int64_list" if isinstance(values[0], int) else "float_list": {"value": values}}

    with tf.io.TFRecordWriter(str(path), "GZIP" if path.suffix == ".gz" else "") as writer:
        for row in table.to_pylist():
            features = {"feature": {name: feature(value) for name, value in row.items()}}
            writer.write(tf.train.Example(features=features).SerializeToString())


def _tar(path, table, _):
    files = {}
    for row in table.to_pylist():
        np.save(array := io.BytesIO(), np.float32(row["x"]))
        files[f"{row['id']}.id"] = str(row["id"]).encode()
        files[f"{row['id']}.cls"] = str(row["label"]).encode()
        files[f"{row['id']}.npy"] = array.getvalue()
    write_tar(path, files)


def write_tar(path, files):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


WRITERS = {
    "parquet": lambda path, table, rows: parquet.write_table(table, path, row_group_size=rows),
    "feather": lambda path, table, rows: feather.write_feather(table, path, chunksize=rows),
    "arrow": _arrow_stream,
    "tfrecord": _tfrecord,
    "tfrecord.gz": _tfrecord,
    "tar": _tar,
    "tar.gz": _tar,
}


def picture(value, form="PNG"):
    Image.fromarray(np.full((6, 6, 3), value, np.uint8)).save(data := io.BytesIO(), form)
    return data.getvalue()


def upload(folder, uri):
    for path in sorted(Path(folder).rglob("*.*")):
        ObjectStore(uri).write(str(path.relative_to(folder)), path.read_bytes())
    return uri


def setup_for(source, shards=3, batch_size=16, seed=0, epochs=3, **data):
    train = {"epochs": epochs, "batch_size": batch_size, "shards": shards}
    data = {"train": str(source), "stream": True} | data
    spec = Spec.parse({"model": "m.py:f", "seed": seed, "data": data, "train": train})
    setup = Setup(spec, Code("/", "/", {}, []), "one", cores=1, folder="/run")
    return replace(setup, scan=scanned(setup, lambda _: None)) if spec.data.stream else setup


def sources_of(setup, note=lambda _: None):
    return Sources(setup, Preparer(None, "one", note))


def feed_of(setup, rows=None, training=True):
    """As a new worker would make it."""
    rows = rows or sources_of(setup).train
    feed = RowFeed(rows, setup.spec, None, lambda columns: columns, training)
    feed.names = list(rows.dtypes)
    return feed


def column_of(feed, name="id", steps=None, shards=None):
    """For each step and shard, that column's values. By default, over one epoch."""
    place = feed.names.index(name)
    return [
        [batch.arrays[place].tolist() if batch.rows else [] for batch in feed.batches(step, shards)]
        for step in steps or range(feed.steps_per_epoch)
    ]


def flat(steps):
    return [value for shards in steps for values in shards for value in values]
