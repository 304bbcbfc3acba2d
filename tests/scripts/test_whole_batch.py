"""Scripts whose steps need the whole batch give what plain Keras gives."""

import keras
import numpy as np
import pytest

from tests.support import coupled
from tests.support.coupled import BATCH, CASES
from tests.support.scripts import classifier, rows
from tests.support.whole_batch import largest_difference

pytestmark = pytest.mark.filterwarnings("ignore")

X, Y = rows()
SHARDS = {
    "norm_on_images": 4,
    "norm_with_a_mask": 7,
    "dice_loss": 7,
    "metric": 4,
    "mean_over_rare_rows": 4,
    "selected_rows_and_prototypes": 7,
    "clip": 7,
    "clipping_sparse_gradients": 4,
    "gan_with_a_gradient_penalty": 7,
}


def script_of(name):
    def script():
        model, arrays = coupled.build({"case": name}), CASES[name].arrays()
        history = model.fit(*arrays, batch_size=BATCH, epochs=5, shuffle=False, verbose=0).history
        return model.get_weights(), history

    return script


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "dice_loss" else pytest.mark.slow) for name in SHARDS],
)
def test_weights_and_history_are_those_of_plain_keras(name, execute, capsys):
    weights, history = execute(script_of(name), train__shards=SHARDS[name])
    said = capsys.readouterr().err.splitlines()
    assert len([line for line in said if "whole batch" in line and CASES[name].says in line]) == 1
    assert not [line for line in said if "warning" in line and "shard" in line]
    expected, expected_history = execute(script_of(name), plain=True)
    assert largest_difference(weights, expected) < 1e-5
    assert history.keys() == expected_history.keys()
    for metric, values in expected_history.items():
        assert history[metric] == pytest.approx(values, rel=1e-4, abs=1e-5)


@pytest.mark.slow
def test_batch_norm_on_enough_rows_is_stated_and_true_gives_fit(execute, capsys):
    def script():
        model = classifier(keras.layers.BatchNormalization())
        return model.fit(X, Y, 48, epochs=3, verbose=0).history["loss"]

    expected = pytest.approx(execute(script, plain=True), abs=1e-5)
    assert execute(script, train__shards=2) != expected
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "batch norm" in line]
    assert "each shard's 24 rows" in line and "set train.whole_batch to true" in line
    assert execute(script, train__shards=2, train__whole_batch=True) == expected


@pytest.mark.slow
def test_without_it_a_coupled_fit_has_one_shard_unless_they_are_set(execute, capsys):
    script = script_of("in_batch_negatives")
    expected, _ = execute(script, plain=True)
    assert largest_difference(execute(script, train__whole_batch=False)[0], expected) < 1e-5
    assert "has one shard" in capsys.readouterr().err
    weights, _ = execute(script, train__whole_batch=False, train__shards=3)
    assert largest_difference(weights, expected) > 0.01
    assert "each shard sees only its own rows" in capsys.readouterr().err


@pytest.mark.slow
def test_xla_compiles_a_scripts_segments(execute):
    compiled, _ = execute(script_of("mixup"), train__xla=True)
    plain, _ = execute(script_of("mixup"), train__xla=False)
    assert 0 < largest_difference(compiled, plain) < 1e-5


@pytest.mark.slow
def test_a_token_mean_is_found_though_the_first_batch_has_no_padding(execute):
    ids = np.random.default_rng(0).integers(1, 4, (32, 6))
    ids[20:24, 2:] = 0

    def script():
        model = keras.Sequential([keras.layers.Embedding(4, 4), keras.layers.Softmax()])
        model.compile("sgd", coupled.token_mean)
        return model.fit(ids, ids, 16, epochs=2, shuffle=False, verbose=0).history["loss"]

    assert execute(script) == pytest.approx(execute(script, plain=True), abs=1e-6)
