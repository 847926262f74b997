"""Proximal Policy Optimization (PPO) in torch, for Atari games on EnvPool.

Collect a rollout with the current policy, estimate each action's advantage A, then take several
epochs of minibatch steps up a surrogate that stops paying once the policy has moved far enough:

    ratio = pi(a | s) / pi_old(a | s)
    maximise  mean(min(ratio * A, clip(ratio, 1 - clip_coef, 1 + clip_coef) * A))

The agent learns from clipped rewards, and a lost life is an ending. Logs give the whole game's raw score.

Paper: Schulman et al. 2017, https://arxiv.org/abs/1707.06347. Departures from it: advantages are
normalised, values and gradients are clipped, the clip range stays fixed, and a time limit is not an ending.

    python ppo_atari.py --env-id Breakout-v5
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn


@dataclasses.dataclass(frozen=True)
class Args:
    env_id: str = "Breakout-v5"  # Game-v5 or GameNoFrameskip-v4; ALE/Game-v5 for sticky actions
    total_timesteps: Positive[int] = 10_000_000  # Transitions over all envs, each of 4 frames
    num_envs: Positive[int] = 8  # Envs stepped side by side
    num_steps: Positive[int] = 128  # Steps of each env in a rollout
    update_epochs: Positive[int] = 4  # Passes over each rollout
    num_minibatches: Positive[int] = 4  # Optimiser steps in each pass
    learning_rate: float = 2.5e-4  # Adam's step size
    anneal_lr: bool = True  # Lower the learning rate linearly to 0 over the budget
    gamma: ZeroToOne = 0.99  # Discount factor
    gae_lambda: ZeroToOne = 0.95  # 0 gives one-step advantages, 1 Monte Carlo ones
    clip_coef: Positive[float] = 0.1  # How far the ratio may move from 1 and still pay
    clip_vloss: bool = True  # Clip the value's change by --clip-coef too
    ent_coef: float = 0.01  # Weight of the entropy bonus
    vf_coef: float = 0.5  # Weight of the value loss
    max_grad_norm: Positive[float] = 0.5  # Longer gradients are scaled down to this
    target_kl: float | None = None  # End an update after an epoch whose mean KL is above this
    norm_adv: bool = True  # Standardise the advantages of each minibatch
    hidden_sizes: Positive[tuple[int, ...]] = (512,)  # Widths of the layers after the convolutions
    checkpoint_frequency: int = 50_000  # Transitions between checkpoints; 0 for the last one only

    # ---- Run flags: the plumbing reads these ----
    seed: int = 1  # Every random stream derives from this
    env_backend: Literal["envpool"] = "envpool"  # The only back end of this script
    env_kwargs: str = "{}"  # JSON passed to the env, such as '{"max_episode_steps": 200}'
    exp_name: str = Path(__file__).stem  # Part of the default folder's name
    run_dir: str | None = None  # The run's folder (default: a new one in runs/). A run in it goes on
    save_model: bool = True  # Write checkpoints
    eval_episodes: int = 10  # Episodes in an evaluation; 0 for none
    eval_frequency: int = 0  # Transitions between evaluations; 0 for the last one only
    eval_max_steps: Positive[int] = 30_000  # An evaluation episode is cut off here
    capture_video: bool = False  # Film the last evaluation into the run's videos/
    log_info: tuple[str, ...] = ()  # Keys of the step info to log for each episode
    track: bool = False  # Log to Weights & Biases too
    wandb_project_name: str = "plainrl"  # The W&B project
    wandb_entity: str | None = None  # The W&B user or team
    cuda: bool = True  # Use a GPU if there is one
    torch_deterministic: bool = True  # Keep cuDNN to its repeatable routines
    torch_threads: int = torch.get_num_threads()  # CPU threads. Convolutions gain from every core
    torch_bfloat16: bool = False  # Multiply in bfloat16 below the heads. Fast only on hardware that has it
    compile: bool = False  # Compile the update, with CUDA graphs on a GPU
    # ---- End of the run flags ----

    def __post_init__(self) -> None:
        check_flags(self)
        fault = "A minibatch needs 2 transitions or more: lower --num-minibatches or raise --num-steps."
        require(self.num_envs * self.num_steps >= 2 * self.num_minibatches, fault, "num_minibatches", "num_steps")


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


# ---- Data ----


class Rollout(NamedTuple):
    """Steps, and what the network made of them when they were taken. Each field is (steps, envs, ...)."""

    observations: Any
    actions: Any
    rewards: Any
    terminated: Any
    truncated: Any
    logits: Any
    values: Any
    next_values: Any


class Samples(NamedTuple):
    """A rollout as the loss sees it. Each field is (steps * envs, ...)."""

    observations: Tensor
    actions: Tensor
    log_probabilities: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


# ---- Networks ----


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


class NatureNetwork(nn.Module):
    """The network of Mnih et al. 2015, up to its last hidden layer. uint8 (batch, stack, height, width) in."""

    def __init__(self, hidden_sizes: Sequence[int], spaces: Spaces, bfloat16: bool = False) -> None:
        super().__init__()
        self.convolutions = nn.Sequential()
        self.dense = nn.Sequential()
        self.reduced = bfloat16
        inputs, *sides = spaces.observation_shape
        for outputs, kernel, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
            self.convolutions.extend([orthogonal(nn.Conv2d(inputs, outputs, kernel, stride)), nn.ReLU(inplace=True)])
            inputs = outputs
            sides = [(side - kernel) // stride + 1 for side in sides]
        self.output_size = inputs * math.prod(sides)
        for outputs in hidden_sizes:
            self.dense.extend([orthogonal(nn.Linear(self.output_size, outputs)), nn.ReLU(inplace=True)])
            self.output_size = outputs

    def forward(self, frames: Tensor) -> Tensor:
        # With the channels last in memory, the convolutions take a third less time on a CPU.
        pixels = torch.stack(frames.unbind(1), -1).permute(0, 3, 1, 2).float().div_(255)
        with torch.autocast(frames.device.type, torch.bfloat16, enabled=self.reduced):
            return self.dense(self.convolutions(pixels).permute(0, 2, 3, 1).flatten(1)).float()


class ActorCritic(nn.Module):
    def __init__(self, hidden_sizes: Sequence[int], spaces: Spaces, bfloat16: bool = False) -> None:
        super().__init__()
        self.trunk = NatureNetwork(hidden_sizes, spaces, bfloat16)
        # A small gain starts the policy close to uniform.
        self.actor = orthogonal(nn.Linear(self.trunk.output_size, spaces.action_size), 0.01)
        self.critic = orthogonal(nn.Linear(self.trunk.output_size, 1), 1.0)

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (batch, actions) and values (batch,)."""
        features = self.trunk(observations)
        return self.actor(features), self.critic(features)[:, 0]


