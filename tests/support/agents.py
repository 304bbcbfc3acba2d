"""RL jobs for the tests, and plain loops to check them against."""

from collections import deque
from pathlib import Path
from unittest import mock

import gymnasium as gym
import keras
import numpy as np
from safetensors import numpy as safetensors

import orchestrator as orch
from orchestrator.api.dry_run import drive_inline, run_inline
from tests.support.commands import events_of
from workers.data.order import Stream
from workers.rl.simulator.episodes import seed_of

TOYS = Path(__file__).with_name("toys.py")


def job_of(algorithm, env, steps, rl=(), **sections):
    env = env if "-v" in env else f"{TOYS}:{env}"
    once = {"eval": {"every": steps, "episodes": 4}, "checkpoint": {"every": steps}}
    return orch.Job(
        rl={"algorithm": algorithm, "env": env, "steps": steps, **dict(rl)}, **once | sections
    )


def scores_of(run):
    return [event["metrics"]["return_mean"] for event in events_of(run, "eval")]


def policy_of(run):
    return keras.saving.load_model(f"{run.folder.location}/model.keras")


def go_on(run, step, section="cluster", **changes):
    """Take an inline run to its end again, from that checkpoint, with new actors."""
    folder = run.folder
    for later in [each for each in folder.checkpoints.steps() if each > step]:
        folder.checkpoints.set_aside(later)
    return drive_inline(folder, folder.spec().replace(section, **changes)).wait()


def play(policy, env, episodes, history=1):
    """The returns of a saved policy on a run's evaluation episodes, with nothing of orch's."""
    names = [each.name for each in policy.inputs]
    returns = []
    for episode in range(episodes):
        seen, info = env.reset(seed=seed_of(0, Stream.TRIALS, episode, 0))
        frames, total, over = deque([seen] * history, history), 0, False
        state = [np.zeros((1, policy.inputs[-1].shape[1]))] if "state" in names else []
        while not over:
            listed = [keras.tree.flatten(frame) for frame in frames]
            parts = [
                np.array(part)[None] if history > 1 else np.array(part)
                for part in zip(*listed, strict=True)
            ]
            if len(names) > len(parts) + len(state):
                mask = info["action_mask"] if "action_mask" in info else env.action_masks()
                parts.append(np.hstack(mask)[None])
            output = policy(keras.tree.pack_sequence_as(policy.input, parts + state))
            if state:
                output, state = output[0], [np.array(output[1])]
            action = keras.tree.map_structure(lambda batch: np.array(batch)[0], output)
            if isinstance(env.action_space, gym.spaces.Discrete):
                action = env.action_space.start + action.argmax()
            seen, reward, *ends, info = env.step(action)
            frames.append(seen)
            total, over = total + reward, any(ends)
        returns.append(total)
    return returns


def trainer(tmp_path):
    """A function that runs a job in this process, and returns the run with its `result`."""

    def train(*given, run_format=2, **sections):
        output = tmp_path / str(len(list(tmp_path.iterdir())))
        with mock.patch("orchestrator.runs.folder.FORMAT", run_format):
            run = run_inline(job_of(*given, **sections), str(output))
        run.result = run.wait()
        return run

    return train


def state_of(run):
    return safetensors.load(run.folder.checkpoints.at(run.result.step).files["state.safetensors"])


def warnings_of(run):
    messages = [event["message"] for event in events_of(run, "warning")]
    return [message for message in messages if "no TimeLimit" not in message]
