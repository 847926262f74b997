"""Proximal Policy Optimization (PPO) in JAX, with envs that are written in JAX, for many seeds at once.

Collect a rollout with the current policy, estimate each action's advantage A, then take several
epochs of minibatch steps up a surrogate that stops paying once the policy has moved far enough:

    ratio = pi(a | s) / pi_old(a | s)
    maximise  mean(min(ratio * A, clip(ratio, 1 - clip_coef, 1 + clip_coef) * A))

`Agent.iterate` is all of that for one seed, as a pure function of the `learner`, which holds whatever changes.
The plumbing compiles it, with the envs, into one program for all seeds.

Paper: Schulman et al. 2017, https://arxiv.org/abs/1707.06347. Departures from it: observations,
rewards and advantages are normalised, gradients are clipped, and a time limit is not an ending.

    python ppo_pure_jax.py --env-id CartPole-v1 --num-seeds 4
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

# Names that are not defined here, such as `Runs` and `Envs`, are in the plumbing at the end of this file.
SCRIPT_NAME = "ppo_pure_jax"  # A run folder records it, and refuses a script with another
ACTION_KINDS = ("discrete", "bounded", "unbounded")  # The action spaces that it takes


@dataclasses.dataclass(frozen=True)
class Args:
    env_id: str = "CartPole-v1"  # An id that --env-backend has, or module:Class for an env of your own
    total_timesteps: Positive[int] = 120_000  # Transitions over all envs, for each seed
    num_envs: Positive[int] = 16  # Envs stepped side by side, for each seed
    num_steps: Positive[int] = 64  # Steps of each env in a rollout
    update_epochs: Positive[int] = 4  # Passes over each rollout
    num_minibatches: Positive[int] = 4  # Optimiser steps in each pass
    learning_rate: float = 2e-3  # Adam's step size
    anneal_lr: bool = True  # Lower the learning rate linearly to 0 over the budget
    gamma: ZeroToOne = 0.99  # Discount factor
    gae_lambda: ZeroToOne = 0.95  # 0 gives one-step advantages, 1 Monte Carlo ones
    clip_coef: Positive[float] = 0.2  # How far the ratio may move from 1 and still pay
    clip_vloss: bool = False  # Clip the value's change by --clip-coef too
    ent_coef: float = 0.0  # Weight of the entropy bonus
    vf_coef: float = 0.5  # Weight of the value loss
    max_grad_norm: Positive[float] = 0.5  # Longer gradients are scaled down to this
    target_kl: float | None = None  # End an update after an epoch whose mean KL is above this
    norm_adv: bool = True  # Standardise the advantages of each minibatch
    norm_obs: bool = True  # Standardise observations by their running mean and deviation, and clip at 10
    norm_reward: bool = True  # Divide rewards by the running deviation of the discounted return, and clip at 10
    hidden_sizes: Positive[tuple[int, ...]] = (64, 64)  # Layer widths of the actor and of the critic

    # ---- Run flags: the plumbing reads these ----
    checkpoint_frequency: int | None = None  # Transitions between saves (default: by the clock); 0 for none midway
    seed: int = 1  # Every random stream derives from this
    env_backend: Literal["gymnax", "playground"] = "gymnax"  # Whose envs, or whose interface your own class has
    env_kwargs: str = "{}"  # JSON passed to the env, such as '{"max_episode_steps": 200}'
    exp_name: str = Path(__file__).stem  # Part of the default folder's name
    run_dir: str | None = None  # The run's folder (default: a new one in runs/). A run in it goes on
    save_model: bool = True  # Write checkpoints
    eval_episodes: int = 10  # Episodes in an evaluation; 0 for none
    eval_frequency: int = 0  # Transitions between evaluations; 0 for the last one only
    eval_max_steps: Positive[int] = 30_000  # An evaluation episode is cut off here
    capture_video: bool = False  # Refused: this script can't film its envs
    log_info: tuple[str, ...] = ()  # Keys of the step info to log for each episode
    track: bool = False  # Log to Weights & Biases too
    wandb_project_name: str = "plainrl"  # The W&B project
    wandb_entity: str | None = None  # The W&B user or team
    eval_env_kwargs: str = "{}"  # JSON laid over --env-kwargs in evaluation, as for levels that training never saw
    eval_stochastic: bool = False  # Evaluate with the policy's own sampling, as at the end of training
    keep_best: bool = False  # Keep the agent of the best evaluation, in the run's best/
    init_from: str | None = None  # Start from the weights and normalisers of the run in this folder
    obs_keys: tuple[str, ...] = ()  # The parts of a dict observation that the agent sees (default: all)
    num_seeds: Positive[int] = 1  # Train this many seeds at once, from --seed on, each in a folder of its own
    # ---- End of the run flags ----

    encoder: Literal["mlp", "cnn"] = "mlp"  # What an image goes through. mlp flattens it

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


def gaussian_scores(means: Array, log_stds: Array, actions: Array) -> tuple[Array, Array]:
    """log pi(a) and the entropy of pi = N(mean, std^2). Each is (batch, dimensions) -> (batch,) twice."""
    log_normalizers = log_stds + 0.5 * math.log(2 * math.pi)
    log_densities = -0.5 * ((actions - means) / jnp.exp(log_stds)) ** 2 - log_normalizers
    return log_densities.sum(-1), (log_normalizers + 0.5).sum(-1)


def updated_moments(moments: dict[str, Array], batch: Array) -> dict[str, Array]:
    """A running mean and variance, with a batch counted in (Chan et al. 1979). The batch is (batch, size)."""
    count = moments["count"] + len(batch)
    share = len(batch) / count
    shift = batch.mean(0) - moments["mean"]
    variance = (1 - share) * (moments["variance"] + share * shift**2) + share * batch.var(0)
    return {"count": count, "mean": moments["mean"] + share * shift, "variance": variance}


def scaled(values: Array, variance: Array) -> Array:
    return (values / jnp.sqrt(variance + 1e-8)).clip(-10, 10)


def discounted_sums(sums: Array, rewards: Array, ended: Array, gamma: float) -> tuple[Array, Array]:
    """G_t = gamma G_{t-1} + r_t, from 0 in each episode. Returns the next `sums` (envs,) and each G (steps, envs)."""

    def step(earlier: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, over = now
        total = gamma * earlier + reward
        return total * ~over, total

    return jax.lax.scan(step, sums, (rewards, ended))


def draw_minibatches(key: Array, size: int, epochs: int, count: int) -> Array:
    """For each epoch, range(size) shuffled and cut up. A remainder sits it out. -> (epochs, count, size // count).

    Each index is sorted by random bits that are set above it, in a third of the time of `jax.random.permutation`.
    """
    index_bits = size.bit_length()
    marked = jax.random.bits(key, (epochs, size), np.uint32) << index_bits | jnp.arange(size, dtype=np.uint32)
    orders = jnp.sort(marked, stable=False) % 2**index_bits
    return orders[:, : size // count * count].reshape(epochs, count, -1)


# ---- Data ----


class Samples(NamedTuple):
    """A rollout as the loss sees it. Each field is (steps * envs, ...)."""

    observations: Array
    actions: Array
    log_probabilities: Array
    values: Array
    advantages: Array
    returns: Array


# ---- Networks ----


class TanhNetwork(nn.Module):
    """Orthogonal weights and zero biases. A small output gain starts the policy close to uniform."""

    sizes: Sequence[int]
    output_gain: float

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        for size in self.sizes[:-1]:
            inputs = nn.tanh(nn.Dense(size, kernel_init=nn.initializers.orthogonal(math.sqrt(2)))(inputs))
        return nn.Dense(self.sizes[-1], kernel_init=nn.initializers.orthogonal(self.output_gain))(inputs)


class ActorCritic(nn.Module):
    """`policy` and `value` take observations after `encoder`, which changes them only if they are images."""

    hidden_sizes: Sequence[int]
    spaces: Spaces

    def setup(self) -> None:
        self.encoder = Encoder(self.spaces)
        self.actor = TanhNetwork([*self.hidden_sizes, self.spaces.action_size], 0.01)
        self.critic = TanhNetwork([*self.hidden_sizes, 1], 1.0)
        self.log_std = self.param("log_std", nn.initializers.zeros, self.spaces.action_size)  # Unused if discrete.

    def __call__(self, observations: Array) -> Any:  # `init` makes the weights that this reaches.
        features = self.encoder(observations)
        return self.policy(features), self.value(features)

    def policy(self, features: Array) -> tuple[Array, Array]:
        """Logits or means (batch, actions), and the Gaussian's log deviations (actions,)."""
        return self.actor(features), self.log_std

    def value(self, features: Array) -> Array:
        return self.critic(features)[..., 0]


# ---- Agent ----


class Agent:
    """Each seed has a copy of this that differs only in `learner`, so its methods must not read `args.seed`."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        configure_jax()
        self.args = args
        self.spaces = spaces
        self.discrete = spaces.action_kind == "discrete"
        self.norm_obs = args.norm_obs and not spaces.images
        self.network = ActorCritic(args.hidden_sizes, spaces)
        self.learner = self.initialize(stream_key(args.seed, "agent"))
        self._generator = np.random.default_rng(derive_seeds(args.seed, "player"))  # For `act`, which training skips.

    @functools.partial(jax.jit, static_argnames="self", compiler_options={"xla_backend_optimization_level": 0})
    def initialize(self, key: Array) -> Learner:
        """This runs once, so optimising it would take longer than it saves."""
        key, weights_key = jax.random.split(key)
        weights = self.network.init(weights_key, np.zeros(self.spaces.observation_size, self.spaces.dtype))
        learner = {"network": weights, "optimizer": self.optimizer(0).init(weights), "key": key}
        for name, size in ("inputs", self.spaces.observation_size), ("returns", 1):
            learner[name] = {"count": jnp.zeros(()), "mean": jnp.zeros(size), "variance": jnp.ones(size)}
        # "sums" has the discounted return of each env's episode so far, for --norm-reward.
        return learner | {"updates": jnp.zeros((), int), "sums": jnp.zeros(self.args.num_envs)}

    @property
    def updates(self) -> int:
        return int(self.learner["updates"])

    def optimizer(self, learning_rate: Array | float) -> optax.GradientTransformation:
        """`flatten` makes one vector of all the gradients, so that each of these steps is one small kernel."""
        clipping = optax.clip_by_global_norm(self.args.max_grad_norm)
        return optax.flatten(optax.chain(clipping, optax.adam(learning_rate, eps=1e-5)))

    def normalize(self, learner: Learner, raw: Array) -> Array:
        return scaled(raw - learner["inputs"]["mean"], learner["inputs"]["variance"]) if self.norm_obs else raw

    @functools.partial(jax.jit, static_argnames="self")
    def choose(self, learner: Learner, observations: Array, noise: Array | float = 0.0) -> Array:
        """The argmax of logits plus Gumbel noise is a draw from their softmax. A noise of 0 is greedy."""
        network = self.network.bind(learner["network"])
        outputs, log_std = network.policy(network.encoder(self.normalize(learner, observations)))
        return (outputs + noise).argmax(-1) if self.discrete else outputs + jnp.exp(log_std) * noise

    @functools.partial(jax.jit, static_argnames="self")
    def sample(self, learner: Learner, observations: Array, key: Array) -> Array:
        """For --eval-stochastic."""
        draw = jax.random.gumbel if self.discrete else jax.random.normal
        return self.choose(learner, observations, draw(key, (*observations.shape[:-1], self.spaces.action_size)))

    def act(self, observations: np.ndarray, explore: bool = False) -> np.ndarray:
        observations = self.spaces.checked(observations)
        if explore:
            key = self._generator.integers(2**32, size=2, dtype=np.uint32)
            return np.asarray(self.sample(self.learner, observations, key))
        return np.asarray(self.choose(self.learner, observations))

    def collect(
        self, envs: Envs, learner: Learner, state: EnvState, key: Array, env_keys: Array
    ) -> tuple[EnvState, Any]:
        """The envs' next state, with a rollout and a report of its episodes whose fields are (steps, envs, ...)."""
        args = self.args
        draw = jax.random.gumbel if self.discrete else jax.random.normal
        noises = draw(key, (args.num_steps, args.num_envs, self.spaces.action_size))

        def step(state: EnvState, inputs: tuple[Array, Array]) -> tuple[EnvState, Any]:
            noise, keys = inputs
            state, transitions, report = envs.advance(state, self.choose(learner, state.observations, noise), keys)
            return state, (transitions, report)

        return jax.lax.scan(step, state, (noises, env_keys))

    def rescale(self, learner: Learner, raw: Transitions) -> tuple[Learner, Transitions]:
        """Scale a rollout's observations just as the policy saw them, and only then count them in."""
        rewards = raw.rewards
        if self.args.norm_reward:
            sums, history = discounted_sums(learner["sums"], rewards, raw.terminated | raw.truncated, self.args.gamma)
            learner = learner | {"sums": sums, "returns": updated_moments(learner["returns"], history.reshape(-1, 1))}
            rewards = scaled(rewards, learner["returns"]["variance"])
        observations = self.normalize(learner, raw.observations)
        following = self.normalize(learner, raw.next_observations)
        if self.norm_obs:
            learner = learner | {"inputs": updated_moments(learner["inputs"], jax.lax.collapse(raw.observations, 0, 2))}
        return learner, raw._replace(observations=observations, rewards=rewards, next_observations=following)

    def scores(self, network: ActorCritic, features: Array, actions: Array) -> tuple[Array, Array]:
        outputs, log_std = network.policy(features)
        if self.discrete:
            return categorical_scores(outputs, actions)
        return gaussian_scores(outputs, jnp.broadcast_to(log_std, outputs.shape), actions)

    def prepare(self, weights: Any, rollout: Transitions) -> Samples:
        """Scoring a whole rollout in one pass leaves only the actor to run while it is collected."""
        args = self.args
        network = self.network.bind(weights)
        observations = jax.lax.collapse(rollout.observations, 0, 2)
        actions = jax.lax.collapse(rollout.actions, 0, 2)
        features = network.encoder(observations)
        next_features = network.encoder(jax.lax.collapse(rollout.next_observations, 0, 2))
        values = network.value(features).reshape(rollout.rewards.shape)
        next_values = network.value(next_features).reshape(rollout.rewards.shape)
        advantages = generalized_advantages(
            rollout.rewards, values, next_values, rollout.terminated, rollout.truncated, args.gamma, args.gae_lambda
        )
        values = values.flatten()
        advantages = advantages.flatten()
        log_probabilities, _ = self.scores(network, features, actions)
        return Samples(observations, actions, log_probabilities, values, advantages, values + advantages)

    def loss(self, weights: Any, batch: Samples) -> tuple[Array, dict[str, Array]]:
        args = self.args
        network = self.network.bind(weights)
        advantages = batch.advantages
        if args.norm_adv:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        features = network.encoder(batch.observations)
        log_probabilities, entropies = self.scores(network, features, batch.actions)
        log_ratios = log_probabilities - batch.log_probabilities
        ratios = jnp.exp(log_ratios)
        values = network.value(features)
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

    def descend(self, learning_rate: Array, learner: Learner, batch: Samples) -> tuple[Learner, dict[str, Array]]:
        gradients, metrics = jax.grad(self.loss, has_aux=True)(learner["network"], batch)
        changes, moments = self.optimizer(learning_rate).update(gradients, learner["optimizer"])
        weights = optax.apply_updates(learner["network"], changes)
        return learner | {"network": weights, "optimizer": moments, "updates": learner["updates"] + 1}, metrics

    def update(
        self, learner: Learner, samples: Samples, minibatches: Array, learning_rate: Array
    ) -> tuple[Learner, dict[str, Array]]:
        """`minibatches` holds indices, (epochs, minibatches, size). Epochs past --target-kl are thrown away."""
        limit = self.args.target_kl

        def step(learner: Learner, indices: Array) -> tuple[Learner, dict[str, Array]]:
            return self.descend(learning_rate, learner, Samples(*(field[indices] for field in samples)))

        def epoch(carry: tuple[Learner, Array], rows: Array) -> Any:
            learner, going = carry
            trained, history = jax.lax.scan(step, learner, rows)
            metrics = {tag: values.mean() for tag, values in history.items()}
            if limit is None:
                return (trained, going), (metrics, going)
            learner = jax.tree.map(functools.partial(jnp.where, going), trained, learner)
            return (learner, going & ~(metrics["losses/approx_kl"] > limit)), (metrics, going)

        (learner, _), (history, counted) = jax.lax.scan(epoch, (learner, jnp.array(True)), minibatches)
        metrics = {tag: values.mean(where=counted) for tag, values in history.items()}
        unexplained = samples.advantages.var() / (samples.returns.var() + 1e-8)
        return learner, metrics | {"losses/explained_variance": 1 - unexplained}

    def iterate(
        self, envs: Envs, learner: Learner, state: EnvState, global_step: Array
    ) -> tuple[Learner, EnvState, dict[str, Array], EpisodeReport]:
        """Collect a rollout and learn from it."""
        args = self.args
        (key, noise_key, order_key), env_keys = envs.split(learner["key"], 3, args.num_steps)
        state, (rollout, report) = self.collect(envs, learner, state, noise_key, env_keys)
        learner, rollout = self.rescale(learner | {"key": key}, rollout)
        samples = self.prepare(learner["network"], rollout)
        minibatches = draw_minibatches(order_key, len(samples.values), args.update_epochs, args.num_minibatches)
        remaining = 1 - global_step / float(args.total_timesteps)  # As an integer, it might not fit in 32 bits.
        learning_rate = args.learning_rate * jnp.where(args.anneal_lr, remaining, 1)
        learner, metrics = self.update(learner, samples, minibatches, learning_rate)
        return learner, state, metrics | {"charts/learning_rate": learning_rate}, report

    def state(self) -> dict[str, Any]:
        learner = export_learner(self)
        del learner["sums"]  # A resumed run starts new episodes.
        return {"learner": learner}

    def load(self, state: dict[str, Any]) -> None:
        import_learner(self, state["learner"] | {"sums": np.zeros(self.args.num_envs, np.float32)})


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, or go on with the runs in `args.run_dir`. Returns `run_dir`, and with one seed result.json's entries."""
    with Runs(args) as runs:
        if runs.finished:
            return runs.result()
        envs = Envs(args, args.num_envs)
        runs.start(Agent(args, envs.spaces), envs)  # Compiles a loop around `Agent.iterate`, for all seeds at once.

        while runs.training():
            for logger, episodes, metrics, global_step in runs.advance():  # Some iterations of each seed.
                for step, episode in episodes.items():  # Each episode has a step of its own: that of its last action.
                    logger.log_episode(episode, step)
                logger.log_metrics(metrics, global_step)
            runs.safe_point()  # Saves and evaluates when due, and stops if asked to.

        return runs.finish()


# ---- Plumbing for jax, pure: written by plainrl 0.2.0, checksum 468fc5d6e5 ----

import collections
import contextlib
import copy
import errno
import hashlib
import importlib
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
import platformdirs
import psutil
import tyro
from jax.sharding import Mesh, NamedSharding, PartitionSpec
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


def export_learner(agent: Any) -> dict[str, Any]:
    return flax.serialization.to_state_dict(jax.device_get(agent.learner))


def import_learner(agent: Any, saved: dict[str, Any]) -> None:
    arrays = flax.serialization.from_state_dict(agent.learner, saved)
    # The reshape fails if the checkpoint is of a network with other sizes.
    agent.learner = jax.tree.map(lambda new, old: jax.device_put(new.reshape(old.shape)), arrays, agent.learner)


class ImagePart(NamedTuple):
    shape: tuple[int, int, int]  # (channels, height, width). Stacked frames count as channels.
    brightest: int  # The value that the encoder scales to 1.
    frames: int  # How many steps it seems to span.


class SpaceSizes(NamedTuple):
    observation_size: int  # The length of a row.
    action_size: int  # Choices of a discrete action, over all its parts, or dimensions of a continuous one.
    action_kind: str  # discrete, multi_discrete, bounded or unbounded


class Spaces(SpaceSizes):
    """An observation is one flat row of float32: its vector, and then with --action-mask, a 0 or 1 for each action.

    With images the row is uint8: the bytes of those floats, then each image, then padding to a multiple of 4.
    """

    # Programs unpack the three sizes, so these are no fields of the tuple.
    choices: tuple[int, ...] = ()  # Of each part of a multi_discrete action. Each is padded to the longest.
    masked: bool = False
    images: tuple[ImagePart, ...] = ()
    encoder: str = "mlp"

    @property
    def details(self) -> tuple[Any, ...]:
        return self.choices, self.masked, self.images, self.encoder

    def with_details(
        self, choices: tuple[int, ...], masked: bool, images: tuple[ImagePart, ...], encoder: str
    ) -> Spaces:
        """They go in a class of their own, since flax rebuilds a tuple from its class and its fields alone."""
        details = {"choices": choices, "masked": masked, "images": images, "encoder": encoder}
        return type("Spaces", (Spaces,), details)(*self)

    def __reduce__(self) -> tuple[Any, ...]:
        return (Spaces.with_details, (tuple(self), *self.details))

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and getattr(other, "details", self.details) == self.details

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()

    @property
    def dtype(self) -> type:
        return np.uint8 if self.images else np.float32

    @property
    def vector_size(self) -> int:
        pixels = sum(math.prod(image.shape) for image in self.images)
        floats = (self.observation_size - pixels) // 4 if self.images else self.observation_size
        return floats - self.masked * self.action_size

    def floats(self, observations: np.ndarray) -> np.ndarray:
        """A view of the vector and the mask."""
        if not self.images:
            return observations
        return observations[..., : 4 * (self.vector_size + self.masked * self.action_size)].view(np.float32)

    def vector(self, observations: np.ndarray) -> np.ndarray:
        return self.floats(observations)[..., : self.vector_size] if self.images or self.masked else observations

    def with_vector(self, observations: np.ndarray, vector: np.ndarray) -> np.ndarray:
        if not (self.images or self.masked):
            return vector
        observations = observations.copy()
        self.vector(observations)[:] = vector
        return observations

    def mask(self, observations: np.ndarray) -> np.ndarray:
        return self.floats(observations)[..., self.vector_size :] > 0

    def real_choices(self) -> np.ndarray:
        """Which outputs of a multi_discrete policy aren't padding. (action_size,)."""
        return np.ravel(np.arange(max(self.choices)) < np.array(self.choices)[:, None])

    def checked(self, observations: Any, batched: bool = False) -> np.ndarray:
        """Observations as the networks take them: (envs, observation_size)."""
        array: np.ndarray = np.asarray(observations, self.dtype)
        if array.shape[-1:] != (self.observation_size,) or (batched and array.ndim != 2):
            raise refusal(f"The agent takes observations of shape (envs, {self.observation_size}), not {array.shape}.")
        return array


def require_few_choices(count: int, what: str) -> None:
    fault = f"{what} has {count:,} choices, and the limit is 500,000: each is a unit of the network. Wrap the env."
    require(count <= 500_000, fault, "env_id")


class Transitions(NamedTuple):
    observations: Any
    actions: Any  # As the agent gave them: neither clipped nor rescaled.
    rewards: Any
    next_observations: Any  # At an episode's end, its final observation and never the next one's first.
    terminated: Any
    truncated: Any


class DeferredModule(types.ModuleType):
    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # The import statement's own questions.
            raise AttributeError(attribute)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), attribute)


