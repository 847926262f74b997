"""Categorical DQN (C51) in torch, for discrete actions.

For each action, a network learns the distribution of the return over fixed atoms z. The target moves
the next state's atoms by the Bellman equation, and shares their mass out among the nearest atoms:

    a' = argmax_a sum(z * p_target(s', a))
    m = project(p_target(s', a') placed at r + gamma * (1 - terminated) * z)
    minimise  -sum(m * log p(s, a))

Paper: Bellemare et al. 2017, https://arxiv.org/abs/1707.06887. Departures from it: a wider support,
a falling learning rate, Adam's usual epsilon, gradient clipping, and a time limit is not an ending.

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

ACTION_KINDS = ("discrete",)  # The action spaces that it takes


@dataclasses.dataclass(frozen=True)
class Args:
    env_id: str = "CartPole-v1"  # A registered id, or module:Id-v0 for an env of your own
    total_timesteps: Positive[int] = 160_000  # Transitions over all envs
    num_envs: Positive[int] = 8  # Envs stepped side by side
    buffer_size: Positive[int] = 200_000  # Transitions kept for replay
    learning_starts: int = 1000  # Transitions before the first update
    train_frequency: Positive[int] = 8  # Transitions between rounds of updates
    gradient_steps: Positive[int] = 1  # Updates in a round, each on a batch of its own
    batch_size: Positive[int] = 64  # Transitions in a batch
    learning_rate: float = 3e-3  # Adam's step size
    anneal_lr: bool = True  # Lower the learning rate linearly to 0 over the budget
    max_grad_norm: Positive[float] = 10.0  # Longer gradients are scaled down to this
    gamma: ZeroToOne = 0.99  # Discount factor
    target_network_frequency: Positive[int] = 64  # Transitions between moves of the target
    tau: ZeroToOne = 1.0  # The share of the way to the network that the target moves; 1 is a copy
    start_e: ZeroToOne = 1.0  # Epsilon, the chance of a random action, at the start
    end_e: ZeroToOne = 0.1  # Epsilon's floor
    exploration_fraction: ZeroToOne = 0.15  # The share of the budget over which epsilon falls
    n_atoms: int = 51  # Points of the support
    v_min: Signed[float] = -100.0  # The first atom: at most the lowest discounted return, such as min(r) / (1 - gamma)
    v_max: Signed[float] = 100.0  # The last atom: at least the highest one. Returns beyond either end pile up on it
    hidden_sizes: Positive[tuple[int, ...]] = (64, 64)  # Layer widths
    log_frequency: Positive[int] = 1000  # Transitions between logged losses
    checkpoint_frequency: int = 200_000  # Transitions between checkpoints; 0 for the last one only

    # ---- Run flags: the plumbing reads these ----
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
    cuda: bool = True  # Use a GPU if there is one
    torch_deterministic: bool = True  # Keep cuDNN to its repeatable routines
    torch_threads: Positive[int] = 1  # CPU threads. More than 1 pays only for wide networks
    compile: bool = False  # Compile the update, with CUDA graphs on a GPU
    # ---- End of the run flags ----

    def __post_init__(self) -> None:
        check_flags(self)
        fault = "The support needs --n-atoms 2 or more, and --v-min below --v-max."
        require(self.n_atoms >= 2 and self.v_min < self.v_max, fault, "n_atoms", "v_min", "v_max")


# ---- Maths ----


def linear_schedule(start: float, end: float, duration: float, step: int) -> float:
    """From `start` at step 0 to `end` at step `duration`, and `end` from then on."""
    return end if step >= duration else start + (end - start) * step / duration


def project_distribution(probabilities: Tensor, returns: Tensor, v_min: float, v_max: float) -> Tensor:
    """Share the mass at each return between the two atoms around it, by nearness. All are (batch, atoms).

    The two shares always sum to 1, so a return that falls exactly on an atom is no special case.
    """
    gaps = probabilities.shape[-1] - 1
    positions = ((returns - v_min) * (gaps / (v_max - v_min))).clip(0, gaps)
    below = positions.long().clip(max=gaps - 1)
    upper_masses = probabilities * (positions - below)
    projected = torch.zeros_like(probabilities).scatter_add(-1, below, probabilities - upper_masses)
    return projected.scatter_add(-1, below + 1, upper_masses)


def categorical_target(
    rewards: Tensor, terminated: Tensor, next_logits: Tensor, gamma: float, v_min: float, v_max: float
) -> Tensor:
    """The greedy next action's distribution, moved to r + gamma z. (batch, actions, atoms) -> (batch, atoms)."""
    atoms = torch.linspace(v_min, v_max, next_logits.shape[-1], device=next_logits.device)
    greedy = expected_values(next_logits, v_min, v_max).argmax(-1)
    returns = rewards[:, None] + gamma * ~terminated[:, None] * atoms
    return project_distribution(chosen_logits(next_logits, greedy).softmax(-1), returns, v_min, v_max)


