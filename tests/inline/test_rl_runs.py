"""Whole RL runs in this process: the real driver, learner, simulators and replay, with no Ray."""

import gymnasium as gym
import keras
import numpy as np
import pytest

import orchestrator as orch
from orchestrator.api.dry_run import dry_run
from tests.support import toys
from tests.support.agents import TOYS, go_on, job_of, play, policy_of, scores_of, state_of, trainer
from tests.support.commands import events_of
from workers.data.order import Stream
from workers.rl.simulator.episodes import seed_of

SMALL = {"hidden": [32, 32], "warm_up": 200}
MINE = {"network": f"{TOYS}:network"}


@pytest.fixture
def train(tmp_path):
    return trainer(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "steps", "rl"),
    [("ppo", 10_000, {}), ("a3c", 40_000, {}), ("dqn", 20_000, {}),
     ("dqn", 30_000, {"mode": "async"})],
)  # fmt: skip
def test_the_defaults_learn_to_balance_a_pole(train, algorithm, steps, rl):
    """At random, it falls after some 20 steps. The long run of cem is in benchmarks/."""
    every = {"every": steps // 20, "episodes": 5}
    run = train(algorithm, "CartPole-v1", steps, rl | {"stop_at_return": 150}, eval=every)
    *before, last = scores_of(run)
    assert max(before, default=0) < 150 <= last
    assert run.status()["best"] == {"step": run.result.step, "metric": "return_mean", "value": last}
    assert run.status()["reproducible"] == (run.folder.spec().rl.mode == "sync")


def test_cem_learns_and_stops_at_the_first_evaluation_to_reach_the_goal(train):
    hparams, every = {"population": 20, "rollout_steps": 20}, {"every": 400, "episodes": 5}
    run = train("cem", "Grid", 8000, {"stop_at_return": 10}, hparams=hparams, eval=every)
    *before, last = scores_of(run)
    assert max(before, default=0) < 10 == last
    assert run.status()["best"] == {"step": run.result.step, "metric": "return_mean", "value": last}
    assert run.status()["reproducible"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "steps", "hparams"),
    [("td3", 2000, SMALL), ("ddpg", 2000, SMALL | {"n_step": 2, "prioritized": True}),
     ("ppo", 15_000, {"lr": 5e-3})],
)  # fmt: skip
def test_continuous_actions_are_learned_and_the_saved_policy_scores_the_same(
    train, algorithm, steps, hparams
):
    """A policy that ignores what it sees makes -5."""
    run = train(
        algorithm, "Aim", steps, {"normalize_observations": True}, hparams=hparams | {"gamma": 0.5}
    )
    assert scores_of(run)[-1] > -1.5
    assert np.mean(play(policy_of(run), toys.Aim(), 4)) == pytest.approx(
        scores_of(run)[-1], abs=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("cut", [True, False])
def test_values_go_on_past_a_time_limit_and_not_past_an_end(train, cut):
    """Each step pays 1, and gamma is 1/2. For ever, that is worth 2; for one step, 1."""
    rl = {"env_kwargs": {"lengths": [1], "cut": cut}, "normalize_rewards": False}
    wanted = 2 if cut else 1
    hparams = {"gamma": 0.5, "hidden": [4], "lr": 0.02}
    raw = rl | {"normalize_observations": False}
    run = train("dqn", "Still", 2000, raw, hparams=hparams | {"target_every": 10})
    assert run.result.metrics["train"]["q_mean"] == pytest.approx(wanted, abs=0.02)
    hparams |= {"hidden": [], "rollout_steps": 16, "epochs": 30}
    run = train("ppo", "Still", 2000, rl, hparams=hparams, train={"batch_size": 128})
    biases = state_of(run)["model.weights"]  # its normalised observation is 0
    assert biases[-1] == pytest.approx(wanted, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "steps", "rl", "hparams"),
    [
        ("dqn", "CartPole-v1", 1400, {"history": 2, "normalize_rewards": True, "weights_every": 4},
         SMALL | {"prioritized": True, "replay_size": 600, "tau": 0.1}),
        ("td3", "Pendulum-v1", 500, MINE | {"normalize_observations": True}, SMALL | {"n_step": 3}),
        ("ppo", "Pendulum-v1", 960, {"inference": "central", "clip_rewards": True},
         {"rollout_steps": 30}),
        ("a3c", "Motley", 800, {"mode": "sync"}, {}),
        ("sac", "Pendulum-v1", 500, {"network": f"{TOYS}:normalizing"}, SMALL),
        ("trpo", "Board", 400, {"env_kwargs": {"way": "info"}}, {"rollout_steps": 10, "epochs": 1}),
        ("ppo", "CartPole-v1", 320, {"recurrent": True}, {"rollout_steps": 10, "epochs": 1}),
        ("cem", "CartPole-v1", 720, {"envs": 4}, {"population": 6, "rollout_steps": 30}),
        ("cem", "Aim", 200, MINE, {"population": 5, "rollout_steps": 10}),
    ],
)  # fmt: skip
def test_a_resume_on_other_simulators_and_shards_ends_in_the_same_state(
    train, algorithm, env, steps, rl, hparams
):
    sections = {
        "checkpoint": {"every": 1, "keep": 99},
        "eval": {"every": steps, "episodes": 3, "max_steps": 30},
    }
    run = train(algorithm, env, steps, rl, hparams=hparams, **sections)
    wanted, cluster = state_of(run), {"simulators": 3}
    cluster |= {"replay_shards": 3} if "warm_up" in hparams else {}
    second = run.folder.checkpoints.steps()[1]
    again = go_on(run, second, **cluster)
    assert [event["step"] for event in events_of(run, "restore")] == [second] != [again.step]
    np.testing.assert_equal(state_of(run), wanted)
    assert (again.weights_sha256, again.metrics) == (run.result.weights_sha256, run.result.metrics)
    assert run.status()["reproducible"]