@contextlib.contextmanager
def deferring(*names: str) -> Iterator[None]:
    """Code that imports these modules within the block loads them only when it first uses them."""
    for name in names:
        sys.modules.setdefault(name, DeferredModule(name))
    try:
        yield
    finally:
        for name in names:
            if isinstance(sys.modules.get(name), DeferredModule):
                del sys.modules[name]


class Outcome(NamedTuple):
    """A step of one env, before any reset."""

    state: Any
    observation: Any
    reward: Array
    terminated: Any
    truncated: Any
    info: dict[str, Any]


class ActionBounds(NamedTuple):
    low: np.ndarray
    high: np.ndarray


def actions_of(space: Any) -> int | ActionBounds:
    if hasattr(space, "n"):
        return int(space.n)
    return ActionBounds(*(np.broadcast_to(np.float32(bound), space.shape) for bound in (space.low, space.high)))


def env_options(args: Args) -> dict[str, Any]:
    return json.loads(args.env_kwargs)


def find_env_class(env_id: str, *methods: str) -> Any:
    module, _, name = env_id.partition(":")
    sys.path.insert(0, str(Path.cwd()))
    with explaining(f"Can't import {env_id}: check --env-id.", ModuleNotFoundError, ValueError, flags=("env_id",)):
        env_class = getattr(importlib.import_module(module), name, None)
    require(env_class, f"{module} has no {name}. Here --env-id is module:Class, and no Gymnasium id.", "env_id")
    for method in methods:
        require(hasattr(env_class, method), f"{env_id} has no {method}. Check --env-backend.", "env_id", "env_backend")
    return env_class