# ---- Agent ----


class Agent:
    # The attributes that `export_learner` puts in a checkpoint.
    LEARNER = ("network", "optimizer")

    def __init__(self, args: Args, spaces: Spaces) -> None:
        self.args = args
        self.updates = 0
        self.generator = np.random.default_rng(derive_seeds(args.seed, "agent"))
        self.device = set_up_torch(args)
        self.network = ActorCritic(args.hidden_sizes, spaces, args.torch_bfloat16).to(self.device)
        self.optimizer = make_adam(self.network, args.learning_rate, epsilon=1e-5)
        self.step = compile_step(self.descend) if args.compile else self.descend

    @torch.inference_mode()
    def predict(self, observations: np.ndarray) -> list[np.ndarray]:
        """Logits (envs, actions) and values (envs,)."""
        return [tensor.numpy(force=True) for tensor in self.network(torch.from_numpy(observations).to(self.device))]

    def draw(self, logits: np.ndarray) -> np.ndarray:
        """The argmax of logits plus Gumbel noise is a draw from their softmax."""
        return (logits + self.generator.gumbel(size=logits.shape)).argmax(-1)

    def act(self, observations: np.ndarray) -> np.ndarray:
        """Evaluation draws from the policy too, because a greedy one can loop for ever in a game."""
        return self.draw(self.predict(observations)[0])

    def prepare(self, rollout: Rollout) -> Samples:
        observations, actions, rewards, terminated, truncated, logits, values, next_values = rollout
        advantages = generalized_advantages(
            rewards, values, next_values, terminated, truncated, self.args.gamma, self.args.gae_lambda
        )
        observations, actions, logits, values, advantages = (
            array.flatten(0, 1) for array in (observations, actions, logits, values, advantages)
        )
        log_probabilities, _ = categorical_scores(logits, actions)
        return Samples(observations, actions, log_probabilities, values, advantages, values + advantages)

    def loss(self, batch: Samples) -> tuple[Tensor, dict[str, Tensor]]:
        args = self.args
        advantages = batch.advantages
        if args.norm_adv:
            advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
        logits, values = self.network(batch.observations)
        log_probabilities, entropies = categorical_scores(logits, batch.actions)
        log_ratios = log_probabilities - batch.log_probabilities
        ratios = log_ratios.exp()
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
        set_learning_rate(self.optimizer, learning_rate)
        (indices,) = to_device([minibatches], self.device)
        # Each field is shuffled in one call, and cut into the minibatches.
        shuffled = (field.index_select(0, indices.flatten()).chunk(len(indices)) for field in samples)
        history = [self.step(Samples(*batch)) for batch in zip(*shuffled)]
        return {tag: torch.cat([step[tag] for step in history]).float().mean() for tag in history[0]}

    def update(self, rollout: Rollout, learning_rate: float) -> dict[str, Any]:
        args = self.args
        samples = self.prepare(Rollout(*to_device(rollout, self.device)))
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
        generator = self.generator.bit_generator.state
        return {"learner": export_learner(self), "updates": self.updates, "generator": generator}

    def load(self, state: dict[str, Any]) -> None:
        import_learner(self, state["learner"])
        self.updates = state["updates"]
        self.generator.bit_generator.state = state["generator"]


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
            previous_step = global_step
            rollout = []
            logits, values = agent.predict(envs.observations)
            for _ in range(args.num_steps):
                transitions, episodes = envs.step(agent.draw(logits))
                observations, actions, rewards, next_observations, terminated, truncated = transitions
                upcoming = agent.predict(envs.observations)
                # Only at a time limit does the bootstrap need an observation that the next step doesn't see.
                _, next_values = agent.predict(next_observations) if truncated.any() else upcoming
                rollout.append(
                    Rollout(observations, actions, rewards, terminated, truncated, logits, values, next_values)
                )
                logits, values = upcoming
                global_step += args.num_envs
                for env_index, episode in episodes.items():
                    logger.log_episode(episode, global_step - args.num_envs + env_index)

            remaining = 1 - previous_step / args.total_timesteps
            learning_rate = args.learning_rate * (remaining if args.anneal_lr else 1)
            metrics = agent.update(stack_steps(rollout), learning_rate)
            logger.log_metrics(metrics | {"charts/learning_rate": learning_rate}, global_step)

            if times_due(args.eval_frequency, previous_step, global_step):
                run.evaluate(global_step)
            if times_due(args.checkpoint_frequency, previous_step, global_step):
                run.save(global_step)

        return run.finish(global_step)


