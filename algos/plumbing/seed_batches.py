"""Runs a script's training iteration many times over, for many seeds, in one program on all devices."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .jax_support import Learner
from .pure import SEEDS_AXIS, EnvState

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