class GymnaxEnv:
    """An option goes to the class if it takes one of that name, and otherwise into the env's parameters."""

    def __init__(self, env_id: str, options: dict[str, Any], made: Any = None) -> None:
        if made is not None:
            env_class = type(made)
        else:
            env_class = find_env_class(env_id, "reset_env", "step_env") if ":" in env_id else self.registered(env_id)
        signature = inspect.signature(env_class).parameters
        own_options = {name: options.pop(name) for name in list(options) if name in signature}
        with explaining(f"Can't make {env_id}: check --env-kwargs.", TypeError, flags=("env_kwargs",)):
            self.env = env_class(**own_options) if made is None else made
        defaults = self.env.default_params
        names = [field.name for field in dataclasses.fields(defaults)]
        self.has_limit = "max_steps_in_episode" in names
        self.max_steps = options.pop("max_episode_steps", math.inf)
        if self.has_limit and self.max_steps < math.inf:
            options["max_steps_in_episode"] = self.max_steps
        for name in options:
            fault = f"{env_id} has no option {name}, but only {', '.join([*signature, *names])}. Check --env-kwargs."
            require(name in names, fault, "env_kwargs")
        self.parameters = dataclasses.replace(defaults, **options)
        self.observation_space = self.env.observation_space(self.parameters)

        space = self.env.action_space(self.parameters)
        fault = f"This script can't take {env_id}'s actions, a {type(space).__name__}. It takes Discrete, or floats."
        require(hasattr(space, "n") or (hasattr(space, "low") and np.dtype(space.dtype).kind == "f"), fault, "env_id")
        self.actions = actions_of(space)

    def registered(self, env_id: str) -> Any:
        plotting = deferring("seaborn", "matplotlib.pyplot")  # They take as long to load as JAX does.
        with explaining("gymnax's envs need: pip install gymnax==0.0.9 six", ImportError), plotting:
            import gymnax
        warnings.filterwarnings("ignore", "scatter inputs have incompatible types")  # Its MinAtar sets this off.
        fault = f"gymnax has no {env_id}. Check --env-id and --env-backend. It has {', '.join(gymnax.registered_envs)}."
        require(env_id in gymnax.registered_envs, fault, "env_id")
        require(env_id != "SimpleBandit-bsuite", f"gymnax 0.0.9 can't step {env_id}. Use another env.", "env_id")
        with explaining(f"gymnax can't make {env_id}.", NotImplementedError, OSError, flags=("env_id",)):
            return type(gymnax.make(env_id)[0])

    def reset(self, key: Array) -> tuple[Any, Any]:
        observation, state = self.env.reset_env(key, self.parameters)
        return state, observation

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        """gymnax's own `step` hides the final observation, and its `done` doesn't tell a time limit from an ending.

        An ending is what would have been done with a later limit too. The compiler merges the two steps' shared work.
        """
        observation, following, reward, done, info = self.env.step_env(key, state, action, self.parameters)
        terminated = done
        if self.has_limit:
            later = dataclasses.replace(self.parameters, max_steps_in_episode=self.parameters.max_steps_in_episode + 1)
            terminated = done & self.env.step_env(key, state, action, later)[3]
        return Outcome(following, observation, reward, terminated, done != terminated, info)


