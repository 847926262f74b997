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
    env_id: str = "CartPole-v1"  # An id that --env-backend has, or module:name of an env class or function
    total_timesteps: Positive[int] = 500_000  # Transitions over all envs, for each seed
    num_envs: Positive[int] = 16  # Envs stepped side by side, for each seed
    num_steps: Positive[int] = 128  # Steps of each env in a rollout
    update_epochs: Positive[int] = 10  # Passes over each rollout
    num_minibatches: Positive[int] = 8  # Optimiser steps in each pass
    learning_rate: float = 1.5e-3  # Adam's step size
    anneal_lr: bool = True  # Lower the learning rate linearly to 0 over the budget
    gamma: ZeroToOne = 0.99  # Discount factor
    gae_lambda: ZeroToOne = 0.95  # 0 gives one-step advantages, 1 Monte Carlo ones
    clip_coef: Positive[float] = 0.2  # How far the ratio may move from 1 and still pay
    clip_vloss: bool = False  # Clip the value's change by --clip-coef too
    ent_coef: float = 0.003  # Weight of the entropy bonus
    vf_coef: float = 0.5  # Weight of the value loss
    max_grad_norm: Positive[float] = 0.5  # Longer gradients are scaled down to this
    target_kl: float | None = None  # End an update after an epoch whose mean KL is above this
    norm_adv: bool = True  # Standardise the advantages of each minibatch
    norm_obs: bool = True  # Standardise observations by their running mean and deviation, and clip at 10
    norm_reward: bool = True  # Divide rewards by the running deviation of the discounted return, and clip at 10
    init_log_std: Signed[float] = -0.5  # The log of a Gaussian policy's first deviation. Bounded actions span [-1, 1]
    hidden_sizes: Positive[tuple[int, ...]] = (64, 64)  # Layer widths of the actor and of the critic

    # ---- Run flags: the plumbing reads these ----
    env_backend: Literal["gymnax", "playground"] = "gymnax"  # Whose envs, or whose interface your own class has
    obs_keys: tuple[str, ...] = ()  # The parts of a dict observation that the agent sees (default: all)
    num_seeds: Positive[int] = 1  # Train this many seeds at once, from --seed on, each in a folder of its own
    action_mask: bool = True  # Refuse an env that offers a mask, which this script can't obey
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
    # ---- End of the run flags ----

    critic_obs_keys: tuple[str, ...] = ()  # The parts of a Dict observation for the critic (default: --obs-keys)
    encoder: Literal["auto", "cnn", "mlp"] = "auto"  # For images: convolutions by their size, MinAtar's, or none

    def __post_init__(self) -> None:
        check_flags(self)
        fault = "A minibatch needs 2 transitions or more: lower --num-minibatches or raise --num-steps."
        require(self.num_envs * self.num_steps >= 2 * self.num_minibatches, fault, "num_minibatches", "num_steps")


# ---- Maths ----

SMALLEST_SPREAD = 1e-6  # A deviation's floor, as a share of the mean. A fixed one would suit only some units.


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


def scaled(values: Array, moments: dict[str, Array]) -> Array:
    deviation = jnp.maximum(jnp.sqrt(moments["variance"]), SMALLEST_SPREAD * abs(moments["mean"]) + 1e-15)
    return (values / deviation).clip(-10, 10)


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
    init_log_std: float = 0.0

    def setup(self) -> None:
        self.encoder = PlaneEncoder(self.spaces)
        self.actor = TanhNetwork([*self.hidden_sizes, self.spaces.action_size], 0.01)
        self.critic = TanhNetwork([*self.hidden_sizes, 1], 1.0)
        first_log_std = nn.initializers.constant(self.init_log_std)
        self.log_std = self.param("log_std", first_log_std, self.spaces.action_size)  # Unused if discrete.

    def __call__(self, observations: Array) -> Any:  # `init` makes the weights that this reaches.
        features = self.encoder(observations)
        return self.policy(features), self.value(features)

    def policy(self, features: Array) -> tuple[Array, Array]:
        """Logits or means (batch, actions), and the Gaussian's log deviations (actions,)."""
        return self.actor(self.spaces.select(features, "actor")), self.log_std

    def value(self, features: Array) -> Array:
        return self.critic(self.spaces.select(features, "critic"))[..., 0]


# ---- Agent ----


