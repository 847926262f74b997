# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "gymnasium[mujoco]==1.4.0",
#     "sbx-rl==0.28.0",
#     "stable-baselines3==2.9.2",
# ]
# ///
"""Train Stable-Baselines3 or SBX on the work that plainrl's flags describe, and print its steady steps/s.

It knows PPO, SAC, TD3 and DDPG. With `eval_episodes` among the flags, it also prints the mean greedy return.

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
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize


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
    envs = make_vec_env(flags.env_id, flags.num_envs, seed=getattr(flags, "seed", 1))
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
    replay = {name: getattr(flags, name) for name in ("learning_rate", "batch_size", "learning_starts")}
    if algorithm == "sac":
        return replay | {"ent_coef": "auto_0.2"}
    zeros = np.zeros(envs.action_space.shape)
    return replay | {"action_noise": NormalActionNoise(zeros, zeros + 0.1)}


def main() -> None:
    library, algorithm, flags = sys.argv[1], sys.argv[2], SimpleNamespace(**json.loads(sys.argv[3]))
    torch.set_num_threads(1)
    learner = getattr(importlib.import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[library]), algorithm.upper())
    envs, stopwatch = make_envs(flags), Stopwatch()
    network, seed = {"net_arch": flags.hidden_sizes}, getattr(flags, "seed", 1)
    model = learner("MlpPolicy", envs, policy_kwargs=network, seed=seed, **settings(algorithm, flags, envs))
    model.learn(flags.total_timesteps, stopwatch)
    result = {"sps": stopwatch.steps_per_second()}
    if episodes := getattr(flags, "eval_episodes", 0):
        result["eval_return"] = float(np.mean(evaluate_policy(model, envs, episodes, return_episode_rewards=True)[0]))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
