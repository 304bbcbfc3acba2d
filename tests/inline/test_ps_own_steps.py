"""A model's own train_step, with its tables on parameter servers, against `model.fit`."""

import numpy as np
import pytest

import orchestrator as orch
from orchestrator.api.dry_run import run_inline
from tests.inline.test_ps_runs import alone, copy_of, sgd  # noqa: F401
from tests.support import recommenders
from tests.support.agents import go_on
from tests.support.inline import assert_close
from tests.support.tables import BATCH, STEPS, job_of


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hparams", "mode"),
    [({"own_step": "two optimizers"} | sgd(), "sync"), ({"own_step": "plain"}, "async")],
)
def test_it_learns_what_fit_does(alone, hparams, mode):  # noqa: F811
    alone.start(job_of(hparams=hparams, ps={"mode": mode}), 1)
    assert not alone.task_info.couples_rows
    model = copy_of(alone, recommenders.wide_and_deep, hparams)
    initial = model.get_weights()
    x = recommenders.rows({})
    y = x.pop("y")
    epochs = STEPS * BATCH // len(y)
    model.fit(x, y, batch_size=BATCH, epochs=epochs, shuffle=False, verbose=0)
    alone.run(STEPS)
    ours = copy_of(alone, recommenders.wide_and_deep, hparams).get_weights()
    assert_close(ours, model.get_weights())
    assert not np.allclose(initial[0], ours[0])
    wanted = model.evaluate(x, y, batch_size=BATCH, verbose=0, return_dict=True)
    assert alone.evaluate().metrics == pytest.approx(wanted, 1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:building the model anew")
def test_it_resumes_on_other_servers_and_is_exported(tmp_path):
    job = job_of(hparams={"own_step": "plain", "noisy": True}, checkpoint={"every": 8})
    run = run_inline(job, str(tmp_path))
    first = run.wait()
    assert go_on(run, 8, "ps", shards=3).weights_sha256 == first.weights_sha256
    assert first.load_model().get_layer("users").embeddings.shape == (recommenders.USERS, 3)


@pytest.mark.parametrize(
    ("own_step", "mode", "said"),
    [
        ("looks again", "sync", "looks it up after its update"),
        pytest.param("two optimizers", "async", "one optimizer once", marks=pytest.mark.slow),
    ],
)
def test_a_step_that_the_servers_cannot_follow_is_refused(alone, own_step, mode, said):  # noqa: F811
    with pytest.raises(orch.JobError, match=said):
        alone.start(job_of(hparams={"own_step": own_step}, ps={"mode": mode}), 1)
