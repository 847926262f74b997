"""Proximal Policy Optimization (PPO) in JAX, for Atari games on EnvPool.

Collect a rollout with the current policy, estimate each action's advantage A, then take several
epochs of minibatch steps up a surrogate that stops paying once the policy has moved far enough:

    ratio = pi(a | s) / pi_old(a | s)
    maximise  mean(min(ratio * A, clip(ratio, 1 - clip_coef, 1 + clip_coef) * A))

The agent learns from clipped rewards, and a lost life is an ending. Logs give the whole game's raw score.

Paper: Schulman et al. 2017, https://arxiv.org/abs/1707.06347. Departures from it: advantages are
normalised, values and gradients are clipped, the clip range stays fixed, and a time limit is not an ending.

    python ppo_atari_jax.py --env-id Breakout-v5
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
SCRIPT_NAME = "ppo_atari_jax"  # A run folder records it, and refuses a script with another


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

    # ---- Run flags: the plumbing reads these ----
    checkpoint_frequency: int | None = None  # Transitions between saves (default: by the clock); 0 for none midway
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
    eval_env_kwargs: str = "{}"  # JSON laid over --env-kwargs in evaluation, as for levels that training never saw
    eval_stochastic: bool = False  # Evaluate with the policy's own sampling, as at the end of training
    keep_best: bool = False  # Keep the agent of the best evaluation, in the run's best/
    init_from: str | None = None  # Start from the weights and normalisers of the run in this folder
    # ---- End of the run flags ----

    motion_gain: float = 0.0  # Add this multiple of what moves to the frames, so that a small ball stands out

    def __post_init__(self) -> None:
        check_flags(self)
        fault = "A minibatch needs 2 transitions or more: lower --num-minibatches or raise --num-steps."
        require(self.num_envs * self.num_steps >= 2 * self.num_minibatches, fault, "num_minibatches", "num_steps")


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

    observations: Array
    actions: Array
    log_probabilities: Array
    values: Array
    advantages: Array
    returns: Array


# ---- Networks ----


def orthogonal(gain: float = math.sqrt(2)) -> dict[str, Any]:
    return {"kernel_init": nn.initializers.orthogonal(gain)}


def amplify_motion(pixels: Array, gain: float) -> Array:
    """x + gain (x - the stack's mean), which leaves a still background as it is. (batch, height, width, stack)."""
    return pixels + gain * (pixels - pixels.mean(-1, keepdims=True)) if gain else pixels


class NatureNetwork(nn.Module):
    """The network of Mnih et al. 2015, up to its last hidden layer. uint8 (batch, stack, height, width) in."""

    hidden_sizes: Sequence[int]
    motion_gain: float = 0.0

    @nn.compact
    def __call__(self, frames: Array) -> Array:
        features = amplify_motion(frames.transpose(0, 2, 3, 1) / 255, self.motion_gain)
        for outputs, kernel, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
            features = nn.relu(nn.Conv(outputs, (kernel, kernel), stride, "VALID", **orthogonal())(features))
        features = features.reshape(len(frames), -1)
        for outputs in self.hidden_sizes:
            features = nn.relu(nn.Dense(outputs, **orthogonal())(features))
        return features


class ActorCritic(nn.Module):
    hidden_sizes: Sequence[int]
    spaces: Spaces
    motion_gain: float = 0.0

    def setup(self) -> None:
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
    def __init__(self, args: Args, spaces: Spaces) -> None:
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

    def predict(self, observations: np.ndarray) -> list[np.ndarray]:
        """Logits (envs, actions) and values (envs,)."""
        return jax.device_get(list(self.outputs(self.learner["network"], observations)))

    def draw(self, logits: np.ndarray) -> np.ndarray:
        """The argmax of logits plus Gumbel noise is a draw from their softmax."""
        return (logits + self.generator.gumbel(size=logits.shape)).argmax(-1)

    def act(self, observations: np.ndarray) -> np.ndarray:
        """Evaluation draws from the policy too, because a greedy one can loop for ever in a game."""
        observations = self.spaces.checked(observations)
        return self.draw(self.predict(observations)[0])

    @functools.partial(jax.jit, static_argnames="self")
    def prepare(self, rollout: Rollout) -> Samples:
        observations, actions, rewards, terminated, truncated, logits, values, next_values = rollout
        advantages = generalized_advantages(
            rewards, values, next_values, terminated, truncated, self.args.gamma, self.args.gae_lambda
        )
        observations, actions, logits, values, advantages = (
            jax.lax.collapse(array, 0, 2) for array in (observations, actions, logits, values, advantages)
        )
        log_probabilities, _ = categorical_scores(logits, actions)
        return Samples(observations, actions, log_probabilities, values, advantages, values + advantages)

    def loss(self, weights: Any, batch: Samples) -> tuple[Array, dict[str, Array]]:
        args = self.args
        advantages = batch.advantages
        if args.norm_adv:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        logits, values = self.network.apply(weights, batch.observations)
        log_probabilities, entropies = categorical_scores(logits, batch.actions)
        log_ratios = log_probabilities - batch.log_probabilities
        ratios = jnp.exp(log_ratios)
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

    def descend(self, learning_rate: float, learner: Learner, batch: Samples) -> tuple[Learner, dict[str, Array]]:
        gradients, metrics = jax.grad(self.loss, has_aux=True)(learner["network"], batch)
        changes, moments = self.optimizer(learning_rate).update(gradients, learner["optimizer"])
        return learner | {"network": optax.apply_updates(learner["network"], changes), "optimizer": moments}, metrics

    @functools.partial(jax.jit, static_argnames="self", donate_argnames="learner")
    def epoch(
        self, learner: Learner, samples: Samples, minibatches: Array, learning_rate: float
    ) -> tuple[Learner, dict[str, Array]]:
        """One optimiser step for each row of indices in `minibatches`."""
        batches = Samples(*(field[minibatches] for field in samples))
        learner, history = scan_updates(functools.partial(self.descend, learning_rate), learner, batches)
        return learner, {tag: values.mean() for tag, values in history.items()}

    def update(self, rollout: Rollout, learning_rate: float) -> dict[str, Any]:
        args = self.args
        samples = self.prepare(Rollout(*to_device(rollout)))
        shape = args.num_minibatches, len(samples.values) // args.num_minibatches  # A remainder sits each epoch out.
        epochs = []
        for _ in range(args.update_epochs):
            minibatches = self.generator.choice(len(samples.values), shape, replace=False)
            self.learner, metrics = self.epoch(self.learner, samples, *to_device([minibatches, learning_rate]))
            epochs.append(metrics)
            self.updates += args.num_minibatches
            if args.target_kl is not None and float(metrics["losses/approx_kl"]) > args.target_kl:
                break
        epochs, advantages, returns = jax.device_get((epochs, samples.advantages, samples.returns))
        metrics = {tag: sum(epoch[tag] for epoch in epochs) / len(epochs) for tag in epochs[0]}
        return metrics | {"losses/explained_variance": 1 - advantages.var() / (returns.var() + 1e-8)}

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
                for env_index, episode in episodes.items():  # The index gives each episode a step of its own.
                    logger.log_episode(episode, global_step - args.num_envs + env_index)

            remaining = 1 - previous_step / args.total_timesteps
            learning_rate = args.learning_rate * (remaining if args.anneal_lr else 1)
            metrics = agent.update(stack_steps(rollout), learning_rate)
            logger.log_metrics(metrics | {"charts/learning_rate": learning_rate}, global_step)
            run.safe_point(global_step)  # Saves and evaluates when due, and stops if asked to.

        return run.finish(global_step)


# ---- Plumbing for atari, jax: written by plainrl 0.2.0, checksum dda7ed6c02 ----

import collections
import contextlib
import copy
import ctypes
import errno
import hashlib
import importlib.metadata
import importlib.util
import inspect
import json
import operator
import os
import re
import shlex
import signal
import struct
import sys
import threading
import time
import types
import uuid
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from statistics import fmean
from typing import IO, Annotated, TypeVar, get_args, get_origin, get_type_hints

import filelock
import flax.serialization
import google_crc32c
import gymnasium as gym
import platformdirs
import tyro
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.text.summary_v2 import text_pb
from tqdm import tqdm

FORMER_DEFAULTS: dict[str, Any] = {}  # For a script that has changed some. Its `train` must take `run.args`.


class RunError(Exception):
    """A fault whose message says it all, so the command line shows it without a traceback."""

    flags: tuple[str, ...] = ()  # The fields of `Args` that are at fault. A sweep points to where they were set.


class OtherRunError(RunError):
    """A folder is sound, but holds another run than the one asked for."""

    def __init__(self, cause: str, advice: str = "", *flags: str) -> None:
        super().__init__(f"{cause} {advice}".strip())
        self.cause = cause
        self.flags = flags


def tell_user(message: str) -> None:
    """Ctrl-C also ends a `tee` that reads our output, and the run must still be saved."""
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr)


def notice(message: str) -> None:
    tell_user(f"note: {message}")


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


