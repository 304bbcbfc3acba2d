"""Agents that the tests' jobs name in `rl.agent`."""

import tensorflow as tf

from workers.rl.agents import Goal, Terms
from workers.rl.algorithms.ppo import PPO


class Decisive(PPO):
    """Its scores depend strongly on its memory. It logs how far learning and acting disagree."""

    def __init__(self, blueprint):
        super().__init__(blueprint)
        kernel = self.policy.layers[-1].kernel
        kernel.assign(300 * kernel)
        self.goals = {"model": Goal(self._gap, ("loss", "gap"))}

    def _gap(self, now, targets, rows):
        _, log_probs, _ = self.assess(now, rows)
        return Terms(-log_probs, {"gap": tf.abs(log_probs - rows.log_prob)})