class PlaygroundEnv:
    """The options are laid over the env's config."""

    observation_space: Any = None

    def __init__(self, env_id: str, options: dict[str, Any], made: Any = None) -> None:
        limit = options.pop("max_episode_steps", None)
        self.env = self.make(env_id, options) if made is None else made
        config = self.env.unwrapped._config  # Trainers must apply these two settings, yet they have no public name.
        self.max_steps = limit or config.get("episode_length", math.inf)
        require(config.get("action_repeat", 1) == 1, "action_repeat must be 1. Raise ctrl_dt instead.", "env_kwargs")
        ones = np.ones(self.env.action_size, np.float32)
        self.actions: int | ActionBounds = ActionBounds(-ones, ones)

    def make(self, env_id: str, options: dict[str, Any]) -> Any:
        make = find_env_class(env_id, "reset", "step", "action_size") if ":" in env_id else self.registered(env_id)
        with explaining(f"Can't make {env_id}: check --env-kwargs.", KeyError, TypeError, flags=("env_kwargs",)):
            # The default, Warp, is made for NVIDIA's GPUs.
            return make(config_overrides=options if ":" in env_id else {"impl": "jax"} | options)

    def registered(self, env_id: str) -> Any:
        with explaining("MuJoCo Playground needs: pip install playground", ImportError):
            from mujoco_playground import registry
        fault = f"Playground has no {env_id}. Check --env-id. It has {', '.join(registry.ALL_ENVS)}."
        require(env_id in registry.ALL_ENVS, fault, "env_id")
        return functools.partial(registry.load, env_id)

    def reset(self, key: Array) -> tuple[Any, Any]:
        state = self.env.reset(key)
        return state, state.obs

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        """The state holds the env's own key."""
        state = self.env.step(state, action)
        return Outcome(state, state.obs, state.reward, state.done > 0, False, state.info | state.metrics)


class SpacesAlone:
    """A Gymnasium env, for a policy to play. No program can step it."""

    max_steps = math.inf

    def __init__(self, env: Any) -> None:
        self.observation_space = env.observation_space
        self.actions = actions_of(env.action_space)

    def reset(self, key: Array) -> tuple[Any, Any]:
        return None, copy.deepcopy(self.observation_space).sample()  # The env's own stream is left alone.


