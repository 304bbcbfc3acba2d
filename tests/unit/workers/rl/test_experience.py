"""Simulators and replay servers, called directly."""

import pickle
import subprocess
import sys
from contextlib import closing, contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import GroupBroken, RunFailed
from tests.support.agents import job_of
from tests.support.pool import collected, setup_of
from workers.rl import acting
from workers.rl.messages import EpisodeRequest, RolloutRequest
from workers.rl.replay.buffer import NStepSettings, RingBuffers
from workers.rl.replay.server import ReplayServer
from workers.rl.rollouts import Position
from workers.rl.simulator.server import Simulator

LAYERS = [(np.zeros((2, 2), np.float32), np.zeros(2, np.float32), "linear")]
NO_FEEDBACK = np.zeros((3, 0))


@contextmanager
def prepared(role, env="Counter", hparams=None, **rl):
    with closing(role()) as actor:
        actor.task_info = actor.prepare(setup_of(job_of("dqn", env, 10_000, rl, hparams=hparams)))
        yield actor


def roll(simulator, positions, steps):
    return simulator.start(
        1, (0, "roll"), RolloutRequest(positions, steps, 0, acting.Uniform(), {}), None
    )


def rollouts_of(simulator, rounds, steps):
    """Of environment 0, one after another."""
    position = Position()
    for _ in range(rounds):
        (rollout,) = roll(simulator, {0: position}, steps).rollouts
        position = rollout.end
        yield rollout


def everything_in(rings):
    count = int(rings.priorities.totals[0])
    return rings.sample(np.zeros(count, int), np.arange(count) + 0.5)


def test_simulators_and_replay_import_no_tensorflow():
    roles = "import sys, workers.rl.simulator.server, workers.rl.replay.server"
    subprocess.run(
        [sys.executable, "-c", f"{roles}; assert 'tensorflow' not in sys.modules"], check=True
    )


def test_eight_environments_with_one_seed_run_eight_different_episodes():
    with prepared(Simulator, "CartPole-v1") as simulator:
        rollouts = roll(simulator, dict.fromkeys(range(8), Position()), 40).rollouts
    starts = [
        slot["observation"].tobytes() for r in rollouts for slot in r.slots[1:] if not slot["age"]
    ]
    assert len(set(starts)) == len(starts) > 8
    assert len({rollout.slots["action"].tobytes() for rollout in rollouts}) == 8


@settings(max_examples=30)
@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    cut=st.booleans(),
    history=st.integers(1, 4),
    n=st.integers(1, 4),
    steps=st.integers(1, 6),
    capacity=st.integers(24, 99),
    gaps=st.sets(st.integers(0, 8), max_size=2),
)
def test_no_transition_crosses_an_episode_or_a_gap(lengths, cut, history, n, steps, capacity, gaps):
    """Each frame says its episode and its step, so every transition can be checked on its own."""
    with prepared(Simulator, history=history, env_kwargs={"lengths": lengths, "cut": cut}) as actor:
        rollouts = [r for i, r in enumerate(rollouts_of(actor, 10, steps)) if i not in gaps]
    rings = RingBuffers(1, capacity, rollouts[0].slots.dtype, NStepSettings(history, n, 0.5))
    for rollout in rollouts:
        rings.add([(0, rollout.slots)], 1.0)
    found = everything_in(rings)
    if rings.heads[0] + history <= capacity:
        assert len(found["reward"]) == steps * len(rollouts)
    columns = (found[name] for name in ("before.0", "after.0", "reward", "discount"))
    for before, after, reward, discount in zip(*columns, strict=True):
        (episode, first), last = before[-1], after[-1, 1]
        for stack, step in (before, first), (after, last):
            assert stack.tolist() == [
                [episode, max(0, step - back)] for back in range(history)[::-1]
            ]
        assert 1 <= (taken := int(last - first)) <= n
        assert reward == sum((first + 1 + i) / 2**i for i in range(taken))
        assert discount == 0.5**taken or (discount == 0 and not cut and last in lengths)


@pytest.mark.parametrize(("cut", "discounts"), [(True, [0.25, 0.25, 0.5]), (False, [0.25, 0, 0])])
def test_a_time_limit_bootstraps_from_the_true_last_observation(cut, discounts):
    with prepared(Simulator, env_kwargs={"cut": cut}) as simulator:
        (rollout,) = rollouts_of(simulator, 1, 3)
    rings = RingBuffers(1, 50, rollout.slots.dtype, NStepSettings(1, 2, 0.5))
    rings.add([(0, rollout.slots)], 1.0)
    found = everything_in(rings)
    assert (found["discount"].tolist(), found["after.0"][:, 0, 1].tolist()) == (
        discounts,
        [2, 3, 3],
    )
    assert rollout.returns.tolist() == [6] and rings.heads[0] == 5  # each frame once


