# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py==0.12.1",
#     "gymnasium[mujoco]==1.4.0",
#     "opencv-python-headless==5.1.0.95",
#     "sbx-rl==0.28.0",
#     "stable-baselines3==2.9.2",
# ]
# ///
"""Train Stable-Baselines3 or SBX on the work that plainrl's flags describe, and print its steady steps/s.

It knows PPO, DQN, SAC, TD3 and DDPG. With `eval_episodes` among the flags, it also prints greedy returns, and
the mean return of the last 100 training episodes.

race.py runs this with `uv run --script`, which keeps the peers out of the project's lock.

    uv run --script benchmark/speed/peers/stable_baselines.py sb3 ppo '{"env_id": "CartPole-v1", ...}'
"""

import importlib
import json
import sys
import time
from types import SimpleNamespace
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

# For flags that a case leaves out.
DEFAULTS = {
    "seed": 1,
    "num_envs": 1,
    "learning_rate": 1e-3,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "eval_episodes": 0,
    "norm_obs": False,
    "turns": False,
}
LIBRARIES = {"sb3": "stable_baselines3", "sbx": "sbx"}
CLIP_RANGE = 0.2


class Stopwatch(BaseCallback):
    """Starts after the first updates, as charts/SPS does, so that start-up and compilation are left out."""

    start: tuple[int, float] | None = None
    turns: Any = None

    def _on_rollout_start(self) -> None:
        if not self.start and self.model._n_updates > 1:
            self.start = self.model.num_timesteps, time.perf_counter()
        if self.start and self.turns:
            self.turns.reached(self.model.num_timesteps)

    def _on_step(self) -> bool:
        return True

    def steps_per_second(self) -> float:
        assert self.start, "The run was too short for a second update."
        first_step, started = self.start
        return (self.model.num_timesteps - first_step) / (time.perf_counter() - started)


def make_envs(flags: SimpleNamespace) -> Any:
    if flags.env_id == "Breakout-v5":  # The same game and preprocessing, as SB3 ships them.
        return VecFrameStack(make_atari_env("ale_py:BreakoutNoFrameskip-v4", flags.num_envs, flags.seed), 4)
    envs = make_vec_env(flags.env_id, flags.num_envs, flags.seed)
    return VecNormalize(envs) if flags.norm_obs else envs


def ppo_settings(flags: SimpleNamespace) -> dict[str, Any]:
    return {
        "n_steps": flags.num_steps,
        "batch_size": flags.num_envs * flags.num_steps // flags.num_minibatches,
        "n_epochs": flags.update_epochs,
        "ent_coef": flags.ent_coef,
        "gamma": flags.gamma,
        "gae_lambda": flags.gae_lambda,
        "learning_rate": flags.learning_rate,
        "clip_range_vf": CLIP_RANGE,
    }


def settings(algorithm: str, flags: SimpleNamespace, envs: Any) -> dict[str, Any]:
    """plainrl's flags under the peer's names."""
    if algorithm == "ppo":
        return ppo_settings(flags)
    replay = {
        "learning_rate": flags.learning_rate,
        "batch_size": flags.batch_size,
        "learning_starts": flags.learning_starts,
    }
    if algorithm == "dqn":
        return replay | {
            "buffer_size": flags.buffer_size,
            "train_freq": flags.train_frequency,
            "target_update_interval": flags.target_network_frequency,
            "exploration_fraction": flags.exploration_fraction,
            "exploration_final_eps": flags.end_e,
        }
    if algorithm == "sac":
        return replay | {"ent_coef": "auto_0.2"}
    zeros = np.zeros(envs.action_space.shape)
    return replay | {"action_noise": NormalActionNoise(mean=zeros, sigma=zeros + 0.1)}


def make_model(library: str, algorithm: str, flags: SimpleNamespace, envs: Any) -> Any:
    learner = getattr(importlib.import_module(LIBRARIES[library]), algorithm.upper())
    if isinstance(envs, VecFrameStack):
        policy = "CnnPolicy"
        network = {}
    else:
        policy = "MlpPolicy"
        network = {"net_arch": flags.hidden_sizes}
    return learner(policy, envs, policy_kwargs=network, seed=flags.seed, **settings(algorithm, flags, envs))


def main() -> None:
    library, algorithm, flags_json = sys.argv[1:4]
    widths = {"hidden_sizes": [64, 64] if algorithm == "ppo" else [256, 256]}
    flags = SimpleNamespace(**(DEFAULTS | widths | json.loads(flags_json)))
    envs = make_envs(flags)
    model = make_model(library, algorithm, flags, envs)
    stopwatch = Stopwatch()
    if flags.turns:
        stopwatch.turns = importlib.import_module("turns").Turns()
    model.learn(flags.total_timesteps, stopwatch)
    result = {"global_step": model.num_timesteps, "sps": stopwatch.steps_per_second()}
    if flags.eval_episodes:
        returns, _ = evaluate_policy(model, envs, flags.eval_episodes, return_episode_rewards=True)
        result["eval_returns"] = list(map(float, returns))
        episodes = model.ep_info_buffer
        result["train_return"] = float(np.mean([episode["r"] for episode in episodes])) if episodes else None
    print(json.dumps(result))


if __name__ == "__main__":
    main()