def adopt_env(args: Args, env: Any) -> GymnaxEnv | PlaygroundEnv | SpacesAlone:
    """An env that a user's program has made."""
    if hasattr(env, "step_env"):
        return GymnaxEnv(args.env_id, json.loads(args.env_kwargs), env)
    if hasattr(env, "action_size"):
        return PlaygroundEnv(args.env_id, {}, env)
    require(hasattr(env, "action_space"), f"`env` must be gymnax's, Playground's or Gymnasium's, not {env!r:.100}.")
    return SpacesAlone(env)


@functools.lru_cache(4)
def make_jax_env(backend: str, env_id: str, env_kwargs: str) -> GymnaxEnv | PlaygroundEnv:
    """These envs hold no state, so all seeds and evaluations can share one, and what was compiled for it."""
    return (GymnaxEnv if backend == "gymnax" else PlaygroundEnv)(env_id, json.loads(env_kwargs))


SEEDS_AXIS = "seeds"  # Where a device trains several seeds side by side.


class EnvState(NamedTuple):
    """What a compiled program carries from one step of the envs to the next. Arrays are (envs, ...)."""

    worlds: Any  # The envs' own states.
    observations: Array
    lengths: Array  # Of each episode so far.
    sums: Array  # Likewise, of the rewards and then of each --log-info value. (envs, 1 + keys).


class EpisodeReport(NamedTuple):
    """What the host needs to log the episodes that a step has ended."""

    lengths: Any  # (envs,), and 0 where the episode goes on.
    sums: Any  # (envs, 1 + keys).
    info: Any  # The step's own --log-info values. (envs, keys).


def flatten_parts(space: Any, observation: Any, keys: tuple[str, ...] = ()) -> Array:
    """One observation as a row of float32. A dict's parts go in the order of their names."""
    if isinstance(observation, Mapping | tuple):
        names: Any = sorted(keys or observation) if isinstance(observation, Mapping) else range(len(observation))
        spaces = getattr(space, "spaces", dict.fromkeys(names))
        return jnp.concatenate([flatten_parts(spaces[name], observation[name]) for name in names])
    if hasattr(space, "n"):
        return jax.nn.one_hot(observation, space.n, dtype=np.float32).ravel()
    return jnp.asarray(observation, np.float32).ravel()


def choose_rows(chosen: Array, these: Any, others: Any) -> Any:
    """For each env, its part of `these` if it is chosen, and else of `others`."""

    def choose(this: Array, other: Array) -> Array:
        return jnp.where(chosen.reshape(-1, *[1] * (other.ndim - 1)), this, other).astype(other.dtype)

    return jax.tree.map(choose, these, others)


class PureEnvs(contextlib.ExitStack):
    """Observations out as `Spaces` describes them, actions from 0 or in [-1, 1] in. It holds no state of its own."""

    action_kinds: tuple[str, ...]  # Those that the agent can take.

    def __init__(
        self, args: Args, count: int, stream: str = "training", max_steps: float = math.inf, env: Any = None
    ) -> None:
        super().__init__()
        require(not args.capture_video, "--capture-video can't film envs that are written in JAX.", "capture_video")
        self.args = args
        self.count = count
        self.env: Any = (
            make_jax_env(args.env_backend, args.env_id, args.env_kwargs) if env is None else adopt_env(args, env)
        )
        self.max_steps = min(max_steps, self.env.max_steps, np.iinfo(np.int32).max)
        _, observation = jax.eval_shape(self.env.reset, jax.ShapeDtypeStruct((2,), np.uint32))
        self.example = observation  # Its shapes alone.
        for key in args.obs_keys:
            parts = list(observation) if isinstance(observation, Mapping) else []
            fault = f"--obs-keys has {key}, but the observation's parts are: {', '.join(parts) or 'none'}."
            require(key in parts, fault, "obs_keys")
        self.image = self.find_image(observation) if args.encoder != "mlp" else None
        size = jax.eval_shape(self.flatten, observation).size
        images = (self.image,) if self.image else ()
        self.spaces = Spaces(size, *self.describe_actions()).with_details((), False, images, args.encoder)
        shapes = jax.tree.map(lambda part: part.shape, observation)
        # A run's config.json describes the spaces under Gymnasium's names.
        self.vector = types.SimpleNamespace(single_observation_space=shapes, single_action_space=self.env.actions)

    def describe_actions(self) -> tuple[int, str]:
        actions = self.env.actions
        if isinstance(actions, int):
            require_few_choices(actions, "The env's action")
            return actions, "discrete"
        fault = f"This script can't take {self.args.env_id}'s actions, which are continuous. Use ppo_pure_jax.py."
        require("bounded" in self.action_kinds, fault, "env_id")
        bounded = (actions.low > -1e18) & (actions.high < 1e18)  # Any other dimension is passed on as it is.
        low = np.where(bounded, actions.low, -1)
        high = np.where(bounded, actions.high, 1)
        self.center = high / 2 + low / 2
        self.scale = high / 2 - low / 2
        return actions.low.size, "bounded" if bounded.all() else "unbounded"

    def find_image(self, observation: Any) -> ImagePart:
        space = self.env.observation_space
        shape: Any = getattr(observation, "shape", ())
        planes = len(shape) == 3 and min(shape[:2]) >= 3 and hasattr(space, "low")
        fault = "--encoder cnn needs observations of (height, width, channels), from 0 to a bound, as MinAtar's are."
        require(planes and np.min(space.low) == 0 and 0 < np.max(space.high) < 1e18, fault, "encoder")
        return ImagePart((shape[2], *shape[:2]), 255, 1)

    def flatten(self, observation: Any) -> Array:
        """An image keeps its channels last, and becomes uint8 with its bound at 255."""
        row = flatten_parts(self.env.observation_space, observation, self.args.obs_keys)
        if not self.image:
            return row
        return (row * (255 / np.max(self.env.observation_space.high))).round().astype(np.uint8)

    def legal(self, actions: Array) -> Array:
        """The agent's actions in the env's own units."""
        bounds = self.env.actions
        if isinstance(bounds, int):
            return actions.astype(np.int32)
        return jnp.clip(self.center + self.scale * actions.reshape(-1, *bounds.low.shape), *bounds)

    def split(self, key: Array, count: int, steps: int) -> tuple[Array, Array]:
        """`count` keys, and those for `steps` calls of `advance`. Every further split would be slow to compile."""
        keys = jax.random.split(key, count + steps * 2 * self.count)
        return keys[:count], keys[count:].reshape(steps, 2, self.count, -1)

    def start(self, keys: Array) -> EnvState:
        """Every env at the start of an episode, each from a key of its own."""
        worlds, observations = jax.vmap(self.env.reset)(keys)
        # An array that was made from a Python number has a weak type, for which a program is compiled again.
        worlds = jax.tree.map(lambda array: array.astype(array.dtype), worlds)
        sums = jnp.zeros((self.count, 1 + len(self.args.log_info)), np.float32)
        return EnvState(worlds, jax.vmap(self.flatten)(observations), jnp.zeros(self.count, np.int32), sums)

    def logged_values(self, rewards: Array, info: dict[str, Any]) -> Array:
        """(envs, 1 + keys)."""
        for key in self.args.log_info:
            require(key in info, f"--log-info has {key}, but the env's info has: {', '.join(info) or 'nothing'}.")
            require(getattr(info[key], "size", 0) == self.count, f"--log-info {key} must be a number or a boolean.")
        return jnp.stack([rewards, *(info[key].ravel() for key in self.args.log_info)], -1, dtype=np.float32)

    def step(self, state: EnvState, actions: Array, keys: Array) -> tuple[EnvState, Transitions, EpisodeReport]:
        """A step of every env, with no reset."""
        outcome = jax.vmap(self.env.step)(keys, state.worlds, self.legal(actions))
        rewards = outcome.reward.reshape(self.count).astype(np.float32)
        lengths = state.lengths + 1
        terminated = outcome.terminated.reshape(self.count).astype(bool)
        truncated = outcome.truncated.reshape(self.count) | (lengths >= self.max_steps)
        observations = jax.vmap(self.flatten)(outcome.observation)
        values = self.logged_values(rewards, outcome.info)
        sums = state.sums + values
        # A simulation that blows up ends its episode. That observation has no value, but a NaN in it would spread.
        final = jnp.where(terminated[:, None] & ~jnp.isfinite(observations), 0, observations)
        transitions = Transitions(state.observations, actions, rewards, final, terminated, truncated)
        report = EpisodeReport(lengths * (terminated | truncated), sums, values[:, 1:])
        return EnvState(outcome.state, observations, lengths, sums), transitions, report

    def advance(self, state: EnvState, actions: Array, keys: Array) -> tuple[EnvState, Transitions, EpisodeReport]:
        """Step every env, then reset those that ended."""
        step_keys, reset_keys = keys
        state, transitions, report = self.step(state, actions, step_keys)
        ended = report.lengths > 0

        def restart(state: EnvState) -> EnvState:
            return choose_rows(ended, self.start(reset_keys), state)

        # A reset may cost as much as a step. Only a condition that all seeds share can skip it.
        state = jax.lax.cond(jax.lax.pmax(ended.any(), SEEDS_AXIS), restart, lambda state: state, state)
        return state, transitions, report


