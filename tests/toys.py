"""Environments whose right answers are known, and networks for them. Jobs name them by file."""

import os
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """It shows which episode it is in and the step, and pays the step's number."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Box(0, np.inf, (2,))

    def __init__(self, lengths=(3,), cut=False, mishap=None, pay=None):
        self.lengths, self.cut, self.mishap, self.pay = lengths, cut, mishap, pay
        self.shown = np.zeros(2, np.float32)  # reused, as some environments do

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown[:], self.length = (seed % 100_003, 0), self.lengths[seed % len(self.lengths)]
        return self.shown, {}

    def step(self, action):
        self.shown[1] += 1
        reward, over = self.pay or float(self.shown[1]), self.shown[1] == self.length
        match self.shown[1] == 40 and self.mishap:  # later than a simulator's first trial goes
            case "hang":
                time.sleep(30)
            case "raise":
                raise KeyError("the gearbox")
            case "nan":
                return np.float32([0, np.nan]), 0, False, False, {}
            case "nan reward":
                reward = float("nan")
            case "old":
                return self.shown, reward, False, {}
        return self.shown, reward, over and not self.cut, over and self.cut, {}


class Still(Counter):
    """It always looks the same and pays 1, so only its end tells its value."""

    def reset(self, *, seed=None, options=None):
        return np.ones(2, np.float32), super().reset(seed=seed)[1]

    def step(self, action):
        return np.ones(2, np.float32), 1.0, *super().step(action)[2:]


class Aim(gym.Env):
    """Say the number that is shown, far from 0 and in other units. The best return is 0."""

    action_space = spaces.Box(9, 15, (1,))
    observation_space = spaces.Box(900, 1100, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.draw(), {}

    def draw(self):
        self.goal = self.np_random.uniform(-1, 1)
        return np.float32([1000 + 100 * self.goal])

    def step(self, action):
        assert self.action_space.contains(action)
        miss, self.steps = abs(action[0] - 12 - self.goal), self.steps + 1
        return self.draw(), -miss, self.steps == 10, False, {}


class Motley(gym.Env):
    """Every kind of observation at once."""

    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, side=0):
        parts = {
            "where": spaces.Box(-5, 9, (2, 2)),
            "speed": spaces.Box(0, 3, ()),
            "gear": spaces.Discrete(3, start=1),
            "lamps": spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 4])]),
        }
        screen = {"screen": spaces.Box(0, 255, (side, side + 1, 2), np.uint8)} if side else {}
        self.observation_space = spaces.Dict(parts | screen)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.steps, self.shown = 0, self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = action * float(self.shown["speed"] - self.shown["gear"])
        self.steps, self.shown = self.steps + 1, self.observation_space.sample()
        return self.shown, reward, self.steps == 7, False, {}


class Restless(Counter):
    def step(self, action):
        return np.float32([time.perf_counter() % 1, 0]), *super().step(action)[1:]


class Sharing(Counter):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed)

    def step(self, action):
        return np.float32([np.random.rand(), 0]), *super().step(action)[1:]


def paced(env):
    """The tests slow it down with a file, which changes no number; or break it."""

    def observe(observation):
        if os.path.exists("slow"):
            time.sleep(0.005)
        if os.path.exists("broken"):
            raise OSError("the cable")
        return observation

    return gym.wrappers.TransformObservation(env, observe, env.observation_space)


def doubtful(hp, space):
    import keras

    steps = keras.layers.Embedding(2, 2), keras.layers.Dropout(0.1)
    return keras.Sequential([keras.Input(space.shape), *steps])


def network(hparams, observation_space):
    import keras

    inputs = keras.Input(observation_space.shape)
    x = keras.layers.Dense(hparams.get("width", 16), "tanh")(keras.layers.Flatten()(inputs))
    return keras.Model(inputs, keras.layers.LayerNormalization()(x), name="mine")
