"""The process behind `eval`, `predict`, `decode` and `export`. `inference_client.py` starts it."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from orchestrator.driver.inference import Inference
from orchestrator.driver.loading import lasting_reader
from orchestrator.driver.plan import plan, setup_of
from orchestrator.errors import JobError, OrchError
from orchestrator.formats import images, predictions
from orchestrator.protocols import Cluster, ExportTarget, RoleSpec, Saved
from orchestrator.runs.checkpoints import Checkpoint
from orchestrator.runs.events import finite
from orchestrator.runs.folder import MODEL, RunFolder
from orchestrator.runtime import fork_server, printing, processes
from orchestrator.runtime.classes import can_preload, named
from orchestrator.runtime.connect import connect
from orchestrator.runtime.inference_client import (
    ANSWER_FILE,
    EXPORT_TO_RUN,
    PRINTED_FILE,
    Answer,
    Request,
)
from orchestrator.runtime.inline import InlineCluster
from orchestrator.runtime.redactor import Redactor
from orchestrator.spec import problems
from orchestrator.spec.job import Spec
from orchestrator.storage.store import DiskStore


def perform(folder: RunFolder, checkpoint: Checkpoint, request: Request) -> Answer:
    """Carry out a request. Any warnings are added to its list `warnings`."""
    purpose = request["purpose"]
    if purpose == "embeddings":
        return _write_embeddings(folder, checkpoint, request["output"])
    if folder.is_fit:
        return _convert(folder, request)
    read_segment = lasting_reader(checkpoint, folder.checkpoints)
    spec = _spec_for(folder, request)
    roles = plan(spec, request["workers"], purpose)
    setup = setup_of(
        folder,
        spec,
        embedded=not request["address"],
        purpose=purpose,
        rows=request.get("rows"),
        summary=folder.summary(),
        video=bool(request.get("gif")),
    )
    with _cluster_for(f"{folder.about['id']}/{purpose}", spec, roles, request) as cluster:
        inference = Inference(cluster, roles, setup, checkpoint, read_segment)
        if purpose == "decode":
            return _serve(inference, checkpoint, request)
        if purpose == "evaluate":
            answer = _evaluate(inference, request)
        elif purpose == "predict":
            answer = _predict(inference, request, spec.data.encoding)
        elif request["output"]:
            answer = _export(inference, request)
        else:
            return _export_to_run(inference, folder, checkpoint)
        return {"step": checkpoint.step, **answer}


def export_checkpoint(folder: RunFolder, step: int) -> Answer:
    """Write the run's model from the checkpoint of that step, in this process."""
    return perform(folder, folder.checkpoints.at(step), EXPORT_TO_RUN | {"scratch": ""})


def _spec_for(folder: RunFolder, request: Request) -> Spec:
    """The run's job, with the changes that the request asks for."""
    spec = folder.spec().replace("cluster", workers=request["workers"], spares=0)
    if request["purpose"] == "export":
        spec = spec.replace("cluster", gpus_per_worker=0)
    if episodes := request.get("episodes"):
        spec = spec.replace("eval", episodes=episodes)
    if simulators := request.get("simulators"):
        spec = spec.replace("cluster", simulators=simulators)
    if spec.problems and request.get("rows"):
        scored = problems.scored_on(spec.problems, request["problem"], request["rows"])
        spec = spec.model_copy(update={"problems": scored})
    return spec


@contextmanager
def _cluster_for(
    name: str, spec: Spec, roles: list[RoleSpec], request: Request
) -> Iterator[Cluster]:
    """With one actor of each role, Ray would only add its start-up, so they run in this process."""
    is_small = all(max(r.at_start, r.count) == 1 and not r.keeps_state for r in roles)
    if is_small and not request["address"]:
        with closing(InlineCluster()) as inline:
            yield inline
        return
    scratch = Path(request["scratch"])
    prefix = fork_server.start(scratch) if can_preload(spec, request["address"]) else []
    with connect(name, request["address"], scratch, scratch, worker_prefix=prefix) as cluster:
        cluster.check_room(roles)
        yield cluster


def _evaluate(inference: Inference, request: Request) -> Answer:
    score = inference.evaluate()
    request["warnings"].extend(score.warnings.values())
    gif = request.get("gif")
    if gif and score.video:
        DiskStore(os.path.dirname(gif)).write(os.path.basename(gif), score.video)
    return {"rows": score.rows, "metrics": finite(score.metrics)}


