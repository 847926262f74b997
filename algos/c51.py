"""Categorical DQN (C51) in torch, for discrete actions.

For each action, a network learns the distribution of the return over a row of atoms z. The target moves
the next state's atoms by the Bellman equation, and shares their mass out among the nearest atoms:

    a' = argmax_a sum(z * p_target(s', a))
    m = project(p_target(s', a') placed at r + gamma * (1 - terminated) * z)
    minimise  -sum(m * log p(s, a))

Paper: Bellemare et al. 2017, https://arxiv.org/abs/1707.06887. Departures from it: the atoms spread to fit the
returns, observations are normalised, the learning rate falls, Adam has its usual epsilon, gradients are
clipped, and a time limit is not an ending.

    python c51.py --env-id CartPole-v1
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

# Names that are not defined here, such as `Run` and `Envs`, are in the plumbing at the end of this file.
SCRIPT_NAME = "c51"  # A run folder records it, and refuses a script with another
ACTION_KINDS = ("discrete",)  # The action spaces that it takes


@dataclasses.dataclass(frozen=True)
class Args:
    env_id: str = "CartPole-v1"  # A registered id, module:Id-v0, or module:name of an env class or function
    total_timesteps: Positive[int] = 500_000  # Transitions over all envs
    num_envs: Positive[int] = 16  # Envs stepped side by side
    buffer_size: Positive[int] = 200_000  # Transitions kept for replay
    learning_starts: int = 1000  # Transitions before the first update
    train_frequency: Positive[int] = 16  # Transitions between rounds of updates
    gradient_steps: Positive[int] = 1  # Updates in a round, each on a batch of its own
    batch_size: Positive[int] = 64  # Transitions in a batch
    learning_rate: float = 2e-3  # Adam's step size
    anneal_lr: bool = True  # Lower the learning rate linearly to 0 over the budget
    adam_epsilon: Positive[float] = 1e-8  # The paper has 0.01 / batch size
    max_grad_norm: Positive[float] = 10.0  # Longer gradients are scaled down to this
    gamma: ZeroToOne = 0.99  # Discount factor
    target_network_frequency: Positive[int] = 400  # Transitions between moves of the target
    tau: ZeroToOne = 1.0  # The share of the way to the network that the target moves; 1 is a copy
    start_e: ZeroToOne = 1.0  # Epsilon, the chance of a random action, at the start
    end_e: ZeroToOne = 0.05  # Epsilon's floor
    exploration_fraction: ZeroToOne = 0.2  # The share of the budget over which epsilon falls
    n_atoms: int = 51  # Points of the support
    v_min: Signed[float | None] = None  # The first atom (default: fitted to the returns). Lower ones pile up on it
    v_max: Signed[float | None] = None  # The last atom (default: fitted likewise). Higher returns pile up on it
    norm_obs: bool = True  # Standardise observations by their running mean and deviation, and clip at 10
    hidden_sizes: Positive[tuple[int, ...]] = (128, 128)  # Layer widths
    log_frequency: Positive[int] = 1000  # Transitions between logged losses

    # ---- Run flags: the plumbing reads these ----
    env_backend: Literal["gymnasium", "gymnasium-async", "envpool", "vector"] = "gymnasium"  # What steps the envs
    env_wrappers: tuple[str, ...] = ()  # Innermost first, each as module:Name or 'module:Name={"key": 1}'
    obs_keys: tuple[str, ...] = ()  # The parts of a Dict observation that the agent sees (default: all)
    image_layout: tuple[str, ...] = ()  # Images' axes, as hwc, chw or KEY=fhw. KEY=flat is no image (default: guess)
    image_scale: Literal["measured", "bounds"] = "measured"  # Pixels are scaled by what the env shows, or declares
    env_kwargs: str = "{}"  # JSON passed to the env, such as '{"max_episode_steps": 200}'
    seed: int = 1  # Every random stream derives from this
    exp_name: str = Path(__file__).stem  # Part of the default folder's name
    run_dir: str | None = None  # The run's folder (default: a new one in runs/). A run in it goes on
    init_from: str | None = None  # Start from the weights and normalisers of the run in this folder
    save_model: bool = True  # Write checkpoints
    checkpoint_frequency: int | None = None  # Transitions between saves (default: by the clock); 0 for none midway
    eval_episodes: int = 10  # Episodes in an evaluation; 0 for none
    eval_frequency: int = 0  # Transitions between evaluations; 0 for the last one only
    eval_max_steps: Positive[int | None] = None  # Cut an evaluation episode here (default: the env's limit, or 1e5)
    eval_env_kwargs: str = "{}"  # JSON laid over --env-kwargs in evaluation, as for levels that training never saw
    eval_stochastic: bool = False  # Evaluate with the policy's own sampling, as at the end of training
    keep_best: bool = False  # Keep the agent of the best evaluation, in the run's best/
    capture_video: bool = False  # Film the last evaluation into the run's videos/
    log_info: tuple[str, ...] = ()  # Keys of the step info to log for each episode
    track: bool = False  # Log to Weights & Biases too
    wandb_project_name: str = "plainrl"  # The W&B project
    wandb_entity: str | None = None  # The W&B user or team
    cuda: bool = True  # Use a GPU if there is one
    compile: bool = False  # Compile the update, with CUDA graphs on a GPU
    torch_deterministic: bool = True  # Keep cuDNN to its repeatable routines
    torch_threads: Positive[int | None] = None  # CPU threads (default: more for a larger update)
    # ---- End of the run flags ----

    encoder: Literal["auto", "cnn", "impala", "mlp"] = "auto"  # For images. auto is cnn if any, and mlp flattens them
    action_mask: bool = True  # If the env says which actions are legal, take only those
    init_scale: Positive[float] = 1.0  # Multiplies the hidden layers' initial weights

    def __post_init__(self) -> None:
        check_flags(self)
        fault = "The support needs --n-atoms 2 or more, and --v-min below --v-max."
        ordered = self.v_min is None or self.v_max is None or self.v_min < self.v_max
        require(self.n_atoms >= 2 and ordered, fault, "n_atoms", "v_min", "v_max")


# ---- Maths ----


def linear_schedule(start: float, end: float, duration: float, step: int) -> float:
    """From `start` at step 0 to `end` at step `duration`, and `end` from then on."""
    return end if step >= duration else start + (end - start) * step / duration


def project_distribution(probabilities: Tensor, returns: Tensor, v_min: Tensor, v_max: Tensor) -> Tensor:
    """Share the mass at each return between the two atoms around it, by nearness. All are (batch, atoms).

    The two shares always sum to 1, so a return that falls exactly on an atom is no special case.
    """
    gaps = probabilities.shape[-1] - 1
    positions = ((returns - v_min) * (gaps / (v_max - v_min))).clip(0, gaps)
    if not positions.is_cpu:  # A GPU's scatter_add sums in any order, so equal seeds would part.
        distances = abs(positions[..., None] - torch.arange(gaps + 1, device=positions.device))
        return (probabilities[..., None] * (1 - distances).clip(min=0)).sum(-2)
    below = positions.long().clip(0, gaps - 1)
    upper_masses = probabilities * (positions - below)
    projected = torch.zeros_like(probabilities).scatter_add(-1, below, probabilities - upper_masses)
    return projected.scatter_add(-1, below + 1, upper_masses)


def categorical_target(
    rewards: Tensor,
    terminated: Tensor,
    next_logits: Tensor,
    gamma: float,
    v_min: Tensor,
    v_max: Tensor,
    next_mask: Tensor | None = None,
) -> Tensor:
    """The greedy next action's distribution, moved to r + gamma z. (batch, actions, atoms) -> (batch, atoms)."""
    atoms = v_min + (v_max - v_min) * torch.linspace(0, 1, next_logits.shape[-1], device=next_logits.device)
    greedy = masked(expected_values(next_logits, v_min, v_max), next_mask).argmax(-1)
    returns = rewards[:, None] + gamma * ~terminated[:, None] * atoms
    return project_distribution(chosen_logits(next_logits, greedy).softmax(-1), returns, v_min, v_max)


def expected_values(logits: Tensor, v_min: Tensor | float, v_max: Tensor | float) -> Tensor:
    """Q = sum(z softmax(logits)), for atoms z spread evenly from v_min to v_max. (..., atoms) -> (...)."""
    return v_min + (v_max - v_min) * (logits.softmax(-1) @ torch.linspace(0, 1, logits.shape[-1], device=logits.device))


def chosen_logits(logits: Tensor, actions: Tensor) -> Tensor:
    """Each row's logits for its action. (batch, actions, atoms), (batch,) -> (batch, atoms)."""
    return logits[torch.arange(len(actions), device=logits.device), actions]


def cross_entropy(targets: Tensor, logits: Tensor) -> Tensor:
    """-sum(m log softmax(logits)). Both are (batch, atoms) -> (batch,)."""
    return -(targets * logits.log_softmax(-1)).sum(-1)


def masked(values: Tensor, mask: Tensor | None) -> Tensor:
    """Logits or values (..., actions), with the illegal actions' too low to be chosen. -inf would bring NaN."""
    return values if mask is None else torch.where(mask, values, -1e30)


# ---- Data ----

SMALLEST_SPREAD = 1e-6  # A deviation's floor, as a share of the mean. A fixed one would suit only some units.


class Support:
    """The first and the last atom. An end that is not given moves out to cover the returns that training meets.

    Acting needs neither end, because to stretch or shift the atoms changes no greedy action.
    """

    def __init__(self, args: Args, v_min: float | None, v_max: float | None) -> None:
        self.gamma = args.gamma
        self.given = v_min, v_max
        # The first row of each is for losses, as positive numbers, and the second for gains.
        self.sums = np.zeros((2, args.num_envs))  # The largest discounted sum of an env's rewards that ends now.
        self.records = np.zeros(2)  # The largest sum so far.

    def add(self, transitions: Transitions) -> None:
        sums = self.gamma * self.sums.clip(min=0) + np.outer([-1, 1], transitions.rewards)
        self.records = np.maximum(self.records, sums.max(-1))
        self.sums = sums * ~transitions.terminated  # Values go on past a time limit, so the sums do too.

    def ends(self) -> np.ndarray:
        """A sum discounts the past, and a return the future. That makes a return at most 1 + gamma times the record."""
        fitted = (1 + self.gamma) * self.records * [-1, 1]
        v_min, v_max = (fit if given is None else given for fit, given in zip(fitted, self.given))
        if v_min >= v_max:  # As before the first reward.
            v_min, v_max = (v_min, v_min + 1) if self.given[1] is None else (v_max - 1, v_max)
        return np.array([v_min, v_max], np.float32)

    def state(self) -> dict[str, Any]:
        return {"sums": self.sums, "records": self.records} if None in self.given else {}

    def load(self, state: dict[str, Any]) -> None:
        self.sums = state.get("sums", self.sums)
        self.records = state.get("records", self.records)


class Moments:
    """The running mean and variance of a stream of batches (Chan et al. 1979)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count = 0
        self.mean = np.zeros(shape)
        self.variance = np.ones(shape)

    def add(self, batch: np.ndarray) -> None:
        batch = batch.reshape(-1, *np.shape(self.mean)).astype(np.float64)
        self.count += len(batch)
        share = len(batch) / self.count
        shift = batch.mean(0) - self.mean
        self.mean = self.mean + share * shift
        self.variance = (1 - share) * (self.variance + share * shift**2) + share * batch.var(0)

    def scale(self, values: np.ndarray) -> np.ndarray:
        deviation = np.maximum(np.sqrt(self.variance), SMALLEST_SPREAD * abs(self.mean) + 1e-15)
        return (values / np.float32(deviation)).clip(-10, 10)

    def state(self) -> dict[str, Any]:
        return {"count": self.count, "mean": self.mean, "variance": self.variance}

    def load(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self.mean = state["mean"]
        self.variance = state["variance"]


class InputNormalizer:
    """--norm-obs. Replay holds raw values, so that each batch is scaled by the latest statistics."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        self.args = args
        self.spaces = spaces
        self.inputs = Moments((spaces.vector_size,))

    def add(self, raw: Transitions) -> None:
        """Count in a step of each env. Only training calls this, so evaluation leaves the statistics alone."""
        if self.args.norm_obs and self.spaces.vector_size:
            self.inputs.add(self.spaces.vector(raw.observations))

    def observations(self, raw: np.ndarray) -> np.ndarray:
        """Images and masks stay as they are."""
        if not (self.args.norm_obs and self.spaces.vector_size):
            return raw
        centered = self.spaces.vector(raw) - np.float32(self.inputs.mean)
        return self.spaces.with_vector(raw, self.inputs.scale(centered))

    def batches(self, raw: Transitions) -> Transitions:
        """Rewards stay as they are, since the support takes on their units."""
        following = self.observations(raw.next_observations)
        return raw._replace(observations=self.observations(raw.observations), next_observations=following)

    def state(self) -> dict[str, Any]:
        return {"inputs": self.inputs.state()}

    def load(self, state: dict[str, Any]) -> None:
        self.inputs.load(state["inputs"])


# ---- Networks ----


@torch.no_grad()
def move_target(target: nn.Module, network: nn.Module, tau: float) -> None:
    """target = (1 - tau) target + tau network, for each weight."""
    for old, new in zip(target.parameters(), network.parameters()):
        old.lerp_(new, tau)


