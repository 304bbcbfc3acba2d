"""What a policy is given for each kind of observation space, and what its actions become."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
from gymnasium import spaces

import orchestrator as orch
from orchestrator.errors import JobError, RunFailed
from orchestrator.runtime.inference import perform
from tests.support import toys
from tests.support.agents import (
    TOYS,
    go_on,
    job_of,
    play,
    policy_of,
    scores_of,
    trainer,
    warnings_of,
)
from workers.rl import advice
from workers.rl.environments import Environments
from workers.rl.frames import FrameReader
from workers.rl.normalization import RunningStats
from workers.rl.spaces import Actions, Observations

INF = np.inf
SCREEN = spaces.Box(0, 255, (40, 40, 3), np.uint8)
BYTES = spaces.Box(0, 255, (2,), np.uint8)
UNIT = spaces.Box(0, 1, (2,))
NESTED = spaces.Dict(arm=spaces.Tuple([spaces.Discrete(2), BYTES]))
MINE = {"network": f"{TOYS}:network"}
SHORT = {"rollout_steps": 25, "epochs": 1}


def read(space, observation, run_format=2):
    """The frame, and the warnings."""
    warnings = {}
    reader = FrameReader(Observations(space, 1, run_format), warnings)
    frame = reader.read(observation, "it")
    reader.read(observation, "its next step")
    return frame, list(warnings.values())


@pytest.fixture
def train(tmp_path):
    return trainer(tmp_path)


# Observations outside their space


@pytest.mark.parametrize(
    ("space", "observation", "said"),
    [
        (SCREEN, np.full((40, 40, 3), 0.9), r"0\.9 at observation\[0, 0, 0\].*would become 0\."),
        (SCREEN, np.zeros((3, 40, 40), np.uint8), r"shape \(3, 40, 40\).*shape \(40, 40, 3\)"),
        (spaces.Box(0, 1, (2, 3)), np.zeros((3, 2)), "scramble"),
        (UNIT, np.zeros(3), r"shape \(3,\) as its observation, but .* shape \(2,\)"),
        (UNIT, None, "returned None as its observation"),
        (UNIT, [[0], [0, 1]], "Return an array of numbers"),
        (UNIT, {"x": 0}, "Return an array of numbers"),
        (spaces.Box(-INF, INF, (2,)), [0, -INF], "infinity in its observation"),
        (BYTES, np.array([1, 300]), r"300 at observation\[1\].*would become 44\."),
        (BYTES, [-1, 0], r"-1 at observation\[0\].*would become 255\."),
        (spaces.Discrete(3), 1.5, r"1\.5 at observation, which is not in Discrete\(3\)"),
        (spaces.Discrete(3), 2**32 + 1, "4294967297 at observation"),
        (spaces.Discrete(3, start=1), 0, "Return a value from 1 to 3"),
        (spaces.MultiDiscrete([2, 4]), [3, 0], r"3 at observation\[0\].*from 0 to 1"),
        (spaces.MultiBinary(2), [0, 0.5], r"0\.5 at observation\[1\]"),
        (spaces.MultiBinary(2), np.uint8([0, 255]), "from 0 to 1"),
        (NESTED, {"arm": (0, [0, 0.5])}, r"0\.5 at observation\['arm'\]\[1\]\[1\]"),
        (NESTED, {"leg": 0}, r"no observation\['arm'\], .* is \{'leg': 0\}"),
        (NESTED, {"arm": (0,)}, r"no observation\['arm'\]\[1\]"),
        (NESTED, np.zeros(3), r"no observation\['arm'\]"),
    ],
)
def test_an_observation_that_would_reach_the_policy_changed_is_refused(space, observation, said):
    with pytest.raises(RunFailed, match=said):
        read(space, observation)


@pytest.mark.parametrize(
    ("space", "observation", "last_part", "said"),
    [
        (UNIT, np.float32([500, -7]), [500, -7], "500.0 at observation[0], outside"),
        (spaces.Box(np.float32([0, 2]), INF), [9, 1], [9, 1], "bounds of 2.0 to inf"),
        (spaces.Box(0, 9, (2,), np.uint8), np.uint8([1, 200]), [1, 200], "bounds of 0 to 9"),
        (spaces.Box(0, 9, (2,), int), [1, 2.5], [1, 2.5], "2.5 at observation[1], which is not in"),
        (spaces.Box(0, 2**30, (), int), 2**24 + 1, 2**24, "sees it rounded"),
        (spaces.Box(0, 9, (2, 2)), np.arange(4), [[0, 1], [2, 3]], "reshaped in row-major order"),
        (NESTED, {"arm": (0, [1, 2]), "leg": 0}, [1, 2], "observation['leg'], which"),
        (NESTED, {"arm": (0, [1, 2], 0)}, [1, 2], "observation['arm'][2], which"),
    ],
)
def test_an_observation_that_only_breaks_its_space_gets_one_warning(
    space, observation, last_part, said
):
    frame, (warning,) = read(space, observation)
    assert frame[-1].tolist() == last_part
    assert warning.startswith("it returned") and said in warning


@pytest.mark.parametrize(
    ("space", "observation", "last_part"),
    [
        (BYTES, np.float64([0, 255]), [0, 255]),
        (BYTES, [True, False], [1, 0]),
        (spaces.Box(-0.1, 0.1, (2,)), np.float64([-0.1, 0.1]), np.float32([-0.1, 0.1])),
        (spaces.Box(-1e300, 1e300, (1,), float), 3, [3]),
        (UNIT, [[0], [1]], [0, 1]),
        (UNIT, np.array([0, 1], object), [0, 1]),
        (spaces.Discrete(3, start=-1), np.array([-1.0]), -1),
        (spaces.MultiDiscrete([2, 4], start=[5, -1]), (6, 2), [6, 2]),
        (spaces.Tuple([spaces.Discrete(2)] * 2), np.array([0, 1]), 1),
    ],
)
def test_the_right_values_in_another_type_pass_in_silence(space, observation, last_part):
    frame, warnings = read(space, observation)
    assert np.array_equal(frame[-1], last_part) and warnings == []


def test_a_format_1_run_converts_as_it_did_and_is_warned():
    (floats,), (warning,) = read(BYTES, np.array([0.9, 1.9]), run_format=1)
    assert floats.tolist() == [0, 1] and "goes on as it began" in warning
    space = spaces.Box(0, 9, (2, 3))
    (turned,), (warning,) = read(space, np.arange(6).reshape(3, 2), run_format=1)
    assert turned.tolist() == [[0, 1, 2], [3, 4, 5]] and "scramble" in warning
    with pytest.raises(RunFailed, match="from 0 to 2"):
        read(spaces.Discrete(3), 3, run_format=1)


def test_a_late_invalid_observation_fails_training_or_the_evaluation_that_meets_it(train):
    rl = {"env_kwargs": {"value": 0.5}, "envs": 1}
    with pytest.raises(orch.RunFailed, match=r"environment 0, at step 40 .* 0\.5 at observation"):
        train("ppo", "Straying", 50, rl, hparams=SHORT)
    with pytest.raises(orch.RunFailed, match=r"evaluation episode 0, at step 40 .* 0\.5 at"):
        train("ppo", "Straying", 25, rl, hparams=SHORT)


@pytest.mark.parametrize(("steps", "where"), [(200, "environment"), (50, "evaluation episode")])
def test_a_run_warns_once_of_a_value_beyond_the_bounds(train, steps, where):
    rl, cluster = {"env_kwargs": {"value": 77}, "envs": 2}, {"simulators": 2}
    (warning,) = warnings_of(train("ppo", "Straying", steps, rl, hparams=SHORT, cluster=cluster))
    assert warning.startswith(where) and "77 at observation[1], outside" in warning


def test_an_evaluation_of_a_finished_run_warns_too(train):
    run = train("ppo", "Straying", 25, {"env_kwargs": {"value": 77}, "envs": 1}, hparams=SHORT)
    request = {"purpose": "evaluate", "workers": 1, "address": None, "scratch": "", "warnings": []}
    perform(run.folder, run.folder.checkpoints.choose(None, []), request)
    (warning,) = request["warnings"]
    assert "77 at observation[1], outside" in warning


def environments_of(space):
    env = toys.Dial(0)
    env.observation_space = space
    return Environments(job_of("ppo", "Dial", 10).spec, lambda _: lambda: env)


def test_a_space_with_nothing_in_it_is_refused():
    with pytest.raises(JobError, match="is empty"):
        environments_of(spaces.Dict(inner=spaces.Tuple([])))


@pytest.mark.parametrize(
    ("low", "high", "is_warned"),
    [(1.7e9, 1.7e9 + 600, True), (0, 1.7e9, False), (1.7e9, INF, False), (1e9, 1e9, False)],
)
def test_floats_that_float32_would_run_together_are_warned_of(low, high, is_warned):
    warnings = environments_of(spaces.Dict(time=spaces.Box(low, high, (), float))).warnings
    assert ("observation['time'] is kept as float32" in " ".join(warnings.values())) == is_warned


# Codes in a Box of uint8


def inputs_after(space, rounds, run_format=2, network=None, normalize=True):
    """What a network is given for the last round's observations."""
    observations = Observations(space, 1, run_format)
    rl = SimpleNamespace(network=network, normalize_observations=normalize, normalize_rewards=False)
    scales = RunningStats.initial(SimpleNamespace(rl=rl, observations=observations))
    (part,) = observations.parts
    for rows in rounds:
        rows = np.array(rows, part.dtype)
        scales = scales.updated({part.name: rows})
    (inputs,) = observations.encode([rows[:, None]], scales.normalizer)
    assert inputs.dtype == np.float32
    return inputs