@pytest.mark.slow
@pytest.mark.parametrize(("side", "history"), [(0, 1), (0, 3), (36, 2)])
def test_a_saved_policy_takes_every_kind_of_raw_observation(train, side, history):
    rl = {"env_kwargs": {"side": side}, "history": history, "envs": 2}
    run = train("ppo", "Motley", 80, rl, hparams={"rollout_steps": 20, "epochs": 2})
    returns, metrics = (
        play(policy_of(run), toys.Motley(side), 4, history),
        run.result.metrics["eval"],
    )
    wanted = {
        "return_mean": np.mean(returns),
        "return_std": np.std(returns),
        "return_max": max(returns),
        "episode_length": 7,
        "episodes": 4,
        "env_steps": 80,
    }
    assert metrics == pytest.approx(wanted)
    assert any(
        isinstance(x, keras.layers.Conv2D) for x in policy_of(run)._flatten_layers()
    ) == bool(side)


def test_an_evaluation_has_exactly_the_episodes_that_were_fixed_beforehand(train):
    rl, cluster = {"env_kwargs": {"lengths": [1, 90], "pay": 1}}, {"simulators": 3}
    run = train("a3c", "Counter", 400, rl, eval={"every": 200, "episodes": 47}, cluster=cluster)
    lengths = [[1, 90][seed_of(0, Stream.TRIALS, episode, 0) % 2] for episode in range(47)]
    assert scores_of(run) == [np.mean(lengths)] * 2


def test_wrappers_arguments_and_a_discrete_observation(train):
    rl = {
        "env_kwargs": {"is_slippery": False},
        "wrappers": [{"TimeLimit": {"max_episode_steps": 20}}],
    }
    run = train("dqn", "FrozenLake-v1", 8000, rl, hparams={"hidden": [32], "epsilon_end": 0.3})
    assert (
        scores_of(run)
        == play(policy_of(run), gym.make("FrozenLake-v1", is_slippery=False), 1)
        == [1]
    )


def test_a_loss_that_blows_up_fails_the_run(train):
    with pytest.raises(orch.RunFailed, match=r"became infinite at step 1\. Lower"):
        train("a3c", "Counter", 200, {"env_kwargs": {"pay": 1e30}, "normalize_rewards": False})


def test_a_dry_run_warns_of_what_a_network_does_in_vain():
    job = job_of("a3c", "FrozenLake-v1", 1000, {"network": f"{TOYS}:doubtful"})
    first, second = dry_run(job)["warnings"]
    assert "as in inference" in first and "one-hot" in second


def test_an_evaluation_goes_by_a_time_limit_wrapper(train):
    limit = [{"TimeLimit": {"max_episode_steps": 10_001}}]
    rl = {"env_kwargs": {"lengths": [0], "pay": 1}, "wrappers": limit}
    assert scores_of(train("a3c", "Counter", 1, rl, eval={"episodes": 1})) == [10_001]