class Agent:
    """Each seed has a copy of this that differs only in `learner`, so its methods must not read `args.seed`."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        configure_jax()
        self.args = args
        self.spaces = spaces
        self.discrete = spaces.action_kind == "discrete"
        self.norm_obs = args.norm_obs and spaces.vector_size > 0
        self.network = ActorCritic(args.hidden_sizes, spaces, args.init_log_std)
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
        """Images stay as they are."""
        if not self.norm_obs:
            return raw
        rows = scaled(raw - learner["inputs"]["mean"], learner["inputs"])
        spaces: Any = self.spaces
        return jnp.where(spaces.is_pixel, raw, rows) if spaces.images else rows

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
            rewards = scaled(rewards, learner["returns"])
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

    def fingerprint(self, observations: np.ndarray) -> Any:
        """A checkpoint keeps these outputs, and whatever loads it must give them again."""
        inputs = self.normalize(self.learner, jnp.asarray(observations))
        return jax.jit(self.network.apply)(self.learner["network"], inputs)

    def state(self) -> dict[str, Any]:
        learner = export_learner(self)
        del learner["sums"]  # A resumed run starts new episodes.
        return {"learner": learner}

    def load(self, state: dict[str, Any]) -> None:
        import_learner(self, state["learner"] | {"sums": np.zeros(self.args.num_envs, np.float32)})


# ---- Training ----


def set_up_command(args: Args) -> None:
    """Only the command line calls this, since a program that calls `train` may need every core."""
    if args.encoder != "cnn" and args.env_backend == "gymnax":
        limit_jax_threads(args.num_envs * args.num_steps // args.num_minibatches, args.hidden_sizes, args.num_seeds)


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


# ---- Plumbing for jax, pure: written by plainrl 0.3.0, checksum 3975723fe2 ----

ABOVE_THE_FOLD = {} if "SCRIPT" in globals() else dict(globals())  # A reload starts with both halves' names.

import collections
import contextlib
import copy
import errno
import hashlib
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import inspect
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
from collections.abc import Callable, Iterator, Mapping
from operator import getitem
from statistics import fmean
from types import SimpleNamespace
from typing import IO, Annotated, TypeVar, get_args, get_origin, get_type_hints

import filelock
import flax.serialization
import gymnasium as gym
import platformdirs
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


# ---- Cores ----


def usable_cores() -> int:
    """A job on a cluster, or a run in a sweep, may have only some of the machine's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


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


# ---- Observations inside a compiled program ----


def compiled_rows(spaces: Spaces, batch: Any) -> Array:
    """As `spaces.row`, for a batch of JAX arrays."""
    pieces = []
    for path, part in spaces.parts.items():
        values = functools.reduce(getitem, path, batch)
        if isinstance(part, gym.spaces.Discrete):
            values = jax.nn.one_hot(values - int(part.start), int(part.n), dtype=np.float32)
            values = jnp.where(values.any(-1, keepdims=True), values, np.nan)  # One outside the space stops the run.
        pieces.append(jnp.asarray(values, np.float32).reshape(len(values), -1))
    return jnp.concatenate(pieces, -1)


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


# ---- Envs written in JAX ----

SEEDS_AXIS = "seeds"  # Where a device trains several seeds side by side.
BLEW_UP = "episode/blew_up"  # In a step's info, where a simulation that failed has ended its episode.
# Those of gymnax's own envs that show the agent their time. Version 1.0 still calls their horizon a truncation.
HORIZON_TASKS = "Bandit-", "Chain-bsuite", "MetaMaze-misc", "PointRobot-misc"


class EnvState(NamedTuple):
    """What a compiled program carries from one step of the envs to the next. Arrays are (envs, ...)."""

    worlds: Any  # The envs' own states.
    observations: Array
    lengths: Array  # Of each episode so far.
    sums: Array  # Likewise, of the rewards and then of each --log-info value. (envs, 1 + keys).
    excess: Array  # What rounding has added to `sums`. The next step takes it off again (Kahan 1965).


class EpisodeReport(NamedTuple):
    """What the host needs to log the episodes that a step has ended."""

    lengths: Any  # (envs,), and 0 where the episode goes on.
    sums: Any  # (envs, 1 + keys).
    info: Any  # The step's own --log-info values. (envs, keys).
    sound: Any  # The step's observations are finite, and so within any Discrete space. (envs,).
    blew_up: Any  # (envs,).


