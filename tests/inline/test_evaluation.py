"""An evaluation that is broken off goes on from its partial scores, to the same bits."""

from unittest import mock

import pytest

import orchestrator as orch
from orchestrator.api.dry_run import run_inline
from tests.support import agents, spelling
from tests.support.inline import ROWS, linear
from workers.features import evaluation
from workers.features.evaluation import Evaluation
from workers.worker import Worker

JOBS = {
    "supervised": lambda: orch.Job(
        model=lambda: linear(metrics=["mae"]),
        data={"train": ROWS, "eval": ROWS, "label": "y"},
        train={"steps": 1, "batch_size": 3, "shards": 2},
    ),
    "sequences": lambda: orch.Job(
        **spelling.settings(train={"steps": 1, "batch_tokens": 16, "shards": 1})
    ),
    "rl": lambda: agents.job_of("ppo", "CartPole-v1", 1, eval={"episodes": 45}),
}


class Died(Exception):
    pass


@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=pytest.mark.slow if kind == "sequences" else ()) for kind in JOBS],
)
def test_each_try_scores_only_what_the_last_one_left(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "_REPORT_PERIOD", 0)
    evaluate, record, recorded, scores = Worker.evaluate, Evaluation.record, [], []

    def dying_record(self, shard, batches, sums):
        record(self, shard, batches, sums)
        recorded.append((shard, batches))
        if len(recorded) in (1, 2):
            raise Died

    def evaluate_through_deaths(worker, ticket, scored):
        scores.append(evaluate(worker, ticket, scored))
        with mock.patch.object(Evaluation, "record", dying_record):
            while True:
                try:
                    scores.append(evaluate.__wrapped__(worker, ticket, scored))
                    return scores[-1]
                except Died:
                    scored = scored | worker.poll(0).scored

    with mock.patch.object(Worker, "evaluate", evaluate_through_deaths):
        assert run_inline(JOBS[kind](), str(tmp_path)).wait().state == "succeeded"
    undisturbed, resumed = scores
    assert resumed == undisturbed
    assert len(recorded) == len(set(recorded)) > 2
