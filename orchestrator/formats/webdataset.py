"""Tar shards, as WebDataset writes them: neighbouring files with the same stem are one row.

`0001.jpg` and `0001.cls` give the columns `jpg` and `cls`, and the key `0001`.
"""

from __future__ import annotations

import io
import json
import posixpath
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Any, Self

import numpy as np
import pyarrow as pa

from orchestrator.formats.files import IMAGE_ENDINGS, File
from orchestrator.formats.in_memory import to_table

KEY = "__key__"
END = bytes(2 * tarfile.BLOCKSIZE)  # what follows an archive's last file

_HEADER_SAMPLES = 100  # how many are searched for the names of the columns
_INTEGERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_TEXTS = ("txt", "text", "transcript")


@dataclass
class Sample:
    key: str
    start: int  # the offsets of its files in the archive, once that is decompressed
    stop: int = 0
    files: dict[str, bytes] = field(default_factory=dict)  # by ending, such as "seg.png"


class TarReader:
    def __init__(self, file: File, chunk_bytes: int) -> None:
        self._file = file
        self._chunk_bytes = chunk_bytes

    def names(self) -> list[str]:
        with self._file.stream() as stream:
            return names_in(samples_in(stream))

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        names = self.names()
        with self._file.stream() as stream:
            for samples in batched(samples_in(stream), self._chunk_bytes):
                yield table_of(samples, columns, names)


def samples_in(stream: IO[bytes]) -> Iterator[Sample]:
    sample = None
    keys: set[str] = set()
    for member, data in _files_in(stream):
        folder, name = posixpath.split(member.name)
        stem, _, ending = name.partition(".")
        if not (stem and ending):  # such as the "._0001.jpg" that macOS adds
            continue
        key = posixpath.join(folder, stem)
        if sample is None or sample.key != key:
            if key in keys:
                raise ValueError(f"the files of {key!r} lie apart. Pack it with `tar --sort=name`")
            if sample:
                yield sample
            keys.add(key)
            sample = Sample(key, member.offset)
        if ending.lower() in sample.files:
            raise ValueError(f"it holds {member.name!r} twice")
        sample.files[ending.lower()] = data
        sample.stop = member.offset_data + member.size + -member.size % tarfile.BLOCKSIZE
    if sample:
        yield sample


def batched(samples: Iterable[Sample], size: int) -> Iterator[list[Sample]]:
    """Runs of samples that each take up about that many bytes."""
    batch: list[Sample] = []
    for sample in samples:
        batch.append(sample)
        if sample.stop - batch[0].start >= size:
            yield batch
            batch = []
    if batch:
        yield batch


def names_in(samples: Iterable[Sample]) -> list[str]:
    """The columns of the first samples. Each key of a JSON object is one, as in `json.label`."""
    first = list(islice(samples, _HEADER_SAMPLES))
    if not first:
        raise ValueError("it holds no files with names like 0001.jpg")
    pictures = max((_pictures_of(sample) for sample in first), key=len)
    names = set(pictures)
    for sample in first:
        for ending in sample.files.keys() - _pictures_of(sample):
            value = _decoded(sample, ending)
            names |= {f"{ending}.{key}" for key in value} if isinstance(value, dict) else {ending}
    return [KEY, *sorted(names)]


def table_of(samples: Sequence[Sample], columns: Sequence[str], names: Sequence[str]) -> pa.Table:
    """`names` are all of the archive's columns."""
    rows = [_row(sample, columns, names) for sample in samples]
    return pa.table({name: _column(name, [row.get(name) for row in rows]) for name in columns})


def _row(sample: Sample, columns: Sequence[str], names: Sequence[str]) -> dict[str, Any]:
    row: dict[str, Any] = {KEY: sample.key}
    for ending in sample.files:
        if ending in columns:
            row[ending] = _decoded(sample, ending)
        elif ending.endswith("json") and isinstance(value := _decoded(sample, ending), dict):
            row |= {f"{ending}.{key}": each for key, each in value.items()}
    # An archive may mix JPEG and PNG. Either one goes in the column that the first sample named.
    if strays := [ending for ending in _pictures_of(sample) if ending not in names]:
        lacking = [n for n in names if f".{n}" in IMAGE_ENDINGS and n not in sample.files]
        row |= {name: sample.files[ending] for name, ending in zip(lacking, strays, strict=False)}
    return row


def _pictures_of(sample: Sample) -> list[str]:
    return [ending for ending in sample.files if f".{ending}" in IMAGE_ENDINGS]


def _decoded(sample: Sample, ending: str) -> Any:
    """A file's value, by WebDataset's conventions. Images, and all else, stay bytes."""
    data, kind = sample.files[ending], ending.rpartition(".")[2]
    try:
        if kind in _INTEGERS:
            return int(data)
        if kind in _TEXTS:
            return data.decode("utf-8-sig")
        if kind == "json":
            return json.loads(data)
        if kind == "npy":
            return np.load(io.BytesIO(data), allow_pickle=False)[()]
    except (ValueError, EOFError) as error:
        raise ValueError(f"{sample.key}.{ending} is not a .{kind} file: {error}") from None
    return data


def _column(name: str, values: list[Any]) -> pa.Array:
    present = [value for value in values if value is not None]
    if not (present and isinstance(present[0], np.ndarray)):
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError) as error:
            raise ValueError(f"the values of {name!r} have no type in common: {error}") from None
    arrays = to_table({name: present}, "it")[name]
    is_absent = np.array([value is None for value in values])
    return arrays.take(pa.array(np.cumsum(~is_absent) - 1, mask=is_absent))


def _files_in(stream: IO[bytes]) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    try:
        with tarfile.open(fileobj=stream, mode="r|*", tarinfo=_CheckedInfo) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it keeps every header
                if member.islnk() or member.issym():
                    advice = "Pack it with `tar --dereference --hard-dereference`"
                    raise ValueError(f"{member.name!r} is a link. {advice}")
                if member.isfile() and (content := archive.extractfile(member)):
                    yield member, content.read()
    except tarfile.TarError as error:
        raise ValueError(f"it is damaged or cut short ({error})") from None


class _CheckedInfo(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end, and would silently lose rows."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"{error} at offset {archive.offset}") from None
