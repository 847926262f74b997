"""Plays an agent on envs that are written in JAX, in one compiled program."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .errors import all_finite, require
from .evaluation import evaluation_args
from .jax_support import Learner
from .protocols import Args
from .script import Script
from .streams import derive_seeds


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
