"""Whole runs of policies with several actions, masks, memory or batch norm, and their files."""

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf

import orchestrator as orch
from orchestrator.api.dry_run import dry_run
from tests.released.running import in_this_process
from tests.support import toys
from tests.support.agents import (
    TOYS,
    job_of,
    play,
    policy_of,
    scores_of,
    state_of,
    trainer,
    warnings_of,
)
from tests.support.commands import events_of

BRIEF = {"rollout_steps": 10, "epochs": 1, "hidden": [8]}
QUICK = {"rollout_steps": 25, "hidden": [16], "lr": 0.01}
REPLAYED = {"hidden": [32], "warm_up": 200, "rollout_steps": 10, "lr": 0.005}


@pytest.fixture
def train(tmp_path):
    return trainer(tmp_path)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("algorithm", "space", "steps", "hparams"),
    [
        ("ppo", "nested", 8000, QUICK),
        slow("a3c", "binary", 8000, QUICK),
        slow("trpo", "mixed", 8000, QUICK),
        slow("dqn", "multi", 2000, REPLAYED),
        slow("sac", "boxes", 2000, REPLAYED),
    ],
)
def test_every_kind_of_action_is_learned_and_the_saved_policy_takes_it(
    train, algorithm, space, steps, hparams
):
    run = train(algorithm, "Lock", steps, {"env_kwargs": {"space": space}}, hparams=hparams)
    metrics = run.result.metrics["eval"]
    assert metrics["info/is_success"] == 1
    returns = play(policy_of(run), toys.Lock(space), 4)
    assert np.mean(returns) == pytest.approx(metrics["return_mean"], abs=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "board", "rl", "hparams"),
    [
        ("dqn", {"way": "info", "twice": True}, {}, REPLAYED),
        ("ppo", {"way": "observation"}, {"history": 2}, BRIEF),
        slow("a3c", {"way": "method", "twice": True}, {"inference": "central"}, BRIEF),
        slow("cem", {"way": "method"}, {}, {"population": 4, "rollout_steps": 20}),
    ],
)
def test_only_legal_actions_are_taken_in_training_evaluation_and_the_saved_policy(
    train, algorithm, board, rl, hparams
):
    """The board raises at any other."""
    run = train(algorithm, "Board", 400, rl | {"env_kwargs": board}, hparams=hparams)
    returns = play(policy_of(run), toys.Board(**board), 4, rl.get("history", 1))
    assert np.mean(returns) == pytest.approx(scores_of(run)[-1])
    assert not warnings_of(run)


@pytest.mark.slow
def test_gymnasiums_taxi_never_drops_off_in_the_wrong_place(train):
    """That costs 10, and any other step 1. Its mask is in `info`."""
    name = max(name for name in gym.registry if name.startswith("Taxi"))
    run = train("dqn", name, 400, hparams=REPLAYED)
    metrics = run.result.metrics["eval"]
    assert metrics["return_mean"] == -metrics["episode_length"] == -200
    assert [each.name for each in policy_of(run).inputs] == ["observation", "action_mask"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "rl", "steps"),
    [("ppo", {}, 4000), ("a3c", {"network": f"{TOYS}:remembering", "mode": "sync"}, 16_000)],
)
def test_a_recurrent_policy_recalls_a_cue_and_its_saved_file_carries_the_state(
    train, algorithm, rl, steps
):
    hparams = QUICK | {"sequence_steps": 5, "lstm_units": 8}
    scoring = {"every": steps, "episodes": 12}
    run = train(algorithm, "Recall", steps, rl | {"recurrent": True}, hparams=hparams, eval=scoring)
    assert scores_of(run) == [1]
    policy = policy_of(run)
    assert play(policy, toys.Recall(), 12) == [1] * 12
    assert policy.inputs[-1].shape == policy.outputs[-1].shape == (None, 16)


@pytest.mark.parametrize("rl", [{}, slow({"network": f"{TOYS}:network"})])
def test_learning_unrolls_the_very_policy_that_acted(train, rl):
    """With a rate of next to 0, any divergence would come from a wrong memory or a missed reset."""
    hparams = {"lr": 1e-30, "rollout_steps": 12, "sequence_steps": 4, "epochs": 1, "hidden": []}
    rl = rl | {
        "recurrent": True,
        "normalize_observations": False,
        "env_kwargs": {"lengths": [3, 7]},
    }
    rl |= {"agent": f"{TOYS.with_name('toy_agents.py')}:Decisive"}
    sections = {"hparams": hparams, "train": {"shards": 2, "batch_size": 28, "log_every": 1}}
    run = train("ppo", "Counter", 300, rl, **sections)
    gaps = [event["metrics"]["gap"] for event in events_of(run, "step")]
    assert len(gaps) == 4 and max(gaps) < 1e-4