# ---- Plumbing for atari, torch: written by plainrl 0.2.0, checksum ffcb068823 ----

import collections
import contextlib
import copy
import ctypes
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import IO, Annotated, TypeVar, get_args, get_type_hints

import filelock
import imageio.v2 as imageio
import tyro
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm


class RunError(Exception):
    """A fault whose message says it all, so the command line shows it without a traceback."""

    flags: tuple[str, ...] = ()  # The fields of `Args` that are at fault. A sweep points to where they were set.


def refusal(message: str, *flags: str) -> RunError:
    error = RunError(message)
    error.flags = flags
    return error


def require(condition: Any, message: str, *flags: str) -> None:
    if not condition:
        raise refusal(message, *flags)


@contextlib.contextmanager
def explaining(message: str, *kinds: type[Exception], flags: tuple[str, ...] = ()) -> Iterator[None]:
    """Turn these kinds of exception into a refusal, which quotes the start of their own text."""
    try:
        yield
    except kinds as error:
        raise refusal(f"{message} ({type(error).__name__}: {error!s:.400})", *flags) from error


def all_finite(array: np.ndarray) -> bool:
    # On a step's few numbers, `.all()` is twice as slow.
    return np.count_nonzero(np.isfinite(array)) == array.size


Numbers = TypeVar("Numbers")
Positive = Annotated[Numbers, "positive"]
ZeroToOne = Annotated[float, "fraction"]


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_number(name: str, number: float, rules: set[Any]) -> None:
    fault = f"{as_flag(name)} is {number}, but must be"
    require(math.isfinite(number), f"{fault} finite.", name)
    require(number > 0 or "positive" not in rules, f"{fault} above 0.", name)
    require(number >= 0 or "signed" in rules, f"{fault} 0 or more.", name)
    require(number <= 1 or "fraction" not in rules, f"{fault} 1 or less.", name)


def check_flags(args: Args, positive: str = "", fractions: str = "", signed: str = "") -> None:
    """Numbers must be finite and fit their types. Only those that are `Signed`, or negative by default, may be below 0.

    The optional arguments name further flags for each rule, with spaces between them.
    """
    names_by_rule = {
        "positive": [*positive.split(), "total_timesteps", "num_envs", "eval_max_steps", "torch_threads"],
        "fraction": fractions.split(),
        "signed": signed.split(),
    }
    hints = get_type_hints(type(args), include_extras=True)
    for name, value in vars(args).items():
        rules = {rule for rule, names in names_by_rule.items() if name in names}
        rules.update(note for note in getattr(hints.get(name), "__metadata__", ()) if isinstance(note, str))
        default = getattr(type(args), name, None)
        if isinstance(default, int | float) and default < 0:
            rules.add("signed")
        for number in value if isinstance(value, tuple | list) else [value]:
            if isinstance(number, int | float):
                check_number(name, number, rules)
    check_env_flags(args)


def check_env_flags(args: Args) -> None:
    fault = f"--env-id is {args.env_id}, but must look like Env-v0 or module:Env-v0."
    require(args.env_id.count(":") < 2, fault, "env_id")
    fault = """--env-kwargs must be a JSON object, like '{"key": 1}'."""
    with explaining(fault, ValueError, AttributeError, flags=("env_kwargs",)):
        limit = json.loads(args.env_kwargs).get("max_episode_steps", 1)
    fault = f"max_episode_steps is {limit!r}, but must be a whole number above 0."
    require(type(limit) is int and limit > 0, fault, "env_kwargs")
    fault = "--capture-video films an evaluation: raise --eval-episodes."
    require(args.eval_episodes or not args.capture_video, fault, "capture_video", "eval_episodes")


def derive_seeds(seed: int, stream: str, count: int = 1) -> list[int]:
    """Independent seeds for each named stream. They have 31 bits, which is all that EnvPool takes."""
    sequence = np.random.SeedSequence(seed, spawn_key=tuple(stream.encode()))
    return (sequence.generate_state(count) >> 1).tolist()


