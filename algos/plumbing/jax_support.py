"""JAX"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import flax.serialization
import jax
import platformdirs
from jax import Array

from .cores import usable_cores
from .flags import derive_seeds
from .transitions import Info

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
