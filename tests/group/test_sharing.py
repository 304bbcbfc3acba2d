"""Uneven shares of the shards, audits, and the search for a NaN, on real Horovod workers."""

from pathlib import Path

import pytest

import orchestrator as orch
from orchestrator.errors import RunFailed
from orchestrator.protocols import Sharing
from tests.group.test_on_device import on_device
from tests.support import agents, diverging, faulty, learners, spelling, tables, whole_batch

pytestmark = pytest.mark.slow

LEARNERS = Path(learners.__file__)
REPLAY = {"hidden": [16], "warm_up": 100, "rollout_steps": 10, "updates_per_step": 0.2}


def learner_job(build, data, **train):
    return orch.Job(
        model=f"{LEARNERS}:{build}",
        hparams={"noise": "keras"},
        data={"train": f"{LEARNERS}:rows", "label": "y"} | data,
        train={"epochs": 3, "batch_size": 10, "shards": 5} | train,
    )


JOBS = {
    "gan": lambda: learner_job("gan", {"features": "x", "label": None}),
    "gan under nccl": lambda: on_device(learner_job("gan", {"features": "x", "label": None})),
    "objective": lambda: learner_job("line", {}, objective=f"{LEARNERS}:Median"),
    "whole batch": lambda: whole_batch.job_of("norm_with_a_mask", 5),
    "tables": lambda: tables.job_of(train={"steps": 9, "batch_size": 24, "shards": 5}),
    "sequences": lambda: orch.Job(**spelling.settings("adaptive", train={"shards": 5})),
    "replay": lambda: agents.job_of(
        "dqn", "CartPole-v1", 5000, {}, hparams=REPLAY | {"prioritized": True}, train={"shards": 5}
    ),
}


def run(pool, until, *sharing):
    return pool.all("run", until, pool.ticket(), 0, Sharing(*sharing))


@pytest.mark.parametrize("kind", JOBS)
def test_moved_and_audited_shards_reach_the_same_bits(pool, kind):
    job = JOBS[kind]()
    turn = pool.start(job, 1).task_info.pace.steps
    pool.run(6 * turn)
    wanted = pool.save()

    pool.start(job, 3)
    for until, counts in (2, (3, 1, 1)), (4, (1, 1, 3)), (6, ()):
        reports = run(pool, until * turn, counts, 1.0)
        assert {(each.audited, each.dispute) for each in reports} == {(until * turn, None)}
        assert {each.audits_passed for each in reports} == {2}
    assert pool.save() == wanted


@pytest.mark.parametrize("norm", [False, True])
def test_a_corrupt_worker_is_outvoted_even_if_it_spoils_the_others_shards(pool, tmp_path, norm):
    job = orch.Job(**faulty.settings(tmp_path, {"steps": 99, "shards": 7}, {"norm": norm}))
    pool.start(job, 4)
    pids = [report.pid for report in run(pool, 3, (), 0.1)]
    before = pool.save()
    for rank in 0, 3:
        flag = faulty.make(tmp_path, "corrupt", pids[rank])
        (dispute,) = {each.dispute for each in run(pool, 4, (1, 3, 2, 1), 0.1)}
        assert (dispute.step, dispute.outvoted, dispute.undecided) == (4, (rank,), ())
        assert pool.save() == before
        flag.unlink()

    # The sample is every tenth step, and a group's first step is always in it.
    faulty.make(tmp_path, "corrupt", pids[1])
    assert run(pool, 99, (), 0.1)[0].dispute.step == 10
    dispute = run(pool.seat(pool.actors[:2]), 99, (), 0.1)[0].dispute
    assert (dispute.step, dispute.outvoted, dispute.undecided) == (10, (), (0, 1))


def test_a_nan_fails_an_audited_run_only_if_every_step_was_audited(pool, tmp_path):
    pool.start(orch.Job(**faulty.settings(tmp_path, {"steps": 99, "shards": 3})), 3)
    flag = faulty.make(tmp_path, "wrecked", run(pool, 3, (), 0.01)[2].pid)
    before = pool.save()
    assert {(each.step, each.has_diverged) for each in run(pool, 99, (), 0.01)} == {(4, True)}
    pool.all("load", before)
    assert {each.dispute.outvoted for each in run(pool, 99, (), 1.0)} == {(2,)}

    flag.unlink()
    for report in pool.all("poll", 0):
        faulty.make(tmp_path, "wrecked", report.pid)
    with pytest.raises(RunFailed, match="It began at step 4, in 3 of 3 shards"):
        run(pool, 99, (), 1.0)


def test_an_interrupted_stretch_ends_on_an_audited_step(pool, tmp_path):
    pool.start(orch.Job(**faulty.settings(tmp_path, {"steps": 99, "shards": 2})), 2)
    run(pool, 1, (), 0.01)
    ticket = pool.ticket()
    pool.actors[1].call("interrupt", ticket).result(60)
    reports = pool.all("run", 99, ticket, 0, Sharing((), 0.01))
    assert [(each.step, each.audited) for each in reports] == [(3, 3)] * 2


def test_every_worker_names_the_row_and_the_layer_of_another_ones_nan(pool):
    pool.start(orch.Job(**diverging.settings("log_before_norm", shards=4)), 3)
    calls = [actor.call("run", 99, pool.ticket()) for actor in pool.group]
    for call in calls:
        with pytest.raises(RunFailed, match=rf"4 of 4 shards.*'culprit', for .*{diverging.ROW}\."):
            call.result(120)
