"""LMDB databases of images, in the layouts of Caffe, of LSUN and of text recognition datasets."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import lmdb
import numpy as np
import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from orchestrator.errors import JobError
from orchestrator.formats.chunking import chunked
from orchestrator.formats.files import File
from orchestrator.formats.webdataset import KEY
from orchestrator.references import is_uri

_COUNT = b"num-samples"  # the key that marks the layout of `image-000000001` and `label-000000001`
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF", b"BM", b"GIF8", b"II*\0", b"MM\0*")
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")

Row = dict[str, Any]

# A process may have each database open only once.
_open: WeakValueDictionary[tuple[str, int], Any] = WeakValueDictionary()
_opening = threading.Lock()


class LmdbReader:
    """Its columns are `__key__`; `image`, a file's bytes; and `label`, if the records have one."""

    def __init__(self, file: File, chunk_bytes: int) -> None:
        if is_uri(file.name):
            raise JobError(f"{file.name} is an LMDB database, which must be on a disk. Copy it.")
        self._name = file.name
        self._chunk_bytes = chunk_bytes

    def names(self) -> list[str]:
        with closing(self._rows()) as rows:
            if (first := next(rows, None)) is None:
                raise JobError(f"{self._name} has no records.")
        return list(first)

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        names = self.names()
        for rows in chunked(self._rows(), lambda row: len(row["image"]), self._chunk_bytes):
            for row in rows:
                if list(row) != names:
                    raise self._error(row[KEY], "is not of the same kind as the first")
            yield pa.Table.from_pylist(rows)

    def _rows(self) -> Generator[Row, None, None]:
        try:
            database = _opened(self._name)
            with database.begin() as records:
                if (count := records.get(_COUNT)) is not None:
                    yield from self._numbered(records, int(count))
                else:
                    yield from (self._row(_text(key), value) for key, value in records.cursor())
        except lmdb.Error as error:
            raise ValueError(error) from None

    def _numbered(self, records: Any, count: int) -> Iterator[Row]:
        first = 0 if records.get(b"image-000000000") else 1
        for number in range(first, first + count):
            keys = [f"{kind}-{number:09}" for kind in ("image", "label")]
            image, label = (records.get(key.encode()) for key in keys)
            if image is None or label is None:
                key = keys[0] if image is None else keys[1]
                raise self._error(key, f"is missing, though num-samples is {count:,}")
            yield {KEY: keys[0], "image": image, "label": label.decode()}

    def _row(self, key: str, value: bytes) -> Row:
        if value.startswith(_IMAGE_STARTS):
            return {KEY: key, "image": value}
        if value.startswith(_PICKLE_STARTS):
            raise self._error(
                key,
                "is a pickle, which could run any code. Read the database in a function of your "
                "own, and name that as the source",
            )
        try:
            datum = _datum_class().FromString(value)
        except message.DecodeError:
            datum = None
        if not (datum and datum.data):
            raise self._error(key, "is neither an image file nor a Caffe Datum of bytes")
        image = datum.data if datum.encoded else self._as_file(key, datum)
        label = {"label": datum.label} if datum.HasField("label") else {}
        return {KEY: key, "image": image, **label}

    def _as_file(self, key: str, datum: Any) -> bytes:
        """Caffe stores raw pixels channel by channel, and colours in OpenCV's order: BGR."""
        from PIL import Image as Pillow

        shape = datum.channels, datum.height, datum.width
        if datum.channels not in (1, 3) or np.prod(shape) != len(datum.data):
            problem = f"has {len(datum.data):,} bytes, which are no image of the shape {shape}"
            raise self._error(key, problem)
        planes = np.frombuffer(datum.data, np.uint8).reshape(shape)
        pixels = planes[0] if datum.channels == 1 else planes[::-1].transpose(1, 2, 0)
        file = io.BytesIO()
        Pillow.fromarray(pixels).save(file, "BMP")
        return file.getvalue()

    def _error(self, key: str, problem: str) -> JobError:
        return JobError(f"{self._name}: the record {key!r:.60} {problem}.")


def _opened(path: str) -> Any:
    status = os.stat(path)
    identity = os.path.realpath(path), status.st_ino
    with _opening:
        if (database := _open.get(identity)) is None:
            database = lmdb.open(path, subdir=False, readonly=True, lock=False)
            _open[identity] = database
    # To read a mapped page that the file lacks would kill the process.
    needed = (database.info()["last_pgno"] + 1) * database.stat()["psize"]
    if status.st_size < needed:
        raise ValueError(f"it is cut short, at {status.st_size:,} of {needed:,} bytes")
    return database


def _text(key: bytes) -> str:
    return key.decode(errors="backslashreplace")


@cache
def _datum_class() -> Any:
    """The protobuf class of Caffe's `Datum`, without its floats."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto")
    datum = file.message_type.add(name="Datum")
    for name, number, kind in [
        ("channels", 1, field.TYPE_INT32),
        ("height", 2, field.TYPE_INT32),
        ("width", 3, field.TYPE_INT32),
        ("data", 4, field.TYPE_BYTES),
        ("label", 5, field.TYPE_INT32),
        ("encoded", 7, field.TYPE_BOOL),
    ]:
        datum.field.add(name=name, number=number, type=kind, label=field.LABEL_OPTIONAL)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Datum"))
