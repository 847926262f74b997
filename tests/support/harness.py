"""Chooses scripts for a test, by what script_table.py says of them, and drives them."""

import ctypes.util
import dataclasses
import importlib
import json
import os
import re
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from script_table import TABLE
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from plainrl.benchmark.suites.flags import command_line

ROOT = Path(__file__).parents[2]

# Flags for a run of a second or so. Each script takes the ones that it has.
SMALL = {
    "total_timesteps": 128,
    "num_envs": 4,
    "hidden_sizes": (32,),
    "critic_sizes": (32,),
    "actor_width": 16,
    "critic_width": 16,
    "eval_episodes": 0,
    "num_steps": 8,
    "update_epochs": 2,
    "num_minibatches": 2,
    "batch_size": 32,
    "buffer_size": 5000,
    "learning_starts": 32,
    "train_frequency": 4,
    "log_frequency": 32,
    "lstm_size": 16,
    "rnd_size": 16,
    "num_iterations_obs_norm_init": 0,
    "n_iteration": 3,
    "e_auxiliary": 1,
    "num_aux_rollouts": 4,
    "cuda": False,
    "torch_threads": 1,
}


@dataclasses.dataclass(frozen=True)
class Script:
    """A script's facts and ways to run it. Any other attribute is the script's own, as in `script.Agent`."""

    name: str

    def __getattr__(self, attribute):
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return getattr(self.module, attribute)

    module = property(lambda self: importlib.import_module(f"plainrl.{self.name}"))
    path = property(lambda self: ROOT / "algos" / f"{self.name}.py")
    facts = property(lambda self: TABLE[self.name])
    algorithm = property(lambda self: self.facts.algorithm.name)
    actions = property(lambda self: self.facts.algorithm.actions)
    replay = property(lambda self: self.facts.algorithm.replay)
    recurrent = property(lambda self: self.facts.algorithm.recurrent)
    jax = property(lambda self: self.facts.framework == "jax")
    atari = property(lambda self: self.facts.envs == "atari")
    pure = property(lambda self: self.facts.envs == "jax")
    team = property(lambda self: self.facts.envs == "teams")
    xla = property(lambda self: self.facts.compiles is not None and not self.pure)
    tensor = property(lambda self: self.facts.envs == "tensors")
    general = property(lambda self: self.facts.envs == "vectors" and not self.xla)  # Any back end, so probe envs too.
    continuous = property(lambda self: "discrete" not in self.actions)  # Takes continuous actions only.
    twin = property(lambda self: self.facts.twin and Script(self.facts.twin))
    uncompiled = property(lambda self: self.facts.compiles and Script(self.facts.compiles))
    loss_tags = property(lambda self: f"{self.facts.algorithm.tags} {self.facts.extra_tags}".split())

    def known(self, flags):
        return {name: value for name, value in flags.items() if name in self.Args.__dataclass_fields__}

    def flags(self, probe=None, env_kwargs=None, **flags):
        options = env_kwargs or {}
        if probe:
            flags["env_id"] = f"probe_envs:Probes/{probe}-v0"
            options = ({"continuous": True} if self.continuous and probe != "Target" else {}) | options
        if self.name == "ppo_lagrangian":  # With no cost, it is PPO.
            flags = {"env_id": "CartPole-v1", "eval_stochastic": False, "log_info": ()} | flags
            if flags["env_id"] != "data_envs:Meter":
                flags["env_wrappers"] = (*flags.get("env_wrappers", ()), "data_envs:Free")
        if self.atari:  # The smallest frames that the network takes.
            options = {"img_height": 36, "img_width": 36} | options
        if self.atari or self.xla or flags.get("env_backend") == "envpool":
            need_libraries("EGL", "OpenGL")
        return (
            self.known(SMALL | ({"batch_size": 8, "update_epochs": 1} if self.atari else {}))
            | {"env_kwargs": json.dumps(options)}
            | flags
        )

    def args(self, probe=None, **flags):
        return self.Args(**self.flags(probe, **flags))

    def run(self, probe=None, **flags):
        return self.train(self.args(probe, **flags))

    def trained(self, probe=None, **flags):
        folder = self.run(probe, **flags)["run_dir"]
        named = self.args(probe, **flags) if "batch_envs" in flags.get("env_id", "") else None  # It may be a function.
        return self.load_agent(folder, named)

    def spaces(self, observation_size, action_size, kind=None):
        """For an agent that is made without envs."""
        kind = kind or ("bounded" if self.continuous else "discrete")
        bound = 1 if kind == "bounded" else np.inf
        actions = action_size if kind == "discrete" else gym.spaces.Box(-bound, bound, (action_size,))
        return self.Spaces(with_spaces(observation_size, actions))

    def command(self, probe=None, **flags):
        return command_line(self.flags(probe, **flags))

    def transfers(self, args):
        """Those to the device in an update: its data, each epoch's indices, and the layout of each LSTM pass."""
        flag = self.facts.algorithm.epochs_flag
        epochs = getattr(args, flag) if flag and not self.xla else 0
        return 1 + epochs * (1 + args.num_minibatches if self.recurrent and not self.jax else 1)

    def array(self, value):
        """A list or NumPy array as the script's kind of array. Anything else is left as it is."""
        if not isinstance(value, list | np.ndarray):
            return value
        value = np.asarray(value)
        value = value.astype(np.float32) if value.dtype == float else value
        return self.jnp.asarray(value) if self.jax else self.torch.tensor(value)

    def maths(self, function, *arguments):
        return to_numpy(getattr(self.module, function)(*map(self.array, arguments)))

    def forward(self, agent, network, *inputs, method="__call__"):
        module = getattr(agent, network)
        module = module.bind(agent.learner[network]) if self.jax else module
        arrays = [self.array(value) if self.jax else self.array(value).to(agent.device) for value in inputs]
        return to_numpy(getattr(module, method)(*arrays))

    def values(self, agent, observations):
        """What the agent expects from each observation: V for PPO, else Q of the greedy action."""
        observations = observations if self.atari else np.float32(to_numpy(observations))
        if self.algorithm == "ppo" and self.atari:
            return self.forward(agent, "network", observations)[1]
        if self.algorithm == "ppo" and (self.xla or self.pure):
            return self.forward(agent, "network", agent.normalize(agent.learner, observations), method="value")
        if self.tensor:
            return self.forward(agent, "network", to_numpy(agent.normalize(self.array(observations))), method="value")
        if self.algorithm.startswith("pp"):
            features, _ = self.forward(agent, "network", agent.normalizer.observations(observations), method="encoder")
            if self.recurrent:  # As the first observation of an episode.
                features, _ = self.forward(agent, "network", features, agent.recall(len(features)), method="recurrence")
            if self.algorithm == "ppo_rnd":
                return self.forward(agent, "network", features, method="values")[0]
            return self.forward(agent, "network", features, method="value")
        inputs = agent.normalizer.observations(observations) if self.general else observations
        inputs = agent.normalize(agent.learner, observations) if self.pure else inputs
        if self.continuous:
            values = self.forward(agent, "critic", inputs, agent.act(observations))
            return np.atleast_2d(values).min(0)
        if self.algorithm == "sac_discrete":
            return np.min(self.forward(agent, "critic", inputs), 0)[range(len(inputs)), agent.act(observations)]
        values = self.forward(agent, "network", inputs).max(-1)
        if hasattr(agent, "support") and getattr(agent.args, "distributional", True):
            return np.interp(values, [-1, 1], agent.support.ends())
        return values