def each_env(takes_new: Array, new: Array, old: Array) -> Array:
    """Chooses between two arrays (envs, ...) by a flag for each env."""
    return jnp.where(takes_new.reshape(-1, *[1] * (old.ndim - 1)), new, old).astype(old.dtype)


def find_env_class(env_id: str, *methods: str) -> Any:
    """Or a function that makes the env. A class that lacks these methods is never called."""
    maker = find_maker(env_id)
    require(maker, f"Can't import {env_id}. Here --env-id is module:name, and no Gymnasium id.", "env_id")
    return with_methods(env_id, maker, *methods) if isinstance(maker, type) else maker


def with_methods(env_id: str, env: Any, *methods: str) -> Any:
    for method in methods:
        require(hasattr(env, method), f"{env_id} has no {method}. Check --env-backend.", "env_id", "env_backend")
    return env


def is_discrete(space: Any) -> bool:
    return hasattr(space, "n") and not getattr(space, "shape", ())  # A MultiBinary has an `n` too.


def gymnasium_space(space: Any, example: Any) -> gym.Space:
    """The space of an observation like `example`. The env's own `space` may be None. A dict's parts go by name."""
    fault = f"The env's observation doesn't fit its space: it is {jax.tree.map(np.shape, example)!s:.200}, but needs"
    if isinstance(example, Mapping | tuple):
        keys = sorted(example) if isinstance(example, Mapping) else [*range(len(example))]
        members = getattr(space, "spaces", dict.fromkeys(keys) if space is None else ())
        members = members if isinstance(members, Mapping) else dict(enumerate(members))
        require({*members} == {*keys}, f"{fault} the parts {[*members]}.", "env_id")
        return gym.spaces.Dict([(key, gymnasium_space(members[key], example[key])) for key in keys])
    require(hasattr(example, "shape"), f"{fault} to be an array, a dict or a tuple.", "env_id")
    require(not hasattr(space, "spaces"), f"{fault} to be a dict or a tuple.", "env_id")
    if is_discrete(space):
        require(example.size == 1, f"{fault} to be one number.", "env_id")
        return gym.spaces.Discrete(int(space.n), start=int(getattr(space, "start", 0)))
    shape = getattr(space, "shape", example.shape)
    require(np.prod(shape) == example.size, f"{fault} the shape {shape}.", "env_id")
    low = np.resize(np.float32(getattr(space, "low", -np.inf)), example.shape)
    return gym.spaces.Box(low, np.resize(np.float32(getattr(space, "high", np.inf)), example.shape))


def gymnasium_actions(space: Any) -> gym.Space:
    if isinstance(members := getattr(space, "spaces", None), Mapping):
        return gym.spaces.Dict([(key, gymnasium_actions(members[key])) for key in sorted(members)])
    if members:
        return gym.spaces.Tuple(map(gymnasium_actions, members))
    if is_discrete(space):
        return gym.spaces.Discrete(int(space.n), start=int(getattr(space, "start", 0)), dtype=np.int32)
    fault = f"This script can't take actions that hold a {type(space).__name__}. It takes Discrete, or floats."
    require(hasattr(space, "low") and np.dtype(space.dtype).kind == "f", fault, "env_id")
    return gym.spaces.Box(np.full(space.shape, space.low, np.float32), np.full(space.shape, space.high, np.float32))


