"""`code.include` and `code.exclude`: the files that ship beside what the job imports."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from orchestrator.errors import JobError
from orchestrator.references import absolute, no_such_path

LIMIT = 32 << 20  # bytes
_NEVER_SHIPPED = (".env", ".env.*", "*.env", ".git", "runs", "__pycache__")
# A folder with one of these is a virtual environment or a run, and holds no code of the job.
_NOT_CODE_MARKERS = ("pyvenv.cfg", "conda-meta", "run.json", "remote.json")


def included(folder: Path, patterns: Sequence[str], excluded: Sequence[str]) -> Iterator[Path]:
    """Yield the files that match `patterns` but not `excluded`, without a folder's hidden files."""
    for index, pattern in enumerate(patterns):
        key = f"code.include.{index}"
        full_path = absolute(pattern, folder)
        relative = os.path.relpath(full_path, folder)
        if is_excluded(Path(full_path), folder, _NEVER_SHIPPED):
            raise JobError(
                f"{pattern} never ships: .env, .git and runs are not code. For a secret, see "
                "environment.secrets.",
                key,
            )
        if os.path.exists(full_path):
            found = [Path(full_path)]
        elif glob.has_magic(relative):
            names = glob.glob(relative, root_dir=folder, recursive=True)
            found = [Path(absolute(name, folder)) for name in sorted(names)]
        else:
            raise JobError(no_such_path(full_path), key)
        if not found:
            raise JobError(f"nothing in {folder} matches {pattern}.", key)
        for path in found:
            above = [
                each for each in path.parents if each != folder and each.is_relative_to(folder)
            ]
            if not any(map(_is_environment_or_run, above)):
                yield from _walk(path, folder, [*excluded, *_NEVER_SHIPPED])


def is_excluded(path: Path, folder: Path, patterns: Iterable[str]) -> bool:
    """Match a path as a .gitignore in `folder` would.

    As in git, a `!` pattern can't bring back a file whose folder is excluded.
    """
    spec = _compile(tuple(patterns))
    relative = Path(os.path.relpath(path, folder))
    names = [f"{above}/" for above in relative.parents[:-1] if above.name != ".."]
    if path != folder:
        names.append(f"{relative}/" if path.is_dir() else str(relative))
    return any(map(spec.match_file, names))


def exactly(relative: str) -> str:
    """Return a pattern that matches only this path."""
    return "/" + re.sub(r"[\[\]? ]", r"\\\g<0>", relative).replace("*", "[*]")


@lru_cache(16)
def _compile(patterns: tuple[str, ...]) -> GitIgnoreSpec:
    """Compile patterns, which may be typed as paths: with a leading ./, or with backslashes."""
    lines = [re.sub(r"\\(?![\[\]#!? ])", "/", pattern) for pattern in patterns]
    try:
        return GitIgnoreSpec.from_lines(re.sub(r"^(!?)\./", r"\1/", line) for line in lines)
    except (ValueError, re.error) as error:
        raise JobError(f"{error}. Write it as in .gitignore.", "code.exclude") from None


def read(paths: Iterable[Path]) -> dict[Path, bytes]:
    """Read the files, and raise a `JobError` if together they exceed `LIMIT`."""
    files = {}
    total_bytes = 0
    for path in paths:
        if path in files:
            continue
        try:
            total_bytes += path.stat().st_size
            if total_bytes > LIMIT:
                raise JobError(
                    f"the job's code exceeds the limit of {LIMIT >> 20} MiB at {path}. Leave large "
                    "files out with code.exclude. The job's data sources are shipped separately.",
                    "code.include",
                )
            files[path] = path.read_bytes()
        except OSError as error:
            raise JobError(f"can't read {path}: {error.strerror}.", "code.include") from None
    return files


def _walk(path: Path, folder: Path, excluded: Sequence[str]) -> Iterator[Path]:
    if is_excluded(path, folder, excluded):
        return
    if path.is_file():
        yield path
    elif path.is_dir() and (path == folder or not _is_environment_or_run(path)):
        for inner in sorted(path.iterdir()):
            if not inner.name.startswith(".") and not (inner.is_symlink() and inner.is_dir()):
                yield from _walk(inner, folder, excluded)


def _is_environment_or_run(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in _NOT_CODE_MARKERS)
