# /// script
# requires-python = ">=3.11,<3.15"
# dependencies = [
#     "filelock==4.7.0",
#     "flax==0.12.8; python_version < '3.12'",
#     "flax==0.12.12; python_version >= '3.12'",
#     "gymnasium[classic-control]==1.4.0",
#     "imageio[ffmpeg]==2.39.0",
#     "jax==0.10.2; python_version < '3.12'",
#     "jax==0.12.1; python_version >= '3.12'",
#     "numpy==2.4.6; python_version < '3.12'",
#     "numpy==2.5.5; python_version >= '3.12'",
#     "optax==0.2.9",
#     "psutil==7.2.2",
#     "tensorboard==2.22.0",
#     "tqdm==4.70.2",
#     "tyro==1.0.17",
# ]
# ///
"""Deep Deterministic Policy Gradient (DDPG) in JAX, for bounded continuous actions.

A critic learns the value of replayed actions from slowly moving target networks, and a
deterministic actor climbs the critic's slope.

    a' = mu_target(s')
    y = r + gamma * (1 - terminated) * Q_target(s', a')
    critic: minimise (Q(s, a) - y)^2        actor: maximise Q(s, mu(s))

Paper: Lillicrap et al. 2016, https://arxiv.org/abs/1509.02971. Departures from it: exploration is
Gaussian, there is one learning rate, and there is no batch normalisation or weight decay.

    python ddpg_jax.py --env-id Pendulum-v1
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
import flax.linen as nn
import flax.serialization
import gymnasium as gym
import imageio.v2 as imageio
import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
import tyro
from jax import Array
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

ACTION_KINDS = ("bounded",)


@dataclasses.dataclass(frozen=True)
class Args:
    env_id: str = "Pendulum-v1"  # A registered id, or module:Id-v0 for an env of your own
    total_timesteps: int = 10_000  # Transitions over all envs. MuJoCo needs 1000000
    num_envs: int = 1  # Envs stepped side by side
    buffer_size: int = 1_000_000  # Transitions kept for replay
    learning_starts: int = 1000  # Transitions of uniform random actions before the first update
    train_frequency: int = 1  # Transitions between rounds of updates
    gradient_steps: int = 1  # Critic updates in a round, each on a batch of its own
    batch_size: int = 128  # Transitions in a batch
    learning_rate: float = 1e-3  # Adam's step size, for the actor and the critic
    gamma: float = 0.99  # Discount factor
    tau: float = 0.005  # The share of the way to its network that a target moves
    policy_frequency: int = 1  # Critic updates between updates of the actor and the targets
    exploration_noise: float = 0.1  # Deviation of the noise on actions, which span [-1, 1]
    hidden_sizes: tuple[int, ...] = (256, 256)  # Layer widths of every network
    log_frequency: int = 100  # Transitions between logged losses
    checkpoint_frequency: int = 5000  # Transitions between checkpoints; 0 for the last one only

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

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="buffer_size train_frequency gradient_steps batch_size policy_frequency"
            " hidden_sizes log_frequency",
            fractions="gamma tau",
        )


# ---- Maths ----


def q_target(rewards: Array, terminated: Array, next_values: Array, gamma: float) -> Array:
    """y = r + gamma Q(s', a'), or r alone if terminated. All arrays are (batch,)."""
    return rewards + gamma * ~terminated * next_values


# ---- Networks ----


class ReluNetwork(nn.Module):
    """Weights uniform within scale / sqrt(inputs), and zero biases. The last layer's scale is 1."""

    sizes: Sequence[int]
    hidden_scale: float = 1.0

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        hidden = nn.initializers.variance_scaling(self.hidden_scale**2 / 3, "fan_in", "uniform")
        for size in self.sizes[:-1]:
            inputs = nn.relu(nn.Dense(size, kernel_init=hidden)(inputs))
        last = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        return nn.Dense(self.sizes[-1], kernel_init=last)(inputs)


class Actor(nn.Module):
    hidden_sizes: Sequence[int]
    spaces: Spaces

    def setup(self) -> None:
        self.layers = ReluNetwork([*self.hidden_sizes, self.spaces.action_size])

    def __call__(self, observations: Array) -> Array:
        return nn.tanh(self.layers(observations))


class Critic(nn.Module):
    hidden_sizes: Sequence[int]

    def setup(self) -> None:
        self.layers = ReluNetwork([*self.hidden_sizes, 1])

    def __call__(self, observations: Array, actions: Array) -> Array:
        return self.layers(jnp.concatenate([observations, actions], -1))[..., 0]


# ---- Agent ----

# Weights, targets and optimiser states by name. Whatever is in an agent's `learner` is saved.
Learner = dict[str, Any]


def set_up_jax(args: Args) -> Array:
    """Returns the key for the first weights. All later noise comes from NumPy, as in the torch twin."""
    # On a CPU, handing each small call to another thread costs more than the call.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    return jax.random.key(derive_seeds(args.seed, "weights")[0])


