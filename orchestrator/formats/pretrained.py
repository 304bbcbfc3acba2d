"""The weights that `init_from` names, read with no Keras, and copied into the new run.

The copy is one file. Tables that were on parameter servers add a file for each of their units, so
that no process ever holds a whole table.
"""

from __future__ import annotations

import json
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import numpy as safetensors

from orchestrator.errors import JobError, OrchError
from orchestrator.formats import keras_weights, tensors
from orchestrator.formats.arrays import Array
from orchestrator.protocols import Files
from orchestrator.references import child, is_uri, no_such_path
from orchestrator.runs.folder import MODEL, STUB, RunFolder
from orchestrator.spec.train import InitFrom

FORMAT = 3  # a file gets the lowest that holds it: 1 has layers, 2 a run's summary, 3 named tensors
FILE = "data/init_from.safetensors"
LAYERS = "layers.json"  # in a run's summary: where a checkpoint has each layer's variables
COLUMNS = "summary.json"  # in the summary of a run that learned from columns
TABLE = "table"  # in `LAYERS`, it marks a variable that is on the parameter servers
_UNIT_FILE = "data/init_from.unit-{:05}.safetensors"
_NOT_KEPT = (LAYERS, "sample.arrow")  # of a run's summary; the second has rows of its data
_STATISTICS = ("scale.", "largest.")  # an RL run's normaliser, among the arrays of its state
_CHUNK_BYTES = 64 << 20


@dataclass(frozen=True)
class Layer:
    path: list[str]  # the names of its enclosing layers, below the top model, and then its own
    models: list[str]  # the names in `path` that are models
    arrays: list[Any]  # each is an array, or the `StoredRows` of a table


@dataclass(frozen=True)
class StoredRows:
    """An embedding table that is read a chunk at a time, since it may not fit in memory."""

    shape: tuple[int, int]
    chunks: int
    chunk: Callable[[int], tuple[Array, Array]]  # gives some ids, and their rows

    def whole(self) -> Array:
        table = np.empty(self.shape, np.float32)
        for index in range(self.chunks):
            ids, rows = self.chunk(index)
            table[ids] = rows
        return table


@dataclass(frozen=True)
class Pretrained:
    layers: list[Layer]
    is_run: bool = False  # a file of weights has neither of the following
    summary: Files = field(default_factory=dict)  # the run's vocabulary, or its columns
    statistics: dict[str, Array] = field(default_factory=dict)  # an RL run's normaliser
    tensors: dict[str, Array] = field(default_factory=dict)  # another framework's, with no layers


@dataclass(frozen=True)
class _Table:
    """Stands for a layer's table in the main file. Its rows are in the unit files."""

    index: int
    shape: tuple[int, int]
    units: int  # row `id` is in the file of unit `id % units`


class PackedFiles(Mapping[str, bytes]):
    """The files that a run keeps of its `init_from`. Those of tables are read as they are taken."""

    def __init__(self, readers: Mapping[str, Callable[[], bytes]]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> bytes:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def local_paths(run_folder: str) -> list[str]:
    """The files in which a run on this machine's disk keeps its `init_from`."""
    return sorted(map(str, Path(run_folder, "data").glob("init_from*")))


def packed(rules: InitFrom, with_summary: bool = True) -> PackedFiles:
    source, checkpoint = rules.path, rules.checkpoint
    is_foreign = source.lower().endswith(tensors.ENDINGS)
    is_file = is_foreign or source.lower().endswith(keras_weights.ENDINGS)
    if rules.transpose and not is_foreign:
        raise JobError("only a .safetensors or .npz file has axes to move.", "init_from.transpose")
    if checkpoint and is_file:
        raise JobError("only a run has checkpoints to choose from.", "init_from.checkpoint")
    units: dict[str, Callable[[], bytes]] = {}
    try:
        if is_foreign:
            found = Pretrained([], tensors=tensors.read(source, _bytes_of(source)))
        elif is_file:
            found = Pretrained(_of_keras_file(source))
        else:
            found, units = _of_earlier_run(source, checkpoint)
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise JobError(f"can't read weights from {source}: {error}", "init_from") from None
    except OrchError as error:
        raise JobError(str(error), "init_from") from None
    data = _encode(found if with_summary else Pretrained(found.layers, tensors=found.tensors))
    return PackedFiles({FILE: lambda: data, **units})


def of_run(run_folder: str) -> Pretrained:
    """What that run has kept of its `init_from`."""
    folder = RunFolder(run_folder)
    arrays = safetensors.load(folder.read(FILE))
    about = json.loads(arrays["json"].tobytes())
    if about["format"] > FORMAT:
        raise JobError("the run's init_from was written by a newer orch. Upgrade to read it.")

    def array(key: str) -> Array | StoredRows:
        if key in arrays:
            return np.asarray(arrays[key])
        table = _Table(**about["tables"][key])
        rows, width = table.shape
        return StoredRows((rows, width), table.units, partial(_read_unit, folder, table))

    def under(prefix: str) -> dict[str, Array]:
        return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}

    layers = [
        Layer(path, models, [array(f"{i}.{j}") for j in range(count)])
        for i, (path, models, count) in enumerate(about["layers"])
    ]
    summary = {name: data.tobytes() for name, data in sorted(under("summary/").items())}
    named = dict(sorted(under("tensors/").items()))
    return Pretrained(layers, about["format"] == 2, summary, under("statistics/"), named)