def plain_value(name: str, value: Any, hint: Any) -> Any:
    """NumPy's numbers and lists become what the command line gives, and so does a count such as 1e6."""
    if isinstance(value, np.generic | np.ndarray) and hint is not np.ndarray:
        value = value.tolist()
    if isinstance(value, list | tuple) and get_origin(hint) is tuple:
        member_hint = get_args(hint)[0] if ... in get_args(hint) else None
        return tuple(plain_value(name, member, member_hint) for member in value)
    if isinstance(value, float) and math.isfinite(value) and hint in (int, int | None):
        require(value.is_integer(), f"{as_flag(name)} is {value}, but must be a whole number.", name)
        return int(value)
    return value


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
    bare_hints = get_type_hints(type(args))
    for name, given in vars(args).items():
        default = getattr(type(args), name, None)
        value = plain_value(name, given, float if isinstance(default, float) else bare_hints.get(name))
        object.__setattr__(args, name, value)  # Args is frozen.
        rules = {rule for rule, names in names_by_rule.items() if name in names}
        rules.update(note for note in getattr(hints.get(name), "__metadata__", ()) if isinstance(note, str))
        if isinstance(default, int | float) and default < 0:
            rules.add("signed")
        for number in value if isinstance(value, tuple | list) else [value]:
            if isinstance(number, int | float):
                check_number(name, number, rules)
    for name in {"env_backend", "encoder"} & bare_hints.keys():
        if get_origin(bare_hints[name]) is Literal:
            options = get_args(bare_hints[name])
            fault = f"{as_flag(name)} is {getattr(args, name)}, but this script has only {', '.join(options)}."
            require(getattr(args, name) in options, fault, name)
    check_env_flags(args)


def check_env_flags(args: Args) -> None:
    fault = f"--env-id is {args.env_id}, but must look like Env-v0 or module:Env-v0."
    require(args.env_id.count(":") < 2, fault, "env_id")
    for name in ("env_kwargs", "eval_env_kwargs"):
        fault = as_flag(name) + """ must be a JSON object, like '{"key": 1}'."""
        with explaining(fault, ValueError, AttributeError, flags=(name,)):
            limit = json.loads(getattr(args, name, "{}")).get("max_episode_steps", 1)
        fault = f"max_episode_steps is {limit!r}, but must be a whole number above 0."
        require(type(limit) is int and limit > 0, fault, name)
    fault = "EnvPool's envs can't be wrapped. Use --env-backend gymnasium, or EnvPool's options in --env-kwargs."
    require(
        args.env_backend != "envpool" or not getattr(args, "env_wrappers", ()), fault, "env_wrappers", "env_backend"
    )
    fault = "--keep-best chooses among evaluations: raise --eval-episodes."
    require(args.eval_episodes or not getattr(args, "keep_best", False), fault, "keep_best", "eval_episodes")
    fault = "--capture-video films an evaluation: raise --eval-episodes."
    require(args.eval_episodes or not args.capture_video, fault, "capture_video", "eval_episodes")


def derive_seeds(seed: int, stream: str, count: int = 1) -> list[int]:
    """Independent seeds for each named stream. They have 31 bits, which is all that EnvPool takes."""
    sequence = np.random.SeedSequence(seed, spawn_key=tuple(stream.encode()))
    return (sequence.generate_state(count) >> 1).tolist()


@contextlib.contextmanager
def sparing_torch_settings() -> Iterator[None]:
    """Making an agent seeds torch and sets its threads, which is no business of a program that only plays it."""
    torch = sys.modules.get("torch")
    with contextlib.ExitStack() as stack:
        if torch:
            stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())))
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(setattr, torch.backends.cudnn, "deterministic", torch.backends.cudnn.deterministic)
        yield