@functools.partial(jax.jit, static_argnames="layout")
def unpack(packed: Array, layout: tuple[Any, ...]) -> list[Array]:
    ends = np.cumsum([math.prod(shape) * dtype.itemsize for shape, dtype in layout])
    return [part.view(dtype).reshape(shape) for part, (shape, dtype) in zip(jnp.split(packed, ends), layout)]


def to_device(values: Sequence[Any]) -> list[Array]:
    """All the arrays and numbers in one transfer."""
    if jax.default_backend() == "cpu":
        return list(values)
    arrays = [np.asarray(value, jnp.result_type(value)) for value in values]
    packed = np.concatenate([array.ravel().view(np.uint8) for array in arrays])
    return unpack(jax.device_put(packed), tuple((array.shape, array.dtype) for array in arrays))


def export_learner(agent: Agent) -> dict[str, Any]:
    return flax.serialization.to_state_dict(jax.device_get(agent.learner))


def import_learner(agent: Agent, saved: dict[str, Any]) -> None:
    arrays = flax.serialization.from_state_dict(agent.learner, saved)
    # The reshape fails if the checkpoint is of a network with other sizes.
    agent.learner = jax.tree.map(lambda new, old: jax.device_put(new.reshape(old.shape)), arrays, agent.learner)


def minimize(learner: Learner, name: str, gradients: Any, learning_rate: float) -> Learner:
    """One Adam step on the weights called `name`."""
    changes, moments = optax.adam(learning_rate).update(gradients, learner[f"{name}_optimizer"])
    return learner | {name: optax.apply_updates(learner[name], changes), f"{name}_optimizer": moments}


def move_target(learner: Learner, name: str, tau: Array | float) -> Learner:
    return learner | {f"target_{name}": optax.incremental_update(learner[name], learner[f"target_{name}"], tau)}


def when_due(due: Array, step: Callable[..., Any], learner: Learner, *inputs: Any) -> tuple[Learner, dict[str, Array]]:
    """`step`'s learner and metrics if it is due, or else the same learner and zeros."""
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, learner, *inputs)[1])
    return jax.lax.cond(due, step, lambda same, *_: (same, zeros), learner, *inputs)


class Agent:
    def __init__(self, args: Args, spaces: Spaces) -> None:
        self.args, self.spaces, self.updates = args, spaces, 0
        self.generator = np.random.default_rng(derive_seeds(args.seed, "agent"))
        self.actor = Actor(args.hidden_sizes, spaces)
        self.critic = Critic(args.hidden_sizes)
        self.learner = jax.jit(self.initialize)(set_up_jax(args))
        self.policy = jax.jit(self.actor.apply)

    def initialize(self, key: Array) -> Learner:
        actor_key, critic_key = jax.random.split(key)
        observation, action = jnp.zeros(self.spaces.observation_size), jnp.zeros(self.spaces.action_size)
        actor, critic = self.actor.init(actor_key, observation), self.critic.init(critic_key, observation, action)
        weights = {"actor": actor, "critic": critic}
        moments = {f"{name}_optimizer": optax.adam(0).init(weights[name]) for name in weights}
        return weights | moments | {"target_actor": actor, "target_critic": critic}

    def act(self, observations: np.ndarray, explore: bool = False) -> np.ndarray:
        actions = np.asarray(self.policy(self.learner["actor"], observations))
        if explore:
            actions = actions + self.args.exploration_noise * self.generator.standard_normal(actions.shape, np.float32)
        return actions.clip(-1, 1)

    def critic_loss(self, weights: Any, learner: Learner, batch: Transitions) -> tuple[Array, dict[str, Array]]:
        next_actions = self.actor.apply(learner["target_actor"], batch.next_observations)
        next_values = self.critic.apply(learner["target_critic"], batch.next_observations, next_actions)
        targets = q_target(batch.rewards, batch.terminated, next_values, self.args.gamma)
        values = self.critic.apply(weights, batch.observations, batch.actions)
        loss = ((values - targets) ** 2).mean()
        return loss, {"losses/qf1_values": values.mean(), "losses/qf1_loss": loss}

    def actor_loss(self, weights: Any, learner: Learner, observations: Array) -> Array:
        return -self.critic.bind(learner["critic"])(observations, self.actor.apply(weights, observations)).mean()

    def update_actor(self, learner: Learner, observations: Array) -> tuple[Learner, dict[str, Array]]:
        loss, gradients = jax.value_and_grad(self.actor_loss)(learner["actor"], learner, observations)
        learner = minimize(learner, "actor", gradients, self.args.learning_rate)
        learner = move_target(learner, "actor", self.args.tau)
        return move_target(learner, "critic", self.args.tau), {"losses/actor_loss": loss}

    def step(self, learner: Learner, inputs: Any) -> tuple[Learner, Any]:
        batch, actor_due = inputs
        gradients, metrics = jax.grad(self.critic_loss, has_aux=True)(learner["critic"], learner, batch)
        learner = minimize(learner, "critic", gradients, self.args.learning_rate)
        learner, actor_metrics = when_due(actor_due, self.update_actor, learner, batch.observations)
        return learner, (metrics, actor_metrics)

    @functools.partial(jax.jit, static_argnames="self", donate_argnames="learner")
    def steps(self, learner: Learner, *inputs: Any) -> tuple[Learner, dict[str, Array], dict[str, Array]]:
        """The last input says when the actor is due. Also returns the critic's and the actor's latest metrics."""
        learner, (history, actor_history) = jax.lax.scan(self.step, learner, inputs)
        last_due = inputs[-1].cumsum().argmax()
        latest = {tag: values[-1] for tag, values in history.items()}
        return learner, latest, {tag: values[last_due] for tag, values in actor_history.items()}

    def update(self, batches: Transitions) -> dict[str, Array]:
        """One critic update for each batch. Fields are (batches, batch_size, ...). Returns the latest metrics."""
        actor_due = (self.updates + 1 + np.arange(len(batches.rewards))) % self.args.policy_frequency == 0
        *fields, due = to_device([*batches, actor_due])
        self.learner, metrics, actor_metrics = self.steps(self.learner, Transitions(*fields), due)
        self.updates += len(actor_due)
        return metrics | (actor_metrics if actor_due.any() else {})

    def state(self) -> dict[str, Any]:
        generator = self.generator.bit_generator.state
        return {"learner": export_learner(self), "updates": self.updates, "generator": generator}

    def load(self, state: dict[str, Any]) -> None:
        import_learner(self, state["learner"])
        self.updates, self.generator.bit_generator.state = state["updates"], state["generator"]


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, or go on with the run in `args.run_dir`. Returns result.json's entries and `run_dir`."""
    with Run(args) as run:
        if run.finished:
            return run.result()
        global_step = run.first_step
        envs = run.enter_context(Envs(args, args.num_envs, f"training from {global_step}"))
        agent, replay = Agent(args, envs.spaces), ReplayBuffer(args, envs.spaces)
        logger = run.start(agent, replay=replay)
        metrics: dict[str, Any] = {}

        while global_step < args.total_timesteps:
            if global_step < args.learning_starts:
                actions = agent.generator.uniform(-1, 1, (args.num_envs, envs.spaces.action_size))
            else:
                actions = agent.act(envs.observations, explore=True)
            transitions, episodes = envs.step(actions)
            replay.add(transitions)
            previous_step, global_step = global_step, global_step + args.num_envs
            for env_index, episode in episodes.items():
                logger.log_episode(episode, global_step - args.num_envs + env_index)

            if rounds := times_due(args.train_frequency, max(previous_step, args.learning_starts), global_step):
                metrics |= agent.update(replay.sample(rounds * args.gradient_steps))

            if times_due(args.log_frequency, previous_step, global_step) or global_step >= args.total_timesteps:
                logger.log_metrics(metrics, global_step)
            if times_due(args.eval_frequency, previous_step, global_step):
                run.evaluate(global_step)
            if times_due(args.checkpoint_frequency, previous_step, global_step):
                run.save(global_step)

        return run.finish(global_step)