def relu_network(sizes: Sequence[int], hidden_scale: float = 1.0) -> nn.Sequential:
    """Weights uniform within scale / sqrt(inputs), and zero biases. The last layer's scale is 1."""
    scales = [hidden_scale] * (len(sizes) - 2) + [1.0]
    layers: list[nn.Module] = []
    for (inputs, outputs), scale in zip(itertools.pairwise(sizes), scales):
        linear = nn.Linear(inputs, outputs)
        nn.init.uniform_(linear.weight, -scale * inputs**-0.5, scale * inputs**-0.5)
        nn.init.zeros_(linear.bias)
        layers += [linear, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


class DistributionNetwork(nn.Module):
    def __init__(self, args: Args, spaces: Spaces) -> None:
        super().__init__()
        self.args = args
        self.encoder = Encoder(spaces)
        sizes = [self.encoder.size, *args.hidden_sizes, spaces.action_size * args.n_atoms]
        self.layers = relu_network(sizes, args.init_scale)

    def logits_and_mask(self, observations: Tensor) -> tuple[Tensor, Tensor | None]:
        """(batch, actions, atoms), and which actions are legal."""
        features, mask = self.encoder(observations)
        return self.layers(features).unflatten(-1, (-1, self.args.n_atoms)), mask

    def logits(self, observations: Tensor) -> Tensor:
        return self.logits_and_mask(observations)[0]

    def forward(self, observations: Tensor, v_min: float = -1.0, v_max: float = 1.0) -> Tensor:
        """Q for each action, on atoms from v_min to v_max. Any support gives the same greedy action."""
        logits, mask = self.logits_and_mask(observations)
        return masked(expected_values(logits, v_min, v_max), mask)


# ---- Agent ----


class Agent:
    # What `export_learner` must put in a checkpoint. It finds other modules and parameters itself.
    LEARNER = ("network", "target", "optimizer")

    def __init__(self, args: Args, spaces: Spaces) -> None:
        self.args = args
        self.spaces = spaces
        self.updates = 0
        self.generator = np.random.default_rng(derive_seeds(args.seed, "agent"))
        self.normalizer = InputNormalizer(args, spaces)
        self.support = Support(args, args.v_min, args.v_max)
        self.device = set_up_torch(args, spaces.observation_size)
        self.network = DistributionNetwork(args, spaces).to(self.device)
        self.target = copy.deepcopy(self.network)
        self.optimizer = torch.optim.Adam(
            self.network.parameters(), args.learning_rate, eps=args.adam_epsilon, fused=True
        )
        self.step = compile_step(self.descend) if args.compile else self.descend

    def act(self, observations: np.ndarray, epsilon: float = 0.0, explore: bool = False) -> np.ndarray:
        epsilon = self.args.end_e if explore else epsilon  # For --eval-stochastic.
        observations = self.normalizer.observations(self.spaces.checked(observations, batched=True))
        exploring = self.generator.random(len(observations)) < epsilon
        actions = self.generator.integers(self.spaces.action_size, size=len(observations))
        if self.spaces.masked:  # Draw again, among the legal actions: the largest random score wins.
            mask = self.spaces.mask(observations)
            actions = np.where(mask, self.generator.random(mask.shape), -1).argmax(-1)
        if all(exploring):
            return actions
        with torch.inference_mode():
            greedy = self.network(torch.from_numpy(observations).to(self.device)).numpy(force=True).argmax(-1)
        return np.where(exploring, actions, greedy)

    def loss(self, batch: Transitions, ends: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        support = ends[0], ends[1]
        with torch.no_grad():
            next_logits, mask = self.target.logits_and_mask(batch.next_observations)
            targets = categorical_target(batch.rewards, batch.terminated, next_logits, self.args.gamma, *support, mask)
        logits = chosen_logits(self.network.logits(batch.observations), batch.actions)
        loss = cross_entropy(targets, logits).mean()
        return loss, {"losses/loss": loss, "losses/q_values": expected_values(logits, *support).mean()}

    def descend(self, batch: Transitions, ends: Tensor) -> dict[str, Tensor]:
        loss, metrics = self.loss(batch, ends)
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), self.args.max_grad_norm)
        self.optimizer.step()
        return {tag: values.detach() for tag, values in metrics.items()}

    def update(self, batches: Transitions, learning_rate: float) -> dict[str, Tensor]:
        """One step for each batch. Fields are (batches, batch_size, ...). Returns the last step's metrics."""
        batches = self.normalizer.batches(batches)
        set_learning_rate(self.optimizer, learning_rate)
        *tensors, ends = to_device([*batches, self.support.ends()], self.device)  # As floats, they would recompile.
        for fields in zip(*tensors):
            metrics = self.step(Transitions(*fields), ends)
        self.updates += len(batches.rewards)
        return metrics

    def sync_target(self) -> None:
        move_target(self.target, self.network, self.args.tau)

    @torch.no_grad()
    def fingerprint(self, observations: np.ndarray) -> Any:
        """A checkpoint keeps these outputs, and whatever loads it must give them again."""
        observations = self.normalizer.observations(observations)
        return self.network(torch.from_numpy(observations).to(self.device))

    def state(self) -> dict[str, Any]:
        return {
            "learner": export_learner(self),
            "updates": self.updates,
            "generator": self.generator.bit_generator.state,
            "normalizer": self.normalizer.state(),
            "support": self.support.state(),
        }

    def load(self, state: dict[str, Any]) -> None:
        import_learner(self, state["learner"])
        self.support.load(state.get("support", {}))
        self.updates = state["updates"]
        self.generator.bit_generator.state = state["generator"]
        self.normalizer.load(state["normalizer"])


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, or go on with the run in `args.run_dir`. Returns result.json's entries and `run_dir`."""
    with Run(args) as run:
        if run.finished:
            return run.result()
        global_step = run.first_step
        # The envs' seeds derive from this name, so a resumed run doesn't meet its first episodes again.
        envs = run.enter_context(Envs(args, args.num_envs, f"training from {global_step}"))
        agent = Agent(args, envs.spaces)
        replay = make_replay(args, envs.spaces)
        logger = run.start(agent, replay=replay)
        metrics: dict[str, Any] = {}
        exploration_steps = args.exploration_fraction * args.total_timesteps

        while global_step < args.total_timesteps:
            epsilon = linear_schedule(args.start_e, args.end_e, exploration_steps, global_step)
            transitions, episodes = envs.step(agent.act(envs.observations, epsilon))
            replay.add(transitions)
            agent.normalizer.add(transitions)
            agent.support.add(transitions)
            previous_step = global_step
            global_step += args.num_envs
            for env_index, episode in episodes.items():  # The index gives each episode a step of its own.
                logger.log_episode(episode, global_step - args.num_envs + env_index)

            remaining = 1 - previous_step / args.total_timesteps
            learning_rate = args.learning_rate * (remaining if args.anneal_lr else 1)
            since = max(previous_step, args.learning_starts)  # Nothing is due for the steps before learning starts.
            rounds = times_due(args.train_frequency, since, global_step)
            for batches in sample_in_groups(replay, rounds * args.gradient_steps):  # A few at a time, to bound memory.
                metrics = agent.update(batches, learning_rate)
            for _ in range(times_due(args.target_network_frequency, since, global_step)):
                agent.sync_target()

            if times_due(args.log_frequency, previous_step, global_step) or global_step >= args.total_timesteps:
                schedules = {"charts/epsilon": epsilon, "charts/learning_rate": learning_rate}
                ends = dict(zip(["charts/v_min", "charts/v_max"], agent.support.ends()))
                logger.log_metrics(metrics | schedules | ends, global_step)
            run.safe_point(global_step)  # Saves and evaluates when due, and stops if asked to.

        return run.finish(global_step)


# ---- Plumbing for torch: written by plainrl 0.3.0, checksum b9285d8f41 ----

ABOVE_THE_FOLD = {} if "SCRIPT" in globals() else dict(globals())  # A reload starts with both halves' names.

import collections
import contextlib
import errno
import functools
import hashlib
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import json
import math
import os
import random
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from operator import getitem
from statistics import fmean
from types import SimpleNamespace
from typing import IO, Annotated, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

import filelock
import gymnasium as gym
import psutil
import tyro
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

# ---- Errors ----


class RunError(Exception):
    """A fault whose message says it all, so the command line shows it without a traceback."""

    flags: tuple[str, ...] = ()  # The fields of `Args` that are at fault. A sweep points to where they were set.


def refusal(message: str, *flags: str) -> Any:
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


def extra(module: str, needed_by: str) -> Any:
    """The one door to the plainrl package. A flag opens it, so merely installing plainrl changes no run."""
    fault = f"{needed_by} needs the plainrl package. In a clone of its repository, run: pip install ."
    require(importlib.util.find_spec("plainrl"), fault)
    return importlib.import_module("plainrl.extras").load(module, RunError)


# ---- Envs that are not registered ----


class MakerName(str):
    """What `Args` makes of a function or class that was given as `env_id`: a name for config.json, which holds it."""

    maker: Any


def name_maker(maker: Any) -> MakerName:
    plain = getattr(maker, "func", maker if hasattr(maker, "__qualname__") else type(maker))
    digest = hashlib.sha256(re.sub(r" at 0x\w+", "", repr(maker)).encode()).hexdigest()[:8]  # Of a partial's arguments.
    name = MakerName(f"{plain.__module__}:{plain.__qualname__}" + ("" if plain is maker else f"<{digest}>"))
    name.maker = maker
    return name


def find_maker(env_id: str) -> Any:
    """The class or function that --env-id names, or None. If it is registered under its own name, that goes first."""
    module, colon, name = env_id.partition(":")
    if hasattr(env_id, "maker") or not colon:
        return getattr(env_id, "maker", None)
    require("<" not in name, f"{env_id} can't be imported. From Python, pass that function as env_id.", "env_id")
    if module not in sys.modules:
        sys.path.insert(0, str(Path.cwd()))
    with explaining(
        f"Can't import {env_id}: check --env-id, or pip install its package.",
        ModuleNotFoundError,
        ValueError,
        flags=("env_id",),
    ):
        maker = getattr(importlib.import_module(module), name, None)
    entry_points = maker, f"{getattr(maker, '__module__', module)}:{name}"
    registered = any(spec.name == name and spec.entry_point in entry_points for spec in gym.registry.values())
    return maker if callable(maker) and not (registered or name in gym.registry) else None


# ---- Flags, and the seeds and schedules that derive from them ----

Numbers = TypeVar("Numbers")
Positive = Annotated[Numbers, "positive"]
Signed = Annotated[Numbers, "signed"]
ZeroToOne = Annotated[float, "fraction"]


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def checked_value(name: str, value: Any, hint: Any, rules: tuple[Any, ...]) -> Any:
    """A value from Python or JSON, as the command line would have given it."""
    kinds = get_args(hint) or (hint,)
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    fault = f"{as_flag(name)} is {value}, but must be"
    if isinstance(value, list | tuple):
        return tuple(checked_value(name, member, hint, rules) for member in value)
    require(get_origin(hint) is not Literal or value in kinds, f"{fault} one of {kinds}.", name)
    if isinstance(value, int | float):
        require(math.isfinite(value), f"{fault} finite.", name)
        require(value > 0 or "positive" not in rules, f"{fault} above 0.", name)
        require(value >= 0 or "signed" in rules, f"{fault} 0 or more.", name)
        require(value <= 1 or "fraction" not in rules, f"{fault} 1 or less.", name)
    if isinstance(value, float) and int in kinds and float not in kinds:
        require(value.is_integer(), f"{fault} a whole number.", name)
        return int(value)
    if isinstance(value, str | Path):
        return Path(value) if Path in kinds else os.fspath(value)
    return value


def as_json(name: str, options: dict[Any, Any]) -> str:
    """The env is made from what config.json records, so that must give the same values back."""
    options = {key: value.item() if isinstance(value, np.generic) else value for key, value in options.items()}
    fault = f"{name} takes only JSON's types, with lists for tuples. Make the env in a function, and pass it as env_id."
    with explaining(fault, TypeError, flags=(name,)):
        require(json.loads(text := json.dumps(options)) == options, fault, name)
    return text


def check_flags(args: Any) -> None:
    """Numbers must fit their types. Only those that are `Signed`, or negative by default, may be below 0."""
    if callable(args.env_id):
        object.__setattr__(args, "env_id", name_maker(args.env_id))
    annotated = get_type_hints(type(args), include_extras=True)
    hints = get_type_hints(type(args))
    for name, value in vars(args).items():
        rules = getattr(annotated.get(name), "__metadata__", ())
        default = getattr(type(args), name, None)
        rules += ("signed",) if isinstance(default, int | float) and default < 0 else ()
        object.__setattr__(args, name, checked_value(name, value, hints.get(name), rules))  # Args is frozen.
    for name in "env_kwargs", "eval_env_kwargs":
        if isinstance(options := getattr(args, name), dict):
            object.__setattr__(args, name, as_json(name, options))
        with explaining(as_flag(name) + """ must be JSON, like '{"key": 1}'.""", ValueError, AttributeError):
            limit = json.loads(getattr(args, name)).get("max_episode_steps", 1)
        require(type(limit) is int and limit > 0, f"max_episode_steps is {limit!r}, but must be a count above 0.", name)


def derive_seeds(seed: int, stream: str, count: int = 1) -> list[int]:
    """Independent seeds for each named stream. They have 31 bits, which is all that EnvPool takes."""
    sequence = np.random.SeedSequence(seed, spawn_key=tuple(stream.encode()))
    return (sequence.generate_state(count) >> 1).tolist()


def seeded_globals(seed: int) -> contextlib.ExitStack:
    """Many an env draws from the global generators. After the `with` block they go on as if it had never been."""
    stack = contextlib.ExitStack()
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())))
        torch.default_generator.manual_seed(seed)
    return stack


