"""The algorithms' pure functions, on examples that were worked by hand."""

import math

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from workers.rl import acting, agents, distributions, normalization, recurrent, returns
from workers.rl.algorithms import a3c, cem, dqn, ppo, sac, td3, trpo
from workers.rl.replay import buffer
from workers.rl.replay.sum_tree import SumTrees
from workers.rl.spaces import Actions


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)


def tensors(*values):
    return [tf.constant(value, tf.float32) for value in values]


# Four steps with a gamma of 1/2. A time limit cuts the second, and the third is terminal.
# Their errors, r + discount * next value - value, are 1, 5, -1 and 2.
STEPS = returns.Steps(
    rewards=np.array([1.0, 2, 3, 4]),
    values=np.array([1.0, 2, 4, 3]),
    next_values=np.array([2.0, 10, 99, 2]),
    discounts=np.array([0.5, 0.5, 0, 0.5]),
    goes_on=np.array([True, False, False, True]),
)


def test_gae_bootstraps_a_cut_episode_and_crosses_no_edge():
    close(returns.gae(STEPS, 0.8), [1 + 0.4 * 5, 5, -1, 2])


def test_vtrace_with_no_lag_gives_n_step_returns():
    advantages, targets = returns.vtrace(STEPS, np.ones(4), 1, 1)
    close(targets, [1 + 2 / 2 + 10 / 4, 2 + 10 / 2, 3, 4 + 2 / 2])
    close(advantages, targets - STEPS.values)


def test_vtrace_clips_its_two_ratios_apart():
    advantages, targets = returns.vtrace(STEPS, np.array([3, 0.2, 1, 1.5]), 2, 1)
    close(targets, [1 + 2 * 1 + 0.5 * 1 * (0.2 * 5), 2 + 0.2 * 5, 4 - 1, 3 + 1.5 * 2])
    close(advantages, [2 * (1 + 0.5 * 3 - 1), 0.2 * 5, -1, 1.5 * 2])


def test_n_step_returns_stop_at_the_first_edge():
    inside = np.array([[True, True, True], [True, False, True]])
    close(returns.n_step(np.array([[1, 2, 4], [1, 2, 4]]), inside, 0.5), [[3, 1], [3, 1]])


def test_the_running_return_starts_anew_with_each_episode():
    sums, carried = returns.running(STEPS.rewards, STEPS.goes_on, 0.5, before=2)
    close([*sums, carried], [2, 3, 3, 4, 4])


def test_ppo_gains_nothing_past_the_clip_and_is_never_spared_a_loss():
    ratios, advantages = tensors([1.5, 0.5, 1.5, 0.5, 1.1], [2, 2, -2, -2, 2])
    with tf.GradientTape() as tape:
        tape.watch(ratios)
        loss = ppo.surrogate(ratios, advantages, 0.2)
    close(loss, [-2.4, -1, 3, 1.6, -2.2])
    close(tape.gradient(loss, ratios), [0, -2, 2, 0, -2])
    close(ppo.standardized(np.array([1.0, 5])), [-1, 1])


def test_a3c_raises_the_probability_of_a_good_action():
    close(a3c.policy_loss(*tensors([-0.5, -2], [2, -1], [0.6, 0.2]), bonus=0.5), [0.7, -2.1])


def test_distributions():
    found = agents.categorical(tf.math.log([[1.0, 3.0]]), tf.constant([1]))
    close(found, [[math.log(0.75)], [0.25 * math.log(4) + 0.75 * math.log(4 / 3)]])
    found = agents.gaussian(*tensors([[1, 0]], [[math.log(2), 0]], [[3, 0]]))
    close(found, [[-0.5 - math.log(4 * math.pi)], [1 + math.log(4 * math.pi)]])


def test_simulators_and_learners_agree_on_an_action_s_probability():
    random, log_std = np.random.default_rng(0), np.float32([0.3, -1, 0])
    outputs = random.normal(size=(9, 3)).astype(np.float32)
    actions, odds = acting.Categorical().act(outputs, random.gumbel(size=(9, 3)), None)
    close(agents.categorical(*tensors(outputs), actions)[0], odds)
    actions, odds = acting.Gaussian(log_std).act(outputs, random.normal(size=(9, 3)), None)
    close(agents.gaussian(*tensors(outputs, np.tile(log_std, (9, 1)), actions))[0], odds)


