"""Checking, for `orch doctor`, that Keras and TensorFlow have the private names that orch uses.

Each check uses some of `keras_private` or `tf_private` on a tiny model, graph or Dataset, and looks
at the result. That also finds a name that still exists but has lost its meaning. The libraries are
imported inside the checks, so that a failed import is reported like any other failure.
"""

from __future__ import annotations

from collections.abc import Iterator
from importlib import metadata
from typing import Any

import numpy as np

from orchestrator.errors import OrchError
from workers.backend import tf_private


def check_private_names() -> None:
    """Raise an `OrchError` that lists every check that fails."""
    checks = {
        "TensorFlow": [_eager_context, _graphs, _functions, _shipping, _datasets],
        "Keras": [_layers, _seeds_and_scopes, _logits, _losses, _optimizers, _callbacks, _fit],
    }
    problems = []
    for library, its_checks in checks.items():
        for check in its_checks:
            try:
                check()
            except Exception as error:  # an unknown version may fail in any way
                cause = f"{type(error).__name__}: {error}"
                problems.append(f"\n  {library} {metadata.version(library)}: {cause:.300}")
    if problems:
        raise OrchError(
            "orch uses private names that are missing or have changed. Install versions that orch "
            f"supports (see docs/versions.md).{''.join(dict.fromkeys(problems))}"
        )


def _expect(holds: object, claim: str) -> None:
    if not holds:
        raise ValueError(f"orch expects that {claim}")


# TensorFlow


def _eager_context() -> None:
    import tensorflow as tf

    before = tf_private.session_config()
    tf_private.set_session_config(tf.compat.v1.ConfigProto(operation_timeout_in_ms=123))
    timeout = tf_private.effective_session_config().operation_timeout_in_ms
    tf_private.set_session_config(before)
    _expect(timeout == 123, "the eager context takes its settings from `_config`")

    tf.random.set_seed(0)
    state = tf_private.eager_random_state()
    drawn = tf.random.uniform([2])
    _expect(tf_private.eager_random_state() != state, "`tf.random` takes its seeds from `_rng`")
    _expect(tf_private.is_initialized(), "an operation sets the eager context's `_initialized`")
    _expect(tf_private.numpy_view(drawn).shape == (2,), "a tensor's `_numpy` gives an array")
    tf_private.set_eager_random_state(state)
    _expect(tf_private.eager_random_state() == state, "the state of `_rng` can be set")
    _expect(tf_private.global_seed() == 0, "the eager context keeps its `_seed`")
    with tf_private.op_determinism(), tf_private.without_graph_optimizer():
        pass
    tf_private.uses_onednn()
    tf_private.random_op_modules()


def _graphs() -> None:
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        first = tf.constant(1.0)
        second = tf.constant(2.0)
        attributes = tf.negative(first).op.node_def.attr
        drawn = tf.raw_ops.RandomUniform(shape=[1], dtype=tf.float32)
    negation = tf_private.create_operation(graph, "Neg", [first], [tf.float32], attrs=attributes)
    tf_private.replace_input(negation, 0, second)
    _expect(negation.inputs[0] is second, "`_update_input` replaces an operation's input")
    tf_private.replace_attribute(drawn.op, "seed", tf.compat.v1.AttrValue(i=7))
    _expect(drawn.op.get_attr("seed") == 7, "`_set_attr` replaces an operation's attribute")
    _expect(tf_private.is_stateful(drawn.op), "a random operation has `_is_stateful` set")


def _functions() -> None:
    import tensorflow as tf

    def absolute(x: Any) -> Any:
        if x < 0:
            x = -x
        return x

    @tf.function(autograph=False, experimental_attributes={tf_private.NO_INLINE: True})
    def function(x: Any) -> Any:
        return [tf_private.call_with_autograph(absolute, (x,), None)]

    _expect(isinstance(function, tf_private.function_class()), "`tf.function` gives a `Function`")
    _expect(not tf_private.uses_autograph(function), "a `Function` keeps its `_autograph` option")
    traced = function.get_concrete_function(tf.TensorSpec([]))
    (result,) = tf_private.call_flat(traced, [tf.constant(-3.0)], traced.captured_inputs)
    _expect(float(result) == 3, "`_call_flat` calls a traced function")


