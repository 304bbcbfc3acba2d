"""Checking a request to evaluate, predict or export, before any process is started for it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from orchestrator.api.addresses import Location, find_joinable
from orchestrator.errors import JobError
from orchestrator.formats import columns, readers, texts, writers
from orchestrator.formats.discovery import expand
from orchestrator.references import absolute, is_uri
from orchestrator.remote import inference as remote
from orchestrator.remote.folder import RemoteFolder
from orchestrator.runs.folder import MODEL, RunFolder
from orchestrator.runs.history import History
from orchestrator.runtime import inference_client as local
from orchestrator.spec import problems
from orchestrator.storage.store import DiskStore

Which = str | int | None  # a checkpoint: "latest", "best", a step, or that of the run's model


def evaluate(
    folder: RunFolder,
    data: Location | None,
    which: Which,
    workers: int,
    address: str | None,
    problem: str | None,
    **rl_options: Any,
) -> dict[str, Any]:
    refuse_script(folder)
    rl_options = {name: value for name, value in rl_options.items() if value is not None}
    if folder.spec().rl and data is not None:
        raise JobError("an RL run is scored on episodes, and not on data. Leave --data out.")
    if not folder.spec().rl and rl_options:
        raise JobError(f"--{next(iter(rl_options))} is for RL runs, and this is not one.")
    gif = rl_options.pop("gif", None)
    if gif and _local_path(gif).suffix.lower() != ".gif":
        raise JobError(f"an episode is saved as a GIF, so end its name in .gif, not {gif}.")
    for name, count in rl_options.items():
        if type(count) is not int or count < 1:
            raise JobError(f"{name} must be a whole number, at least 1, not {count!r}.")
    if data is None and not folder.spec().has_eval:
        raise JobError("the job has no evaluation rows. Give a file with --data.")
    if problem is not None and (data is None or not folder.spec().problems):
        raise JobError("--problem says which of a run's problems the rows of --data are for.")
    rows: list[str] | None = None
    if data is not None and folder.spec().problems:
        rows = _checked_text_source(folder, data, problem)
    elif data is not None:
        rows = _checked_source(folder, data, folder.spec().data.targets)
    episodes = rl_options.get("episodes", folder.spec().eval.episodes)
    workers = min(workers, folder.spec().train.shards or 1, episodes or workers)
    gif_path = str(_local_path(gif)) if gif else None
    given = {"rows": rows, "problem": problem, "gif": gif_path, **rl_options}
    return _send(folder, "evaluate", which, workers, address, **given)


def predict(
    folder: RunFolder,
    data: Location,
    output: Location,
    keep: Sequence[str],
    which: Which,
    workers: int | None,
    address: str | None,
) -> dict[str, Any]:
    refuse_script(folder)
    if folder.spec().rl:
        raise JobError("an RL run has no rows to predict on. `orch export` gives its policy.")
    if folder.spec().problems:
        raise JobError("a sequence model writes text. Use `orch decode`.")
    keep = [keep] if isinstance(keep, str) else list(dict.fromkeys(keep))
    rows = _checked_source(folder, data, keep)
    path = str(_local_path(output))
    if Path(output).suffix:
        writers.check_format(Path(output))
    elif keep or os.path.isfile(path) or (os.path.isdir(path) and os.listdir(path)):
        raise JobError(
            f"{output} has no ending, so it is a folder for images. It must be new or empty, and "
            "keeps no columns. For a table, end the name in .csv or .parquet."
        )
    if os.path.realpath(path) in {os.path.realpath(file.name) for file in expand(rows)}:
        raise JobError(f"{output} is also the input. Write the predictions to another file.")
    workers = workers or folder.spec().cluster.at_start
    given = {"rows": rows, "output": path, "keep": keep}
    return _send(folder, "predict", which, workers, address, **given)


def export_embeddings(folder: RunFolder, output: Location, which: Which) -> dict[str, Any]:
    if not folder.spec().ps:
        raise JobError("only a job with a ps section keeps its tables apart. Export the model.")
    path = _local_path(output)
    if path.is_file():
        raise JobError(f"{output} is a file. Name a folder, which gets a file for each table.")
    return _send(folder, "embeddings", which, 1, None, output=str(path))


def export(
    folder: RunFolder, output: Location, which: Which, part: str | None = None
) -> dict[str, Any]:
    path = _local_path(output)
    if path.suffix in (".h5", ".hdf5", ".tflite", ".pb"):
        raise JobError(
            f"can't write {path.suffix}. Name a .keras or .onnx file, or a SavedModel's folder."
        )
    is_file = path.suffix in (".keras", ".onnx")
    taken = path.is_file() or (path.is_dir() and any(path.iterdir()))
    if not is_file and taken and not (path / "saved_model.pb").exists():
        raise JobError(f"{output} exists, and is not a SavedModel. Choose another path.")
    if folder.spec().script:
        history = folder.history()
        _check_has_final_model(folder, history, which)
        if path.suffix == ".keras" and not part:
            return _copy_final_model(folder, history, path)
    return _send(folder, "export", which, 1, None, output=str(path), part=part)


def refuse_script(folder: RunFolder) -> None:
    if folder.spec().script:
        raise JobError(
            "only the script knows how rows reach its model, so use the model there, after its "
            f"fit. Or load the fit's {MODEL}."
        )


def _check_has_final_model(folder: RunFolder, history: History, which: Which) -> None:
    has_model = folder.is_fit and history.state == "succeeded"
    if which is not None or not has_model:
        raise JobError(
            "a script's fit can give only its final model, once it has finished. For an earlier "
            "one, use a ModelCheckpoint in the script."
        )


def _copy_final_model(folder: RunFolder, history: History, path: Path) -> dict[str, Any]:
    DiskStore(str(path.parent)).write(path.name, folder.read(MODEL))
    return {"step": history.step, "output": str(path), "weights_sha256": history.weights_sha256}


def _checked_source(folder: RunFolder, data: Location, needed: Sequence[str]) -> list[str]:
    """The source's absolute name, once its first file is known to have the needed columns."""
    source = absolute(os.fspath(data), Path.cwd())
    spec = folder.spec()
    features = [] if spec.data.transform else spec.data.features or []
    stated = [name for name in features if not name.endswith("_mask")]  # padding makes the masks
    first = expand([source], encoding=spec.data.encoding)[0]
    checked = [name for name in needed if not (spec.data.transform and name in spec.data.targets)]
    columns.require([*stated, *checked], readers.column_names(first), first.name, None)
    return [source]


