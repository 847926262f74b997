# /// script
# requires-python = ">=3.11,<3.15"
# dependencies = [
#     "filelock==4.7.0",
#     "gymnasium[classic-control]==1.4.0",
#     "imageio[ffmpeg]==2.39.0",
#     "numpy==2.4.6; python_version < '3.12'",
#     "numpy==2.5.5; python_version >= '3.12'",
#     "tensorboard==2.22.0",
#     "torch==2.16.0",
#     "tqdm==4.70.2",
#     "tyro==1.0.17",
# ]
# ///
"""Proximal Policy Optimization (PPO) in torch, for discrete and continuous actions.

Collect a rollout with the current policy, estimate each action's advantage A, then take several
epochs of minibatch steps up a surrogate that stops paying once the policy has moved far enough:

    ratio = pi(a | s) / pi_old(a | s)
    maximise  mean(min(ratio * A, clip(ratio, 1 - clip_coef, 1 + clip_coef) * A))

Paper: Schulman et al. 2017, https://arxiv.org/abs/1707.06347. Departures from it: observations,
rewards and advantages are normalised, gradients are clipped, and a time limit is not an ending.

    python ppo.py --env-id CartPole-v1
"""

from __future__ import annotations

import collections
import contextlib
import copy
import ctypes
import dataclasses
import functools
import hashlib
import importlib.metadata
import importlib.util
import itertools
import json
import math
import os
import re
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import IO, Any, Literal, NamedTuple

import filelock
import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import torch
import tyro
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from tqdm import tqdm

ACTION_KINDS = ("discrete", "bounded", "unbounded")


@dataclasses.dataclass(frozen=True)
class Args:
    env_id: str = "CartPole-v1"  # A registered id, or module:Id-v0 for an env of your own
    total_timesteps: int = 120_000  # Transitions over all envs. MuJoCo needs 1000000
    num_envs: int = 16  # Envs stepped side by side
    num_steps: int = 64  # Steps of each env in a rollout
    update_epochs: int = 4  # Passes over each rollout
    num_minibatches: int = 4  # Optimiser steps in each pass
    learning_rate: float = 2e-3  # Adam's step size
    anneal_lr: bool = True  # Lower the learning rate linearly to 0 over the budget
    gamma: float = 0.99  # Discount factor
    gae_lambda: float = 0.95  # 0 gives one-step advantages, 1 Monte Carlo ones
    clip_coef: float = 0.2  # How far the ratio may move from 1 and still pay
    clip_vloss: bool = False  # Clip the value's change by --clip-coef too
    ent_coef: float = 0.0  # Weight of the entropy bonus
    vf_coef: float = 0.5  # Weight of the value loss
    max_grad_norm: float = 0.5  # Longer gradients are scaled down to this
    target_kl: float | None = None  # End an update after an epoch whose mean KL is above this
    norm_adv: bool = True  # Standardise the advantages of each minibatch
    norm_obs: bool = True  # Standardise observations by their running mean and deviation
    norm_reward: bool = True  # Divide rewards by the running deviation of the discounted return
    hidden_sizes: tuple[int, ...] = (64, 64)  # Layer widths of the actor and of the critic
    checkpoint_frequency: int = 500_000  # Transitions between checkpoints; 0 for the last one only

    seed: int = 1  # Every random stream derives from this
    env_backend: Literal["gymnasium", "gymnasium-async", "envpool"] = "gymnasium"  # What steps the envs
    env_kwargs: str = "{}"  # JSON passed to the env, such as '{"max_episode_steps": 200}'
    exp_name: str = Path(__file__).stem  # Part of the default folder's name
    run_dir: str | None = None  # The run's folder (default: a new one in runs/). A run in it goes on
    save_model: bool = True  # Write checkpoints
    eval_episodes: int = 10  # Episodes in an evaluation; 0 for none
    eval_frequency: int = 0  # Transitions between evaluations; 0 for the last one only
    eval_max_steps: int = 30_000  # An evaluation episode is cut off here
    capture_video: bool = False  # Film the last evaluation into the run's videos/
    log_info: tuple[str, ...] = ()  # Keys of the step info to log for each episode
    track: bool = False  # Log to Weights & Biases too
    wandb_project_name: str = "plainrl"  # The W&B project
    wandb_entity: str | None = None  # The W&B user or team

    cuda: bool = True  # Use a GPU if there is one
    torch_deterministic: bool = True  # Keep cuDNN to its repeatable routines
    torch_threads: int = 1  # CPU threads. More than 1 pays only for wide networks
    compile: bool = False  # Compile the update, with CUDA graphs on a GPU

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="num_steps update_epochs num_minibatches clip_coef max_grad_norm hidden_sizes",
            fractions="gamma gae_lambda",
        )
        require(
            self.num_envs * self.num_steps >= 2 * self.num_minibatches,
            "A minibatch needs 2 transitions or more: lower --num-minibatches or raise --num-steps.",
        )


# ---- Maths ----


def generalized_advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """A_t = delta_t + gamma lambda A_{t+1}, where delta_t = r_t + gamma V(s'_t) - V(s_t).

    Only `terminated` stops the bootstrap; either flag cuts the trace. All arrays are (steps, envs).
    """
    deltas = rewards + gamma * next_values * ~terminated - values
    decays = gamma * gae_lambda * ~(terminated | truncated)
    advantages = [torch.zeros_like(deltas[0])]
    for delta, decay in zip(deltas.flip(0), decays.flip(0)):
        advantages.append(delta + decay * advantages[-1])
    return torch.stack(advantages[1:]).flip(0)