ALL_SCRIPTS = [Script(name) for name in TABLE]
SCRIPTS = [script for script in ALL_SCRIPTS if not script.team]  # Those of one agent, which most tests take.


def with_spaces(observations, actions):
    """Something with an env's spaces. A number stands for a Box of that many observations, or for that many choices."""
    return SimpleNamespace(
        observation_space=gym.spaces.Box(-np.inf, np.inf, (observations,))
        if type(observations) is int
        else observations,
        action_space=gym.spaces.Discrete(actions) if type(actions) is int else actions,
    )


def to_numpy(value):
    if isinstance(value, tuple):
        return tuple(map(to_numpy, value))
    return value.numpy(force=True) if hasattr(value, "detach") else np.asarray(value)


def for_scripts(condition=lambda script: True, among=SCRIPTS):
    chosen = [script for script in among if condition(script)]
    assert chosen
    return pytest.mark.parametrize("script", chosen, ids=[script.name for script in chosen])


def named(*names):
    """For a test in which a few scripts stand for the rest."""
    return pytest.mark.parametrize("script", [Script(name) for name in names], ids=names)


def defining(name):
    definition = re.compile(rf"^(def|class) {name}\b", re.MULTILINE)
    return for_scripts(lambda script: definition.search(script.path.read_text("utf-8")), ALL_SCRIPTS)