def times_due(frequency: int | None, previous_step: int, global_step: int) -> int:
    """The multiples of `frequency` crossed, so that work per transition doesn't depend on --num-envs."""
    if not frequency:
        return 0
    return max(0, global_step // frequency - previous_step // frequency)


def set_up_torch(args: Args) -> torch.device:
    """Seed the first weights, and choose the device. All later noise comes from NumPy, as in the JAX twin."""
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

    def views(packed: Tensor) -> list[Tensor]:
        pairs = zip(packed.split(sizes), tensors)
        return [part[: like.nbytes].view(like.dtype).view(like.shape) for part, like in pairs]

    staging = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=device.type == "cuda")
    for view, tensor in zip(views(staging), tensors):
        view.copy_(tensor)
    return views(staging.to(device, non_blocking=True))


def make_adam(network: nn.Module, learning_rate: float, epsilon: float = 1e-8) -> torch.optim.Adam:
    weights = list(network.parameters())
    optimizer = torch.optim.Adam(weights, eps=epsilon, fused=True, capturable=weights[0].is_cuda)
    # As a tensor, the rate can follow a schedule without a compiled step being compiled again.
    optimizer.param_groups[0]["lr"] = torch.tensor(float(learning_rate), device=weights[0].device)
    return optimizer


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    optimizer.param_groups[0]["lr"].fill_(learning_rate)


def clear_gradients(optimizer: torch.optim.Optimizer) -> None:
    """As optimizer.zero_grad, whose profiling hooks take a twentieth of a small network's update."""
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad = None


def clip_gradients(optimizer: torch.optim.Optimizer, max_norm: float) -> None:
    """As nn.utils.clip_grad_norm_, in a third of the time for a small network."""
    gradients = [weight.grad for weight in optimizer.param_groups[0]["params"] if weight.grad is not None]
    norm = torch.linalg.vector_norm(torch.cat([gradient.flatten() for gradient in gradients]))
    factor = max_norm / norm.clip(min=max_norm)
    for gradient in gradients:
        gradient.mul_(factor)


def compile_step(function: Callable[..., dict[str, Tensor]]) -> Callable[..., dict[str, Tensor]]:
    compiled = torch.compile(function, mode="reduce-overhead")

    def step(*inputs: Any) -> dict[str, Tensor]:
        torch.compiler.cudagraph_mark_step_begin()
        # The next replay of a CUDA graph writes over its outputs.
        return {tag: value.clone() for tag, value in compiled(*inputs).items()}

    return step


def export_part(part: Any) -> Any:
    """A module, an optimiser, a tensor, or a list of those, as NumPy arrays."""
    if isinstance(part, Tensor):
        return part.numpy(force=True)
    if isinstance(part, list | tuple):
        return [export_part(member) for member in part]
    if isinstance(part, torch.optim.Optimizer):  # Its settings come from the flags, so only its moments are kept.
        return {index: export_part(moments) for index, moments in part.state_dict()["state"].items()}
    tensors = part.state_dict() if isinstance(part, nn.Module) else part
    return {key: export_part(tensor) for key, tensor in tensors.items()}


@torch.no_grad()
def import_part(part: Any, saved: Any) -> None:
    if isinstance(part, Tensor):
        part.copy_(torch.tensor(saved).reshape(part.shape))
    elif isinstance(part, list | tuple):
        for member, state in zip(part, saved, strict=True):
            import_part(member, state)
    elif isinstance(part, torch.optim.Optimizer):
        moments = {int(index): as_tensors(arrays) for index, arrays in saved.items()}
        part.load_state_dict(part.state_dict() | {"state": moments})
    elif isinstance(part, nn.Module):
        part.load_state_dict(as_tensors(saved))
    else:
        for key, member in part.items():
            import_part(member, saved[str(key)])