def expected_values(logits: Tensor, v_min: float, v_max: float) -> Tensor:
    """Q = sum(z softmax(logits)), for atoms z spread evenly from v_min to v_max. (..., atoms) -> (...)."""
    return logits.softmax(-1) @ torch.linspace(v_min, v_max, logits.shape[-1], device=logits.device)


def chosen_logits(logits: Tensor, actions: Tensor) -> Tensor:
    """Each row's logits for its action. (batch, actions, atoms), (batch,) -> (batch, atoms)."""
    return logits[torch.arange(len(actions), device=logits.device), actions]


def cross_entropy(targets: Tensor, logits: Tensor) -> Tensor:
    """-sum(m log softmax(logits)). Both are (batch, atoms) -> (batch,)."""
    return -(targets * logits.log_softmax(-1)).sum(-1)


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
        self.layers = relu_network([spaces.observation_size, *args.hidden_sizes, spaces.action_size * args.n_atoms])

    def logits(self, observations: Tensor) -> Tensor:
        """(batch, actions, atoms)."""
        return self.layers(observations).reshape(len(observations), -1, self.args.n_atoms)

    def forward(self, observations: Tensor) -> Tensor:
        return expected_values(self.logits(observations), self.args.v_min, self.args.v_max)


# ---- Agent ----


class Agent:
    # The attributes that `export_learner` puts in a checkpoint.
    LEARNER = ("network", "target", "optimizer")

    def __init__(self, args: Args, spaces: Spaces) -> None:
        self.args = args
        self.spaces = spaces
        self.updates = 0
        self.generator = np.random.default_rng(derive_seeds(args.seed, "agent"))
        self.device = set_up_torch(args)
        self.network = DistributionNetwork(args, spaces).to(self.device)
        self.target = copy.deepcopy(self.network)
        self.optimizer = make_adam(self.network, args.learning_rate)
        self.step = compile_step(self.descend) if args.compile else self.descend

    def act(self, observations: np.ndarray, epsilon: float = 0.0) -> np.ndarray:
        exploring = self.generator.random(len(observations)) < epsilon
        actions = self.generator.integers(self.spaces.action_size, size=len(observations))
        if all(exploring):
            return actions
        with torch.inference_mode():
            greedy = self.network(torch.from_numpy(observations).to(self.device)).numpy(force=True).argmax(-1)
        return np.where(exploring, actions, greedy)

    def loss(self, batch: Transitions) -> tuple[Tensor, dict[str, Tensor]]:
        support = self.args.v_min, self.args.v_max
        with torch.no_grad():
            next_logits = self.target.logits(batch.next_observations)
            targets = categorical_target(batch.rewards, batch.terminated, next_logits, self.args.gamma, *support)
        logits = chosen_logits(self.network.logits(batch.observations), batch.actions)
        loss = cross_entropy(targets, logits).mean()
        return loss, {"losses/loss": loss, "losses/q_values": expected_values(logits, *support).mean()}

    def descend(self, batch: Transitions) -> dict[str, Tensor]:
        loss, metrics = self.loss(batch)
        clear_gradients(self.optimizer)
        loss.backward()
        clip_gradients(self.optimizer, self.args.max_grad_norm)
        self.optimizer.step()
        return {tag: values.detach() for tag, values in metrics.items()}

    def update(self, batches: Transitions, learning_rate: float) -> dict[str, Tensor]:
        """One step for each batch. Fields are (batches, batch_size, ...). Returns the last step's metrics."""
        set_learning_rate(self.optimizer, learning_rate)
        for fields in zip(*to_device(batches, self.device)):
            metrics = self.step(Transitions(*fields))
        self.updates += len(batches.rewards)
        return metrics

    def sync_target(self) -> None:
        move_target(self.target, self.network, self.args.tau)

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
        replay = ReplayBuffer(args, envs.spaces)
        logger = run.start(agent, replay=replay)
        metrics: dict[str, Any] = {}
        exploration_steps = args.exploration_fraction * args.total_timesteps

        while global_step < args.total_timesteps:
            epsilon = linear_schedule(args.start_e, args.end_e, exploration_steps, global_step)
            transitions, episodes = envs.step(agent.act(envs.observations, epsilon))
            replay.add(transitions)
            previous_step = global_step
            global_step += args.num_envs
            for env_index, episode in episodes.items():
                logger.log_episode(episode, global_step - args.num_envs + env_index)

            remaining = 1 - previous_step / args.total_timesteps
            learning_rate = args.learning_rate * (remaining if args.anneal_lr else 1)
            since = max(previous_step, args.learning_starts)  # Nothing is due for the steps before learning starts.
            rounds = times_due(args.train_frequency, since, global_step)
            if rounds:
                metrics = agent.update(replay.sample(rounds * args.gradient_steps), learning_rate)
            for _ in range(times_due(args.target_network_frequency, since, global_step)):
                agent.sync_target()

            if times_due(args.log_frequency, previous_step, global_step) or global_step >= args.total_timesteps:
                schedules = {"charts/epsilon": epsilon, "charts/learning_rate": learning_rate}
                logger.log_metrics(metrics | schedules, global_step)
            if times_due(args.eval_frequency, previous_step, global_step):
                run.evaluate(global_step)
            if times_due(args.checkpoint_frequency, previous_step, global_step):
                run.save(global_step)

        return run.finish(global_step)