def _shipping() -> None:
    import tensorflow as tf

    read = tf.Variable(2.0)
    written = tf.Variable(1.0)
    function = tf.function(lambda: written.assign_add(read), autograph=False)
    traced = function.get_concrete_function()
    (handle,) = tf_private.written_resources(traced)
    _expect(handle is written.handle, "a graph tells which of its variables it only reads")

    definition = type(traced.function_def).FromString(traced.function_def.SerializeToString())
    definition.signature.name += "_copy"
    tf_private.add_function(definition.SerializeToString())
    (result,) = tf.function(
        lambda: tf_private.call_by_name(
            definition.signature.name, traced.captured_inputs, [tf.float32]
        ),
        autograph=False,
        experimental_attributes={tf_private.NO_AUTOMATIC_ORDER: True},
    )()
    _expect(float(result) == 3, "a graph calls the eager context's `FunctionDef` by its name")

    definition.signature.name += "_again"
    graph = tf.Graph()
    tf_private.add_function_to_graph(graph, definition)
    _expect(graph.as_graph_def().library.function, "a graph takes an `AtomicFunction`")

    used: list[Any] = []
    with tf_private.watching_resources(lambda handle, _: used.append(handle)):
        function()
        _expect(any(each is handle for each in used), "a `tf.function` goes through `_call_flat`")
        used.clear()
        written.numpy()
        _expect(used and used[0] is handle, "a variable is read through its `handle`")
    table = tf_private.lookup_table_class()
    _expect(issubclass(tf.lookup.StaticHashTable, table), "there is one class of static tables")


def _datasets() -> None:
    import tensorflow as tf

    def generator() -> Iterator[list[int]]:
        yield [1]

    spec = tf.TensorSpec([None], tf.int32)
    source = tf.data.Dataset.from_generator(generator, output_signature=spec)
    repeated = source.repeat()
    taken = repeated.take(2)
    padded = source.padded_batch(2, padding_values=7)
    sampled = tf.data.Dataset.sample_from_datasets([source, source], stop_on_empty_dataset=True)
    kinds = {
        "FlatMapDataset": source,
        "RepeatDataset": repeated,
        "TakeDataset": taken,
        "PaddedBatchDataset": padded,
        "DirectedInterleaveDataset": sampled,
        "ZipDataset": tf.data.Dataset.zip(source, source),
        "CacheDataset": source.cache(),
    }
    for kind, stage in kinds.items():
        _expect(tf_private.stage_kind(stage) == kind, f"`tf.data` has a class `_{kind}`")
    _expect(tf_private.stage_inputs(taken) == [repeated], "`_inputs` gives a Dataset's inputs")
    _expect(tf_private.stage_count(repeated) < 0, "an endless `repeat` has a negative `_count`")
    _expect(tf_private.stage_count(taken) == 2, "`take` keeps its `_count`")
    _expect(tf_private.stops_on_empty_dataset(sampled), "sampling keeps `_stop_on_empty_dataset`")
    _expect(tf_private.stage_padding_values(padded) == 7, "`padded_batch` keeps `_padding_values`")
    graphs = [tf_private.stage_map_graph(source)]
    _expect(tf_private.stage_graphs(source) == graphs, "`_functions` includes `_map_func`")
    found = tf_private.stage_generator(source)
    _expect(found is generator, "`from_generator` keeps its generator in a `flat_map_fn`")


# Keras