class Envs(PureEnvs):
    action_kinds = ACTION_KINDS


class Encoder(nn.Module):
    """Observations (..., observation_size) -> features (..., size). With no image it has no weights.

    An image goes through MinAtar's network (Young and Tian 2019): 16 filters of 3 x 3, and then 128 units.
    `layer_norm` normalises each of the two before its ReLU.
    """

    spaces: Spaces
    layer_norm: bool = False

    @nn.compact
    def __call__(self, observations: Array) -> Array:
        def layer(inputs: Array, size: int) -> Array:
            outputs = nn.Dense(size, kernel_init=nn.initializers.orthogonal(math.sqrt(2)))(inputs)
            return nn.relu(nn.LayerNorm(epsilon=1e-5)(outputs) if self.layer_norm else outputs)

        if not self.spaces.images:
            return observations
        (channels, height, width), brightest, _ = self.spaces.images[0]
        pixels = observations.reshape(-1, height, width, channels)
        # A dense layer on each patch is the convolution. Inside a loop on a CPU, nn.Conv's gradient is far slower.
        shifts = [(down, right) for down in range(3) for right in range(3)]
        windows = [pixels[:, down : height - 2 + down, right : width - 2 + right] for down, right in shifts]
        patches = jnp.concatenate(windows, -1).reshape(-1, 9 * channels) / brightest
        return layer(layer(patches, 16).reshape(*observations.shape[:-1], -1), 128)


def cgroup_limits(root: Path = Path("/")) -> list[int]:
    """The memory limits of this process's control groups and their parents, as a container or Slurm sets them."""
    limits = []
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        for place in (group, *group.parents):  # Version 1 names its controller, and version 2 doesn't.
            file = f"memory/{place}/memory.limit_in_bytes" if controllers else f"{place}/memory.max"
            with contextlib.suppress(OSError, ValueError):  # It may be hidden, or say "max".
                limits.append(int((root / "sys/fs/cgroup" / file).read_text()))
    return limits


def require_memory(size: int, what: str = "Replay", flag: str = "buffer_size") -> None:
    used = psutil.Process().memory_info().rss
    free = min([psutil.virtual_memory().available, *(limit - used for limit in cgroup_limits())])
    fault = f"{what} needs {size / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB is free. Lower {as_flag(flag)}."
    require(size <= free, fault, flag)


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


def evaluation_args(args: Args) -> Args:
    options = json.loads(args.env_kwargs) | json.loads(args.eval_env_kwargs)
    return dataclasses.replace(args, env_kwargs=json.dumps(options))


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


def stream_keys(seed: int, stream: str, count: int) -> np.ndarray:
    """JAX keys as plain integers, which a checkpoint can hold. (count, 2)."""
    return np.array(derive_seeds(seed, stream, 2 * count), np.uint32).reshape(count, 2)


def stream_key(seed: int, stream: str) -> np.ndarray:
    return stream_keys(seed, stream, 1)[0]


@functools.lru_cache(4)
def programs_of(choose: Callable[..., Array]) -> dict[str, tuple[Any, Any]]:
    """A policy's evaluation programs, by the text of their flags, since a user's own flag may be unhashable."""
    return {}


def evaluation_program(script: Script, args: Args, agent: Any) -> tuple[Any, Any]:
    """The envs, and a function from a learner and 1 + envs keys to the return of each env's first episode."""
    envs = script.envs_class(args, args.eval_episodes, "evaluation", args.eval_max_steps)

    def play(learner: Learner, keys: Array) -> Array:
        def step(carry: Any) -> Any:
            state, returns, playing, key = carry
            keys = jax.random.split(key, 1 + envs.count)
            if args.eval_stochastic:
                actions = agent.sample(learner, state.observations, jax.random.fold_in(keys[0], 2**31))
            else:
                actions = agent.choose(learner, state.observations)
            state, _, report = envs.step(state, actions, keys[1:])
            returns = jnp.where(playing, report.sums[:, 0], returns)
            return state, returns, playing & (report.lengths == 0), keys[0]

        first = envs.start(keys[1:]), jnp.zeros(envs.count, np.float32), jnp.ones(envs.count, bool), keys[0]
        return jax.lax.while_loop(lambda carry: carry[2].any(), step, first)[1]

    return envs, jax.jit(play)


def play_episodes(script: Script, args: Args, agent: Any, videos: Path | None) -> list[float]:
    """Each episode has an env of its own, so that short ones aren't favoured."""
    shared = dataclasses.replace(evaluation_args(args), seed=0, run_dir=None)  # One program serves every seed.
    programs = programs_of(agent.choose)
    if repr(shared) not in programs:
        programs[repr(shared)] = evaluation_program(script, shared, agent)
    envs, play = programs[repr(shared)]
    fault = "The agent can't play the evaluation's env, which has other spaces than training's."
    require(envs.spaces == agent.spaces, fault, "eval_env_kwargs")
    returns = np.asarray(play(agent.learner, stream_keys(args.seed, "evaluation", 1 + envs.count)))
    require(all_finite(returns), "The env gave a reward that is not finite.")
    return returns.tolist()


CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,  # XLA would leave AVX-512 half unused.
    # Its library is fast at matrix products alone, and slow when it takes in the sums around them.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}


def offer_cpu_devices(count: int) -> None:
    """JAX takes all cores for one device, where small programs use only one. A user's own choice stands."""
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if count > 1 and not chosen:
        with contextlib.suppress(RuntimeError):  # JAX has been used already, and its devices are settled.
            jax.config.update("jax_num_cpu_devices", count)


