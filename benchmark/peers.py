# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py==0.12.1",
#     "gymnasium[mujoco]==1.4.0",
#     "opencv-python-headless",
#     "sbx-rl==0.28.0",
#     "stable-baselines3==2.9.2",
# ]
# ///
"""Train Stable-Baselines3 or SBX on the work that plainrl's flags describe, and print its steady steps/s.

speed.py runs this with `uv run --script`, which keeps the peers out of the project's lock.

    uv run --script benchmark/peers.py sb3 ppo '{"env_id": "CartPole-v1", ...}'
"""

import importlib
import json
import sys
import time
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize


class Stopwatch(BaseCallback):
    """Starts after the first updates, as charts/SPS does, so that start-up and compilation are left out."""

    start: tuple[int, float] | None = None

    def _on_rollout_start(self) -> None:
        if not self.start and self.model._n_updates > 1:
            self.start = self.model.num_timesteps, time.perf_counter()

    def _on_step(self) -> bool:
        return True

    def steps_per_second(self) -> float:
        assert self.start, "The run was too short for a second update."
        return (self.model.num_timesteps - self.start[0]) / (time.perf_counter() - self.start[1])


def make_envs(flags: SimpleNamespace) -> Any:
    if "NoFrameskip" in flags.env_id:
        return VecFrameStack(make_atari_env(f"ale_py:{flags.env_id}", flags.num_envs), 4)
    envs = make_vec_env(flags.env_id, flags.num_envs)
    return VecNormalize(envs) if getattr(flags, "norm_obs", False) else envs


def settings(algorithm: str, flags: SimpleNamespace, envs: Any) -> dict[str, Any]:
    if algorithm == "ppo":
        return {
            "learning_rate": flags.learning_rate,
            "n_steps": flags.num_steps,
            "batch_size": flags.num_envs * flags.num_steps // flags.num_minibatches,
            "n_epochs": flags.update_epochs,
            "ent_coef": flags.ent_coef,
            "clip_range_vf": 0.2,
        }
    replay = {name: getattr(flags, name) for name in ("batch_size", "buffer_size", "learning_starts")}
    if algorithm == "dqn":
        return replay | {
            "learning_rate": flags.learning_rate,
            "train_freq": flags.train_frequency,
            "target_update_interval": flags.target_network_frequency,
            "exploration_fraction": flags.exploration_fraction,
            "exploration_final_eps": flags.end_e,
        }
    zeros = np.zeros(envs.action_space.shape)
    return replay | ({} if algorithm == "sac" else {"action_noise": NormalActionNoise(zeros, zeros + 0.1)})


def main() -> None:
    library, algorithm, flags = sys.argv[1], sys.argv[2], SimpleNamespace(**json.loads(sys.argv[3]))
    torch.set_num_threads(1)
    learner = getattr(importlib.import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[library]), algorithm.upper())
    envs, stopwatch = make_envs(flags), Stopwatch()
    network = {"net_arch": list(flags.hidden_sizes)} if hasattr(flags, "hidden_sizes") else {}
    if (library, algorithm) == ("sbx", "dqn"):  # It takes one width for both layers.
        network = {"n_units": int(np.prod(flags.hidden_sizes) ** 0.5)}
    model = learner(
        "MlpPolicy" if network else "CnnPolicy", envs, policy_kwargs=network, **settings(algorithm, flags, envs)
    )
    model.learn(flags.total_timesteps, stopwatch)
    print(json.dumps({"sps": stopwatch.steps_per_second()}))


if __name__ == "__main__":
    main()