# ---- Plumbing for torch: written by plainrl 0.2.0, checksum 090ca19455 ----

import collections
import contextlib
import ctypes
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
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import IO, Annotated, NamedTuple, TypeVar, get_args, get_type_hints

import filelock
import gymnasium as gym
import imageio.v2 as imageio
import psutil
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
Signed = Annotated[Numbers, "signed"]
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


def env_options(args: Args) -> dict[str, Any]:
    options = json.loads(args.env_kwargs)
    if args.capture_video:
        options["render_mode"] = "rgb_array"
    return options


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


class SelectInfo(gym.Wrapper):
    """Hands on the --log-info values in a list, because a vector env casts bare ones to the first env's dtype."""

    def __init__(self, env: gym.Env, keys: Sequence[str]) -> None:
        super().__init__(env)
        self.keys = keys

    def step(self, action: Any) -> Any:
        *outcome, info = self.env.step(action)
        return *outcome, {"selected": [info.get(key) for key in self.keys]}


def make_envs(args: Args, seeds: list[int]) -> Any:
    """A vector env with one env for each seed. Gymnasium's never resets by itself."""
    options = env_options(args)
    if args.env_backend == "envpool":
        return make_pool(args.env_id, seeds, options)
    if args.capture_video and sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # Needs no display.
    if ":" in args.env_id:
        sys.path.insert(0, str(Path.cwd()))
    mode = "sync"
    settings = {"autoreset_mode": "Disabled"}
    wrappers = []
    if args.env_backend == "gymnasium-async":
        mode = "async"
        settings["context"] = "spawn"  # A worker that is forked after JAX has started may deadlock.
        wrappers = [functools.partial(SelectInfo, keys=args.log_info)]
    try:
        return gym.make_vec(args.env_id, len(seeds), mode, settings, wrappers, **options)
    except (gym.error.Error, ModuleNotFoundError, TypeError) as error:
        if isinstance(error, TypeError) and not any(f"argument '{key}'" in str(error) for key in options):
            raise  # The env's own bug, not a misspelt option.
        hint = "" if args.env_id in gym.registry else atari_hint(args.env_id)
        fault = f"Can't make {args.env_id}: check --env-id and --env-kwargs. {error}{hint}"
        raise refusal(fault, "env_id", "env_kwargs") from error


