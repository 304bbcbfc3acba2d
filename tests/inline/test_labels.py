"""Uneven lists, padded labels, masks and class weights, against Keras's own results."""

import io

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image
from pyarrow import feather

from orchestrator.errors import JobError
from tests.inline.test_columns import IN_ORDER, classifier
from tests.support.batches import given, inputs_of, taking, task_of, warnings_of
from tests.support.inline import X, assert_close, fitted, weights_of
from tests.unit.formats.test_text_files import stats_of
from workers.comm.communicator import LocalCommunicator
from workers.data.summary import Summary
from workers.features.evaluation import Evaluation

RELEASED = {"run_format": 1}
LISTS = {"history": [[1], [1, 2, 3, 4, 5], [1, 2]], "genres": [[1, 2], [1], [1, 2, 3]]}


def scores(task):
    return task.evaluate(LocalCommunicator(task._spec.train.shards), Evaluation()).metrics


def padded(rows, width, cut=None):
    return [row[:cut] + [0] * (width - len(row[:cut])) for row in rows]


@pytest.mark.parametrize(
    ("inputs", "max_length", "widths", "cuts"),
    [
        ((6, 3), None, (6, 3), (None, None)),
        ((6, 3), 6, (6, 3), (None, None)),
        ((6, 3), 3, (6, 3), (3, None)),
        ((4, 2), {"history": 4, "genres": 2}, (4, 2), (4, 2)),
        ((None, 3), None, (5, 3), (None, None)),
        ((None, None), {"genres": 1}, (5, 1), (None, 1)),
        ((None, None), None, (5, 5), (None, None)),
        ((6, None), None, (6, 6), (None, None)),
    ],
)
def test_each_list_is_padded_to_its_own_input(inputs, max_length, widths, cuts):
    build = taking(**{name: ("int32", (n,)) for name, n in zip(LISTS, inputs, strict=True)})
    found = inputs_of(build, LISTS, max_length=max_length)
    for (name, rows), width, cut in zip(LISTS.items(), widths, cuts, strict=True):
        assert found[name] == padded(rows, width, cut)


def test_a_list_that_is_too_long_is_named_and_max_length_must_name_lists():
    build = taking(history=("int32", (6,)), genres=("int32", (2,)))
    with pytest.raises(JobError, match=r"'genres' has a list of 3.* row 3.*\{genres: 2\}"):
        inputs_of(build, LISTS)
    even = {"history": [[1] * 9] * 2, "genres": [[1, 2]] * 2, "n": [1, 2]}
    assert inputs_of(build, even, max_length={"history": 6})["history"] == [[1] * 6] * 2
    with pytest.raises(JobError, match="'n' is not a column of lists"):
        inputs_of(build, even, max_length={"n": 6})


def tagger(loss, mask_zero=False, metrics=("accuracy",)):
    def build():
        ids = keras.Input((None,), dtype="int64")
        model = keras.Model(ids, layers.Embedding(5, 5, mask_zero=mask_zero)(ids))
        model.compile("sgd", loss, metrics=list(metrics))
        return model

    return build


def token_mean(y, logits):
    real = tf.cast(y > 0, tf.float32)
    losses = keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)
    return tf.reduce_sum(real * losses) / tf.reduce_sum(real)


def in_padded_batches():
    rows = [np.arange(length) % 4 + 1 for length in (2, 1, 2, 2, 3, 1, 30, 4)]
    spec = (tf.TensorSpec([None], tf.int64),) * 2
    pairs = tf.data.Dataset.from_generator(
        lambda: ((r, r[::-1]) for r in rows), None, None, None, spec
    )
    return pairs.padded_batch(4)


STOCK = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@pytest.mark.parametrize(
    ("loss", "mask_zero", "shards"), [(token_mean, False, 1), (STOCK, False, 3), (STOCK, True, 3)]
)
def test_labels_from_padded_batch_score_as_in_keras(loss, mask_zero, shards):
    build, data = tagger(loss, mask_zero), {"label": "y", "eval": "m.py:rows"}
    task = task_of(build, in_padded_batches(), batch_size=4, shards=shards, **data)
    found, wanted = scores(task), task._model.evaluate(in_padded_batches(), verbose=0)
    assert found["loss"] == pytest.approx(wanted[0], 1e-5)
    if loss is STOCK:
        hits = [
            (np.argmax(task._model(x), -1) == y.numpy())[(x.numpy() > 0) | (not mask_zero)]
            for x, y in in_padded_batches()
        ]
        assert found["accuracy"] == pytest.approx(np.concatenate(hits).mean())
    assert not warnings_of(task)


