"""The requests that a remote client may make. Each does on the head what the API does locally."""

from __future__ import annotations

import shutil
import signal
import sys
import tarfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrator.bundle import script_files, shipment
from orchestrator.errors import JobError, OrchError
from orchestrator.gateway.call import Call
from orchestrator.protocols import Search
from orchestrator.references import child, is_uri
from orchestrator.remote import pieces, wire
from orchestrator.runs.folder import SUBMISSION, RunFolder
from orchestrator.runtime import checkup, inference_client
from orchestrator.spec import jobfile
from orchestrator.spec.job import Spec


def greet(call: Call) -> None:
    call.answer(None)


def doctor(call: Call, with_nccl: bool = False) -> None:
    call.answer(checkup.of_cluster(call.address, with_nccl))


def change(call: Call, location: str, how: str, name: str) -> None:
    store = _existing(call, location).store
    {"write": store.write, "append": store.append}[how](name, call.files[wire.INPUT])
    call.answer(None)


def submit(call: Call, id_: str, location: str | None) -> None:
    from orchestrator.api import launch
    from orchestrator.api.job_bundle import JobBundle

    bundle = JobBundle.unpacked(call.files)
    folder, location = _place(call, bundle.spec, id_, location)
    launch.begin(bundle, folder, id_, call.address, detach=False)
    del bundle  # it may hold the uploaded data, and this process lives as long as the run
    _follow_run(call, folder, location)


def script(call: Call, id_: str, location: str | None) -> None:
    from orchestrator.api import scripts

    spec = Spec.parse(jobfile.load(call.files["spec"].decode()))
    assert spec.script
    folder, location = _place(call, spec, id_, location)
    with scripts.opened(folder, id_, spec):
        script_files.unpack(call.files["archive"], folder.store)
        Path(folder.location, spec.script.folder).mkdir(parents=True, exist_ok=True)
        scripts.spawn(folder, spec, call.address, detach=False)
    _follow_run(call, folder, location)


def resume(call: Call, location: str, overrides: str) -> None:
    from orchestrator.api import launch

    folder = _existing(call, location)
    launch.resume_here(folder, jobfile.load(overrides), call.address, detach=False)
    _follow_run(call, folder, location)


def infer(call: Call, location: str, **request: Any) -> None:
    # The client's paths are mirrored under these two folders.
    inputs = call.folder / "in"
    outputs = call.folder / "out"
    shipment.unpack(call.files[wire.INPUT], inputs)
    if rows := request.get("rows"):
        request["rows"] = [source if is_uri(source) else f"{inputs}{source}" for source in rows]
    written = {key: f"{outputs}{request[key]}" for key in ("output", "gif") if request.get(key)}
    address = None if request["purpose"] in ("export", "embeddings") else call.address
    try:
        for path in written.values():
            Path(path).parent.mkdir(parents=True)
        location_here = _existing(call, location).location
        done = inference_client.send(**request | written, location=location_here, address=address)
        for path in written.values():
            with tarfile.open(call.folder / wire.OUTPUT, "w") as tar:
                for each in Path(path).parent.iterdir():
                    tar.add(each, each.name)
    finally:
        for folder in inputs, outputs:
            shutil.rmtree(folder, ignore_errors=True)
    call.answer(done)


def converse(call: Call, location: str, **request: Any) -> None:
    location_here = _existing(call, location).location
    with inference_client.converse(**request, location=location_here, address=call.address) as ask:
        call.answer(None)
        for method, *given in call.questions():
            if method == "decode":
                lines = {int(number): line for number, line in given[0].items()}
                decoded = ask(method, lines, Search(**given[1]))
                call.answer({number: asdict(each) for number, each in decoded.items()})
            else:
                call.answer(ask(method, *given))


def send_pieces(call: Call, path: str, held: int, digest: str) -> None:
    pieces.serve(call.home / path, held, digest, call.folder, call.answer, call.questions())


def _place(call: Call, spec: Spec, id_: str, location: str | None) -> tuple[RunFolder, str]:
    """The folder of a run that is being submitted, and its location as the client knows it."""
    storage = (spec.cluster.storage or "").removeprefix("file://")
    location = location or child(storage if is_uri(storage) else wire.RUNS, id_)
    folder = _folder_at(call, location)
    if storage and not is_uri(location) and not Path(folder.location).exists():
        _link_into_storage(Path(folder.location), Path(storage))
    return folder, location


def _folder_at(call: Call, location: str) -> RunFolder:
    return RunFolder(location if is_uri(location) else str(call.home / location))


def _existing(call: Call, location: str) -> RunFolder:
    folder = _folder_at(call, location)
    if not folder.exists():
        raise JobError(f"the cluster no longer has {folder.location}.")
    return folder


def _link_into_storage(link: Path, storage: Path) -> None:
    """`cluster.storage` is a folder of the head's, such as a mounted volume."""
    try:
        (storage / link.name).mkdir(parents=True, exist_ok=True)
        link.symlink_to(storage / link.name)
    except OSError as error:
        raise JobError(
            f"cluster.storage: the head can't write to {storage}: {error.strerror}."
        ) from None


def _follow_run(call: Call, folder: RunFolder, location: str) -> None:
    """Keep this Ray job alive for as long as the run is, so that `ray job stop` pauses the run."""
    from orchestrator.api.run import Run

    signal.signal(signal.SIGTERM, lambda *_: folder.pause())
    folder.store.write(SUBMISSION, call.id.encode())
    call.answer({"location": location, "about": folder.about})
    try:
        print(f"{folder.about['id']}, in {folder.location}: {Run(folder).wait().state}")
    except OrchError as error:
        sys.exit(f"{folder.about['id']}, in {folder.location}: failed: {error}")


_METHODS: dict[str, Callable[..., None]] = {
    "greet": greet,
    "doctor": doctor,
    "change": change,
    "submit": submit,
    "script": script,
    "resume": resume,
    wire.INFER: infer,
    "converse": converse,
    wire.SEND_PIECES: send_pieces,
}


def main(id_: str, uploads: str) -> None:
    call = Call(id_, int(uploads))
    try:
        method, arguments = call.request()
        wire.check_versions(arguments.pop("versions", {}), checkup.versions())
        _METHODS[method](call, **arguments)
    except OrchError as error:
        call.answer(error)
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
