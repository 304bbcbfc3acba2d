"""Under `distribute`, each kind of input, model and callback gives what plain Keras gives."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.cases import Jitter
from tests.support.inline import Positions
from tests.support.scripts import classifier, rows

X, Y = rows()
layers = keras.layers
QUIET = {"epochs": 2, "verbose": 0}


def arrays_with_every_argument():
    model = classifier(weighted_metrics=["accuracy"])
    model.fit(
        X, Y, batch_size=10, epochs=5, initial_epoch=1, validation_split=0.25, validation_freq=2,
        class_weight={0: 2.0, 1: 1.0, 2: 0.5}, verbose=0,
    )  # fmt: skip
    return model


def sample_weights_and_steps_per_execution():
    model = classifier(steps_per_execution=2)
    weights = np.linspace(0, 1, len(X))
    model.fit(X.astype(float), Y, 10, sample_weight=weights, **QUIET)
    return model


def a_repeated_and_shuffled_dataset():
    data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(48).repeat().batch(8)
    model = classifier(optimizer=keras.optimizers.AdamW(use_ema=True, clipnorm=0.1))
    model.fit(data, steps_per_epoch=5, validation_data=(X, Y), shuffle=False, **QUIET)
    return model


def padded_batches_of_unknown_number_under_a_mask():
    def sequences():
        for length in np.random.default_rng(0).integers(1, 7, 20):
            yield np.arange(1, length + 1), np.arange(length) % 3

    specs = (tf.TensorSpec([None], tf.int64),) * 2
    data = tf.data.Dataset.from_generator(sequences, output_signature=specs).padded_batch(8)
    model = keras.Sequential([layers.Embedding(8, 4, mask_zero=True), layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.fit(data, shuffle=False, **QUIET)
    return model


def a_py_dataset_of_nested_batches():
    class Batches(keras.utils.PyDataset):
        shift = 0

        def __len__(self):
            return 4

        def __getitem__(self, index):
            part = slice(12 * index, 12 * index + 12)
            return {"a": X[part] + self.shift, "b": X[part, :2]}, (Y[part], X[part, 0])

        def on_epoch_end(self):
            self.shift += 1

    inputs = {"a": keras.Input((5,), name="a"), "b": keras.Input((2,), name="b")}
    hidden = layers.Concatenate()(list(inputs.values()))
    model = keras.Model(inputs, (layers.Dense(3, "softmax")(hidden), layers.Dense(1)(hidden)))
    model.compile("rmsprop", ["sparse_categorical_crossentropy", "mse"])
    model.fit(Batches(), shuffle=False, **QUIET)
    return model


def a_generator():
    def batches():
        for start in range(10**9):
            yield X[start % 30 :][:9], Y[start % 30 :][:9]

    model = classifier()
    model.fit(batches(), steps_per_epoch=4, shuffle=False, **QUIET)
    return model


def a_subclass_with_a_closure_and_lookup_tables():
    scale = tf.Variable(0.5)
    words = layers.TextVectorization(output_sequence_length=3)
    words.adapt(list("abcde"))

    class Mine(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed, self.head = layers.Embedding(8, 4), layers.Dense(3, "softmax")

        def call(self, text):
            return self.head(keras.ops.mean(self.embed(words(text)), 1) * scale)

    texts = [" ".join(np.random.default_rng(i).choice(list("abcdez"), 3)) for i in range(48)]
    model = Mine()
    model.compile("adam", "sparse_categorical_crossentropy")
    doubling = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: scale.assign(2 * scale))
    model.fit(tf.constant(texts), Y, 16, callbacks=[doubling], **QUIET)
    return model


def two_optimizers_in_its_own_steps():
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second = layers.Dense(5), layers.Dense(1)
            self.optimizers = keras.optimizers.SGD(0.1), keras.optimizers.Adam(0.1)
            self.tracker = keras.metrics.Mean(name="named_otherwise")

        def train_step(self, x):
            for layer, optimizer, sign in zip(self.layers, self.optimizers, (1, -1), strict=True):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(tf.square(self.second(self.first(x)) - sign))
                optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
            self.tracker.update_state(loss)
            return {"last": loss, "mean": self.tracker.result()}

        def test_step(self, x):
            return {"size": tf.reduce_mean(tf.abs(self.first(x)))}

    model = Pair()
    model.compile()
    model.fit(X, batch_size=20, validation_data=X, **QUIET)
    return model


def embeddings_with_repeated_ids_in_its_own_step():
    """Adam squares each row of a sparse gradient. The second update sees the first one's result."""

    class Tables(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second = layers.Embedding(3, 2), layers.Embedding(3, 2)
            self.optimizers = keras.optimizers.Adam(0.1), keras.optimizers.Adam(0.1)

        def train_step(self, ids):
            for layer, optimizer, sign in zip(self.layers, self.optimizers, (1, -1), strict=True):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(tf.square(self.first(ids) + self.second(ids) - sign))
                optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
            return {"loss": loss}

    model = Tables()
    model.compile()
    model.fit(Y, batch_size=20, **QUIET)
    return model


def a_position_embedding():
    model = classifier(Positions(np.arange(8)))
    model.fit(X, Y, 16, **QUIET)
    return model


def a_position_embedding_in_its_own_step():
    class Own(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    model = Own([keras.Input((5,)), Positions(np.arange(5)), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.1), "mse")
    model.fit(X, Y, 16, **QUIET)
    return model


def a_second_fit_after_unfreezing_with_lora():
    model = classifier()
    model.layers[0].trainable = False
    model.compile("adam", model.loss)
    model.fit(X, Y, 16, **QUIET)
    model.layers[0].trainable = True
    model.layers[0].enable_lora(2)
    model.compile("sgd", model.loss)
    model.fit(X, Y, 16, **QUIET)
    return model


def schedulers_by_epoch_and_by_batch():
    class ByBatch(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            optimizer = self.model.optimizer
            optimizer.learning_rate *= 1 + 0.1 * (int(optimizer.iterations) % 3)

    by_epoch = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    model = classifier()
    model.fit(X, Y, 8, callbacks=[by_epoch, ByBatch()], **QUIET)
    return model


def callbacks_that_use_the_model_while_the_workers_are_ahead():
    model = classifier()
    forward = tf.function(lambda: tf.reduce_sum(model(X)))
    forward()
    seen = []

    def use(batch, logs):
        seen.append(logs["loss"])
        if batch == 5:
            seen.append(float(forward()))
        if batch == 11:
            model.layers[0].bias.assign(np.ones(8))
        if batch == 17:
            model.optimizer.learning_rate = 0.05
            model.reset_metrics()
        model.stop_training = len(seen) == 45

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=use)]
    model.fit(*rows(96), 4, callbacks=callbacks, **QUIET)
    model.history.history["seen"] = seen
    return model


def early_stopping_that_restores_the_best():
    model = classifier(optimizer=keras.optimizers.SGD(0.3))
    stopping = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
    model.fit(X, Y, 16, 50, 0, [stopping], validation_data=(X, (Y + 1) % 3))
    assert 0 < stopping.stopped_epoch < 49
    return model


def a_contrastive_loss():
    def in_batch(y, embedded):
        logits = embedded @ tf.transpose(embedded[::-1])
        own = tf.range(tf.shape(logits)[0])
        return keras.losses.sparse_categorical_crossentropy(own, logits, from_logits=True)

    model = classifier()
    model.compile("adam", in_batch)
    model.fit(X, Y, 16, **QUIET)
    return model


def a_step_that_counts_on_the_batch_size():
    class Fixed(keras.Sequential):
        def train_step(self, data):
            return super().train_step((data[0] + tf.range(16.0)[:, None] / 16, data[1]))

    model = Fixed([keras.Input((5,)), layers.Dense(1)])
    model.compile("sgd", "mse")
    data = tf.data.Dataset.from_tensor_slices((X[:40], Y[:40])).batch(16, drop_remainder=True)
    model.fit(data, shuffle=False, **QUIET)
    return model


def two_streams_of_different_sizes():
    class Both(keras.Sequential):
        def train_step(self, data):
            (x, y), unlabelled = data
            return super().train_step((x + tf.reduce_mean(unlabelled, 0), y))

    slices = tf.data.Dataset.from_tensor_slices
    model = Both([keras.Input((5,)), layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(
        tf.data.Dataset.zip(slices((X, Y)).batch(12), slices(X).batch(4)), shuffle=False, **QUIET
    )
    return model


def a_step_that_writes_to_a_bare_variable():
    count = tf.Variable(0.0)

    class Counting(keras.Sequential):
        def train_step(self, data):
            return super().train_step((data[0] / count.assign_add(1), data[1]))

    model = Counting([keras.Input((5,)), layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(X, Y, 16, **QUIET)
    assert count.numpy() == 6
    return model


def ragged_batches():
    class Pooled(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = layers.Dense(1)

        def train_step(self, data):
            return super().train_step((tf.reduce_sum(data[0], 1, keepdims=True), data[1]))

        def call(self, x):
            return self.head(x)

    lists = tf.ragged.constant([row[: 1 + i % 4].tolist() for i, row in enumerate(X)])
    model = Pooled()
    model.compile("sgd", "mse")
    model.fit(tf.data.Dataset.from_tensor_slices((lists, Y)).batch(20), shuffle=False, **QUIET)
    return model


SPLIT = [
    arrays_with_every_argument,
    sample_weights_and_steps_per_execution,
    a_repeated_and_shuffled_dataset,
    padded_batches_of_unknown_number_under_a_mask,
    a_py_dataset_of_nested_batches,
    a_generator,
    a_subclass_with_a_closure_and_lookup_tables,
    two_optimizers_in_its_own_steps,
    embeddings_with_repeated_ids_in_its_own_step,
    a_position_embedding,
    a_position_embedding_in_its_own_step,
    a_second_fit_after_unfreezing_with_lora,
    schedulers_by_epoch_and_by_batch,
    callbacks_that_use_the_model_while_the_workers_are_ahead,
    early_stopping_that_restores_the_best,
    a_contrastive_loss,
    a_step_that_counts_on_the_batch_size,
]
ONE_SHARD = {
    two_streams_of_different_sizes: "different numbers of rows",
    a_step_that_writes_to_a_bare_variable: "writes to the tf.Variable",
    ragged_batches: "ragged or sparse",
}
QUICK = arrays_with_every_argument, a_py_dataset_of_nested_batches, two_optimizers_in_its_own_steps
CASES = [
    pytest.param(script, id=script.__name__, marks=() if script in QUICK else pytest.mark.slow)
    for script in (*SPLIT, *ONE_SHARD)
]


@pytest.mark.parametrize("script", CASES)
def test_the_model_its_optimizer_and_its_history_are_those_of_fit(script, execute, capsys):
    expected = execute(script, plain=True)
    model = execute(script)

    assert model.history.epoch == expected.history.epoch
    assert list(model.history.history) == list(expected.history.history)
    for name, values in expected.history.history.items():
        np.testing.assert_allclose(model.history.history[name], values, atol=1e-5, rtol=1e-5)
    ours, theirs = ([*each.weights, *each.optimizer.variables] for each in (model, expected))
    for variable, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(variable.numpy(), wanted.numpy(), atol=1e-5, rtol=1e-5)
    for fit in execute.run.fits():
        assert fit.status()["state"] == "succeeded"
        assert fit.folder.spec().train.shards == (1 if script in ONE_SHARD else 4)
    assert ONE_SHARD.get(script, "4 shards") in capsys.readouterr().err


def test_every_hook_is_called_once_in_the_order_of_fit_with_its_logs(execute, capsys):
    def script():
        calls = []
        callback = keras.callbacks.Callback()

        def recorder(hook):
            return lambda *given, logs=None: calls.append((hook, *given, logs))

        for hook in dir(callback):
            if hook.startswith(("on_train", "on_test", "on_epoch")):
                setattr(callback, hook, recorder(hook))
        classifier().fit(X, Y, 16, 2, 1, [callback], validation_data=(X, Y))
        return keras.tree.flatten([calls, callback.params])

    expected = execute(script, plain=True)
    capsys.readouterr()
    assert execute(script) == pytest.approx(expected, abs=1e-5)
    bar = capsys.readouterr().out
    assert "Epoch 2/2" in bar and "3/3" in bar and "val_loss" in bar and "orch" not in bar


@pytest.mark.slow
def test_augmentation_is_new_in_each_epoch_and_the_same_in_each_run(execute):
    def script():
        noisy = tf.data.Dataset.from_tensor_slices((X, Y)).map(
            lambda x, y: (x + tf.random.normal([5]), y), num_parallel_calls=4
        )
        model = classifier(optimizer=keras.optimizers.SGD(0.0))
        return model.fit(noisy.batch(16), epochs=3, verbose=0, shuffle=False).history["loss"]

    losses = execute(script)
    assert len(set(losses)) == 3
    assert execute(script) == losses


@pytest.mark.slow
def test_a_nan_reaches_the_callbacks_as_in_fit(execute):
    def script():
        x = X.copy()
        x[20] = np.nan
        model = classifier()
        model.fit(x, Y, 8, 3, 0, [keras.callbacks.TerminateOnNaN()], shuffle=False)
        return int(model.optimizer.iterations), model.history.history["loss"]

    steps, (loss,) = execute(script)
    assert steps == 3 and np.isnan(loss)


@pytest.mark.slow
def test_a_shared_lookup_that_repeats_an_id_is_stated_and_one_shard_is_fit(execute, capsys):
    def script():
        model = classifier(Positions(np.arange(8) % 2), optimizer=keras.optimizers.Adam(0.1))
        return model.fit(X, Y, 16, **QUIET).history["loss"]

    expected = pytest.approx(execute(script, plain=True), abs=1e-5)
    assert execute(script) != expected
    assert "a lookup with repeated ids in" in capsys.readouterr().err
    assert execute(script, train__shards=1) == expected
    assert "repeated ids" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_fit_leaves_the_global_generators_as_keras_does(execute):
    """A layer that is made afterwards gets its initial weights from them."""

    class Drawing(keras.Sequential):
        def train_step(self, data):
            return super().train_step((data[0] + tf.random.uniform([5]), data[1]))

    def script():
        model = Drawing([keras.Input((5,)), layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(X, Y, 16, **QUIET)
        return random.random(), np.random.random()

    assert execute(script) == execute(script, plain=True)


@pytest.mark.slow
def test_a_layer_may_draw_from_the_global_generator_in_training_alone(execute):
    def script():
        return classifier(Jitter(), layers.BatchNormalization()).fit(X, Y, 16, **QUIET).history

    assert execute(script) == execute(script)
