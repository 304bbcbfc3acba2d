"""The other side of `rl_speed.py`, for a Python that has SBX and Stable-Baselines3.

Its one argument is a JSON object, with the arguments of `main`. It prints one number.
"""

import importlib
import json
import sys
import time


def steps_a_second(model, span: list[int]) -> float:
    model.learn(span[0])  # which compiles SBX's functions
    began, before = time.time(), model.num_timesteps
    model.learn(span[1] - span[0], reset_num_timesteps=False)
    return (model.num_timesteps - before) / (time.time() - began)


def steps_to_goal(model, env: str, goal: float, every: int, most: int, episodes: int) -> int | None:
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    evaluation = EvalCallback(
        make_vec_env(env, episodes, seed=1000),
        StopTrainingOnRewardThreshold(goal),
        n_eval_episodes=episodes,
        eval_freq=every // model.n_envs,
        verbose=0,
    )
    model.learn(most, evaluation)
    return model.num_timesteps if evaluation.best_mean_reward >= goal else None


def main(
    library: str,
    algorithm: str,
    env: str,
    envs: int,
    threads: int,
    seed: int,
    settings: dict,
    span: list[int] | None = None,
    race: dict | None = None,
) -> None:
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.noise import NormalActionNoise

    torch.set_num_threads(threads)
    if algorithm == "td3":
        settings["action_noise"] = NormalActionNoise([0.0], [0.1])
    if algorithm == "ppo" and library == "sbx":  # its default is ReLU, and the others have tanh
        settings["policy_kwargs"]["activation_fn"] = importlib.import_module("flax.linen").tanh
    kind = getattr(importlib.import_module(library), algorithm.upper())
    model = kind("MlpPolicy", make_vec_env(env, envs, seed=seed), seed=seed, **settings)
    print(json.dumps(steps_a_second(model, span) if span else steps_to_goal(model, env, **race)))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
