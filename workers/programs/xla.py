"""Which of a step's graphs go through XLA. That affects the bits, so no timing has a part in it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tensorflow as tf

from orchestrator.errors import JobError
from orchestrator.spec.job import Spec
from workers.backend import tf_private
from workers.backend.determinism import refuse_nondeterministic, without_scatters
from workers.backend.graphs import CalledGraph, Graph, Tensors
from workers.programs.sharded import ShardFunction, ShardMapper
from workers.programs.split_function import SplitFunction
from workers.programs.xla_on_cpu import gains_from_xla, with_index_checks
from workers.whole_batch.segments import Segments, cut

COMPILE_ERRORS = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError)


class Compiler:
    """Makes the traced graphs of one program into those that run.

    `train.xla: auto` means XLA on a GPU, and on a CPU only for a graph that `gains_from_xla`. A run
    of format 1 began with XLA only for its shards under NCCL, and must keep that rounding.
    """

    def __init__(self, spec: Spec, run_format: int, is_eager: bool = False) -> None:
        self._spec = spec
        self._obstacle = _obstacle(spec, is_eager)
        is_format_1 = run_format == 1
        self.is_on_gpu = spec.cluster.gpus_per_worker > 0 and not is_format_1
        self._runs_as_calls = not (is_format_1 or spec.ps or self.is_on_gpu)  # see `_as_run`
        if isinstance(spec.train.xla, bool):
            self._compiles_all = spec.train.xla
            self._compiles_if_it_gains = False
        else:
            self._compiles_all = self.is_on_gpu or spec.cluster.has_nccl
            self._compiles_if_it_gains = self._runs_as_calls
        self._compiled: set[str] = set()  # "shards", "update" or both
        self.warnings: list[str] = []
        if self._compiles_all and self._obstacle:
            self.warnings.append(warning_or_refusal(spec, "step", self._obstacle))

    def platform(self) -> dict[str, str]:
        return platform(self._compiled)

    def tracing_update(self, optimizer: Any) -> AbstractContextManager[None]:
        return without_scatters(optimizer) if self.is_on_gpu else nullcontext()

    # One graph at a time. Each method returns the same graph if XLA is not to be used for it.

    def shard(self, graph: Graph) -> Graph:
        self._check(graph)
        if self._obstacle or not _has_fixed_rows(graph):
            return graph
        if not (self._compiles_all or self._gains(graph)):
            return graph
        self._compiled.add("shards")
        if not self.is_on_gpu:
            return with_index_checks(graph) if self._runs_as_calls else _compile(graph)
        # Traced with determinism on, a cross-entropy would use a gather, whose gradient scatters.
        # XLA's own version of the usual operation is deterministic.
        with tf_private.op_determinism(False):
            return _compile(graph)

    def compiles_segments(self, graph: Graph) -> bool:
        """For a graph that is cut at its collectives. `auto` leaves those alone on a CPU."""
        self._check(graph)
        if self._obstacle or not (self._compiles_all and _has_fixed_rows(graph)):
            return False
        self._compiled.add("shards")
        return True

    def update(self, graph: Graph) -> Graph:
        """Sparse gradients rule XLA out. Its deterministic scatter takes one row at a time."""
        has_sparse = len(graph.signature) > 1
        if self._obstacle or has_sparse:
            return graph
        if not ((self._compiles_all and self.is_on_gpu) or self._gains(graph)):
            return graph
        self._compiled.add("update")
        return _compile(graph)

    # For a job's programs, which run their graphs in this process

    def prepare_shards(self, mappers: Sequence[ShardMapper], run: Callable[[], object]) -> None:
        """`run` computes the first batch. Every worker has that, so all make the same choice."""

        def rework(with_xla: bool) -> None:
            how = self.shard if with_xla else self._check

            def segments(graph: Graph) -> Segments:
                return cut(self._check(graph), with_xla and self.compiles_segments(graph))

            for mapper in mappers:
                if isinstance(mapper, ShardFunction):
                    mapper.rework(lambda graph: self._as_run(how(graph)))
                elif isinstance(mapper, SplitFunction):
                    mapper.cut_with(segments)

        rework(with_xla=True)
        try:
            run()
        except COMPILE_ERRORS as error:
            if "shards" not in self._compiled:
                raise
            self._compiled.remove("shards")
            rework(with_xla=False)
            run()  # if the batch is at fault, this gives the true error
            self.warnings.append(warning_or_refusal(self._spec, "step", cause_of(error)))

    def prepare_update(self, graph: Graph) -> Graph:
        compiled = self.update(graph)
        if self.is_on_gpu and compiled is not graph:
            return _CompiledIfPossible(compiled, graph, self._give_up_update)
        return self._as_run(compiled)

    def _gains(self, graph: Graph) -> bool:
        return self._compiles_if_it_gains and gains_from_xla(graph)

    def _give_up_update(self, reason: str) -> None:
        self._compiled.discard("update")
        self.warnings.append(warning_or_refusal(self._spec, "update", reason))

    def _as_run(self, graph: Graph) -> Graph:
        """As a `CalledGraph`, it has the bits that it has in a `StepLoop` or an `Overlap`."""
        return CalledGraph(graph) if self._runs_as_calls else graph

    def _check(self, graph: Graph) -> Graph:
        if self._spec.needs_gpu_determinism:
            refuse_nondeterministic(graph)
        return graph


class _CompiledIfPossible(Graph):
    """An update can't be tried in advance. XLA refuses it at its first call, before any effect."""

    def __init__(self, compiled: Graph, plain: Graph, on_refusal: Callable[[str], None]) -> None:
        vars(self).update(vars(plain))
        self._untried: Graph | None = compiled
        self._chosen = plain
        self._on_refusal = on_refusal

    def __call__(self, *arrays: Any) -> Tensors:
        compiled = self._untried
        self._untried = None
        if compiled:
            try:
                outputs = compiled(*arrays)
            except COMPILE_ERRORS as error:
                self._on_refusal(cause_of(error))
            else:
                self._chosen = compiled
                return outputs
        return self._chosen(*arrays)


def platform(compiled_parts: Collection[str]) -> dict[str, str]:
    return {"XLA for": " and ".join(sorted(compiled_parts)) or "nothing"}


def warning_or_refusal(spec: Spec, part: str, reason: str) -> str:
    """The warning that XLA is not used. A job that has asked for it by name is refused instead."""
    if spec.train.xla is True:
        raise JobError(f"the {part} can't run under XLA: {reason}. Leave this out.", "train.xla")
    return f"the {part} runs without XLA: {reason}."


def _obstacle(spec: Spec, is_eager: bool) -> str:
    if is_eager:
        return "the model has run_eagerly"
    if spec.train.recompute:
        return "XLA would undo train.recompute"
    if spec.problems:
        return "it would be compiled anew for each length of text"
    if spec.ps:
        return "it would be compiled anew for each number of looked-up rows"
    return ""


def _has_fixed_rows(graph: Graph) -> bool:
    """XLA compiles once per shape. Batch sizes are few, so no other axis may be unknown."""
    return all(spec.shape[1:].is_fully_defined() for spec in graph.signature)


def _compile(graph: Graph) -> Graph:
    # Trace the function again: XLA can only compile the gradient of a loop that was traced for it.
    return Graph(tf.function(graph.function, jit_compile=True, autograph=False), graph.signature)


def cause_of(error: tf.errors.OpError) -> str:
    if operation := re.search(r"No registered '(\w+)' OpKernel", error.message):
        return f"XLA has no {operation[1]} operation"
    return re.sub(r"\{\{.*?\}\}", "", error.message).strip().partition("\n")[0].rstrip(".")[:300]