class SeedBatch:
    """`iterate(learner, state, global_step)` gives one seed's next learner and state, and then what is to be logged.

    The envs' states stay on the devices. The learners come back after each call, to be saved and evaluated.
    """

    def __init__(
        self,
        iterate: Callable[..., Any],
        learner: Learner,
        start: Callable[..., EnvState],
        keys: Sequence[np.ndarray],
        room: int,
    ) -> None:
        """`start` makes a seed's first state from its keys. A call may last up to `room` iterations."""
        self.iterate = iterate
        self.seeds = len(keys)
        offered = jax.local_devices(backend=jax.tree.leaves(learner)[0].device.platform)
        seeds_for_each = math.ceil(self.seeds / len(offered))
        devices = offered[: math.ceil(self.seeds / seeds_for_each)]
        self.padding = seeds_for_each * len(devices) - self.seeds
        self.mesh = Mesh(np.array(devices), ("devices",))
        split = PartitionSpec("devices")
        self.sharding = NamedSharding(self.mesh, split)
        run_once = {"xla_backend_optimization_level": 0}
        self.states = jax.jit(jax.vmap(start), out_shardings=self.sharding, compiler_options=run_once)(self.stack(keys))

        specs = split, split, split, PartitionSpec()
        sharded = jax.shard_map(self.repeat, mesh=self.mesh, in_specs=specs, out_specs=split, check_vma=False)
        learners, steps = self.stack([(learner, np.zeros(room, np.float32))] * self.seeds)
        lowered = jax.jit(sharded, donate_argnums=1).lower(learners, self.states, steps, 1)
        try:
            self.program = lowered.compile(CPU_OPTIONS)
        except jax.errors.JaxRuntimeError:  # XLA's options come and go.
            self.program = lowered.compile()

    def stack(self, trees: Sequence[Any]) -> Any:
        """Every device needs as many seeds, so the last device may train copies, which are thrown away."""
        padded = [*trees, *[trees[-1]] * self.padding]
        return jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *padded), self.sharding)

    def repeat(self, learners: Learner, states: EnvState, steps: Array, count: Array) -> tuple[Learner, EnvState, Any]:
        """One device's work. `steps` is (seeds, room), and `count` iterations of that room are used."""
        iterate = jax.jit(jax.vmap(self.iterate, axis_name=SEEDS_AXIS))  # With `jit`, it is traced only once.
        _, _, *shapes = jax.eval_shape(iterate, learners, states, steps[:, 0])
        logs = jax.tree.map(lambda like: jnp.zeros((*steps.shape, *like.shape[1:]), like.dtype), shapes)

        def one_more(index: Array, carry: Any) -> Any:
            learners, states, logs = carry
            learners, states, *logged = iterate(learners, states, steps[:, index])
            return learners, states, jax.tree.map(lambda log, new: log.at[:, index].set(new), logs, logged)

        return jax.lax.fori_loop(0, count, one_more, (learners, states, logs))

    def advance(self, learners: Sequence[Learner], steps: Sequence[np.ndarray], count: int) -> list[Any]:
        """Each seed's learner after `count` iterations, and its logs, whose arrays are (count, ...)."""
        stacked, self.states, logs = self.program(self.stack(learners), self.states, self.stack(steps), count)
        stacked, logs = jax.device_get((stacked, logs))
        logs = jax.tree.map(lambda log: log[:, :count], logs)
        return [jax.tree.map(lambda array, seed=seed: array[seed], (stacked, logs)) for seed in range(self.seeds)]


MOST_SEEDS = 256  # Each holds two files open, and many systems allow 1,024.
MOST_TRANSITIONS = 2**22  # In a rollout. Shuffling packs an index and its random bits into 32.
CALL_SECONDS = 0.5  # A compiled call lasts about this long, so that a stop is answered soon,
CALL_STEPS = 2**16  # and has room to log this many of each seed's steps.


class Iteration(NamedTuple):
    """What one seed has to log for a rollout and its update."""

    logger: Logger
    episodes: dict[int, dict[str, float]]  # By the number of the transition that ended each, from 0.
    metrics: dict[str, float]
    global_step: int


class SeedRun(ScriptRun):
    """One of several seeds. The group speaks for it."""

    def tell(self, message: str) -> None:
        pass


def ended_episodes(report: EpisodeReport, keys: tuple[str, ...], first_step: int) -> dict[int, dict[str, float]]:
    """The report's arrays are (steps, envs, ...)."""
    indices = np.flatnonzero(report.lengths)
    ended = np.unravel_index(indices, report.lengths.shape)
    episodes = {}
    for index, length, sums, last in zip(indices.tolist(), *(array[ended].tolist() for array in report)):
        episode = {"charts/episodic_return": sums[0], "charts/episodic_length": length}
        for key, total, value in zip(keys, sums[1:], last):
            episode |= {f"info/{key}": total / length, f"info_last/{key}": value}
        episodes[first_step + index] = episode
    return episodes


def require_sound(learner: Learner, metrics: dict[str, np.ndarray], reports: EpisodeReport, step: int) -> None:
    require(all_finite(reports.sums[..., 0]), "The env gave a reward that is not finite.")
    cure = "Try a lower learning rate, and check that the env's observations are finite."
    for tag, values in metrics.items():
        require(all_finite(values), f"{tag} is not finite after step {step}. {cure}")
    for name, part in learner.items():
        sound = all(all_finite(array) for array in jax.tree.leaves(part))
        require(sound, f"The learner's {name!r} is not finite after step {step}. {cure}")