@pytest.mark.slow
def test_they_train_as_in_fit(train):
    run = train(
        tagger(STOCK), IN_ORDER | {"train": in_padded_batches}, {"epochs": 2, "batch_size": 4}
    )
    oracle = fitted(tagger(STOCK), in_padded_batches(), batch_size=None, epochs=2)
    assert_close(weights_of(run), oracle.get_weights())


def test_a_released_run_keeps_its_scaled_loss_and_is_warned():
    data = {"label": "y", "eval": "m.py:rows", "batch_size": 8, "setup": RELEASED}
    task = task_of(tagger(STOCK), in_padded_batches(), **data)
    x, y, weight = given(task)
    assert scores(task)["loss"] == pytest.approx(float(STOCK(y, task._model(x), weight)))
    assert "scaled down" in warnings_of(task)[0]


def test_a_loss_that_cannot_mask_padding_is_warned_of_and_a_metric_of_rows_still_works():
    def whole_rows(y, logits):
        return keras.ops.mean(STOCK.call(y, logits), axis=1)

    rows, data = {"x": LISTS["genres"], "y": LISTS["genres"]}, {"label": "y", "eval": "m.py:rows"}
    assert "the loss counts those" in warnings_of(task_of(tagger(whole_rows), rows, **data))[0]
    task = task_of(tagger(STOCK, metrics=[whole_rows]), rows, **data)
    x, y, _ = given(task)
    assert scores(task)["whole_rows"] == pytest.approx(np.mean(whole_rows(y, task._model(x))))


@pytest.mark.parametrize("lengths", [pytest.param([12] * 8, marks=pytest.mark.slow), [9, 12] * 4])
def test_uneven_labels_under_ctc_get_keras_loss(lengths):
    def build():
        model = keras.Sequential([keras.Input((12, 3)), layers.Dense(5)])
        model.compile("sgd", keras.losses.CTC())
        return model

    texts = [[1, 2, 3, 4][: 1 + row % 4] for row in range(8)]
    rows = {"frames": [X[:length] for length in lengths], "text": texts}
    task = task_of(build, rows, label="text", eval="m.py:rows", shards=2)
    frames, labels, weight = given(task)
    assert (labels.tolist(), weight) == (padded(texts, 4), None)
    assert scores(task)["loss"] == pytest.approx(task._model.evaluate(frames, labels, verbose=0))
    assert not warnings_of(task)


def test_a_label_is_padded_to_its_own_output():
    def build():
        history = keras.Input((6,), dtype="int32", name="history")
        genres = keras.Input((4,), dtype="int32", name="genres")
        context = keras.ops.mean(layers.Embedding(9, 5)(history), 1, keepdims=True)
        model = keras.Model([history, genres], layers.Embedding(9, 5)(genres) + context)
        model.compile("sgd", STOCK)
        return model

    _, labels, _ = given(task_of(build, LISTS | {"y": LISTS["genres"]}, label="y"))
    assert labels.tolist() == padded(LISTS["genres"], 4)


# Class weights

CLASSES = np.array([0, 1, 1, 2] * 10)


def one_hot_classifier():
    return classifier(loss="categorical_crossentropy")


def test_class_weights_with_one_hot_labels_train_as_in_fit(train):
    rows, weights = {"x": X, "y": np.eye(3, dtype="f")[CLASSES]}, {0: 1, 1: 3, 2: 0.5}
    data = IN_ORDER | {"train": rows, "class_weight": weights}
    oracle = fitted(one_hot_classifier, X, rows["y"], class_weight=weights)
    run = train(one_hot_classifier, data, {"epochs": 1})
    assert_close(weights_of(run), oracle.get_weights())


def test_smoothed_one_hot_labels_can_be_balanced_but_rows_of_ids_cannot():
    rows = {"x": X, "y": np.eye(3)[CLASSES] * 0.7 + 0.1}
    _, _, weights = given(task_of(one_hot_classifier, rows, label="y", class_weight="balanced"))
    np.testing.assert_allclose(weights, 40 / 3 / np.bincount(CLASSES)[CLASSES])
    _, labels, _ = given(
        task_of(one_hot_classifier, rows, label="y", balance=True, shuffle=True, batch_size=60)
    )
    assert np.bincount(labels.argmax(1)).tolist() == [20, 20, 20]
    with pytest.raises(JobError, match="its rows are not one-hot"):
        task_of(one_hot_classifier, rows | {"y": rows["y"] * 9}, label="y", class_weight={0: 2})


# Masks

MASK = np.zeros((12, 12), np.uint8)
MASK[3:, 5:] = 4
SMALL = MASK[1::2, 1::2, None]  # the pixels nearest to the middles of a grid of 6 by 6
PHOTO = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)


