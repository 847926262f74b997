"""torch"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .errors import extra, require
from .flags import derive_seeds
from .transitions import Info

MOST_THREADS = torch.get_num_threads()  # One for each core that the process may use, unless OMP_NUM_THREADS is set.


def threads_for(args: Any, input_size: int) -> int:
    """A thread pays for its hand-overs once it has about 4 million of a layer's products to work out."""
    flags = vars(args)
    rollout_size = args.num_envs * flags.get("num_steps", 1)
    batch_size = flags.get("batch_size", rollout_size // flags.get("num_minibatches", 1))
    block_width = 2 * flags.get("critic_width", 0)  # SimbaV2's layers have as many weights as its square.
    width = max([block_width, *flags.get("hidden_sizes", ()), *flags.get("critic_sizes", ())])
    products = batch_size * max(width**2, 128 * input_size)  # A convolution makes about 128 for each pixel.
    return max(1, min(products // 2**22, MOST_THREADS))


def set_up_torch(args: Any, input_size: int = 0) -> torch.device:
    """Seed the first weights, and choose the device. All later noise comes from NumPy, as in the JAX twin."""
    torch.manual_seed(derive_seeds(args.seed, "weights")[0])
    torch.set_num_threads(args.torch_threads or threads_for(args, input_size))
    torch.backends.cudnn.deterministic = args.torch_deterministic
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


def to_device(arrays: Sequence[Any], device: torch.device) -> list[Any]:
    def move(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(device, non_blocking=True)

    return [array.map(move) if isinstance(array, Info) else move(array) for array in arrays]


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    """A parameter group that was added with a rate of its own keeps its proportion to the others."""
    first_rate = optimizer.defaults["lr"]
    for group in optimizer.param_groups:
        proportion = group.setdefault("initial_lr", group["lr"]) / first_rate if first_rate else 1
        group["lr"] = learning_rate * proportion


def compile_step(method: Callable[..., dict[str, Tensor]]) -> Callable[..., dict[str, Tensor]]:
    return extra("compiling", "--compile").CompiledStep(method)


def export_part(part: Any) -> Any:
    """A module, an optimiser, a tensor, or a list or dict of those, as NumPy arrays."""
    if isinstance(part, Tensor):
        return part.numpy(force=True)
    if isinstance(part, list | tuple):
        return [export_part(member) for member in part]
    if isinstance(part, torch.optim.Optimizer):  # Its settings come from the flags, so only its moments are kept.
        return export_part(part.state_dict()["state"])
    members = part.state_dict() if isinstance(part, nn.Module) else part
    return {str(key): export_part(member) for key, member in members.items()}


@torch.no_grad()
def import_part(part: Any, saved: Any) -> None:
    if isinstance(part, Tensor):
        part.copy_(torch.tensor(saved).reshape(part.shape))
    elif isinstance(part, torch.optim.Optimizer):
        moments = {int(index): {key: torch.tensor(saved[index][key]) for key in saved[index]} for index in saved}
        part.load_state_dict(part.state_dict() | {"state": moments})
    elif isinstance(part, nn.Module):
        part.load_state_dict({key: torch.tensor(array) for key, array in saved.items()})
    elif isinstance(part, dict):
        import_part(list(part.values()), [saved[str(key)] for key in part])
    else:
        for member, state in zip(part, saved, strict=True):
            import_part(member, state)


def learner_parts(agent: Any) -> dict[str, Any]:
    """The attributes that `agent.LEARNER` lists, and any other module, parameter or optimiser."""
    for name in agent.LEARNER:
        require(hasattr(agent, name), f"Agent.LEARNER lists {name}, but the agent has no such attribute.")
    kinds = nn.Module | nn.Parameter | torch.optim.Optimizer
    found = [name for name, part in vars(agent).items() if isinstance(part, kinds)]
    return {name: getattr(agent, name) for name in [*agent.LEARNER, *found]}


def export_learner(agent: Any) -> dict[str, Any]:
    return export_part(learner_parts(agent))


def import_learner(agent: Any, saved: dict[str, Any]) -> None:
    import_part(learner_parts(agent), saved)