def _predict(inference: Inference, request: Request, encoding: str | None) -> Answer:
    output = Path(request["output"])
    outputs = inference.predict()
    if output.suffix:
        rows = predictions.write(output, outputs, request["rows"], request["keep"], encoding)
    else:
        rows = images.write(output, outputs, inference.prepare().rows)
    return {"output": str(output), "rows": rows}


def _serve(inference: Inference, checkpoint: Checkpoint, request: Request) -> Answer:
    """Answer the caller's questions until it closes the pipe."""
    inference.load()
    handlers: dict[str, Callable[..., Any]] = {
        "about": lambda: (checkpoint.step, request["warnings"]),
        "decode": inference.decode,
        "examples": inference.examples,
    }
    pipe: Connection[Any, Any] = Connection(request["pipe"])
    with suppress(EOFError):
        while True:
            name, *arguments = pipe.recv()
            pipe.send(handlers[name](*arguments))
    return {}


def _export(inference: Inference, request: Request) -> Answer:
    if reason := inference.prepare().too_large:
        raise JobError(reason)
    return _write_model(inference.export(_target_of(request)), request)


def _convert(folder: RunFolder, request: Request) -> Answer:
    """A script's fit has no model that a worker could build, so its final file is converted."""
    setup = setup_of(folder, folder.spec(), embedded=True)
    model = named("convert_model")(folder.read(MODEL), setup, _target_of(request))
    return {"step": folder.history().step, **_write_model(model, request)}


def _target_of(request: Request) -> ExportTarget:
    formats: dict[str, Any] = {".keras": "keras", ".onnx": "onnx"}
    ending = Path(request["output"]).suffix
    part = request.get("part")  # the first release's clients don't send it
    return ExportTarget(formats.get(ending, "saved_model"), part)


def _write_model(model: Saved, request: Request) -> Answer:
    output = Path(request["output"])
    is_folder = _target_of(request).format == "saved_model"
    store = DiskStore(str(output if is_folder else output.parent))
    for name, data in model.files.items():
        if is_folder:
            store.write(name, data)
        elif name == f"model{output.suffix}":
            store.write(output.name, data)
        else:  # a file that goes with the model, such as a vocabulary
            store.write(f"{output.stem}.{Path(name).name}", data)
    return {"output": str(output), "weights_sha256": model.digest}


def _export_to_run(inference: Inference, folder: RunFolder, checkpoint: Checkpoint) -> Answer:
    if reason := inference.prepare().too_large:
        return {"weights_sha256": checkpoint.digest, "note": f"no {MODEL}: {reason}"}
    model = inference.export(ExportTarget())
    folder.store.write(MODEL, model.files[MODEL])
    return {"weights_sha256": model.digest}


def _write_embeddings(folder: RunFolder, checkpoint: Checkpoint, output: str) -> Answer:
    """The tables go from the checkpoint straight to Parquet, so this needs no actor."""
    segments = ((unit, folder.checkpoints.segment(sha)) for unit, sha in checkpoint.segments)
    files = named("write_embeddings")(segments, Path(output))
    return {"step": checkpoint.step, "embeddings": output, "tables": files}


def main(request: Request) -> None:
    def leave() -> None:
        processes.end_descendants()
        os._exit(0)

    if "pipe" in request:
        os.set_inheritable(request["pipe"], False)  # or Ray's processes would keep it open
    processes.adopt_orphans()
    processes.when_orphaned(leave)
    folder = RunFolder(request["location"])
    try:
        warnings: list[str] = []
        checkpoint = folder.checkpoints.choose(request["checkpoint"], warnings)
        redactor = Redactor(folder.spec().environment.secrets)
        with printing.copied_to(Path(request["scratch"], PRINTED_FILE), redactor):
            answer = perform(folder, checkpoint, request | {"warnings": warnings})
        answer["warnings"] = warnings
    except JobError as error:
        answer = {"error": str(error.located(folder.about["places"])), "refused": True}
    except OrchError as error:
        answer = {"error": str(error), "refused": False}
    Path(request["scratch"], ANSWER_FILE).write_text(json.dumps(answer))
    leave()


if __name__ == "__main__":
    main(processes.request())
