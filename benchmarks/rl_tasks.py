"""Wrappers for the tasks of `rl_learning.py`."""

import gymnasium as gym

POSITIONS = {"CartPole-v1": [0, 2], "Pendulum-v1": [0, 1], "Acrobot-v1": [0, 1, 2, 3]}


def without_velocities(env: gym.Env) -> gym.Env:
    kept = POSITIONS[env.spec.id]
    space = gym.spaces.Box(env.observation_space.low[kept], env.observation_space.high[kept])
    return gym.wrappers.TransformObservation(env, lambda observation: observation[kept], space)


def pixels(env: gym.Env) -> gym.Env:
    """Nothing but a picture of what a MiniGrid agent sees, of 56 by 56 pixels."""
    from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper

    return ImgObsWrapper(RGBImgPartialObsWrapper(env))
