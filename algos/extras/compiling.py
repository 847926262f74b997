"""--compile: an update's step as one graph, from its loss through the backward pass to Adam."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import FailOnRecompileLimitHit, Unsupported, UserError
from torch._inductor import cpp_builder, decomposition, exc

from plainrl.plumbing.errors import refusal

# A small network's time goes between its kernels. A GPU replays them all at once, and a CPU calls them from C++.
OPTIONS: dict[str, Any] = {
    "cuda": {"triton.cudagraphs": True, "loop_ordering_after_fusion": False},  # In some versions that pass crashes.
    "cpu": {"cpp_wrapper": True},
}


@decomposition.register_decomposition([torch.ops.aten._foreach_norm.Scalar])
def separate_norms(tensors: list[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    """For clipping. The compiler can't fuse torch's joint form, and on a CPU it warns of that."""
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


@decomposition.register_decomposition([torch.ops.aten._foreach_mul.Tensor])
def separate_products(tensors: list[Tensor], factor: Tensor) -> list[Tensor]:
    """So that a gradient is clipped within the kernel of its weight's step."""
    return [tensor * factor for tensor in tensors]


def require_compiler() -> None:
    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler as error:
        fault = "--compile needs a C++ compiler. Install one, such as g++, or drop the flag."
        raise refusal(fault, "compile") from error


class CompiledStep:
    """A method of an agent, compiled with the steps of that agent's optimisers."""

    def __init__(self, method: Callable[..., dict[str, Tensor]]) -> None:
        self.agent: Any = getattr(method, "__self__", method)
        self.device_kind = self.agent.device.type
        options = OPTIONS[self.device_kind]
        # A traced backward pass is safe only in a whole graph. After a break, it may silently give no gradients.
        tracing_backward = torch._dynamo.config.patch(trace_autograd_ops=True)
        self.whole: Any = tracing_backward(torch.compile(method, fullgraph=True, options=options))
        self.in_pieces = torch.compile(method, options=options)

    def __call__(self, *inputs: Any) -> dict[str, Tensor]:
        for part in vars(self.agent).values():  # At each step, because an optimiser may be made or loaded later.
            if isinstance(part, torch.optim.Optimizer):
                prepare(part)
        if self.device_kind == "cpu":
            return self.run(inputs)
        torch.compiler.cudagraph_mark_step_begin()
        # The next replay of a CUDA graph writes over its outputs.
        return {tag: value.clone() for tag, value in self.run(inputs).items()}

    def run(self, inputs: tuple[Any, ...]) -> dict[str, Tensor]:
        if self.whole:
            try:
                return self.whole(*inputs)
            except (Unsupported, UserError, FailOnRecompileLimitHit):  # Tracing failed, so nothing has run.
                self.whole = None
        return self.in_pieces(*inputs)


class TracedAdam:
    """Adam's two methods, on its own moments. torch's are each made to end a graph."""

    def __init__(self, optimizer: Any) -> None:
        self.source = optimizer.state, len(optimizer.param_groups)
        self.members = [
            (group, weight, fixed_moments(weight, optimizer.state[weight]))
            for group in optimizer.param_groups
            for weight in group["params"]
        ]

    def serves(self, optimizer: Any) -> bool:
        state, group_count = self.source
        return state is optimizer.state and group_count == len(optimizer.param_groups)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for _, weight, _ in self.members:
            weight.grad = None if set_to_none or weight.grad is None else torch.zeros_like(weight)

    @torch.no_grad()
    def step(self) -> None:
        for group, weight, (count, mean, mean_square) in self.members:
            if weight.grad is None:
                continue
            mean_decay, square_decay = group["betas"]
            count += 1
            mean.lerp_(weight.grad, 1 - mean_decay)
            mean_square.lerp_(weight.grad**2, 1 - square_decay)
            deviation = (mean_square / (1 - square_decay**count)).sqrt()
            weight -= group["lr"] / (1 - mean_decay**count) * mean / (deviation + group["eps"])


def fixed_moments(weight: Tensor, state: dict[str, Tensor]) -> list[Tensor]:
    """Under torch's names, so that a run can go on with or without --compile."""
    state["step"] = state.get("step", torch.zeros(())).to(weight.device)
    moments = [state["step"], *(state.setdefault(name, torch.zeros_like(weight)) for name in ("exp_avg", "exp_avg_sq"))]
    for moment in moments:
        torch._dynamo.mark_static_address(moment)  # A CUDA graph may write only into tensors that stay in place.
    return moments


def is_plain_adam(optimizer: Any) -> bool:
    options = ("weight_decay", "amsgrad", "maximize")
    has_options = any(group.get(option) for group in optimizer.param_groups for option in options)
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return type(optimizer) is torch.optim.Adam and not (has_options or has_hooks)


def prepare(optimizer: Any) -> None:
    """Any optimiser but a plain Adam keeps its own step, which breaks the graph."""
    traced = vars(optimizer).get("traced")
    if not (traced and traced.serves(optimizer)) and is_plain_adam(optimizer):
        traced = optimizer.traced = TracedAdam(optimizer)
        optimizer.zero_grad = traced.zero_grad
        optimizer.step = traced.step
    for group in optimizer.param_groups:
        if "compiled_lr" not in group:
            weight = group["params"][0]
            group.setdefault("initial_lr", group["lr"])
            group["compiled_lr"] = torch.zeros((), device=weight.device)
            if not traced and "capturable" in group:
                # torch never traces a fused optimiser, and on a GPU only its foreach form survives a rate of 0.
                group |= {"fused": False, "foreach": weight.is_cuda, "capturable": weight.is_cuda}
        if not isinstance(group["lr"], Tensor):  # As one tensor, the rate follows a schedule with no new compiling.
            group["lr"] = group["compiled_lr"].fill_(group["lr"])