def _layers() -> None:
    import keras

    from workers.backend import keras_private

    embedding = keras.layers.Embedding(3, 2)
    model = keras.Sequential([keras.Input([1], dtype="int32"), embedding])
    _expect(embedding in keras_private.all_layers(model), "`_flatten_layers` finds every layer")
    _expect(model not in keras_private.direct_sublayers(model), "`include_self` can be turned off")
    _expect(keras_private.call_takes_training(model), "a model sets `_call_has_training_arg`")

    (tensor,) = keras_private.flat_inputs(model) or []
    _expect(keras_private.input_structure(model) is tensor, "`_inputs_struct` holds the inputs")
    _expect(keras_private.outbound_nodes(tensor), "`_outbound_nodes` holds a tensor's readers")

    table = keras_private.embedding_table(embedding)
    (own,) = keras_private.own_variables(embedding)
    (trainable,) = keras_private.own_trainable_variables(embedding)
    _expect(own is table and trainable is table, "`_trainable_variables` holds a layer's weights")
    _expect(isinstance(table, keras_private.TensorFlowVariable), "weights are `backend.Variable`s")
    other_table = keras.Variable(np.zeros((3, 2), "float32"))
    unbuilt = keras.layers.Embedding(3, 2)
    keras_private.set_embedding_table(unbuilt, other_table)
    unbuilt.built = True
    _expect(unbuilt.embeddings is other_table, "an Embedding keeps its table in `_embeddings`")

    moments = getattr(keras.layers.BatchNormalization, keras_private.BATCH_NORM_MOMENTS)
    _expect(callable(moments), "BatchNormalization has a method `_moments`")
    _expect(
        keras_private.to_snake_case("TwoWords") == "two_words", "`to_snake_case` converts names"
    )


def _seeds_and_scopes() -> None:
    import keras
    import tensorflow as tf

    from workers.backend import keras_private

    name = keras_private.SEED_VARIABLE_NAME
    for generator in keras.random.SeedGenerator(1), keras_private.global_seed_generator():
        _expect(generator.state.name == name, f"a seed generator's variable is named `{name}`")
    keras_private.set_global_seed_generator(generator)
    _expect(keras_private.has_global_seed_generator(), "`global_state` has the seed generator")
    _expect(keras_private.draw_seed(1).shape == (2,), "`draw_seed` gives two numbers")
    initializer = keras.initializers.RandomNormal(seed=5)
    _expect(keras_private.initializer_seed(initializer) == 5, "an initializer keeps `_init_seed`")
    for function in keras_private.backend_random.dropout, keras_private.backend_random.shuffle:
        _expect(callable(function), "`backend.random` has `dropout` and `shuffle`")

    variable = keras.Variable(1.0)
    with keras.StatelessScope([(variable, 2.0)]) as scope:
        _expect(keras_private.in_stateless_scope(), "`in_stateless_scope` sees a scope")
        _expect(keras_private.get_stateless_scope() is scope, "`get_stateless_scope` returns it")
        stored = keras_private.stored_value(variable)
    _expect(isinstance(stored, tf.Variable), "a variable keeps its `tf.Variable` in `_value`")


def _logits() -> None:
    import keras
    import tensorflow as tf

    from workers.backend import keras_private

    logits, half = tf.constant([[40.0]]), tf.constant([[0.5]])
    found = keras_private.get_logits(keras.ops.sigmoid(logits))
    _expect(found is logits, "a sigmoid keeps its `_keras_logits`")
    keras_private.set_logits(half, logits)
    loss = keras.ops.binary_crossentropy(tf.zeros((1, 1)), half)
    _expect(float(loss[0, 0]) == 40, "a cross-entropy uses the `_keras_logits`")


