"""The running statistics by which observations and rewards are normalised."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from orchestrator.core.tables.arrays import Array
from workers.rl.environments import Environments
from workers.rl.spaces import CLIP, Normalizer
from workers.task import Arrays

RETURN = "return"
_TINY = 1e-8


def merged(moments: Array, rows: Array) -> Array:
    """`moments` is [3, ...]: the count, the mean and the variance. Returns them with `rows` in."""
    count, mean, variance = moments
    total, shift = count + len(rows), rows.mean(0, float) - mean
    squares = count * variance + len(rows) * (rows.var(0, float) + shift**2 * count / total)
    return np.stack([total, mean + shift * len(rows) / total, squares / total])


@dataclass(frozen=True)
class Scales:
    moments: Arrays  # by part of the observation; and of the discounted return so far

    @classmethod
    def initial(cls, environments: Environments) -> Scales:
        rl, parts = environments.rl, environments.observations.parts
        # A user's network may look integers up, so it gets them as they are.
        numbers = [p for p in parts if p.kind == "numbers" and not (p.whole and rl.network)]
        shapes = {part.name: part.shape for part in numbers if rl.normalize_observations}
        shapes |= {RETURN: ()} if rl.normalize_rewards else {}
        return cls({n: np.stack([np.zeros(s), np.zeros(s), np.ones(s)]) for n, s in shapes.items()})

    def updated(self, rows: Mapping[str, Array]) -> Scales:
        return Scales({name: merged(each, rows[name]) for name, each in self.moments.items()})

    @property
    def normalizer(self) -> Normalizer:
        return {
            name: (np.array(mean, np.float32), np.array(np.sqrt(variance + _TINY), np.float32))
            for name, (_, mean, variance) in self.moments.items()
            if name != RETURN
        }

    def rewards(self, rewards: Array) -> Array:
        if RETURN not in self.moments:
            return rewards
        scaled: Array = np.clip(rewards / np.sqrt(self.moments[RETURN][2] + _TINY), -CLIP, CLIP)
        return scaled
