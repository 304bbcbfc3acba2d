"""Steps that need the whole batch, on several shards of one worker, against `model.fit`."""

import numpy as np
import pytest

from tests.support import coupled
from tests.support.coupled import BATCH, CASES, STEPS
from tests.support.whole_batch import (
    FILE,
    fit,
    job_of,
    largest_difference,
    model_of,
    oracle_of,
    worker_of,
)

pytestmark = pytest.mark.filterwarnings("ignore")

QUICK = {("norm_on_images", 7), ("in_batch_negatives", 4), ("clipping", 7)}


@pytest.mark.parametrize(
    ("name", "shards"),
    [
        pytest.param(name, shards, marks=() if (name, shards) in QUICK else pytest.mark.slow)
        for name in CASES
        for shards in (4, 7)
    ],
)
def test_weights_and_metrics_are_those_of_fit(name, shards):
    case = CASES[name]
    is_scored = name != "gan_with_a_gradient_penalty"
    job = job_of(name, shards, data={"eval": f"{FILE}:rows"} if is_scored else {})
    with worker_of(job) as (worker, task_info):
        initial = model_of(worker).get_weights()
        worker.run(STEPS, 1)
        ours = model_of(worker).get_weights()
        score = worker.evaluate(2) if is_scored else None
    assert task_info.couples_rows == ""
    assert [each for each in task_info.warnings if "shard" in each] == task_info.caveats == []
    (note,) = task_info.notes
    assert case.says in note

    oracle = oracle_of(lambda: coupled.build({"case": name}), case.arrays(), initial)
    fit(oracle, case.arrays())
    assert largest_difference(initial, oracle.get_weights()) > 0.03
    assert largest_difference(ours, oracle.get_weights()) < case.tolerance
    if score:
        scores = oracle.evaluate(*case.arrays(), batch_size=BATCH, verbose=0, return_dict=True)
        for metric, value in scores.items():
            np.testing.assert_allclose(score.metrics[metric], value, 1e-4, case.tolerance)