@pytest.mark.parametrize(
    ("network", "rl", "said"),
    [
        ("remembering", {}, "has 3 inputs.* set rl.recurrent"),
        ("stateful", {"recurrent": True}, r"stateful=True.*\[observation, \*states\]"),
        ("forgetting", {"recurrent": True}, r"takes states of \[\(4,\)\].* states of \[\]"),
        ("over_time", {"recurrent": True}, r"no axis for time.* \(2,\), but .* \(None, 2\)"),
    ],
)
def test_a_recurrent_network_that_cannot_work_is_refused(network, rl, said):
    with pytest.raises(orch.JobError, match=said):
        dry_run(job_of("ppo", "Recall", 1000, rl | {"network": f"{TOYS}:{network}"}))


@pytest.mark.slow
def test_a_recurrent_policy_with_nested_actions_exports_as_a_saved_model(train, tmp_path):
    rl = {"recurrent": True, "env_kwargs": {"space": "nested"}}
    run = train("ppo", "Lock", 80, rl, hparams=BRIEF | {"lstm_units": 2})
    with in_this_process():
        run.export(str(tmp_path / "exported"))
    inputs = [np.int32([1]), np.ones((1, 4), np.float32)]
    loaded = tf.saved_model.load(str(tmp_path / "exported"))
    served = loaded.serve(inputs)
    wanted = keras.tree.flatten(policy_of(run)(inputs))
    assert len(served) == len(wanted) == 4
    for found, expected in zip(served, wanted, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_batch_norm_learns_the_observations_statistics_and_the_targets_follow(train):
    """The observation is uniform from 900 to 1100, so its variance is 200² / 12."""
    rl = {"network": f"{TOYS}:normalizing"}
    hparams = REPLAYED | {"tau": 0.1, "gamma": 0.1, "dropout": 0.05}
    run = train("td3", "Aim", 800, rl, hparams=hparams, train={"shards": 3, "batch_size": 100})
    state = state_of(run)
    for name in "actor.weights", "actor.target", "critics.weights", "critics.target":
        mean, variance = state[name][-2:]
        assert (mean, variance) == (pytest.approx(1000, abs=5), pytest.approx(3333, rel=0.15))
    policy = policy_of(run)
    (norm,) = (
        x for x in policy._flatten_layers() if isinstance(x, keras.layers.BatchNormalization)
    )
    assert norm.moving_mean.numpy() == state["actor.weights"][-2]
    assert (
        -2.5 < scores_of(run)[-1] == pytest.approx(np.mean(play(policy, toys.Aim(), 4)), abs=1e-3)
    )
    assert run.status()["reproducible"] and not warnings_of(run)


@pytest.mark.slow
def test_a_trust_region_step_stays_inside_it_and_improves(train):
    hparams = {"rollout_steps": 25, "epochs": 1, "max_kl": 0.02}
    run = train("trpo", "CartPole-v1", 2000, hparams=hparams, train={"log_every": 1, "shards": 3})
    logged = [event["metrics"] for event in events_of(run, "step")]
    assert len(logged) == 10
    assert all(0.005 < each["kl"] <= 0.02 and each["improvement"] > 0 for each in logged)


def test_an_evaluation_averages_the_final_info_and_a_job_can_monitor_it(train):
    rl = {"env_kwargs": {"lengths": [2, 6], "pay": 1}}
    sections = {
        "eval": {"episodes": 10},
        "checkpoint": {"best": "info/is_success"},
        "train": {"early_stopping": {"metric": "info/sucess", "mode": "max", "patience": 99}},
    }
    run = train("a3c", "Reporting", 200, rl, **sections)
    metrics = run.result.metrics["eval"]
    long = metrics["info/is_success"]
    assert 0 < long < 1
    assert metrics["episode_length"] == metrics["info/steps"] == pytest.approx(2 + 4 * long)
    assert metrics["return_std"] == pytest.approx(4 * np.sqrt(long * (1 - long)))
    assert metrics["info/bonus"] == 3
    assert {name for name in metrics if "/" in name} == {
        f"info/{name}" for name in ("is_success", "steps", "bonus", "sucess")
    }
    assert run.status()["best"]["value"] == long
    partial, missing = warnings_of(run)
    assert (
        f"only {round(10 * long)} of 10 episodes ended with a finite number for info/bonus"
        in partial
    )
    assert "monitors info/sucess, but no episode" in missing


@pytest.mark.slow
def test_minigrid_runs_as_it_comes_and_warns_only_of_a_mission_that_changes(train):
    sections = {"hparams": BRIEF, "eval": {"episodes": 1, "max_steps": 5}}
    assert not warnings_of(train("ppo", "MiniGrid-Empty-Random-5x5-v0", 80, **sections))
    (warning,) = warnings_of(train("ppo", "MiniGrid-GoToDoor-5x5-v0", 80, **sections))
    assert "observation['mission']" in warning and "doesn't see text" in warning
