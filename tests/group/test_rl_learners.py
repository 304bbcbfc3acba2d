"""Several RL learners, on real Horovod, against one."""

import numpy as np
import pytest

from tests.support.agents import TOYS, job_of

pytestmark = pytest.mark.slow

SMALL = {"hidden": [16, 16], "warm_up": 100, "rollout_steps": 10, "updates_per_step": 0.1}


@pytest.mark.parametrize(
    ("algorithm", "env", "rl", "hparams"),
    [
        ("ppo", "Pendulum-v1", {"envs": 5}, {"rollout_steps": 60, "epochs": 2}),
        ("a3c", "Motley", {"envs": 2, "mode": "sync", "env_kwargs": {"side": 36}}, {}),
        ("dqn", "CartPole-v1", {"network": f"{TOYS}:network"},
         SMALL | {"prioritized": True, "target_every": 5}),
        ("td3", "Pendulum-v1", {"normalize_observations": True}, SMALL),
        ("sac", "Pendulum-v1", {"network": f"{TOYS}:normalizing"}, SMALL),
        ("trpo", "Lock", {"envs": 5, "env_kwargs": {"space": "mixed"}},
         {"rollout_steps": 20, "epochs": 1, "cg_steps": 4}),
        ("ppo", "Board", {"envs": 5, "recurrent": True, "env_kwargs": {"way": "info"}},
         {"rollout_steps": 8, "sequence_steps": 4, "epochs": 2, "lstm_units": 8}),
        ("cem", "CartPole-v1", {}, {"population": 7, "rollout_steps": 20}),
    ],
)  # fmt: skip
def test_any_number_of_learners_and_simulators_reach_the_same_state(
    pool, algorithm, env, rl, hparams
):
    def job(count):
        cluster = {"simulators": count} | ({"replay_shards": count} if "warm_up" in hparams else {})
        scoring = {"episodes": 2, "max_steps": 30}
        return job_of(
            algorithm,
            env,
            5000,
            rl,
            hparams=hparams,
            train={"shards": 3},
            cluster=cluster,
            eval=scoring,
        )

    steps = pool.start(job(1), 1).task_info.pace.steps
    first = pool.state()
    pool.run(4 * steps)
    wanted, score = pool.state(), pool.evaluate()
    assert all((wanted[name] != first[name]).any() for name in wanted if name.endswith("weights"))

    pool.start(job(2), 3).run(2 * steps)
    pool.seat(pool.actors[:2]).run(4 * steps)
    np.testing.assert_equal(pool.state(), wanted)
    assert pool.seat(pool.actors[:3]).evaluate() == pool.seat(pool.actors[:1]).evaluate() == score


@pytest.mark.parametrize(("algorithm", "hparams"), [("a3c", {}), ("dqn", SMALL)])
def test_async_learners_stay_as_one_and_simulators_stay_close_behind(pool, algorithm, hparams):
    rl, train = {"mode": "async", "inference": "central"}, {"shards": 2, "log_every": 1}
    job = job_of(
        algorithm,
        "CartPole-v1",
        50_000,
        rl,
        hparams=hparams,
        train=train,
        cluster={"simulators": 2},
    )
    report = pool.start(job, 2).run(10 * pool.task_info.pace.steps)
    lags = [entry.metrics["policy_lag"] for entry in report.logged]
    assert len(lags) == 10 and 0 < max(lags) <= 3
    assert pool.state()["round"] == 10  # which also checks that the learners agree


def test_a_long_warm_up_can_be_interrupted(pool):
    job = job_of("dqn", "CartPole-v1", 10**9, hparams={"warm_up": 10**8}, train={"shards": 2})
    pool.start(job, 2).group[1].call("interrupt", ticket := pool.ticket()).result(60)
    assert [report.step for report in pool.all("run", 50, ticket)] == [0, 0]
