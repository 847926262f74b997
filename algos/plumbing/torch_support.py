"""Devices, optimisers, compiling and saving, for torch."""

from __future__ import annotations

import functools
import importlib
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .protocols import Args
from .streams import derive_seeds


def set_up_torch(args: Args) -> torch.device:
    """Seed the first weights, and choose the device. All later noise comes from NumPy, as in the JAX twin."""
    torch.manual_seed(derive_seeds(args.seed, "weights")[0])
    if args.capture_video:  # Loading the compiler after MuJoCo has drawn a frame would crash, as each has its own LLVM.
        importlib.import_module("torch._dynamo")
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


class QuickAdam(torch.optim.Adam):
    """torch's own, less the wrappers that load its compiler. That takes as long as loading the rest of torch."""

    add_param_group = inspect.unwrap(torch.optim.Adam.add_param_group)
    state_dict = inspect.unwrap(torch.optim.Adam.state_dict)
    load_state_dict = inspect.unwrap(torch.optim.Adam.load_state_dict)
    plain_step = torch.no_grad()(inspect.unwrap(torch.optim.Adam.step))

    def step(self, closure: Any = None) -> Any:
        return super().step(closure) if torch.compiler.is_compiling() else self.plain_step(closure)


def make_adam(network: nn.Module, learning_rate: float, epsilon: float = 1e-8) -> torch.optim.Adam:
    weights = list(network.parameters())
    optimizer = QuickAdam(weights, learning_rate, eps=epsilon, fused=True, capturable=weights[0].is_cuda)
    set_learning_rate(optimizer, learning_rate)
    return optimizer


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    """A parameter group that was added with a rate of its own keeps its proportion to the others."""
    for group in optimizer.param_groups:
        if "proportion" not in group:
            group["proportion"] = float(group["lr"]) / optimizer.defaults["lr"] if optimizer.defaults["lr"] else 1.0
            # As a tensor, the rate can follow a schedule without a compiled step being compiled again.
            group["lr"] = torch.zeros((), device=group["params"][0].device)
        group["lr"].fill_(learning_rate * group["proportion"])


def optimized_weights(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def clear_gradients(optimizer: torch.optim.Optimizer) -> None:
    """As optimizer.zero_grad, whose profiling hooks take a twentieth of a small network's update."""
    for weight in optimized_weights(optimizer):
        weight.grad = None


def clip_gradients(optimizer: torch.optim.Optimizer, max_norm: float) -> None:
    """As nn.utils.clip_grad_norm_, in a third of the time for a small network."""
    pairs = [(weight, weight.grad) for weight in optimized_weights(optimizer) if weight.grad is not None]
    norm = torch.linalg.vector_norm(torch.cat([gradient.flatten() for _, gradient in pairs]))
    factor = max_norm / norm.clip(min=max_norm)
    for weight, gradient in pairs:
        if torch.compiler.is_compiling():  # A graph that writes into its inputs may be denied CUDA graphs.
            weight.grad = gradient * factor
        else:
            gradient.mul_(factor)


def minimize(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    clear_gradients(optimizer)
    loss.backward()
    optimizer.step()


def compile_step(function: Callable[..., dict[str, Tensor]]) -> Callable[..., dict[str, Tensor]]:
    """Compile a method of an agent, with the steps of that agent's optimisers."""
    compiled = torch.compile(function, mode="reduce-overhead")
    agent = getattr(function, "__self__", function)

    @functools.cache  # At the first step, because an optimiser may be made after the step is.
    def unfuse_optimizers() -> None:
        """torch never traces a fused optimiser. The compiler fuses a plain one by itself."""
        for part in vars(agent).values():
            for group in part.param_groups if isinstance(part, torch.optim.Optimizer) else ():
                if group.get("fused"):
                    group["fused"] = False

    def step(*inputs: Any) -> dict[str, Tensor]:
        unfuse_optimizers()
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