def test_a_masked_action_of_several_parts_has_the_product_of_their_probabilities():
    """The choices have the odds 1 : 3, and 1 : (masked) : 4. The number is at its mean."""
    actions = Actions(spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.MultiDiscrete([2, 3])]))
    outputs = np.tile(np.float32([*np.log([1, 3, 1, 50, 4]), 0.5]), (4000, 1))
    mask = np.tile([True, True, True, False, True], (4000, 1))
    distribution = distributions.Distribution.of(
        actions, tf.constant(outputs), tf.zeros((4000, 1)), tf.constant(mask)
    )
    log_probs, entropy = distribution.assess(tf.constant([[1, 2, 0.5]] * 4000))
    close(log_probs[0], math.log(0.75 * 0.8) - 0.5 * math.log(2 * math.pi))
    of_choices = -sum(p * math.log(p) for p in (0.25, 0.75, 0.2, 0.8))
    close(entropy[0], of_choices + 0.5 + 0.5 * math.log(2 * math.pi))

    exploration = acting.Factored(actions.choices, np.zeros(1))
    noise = exploration.noise(np.random.default_rng(0), 4000, actions)
    drawn, odds = exploration.act(acting.masked(outputs, mask), noise, None)
    close(distribution.assess(*tensors(drawn))[0], odds)
    assert np.bincount(drawn[:, 1].astype(int)) / 4000 == pytest.approx([0.2, 0, 0.8], abs=0.02)


def test_correlated_noise_keeps_its_deviation():
    random, actions = np.random.default_rng(0), Actions(spaces.Box(-1, 1, (4000,)))
    noise = acting.Perturbed(0.5, 0.8).noise(random, 9, actions)
    np.testing.assert_allclose(
        [*noise.std(1), np.corrcoef(noise[-2:])[0, 1]], [0.5] * 9 + [0.8], atol=0.02
    )
    held = acting.Uniform(0.9).noise(random, 999, Actions(spaces.Box(-1, 1, (1,))))
    assert np.mean(held[1:] == held[:-1]) == pytest.approx(0.9, abs=0.03)


def test_dqn():
    close(dqn.dueling(*tensors([[10]], [[1, 2, 6]])), [[8, 9, 13]])
    rewards, discounts, online, target = tensors([1, 1], [0.5, 0], [[5, 0]] * 2, [[2, 8]] * 2)
    close(dqn.q_targets(rewards, discounts, target, target), [5, 1])
    close(dqn.q_targets(rewards, discounts, online, target), [2, 1])
    close(dqn.epsilons(0.4, 2, envs=3), [0.4, 0.16, 0.064])
    close([agents.annealed(1, 0.2, steps, 100) for steps in (0, 25, 900)], [1, 0.8, 0.2])


def test_the_huber_loss_and_its_slope():
    (errors,) = tensors([0.5, -3])
    with tf.GradientTape() as tape:
        tape.watch(errors)
        loss = dqn.huber(errors, 2)
    close([loss, tape.gradient(loss, errors)], [[0.125, 4], [0.5, -2]])


def test_td3():
    close(td3.smoothed(*tensors([0, 0.9, 0], [0.1, 0.3, -2]), clip=0.5), [0.1, 1, -0.5])
    close(td3.critic_targets(*tensors([1, 1], [0.5, 0.5]), tensors([4, 2], [6, -2])), [3, 0])


def test_sac_squashes_a_sample_and_corrects_its_density():
    """The first sample is 0, where tanh has a slope of 1. The second is ln 2, where it is 16/25."""
    means, log_std, noise = tensors([[-2, math.log(2)]], [[math.log(2), 0]], [[1, 0]])
    actions, log_probs = sac.squashed_sample(means, log_std, noise)
    close(actions, [[0, 0.6]])
    close(log_probs, [-0.5 - math.log(2) - math.log(2 * math.pi) - math.log(16 / 25)])
    outputs = np.concatenate([means, log_std], 1)
    close(acting.SquashedGaussian().act(outputs, noise.numpy(), None)[0], actions)


def test_sac_has_a_finite_density_where_tanh_rounds_to_1():
    """There, 1 - tanh(x)² is 4 exp(-2x)."""
    _, log_probs = sac.squashed_sample(*tensors([[50]], [[0]], [[0]]))
    close(log_probs, [100 - math.log(4) - 0.5 * math.log(2 * math.pi)])


