"""Cutting a graph at its collectives, and running the pieces, on examples worked by hand."""

import numpy as np
import pytest
import tensorflow as tf

from orchestrator.errors import JobError
from workers.backend.graphs import Graph
from workers.comm.communicator import LocalCommunicator
from workers.whole_batch import norms
from workers.whole_batch.collectives import ShardPosition, refuse_nested_collectives
from workers.whole_batch.plan import Unsplittable
from workers.whole_batch.running import LoadedSegments, SegmentRunner, ShardCall
from workers.whole_batch.segments import cut


def loaded(function, spec):
    def with_position(numbers, x):
        return function(ShardPosition(*tf.unstack(numbers), None, None), x)

    graph = Graph(with_position, [tf.TensorSpec([3], tf.int64), spec])
    segments = LoadedSegments(cut(graph), graph.captured)
    segments.graph = graph  # TensorFlow drops the functions that it calls together with it
    return segments


def run(graph, *shards):
    """The outputs of each shard, as lists."""
    starts = np.cumsum([0, *map(len, shards)])
    calls = [
        ShardCall(graph, [shard], start, len(shard), starts[-1]) if len(shard) else None
        for shard, start in zip(shards, starts, strict=False)
    ]
    outputs = SegmentRunner().run(calls, LocalCommunicator(len(shards)))
    return [each and [tensor.numpy().tolist() for tensor in each] for each in outputs]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_collectives_that_wait_for_nothing_share_a_segment_and_unused_ones_are_dropped(dtype):
    weight = tf.Variable(10, dtype=dtype)

    def function(position, x):
        total, squares = position.sum(tf.reduce_sum(x)), position.sum(tf.reduce_sum(x * x))
        position.gather(x)
        centred = position.gather(x * weight - total)
        return [position.own_rows(centred[::-1]) + weight, squares]

    graph = loaded(function, tf.TensorSpec([None], dtype))
    assert [[each.kind for each in round_] for round_ in graph.schedule] == [
        ["sum", "sum"],
        ["gather"],
        [],
    ]
    assert graph.segments[2].common and not graph.segments[0].common  # it reverses the whole
    shards = np.array([1, 2], dtype), np.array([3], dtype), np.array([], dtype)
    assert run(graph, *shards) == [[[34, 24], 14], [[14], 14], None]


def test_a_loop_and_its_gradient_may_lie_on_two_sides_of_a_collective():
    def function(position, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            _, cubes = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y * x), (0, x))
        total = position.sum(tf.reduce_sum(cubes))
        return [tape.gradient(cubes, x, total * tf.ones_like(x))]

    graph = loaded(function, tf.TensorSpec([None]))
    assert run(graph, np.float32([1]), np.float32([2])) == [[[3 * 9]], [[12 * 9]]]


def test_an_assertion_on_the_whole_batch_is_kept():
    def function(position, x):
        tf.debugging.assert_less(position.sum(tf.reduce_sum(x)), 5.0, "too much")
        return [x]

    graph = loaded(function, tf.TensorSpec([None]))
    assert run(graph, np.float32([1]), np.float32([2])) == [[[1]], [[2]]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="too much"):
        run(graph, np.float32([3]), np.float32([4]))


def test_a_failed_shards_error_is_raised_if_tensorflow_first_reports_a_cancellation(monkeypatch):
    def function(position, x):
        tf.debugging.assert_less(x, 4.0, "too much")
        return [x]

    def cancelled_once(self, *inputs):
        monkeypatch.undo()
        raise tf.errors.CancelledError(None, None, "Function was cancelled before it was started")

    graph = loaded(function, tf.TensorSpec([None]))
    monkeypatch.setattr(Graph, "__call__", cancelled_once)
    with pytest.raises(tf.errors.InvalidArgumentError, match="too much"):
        run(graph, np.float32([3]), np.float32([4]))


@pytest.mark.parametrize("mapping", [tf.map_fn, tf.vectorized_map])
def test_a_collective_inside_a_loop_is_refused(mapping):
    with pytest.raises(Unsplittable, match="inside a graph's loop"):
        graph = loaded(lambda position, x: [mapping(position.sum, x)], tf.TensorSpec([2, 3]))
        refuse_nested_collectives(graph.graph.traced.graph)


def test_text_is_gathered_and_rows_of_unlike_shapes_are_refused():
    graph = loaded(lambda position, x: [position.gather(x)], tf.TensorSpec([None, None], tf.string))
    one, two = np.array([[b"a"]], object), np.array([[b"b", b"c"]], object)
    assert run(graph, one, one) == [[[[b"a"], [b"a"]]]] * 2
    with pytest.raises(JobError, match=r"rows of the shape \(1,\), and another \(2,\)"):
        run(graph, one, two)


def test_pooled_moments_keep_their_digits_under_a_large_mean():
    """The shards hold 4096 ± 1 twice, and 4099 once."""
    theirs = np.array([[1], [4099], [4099**2]], "float64")
    own = tf.constant([4096.0]), tf.constant([1.0])
    count, (mean, variance) = norms.pooled(tf.constant([2]), own, lambda sums: sums + theirs)
    assert (count[0], mean[0], variance[0]) == (3, 4097, np.float32(8 / 3))
