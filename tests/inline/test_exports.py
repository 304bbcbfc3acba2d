"""ONNX files and sub-models, against ONNX Runtime and the run's own Keras model."""

from pathlib import Path

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers

import orchestrator as orch
from orchestrator.api.dry_run import run_inline
from orchestrator.errors import JobError
from orchestrator.runs.folder import RunFolder
from orchestrator.runtime import inference, inference_client
from tests.support.agents import job_of
from tests.support.inline import X, linear
from workers.features import onnx_export, saved_model

EXAMPLES = Path(__file__).parents[2] / "examples"
RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    def send(location, checkpoint, **request):
        folder = RunFolder(location)
        chosen = folder.checkpoints.choose(checkpoint, [])
        return inference.perform(folder, chosen, request) | {"warnings": []}

    monkeypatch.setattr(inference_client, "send", send)


def served(path, *inputs, **named):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    named |= {each.name: x for each, x in zip(session.get_inputs(), inputs, strict=False)}
    return session.run(None, named)


def test_a_model_with_named_inputs_serves_any_number_of_rows(train, tmp_path):
    def build():
        x, word = keras.Input((3,), name="x"), keras.Input((), dtype="int32", name="word")
        hidden = layers.Concatenate()(
            [layers.BatchNormalization()(x), layers.Embedding(5, 2)(word)]
        )
        model = keras.Model({"x": x, "word": word}, layers.Dense(1)(layers.Dropout(0.5)(hidden)))
        model.compile("adam", "mse")
        return model

    inputs = {"x": X, "word": np.arange(40, dtype="int32") % 5}
    run = train(build, {"train": inputs | {"y": X[:, 0]}})
    done = run.export(tmp_path / "model.onnx")
    assert done["weights_sha256"] == run.wait().weights_sha256
    (found,) = served(tmp_path / "model.onnx", **inputs)
    np.testing.assert_allclose(found, run.wait().load_model()(inputs), atol=1e-5)
    with pytest.raises(JobError, match="this one holds none"):
        run.export(tmp_path / "part.keras", part="dense")


@pytest.mark.slow
def test_a_gans_generator_is_exported_alone_in_each_format(tmp_path):
    job = orch.Job.from_yaml(EXAMPLES / "gan", {"train.steps": 2, "tensorboard": None})
    run = run_inline(job, str(tmp_path / "run"))
    noise = RANDOM.normal(size=(5, 16)).astype("float32")
    expected = run.wait().load_model().generator(noise)
    for name in "g.onnx", "g.keras", "g":
        run.export(tmp_path / name, part="generator")
    np.testing.assert_allclose(served(tmp_path / "g.onnx", noise)[0], expected, atol=1e-5)
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "g.keras")(noise), expected)
    saved = tf.saved_model.load(tmp_path / "g")
    np.testing.assert_allclose(saved.serve(noise), expected, 1e-5)
    with pytest.raises(JobError, match="Did you mean 'generator'"):
        run.export(tmp_path / "x.onnx", part="genrator")


@pytest.mark.slow
def test_a_policy_takes_raw_observations(tmp_path):
    job = job_of("ppo", "Pendulum-v1", 64, {"normalize_observations": True, "envs": 1},
                 hparams={"rollout_steps": 64}, eval={"episodes": 1})  # fmt: skip
    run = run_inline(job, str(tmp_path / "run"))
    run.export(tmp_path / "policy.onnx")
    (actions,) = served(tmp_path / "policy.onnx", X)
    np.testing.assert_allclose(actions, run.wait().load_model()(X), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "middle"),
    [((8, 8, 1), lambda: [layers.Conv2D(2, 3), layers.MaxPool2D(), layers.Flatten()]),
     ((None, 3), lambda: [layers.Bidirectional(layers.LSTM(2))]),
     ((3,), lambda: [layers.Dense(4, "gelu"), layers.LayerNormalization()])],
)  # fmt: skip
def test_common_layers_convert(tmp_path, shape, middle):
    model = linear(*middle(), shape=shape)
    onnx_export.write(model, tmp_path / "model.onnx")
    x = RANDOM.normal(size=[2, *(size or 7 for size in shape)]).astype("float32")
    np.testing.assert_allclose(served(tmp_path / "model.onnx", x)[0], model(x), atol=1e-5)


def test_a_lookup_of_text_and_a_normalization_are_part_of_the_file(tmp_path):
    island, mass = keras.Input((1,), dtype="string", name="island"), keras.Input((1,), name="mass")
    one_hot = layers.StringLookup(vocabulary=["Biscoe", "Dream"], output_mode="one_hot")(island)
    features = [keras.ops.cast(one_hot, "float32"), layers.Normalization(-1, 4000.0, 1e6)(mass)]
    model = keras.Model([island, mass], layers.Dense(1)(layers.Concatenate()(features)))
    onnx_export.write(model, tmp_path / "model.onnx")
    names = np.array([["Dream"], ["Biscoe"], ["Torgersen"]], object)
    masses = np.array([[3000], [4000], [6000]], "float32")
    (found,) = served(tmp_path / "model.onnx", island=names, mass=masses)
    np.testing.assert_allclose(found, model([tf.constant(names), tf.constant(masses)]), atol=1e-5)


