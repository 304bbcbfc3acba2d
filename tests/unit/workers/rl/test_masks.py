"""Finding an action mask, checking it, and exploring and bootstrapping within it."""

import numpy as np
import pytest
from gymnasium import spaces

import orchestrator as orch
from orchestrator.api.dry_run import dry_run
from orchestrator.errors import RunFailed
from tests.support import toys
from tests.support.agents import job_of, trainer, warnings_of
from workers.rl import acting, masks
from workers.rl.actions import Actions
from workers.rl.environments import Environments

THREE = spaces.Discrete(3)
PAIR = spaces.MultiDiscrete([2, 3])

KEYED = spaces.Dict(move=spaces.Discrete(2), aim=spaces.Box(0, 1), attack=spaces.Discrete(3))
BOTH = spaces.Tuple([spaces.Box(0, 1), THREE, spaces.Discrete(2)])


def reader_for(space):
    return masks.MaskReader(masks.IN_INFO, None, Actions(space))


def environments_of(env, run_format=2, **rl):
    return Environments(job_of("ppo", "Dial", 10, rl).spec, lambda _: lambda: env, run_format)


@pytest.mark.parametrize(
    ("space", "given", "wanted"),
    [
        (THREE, [True, False, True], [1, 0, 1]),
        (THREE, np.float64([[0, 0, 1]]), [0, 0, 1]),
        (PAIR, (np.int8([0, 1]), np.int8([1, 1, 0])), [0, 1, 1, 1, 0]),
        (PAIR, [0, 1, 0, 0, 0], [0, 1, 1, 0, 0]),
        (spaces.MultiBinary(2), [1, 0, 1, 1], [1, 0, 1, 1]),
        (KEYED, {"attack": [0, 0, 1], "move": [1, 0]}, [1, 0, 0, 0, 1]),
        (KEYED, [1, 0, 0, 0, 1], [1, 0, 0, 0, 1]),
        (BOTH, (None, np.int8([0, 1, 0]), None), [0, 1, 0, 1, 1]),
    ],
)
def test_a_mask_is_read_in_its_usual_forms(space, given, wanted):
    assert reader_for(space).read(given, "it").tolist() == wanted


@pytest.mark.parametrize(
    ("space", "given", "said"),
    [
        (THREE, [1, 1], "must be 3 flags"),
        (THREE, [0, 1, 2], "must be 3 flags"),  # the legal actions' numbers
        (THREE, [0, -np.inf, 0], "must be 3 flags"),  # to add to logits
        (THREE, [1, np.nan, 0], "must be 3 flags"),
        (THREE, {"left": 1}, "rl.action_masks"),
        (spaces.MultiBinary(2), [1, 1], "4 flags.* a bit has two options"),
        (KEYED, {"move": [1, 0]}, r"keys \['move'\], but the actions need \['move', 'attack'\]"),
        (BOTH, (None, [1, 0], [0, 1, 0]), r"Discrete\(3\) it must be 3 flags"),
        (THREE, [0, 0, 0], "no legal action"),
        (THREE, None, "gave no action mask in info"),
    ],
)
def test_a_mask_that_cannot_be_one_fails_the_run(space, given, said):
    with pytest.raises(RunFailed, match=said):
        reader_for(space).read(given, "it")


@pytest.mark.parametrize("given", [None, [0, 0, 0]])
def test_the_last_step_needs_no_mask(given):
    assert reader_for(THREE).read_last(given, "it").all()


def test_a_dict_in_the_observation_is_matched_to_the_actions_by_key():
    """Gymnasium sorts the keys of a plain dict, and keeps the order of keywords."""
    env = toys.Counter()
    env.action_space = KEYED
    flags = spaces.Dict({"move": spaces.MultiBinary(2), "attack": spaces.MultiBinary(3)})
    env.observation_space = spaces.Dict(seen=spaces.Discrete(2), action_mask=flags)
    environments = environments_of(env)
    observation = {"seen": 1, "action_mask": {"attack": [0, 0, 1], "move": [1, 0]}}
    given = environments.masks.given_in(environments.reader.read(observation, "it"), {})
    assert environments.masks.read(given, "it").tolist() == [1, 0, 0, 0, 1]


def test_an_attribute_that_a_reset_sets_is_a_mask_too():
    class Env(toys.Counter):
        def reset(self, **named):
            self.action_masks = [0, 1]
            return super().reset(**named)

    env = Env()
    assert environments_of(env).masks.source == masks.FROM_METHOD
    assert masks.from_method(env) == [0, 1]


def test_exploration_is_uniform_over_the_legal_options():
    actions, rows = Actions(PAIR), 3000
    mask = np.tile([False, True, True, False, True], (rows, 1))
    scores = acting.masked(np.tile([9.0, 0, 5, 9, 0], (rows, 1)), mask)
    for exploration, outputs, first_share in [
        (acting.UniformChoices(choices=actions.choices), acting.masked(0 * mask + 0.0, mask), 0.5),
        (acting.EpsilonGreedyChoices(np.array([0.5]), actions.choices), scores, 0.75),
    ]:
        noise = exploration.noise(np.random.default_rng(0), rows, actions)
        chosen, _ = exploration.act(outputs, noise, np.zeros(rows, int))
        assert set(chosen[:, 0]) == {1} and set(chosen[:, 1]) == {0, 2}
        assert np.mean(chosen[:, 1] == 0) == pytest.approx(first_share, abs=0.03)


@pytest.mark.slow
def test_dqn_bootstraps_only_from_legal_actions(tmp_path):
    """Each step costs 1, and gamma is 1/2. The illegal action's value would stay near 0."""
    rl = {"normalize_rewards": False, "env_kwargs": {"way": "method", "pay": -1}}
    rl |= {"normalize_observations": False}
    hparams = {"gamma": 0.5, "hidden": [], "lr": 0.02, "target_every": 10, "n_step": 1}
    run = trainer(tmp_path)("dqn", "Masked", 4000, rl, hparams=hparams | {"dueling": False})
    assert run.result.metrics["train"]["q_mean"] == pytest.approx(-2, abs=0.05)


@pytest.mark.parametrize(("way", "source"), [("observation", "its"), ("method", "action_masks()")])
def test_a_format_1_run_goes_on_without_its_mask_and_is_warned(way, source):
    environments = environments_of(toys.Masked(way), run_format=1)
    (warning,) = environments.warnings.values()
    assert not environments.masks
    assert f"an action mask in {source}" in warning and "An older orch" in warning


@pytest.mark.parametrize("key", ["action_masks", "legal_actions"])
def test_a_mask_under_another_name_is_warned_of(key):
    env = toys.Counter()
    env.observation_space = spaces.Dict({key: spaces.MultiBinary(2)})
    (warning,) = environments_of(env).warnings.values()
    assert f"It is named {key!r}" in warning


def test_masks_can_be_turned_off(tmp_path):
    rl = {"action_masks": False, "env_kwargs": {"way": "method", "strict": True}}
    with pytest.raises(orch.RunFailed, match="move is illegal"):
        dry_run(job_of("cem", "Masked", 1000, rl))
    rl["env_kwargs"] = {"way": "info"}
    assert not warnings_of(trainer(tmp_path)("cem", "Masked", 8, rl, hparams={"rollout_steps": 4}))


def test_an_environment_that_gives_no_mask_at_its_reset_is_told_why_it_raised():
    job = job_of("cem", "Masked", 1000, {"env_kwargs": {"way": "info", "strict": True}})
    with pytest.raises(orch.RunFailed, match=r"(?s)move is illegal.*missing just after `reset`"):
        dry_run(job)