def times_due(frequency: int | None, previous_step: int, global_step: int) -> int:
    """The multiples of `frequency` crossed, so that work per transition doesn't depend on --num-envs."""
    if not frequency:
        return 0
    return max(0, global_step // frequency - previous_step // frequency)


def usable_cores() -> int:
    """A job on a cluster, or a run in a sweep, may have only some of the machine's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def limit_jax_threads(args: Args, env_options: dict[str, Any]) -> None:
    """Handing a small layer's work to other threads costs more than it saves. JAX reads this once, as it starts."""
    if "jax" not in sys.modules or "NPROC" in os.environ:
        return
    convolves = getattr(args, "encoder", "mlp") != "mlp" or "episodic_life" in env_options  # Games have that option.
    rollout_size = args.num_envs * getattr(args, "num_steps", 1)
    batch_size = getattr(args, "batch_size", None) or rollout_size // getattr(args, "num_minibatches", 1)
    width = int(np.max(getattr(args, "hidden_sizes", None) or 1))
    products = batch_size * width**2
    if not convolves and args.env_backend != "playground" and products <= 256**3:
        second_pays = products >= 256 * 128**2 and getattr(args, "num_seeds", 1) == 1  # Seeds take a core each.
        os.environ.setdefault("PJRT_NPROC", str(min(2, usable_cores()) if second_pays else 1))


# Weights, targets and optimiser states by name. Whatever is in an agent's `learner` is saved.
Learner = dict[str, Any]


def dispatch_directly() -> None:
    """On a CPU, handing each small call to another thread costs more than the call. Set before the first array."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def cache_compiled_programs() -> None:
    """Keep them for later runs, in the user's cache folder unless JAX has been given another."""
    # A folder that is read-only, full or damaged costs only the time to compile.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("plainrl") / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_compilation_cache_max_size", 2**28)  # With a limit, JAX also locks the folder.


def configure_jax() -> None:
    """Call before the first array is made."""
    dispatch_directly()
    cache_compiled_programs()


def set_up_jax(args: Args) -> Array:
    """Returns the key for the first weights. All later noise comes from NumPy, as in the torch twin."""
    configure_jax()
    return jax.random.key(derive_seeds(args.seed, "weights")[0])


@functools.partial(jax.jit, static_argnames="layout")
def unpack(packed: Array, layout: tuple[Any, ...]) -> list[Array]:
    """Cut bytes into arrays. `layout` has the shape and the dtype of each."""
    ends = np.cumsum([math.prod(shape) * dtype.itemsize for shape, dtype in layout])
    return [part.view(dtype).reshape(shape) for part, (shape, dtype) in zip(jnp.split(packed, ends), layout)]


def to_device(values: Sequence[Any]) -> list[Array]:
    """All the arrays and numbers in one transfer."""
    if jax.default_backend() == "cpu":
        return list(values)
    arrays = [np.asarray(value, jnp.result_type(value)) for value in values]
    packed = np.concatenate([array.ravel().view(np.uint8) for array in arrays])
    layout = tuple((array.shape, array.dtype) for array in arrays)
    return unpack(jax.device_put(packed), layout)


def scan_updates(step: Callable[..., Any], carry: Any, inputs: Any, images: Any = True) -> Any:
    """`lax.scan`, unrolled for images on a CPU. There, a convolution's gradient takes ten times as long in a loop."""
    # 0 unrolls it all. `True` would leave a loop around a single step.
    unroll = 0 if images and jax.devices()[0].platform == "cpu" else 1
    return jax.lax.scan(step, carry, inputs, unroll=unroll)


def export_learner(agent: Any) -> dict[str, Any]:
    return flax.serialization.to_state_dict(jax.device_get(agent.learner))


def import_learner(agent: Any, saved: dict[str, Any]) -> None:
    arrays = flax.serialization.from_state_dict(agent.learner, saved)
    # The reshape fails if the checkpoint is of a network with other sizes.
    agent.learner = jax.tree.map(lambda new, old: jax.device_put(new.reshape(old.shape)), arrays, agent.learner)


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


def is_flattenable(space: gym.Space) -> bool:
    """Text could be flattened, but into the numbers of its letters, which no network here can read."""
    try:
        return space.is_np_flattenable and not isinstance(space, gym.spaces.Text)
    except NotImplementedError:
        return False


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


def import_envpool() -> Any:
    with explaining("EnvPool needs pip install envpool, libegl1 and libopengl0.", ImportError, OSError):
        if sys.platform == "linux":  # Unless this comes first, EnvPool 1.2.5 aborts when MuJoCo renders.
            ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
        import envpool
    return envpool


def game_id(env_id: str) -> str:
    return env_id.removeprefix("ALE/").replace("NoFrameskip-v4", "-v5")


def env_family(env_id: str) -> str | None:
    return import_envpool().registration.registry.specs.get(env_id, [None])[0]


def is_game(env_id: str) -> bool:
    return env_family(game_id(env_id)) == "envpool.atari"


def env_options(args: Args) -> dict[str, Any]:
    """For a game, EnvPool does the rest: 1 to 30 no-ops, fire on reset, skip 4, 84 x 84 grey, and 4 frames stacked."""
    options: dict[str, Any] = {}
    if args.env_backend == "envpool" and is_game(args.env_id):
        options = {
            "episodic_life": True,
            "reward_clip": True,
            "repeat_action_probability": 0.25 if args.env_id.startswith("ALE/") else 0.0,
            "max_episode_steps": 27_000,
        }
    options |= json.loads(args.env_kwargs)
    if args.capture_video:
        options["render_mode"] = "rgb_array"
    return options


def atari_hint(env_id: str) -> str:
    if env_id.startswith("ALE/") or "NoFrameskip" in env_id or env_id.endswith("-v5"):
        return (
            " For Atari, use ppo_atari.py, dqn_atari.py, c51_atari.py, or ppo.py --env-backend envpool --encoder cnn."
        )
    return ""


def make_pool(env_id: str, seeds: list[int], options: dict[str, Any], atari: bool = False) -> Any:
    """EnvPool's envs, one for each seed. `atari` says whether the caller keeps track of lives and raw scores."""
    envpool = import_envpool()
    threads = options.get("num_threads", 0)  # EnvPool would wait for ever on fewer than none.
    require(isinstance(threads, int) and threads >= 0, "num_threads in --env-kwargs must be 0 or more.", "env_kwargs")
    require("batch_size" not in options, "Every env steps each time: drop batch_size from --env-kwargs.", "env_kwargs")
    # EnvPool counts the machine's cores, not the job's, and a waiting thread spins. The lightest envs need few.
    light = env_family(env_id) in ("envpool.classic_control", "envpool.toy_text")
    options = {"num_threads": min(math.ceil(len(seeds) / (256 if light else 1)), usable_cores())} | options
    warnings.filterwarnings("ignore", ".*Box (low|high)'s precision lowered")  # EnvPool's spaces set this off.

    require(atari or not is_game(env_id), f"This script can't play {env_id}.{atari_hint(env_id)}", "env_id")
    require(env_id in envpool.registration.registry.specs, f"EnvPool has no {env_id}. Check --env-id.", "env_id")
    fault = f"This script can't play {env_id}. It is no Atari game: use the script without _atari in its name."
    require(is_game(env_id) or not atari, fault, "env_id")
    fault = f"Can't make {env_id}: check --env-kwargs, or use another env."
    with explaining(fault, TypeError, ValueError, RuntimeError, flags=("env_kwargs",)):
        pool = envpool.make_gymnasium(env_id, num_envs=len(seeds), seed=seeds, **options)
    players = pool.config["max_num_players"]
    require(players == 1, f"{env_id} has {players} players, and these agents play alone. Use another env.", "env_id")
    return pool


def check_game_options(options: dict[str, Any]) -> None:
    """EnvPool checks none of these, and crashes the process or plays nonsense."""
    for name, least, reason in [
        ("noop_max", 1, "At 1, every game starts alike."),
        ("stack_num", 1, "At 1, the agent sees the newest frame alone."),
        ("frame_skip", 1, "At 1, no frame is skipped."),
        ("img_height", 36, "The convolutions need frames of 36 x 36 or more."),
        ("img_width", 36, "The convolutions need frames of 36 x 36 or more."),
    ]:
        value = options.get(name, least)
        fault = f"{name} in --env-kwargs is {value!r}, but must be a whole number of {least} or more. {reason}"
        require(isinstance(value, int) and value >= least, fault, "env_kwargs")
    chance = options["repeat_action_probability"]
    fault = f"repeat_action_probability in --env-kwargs is {chance!r}, but must be from 0 to 1."
    require(isinstance(chance, int | float) and 0 <= chance <= 1, fault, "env_kwargs")
    require(options.get("gray_scale", True), "Games are played on grey frames only: drop gray_scale.", "env_kwargs")
    require("task" not in options, "--env-id chooses the game: drop task from --env-kwargs.", "env_kwargs")


def make_games(args: Args, seeds: list[int], max_steps: float) -> Any:
    options = env_options(args)
    if is_game(args.env_id):  # Any other id is refused in a moment.
        options["max_episode_steps"] = min(options["max_episode_steps"], max_steps)
        check_game_options(options)
    return make_pool(game_id(args.env_id), seeds, options, atari=True)


def began_new_game(lives_before: Any, lives: Any, frames: Any) -> Any:
    """Whether each env's game ended in the no-ops after a lost life. EnvPool then starts another, and sets no flag.

    More lives could be a bonus, but only a new game also fills the stack with its first frame.
    """
    return (lives > lives_before) & (frames == frames[:, -1:]).all((1, 2, 3))


class Games(contextlib.ExitStack):
    """Atari games. Transitions have clipped rewards and end with each life; episodes are whole games, raw."""

    def __init__(self, args: Args, seeds: list[int], max_steps: float) -> None:
        super().__init__()
        self.vector = make_games(args, seeds, max_steps)
        self.callback(self.vector.close)
        self.observations, _ = self.vector.reset()
        self.tally = Tally(len(seeds), args.log_info)

    def step(self, actions: np.ndarray) -> tuple[Transitions, dict[int, dict[str, float]]]:
        """Step every env, then reset those that ended. Also gives the finished games' scalars, by env index."""
        after, rewards, terminated, truncated, info = self.vector.step(actions)
        self.tally.add(info["reward"], info)
        transitions = Transitions(self.observations, actions, rewards, after, terminated, truncated)
        self.observations = after
        over = (info["terminated"] != 0) | truncated
        ended = (terminated | truncated).nonzero()[0].astype(np.int32)
        if len(ended):  # EnvPool spends an ended env's next step on the reset. `reset` would throw its lives away.
            frames, *_, restarted = self.vector.step(actions[ended], ended)
            self.observations = after.copy()
            order = restarted["env_id"]
            self.observations[order] = frames
            unflagged = order[began_new_game(info["lives"][order], restarted["lives"], frames) & ~over[order]]
            if len(unflagged):  # Such a new game has the old one's clock, and would time out early.
                frames, restarted = self.vector.reset(unflagged)
                self.observations[restarted["env_id"]] = frames
                over[unflagged] = True
        return transitions, {index: self.tally.close(index) for index in over.nonzero()[0].tolist()}


class Spaces(NamedTuple):
    observation_shape: tuple[int, ...]  # (stack, height, width), in uint8.
    action_size: int

    def checked(self, observations: Any) -> np.ndarray:
        array = np.asarray(observations)
        if array.shape[1:] != self.observation_shape:
            raise refusal(f"The agent takes a batch of frames of shape {self.observation_shape}, not {array.shape}.")
        return array


class Envs(Games):
    def __init__(self, args: Args, count: int, stream: str, max_steps: float = math.inf) -> None:
        super().__init__(args, derive_seeds(args.seed, stream, count), max_steps)
        self.spaces = Spaces(self.vector.single_observation_space.shape, int(self.vector.single_action_space.n))


class ProgressBar(tqdm):
    """A bar that can't be drawn, as when the pipe's reader has gone, doesn't end the run."""

    def display(self, *arguments: Any, **options: Any) -> None:
        with contextlib.suppress(OSError):
            super().display(*arguments, **options)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


def require_tracker(args: Args) -> None:
    require(not args.track or importlib.util.find_spec("wandb"), "--track needs: pip install wandb")


def record_checksum(content: bytes) -> bytes:
    """CRC-32C, rotated and shifted as the TFRecord format asks."""
    checksum = google_crc32c.value(content)
    return struct.pack("<I", ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF)


class Logger(contextlib.ExitStack):
    """TensorBoard, W&B and the progress bar."""

    def __init__(
        self, args: Args, folder: Path, run_id: str, first_step: int, returns: list[float], bar: bool = True
    ) -> None:
        super().__init__()
        self.returns = collections.deque(returns, maxlen=100)
        self.sps: float | None = None
        self.clock_step = 0  # Speed is measured from this step, and this time.
        self.clock_time = 0.0
        self.steps_taken = 0  # For a loop that logs its steps after it has taken later ones.
        self.after_metrics: Callable[[int], None] = lambda step: None  # The run puts its own work here.
        self.wandb: Any = None
        if args.track:
            import wandb

            place = args.wandb_entity, args.wandb_project_name, folder, run_id, folder.name
            reinit: Any = "default" if bar else "create_new"  # A run with no bar is one of several in this process.
            self.wandb = self.enter_context(wandb.init(*place, config=dict(vars(args)), resume="allow", reinit=reinit))
            self.wandb.define_metric("*", step_metric="global_step")
        self.file = self.enter_context((folder / f"events.out.tfevents.{time.time_ns()}").open("wb"))
        self.events = 0
        self.write(file_version="brain.Event:2")
        # A TensorBoard that is running forgets what it has read from this step on. The metrics of `first_step` stand.
        self.write(step=first_step + 1 if first_step else 0, session_log={"status": SessionLog.START})
        # An indented block is shown as it is, whatever Markdown a user's text holds.
        flags = json.dumps(vars(args), indent=4, default=os.fspath).strip("{}")
        self.write(step=first_step, summary=text_pb("hyperparameters", flags))
        interval = 0.2 if sys.stderr.isatty() else 30  # A log file keeps every redrawing.
        self.bar = ProgressBar(
            total=args.total_timesteps,
            initial=first_step,
            unit="step",
            mininterval=interval,
            miniters=0,
            disable=not bar,
        )
        self.callback(self.bar.close)

    def write(self, **fields: Any) -> None:
        """TensorBoard's own writer works the checksums out in Python, which takes most of an event's time."""
        event = Event(wall_time=time.time(), **fields).SerializeToString()
        length = struct.pack("<Q", len(event))
        self.file.write(length + record_checksum(length) + event + record_checksum(event))
        self.events += 1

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
            self.sps = (max(step, self.steps_taken) - self.clock_step) / (time.perf_counter() - self.clock_time)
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


CHUNK_BYTES = 2**21


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Write beside `path`, then rename: a kill at any moment leaves the old file or the new one.

    So does a power cut, if `durable`.
    """
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync_names(folder: Path) -> None:
    """Have the renames in this folder reach the disk before anything that counts on them."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Many network and FUSE mounts can't sync a folder.
                raise
        finally:
            os.close(descriptor)


def require_finite(array: np.ndarray) -> None:
    require(array.dtype.kind != "f" or all_finite(array), "A weight is not finite. Try a lower learning rate.")


def write_chunk(folder: Path, values: np.ndarray) -> str:
    """A chunk is named by its hash, so one that an earlier checkpoint wrote isn't written again."""
    name = hashlib.sha256(values.data).hexdigest()
    path = folder / "chunks" / name
    if not path.exists():
        require_finite(values)
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as file:
            file.write(values.data)
    return name


def save_checkpoint(folder: Path, states: dict[str, Any]) -> None:
    """Each state is stored as JSON, in which an array is the name of an entry of its own.

    The file is written anew each time, so it takes the agent and only a chunk's worth of other arrays. The rest are
    stored as chunks, and their entries are empty and give the dtype.
    """
    entries: dict[str, Any] = {"format": 1}
    in_use: set[str] = set()
    room = CHUNK_BYTES

    def store(value: Any, chunked: bool) -> dict[str, Any]:
        nonlocal room
        array = np.asarray(value)
        key = f"array_{len(entries)}"
        node: dict[str, Any] = {"$array": key}
        if chunked and array.nbytes > room:
            length = CHUNK_BYTES // array.itemsize
            chunks = np.split(array.ravel(), range(length, array.size, length))
            node |= {"shape": array.shape, "chunks": [write_chunk(folder, chunk) for chunk in chunks]}
            in_use.update(node["chunks"])
            entries["format"] = 2
            array = np.empty(0, array.dtype)
        room -= array.nbytes if chunked else 0
        require_finite(array)
        entries[key] = array
        return node

    texts = {}
    for name, state in states.items():
        texts[name] = json.dumps(state, default=functools.partial(store, chunked=name != "agent"))
        json.loads(texts[name], parse_constant=lambda word: require(word != "NaN", "A number to be saved is NaN."))
    if in_use:
        sync_names(folder / "chunks")
    with replacing(folder / "checkpoint.npz") as file:
        np.savez(file, allow_pickle=False, **entries, **texts)
    sync_names(folder)
    for path in folder.glob("chunks/*"):
        if re.fullmatch(r"[0-9a-f]{64}(\.partial)?", path.name) and path.name not in in_use:
            path.unlink()


def read_chunks(folder: Path, node: dict[str, Any], dtype: np.dtype) -> np.ndarray:
    array = np.empty(node["shape"], dtype)
    start = 0
    for name in node["chunks"]:
        content = (folder / "chunks" / name).read_bytes()
        require(hashlib.sha256(content).hexdigest() == name, f"chunks/{name} has changed")
        values = np.frombuffer(content, dtype)
        array.reshape(-1)[start : start + len(values)] = values
        start += len(values)
    return array


@contextlib.contextmanager
def explaining_checkpoint(path: Path) -> Iterator[None]:
    """A user who is told of damage may delete the run, so faults of the machine get other words."""
    try:
        yield
    except Exception as error:
        fault = f"{path} is damaged or another script's. Restore a backup, or start afresh in a new --run-dir."
        if isinstance(error, PermissionError):
            fault = f"There is no permission to read all of {path.parent}."
        elif isinstance(error, MemoryError) or "out of memory" in str(error).lower():  # So say torch and JAX of a GPU.
            fault = f"There is too little free memory to load {path}."
        raise refusal(f"{fault} ({type(error).__name__}: {error!s:.400})") from error


def load_checkpoint(folder: Path, **parts: Any) -> dict[str, Any]:
    """Load each part's state into it, and return the run's progress."""
    path = folder / "checkpoint.npz"
    require(path.exists(), f"{folder} has no checkpoint. Train in a new --run-dir, with --save-model.")
    with explaining_checkpoint(path), path.open("rb") as stream, np.load(stream) as file:
        require(file["format"] in (1, 2), f"format {file['format']} needs a newer script")

        def restore(node: dict[str, Any]) -> Any:
            if "$array" not in node:
                return node
            array = file[node["$array"]]
            return read_chunks(folder, node, array.dtype) if "chunks" in node else array

        for name, part in parts.items():
            part.load(json.loads(file[name].item(), object_hook=restore))
        return json.loads(file["progress"].item(), object_hook=restore)


def holds_state(value: Any, depth: int = 4) -> bool:
    if hasattr(value, "__array__") or isinstance(value, np.random.Generator):
        return True
    if not depth or inspect.isroutine(value) or inspect.ismodule(value) or inspect.isclass(value):
        return False
    members = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", {})
    members = members.values() if isinstance(members, dict) else members
    return any(holds_state(member, depth - 1) for member in members)


def plain_numbers(agent: Agent) -> dict[str, float]:
    return {name: value for name, value in vars(agent).items() if isinstance(value, int | float)}


def warn_of_unsaved(agent: Agent, state: dict[str, Any], first_numbers: dict[str, float]) -> None:
    """An attribute counts as saved if the state has an entry of its name. A number matters only if it has changed."""
    saved = {"args", "spaces", *state, *state.get("learner", ())}
    numbers = plain_numbers(agent)
    for name, value in vars(agent).items():
        matters = value != first_numbers.get(name) if name in numbers else holds_state(value)
        if matters and name not in saved and not name.startswith("_"):
            cure = f"Add it to Agent.state and Agent.load under that name, or call it _{name} if it needn't be saved."
            warnings.warn(f"Agent.{name} is left out of checkpoints. {cure}", stacklevel=1)


RUN_FILES = ("config.json", "checkpoint.npz", "result.json")


def event_files(folder: Path) -> list[Path]:
    """Ours alone. Other writers end a name with their host."""
    paths = folder.glob("events.out.tfevents.*")
    return [path for path in paths if re.fullmatch(r"events\.out\.tfevents\.\d{19}", path.name)]


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in RUN_FILES) or bool(event_files(folder))


