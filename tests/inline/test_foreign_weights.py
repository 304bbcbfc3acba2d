"""`init_from` with other frameworks' tensors, against those frameworks' own arithmetic in NumPy."""

import keras
import ml_dtypes
import numpy as np
import pytest
from keras import layers
from safetensors import numpy as safetensors

import orchestrator as orch
from orchestrator.formats import tensors
from orchestrator.formats.pretrained import Pretrained
from orchestrator.spec.train import InitFrom
from tests.support.commands import events_of
from workers.features import warm_start
from workers.programs.variables import KerasWeights
from workers.tasks.base import Task

RANDOM = np.random.default_rng(0)


def drawn(**shapes):
    return {
        name.replace("__", "."): RANDOM.uniform(0.1, 1, shape).astype("float32")
        for name, shape in shapes.items()
    }


TORCH = drawn(
    net__features__0__weight=(4, 2, 3, 3),
    net__features__1__weight=(8, 1, 2, 2),
    **{f"net__bn__{name}": 8 for name in ("weight", "bias", "running_mean", "running_var")},
    net__fc__weight=(8, 8),
    net__fc__bias=8,
) | {"net.bn.num_batches_tracked": np.array(5)}


def convnet(epsilon=1e-5, **dense):
    model = keras.Sequential(
        [
            keras.Input((4, 4, 2)),
            layers.Conv2D(4, 3, use_bias=False, name="conv_0"),
            layers.DepthwiseConv2D(2, depth_multiplier=2, use_bias=False, name="conv_1"),
            layers.BatchNormalization(epsilon=epsilon, name="bn"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(**{"units": 8, "name": "fc"} | dense),
        ]
    )
    model.compile(keras.optimizers.SGD(1e-30), "mse")
    return model


def as_pytorch_would(images):
    first, second, scale, shift, mean, variance, kernel, bias, _ = TORCH.values()
    windows = np.lib.stride_tricks.sliding_window_view(images.transpose(0, 3, 1, 2), (3, 3), (2, 3))
    x = np.einsum("nihwab,oiab->nohw", windows, first)
    x = np.einsum("nohw,ohw->no", np.repeat(x, 2, 1), second[:, 0])
    return ((x - mean) / np.sqrt(variance + 1e-5) * scale + shift) @ kernel.T + bias


RENAME = {"net": "", "features.*": "conv_*"}


def started(model, stored, **rules):
    task = Task.__new__(Task)
    task.weights = KerasWeights(model)
    source = Pretrained([], tensors=stored)
    return warm_start.start(task, source, InitFrom(path="w.npz", **rules))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["w.safetensors", "w.npz"])
def test_a_run_starts_with_the_outputs_of_pytorch(train, tmp_path, name):
    path = tmp_path / name
    safetensors.save_file(TORCH, path) if "safe" in name else np.savez(path, **TORCH)
    images = RANDOM.normal(size=(10, 4, 4, 2)).astype("float32")

    def frozen_norm():
        (model := convnet()).get_layer("bn").trainable = False
        return model

    rows = {"x": images, "y": np.zeros((10, 8))}
    run = train(
        frozen_norm, {"train": rows}, {"steps": 1}, init_from={"path": path, "rename": RENAME}
    )
    np.testing.assert_allclose(
        run.wait().load_model()(images), as_pytorch_would(images), 1e-4, 1e-4
    )
    assert "4 loaded; 1 unused" in events_of(run, "note")[0]["message"]
    assert not events_of(run, "warning")


def test_flax_kernels_are_as_keras_has_them_and_a_rule_overrides_the_guess():
    stored = drawn(**{"params/fc/kernel": (3, 3), "params/fc/bias": 3, "out__weight": (3, 3)})
    dense = [layers.Dense(3, name="fc"), layers.Dense(3, use_bias=False, name="out")]
    (model := keras.Sequential([keras.Input((3,)), *dense])).compile()
    started(model, stored, rename={"params": ""}, transpose={"out.*": [0, 1]})
    assert all(map(np.array_equal, model.get_weights(), stored.values()))


def test_attention_heads_are_cut_from_pytorchs_whole_matrices():
    parts = "query", "key", "value", "out"
    stored = drawn(**{f"mha__{part}__weight": (4, 4) for part in parts})
    x = keras.Input((3, 4))
    model = keras.Model(x, layers.MultiHeadAttention(2, 2, use_bias=False, name="mha")(x, x))
    model.compile()
    started(model, stored, rename={"out": "attention_output"})
    x = RANDOM.normal(size=(3, 4)).astype("float32")
    query, key, value, out = stored.values()
    q, k, v = ((x @ each.T).reshape(3, 2, 2).swapaxes(0, 1) for each in (query, key, value))
    attention = np.exp(q @ k.swapaxes(1, 2) / 2**0.5)
    mixed = (attention / attention.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(3, 4)
    np.testing.assert_allclose(model(x[None])[0], mixed @ out.T, 1e-4, 1e-5)


def test_keras_s_own_epsilon_gets_a_warning():
    (warning,) = started(convnet(epsilon=1e-3), TORCH, rename=RENAME).warnings
    assert "with which bn may compute something else" in warning


@pytest.mark.parametrize(
    "dense, rules, message",
    [
        ({"units": 5}, {}, r"fc has a kernel of shape \(8, 5\), but the stored net.fc.weight is"),
        ({"use_bias": False}, {}, "fc has no variable for the stored net.fc.bias"),
        ({}, {"rename": RENAME | {"fc.bias": "b"}}, "fc has a bias, but only net.fc.weight"),
        ({}, {"rename": {}}, "no layer matches"),
        ({}, {"rename": {"feature": "x"}}, "no stored name has 'feature'"),
        ({}, {"rename": {"features.*": "x"}}, "would both be net.x.weight"),
        ({}, {"transpose": {"*fc.weight": [0, 0]}}, "is no order of them"),
        ({}, {"transpose": {"fc": [1, 0]}}, "no stored tensor is named 'fc'"),
    ],
)
def test_what_does_not_fit_is_refused(dense, rules, message):
    with pytest.raises(orch.JobError, match=message):
        started(convnet(**dense), TORCH, **{"rename": RENAME} | rules)


def test_bfloat16_is_widened_and_a_cut_file_is_refused():
    data = safetensors.save({"w": np.array([1.5, -3], ml_dtypes.bfloat16)})
    assert tensors.read("a.safetensors", data)["w"].tolist() == [1.5, -3]
    with pytest.raises(ValueError, match="cut short"):
        tensors.read("a.safetensors", data[:-1])