def times_due(frequency: int | None, previous_step: int, global_step: int) -> int:
    """The multiples of `frequency` crossed, so that work per transition doesn't depend on --num-envs."""
    return max(0, global_step // frequency - previous_step // frequency) if frequency else 0


# ---- Memory ----


def require_memory(size: int, what: str, flag: str) -> None:
    free = psutil.virtual_memory().available
    fault = f"{what} needs {size / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB is free. Lower {as_flag(flag)}."
    require(size <= free, fault, flag)


def require_rollout_memory(args: Any, spaces: Any) -> None:
    """At the peak of an update, each observation is held about ten times over, and each output four times."""
    step_bytes = 10 * spaces.observation_size * np.dtype(spaces.dtype).itemsize + 4 * spaces.action_size * 4
    require_memory(step_bytes * args.num_envs * args.num_steps, "A rollout", "num_steps")


# ---- Transitions ----


@dataclasses.dataclass(frozen=True)
class Info:
    """The entries that `Envs(..., info=keys)` asked for. A key gives its array, and any other index rows of all."""

    entries: dict[str, Any]

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, str):
            return self.map(lambda array: array[index])
        if index not in self:
            raise refusal(f"The transitions carry no {index}. Ask for it, as in Envs(..., info=({index!r},)).")
        return self.entries[index]

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def __iter__(self) -> Iterator[Info]:
        """Its rows, so that it zips with the other fields. With no entry, it lasts as long as they do."""
        rows = zip(*self.entries.values()) if self.entries else itertools.repeat(())
        return (Info(dict(zip(self.entries, row))) for row in rows)

    def map(self, change: Callable[[Any], Any]) -> Info:
        return Info({key: change(array) for key, array in self.entries.items()})


class Transitions(NamedTuple):
    observations: Any
    actions: Any  # As the agent gave them: neither clipped nor rescaled.
    rewards: Any
    next_observations: Any  # At an episode's end, its final observation and never the next one's first.
    terminated: Any
    truncated: Any
    info: Any = Info({})  # Of the step itself, and never of a reset.


def pick_info(info: dict[str, Any], keys: Sequence[str], *batch: int) -> Info:
    """From one env's info, or a batch's. As float32, and with no axis for a single number, so that none broadcasts."""
    entries = {}
    for key in keys:
        if info.get(key) is None:
            raise refusal(f"This script needs {key} in the info of every step, but the env gave {[*info]}.", "env_id")
        values = info[key] if batch and hasattr(info[key], "dtype") else np.asarray(info[key])
        if getattr(values.dtype, "kind", "f") not in "biuf":
            raise refusal(f"The info's {key} is {info[key]!r:.200}, but must be a number or an array.", "env_id")
        values = values.float() if hasattr(values, "float") else values.astype(np.float32)
        entries[key] = values.reshape(batch) if math.prod(values.shape) == math.prod(batch) else values
    return Info(entries)


def stack_steps(steps: Sequence[Any], stack: Callable[[Any], Any] = np.array) -> Any:
    """Named tuples of arrays (envs, ...) -> one such tuple, of arrays (steps, envs, ...)."""
    if isinstance(steps[0], Info):
        return Info({key: stack([info[key] for info in steps]) for key in steps[0].entries})
    fields = [stack_steps(field, stack) if isinstance(field[0], Info) else stack(field) for field in zip(*steps)]
    return type(steps[0])(*fields)


# ---- Spaces ----

FOR_IMAGES = "--encoder mlp would flatten the env's image, but a convolutional encoder"  # Needs the package.


def parts_of(space: gym.Space, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    """The spaces within Dicts and Tuples, in the order of gym.spaces.flatten, by the keys that lead to each."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return {path: space}
    members = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
    return {inner: part for key, member in members for inner, part in parts_of(member, (*path, key)).items()}


def flattens(space: Any) -> bool:
    """Text could be flattened, but into the numbers of its letters, which no network here can read."""
    too_many = hasattr(space, "start") and gym.spaces.flatdim(space) > 500_000
    require(not too_many, f"The env's observation has {space}, and the limit is 500,000 choices.", "env_id")
    known = type(space).is_np_flattenable is not gym.Space.is_np_flattenable  # The base class's raises.
    return known and space.is_np_flattenable and not isinstance(space, gym.spaces.Text)


def flatten_part(space: Any, value: Any) -> np.ndarray:
    if isinstance(space, gym.spaces.Box):
        return np.asarray(value, np.float32).reshape(space.low.size)
    if isinstance(space, gym.spaces.Discrete):  # `contains` would take as long as the env's step.
        inside = 0 <= value - space.start < space.n
    else:
        inside = space.shape is None or np.asarray(value, space.dtype) in space
    if not inside:  # Gymnasium would flatten -1 as the last choice.
        raise ValueError(f"{value} is outside {space}")
    return np.asarray(gym.spaces.flatten(space, value), np.float32)


def height_axes(space: Any, stack_size: int = 0) -> list[int]:
    """Where an image's height could stand, with its width next. Nowhere in a vector, a stack of them or a table."""
    if not isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary) or not 2 <= len(space.shape) <= 4:
        return []
    bounds = np.array([space.low, space.high]) if isinstance(space, gym.spaces.Box) else np.zeros((2, *space.shape))
    first = int(space.shape[0] == stack_size or len(space.shape) == 4)  # After the axis of the frames.
    square, oblong = 4, 5  # The shortest sides.
    if len(space.shape) - first == 2:  # With no channels it may be a table, the more so in a dtype that no camera has.
        camera = space.dtype.kind != "f" and space.dtype.itemsize <= 2
        square, oblong = (5, 5) if camera else (8, 12 if (bounds >= 0).all() else 24)
    axes = []
    for axis in range(first, len(space.shape) - 1):
        short, long = sorted(space.shape[axis : axis + 2])
        if short >= (square if short == long else oblong) and long <= 8 * short:
            pixels = np.moveaxis(bounds, (axis + 1, axis + 2), (0, 1))
            axes += [axis] if (pixels == pixels[0, 0]).all() else []  # A table's columns have bounds of their own.
    return axes


def action_box(space: Any) -> Any:
    """Each number of an action, with its range."""
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        counts = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
        return gym.spaces.Box(np.ravel(space.start), np.ravel(space.start + counts - 1), dtype=np.int64)
    require(space.shape is not None, f"This script can't take actions that hold {space}. Wrap the env.", "env_id")
    return gym.spaces.flatten_space(space)


def nest(space: Any, numbers: Any) -> Any:
    """A flat action as the Tuple or Dict that the env takes."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        numbers = numbers.astype(space.dtype)
        return numbers[0] if isinstance(space, gym.spaces.Discrete) else numbers.reshape(space.shape)
    members = {}
    for key, member in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
        size = sum(math.prod(part.shape) for part in parts_of(member).values())
        members[key] = nest(member, numbers[:size])
        numbers = numbers[size:]
    return members if isinstance(space, gym.spaces.Dict) else tuple(members.values())


def mask_arrays(mask: Any) -> list[np.ndarray]:
    if isinstance(mask, tuple | list) and mask and not np.isscalar(mask[0]):
        return [array for part in mask for array in mask_arrays(part)]
    return [np.asarray(mask)]


class Spaces:
    """An agent sees flat rows: the observation's `parts` as a vector, and then if masked a 0 or 1 for each action.

    It counts choices from 0, and acts within [-1, 1] wherever the env has bounds.
    """

    dtype: type = np.float32
    images: tuple[Any, ...] = ()  # Those that go through convolutions.
    image_paths: Sequence[Any] = ()
    inputs: Mapping[Any, Any] = {}  # Under --critic-obs-keys, the features that the "actor" and the "critic" see.
    blanks: Mapping[str, Any] = {}  # Stand-ins for the parts that the critic alone sees.

    def __init__(self, env: Any, keys: Sequence[str] = (), masked: bool = False) -> None:
        """`masked` counts only for discrete actions."""
        self.read_actions(env.action_space)
        self.masked = masked = masked and "discrete" in self.action_kind
        offered = list(env.observation_space) if isinstance(env.observation_space, gym.spaces.Dict) else []
        require({*keys} <= {*offered}, f"--obs-keys has {[*keys]}, but the observation has {offered}.", "obs_keys")
        unseen = {*offered} - {*(keys or offered)} | ({"action_mask"} if masked else set())
        self.parts = {path: part for path, part in parts_of(env.observation_space).items() if not unseen & {*path[:1]}}
        odd = [path for path, part in self.parts.items() if not flattens(part)]
        rest = " ".join(str(key) for key in offered if key not in unseen | {path[0] for path in odd})
        cure = f"Choose its parts with --obs-keys {rest}" if rest else "Wrap the env"
        require(not odd, f"Can't flatten {env.observation_space!s:.300}. {cure}.", "env_id", "obs_keys")
        self.has_mask_part = "action_mask" in offered
        self.vector_size = sum(map(gym.spaces.flatdim, self.parts.values()))
        self.observation_size = self.vector_size + masked * self.action_size
        stacks = isinstance(env, gym.Env) and env.has_wrapper_attr("stack_size")
        size = env.get_wrapper_attr("stack_size") if stacks else 0
        self.stack_size = int(size) if isinstance(size, int | np.integer) else 0  # As FrameStackObservation has it.
        # The flags that would give these same rows from the spaces alone, with no look at the env behind them.
        self.settled: dict[str, Any] = {"encoder": "mlp"}

    @functools.cached_property
    def columns(self) -> dict[Any, slice]:
        """Where each part of a Dict or a Tuple lies in a row. If rows are bytes, in `vector(rows)`, with no image."""
        paths = [path for path in self.parts if path and not (self.dtype is np.uint8 and path in self.image_paths)]
        ends = [0, *itertools.accumulate(gym.spaces.flatdim(self.parts[path]) for path in paths)]
        starts = {path[0]: ends[index] for index, path in reversed(list(enumerate(paths)))}
        return {path[0]: slice(starts[path[0]], end) for path, end in zip(paths, ends[1:])}

    def select(self, features: Any, role: str | None) -> Any:
        return features[..., self.inputs[role]] if role in self.inputs else features

    def needs_encoder(self, encoder: str, layouts: Sequence[str] = ()) -> bool:
        if encoder != "auto" or layouts:
            return encoder != "mlp"
        return any(height_axes(part, self.stack_size) for path, part in self.parts.items() if "action_mask" not in path)

    def read_actions(self, space: Any) -> None:
        """`action_space` is the env's own, or for a Tuple or a Dict the Box of all its numbers."""
        self.env_action_space = space
        self.action_parts = parts_of(space)
        boxes = [action_box(part) for part in self.action_parts.values()]
        fault = f"This script can't take {space!s:.300}. Wrap the env, so that all of an action is choices or floats."
        require(len({box.dtype.kind == "f" for box in boxes}) == 1, fault, "env_id")
        box: Any = gym.spaces.flatten_space(gym.spaces.Tuple(boxes))
        self.action_space = space = self.action_parts.get((), box)
        self.choices: tuple[int, ...] = ()  # Of each part of a multi_discrete action. Each is padded to the longest.
        if box.dtype.kind == "f":
            endless = min(1e18, float(np.finfo(box.dtype).max))  # Envs also write "no bound" as a huge number.
            bounded = (space.low > -endless) & (space.high < endless)  # Any other dimension is passed on as it is.
            self.offset = np.where(bounded, space.high, 1) / 2 + np.where(bounded, space.low, -1) / 2
            self.scale = np.where(bounded, space.high, 1) / 2 - np.where(bounded, space.low, -1) / 2
            self.action_kind = "bounded" if bounded.all() else "unbounded"
            self.action_size = box.low.size
            return
        sizes = tuple(int(high) - int(low) + 1 for low, high in zip(box.low, box.high))
        self.offset = box.low.reshape(space.shape)
        self.choices = () if isinstance(space, gym.spaces.Discrete) else sizes
        self.action_kind = "multi_discrete" if self.choices else "discrete"
        self.action_size = len(sizes) * max(sizes)
        require(self.action_size <= 500_000, f"The env has {self.action_size:,} actions, and the limit is 500,000.")
        self.real_choices = np.ravel(np.arange(max(sizes)) < np.array(sizes)[:, None])  # Outputs that aren't padding.

    def env_actions(self, actions: Any) -> Any:
        """A batch of the agent's actions, in the shape and units of `action_space`."""
        space = self.action_space
        actions = actions.reshape(len(actions), *space.shape)
        if "discrete" in self.action_kind:
            return (actions + self.offset).astype(space.dtype)
        return (actions * self.scale + self.offset).clip(space.low, space.high).astype(space.dtype)

    def nested(self, action: Any) -> Any:
        """One of those, as the env takes it."""
        return action if () in self.action_parts else nest(self.env_action_space, action)

    def row(self, observation: Any, mask: Any = None, terminated: bool = False) -> np.ndarray:
        try:
            pieces = self.pieces(observation)
            if self.masked:
                given = observation["action_mask"] if mask is None and self.has_mask_part else mask
                pieces.append(np.ones(self.action_size, np.float32) if terminated else self.mask_piece(given))
        except (ValueError, TypeError, LookupError) as error:
            if terminated:  # That observation is never learned from.
                return np.zeros(self.observation_size, self.dtype)
            raise refusal(f"The env's observation doesn't fit its space. Correct either. ({error!s:.200})") from error
        return self.join(pieces)

    def pieces(self, observation: Any) -> list[np.ndarray]:
        return [flatten_part(part, functools.reduce(getitem, path, observation)) for path, part in self.parts.items()]

    def join(self, pieces: list[np.ndarray]) -> np.ndarray:
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def mask_piece(self, mask: Any) -> np.ndarray:
        fault = "The agent obeys a mask, and needs one at every step: from the env, or as policy(observation, mask)."
        require(mask is not None, f"{fault} --no-action-mask does without.", "action_mask")
        if isinstance(mask, Mapping):
            mask = [functools.reduce(getitem, path, mask) for path in self.action_parts]
        arrays = mask_arrays(mask)
        needed = sum(self.choices) or self.action_size
        given = sum(array.size for array in arrays)
        if self.has_mask_part and given > needed and arrays[0].shape != self.choices:  # Of a stack, the newest holds.
            arrays = [array[-1] if array.ndim > 1 else array for array in arrays]
        legal = np.concatenate(arrays, axis=None) != 0
        fault = f"The action mask has {given} entries, but needs {needed}. --no-action-mask ignores it."
        require(len(legal) == needed, fault, "action_mask")
        piece = np.zeros(self.action_size, np.float32)
        piece[self.real_choices] = legal
        fault = "The env's action mask allows nothing, though the episode has not terminated. End it, or allow a no-op."
        require(piece.reshape(len(self.choices) or 1, -1).any(-1).all(), fault)
        return piece

    def vector(self, rows: np.ndarray) -> np.ndarray:
        return rows[..., : self.vector_size]

    def with_vector(self, rows: np.ndarray, vector: np.ndarray) -> np.ndarray:
        rows = rows.copy()
        self.vector(rows)[:] = vector
        return rows

    def mask(self, rows: np.ndarray) -> np.ndarray:
        return rows[..., self.vector_size :] > 0

    def checked(self, rows: Any, batched: bool = False) -> np.ndarray:
        array: np.ndarray = np.asarray(rows, self.dtype)
        if array.shape[-1:] != (self.observation_size,) or (batched and array.ndim != 2):
            raise refusal(f"The agent takes observations of shape (envs, {self.observation_size}), not {array.shape}.")
        return array