def cut_curves(folder: Path, sizes: dict[str, int]) -> None:
    """Take the event files back to these sizes, because the later steps will be taken and logged again."""
    for path in event_files(folder):
        if path.name not in sizes:  # TensorBoard doesn't read it under this name.
            path.replace(folder / f"set-aside-events{path.suffix}")
        elif sizes[path.name] < path.stat().st_size:
            os.truncate(path, sizes[path.name])


def write_json_file(path: Path, content: dict[str, Any], durable: bool = True) -> None:
    with replacing(path, durable) as file:
        file.write(json.dumps(content, indent=2, default=os.fspath).encode())


# A run of version 0.1.0 has only the hash of its script. This is how those of the unedited scripts begin.
FIRST_RELEASE = """
a1c141=c51 7ba96f=c51_atari c36e4e=c51_atari_jax e1ae94=c51_jax b96cd2=ddpg 2695f9=ddpg_jax 75ccdc=dqn f787b5=dqn_atari
4c8fbf=dqn_atari_jax b64a81=dqn_jax 2ce8c4=ppo 2a7bf4=ppo_atari dfd6e6=ppo_atari_jax 18efc8=ppo_atari_xla_jax
e0c8a0=ppo_jax 7a29af=ppo_xla_jax b70a85=sac 7bdd7b=sac_jax 4f6f44=sarsa ede675=sarsa_jax 5448fb=td3 c6e173=td3_jax
"""


class Script(NamedTuple):
    name: str | None  # Its SCRIPT_NAME, which a copy keeps. Scripts from version 0.1.0 have none.
    path: Path
    args_class: type
    agent_class: type
    envs_class: Any
    env_options: Callable[..., dict[str, Any]]
    train: Callable[..., dict[str, Any]]
    evaluate: Callable[..., list[float]]
    space_records: Callable[..., list[Any]]
    former_defaults: dict[str, Any]

    def hash(self) -> str:
        return hashlib.sha256(self.path.read_bytes()).hexdigest()

    def open_run(self, folder: Path) -> tuple[Args, dict[str, Any]]:
        """A run's flags, and all of its config.json. A flag that is newer than the run takes its default."""
        hints = get_type_hints(self.args_class)
        fault = f"{folder} holds no run of this script. Check the path and the script."
        with explaining(fault, OSError, ValueError, LookupError, TypeError, AttributeError):
            config = json.loads((folder / "config.json").read_bytes())
            config["id"] = str(config["id"])
            self.require_own(folder, config)
            flags = {name: from_json(value, hints.get(name)) for name, value in config["args"].items()}
            return self.args_class(**flags), config

    def load_run(self, folder: Path, config: dict[str, Any], **parts: Any) -> None:
        try:
            load_checkpoint(folder, **parts)
        except RunError as error:
            if config:
                error.add_note(f"The run was started by {started_by(config)}.")
            raise

    def require_own(self, folder: Path, config: dict[str, Any]) -> None:
        flags = config["args"]
        names = dict(pair.split("=") for pair in FIRST_RELEASE.split())
        if released := names.get(config.get("script_hash", "")[:6]):
            config.setdefault("script", {"name": released, "file": f"{released}.py"})
        their_name = config.get("script", {}).get("name")
        ours = [field.name for field in dataclasses.fields(self.args_class)]
        if their_name and self.name:
            other = their_name != self.name
        else:  # A copy from version 0.1.0 has no name. But a run is named after it by default, and has all its flags.
            renamed = flags["exp_name"] not in (self.name, self.path.stem)
            first_flags = set(ours[: ours.index("seed")]) | ({"cuda"} & set(ours))
            other = renamed and not first_flags <= set(flags) and not (folder / "checkpoint.npz").exists()
        unknown = [name for name in flags if name not in ours]
        if other or unknown:
            detail = "" if other else f", which had the flag {unknown[0]}"
            cause = f"{folder} was started by {started_by(config)}{detail}, not by this {self.path.name}."
            raise OtherRunError(cause, "Use that script, or a new --run-dir.")


def started_by(config: dict[str, Any]) -> str:
    script = config.get("script", {"name": None, "file": f"{config['args']['exp_name']}.py"})
    is_copy = script["name"] not in (None, Path(script["file"]).stem)
    return script["file"] + (f" (a copy of {script['name']}.py)" if is_copy else "")


def from_json(value: Any, hint: Any) -> Any:
    """JSON has neither tuples nor paths."""
    if isinstance(value, list):
        return tuple(value)
    options = get_args(hint) or (hint,)
    if isinstance(value, str) and options[0] is Path:
        return Path(value)
    return value


# The signal that asked to stop, and when. Like the handlers, it belongs to the whole process.
STOP_REQUESTS: list[tuple[int, float]] = []


class StopRequested(BaseException):
    """Leaves the training loop once the run is saved. No `except Exception` in an env or a script can hold it up."""