def test_sac_values_and_temperature():
    first, second, log_probs, log_alpha = tensors([1, 5], [2, 3], [-2, 4], [0.5, 0.5])
    close(sac.soft_values([first, second], log_probs, 0.5), [2, 1])
    with tf.GradientTape() as tape:
        tape.watch(log_alpha)
        loss = sac.temperature_loss(log_alpha, log_probs, -1)
    # An entropy of 2 is above the target, so descent cools. One of -4 is below it.
    close(tape.gradient(loss, log_alpha), [3, -3])


def test_conjugate_gradients_solve_two_equations_in_two_steps():
    matrix, search = np.array([[4.0, 1], [1, 3]]), trpo.ConjugateGradients.start(np.array([1.0, 2]))
    search = search.after(matrix @ search.direction)
    close([search.solution, search.residual], [[0.25, 0.5], [-0.5, 0.25]])
    assert not search.has_converged
    search = search.after(matrix @ search.direction)
    close(search.solution, [1 / 11, 7 / 11])
    assert search.has_converged


def test_trpo_steps_to_the_edge_of_its_region():
    """With a Fisher matrix of 2, half of 2 * (0.06² + 0.08²) is 0.01."""
    direction = np.array([3.0, 4])
    close(trpo.longest_step(direction, 2 * direction, 0.01), [0.06, 0.08])
    close(trpo.longest_step(0 * direction, 0 * direction, 0.01), [0, 0])
    close(trpo.surrogate(*tensors([math.log(0.6)], [math.log(0.3)], [-3])), [-6])


def test_kl_divergences():
    old, new = tf.math.log([[1.0, 1.0]]), tf.math.log([[1.0, 3.0]])
    close(distributions.categorical_kl(old, new), [0.5 * math.log(2) + 0.5 * math.log(2 / 3)])
    found = distributions.gaussian_kl(*tensors([[0]], [[0]], [[1]], [[math.log(2)]]))
    close(found, [math.log(2) + 2 / 8 - 0.5])


def test_a_cell_is_unrolled_from_its_recorded_memory_and_reset_at_an_episode():
    """The cell adds its input to its memory. The second sequence has an episode's start."""
    inputs, memories, continues = tensors(
        [[1], [2], [3], [4], [5], [6]], [[10], [99], [99], [20], [99], [99]], [1, 1, 1, 1, 0, 1]
    )
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        sums = recurrent.unroll(lambda given: [sum(given)] * 2, [inputs], memories, continues, 3)
    close(sums[:, 0], [11, 13, 16, 24, 5, 11])
    close(tape.gradient(sums, inputs)[:, 0], [3, 2, 1, 1, 2, 1])


def test_cem():
    assert cem.elite(np.array([1, 7, 3, 7, 3]), 0.5).tolist() == [1, 3, 2]
    close(cem.refitted(np.array([[1, 0], [3, 0]])), [[2, 0], [1, 0]])
    close(cem.widened(np.array([3, 0]), 4), [5, 4])


def test_priorities_and_importance():
    close(buffer.priorities(np.array([-4, 0]), 0.5), [2, 0.001])
    close(buffer.importance(np.array([[1, 4], [9, 81]]), 0.5), [[1, 0.5], [1, 1 / 3]])
    rings, offsets = buffer.draws(np.array([1.0, 0, 3, 0]), np.array([[0.5, 0, 0.5, 1 - 1e-17]]))
    close([rings[0], offsets[0]], [[0, 2, 2, 2], [0.5, 0, 1.5, 3]])


@given(st.lists(st.tuples(st.integers(0, 10), st.integers(0, 5)), min_size=1))
def test_a_sum_tree_gives_each_leaf_its_share(changes):
    trees, weights = SumTrees(2, 11), np.zeros(11, int)
    for leaf, weight in [*changes, (3, 1)]:
        trees.set(np.array([1]), np.array([leaf]), np.array([weight]))
        weights[leaf] = weight
    offsets = np.arange(weights.sum() + 1.0)  # and one too far, as rounding may make it
    *found, last = trees.find(np.ones(len(offsets), int), offsets)
    assert found == np.repeat(np.arange(11), weights).tolist() and weights[last]
    assert trees.totals.tolist() == [0, weights.sum()]


@given(st.lists(st.lists(st.floats(-1e3, 1e3), min_size=1), min_size=1))
def test_running_moments_are_those_of_all_the_rows(batches):
    moments = np.array([0.0, 0, 1])
    for batch in batches:
        moments = normalization.merged(moments, np.array(batch))
    rows = np.concatenate(batches)
    close(moments, [len(rows), rows.mean(), rows.var()])
