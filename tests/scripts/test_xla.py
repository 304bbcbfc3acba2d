"""A script's step under XLA, on the CPU."""

import keras
import numpy as np
import pytest

from orchestrator.errors import JobError
from tests.support.scripts import classifier, rows
from tests.unit.workers.programs.test_xla import ThroughText, needs_no_gpu  # noqa: F401

GPU = {"cluster__gpus_per_worker": 1}


def script(*middle):
    model = classifier(*middle)
    model.fit(*rows(44), batch_size=8, shuffle=False, verbose=0)
    return model.get_weights()


def compiled(run):
    (fit,) = run.folder.fits()
    return fit.history().plan["platform"]["XLA for"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"train__xla": True}, "shards"),
        (GPU | {"cluster__collectives": "nccl"}, "shards and update"),
    ],
)
def test_it_computes_what_fit_does(execute, settings, expected):
    weights = execute(script, **settings)
    assert compiled(execute.run) == expected
    for ours, theirs in zip(weights, execute(script, plain=True), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.slow
def test_a_narrow_recurrent_classifier_is_compiled_unasked(execute):
    """A script is traced with determinism on, so its cross-entropy has a gather."""

    def recurrent():
        return script(keras.layers.Reshape((-1, 1)), keras.layers.GRU(4))

    weights = execute(recurrent)
    assert compiled(execute.run) == "shards"
    for ours, theirs in zip(weights, execute(recurrent, plain=True), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_what_xla_cannot_take_is_refused_or_runs_without_it(execute, capsys):
    def with_text():
        model = classifier(ThroughText())
        model.fit(*rows(16), batch_size=8, verbose=0)

    with pytest.raises(JobError, match="can't run under XLA: XLA has no AsString"):
        execute(with_text, train__xla=True)
    execute(with_text, **GPU)
    (fit,) = execute.run.folder.fits()
    assert compiled(execute.run) == "nothing"
    assert "runs without XLA: XLA has no AsString" in fit.store.read("events.jsonl").decode()