class ScriptRuns(contextlib.ExitStack):
    """With one seed, the folder is its run. With more, it holds a config.json for --resume, and a run for each."""

    def __init__(self, script: Script, args: Args) -> None:
        super().__init__()
        fault = f"--num-seeds is {args.num_seeds:,}, and the limit is {MOST_SEEDS}. Use several commands."
        require(args.num_seeds <= MOST_SEEDS, fault, "num_seeds")
        self.script = script
        self.args = args
        self.size = args.num_envs * args.num_steps  # Transitions in an iteration.
        fault = f"A rollout has {self.size:,} transitions, and the limit is {MOST_TRANSITIONS:,}. Lower --num-steps."
        require(self.size <= MOST_TRANSITIONS, fault, "num_steps", "num_envs")
        self.failures: list[str] = []
        self.group = RunFolder(script, args) if args.num_seeds > 1 else None
        self.runs: list[ScriptRun] = [] if self.group else [ScriptRun(script, args)]
        if self.group:
            for seed in range(args.seed, args.seed + args.num_seeds):
                own = dataclasses.replace(args, seed=seed, num_seeds=1, run_dir=str(self.group.folder / str(seed)))
                self.runs.append(SeedRun(script, own))
        configure_jax()
        offer_cpu_devices(min(args.num_seeds, usable_cores()))

    def __enter__(self) -> Any:
        with contextlib.ExitStack() as undo:
            undo.push(self)
            if self.group:
                self.enter_context(self.group)
            self.signals = self.enter_context(contextlib.ExitStack())  # It must end after every run has.
            for run in self.runs:
                self.enter_context(run)
            undo.pop_all()
        self.steps = {run: run.first_step for run in self.runs if not run.finished}
        self.finished = not self.steps
        return self

    def start(self, agent: Any, envs: Any) -> None:
        """Give each seed a copy of the agent with a learner of its own, restore those, and open the logs."""
        if self.args.init_from and not all(self.steps.values()):  # So that it is refused before anything is written.
            inherit(self.script, self.args, copy.copy(agent), envs)
        row_bytes = 10 * envs.spaces.observation_size * np.dtype(envs.spaces.dtype).itemsize
        require_memory(row_bytes * self.size * len(self.steps), "A rollout of every seed", "num_steps")
        keys = [stream_keys(run.args.seed, f"training from {run.first_step}", envs.count) for run in self.steps]
        self.room = math.ceil(CALL_STEPS / self.size)
        # What is refused as the program is made has left nothing behind.
        self.batch = SeedBatch(functools.partial(agent.iterate, envs), agent.learner, envs.start, keys, self.room)
        self.pace = 1  # Iterations in the next call.
        self.members = list(self.steps)  # In the batch's order. One that fails keeps its place.

        require_tracker(self.args)
        self.signals.enter_context(deferring_signals())
        if self.group:
            if not self.group.lock.is_locked:
                self.group.take_folder()
            self.group.write_config(None, str(jax.devices()[0]))
            devices = self.batch.mesh.devices
            tell_user(f"Training {len(keys)} seeds on {len(devices)} x {devices[0].platform}, in {self.group.folder}")
            self.signals.push(self.say_how_to_go_on)
        for run in self.members:
            own = copy.copy(agent)
            own.args = run.args
            own.learner = jax.device_get(agent.initialize(stream_key(run.args.seed, "agent")))
            own.choose = agent.choose  # So that evaluation is compiled only once.
            run.envs = envs
            run.shows_progress = run is self.members[0]
            run.checkpoint_share /= len(self.members)
            run.start(own)

    def training(self) -> list[ScriptRun]:
        return [run for run, step in self.steps.items() if step < self.args.total_timesteps]

    def iterations_until_due(self, step: int) -> int:
        """A call ends where the budget does, and where a checkpoint or an evaluation is due."""
        frequencies = self.args.checkpoint_frequency, self.args.eval_frequency
        distances = [frequency - step % frequency for frequency in frequencies if frequency]
        return math.ceil(min([self.args.total_timesteps - step, *distances]) / self.size)

    def advance(self) -> Iterator[Iteration]:
        """Train every seed for some iterations, in one call of the compiled program."""
        training = self.training()
        count = min(self.pace, *(self.iterations_until_due(self.steps[run]) for run in training))
        steps = [self.steps.get(run, 0) + self.size * np.arange(self.room, dtype=np.float32) for run in self.members]
        started = time.perf_counter()
        results = self.batch.advance([run.agent.learner for run in self.members], steps, count)
        self.pace = min(self.room, math.ceil(count * CALL_SECONDS / (time.perf_counter() - started)))

        for run, (learner, (metrics, reports)) in zip(self.members, results):
            if run not in training:  # It has failed, or a kill left it ahead of the others.
                continue
            with self.failing_alone(run):
                require_sound(learner, metrics, reports, self.steps[run])
            if run not in self.steps:
                continue
            run.agent.learner = learner
            run.logger.steps_taken = self.steps[run] + count * self.size
            for values, *report in zip(zip(*(values.tolist() for values in metrics.values())), *reports):
                episodes = ended_episodes(EpisodeReport(*report), self.args.log_info, self.steps[run])
                self.steps[run] += self.size
                yield Iteration(run.logger, episodes, dict(zip(metrics, values)), self.steps[run])

    @contextlib.contextmanager
    def failing_alone(self, run: ScriptRun) -> Iterator[None]:
        """A seed that is refused, as when it has diverged, keeps its last checkpoint. The others go on."""
        try:
            yield
        except RunError as error:
            if not self.group:
                raise
            run.__exit__(RunError, error, None)
            del self.steps[run]
            self.failures.append(f"Seed {run.args.seed} failed: {error}")
            notice(self.failures[-1])

    def save(self) -> None:
        for run, step in list(self.steps.items()):
            if run.saved_step < step:
                with self.failing_alone(run):
                    run.save(step)

    def safe_point(self) -> None:
        """Saves and evaluates each seed when due. If a stop or an evaluation's exception ends the loop, saves all."""
        clocks = {run.logger: run.logger.clock_time for run in self.steps}
        try:
            for run, step in list(self.steps.items()):
                with self.failing_alone(run):
                    run.safe_point(step)
        except (StopRequested, Exception) as error:
            if self.group and not isinstance(error, OSError):
                self.save()
            raise
        evaluating = sum(logger.clock_time - before for logger, before in clocks.items())
        for logger, before in clocks.items():  # No seed's evaluation counts in any seed's charts/SPS.
            logger.clock_time = before + evaluating

    def say_how_to_go_on(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self.group and error and not isinstance(error, RunError | OSError):
            step = min((getattr(run, "saved_step", run.first_step) for run in self.steps), default=0)
            state = f"Saved at step {step}" if step else "Not every seed has a checkpoint"
            tell_user(f"{state}. To go on:\n{self.group.resume_command()}")

    def finish(self) -> dict[str, Any]:
        self.save()  # Before any evaluation, which takes time.
        for run, step in list(self.steps.items()):
            with self.failing_alone(run):
                run.finish(step)
                run.close()
        if self.failures:
            raise refusal(" ".join([*self.failures, f"{len(self.runs) - len(self.failures)} other seeds finished."]))
        return self.result()

    def result(self) -> dict[str, Any]:
        """For several seeds: the group's folder, all evaluation returns, and each seed's own result in `runs`."""
        results = [run.result() for run in self.runs]
        if not self.group:
            return results[0]
        returns = [value for result in results for value in result["eval_returns"]]
        return {"run_dir": str(self.group.folder), "eval_returns": returns, "runs": results}


def part_record(space: Any, observation: Any, keys: tuple[str, ...] = ()) -> list[Any]:
    """The Gymnasium space that flattens as `flatten_parts` does: its class's name, and its arguments."""
    if isinstance(observation, Mapping):
        spaces = getattr(space, "spaces", dict.fromkeys(observation))
        return ["Dict", [[key, part_record(spaces[key], observation[key])] for key in sorted(keys or observation)]]
    if isinstance(observation, tuple):
        members = getattr(space, "spaces", [None] * len(observation))
        return ["Tuple", [part_record(*pair) for pair in zip(members, observation)]]
    if hasattr(space, "n"):
        return ["Discrete", int(space.n), 0]
    low = float(np.min(getattr(space, "low", -np.inf)))
    high = float(np.max(getattr(space, "high", np.inf)))
    return ["Box", low, high, observation.shape, "float32"]


def space_records(args: Args, envs: Any) -> list[Any]:
    """Of the observations and of the actions, as JSON, so that a run can be exported without its env."""
    observations = part_record(envs.env.observation_space, envs.example, args.obs_keys)
    actions = envs.env.actions
    if isinstance(actions, int):
        return [observations, ["Discrete", actions, 0]]
    return [observations, ["Box", actions.low.tolist(), actions.high.tolist(), actions.low.shape, "float32"]]


class Translator:
    def __init__(self, script: Script, args: Args, env: Any) -> None:
        self.envs = script.envs_class(args, 1, "evaluation", env=env)
        self.vector = self.envs.vector
        self.spaces = self.envs.spaces
        self.flatten = jax.jit(self.envs.flatten)
        self.legal = jax.jit(self.envs.legal)

    def rows(self, observation: Any, mask: Any) -> np.ndarray:
        with explaining("The observation doesn't fit the env's.", TypeError, ValueError, LookupError):
            return np.asarray(self.flatten(np.asarray(observation) if type(observation) is list else observation))[None]

    def action(self, actions: np.ndarray) -> Any:
        return np.asarray(self.legal(actions))[0]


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


class Runs(ScriptRuns):
    def __init__(self, args: Args) -> None:
        super().__init__(this_script(), args)


if __name__ == "__main__":
    main()


# /// script
# requires-python = ">=3.11,<3.15"
# dependencies = [
#     "filelock==4.7.0",
#     "flax==0.12.8; python_version < '3.12'",
#     "flax==0.12.12; python_version >= '3.12'",
#     "google-crc32c==1.9.1",
#     "gymnax==0.0.9",
#     "imageio[ffmpeg]==2.39.0",
#     "jax==0.10.2; python_version < '3.12'",
#     "jax==0.12.1; python_version >= '3.12'",
#     "numpy==2.4.6; python_version < '3.12'",
#     "numpy==2.5.5; python_version >= '3.12'",
#     "optax==0.2.9",
#     "platformdirs==4.16.0",
#     "psutil==7.2.2",
#     "six==1.17.0",
#     "tensorboard==2.22.0",
#     "tqdm==4.70.2",
#     "tyro==1.0.17",
# ]
# ///