# ---- Episodes ----


class Tally:
    """The raw return, the length and the --log-info values of each env's episode so far."""

    def __init__(self, count: int, keys: Sequence[str]) -> None:
        self.keys = keys
        self.returns = np.zeros(count)
        self.lengths = np.zeros(count, int)
        self.values: dict[tuple[int, str], list[float]] = collections.defaultdict(list)  # By env index and key.

    def add(self, rewards: np.ndarray, info: dict[str, Any]) -> None:
        """A step of every env. Each entry of `info` is (envs,), with NaN where an env gave none."""
        self.returns += rewards
        self.lengths += 1
        for key in info.keys() & self.keys:
            require(np.ndim(info[key]) == 1, f"--log-info {key} must be one number.")
            for index in np.flatnonzero(~np.isnan(info[key])).tolist():
                self.values[index, key].append(float(info[key][index]))

    def close(self, index: int) -> dict[str, float]:
        """The scalars of this env's episode, by tag. Its next episode starts from 0."""
        scalars = {"charts/episodic_return": self.returns.item(index)}
        scalars["charts/episodic_length"] = self.lengths.item(index)
        self.returns[index] = self.lengths[index] = 0
        for key in self.keys:
            if values := self.values.pop((index, key), None):
                scalars |= {f"info/{key}": fmean(values), f"info_last/{key}": values[-1]}
                scalars[f"info_sum/{key}"] = math.fsum(values)
            else:
                warnings.warn(f"--log-info {key}: an episode ended without this key in any step.", stacklevel=1)
        return scalars


# ---- Envs ----

# Where the agent's rewards and endings are not the env's own, as at a lost life, a vector env's info says so.
OWN_REWARD = "episode/own_reward"  # At a step.
GOES_ON = "episode/goes_on"  # At a reset.