@pytest.mark.parametrize(
    ("space", "rounds", "settings", "wanted"),
    [
        (BYTES, [[[1, 200], [3, 200]]], {}, [[-1, 0], [1, 0]]),
        (spaces.Dict(tiles=BYTES), [[[1, 2], [3, 2]]], {}, [[-1, 0], [1, 0]]),
        (BYTES, [[[1, 31]]], {"normalize": False}, [[1, 31]]),
        (BYTES, [[[1, 31]]], {"network": "mine"}, [[1, 31]]),
        (BYTES, [[[0, 51]]], {"normalize": False}, [[0, 0.2]]),
        (BYTES, [[[0, 51]]], {"network": "mine"}, [[0, 0.2]]),
        # The first round to show anything decides for good.
        (BYTES, [[[0, 0]], [[0, 51]]], {"network": "mine"}, [[0, 0.2]]),
        (BYTES, [[[0, 0]], [[0, 2]], [[0, 51]]], {"network": "mine"}, [[0, 51]]),
        (BYTES, [[[0, 255]], [[0, 2]]], {"network": "mine"}, [[0, 2 / 255]]),
        (spaces.Box(0, 10, (2,), np.uint8), [[[1, 2]]], {}, [[0.1, 0.2]]),
        (spaces.Box(0, 20, (2,), np.uint8), [[[1, 2]]], {"network": "mine"}, [[0.05, 0.1]]),
        (spaces.MultiBinary(2), [[[0, 1]]], {}, [[0, 1]]),
        (BYTES, [[[1, 2]]], {"run_format": 1}, [[1 / 255, 2 / 255]]),
        (BYTES, [[[1, 2]]], {"run_format": 1, "network": "mine"}, [[1 / 255, 2 / 255]]),
    ],
)
def test_how_bytes_reach_a_network(space, rounds, settings, wanted):
    np.testing.assert_allclose(inputs_after(space, rounds, **settings), wanted, 1e-6)