def raise_if_stopped() -> None:
    if STOP_REQUESTS:
        raise StopRequested


def note_stop_request(number: int, frame: Any) -> None:
    if not STOP_REQUESTS:
        STOP_REQUESTS.append((number, time.monotonic()))
        with contextlib.suppress(OSError):  # Not `print`, which this handler may have interrupted.
            os.write(2, b"\nStopping at the next point where the work can be saved. Ctrl-C again stops at once.\n")
    # A launcher such as `uv run` may pass on a Ctrl-C that has reached us already. That is no second press.
    elif number == signal.SIGINT and time.monotonic() > STOP_REQUESTS[0][1] + 0.3:
        raise KeyboardInterrupt


@contextlib.contextmanager
def deferring_signals() -> Iterator[None]:
    """Within the block, a signal only asks to stop. After it, the program's own handlers are back, and get it."""
    deferred_already = any(signal.getsignal(number) is note_stop_request for number in (signal.SIGINT, signal.SIGTERM))
    if deferred_already or threading.current_thread() is not threading.main_thread():  # Only that may set handlers.
        yield
        return
    numbers = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    # One that is ignored, as under nohup, stays so. None is a handler from outside Python, which can't be put back.
    numbers = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    previous: dict[int, Any] = {number: signal.signal(number, note_stop_request) for number in numbers}
    try:
        yield
    except StopRequested:
        pass
    finally:
        for number in numbers:
            signal.signal(number, previous[number])
        received = [number for number, _ in STOP_REQUESTS]
        STOP_REQUESTS.clear()
    for caught in received:
        if callable(previous[caught]):
            previous[caught](caught, None)  # Python's own handler for Ctrl-C raises KeyboardInterrupt.
        sys.exit(128 + caught)


def clear_memory(player: Agent, step: Any = None) -> None:
    """A recurrent agent forgets at the start, and after a step that ends an episode or a life, as in training."""
    if hasattr(player, "start_episodes") and (step is None or step.terminated[0] or step.truncated[0]):
        player.start_episodes()


def acting_options(args: Args, agent: Agent) -> dict[str, Any]:
    """For `act`. With --eval-stochastic, they are those of the last step of training."""
    if not args.eval_stochastic:
        return {}
    epsilon = 0.0 if getattr(args, "noisy", False) else getattr(args, "end_e", 0.0)  # Noisy weights take its place.
    options = {"explore": True, "epsilon": epsilon}
    return {name: value for name, value in options.items() if name in inspect.signature(agent.act).parameters}


def play_episode(envs: Any, player: Agent, videos: Path | None, **options: Any) -> float:
    """The return of the single env's next episode."""
    with contextlib.ExitStack() as stack:
        if videos:
            import imageio.v2 as imageio

            videos.mkdir(exist_ok=True)
            rate = envs.vector.metadata.get("render_fps", 30)
            video = imageio.get_writer(videos / f"{time.time_ns()}.mp4", fps=rate, macro_block_size=2)
            stack.callback(video.close)
        while True:
            raise_if_stopped()
            if videos:
                video.append_data(envs.vector.render()[0])
            transitions, episodes = envs.step(player.act(envs.observations, **options))
            clear_memory(player, transitions)
            if episodes:
                return episodes[0]["charts/episodic_return"]


def evaluation_args(args: Args) -> Args:
    options = json.loads(args.env_kwargs) | json.loads(args.eval_env_kwargs)
    return dataclasses.replace(args, env_kwargs=json.dumps(options))


def play_episodes(script: Script, args: Args, agent: Agent, videos: Path | None) -> list[float]:
    """Episodes are played one after another in one env, so that short ones aren't favoured."""
    player = copy.copy(agent)
    player.generator = np.random.default_rng(derive_seeds(args.seed, "player"))  # Spares the training stream.
    clear_memory(player)
    with script.envs_class(evaluation_args(args), 1, "evaluation", args.eval_max_steps) as envs:
        fault = "The agent can't play the evaluation's env, which has other spaces than training's."
        require(envs.spaces == getattr(agent, "spaces", envs.spaces), fault, "eval_env_kwargs")
        options = acting_options(args, player)
        return [play_episode(envs, player, videos, **options) for _ in range(args.eval_episodes)]


def describe_spaces(envs: Any) -> dict[str, Any]:
    """What the agent's networks are built for, and the same in words."""
    observations = envs.vector.single_observation_space
    text = f"observations {observations!s:.200} and actions {envs.vector.single_action_space!s:.200}"
    sizes = [*envs.spaces, *getattr(envs.spaces, "details", ())]
    return {"sizes": json.dumps(sizes), "text": " ".join(text.split())}


def require_same_spaces(folder: Path, trained: dict[str, Any] | None, envs: Any) -> None:
    if trained and envs:
        given = describe_spaces(envs)
        fault = f"{folder} was trained on {trained['text']}, but this env has {given['text']}."
        require(trained["sizes"] == given["sizes"], fault, "env_id")


def open_trained_run(script: Script, folder: Path, args: Args | None = None) -> tuple[Args, dict[str, Any], Any]:
    """A single run's flags, its config.json, and its spaces if those are known or differ from the env's of `args`."""
    saved, config = script.open_run(folder)
    fault = f"{folder} holds several seeds. Name the folder of one, such as {folder / str(saved.seed)}."
    require(getattr(saved, "num_seeds", 1) == 1, fault)
    spaces = config.get("spaces")
    if args and not spaces and (saved.env_id, saved.env_kwargs) != (args.env_id, args.env_kwargs):
        # Version 0.1.0 recorded no spaces. Its env may be one that can't be made here.
        with contextlib.suppress(RunError), script.envs_class(saved, 1, "evaluation") as envs:
            spaces = describe_spaces(envs)
    return saved, config, spaces


def restore_agent(script: Script, folder: Path, args: Args | None) -> Any:
    has_config = (folder / "config.json").exists() or not args
    saved, config, trained = open_trained_run(script, folder, args) if has_config else (args, {}, None)
    args = args or saved
    with script.envs_class(args, 1, "evaluation") as envs:
        require_same_spaces(folder, trained, envs)
        agent = script.agent_class(args, envs.spaces)
    script.load_run(folder, config, agent=agent)
    return agent