def test_negative_numbers_are_floored_and_one_hot_encoded_as_in_keras(tmp_path):
    day = keras.Input((), dtype="int32", name="Day-Offset")
    hour = keras.ops.cast(day, "float32") * 1.5
    outputs = [day % 7, day // 7, hour % 4, hour // 4, keras.ops.one_hot(day, 3)]
    onnx_export.write(keras.Model(day, outputs), tmp_path / "model.onnx")
    found = served(tmp_path / "model.onnx", **{"Day-Offset": np.array([-3, 1, 9], "int32")})
    expected = [
        [4, 1, 2],
        [-1, 0, 1],
        [3.5, 1.5, 1.5],
        [-2, 0, 3],
        [[0, 0, 0], [0, 1, 0], [0, 0, 0]],
    ]
    assert [each.tolist() for each in found] == expected


def test_integer_lookups_buckets_and_mask_tokens_are_exact(tmp_path):
    code, age = keras.Input((1,), dtype="int64", name="code"), keras.Input((1,), name="age")
    word = keras.Input((1,), dtype="string", name="word")
    outputs = [
        layers.IntegerLookup(vocabulary=[2**40, 7], mask_token=0)(code),
        layers.IntegerLookup(vocabulary=[2**40, 7], output_mode="multi_hot")(code),
        layers.Discretization([0.1, 30])(age),
        layers.StringLookup(vocabulary=["01", "é"], mask_token="1")(word),
    ]
    onnx_export.write(keras.Model([code, age, word], outputs), tmp_path / "model.onnx")
    found = served(
        tmp_path / "model.onnx",
        code=np.array([[7], [2**40], [2**40 + 1], [0]]),
        age=np.array([[0.09], [0.1], [30], [np.nan]], "float32"),
        word=np.array([["01"], ["1"], ["é"], [""]], object),
    )
    assert [each.squeeze().tolist() for each in found] == [
        [3, 2, 1, 0],
        [[0, 0, 1], [0, 1, 0], [1, 0, 0], [1, 0, 0]],
        [0, 1, 2, 2],
        [2, 0, 3, 1],
    ]
    declared = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(declared, full_check=True)
    shapes = [output.type.tensor_type.shape.dim for output in declared.graph.output]
    assert [[axis.dim_value for axis in shape[1:]] for shape in shapes] == [[1], [3], [1], [1]]


def test_augmentation_is_off_in_both_formats_and_a_grouped_convolution_converts(tmp_path):
    convolution = layers.Conv2D(2, 3, groups=2)
    augmentation = [layers.RandomFlip(), layers.RandomBrightness(0.5)]
    model = keras.Sequential([keras.Input((4, 4, 2)), *augmentation, convolution])
    x = RANDOM.uniform(size=(5, 4, 4, 2)).astype("float32")
    saved_model.write(model, str(tmp_path / "saved"))
    saved = tf.saved_model.load(tmp_path / "saved")
    np.testing.assert_allclose(saved.serve(x), convolution(x), atol=1e-5)
    onnx_export.write(model, tmp_path / "model.onnx")
    np.testing.assert_allclose(served(tmp_path / "model.onnx", x)[0], convolution(x), atol=1e-5)


def test_a_feature_map_of_one_pixel_is_normalized_over_its_channels(tmp_path):
    model = keras.Sequential(
        [keras.Input((1, 1, 3)), layers.Conv2D(4, 1), layers.LayerNormalization()]
    )
    onnx_export.write(model, tmp_path / "model.onnx")
    x = X.reshape(-1, 1, 1, 3)
    np.testing.assert_allclose(served(tmp_path / "model.onnx", x)[0], model(x), atol=1e-4)


def test_a_file_that_would_be_wrong_is_refused(tmp_path, monkeypatch):
    with pytest.raises(JobError, match="operations that ONNX lacks: Digamma"):
        onnx_export.write(linear(layers.Lambda(tf.math.digamma)), tmp_path / "model.onnx")
    run = onnx_export._run

    def wrong_below_zero(session, inputs):
        factor = 1.01 if min(values.min() for values in inputs.values()) < 0 else 1
        return {name: factor * values for name, values in run(session, inputs).items()}

    monkeypatch.setattr(onnx_export, "_run", wrong_below_zero)
    with pytest.raises(JobError, match="other values for output_0 than Keras"):
        onnx_export.write(linear(), tmp_path / "model.onnx")