@pytest.mark.parametrize(
    ("algorithm", "steps", "hparams"),
    [
        ("ppo", 100, SHORT),
        pytest.param("dqn", 150, {"hidden": [8], "warm_up": 50}, marks=pytest.mark.slow),
        pytest.param("td3", 100, {"hidden": [8], "warm_up": 50}, marks=pytest.mark.slow),
        ("cem", 100, {"population": 5, "rollout_steps": 10}),
    ],
)
def test_codes_train_to_the_weights_that_floats_do(train, algorithm, steps, hparams):
    continuous, runs = algorithm == "td3", {}
    for dtype in "uint8", "float32":
        rl = {"env_kwargs": {"dtype": dtype, "continuous": continuous}, "envs": 2, "history": 2}
        runs[dtype] = train(algorithm, "Grid", steps, rl, hparams=hparams)
    run = runs["uint8"]
    assert run.result.weights_sha256 == runs["float32"].result.weights_sha256
    returns = play(policy_of(run), toys.Grid(continuous=continuous), 4, history=2)
    assert np.mean(returns) == pytest.approx(scores_of(run)[-1]) and warnings_of(run) == []


def test_a_users_network_keeps_getting_codes_after_a_resume_and_in_the_saved_policy(train):
    hparams, checkpoint = {"population": 5, "rollout_steps": 10}, {"every": 1, "keep": 9}
    run = train("cem", "Grid", 150, MINE, hparams=hparams, checkpoint=checkpoint)
    (warning,) = warnings_of(run)
    assert "rl.network is given them as they are" in warning
    assert go_on(run, 1).weights_sha256 == run.result.weights_sha256
    policy, tiles = policy_of(run), toys.Grid().reset(seed=0)[0][None]
    inner = next(x for x in policy.layers if isinstance(x, keras.Model))
    np.testing.assert_allclose(policy(tiles), inner([tiles.astype("float32")]), 1e-6)


def test_codes_that_are_scaled_as_intensities_are_warned_of(train):
    old = train("ppo", "Grid", 25, {"envs": 1}, hparams=SHORT, run_format=1)
    (warning,) = warnings_of(old)
    assert "no value above 2" in warning and "Start a new run" in warning
    assert [x.scale for x in policy_of(old).layers if hasattr(x, "scale")] == [1 / 255]

    observations = Observations(SCREEN, 1)
    dark, bright = ([(np.full(SCREEN.shape, value),)] for value in (31, 32))
    assert list(advice.about_codes(observations, bright)) == []
    ((_, warning),) = advice.about_codes(observations, dark)
    assert "DtypeObservation" in warning