def _losses() -> None:
    import keras
    import tensorflow as tf

    from workers.backend import keras_private

    inputs = keras.Input([1])
    model = keras.Model(inputs, [inputs + 1, inputs + 2])
    model.compile("sgd", ["mse", "mae"], metrics=["mae", "mae"])
    ones = tf.ones([2, 1])
    outputs = [ones + 1, ones + 2]

    def total_loss() -> float:
        return float(keras_private.compute_loss(model, ones, [ones, ones], outputs, None, True))

    _expect(total_loss() == 3, "`_compute_loss` adds up the compiled losses")
    terms = keras_private.loss_terms(model)
    _expect(len(terms) == 2, "`_flat_losses` holds each compiled loss")
    keras_private.set_loss_terms(model, [term._replace(loss=terms[0].loss) for term in terms])
    _expect(total_loss() == 5, "the compiled loss is computed from `_flat_losses`")

    _expect(len(keras_private.loss_term_trackers(model)) == 2, "`_compile_loss` tracks each term")
    _expect(keras_private.loss_tracker(model).name == "loss", "`_loss_tracker` reports the loss")
    _expect(keras_private.has_compiled_metrics(model), "`compile` sets `_compile_metrics`")
    arguments = keras_private.compile_arguments(model)
    _expect("optimizer" in arguments, "`_compile_config` holds the arguments of `compile`")
    loss = keras_private.get_loss("mse", ones, ones)
    _expect(isinstance(loss, keras.Loss), "`get_loss` finds a loss by its name")

    mask = tf.constant([True, False])
    keras_private.set_keras_mask(ones, mask)
    _expect(keras_private.get_keras_mask(ones) is mask, "`get_keras_mask` returns a tensor's mask")
    weights = keras_private.apply_mask(None, mask, "float32", "sum")
    _expect(weights.numpy().tolist() == [1, 0], "`apply_mask` turns a mask into sample weights")


def _optimizers() -> None:
    import keras

    from workers.backend import keras_private

    weight = keras.Variable(np.ones(2, "float32"))
    adam = keras.optimizers.Adam(0.5)
    adam.exclude_from_weight_decay([weight])
    adam.build([weight])
    _expect(isinstance(adam, keras_private.BaseOptimizer), "optimizers are `BaseOptimizer`s")
    rate = keras_private.learning_rate_source(adam)
    _expect(isinstance(rate, keras.Variable), "a constant `_learning_rate` is a variable")
    (optimized,) = keras_private.optimized_variables(adam)
    _expect(optimized is weight, "an optimizer keeps its `_trainable_variables`")
    _expect(not keras_private.decays(adam, weight), "`_use_weight_decay` respects exclusions")
    slots = keras_private.adam_slots(adam, weight.value)
    _expect(slots[0].shape == slots[1].shape == (2,), "Adam has `_momentums` and `_velocities`")


def _callbacks() -> None:
    import keras

    from workers.backend import keras_private

    callback = keras.callbacks.EarlyStopping("loss")
    model = keras.Sequential()
    callback.set_model(model)
    kept = getattr(callback, keras_private.CALLBACK_MODEL)
    _expect(kept is model, "a callback keeps its model in `_model`")
    keras_private.choose_monitor_direction(callback)
    _expect(callback.monitor_op is not None, "`_set_monitor_op` sets a callback's `monitor_op`")
    keras_private.configured_backend()
    with keras_private.saving_through_disk():
        pass


def _fit() -> None:
    import keras

    from workers.backend import keras_private

    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    _expect(not keras_private.has_strategy(model), "a model keeps its `_distribute_strategy`")
    _expect(keras_private.trainer_class() is not keras.Model, "a base class implements `fit`")
    _expect(callable(getattr(model, keras_private.AFTER_BUILD)), "a layer has `_post_build`")
    seen: list[Any] = []

    def train_function(batches: Iterator[Any]) -> dict[str, Any]:
        seen.append(next(batches))
        return {}

    model.train_function = train_function
    with keras_private.replacing_dataset(model, lambda _: ["ours"]):
        model.fit(np.ones([1, 1]), np.ones([1, 1]), verbose=0)
    _expect(seen == ["ours"], "`fit` iterates over its `_distributed_dataset`")