def describe_actions(space: gym.Space) -> tuple[int, str]:
    """The size and the kind of the actions, as `Spaces` has them."""
    if isinstance(space, gym.spaces.Discrete):
        return int(space.n), "discrete"
    if isinstance(space, gym.spaces.Box) and space.dtype.kind == "f":
        return space.low.size, "bounded" if space.is_bounded() else "unbounded"
    return 0, "other"


class FlatEnvs(contextlib.ExitStack):
    """Any back end as one: flat float32 observations out, actions from 0 or in [-1, 1] in."""

    action_kinds: tuple[str, ...]  # Those that the agent can take.

    def __init__(self, args: Args, count: int, stream: str, max_steps: float = math.inf) -> None:
        super().__init__()
        self.args = args
        self.pooled = args.env_backend == "envpool"
        seeds = derive_seeds(args.seed, stream, count)
        self.vector = make_envs(args, seeds)
        self.callback(self.vector.close)
        # Some of EnvPool's envs ignore max_episode_steps, so steps are counted here too.
        self.max_steps = min(max_steps, json.loads(args.env_kwargs).get("max_episode_steps", math.inf))
        self.observation_space = self.vector.single_observation_space
        self.batched_space = gym.vector.utils.batch_space(self.observation_space)
        self.action_space = self.vector.single_action_space
        action_size, action_kind = describe_actions(self.action_space)
        self.check(action_kind)
        self.spaces = Spaces(gym.spaces.flatdim(self.observation_space), action_size, action_kind)
        if action_kind != "discrete":  # An unbounded dimension is passed on as it is.
            bounded = self.action_space.bounded_below & self.action_space.bounded_above
            low = np.where(bounded, self.action_space.low, -1)
            high = np.where(bounded, self.action_space.high, 1)
            self.action_center = high / 2 + low / 2
            self.action_scale = high / 2 - low / 2
        batch, _ = self.vector.reset(seed=None if self.pooled else seeds)
        self.observations = self.flatten(batch)
        self.tally = Tally(count, args.log_info)

    def check(self, action_kind: str) -> None:
        env_id = self.args.env_id
        cures = {"discrete": "Use dqn.py or ppo.py", "bounded": "Use sac.py or ppo.py", "unbounded": "Use ppo.py"}
        cure = cures.get(action_kind, "Wrap the env to make them Discrete or a Box of floats")
        fault = f"This script can't take {env_id}'s actions, {self.action_space}. {cure}."
        require(action_kind in self.action_kinds, fault)
        require(self.observation_space.is_np_flattenable, f"Can't flatten {self.observation_space}. Wrap the env.")
        filmable = self.pooled or "rgb_array" in self.vector.metadata.get("render_modes", [])
        fault = f"--capture-video needs rgb_array, which {env_id} lacks."
        require(filmable or not self.args.capture_video, fault, "capture_video")

    def flatten(self, batch: Any) -> np.ndarray:
        """A list of observations, or a vector env's batch of them -> (envs, observation_size)."""
        if not isinstance(self.observation_space, gym.spaces.Box):
            rows = batch if isinstance(batch, list) else gym.vector.utils.iterate(self.batched_space, batch)
            batch = [gym.spaces.flatten(self.observation_space, row) for row in rows]
        observations = np.array(batch, np.float32).reshape(len(batch), -1)
        require(all_finite(observations), "The env gave an observation that is not finite.")
        return observations

    def legal(self, actions: np.ndarray) -> np.ndarray:
        """The agent's actions in the env's own units."""
        space = self.action_space
        if self.spaces.action_kind == "discrete":
            return (actions + space.start).astype(space.dtype)
        require(all_finite(actions), "An action is not finite. Try a lower learning rate.")
        actions = self.action_center + self.action_scale * actions.reshape(-1, *space.shape)
        return actions.clip(space.low, space.high).astype(space.dtype)

    def advance(self, actions: np.ndarray) -> tuple[Any, ...]:
        """One step of the back end, with no reset. Each entry of the info holds a value for each env."""
        actions = self.legal(actions)
        if self.pooled:
            return self.vector.step(actions)
        if self.args.env_backend == "gymnasium-async":
            *outcome, info = self.vector.step(actions)
            return *outcome, dict(zip(self.args.log_info, zip(*info["selected"])))
        # The vector env's own `step` would cost a tenth of PPO's time.
        steps = [env.step(action) for env, action in zip(self.vector.envs, actions)]
        batch, rewards, terminated, truncated, infos = zip(*steps)
        return (
            list(batch),
            np.array(rewards, float).ravel(),
            np.array(terminated, bool).ravel(),
            np.array(truncated, bool).ravel(),
            {key: [info.get(key) for info in infos] for key in self.args.log_info},
        )

    def restart(self, ended: np.ndarray) -> np.ndarray:
        """Reset the envs that have ended, and give their first observations."""
        indices = ended.nonzero()[0]
        if self.pooled:
            return self.flatten(self.vector.reset(indices.astype(np.int32))[0])
        if self.args.env_backend == "gymnasium-async":
            return self.flatten(self.vector.reset(options={"reset_mask": ended})[0])[ended]
        return self.flatten([self.vector.envs[index].reset()[0] for index in indices])

    def step(self, actions: np.ndarray) -> tuple[Transitions, dict[int, dict[str, float]]]:
        """Step every env, then reset those that ended. Also gives their episodes' scalars, by env index."""
        batch, rewards, terminated, truncated, info = self.advance(actions)
        require(all_finite(rewards), "The env gave a reward that is not finite.")
        self.tally.add(rewards, info)
        if self.max_steps < math.inf:
            truncated = truncated | (self.tally.lengths >= self.max_steps)
        after = self.flatten(batch)
        transitions = Transitions(self.observations, actions, rewards.astype(np.float32), after, terminated, truncated)
        ended = terminated | truncated
        indices = ended.nonzero()[0].tolist()
        self.observations = after.copy()
        if indices:
            self.observations[ended] = self.restart(ended)
        return transitions, {index: self.tally.close(index) for index in indices}


