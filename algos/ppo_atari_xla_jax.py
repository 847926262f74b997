"""Proximal Policy Optimization (PPO) in JAX, for Atari games, with EnvPool inside the compiled program.

Collect a rollout with the current policy, estimate each action's advantage A, then take several
epochs of minibatch steps up a surrogate that stops paying once the policy has moved far enough:

    ratio = pi(a | s) / pi_old(a | s)
    maximise  mean(min(ratio * A, clip(ratio, 1 - clip_coef, 1 + clip_coef) * A))

The rollout, the advantages and all the epochs are one compiled program, which steps EnvPool inside `scan`.
There, an env that has ended spends its next step on the reset. Such steps are masked, and count for nothing.
The agent learns from clipped rewards, and a lost life is an ending. Logs give the whole game's raw score.

Paper: Schulman et al. 2017, https://arxiv.org/abs/1707.06347. Departures from it: advantages are
normalised, values and gradients are clipped, the clip range stays fixed, and a time limit is not an ending.

    python ppo_atari_xla_jax.py --env-id Breakout-v5
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

# Names that are not defined here, such as `Run` and `Envs`, are in the plumbing at the end of this file.
SCRIPT_NAME = "ppo_atari_xla_jax"  # A run folder records it, and refuses a script with another


@dataclasses.dataclass(frozen=True)
class Args:
    env_id: str = "Breakout-v5"  # Game-v5 or GameNoFrameskip-v4; ALE/Game-v5 for sticky actions
    total_timesteps: Positive[int] = 10_000_000  # Transitions over all envs, each of 4 frames
    num_envs: Positive[int] = 8  # Envs stepped side by side
    num_steps: Positive[int] = 128  # Steps of each env in a rollout, resets included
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

    # ---- Run flags: the plumbing reads these ----
    env_backend: Literal["envpool"] = "envpool"  # The only back end of this script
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
    # ---- End of the run flags ----

    motion_gain: float = 0.0  # Add this multiple of what moves to the frames, so that a small ball stands out

    def __post_init__(self) -> None:
        check_flags(self)
        fewest = self.num_envs * (self.num_steps // 2)  # Up to half of an env's steps are resets.
        fault = "A minibatch needs 2 transitions or more: lower --num-minibatches or raise --num-steps."
        require(fewest >= 2 * self.num_minibatches, fault, "num_minibatches", "num_steps")


# ---- Maths ----


def generalized_advantages(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: float,
    gae_lambda: float,
) -> Array:
    """A_t = delta_t + gamma lambda A_{t+1}, where delta_t = r_t + gamma V(s'_t) - V(s_t).

    Only `terminated` stops the bootstrap; either flag cuts the trace. All arrays are (steps, envs).
    """
    deltas = rewards + gamma * next_values * ~terminated - values
    decays = gamma * gae_lambda * ~(terminated | truncated)

    def step_back(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        delta, decay = now
        advantage = delta + decay * later
        return advantage, advantage  # One is carried to the step before, and one is kept.

    return jax.lax.scan(step_back, jnp.zeros_like(deltas[0]), (deltas, decays), reverse=True)[1]


def clipped_policy_loss(ratios: Array, advantages: Array, clip_coef: float) -> Array:
    """-min(ratio A, clip(ratio, 1 - clip_coef, 1 + clip_coef) A). All arrays are (batch,)."""
    return -jnp.minimum(ratios * advantages, ratios.clip(1 - clip_coef, 1 + clip_coef) * advantages)


def clipped_value_loss(values: Array, old_values: Array, returns: Array, clip_coef: float | None) -> Array:
    """(V - R)^2 / 2, or the same for V kept within clip_coef of V_old if that is larger. All are (batch,)."""
    errors = (values - returns) ** 2
    if clip_coef is not None:
        clipped = old_values + (values - old_values).clip(-clip_coef, clip_coef)
        errors = jnp.maximum(errors, (clipped - returns) ** 2)
    return 0.5 * errors


def categorical_scores(logits: Array, actions: Array) -> tuple[Array, Array]:
    """log pi(a) and the entropy of pi = softmax(logits). (..., actions), (...) -> (...) twice."""
    log_probabilities = nn.log_softmax(logits)
    entropies = -(jnp.exp(log_probabilities) * log_probabilities).sum(-1)
    return jnp.take_along_axis(log_probabilities, actions[..., None], -1)[..., 0], entropies


def masked_mean(values: Array, real: Array) -> Array:
    """The mean of the real entries. Both are (batch,)."""
    return jnp.where(real, values, 0).sum() / real.sum()


def masked_variance(values: Array, real: Array) -> Array:
    return masked_mean((values - masked_mean(values, real)) ** 2, real)


def deal_minibatches(order: Array, real: Array, count: int) -> Array:
    """Deal shuffled indices out like cards, real steps first, so that every minibatch gets its share of them.

    (batch,) twice -> (count, batch // count).
    """
    order = order[jnp.argsort(~real[order], stable=True)]
    return order[: len(order) // count * count].reshape(-1, count).T


# ---- Data ----


class Samples(NamedTuple):
    """A rollout as the loss sees it. Each field is (steps * envs, ...)."""

    observations: Array
    actions: Array
    log_probabilities: Array
    values: Array
    advantages: Array
    returns: Array
    real: Array  # False for a step that EnvPool spent on a reset. It counts for nothing.


# ---- Networks ----


class ActorCritic(nn.Module):
    hidden_sizes: Sequence[int]
    spaces: FrameSpaces
    motion_gain: float = 0.0

    def setup(self) -> None:
        # Convolutions of 32 x 8 x 8, 64 x 4 x 4 and 64 x 3 x 3, with strides of 4, 2 and 1, and then the dense layers.
        self.trunk = NatureNetwork(self.hidden_sizes, self.motion_gain)
        # A small gain starts the policy close to uniform.
        self.actor = nn.Dense(self.spaces.action_size, **orthogonal(0.01))
        self.critic = nn.Dense(1, **orthogonal(1.0))

    def __call__(self, observations: Array) -> tuple[Array, Array]:
        """Logits (batch, actions) and values (batch,)."""
        features = self.trunk(observations)
        return self.actor(features), self.critic(features)[:, 0]


# ---- Agent ----


class Agent:
    def __init__(self, args: Args, spaces: FrameSpaces) -> None:
        self.args = args
        self.spaces = spaces
        self.updates = 0
        self.generator = np.random.default_rng(derive_seeds(args.seed, "agent"))
        self.network = ActorCritic(args.hidden_sizes, spaces, args.motion_gain)
        weights = jax.jit(self.network.init)(set_up_jax(args), np.zeros((1, *spaces.observation_shape), np.uint8))
        self.learner: Learner = {"network": weights, "optimizer": jax.jit(self.optimizer(0).init)(weights)}
        self.outputs = jax.jit(self.network.apply)

    def optimizer(self, learning_rate: float) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(self.args.max_grad_norm), optax.adam(learning_rate, eps=1e-5))

    def act(self, observations: np.ndarray, explore: bool = True) -> np.ndarray:
        """Evaluation draws from the policy too, because a greedy one can loop for ever in a game."""
        observations = self.spaces.checked(observations)
        logits = np.asarray(self.outputs(self.learner["network"], observations)[0])
        return (logits + (self.generator.gumbel(size=logits.shape) if explore else 0)).argmax(-1)

    def collect(self, envs: Envs, weights: Any, state: PoolState, noise: Array) -> tuple[PoolState, Any]:
        """The argmax of logits plus Gumbel noise is a draw from their softmax."""
        logits, values = self.network.apply(weights, state.observations)
        state, transitions, report = envs.advance(state, (logits + noise).argmax(-1))
        return state, (transitions, logits, values, report)

    def prepare(self, weights: Any, rollout: Transitions, logits: Array, values: Array, real: Array) -> Samples:
        # A reset step starts from the final observation, so V(s') is the next step's V(s) at a time limit too.
        _, last_values = self.network.apply(weights, rollout.next_observations[-1])
        args = self.args
        next_values = jnp.concatenate([values[1:], last_values[None]])
        advantages = generalized_advantages(
            rollout.rewards, values, next_values, rollout.terminated, rollout.truncated, args.gamma, args.gae_lambda
        )
        observations, actions, logits, values, advantages = (
            jax.lax.collapse(array, 0, 2)
            for array in (rollout.observations, rollout.actions, logits, values, advantages)
        )
        log_probabilities, _ = categorical_scores(logits, actions)
        return Samples(observations, actions, log_probabilities, values, advantages, values + advantages, real)

    def loss(self, weights: Any, batch: Samples) -> tuple[Array, dict[str, Array]]:
        args = self.args
        advantages = batch.advantages
        if args.norm_adv:
            deviation = jnp.sqrt(masked_variance(advantages, batch.real))
            advantages = (advantages - masked_mean(advantages, batch.real)) / (deviation + 1e-8)
        logits, values = self.network.apply(weights, batch.observations)
        log_probabilities, entropies = categorical_scores(logits, batch.actions)
        log_ratios = log_probabilities - batch.log_probabilities
        ratios = jnp.exp(log_ratios)
        value_clip = args.clip_coef if args.clip_vloss else None
        policy_loss = clipped_policy_loss(ratios, advantages, args.clip_coef)
        value_loss = clipped_value_loss(values, batch.values, batch.returns, value_clip)
        loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropies
        return masked_mean(loss, batch.real), {  # Each entry is (batch,), and its masked mean is logged.
            "losses/loss": loss,
            "losses/policy_loss": policy_loss,
            "losses/value_loss": value_loss,
            "losses/entropy": entropies,
            "losses/old_approx_kl": -log_ratios,
            "losses/approx_kl": ratios - 1 - log_ratios,
            "losses/clipfrac": abs(ratios - 1) > args.clip_coef,
        }

    def descend(self, learning_rate: float, learner: Learner, batch: Samples) -> tuple[Learner, dict[str, Array]]:
        gradients, metrics = jax.grad(self.loss, has_aux=True)(learner["network"], batch)
        changes, moments = self.optimizer(learning_rate).update(gradients, learner["optimizer"])
        return learner | {"network": optax.apply_updates(learner["network"], changes), "optimizer": moments}, metrics

    def epoch(
        self, learner: Learner, samples: Samples, order: Array, learning_rate: float
    ) -> tuple[Learner, dict[str, Array]]:
        minibatches = deal_minibatches(order, samples.real, self.args.num_minibatches)
        batches = Samples(*(field[minibatches] for field in samples))
        learner, history = scan_updates(functools.partial(self.descend, learning_rate), learner, batches)
        return learner, {tag: masked_mean(values, batches.real) for tag, values in history.items()}

    def epochs(
        self, learner: Learner, samples: Samples, orders: Array, learning_rate: float
    ) -> tuple[Learner, dict[str, Array], Array]:
        """An epoch for each row of `orders`. Those after the KL passes --target-kl are thrown away, and not counted."""
        limit = math.inf if self.args.target_kl is None else self.args.target_kl

        def one_more(carry: tuple[Learner, Array], order: Array) -> Any:
            learner, going = carry
            trained, metrics = self.epoch(learner, samples, order, learning_rate)
            learner = jax.tree.map(functools.partial(jnp.where, going), trained, learner)
            return (learner, going & ~(metrics["losses/approx_kl"] > limit)), (metrics, going)

        (learner, _), (history, counted) = scan_updates(one_more, (learner, jnp.array(True)), orders)
        metrics = {tag: masked_mean(values, counted) for tag, values in history.items()}
        error_variance = masked_variance(samples.advantages, samples.real)
        unexplained = error_variance / (masked_variance(samples.returns, samples.real) + 1e-8)
        return learner, metrics | {"losses/explained_variance": 1 - unexplained}, counted.sum()

    @functools.partial(jax.jit, static_argnames=("self", "envs"), donate_argnames="learner")
    def iterate(
        self, envs: Envs, learner: Learner, state: PoolState, noise: Array, orders: Array, rate: float
    ) -> tuple[Learner, PoolState, Any]:
        collect = functools.partial(self.collect, envs, learner["network"])
        state, (rollout, logits, values, report) = jax.lax.scan(collect, state, noise)
        samples = self.prepare(learner["network"], rollout, logits, values, report.real.flatten())
        learner, metrics, epoch_count = self.epochs(learner, samples, orders, rate)
        return learner, state, (metrics, epoch_count, report)

    def update(self, envs: Envs, learning_rate: float) -> tuple[dict[str, Any], Report]:
        """Collect a rollout and learn from it: one transfer to the device, one program, and one wait."""
        args = self.args
        shape = (self.args.num_steps, self.args.num_envs, envs.spaces.action_size)
        noise = self.generator.gumbel(size=shape)
        orders = np.array(
            [self.generator.permutation(args.num_steps * args.num_envs) for _ in range(args.update_epochs)]
        )
        inputs = to_device([noise, orders, learning_rate])
        self.learner, envs.state, outputs = self.iterate(envs, self.learner, envs.state, *inputs)
        metrics, epoch_count, report = jax.device_get(outputs)
        self.updates += int(epoch_count) * args.num_minibatches
        return metrics, report

    def fingerprint(self, observations: np.ndarray) -> Any:
        """A checkpoint keeps these outputs, and whatever loads it must give them again."""
        return self.outputs(self.learner["network"], observations)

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
        # The envs' seeds derive from this name, so a resumed run doesn't meet its first episodes again.
        envs = run.enter_context(Envs(args, args.num_envs, f"training from {global_step}"))
        agent = Agent(args, envs.spaces)
        logger = run.start(agent)

        while global_step < args.total_timesteps:
            learning_rate = args.learning_rate * (1 - global_step / args.total_timesteps if args.anneal_lr else 1)
            metrics, report = agent.update(envs, learning_rate)
            previous_step = global_step
            global_step += int(report.real.sum())
            for index, episode in envs.episodes(report).items():
                logger.log_episode(episode, previous_step + index)
            logger.log_metrics(metrics | {"charts/learning_rate": learning_rate}, global_step)
            run.safe_point(global_step)  # Saves and evaluates when due, and stops if asked to.

        return run.finish(global_step)


# ---- Plumbing for atari, jax, xla: written by plainrl 0.3.0, checksum 9d78ed882d ----

ABOVE_THE_FOLD = {} if "SCRIPT" in globals() else dict(globals())  # A reload starts with both halves' names.

import collections
import contextlib
import copy
import ctypes
import errno
import hashlib
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import itertools
import json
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
from collections.abc import Callable, Iterator
from statistics import fmean
from types import SimpleNamespace
from typing import IO, Annotated, TypeVar, get_args, get_origin, get_type_hints

import filelock
import flax.serialization
import gymnasium as gym
import platformdirs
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


# ---- Cores ----


def usable_cores() -> int:
    """A job on a cluster, or a run in a sweep, may have only some of the machine's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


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


# ---- EnvPool ----


def import_envpool() -> Any:
    with explaining("EnvPool needs pip install envpool, libegl1 and libopengl0.", ImportError, OSError):
        if sys.platform == "linux":  # Unless this comes first, EnvPool 1.2.5 aborts when MuJoCo renders.
            ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
        import envpool
    return envpool


def pool_id(env_id: str) -> str:
    """EnvPool knows each Atari game by one name."""
    return env_id.removeprefix("ALE/").replace("NoFrameskip-v4", "-v5")


def pool_family(env_id: str) -> str:
    specs = import_envpool().registration.registry.specs
    require(pool_id(env_id) in specs, f"EnvPool has no {env_id}. Check --env-id.", "env_id")
    return specs[pool_id(env_id)][0].removeprefix("envpool.")


def spare_step(env_id: str, options: dict[str, Any]) -> float:
    """The step that the pool allows past the env's limit, or infinity. `split_endings` cuts the episode before it.

    EnvPool takes an ending on its own last step for a time limit. In other families the limit is part of the rules.
    """
    only_cuts = pool_family(env_id).startswith(("classic_control", "toy_text", "box2d", "mujoco"))
    limit = (import_envpool().registration.registry.specs[pool_id(env_id)][2] | options).get("max_episode_steps")
    return limit + 1 if only_cuts and "AlohaHandOver" not in env_id and limit and limit < 2**31 - 1 else math.inf


def split_endings(pool: Any, rewards: Any, terminated: Any, truncated: Any, info: Any) -> tuple[Any, Any]:
    """A step's `terminated` and `truncated`, as Gymnasium has them: an ending on the last allowed step is both."""
    if pool.pays_at_endings:
        terminated = terminated | (truncated & (rewards != 0))
    return terminated, truncated | (info["elapsed_step"] + 1 >= pool.spare_step)


def make_pool(env_id: str, seeds: list[int], options: dict[str, Any]) -> Any:
    # EnvPool counts the machine's cores, not the job's, and a waiting thread spins. The lightest envs need few.
    envs_per_thread = 256 if pool_family(env_id) in ("classic_control", "toy_text") else 1
    options = {"num_threads": min(math.ceil(len(seeds) / envs_per_thread), usable_cores())} | options
    threads = options["num_threads"]  # EnvPool would wait for ever on fewer than none.
    require(isinstance(threads, int) and threads >= 0, "num_threads in --env-kwargs must be 0 or more.", "env_kwargs")
    require("batch_size" not in options, "Every env steps each time: drop batch_size from --env-kwargs.", "env_kwargs")
    spare = spare_step(env_id, options)
    if spare < math.inf:
        options["max_episode_steps"] = spare
    warnings.filterwarnings("ignore", ".*Box (low|high)'s precision lowered")  # EnvPool's spaces set this off.
    fault = f"Can't make {env_id}: check --env-kwargs, or use another env."
    lacking = explaining(f"{env_id} needs a library that won't load.", ImportError)
    with lacking, explaining(fault, TypeError, ValueError, RuntimeError, flags=("env_kwargs",)):
        pool = import_envpool().make_gymnasium(pool_id(env_id), num_envs=len(seeds), seed=seeds, **options)
    players = pool.config["max_num_players"]
    require(players == 1, f"{env_id} has {players} players, and these agents play alone. Use another env.", "env_id")
    pool.spare_step = spare
    pool.pays_at_endings = pool_family(env_id) == "minigrid"  # And at no other step.
    return pool


class PoolVector(gym.vector.VectorEnv):
    """A pool as a vector env that gives what the agent sees, and is reset by hand."""

    def __init__(self, pool: Any, rows: Callable[..., np.ndarray]) -> None:
        """`rows(observations, terminated)` gives a batch of the pool's as the agent sees them."""
        self.pool = pool
        self.rows = rows
        self.num_envs = pool.config["num_envs"]
        self.metadata = {"render_modes": ["rgb_array"], **pool.metadata}

    def replace_rows(self, batch: Any, indices: np.ndarray) -> np.ndarray:
        self.latest: np.ndarray = self.latest.copy()
        self.latest[indices] = self.rows(batch, np.zeros(len(indices), bool))
        return self.latest

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if not options:
            return self.rows(self.pool.reset()[0], np.zeros(self.num_envs, bool)), {}
        batch, info = self.pool.reset(options["reset_mask"].nonzero()[0].astype(np.int32))
        return self.replace_rows(batch, info["env_id"]), {}

    def step(self, actions: Any) -> Any:
        batch, rewards, terminated, truncated, info = self.pool.step(actions)
        terminated, truncated = split_endings(self.pool, rewards, terminated, truncated, info)
        self.latest = self.rows(batch, terminated)
        return self.latest, rewards, terminated, truncated, info

    def render(self) -> Any:
        return self.pool.render()

    def close_extras(self, **options: Any) -> None:
        self.pool.close()


# ---- Atari ----


def game_options(env_id: str, given: dict[str, Any], max_steps: float) -> dict[str, Any]:
    """EnvPool does the rest: 1 to 30 no-ops, fire on reset, skip 4, 84 x 84 grey, and 4 frames stacked."""
    sticky = 0.25 if env_id.startswith("ALE/") else 0.0
    options = {"episodic_life": True, "reward_clip": True, "repeat_action_probability": sticky} | given
    options["max_episode_steps"] = min(given.get("max_episode_steps", 27_000), max_steps)
    # EnvPool checks none of these, and crashes the process or plays nonsense. The convolutions need 36 x 36.
    for name, least in {"noop_max": 1, "stack_num": 1, "frame_skip": 1, "img_height": 36, "img_width": 36}.items():
        value = options.get(name, least)
        fault = f"{name} in --env-kwargs is {value!r}, but must be a whole number of {least} or more."
        require(isinstance(value, int) and value >= least, fault, "env_kwargs")
    chance = options["repeat_action_probability"]
    fault = f"repeat_action_probability in --env-kwargs is {chance!r}, but must be from 0 to 1."
    require(isinstance(chance, int | float) and 0 <= chance <= 1, fault, "env_kwargs")
    require(options.get("gray_scale", True), "Games are played on grey frames only: drop gray_scale.", "env_kwargs")
    require("task" not in options, "--env-id chooses the game: drop task from --env-kwargs.", "env_kwargs")
    return options


def began_new_game(lives_before: Any, lives: Any, frames: Any) -> Any:
    """Whether each env's game ended in the no-ops after a lost life. EnvPool then starts another, and sets no flag.

    More lives could be a bonus, but only a new game also fills the stack with its first frame.
    """
    return (lives > lives_before) & (frames == frames[:, -1:]).all((1, 2, 3))


def lost(pool: Any, lives_before: Any, info: dict[str, Any]) -> Any:
    """Whether each env's step lost its game, or a life where that is an ending. EnvPool's time limit hides both."""
    return (info["terminated"] != 0) | ((info["lives"] == lives_before - 1) & pool.config["episodic_life"])


class GameVector(PoolVector):
    """Steps have clipped rewards and end with each life. The info has the raw points, and says if the game goes on."""

    lives: Any = 0

    def step(self, actions: Any) -> Any:
        rows, rewards, terminated, truncated, info = super().step(actions)
        terminated = terminated | (truncated & lost(self.pool, self.lives, info))
        self.lives = info["lives"]
        self.goes_on = (info["terminated"] == 0) & ~truncated
        return rows, rewards, terminated, truncated, {**info, OWN_REWARD: info["reward"]}

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if not options:
            return super().reset()
        ended = options["reset_mask"].nonzero()[0].astype(np.int32)
        # EnvPool spends an ended env's next step on the reset. Its `reset` would throw the other lives away.
        frames, *_, info = self.pool.step(np.zeros_like(ended), ended)
        order = info["env_id"]
        self.replace_rows(frames, order)
        unflagged = np.zeros(self.num_envs, bool)
        unflagged[order] = began_new_game(self.lives[order], info["lives"], frames) & self.goes_on[order]
        if unflagged.any():  # Such a new game has the old one's clock, and would time out early.
            super().reset(options={"reset_mask": unflagged})
        return self.latest, {GOES_ON: self.goes_on & ~unflagged}


class FrameSpaces:
    """The agent takes a game's stacks of frames, and gives its actions, as they are."""

    dtype = np.uint8
    action_kind = "discrete"
    masked = False
    blanks = ()

    def __init__(self, env: Any) -> None:
        self.parts = {(): env.observation_space}
        self.action_space = env.action_space
        self.action_parts = {(): env.action_space}
        self.settled: dict[str, Any] = {}
        self.observation_shape = env.observation_space.shape  # (stack, height, width).
        self.action_size = gym.spaces.flatdim(env.action_space)

    def env_actions(self, actions: np.ndarray) -> np.ndarray:
        return actions

    def nested(self, action: Any) -> Any:
        return action

    def row(self, observation: Any, mask: None) -> np.ndarray:
        return np.asarray(observation)

    def checked(self, observations: Any) -> np.ndarray:
        array = np.asarray(observations)
        if array.shape[1:] != self.observation_shape:
            raise refusal(f"The agent takes a batch of frames of shape {self.observation_shape}, not {array.shape}.")
        return array


class GameEnvs(VectorEnvs):
    @classmethod
    def read_spaces(cls, args: Any, env: Any) -> FrameSpaces:
        return FrameSpaces(env)

    def open(self, seeds: list[int]) -> tuple[Any, Any]:
        env_id = self.args.env_id
        fault = f"This script can't play {env_id}. It is no Atari game: use the script without _atari in its name."
        require(pool_family(env_id) == "atari", fault, "env_id")
        self.options = game_options(env_id, self.options, self.max_steps)
        pool = make_pool(env_id, seeds, self.options)
        return GameVector(pool, lambda frames, terminated: frames), FrameSpaces(pool)


# ---- JAX ----

# Weights, targets and optimiser states by name. Whatever is in an agent's `learner` is saved.
Learner = dict[str, Any]
jax.tree_util.register_dataclass(Info)


def limit_jax_threads(batch_size: int, hidden_sizes: Sequence[int], seeds: int = 1) -> None:
    """Handing a small layer's work to other threads costs more than it saves. JAX reads this once, as it starts."""
    products = batch_size * max(hidden_sizes, default=1) ** 2
    if products <= 256**3 and not {"NPROC", "PJRT_NPROC"} & os.environ.keys():
        second_pays = products >= 128 * 256**2 and seeds == 1  # Seeds take a core each.
        os.environ["PJRT_NPROC"] = str(min(2, usable_cores()) if second_pays else 1)
        os.environ["PLAINRL_LIMITS_THREADS"] = "1"  # An env that turns out to have an image takes the limit back.


def configure_jax() -> None:
    """Call before the first array is made. Compiled programs are kept for later runs."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # Handing a small call to a thread costs more than it.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")  # That costs only time.
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("plainrl") / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_compilation_cache_max_size", 2**28)  # With a limit, JAX also locks the folder.


def set_up_jax(args: Any) -> Array:
    """Returns the key for the first weights. All later noise comes from NumPy, as in the torch twin."""
    configure_jax()
    return jax.random.key(derive_seeds(args.seed, "weights")[0])


def to_device(values: Sequence[Any]) -> list[Array]:
    return list(values) if jax.default_backend() == "cpu" else jax.device_put(list(values))


def scan_updates(step: Callable[..., Any], carry: Any, inputs: Any, images: Any = True) -> Any:
    """`lax.scan`, unrolled for images on a CPU. There, a convolution's gradient takes ten times as long in a loop."""
    unroll = 0 if images and jax.devices()[0].platform == "cpu" else 1  # `True` would leave a loop around one step.
    return jax.lax.scan(step, carry, inputs, unroll=unroll)


def export_learner(agent: Any) -> dict[str, Any]:
    return flax.serialization.to_state_dict(jax.device_get(agent.learner))


def import_learner(agent: Any, saved: dict[str, Any]) -> None:
    arrays = flax.serialization.from_state_dict(agent.learner, saved)
    # The reshape fails if the checkpoint is of a network with other sizes.
    agent.learner = jax.tree.map(lambda new, old: jax.device_put(new.reshape(old.shape)), arrays, agent.learner)


# ---- The network for frames ----


def orthogonal(gain: float = math.sqrt(2)) -> dict[str, Any]:
    return {"kernel_init": nn.initializers.orthogonal(gain)}


def amplify_motion(pixels: Array, gain: float) -> Array:
    """x + gain (x - the stack's mean), which leaves a still background as it is. (batch, height, width, stack)."""
    return pixels + gain * (pixels - pixels.mean(-1, keepdims=True)) if gain else pixels


class NatureNetwork(nn.Module):
    """The network of Mnih et al. 2015, up to its last hidden layer. uint8 (batch, stack, height, width) in."""

    hidden_sizes: Sequence[int]
    motion_gain: float = 0.0
    layers: Sequence[tuple[int, int, int]] = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Channels, kernel and stride.
    brightest: int = 255
    layer_norm: bool = False

    @nn.compact
    def __call__(self, frames: Array) -> Array:
        def activate(inputs: Array) -> Array:
            return nn.relu(nn.LayerNorm(epsilon=1e-5)(inputs) if self.layer_norm else inputs)

        features = amplify_motion(frames.transpose(0, 2, 3, 1) / self.brightest, self.motion_gain)
        for outputs, kernel, stride in self.layers:
            features = activate(nn.Conv(outputs, (kernel, kernel), stride, "VALID", **orthogonal())(features))
        features = features.reshape(len(frames), -1)
        for outputs in self.hidden_sizes:
            features = activate(nn.Dense(outputs, **orthogonal())(features))
        return features


# ---- Compiled rollouts ----


class PoolState(NamedTuple):
    """What a compiled program carries from one step of the envs to the next."""

    handle: Any  # EnvPool's token, with Atari's lives beside it. Passing it on keeps the steps in order.
    observations: Any
    ended: Array  # These envs' next steps count for nothing: EnvPool resets them, or they were cut.


class Report(NamedTuple):
    """What the host needs to count a compiled rollout's steps and log its episodes. Arrays are (steps, envs)."""

    real: Any  # False for a step that EnvPool spent on a reset, or took past the time limit.
    scores: Any  # Raw rewards.
    over: Any  # The step ended an episode.
    info: dict[str, Any]  # The --log-info values.
    overdue: Any = False  # The env has gone on past the limit that EnvPool was given.


def step_once(pool_step: Any, handle: Any, actions: Array) -> Any:
    """Without the barrier, XLA on a GPU may call EnvPool again for each use of the result, and get blank frames."""
    return jax.lax.optimization_barrier(pool_step(handle, actions))


def tally_rollout(tally: Tally, report: Report) -> dict[int, dict[str, float]]:
    """The scalars of each finished episode, by the index of its last transition among the rollout's real ones."""
    indices = report.real.cumsum().reshape(report.real.shape) - 1
    episodes = {}
    for env, real in enumerate(report.real.T):
        steps = real.nonzero()[0]
        episode_starts = report.over[steps, env].nonzero()[0] + 1
        for span in np.split(steps, episode_starts):
            tally.returns[env] += report.scores[span, env].sum(dtype=np.float64)
            tally.lengths[env] += len(span)
            for key, values in report.info.items():
                require(values.ndim == 2, f"--log-info {key} must be one number.")
                tally.values[env, key] += values[span, env].astype(float).tolist()
            if len(span) and report.over[span[-1], env]:
                episodes[indices.item(span[-1], env)] = tally.close(env)
    return dict(sorted(episodes.items()))


# ---- Atari inside a compiled program ----


class XlaGames(GameEnvs):
    """Training calls `advance` inside its program, from `state`. Evaluation calls `step` from Python."""

    def __init__(self, args: Any, count: int, *options: Any, **keywords: Any) -> None:
        configure_jax()
        super().__init__(args, count, *options, **keywords)
        with explaining("EnvPool has no XLA on this system. Use ppo_atari_jax.py.", RuntimeError):
            handle, _, _, self.pool_step = self.vector.pool.xla()
        lives = np.full(count, np.inf, np.float32)
        self.state = jax.device_put(PoolState((handle, lives), self.observations, jnp.zeros(count, bool)))
        self.unlogged: list[dict[str, float]] = []  # Games whose last transition was in an earlier rollout.

    def advance(self, state: PoolState, actions: Array) -> tuple[PoolState, Transitions, Report]:
        """A reset step is reported as `over` if the game before it ended in its no-ops."""
        handle, lives_before = state.handle
        handle, (observations, rewards, terminated, truncated, info) = step_once(self.pool_step, handle, actions)
        terminated |= truncated & lost(self.vector.pool, lives_before, info)
        carried = pick_info(info, self.info_keys, len(actions))
        transitions = Transitions(state.observations, actions, rewards, observations, terminated, truncated, carried)
        selected = {key: info[key] for key in self.args.log_info if key in info}
        unflagged = began_new_game(lives_before, info["lives"], observations)
        over = jnp.where(state.ended, unflagged, (info["terminated"] != 0) | truncated)
        lives = jnp.where(over, np.inf, info["lives"].astype(np.float32))  # So that no game is closed twice.
        report = Report(~state.ended, info["reward"], over, selected)
        return PoolState((handle, lives), observations, terminated | truncated), transitions, report

    def episodes(self, report: Report) -> dict[int, dict[str, float]]:
        """As `tally_rollout`. A game that ended in a reset step ends at the transition before that step."""
        unflagged = report.over & ~report.real
        self.unlogged += [self.tally.close(env) for env in unflagged[0].nonzero()[0].tolist()]
        over = report.over.copy()
        over[:-1] |= unflagged[1:]
        episodes = tally_rollout(self.tally, report._replace(over=over))
        # A curve can't go back to an earlier rollout's step, and keeps one point at a step.
        for index in range(report.real.sum()):
            if self.unlogged and index not in episodes:
                episodes[index] = self.unlogged.pop(0)
        return dict(sorted(episodes.items()))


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

Envs = XlaGames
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
#     "envpool==1.2.5; python_version < '3.12'",
#     "envpool==1.2.7; python_version >= '3.12'",
#     "filelock==4.7.0",
#     "flax==0.12.8; python_version < '3.12'",
#     "flax==0.12.12; python_version >= '3.12'",
#     "gymnasium[classic-control]==1.4.0",
#     "jax==0.10.2; python_version < '3.12'",
#     "jax==0.12.1; python_version >= '3.12'",
#     "numpy==2.4.6; python_version < '3.12'",
#     "numpy==2.5.5; python_version >= '3.12'",
#     "optax==0.2.9",
#     "platformdirs==4.16.0",
#     "tensorboard==2.22.0",
#     "tqdm==4.70.2",
#     "tyro==1.0.17",
# ]
# ///
