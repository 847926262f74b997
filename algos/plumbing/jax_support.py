"""Devices, loops, optimiser steps and saving, for JAX."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import platformdirs
from jax import Array

from .protocols import Args
from .streams import derive_seeds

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


def minimize(learner: Learner, name: str, gradients: Any, learning_rate: float) -> Learner:
    """One Adam step on the weights called `name`."""
    changes, moments = optax.adam(learning_rate).update(gradients, learner[f"{name}_optimizer"])
    return learner | {name: optax.apply_updates(learner[name], changes), f"{name}_optimizer": moments}


def when_due(due: Array, step: Callable[..., Any], learner: Learner, *inputs: Any) -> tuple[Learner, dict[str, Array]]:
    """`step`'s learner and metrics if it is due, or else the same learner and zeros."""
    _, metric_shapes = jax.eval_shape(step, learner, *inputs)
    zeros = jax.tree.map(jnp.zeros_like, metric_shapes)
    return jax.lax.cond(due, step, lambda same, *_: (same, zeros), learner, *inputs)


def export_learner(agent: Any) -> dict[str, Any]:
    return flax.serialization.to_state_dict(jax.device_get(agent.learner))


def import_learner(agent: Any, saved: dict[str, Any]) -> None:
    arrays = flax.serialization.from_state_dict(agent.learner, saved)
    # The reshape fails if the checkpoint is of a network with other sizes.
    agent.learner = jax.tree.map(lambda new, old: jax.device_put(new.reshape(old.shape)), arrays, agent.learner)