def seen_parts(record: list[Any], args: Args, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    """The parts of a recorded observation space that the networks read, in their order."""
    kind, *arguments = record
    if kind not in ("Dict", "Tuple"):
        return {path: record}
    parts: dict[tuple[Any, ...], Any] = {}
    for key, member in arguments[0] if kind == "Dict" else enumerate(arguments[0]):
        chosen = key in (getattr(args, "obs_keys", ()) or [key])
        is_mask = key == "action_mask" and getattr(args, "action_mask", False)
        if path or (chosen and not is_mask):
            parts |= seen_parts(member, args, (*path, key))
    return parts


def compare_records(folder: Path, config: dict[str, Any], saved: Args, args: Args, records: list[Any]) -> None:
    """Spaces of equal sizes may still differ. Other parts are refused, but other bounds may be meant."""
    recorded = (config.get("spaces") or {}).get("records")
    if not recorded:
        return
    old_observations, old_actions = json.loads(recorded)
    new_observations, new_actions = json.loads(json.dumps(records))
    old = seen_parts(old_observations, saved)
    new = seen_parts(new_observations, args)
    # A mask from the info makes a lone part into an entry named "observation".
    names = [["/".join(map(str, path)) or "observation" for path in parts] for parts in (old, new)]
    names = [[name.removeprefix("observation/") for name in listed] for listed in names]
    fault = f"{folder} was trained on the observation's parts {names[0]}, in that order, but this env has {names[1]}."
    require(names[0] == names[1], fault, "env_id", "obs_keys")
    for what, before, now in ("observations", [*old.values()], [*new.values()]), ("actions", old_actions, new_actions):
        if before != now:
            notice(f"{folder} was trained on the {what} {before!s:.200}, not {now!s:.200}. Is a wrapper missing?")


def point_out_other_script(script: Script, folder: Path, config: dict[str, Any]) -> None:
    """An edited copy may have the same weights, and use them otherwise."""
    trainer = config.get("script", {}).get("file")
    if trainer != script.path.name and config.get("script_hash") != script.hash():
        notice(
            f"{folder} was trained by {trainer or 'another file'}, whose networks may differ from {script.path.name}'s."
        )


# These entries of a state belong to a run's course, as do all with "optimizer" in their names.
NOT_INHERITED = ("updates", "generator", "key", "sums")


# With these changed, the same weights mean something else.
MEANING_FLAGS = ("norm_obs", "v_min", "v_max", "dueling", "motion_gain")


def learned_leaves(tree: Any, left_out: Collection[str], path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    """A state's arrays and numbers, by the keys that lead to each."""
    if not isinstance(tree, dict | list):
        return {path: tree}
    leaves: dict[tuple[Any, ...], Any] = {}
    for key, member in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if key not in left_out and "optimizer" not in str(key):
            leaves |= learned_leaves(member, left_out, (*path, key))
    return leaves


def take_weights(agent: Agent, saved: dict[str, Any], left_out: Collection[str] = NOT_INHERITED) -> None:
    """Arrays are paired by their order in each network, since a mask can change their names."""
    state = agent.state()
    ours = learned_leaves(state, left_out)
    theirs = learned_leaves(saved, left_out)
    for part in dict.fromkeys(path[:2] for path in ours):
        paths = [path for path in ours if path[:2] == part]
        values = [value for path, value in theirs.items() if path[:2] == part]
        shapes = [np.shape(ours[path]) for path in paths]
        given = [np.shape(value) for value in values]
        fault = f"Its {part[-1]} has the shapes {given!s:.400}, but these flags and this env need {shapes!s:.400}."
        require(given == shapes, fault, "init_from")
        for path, value in zip(paths, values):
            functools.reduce(operator.getitem, path[:-1], state)[path[-1]] = value
    agent.load(state)


def inherit(script: Script, args: Args, agent: Agent, envs: Any) -> None:
    folder = Path(str(args.init_from))
    try:
        saved, config, spaces = open_trained_run(script, folder, args)
        require_same_spaces(folder, spaces, envs)
        compare_records(folder, config, saved, args, script.space_records(args, envs))
        point_out_other_script(script, folder, config)
        for name in MEANING_FLAGS:
            value = getattr(saved, name, None)
            fault = f"Its networks need {as_flag(name)} {value}, but this run has {getattr(args, name, None)}."
            require(value == getattr(args, name, None), fault, name)
        states: list[dict[str, Any]] = []
        script.load_run(folder, config, agent=types.SimpleNamespace(load=states.append))
        # A saved temperature is a multiple of its run's --alpha, so it would override a new one.
        same_alpha = all(getattr(saved, name, None) == getattr(args, name, None) for name in ("alpha", "autotune"))
        take_weights(agent, states[0], NOT_INHERITED if same_alpha else (*NOT_INHERITED, "temperature"))
    except RunError as error:
        error.args = (f"Can't start from {folder}. {getattr(error, 'cause', error)}",)
        raise


def first_defaults(script: Script, config: dict[str, Any]) -> dict[str, Any]:
    """Of the flags whose default has changed, as they were when the run was started."""
    if config:
        recorded = {name: from_json(value, None) for name, value in config.get("defaults", {}).items()}
        return script.former_defaults | recorded
    return {name: getattr(script.args_class, name) for name in script.former_defaults}


def with_first_defaults(script: Script, args: Args, saved: Args, config: dict[str, Any]) -> Args:
    """A flag that was at its default then, and is at its default now, keeps its saved value."""
    kept = {}
    for name, default in first_defaults(script, config).items():
        if getattr(saved, name) == default and getattr(args, name) == getattr(script.args_class, name):
            kept[name] = default
    return dataclasses.replace(args, **kept) if kept else args


EVALUATION_FLAGS = ("eval_e", "eval_episodes", "eval_max_steps", "eval_env_kwargs", "eval_stochastic", "capture_video")


# What may change when a run goes on.
FREE_FLAGS = {
    *("total_timesteps", "run_dir", "checkpoint_frequency", "eval_frequency", *EVALUATION_FLAGS),
    *("cuda", "compile", "log_info", "log_frequency", "track", "keep_best"),
}
FREE_PREFIXES = ("torch_", "wandb_")


def library_versions() -> dict[str, str]:
    libraries = ("numpy", "gymnasium", "torch", "jax", "flax", "optax", "envpool", "mujoco")
    versions = {name: importlib.metadata.version(name) for name in libraries if name in sys.modules}
    return versions | {"python": sys.version.split()[0]}


class RunFolder(contextlib.ExitStack):
    """What a folder holds of a run. Making one only reads. Entering it locks a run that is to go on."""

    def __init__(self, script: Script, args: Args) -> None:
        super().__init__()
        self.script = script
        self.args = args
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 1000}")
        self.folder = Path(args.run_dir or f"runs/{name}")
        self.lock = filelock.FileLock(self.folder / ".lock", blocking=False)
        self.read()

    def read(self) -> None:
        self.config: dict[str, Any] = {}
        self.changed: list[str] = []  # The flags that differ from the saved ones.
        if holds_run(self.folder):
            saved, self.config = self.script.open_run(self.folder)
            fault = f"{self.folder} holds an agent alone. To train it further, start a new run with --init-from."
            require("best_of_run" not in self.config, fault)
            self.args = with_first_defaults(self.script, self.args, saved, self.config)
            self.compare_flags(saved)
        self.id = self.config.get("id", uuid.uuid4().hex)
        self.result_step = self.result()["global_step"] if (self.folder / "result.json").exists() else 0
        self.finished = self.result_step >= self.args.total_timesteps
        self.progress: dict[str, Any] = {"global_step": 0, "returns": [], "event_sizes": {}}
        if not self.finished and (self.result_step or (self.folder / "checkpoint.npz").exists()):
            self.progress = load_checkpoint(self.folder)
        self.first_step: int = self.progress["global_step"]

    def compare_flags(self, saved: Args) -> None:
        for name, value in vars(saved).items():
            if not np.array_equal(value, getattr(self.args, name)):
                self.changed.append(name)
                if name not in FREE_FLAGS and not name.startswith(FREE_PREFIXES):
                    cause = f"{self.folder} has {as_flag(name)} {value}."
                    raise OtherRunError(cause, "Keep that, or use a new --run-dir.", name)

    def take_folder(self) -> None:
        with explaining(f"Can't write to {self.folder}, or another run is using it.", OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            self.lock.acquire()
        self.callback(self.lock.release)

    def __enter__(self) -> Any:
        if self.config and not self.finished:
            with contextlib.ExitStack() as undo:
                undo.callback(self.close)
                self.take_folder()
                self.read()  # Another process may have moved the run on since the first look.
                undo.pop_all()
        if self.finished and set(self.changed) & set(EVALUATION_FLAGS):
            notice(f"{self.folder} is finished, and its result stands. Use --evaluate to play it with other flags.")
        if self.finished and self.args.keep_best and "keep_best" in self.changed:
            notice(f"{self.folder} is finished, and has only its last agent. --keep-best needs a larger budget.")
        if not (self.finished or self.args.keep_best) and "keep_best" in self.changed:
            notice(f"Without --keep-best, {self.folder / 'best'} stays as it is, whatever the run goes on to score.")
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> Any:
        try:
            super().__exit__(kind, error, traceback)
        except OSError as later:
            refuse_full_disk(later, self.folder)
            raise
        refuse_full_disk(error, self.folder)

    def write_config(self, spaces: dict[str, Any] | None, device: str) -> None:
        script_hash = self.script.hash()
        starts = self.config.get("starts", [])
        if self.config and not starts:  # Version 0.1.0 kept the latest hash alone.
            starts = [{"global_step": 0, "script_hash": self.config.get("script_hash")}]
        if starts and starts[-1]["script_hash"] != script_hash:
            notice(f"{self.script.path.name} differs from the script that last trained this run.")
        self.config = {
            "args": vars(self.args),
            "defaults": first_defaults(self.script, self.config),
            "env_options": self.script.env_options(self.args),
            "spaces": spaces,
            "device": device,
            "versions": library_versions(),
            "script": {"name": self.script.name, "file": self.script.path.name},
            "script_hash": script_hash,
            "starts": [*starts, {"global_step": self.first_step, "script_hash": script_hash}],
            "id": self.id,
        }
        self.write_json("config.json", **self.config)

    def resume_command(self) -> str:
        return shlex.join([sys.executable, str(self.script.path), "--resume", str(self.folder)])

    def write_json(self, name: str, **content: Any) -> None:
        write_json_file(self.folder / name, content)

    def result(self) -> dict[str, Any]:
        path = self.folder / "result.json"
        saved = (self.folder / "checkpoint.npz").exists()
        cure = "Delete it to have it written again." if saved else "The curves are whole. Train in a new --run-dir."
        with explaining(f"{path} is damaged. {cure}", ValueError, LookupError, TypeError):
            result = json.loads(path.read_bytes())
            return result | {"global_step": int(result["global_step"]), "run_dir": str(self.folder)}


def refuse_full_disk(error: BaseException | None, folder: Path) -> None:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        cure = "Make room, and --resume goes on from its last checkpoint."
        raise refusal(f"Can't write to {folder}: {error.strerror}. {cure}") from error


class BestAgent:
    """Its step and score are in its checkpoint, so that a kill can't part them from it."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.folder = run.folder / "best"
        self.flags = {name: getattr(run.args, name, None) for name in EVALUATION_FLAGS if name != "capture_video"}
        self.kept: dict[str, Any] = {}
        if holds_run(self.folder):
            own = run.script.open_run(self.folder)[1]["id"] == run.id
            require(own, f"{self.folder} holds another run, where --keep-best would write. Move it.", "keep_best")
        if (self.folder / "checkpoint.npz").exists():
            self.kept = load_checkpoint(self.folder)
        if not run.args.eval_frequency:
            notice("--keep-best has only the last evaluation to choose from. Add --eval-frequency.")

    def keep(self, agent: Agent, global_step: int, score: float) -> None:
        self.folder.mkdir(exist_ok=True)
        write_json_file(self.folder / "config.json", self.run.config | {"best_of_run": True})
        self.kept = {"global_step": global_step, "eval_return": score, "evaluation": self.flags}
        save_checkpoint(self.folder, {"agent": agent.state(), "progress": self.kept})

    def consider(self, agent: Agent, global_step: int, score: float) -> None:
        """Of two equal agents, the later is kept."""
        if self.kept and self.kept["evaluation"] != self.flags:  # Its score is of another test.
            with sparing_torch_settings():
                holder = restore_agent(self.run.script, self.folder, self.run.args)
            self.keep(holder, self.kept["global_step"], fmean(self.run.script.evaluate(self.run.args, holder, None)))
        if score >= self.kept.get("eval_return", -math.inf):
            self.keep(agent, global_step, score)

    def summary(self) -> dict[str, Any]:
        return {"best_step": self.kept.get("global_step"), "best_eval_return": self.kept.get("eval_return")}


CHECKPOINT_SECONDS = 10.0  # Checkpoints by the clock are at least this far apart,
CHECKPOINT_SHARE = 0.02  # and take at most this share of the time.


class ScriptRun(RunFolder):
    """A run as its loop sees it. Nothing is written before `start`, so a refused run leaves nothing behind.

    `RunFolder` has read `config`, `progress`, `first_step` (the checkpoint's step, or 0) and `result_step` (that of
    result.json, or 0). It is an `ExitStack`: what is entered or pushed here is undone when the `with` block ends.
    """

    def __init__(self, script: Script, args: Args) -> None:
        super().__init__(script, args)
        self.envs: Any = None
        self.has_safe_points = False  # The loops of version 0.1.0 don't call `safe_point`.
        self.evaluating = False
        self.shows_progress = True
        self.checkpoint_share = CHECKPOINT_SHARE

    def tell(self, message: str) -> None:
        tell_user(message)

    def enter_context(self, context: Any) -> Any:
        if isinstance(context, self.script.envs_class):  # The first that a loop enters are those that it trains on.
            self.envs = self.envs or context
        return super().enter_context(context)

    def start(self, agent: Agent, **parts: Any) -> Logger:
        """Restore the agent and any other parts that have `state` and `load`, and open the logs."""
        self.agent: Any = agent
        self.parts = {"agent": agent, **parts}
        require_tracker(self.args)
        if self.args.init_from and not self.first_step:
            inherit(self.script, self.args, agent, self.envs)
        self.best = BestAgent(self) if self.args.keep_best else None
        if not self.lock.is_locked:  # A new run takes its folder only now, with its flags and envs accepted.
            self.take_folder()
            require(self.config or not holds_run(self.folder), f"Another run has just been started in {self.folder}.")
        if self.first_step:
            require_same_spaces(self.folder, self.config.get("spaces"), self.envs)
            self.script.load_run(self.folder, self.config, **self.parts)
        self.first_numbers = plain_numbers(agent)  # To notice one that changes, and that `state` leaves out.
        self.enter_context(deferring_signals())
        default_device = (
            sys.modules["jax"].devices()[0] if hasattr(agent, "learner") and "jax" in sys.modules else "cpu"
        )
        device = str(getattr(agent, "device", default_device))
        self.tell(f"Training on {device} from step {self.first_step}, in {self.folder}")
        records = self.envs and json.dumps(self.script.space_records(self.args, self.envs))  # As text, it is one line.
        self.write_config(self.envs and describe_spaces(self.envs) | {"records": records}, device)

        # A finished run whose budget has grown keeps its curves whole. Any other loses what followed its checkpoint.
        extends_finished_run = 0 < self.first_step == self.result_step
        if not extends_finished_run:
            (self.folder / "result.json").unlink(missing_ok=True)
            cut_curves(self.folder, self.progress["event_sizes"])
        returns = self.progress["returns"]
        self.logger = Logger(self.args, self.folder, self.id, self.first_step, returns, self.shows_progress)
        self.enter_context(self.logger)
        self.logger.after_metrics = self.after_metrics

        self.saved_step = self.first_step
        self.counted_step = self.first_step  # Where --checkpoint-frequency was last looked at.
        self.evaluated_step = self.first_step
        self.next_save_time = time.monotonic() + CHECKPOINT_SECONDS
        self.marked_events: int | None = None
        self.mark(self.first_step)
        self.write_status("running")
        self.push(self.leave)
        if extends_finished_run:  # Its last evaluation followed its checkpoint. Saving again keeps that on the curve.
            self.save(self.first_step)
            (self.folder / "result.json").unlink()
        if self.progress.get("evaluation_due") and self.args.eval_frequency:  # It was stopped before that was done.
            self.evaluate(self.first_step)
        return self.logger

    def write_status(self, state: str, error: str | None = None) -> None:
        status = {"state": state, "global_step": self.marked_step, "error": error}
        # This only informs, so a full disk, or a reader that blocks the rename, mustn't hide what matters.
        with contextlib.suppress(OSError):
            write_json_file(self.folder / "run-status.json", status, durable=False)
        self.next_status_time = time.monotonic() + 1

    def mark(self, global_step: int) -> None:
        """Note how far the logs have come, for a checkpoint of this step."""
        self.marked_step = global_step
        if self.marked_events != self.logger.events:  # DQN comes here at each step, mostly with nothing new logged.
            self.marked_events = self.logger.events
            self.marked_size = self.logger.file.tell()
            self.marked_returns = list(self.logger.returns)

    def safe_point(self, global_step: int) -> None:
        """Call between iterations, where the state is whole. Saves and evaluates when due, and stops when asked to."""
        self.has_safe_points = True
        checkpoint_due = times_due(self.args.checkpoint_frequency, self.counted_step, global_step)
        self.counted_step = global_step
        self.save_or_stop_if_due(global_step, save=bool(checkpoint_due))
        if times_due(self.args.eval_frequency, self.evaluated_step, global_step):
            self.evaluate(global_step)

    def after_metrics(self, global_step: int) -> None:
        """A loop with no `safe_point` saves and stops here, after it logs its metrics."""
        if not self.has_safe_points:
            self.save_or_stop_if_due(global_step, save=False)

    def save_or_stop_if_due(self, global_step: int, save: bool) -> None:
        self.mark(global_step)
        now = time.monotonic()
        if save or STOP_REQUESTS or (self.args.checkpoint_frequency is None and now > self.next_save_time):
            self.save(global_step)
        if now > self.next_status_time:
            self.write_status("running")
        raise_if_stopped()

    def save(self, global_step: int) -> None:
        self.mark(global_step)
        self.save_marked()

    def save_marked(self) -> None:
        self.logger.file.flush()
        if not self.args.save_model:
            return
        started = time.monotonic()
        os.fsync(self.logger.file.fileno())
        sizes = {path.name: path.stat().st_size for path in event_files(self.folder)}
        progress = {
            "global_step": self.marked_step,
            "returns": self.marked_returns,
            "event_sizes": sizes | {Path(self.logger.file.name).name: self.marked_size},
            "evaluation_due": bool(times_due(self.args.eval_frequency, self.evaluated_step, self.marked_step)),
        }
        states = {name: part.state() for name, part in self.parts.items()}
        warn_of_unsaved(self.agent, states["agent"], self.first_numbers)
        save_checkpoint(self.folder, states | {"progress": progress})
        self.saved_step = self.marked_step
        ended = time.monotonic()
        self.next_save_time = ended + max(CHECKPOINT_SECONDS, (ended - started) / self.checkpoint_share)

    def evaluate(self, global_step: int, last: bool = False) -> list[float]:
        left_to_finish = global_step >= self.args.total_timesteps and not last
        if left_to_finish or not self.args.eval_episodes:
            self.evaluated_step = global_step
            return []
        started = time.perf_counter()
        videos = self.folder / "videos" if last and self.args.capture_video else None
        self.mark(global_step)
        self.evaluating = True
        try:
            returns = self.script.evaluate(self.args, self.agent, videos)
        except Exception as error:
            if not last:
                error.add_note("This was in an evaluation. If your env can't be open twice, use --eval-frequency 0.")
            raise
        if self.best:
            self.best.consider(self.agent, global_step, fmean(returns))
        self.evaluating = False
        self.logger.log({"eval/episodic_return": fmean(returns)}, global_step)
        self.logger.clock_time += time.perf_counter() - started  # charts/SPS is the speed of training alone.
        self.evaluated_step = global_step
        self.mark(global_step)
        return returns

    def finish(self, global_step: int) -> dict[str, Any]:
        self.evaluated_step = global_step  # The last evaluation stands for any other that is due.
        self.save(global_step)
        if not self.agent.updates:
            notice("The budget ended before the first update, so nothing was learned. Raise --total-timesteps.")
        if self.envs:  # Some simulators allow only one instance.
            self.envs.close()
        eval_returns = self.evaluate(global_step, last=True)
        self.logger.close()
        self.write_json(
            "result.json",
            global_step=global_step,
            updates=self.agent.updates,
            sps=self.logger.sps,
            train_return=fmean(self.logger.returns) if self.logger.returns else None,
            eval_returns=eval_returns,
            **(self.best.summary() if self.best else {}),
        )
        return self.result()

    def leave(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Runs as the `with` block ends: saves if that is safe, records how the run ended, and says how to go on."""
        if error is None:
            self.write_status("finished")
            return
        # After a fault in an env or an evaluation, the weights are still those of the last safe point.
        # Any other fault may have come in the middle of an update.
        agent_intact = self.evaluating or (self.has_safe_points and getattr(self.envs, "failed", False))
        in_a_hurry = isinstance(error, KeyboardInterrupt)  # The second Ctrl-C.
        if agent_intact and self.marked_step > self.saved_step and not in_a_hurry:
            try:
                self.save_marked()
            except (RunError, OSError) as later:
                notice(f"No new checkpoint could be saved: {later}")

        # A signal to the whole group ends the env's own processes too. The env's error is then only the stop's echo.
        echo_of_stop = bool(STOP_REQUESTS) and agent_intact and isinstance(error, Exception)
        requested = bool(STOP_REQUESTS) and not isinstance(error, Exception)  # `StopRequested` is no `Exception`.
        stopped = requested or in_a_hurry or echo_of_stop
        self.write_status("stopped" if stopped else "failed", None if stopped else f"{kind.__name__}: {error}")
        self.logger.bar.close()
        command = self.resume_command()
        # Our own faults say what must come first, such as to lower the learning rate or to make room.
        has_own_advice = isinstance(error, RunError | OSError) and not agent_intact
        if self.saved_step and (stopped or not has_own_advice):
            self.tell(f"Saved at step {self.saved_step}. To go on:\n{command}")
        elif stopped:
            self.tell(f"Stopped with no checkpoint. To start again:\n{command}")
        if echo_of_stop:
            raise StopRequested


def space_record(space: Any, each_bound: bool = False) -> list[Any]:
    """The class's name, and its arguments. Without `each_bound`, a Box has only the outermost of its bounds."""
    if isinstance(space, gym.spaces.Dict):
        return ["Dict", [[key, space_record(member)] for key, member in space.items()]]
    if isinstance(space, gym.spaces.Tuple):
        return ["Tuple", [space_record(member) for member in space]]
    if isinstance(space, gym.spaces.Discrete):
        return ["Discrete", int(space.n), int(space.start)]
    if isinstance(space, gym.spaces.MultiDiscrete):
        return ["MultiDiscrete", space.nvec.tolist(), space.start.tolist()]
    if isinstance(space, gym.spaces.MultiBinary):
        return ["MultiBinary", space.shape]
    if not is_flattenable(space):
        return ["Text"]
    box: Any = space if isinstance(space, gym.spaces.Box) else gym.spaces.flatten_space(space)
    bounds = (box.low, box.high) if each_bound or not box.low.size else (box.low.min(), box.high.max())
    return ["Box", *(bound.tolist() for bound in bounds), box.shape, np.dtype(box.dtype).name]


def space_records(args: Any, envs: Any) -> list[Any]:
    """Of the observations and of the actions."""
    return [space_record(envs.vector.single_observation_space), space_record(envs.vector.single_action_space, True)]


def single_spaces(script: Script, args: Args, env: Any) -> Any:
    """Those of `env`, of a vector env, or else of the run's own env, under a vector env's names."""
    if env is None:
        backend: Any = args.env_backend.removesuffix("-async")
        with script.envs_class(dataclasses.replace(args, env_backend=backend), 1, "evaluation") as envs:
            env = envs.vector
    names = "observation_space", "action_space"
    spaces = {f"single_{name}": getattr(env, f"single_{name}", None) for name in names}
    if None in spaces.values():
        spaces = {f"single_{name}": getattr(env, name, None) for name in names}
    fault = f"`env` must have Gymnasium's observation_space and action_space, and {env!r:.100} doesn't."
    require(all(isinstance(space, gym.Space) for space in spaces.values()), fault)
    return types.SimpleNamespace(**spaces)


class Translator:
    def __init__(self, script: Script, args: Args, env: Any) -> None:
        self.vector = single_spaces(script, args, env)
        shape = self.vector.single_observation_space.shape or ()
        actions = self.vector.single_action_space
        fault = f"This script plays stacks of frames with Discrete actions, but the env has {shape} and {actions}."
        require(len(shape) == 3 and isinstance(actions, gym.spaces.Discrete), fault)
        self.spaces = Spaces(shape, int(actions.n))

    def rows(self, observation: Any, mask: Any) -> np.ndarray:
        return np.asarray(observation)[None]

    def action(self, actions: np.ndarray) -> Any:
        return actions[0]


class SavedPolicy:
    """It plays one env, as evaluation does, with the normalisers frozen."""

    def __init__(self, script: Script, translator_class: type, folder: Path, env: Any, flags: dict[str, Any]) -> None:
        self.script = script
        saved, config, trained_spaces = open_trained_run(script, folder)
        self.args: Any = dataclasses.replace(saved, capture_video=False, **flags)
        self.needs_masks = getattr(self.args, "action_mask", False)
        self.translator = translator_class(script, self.args, env)
        require_same_spaces(folder, trained_spaces, self.translator)
        self.records = script.space_records(self.args, getattr(self.translator, "envs", self.translator))
        compare_records(folder, config, saved, self.args, self.records)
        point_out_other_script(script, folder, config)
        with sparing_torch_settings():
            self.agent = script.agent_class(self.args, self.translator.spaces)
        script.load_run(folder, config, agent=self.agent)
        self.agent.generator = np.random.default_rng(derive_seeds(self.args.seed, "player"))
        self.options = acting_options(self.args, self.agent)

    def reset(self) -> None:
        """Call at the start of each episode. A recurrent policy forgets the last one."""
        clear_memory(self.agent)

    def take_masks(self) -> None:
        """A mask has no weights, so an agent that was trained without can be made again with."""
        require(hasattr(self.args, "action_mask"), f"{self.script.path.name} can't obey an action mask.")
        self.translator.take_masks()
        self.args = dataclasses.replace(self.args, action_mask=True)
        unmasked = self.agent
        with sparing_torch_settings():
            self.agent = self.script.agent_class(self.args, self.translator.spaces)
        take_weights(self.agent, unmasked.state())
        carried = {name: value for name, value in vars(unmasked).items() if name in ("generator", "_memory")}
        vars(self.agent).update(carried)

    def __call__(self, observation: Any, mask: Any = None) -> Any:
        """`mask` has an entry for each choice, which is true if it is legal."""
        if mask is not None and not getattr(self.args, "action_mask", False):
            self.take_masks()
        if mask is None and self.needs_masks:
            given = isinstance(observation, Mapping) and "action_mask" in observation
            require(given, "This agent was trained with --action-mask. Call policy(observation, mask).")
            mask = observation["action_mask"]
        return self.translator.action(self.agent.act(self.translator.rows(observation, mask), **self.options))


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
        value = word
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            name = flag[2:].replace("-", "_")
            words.append(flag)
            if not equals:
                continue
            if hints.get(name) is not bool and respell(value, hints.get(name)) == [value]:
                words[-1] = word  # After `=`, a value can't be taken for a flag.
                continue
        if hints.get(name) is bool and value.lower() in ("true", "false", "1", "0"):
            words[-1] = as_flag(name if value.lower() in ("true", "1") else f"no_{name}")
        else:
            words += respell(value, hints.get(name))
    return words


def require_no_new_default(script: Script, command_class: type, argv: list[str], args: Any) -> None:
    """A run keeps its former defaults. If the command itself gives the new value, that must not pass unheeded."""
    if not (script.former_defaults and args.run_dir and Path(args.run_dir, "config.json").exists()):
        return
    kept = with_first_defaults(script, args, *script.open_run(Path(args.run_dir)))
    given: Any = tyro.cli(command_class, args=argv, default=command_class(kept))
    for name in script.former_defaults:
        value = getattr(kept, name)
        fault = f"{args.run_dir} has {as_flag(name)} {value}. Keep that, or use a new --run-dir."
        require(getattr(given.training, name) == value, fault, name)


def parse_command(script: Script, command_class: type, argv: Sequence[str] | None, description: str | None) -> Any:
    """With --resume or --evaluate, the run's saved flags take the place of the defaults."""
    argv = respell_flags(sys.argv[1:] if argv is None else argv, script.args_class)
    command: Any = tyro.cli(command_class, args=argv, description=description)
    places = [place for place in (command.resume, command.evaluate, command.training.run_dir) if place]
    require(len(places) < 2, "Give only one of --run-dir, --resume and --evaluate.")
    folder = command.resume or command.evaluate
    if not folder:
        require_no_new_default(script, command_class, argv, command.training)
        return command
    saved = dataclasses.replace(script.open_run(folder)[0], run_dir=str(folder))
    if command.evaluate:
        saved = dataclasses.replace(saved, capture_video=False, eval_episodes=saved.eval_episodes or 10)
    return tyro.cli(command_class, args=argv, default=command_class(saved))


def run_command(script: Script, command_class: type, argv: Sequence[str] | None, description: str | None) -> None:
    try:
        command = parse_command(script, command_class, argv, description)
        args = command.training
        limit_jax_threads(args, script.env_options(args))  # Not in `train`: a user's own program may need them all.
        if command.evaluate:
            folder = command.evaluate
            videos = folder / "videos" if args.capture_video else None
            returns = script.evaluate(args, restore_agent(script, folder, args), videos)
        else:
            result = script.train(args)
            folder = result["run_dir"]
            returns = result["eval_returns"]
    except RunError as error:
        sys.exit(" ".join([f"error: {error}", *getattr(error, "__notes__", [])]))
    except KeyboardInterrupt:
        sys.exit(130)  # As a shell reports Ctrl-C. A run that had started has said how to go on.
    print(f"eval_return={fmean(returns) if returns else math.nan} run_dir={folder}")


def this_script() -> Script:
    parts = Args, Agent, Envs, env_options, train, evaluate, space_records, FORMER_DEFAULTS
    return Script(SCRIPT_NAME, Path(__file__), *parts)


class Run(ScriptRun):
    def __init__(self, args: Args) -> None:
        super().__init__(this_script(), args)


def read_config(folder: Path) -> tuple[Args, str]:
    """A run's flags and its id."""
    args, config = this_script().open_run(folder)
    return args, config["id"]


def load_agent(folder: str | Path, args: Args | None = None) -> Agent:
    """The agent that a run saved. It works in the networks' units: to play an env, use `load_policy`."""
    with sparing_torch_settings():
        return restore_agent(this_script(), Path(folder), args)


def load_policy(folder: str | Path, env: Any = None, **flags: Any) -> SavedPolicy:
    """`policy(observation)` gives an action for `env.step`, and `policy.reset()` starts an episode.

    Without `env`, the run's own is made once, for its spaces. `flags` are laid over the run's, as in `cuda=False`.
    """
    return SavedPolicy(this_script(), Translator, Path(folder), env, flags)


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
#     "flax==0.12.8; python_version < '3.12'",
#     "flax==0.12.12; python_version >= '3.12'",
#     "google-crc32c==1.9.1",
#     "gymnasium[classic-control]==1.4.0",
#     "imageio[ffmpeg]==2.39.0",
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
