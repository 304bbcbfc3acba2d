"""Running jobs in this process, and reading their results as arrays.

A release runs this code when it is recorded, and today's code runs it when it is tested. It uses
internal names, so it changes with them.
"""

import os
import platform
import runpy
import shutil
import tempfile
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager
from importlib import metadata
from pathlib import Path
from unittest import mock

import numpy as np
from pyarrow import parquet
from safetensors import numpy as safetensors

# What stands in a stored run for the folder that holds `jobs` and `stored`.
PLACEHOLDER = "/PLACEHOLDER"
JOBS = Path(__file__).with_name("jobs")
_TEXT = (".json", ".jsonl", ".yaml", ".log")
# Each of these makes a library choose other kernels.
_SWITCHES = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "NPY_DISABLE_CPU_FEATURES",
             "NPY_ENABLE_CPU_FEATURES", "OPENBLAS_CORETYPE", "GLIBC_TUNABLES")  # fmt: skip
_VECTOR_FLAGS = ("sse", "ssse", "avx", "amx", "fma", "f16c", "asimd", "sve", "bf16", "i8mm")


def arithmetic():
    """All that decides how a sum is rounded. Where this is equal, so must the bits be.

    A processor's name doesn't decide it: a virtual machine gives one name to many generations.
    Libraries choose kernels by the instruction sets, and block sizes by the caches, which follow
    the model's number. orch's own `platform` isn't used, so that a fault in it can't excuse others.
    """
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    lines = (line.partition(":") for line in first.splitlines())
    cpu = {key.strip(): value.strip() for key, _, value in lines}
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    model = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
    return {
        "processor": " ".join([platform.machine(), *(cpu[key] for key in model if key in cpu)]),
        "instructions": " ".join(sorted(flag for flag in flags if flag.startswith(_VECTOR_FLAGS))),
        "libc": " ".join(platform.libc_ver()),
        **{name: metadata.version(name) for name in ("tensorflow", "keras", "numpy", "gymnasium")},
        "TF_ENABLE_ONEDNN_OPTS": os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1"),
        **{name: os.environ.get(name, "") for name in _SWITCHES},
    }


