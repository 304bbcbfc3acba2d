"""Expanding a source, as the job names it (a file, folder, glob or URI), into its files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import pyarrow as pa

from orchestrator.errors import JobError, listed
from orchestrator.formats import managed
from orchestrator.formats.files import (
    AUDIO_ENDINGS,
    COMPRESSIONS,
    IMAGE_ENDINGS,
    KINDS,
    AudioFolder,
    File,
    ImageFolder,
)
from orchestrator.formats.listing import Listing, list_source
from orchestrator.formats.partitions import partitions_of
from orchestrator.protocols import RUN_FORMAT

_ENDINGS = listed([*KINDS, ".tar"], 20)
_TRANSCRIPT_ENDINGS = (".txt", ".phn", ".wrd")
_ARCHIVES = (*COMPRESSIONS, ".xz", ".lzma", ".zip", ".7z", ".lz4", ".snappy", ".deflate", ".br")
# Files with these names may not be data. In a folder, they only count if it has no other data.
_JSON = re.compile(r"\.json(\.gz|\.bz2|\.zst)?$")
_NUMBERED_PART = re.compile(
    r"(-\d+-of-\d+|/part-(\w-)?\d+|\.records?|\.tfrecords?\.(zlib|zz))(\.gz)?$"
)
_TAR = re.compile(r"(\d?)\.(tar(\.gz|\.bz2|\.zst)?|tgz)$")  # a shard's name ends in its number
_HEAD_BYTES = 1 << 16  # in which to recognise a format by its content
_COCO_START = re.compile(r'\W*\{\s*"(info|licenses|images|annotations|categories|type)"')
_COCO_RECORDS = re.compile(r'"(images|annotations|categories)"\s*:\s*\[\s*\{')
_COCO_KEYS = re.compile(r'"(file_name|image_id|supercategory)"\s*:')
_LIBSVM_ROW = re.compile(r"^[-+.\d][^\s:]*(\s+qid:\d+)?[ \t]+\d+:[-+.\d]", re.MULTILINE)
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def expand(
    sources: Iterable[str],
    any_kind: bool = False,
    encoding: str | None = None,
    run_format: int = RUN_FORMAT,
) -> list[File]:
    """List the files of the sources. Those of a folder or a glob are sorted by name.

    With `any_kind`, files of unknown format are accepted too, as plain text needs.
    """
    files = []
    for source in sources:
        try:
            found = _files_of(source, any_kind, run_format)
        except (OSError, ValueError, pa.ArrowException) as error:
            raise JobError(f"can't list {source}: {error}") from None
        if not found:
            raise JobError(f"{source} has no images or audio, and no data files ({_ENDINGS}).")
        if unknown := [file.name for file in found if not (file.kind or any_kind)]:
            if unknown[0].lower().endswith(IMAGE_ENDINGS + AUDIO_ENDINGS):
                raise JobError(f"{unknown[0]} is a single image or sound. Name its folder.")
            raise JobError(f"can't tell the format of {unknown[0]}. Use one of: {_ENDINGS}.")
        files += [replace(file, encoding=encoding, run_format=run_format) for file in found]
    return files


def _files_of(source: str, any_kind: bool, run_format: int) -> list[File]:
    listing = list_source(source, run_format)
    file_at = partial(File, run_format=run_format)
    if listing.form == "file":
        return [file_at(source)] if any_kind else _detect_kinds([file_at(source)])

    if run_format > 1:
        current = managed.current(listing)
    else:
        current = managed.CurrentFiles(listing.paths, has_partitions=False)
    paths = sorted(current.paths, key=listing.name)
    if listing.form == "folder" and not any_kind:
        pictures = tuple(path for path in paths if path.lower().endswith(IMAGE_ENDINGS))
        tables = [path for path in paths if file_at(listing.name(path)).kind]
        sounds = sounds_among(paths) if run_format > 1 else []
        if len(sounds) > len(pictures) and not tables:
            transcripts = [path for path in paths if path.lower().endswith(_TRANSCRIPT_ENDINGS)]
            return [AudioFolder(source, (*sounds, *transcripts))]
        if pictures and not tables:
            return [ImageFolder(source, pictures)]
        if run_format > 1:
            _refuse_unreadable_archives(listing, paths)
        paths = tables or _other_data(paths, run_format)
    paths = [path for path in paths if not _is_empty_part(listing, path)] or paths
    if any_kind:
        return [file_at(listing.name(path)) for path in paths]

    partitions = partitions_of(paths) if current.has_partitions else [()] * len(paths)
    pairs = zip(paths, partitions, strict=True)
    return _detect_kinds([file_at(listing.name(path), partitions=each) for path, each in pairs])


def sounds_among(paths: list[str]) -> list[str]:
    """Copies of TIMIT often have each file twice: `SA1.WAV`, and `SA1.WAV.wav` made from it."""
    sounds = [path for path in paths if path.lower().endswith(AUDIO_ENDINGS)]
    present = set(sounds)
    return [path for path in sounds if os.path.splitext(path)[0] not in present]


def _refuse_unreadable_archives(listing: Listing, paths: list[str]) -> None:
    """Refuse a data file whose compression we can't read, because skipping it would lose rows.

    Such a file is harmless if its unpacked copy lies beside it.
    """
    present = set(paths)
    for path in paths:
        unpacked, ending = os.path.splitext(path)
        is_archived_data = ending.lower() in _ARCHIVES and File(unpacked).kind
        if is_archived_data and not File(path).kind and unpacked not in present:
            raise JobError(
                f"{listing.name(path)} is compressed in a way that orch can't read. Unpack it, or "
                "name the other files with a glob."
            )


def _other_data(paths: list[str], run_format: int) -> list[str]:
    """The data files of a folder in which no file's ending is a sure sign of data.

    Tar shards often have JSON beside them. But any other tar may only be a download or a backup.
    """
    tars = {path: found for path in paths if (found := _TAR.search(path.lower()))}
    shards = [path for path, found in tars.items() if found[1]]
    others = list(filter(_may_be_data, paths))
    return list(tars) if run_format > 1 and (len(shards) > 1 or not others) else others


def _may_be_data(path: str) -> bool:
    name = "/" + os.path.basename(path).lower()
    return bool(_NUMBERED_PART.search(name) or (_JSON.search(name) and name[1:] not in _METADATA))


def _is_empty_part(listing: Listing, path: str) -> bool:
    """Return whether this is the empty file that Spark writes when its first task has no rows."""
    file = File(listing.name(path))
    is_text = file.kind in ("csv", "jsonl") or _JSON.search(path)
    if not is_text or not os.path.basename(path).startswith("part-00000"):
        return False
    with file.stream() as stream:
        return not stream.read(1)


def _detect_kinds(files: list[File]) -> list[File]:
    """Detect the format of each file whose ending doesn't give one.

    JSON files, and numbered parts like `train-00000-of-00004`, are assumed to be like the first.
    """
    identified = []
    parts_kind = json_kind = None
    for file in files:
        name = file.name.partition("?")[0].lower()
        if not file.kind and _JSON.search(name):
            json_kind = json_kind or ("coco" if _is_coco(_head_of(file)) else "jsonl")
            file = replace(file, found_kind=json_kind)
        elif not file.kind and _TAR.search(name):
            file = replace(file, found_kind="tar")
        elif not file.kind and _NUMBERED_PART.search(name):
            if parts_kind is None:
                parts_kind = _detect_kind_of_part(file)
            file = replace(file, found_kind=parts_kind)
        elif not file.kind and _LIBSVM_ROW.search(_head_of(file)):  # they are named like `a9a.t`
            file = replace(file, found_kind="libsvm")
        identified.append(file)
    return identified


def _detect_kind_of_part(file: File) -> str:
    with file.stream() as stream:
        return "parquet" if stream.read(4) == b"PAR1" else "tfrecord"


def _head_of(file: File) -> str:
    """Return the file's first ASCII characters, in any encoding that has them."""
    with file.stream() as stream:
        return bytes(stream.read(_HEAD_BYTES)).decode("ascii", "ignore").replace("\0", "")


def _is_coco(head: str) -> bool:
    """COCO's file is one object. In JSON Lines, another would begin right after the first line."""
    if not (_COCO_START.match(head) and _COCO_RECORDS.search(head) and _COCO_KEYS.search(head)):
        return False
    return not re.match(r"[^\n]*\}\s*\n\s*\{", head)
