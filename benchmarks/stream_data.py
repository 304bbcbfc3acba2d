"""The files that `streaming.py` reads."""

import io
import runpy
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet

FASHION = Path(__file__).parents[1] / "examples/fashion_mnist/model.py"
GROUP_BYTES = 4 << 20
PHOTO_SIDE = 256


def numbers(rows: int, width: int, seed: int = 0, is_sorted: bool = False) -> pa.Table:
    """Ten classes that overlap, so that the best accuracy is under a half."""
    random = np.random.default_rng(seed)
    labels = random.integers(10, size=rows)
    if is_sorted:
        labels.sort()
    centres = np.random.default_rng(0).normal(0, 1.3 / width**0.5, (10, width)).astype(np.float32)
    x = random.standard_normal((rows, width), np.float32) + centres[labels]
    return pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), width), "label": labels})


def tables(megabytes: int) -> Iterator[pa.Table]:
    return (numbers(50_000, 250, seed) for seed in range(megabytes // 50))


def clothes(form: str | None, copies: int) -> Iterator[pa.Table]:
    """Fashion-MNIST: as arrays of pixels, or as images in that format."""
    images, labels = _fashion()
    if form:
        column = pa.array([_encoded(Image.fromarray(image), form) for image in images])
    else:
        lines = pa.FixedSizeListArray.from_arrays(images.ravel(), 28)
        column = pa.FixedSizeListArray.from_arrays(lines, 28)
    return iter([pa.table({"image": column, "label": labels})] * copies)


def photos(count: int) -> Iterator[pa.Table]:
    """JPEGs of 256 x 256, each a collage of Fashion-MNIST, with about a photograph's detail."""
    images, labels = _fashion()
    tiles = images[: 500 * 48].reshape(500, 4, 4, 3, 28, 28).transpose(0, 1, 4, 2, 5, 3)
    collages = (Image.fromarray(each.reshape(112, 112, 3)) for each in tiles)
    files = [_encoded(each.resize((PHOTO_SIDE, PHOTO_SIDE)), "JPEG") for each in collages]
    part = pa.table({"image": files * 4, "label": labels[:2000].astype(np.int64)})
    return iter([part] * (count // 2000))


def write(folder: Path, parts: Iterator[pa.Table], form: str = "parquet") -> Path:
    folder.mkdir()
    writer = {"parquet": _write_parquet, "tfrecord": _write_tfrecord}[form]
    for number, table in enumerate(parts):
        writer(folder / f"part-{number:03}.{form}", table)
    return folder


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


@cache
def _fashion() -> tuple[np.ndarray, np.ndarray]:
    rows = runpy.run_path(str(FASHION))["train_rows"]()
    return rows["image"], rows["label"]


def _encoded(image: Image.Image, form: str) -> bytes:
    image.save(data := io.BytesIO(), form, quality=90)
    return data.getvalue()


def _write_parquet(path: Path, table: pa.Table) -> None:
    rows = max(1, GROUP_BYTES * len(table) // table.nbytes)
    has_bytes = table[0].type == pa.binary()  # with a dictionary, copies of an image would be free
    is_pixels = table.column_names[0] == "image" and not has_bytes
    parquet.write_table(table, path, row_group_size=rows, use_dictionary=is_pixels)


def _write_tfrecord(path: Path, table: pa.Table) -> None:
    import tensorflow as tf

    name = table.column_names[0]
    with tf.io.TFRecordWriter(str(path)) as writer:
        for value, label in zip(table[0].to_numpy(), table["label"].to_pylist(), strict=True):
            example = tf.train.Example()
            features = example.features.feature
            features["label"].int64_list.value.append(label)
            if isinstance(value, bytes):
                features[name].bytes_list.value.append(value)
            else:
                features[name].float_list.value.extend(value.tolist())
            writer.write(example.SerializeToString())