def as_rows(table: Array | StoredRows) -> StoredRows:
    if isinstance(table, StoredRows):
        return table
    chunks = max(1, -(-table.nbytes // _CHUNK_BYTES))
    rows, width = table.shape
    return StoredRows(
        (rows, width), chunks, lambda i: (np.arange(i, rows, chunks), table[i::chunks])
    )


def _encode(found: Pretrained) -> bytes:
    about: dict[str, Any] = {
        "format": 3 if found.tensors else 2 if found.is_run else 1,
        "layers": [[each.path, each.models, len(each.arrays)] for each in found.layers],
    }
    arrays = {}
    for i, layer in enumerate(found.layers):
        for j, array in enumerate(layer.arrays):
            if isinstance(array, _Table):
                about.setdefault("tables", {})[f"{i}.{j}"] = asdict(array)
            else:
                arrays[f"{i}.{j}"] = np.asarray(array, order="C")
    arrays |= {f"tensors/{n}": np.asarray(a, order="C") for n, a in found.tensors.items()}
    arrays |= {f"statistics/{name}": array for name, array in found.statistics.items()}
    arrays |= {f"summary/{n}": np.frombuffer(data, np.uint8) for n, data in found.summary.items()}
    arrays["json"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
    return bytes(safetensors.save(arrays))


def _read_unit(folder: RunFolder, table: _Table, unit: int) -> tuple[Array, Array]:
    ids = np.arange(unit, table.shape[0], table.units)
    rows = safetensors.load(folder.read(_UNIT_FILE.format(unit)))[str(table.index)]
    return ids, rows[: len(ids)]


def _of_earlier_run(
    source: str, which: str | None
) -> tuple[Pretrained, dict[str, Callable[[], bytes]]]:
    """Return the run's weights, and a reader for each unit of its tables."""
    if named := re.fullmatch(r"(.*)/checkpoints/step-(\d+)/?", source):
        source, which = named[1], named[2]
    folder = _open_run(source)
    summary = folder.summary()
    checkpoint = folder.checkpoints.choose(which, [])
    state = safetensors.load(folder.checkpoints.whole_state(checkpoint))
    statistics = {name: array for name, array in state.items() if name.startswith(_STATISTICS)}
    kept = {name: data for name, data in summary.items() if name not in _NOT_KEPT}

    if LAYERS not in summary:  # the first release described only models with no tables or agents
        exported = folder.history().weights_sha256 and folder.store.size(MODEL)
        if which or not exported:
            maker = "a script" if folder.is_fit else "an earlier orch"
            raise JobError(
                f"{source} was made by {maker}, whose checkpoints don't name their layers. "
                "Let that run finish, and name it with no checkpoint: its model is then used."
            )
        layers = _of_keras_file(child(folder.location, MODEL))
        return Pretrained(layers, True, kept, statistics), {}

    segments = dict(checkpoint.segments) if folder.spec().ps else {}
    shapes = _table_shapes(folder.checkpoints.segment(segments[0])) if segments else []

    def array(location: list[Any]) -> Array | _Table:
        if location[0] == TABLE:
            return _Table(location[1], shapes[location[1]], len(segments))
        name, dtype, *place = location
        if not place:
            return keras_weights.widened(state[name], dtype)
        start, shape = place  # within one of an agent's flat vectors
        return np.asarray(state[name][start : start + math.prod(shape)].reshape(shape))

    def read_unit(checksum: str) -> bytes:
        """The weights alone: a warm start begins the optimizer's slots afresh."""
        blocks = safetensors.load(folder.checkpoints.segment(checksum))
        weights = {str(i): np.ascontiguousarray(blocks[str(i)][:, 0]) for i in range(len(shapes))}
        return bytes(safetensors.save(weights))

    described = json.loads(summary[LAYERS])
    layers = [Layer(path, models, list(map(array, where))) for path, models, where in described]
    units: dict[str, Callable[[], bytes]] = {
        _UNIT_FILE.format(unit): partial(read_unit, checksum)
        for unit, checksum in segments.items()
        if shapes
    }
    return Pretrained(layers, True, kept, statistics), units


def _open_run(source: str) -> RunFolder:
    if not (folder := RunFolder(source)).exists():
        if not is_uri(source) and not os.path.exists(source):
            raise JobError(no_such_path(source))
        if folder.store.read(STUB):
            raise JobError(f"{source} is on a cluster. Bring it here with `orch fetch` first.")
        raise JobError(
            f"{source} is no run or checkpoint, and no file of weights: "
            ".keras, .weights.h5, .safetensors or .npz."
        )
    if folder.is_sweep and (best := folder.history().best_trial):
        return folder.trial(best["trial"])
    return folder


def _table_shapes(segment: bytes) -> list[tuple[int, int]]:
    """Return the embeddings' shapes. They come first in the catalog, which every segment has."""
    catalog = json.loads(safetensors.load(segment)["catalog"].tobytes())
    return [(table["rows"], table["width"]) for table in catalog if table["is_embedding"]]


def _bytes_of(source: str) -> bytes:
    from orchestrator.formats.files import File

    if not is_uri(source) and not os.path.isfile(source):
        raise JobError(no_such_path(source))
    with File(source).open() as file:
        return bytes(file.read())


def _of_keras_file(source: str) -> list[Layer]:
    return [Layer(*saved) for saved in keras_weights.read(source, _bytes_of(source))]
