"""Rows a second from a feed alone: orch's, `tf.data`'s and Grain's. Each shuffles, and batches."""

import io
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from stream_data import PHOTO_SIDE

BATCH = 256
SHUFFLE_ROWS = 4096  # the peers' buffer
SECONDS = 8  # or one epoch


def rate(feed: str, source: str, side: int) -> float:
    """From the first batch on. `side` is the size to give images, or 0 if there are none."""
    batches = iter(globals()[feed](source, side))
    list(islice(batches, 1))
    start, rows = time.monotonic(), 0
    for _ in batches:
        rows += BATCH
        if time.monotonic() - start > SECONDS:
            break
    return rows / (time.monotonic() - start)


def ours(source: str, side: int) -> Iterator[Any]:
    import orchestrator as orch
    from orchestrator.protocols import Setup
    from workers.comm.communicator import LocalCommunicator
    from workers.data.feed import RowFeed
    from workers.data.prepare import Preparer
    from workers.data.sources import Sources

    data = {"train": source, "stream": True, "cache_limit": 0}
    data |= {"image": {"size": side}} if side else {}
    job = orch.Job(
        model="mlp",
        data=data | {"label": "label"},
        train={"epochs": 1, "batch_size": BATCH, "shards": 2},
    )
    rows = Sources(
        Setup(job.spec, job.validate(), "", 2), Preparer(print, "", lambda _: None)
    ).train
    feed = RowFeed(rows, job.spec, None, lambda columns: columns, training=True)
    return feed.stream(range(feed.steps_per_epoch), LocalCommunicator(2))


def tf_data(source: str, side: int, antialias: bool = False) -> Iterable[Any]:
    import tensorflow as tf

    label = {"label": tf.io.FixedLenFeature([], tf.int64)}
    threads = tf.data.AUTOTUNE

    def image_of(record: Any) -> Any:
        row = tf.io.parse_single_example(
            record, label | {"image": tf.io.FixedLenFeature([], tf.string)}
        )
        pixels = tf.io.decode_jpeg(row["image"], 3)
        if side != PHOTO_SIDE:
            pixels = tf.image.resize(pixels, (side, side), antialias=antialias)
        return row | {"image": tf.cast(pixels, tf.uint8)}

    def numbers_of(records: Any) -> Any:
        return tf.io.parse_example(records, label | {"x": tf.io.FixedLenFeature([250], tf.float32)})

    records = tf.data.TFRecordDataset(_files(source), num_parallel_reads=threads).shuffle(
        SHUFFLE_ROWS
    )
    if side:
        return records.map(image_of, threads).batch(BATCH).prefetch(threads)
    return records.batch(BATCH).map(numbers_of, threads).prefetch(threads)


def tf_data_antialiased(source: str, side: int) -> Iterable[Any]:
    """It then resizes with the filter that Pillow has, and so orch."""
    return tf_data(source, side, antialias=True)


def grain(source: str, side: int) -> Iterable[Any]:
    """For images, with two worker processes."""
    import grain

    files = grain.MapDataset.source(_files(source))
    is_parquet = _files(source)[0].endswith(".parquet")
    read = (
        grain.experimental.ParquetIterDataset
        if is_parquet
        else grain.experimental.TFRecordIterDataset
    )
    rows = grain.experimental.InterleaveIterDataset(files.map(read), cycle_length=4)
    rows = grain.experimental.WindowShuffleIterDataset(rows, window_size=SHUFFLE_ROWS, seed=0)
    rows = rows if is_parquet else rows.map(_parsed)
    batches = (rows.map(partial(_decoded, side)) if side else rows).batch(BATCH)
    return batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=2 if side else 0))


def _files(source: str) -> list[str]:
    return sorted(map(str, Path(source).iterdir()))


def _parsed(record: bytes) -> dict[str, Any]:
    from orchestrator.formats.tfrecord import _example

    features = _example().FromString(record).features.feature
    label = {"label": features["label"].int64_list.value[0]}
    if "image" in features:
        return label | {"image": features["image"].bytes_list.value[0]}
    return label | {"x": np.asarray(features["x"].float_list.value, np.float32)}


def _decoded(side: int, row: dict[str, Any]) -> dict[str, Any]:
    image = Image.open(io.BytesIO(row["image"])).resize((side, side), Image.Resampling.BILINEAR)
    return row | {"image": np.asarray(image)}