class GymnaxEnv:
    """An option goes to the class if it takes one of that name, and otherwise into the env's parameters."""

    def __init__(self, env_id: str, options: dict[str, Any], made: Any = None) -> None:
        env_class = type(made) if made else self.find_class(env_id)
        signature = inspect.signature(env_class).parameters
        own_options = {name: options.pop(name) for name in list(options) if name in signature}
        with explaining(f"Can't make {env_id}: check --env-kwargs.", TypeError, flags=("env_kwargs",)):
            made = made or env_class(**own_options)
        self.env, defaults = made if isinstance(made, tuple) else (made, None)  # `gymnax.make` gives both.
        with_methods(env_id, self.env, "reset_env", "step_env")
        defaults = defaults or self.env.default_params
        names = [field.name for field in dataclasses.fields(defaults)]
        self.has_limit = "max_steps_in_episode" in names
        self.truncates = hasattr(self.env, "is_truncated")  # As in gymnax 1.0. Before that, `done` had the limit too.
        self.max_steps = options.pop("max_episode_steps", math.inf)
        if self.has_limit and self.max_steps < math.inf:
            options["max_steps_in_episode"] = self.max_steps
        for name in options:
            fault = f"{env_id} has no option {name}, but only {', '.join([*signature, *names])}. Check --env-kwargs."
            require(name in names, fault, "env_kwargs")
            if isinstance(getattr(defaults, name), float) and isinstance(options[name], int):
                options[name] = float(options[name])  # `lax.select` mixes no dtypes.
        self.parameters = dataclasses.replace(defaults, **options)
        self.own_limit = self.parameters.max_steps_in_episode if self.has_limit else self.max_steps

        self.first = jax.eval_shape(self.reset, jax.ShapeDtypeStruct((2,), np.uint32))  # A state and an observation.
        self.observation_space = gymnasium_space(self.env.observation_space(self.parameters), self.first[1])
        self.action_space = gymnasium_actions(self.env.action_space(self.parameters))
        self.limit_ends = ":" not in env_id and any(name in env_id for name in HORIZON_TASKS)
        if ":" in env_id and self.has_limit and not self.truncates:
            self.limit_ends = defaults.max_steps_in_episode == 1 or self.shows_time()

    def shows_time(self) -> bool:
        """A limit that the agent can see coming is part of the task (Pardo et al. 2018), and so an ending."""

        @jax.jit
        def observe(key: Array, time: int) -> list[Array]:
            def set_clock(path: Any, leaf: Any) -> Any:
                return 0 * leaf + time if jax.tree_util.keystr(path[-1:], simple=True) == "time" else leaf

            state = jax.tree.map_with_path(set_clock, jax.tree.map(jnp.asarray, self.reset(key)[0]))
            action = nest(self.action_space, jnp.zeros(gym.spaces.flatdim(self.action_space)))
            return jax.tree.leaves(self.env.step_env(key, state, action, self.parameters)[0])

        last = int(min(self.parameters.max_steps_in_episode, 2**24)) - 1
        midway, at_last = (observe(np.zeros(2, np.uint32), time) for time in (last // 2, last))
        return not all(np.array_equal(*parts, equal_nan=True) for parts in zip(midway, at_last))

    def find_class(self, env_id: str) -> Any:
        if ":" in env_id:
            return find_env_class(env_id, "reset_env", "step_env")
        with explaining("gymnax's envs need: pip install gymnax==0.0.9 six", ImportError):
            import gymnax
        warnings.filterwarnings("ignore", "scatter inputs have incompatible types")  # Its MinAtar sets this off.
        fault = f"gymnax has no {env_id}. Check --env-id and --env-backend. It has {', '.join(gymnax.registered_envs)}."
        require(env_id in gymnax.registered_envs, fault, "env_id")
        broken = env_id == "SimpleBandit-bsuite" and not hasattr(gymnax, "register")  # That came with 1.0.
        require(not broken, f"gymnax 0.0.9 can't step {env_id}. Use another env.", "env_id")
        with explaining(f"gymnax can't make {env_id}.", NotImplementedError, OSError, flags=("env_id",)):
            return type(gymnax.make(env_id)[0])

    def reset(self, key: Array) -> tuple[Any, Any]:
        observation, state = self.env.reset_env(key, self.parameters)
        return state, observation

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, ...]:
        """The next state, and then what Gymnasium's step gives. gymnax's own `step` hides the final observation."""
        outcome = self.env.step_env(key, state, action, self.parameters)
        fault = f"step_env gave {len(outcome)} values, but must give the observation, state, reward, done and info."
        require(len(outcome) == 5, fault, "env_id")
        observation, following, reward, done, info = outcome
        terminated = done
        truncated = self.env.is_truncated(following, self.parameters) if self.truncates else False
        if self.limit_ends:
            terminated = jnp.logical_or(done, truncated)
        elif self.has_limit and not self.truncates:
            # An ending is what would have been done with a later limit too. The compiler merges the steps' shared work.
            later = dataclasses.replace(self.parameters, max_steps_in_episode=self.parameters.max_steps_in_episode + 1)
            terminated = jnp.logical_and(done, self.env.step_env(key, state, action, later)[3])
            truncated = done != terminated
        return following, observation, reward, terminated, truncated, info


def make_jax_env(args: Any, made: Any = None) -> Any:
    if args.env_backend == "playground":
        return extra("playground", "--env-backend").PlaygroundEnv(args.env_id, json.loads(args.env_kwargs), made)
    return GymnaxEnv(args.env_id, json.loads(args.env_kwargs), made)


class PureEnvs(contextlib.ExitStack):
    """A batch of envs that is stepped and reset inside a compiled program. It holds no state of its own."""

    action_kinds: tuple[str, ...]  # Those that the agent can take.
    stepping = False

    def __init__(
        self, args: Any, count: int, stream: str = "training", max_steps: float = math.inf, info: Sequence[str] = ()
    ) -> None:
        super().__init__()
        require(not args.capture_video, "--capture-video can't film envs that are written in JAX.", "capture_video")
        configure_jax()
        self.args = args
        self.count = count
        self.info_keys = (info,) if isinstance(info, str) else tuple(info)
        self.options = json.loads(args.env_kwargs)
        self.env = make_jax_env(args)
        self.max_steps = min(max_steps, self.env.max_steps, np.iinfo(np.int32).max)
        self.own_limit = int(self.env.own_limit) if self.env.own_limit < 2**31 else 0
        self.spaces = self.read_spaces(args, self.env)
        self.refuse_mask(self.spaces.has_mask_part or hasattr(self.env.env, "action_masks"))
        if self.spaces.images and stream != "evaluation":
            self.spaces.survey(self)

    @classmethod
    def read_spaces(cls, args: Any, env: Any) -> Any:
        """For an env with Gymnasium's spaces, or one of gymnax's or Playground's that a user's program has made."""
        env = env if isinstance(getattr(env, "action_space", None), gym.Space) else make_jax_env(args, env)
        if vars(args).get("critic_obs_keys"):
            return extra("critics", "--critic-obs-keys").read_spaces(cls.read_spaces, args, env)
        spaces = Spaces(env, args.obs_keys)
        spaces.parts = dict(sorted(spaces.parts.items()))
        cure = "Make them one Discrete" if spaces.choices else "Use ppo_pure_jax.py"
        fault = f"This script can't take {args.env_id}'s actions, {env.action_space}. {cure}."
        require(spaces.action_kind in cls.action_kinds, fault, "env_id")
        convolves = spaces.needs_encoder(args.encoder, args.image_layout)
        return extra("planes", FOR_IMAGES).image_spaces(args, spaces) if convolves else spaces

    def refuse_mask(self, offered: bool) -> None:
        fault = f"This script can't obey {self.args.env_id}'s action mask. --no-action-mask ignores it."
        require(not (offered and self.args.action_mask and self.spaces.action_kind == "discrete"), fault, "action_mask")

    def rows(self, observations: Any) -> Array:
        return compiled_rows(self.spaces, observations)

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
        return EnvState(worlds, self.rows(observations), jnp.zeros(self.count, np.int32), sums, jnp.zeros_like(sums))

    def step(self, state: EnvState, actions: Array, keys: Array) -> tuple[EnvState, Transitions, EpisodeReport]:
        """A step of every env, with no reset."""
        legal = jax.vmap(self.spaces.nested)(self.spaces.env_actions(actions))
        outcome = jax.vmap(self.env.step)(keys, state.worlds, legal)
        worlds, observations, rewards, terminated, truncated, info = outcome
        self.refuse_mask("action_mask" in info)
        for name, values in ("reward", rewards), ("done", terminated), ("truncation", truncated):
            require(getattr(values, "size", 0) == self.count, f"The env's {name} must be one number.", "env_id")
        found = jax.tree.map(lambda array: array.size // self.count, observations)
        first = jax.tree.map(np.size, self.env.first[1])
        fault = f"The env's observation has the size {first!s:.200} at a reset, but {found!s:.200} at a step."
        require(found == first, fault, "env_id")
        rewards = rewards.reshape(self.count).astype(np.float32)
        lengths = state.lengths + 1
        terminated = terminated.reshape(self.count).astype(bool)
        truncated = truncated.reshape(self.count).astype(bool) | (lengths >= self.max_steps)
        for key in self.args.log_info:
            require(key in info, f"--log-info has {key}, but the env's info has: {', '.join(info) or 'nothing'}.")
            require(getattr(info[key], "size", 0) == self.count, f"--log-info {key} must be one number.")
        values = jnp.stack([rewards, *(info[key].ravel() for key in self.args.log_info)], -1, dtype=np.float32)
        sums = state.sums + (values - state.excess)
        excess = (sums - state.sums) - (values - state.excess)
        rows = self.rows(observations)
        # A simulation that blows up ends its episode. That observation has no value, but a NaN in it would spread.
        final = jnp.where(terminated[:, None] & ~jnp.isfinite(rows), 0, rows)
        carried = pick_info(info, self.info_keys, self.count)
        transitions = Transitions(state.observations, actions, rewards, final, terminated, truncated, carried)
        sound = (jnp.isfinite(state.observations) & jnp.isfinite(final)).all(-1)
        blew_up = info.get(BLEW_UP, jnp.zeros(self.count, bool))
        report = EpisodeReport(lengths * (terminated | truncated), sums, values[:, 1:], sound, blew_up)
        return EnvState(worlds, rows, lengths, sums, excess), transitions, report

    def advance(self, state: EnvState, actions: Array, keys: Array) -> tuple[EnvState, Transitions, EpisodeReport]:
        """Step every env, then reset those that ended."""
        step_keys, reset_keys = keys
        state, transitions, report = self.step(state, actions, step_keys)
        ended = report.lengths > 0

        def choose(single: Any, first: Array, old: Array) -> Array:
            return each_env(ended, first, old) if old.ndim > single.ndim else old  # Warp's envs share some buffers.

        def restart(state: EnvState) -> EnvState:
            first = self.start(reset_keys)
            worlds = jax.tree.map(choose, self.env.first[0], first.worlds, state.worlds)
            return EnvState(worlds, *(each_env(ended, *pair) for pair in zip(first[1:], state[1:])))

        # A reset may cost as much as a step. Only a condition that all seeds share can skip it.
        state = jax.lax.cond(jax.lax.pmax(ended.any(), SEEDS_AXIS), restart, lambda state: state, state)
        return state, transitions, report


class PlaneEncoder(nn.Module):
    """Observations (..., observation_size) -> features (..., size). With no image it has no weights."""

    spaces: Spaces
    layer_norm: bool = False

    @nn.compact
    def __call__(self, rows: Array) -> Array:
        if not self.spaces.images:
            return rows
        return extra("planes", "--encoder").encode_planes(self.spaces, rows, self.layer_norm)


# ---- A run in one compiled program ----

CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,  # XLA would leave AVX-512 half unused.
    # Its library is fast at matrix products alone, and slow when it takes in the sums around them.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}


def stream_keys(seed: int, stream: str, count: int) -> np.ndarray:
    """JAX keys as plain integers, which a checkpoint can hold. (count, 2)."""
    return np.array(derive_seeds(seed, stream, 2 * count), np.uint32).reshape(count, 2)


def stream_key(seed: int, stream: str) -> np.ndarray:
    return stream_keys(seed, stream, 1)[0]


def require_sound(report: EpisodeReport) -> None:
    require(np.all(report.sound), "The env gave an observation that is not finite, or is outside its Discrete space.")
    require(np.isfinite(report.sums[..., 0]).all(), "The env gave a reward that is not finite.")


def first_episodes(envs: Any, agent: Any, learner: Learner, keys: Array) -> tuple[EpisodeReport, Array]:
    """From 1 + envs keys: the report of the last step of each env's first episode, and whether we cut it off there."""

    def step(carry: Any) -> Any:
        state, last, playing, key = carry
        keys = jax.random.split(key, 1 + envs.count)
        if envs.args.eval_stochastic:
            actions = agent.sample(learner, state.observations, jax.random.fold_in(keys[0], 2**31))
        else:
            actions = agent.choose(learner, state.observations)
        state, transitions, report = envs.step(state, actions, keys[1:])
        cut = (report.lengths >= envs.max_steps) & ~transitions.terminated & (envs.max_steps != envs.own_limit)
        last = jax.tree.map(functools.partial(each_env, playing), (report, cut), last)
        return state, last, playing & (report.lengths == 0) & report.sound, keys[0]

    state = envs.start(keys[1:])
    playing = jnp.ones(envs.count, bool)
    last = EpisodeReport(state.lengths, state.sums, state.sums[:, 1:], playing, ~playing), ~playing
    return jax.lax.while_loop(lambda carry: carry[2].any(), step, (state, last, playing, keys[0]))[1]


def play_compiled(script: Any, args: Any, agent: Any, videos: Path | None = None) -> list[float]:
    """The returns of whole episodes. Each has an env of its own, so that short ones aren't favoured."""
    programs = vars(agent).setdefault("_evaluations", {})
    flags = repr(dataclasses.replace(args, seed=0, run_dir=None))  # One program serves every seed.
    if flags not in programs:
        with evaluation_envs(script, args, agent, args.eval_episodes) as envs:
            programs[flags] = jax.jit(functools.partial(first_episodes, envs, agent))
    keys = stream_keys(args.seed, "evaluation", 1 + args.eval_episodes)
    last, cut = jax.device_get(programs[flags](agent.learner, keys))
    require_sound(last)
    return Returns([*ended_episodes(last, args.log_info, 0).values()], args.log_info, int(cut.sum()))


class CompiledLoop:
    """`Agent.iterate` many times over, for the seeds of some runs. The envs' states stay on the device."""

    def __init__(self, agent: Any, envs: Any, runs: Sequence[ScriptRun]) -> None:
        self.args = args = envs.args
        self.size = args.num_envs * args.num_steps  # Transitions in an iteration.
        fault = f"A rollout has {self.size:,} transitions, and the limit is {2**22:,}. Lower --num-steps."
        require(self.size <= 2**22, fault, "num_steps", "num_envs")  # Shuffling packs an index and random bits into 32.
        require_rollout_memory(dataclasses.replace(args, num_envs=args.num_envs * len(runs)), envs.spaces)
        self.iterate = jax.jit(jax.vmap(functools.partial(agent.iterate, envs), axis_name=SEEDS_AXIS))
        self.room = math.ceil(2**16 / self.size)  # The iterations that one call can log.
        self.pace = 1  # The iterations in the next call.

        keys = self.stack([stream_keys(run.args.seed, f"training from {run.first_step}", envs.count) for run in runs])
        run_once = {"xla_backend_optimization_level": 0}
        self.states = jax.jit(jax.vmap(envs.start), out_shardings=keys.sharding, compiler_options=run_once)(keys)
        envs.observations = np.array(self.states.observations)[0]  # For a checkpoint's fingerprint.
        learners, steps = self.stack([(agent.learner, np.zeros(self.room, np.float32))] * len(runs))
        lowered = jax.jit(self.repeat, donate_argnums=1).lower(learners, self.states, steps, 1)
        try:
            self.program = lowered.compile(CPU_OPTIONS)
        except jax.errors.JaxRuntimeError:  # XLA's options come and go.
            self.program = lowered.compile()

    def stack(self, trees: Sequence[Any]) -> Any:
        return jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *trees))

    def repeat(self, learners: Learner, states: EnvState, steps: Array, count: Array) -> tuple[Learner, EnvState, Any]:
        """`steps` is (seeds, room), and `count` iterations of that room are used."""
        _, _, *shapes = jax.eval_shape(self.iterate, learners, states, steps[:, 0])
        logs = jax.tree.map(lambda like: jnp.zeros((*steps.shape, *like.shape[1:]), like.dtype), shapes)

        def one_more(index: Array, carry: Any) -> Any:
            learners, states, logs = carry
            learners, states, *logged = self.iterate(learners, states, steps[:, index])
            return learners, states, jax.tree.map(lambda log, new: log.at[:, index].set(new), logs, logged)

        return jax.lax.fori_loop(0, count, one_more, (learners, states, logs))

    def advance(self, learners: Sequence[Learner], steps: Sequence[int], going: Sequence[int]) -> list[Any]:
        """Each seed's next learner, and its logs, whose arrays are (iterations, ...).

        A call lasts about half a second, so that a stop is answered soon. It ends sooner where, from a step in
        `going`, the budget ends or a checkpoint or an evaluation is due.
        """
        frequencies = self.args.checkpoint_frequency, self.args.eval_frequency
        distances = [frequency - step % frequency for frequency in frequencies if frequency for step in going]
        count = min(self.pace, math.ceil(min([self.args.total_timesteps - max(going), *distances]) / self.size))
        firsts = [step + self.size * np.arange(self.room, dtype=np.float32) for step in steps]
        started = time.perf_counter()
        stacked, self.states, logs = self.program(self.stack(learners), self.states, self.stack(firsts), count)
        stacked, logs = jax.device_get((stacked, logs))
        self.pace = min(self.room, math.ceil(count * 0.5 / (time.perf_counter() - started)))
        logs = jax.tree.map(lambda log: log[:, :count], logs)
        return [jax.tree.map(lambda array, seed=seed: array[seed], (stacked, logs)) for seed in range(len(steps))]