@pytest.mark.parametrize("env", ["CartPole-v1", "ALE/Pong-v5"])
def test_another_simulator_takes_an_episode_over_where_it_stood(env):
    with prepared(Simulator, env, history=2) as first:
        before, wanted = rollouts_of(first, 2, 13)
    with prepared(Simulator, env, history=2) as second:
        result = roll(second, {0: before.end}, 13)
    assert result.rollouts[0].slots.tobytes() == wanted.slots.tobytes()
    assert result.caveats == second.task_info.caveats == []


def test_an_environment_that_does_not_repeat_itself_is_reported():
    with prepared(Simulator, "Restless") as simulator:
        before, _ = rollouts_of(simulator, 2, 2)
        result = roll(simulator, {0: before.end}, 2)
    assert "doesn't repeat" in result.caveats[0] and simulator.task_info.caveats == result.caveats
    assert result.rollouts[0].slots["age"][1:].tolist() == [0, 1, 2]


def test_environments_that_share_a_global_generator_are_reported():
    with prepared(Simulator, "Sharing") as simulator:
        assert "self.np_random" in simulator.task_info.caveats[0]


def test_a_simulator_closes_environments_that_have_moved():
    with prepared(Simulator) as simulator:
        roll(simulator, dict.fromkeys(range(4), Position()), 1)
        for _ in range(2):
            simulator.start(
                2, (0, "roll"), RolloutRequest({1: Position()}, 1, 0, acting.Uniform(), {}), None
            )
        assert list(simulator._rollout_runners) == [1]


@pytest.mark.parametrize(
    ("mishap", "said"),
    [
        ("hang", r"hangs: .* 0.5 s.*rl.env_timeout.*toys.py.*time.sleep"),
        ("raise", r"raised.*toys.py.*in step.*KeyError: 'the gearbox'"),
        ("nan", "returned NaN in its observation"),
        ("nan reward", "returned a reward of NaN"),
        ("old", r"must return \(observation, reward, terminated, truncated, info\)"),
    ],
)
def test_an_environment_that_goes_wrong_is_named(mishap, said):
    rl = {"env_timeout": 0.5, "env_kwargs": {"lengths": [99], "mishap": mishap}}
    named = pytest.raises(RunFailed, match=rf"(?s)environment 5, at step 40 \(seed \d+\), {said}")
    with prepared(Simulator, **rl) as simulator, named:
        roll(simulator, {5: Position()}, 50)


def test_an_evaluation_waits_for_long_episodes_and_adds_no_short_ones():
    with prepared(Simulator, env_kwargs={"lengths": [1, 50], "pay": 1}) as simulator:
        outcomes = simulator.start(
            1, (0, "episodes"), EpisodeRequest({0: 10, 1: 11, 2: 12}, 99, {}), LAYERS
        )
        assert [outcomes[unit].returns for unit in range(3)] == [[1], [50], [1]]
        with pytest.raises(GroupBroken):  # a late call from an earlier group
            simulator.start(0, (0, "episodes"), EpisodeRequest({0: 10}, 99, {}), LAYERS)


def test_replay_ignores_a_repeat_saves_only_what_is_new_and_comes_back_whole():
    with prepared(Simulator, env_kwargs={"lengths": [4, 7]}, envs=1) as simulator:
        rollouts = list(rollouts_of(simulator, 12, 10))
    hparams, files = {"replay_size": 60}, {}
    with prepared(ReplayServer, hparams=hparams, envs=1) as shard:
        for turn, rollout in enumerate(rollouts):
            given = turn, {0: [rollout.slots]}, np.array([[0], [2], [turn + 0.5]]), 1.0
            totals = shard.advance(*given)
            assert shard.advance(*given) == totals
            shard.save()
            saved = collected(shard)
            assert len(saved.files) == 2 and len(saved.segments) <= 8
            files |= saved.files
        draws = np.zeros(99, int), np.linspace(0, totals[0][0], 99)
        wanted = shard.sample(*draws)
        shard.clear()
        with pytest.raises(GroupBroken):
            shard.advance(12, {0: []}, NO_FEEDBACK, 1.0)
        for unit, checksum in saved.segments:
            shard.take(unit, files[checksum])
        assert shard.advance(*given) == totals
        np.testing.assert_equal(shard.sample(*draws), wanted)


def test_a_request_can_carry_an_exploration_that_was_defined_in_a_function():
    class Timid(acting.Uniform):
        pass

    request = pickle.loads(pickle.dumps(RolloutRequest({}, 5, 0, Timid(0.5), {})))
    assert (type(request.exploration).__name__, request.exploration.repeat) == ("Timid", 0.5)
