"""Reading a problem's training and evaluation rows: as text, or as the bytes of media files."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.errors import JobError
from orchestrator.formats import readers, texts
from orchestrator.formats.arrays import Array
from orchestrator.formats.columns import respelled
from orchestrator.formats.decoding import EncodingGuesses
from orchestrator.formats.files import File, Folder
from orchestrator.formats.in_memory import to_table
from orchestrator.formats.inventory import text_columns
from orchestrator.formats.media import vectors_of
from orchestrator.formats.plain import plain
from orchestrator.formats.splits import check_one_split
from orchestrator.references import is_function
from orchestrator.spec.media import Frames, Patches
from orchestrator.spec.problems import Parallel, Problem, Side
from workers.data.blocks import Blocks, Stamps
from workers.data.media_files import MediaFile, files_in, on_threads
from workers.data.prepare import Preparer
from workers.data.reading import Chunks

Part = tuple[File | str, ...]  # a table, a function or a text file; or two parallel ones
_ABOUT = "about"  # beside a file's bytes: the rest of its `MediaFile`, as JSON
_FILES_AT_ONCE = 64


@dataclass(frozen=True)
class Texts:
    blocks: Blocks
    identity: Any  # everything that determines the rows, as JSON, for cache keys

    def side(self, side: Side) -> Iterator[list[Any]]:
        """Yield the sources or the targets, a block at a time."""
        for block in np.flatnonzero(self.blocks.counts).tolist():
            yield self.blocks.load([block], [side])[side].tolist()

    def vectors(self, medium: Patches | Frames) -> Iterator[list[Array]]:
        """Yield the sources of a problem with images or audio, decoded, a block at a time."""

        def decode(cells: tuple[bytes, str]) -> Array:
            content, about = cells
            file = MediaFile(content, *json.loads(about))
            return file.decoded(partial(vectors_of, medium=medium))

        for block in np.flatnonzero(self.blocks.counts).tolist():
            columns = self.blocks.load([block])
            pairs = zip(columns["source"], columns[_ABOUT], strict=True)
            yield on_threads(decode, np.fromiter(pairs, object))


class TextSources:
    """Prepares each problem's text when it is first asked for, and keeps the result."""

    def __init__(self, preparer: Preparer, seed: int, encoding: str | None = None) -> None:
        self.stamps: Stamps = {}  # of every source prepared so far
        self._preparer = preparer
        self._seed = seed
        self._encoding = encoding
        self._prepared: dict[tuple[str, str], Texts] = {}

    def train(self, problem: Problem) -> Texts:
        return self._split(problem)[0] if problem.eval_fraction else self._read(problem, "train")

    def evaluation(self, problem: Problem) -> Texts:
        return self._read(problem, "eval") if problem.eval else self._split(problem)[1]

    def _split(self, problem: Problem) -> list[Texts]:
        whole = self._read(problem, "train")
        fraction = problem.eval_fraction or 0
        try:
            parts = whole.blocks.split(fraction, self._seed)
        except JobError as error:
            raise JobError(f"the eval_fraction of {problem.name}: {error}") from None
        return [
            Texts(part, [whole.identity, fraction, self._seed, i]) for i, part in enumerate(parts)
        ]

    def _read(self, problem: Problem, key: str) -> Texts:
        if (problem.name, key) not in self._prepared:
            rows = getattr(problem, key)
            names = [] if isinstance(rows, Parallel) else texts.columns_of(problem)
            parts = self._parts(rows, names)
            sides = ["source", "target"] if problem.has_source else ["target"]
            reading: list[Any] = [sides, names]
            if problem.medium:
                sides.append(_ABOUT)
                reading += [problem.medium_name, self._media_versions(parts, names[0])]
            chunks = partial(self._chunks, problem, parts, names, sides)
            blocks = self._preparer.blocks([p for part in parts for p in part], reading, chunks)
            self.stamps |= blocks.stamps
            identity = [_identity(blocks, parts, names), self._encoding, self._preparer.run_format]
            self._prepared[problem.name, key] = Texts(blocks, identity)
        return self._prepared[problem.name, key]

    def _media_versions(self, parts: list[Part], column: str) -> str:
        tables = [
            file for (file,) in parts if isinstance(file, File) and not isinstance(file, Folder)
        ]
        return self._preparer.media_versions(tables, [column], text_columns)

    def _parts(self, rows: Parallel | list[str], names: list[str]) -> list[Part]:
        if not isinstance(rows, Parallel):
            parts: list[Part] = []
            for source in rows:
                if is_function(source):
                    parts.append((source,))
                else:
                    parts += [(file,) for file in self._files([source], names)]
            return parts
        sources, targets = (self._files(side, []) for side in (rows.source, rows.target))
        if len(sources) != len(targets):
            raise JobError(
                f"there are {len(sources)} source files, such as {sources[0].name}, but "
                f"{len(targets)} target files. Each needs its counterpart."
            )
        return list(zip(sources, targets, strict=True))

    def _files(self, sources: list[str], names: list[str]) -> list[File]:
        found = []
        for source in sources:
            files = texts.files([source], names, self._encoding, self._preparer.run_format)
            check_one_split(source, files)
            found += [file.with_status() for file in files]
        return found

    def _chunks(
        self,
        problem: Problem,
        parts: list[Part],
        names: list[str],
        sides: list[str],
        stamps: Stamps,
    ) -> Chunks:
        rows = 0
        guesses = EncodingGuesses()
        for part in self._each_on_disk(parts):
            origin = part[0].name if isinstance(part[0], File) else part[0]
            self._preparer.note(f"reading {origin}")
            stamps |= {file.name: file.stamp() for file in part if isinstance(file, File)}
            if problem.medium:
                chunks = self._media_cells(part[0], names, bool(problem.audio), stamps)
            else:
                chunks = self._cells(part, names, stamps)
            for chunk in chunks:
                if chunk[0]:
                    rows += len(chunk[0])
                    arrays = (np.array(cells, object) for cells in chunk)
                    yield origin, dict(zip(sides, arrays, strict=True))
            for file in part:
                if isinstance(file, File) and (warnings := guesses.warnings(file)):
                    stamps[file.name] |= {"warnings": warnings}
        if not rows:
            raise JobError(f"{origin} has no rows.")

    def _each_on_disk(self, parts: list[Part]) -> Iterator[Part]:
        for part in parts:
            with ExitStack() as stack:
                yield tuple(stack.enter_context(self._preparer.on_disk(each)) for each in part)

    def _cells(self, part: Part, names: list[str], stamps: Stamps) -> Iterator[texts.Chunk]:
        first = part[0]
        files = [file for file in part if isinstance(file, File)]
        if isinstance(first, str):
            yield texts.cells_of(self._called(first, names, stamps), names, first)
        elif names or (first.kind and len(files) == 1):
            yield from texts.cells(first, names)
        else:
            yield from texts.parallel(files)

    def _media_cells(
        self, part: File | str, names: list[str], is_audio: bool, stamps: Stamps
    ) -> Iterator[list[list[Any]]]:
        """Yield some files' bytes, their targets, and where they came from."""
        source, target = names
        if isinstance(part, str):
            origin, folders = part, [self._preparer.folder]
            table = self._called(part, names, stamps)
            tables: Iterable[pa.Table] = [
                table.rename_columns(respelled(table.column_names, names))
            ]
        else:
            origin, folders = part.name, self._preparer.folders_of(part)
            texts.check(part, names)
            tables = readers.read(part, names, as_text=names, is_prose=True)
        template = MediaFile(b"", origin, 0, source, is_audio)
        digest = hashlib.sha256()
        done = 0
        for rows in (each for table in tables for each in table.to_batches(_FILES_AT_ONCE)):
            numbers = done + 1 + np.arange(len(rows))
            done += len(rows)
            cells = files_in(plain(rows[source]), template, numbers, "Fix the row")
            files = [file.loaded(folders) for file in cells]
            for file in files:
                digest.update(file.content)
            (targets,) = texts.cells_of(pa.table(rows), [target], origin)
            abouts = [json.dumps(astuple(file)[1:]) for file in files]
            yield [[file.content for file in files], targets, abouts]
        stamps[origin] |= {"images": digest.hexdigest()}

    def _called(self, function: str, names: list[str], stamps: Stamps) -> pa.Table:
        table = to_table(self._preparer.call(function), function)
        texts.require(names, table.column_names, function)
        content = json.dumps(table.to_pydict(), default=str).encode()
        stamps[function] = {"sha256": hashlib.sha256(content).hexdigest()}
        return table


def _identity(blocks: Blocks, parts: list[Part], names: list[str]) -> Any:
    origins = [[each.name if isinstance(each, File) else each for each in part] for part in parts]
    stamps = [[blocks.stamps[name] for name in part] for part in origins]
    return [[[each["sha256"] + each.get("images", "") for each in part] for part in stamps], names]