def as_tensors(arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
    return {key: torch.tensor(array) for key, array in arrays.items()}


def learner_parts(agent: Any) -> dict[str, Any]:
    """The attributes that `agent.LEARNER` lists. A module or an optimiser that it omits is never lost for that."""
    listed = {name: getattr(agent, name) for name in getattr(agent, "LEARNER", ())}
    omitted = {name: part for name, part in vars(agent).items() if isinstance(part, nn.Module | torch.optim.Optimizer)}
    return listed | omitted


def export_learner(agent: Any) -> dict[str, Any]:
    return {name: export_part(part) for name, part in learner_parts(agent).items()}


def import_learner(agent: Any, saved: dict[str, Any]) -> None:
    for name, part in learner_parts(agent).items():
        import_part(part, saved[name])


class Transitions(NamedTuple):
    observations: Any
    actions: Any  # As the agent gave them: neither clipped nor rescaled.
    rewards: Any
    next_observations: Any  # At an episode's end, its final observation and never the next one's first.
    terminated: Any
    truncated: Any


def stack_steps(steps: Sequence[Any]) -> Any:
    """Named tuples of arrays (envs, ...) -> one such tuple, of arrays (steps, envs, ...)."""
    return type(steps[0])(*map(np.array, zip(*steps)))


class Tally:
    """The raw return, the length and the --log-info values of each env's episode so far."""

    def __init__(self, count: int, keys: Sequence[str]) -> None:
        self.keys = keys
        self.returns = np.zeros(count)
        self.lengths = np.zeros(count, int)
        self.values: dict[tuple[int, str], list[float]] = collections.defaultdict(list)  # By env index and key.

    def add(self, rewards: np.ndarray, info: dict[str, Any]) -> None:
        """Count in a step of every env. Each entry of `info` has a value, or None, for each env."""
        self.returns += rewards
        self.lengths += 1
        for key in self.keys:
            with explaining(f"--log-info {key} must be a number or a boolean.", TypeError, ValueError):
                for index, value in enumerate(info.get(key, [])):
                    if value is not None:
                        self.values[index, key].append(float(value))

    def close(self, index: int) -> dict[str, float]:
        """The scalars of this env's episode, by tag. Its next episode starts from 0."""
        scalars = {
            "charts/episodic_return": self.returns.item(index),
            "charts/episodic_length": self.lengths.item(index),
        }
        self.returns[index] = 0
        self.lengths[index] = 0
        for key in self.keys:
            values = self.values.pop((index, key), None)
            if values:
                scalars[f"info/{key}"] = fmean(values)
                scalars[f"info_last/{key}"] = values[-1]
            else:
                warnings.warn(f"--log-info {key}: an episode ended without this key in any step.", stacklevel=1)
        return scalars


def atari_hint(env_id: str) -> str:
    if env_id.startswith("ALE/") or "NoFrameskip" in env_id or env_id.endswith("-v5"):
        return " For an Atari game, use ppo_atari.py, dqn_atari.py, c51_atari.py or one of their JAX twins."
    return ""


def make_pool(env_id: str, seeds: list[int], options: dict[str, Any], atari: bool = False) -> Any:
    """EnvPool's envs, one for each seed. `atari` says whether the script is one for Atari games."""
    with explaining("EnvPool needs pip install envpool, libegl1 and libopengl0.", ImportError, OSError):
        if sys.platform == "linux":  # Unless this comes first, EnvPool 1.2.5 aborts when MuJoCo renders.
            ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
        import envpool
    if sys.platform == "linux":  # EnvPool counts the machine's cores, not the job's, and a waiting thread spins.
        options = {"num_threads": min(len(seeds), len(os.sched_getaffinity(0)))} | options
    warnings.filterwarnings("ignore", ".*Box (low|high)'s precision lowered")  # EnvPool's spaces set this off.

    hint = "" if atari else atari_hint(env_id)
    specs = envpool.registration.registry.specs
    require(env_id in specs, f"EnvPool has no {env_id}. Check --env-id.{hint}", "env_id")
    is_game = specs[env_id][0] == "envpool.atari"
    cure = " It is no Atari game: use the script without _atari in its name." if atari else hint
    require(is_game == atari, f"This script can't play {env_id}.{cure}", "env_id")
    fault = f"Can't make {env_id}: check --env-kwargs."
    with explaining(fault, TypeError, ValueError, RuntimeError, flags=("env_kwargs",)):
        return envpool.make_gymnasium(env_id, num_envs=len(seeds), seed=seeds, **options)


class Spaces(NamedTuple):
    observation_shape: tuple[int, ...]  # (stack, height, width), in uint8.
    action_size: int


def env_options(args: Args) -> dict[str, Any]:
    """EnvPool does the rest by default: 1 to 30 no-ops, fire on reset, skip 4, 84 x 84 grey, and 4 frames stacked."""
    options: dict[str, Any] = {
        "episodic_life": True,
        "reward_clip": True,
        "repeat_action_probability": 0.25 if args.env_id.startswith("ALE/") else 0.0,
        "max_episode_steps": 27_000,
    }
    options |= json.loads(args.env_kwargs)
    if args.capture_video:
        options["render_mode"] = "rgb_array"
    return options


def make_games(args: Args, seeds: list[int], max_steps: float) -> Any:
    options = env_options(args)
    options["max_episode_steps"] = min(options["max_episode_steps"], max_steps)
    require(options.get("gray_scale", True), "The Atari scripts take grey frames only: drop gray_scale.", "env_kwargs")
    game = args.env_id.removeprefix("ALE/").replace("NoFrameskip-v4", "-v5")
    pool = make_pool(game, seeds, options, atari=True)
    _, *sides = pool.single_observation_space.shape
    require(min(sides) >= 36, "The convolutions need frames of 36 x 36 or more.", "env_kwargs")
    return pool


class Envs(contextlib.ExitStack):
    """Atari games. Transitions have clipped rewards and end with each life; episodes are whole games, raw."""

    def __init__(self, args: Args, count: int, stream: str, max_steps: float = math.inf) -> None:
        super().__init__()
        self.vector = make_games(args, derive_seeds(args.seed, stream, count), max_steps)
        self.callback(self.vector.close)
        self.spaces = Spaces(self.vector.single_observation_space.shape, int(self.vector.single_action_space.n))
        self.observations, _ = self.vector.reset()
        self.tally = Tally(count, args.log_info)

    def step(self, actions: np.ndarray) -> tuple[Transitions, dict[int, dict[str, float]]]:
        """Step every env, then reset those that ended. Also gives the finished games' scalars, by env index."""
        after, rewards, terminated, truncated, info = self.vector.step(actions)
        self.tally.add(info["reward"], info)
        transitions = Transitions(self.observations, actions, rewards, after, terminated, truncated)
        self.observations = after
        ended = (terminated | truncated).nonzero()[0].astype(np.int32)
        if len(ended):  # EnvPool spends an ended env's next step on the reset. `reset` would throw its lives away.
            frames, *_, restarted = self.vector.step(actions[ended], ended)
            self.observations = after.copy()
            self.observations[restarted["env_id"]] = frames
        over = (info["terminated"] | truncated).nonzero()[0]
        return transitions, {index: self.tally.close(index) for index in over.tolist()}


class Script(NamedTuple):
    path: Path
    args_class: type
    agent_class: type
    envs_class: type
    env_options: Callable[..., dict[str, Any]]
    train: Callable[..., dict[str, Any]]
    evaluate: Callable[..., list[float]]

    def read_config(self, folder: Path) -> tuple[Args, str]:
        """A run's flags and its id. A flag that is newer than the run takes its default."""
        hints = get_type_hints(self.args_class)
        with explaining(f"{folder} holds no run of this script. Check the path and the script.", Exception):
            config = json.loads((folder / "config.json").read_bytes())
            flags = {name: from_json(value, hints.get(name)) for name, value in config["args"].items()}
            return self.args_class(**flags), config["id"]


def from_json(value: Any, hint: Any) -> Any:
    """JSON has neither tuples nor paths."""
    if isinstance(value, list):
        return tuple(value)
    options = get_args(hint) or (hint,)
    if isinstance(value, str) and options[0] is Path:
        return Path(value)
    return value


class Logger(contextlib.ExitStack):
    """TensorBoard, W&B and the progress bar."""

    def __init__(self, args: Args, folder: Path, run_id: str, first_step: int, returns: list[float]) -> None:
        super().__init__()
        self.returns = collections.deque(returns, maxlen=100)
        self.sps: float | None = None
        self.clock_step = 0  # Speed is measured from this step, and this time.
        self.clock_time = 0.0
        self.after_metrics: Callable[[int], None] = lambda step: None  # The run puts its own work here.
        self.wandb: Any = None
        if args.track:
            import wandb

            place = args.wandb_entity, args.wandb_project_name, folder, run_id, folder.name
            self.wandb = self.enter_context(wandb.init(*place, config=dict(vars(args)), resume="allow"))
            self.wandb.define_metric("*", step_metric="global_step")
        self.file = self.enter_context((folder / f"events.out.tfevents.{time.time_ns()}").open("wb"))
        self.write(file_version="brain.Event:2")
        # An indented block is shown as it is, whatever Markdown a user's text holds.
        flags = json.dumps(vars(args), indent=4, default=os.fspath).strip("{}")
        self.write(step=first_step, summary=text_pb("hyperparameters", flags))
        interval = 0.2 if sys.stderr.isatty() else 30  # A log file keeps every redrawing.
        self.bar = tqdm(total=args.total_timesteps, initial=first_step, unit="step", mininterval=interval, miniters=0)
        self.callback(self.bar.close)

    def write(self, **fields: Any) -> None:
        RecordWriter(self.file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    def log(self, scalars: dict[str, float], step: int) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self.write(step=step, summary={"value": values})
        if self.wandb:
            self.wandb.log(scalars | {"global_step": step})

    def log_episode(self, scalars: dict[str, float], step: int) -> None:
        self.returns.append(scalars["charts/episodic_return"])
        self.log(scalars, step)

    def log_metrics(self, metrics: dict[str, Any], step: int) -> None:
        """Log losses and schedules, and with them the speed and the mean return."""
        scalars = {tag: float(value) for tag, value in metrics.items()}
        for tag, value in scalars.items():
            require(math.isfinite(value), f"{tag} is not finite at step {step}. Try a lower learning rate.")
        if self.clock_step:
            self.sps = (step - self.clock_step) / (time.perf_counter() - self.clock_time)
            scalars["charts/SPS"] = self.sps
        elif any(tag.startswith("losses/") for tag in scalars):  # Start-up and compilation are over.
            self.clock_step = step
            self.clock_time = time.perf_counter()
        if self.returns:
            scalars["charts/avg_episodic_return"] = fmean(self.returns)
            self.bar.set_postfix_str(f"return={fmean(self.returns):.1f}", refresh=False)
        self.log(scalars, step)
        self.file.flush()
        self.bar.update(min(step, self.bar.total or step) - self.bar.n)
        self.after_metrics(step)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, then rename: a kill at any moment leaves the old file or the new one."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def save_checkpoint(folder: Path, states: dict[str, Any]) -> None:
    """Each state is stored as JSON, in which an array is the name of an entry of its own."""
    entries: dict[str, Any] = {"format": 1}

    def store(value: Any) -> dict[str, str]:
        array = np.asarray(value)
        if array.dtype.kind == "f":  # Checking Atari's frames would take as much memory again as they do.
            require(all_finite(array), "A weight is not finite. Try a lower learning rate.")
        key = f"array_{len(entries)}"
        entries[key] = array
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


def play_episode(envs: Any, player: Agent, videos: Path | None) -> float:
    """The return of the single env's next episode."""
    with contextlib.ExitStack() as stack:
        if videos:
            videos.mkdir(exist_ok=True)
            rate = envs.vector.metadata.get("render_fps", 30)
            video = imageio.get_writer(videos / f"{time.time_ns()}.mp4", fps=rate, macro_block_size=2)
            stack.callback(video.close)
        while True:
            if videos:
                video.append_data(envs.vector.render()[0])
            _, episodes = envs.step(player.act(envs.observations))
            if episodes:
                return episodes[0]["charts/episodic_return"]


def play_episodes(script: Script, args: Args, agent: Agent, videos: Path | None) -> list[float]:
    """Episodes are played one after another in one env, so that short ones aren't favoured."""
    player = copy.copy(agent)
    player.generator = np.random.default_rng(derive_seeds(args.seed, "player"))  # Spares the training stream.
    with script.envs_class(args, 1, "evaluation", args.eval_max_steps) as envs:
        return [play_episode(envs, player, videos) for _ in range(args.eval_episodes)]


def restore_agent(script: Script, folder: Path, args: Args | None) -> Any:
    args = args or script.read_config(folder)[0]
    with script.envs_class(args, 1, "evaluation") as envs:
        agent = script.agent_class(args, envs.spaces)
    load_checkpoint(folder, agent=agent)
    return agent


# What may change when a run goes on.
FREE_FLAGS = {
    *("total_timesteps", "run_dir", "checkpoint_frequency"),
    *("cuda", "compile", "log_info", "log_frequency", "track"),
    *("eval_e", "eval_episodes", "eval_frequency", "eval_max_steps", "capture_video"),
}
FREE_PREFIXES = ("torch_", "wandb_")


class OtherRunError(RunError):
    """The folder is sound, but holds another run than the one asked for."""

    def __init__(self, cause: str, advice: str = "", *flags: str) -> None:
        super().__init__(f"{cause} {advice}".strip())
        self.cause = cause
        self.flags = flags


def library_versions() -> dict[str, str]:
    libraries = ("numpy", "gymnasium", "torch", "jax", "flax", "optax", "envpool", "mujoco")
    versions = {name: importlib.metadata.version(name) for name in libraries if name in sys.modules}
    return versions | {"python": sys.version.split()[0]}


class ScriptRun(contextlib.ExitStack):
    """A run's folder. Nothing is written before `start`, so a refused run leaves nothing behind."""

    def __init__(self, script: Script, args: Args) -> None:
        super().__init__()
        self.script = script
        self.args = args
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 1000}")
        self.folder = Path(args.run_dir or f"runs/{name}")
        self.id = uuid.uuid4().hex
        self.found = {path.name.split(".out.")[0] for path in self.folder.glob("*")}
        if self.found & {"config.json", "events", "checkpoint.npz", "result.json"}:
            saved, self.id = script.read_config(self.folder)
            self.require_same_flags(saved)
        self.finished = "result.json" in self.found and self.result()["global_step"] >= args.total_timesteps
        self.progress: dict[str, Any] = {"global_step": 0, "returns": [], "event_sizes": {}}
        if self.found & {"checkpoint.npz", "result.json"} and not self.finished:
            self.progress = load_checkpoint(self.folder)
        self.first_step: int = self.progress["global_step"]

    def require_same_flags(self, saved: Args) -> None:
        for name, value in vars(saved).items():
            free = name in FREE_FLAGS or name.startswith(FREE_PREFIXES)
            if not free and not np.array_equal(value, getattr(self.args, name)):
                cause = f"{self.folder} has {as_flag(name)} {value}."
                raise OtherRunError(cause, "Keep that, or use a new --run-dir.", name)

    def start(self, agent: Agent, **parts: Any) -> Logger:
        """Restore the agent and any other parts that have `state` and `load`, and open the logs."""
        self.agent = agent
        self.parts = {"agent": agent, **parts}
        require(not self.args.track or importlib.util.find_spec("wandb"), "--track needs: pip install wandb")
        if self.first_step:
            load_checkpoint(self.folder, **self.parts)
        with explaining(f"Can't write to {self.folder}, or another run is using it.", OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            self.enter_context(filelock.FileLock(self.folder / ".lock", blocking=False))
        if "result.json" not in self.found:
            self.cut_curves()
        self.write_json(
            "config.json",
            args=vars(self.args),
            env_options=self.script.env_options(self.args),
            versions=library_versions(),
            script_hash=hashlib.sha256(self.script.path.read_bytes()).hexdigest(),
            id=self.id,
        )
        self.logger = Logger(self.args, self.folder, self.id, self.first_step, self.progress["returns"])
        self.enter_context(self.logger)
        self.logger.after_metrics = self.note_progress
        self.push(self.note_ending)
        self.write_status("running", self.first_step)
        if "result.json" in self.found:  # A larger budget. Saving keeps the last evaluation's point on its curve.
            self.save(self.first_step)
            (self.folder / "result.json").unlink()
        return self.logger

    def cut_curves(self) -> None:
        """The steps after the checkpoint will be taken and logged again."""
        for path in self.folder.glob("events.out.*"):
            size = self.progress["event_sizes"].get(path.name)
            if size:
                os.truncate(path, size)
            else:
                path.unlink()

    def write_json(self, name: str, **content: Any) -> None:
        with replacing(self.folder / name) as file:
            file.write(json.dumps(content, indent=2, default=os.fspath).encode())

    def write_status(self, state: str, global_step: int, error: str | None = None) -> None:
        self.write_json("run-status.json", state=state, global_step=global_step, error=error)
        self.status_time = time.monotonic()

    def note_progress(self, global_step: int) -> None:
        self.global_step = global_step
        if time.monotonic() > self.status_time + 1:
            self.write_status("running", global_step)

    def note_ending(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        step = getattr(self, "global_step", self.first_step)
        if isinstance(error, Exception):
            self.write_status("failed", step, f"{kind.__name__}: {error}")
        else:
            self.write_status("stopped" if error else "finished", step)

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
        videos = self.folder / "videos" if last and self.args.capture_video else None
        returns = self.script.evaluate(self.args, self.agent, videos)
        self.logger.log({"eval/episodic_return": fmean(returns)}, global_step)
        self.logger.clock_time += time.perf_counter() - started  # charts/SPS is the speed of training alone.
        return returns

    def finish(self, global_step: int) -> dict[str, Any]:
        self.save(global_step)
        eval_returns = self.evaluate(global_step, last=True)
        self.logger.close()
        self.write_json(
            "result.json",
            global_step=global_step,
            updates=self.agent.updates,
            sps=self.logger.sps,
            train_return=fmean(self.logger.returns) if self.logger.returns else None,
            eval_returns=eval_returns,
        )
        return self.result()

    def result(self) -> dict[str, Any]:
        path = self.folder / "result.json"
        with explaining(f"{path} is damaged. Delete it to have it written again.", ValueError):
            return json.loads(path.read_bytes()) | {"run_dir": str(self.folder)}


def parse_command(script: Script, command_class: type, argv: Sequence[str] | None, description: str | None) -> Any:
    """With --resume or --evaluate, the run's saved flags take the place of the defaults."""
    command: Any = tyro.cli(command_class, args=argv, description=description)
    places = [place for place in (command.resume, command.evaluate, command.training.run_dir) if place]
    require(len(places) < 2, "Give only one of --run-dir, --resume and --evaluate.")
    folder = command.resume or command.evaluate
    if not folder:
        return command
    saved = dataclasses.replace(script.read_config(folder)[0], run_dir=str(folder))
    if command.evaluate:
        saved = dataclasses.replace(saved, capture_video=False, eval_episodes=saved.eval_episodes or 10)
    return tyro.cli(command_class, args=argv, default=command_class(saved))


def run_command(script: Script, command_class: type, argv: Sequence[str] | None, description: str | None) -> None:
    try:
        command = parse_command(script, command_class, argv, description)
        args = command.training
        if command.evaluate:
            folder = command.evaluate
            videos = folder / "videos" if args.capture_video else None
            returns = script.evaluate(args, restore_agent(script, folder, args), videos)
        else:
            result = script.train(args)
            folder = result["run_dir"]
            returns = result["eval_returns"]
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. --resume with the run's folder goes on from its last checkpoint.")
    print(f"eval_return={fmean(returns) if returns else math.nan} run_dir={folder}")


def this_script() -> Script:
    return Script(Path(__file__), Args, Agent, Envs, env_options, train, evaluate)


class Run(ScriptRun):
    def __init__(self, args: Args) -> None:
        super().__init__(this_script(), args)


def read_config(folder: Path) -> tuple[Args, str]:
    """A run's flags and its id."""
    return this_script().read_config(folder)


def load_agent(folder: str | Path, args: Args | None = None) -> Agent:
    """The agent that a run saved. `agent.act(observations)` plays it."""
    return restore_agent(this_script(), Path(folder), args)


def evaluate(args: Args, agent: Agent, videos: Path | None = None) -> list[float]:
    """The returns of --eval-episodes whole episodes."""
    return play_episodes(this_script(), args, agent, videos)


@dataclasses.dataclass(frozen=True)
class Command:
    training: tyro.conf.OmitArgPrefixes[Args]
    resume: Path | None = None  # Go on with the run in this folder, with its saved flags filled in
    evaluate: Path | None = None  # Play the agent saved in this folder, and train nothing


def main(argv: Sequence[str] | None = None) -> None:
    run_command(this_script(), Command, argv, __doc__)


if __name__ == "__main__":
    main()


# /// script
# requires-python = ">=3.11,<3.15"
# dependencies = [
#     "envpool==1.2.5; python_version < '3.12'",
#     "envpool==1.2.7; python_version >= '3.12'",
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
