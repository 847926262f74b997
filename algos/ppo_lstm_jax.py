"""Recurrent PPO in JAX, for discrete and continuous actions in envs that need a memory.

An LSTM sums up the episode so far, and the actor and the critic read its output h in place of the
observation. The update is PPO's, on minibatches of whole envs, with gradients back through the rollout:

    h, c = LSTM(observation, h, c),  from zeros at each episode's start
    ratio = pi(a | h) / pi_old(a | h)
    maximise  mean(min(ratio * A, clip(ratio, 1 - clip_coef, 1 + clip_coef) * A))

Paper: Schulman et al. 2017, https://arxiv.org/abs/1707.06347. Departures from it: observations,
rewards and advantages are normalised, gradients are clipped, and a time limit is not an ending.

    python ppo_lstm_jax.py --env-id CartPole-v1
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
SCRIPT_NAME = "ppo_lstm_jax"  # A run folder records it, and refuses a script with another
ACTION_KINDS = ("discrete", "multi_discrete", "bounded", "unbounded")  # The action spaces that it takes


@dataclasses.dataclass(frozen=True)
class Args:
    env_id: str = "CartPole-v1"  # A registered id, or module:Id-v0 for an env of your own
    total_timesteps: Positive[int] = 200_000  # Transitions over all envs
    num_envs: Positive[int] = 16  # Envs stepped side by side
    num_steps: Positive[int] = 64  # Steps of each env in a rollout. Gradients go back no further
    update_epochs: Positive[int] = 4  # Passes over each rollout
    num_minibatches: Positive[int] = 2  # Optimiser steps in each pass, each on its share of the envs
    learning_rate: float = 1e-3  # Adam's step size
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
    lstm_size: Positive[int] = 64  # Units of the LSTM, which the actor and the critic share
    hidden_sizes: Positive[tuple[int, ...]] = (64,)  # Layer widths of the actor and of the critic, after the LSTM

    # ---- Run flags: the plumbing reads these ----
    checkpoint_frequency: int | None = None  # Transitions between saves (default: by the clock); 0 for none midway
    seed: int = 1  # Every random stream derives from this
    env_backend: Literal["gymnasium", "gymnasium-async", "envpool"] = "gymnasium"  # What steps the envs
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
    env_wrappers: tuple[str, ...] = ()  # Innermost first, each as module:Name or 'module:Name={"key": 1}'
    obs_keys: tuple[str, ...] = ()  # The parts of a Dict observation that the agent sees (default: all)
    # ---- End of the run flags ----

    encoder: Literal["mlp", "cnn", "impala"] = "mlp"  # What images go through. mlp flattens them
    action_mask: bool = False  # Take only the actions that the env says are legal

    def __post_init__(self) -> None:
        check_flags(self)
        fault = "A minibatch is made of whole envs: lower --num-minibatches or raise --num-envs."
        require(self.num_envs >= self.num_minibatches, fault, "num_minibatches", "num_envs")
        require(self.num_steps >= 2, "A memory is learned from sequences: raise --num-steps to 2 or more.", "num_steps")


# ---- Maths ----


def lstm_cell(gates: Array, cell: Array) -> tuple[Array, Array]:
    """c' = sigmoid(f) c + sigmoid(i) tanh(g), and h' = sigmoid(o) tanh(c') (Gers et al. 2000).

    `gates` has i, f, g and o side by side. (..., 4 * size), (..., size) -> h' and c', (..., size).
    """
    write, keep, content, show = jnp.split(gates, 4, -1)
    cell = nn.sigmoid(keep) * cell + nn.sigmoid(write) * nn.tanh(content)
    return nn.sigmoid(show) * nn.tanh(cell), cell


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


def masked(values: Array, mask: Array | None) -> Array:
    """Logits or values (..., actions), with the illegal actions' too low to be chosen. -inf would bring NaN."""
    return values if mask is None else jnp.where(mask, values, -1e30)


# ---- Data ----


class Sequences(NamedTuple):
    """A rollout as the loss sees it. Each field is (steps, envs, ...)."""

    observations: Array
    first_memory: Array  # Of the first step alone. The loss works out the later ones, with its own weights.
    ended: Array
    actions: Array
    log_probabilities: Array
    values: Array
    advantages: Array
    returns: Array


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
        return (values / np.sqrt(self.variance + 1e-8)).clip(-10, 10).astype(np.float32)

    def state(self) -> dict[str, Any]:
        return {"count": self.count, "mean": self.mean, "variance": self.variance}

    def load(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self.mean = state["mean"]
        self.variance = state["variance"]


class Normalizer:
    """--norm-obs and --norm-reward. Only `rollout` moves the statistics, so evaluation leaves them alone."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        self.args = args
        self.spaces = spaces
        self.inputs = Moments((spaces.vector_size,))
        self.returns = Moments(())
        self.discounted_sums = np.zeros(args.num_envs)  # Of each env's episode so far.

    def observations(self, raw: np.ndarray) -> np.ndarray:
        """Images and masks stay as they are."""
        if not self.args.norm_obs:
            return raw
        return self.spaces.with_vector(raw, self.inputs.scale(self.spaces.vector(raw) - self.inputs.mean))

    def rollout(self, raw: Transitions) -> Transitions:
        """Scale a rollout's observations just as the policy saw them, and only then count them in."""
        rewards = raw.rewards
        if self.args.norm_reward:
            sums = []
            for reward, ended in zip(raw.rewards, raw.terminated | raw.truncated):
                sums.append(self.args.gamma * self.discounted_sums + reward)
                self.discounted_sums = sums[-1] * ~ended
            self.returns.add(np.array(sums))
            rewards = self.returns.scale(rewards)
        observations = self.observations(raw.observations)
        next_observations = self.observations(raw.next_observations)
        if self.spaces.vector_size:
            self.inputs.add(self.spaces.vector(raw.observations))
        return raw._replace(observations=observations, rewards=rewards, next_observations=next_observations)

    def state(self) -> dict[str, Any]:
        return {"inputs": self.inputs.state(), "returns": self.returns.state()}

    def load(self, state: dict[str, Any]) -> None:
        self.inputs.load(state["inputs"])
        self.returns.load(state["returns"])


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


class Recurrence(nn.Module):
    """An LSTM with orthogonal weights and zero biases. A memory is its h and c side by side."""

    size: int

    def setup(self) -> None:
        # Each has a bias, as in torch's LSTM.
        self.from_inputs = nn.Dense(4 * self.size, kernel_init=nn.initializers.orthogonal())
        self.from_hidden = nn.Dense(4 * self.size, kernel_init=nn.initializers.orthogonal())

    def __call__(self, inputs: Array, memory: Array) -> tuple[Array, Array]:
        """One step: h and the new memory."""
        hidden, cell = jnp.split(memory, 2, -1)
        hidden, cell = lstm_cell(self.from_inputs(inputs) + self.from_hidden(hidden), cell)
        return hidden, jnp.concatenate([hidden, cell], -1)

    def unroll(self, inputs: Array, first_memory: Array, ended: Array) -> Array:
        """h at each step, (steps, envs, size), with the memory zeroed after each step that has `ended`."""
        weights = self.from_hidden.variables["params"]

        def step(memory: list[Array], now: tuple[Array, Array]) -> tuple[list[Array], Array]:
            hidden, cell = memory
            gates, goes_on = now
            hidden, cell = lstm_cell(gates + hidden @ weights["kernel"], cell)
            return [hidden * goes_on, cell * goes_on], hidden

        gates = self.from_inputs(inputs) + weights["bias"]  # All that needn't wait for the step before.
        return jax.lax.scan(step, jnp.split(first_memory[0], 2, -1), (gates, ~ended[..., None]))[1]


class RecurrentActorCritic(nn.Module):
    """Observations go through `encoder` and `recurrence`, whose h is what `policy` and `value` take."""

    args: Args
    spaces: Spaces

    def setup(self) -> None:
        self.encoder = Encoder(self.spaces)
        self.recurrence = Recurrence(self.args.lstm_size)
        self.actor = TanhNetwork([*self.args.hidden_sizes, self.spaces.action_size], 0.01)
        self.critic = TanhNetwork([*self.args.hidden_sizes, 1], 1.0)
        self.log_std = self.param("log_std", nn.initializers.zeros, self.spaces.action_size)  # Unused if discrete.

    def __call__(self, observations: Array, memory: Array) -> Any:  # `init` makes the weights that this reaches.
        hidden, mask, memory = self.advance(observations, memory)
        return self.policy(hidden, mask), memory, self.value(hidden)

    def advance(self, observations: Array, memory: Array) -> tuple[Array, Array | None, Array]:
        """One step: h, which actions are legal, and the new memory."""
        features, mask = self.encoder(observations)
        hidden, memory = self.recurrence(features, memory)
        return hidden, mask, memory

    def policy(self, hidden: Array, mask: Array | None) -> tuple[Array, Array]:
        """Logits or means (..., actions), and the Gaussian's log deviations (actions,)."""
        outputs = masked(self.actor(hidden), mask)
        if self.spaces.choices:  # A multi_discrete action has logits for each part: (..., parts, choices).
            outputs = outputs.reshape(*outputs.shape[:-1], len(self.spaces.choices), -1)
        return outputs, self.log_std

    def value(self, hidden: Array) -> Array:
        return self.critic(hidden)[..., 0]


# ---- Agent ----


class Agent:
    """Each `act` moves the memory on. Call `start_episodes` when an episode ends."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        self.args = args
        self.spaces = spaces
        self.discrete = spaces.action_kind in ("discrete", "multi_discrete")
        self.updates = 0
        self.generator = np.random.default_rng(derive_seeds(args.seed, "agent"))
        self.normalizer = Normalizer(args, spaces)
        self._memory: np.ndarray | None = None  # Not saved, because a run goes on with new episodes.
        self.network = RecurrentActorCritic(args, spaces)
        blank: np.ndarray = np.zeros((1, spaces.observation_size), spaces.dtype)
        weights = jax.jit(self.network.init)(set_up_jax(args), blank, self.recall(1))
        self.learner: Learner = {"network": weights, "optimizer": jax.jit(self.optimizer(0).init)(weights)}
        self.policy = jax.jit(lambda *inputs: self.network.apply(*inputs)[:2])

    def optimizer(self, learning_rate: float) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(self.args.max_grad_norm), optax.adam(learning_rate, eps=1e-5))

    def start_episodes(self, ended: np.ndarray | None = None) -> None:
        """Forget the past of the envs that have ended, (envs,), or else of all."""
        if ended is None or self._memory is None:
            self._memory = None
        else:
            self._memory = np.where(np.reshape(ended, (-1, 1)), 0, self._memory)

    def recall(self, count: int) -> np.ndarray:
        """What the next `act` starts from: h and c side by side, (envs, 2 * lstm_size)."""
        if self._memory is None:
            return np.zeros((count, 2 * self.args.lstm_size), np.float32)
        fault = "The agent remembers another number of envs. Call agent.start_episodes() first."
        require(len(self._memory) == count, fault)
        return self._memory

    def act(self, observations: np.ndarray, explore: bool = False) -> np.ndarray:
        observations = self.spaces.checked(observations, batched=True)
        inputs = self.normalizer.observations(observations)
        (array, log_std), memory = self.policy(self.learner["network"], inputs, self.recall(len(inputs)))
        self._memory = np.asarray(memory)
        outputs = np.asarray(array)
        if not explore:
            return outputs.argmax(-1) if self.discrete else outputs
        if self.discrete:  # The argmax of logits plus Gumbel noise is a draw from their softmax.
            return (outputs + self.generator.gumbel(size=outputs.shape)).argmax(-1)
        noise = self.generator.standard_normal(outputs.shape, np.float32)
        return outputs + np.exp(np.asarray(log_std)) * noise

    def scores(
        self, network: RecurrentActorCritic, hidden: Array, actions: Array, mask: Array | None
    ) -> tuple[Array, Array]:
        outputs, log_std = network.policy(hidden, mask)
        if self.spaces.choices:  # The parts of an action are drawn independently.
            log_probabilities, entropies = categorical_scores(outputs, actions)
            return log_probabilities.sum(-1), entropies.sum(-1)
        if self.discrete:
            return categorical_scores(outputs, actions)
        return gaussian_scores(outputs, jnp.broadcast_to(log_std, outputs.shape), actions)

    @functools.partial(jax.jit, static_argnames="self")
    def prepare(self, weights: Any, rollout: Transitions, memories: Array) -> Sequences:
        """With the memory that each action was chosen from, all the steps are scored at once."""
        args = self.args
        network = self.network.bind(weights)
        hidden, mask, next_memories = network.advance(rollout.observations, memories)
        # These memories have not been reset, so a final observation is valued as a part of its own episode.
        next_hidden, _, _ = network.advance(rollout.next_observations, next_memories)
        values = network.value(hidden)
        next_values = network.value(next_hidden)
        advantages = generalized_advantages(
            rollout.rewards, values, next_values, rollout.terminated, rollout.truncated, args.gamma, args.gae_lambda
        )
        log_probabilities, _ = self.scores(network, hidden, rollout.actions, mask)
        ended = rollout.terminated | rollout.truncated
        returns = values + advantages
        return Sequences(
            rollout.observations, memories[:1], ended, rollout.actions, log_probabilities, values, advantages, returns
        )

    def loss(self, weights: Any, batch: Sequences) -> tuple[Array, dict[str, Array]]:
        args = self.args
        network = self.network.bind(weights)
        advantages = batch.advantages
        if args.norm_adv:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        features, mask = network.encoder(batch.observations)
        hidden = network.recurrence.unroll(features, batch.first_memory, batch.ended)
        log_probabilities, entropies = self.scores(network, hidden, batch.actions, mask)
        log_ratios = log_probabilities - batch.log_probabilities
        ratios = jnp.exp(log_ratios)
        values = network.value(hidden)
        value_clip = args.clip_coef if args.clip_vloss else None
        policy_loss = clipped_policy_loss(ratios, advantages, args.clip_coef)
        value_loss = clipped_value_loss(values, batch.values, batch.returns, value_clip)
        loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropies
        return loss.mean(), {  # Each entry is (steps, envs), and its mean over the update is logged.
            "losses/loss": loss,
            "losses/policy_loss": policy_loss,
            "losses/value_loss": value_loss,
            "losses/entropy": entropies,
            "losses/old_approx_kl": -log_ratios,
            "losses/approx_kl": ratios - 1 - log_ratios,
            "losses/clipfrac": abs(ratios - 1) > args.clip_coef,
        }

    def descend(self, learning_rate: float, learner: Learner, batch: Sequences) -> tuple[Learner, dict[str, Array]]:
        gradients, metrics = jax.grad(self.loss, has_aux=True)(learner["network"], batch)
        changes, moments = self.optimizer(learning_rate).update(gradients, learner["optimizer"])
        return learner | {"network": optax.apply_updates(learner["network"], changes), "optimizer": moments}, metrics

    @functools.partial(jax.jit, static_argnames="self", donate_argnames="learner")
    def epoch(
        self, learner: Learner, sequences: Sequences, minibatches: Array, learning_rate: float
    ) -> tuple[Learner, dict[str, Array]]:
        """One optimiser step for each row of env indices in `minibatches`."""
        batches = Sequences(*(field[:, minibatches].swapaxes(0, 1) for field in sequences))
        descend = functools.partial(self.descend, learning_rate)
        learner, history = scan_updates(descend, learner, batches, self.spaces.images)
        return learner, {tag: values.mean() for tag, values in history.items()}

    def update(self, rollout: Transitions, memories: np.ndarray, learning_rate: float) -> dict[str, Any]:
        """Learn from a rollout and the memory before each of its steps, all (steps, envs, ...)."""
        args = self.args
        *fields, recalled = to_device([*self.normalizer.rollout(rollout), memories])
        sequences = self.prepare(self.learner["network"], Transitions(*fields), recalled)
        shape = args.num_minibatches, args.num_envs // args.num_minibatches
        epochs = []
        for _ in range(args.update_epochs):
            minibatches = self.generator.choice(args.num_envs, shape, replace=False)
            self.learner, metrics = self.epoch(self.learner, sequences, *to_device([minibatches, learning_rate]))
            epochs.append(metrics)
            self.updates += args.num_minibatches
            if args.target_kl is not None and float(metrics["losses/approx_kl"]) > args.target_kl:
                break
        epochs, advantages, returns = jax.device_get((epochs, sequences.advantages, sequences.returns))
        metrics = {tag: sum(epoch[tag] for epoch in epochs) / len(epochs) for tag in epochs[0]}
        return metrics | {"losses/explained_variance": 1 - advantages.var() / (returns.var() + 1e-8)}

    def state(self) -> dict[str, Any]:
        return {
            "learner": export_learner(self),
            "updates": self.updates,
            "generator": self.generator.bit_generator.state,
            "normalizer": self.normalizer.state(),
        }

    def load(self, state: dict[str, Any]) -> None:
        import_learner(self, state["learner"])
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
        require_rollout_memory(args, envs.spaces)
        agent = Agent(args, envs.spaces)
        logger = run.start(agent)

        while global_step < args.total_timesteps:
            previous_step = global_step
            rollout = []
            memories = []
            for _ in range(args.num_steps):
                memories.append(agent.recall(args.num_envs))
                transitions, episodes = envs.step(agent.act(envs.observations, explore=True))
                agent.start_episodes(transitions.terminated | transitions.truncated)
                rollout.append(transitions)
                global_step += args.num_envs
                for env_index, episode in episodes.items():  # The index gives each episode a step of its own.
                    logger.log_episode(episode, global_step - args.num_envs + env_index)

            remaining = 1 - previous_step / args.total_timesteps
            learning_rate = args.learning_rate * (remaining if args.anneal_lr else 1)
            metrics = agent.update(stack_steps(rollout), np.array(memories), learning_rate)
            logger.log_metrics(metrics | {"charts/learning_rate": learning_rate}, global_step)
            run.safe_point(global_step)  # Saves and evaluates when due, and stops if asked to.

        return run.finish(global_step)


# ---- Plumbing for jax: written by plainrl 0.2.0, checksum b126c41232 ----

import collections
import contextlib
import copy
import ctypes
import errno
import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import itertools
import json
import operator
import os
import pkgutil
import random
import re
import shlex
import signal
import struct
import sys
import threading
import time
import traceback
import types
import uuid
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from multiprocessing import resource_tracker
from statistics import fmean
from typing import IO, Annotated, TypeVar, get_args, get_origin, get_type_hints

import filelock
import flax.serialization
import google_crc32c
import gymnasium as gym
import platformdirs
import psutil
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


def seed_globals(seed: int) -> None:
    """Many an env draws from these generators, and not from its own."""
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """After the block, the generators go on as if it had never been. So an evaluation doesn't disturb training."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if "torch" in sys.modules:
            stack.enter_context(sys.modules["torch"].random.fork_rng(devices=[]))
        seed_globals(seed)
        yield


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


def stack_steps(steps: Sequence[Any]) -> Any:
    """Named tuples of arrays (envs, ...) -> one such tuple, of arrays (steps, envs, ...)."""
    return type(steps[0])(*map(np.array, zip(*steps)))


IMPALA_CHANNELS = (16, 32, 32)


def convolution_sizes(shape: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """(channels, kernel, stride) for each layer of --encoder cnn, on an image of (channels, height, width)."""
    side = min(shape[1:])
    if side >= 36:  # Mnih et al. 2015
        return [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    if side >= 16:
        return [(16, 4, 2), (32, 3, 2)]
    return [(16, 3, 1)]  # Young and Tian 2019, for MinAtar


def image_width(encoder: str, shape: tuple[int, ...]) -> int:
    """The units of the dense layer after the convolutions."""
    if encoder == "impala":
        return 256
    return 512 if min(shape[1:]) >= 36 else 128


class ImageNetwork(nn.Module):
    """Convolutions and one dense layer. Pixels within [0, 1], (batch, channels, height, width) -> (batch, width)."""

    encoder: str
    layer_norm: bool = False

    @nn.compact
    def __call__(self, pixels: Array) -> Array:
        def activate(inputs: Array) -> Array:
            return nn.relu(nn.LayerNorm(epsilon=1e-5)(inputs) if self.layer_norm else inputs)

        features = pixels.transpose(0, 2, 3, 1)
        if self.encoder == "impala":  # Espeholt et al. 2018
            initializer = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
            for outputs in IMPALA_CHANNELS:
                convolution = functools.partial(nn.Conv, outputs, (3, 3), kernel_init=initializer)
                # "SAME" would pad an even side at one end only.
                features = nn.max_pool(convolution()(features), (3, 3), (2, 2), ((1, 1), (1, 1)))
                for _ in range(2):
                    hidden = convolution()(nn.relu(features))
                    features = features + convolution()(nn.relu(hidden))
            features = nn.relu(features)
        else:
            initializer = nn.initializers.orthogonal(math.sqrt(2))
            for outputs, kernel, stride in convolution_sizes(pixels.shape[1:]):
                layer = nn.Conv(outputs, (kernel, kernel), stride, "VALID", kernel_init=initializer)
                features = activate(layer(features))
        dense = nn.Dense(image_width(self.encoder, pixels.shape[1:]), kernel_init=initializer)
        return activate(dense(features.reshape(len(pixels), -1)))


class Encoder(nn.Module):
    """Observations (..., observation_size) -> features (..., size), and which actions are legal, or None if all are.

    The features are the vector, and then what each image's network makes of it. With no images it has no weights.
    `layer_norm` normalises the dense layer, and each convolution of --encoder cnn, before its ReLU.
    """

    spaces: Spaces | None
    layer_norm: bool = False

    @nn.compact
    def __call__(self, observations: Array) -> tuple[Array, Array | None]:
        spaces = self.spaces
        if spaces is None:
            return observations, None
        real_choices = jnp.asarray(spaces.real_choices()) if spaces.choices else None
        if not (spaces.images or spaces.masked):
            return observations, real_choices
        floats = observations
        features = []
        if spaces.images:
            leading = observations.shape[:-1]
            count = spaces.vector_size + spaces.masked * spaces.action_size
            floats = jax.lax.bitcast_convert_type(observations[..., : 4 * count].reshape(*leading, count, 4), "float32")
            pixels = observations[..., 4 * count :]
            for image in spaces.images:
                images = pixels[..., : math.prod(image.shape)].reshape(-1, *image.shape)
                network = ImageNetwork(spaces.encoder, self.layer_norm)
                features.append(network(images / image.brightest).reshape(*leading, -1))
                pixels = pixels[..., math.prod(image.shape) :]
        mask = floats[..., spaces.vector_size :] > 0 if spaces.masked else real_choices
        return jnp.concatenate([floats[..., : spaces.vector_size], *features], -1), mask


def real_bounds(space: Any) -> np.ndarray:
    """Which dimensions have both bounds. Envs also write "none" as their dtype's largest number, or as 1e20."""
    endless = min(1e18, float(np.finfo(space.dtype).max))
    return (space.low > -endless) & (space.high < endless)


class ActionMap:
    """Agents count choices from 0, and act within [-1, 1] wherever the env has bounds."""

    def __init__(self, space: Any) -> None:
        self.space = space
        self.kind = "other"
        self.size = 0
        self.choices: tuple[int, ...] = ()
        if isinstance(space, gym.spaces.Discrete):
            self.kind = "discrete"
            self.size = int(space.n)
            self.start = space.start
        elif isinstance(space, gym.spaces.Box) and space.dtype.kind == "f":
            bounded = real_bounds(space)  # Any other dimension is passed on as it is.
            self.kind = "bounded" if bounded.all() else "unbounded"
            self.size = space.low.size
            low = np.where(bounded, space.low, -1)
            high = np.where(bounded, space.high, 1)
            self.center = high / 2 + low / 2
            self.scale = high / 2 - low / 2
        elif isinstance(space, gym.spaces.Box):  # As Python's own integers, the differences can't overflow.
            self.set_choices(space.high.astype(object) - space.low.astype(object) + 1, space.low)
        elif isinstance(space, gym.spaces.MultiDiscrete):
            self.set_choices(space.nvec, space.start)
        elif isinstance(space, gym.spaces.MultiBinary):
            self.set_choices(np.full(space.shape, 2), 0)
        if "discrete" in self.kind:
            require_few_choices(self.size, "The env's action")

    def set_choices(self, counts: Any, start: Any) -> None:
        self.kind = "multi_discrete"
        self.choices = tuple(map(int, np.ravel(counts)))
        self.size = len(self.choices) * max(self.choices)
        self.start = start

    def __call__(self, actions: np.ndarray) -> np.ndarray:
        space = self.space
        if self.kind == "discrete":
            return (actions + self.start).astype(space.dtype)
        actions = actions.reshape(len(actions), *space.shape)
        if self.kind == "multi_discrete":
            return (actions + self.start).astype(space.dtype)
        require(all_finite(actions), "An action is not finite. Try a lower learning rate.")
        return (self.center + self.scale * actions).clip(space.low, space.high).astype(space.dtype)


class ObservationPart(NamedTuple):
    path: tuple[Any, ...]  # The keys and indices that lead to it, through Dicts and Tuples.
    space: Any

    def __str__(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    def column(self, batch: Any) -> Any:
        """This part of a list of observations, or of a vector env's batch of them."""
        if self.path and isinstance(batch, list):
            return [functools.reduce(operator.getitem, self.path, row) for row in batch]
        return functools.reduce(operator.getitem, self.path, batch)


def observation_parts(space: gym.Space, path: tuple[Any, ...] = ()) -> Iterator[ObservationPart]:
    """In the order of gym.spaces.flatten."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for key, member in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
            yield from observation_parts(member, (*path, key))
    else:
        yield ObservationPart(path, space)


def dict_keys(space: gym.Space) -> list[str]:
    return list(space) if isinstance(space, gym.spaces.Dict) else []


def chosen_keys(space: gym.Space, keys: Sequence[str]) -> list[str]:
    """--obs-keys in the space's own order, or all of its keys."""
    for key in keys:
        offered = " ".join(dict_keys(space)) or "no keys, because it is no Dict"
        require(key in dict_keys(space), f"--obs-keys has {key}, but the observation has {offered}.", "obs_keys")
    return [key for key in dict_keys(space) if key in keys or not keys]


def is_flattenable(space: gym.Space) -> bool:
    """Text could be flattened, but into the numbers of its letters, which no network here can read."""
    try:
        return space.is_np_flattenable and not isinstance(space, gym.spaces.Text)
    except NotImplementedError:
        return False


def require_usable(parts: list[ObservationPart], space: gym.Space) -> None:
    for part in parts:
        if not is_flattenable(part.space):
            unusable = {other.path[:1] for other in parts if not is_flattenable(other.space)}
            rest = dict.fromkeys(str(other.path[0]) for other in parts if other.path[:1] not in unusable)
            cure = f"Leave it out with --obs-keys {' '.join(rest)}" if rest and dict_keys(space) else "Wrap the env"
            kind = type(part.space).__name__
            raise refusal(f"Can't flatten {kind}, the space of the env's {part}. {cure}.", "env_id", "obs_keys")
        if isinstance(part.space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
            require_few_choices(gym.spaces.flatdim(part.space), f"The env's {part}")


def height_axis(space: gym.Space) -> int | None:
    """Where an image's height stands, with its width next. None for what is no image.

    Of the neighbouring axes that are both 5 or longer, an equal pair is taken first, and then the larger pair.
    """
    shape = space.shape or ()
    has_pixels = isinstance(space, gym.spaces.MultiBinary) or space.dtype in (np.uint8, np.bool_)
    if not has_pixels or isinstance(space, gym.spaces.MultiDiscrete) or len(shape) > 4:
        return None
    pairs = {axis: shape[axis : axis + 2] for axis in range(len(shape) - 1) if min(shape[axis : axis + 2]) >= 5}
    return max(pairs, key=lambda axis: (pairs[axis][0] == pairs[axis][1], min(pairs[axis])), default=None)


def describe_image(space: Any) -> ImagePart:
    axis = height_axis(space) or 0
    height, width = space.shape[axis : axis + 2]
    channels = math.prod(space.shape) // (height * width)
    is_stack = axis > 0 and (len(space.shape) == 4 or channels != 3)
    brightest = int(space.high.max()) if isinstance(space, gym.spaces.Box) else 1
    return ImagePart((channels, height, width), max(1, brightest), space.shape[0] if is_stack else 1)


def one_hot_rows(part: ObservationPart, column: Any) -> np.ndarray:
    counts = np.ravel(part.space.n if isinstance(part.space, gym.spaces.Discrete) else part.space.nvec)
    values = np.reshape(column, (len(column), len(counts)))
    classes = values - np.ravel(part.space.start)
    outside = (classes < 0) | (classes >= counts)
    if outside.any():
        raise refusal(f"The env's {part} is {values[outside][0]}, outside {part.space}. Correct the env or its space.")
    rows = np.zeros((len(column), counts.sum()), np.float32)
    np.put_along_axis(rows, classes + (counts.cumsum() - counts), 1, axis=1)
    return rows


def float_rows(part: ObservationPart, column: Any) -> np.ndarray:
    if isinstance(part.space, gym.spaces.Box | gym.spaces.MultiBinary):
        return np.array(column, np.float32).reshape(len(column), math.prod(part.space.shape))
    if isinstance(part.space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        return one_hot_rows(part, column)
    return np.array([gym.spaces.flatten(part.space, value) for value in column], np.float32)


def pixel_rows(part: ObservationPart, column: Any) -> np.ndarray:
    """Channels first, so that the frames of a stack lie apart."""
    images = np.asarray(column)
    if images.shape[1:] != part.space.shape or images.dtype.kind == "f":
        raise ValueError(f"it is {images.dtype}, of shape {images.shape[1:]}")
    axis = 1 + (height_axis(part.space) or 0)
    return np.moveaxis(images, (axis, axis + 1), (-2, -1)).astype(np.uint8, order="C").reshape(len(images), -1)


class Flattener:
    """Makes rows as `Spaces` describes them, and refuses a value that doesn't fit its space."""

    def __init__(
        self, space: gym.Space, actions: ActionMap, keys: Sequence[str] = (), masked: bool = False, encoder: str = "mlp"
    ) -> None:
        dropped = set(dict_keys(space)) - set(chosen_keys(space, keys)) | ({"action_mask"} if masked else set())
        parts = [part for part in observation_parts(space) if not dropped.intersection(part.path[:1])]
        require_usable(parts, space)
        self.pictures = [
            part for part in parts if height_axis(part.space) is not None and "action_mask" not in part.path
        ]
        self.images = self.pictures if encoder != "mlp" else []
        self.vectors = [part for part in parts if part.path not in [image.path for image in self.images]]
        fault = f"--encoder {encoder} needs an image: uint8 or boolean, with 2 to 4 axes, and at least 5 x 5."
        require(self.images or encoder == "mlp", f"{fault} The env has {space!s:.200}.", "encoder")
        self.masks = [part for part in observation_parts(space) if masked and part.path[:1] == ("action_mask",)]
        if masked:
            self.check_mask_size(actions)

        images = tuple(describe_image(part.space) for part in self.images)
        size = sum(gym.spaces.flatdim(part.space) for part in self.vectors) + masked * actions.size
        if images:
            size = 4 * (size + math.ceil(sum(math.prod(image.shape) for image in images) / 4))
        self.spaces = Spaces(size, actions.size, actions.kind).with_details(actions.choices, masked, images, encoder)

    def check_mask_size(self, actions: ActionMap) -> None:
        require("discrete" in actions.kind, "--action-mask needs discrete actions.", "action_mask")
        require(self.masks, "--action-mask is on, but the env's observation has no action_mask.", "action_mask")
        given = sum(math.prod(part.space.shape) for part in self.masks)
        needed = sum(actions.choices) or actions.size
        fault = (
            f"The action mask has {given} entries, but needs one for each choice of {actions.space!s:.200}: {needed}."
        )
        require(given == needed, fault, "action_mask")

    def read(self, part: ObservationPart, batch: Any, convert: Any) -> np.ndarray:
        try:
            return convert(part, part.column(batch))
        except (ValueError, TypeError, LookupError) as error:
            fault = f"The env's {part} doesn't fit {part.space!s:.200}. Correct the env or its space."
            raise refusal(f"{fault} ({type(error).__name__}: {error!s:.200})") from error

    def mask_rows(self, batch: Any, terminated: Any) -> np.ndarray:
        """After termination no action is taken, so there every one counts as legal."""
        given = np.concatenate([self.read(part, batch, float_rows) for part in self.masks], axis=1)
        masks = np.zeros((len(given), self.spaces.action_size), np.float32)
        real = self.spaces.real_choices() if self.spaces.choices else slice(None)
        masks[:, real] = (given != 0) | np.reshape(terminated, (-1, 1))
        by_part = masks.reshape(len(masks), len(self.spaces.choices) or 1, -1)
        fault = "The env's action mask allows nothing, though the episode has not terminated. End it, or allow a no-op."
        require(by_part.any(-1).all(), fault)
        return masks

    def __call__(self, batch: Any, terminated: Any = False) -> np.ndarray:
        """A list of observations, or a vector env's batch of them -> (envs, observation_size)."""
        pieces = [self.read(part, batch, float_rows) for part in self.vectors]
        if self.masks:
            pieces.append(self.mask_rows(batch, terminated))
        for piece in pieces:
            require(all_finite(piece), "The env gave an observation that is not finite.")
        if self.images:
            pieces = [piece.view(np.uint8) for piece in pieces]
            pieces += [self.read(part, batch, pixel_rows) for part in self.images]
            pieces.append(np.zeros((len(pieces[0]), -sum(piece.shape[1] for piece in pieces) % 4), np.uint8))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)

    def final(self, observation: Any) -> np.ndarray:
        """An observation after termination is never learned from, so zeros stand in for one that doesn't fit."""
        try:
            return self([observation], terminated=True)
        except RunError:
            return np.zeros((1, self.spaces.observation_size), self.spaces.dtype)


def apply_wrapper(env: gym.Env, spec: str) -> gym.Env:
    name, _, text = spec.partition("=")
    fault = f"""--env-wrappers has {spec}, but takes module:Name or module:Name={{"key": 1}}."""
    with explaining(fault, ImportError, AttributeError, ValueError, TypeError, flags=("env_wrappers",)):
        wrapper = pkgutil.resolve_name(name)
        # JSON has no tuples, which Gymnasium's own wrappers insist on for shapes.
        options = {
            key: tuple(value) if isinstance(value, list) else value for key, value in json.loads(text or "{}").items()
        }
        inspect.signature(wrapper).bind(env, **options)
    wrapped = wrapper(env, **options)
    require(isinstance(wrapped, gym.Env), f"--env-wrappers has {name}, which gives no Gymnasium env.", "env_wrappers")
    return wrapped


class OwnRewards(gym.Wrapper):
    """Lies beneath a user's wrappers, which may change rewards, repeat actions, or skip a reset."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.untold: Any = 0.0  # The rewards since the last look.
        self.resets = 0

    def reset(self, **options: Any) -> Any:
        self.untold = 0.0
        self.resets += 1
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self.untold = self.untold + np.asarray(outcome[1], float)
        return outcome


class WrappedEnv(gym.Wrapper):
    """An env in a user's wrappers. Its info says what the env itself paid, and whether a reset reached it."""

    def __init__(self, env: gym.Env, specs: Sequence[str]) -> None:
        self.beneath = env = OwnRewards(env)
        for spec in specs:
            env = apply_wrapper(env, spec)
        super().__init__(env)

    def reset(self, **options: Any) -> Any:
        resets = self.beneath.resets
        observation, info = self.env.reset(**options)
        return observation, info | {"plainrl_goes_on": self.beneath.resets == resets}

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # Where the env's own reward is a vector, only the wrappers can say what it comes to.
        own: Any = self.beneath.untold if np.size(self.beneath.untold) == 1 else reward
        self.beneath.untold = 0.0
        return observation, reward, terminated, truncated, info | {"plainrl_own_reward": np.ravel(own)[0]}


class ChosenKeys(gym.ObservationWrapper):
    """Drops the other parts before a vector env tries to batch them."""

    def __init__(self, env: Any, keys: Sequence[str]) -> None:
        super().__init__(env)
        self.keys = chosen_keys(env.observation_space, keys)
        self.observation_space = gym.spaces.Dict([(key, env.observation_space[key]) for key in self.keys])

    def observation(self, observation: Any) -> Any:
        return {key: observation[key] for key in self.keys}


def offers_mask(env: gym.Env, info: dict[str, Any]) -> bool:
    return "action_mask" in info or env.has_wrapper_attr("action_masks")


def mask_entries(given: Any, size: int) -> np.ndarray:
    """A mask as one row of booleans. It may be given in a piece for each part of the action."""
    mask = np.concatenate(given, axis=None) if isinstance(given, tuple | list) else np.ravel(given)
    fault = f"The action mask has {mask.size} entries, but needs one for each choice: {size}."
    require(mask.size == size, fault, "action_mask")
    return mask != 0


class MaskInObservation(gym.Wrapper):
    """Makes the mask of an env's info, or of its `action_masks()`, an entry of the observation."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        actions = ActionMap(env.action_space)
        require("discrete" in actions.kind, "--action-mask needs discrete actions.", "action_mask")
        self.size = sum(actions.choices) or actions.size
        space: Any = env.observation_space
        self.is_dict = bool(dict_keys(space))
        parts = list(space.items()) if self.is_dict else [("observation", space)]
        self.observation_space = gym.spaces.Dict([*parts, ("action_mask", gym.spaces.MultiBinary(self.size))])

    def mask(self, info: dict[str, Any]) -> np.ndarray:
        if not offers_mask(self.env, info):
            places = 'info["action_mask"] at every reset and step, an action_mask in its observation, or action_masks()'
            raise refusal(f"--action-mask is on, but the env gave no mask. It needs {places}.", "action_mask")
        given = info["action_mask"] if "action_mask" in info else self.env.get_wrapper_attr("action_masks")()
        return mask_entries(given, self.size)

    def joined(self, observation: Any, mask: np.ndarray) -> dict[str, Any]:
        return {**(observation if self.is_dict else {"observation": observation}), "action_mask": mask}

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        return self.joined(observation, self.mask(info)), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        mask = np.ones(self.size, bool) if terminated else self.mask(info)
        return self.joined(observation, mask), reward, terminated, truncated, info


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


def find_env_spec(env_id: str) -> Any:
    """As gym.make reads an id: it may name a module to import, and leave out the version."""
    module, _, name = env_id.rpartition(":")
    if module:
        importlib.import_module(module)
    registration = gym.envs.registration
    namespace, base, version = registration.parse_env_id(name)
    if namespace and not any(spec.namespace == namespace for spec in gym.registry.values()):
        for plugin in importlib.metadata.entry_points(group="gymnasium.envs", name=namespace):
            plugin.load()()  # MinAtar, for one, still expects Gymnasium to do this.
    if version is None:
        version = registration.find_highest_version(namespace, base)
    spec = gym.spec(registration.get_env_id(namespace, base, version))
    fault = f"{env_id} exists only as a vector env. Register a single env, with entry_point, for each copy to run."
    require(spec.entry_point, fault, "env_id")
    return spec


def refuse_old_api(error: Exception) -> None:
    """An error that arose in Gymnasium's wrappers, and not in the env's own code, is about what the env gave them."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    readers = ("gymnasium.core", "gymnasium.wrappers.common", "gymnasium.utils.passive_env_checker")
    if frame.f_globals["__name__"] in readers or frame.f_code.co_qualname.startswith("CheckedEnv."):
        raise refusal(
            "The env doesn't follow Gymnasium's API. Make `reset(seed, options)` give (observation, info), and `step` "
            f"give (observation, reward, terminated, truncated, info). ({type(error).__name__}: {error!s:.300})"
        ) from error


def plain_reward(value: Any) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise refusal(f"The env's reward is {value!r:.200}, but must be one number. Wrap the env to make it one.")
    return float(array.item())


class CheckedEnv(gym.Wrapper):
    """Gives rewards and endings as plain numbers, and a clear error for an env that breaks the API."""

    def reset(self, **options: Any) -> Any:
        try:
            observation, info = self.env.reset(**options)
        except (ValueError, TypeError, AssertionError, gym.error.Error) as error:
            refuse_old_api(error)
            raise
        return observation, info

    def step(self, action: Any) -> Any:
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
        except (ValueError, TypeError, AssertionError, gym.error.Error) as error:
            refuse_old_api(error)
            raise
        if not isinstance(reward, float):
            reward = plain_reward(reward)
        return observation, reward, bool(terminated), bool(truncated), info


class SelectInfo(gym.Wrapper):
    """Hands on the --log-info values in a list, because a vector env casts bare ones to the first env's dtype."""

    def __init__(self, env: gym.Env, keys: Sequence[str]) -> None:
        super().__init__(env)
        self.keys = keys

    def step(self, action: Any) -> Any:
        *outcome, info = self.env.step(action)
        return *outcome, {"selected": [info.get(key) for key in self.keys]}


def seed_spaces(env: gym.Env, seed: int) -> None:
    """Many an env samples its own spaces."""
    env.observation_space.seed(2 * seed + 1)
    env.action_space.seed(2 * seed + 2)


class EnvRecipe(NamedTuple):
    """All that is needed to make an env. A worker gets this, because it may be unable to import the script's Args."""

    spec: Any
    options: dict[str, Any]
    wrappers: Sequence[str]
    obs_keys: Sequence[str]
    masked: bool
    info_keys: Sequence[str]

    def make(self, seed: int) -> gym.Env:
        env = gym.make(self.spec, **self.options)
        for name in ("observation_space", "action_space"):
            if isinstance(getattr(type(env.unwrapped), name, None), gym.Space):  # Its instances would share a stream.
                setattr(env.unwrapped, name, copy.deepcopy(getattr(env.unwrapped, name)))
        seed_spaces(env, seed)
        if self.wrappers:
            env = WrappedEnv(env, self.wrappers)
        if self.masked and "action_mask" not in dict_keys(env.observation_space):
            chosen_keys(env.observation_space, self.obs_keys)  # Refuses a wrong key before the mask joins them.
            env = MaskInObservation(env)
        if self.obs_keys:
            env = ChosenKeys(env, [*self.obs_keys, "action_mask"] if self.masked else self.obs_keys)
        seed_spaces(env, seed)  # Or else a wrapper's new Dict would seed the parts that it shares at random.
        return CheckedEnv(env)

    def make_for_worker(self, seed: int, parent: int) -> gym.Env:
        if os.getpid() != parent:  # The vector env also makes one in the parent, to learn the spaces.
            # Ctrl-C reaches the whole process group, but it is for the parent to say when the workers end.
            signal.signal(signal.SIGINT, lambda number, frame: None)
            if os.name == "posix":
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            seed_globals(seed)
        return WorkerEnv(SelectInfo(self.make(seed), self.info_keys))


def reset_notes(env: gym.Env, info: dict[str, Any]) -> dict[str, bool]:
    """What the plumbing needs to know of a reset."""
    return {"offers_mask": offers_mask(env, info), "goes_on": info.get("plainrl_goes_on", False)}


class WorkerEnv(gym.Wrapper):
    """Checks observations before they go through shared memory. A refusal travels in the info, to stay one line."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.flattener = Flattener(env.observation_space, ActionMap(env.action_space))
        self.stand_in = gym.vector.utils.create_empty_array(env.observation_space)

    def reset(self, **options: Any) -> Any:
        try:
            observation, info = self.env.reset(**options)
            self.flattener([observation])
        except RunError as error:
            return self.stand_in, {"refusal": str(error)}
        self.stand_in = observation
        return observation, reset_notes(self.env, info)

    def step(self, action: Any) -> Any:
        terminated = False
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
            self.flattener([observation])
        except RunError as error:
            observation = self.stand_in
            if not terminated:  # After termination, any observation will do.
                return observation, 0.0, False, False, {"refusal": str(error)}
        return observation, reward, terminated, truncated, info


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


@contextlib.contextmanager
def holding_back_ctrl_c() -> Iterator[None]:
    """Workers that are started in the block can't be hit by Ctrl-C until they have a handler for it."""
    with contextlib.ExitStack() as stack:
        if os.name == "posix":
            resource_tracker.ensure_running()  # Starting this would let the signal through again.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


def info_keys(args: Args) -> tuple[str, ...]:
    return (*args.log_info, "plainrl_own_reward") if args.env_wrappers else args.log_info


def make_envs(args: Args, seeds: list[int]) -> Any:
    """A vector env with one env for each seed. Gymnasium's never resets by itself."""
    options = env_options(args)
    if args.env_backend == "envpool":
        return make_pool(args.env_id, seeds, options)
    if args.capture_video and sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # Needs no display.
    if ":" in args.env_id or args.env_wrappers:
        sys.path.insert(0, str(Path.cwd()))
    try:
        spec = find_env_spec(args.env_id)
        masked = getattr(args, "action_mask", False)
        recipe = EnvRecipe(spec, options, args.env_wrappers, args.obs_keys, masked, info_keys(args))
        if args.env_backend == "gymnasium":
            makers = [functools.partial(recipe.make, seed) for seed in seeds]
            return gym.vector.SyncVectorEnv(makers, autoreset_mode="Disabled")
        makers = [functools.partial(recipe.make_for_worker, seed, os.getpid()) for seed in seeds]
        with holding_back_ctrl_c():  # Spawned, because a worker that is forked after JAX has started may deadlock.
            return gym.vector.AsyncVectorEnv(makers, autoreset_mode="Disabled", context="spawn")
    except (gym.error.Error, ModuleNotFoundError, TypeError) as error:
        if isinstance(error, TypeError) and not any(f"argument '{key}'" in str(error) for key in options):
            raise  # The env's own bug, not a misspelt option.
        hint = "" if args.env_id in gym.registry else atari_hint(args.env_id)
        fault = f"Can't make {args.env_id}: check --env-id and --env-kwargs. {error}{hint}"
        raise refusal(fault, "env_id", "env_kwargs") from error


class FlatEnvs(contextlib.ExitStack):
    """Any back end as one: observations out as `Spaces` describes them, actions from 0 or in [-1, 1] in."""

    action_kinds: tuple[str, ...]  # Those that the agent can take.

    def __init__(self, args: Args, count: int, stream: str, max_steps: float = math.inf) -> None:
        super().__init__()
        self.args = args
        self.pooled = args.env_backend == "envpool"
        self.in_workers = args.env_backend == "gymnasium-async"
        self.offers_mask = False
        self.waiting = False  # For an answer from the workers.
        self.failed = False  # An env has raised an exception, or given something that was refused.
        # Some of EnvPool's envs ignore max_episode_steps, so steps are counted here too.
        self.max_steps = min(max_steps, json.loads(args.env_kwargs).get("max_episode_steps", math.inf))
        self.tally = Tally(count, args.log_info)
        try:
            self.open(derive_seeds(args.seed, stream, count))
        except BaseException:
            self.close()
            raise
        if stream.startswith("training"):
            self.point_out_flags()

    def open(self, seeds: list[int]) -> None:
        self.enter_context(seeded_globals(seeds[0]))
        self.games = None
        if self.pooled and is_game(self.args.env_id):
            self.games = self.enter_context(Games(self.args, seeds, self.max_steps))
            self.vector = self.games.vector
        else:
            self.vector = make_envs(self.args, seeds)
            self.callback(self.close_vector)
        self.observation_space = self.vector.single_observation_space
        self.action_space = self.vector.single_action_space
        self.legal = ActionMap(self.action_space)
        self.check(self.legal.kind)
        # A script has these two flags only if its networks can obey them.
        masked = getattr(self.args, "action_mask", False)
        encoder = getattr(self.args, "encoder", "mlp")
        self.flattener = Flattener(self.observation_space, self.legal, self.args.obs_keys, masked, encoder)
        self.spaces = self.flattener.spaces
        if self.games:
            self.observations = self.flatten(self.games.observations)
        else:
            self.observations, notes = self.restart(np.ones(len(seeds), bool), seeds)
            self.offers_mask = any(notes["offers_mask"])

    def point_out_flags(self) -> None:
        """Say what the env offers that the flags leave unused."""
        if self.flattener.pictures and getattr(self.args, "encoder", None) == "mlp":
            notice(f"The env's {self.flattener.pictures[0]} is an image, and is flattened. --encoder cnn may suit it.")
        offered = "action_mask" in dict_keys(self.observation_space) or self.offers_mask
        if offered and getattr(self.args, "action_mask", None) is False:
            notice("The env offers an action mask, which is ignored. --action-mask obeys it.")

    def close_vector(self) -> None:
        # A worker that is dead, or still in a step, would make the vector env's own `close` fail or wait.
        if self.in_workers and (self.waiting or not all(process.is_alive() for process in self.vector.processes)):
            for process in self.vector.processes:
                process.terminate()
            self.vector.closed = True
        self.vector.close()

    def ask_workers(self, call: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        self.waiting = True
        try:
            answer = call(*inputs, **options)
        except (EOFError, ConnectionError) as error:
            if None in self.vector.parent_pipes:  # A worker has sent this as its env's own exception.
                raise
            raise refusal("An env's process has died. --env-backend gymnasium may show why.") from error
        self.waiting = False
        info = answer[-1]
        if "refusal" in info:
            raise refusal(next(filter(None, info["refusal"])))
        return answer

    def check(self, action_kind: str) -> None:
        env_id = self.args.env_id
        cures = {"discrete": "Use dqn.py or ppo.py", "bounded": "Use sac.py or ppo.py", "other": "Wrap the env"}
        cure = cures.get(action_kind, "Use ppo.py")
        fault = f"This script can't take {env_id}'s actions, {self.action_space}. {cure}."
        require(action_kind in self.action_kinds, fault)
        filmable = self.pooled or "rgb_array" in self.vector.metadata.get("render_modes", [])
        fault = f"--capture-video needs rgb_array, which {env_id} lacks."
        require(filmable or not self.args.capture_video, fault, "capture_video")

    def flatten(self, batch: Any) -> np.ndarray:
        """A list of observations, or a vector env's batch of them -> (envs, observation_size)."""
        return self.flattener(batch)

    def flatten_outcomes(self, batch: Any, terminated: np.ndarray) -> np.ndarray:
        try:
            return self.flattener(batch, terminated)
        except RunError:
            if not isinstance(batch, list):
                raise
        rows = [self.flattener.final(row) if over else self.flatten([row]) for row, over in zip(batch, terminated)]
        return np.concatenate(rows)

    def advance(self, actions: np.ndarray) -> tuple[Any, ...]:
        """One step of the back end, with no reset. Each entry of the info holds a value for each env."""
        actions = self.legal(actions)
        keys = info_keys(self.args)
        if self.pooled:
            return self.vector.step(actions)
        if self.in_workers:
            *outcome, info = self.ask_workers(self.vector.step, actions)
            return *outcome, dict(zip(keys, zip(*info["selected"])))
        # The vector env's own `step` would cost a tenth of PPO's time.
        steps = [env.step(action) for env, action in zip(self.vector.envs, actions)]
        batch, rewards, terminated, truncated, infos = zip(*steps)
        selected = {key: [info.get(key) for info in infos] for key in keys}
        return list(batch), np.array(rewards), np.array(terminated), np.array(truncated), selected

    def restart(self, ended: np.ndarray, seeds: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Reset the envs that have ended. Gives their first observations, and a list for each of the `reset_notes`."""
        indices = ended.nonzero()[0]
        if self.pooled:
            batch, _ = self.vector.reset(indices.astype(np.int32))
            return self.flatten(batch), {"offers_mask": [], "goes_on": []}
        if self.in_workers:
            batch, notes = self.ask_workers(self.vector.reset, seed=seeds, options={"reset_mask": ended})
            # The other envs' rows are those of their last step.
            return self.flattener(batch, ~ended)[ended], {key: values[ended] for key, values in notes.items()}
        envs = [self.vector.envs[index] for index in indices]
        batch, infos = zip(*(env.reset(seed=seed) for env, seed in zip(envs, seeds or [None] * len(envs))))
        # Looking for a mask is slow, and matters only at the start.
        offers = [offers_mask(envs[0], infos[0])] if seeds else []
        goes_on = [info.get("plainrl_goes_on") for info in infos]
        return self.flatten(list(batch)), {"offers_mask": offers, "goes_on": goes_on}

    def step(self, actions: np.ndarray) -> tuple[Transitions, dict[int, dict[str, float]]]:
        """Step every env, then reset those that ended. Also gives their episodes' scalars, by env index."""
        try:
            return self.play(self.games, actions) if self.games else self.step_and_restart(actions)
        except Exception:
            self.failed = all_finite(np.asarray(actions))  # Or else the fault is the agent's.
            raise

    def play(self, games: Games, actions: np.ndarray) -> tuple[Transitions, dict[int, dict[str, float]]]:
        transitions, episodes = games.step(actions)
        after = self.flatten(transitions.next_observations)
        transitions = transitions._replace(observations=self.observations, next_observations=after)
        self.observations = self.flatten(games.observations)
        return transitions, episodes

    def step_and_restart(self, actions: np.ndarray) -> tuple[Transitions, dict[int, dict[str, float]]]:
        batch, rewards, terminated, truncated, info = self.advance(actions)
        require(all_finite(rewards), "The env gave a reward that is not finite.")
        self.tally.add(np.array(info["plainrl_own_reward"]) if self.args.env_wrappers else rewards, info)
        if self.max_steps < math.inf:
            truncated = truncated | (self.tally.lengths >= self.max_steps)
        after = self.flatten_outcomes(batch, terminated)
        transitions = Transitions(self.observations, actions, rewards.astype(np.float32), after, terminated, truncated)
        ended = terminated | truncated
        indices = ended.nonzero()[0].tolist()
        self.observations = after.copy()
        if indices:
            self.observations[ended], notes = self.restart(ended)
            # A wrapper may end an episode, as at a lost life, and let the env's own go on.
            going_on = itertools.compress(indices, notes["goes_on"])
            unfinished = {index for index in going_on if self.tally.lengths[index] < self.max_steps}
            indices = [index for index in indices if index not in unfinished]
        return transitions, {index: self.tally.close(index) for index in indices}


class Envs(FlatEnvs):
    action_kinds = ACTION_KINDS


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


def require_rollout_memory(args: Args, spaces: Spaces) -> None:
    """At the peak of an update, each observation is held about ten times over, and each output four times."""
    step_bytes = 10 * spaces.observation_size * np.dtype(spaces.dtype).itemsize + 4 * spaces.action_size * 4
    require_memory(step_bytes * args.num_envs * args.num_steps, "A rollout", "num_steps")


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
        self.legal = ActionMap(self.vector.single_action_space)
        self.encoder = getattr(args, "encoder", "mlp")
        self.seen = self.vector.single_observation_space  # What the networks get, apart from a mask.
        masked = getattr(args, "action_mask", False)
        keys = chosen_keys(self.seen, getattr(args, "obs_keys", ()))
        if dict_keys(self.seen):
            self.seen = gym.spaces.Dict([(key, self.seen[key]) for key in keys if key != "action_mask" or not masked])
        self.flattener = Flattener(self.seen, self.legal, encoder=self.encoder)
        self.spaces = self.flattener.spaces
        if masked:
            self.take_masks()

    def take_masks(self) -> None:
        mask_space = gym.spaces.MultiBinary(sum(self.legal.choices) or self.legal.size)
        space = gym.spaces.Dict([("seen", self.seen), ("action_mask", mask_space)])
        self.flattener = Flattener(space, self.legal, masked=True, encoder=self.encoder)
        self.spaces = self.flattener.spaces

    def rows(self, observation: Any, mask: Any) -> np.ndarray:
        """A batch of one. With no mask, every action is legal."""
        if not self.spaces.masked:
            return self.flattener([observation])
        if dict_keys(self.seen) == ["observation"] and not isinstance(observation, Mapping):
            observation = {"observation": observation}  # The run's own env had its mask joined to it so.
        size = sum(self.legal.choices) or self.legal.size
        entries = np.ones(size, bool) if mask is None else mask_entries(mask, size)
        return self.flattener([{"seen": observation, "action_mask": entries}])

    def action(self, actions: np.ndarray) -> Any:
        return self.legal(actions)[0]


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
#     "psutil==7.2.2",
#     "tensorboard==2.22.0",
#     "tqdm==4.70.2",
#     "tyro==1.0.17",
# ]
# ///
