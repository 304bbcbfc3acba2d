"""TFRecord files of `tf.train.Example`, read without TensorFlow."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import IO, Any, NamedTuple, cast

import google_crc32c
import numpy as np
import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from orchestrator.errors import JobError
from orchestrator.formats.chunking import chunked
from orchestrator.formats.files import File

HEAD_BYTES = 12  # of a record: its length, and the checksum of that
_FRAME_BYTES = HEAD_BYTES + 4  # of a record, besides its data
_HEADER_RECORDS = 100  # how many records are searched for the names of the columns
_MIN_ARRAY_VALUES = 32  # a feature with this many numbers is converted through NumPy
_MAX_RECORD_BYTES = 1 << 30  # bytes in a record
_TYPES = {"bytes_list": pa.binary(), "float_list": pa.float32(), "int64_list": pa.int64()}


@dataclass
class Column:
    kind: str | None = None
    is_list: bool = False  # true if some record doesn't have exactly one value
    is_text: bool = True

    @property
    def type(self) -> pa.DataType:
        item_type = _TYPES[self.kind or "float_list"]
        if self.kind == "bytes_list" and self.is_text:
            item_type = pa.string()
        return pa.list_(item_type) if self.is_list else item_type


class Example(NamedTuple):
    start: int  # the offsets of its record
    stop: int
    features: Any


class TfRecord:
    def __init__(self, file: File, chunk_bytes: int) -> None:
        self._file = file
        self._chunk_bytes = chunk_bytes

    def names(self) -> list[str]:
        return names_in(self._examples(), self._file.name)

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Read the file twice, because only the last record may show that a feature is a list."""
        types = {name: Column() for name in columns}
        infer(types, self._examples(), self._file.name)
        # Records take far more memory as Python objects.
        for run in batched(self._examples(), self._chunk_bytes // 8):
            yield table_of(run, types)

    def _examples(self) -> Iterator[Example]:
        with decompressed(io.BufferedReader(self._file.stream())) as stream:
            yield from examples(stream, self._file.name)


def is_plain(head: bytes) -> bool:
    """Whether a file that starts with these bytes starts with a record."""
    return len(head) == HEAD_BYTES and int.from_bytes(head[8:], "little") == _checksum(head[:8])


def decompressed(stream: Any) -> IO[bytes]:
    """Detect compression from a buffered stream's first bytes.

    TensorFlow's GZIP and ZLIB options don't change the file's name.
    """
    head = stream.peek(HEAD_BYTES)[:HEAD_BYTES]
    is_zlib = head.startswith(b"\x78") and int.from_bytes(head[:2]) % 31 == 0
    if not is_plain(head) and (is_zlib or head.startswith(b"\x1f\x8b")):  # Arrow's gzip reads both
        return io.BufferedReader(pa.CompressedInputStream(stream, "gzip"))
    return cast(IO[bytes], stream)


def examples(stream: IO[bytes], origin: str, offset: int = 0) -> Iterator[Example]:
    """Parse a stream that starts at that offset of the file `origin`.

    A record is an 8-byte length, its 4-byte checksum, the data, and the data's 4-byte checksum.
    """
    while head := stream.read(HEAD_BYTES):
        if len(head) < HEAD_BYTES:
            raise _error(origin, offset, "is cut short. Copy or write the file again")
        length, checksum = struct.unpack("<QI", head)
        if checksum != _checksum(head[:8]):
            raise _error(origin, offset, "is damaged, or this is not a TFRecord file")
        if length > _MAX_RECORD_BYTES:
            raise _error(origin, offset, f"is over the limit of {_MAX_RECORD_BYTES >> 30} GiB")
        data, tail = stream.read(length), stream.read(4)
        if len(tail) < 4:
            raise _error(origin, offset, "is cut short. Copy or write the file again")
        if int.from_bytes(tail, "little") != _checksum(data):
            raise _error(origin, offset, "is damaged: it doesn't match its checksum")
        yield Example(offset, offset + _FRAME_BYTES + length, _parse_features(data, origin, offset))
        offset += _FRAME_BYTES + length


def batched(found: Iterable[Example], size: int) -> Iterator[list[Example]]:
    """Group the examples. A group ends once it has at least that many bytes of data."""
    return chunked(found, lambda example: example.stop - example.start - _FRAME_BYTES, size - 1)


def names_in(found: Iterable[Example], origin: str) -> list[str]:
    """Return the names sorted, because the features of an Example have no order."""
    first = list(islice(found, _HEADER_RECORDS))
    if not first:
        raise JobError(f"{origin} is empty.")
    return sorted({name for example in first for name in example.features})


def infer(types: Mapping[str, Column], found: Iterable[Example], origin: str) -> None:
    """Widen each column's type to fit these examples."""
    for offset, _, features in found:
        for name in filter(features.__contains__, types):
            column = types[name]
            kind = features[name].WhichOneof("kind")
            values = getattr(features[name], kind).value if kind else []
            if values and column.kind not in (None, kind):
                problem = f"has {name!r} as {kind}, but those before it as {column.kind}"
                raise _error(origin, offset, problem)
            if values:
                column.kind = kind
            if len(values) != 1:
                column.is_list = True
            if column.is_text and kind == "bytes_list":
                column.is_text = all(map(is_text, values))


def table_of(found: Iterable[Example], types: Mapping[str, Column]) -> pa.Table:
    cells: dict[str, list[Any]] = {name: [] for name in types}
    for _, _, features in found:
        for name, column in types.items():
            values = _values(features[name]) if name in features else None
            cells[name].append(values if column.is_list or values is None else values[0])
    return pa.table({name: pa.array(cells[name], column.type) for name, column in types.items()})


def _parse_features(data: bytes, origin: str, offset: int) -> Any:
    try:
        example = _example().FromString(data)
    except message.DecodeError:
        example = None
    if example is None or example.feature_lists or (data and not example.HasField("features")):
        problem = "is not a tf.train.Example. Parse it in a function that returns a Dataset"
        raise _error(origin, offset, problem)
    return example.features.feature


def _error(origin: str, offset: int, problem: str) -> JobError:
    return JobError(f"{origin}: the record at offset {offset} {problem}.")


def is_text(value: bytes) -> bool:
    try:
        return "\0" not in value.decode()
    except UnicodeDecodeError:
        return False


def _values(feature: Any) -> Any:
    """Return a feature's values. Many numbers become an array, to avoid an object for each."""
    kind = feature.WhichOneof("kind")
    values = getattr(feature, kind).value if kind else []
    if len(values) < _MIN_ARRAY_VALUES or kind == "bytes_list":
        return list(values)
    return np.asarray(values, np.float32 if kind == "float_list" else np.int64)


def _checksum(data: bytes) -> int:
    """Return the masked CRC-32C that TFRecord uses."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@cache
def _example() -> Any:
    """Build the protobuf class of `tf.train.Example` from its schema.

    The extra field `feature_lists` lets us recognize a `SequenceExample`, and refuse it.
    """
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")

    def declare(within: Any, name: str, repeated: bool = False, **fields: Any) -> Any:
        declared = within.add(name=name)
        for number, (key, kind) in enumerate(fields.items(), 1):
            typed = {"type_name": kind} if isinstance(kind, str) else {"type": kind}
            label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            declared.field.add(name=key, number=number, label=label, **typed)
        return declared

    for name, kind in (
        ("Bytes", field.TYPE_BYTES),
        ("Floats", field.TYPE_FLOAT),
        ("Ints", field.TYPE_INT64),
    ):
        declare(file.message_type, name, repeated=True, value=kind)
    feature = declare(
        file.message_type, "Feature", bytes_list="Bytes", float_list="Floats", int64_list="Ints"
    )
    feature.oneof_decl.add(name="kind")
    for each in feature.field:
        each.oneof_index = 0
    features = declare(
        file.message_type, "Features", repeated=True, feature="Features.FeatureEntry"
    )
    entry = declare(features.nested_type, "FeatureEntry", key=field.TYPE_STRING, value="Feature")
    entry.options.map_entry = True
    declare(file.message_type, "Example", features="Features", feature_lists=field.TYPE_BYTES)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