class Envs(FlatEnvs):
    action_kinds = ACTION_KINDS


def require_memory(size: int) -> None:
    free = psutil.virtual_memory().available
    fault = f"Replay needs {size / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB is free. Lower --buffer-size."
    require(size <= free, fault, "buffer_size")


class ReplayBuffer:
    """The latest --buffer-size transitions, in a ring that is allocated once."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        self.capacity = args.buffer_size
        self.batch_size = args.batch_size
        self.added = 0
        self.generator = np.random.default_rng(derive_seeds(args.seed, "replay"))
        observation = np.dtype((np.float32, (spaces.observation_size,)))
        action = np.dtype(np.int64 if spaces.action_kind == "discrete" else (np.float32, (spaces.action_size,)))
        layout = Transitions(observation, action, np.dtype(np.float32), observation, np.dtype(bool), np.dtype(bool))
        require_memory(self.capacity * sum(dtype.itemsize for dtype in layout))
        self.fields = [np.zeros(self.capacity, dtype) for dtype in layout]

    def add(self, transitions: Transitions) -> None:
        start = self.added % self.capacity
        end = start + len(transitions.rewards)
        # A slice is several times as fast as a list of slots, but can't wrap around.
        slots = slice(start, end) if end <= self.capacity else np.arange(start, end) % self.capacity
        for field, values in zip(self.fields, transitions):
            field[slots] = values
        self.added += end - start

    def sample(self, batch_count: int) -> Transitions:
        """Independent batches, drawn with replacement. Each field is (batch_count, batch_size, ...)."""
        slots = self.generator.integers(min(self.added, self.capacity), size=(batch_count, self.batch_size))
        return Transitions(*(field.take(slots, axis=0) for field in self.fields))

    def state(self) -> dict[str, Any]:
        filled = [field[: self.added] for field in self.fields]
        return {"fields": filled, "added": self.added, "generator": self.generator.bit_generator.state}

    def load(self, state: dict[str, Any]) -> None:
        self.added = state["added"]
        self.generator.bit_generator.state = state["generator"]
        for field, filled in zip(self.fields, state["fields"]):
            field[: self.added] = filled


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
#     "filelock==4.7.0",
#     "gymnasium[classic-control]==1.4.0",
#     "imageio[ffmpeg]==2.39.0",
#     "numpy==2.4.6; python_version < '3.12'",
#     "numpy==2.5.5; python_version >= '3.12'",
#     "psutil==7.2.2",
#     "tensorboard==2.22.0",
#     "torch==2.16.0",
#     "tqdm==4.70.2",
#     "tyro==1.0.17",
# ]
# ///