every_script = for_scripts(among=ALL_SCRIPTS)
general_scripts = for_scripts(lambda script: script.general)
# Twins share their loop and plumbing, and test_twins.py holds them to the same numbers. A JAX run costs seconds of
# compiling, so a test of the loop or the plumbing takes the torch twin.
# PPO-Lagrangian's loop is PPO's.
torch_scripts = for_scripts(lambda script: script.general and not script.jax and script.name != "ppo_lagrangian")
# The plumbing is the same text in every script, so where nothing else is involved one script stands for all.
PPO = Script("ppo")
ppo_twins = named("ppo", "ppo_jax")


def need_libraries(*names):
    if missing := [name for name in names if sys.platform == "linux" and not ctypes.util.find_library(name)]:
        reason = "needs the system's " + " and ".join(f"lib{name}" for name in missing)
        (pytest.fail if os.environ.get("PLAINRL_REQUIRE_LIBRARIES") else pytest.skip)(reason)


def curves(folder):
    """Every scalar in a run's event files, as {tag: [(step, value), ...]}."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def repeatable_curves(folder):
    return {tag: points for tag, points in curves(folder).items() if tag != "charts/SPS"}


def heights(points):
    return np.array([value for _, value in points])


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def spy(monkeypatch, owner, name):
    """Calls go through as before, and each is added to the returned list as (arguments, result)."""
    calls, original = [], getattr(owner, name)

    def recording(*arguments, **keywords):
        calls.append((arguments, result := original(*arguments, **keywords)))
        return result

    monkeypatch.setattr(owner, name, recording)
    return calls


def interrupted_run(script, at_step, probe=None, **flags):
    """Press Ctrl-C when the run logs its first episode at or past `at_step`."""
    original = script.Logger.log_episode

    def log_episode(self, scalars, step):
        original(self, scalars, step)
        if step >= at_step:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(script.Logger, "log_episode", log_episode)
        script.run(probe, **flags)


def load_copy(script, name, edits=None):
    """Writes the script into a file of that name, with each key of `edits` replaced by its value, and imports that."""
    source = script.path.read_text("utf-8")
    for old, new in (edits or {}).items():
        assert old in source, old
        source = source.replace(old, new)
    path = Path(name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text(source, "utf-8")
    module = sys.modules[f"copy_{id(source)}"] = ModuleType(f"copy_{id(source)}")
    vars(module).update(__file__=str(path), source=source)  # While the source lives, its id is no other copy's.
    exec(compile(source, path, "exec"), vars(module))
    return module


def child_environment(**variables):
    """For a child process that may import the probe envs."""
    return os.environ | {"PYTHONPATH": str(ROOT / "tests/support")} | variables


def lab(name, **options):
    """The flags for an env of lab_envs.py."""
    return {"env_id": f"lab_envs:Lab/{name}-v0", "env_kwargs": options}
