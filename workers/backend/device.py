"""Setting TensorFlow up in a worker. `configure` must run before TensorFlow's first operation."""

from __future__ import annotations

import ctypes
import gc
import os
import sys
from collections.abc import Mapping
from importlib import import_module, metadata

from orchestrator import machine
from orchestrator.errors import JobError
from orchestrator.protocols import Setup
from workers.backend import gpu, tf_private

_BACKEND = "KERAS_BACKEND"


def preload() -> None:
    """Import all that takes long, in a process from which workers for the CPU will be forked."""
    _load_tensorflow(wants_gpu=False)
    _import_without_gc("workers.worker", "workers.assemble", "workers.tasks.supervised")


def _load_tensorflow(wants_gpu: bool) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    if not wants_gpu and "tensorflow" not in sys.modules:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the node's GPUs are reserved for others
    keep_freed_memory()
    if "tensorflow" not in sys.modules:
        prefer_onednn()
    load_keras()


def configure(setup: Setup) -> None:
    wants_gpu = setup.spec.cluster.gpus_per_worker > 0
    _load_tensorflow(wants_gpu)

    import tensorflow as tf

    if tf_private.is_initialized():  # a process that has run a job keeps that job's threads
        return
    # Turn the memory optimizer off. For a large model, it would add gradients in the order in which
    # they arrive, and in one temporary variable that concurrent shards would share.
    rewrites = {"rewrite_options": {"memory_optimization": "NO_MEM_OPT"}}
    tf_private.set_session_config(tf.compat.v1.ConfigProto(graph_options=rewrites))
    # The bits depend on the intra-op threads, so the job fixes those. Inter-op threads are free.
    threads = setup.spec.train.threads or 1
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(max(1, setup.cores // threads))
    # On one thread of a CPU, every kernel is deterministic as it is.
    needs_determinism = setup.spec.needs_gpu_determinism if wants_gpu else threads > 1
    if needs_determinism:
        tf.config.experimental.enable_op_determinism()
    gpus = tf.config.list_physical_devices("GPU") if wants_gpu else []
    if gpus:  # Ray shows each worker only its own GPU
        tf.config.set_visible_devices(gpus[0], "GPU")
        tf.config.experimental.set_memory_growth(gpus[0], True)
    elif wants_gpu and setup.purpose == "train":  # a checkpoint may be used on any machine
        message = 'TensorFlow finds no GPU that it can use. Install with `pip install ".[gpu]"`.'
        raise JobError(message, "cluster.gpus_per_worker")


def backend_warnings(job_variables: Mapping[str, str] = {}) -> list[str]:
    """Warn if the user asked for a Keras backend other than TensorFlow.

    Call this after the user's code has run, since that code may set the backend too.
    """
    from workers.backend import keras_private  # it imports Keras

    if backend := os.environ.get(_BACKEND):
        is_in_job = job_variables.get(_BACKEND) == backend
        place = "environment.variables" if is_in_job else "the environment or the job's code"
        request = f"{_BACKEND} is {backend!r} in {place}"
    else:
        backend, path = keras_private.configured_backend()
        request = f"the backend is {backend!r} in {path}"
    if backend == "tensorflow":
        return []
    return [
        f"{request}, but orch trains on TensorFlow, whose results may differ. Set it to "
        "'tensorflow' there, and `model.fit` computes what orch does."
    ]


def prefer_onednn() -> None:
    """Turn oneDNN on for all x86 processors. By default, TensorFlow uses it on only some.

    Call this before TensorFlow is imported, which is when it reads the setting.
    """
    if os.uname().machine == "x86_64":
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def needs_nccl(setup: Setup) -> bool:
    """Whether this worker must load the NCCL build of Horovod.

    Only training sums on the device, and both builds can sum tensors that are on the CPU.
    """
    cluster = setup.spec.cluster
    return cluster.has_nccl and cluster.gpus_per_worker > 0 and setup.purpose == "train"


def platform(setup: Setup) -> dict[str, str]:
    """The versions and the hardware on which the bits depend, besides the job and its data."""
    return {
        **{name: metadata.version(name) for name in ("tensorflow", "keras", "numpy")},
        "processor": machine.processor()["model name"],
        **gpu.platform(),
        "collectives": setup.spec.cluster.collectives,
        "TF_ENABLE_ONEDNN_OPTS": str(int(tf_private.uses_onednn())),
        **{name: os.environ.get(name) or "unset" for name in ("XLA_FLAGS", "TF_XLA_FLAGS")},
    }


def caveats(setup: Setup) -> list[str]:
    if setup.spec.cluster.gpus_per_worker and not setup.spec.needs_gpu_determinism:
        return ["train.deterministic is false, so some GPU kernels round differently each time."]
    return []


def load_keras() -> None:
    """Import Keras with the TensorFlow backend, then restore KERAS_BACKEND for the warning."""
    if (keras := sys.modules.get("keras")) is None:
        requested = os.environ.get(_BACKEND)
        os.environ[_BACKEND] = "tensorflow"
        _import_without_gc("tensorflow", "keras")
        del os.environ[_BACKEND]
        if requested is not None:
            os.environ[_BACKEND] = requested
    elif (backend := keras.backend.backend()) != "tensorflow":
        raise JobError(
            f"this process has loaded Keras on {backend}, but orch trains on TensorFlow. Set "
            f"{_BACKEND}=tensorflow before Keras is imported."
        )


def _import_without_gc(*modules: str) -> None:
    """These imports make many lasting objects, which the garbage collector would keep scanning."""
    gc.disable()
    try:
        for name in modules:
            import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """Have glibc keep freed memory, or each step's buffers would be page-faulted in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 256 << 20)
        mallopt(top_pad, 64 << 20)