class VectorEnvs(contextlib.ExitStack):
    """Envs that are reset by hand, so that no reset is ever taken for a transition."""

    own_limit = 0  # The env's own limit on an episode's steps, where an evaluation has found one.

    def __init__(
        self, args: Any, count: int, stream: str, max_steps: float = math.inf, info: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.args = args
        self.info_keys = (info,) if isinstance(info, str) else tuple(info)
        self.info_shapes: dict[str, tuple[int, ...]] = {}
        self.options = json.loads(args.env_kwargs)
        if args.capture_video:
            self.options |= extra("videos", "--capture-video").render_options(args)
        self.max_steps = min(max_steps, self.options.get("max_episode_steps", math.inf))  # Some envs ignore theirs.
        self.tally = Tally(count, args.log_info)
        self.stepping = False  # Still true after an env has failed.
        seeds: Any = derive_seeds(args.seed, stream, count)
        with contextlib.ExitStack() as stack:
            stack.enter_context(seeded_globals(seeds[0]))
            self.vector, self.spaces = self.open(seeds)
            stack.callback(self.vector.close)
            if args.capture_video:
                extra("videos", "--capture-video").require_frames(self.vector)
            self.observations = self.finite(self.vector.reset(seed=seeds)[0])
            self.push(stack.pop_all())

    def open(self, seeds: list[int]) -> tuple[Any, Any]:
        """A vector env that gives what the agent sees, with one env for each seed, and its spaces."""
        raise NotImplementedError

    def finite(self, rows: np.ndarray, terminated: Any = False) -> np.ndarray:
        """An observation after termination has no value, but a NaN in it would spread."""
        if rows.dtype.kind == "f" and not np.isfinite(rows).all():
            rows[terminated] = 0
            require(np.isfinite(rows).all(), "The env gave an observation that is not finite.")
        return rows

    def carried(self, info: dict[str, Any]) -> Info:
        picked = pick_info(info, self.info_keys, len(self.observations))
        for key, values in picked.entries.items():
            sound = self.info_shapes.setdefault(key, values.shape) == values.shape and np.isfinite(values).all()
            require(sound, f"The info's {key} must be finite, and have the same shape at every step.")
        return picked

    def step(self, actions: np.ndarray) -> tuple[Transitions, dict[int, dict[str, float]]]:
        """Step every env, then reset those that ended. Also gives their episodes' scalars, by env index."""
        require(np.isfinite(actions).all(), "An action is not finite. Try a lower learning rate.")
        self.stepping = True
        rows, rewards, terminated, truncated, info = self.vector.step(self.spaces.env_actions(actions))
        require(np.isfinite(rewards).all(), "The env gave a reward that is not finite.")
        self.tally.add(info.get(OWN_REWARD, rewards), info)
        cut_off = self.tally.lengths >= self.max_steps
        truncated = truncated | cut_off
        after = self.finite(rows, terminated)
        rewards = rewards.astype(np.float32)
        transitions = Transitions(self.observations, actions, rewards, after, terminated, truncated, self.carried(info))
        self.observations = after.copy()
        ended = terminated | truncated
        episodes = {}
        if ended.any():
            rows, info = self.vector.reset(options={"reset_mask": ended})
            self.observations = self.finite(rows)
            over = ended & (cut_off | np.logical_not(info.get(GOES_ON, False)))
            episodes = {index: self.tally.close(index) for index in over.nonzero()[0].tolist()}
        self.stepping = False
        return transitions, episodes


# ---- Gymnasium ----

ENVS_IN_USE: set[int] = set()  # For each open RowEnv, the id of the object beneath its wrappers.


def one_number(value: Any, what: str) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise refusal(f"The env's {what} is {value!r:.200}, but must be one number. Wrap the env to make it one.")
    return float(array.item())


def offered_mask(env: gym.Env, info: dict[str, Any]) -> Any:
    if "action_mask" in info or not env.has_wrapper_attr("action_masks"):
        return info.get("action_mask")
    masks = env.get_wrapper_attr("action_masks")
    return masks() if callable(masks) else masks


class RowEnv(gym.Wrapper):
    """Gives rows, and only the info that is asked for, as floats, since a vector env casts to the first dtype."""

    def __init__(self, env: gym.Env, args: Any, read_spaces: Any, seed: int, carried: Sequence[str]) -> None:
        super().__init__(env)
        self.carried = carried
        self.keys = (*args.log_info, OWN_REWARD) if args.env_wrappers else args.log_info
        self.spaces = read_spaces(args, env)
        # Only a reset shows whether the info has a mask. It stands for the first, so that the env meets no other.
        self.first = env.reset(seed=seed) if self.spaces.masked and not self.spaces.has_mask_part else None
        self.offers_none = bool(self.first and offered_mask(env, self.first[1]) is None)
        if self.offers_none:
            self.spaces = read_spaces(args, env, may_offer_mask=False)
        self.observation_space = gym.spaces.Box(0, 1, (self.spaces.observation_size,), self.spaces.dtype)
        self.action_space = self.spaces.action_space
        ENVS_IN_USE.add(id(env.unwrapped))
        self.release = weakref.finalize(self, ENVS_IN_USE.discard, id(env.unwrapped))

    def row(self, observation: Any, info: dict[str, Any], terminated: bool) -> np.ndarray:
        if self.offers_none and info.get("action_mask") is not None:
            raise refusal("The env gave no action mask at its first reset. Give one there, or add --no-action-mask.")
        asks = self.spaces.masked and not (terminated or self.spaces.has_mask_part)
        return self.spaces.row(observation, offered_mask(self.env, info) if asks else None, terminated)

    def reset(self, **options: Any) -> Any:
        observation, info = self.first or self.env.reset(**options)
        self.first = None
        return self.row(observation, info, False), {GOES_ON: True} if info.get(GOES_ON) else {}

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(self.spaces.nested(action))
        reward = reward if isinstance(reward, float) else one_number(reward, "reward")
        logged = {key: math.nan if info.get(key) is None else one_number(info[key], key) for key in self.keys}
        logged = pick_info(info, self.carried).entries | logged if self.carried else logged
        return self.row(observation, info, terminated), reward, terminated, truncated, logged

    def close(self) -> None:
        self.release()
        self.env.close()


def load_plugins(env_id: str) -> None:
    """MinAtar, for one, still expects Gymnasium to do this."""
    if "/" in env_id and env_id not in gym.registry:
        for plugin in importlib.metadata.entry_points(group="gymnasium.envs", name=env_id.partition("/")[0]):
            plugin.load()()


def make_bare_env(env_id: str, options: dict[str, Any], **for_gymnasium: Any) -> gym.Env:
    load_plugins(env_id)
    if not (maker := find_maker(env_id)):
        require(env_id.count(":") < 2, "--env-id must look like Env-v0, module:Env-v0 or module:name.", "env_id")
        return gym.make(env_id, **for_gymnasium | options)
    fault = f"{env_id} must be a subclass of gymnasium.Env, or a function that makes one."
    require(not isinstance(maker, type) or issubclass(maker, gym.Env), fault, "env_id")
    env = maker(**{key: value for key, value in options.items() if key != "max_episode_steps"})
    require(isinstance(env, gym.Env), fault, "env_id")
    env = env if for_gymnasium else gym.wrappers.PassiveEnvChecker(env)
    return gym.wrappers.TimeLimit(env, options["max_episode_steps"]) if "max_episode_steps" in options else env


def make_env(args: Any, options: dict[str, Any], read_spaces: Any, seed: int, carried: Sequence[str] = ()) -> RowEnv:
    try:
        env = make_bare_env(args.env_id, options)
    except (gym.error.Error, ModuleNotFoundError, TypeError) as error:
        if isinstance(error, TypeError) and not any(f"argument '{key}'" in str(error) for key in options):
            raise  # The env's own bug, not a misspelt option.
        cure = "It is in the extra gymnasium[box2d]. Where it has no wheel, EnvPool has its own: --env-backend envpool."
        require("Box2D is not installed" not in str(error), f"{args.env_id} needs Box2D. {cure}", "env_id")
        fault = f"Can't make {args.env_id}: check --env-id, --env-kwargs and --env-backend. {error}"
        is_game = args.env_id not in gym.registry and re.search("^ALE/|NoFrameskip|-v5$", args.env_id)
        raise refusal(f"{fault} For Atari, use ppo_atari.py." if is_game else fault, "env_id", "env_kwargs") from error
    fault = f"{args.env_id} gives the same object each time that it is made. Use a function that makes a new env."
    require(id(env.unwrapped) not in ENVS_IN_USE, fault, "env_id")
    for offset, name in enumerate(["observation_space", "action_space"], 1):  # Many an env samples its own spaces.
        if isinstance(getattr(type(env.unwrapped), name, None), gym.Space):  # Its instances would share a stream.
            setattr(env.unwrapped, name, copy.deepcopy(getattr(env.unwrapped, name)))
        getattr(env, name).seed(2 * seed + offset)
    if args.env_wrappers:
        env = extra("wrappers", "--env-wrappers").WrappedEnv(env, args.env_wrappers, seed)
    cure = "Drop it. --norm-obs does the same, and is saved. RescaleObservation keeps no statistics."
    fault = f"The env is wrapped in NormalizeObservation, whose statistics a saved agent would lack. {cure}"
    require(not env.has_wrapper_attr("obs_rms"), fault, "env_wrappers")
    return RowEnv(env, args, read_spaces, seed, carried)


def exists_only_as_a_batch(env_id: str) -> bool:
    if maker := find_maker(env_id):
        return isinstance(maker, type) and issubclass(maker, gym.vector.VectorEnv)
    spec = gym.registry.get(env_id.rpartition(":")[2])
    return bool(spec and not spec.entry_point)


class GymnasiumEnvs(VectorEnvs):
    action_kinds: tuple[str, ...]  # Those that the agent can take.

    def __init__(self, args: Any, count: int, stream: str, *options: Any, **keywords: Any) -> None:
        self.trains = stream != "evaluation"
        super().__init__(args, count, stream, *options, **keywords)
        if self.trains and self.spaces.images:
            with contextlib.ExitStack() as stack:
                stack.push(self)
                self.spaces.survey(self, derive_seeds(args.seed, stream, count))
                stack.pop_all()

    @classmethod
    def read_spaces(cls, args: Any, env: Any, may_offer_mask: bool = True) -> Spaces:
        if vars(args).get("critic_obs_keys"):
            return extra("critics", "--critic-obs-keys").read_spaces(cls.read_spaces, args, env, may_offer_mask)
        spaces = Spaces(env, args.obs_keys, may_offer_mask and "discrete" in cls.action_kinds and args.action_mask)
        spaces.settled |= {} if may_offer_mask else {"action_mask": False}
        cure = {"discrete": "dqn.py or ppo.py", "bounded": "sac.py or ppo.py"}.get(spaces.action_kind, "ppo.py")
        fault = f"This script can't take {args.env_id}'s actions, {env.action_space}. Use {cure}."
        require(spaces.action_kind in cls.action_kinds, fault, "env_id")
        convolves = spaces.needs_encoder(args.encoder, args.image_layout)
        return extra("images", FOR_IMAGES).image_spaces(args, spaces) if convolves else spaces

    def open(self, seeds: list[int]) -> tuple[Any, Any]:
        if self.args.env_wrappers:
            sys.path.insert(0, str(Path.cwd()))
        make = functools.partial(make_env, carried=self.info_keys)
        if self.args.env_backend == "vector" or exists_only_as_a_batch(self.args.env_id):
            return extra("vector", f"{self.args.env_id}, a batch env,").open_batch(self, seeds)
        if self.args.env_backend != "gymnasium":
            return extra("envs", "--env-backend").open_envs(self, make, seeds)
        make = functools.partial(make, self.args, self.options, self.read_spaces)
        with contextlib.ExitStack() as stack:
            envs: list[Any] = [stack.enter_context(make(seed)) for seed in seeds]
            if self.trains and self.args.eval_frequency and len(envs) == 1:  # Evaluation will need a second env.
                with seeded_globals(seeds[0]):
                    make(seeds[0]).close()
            fault = "Only some resets of the env give an action mask. Give one at each, or add --no-action-mask."
            require(len({env.spaces.masked for env in envs}) == 1, fault, "action_mask")
            vector = gym.vector.SyncVectorEnv([lambda env=env: env for env in envs], autoreset_mode="Disabled")
            stack.pop_all()
        return vector, envs[0].spaces


# ---- torch ----

MOST_THREADS = torch.get_num_threads()  # One for each core that the process may use, unless OMP_NUM_THREADS is set.


def threads_for(args: Any, input_size: int) -> int:
    """A thread pays for its hand-overs once it has about 4 million of a layer's products to work out."""
    flags = vars(args)
    rollout_size = args.num_envs * flags.get("num_steps", 1)
    batch_size = flags.get("batch_size", rollout_size // flags.get("num_minibatches", 1))
    block_width = 2 * flags.get("critic_width", 0)  # SimbaV2's layers have as many weights as its square.
    width = max([block_width, *flags.get("hidden_sizes", ()), *flags.get("critic_sizes", ())])
    products = batch_size * max(width**2, 128 * input_size)  # A convolution makes about 128 for each pixel.
    return max(1, min(products // 2**22, MOST_THREADS))


def set_up_torch(args: Any, input_size: int = 0) -> torch.device:
    """Seed the first weights, and choose the device. All later noise comes from NumPy, as in the JAX twin."""
    torch.manual_seed(derive_seeds(args.seed, "weights")[0])
    torch.set_num_threads(args.torch_threads or threads_for(args, input_size))
    torch.backends.cudnn.deterministic = args.torch_deterministic
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


def to_device(arrays: Sequence[Any], device: torch.device) -> list[Any]:
    def move(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(device, non_blocking=True)

    return [array.map(move) if isinstance(array, Info) else move(array) for array in arrays]


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    """A parameter group that was added with a rate of its own keeps its proportion to the others."""
    first_rate = optimizer.defaults["lr"]
    for group in optimizer.param_groups:
        proportion = group.setdefault("initial_lr", group["lr"]) / first_rate if first_rate else 1
        group["lr"] = learning_rate * proportion


def compile_step(method: Callable[..., dict[str, Tensor]]) -> Callable[..., dict[str, Tensor]]:
    return extra("compiling", "--compile").CompiledStep(method)


def export_part(part: Any) -> Any:
    """A module, an optimiser, a tensor, or a list or dict of those, as NumPy arrays."""
    if isinstance(part, Tensor):
        return part.numpy(force=True)
    if isinstance(part, list | tuple):
        return [export_part(member) for member in part]
    if isinstance(part, torch.optim.Optimizer):  # Its settings come from the flags, so only its moments are kept.
        return export_part(part.state_dict()["state"])
    members = part.state_dict() if isinstance(part, nn.Module) else part
    return {str(key): export_part(member) for key, member in members.items()}


@torch.no_grad()
def import_part(part: Any, saved: Any) -> None:
    if isinstance(part, Tensor):
        part.copy_(torch.tensor(saved).reshape(part.shape))
    elif isinstance(part, torch.optim.Optimizer):
        moments = {int(index): {key: torch.tensor(saved[index][key]) for key in saved[index]} for index in saved}
        part.load_state_dict(part.state_dict() | {"state": moments})
    elif isinstance(part, nn.Module):
        part.load_state_dict({key: torch.tensor(array) for key, array in saved.items()})
    elif isinstance(part, dict):
        import_part(list(part.values()), [saved[str(key)] for key in part])
    else:
        for member, state in zip(part, saved, strict=True):
            import_part(member, state)


def learner_parts(agent: Any) -> dict[str, Any]:
    """The attributes that `agent.LEARNER` lists, and any other module, parameter or optimiser."""
    for name in agent.LEARNER:
        require(hasattr(agent, name), f"Agent.LEARNER lists {name}, but the agent has no such attribute.")
    kinds = nn.Module | nn.Parameter | torch.optim.Optimizer
    found = [name for name, part in vars(agent).items() if isinstance(part, kinds)]
    return {name: getattr(agent, name) for name in [*agent.LEARNER, *found]}


def export_learner(agent: Any) -> dict[str, Any]:
    return export_part(learner_parts(agent))


def import_learner(agent: Any, saved: dict[str, Any]) -> None:
    import_part(learner_parts(agent), saved)


# ---- The encoder ----


class Encoder(nn.Module):
    """Observations (..., observation_size) -> features (..., size), and which actions are legal, or None if all are."""

    def __init__(self, spaces: Spaces, layer_norm: bool = False, role: str | None = None) -> None:
        super().__init__()
        self.spaces = spaces
        self.role = role  # It gives only what the "actor" or the "critic" sees. If both share it: `spaces.select`.
        self.networks: Any = None
        if spaces.images:
            self.networks = extra("torch_images", "--encoder").ImageNetworks(spaces, layer_norm, role)
        self.width = self.networks.size if self.networks else spaces.vector_size
        self.sizes = {name: len(spaces.select(np.zeros(self.width), name)) for name in (None, "actor", "critic")}
        self.size = self.sizes[role]
        self.register_buffer("real", torch.tensor(spaces.real_choices) if spaces.choices else None, persistent=False)

    def forward(self, observations: Tensor) -> tuple[Tensor, Any]:
        rows = self.networks(observations) if self.networks else observations
        if self.spaces.masked:
            return self.spaces.select(rows[..., : self.width], self.role), rows[..., self.width :] > 0
        return self.spaces.select(rows, self.role), self.real


# ---- Files ----


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Write beside `path`, then rename: a kill leaves the old file or the new. If `durable`, so does a power cut."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)  # In a stranger's folder, it could be a link to any file.
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any], durable: bool = True) -> None:
    with replacing(path, durable) as file:
        file.write(json.dumps(content, indent=2, default=os.fspath).encode())


def save_checkpoint(folder: Path, states: dict[str, Any]) -> None:
    """Each state is JSON, in which an array is the name of an entry of its own. Nothing is pickled."""
    arrays: dict[str, Any] = {}
    spilled: list[Any] = []  # A replay writes its large arrays into files of their own.

    def store(value: Any) -> dict[str, Any]:
        key = f"array_{len(arrays) + 1}"
        arrays[key], node = value.spill(folder, spilled) if hasattr(value, "spill") else (np.asarray(value), {})
        require(np.isfinite(arrays[key]).all(), "A weight is not finite. Try a lower learning rate.")
        return {"$array": key, **node}

    texts: dict[str, Any] = {name: json.dumps(state, default=store) for name, state in states.items()}
    json.loads(
        texts.get("agent", "{}"), parse_constant=lambda word: require(word != "NaN", "A number to be saved is NaN.")
    )
    with replacing(folder / "checkpoint.npz") as file:
        np.savez(file, allow_pickle=False, format=2 if spilled else 1, **arrays, **texts)
    if spilled:
        spilled[0].delete_others(folder, spilled)


def load_state(folder: Path, name: str, load: Callable[[Any], Any] = dict) -> Any:
    """Hand one state of the folder's checkpoint to `load`."""
    path = folder / "checkpoint.npz"
    require(path.exists(), f"{folder} has no checkpoint. Train in a new --run-dir, with --save-model.")

    def restore(node: dict[str, Any]) -> Any:
        if "$array" in node and "chunks" in node:
            return node | {"folder": folder, "dtype": file[node["$array"]].dtype}
        return file[node["$array"]] if "$array" in node else node

    try:
        with path.open("rb") as stream, np.load(stream) as file:
            require(file["format"] in (1, 2), f"format {file['format']} needs a newer script")
            return load(json.loads(file[name].item(), object_hook=restore))
    except Exception as error:  # A user who is told of damage may delete the run, so the machine's faults aren't that.
        fault = f"{path} is damaged, or doesn't fit these flags. Restore a backup, or start afresh in a new --run-dir."
        if isinstance(error, PermissionError | MemoryError) or "out of memory" in str(error).lower():
            fault = f"There is too little memory, or no permission, to load {path}."
        raise refusal(f"{fault} ({type(error).__name__}: {error!s:.400})") from error


# ---- Large arrays in checkpoints ----

CHUNK_BYTES = 2**21


def sync_names(folder: Path) -> None:
    """Have the renames in this folder reach the disk before what counts on them. Not every system can."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        os.fsync(descriptor)


class Chunked:
    """An array in a state. A large one is saved as files named by their hashes, so only what is new is written."""

    def __init__(self, values: Any) -> None:
        self.values = values
        self.names: list[str] = []

    def spill(self, folder: Path, spilled: list[Chunked]) -> tuple[np.ndarray, dict[str, Any]]:
        """What checkpoint.npz holds of it: all, or an empty array for the dtype and the names of the chunks."""
        array = np.asarray(self.values)
        if array.nbytes <= CHUNK_BYTES // 8:
            return array, {}
        (folder / "chunks").mkdir(exist_ok=True)
        length = CHUNK_BYTES // array.itemsize
        for chunk in np.split(array.ravel(), range(length, array.size, length)):
            self.names.append(hashlib.sha256(chunk.data).hexdigest())
            if not (folder / "chunks" / self.names[-1]).exists():
                require(np.isfinite(chunk).all(), "A number to be saved is not finite.")
                with replacing(folder / "chunks" / self.names[-1]) as file:
                    file.write(chunk.data)
        sync_names(folder / "chunks")
        spilled.append(self)
        return np.empty(0, array.dtype), {"shape": array.shape, "chunks": self.names}

    @staticmethod
    def delete_others(folder: Path, spilled: list[Chunked]) -> None:
        """The chunks that the new checkpoint doesn't name."""
        sync_names(folder)
        in_use = {name for array in spilled for name in array.names}
        for path in folder.glob("chunks/*"):
            if re.fullmatch(r"[0-9a-f]{64}(\.partial)?", path.name) and path.name not in in_use:
                path.unlink()


def read_chunked(saved: Any, into: np.ndarray | None = None) -> np.ndarray:
    """What a `Chunked` held. It goes straight `into` its place, so a replay that fits in memory once can resume."""
    if not isinstance(saved, dict):
        array = np.asarray(saved.values if hasattr(saved, "spill") else saved)
        if into is not None:
            into[: len(array)] = array
        return array
    array = np.empty(saved["shape"], saved["dtype"]) if into is None else into[: saved["shape"][0]]
    require(list(array.shape) == saved["shape"], f"an array has the shape {saved['shape']}, and not {array.shape}")
    start = 0
    for name in saved["chunks"]:
        content = (saved["folder"] / "chunks" / name).read_bytes()
        require(hashlib.sha256(content).hexdigest() == name, f"chunks/{name} has changed")
        values = np.frombuffer(content, saved["dtype"])
        array.reshape(-1)[start : start + len(values)] = values
        start += len(values)
    return array


# ---- Replay ----


class ReplayBuffer:
    """The latest --buffer-size transitions, in a ring that is allocated once."""

    def __init__(self, args: Any, spaces: Any, observation: np.dtype | None = None) -> None:
        self.capacity = args.buffer_size
        self.batch_size = args.batch_size
        self.added = 0
        self.generator = np.random.default_rng(derive_seeds(args.seed, "replay"))
        observation = np.dtype((spaces.dtype, (spaces.observation_size,))) if observation is None else observation
        action = np.dtype(np.int64 if spaces.action_kind == "discrete" else (np.float32, (spaces.action_size,)))
        layout = observation, action, np.dtype(np.float32), observation, np.dtype(bool), np.dtype(bool)
        require_memory(self.capacity * sum(dtype.itemsize for dtype in layout), "Replay", "buffer_size")
        self.fields = [np.zeros(self.capacity, dtype) for dtype in layout]  # In the order of `Transitions`.
        self.info = Info({})  # Only the first step shows its entries' shapes.

    def allocate(self, rows: np.ndarray) -> np.ndarray:
        require_memory(self.capacity * rows[:1].nbytes, "Replay's info", "buffer_size")
        return np.zeros((self.capacity, *rows.shape[1:]), rows.dtype)

    def add(self, transitions: Transitions) -> None:
        start = self.added % self.capacity
        end = start + len(transitions.rewards)
        # A slice is several times as fast as a list of slots, but can't wrap around.
        slots = slice(start, end) if end <= self.capacity else np.arange(start, end) % self.capacity
        for field, values in zip(self.fields, transitions):
            field[slots] = values
        kept = (self.info if self.added else transitions.info.map(self.allocate)).entries
        require(kept.keys() == transitions.info.entries.keys(), "The replay's steps have other entries of the info.")
        self.info = type(transitions.info)(kept)  # A replay from the package must give back the script's own class.
        for key, field in kept.items():
            field[slots] = transitions.info[key]
        self.added += end - start

    def sample(self, batch_count: int) -> Transitions:
        """Independent batches, drawn with replacement. Each field is (batch_count, batch_size, ...)."""
        return self.gather(self.generator.integers(min(self.added, self.capacity), size=(batch_count, self.batch_size)))

    def gather(self, slots: np.ndarray) -> Transitions:
        return Transitions(*(field.take(slots, axis=0) for field in self.fields))._replace(info=self.info[slots])

    def state(self) -> dict[str, Any]:
        fields = [None if field.dtype == object else Chunked(field[: self.added]) for field in self.fields]
        info = {"info": self.info[: self.added].map(Chunked).entries} if self.info.entries else {}
        return {"fields": fields, "added": self.added, "generator": self.generator.bit_generator.state} | info

    def load(self, state: dict[str, Any]) -> None:
        self.added = state["added"]
        self.generator.bit_generator.state = state["generator"]
        for field, saved in zip(self.fields, state["fields"], strict=True):
            if field.dtype != object:
                read_chunked(saved, into=field)
        saved = Info(state.get("info", {})).map(read_chunked)
        self.info = saved.map(self.allocate)
        for key, field in self.info.entries.items():
            field[: self.added] = saved[key]


def make_replay(args: Any, spaces: Any) -> ReplayBuffer:
    return extra("images", "--encoder").image_replay(args, spaces) if spaces.images else ReplayBuffer(args, spaces)


def sample_in_groups(replay: Any, batch_count: int) -> Iterator[Any]:
    """With many envs, hundreds of batches are due at once. A few at a time take little memory."""
    for first in range(0, batch_count, 16):
        yield replay.sample(min(16, batch_count - first))


# ---- Logs ----


class Bar(tqdm):
    """Ctrl-C also ends a `tee` that reads this, and the run must still be saved."""

    def display(self, *inputs: Any, **options: Any) -> None:
        with contextlib.suppress(OSError):
            super().display(*inputs, **options)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


class Logger(contextlib.ExitStack):
    """TensorBoard, W&B and the progress bar."""

    def __init__(
        self, args: Any, folder: Path, run_id: str, first_step: int, returns: list[float], alone: bool
    ) -> None:
        super().__init__()
        self.returns = collections.deque(returns, maxlen=100)
        self.sps: float | None = None
        self.clock_step = 0  # Speed is measured from this step, and this time.
        self.clock_time = 0.0
        self.steps_taken = 0  # For a loop that logs its steps after it has taken later ones.
        self.wandb: Any = None
        if args.track:
            place = args.wandb_entity, args.wandb_project_name, folder.absolute(), run_id, folder.name
            options = {"config": dict(vars(args)), "resume": "allow", "reinit": "default" if alone else "create_new"}
            self.wandb = importlib.import_module("wandb").init(*place, **options)
            self.wandb.define_metric("*", step_metric="global_step")
            self.push(lambda kind, error, traceback: self.tell_wandb("finish", int(isinstance(error, Exception))))
        self.file = self.enter_context((folder / f"events.out.tfevents.{time.time_ns()}").open("wb"))
        self.write(file_version="brain.Event:2")
        # A TensorBoard that is running forgets what it has read from this step on. The metrics of `first_step` stand.
        self.write(step=first_step + 1 if first_step else 0, session_log={"status": SessionLog.START})
        flags = json.dumps(vars(args), indent=4, default=os.fspath).strip("{}")  # Indented, it isn't read as Markdown.
        self.write(step=first_step, summary=text_pb("hyperparameters", flags))
        pace: Any = {"mininterval": 0.2 if sys.stderr.isatty() else 30, "miniters": 0}  # A file keeps each redrawing.
        self.bar = Bar(total=args.total_timesteps, initial=first_step, unit="step", disable=not alone, **pace)
        self.callback(self.bar.close)

    def write(self, **fields: Any) -> None:
        RecordWriter(self.file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    def log(self, scalars: dict[str, float], step: int) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self.write(step=step, summary={"value": values})
        self.tell_wandb("log", scalars | {"global_step": step})

    def tell_wandb(self, method: str, content: Any) -> None:
        """Slurm signals every process of a job, which ends W&B's own. The run must still be saved."""
        try:
            if self.wandb:
                getattr(self.wandb, method)(content)
        except Exception as error:
            self.wandb = None
            with contextlib.suppress(Exception):  # Or it would fail again at exit.
                sys.modules["wandb"].teardown()
            print(f"note: W&B is gone, so only the event file is written. ({error!r})", file=sys.stderr)

    def log_episode(self, scalars: dict[str, float], step: int) -> None:
        self.returns.append(scalars["charts/episodic_return"])
        self.log(scalars, step)

    def log_metrics(self, metrics: dict[str, Any], step: int) -> None:
        """Log losses and schedules, and with them the speed and the mean return."""
        scalars = {tag: float(value) for tag, value in metrics.items()}
        for tag, value in scalars.items():
            require(math.isfinite(value), f"{tag} is not finite at step {step}. Try a lower learning rate.")
        if self.clock_step:
            steps = max(step, self.steps_taken) - self.clock_step
            self.sps = scalars["charts/SPS"] = steps / (time.perf_counter() - self.clock_time)
        elif any(tag.startswith("losses/") for tag in scalars):  # Start-up and compilation are over.
            self.clock_step = step
            self.clock_time = time.perf_counter()
        if self.returns:
            scalars["charts/avg_episodic_return"] = fmean(self.returns)
            self.bar.set_postfix_str(f"return={fmean(self.returns):.1f}", refresh=False)
        self.log(scalars, step)
        self.file.flush()
        self.bar.update(min(step, self.bar.total or step) - self.bar.n)


# ---- Signals ----


def as_typed(words: list[str]) -> str:
    """A command, quoted for this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


class Stop(contextlib.ExitStack):
    """Within the block, a signal only asks to stop. After it, the program's own handler is back, and gets it."""

    def __init__(self) -> None:
        super().__init__()
        self.signal = 0  # The one that has asked.
        self.at_once = False  # True while nothing would be lost by that.
        self.handlers: dict[int, Any] = {}
        in_main_thread = threading.current_thread() is threading.main_thread()
        names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if in_main_thread else ()  # The last is Windows'.
        for number in signal.Signals:  # One that is ignored, as under nohup, stays so.
            if number.name in names and signal.getsignal(number) not in (signal.SIG_IGN, None):
                self.handlers[number] = signal.signal(number, self.note)
                self.callback(signal.signal, number, self.handlers[number])

    def note(self, number: int, frame: Any) -> None:
        if not self.signal:
            self.signal = number
            self.time = time.monotonic()
            with contextlib.suppress(OSError):  # Not `print`, which this handler may have interrupted.
                os.write(2, b"\nStopping at the next point where the work can be saved. Ctrl-C again stops at once.\n")
            if self.at_once:
                sys.exit(128 + number)
        elif number == signal.SIGINT and time.monotonic() > self.time + 0.3:  # `uv run` passes the first press on too.
            raise KeyboardInterrupt

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if self.signal and kind in (None, SystemExit):
            if callable(self.handlers[self.signal]):
                self.handlers[self.signal](self.signal, None)  # Python's own for Ctrl-C raises KeyboardInterrupt.
            sys.exit(128 + self.signal)


# ---- The agent that is loaded is the one that was saved ----


def script_hash(script: Any) -> str:
    return hashlib.sha256(Path(script.__file__).read_bytes()).hexdigest()


def device_name(agent: Any) -> str:
    return str(vars(agent).get("device") or sys.modules["jax"].devices()[0])


def rounds_finely(agent: Any) -> bool:
    """A GPU's products, and bfloat16's, keep only two or three digits."""
    return "cpu" in device_name(agent).lower() and not vars(agent.args).get("torch_bfloat16")


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """All that lies within dicts, lists and tuples, with the way to it."""
    if not isinstance(tree, dict | list | tuple):
        yield path, tree
    elif not (isinstance(tree, dict) and "$array" in tree):  # Chunks, which their owner reads.
        for key, member in tree.items() if isinstance(tree, dict) else enumerate(tree):
            fault = "would come back with text for keys. Save list(it.items()) in Agent.state, and undo that in load."
            require(isinstance(key, str) or not isinstance(tree, dict), f"The state's {path} {fault}")
            yield from leaves(member, f"{path}[{key!r}]")


def loose_numbers(agent: Any, state: dict[str, Any], at_first: dict[str, Any]) -> dict[str, Any]:
    """Those that `state` omits, and that have changed. Anything else that it omits, and that can change, is refused."""
    saved = {"args", "spaces", "device", *state, *state.get("learner", ())}
    numbers: dict[str, Any] = {}
    for name, value in vars(agent).items():
        is_number = isinstance(value, int | float | str | np.generic | None)
        is_constant = value is at_first.get(name) and (is_number or isinstance(value, tuple))
        is_function = callable(value) and not hasattr(value, "state")
        if name in saved or name.startswith("_") or is_constant or is_function:
            continue
        cure = f"Add it to Agent.state and Agent.load under that name, or call it _{name} if it needn't be saved."
        require(is_number, f"Agent.{name} would be left out of checkpoints. {cure}")
        numbers[name] = np.asarray(value).item()
    return numbers


def responses(agent: Any, args: Any, rows: np.ndarray) -> list[np.ndarray]:
    """What the networks give for these observations, and last the actions. The agent is left as it was."""
    with seeded_globals(0) as stack:
        stack.callback(vars(agent).update, dict(vars(agent)))
        agent.args = args
        if hasattr(agent, "generator"):
            agent.generator = np.random.default_rng(0)
        if hasattr(agent, "start_episodes"):
            agent.start_episodes()
        for module in [inner for part in vars(agent).values() if hasattr(part, "modules") for inner in part.modules()]:
            stack.callback(setattr, module, "training", module.training)  # For dropout and batch norm.
            module.training = False
        outputs = agent.fingerprint(rows) if hasattr(agent, "fingerprint") else ()
        arrays = [np.array(output.tolist()) for _, output in leaves([outputs, agent.act(rows)])]
    return [np.where(abs(array) < 1e29, array, 0) for array in arrays]  # Without the outputs for illegal actions.


def take_fingerprint(agent: Any, state: dict[str, Any], at_first: dict[str, Any], rows: Any) -> dict[str, Any]:
    dict(leaves(state))  # Refuses keys that JSON would change.
    rows = rows[:16].numpy(force=True) if hasattr(rows, "cpu") else rows[:16]
    return {
        "numbers": loose_numbers(agent, state, at_first),
        "observations": rows,
        "responses": responses(agent, agent.args, rows),
        "masked": agent.spaces.masked,
        "fine": rounds_finely(agent),
    }


def repeats(agent: Any, args: Any, fingerprint: dict[str, Any]) -> bool:
    if fingerprint["masked"] != agent.spaces.masked:  # Its rows have another size.
        return True
    fine = fingerprint["fine"] and rounds_finely(agent)
    *outputs, actions = responses(agent, args, fingerprint["observations"])
    *old_outputs, old_actions = fingerprint["responses"]
    pairs = list(zip(outputs, old_outputs))
    if "discrete" not in agent.spaces.action_kind:
        pairs.append((actions, old_actions))
    elif fine and all(np.array_equal(*pair) for pair in pairs) and np.mean(actions == old_actions) < 0.75:
        return False  # With any other rounding, a near tie may go the other way.
    share, floor = (1e-3, 0.02) if fine else (0.05, 1)
    return all(np.all(abs(new - old) <= share * (abs(old).max() + floor)) for new, old in pairs)


def load_same_agent(script: Any, folder: Path, config: dict[str, Any], agent: Any) -> None:
    """Weights may fit a network that means something else, so the agent must answer as it did when it was saved."""
    saved = load_state(folder, "agent")
    fingerprint = load_state(folder, "progress").get("fingerprint")
    file = config["script"]["file"]
    fault = f"{folder} was trained by {file}, and this is not the same agent. Use that file as it was then."
    with explaining(fault, LookupError, ValueError, TypeError, RuntimeError):
        if not fingerprint:  # Versions 0.1 and 0.2 took none.
            agent.load(extra("migration", f"{folder}, a run of another version,").upgrade_agent(script, saved, agent))
            same_name = file == Path(script.__file__).name or config["script"].get("guessed")
            require(same_name or config["script_hash"] == script_hash(script), fault)
            return
        agent.load(saved)
        vars(agent).update(fingerprint["numbers"])
        loaded = dict(leaves(agent.state()))
        for path, value in leaves(saved):
            require(np.array_equal(loaded.get(path, ()), value), f"{fault} Agent.load doesn't restore {path}.")
        require(repeats(agent, script.Args(**config["args"]), fingerprint), fault)


# ---- Someone else's folder ----


def may_be_foreign(spec: str, folder: Path) -> bool:
    """Whether importing this module could run a program, or anything that came with the folder. Nothing is imported."""
    package = re.split("[.:=]", spec)[0]
    here = Path.cwd()  # It joins the import path, where any package that holds the folder could pass for a library.
    places = [path.parent for path in here.glob("*/__init__.py") if folder.is_relative_to(path.parent)]
    if found := importlib.machinery.PathFinder.find_spec(package, [str(here), *sys.path]):
        places += [Path(place).resolve() for place in found.submodule_search_locations or [str(found.origin)]]
    entangled = any(place.is_relative_to(folder) or folder.is_relative_to(place) for place in places)
    return entangled or here.is_relative_to(folder) or package in sys.stdlib_module_names or ".__main__" in spec


def require_known_code(folder: Path, args: Any, given: dict[str, Any]) -> None:
    """On the word of config.json alone, only an env's or a wrapper's class is called. `given` has the user's flags."""
    named = {"env_id": [args.env_id] * (":" in args.env_id), "env_wrappers": vars(args).get("env_wrappers", ())}
    for name, specs in named.items():
        if specs and given.get(name) != getattr(args, name):
            cure = f"If you trust it, pass {name} to load_policy, or add: {as_flag(name)} {shlex.join(specs)}"
            fault = f"{folder} names code that may have come with it, or that is no env or wrapper class. {cure}"
            require(not any(may_be_foreign(spec, folder.resolve()) for spec in specs), fault, name)
            require(name == "env_id" or extra("wrappers", "--env-wrappers").are_classes(specs), fault, name)
            require(name != "env_id" or isinstance(find_maker(args.env_id), type | None), fault, name)


# ---- Saved agents ----

CONFIG_FORMAT = 3
ENDLESS_STEPS = 100_000  # An evaluation's episode is cut here, unless the env's own limit is higher.


def open_run(script: Any, folder: Path) -> tuple[Any, dict[str, Any]]:
    """A run's flags, and all of its config.json. A flag that is newer than the run does what was done then."""
    with explaining(f"{folder} holds no run. Check the path.", OSError, ValueError, LookupError, TypeError):
        config = json.loads((folder / "config.json").read_bytes())
        names = {field.name for field in dataclasses.fields(script.Args)}
        unknown = {*config["args"]} - names
        if config.get("format") != CONFIG_FORMAT:
            config = extra("migration", f"{folder}, a run of another version,").upgrade(config, script.SCRIPT_NAME)
        fault = f"{folder} was started by another script, {config['script']['file']}. Use that, or a new --run-dir."
        require(config["script"]["name"] == script.SCRIPT_NAME and not unknown, fault, "run_dir")
        former = {name: value for name, value in config.get("former_flags", {}).items() if name in names}
        return script.Args(**former | config["args"]), config


def space_record(space: Any, each_bound: bool) -> dict[str, Any]:
    """A space as JSON, so that a run can be exported without its env."""
    fields = {key: getattr(space, key) for key in ("shape", "n", "nvec", "start") if hasattr(space, key)}
    if isinstance(space, gym.spaces.Box):
        low, high = (space.low, space.high) if each_bound or not space.low.size else (space.low.min(), space.high.max())
        fields |= {"low": low, "high": high, "dtype": space.dtype.name}
    return {"kind": type(space).__name__} | {key: np.array(value).tolist() for key, value in fields.items()}


def describe_spaces(spaces: Any) -> dict[str, str]:
    """An agent fits only envs with the same `layout`. As text, each entry is one line of config.json."""
    names = ["/".join(map(str, path)).removeprefix("observation/") or "observation" for path in spaces.parts]
    sizes = [f"{name} {part.shape or gym.spaces.flatdim(part)}" for name, part in zip(names, spaces.parts.values())]
    layout = f"{', '.join(sizes)} and {spaces.action_size} {spaces.action_kind} actions"
    for path, part in spaces.action_parts.items():
        layout += f", {'/'.join(map(str, path))} {part.shape}" if path else ""
    records = [space_record(part, False) for part in spaces.parts.values()]
    records += [space_record(part, True) for part in spaces.action_parts.values()]
    entries = {"paths": [*spaces.parts], "action_paths": [*spaces.action_parts], "records": records}
    return {"layout": layout} | {key: json.dumps(value) for key, value in (entries | {"flags": spaces.settled}).items()}


def require_fit(folder: Path, config: dict[str, Any], spaces: Any, needs_wrappers: bool = False) -> None:
    """Other parts or sizes than in training are refused. Other bounds may be meant, unless a wrapper is missing."""
    require("seeds" not in config, f"{folder} holds several seeds. Name the folder of one.")
    given = describe_spaces(spaces)
    trained = config["spaces"] or given
    fault = f"{folder} was trained on {trained['layout']:.300}, but this env has {given['layout']:.300}."
    require(trained["layout"] == given["layout"], fault, "env_id")
    old, new = (json.loads(described["records"])[: len(spaces.parts)] for described in (trained, given))
    cure = "Wrap the env as in training. If you have, pass env_wrappers=() to load_policy."
    require(old == new or not needs_wrappers, f"{folder}'s wrappers gave observations with other bounds. {cure}")


def restore_agent(script: Any, folder: str | Path, args: Any = None, env: Any = None) -> Any:
    """The agent that a run saved. It works in the networks' units: to play an env, use `load_policy`."""
    saved, config = open_run(script, Path(folder))
    if args is None and env is None:
        require_known_code(Path(folder), saved, {})
    args = args or saved
    with seeded_globals(args.seed) as stack:
        if torch := sys.modules.get("torch"):  # Making an agent sets these too.
            stack.callback(torch.set_num_threads, torch.get_num_threads())
        if env is None:
            spaces = stack.enter_context(script.Envs(args, 1, "evaluation")).spaces
        else:
            settled = copy.copy(args)
            vars(settled).update(json.loads((config["spaces"] or {}).get("flags", "{}")))
            if vars(settled).get("critic_obs_keys"):
                env = extra("critics", "--critic-obs-keys").with_critic_parts(env, settled, config)
            spaces = script.Envs.read_spaces(settled, env)
        require_fit(Path(folder), config, spaces, env is not None and bool(vars(args).get("env_wrappers")))
        agent = script.Agent(args, spaces)
    load_same_agent(script, Path(folder), config, agent)
    return agent


class Policy:
    """An agent as it is evaluated. It is a shallow copy, so `act` must replace a memory, and not write into it."""

    def __init__(self, args: Any, agent: Any) -> None:
        self.args = args
        self.agent = copy.copy(agent)
        self.agent.generator = np.random.default_rng(derive_seeds(args.seed, "player"))  # Spares the training stream.
        self.reset()

    def reset(self) -> None:
        """Call at the start of each episode. A recurrent policy forgets the last one."""
        if hasattr(self.agent, "start_episodes"):
            self.agent.start_episodes()

    def act(self, rows: np.ndarray) -> np.ndarray:
        return self.agent.act(rows, explore=True) if self.args.eval_stochastic else self.agent.act(rows)

    def __call__(self, observation: Any, mask: Any = None) -> Any:
        """An action for `env.step`. `mask` has an entry for each choice, which is true if it is legal."""
        if mask is not None and not self.agent.spaces.masked:
            self.agent = extra("agents", "A mask for an agent that was trained without").with_masks(self.agent)
        blanks = self.agent.spaces.blanks
        row = self.agent.spaces.row({**observation, **blanks} if blanks else observation, mask)
        require(np.isfinite(row).all(), "The env gave an observation that is not finite.")
        return self.agent.spaces.nested(self.agent.spaces.env_actions(self.act(row[None]))[0])


def restore_policy(script: Any, folder: str | Path, env: Any = None, **flags: Any) -> Policy:
    """Without `env`, the run's own is made once, for its spaces. `flags`, such as `cuda=False`, replace the run's."""
    args = dataclasses.replace(open_run(script, Path(folder))[0], capture_video=False, **flags)
    if env is None:
        require_known_code(Path(folder), args, {name: getattr(args, name) for name in flags})
    if hasattr(env, "single_action_space"):
        env = SimpleNamespace(observation_space=env.single_observation_space, action_space=env.single_action_space)
    return Policy(args, restore_agent(script, folder, args, env))


class Returns(list[float]):
    """An evaluation's, with the rest of what it found."""

    def __init__(self, episodes: Sequence[dict[str, float]] = (), keys: Sequence[str] = (), cut: int = 0) -> None:
        super().__init__(episode["charts/episodic_return"] for episode in episodes)
        self.cut = cut  # How many of these episodes were cut off by the evaluation, and not ended by the env.
        tags = [f"{kind}/{key}" for key in keys for kind in ("info", "info_sum", "info_last")]
        self.info = {f"eval/{tag}": [episode.get(tag) for episode in episodes] for tag in tags}


def info_means(info: dict[str, list[Any]]) -> dict[str, float]:
    """Over the episodes that had each key."""
    found = {tag: [value for value in values if value is not None] for tag, values in info.items()}
    return {tag: fmean(values) for tag, values in found.items() if values}


@contextlib.contextmanager
def evaluation_envs(script: Any, args: Any, agent: Any, count: int) -> Iterator[Any]:
    options = json.loads(args.env_kwargs) | json.loads(args.eval_env_kwargs)
    args = dataclasses.replace(args, env_kwargs=json.dumps(options))
    with script.Envs(args, count, "evaluation", args.eval_max_steps or math.inf) as envs:
        spec = gym.registry.get(args.env_id.rpartition(":")[2])
        envs.own_limit = envs.own_limit or options.get("max_episode_steps") or (spec and spec.max_episode_steps) or 0
        envs.max_steps = min(envs.max_steps, args.eval_max_steps or max(ENDLESS_STEPS, envs.own_limit))
        same = describe_spaces(envs.spaces)["layout"] == describe_spaces(agent.spaces)["layout"]
        same = same and envs.spaces.masked == agent.spaces.masked
        require(same, "The evaluation's env has other spaces than training's, or another mask.", "eval_env_kwargs")
        yield envs


# ---- Evaluation ----


def play_episodes(script: Any, args: Any, agent: Any, videos: Path | None = None) -> list[float]:
    """The returns of whole episodes. They are played one after another in one env, so short ones aren't favoured."""
    player = Policy(args, agent)
    played: list[dict[str, float]] = []
    cut = 0
    with evaluation_envs(script, args, agent, 1) as envs:
        if videos:
            envs.vector = envs.enter_context(extra("videos", "--capture-video").Filmed(envs.vector, videos))
        while len(played) < args.eval_episodes:
            transitions, episodes = envs.step(player.act(envs.observations))
            if transitions.terminated[0] or transitions.truncated[0]:
                player.reset()
            for episode in episodes.values():
                played.append(episode)
                at_our_limit = episode["charts/episodic_length"] >= envs.max_steps != envs.own_limit
                cut += at_our_limit and not transitions.terminated[0]
    return Returns(played, args.log_info, cut)


# ---- The run ----

# What may change when a run goes on: these, and the flags of evaluation, torch and W&B.
FREE_FLAGS = {"total_timesteps", "run_dir", "checkpoint_frequency", "capture_video", "keep_best", "cuda", "compile"}
FREE_FLAGS |= {"log_info", "log_frequency", "track"}


class ScriptRun(contextlib.ExitStack):
    """A run in its folder. Nothing is written before `start`, so a refused run leaves nothing behind."""

    envs: Any = None
    stop: Any = None  # The runs of --num-seeds are given one to share. They leave the talking to their group.

    def __init__(self, script: Any, args: Any) -> None:
        super().__init__()
        self.script = script
        self.args = args
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 1000}")
        self.folder = Path(args.run_dir or f"runs/{name}")
        self.found = self.own_files()
        self.config: dict[str, Any] = {"id": uuid.uuid4().hex, "starts": []}
        self.result_step = self.result()["global_step"] if "result.json" in self.found else 0
        self.finished = self.result_step >= args.total_timesteps
        if self.found:
            saved, self.config = open_run(script, self.folder)
            require("best_of_run" not in self.config, f"{self.folder} holds an agent alone. Train on with --init-from.")
            for name, value in vars(saved).items():
                free = name in FREE_FLAGS or name.startswith(("eval_", "torch_", "wandb_"))
                if name in self.config.get("former_flags", ()) and value != getattr(args, name):
                    free = extra("migration", "A run of another version").changes_nothing(script, args, name, value)
                fault = f"{self.folder} has {as_flag(name)} {value}. Keep that with --resume, or use a new --run-dir."
                require(free or value == getattr(args, name), fault, name)
        if vars(args).get("compile") and not self.finished:
            extra("compiling", "--compile").require_compiler()
        self.progress: dict[str, Any] = {"global_step": 0, "returns": [], "event_sizes": {}}
        if not self.finished and (self.result_step or "checkpoint.npz" in self.found):
            self.progress = load_state(self.folder, "progress")
        self.first_step = self.step = self.saved_step = self.evaluated_step = self.progress["global_step"]

    def own_files(self) -> dict[str, int]:
        """When each was last changed, by name. Other writers of events end a name with their host."""
        patterns = "config.json", "checkpoint.npz", "result.json", "events.out.tfevents." + "[0-9]" * 19
        return {path.name: path.stat().st_mtime_ns for pattern in patterns for path in self.folder.glob(pattern)}

    def __enter__(self) -> Any:
        if self.finished:
            for name, value in self.config["args"].items():
                scores = name.startswith("eval_") and name != "eval_frequency"
                fault = f"{self.folder} is finished, and was scored with {as_flag(name)} {value}. Use --evaluate."
                require(not scores or getattr(self.args, name) in (value, None), fault, name)
            print(f"note: {self.folder} is finished, and its result stands. --evaluate plays it.", file=sys.stderr)
        return self

    def enter_context(self, context: Any) -> Any:
        if isinstance(context, self.script.Envs):  # The first that a loop enters are those that it trains on.
            self.envs = self.envs or context
        return super().enter_context(context)

    def take_folder(self, **details: Any) -> None:
        """Lock the folder, and record how the run is started."""
        with explaining(f"Can't write to {self.folder}, or another run is using it.", OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            for own in (self.folder / name for name in (".", *self.found)):
                require(os.access(own, os.W_OK), f"Can't write to {own}: it is read-only. Use a writable copy.")
            self.enter_context(filelock.FileLock(self.folder / ".lock", blocking=False))
        require(self.own_files() == self.found, f"Another run has just used {self.folder}. Try again.")
        path = Path(self.script.__file__)
        start = {"global_step": self.first_step, "script_hash": script_hash(self.script)}
        if self.found and self.config["script_hash"] != start["script_hash"]:
            print(f"note: {path.name} differs from the script that last trained this run.", file=sys.stderr)
        # The modules that the env's and wrappers' flags name, with those of their submodules that are loaded.
        specs = self.args.env_id, *vars(self.args).get("env_wrappers", ())
        named = tuple(spec.partition(":")[0] + "." for spec in specs if ":" in spec)
        modules = [name for name in sorted(sys.modules) if f"{name}.".startswith(named)]
        files = {name: Path(getattr(sys.modules[name], "__file__", None) or "") for name in modules}
        hashes = {name: hashlib.sha256(file.read_bytes()).hexdigest() for name, file in files.items() if file.is_file()}
        libraries = {"numpy", "gymnasium", "torch", "jax", "flax", "optax", "envpool", "mujoco"} & sys.modules.keys()
        self.config |= details | {
            "format": CONFIG_FORMAT,
            "args": vars(self.args),
            "versions": {name: importlib.metadata.version(name) for name in libraries}
            | {"python": sys.version.split()[0]},
            "script": {"name": self.script.SCRIPT_NAME, "file": path.name},
            "script_hash": start["script_hash"],
            "module_hashes": hashes,
            "starts": [*self.config["starts"], start | {"module_hashes": hashes}],
        }
        write_json(self.folder / "config.json", self.config)

    def start(self, agent: Any, **parts: Any) -> Logger:
        """Restore the agent and any other parts that have `state` and `load`, and open the logs."""
        args = self.args
        self.agent = agent
        self.parts = {"agent": agent, **parts}
        self.at_first = dict(vars(agent))
        if args.save_model:
            loose_numbers(agent, agent.state(), self.at_first)
        require(not args.track or importlib.util.find_spec("wandb"), "--track needs: pip install wandb")
        if self.first_step:
            require_fit(self.folder, self.config, self.envs.spaces)
            load_same_agent(self.script, self.folder, self.config, agent)
            for name, part in parts.items():
                load_state(self.folder, name, part.load)
        elif args.init_from:
            extra("agents", "--init-from").inherit(self.script, args, agent)
        self.best = extra("best", "--keep-best").BestAgent(self) if args.keep_best else None
        self.alone = not self.stop
        self.stop = self.stop or self.enter_context(Stop())
        device = device_name(agent)
        self.take_folder(env_options=self.envs.options, spaces=describe_spaces(self.envs.spaces), device=device)
        if self.alone:
            print(f"Training on {device} from step {self.first_step}, in {self.folder}", file=sys.stderr)

        extended = 0 < self.first_step == self.result_step  # A finished run has a larger budget. Its curves stay whole.
        if not extended:
            self.cut_curves()
        logger = Logger(args, self.folder, self.config["id"], self.first_step, self.progress["returns"], self.alone)
        self.logger = self.enter_context(logger)
        self.evaluating = False
        self.next_save_time = time.monotonic() + 10
        self.mark(self.first_step)
        self.write_status("running")
        self.push(self.leave)
        if extended:  # Its last evaluation followed its checkpoint. Saving again keeps that on the curve.
            self.save()
        (self.folder / "result.json").unlink(missing_ok=True)
        if self.progress.get("evaluation_due") and args.eval_frequency and self.step < args.total_timesteps:
            self.evaluate()
        return logger

    def cut_curves(self) -> None:
        """Take the event files back to the checkpoint, because the later steps will be taken and logged again."""
        for path in (self.folder / name for name in self.found if name.startswith("events")):
            if path.name in self.progress["event_sizes"] and not path.is_symlink():
                os.truncate(path, min(path.stat().st_size, self.progress["event_sizes"][path.name]))
            else:  # TensorBoard doesn't read it under this name.
                path.replace(self.folder / f"set-aside-events{path.suffix}")

    def write_status(self, state: str, error: str | None = None) -> None:
        status = {"state": state, "global_step": self.step, "error": error}
        with contextlib.suppress(OSError):  # This only informs, so its failure mustn't hide what matters.
            write_json(self.folder / "run-status.json", status, durable=False)
        self.next_status_time = time.monotonic() + 1

    def mark(self, global_step: int) -> None:
        """Note how far the run and its logs have come. A checkpoint is of the latest mark."""
        self.step = global_step
        self.logged_bytes = self.logger.file.tell()
        self.logged_returns = list(self.logger.returns)

    def safe_point(self, global_step: int) -> None:
        """Call between iterations, where the state is whole. Saves and evaluates when due, and stops when asked to."""
        args = self.args
        by_steps = times_due(args.checkpoint_frequency, self.step, global_step)
        by_clock = args.checkpoint_frequency is None and time.monotonic() > self.next_save_time
        self.mark(global_step)
        if self.stop.signal:
            self.save()
            sys.exit(128 + self.stop.signal)
        if by_steps or by_clock:
            self.save()
        if time.monotonic() > self.next_status_time:
            self.write_status("running")
        if times_due(args.eval_frequency, self.evaluated_step, global_step) and global_step < args.total_timesteps:
            self.evaluate()

    def save(self) -> None:
        file = self.logger.file
        file.flush()
        if not self.args.save_model:
            return
        started = time.monotonic()
        os.fsync(file.fileno())
        sizes = {name: (self.folder / name).stat().st_size for name in self.own_files() if name.startswith("events")}
        progress = {
            "global_step": self.step,
            "returns": self.logged_returns,
            "event_sizes": sizes | {Path(file.name).name: self.logged_bytes},
            "evaluation_due": bool(times_due(self.args.eval_frequency, self.evaluated_step, self.step)),
        }
        states = {name: part.state() for name, part in self.parts.items()}
        progress["fingerprint"] = take_fingerprint(self.agent, states["agent"], self.at_first, self.envs.observations)
        save_checkpoint(self.folder, states | {"progress": progress})
        self.saved_step = self.step
        self.next_save_time = time.monotonic() + max(10, 50 * (time.monotonic() - started))  # At most 2% of the time.

    def evaluate(self, videos: Path | None = None) -> list[float]:
        started = time.perf_counter()
        self.evaluating = self.stop.at_once = True
        if self.stop.signal:
            sys.exit(128 + self.stop.signal)
        returns = self.script.evaluate(self.args, self.agent, videos) if self.args.eval_episodes else []
        if self.best:
            self.best.consider(self.agent, self.step, fmean(returns))
        self.evaluating = self.stop.at_once = False
        if returns:
            means = info_means(getattr(returns, "info", {}))
            self.logger.log({"eval/episodic_return": fmean(returns)} | means, self.step)
        self.logger.clock_time += time.perf_counter() - started  # charts/SPS is the speed of training alone.
        self.evaluated_step = self.step
        self.mark(self.step)
        return returns

    def finish(self, global_step: int) -> dict[str, Any]:
        self.evaluated_step = global_step  # The last evaluation stands for any other that is due.
        self.mark(global_step)
        self.save()
        if not self.agent.updates:
            print("note: The budget ended before the first update, so nothing was learned.", file=sys.stderr)
        self.envs.close()  # Some simulators allow only one instance.
        returns = self.evaluate(self.folder / "videos" if self.args.capture_video else None)
        result = {
            "global_step": global_step,
            "updates": self.agent.updates,
            "sps": self.logger.sps,
            "train_return": fmean(self.logger.returns) if self.logger.returns else None,
            "eval_returns": returns,
            "eval_cut": getattr(returns, "cut", 0),
            "eval_info": getattr(returns, "info", {}),
        }
        self.logger.close()
        write_json(self.folder / "result.json", result | (self.best.summary() if self.best else {}))
        return self.result()

    def result(self) -> dict[str, Any]:
        path = self.folder / "result.json"
        cure = "Delete it to have it written again." if "checkpoint.npz" in self.found else "Use a new --run-dir."
        with explaining(f"{path} is damaged. {cure}", ValueError, LookupError, TypeError):
            result = json.loads(path.read_bytes())
            return result | {"global_step": int(result["global_step"]), "run_dir": str(self.folder)}

    def leave(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Runs as the `with` block ends: saves if that is safe, records how the run ended, and says how to go on."""
        self.stop.at_once = False
        # After a fault in an env or an evaluation, the agent is as it was at the last safe point. After any other, it
        # may be in the middle of an update.
        intact = self.evaluating or self.envs.stepping
        if intact and self.step > self.saved_step and kind is not KeyboardInterrupt:
            self.save()
        # A signal to the whole group ends the env's own processes too. The env's error is then only the stop's echo.
        stopped = kind is KeyboardInterrupt or (self.stop.signal and (intact or kind is SystemExit))
        state = "stopped" if stopped else "failed" if error else "finished"
        self.write_status(state, f"{kind.__name__}: {error}" if state == "failed" else None)
        if self.alone and self.saved_step and (stopped or intact):
            words = [sys.executable, self.script.__file__, "--resume", str(self.folder)]
            if wrappers := vars(self.args).get("env_wrappers"):  # A function is called only if the user names it.
                words += ["--env-wrappers", *wrappers]
            if not isinstance(find_maker(self.args.env_id), type | None):
                words += ["--env-id", self.args.env_id]
            from_python = hasattr(self.args.env_id, "maker") and self.script.__name__ != "__main__"
            command = f"Train again with run_dir={str(self.folder)!r}" if from_python else as_typed(words)
            self.logger.bar.close()
            with contextlib.suppress(OSError):
                print(f"Saved at step {self.saved_step}. To go on:\n{command}", file=sys.stderr)
        if stopped and isinstance(error, Exception):
            sys.exit(128 + self.stop.signal)


# ---- The command line ----


def respell(word: str, hint: Any) -> list[str]:
    """A flag's value as tyro takes it. People write a count as 1e6, and a W&B sweep writes a tuple as [64, 64]."""
    if get_origin(hint) is tuple:
        members = word.strip("[]").replace(",", " ").split() if word.startswith("[") else [word]
        return [spelling for member in members for spelling in respell(member.strip("'"), get_args(hint)[0])]
    with contextlib.suppress(ValueError):
        if hint in (int, int | None) and not word.isdigit() and float(word).is_integer():
            return [str(int(float(word)))]
    return [word]


def respell_flags(argv: Sequence[str], args_class: type) -> list[str]:
    hints = get_type_hints(args_class)
    words: list[str] = []
    name = ""  # Of the flag whose value is being read.
    for word in argv:
        flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        name = flag[2:].replace("-", "_") or name
        if flag and not equals:
            words.append(flag)
        elif hints.get(name) is bool and value.lower() in ("true", "false", "1", "0"):
            words[len(words) - (not flag) :] = [as_flag(name if value.lower() in ("true", "1") else f"no_{name}")]
        elif (values := respell(value, hints.get(name))) == [value]:
            words.append(word)  # After `=`, a value can't be taken for a flag.
        else:
            words += [flag, *values] if flag else values
    return words


def parse_command(script: Any, argv: Sequence[str], defaults: Any = None) -> Any:
    resume = Annotated[Path | None, tyro.conf.arg(help="Go on with the run in this folder, with its saved flags")]
    evaluate = Annotated[Path | None, tyro.conf.arg(help="Play the agent saved in this folder, and train nothing")]
    preset = Annotated[str | None, tyro.conf.arg(help="Other defaults: cleanrl's, the paper's, or our tuned ones")]
    flags: Any = tyro.conf.OmitArgPrefixes
    fields: Any = [("args", flags[script.Args]), ("resume", resume, None), ("evaluate", evaluate, None)]
    command = dataclasses.make_dataclass("Command", [*fields, ("preset", preset, None)])
    words = respell_flags(argv, script.Args)
    return tyro.cli(command, args=words, description=script.__doc__, default=command(defaults or script.Args()))


def run_command(script: Any, argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    try:
        command = parse_command(script, argv)
        places = [place for place in (command.resume, command.evaluate, command.args.run_dir) if place]
        require(len(places) < 2, "Give only one of --run-dir, --resume and --evaluate.")
        if command.preset:
            require(not (command.resume or command.evaluate), "A saved run keeps its own flags. Drop --preset.")
            defaults = extra("presets", "--preset").preset_args(script, command.preset, command.args)
            command = parse_command(script, argv, defaults)
        if folder := command.resume or command.evaluate:  # The run's saved flags take the place of the defaults.
            saved = dataclasses.replace(open_run(script, folder)[0], run_dir=str(folder))
            playing = dataclasses.replace(saved, capture_video=False, eval_episodes=saved.eval_episodes or 10)
            given = vars(command.args)
            command = parse_command(script, argv, playing if command.evaluate else saved)
            require_known_code(folder, command.args, given)
        if hasattr(script, "set_up_command"):
            script.set_up_command(command.args)
        if command.evaluate:
            videos = folder / "videos" if command.args.capture_video else None
            returns = script.evaluate(command.args, script.load_agent(folder, command.args), videos)
            cut = getattr(returns, "cut", 0)
            info = getattr(returns, "info", {})
        else:
            result = script.train(command.args)
            folder = result["run_dir"]
            returns = result["eval_returns"]
            cut = result.get("eval_cut")
            info = result.get("eval_info", {})
    except RunError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        sys.exit(f"error: Can't write the run: {error.strerror}. Make room, and --resume goes on from its checkpoint.")
    except KeyboardInterrupt:
        sys.exit(130)  # As a shell reports Ctrl-C. A run that had started has said how to go on.
    for tag, mean in info_means(info).items():
        print(f"{tag}={mean}")
    mark = f" eval_cut={cut}" if cut else ""
    print(f"eval_return={fmean(returns) if returns else math.nan}{mark} run_dir={folder}")


# ---- This script ----


class Envs(GymnasiumEnvs):
    action_kinds = ACTION_KINDS


SCRIPT = sys.modules[__name__]  # Through this, the plumbing gets at `Args`, `Agent`, `Envs` and `train`.
if "extend_envs" in globals():  # The upper half runs first, so only a function there can subclass `Envs`.
    globals()["Envs"] = globals()["extend_envs"](Envs)
Run = functools.partial(ScriptRun, SCRIPT)
evaluate = functools.partial(play_episodes, SCRIPT)
load_agent = functools.partial(restore_agent, SCRIPT)
load_policy = functools.partial(restore_policy, SCRIPT)
main = functools.partial(run_command, SCRIPT)
vars(SCRIPT).update(globals())  # cProfile may run a file outside the module that bears its name.
if SHADOWED := ", ".join(name for name, value in ABOVE_THE_FOLD.items() if globals()[name] is not value):
    sys.exit(f"error: {__file__} has {SHADOWED} below its fold too. Rename yours, or run plainrl refresh to use it.")


if __name__ == "__main__":
    main()


# /// script
# requires-python = ">=3.11,<3.15"
# dependencies = [
#     "filelock==4.7.0",
#     "gymnasium[classic-control]==1.4.0",
#     "numpy==2.4.6; python_version < '3.12'",
#     "numpy==2.5.5; python_version >= '3.12'",
#     "psutil==7.2.2",
#     "tensorboard==2.22.0",
#     "torch==2.16.0",
#     "tqdm==4.70.2",
#     "tyro==1.0.17",
# ]
# ///