def copy_replacing(source, target, old, new):
    """Copy a folder of runs, with another path in the place of `old`."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    for path in Path(target).rglob("*"):
        if path.suffix in _TEXT:
            path.write_bytes(path.read_bytes().replace(os.fsencode(old), os.fsencode(new)))


@contextmanager
def in_this_process():
    """The public API does all its checks, and then works here in place of starting processes."""
    from orchestrator.api import launch
    from orchestrator.api.dry_run import drive_inline
    from orchestrator.api.run import Run
    from orchestrator.runs.folder import ASKED_SPEC, RunFolder
    from orchestrator.runtime import inference, inference_client
    from orchestrator.runtime.inline import InlineActor, InlineCluster
    from orchestrator.sweeps.sweeper import Sweeper

    def start(folder, spec, address, detach, variables=None):
        if not spec.sweep:
            return drive_inline(folder, spec)
        folder.begin()
        folder.write_spec(spec, ASKED_SPEC)
        Sweeper(folder, address, 0.01).attend()
        return Run(folder)

    def send(**request):
        folder, warnings = RunFolder(request["location"]), []
        checkpoint = folder.checkpoints.choose(request["checkpoint"], warnings)
        with tempfile.TemporaryDirectory() as scratch:
            request |= {"scratch": scratch, "warnings": warnings}
            return inference.perform(folder, checkpoint, request) | {"warnings": warnings}

    def call(actor, method, *arguments, whole=InlineActor.call):
        """As a Ray actor does, take the folder of an upload's copy off the sources' names."""
        done = whole(actor, method, *arguments)
        if method != "prepare" or done.exception():
            return done
        redacted = Future()
        redacted.set_result(actor._redactor(done.result()))
        return redacted

    class RoomyCluster(InlineCluster):
        def check_room(self, roles):
            pass

    with (
        mock.patch.object(launch, "start", start),
        mock.patch.object(InlineActor, "call", call),
        mock.patch.object(inference_client, "send", send),
        mock.patch.object(inference, "can_preload", lambda *_: False),
        mock.patch.object(inference, "connect", lambda *_, **__: closing(RoomyCluster())),
    ):
        yield


@contextmanager
def pausing(step, *locations):
    """Once all these runs exist, pause them when a worker of this process reaches that step."""
    from orchestrator.runs.folder import RunFolder
    from workers.worker import Worker

    folders, whole = [RunFolder(str(location)) for location in locations], Worker.run

    def run(worker, until, *rest):
        if not all(folder.exists() for folder in folders):
            return whole(worker, until, *rest)
        report = whole(worker, min(until, step), *rest)
        if report.step >= step:
            for folder in folders:
                folder.pause()
            time.sleep(2 * folders[0].store.pace)  # the driver reads its requests at that pace
        return report

    with mock.patch.object(Worker, "run", run):
        yield


def job_of(name, jobs):
    """`jobs` is a copy of the folder of that name."""
    import orchestrator as orch

    if (path := Path(jobs, f"{name}.yaml")).exists():
        return orch.Job.from_yaml(path)
    # A pickle holds the name of its function's file, so that name has no folder in it.
    script = {"__name__": "__main__"}
    exec(compile(Path(jobs, f"{name}.py").read_text(), f"{name}.py", "exec"), script)
    return script["job"]


def trained(run):
    """What a run that has succeeded came to: its state, its scores and its model's digest."""
    result = run.wait()
    assert result.state == "succeeded"
    found = {"step": result.step, "weights_sha256": result.weights_sha256}
    if "trials" in (status := run.status()):
        found["ranking"] = [trial["trial"] for trial in status["trials"]]
        for trial in status["trials"]:
            number = trial["trial"]
            found |= _under(f"trial {number}", trial["params"])
            found |= _under(f"trial {number}", trained(type(run)(run.folder.trial(number))))
        return {key: np.asarray(value) for key, value in found.items()}

    state = safetensors.load(run.folder.checkpoints.at(result.step).files["state.safetensors"])
    # Bytes are encodings of other state, such as JSON. What they hold shows in the weights.
    found |= _under("state", {k: v for k, v in state.items() if v.dtype != np.uint8})
    if run.folder.spec().ps:  # its tables are not in that file
        found |= _under("weights", dict(enumerate(result.load_model().get_weights())))
    for event in run.events():
        if event["event"] == "eval":
            found |= _under(f"eval {event['step']}", event["metrics"])
    return {key: np.asarray(value) for key, value in found.items()}


def exported(run):
    """Of a run that has succeeded: its model's weights and their digest, and its last score."""
    result = run.wait()
    found = {"step": result.step, "weights_sha256": result.weights_sha256}
    found |= _under("weights", dict(enumerate(result.load_model().get_weights())))
    found |= _under("eval", result.metrics["eval"])
    return {key: np.asarray(value) for key, value in found.items()}


def used(run, rows, scratch):
    """What evaluating, exporting, and predicting on the file `rows`, give."""
    import keras

    found = _under("evaluate", run.evaluate()["metrics"]) if run.folder.spec().has_eval else {}
    found["weights_sha256"] = run.export(Path(scratch, "exported.keras"))["weights_sha256"]
    own_classes = runpy.run_path(str(JOBS / "gan.py"))
    model = keras.saving.load_model(Path(scratch, "exported.keras"), own_classes, compile=False)
    found["export"] = np.concatenate([weight.ravel() for weight in model.get_weights()])
    if rows:
        run.predict(rows, Path(scratch, "predicted.parquet"))
        predicted = parquet.read_table(Path(scratch, "predicted.parquet"))
        found |= _under("predict", predicted.to_pydict())
    return {key: np.asarray(value) for key, value in found.items()}


def _under(prefix, values):
    return {f"{prefix}/{key}": value for key, value in values.items()}