def png(pixels, palette=False):
    picture = Image.fromarray(pixels)
    if palette:
        picture.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0, 0, 0, 128])
    picture.save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def segmenting(label, loss="sparse_categorical_crossentropy", channels=3, masks=None, **settings):
    def build():
        outputs = 5 if "sparse" in loss else 1
        model = keras.Sequential([keras.Input((6, 6, channels)), layers.Conv2D(outputs, 1)])
        model.compile("sgd", loss)
        return model

    rows = {"image": [png(PHOTO)] * 2, "mask": [label] * 2}
    image = {"size": 6, "channels": channels, "masks": masks}
    return task_of(build, rows, label="mask", image=image, eval="m.py:rows", **settings)


@pytest.mark.parametrize(
    ("label", "loss", "wanted"),
    [
        (png(MASK), "sparse_categorical_crossentropy", SMALL),
        (png(MASK, palette=True), "sparse_categorical_crossentropy", SMALL),
        (png(MASK.astype(np.uint16)), "sparse_categorical_crossentropy", SMALL),
        (png(MASK > 0), "binary_crossentropy", SMALL // 4),
        (png(MASK // 4), "dice", SMALL // 4),
    ],
    ids=["grey", "palette", "16 bits", "1 bit", "dice"],
)
def test_a_mask_beside_an_rgb_image_has_the_files_own_classes(label, loss, wanted):
    task = segmenting(label, loss)
    for feed in task.feed, task._held_out[""]:
        images, masks, _ = given(task, feed)
        assert images.shape == (2, 6, 6, 3)
        assert masks.tolist() == [wanted.tolist()] * 2
    assert not warnings_of(task)


def test_masks_that_do_not_suit_their_loss_are_told_the_transform_that_does():
    grey_in_colour, white = png(np.dstack([MASK] * 3)), png(MASK // 4 * 255)
    with pytest.raises(JobError, match=r"saved in colour.*batch\['mask'\]\[\.\.\., :1\]"):
        segmenting(grey_in_colour)
    task = segmenting(grey_in_colour, transform=lambda b, *_: b | {"mask": b["mask"][..., :1]})
    assert given(task)[1][0].tolist() == SMALL.tolist()

    assert "batch['mask'] / 255" in warnings_of(segmenting(white, "binary_crossentropy"))[0]
    task = segmenting(white, "dice", transform=lambda b, *_: b | {"mask": b["mask"] / 255})
    assert given(task)[1][0].tolist() == (SMALL // 4).tolist()
    assert not warnings_of(task)


def test_stats_show_a_masks_own_classes():
    rows = {"image": [png(PHOTO)] * 2, "mask": [png(MASK, palette=True)] * 2}
    mask = stats_of(train=rows, label="mask", image={"size": 6})["train"]["columns"]["mask"]
    assert (list(mask["shape"]), mask["min"], mask["max"]) == ([6, 6, 1], 0, 4)
    assert mask["mean"] == pytest.approx(SMALL.mean())


def test_a_finished_run_evaluates_on_masks_too():
    summary = segmenting(png(MASK))._data.summary.to_files()
    assert Summary.from_files(summary).masks == ["mask"]
    task = segmenting(png(MASK), setup={"purpose": "evaluate", "summary": summary})
    assert given(task, task._held_out[""])[1][0].tolist() == SMALL.tolist()


@pytest.mark.parametrize(
    "kind", [pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())], ids=str
)
def test_an_image_that_changes_is_read_again_however_its_path_is_stored(tmp_path, kind):
    table = pa.table({"image": pa.array(["a.png"], kind), "y": [0]})
    feather.write_feather(table, rows := tmp_path / "rows.arrow")
    build = taking(image=("uint8", (2, 2, 1)))
    for level in 1, 2:
        (tmp_path / "a.png").write_bytes(png(np.full((level, level), level, np.uint8)))
        found = inputs_of(build, rows, features="image", image={"size": 2, "channels": 1})
        assert np.unique(found["image"]).tolist() == [level]


def blended(pixels):
    return np.asarray(Image.fromarray(pixels).resize((6, 6), Image.Resampling.BILINEAR)).tolist()


def test_a_label_that_is_a_picture_is_resized_as_one_and_the_job_may_say_which_it_is():
    def label_of(task):
        return given(task)[1][0, ..., 0].tolist()

    grey = PHOTO[..., 0]
    assert label_of(segmenting(png(grey), "mse", 1)) == blended(grey)
    assert label_of(segmenting(png(grey), "mse", 1, masks="mask")) == grey[1::2, 1::2].tolist()
    assert label_of(segmenting(png(MASK), "mse", 1, masks=[])) == blended(MASK)
    assert "taken for masks" in warnings_of(segmenting(png(MASK), "mse", 1))[0]
    released = segmenting(png(MASK), channels=1, setup=RELEASED)
    assert label_of(released) == blended(MASK)
    assert "invents classes" in warnings_of(released)[0]