def _checked_text_source(folder: RunFolder, data: Location, problem: str | None) -> list[str]:
    origin = problems.chosen(folder.spec().problems, problem).origin
    source = absolute(os.fspath(data), Path.cwd())
    names = texts.columns_of(origin)
    if origin.has_source and not origin.source:
        raise JobError(
            f"{origin.name} reads two parallel files. Score such a pair with `orch decode RUN "
            "SOURCES --references TARGETS`."
        )
    texts.check(texts.files([source], names, folder.spec().data.encoding)[0], names)
    return [source]


def converse(
    folder: RunFolder, purpose: str, which: Which, workers: int, address: str | None
) -> AbstractContextManager[Callable[..., Any]]:
    request = _request(folder, purpose, which, workers, address)
    if isinstance(folder, RemoteFolder):
        return remote.converse(folder, **request)
    return local.converse(**request)


def _request(
    folder: RunFolder, purpose: str, which: Which, workers: int, address: str | None
) -> dict[str, Any]:
    if workers < 1:
        raise JobError(f"at least 1 worker is needed, not {workers}.")
    if which not in (None, "latest", "best") and not str(which).isdecimal():
        raise JobError(f"a checkpoint is best, latest or a step's number, not {which!r}.")
    if folder.remote and address and address.rstrip("/") != folder.remote["cluster"]:
        raise JobError(
            f"this run is on {folder.remote['cluster']}, so it can't be used on {address}."
        )
    # An export runs on this machine. For a remote run, the gateway chooses the address.
    needs_no_address = folder.remote or purpose in ("export", "embeddings")
    address = None if needs_no_address else find_joinable(address)
    chosen = None if which is None else str(which)
    return {"location": folder.location, "purpose": purpose, "checkpoint": chosen,
            "workers": workers, "address": address}  # fmt: skip


def _send(
    folder: RunFolder, purpose: str, which: Which, workers: int, address: str | None, **given: Any
) -> dict[str, Any]:
    request = _request(folder, purpose, which, workers, address) | given
    if isinstance(folder, RemoteFolder):
        answer = remote.send(folder, **request)
    else:
        answer = local.send(**request)
    for warning in answer.pop("warnings"):
        warnings.warn(warning, stacklevel=3)
    return answer


def _local_path(output: Location) -> Path:
    if is_uri(os.fspath(output)):
        raise JobError(f"can't write to {output}. Name a path on this machine.")
    return Path(os.path.abspath(output))