def test_replay_that_cannot_fit_is_refused_with_its_size(train):
    with pytest.raises(orch.JobError, match=r"replay_size: full replay takes 60,5\d\d\.\d GiB"):
        train("dqn", "CartPole-v1", 1000, hparams={"replay_size": 10**12})


def test_a_solved_run_is_not_extended_in_vain(train):
    run = train("a3c", "CartPole-v1", 200, {"stop_at_return": 1})
    with pytest.raises(orch.JobError, match=r"stopped at step 1, by rl\.stop_at_return"):
        orch.resume(run.output, {"rl.steps": 900})


@pytest.mark.slow
def test_the_atari_example_passes_a_dry_run():
    changes = {"eval.episodes": 1, "eval.max_steps": 5, "rl.envs": 2, "cluster.simulators": 1}
    job = orch.Job.from_yaml(TOYS.parents[2] / "examples/atari", changes)
    assert dry_run(job)["metrics"]["eval"]["env_steps"] == 50


@pytest.mark.parametrize(
    ("algorithm", "env", "changes", "said"),
    [
        ("dqn", "Pendulum-v1", {}, r"dqn can't choose continuous.* Use a3c, ppo, ddpg, .* or trpo"),
        ("td3", "CartPole-v1", {}, r"td3 can't choose discrete.* Use dqn, a3c, ppo, cem or trpo"),
        ("ppo", "Cartpole-v1", {}, "no environment 'Cartpole-v1'. Did you mean 'CartPole-v1'"),
        ("pop", "CartPole-v1", {}, "no algorithm 'pop'. Did you mean 'ppo'"),
        ("ppo", "CartPole-v1", {"rl": {"gamma": 1}}, "Did you mean 'hparams.gamma'"),
        ("ppo", "CartPole-v1", {"hparams": {"n_steps": 1}}, "'hparams.rollout_steps'"),
        ("ppo", "CartPole-v1", {"rl": {"wrappers": ["NormalizeReward"]}}, "rl.normalize_rewards"),
        ("ppo", "CartPole-v1", {"rl": {"wrappers": ["ClipAction"]}}, "rl.wrappers: ClipAction"),
        ("ppo", f"{TOYS}:Mine-v0", {}, "toys:ID"),
        ("dqn", "CartPole-v1", {"hparams": {"priority_beta": 1}}, "hparams.prioritized"),
        ("ppo", "CartPole-v1", {"rl": {"env_kwargs": {"g": 1}}}, "rl.env_kwargs.*'g'"),
        ("ppo", "CartPole-v1", {"rl": {"wrappers": ["Timelimit"]}}, "Did you mean 'TimeLimit'"),
        ("ppo", "CartPole-v1", {"rl": {"wrappers": ["TimeLimit"]}}, "max_episode_steps"),
        ("ppo", "CartPole-v1", {"hparams": {"tau": 0.1}}, "hparams.tau: unknown key"),
        ("ppo", "CartPole-v1", {"cluster": {"replay_shards": 2}}, "ppo has no replay"),
        ("ppo", "CartPole-v1", {"train": {"epochs": 2}}, "Its length is rl.steps"),
        ("cem", "CartPole-v1", {"rl": {"mode": "async"}}, "it is sync"),
        ("dqn", "CartPole-v1", {"hparams": {"replay_size": 9}}, "Use at least 432"),
        ("ppo", "CartPole-v1", {"rl": {"overlap": True}}, "rl.overlap: only an algorithm with"),
        ("sac", "CartPole-v1", {}, "sac can't choose discrete"),
        ("dqn", "CartPole-v1", {"rl": {"recurrent": True}}, "no recurrent form. Use ppo or a3c"),
        (
            "ppo",
            "CartPole-v1",
            {"rl": {"recurrent": True}, "hparams": {"sequence_steps": 10}},
            r"must divide hparams.rollout_steps \(125\)",
        ),
        (
            "ppo",
            "CartPole-v1",
            {"rl": {"recurrent": True}, "train": {"batch_size": 64}},
            r"a multiple of hparams.sequence_steps \(25\)",
        ),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_it_starts(algorithm, env, changes, said):
    with pytest.raises(orch.JobError, match=said):
        job_of(algorithm, env, 1000, **changes).validate()
