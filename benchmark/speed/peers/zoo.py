# /// script
# requires-python = ">=3.11,<3.14"
# dependencies = [
#     "box2d==2.3.10",
#     "gymnasium[classic-control,mujoco]==1.4.0",
#     "sbx-rl==0.28.0",
#     "stable-baselines3==2.9.2",
# ]
# ///
"""Train Stable-Baselines3 or SBX with settings of the RL Zoo's kind, and announce its evaluations, for to_score.py.

uv run --script benchmark/speed/peers/zoo.py sb3 '{"env_id": "CartPole-v1", ...}' '{"algorithm": "PPO", ...}'
"""

import importlib
import json
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

LIBRARIES = {"sb3": "stable_baselines3", "sbx": "sbx"}
RELUS = {"sb3": ("torch.nn", "ReLU"), "sbx": ("flax.linen", "relu")}


def make_envs(env_id: str, count: int, seed: int) -> Any:
    """With the default render mode, LunarLander would simulate its exhaust, which makes a step several times slower."""
    return make_vec_env(env_id, count, seed, env_kwargs={"render_mode": None})


class Evaluations(BaseCallback):
    """Between an update and the next rollout, as ours are, and at the end."""

    def __init__(self, flags: SimpleNamespace) -> None:
        super().__init__()
        self.flags = flags
        self.count = 0

    def play(self) -> list[float]:
        envs = make_envs(self.flags.env_id, self.flags.eval_episodes, self.flags.seed + 1000)  # An episode each.
        if normalizer := self.model.get_vec_normalize_env():
            envs = VecNormalize(envs, training=False, norm_reward=False)
            envs.obs_rms = normalizer.obs_rms
        returns, _ = evaluate_policy(self.model, envs, self.flags.eval_episodes, return_episode_rewards=True)
        return list(map(float, returns))

    def evaluate(self) -> None:
        importlib.import_module("scores").announce(self.model.num_timesteps, self.play)

    def _on_rollout_start(self) -> None:
        due = self.model.num_timesteps // self.flags.eval_frequency
        if due > self.count:
            self.count = due
            self.evaluate()

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self.evaluate()


def train(library: str, flags: SimpleNamespace, settings: dict[str, Any]) -> None:
    learner = getattr(importlib.import_module(LIBRARIES[library]), settings.pop("algorithm"))
    budget = settings.pop("n_timesteps")
    envs = make_envs(flags.env_id, settings.pop("n_envs", 1), flags.seed)
    if settings.pop("normalize", False):
        envs = VecNormalize(envs, gamma=settings.get("gamma", 0.99))
    if deviation := settings.pop("noise_std", 0):
        zeros = np.zeros(envs.action_space.shape or ())
        settings["action_noise"] = NormalActionNoise(zeros, zeros + deviation)
    network = settings.get("policy_kwargs", {})
    if network.get("activation_fn") == "relu":
        module, name = RELUS[library]
        network["activation_fn"] = getattr(importlib.import_module(module), name)
    learner("MlpPolicy", envs, seed=flags.seed, **settings).learn(budget, Evaluations(flags))


if __name__ == "__main__" and sys.argv[1:]:
    train(sys.argv[1], SimpleNamespace(**json.loads(sys.argv[2])), json.loads(sys.argv[3]))