# ---- Plumbing: the algorithm ends here. What follows is NumPy only, and shared with the other scripts ----


class ReplayBuffer:
    """The latest --buffer-size transitions, in a ring that is allocated once."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        self.capacity, self.batch_size, self.added = args.buffer_size, args.batch_size, 0
        self.generator = np.random.default_rng(derive_seeds(args.seed, "replay"))
        observation = np.dtype((np.float32, (spaces.observation_size,)))
        action = np.dtype(np.int64 if spaces.action_kind == "discrete" else (np.float32, (spaces.action_size,)))
        layout = Transitions(observation, action, np.dtype(np.float32), observation, np.dtype(bool), np.dtype(bool))
        require_memory(self.capacity * sum(dtype.itemsize for dtype in layout))
        self.fields = [np.zeros(self.capacity, dtype) for dtype in layout]

    def add(self, transitions: Transitions) -> None:
        start, count = self.added % self.capacity, len(transitions.rewards)
        # A slice is several times as fast as a list of slots, but can't wrap around.
        slots = (
            slice(start, start + count)
            if start + count <= self.capacity
            else (start + np.arange(count)) % self.capacity
        )
        for field, values in zip(self.fields, transitions):
            field[slots] = values
        self.added += count

    def sample(self, batch_count: int) -> Transitions:
        """Independent batches, drawn with replacement. Each field is (batch_count, batch_size, ...)."""
        slots = self.generator.integers(min(self.added, self.capacity), size=(batch_count, self.batch_size))
        return Transitions(*(field.take(slots, axis=0) for field in self.fields))

    def state(self) -> dict[str, Any]:
        filled = [field[: self.added] for field in self.fields]
        return {"fields": filled, "added": self.added, "generator": self.generator.bit_generator.state}

    def load(self, state: dict[str, Any]) -> None:
        self.added, self.generator.bit_generator.state = state["added"], state["generator"]
        for field, filled in zip(self.fields, state["fields"]):
            field[: self.added] = filled


def require_memory(size: int) -> None:
    free = psutil.virtual_memory().available
    require(size <= free, f"Replay needs {size / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB is free. Lower --buffer-size.")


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
