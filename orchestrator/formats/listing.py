"""Listing the files of a folder or a glob, on a disk or in an object store."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

import pyarrow as pa
from pyarrow import fs

from orchestrator.errors import JobError
from orchestrator.references import child, is_uri, no_such_path

_OPTIONS = re.compile(r"\?(\w+=[^?]*)?$")  # a URI's query string; any other ? is a wildcard
_NEVER_DATA = {"_temporary", "_delta_log", "_spark_metadata"}  # Spark's and Delta's bookkeeping


@dataclass(frozen=True)
class Listing:
    form: Literal["file", "folder", "glob"]
    base: str  # the file, the folder, or the part of the glob before its first wildcard
    paths: Sequence[str] = ()  # the files' paths, relative to the base

    def name(self, path: str) -> str:
        return child(self.base, path) if is_uri(self.base) else os.path.join(self.base, path)


def filesystem(name: str) -> tuple[fs.FileSystem, str]:
    if not is_uri(name):
        return fs.LocalFileSystem(), os.path.abspath(name)
    from orchestrator.storage.object_store import connect

    return connect(name)


def files_under(system: fs.FileSystem, folder: str, hidden: bool = False) -> list[str]:
    """List a folder's files at any depth, as relative paths.

    Names that start with . or _ are left out, unless `hidden` is true.
    """
    from pyarrow import dataset

    ignored = [] if hidden else [".", "_"]
    found = dataset.FileSystemDatasetFactory(
        system,
        fs.FileSelector(folder, recursive=True),
        dataset.IpcFileFormat(),
        dataset.FileSystemFactoryOptions(selector_ignore_prefixes=ignored),
    )
    files = found.finish(pa.schema([])).files  # given a schema, Arrow opens none of them
    return [path[len(folder) :].lstrip("/") for path in files]


def list_source(source: str, run_format: int) -> Listing:
    address = source
    options = ""
    if is_uri(source) and (found := _OPTIONS.search(source)):
        address = source[: found.start()]
        options = found[0]
    # A name that exists is not a pattern, whatever its characters. But a URI's path can't hold a ?.
    has_uri_wildcard = is_uri(source) and "?" in address
    kind = fs.FileType.NotFound if has_uri_wildcard else _type_of(source)
    if kind == fs.FileType.File:
        return Listing("file", source)
    if kind == fs.FileType.Directory:
        return Listing("folder", source, files_under(*filesystem(source)))

    base, pattern = _split_glob(address, options)
    if not glob.has_magic(pattern):
        if (starred := re.sub(r"\{\d+\.\.\d+\}", "*", source)) != source:
            raise JobError(f"{address} has a range in braces. Write a glob instead: {starred}")
        raise JobError(f"{address} doesn't exist." if is_uri(source) else no_such_path(source))
    if not is_uri(source):
        names = glob.glob(pattern, root_dir=base, recursive=True)
        paths = [name for name in names if os.path.isfile(os.path.join(base, name))]
    elif run_format == 1:  # in format 1, any wildcard also matched across folders
        paths = [path for path in files_under(*filesystem(base)) if fnmatchcase(path, pattern)]
    else:
        parts = re.sub(r"(^|/)\*\*$", r"\1**/*", pattern).split("/")
        every = files_under(*filesystem(base), hidden=True)
        paths = [path for path in every if _matches(path.split("/"), parts)]
    if run_format > 1:
        paths = [path for path in dict.fromkeys(paths) if not _is_bookkeeping(path)]
    return Listing("glob", base, paths)


def _type_of(name: str) -> fs.FileType:
    system, path = filesystem(name)
    return system.get_file_info(path).type


def _split_glob(address: str, options: str) -> tuple[str, str]:
    """Split a glob into its base folder and its pattern.

    A folder that exists belongs to the base, even if its name has brackets.
    """
    parts = address.split("/")
    count = next((i for i, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)
    while count < len(parts) - 1 and not (is_uri(address) and "?" in parts[count]):
        if _type_of("/".join(parts[: count + 1]) + options) != fs.FileType.Directory:
            break
        count += 1
    base = "/".join(parts[:count]) or ("/" if count else ".")
    if glob.has_magic(address) and _type_of(base + options) != fs.FileType.Directory:
        raise JobError(f"{base} doesn't exist." if is_uri(base) else no_such_path(base))
    return base + options, "/".join(parts[count:])


def _matches(path: Sequence[str], pattern: Sequence[str]) -> bool:
    """Match as `glob` does: only ** spans folders, and no wildcard matches a leading dot."""
    if not path or not pattern:
        return not path and not pattern
    is_hidden = path[0].startswith(".") and not pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(path, pattern[1:]) or (not is_hidden and _matches(path[1:], pattern))
    return not is_hidden and fnmatchcase(path[0], pattern[0]) and _matches(path[1:], pattern[1:])


def _is_bookkeeping(path: str) -> bool:
    """Return whether a writer left this file for itself, like Spark's _SUCCESS and task drafts."""
    *folders, name = path.split("/")
    return (name.startswith("_") and "." not in name) or not _NEVER_DATA.isdisjoint(folders)