def ended_episodes(report: EpisodeReport, keys: tuple[str, ...], first_step: int) -> dict[int, dict[str, float]]:
    """By the number of the transition that ended each. The report's arrays are (steps, envs, ...)."""
    indices = np.flatnonzero(report.lengths)
    ended = np.unravel_index(indices, report.lengths.shape)
    episodes = {}
    for index, length, sums, last in zip(indices.tolist(), *(array[ended].tolist() for array in report[:3])):
        episode = {"charts/episodic_return": sums[0], "charts/episodic_length": length}
        for key, total, value in zip(keys, sums[1:], last):
            episode |= {f"info/{key}": total / length, f"info_sum/{key}": total, f"info_last/{key}": value}
        episodes[first_step + index] = episode
    return episodes


class PureRun(contextlib.ExitStack):
    """One seed's run, whose steps a compiled loop takes."""

    def __init__(self, run: ScriptRun) -> None:
        super().__init__()
        self.run = self.enter_context(run)
        self.step = run.first_step
        self.finished = run.finished
        self.result = run.result

    def start(self, agent: Any, envs: Any) -> None:
        self.loop = CompiledLoop(agent, envs, [self.run])  # What is refused as it is compiled has left nothing behind.
        self.run.envs = envs
        self.run.start(agent)

    def training(self) -> bool:
        return self.step < self.run.args.total_timesteps

    def advance(self) -> Iterator[tuple[Logger, dict[int, dict[str, float]], dict[str, float], int]]:
        ((learner, logs),) = self.loop.advance([self.run.agent.learner], [self.step], [self.step])
        return self.take(learner, *logs)

    def take(self, learner: Learner, metrics: dict[str, np.ndarray], reports: EpisodeReport) -> Iterator[Any]:
        """Keep a call's learner if it is sound. Gives the logger, episodes, metrics and step of each iteration."""
        require_sound(reports)
        for name, part in (metrics | learner).items():
            sound = all(np.isfinite(array).all() for array in jax.tree.leaves(part))
            require(sound, f"{name} is not finite after step {self.step}. Try a lower learning rate.")
        if self.run.args.env_backend == "playground":
            metrics = metrics | {"charts/blow_ups": reports.blew_up.sum((1, 2))}
        self.run.agent.learner = learner
        self.run.logger.steps_taken = self.step + reports.lengths.size
        for values, *report in zip(zip(*(values.tolist() for values in metrics.values())), *reports):
            episodes = ended_episodes(EpisodeReport(*report), self.run.args.log_info, self.step)
            self.step += report[0].size
            yield self.run.logger, episodes, dict(zip(metrics, values)), self.step

    def safe_point(self) -> None:
        self.run.safe_point(self.step)

    def finish(self) -> dict[str, Any]:
        return self.run.finish(self.step)


def open_runs(script: Any, args: Any) -> Any:
    if args.num_seeds > 1:
        return extra("seeds", "--num-seeds").SeedGroup(script, args)
    return PureRun(script.Run(args))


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


class Envs(PureEnvs):
    action_kinds = ACTION_KINDS


SCRIPT = sys.modules[__name__]  # Through this, the plumbing gets at `Args`, `Agent`, `Envs` and `train`.
if "extend_envs" in globals():  # The upper half runs first, so only a function there can subclass `Envs`.
    globals()["Envs"] = globals()["extend_envs"](Envs)
Run = functools.partial(ScriptRun, SCRIPT)
evaluate = functools.partial(play_compiled, SCRIPT)
load_agent = functools.partial(restore_agent, SCRIPT)
load_policy = functools.partial(restore_policy, SCRIPT)
Runs = functools.partial(open_runs, SCRIPT)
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
#     "flax==0.12.8; python_version < '3.12'",
#     "flax==0.12.12; python_version >= '3.12'",
#     "gymnax==0.0.9",
#     "gymnasium[classic-control]==1.4.0",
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