# Boxes of actions


def box(low, high, dtype="float32"):
    return spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)


@pytest.mark.parametrize(
    ("space", "wanted"),
    [
        (box([10], [INF]), [10, 10, 10.5, 13]),
        (box([0], [INF]), [0, 0, 0.5, 3]),
        (box([10], [np.finfo("float32").max]), [10, 10, 10.5, 13]),
        (box([-INF], [-50]), [-51, -50, -50, -50]),
        (box([-5], [INF]), [-1, 0, 0.5, 3]),
        (box([-INF], [INF]), [-1, 0, 0.5, 3]),
        (box([10], [20]), [10, 15, 17.5, 20]),
        (box([4], [4]), [4, 4, 4, 4]),
        # Here float32 counts in 128s, so a step is 8 of those.
        (box([2**30], [INF]), [2**30, 2**30, 2**30 + 512, 2**30 + 3072]),
        (box([0], [8], "int64"), [0, 4, 6, 8]),
        (box([1], [255], "uint8"), [1, 128, 192, 255]),
        (box([10], [2**63 - 1], "int64"), [10, 10, 10, 13]),
        (spaces.Box(-INF, -3, (1,), np.int8), [-4, -3, -3, -3]),
    ],
)
def test_a_policys_outputs_become_actions_in_the_space(space, wanted):
    actions = Actions(space).for_environment(np.float32([[-1], [0], [0.5], [3], [1e30], [-1e30]]))
    assert [action.item() for action in actions[:4]] == wanted
    assert all(map(space.contains, actions))


def test_each_number_of_a_box_has_its_own_scale():
    actions = Actions(box([[10, -2], [-INF, -INF]], [[INF, 0], [-4, INF]]))
    (action,) = actions.for_environment(np.float32([[1, 0.5, -1, 7]]))
    assert action.tolist() == [[11, -0.5], [-5, 7]]


def test_uniform_outputs_give_every_integer_the_same_chance():
    outputs = np.linspace(-1, 1, 400, dtype="float32")[:, None]
    actions = Actions(box([0], [3], "int32")).for_environment(outputs)
    assert np.bincount(np.concatenate(actions)).tolist() == [100] * 4


def test_integers_that_no_float_tells_apart_are_refused():
    with pytest.raises(JobError, match=r"beyond 2 \*\* 53"):
        Actions(box([2**60], [2**60 + 5], "int64"))


@pytest.mark.parametrize(
    ("space", "run_format", "topics"),
    [
        (box([-1e9], [1e9]), 2, ["wide actions"]),
        (box([-1e4], [1e4]), 2, []),
        (box([1e15], [INF]), 2, []),
        (box([10], [INF]), 2, []),
        (box([10], [INF]), 1, ["stuck actions"]),
        (box([0], [INF]), 1, []),
    ],
)
def test_actions_that_are_hard_to_learn_are_warned_of(space, run_format, topics):
    assert list(dict(advice.about_actions(Actions(space, run_format)))) == topics


@pytest.mark.parametrize(
    "dial",
    [
        {"low": 10, "target": 11},
        {"high": -0.1, "target": -1, "dtype": "float64"},
        {"low": 1e9 + 0.25, "high": 1e9 + 1.25, "target": 1e9, "dtype": "float64"},
        {"low": 2, "high": 90, "target": 7, "dtype": "float16"},
        {"low": 0, "high": 9, "target": 7, "dtype": "uint8"},
        {"low": 2**40 + 1, "target": 2**40, "dtype": "int64"},
    ],
)
def test_the_saved_policy_acts_in_the_space_as_the_evaluation_did(train, dial):
    hparams = {"population": 5, "rollout_steps": 5}
    run = train("cem", "Dial", 25, {"env_kwargs": dial}, hparams=hparams)
    returns = play(policy_of(run), toys.Dial(**dial), 4)
    assert np.mean(returns) == pytest.approx(scores_of(run)[-1], abs=1e-5)


def test_a_floor_is_learned_as_the_shifted_task_is_but_not_in_a_format_1_run(train):
    def run_with(low, run_format=2):
        rl, hparams = {"env_kwargs": {"low": low, "target": low + 1}}, {"rollout_steps": 5}
        return train("cem", "Dial", 2000, rl, hparams=hparams, run_format=run_format)

    (floor,), (shifted,) = scores_of(run_with(10)), scores_of(run_with(0))
    assert floor == pytest.approx(shifted, abs=1e-5) and floor > -0.3
    old = run_with(50, run_format=1)
    assert scores_of(old) == play(policy_of(old), toys.Dial(51, low=50), 1) == [-1]
    assert "stuck at the bound" in warnings_of(old)[0]
