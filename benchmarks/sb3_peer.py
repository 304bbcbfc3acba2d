"""The other side of `against_sb3.py`, for a Python that has Stable-Baselines3."""

import json
import sys
import time


def main(
    algorithm: str, env: str, envs: int, span: list[int], threads: int, settings: dict
) -> None:
    began = time.time()
    import stable_baselines3 as sb3
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.noise import NormalActionNoise

    torch.set_num_threads(threads)
    if algorithm == "td3":
        settings["action_noise"] = NormalActionNoise([0.0], [0.1])
    model = getattr(sb3, algorithm.upper())("MlpPolicy", make_vec_env(env, envs), **settings)
    start_up = time.time() - began
    model.learn(span[0])
    began, before = time.time(), model.num_timesteps
    model.learn(span[1] - span[0], reset_num_timesteps=False)
    print(json.dumps([(model.num_timesteps - before) / (time.time() - began), start_up]))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
