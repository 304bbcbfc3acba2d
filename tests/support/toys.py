"""Environments whose right answers are known, and networks for them. Jobs name them by file."""

import copy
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


class Grid(gym.Env):
    """Tiles are small codes, and one says which action pays. Chance makes 5, and the best is 10."""

    def __init__(self, dtype="uint8", side=7, code=2, high=255, continuous=False):
        self.observation_space = spaces.Box(0, high, (side, side, 3), dtype)
        self.action_space = spaces.Box(0, 1, ()) if continuous else spaces.Discrete(2)
        self.code = code

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.draw(), {}

    def draw(self):
        self.answer = int(self.np_random.integers(2))
        tiles = np.ones(self.observation_space.shape, self.observation_space.dtype)
        tiles[3, 5, 0] = self.code if self.answer else 1
        return tiles

    def step(self, action):
        reward, self.steps = 1 - abs(float(action) - self.answer), self.steps + 1
        return self.draw(), reward, self.steps == 10, False, {}


class Dial(gym.Env):
    """One step, which costs the action's distance from the target. A bound of None is infinite."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, target, low=None, high=None, dtype="float32"):
        low, high = -np.inf if low is None else low, np.inf if high is None else high
        self.action_space, self.target = spaces.Box(low, high, (1,), dtype), target

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, "float32"), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return np.ones(1, "float32"), -abs(action.item() - self.target), True, False, {}


class Straying(Counter):
    """At step 40 it shows `value`. That is later than a simulator's first trial goes."""

    observation_space = spaces.Box(0, 9, (2,), np.uint8)

    def __init__(self, value):
        super().__init__(lengths=[45], pay=1)
        self.value = value

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.uint8([0, 9]), {}

    def step(self, action):
        shown, *rest = super().step(action)
        return np.array([0, self.value if shown[1] == 40 else 9]), *rest


class Masked(Counter):
    """It offers a mask in one way, but not in a reset's `info`. Time limits end its episodes.

    If it is `strict`, it raises at the action that is masked.
    """

    def __init__(self, way, strict=False, pay=None):
        super().__init__(cut=True, pay=pay)
        self.way, self.strict, self.mask = way, strict, np.int8([1, 0])
        if way == "method":
            self.action_masks = lambda: self.mask
        if way == "observation":
            self.observation_space = spaces.Dict(action_mask=spaces.MultiBinary(2))

    def reset(self, *, seed=None, options=None):
        return self.shown_with_mask(super().reset(seed=seed)[0]), {}

    def step(self, action):
        if self.strict and not self.mask[action]:
            raise ValueError("that move is illegal")
        shown, *rest, _ = super().step(action)
        info = {"action_mask": self.mask} if self.way == "info" else {}
        return self.shown_with_mask(shown), *rest, info

    def shown_with_mask(self, shown):
        return {"action_mask": self.mask} if self.way == "observation" else 0 * shown


class Board(gym.Env):
    """Fill the cells that are free, for the pay that each shows. A move into a full cell raises.

    With `twice`, an action is two moves, on two boards of different sizes.
    """

    def __init__(self, way="observation", twice=False):
        self.way, self.sizes = way, [5, 7] if twice else [5]
        self.action_space = spaces.MultiDiscrete(self.sizes) if twice else spaces.Discrete(5)
        self.observation_space = spaces.Box(0, 1, (sum(self.sizes),))
        if way == "observation":
            mask = spaces.MultiBinary(sum(self.sizes))
            self.observation_space = spaces.Dict(pay=self.observation_space, action_mask=mask)
        if way == "method":
            self.action_masks = lambda: np.concatenate(self.free)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.free = [self.np_random.permutation(size) >= size - 3 for size in self.sizes]
        self.pay = self.np_random.random(sum(self.sizes), "float32")
        return self.shown()

    def step(self, action):
        moves = np.atleast_1d(action)
        for free, move in zip(self.free, moves, strict=True):
            if not free[move]:
                raise ValueError(f"cell {move} is taken")
            free[move] = False
        observation, info = self.shown()
        left = int(self.free[0].sum())
        return observation, left * float(self.pay[moves[0]]), not left, False, info

    def shown(self):
        if self.way == "observation":
            return {"pay": self.pay, "action_mask": np.int8(np.concatenate(self.free))}, {}
        return self.pay, {"action_mask": tuple(self.free)} if self.way == "info" else {}


