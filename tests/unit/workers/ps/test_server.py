"""A parameter-server shard and its parts, called directly."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import GroupBroken
from tests.support.pool import collected, setup_of
from tests.support.tables import job_of
from workers.ps.catalog import Catalog, Initializer, Table, decode_segment
from workers.ps.describe import TableOptimizer, initializer_of
from workers.ps.optimizers import UpdateRule
from workers.ps.partition import merged
from workers.ps.sequencer import UpdateSequencer
from workers.ps.server import ParameterServer

TERMS = np.array([[1.0, 1, 1]])  # a rate of 1


@pytest.fixture
def shard():
    shard = ParameterServer()
    shard.prepare(setup_of(job_of(ps={"shards": 1})))
    shard.join(1, 0, Catalog((Table("t", 50, 1, Initializer(), UpdateRule("sgd")),)), 0, {})
    return shard


def stage(shard, generation, number, row, gradient):
    shard.stage(generation, {number: {0: (np.array([row]), np.float32([[gradient]]))}})


def read(shard, generation, step, row):
    return shard.pull(generation, [np.array([row])], step, TERMS)[1][0].item()


def test_a_step_is_applied_once_in_the_order_of_its_shards_and_can_be_undone(shard):
    for number, gradient in (2, 1), (1, -1e8), (0, 1e8), (1, -1e8):
        stage(shard, 1, number, 7, gradient)
    ordered = -merged(np.zeros(3, int), np.float32([[1e8], [-1e8], [1]]))[1].item()
    assert [read(shard, 1, step, 7) for step in (0, 1, 1)] == [0, ordered, ordered]

    shard.join(2, 0, shard._catalog, 0, {})  # the only worker that got to step 1 has died
    assert read(shard, 2, 0, 7) == 0
    with pytest.raises(GroupBroken):
        stage(shard, 1, 0, 7, 5)
    assert read(shard, 2, 1, 7) == ordered  # as a spare that had got there would ask


def test_a_checkpoint_has_the_rows_as_they_were_while_training_goes_on(shard):
    for step in range(4):
        if step == 1:
            shard.save()
        stage(shard, 1, 0, 24, 1)
        read(shard, 1, step + 1, 24)
    saved = collected(shard)
    _, (block,) = decode_segment(saved.files[dict(saved.segments)[0]])
    assert block[:, 0, 0].tolist() == [0, -1, 0] and read(shard, 1, 4, 24) == -4


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(-99, 99))))
def test_merging_sums_the_rows_of_each_id(pairs):
    ids, rows = np.array(pairs, int).reshape(-1, 2).T
    distinct, sums = merged(ids, rows[:, None])
    assert dict(zip(distinct, sums[:, 0], strict=True)) == {i: rows[ids == i].sum() for i in ids}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"weight_decay": 0.1, "clipvalue": 0.5}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adagrad", {"initial_accumulator_value": 0.3}),
        ("AdamW", {"beta_1": 0.5, "weight_decay": 0.2}),
        ("Ftrl", {"l1_regularization_strength": 0.9, "l2_regularization_strength": 0.2, "beta": 0.3,
                  "l2_shrinkage_regularization_strength": 0.1, "learning_rate_power": -0.7}),
    ],
)  # fmt: skip
def test_rows_that_every_step_touches_move_as_in_keras(name, settings):
    theirs, variable = (
        getattr(keras.optimizers, name)(0.1, **settings),
        keras.Variable(np.ones((4, 3), "f")),
    )
    rule = TableOptimizer(theirs, None).rule(variable, is_table=True)
    held = np.float32([1, *rule.slots])[:, None] * np.ones((4, 1, 3), "f")
    for count, gradient in enumerate(
        np.random.default_rng(0).normal(size=(6, 4, 3)).astype("f"), 1
    ):
        theirs.apply([tf.constant(gradient)], [variable])
        held = rule.apply(held, gradient, 0.1, count)
    np.testing.assert_allclose(held[:, 0], variable.numpy(), atol=1e-5)
    assert held.dtype == np.float32


@pytest.mark.parametrize(
    "given",
    ["ones", "uniform", "glorot_uniform", "glorot_normal", "he_normal", "he_uniform",
     keras.initializers.Constant(3), keras.initializers.RandomNormal(2, 0.5),
     keras.initializers.TruncatedNormal(-1, 2), keras.initializers.RandomUniform(1, 4)],
)  # fmt: skip
def test_initial_values_are_distributed_as_keras_s(given):
    layer = keras.layers.Embedding(4000, 50, given)
    ours = initializer_of(layer).draw(np.random.default_rng(0), 200_000)
    theirs = layer.embeddings_initializer((4000, 50)).numpy()
    points = [0.01, 0.2, 0.5, 0.8, 0.99]
    np.testing.assert_allclose(
        np.quantile(ours, points), np.quantile(theirs, points), atol=0.06 * theirs.std()
    )
    assert ours.dtype == np.float32


def test_the_ledger_turns_a_stale_update_away_and_holds_nobody_up():
    sequencer, sums = UpdateSequencer(0, max_staleness=2, log_every=5), np.ones(1)
    assert [sequencer.claim(5), sequencer.claim(5)] == [0, 1]  # a slow worker's, and a quick one's
    quick = [sequencer.admit(step, sums, range(step, 5), 9, False).batch for step in range(4)]
    assert quick == [2, 3, 4, None]
    assert sequencer.admit(1, sums, range(5), 9, False) is None
    (window,) = sequencer.admit(2, sums, range(5), 9, False).windows
    assert (window.step, window.sums) == (5, 5)
    assert window.metrics == {"staleness": 0.4, "staleness_max": 2, "recomputed": 1}


def test_changes_are_small_and_restore_the_rows_of_the_moment_of_their_save():
    def server():
        new = ParameterServer()
        new.prepare(setup_of(job_of(ps={"shards": 1})))
        return new

    def push(ids):
        gradients = {0: (ids, random.normal(size=(len(ids), 8)).astype("float32"))}
        live.push(1, gradients, TERMS)

    rows, random, live, files = 48_000, np.random.default_rng(0), server(), {}
    live.join(
        1,
        0,
        Catalog((Table("t", rows, 8, Initializer("uniform", 0, 1), UpdateRule("sgd")),)),
        0,
        {},
    )
    sizes, lengths = [], []
    for turn in range(24):
        if turn % 3 == 2:  # a worker dies meanwhile, so this save is never collected
            live.save_changes()
        wanted = live._partitions[0].read(np.arange(rows))
        live.save_changes()
        push(np.unique(random.integers(rows, size=rows // 20)))  # while the save is under way
        saved = collected(live)
        files |= saved.files
        sizes.append(sum(map(len, saved.files.values())))
        lengths.append(len(saved.segments))

        restored = server()
        for unit, checksum in saved.segments:
            restored.take(unit, files[checksum])
        assert np.array_equal(restored._partitions[0].read(np.arange(rows)), wanted)
        assert restored._stored == live._stored
    assert np.median(sizes) < sizes[0] / 10
    assert max(lengths) > 10 * 24 > lengths[-1]  # each unit was written whole again

    live.save()
    assert len(collected(live).segments) == 24