def clipped_policy_loss(ratios: Tensor, advantages: Tensor, clip_coef: float) -> Tensor:
    """-min(ratio A, clip(ratio, 1 - clip_coef, 1 + clip_coef) A). All arrays are (batch,)."""
    return -torch.minimum(ratios * advantages, ratios.clip(1 - clip_coef, 1 + clip_coef) * advantages)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip_coef: float | None) -> Tensor:
    """(V - R)^2 / 2, or the same for V kept within clip_coef of V_old if that is larger. All are (batch,)."""
    errors = (values - returns) ** 2
    if clip_coef is not None:
        clipped = old_values + (values - old_values).clip(-clip_coef, clip_coef)
        errors = torch.maximum(errors, (clipped - returns) ** 2)
    return 0.5 * errors


def categorical_scores(logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """log pi(a) and the entropy of pi = softmax(logits). (batch, actions), (batch,) -> (batch,) twice."""
    log_probabilities = logits.log_softmax(-1)
    entropies = -(log_probabilities.exp() * log_probabilities).sum(-1)
    return log_probabilities.gather(-1, actions[:, None])[:, 0], entropies


def gaussian_scores(means: Tensor, log_stds: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """log pi(a) and the entropy of pi = N(mean, std^2). Each is (batch, dimensions) -> (batch,) twice."""
    log_normalizers = log_stds + 0.5 * math.log(2 * math.pi)
    log_densities = -0.5 * ((actions - means) / log_stds.exp()) ** 2 - log_normalizers
    return log_densities.sum(-1), (log_normalizers + 0.5).sum(-1)


# ---- Networks ----


def tanh_network(sizes: Sequence[int], output_gain: float) -> nn.Sequential:
    """Orthogonal weights and zero biases. A small output gain starts the policy close to uniform."""
    gains = [math.sqrt(2)] * (len(sizes) - 2) + [output_gain]
    layers: list[nn.Module] = []
    for (inputs, outputs), gain in zip(itertools.pairwise(sizes), gains):
        linear = nn.Linear(inputs, outputs)
        nn.init.orthogonal_(linear.weight, gain)
        nn.init.zeros_(linear.bias)
        layers += [linear, nn.Tanh()]
    return nn.Sequential(*layers[:-1])


class ActorCritic(nn.Module):
    def __init__(self, hidden_sizes: Sequence[int], spaces: Spaces) -> None:
        super().__init__()
        self.actor = tanh_network([spaces.observation_size, *hidden_sizes, spaces.action_size], 0.01)
        self.critic = tanh_network([spaces.observation_size, *hidden_sizes, 1], 1.0)
        self.log_std = nn.Parameter(torch.zeros(spaces.action_size))  # Unused for discrete actions.

    def policy(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """Logits or means (batch, actions), and the Gaussian's log deviations (actions,)."""
        return self.actor(observations), self.log_std

    def value(self, observations: Tensor) -> Tensor:
        return self.critic(observations)[..., 0]


# ---- Agent ----


def set_up_torch(args: Args) -> torch.device:
    torch.manual_seed(derive_seeds(args.seed, "weights")[0])
    torch.set_num_threads(args.torch_threads)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


def to_device(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """All the arrays in one transfer. It is from pinned memory, so the host doesn't wait for the device."""
    tensors = [torch.from_numpy(array) for array in arrays]
    if device == torch.device("cpu"):
        return tensors
    sizes = [math.ceil(array.nbytes / 16) * 16 for array in arrays]  # Compiled kernels expect this alignment.

    def parts(packed: Tensor) -> list[Tensor]:
        return [
            part[: like.nbytes].view(like.dtype).view(like.shape) for part, like in zip(packed.split(sizes), tensors)
        ]

    staging = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=device.type == "cuda")
    for part, tensor in zip(parts(staging), tensors):
        part.copy_(tensor)
    return parts(staging.to(device, non_blocking=True))


def make_adam(network: nn.Module, learning_rate: float, epsilon: float = 1e-8) -> torch.optim.Adam:
    weights = list(network.parameters())
    optimizer = torch.optim.Adam(weights, eps=epsilon, fused=True, capturable=weights[0].is_cuda)
    # As a tensor, the rate can follow a schedule without a compiled step being compiled again.
    optimizer.param_groups[0]["lr"] = torch.tensor(float(learning_rate), device=weights[0].device)
    return optimizer


def clear_gradients(optimizer: torch.optim.Optimizer) -> None:
    """As optimizer.zero_grad, whose profiling hooks take a twentieth of a small network's update."""
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad = None


def clip_gradients(optimizer: torch.optim.Optimizer, max_norm: float) -> None:
    """As nn.utils.clip_grad_norm_, in a third of the time for a small network."""
    gradients = [weight.grad for weight in optimizer.param_groups[0]["params"] if weight.grad is not None]
    norm = torch.linalg.vector_norm(torch.cat([gradient.flatten() for gradient in gradients]))
    torch._foreach_mul_(gradients, max_norm / norm.clip(min=max_norm))


def compile_step(function: Callable[..., dict[str, Tensor]]) -> Callable[..., dict[str, Tensor]]:
    compiled = torch.compile(function, mode="reduce-overhead")

    def step(*inputs: Any) -> dict[str, Tensor]:
        torch.compiler.cudagraph_mark_step_begin()
        # The next replay of a CUDA graph writes over its outputs.
        return {tag: value.clone() for tag, value in compiled(*inputs).items()}

    return step


def export_learner(agent: Agent) -> dict[str, Any]:
    """The state of every module and optimiser that is an attribute of the agent, as NumPy arrays."""
    saved: dict[str, Any] = {}
    for name, part in vars(agent).items():
        if isinstance(part, nn.Module):
            saved[name] = {key: tensor.numpy(force=True) for key, tensor in part.state_dict().items()}
        elif isinstance(part, torch.optim.Optimizer):
            saved[name] = {
                index: {key: tensor.numpy(force=True) for key, tensor in moments.items()}
                for index, moments in part.state_dict()["state"].items()
            }
    return saved


def import_learner(agent: Agent, saved: dict[str, Any]) -> None:
    for name, part in vars(agent).items():
        if isinstance(part, nn.Module):
            part.load_state_dict({key: torch.tensor(array) for key, array in saved[name].items()})
        elif isinstance(part, torch.optim.Optimizer):
            state = {
                int(index): {key: torch.tensor(array) for key, array in moments.items()}
                for index, moments in saved[name].items()
            }
            part.load_state_dict(part.state_dict() | {"state": state})


class Samples(NamedTuple):
    """A rollout as the loss sees it. Each field is (steps * envs, ...)."""

    observations: Tensor
    actions: Tensor
    log_probabilities: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


class Agent:
    def __init__(self, args: Args, spaces: Spaces) -> None:
        self.args, self.discrete, self.updates = args, spaces.action_kind == "discrete", 0
        self.generator = np.random.default_rng(derive_seeds(args.seed, "agent"))
        self.normalizer = Normalizer(args, spaces)
        self.device = set_up_torch(args)
        self.network = ActorCritic(args.hidden_sizes, spaces).to(self.device)
        self.optimizer = make_adam(self.network, args.learning_rate, epsilon=1e-5)
        self.step = compile_step(self.descend) if args.compile else self.descend

    @torch.inference_mode()
    def act(self, observations: np.ndarray, explore: bool = False) -> np.ndarray:
        inputs = torch.from_numpy(self.normalizer.observations(observations)).to(self.device)
        tensor, log_std = self.network.policy(inputs)
        outputs = tensor.numpy(force=True)
        if self.discrete:  # The argmax of logits plus Gumbel noise is a draw from their softmax.
            return (outputs + (self.generator.gumbel(size=outputs.shape) if explore else 0)).argmax(-1)
        noise = self.generator.standard_normal(outputs.shape, np.float32) if explore else 0
        return outputs + np.exp(log_std.numpy(force=True)) * noise

    def scores(self, observations: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        outputs, log_std = self.network.policy(observations)
        if self.discrete:
            return categorical_scores(outputs, actions)
        return gaussian_scores(outputs, log_std.expand_as(outputs), actions)

    @torch.no_grad()
    def prepare(self, rollout: Transitions) -> Samples:
        """Scoring a whole rollout in one pass leaves only the actor to run while it is collected."""
        args = self.args
        values, next_values = map(self.network.value, (rollout.observations, rollout.next_observations))
        advantages = generalized_advantages(
            rollout.rewards, values, next_values, rollout.terminated, rollout.truncated,
            args.gamma, args.gae_lambda,
        )  # fmt: skip
        observations, actions, values, advantages = (
            tensor.flatten(0, 1) for tensor in (rollout.observations, rollout.actions, values, advantages)
        )
        log_probabilities, _ = self.scores(observations, actions)
        return Samples(observations, actions, log_probabilities, values, advantages, values + advantages)

    def loss(self, batch: Samples) -> tuple[Tensor, dict[str, Tensor]]:
        args, advantages = self.args, batch.advantages
        if args.norm_adv:
            advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
        log_probabilities, entropies = self.scores(batch.observations, batch.actions)
        log_ratios = log_probabilities - batch.log_probabilities
        ratios, values = log_ratios.exp(), self.network.value(batch.observations)
        value_clip = args.clip_coef if args.clip_vloss else None
        policy_loss = clipped_policy_loss(ratios, advantages, args.clip_coef)
        value_loss = clipped_value_loss(values, batch.values, batch.returns, value_clip)
        loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropies
        return loss.mean(), {  # Each entry is (batch,), and its mean over the update is logged.
            "losses/loss": loss,
            "losses/policy_loss": policy_loss,
            "losses/value_loss": value_loss,
            "losses/entropy": entropies,
            "losses/old_approx_kl": -log_ratios,
            "losses/approx_kl": ratios - 1 - log_ratios,
            "losses/clipfrac": abs(ratios - 1) > args.clip_coef,
        }

    def descend(self, batch: Samples) -> dict[str, Tensor]:
        loss, metrics = self.loss(batch)
        clear_gradients(self.optimizer)
        loss.backward()
        clip_gradients(self.optimizer, self.args.max_grad_norm)
        self.optimizer.step()
        return {tag: values.detach() for tag, values in metrics.items()}

    def epoch(self, samples: Samples, minibatches: np.ndarray, learning_rate: float) -> dict[str, Tensor]:
        """One optimiser step for each row of indices in `minibatches`."""
        self.optimizer.param_groups[0]["lr"].fill_(learning_rate)
        (indices,) = to_device([minibatches], self.device)
        shuffled = (field.index_select(0, indices.flatten()).chunk(len(indices)) for field in samples)
        history = [self.step(Samples(*batch)) for batch in zip(*shuffled)]
        return {tag: torch.cat([step[tag] for step in history]).float().mean() for tag in history[0]}

    def update(self, rollout: Transitions, learning_rate: float) -> dict[str, Any]:
        """Learn from a rollout whose fields are (steps, envs, ...)."""
        args, rollout = self.args, self.normalizer.rollout(rollout)
        samples = self.prepare(Transitions(*to_device(rollout, self.device)))
        shape = args.num_minibatches, len(samples.values) // args.num_minibatches
        epochs = []
        for _ in range(args.update_epochs):
            minibatches = self.generator.choice(len(samples.values), shape, replace=False)
            epochs.append(self.epoch(samples, minibatches, learning_rate))
            self.updates += args.num_minibatches
            if args.target_kl is not None and float(epochs[-1]["losses/approx_kl"]) > args.target_kl:
                break
        metrics = {tag: sum(epoch[tag] for epoch in epochs) / len(epochs) for tag in epochs[0]}
        unexplained = samples.advantages.var(correction=0) / (samples.returns.var(correction=0) + 1e-8)
        return metrics | {"losses/explained_variance": 1 - unexplained}

    def state(self) -> dict[str, Any]:
        return {
            "learner": export_learner(self),
            "updates": self.updates,
            "generator": self.generator.bit_generator.state,
            "normalizer": self.normalizer.state(),
        }

    def load(self, state: dict[str, Any]) -> None:
        import_learner(self, state["learner"])
        self.updates, self.generator.bit_generator.state = state["updates"], state["generator"]
        self.normalizer.load(state["normalizer"])


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, or go on with the run in `args.run_dir`. Returns result.json's entries and `run_dir`."""
    with Run(args) as run:
        if run.finished:
            return run.result()
        global_step = run.first_step
        envs = run.enter_context(Envs(args, args.num_envs, f"training from {global_step}"))
        agent = Agent(args, envs.spaces)
        logger = run.start(agent)

        while global_step < args.total_timesteps:
            previous_step, rollout = global_step, []
            for _ in range(args.num_steps):
                transitions, episodes = envs.step(agent.act(envs.observations, explore=True))
                rollout.append(transitions)
                global_step += args.num_envs
                for env_index, episode in episodes.items():
                    logger.log_episode(episode, global_step - args.num_envs + env_index)

            remaining = 1 - previous_step / args.total_timesteps
            learning_rate = args.learning_rate * (remaining if args.anneal_lr else 1)
            metrics = agent.update(Transitions(*map(np.array, zip(*rollout))), learning_rate)
            logger.log_metrics(metrics | {"charts/learning_rate": learning_rate}, global_step)

            if times_due(args.eval_frequency, previous_step, global_step):
                run.evaluate(global_step)
            if times_due(args.checkpoint_frequency, previous_step, global_step):
                run.save(global_step)

        return run.finish(global_step)


# ---- Plumbing: the algorithm ends here. What follows is NumPy only, and shared with the other scripts ----


class Moments:
    """The running mean and variance of a stream of batches (Chan et al. 1979)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count, self.mean, self.variance = 0, np.zeros(shape), np.ones(shape)

    def add(self, batch: np.ndarray) -> None:
        batch = batch.reshape(-1, *np.shape(self.mean)).astype(np.float64)
        self.count += len(batch)
        share, shift = len(batch) / self.count, batch.mean(0) - self.mean
        self.mean = self.mean + share * shift
        self.variance = (1 - share) * (self.variance + share * shift**2) + share * batch.var(0)

    def scale(self, values: np.ndarray) -> np.ndarray:
        return (values / np.sqrt(self.variance + 1e-8)).clip(-10, 10).astype(np.float32)


class Normalizer:
    """--norm-obs and --norm-reward. Only `rollout` moves the statistics, so evaluation leaves them alone."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        self.args, self.discounted_sums = args, np.zeros(args.num_envs)
        self.inputs, self.returns = Moments((spaces.observation_size,)), Moments(())

    def observations(self, raw: np.ndarray) -> np.ndarray:
        return self.inputs.scale(raw - self.inputs.mean) if self.args.norm_obs else raw

    def rollout(self, raw: Transitions) -> Transitions:
        """Scale a rollout's observations just as the policy saw them, and only then count them in."""
        rewards, sums = raw.rewards, []
        if self.args.norm_reward:
            for reward, ended in zip(raw.rewards, raw.terminated | raw.truncated):
                sums.append(self.args.gamma * self.discounted_sums + reward)
                self.discounted_sums = sums[-1] * ~ended
            self.returns.add(np.array(sums))
            rewards = self.returns.scale(rewards)
        observations, next_observations = map(self.observations, (raw.observations, raw.next_observations))
        self.inputs.add(raw.observations)
        return raw._replace(observations=observations, rewards=rewards, next_observations=next_observations)

    def state(self) -> dict[str, Any]:
        return {"inputs": vars(self.inputs), "returns": vars(self.returns)}

    def load(self, state: dict[str, Any]) -> None:
        vars(self.inputs).update(state["inputs"])
        vars(self.returns).update(state["returns"])


class RunError(Exception):
    """A fault whose message says it all, so the command line shows it without a traceback."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise RunError(message)


def all_finite(array: np.ndarray) -> bool:
    return np.count_nonzero(np.isfinite(array)) == array.size  # On a step's few numbers, `.all()` is twice as slow.


@contextlib.contextmanager
def explaining(message: str, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise RunError(f"{message} ({type(error).__name__}: {error!s:.400})") from error


def check_flags(args: Args, positive: str, fractions: str, signed: str = "") -> None:
    """Numbers must be finite, and 0 or more unless they are named under another rule or have a negative default."""
    positives = [*positive.split(), "total_timesteps", "num_envs", "eval_max_steps", "torch_threads"]
    for name, value in vars(args).items():
        for number in value if isinstance(value, tuple | list) else [value]:
            if isinstance(number, int | float):
                fault = f"--{name.replace('_', '-')} is {number}, but must be"
                require(math.isfinite(number), f"{fault} finite.")
                require(number > 0 or name not in positives, f"{fault} above 0.")
                may_be_negative = name in signed.split() or str(getattr(Args, name, "")).startswith("-")
                require(number >= 0 or may_be_negative, f"{fault} 0 or more.")
                require(number <= 1 or name not in fractions.split(), f"{fault} 1 or less.")
    with explaining("""--env-kwargs must be a JSON object, like '{"key": 1}'.""", ValueError, AttributeError):
        limit = json.loads(args.env_kwargs).get("max_episode_steps", 1)
    require(type(limit) is int and limit > 0, f"max_episode_steps is {limit!r}, but must be a whole number above 0.")
    require(args.eval_episodes or not args.capture_video, "--capture-video films an evaluation: raise --eval-episodes.")
    require(args.env_id.count(":") < 2, f"--env-id is {args.env_id}, but must look like Env-v0 or module:Env-v0.")


def derive_seeds(seed: int, stream: str, count: int = 1) -> list[int]:
    """Independent seeds for each named stream. They have 31 bits, which is all that EnvPool takes."""
    return (np.random.SeedSequence(seed, spawn_key=tuple(stream.encode())).generate_state(count) >> 1).tolist()


def times_due(frequency: int, previous_step: int, global_step: int) -> int:
    """The multiples of `frequency` crossed, so that work per transition doesn't depend on --num-envs."""
    return max(0, global_step // frequency - previous_step // frequency) if frequency else 0


class Spaces(NamedTuple):
    observation_size: int
    action_size: int  # Choices of a discrete action, or dimensions of a continuous one.
    action_kind: str  # discrete, bounded or unbounded


class Transitions(NamedTuple):
    observations: Any
    actions: Any  # As the agent gave them: neither clipped nor rescaled.
    rewards: Any
    next_observations: Any  # At an episode's end, its final observation and never the next one's first.
    terminated: Any
    truncated: Any


class SelectInfo(gym.Wrapper):
    """Hands on the --log-info values in a list, because a vector env casts bare ones to the first env's dtype."""

    def __init__(self, env: gym.Env, keys: Sequence[str]) -> None:
        super().__init__(env)
        self.keys = keys

    def step(self, action: Any) -> Any:
        *outcome, info = self.env.step(action)
        return *outcome, {"selected": [info.get(key) for key in self.keys]}


def env_options(args: Args) -> dict[str, Any]:
    return json.loads(args.env_kwargs) | ({"render_mode": "rgb_array"} if args.capture_video else {})


def atari_hint(env_id: str) -> str:
    hint = " For an Atari game, use ppo_atari.py, dqn_atari.py, c51_atari.py or one of their JAX twins."
    return hint if re.search("^ALE/|NoFrameskip|-v5$", env_id) else ""


def make_pool(env_id: str, seeds: list[int], options: dict[str, Any], atari: bool = False) -> Any:
    with explaining("EnvPool needs pip install envpool, libegl1 and libopengl0.", ImportError, OSError):
        if sys.platform == "linux":  # Unless this comes first, EnvPool 1.2.5 aborts when MuJoCo renders.
            ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
        import envpool
    if sys.platform == "linux":  # EnvPool counts the machine's cores, not the job's, and a waiting thread spins.
        options = {"num_threads": min(len(seeds), len(os.sched_getaffinity(0)))} | options
    warnings.filterwarnings("ignore", ".*Box (low|high)'s precision lowered")  # EnvPool's spaces set this off.
    family, *_ = envpool.registration.registry.specs.get(env_id, [None])
    require(family, f"EnvPool has no {env_id}. Check --env-id.{'' if atari else atari_hint(env_id)}")
    cure = atari_hint(env_id) if not atari else " It is no Atari game: use the script without _atari in its name."
    require(atari == (family == "envpool.atari"), f"This script can't play {env_id}.{cure}")
    with explaining(f"Can't make {env_id}: check --env-kwargs.", TypeError, ValueError, RuntimeError):
        return envpool.make_gymnasium(env_id, num_envs=len(seeds), seed=seeds, **options)


def make_envs(args: Args, seeds: list[int]) -> Any:
    options = env_options(args)
    if args.env_backend == "envpool":
        return make_pool(args.env_id, seeds, options)
    if args.capture_video and sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # Needs no display.
    if ":" in args.env_id:
        sys.path.insert(0, str(Path.cwd()))
    mode, settings, wrappers = "sync", {"autoreset_mode": "Disabled"}, []
    if args.env_backend == "gymnasium-async":  # Spawned: a worker forked after JAX has started may deadlock.
        mode, settings["context"], wrappers = "async", "spawn", [functools.partial(SelectInfo, keys=args.log_info)]
    try:
        return gym.make_vec(args.env_id, len(seeds), mode, settings, wrappers, **options)
    except (gym.error.Error, ModuleNotFoundError, TypeError) as error:
        if isinstance(error, TypeError) and not any(f"argument '{key}'" in str(error) for key in options):
            raise  # The env's own bug, not a misspelt option.
        fault = f"Can't make {args.env_id}: check --env-id and --env-kwargs. {error}"
        raise RunError(fault + ("" if args.env_id in gym.registry else atari_hint(args.env_id))) from error


class Envs(contextlib.ExitStack):
    """Any back end as one: flat float32 observations out, actions from 0 or in [-1, 1] in."""

    def __init__(self, args: Args, count: int, stream: str, max_steps: float = math.inf) -> None:
        super().__init__()
        seeds = derive_seeds(args.seed, stream, count)
        self.args, self.pooled, self.vector = args, args.env_backend == "envpool", make_envs(args, seeds)
        self.callback(self.vector.close)
        # Some of EnvPool's envs ignore max_episode_steps, so steps are counted here too.
        self.max_steps = min(max_steps, json.loads(args.env_kwargs).get("max_episode_steps", math.inf))
        self.observation_space, space = self.vector.single_observation_space, self.vector.single_action_space
        self.batched_space = gym.vector.utils.batch_space(self.observation_space)
        self.action_space, kind, size = space, "other", 0
        if isinstance(space, gym.spaces.Discrete):
            kind, size = "discrete", int(space.n)
        elif isinstance(space, gym.spaces.Box) and space.dtype.kind == "f":
            kind, size = "bounded" if space.is_bounded() else "unbounded", space.low.size
            bounded = space.bounded_below & space.bounded_above
            low, high = np.where(bounded, space.low, -1), np.where(bounded, space.high, 1)
            self.action_center, self.action_scale = high / 2 + low / 2, high / 2 - low / 2
        cures = {"discrete": "Use dqn.py or ppo.py", "bounded": "Use sac.py or ppo.py", "unbounded": "Use ppo.py"}
        cure = cures.get(kind, "Wrap the env to make them Discrete or a Box of floats")
        require(kind in ACTION_KINDS, f"This script can't take {args.env_id}'s actions, {space}. {cure}.")
        require(self.observation_space.is_np_flattenable, f"Can't flatten {self.observation_space}. Wrap the env.")
        filmable = self.pooled or "rgb_array" in self.vector.metadata.get("render_modes", [])
        require(filmable or not args.capture_video, f"--capture-video needs rgb_array, which {args.env_id} lacks.")
        self.spaces = Spaces(gym.spaces.flatdim(self.observation_space), size, kind)
        self.observations = self.flatten(self.vector.reset(seed=None if self.pooled else seeds)[0])
        self.tally = Tally(count, args.log_info)

    def flatten(self, batch: Any) -> np.ndarray:
        space = self.observation_space
        if not isinstance(space, gym.spaces.Box):
            rows = batch if isinstance(batch, list) else gym.vector.utils.iterate(self.batched_space, batch)
            batch = [gym.spaces.flatten(space, row) for row in rows]
        observations = np.array(batch, np.float32).reshape(len(batch), -1)
        require(all_finite(observations), "The env gave an observation that is not finite.")
        return observations

    def advance(self, actions: np.ndarray) -> tuple[Any, ...]:
        """One step of the back end, with no reset. Each entry of the info holds a value for each env."""
        space, keys = self.action_space, self.args.log_info
        if self.spaces.action_kind == "discrete":
            actions = (actions + space.start).astype(space.dtype)
        else:
            require(all_finite(actions), "An action is not finite. Try a lower learning rate.")
            actions = self.action_center + self.action_scale * actions.reshape(-1, *space.shape)
            actions = actions.clip(space.low, space.high).astype(space.dtype)
        if self.args.env_backend == "gymnasium":  # The vector env's own `step` would cost a tenth of PPO's time.
            batch, *outcome, infos = zip(*(env.step(action) for env, action in zip(self.vector.envs, actions)))
            rewards, terminated, truncated = map(np.array, outcome, (float, bool, bool))
            info = {key: [own.get(key) for own in infos] for key in keys}
            return list(batch), rewards.ravel(), terminated.ravel(), truncated.ravel(), info
        *outcome, info = self.vector.step(actions)
        return *outcome, info if self.pooled else dict(zip(keys, zip(*info["selected"])))

    def step(self, actions: np.ndarray) -> tuple[Transitions, dict[int, dict[str, float]]]:
        """Step every env, then reset those that ended. Also gives their episodes' scalars, by env index."""
        batch, rewards, terminated, truncated, info = self.advance(actions)
        require(all_finite(rewards), "The env gave a reward that is not finite.")
        self.tally.add(rewards, info)
        if self.max_steps < math.inf:
            truncated = truncated | (self.tally.lengths >= self.max_steps)
        before, after, ended = self.observations, self.flatten(batch), terminated | truncated
        self.observations, indices = after.copy(), ended.nonzero()[0]
        if len(indices) and self.pooled:
            self.observations[ended] = self.flatten(self.vector.reset(indices.astype(np.int32))[0])
        elif len(indices) and self.args.env_backend == "gymnasium":
            self.observations[ended] = self.flatten([self.vector.envs[index].reset()[0] for index in indices])
        elif len(indices):
            self.observations[ended] = self.flatten(self.vector.reset(options={"reset_mask": ended})[0])[ended]
        transitions = Transitions(before, actions, rewards.astype(np.float32), after, terminated, truncated)
        return transitions, {index: self.tally.close(index) for index in indices.tolist()}


class Tally:
    """The raw return, the length and the --log-info values of each env's episode so far."""

    def __init__(self, count: int, keys: Sequence[str]) -> None:
        self.returns, self.lengths, self.keys = np.zeros(count), np.zeros(count, int), keys
        self.values: dict[tuple[int, str], list[float]] = collections.defaultdict(list)

    def add(self, rewards: np.ndarray, info: dict[str, Any]) -> None:
        self.returns += rewards
        self.lengths += 1
        for key in self.keys:
            with explaining(f"--log-info {key} must be a number or a boolean.", TypeError, ValueError):
                for index, value in enumerate(info.get(key, [])):
                    self.values[index, key] += [] if value is None else [float(value)]

    def close(self, index: int) -> dict[str, float]:
        scalars = {
            "charts/episodic_return": self.returns.item(index),
            "charts/episodic_length": self.lengths.item(index),
        }
        self.returns[index] = self.lengths[index] = 0
        for key in self.keys:
            if values := self.values.pop((index, key), None):
                scalars |= {f"info/{key}": fmean(values), f"info_last/{key}": values[-1]}
            else:
                warnings.warn(f"--log-info {key}: an episode ended without this key in any step.", stacklevel=1)
        return scalars


def evaluate(args: Args, agent: Agent, videos: Path | None = None) -> list[float]:
    """The returns of whole episodes, played one after another so that short ones aren't favoured."""
    player, returns = copy.copy(agent), []
    player.generator = np.random.default_rng(derive_seeds(args.seed, "player"))  # Spares the training stream.
    with Envs(args, 1, "evaluation", args.eval_max_steps) as envs:
        for _ in range(args.eval_episodes):
            episodes: dict[int, dict[str, float]] = {}
            if videos:
                videos.mkdir(exist_ok=True)
                path, rate = videos / f"{time.time_ns()}.mp4", envs.vector.metadata.get("render_fps", 30)
                video = envs.enter_context(imageio.get_writer(path, fps=rate, macro_block_size=2))
            while not episodes:
                if videos:
                    video.append_data(envs.vector.render()[0])
                _, episodes = envs.step(player.act(envs.observations))
            if videos:
                video.close()
            returns.append(episodes[0]["charts/episodic_return"])
    return returns


class Logger(contextlib.ExitStack):
    """TensorBoard, W&B and the progress bar."""

    def __init__(self, args: Args, folder: Path, run_id: str, first_step: int, returns: list[float]) -> None:
        super().__init__()
        self.returns = collections.deque(returns, maxlen=100)
        self.wandb: Any = None
        self.sps: float | None = None
        self.clock_step, self.clock_time = 0, 0.0
        if args.track:
            import wandb

            place = args.wandb_entity, args.wandb_project_name, folder, run_id, folder.name
            self.wandb = self.enter_context(wandb.init(*place, config=vars(args), resume="allow"))
            self.wandb.define_metric("*", step_metric="global_step")
        self.file = self.enter_context((folder / f"events.out.tfevents.{time.time_ns()}").open("wb"))
        self.write(file_version="brain.Event:2")
        # An indented block is shown as it is, whatever Markdown a user's text holds.
        flags = json.dumps(vars(args), indent=4, default=os.fspath).strip("{}")
        self.write(step=first_step, summary=text_pb("hyperparameters", flags))
        pace: Any = {"mininterval": 0.2 if sys.stderr.isatty() else 30, "miniters": 0}
        self.bar = self.enter_context(tqdm(total=args.total_timesteps, initial=first_step, unit="step", **pace))

    def write(self, **fields: Any) -> None:
        RecordWriter(self.file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    def log(self, scalars: dict[str, float], step: int) -> None:
        self.write(step=step, summary={"value": [{"tag": tag, "simple_value": scalars[tag]} for tag in scalars]})
        if self.wandb:
            self.wandb.log(scalars | {"global_step": step})

    def log_episode(self, scalars: dict[str, float], step: int) -> None:
        self.returns.append(scalars["charts/episodic_return"])
        self.log(scalars, step)

    def log_metrics(self, metrics: dict[str, Any], step: int) -> None:
        scalars = {tag: float(value) for tag, value in metrics.items()}
        for tag, value in scalars.items():
            require(math.isfinite(value), f"{tag} is not finite at step {step}. Try a lower learning rate.")
        if self.clock_step:
            self.sps = scalars["charts/SPS"] = (step - self.clock_step) / (time.perf_counter() - self.clock_time)
        elif any(tag.startswith("losses/") for tag in scalars):  # Start-up and compilation are over.
            self.clock_step, self.clock_time = step, time.perf_counter()
        if self.returns:
            scalars["charts/avg_episodic_return"] = fmean(self.returns)
            self.bar.set_postfix_str(f"return={fmean(self.returns):.1f}", refresh=False)
        self.log(scalars, step)
        self.file.flush()
        self.bar.update(min(step, self.bar.total or step) - self.bar.n)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, then rename: a kill at any moment leaves the old file or the new one."""
    with path.with_suffix(".partial").open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".partial").replace(path)


def save_checkpoint(folder: Path, states: dict[str, Any]) -> None:
    """Each state is stored as JSON, in which an array is the name of an entry of its own."""
    entries: dict[str, Any] = {"format": 1}

    def store(array: Any) -> dict[str, str]:
        entries[key := f"array_{len(entries)}"] = array = np.asarray(array)
        if array.dtype.kind == "f":  # Checking Atari's frames would take as much memory again as they do.
            require(all_finite(array), "A weight is not finite. Try a lower learning rate.")
        return {"$array": key}

    texts = {name: json.dumps(state, default=store) for name, state in states.items()}
    with replacing(folder / "checkpoint.npz") as file:
        np.savez(file, allow_pickle=False, **entries, **texts)


def load_checkpoint(folder: Path, **parts: Any) -> dict[str, Any]:
    """Load each part's state into it, and return the run's progress."""
    path = folder / "checkpoint.npz"
    require(path.exists(), f"{folder} has no checkpoint. Train in a new --run-dir, with --save-model.")
    fault = f"{path} is damaged or another script's. Restore a backup, or start afresh in a new --run-dir."
    with explaining(fault, Exception), path.open("rb") as stream, np.load(stream) as file:
        require(file["format"] == 1, f"format {file['format']} needs a newer script")
        decoder = json.JSONDecoder(object_hook=lambda node: file[node["$array"]] if "$array" in node else node)
        for name, part in parts.items():
            part.load(decoder.decode(file[name].item()))
        return decoder.decode(file["progress"].item())


def read_config(folder: Path) -> tuple[Args, str]:
    """A run's flags and its id. A flag that is newer than the run takes its default."""
    with explaining(f"{folder} holds no run of this script. Check the path and the script.", Exception):
        config = json.loads((folder / "config.json").read_bytes())
        flags: Any = {name: tuple(value) if type(value) is list else value for name, value in config["args"].items()}
        paths = [name for name, hint in Args.__annotations__.items() if hint.startswith("Path") and flags.get(name)]
        return Args(**flags | {name: Path(flags[name]) for name in paths}), config["id"]


class Run(contextlib.ExitStack):
    """A run's folder. Nothing is written before `start`, so a refused run leaves nothing behind."""

    # What may change when a run goes on: the budget, and the flags for device, logging and evaluation.
    FREE_FLAGS = (
        "total_timesteps|run_dir|cuda|compile|torch_.+|log_info|log_frequency|track|wandb_.+|checkpoint_frequency"
        "|eval_e|eval_episodes|eval_frequency|eval_max_steps|capture_video"
    )

    def __init__(self, args: Args) -> None:
        super().__init__()
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 1000}")
        self.args, self.folder, self.id = args, Path(args.run_dir or f"runs/{name}"), uuid.uuid4().hex
        self.found = {path.name.split(".out.")[0] for path in self.folder.glob("*")}
        if self.found & {"config.json", "events", "checkpoint.npz", "result.json"}:
            saved, self.id = read_config(self.folder)
            for flag, value in vars(saved).items():
                fault = f"{self.folder} has --{flag.replace('_', '-')} {value}. Keep that, or use a new --run-dir."
                require(re.fullmatch(self.FREE_FLAGS, flag) or np.array_equal(value, getattr(args, flag)), fault)
        self.finished = "result.json" in self.found and self.result()["global_step"] >= args.total_timesteps
        self.progress: dict[str, Any] = {"global_step": 0, "returns": [], "event_sizes": {}}
        if self.found & {"checkpoint.npz", "result.json"} and not self.finished:
            self.progress = load_checkpoint(self.folder)
        self.first_step: int = self.progress["global_step"]

    def start(self, agent: Agent, **parts: Any) -> Logger:
        """Restore the agent and any other parts that have `state` and `load`, and open the logs."""
        args, self.agent, self.parts = self.args, agent, {"agent": agent, **parts}
        require(not args.track or importlib.util.find_spec("wandb"), "--track needs: pip install wandb")
        if self.first_step:
            load_checkpoint(self.folder, **self.parts)
        with explaining(f"Can't write to {self.folder}, or another run is using it.", OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            self.enter_context(filelock.FileLock(self.folder / ".lock", blocking=False))
        for path in self.folder.glob("events.out.*") if "result.json" not in self.found else []:
            # The steps after the checkpoint will be taken and logged again.
            os.truncate(path, size) if (size := self.progress["event_sizes"].get(path.name)) else path.unlink()
        libraries = {"numpy", "gymnasium", "torch", "jax", "flax", "optax", "envpool", "mujoco"} & {*sys.modules}
        versions = {name: importlib.metadata.version(name) for name in libraries} | {"python": sys.version.split()[0]}
        script_hash = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
        setting = {"args": vars(args), "env_options": env_options(args), "versions": versions}
        self.write_json("config.json", **setting, script_hash=script_hash, id=self.id)
        self.logger = self.enter_context(Logger(args, self.folder, self.id, self.first_step, self.progress["returns"]))
        if "result.json" in self.found:  # A larger budget. Saving keeps the last evaluation's point on its curve.
            self.save(self.first_step)
            (self.folder / "result.json").unlink()
        return self.logger

    def write_json(self, name: str, **content: Any) -> None:
        with replacing(self.folder / name) as file:
            file.write(json.dumps(content, indent=2, default=os.fspath).encode())

    def save(self, global_step: int) -> None:
        self.logger.file.flush()
        if self.args.save_model:
            sizes = {path.name: path.stat().st_size for path in self.folder.glob("events.out.*")}
            progress = {"global_step": global_step, "returns": list(self.logger.returns), "event_sizes": sizes}
            states = {name: part.state() for name, part in self.parts.items()}
            save_checkpoint(self.folder, states | {"progress": progress})

    def evaluate(self, global_step: int, last: bool = False) -> list[float]:
        if not self.args.eval_episodes or (global_step >= self.args.total_timesteps and not last):
            return []
        started = time.perf_counter()
        returns = evaluate(self.args, self.agent, self.folder / "videos" if last and self.args.capture_video else None)
        self.logger.log({"eval/episodic_return": fmean(returns)}, global_step)
        self.logger.clock_time += time.perf_counter() - started  # charts/SPS is the speed of training alone.
        return returns

    def finish(self, global_step: int) -> dict[str, Any]:
        self.save(global_step)
        result = {"global_step": global_step, "updates": self.agent.updates, "sps": self.logger.sps}
        train_return = fmean(self.logger.returns) if self.logger.returns else None
        eval_returns = self.evaluate(global_step, last=True)
        self.logger.close()
        self.write_json("result.json", **result, train_return=train_return, eval_returns=eval_returns)
        return self.result()

    def result(self) -> dict[str, Any]:
        with explaining(f"{self.folder / 'result.json'} is damaged. Delete it to have it written again.", ValueError):
            return json.loads((self.folder / "result.json").read_bytes()) | {"run_dir": str(self.folder)}


def load_agent(folder: str | Path, args: Args | None = None) -> Agent:
    """The agent that a run saved. `agent.act(observations)` plays it."""
    args = args or read_config(Path(folder))[0]
    with Envs(args, 1, "evaluation") as envs:
        agent = Agent(args, envs.spaces)
    load_checkpoint(Path(folder), agent=agent)
    return agent


@dataclasses.dataclass(frozen=True)
class Command:
    training: tyro.conf.OmitArgPrefixes[Args]
    resume: Path | None = None  # Go on with the run in this folder, with its saved flags filled in
    evaluate: Path | None = None  # Play the agent saved in this folder, and train nothing


def main(argv: Sequence[str] | None = None) -> None:
    try:
        command = tyro.cli(Command, args=argv, description=__doc__)
        places = [place for place in (command.resume, command.evaluate, command.training.run_dir) if place]
        require(len(places) < 2, "Give only one of --run-dir, --resume and --evaluate.")
        args = command.training
        if folder := command.resume or command.evaluate:
            saved = dataclasses.replace(read_config(folder)[0], run_dir=str(folder))
            if command.evaluate:
                saved = dataclasses.replace(saved, capture_video=False, eval_episodes=saved.eval_episodes or 10)
            args = tyro.cli(Command, args=argv, default=Command(saved)).training
        if folder := command.evaluate:
            returns = evaluate(args, load_agent(folder, args), folder / "videos" if args.capture_video else None)
        else:
            result = train(args)
            returns, folder = result["eval_returns"], result["run_dir"]
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. --resume with the run's folder goes on from its last checkpoint.")
    print(f"eval_return={fmean(returns) if returns else math.nan} run_dir={folder}")


if __name__ == "__main__":
    main()