ACTION_SPACES = {
    "multi": spaces.MultiDiscrete([[2, 4]], start=[[-1, 3]]),
    "binary": spaces.MultiBinary(3),
    "mixed": spaces.Tuple([spaces.Box(2, 4, (1,)), spaces.Discrete(3, start=1)]),
    "boxes": spaces.Tuple([spaces.Box(2, 4, (1,)), spaces.Box(-9, 0, (), np.int16)]),
    "nested": spaces.Dict(
        arm=spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, 1, (2,))]), gear=spaces.Discrete(2)
    ),
}


class Lock(gym.Env):
    """One step, which costs the distance from one of two combinations. The best return is 0."""

    observation_space = spaces.Discrete(2)

    def __init__(self, space):
        self.action_space = copy.deepcopy(ACTION_SPACES[space])
        self.action_space.seed(3)
        self.combinations = [self.action_space.sample() for _ in range(2)]

    def reset(self, *, seed=None, options=None):
        self.shown = seed % 2
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        given, right = (
            spaces.flatten(self.action_space, each).astype(float)
            for each in (action, self.combinations[self.shown])
        )
        miss = np.abs(given - right).sum()
        return self.shown, -miss, True, False, {"is_success": miss < 0.5}


class Recall(gym.Env):
    """Only the first observation shows which last action pays. With no memory, half do."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, self.left = self.np_random.integers(2), self.np_random.integers(2, 5)
        return np.float32([2 * self.answer - 1, 0]), {}

    def step(self, action):
        self.left -= 1
        is_right = not self.left and action == self.answer
        return np.float32([0, self.left == 1]), float(is_right), not self.left, False, {}


class Reporting(Counter):
    """Its `info` has numbers of several types, and other things. A long episode is a success."""

    def step(self, action):
        *result, _ = super().step(action)
        is_long = np.bool_(self.length > 3)
        info = {"is_success": is_long, "steps": self.shown[1:], "who": "me", "where": self.shown}
        return *result, info | {"episode": {"r": 1}, "bonus": 3 if is_long else float("nan")}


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


def remembering(hparams, observation_space):
    import keras

    observation = keras.Input(observation_space.shape)
    states = [keras.Input((8,)), keras.Input((8,))]
    x = keras.layers.Dense(8, "tanh")(observation)
    features, next_states = keras.layers.LSTMCell(8)(x, states)
    return keras.Model([observation, *states], [features, *next_states])


def normalizing(hparams, observation_space):
    import keras

    steps = [keras.layers.BatchNormalization(momentum=0.9), keras.layers.Dense(8, "relu")]
    dropout = keras.layers.Dropout(hparams.get("dropout", 0.2))
    return keras.Sequential([keras.Input(observation_space.shape), *steps, dropout])


def stateful(hparams, observation_space):
    import keras

    start = keras.Input((1, *observation_space.shape), batch_size=8)
    return keras.Sequential([start, keras.layers.GRU(4, stateful=True)])


def forgetting(hparams, observation_space):
    import keras

    inputs = [keras.Input(observation_space.shape), keras.Input((4,))]
    return keras.Model(inputs, keras.layers.Concatenate()(inputs))


def over_time(hparams, observation_space):
    import keras

    steps, state = keras.Input((None, *observation_space.shape)), keras.Input((4,))
    outputs = keras.layers.GRU(4, return_sequences=True, return_state=True)(steps, state)
    return keras.Model([steps, state], outputs)
