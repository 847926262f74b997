"""What can be checked of the GPU path without a GPU. test_gpu.py has the rest."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from harness import PPO, for_scripts, named, spy, to_numpy
from numpy.testing import assert_array_equal


@pytest.mark.parametrize("script", [PPO, PPO.twin], ids=["torch", "jax"])
def test_arrays_come_through_a_transfer_unchanged(script, monkeypatch):
    generator = np.random.default_rng(0)
    frames = generator.integers(256, size=(3, 5, 3), dtype=np.uint8)
    arrays = [generator.random(7) < 0.5, np.float32([[1.5, -np.inf]]), frames[:, 1:], np.array([-3, 2**30]), frames]
    # To torch, "cpu:0" is another device than "cpu", so it takes the path that a GPU does.
    if script.jax:
        monkeypatch.setattr(script.module.jax, "default_backend", lambda: "gpu")
    moved = script.to_device(arrays) if script.jax else script.to_device(arrays, script.torch.device("cpu", 0))
    for found, array in zip(map(to_numpy, moved), arrays, strict=True):
        assert found.dtype == (np.int32 if script.jax and array.dtype == int else array.dtype)
        assert_array_equal(found, array)


@named("dqn_jax", "ppo_xla_jax", "ppo_atari_xla_jax")
@pytest.mark.slow
def test_jax_is_told_to_dispatch_directly_before_its_back_end_starts(script):
    # JAX reads the flag once, as the back end starts, so this needs a new process. It can end there.
    code = f"""
import os, jax
from plainrl import {script.name} as script

def start_back_end():
    os._exit(7 + jax.config.read("jax_cpu_enable_async_dispatch"))

jax._src.xla_bridge.register_backend_factory("cpu", start_back_end)
script.main({script.command(num_envs=1, num_minibatches=1) if script.xla else script.command()})
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 7


def move_fake_module(network, device):
    """As Module.to, which can't move fake weights."""
    import torch

    for module in network.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(weight.detach().to(device)))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))
    return network


def fill_gradients(agent):
    """Autograd's engine needs a driver. It would put each gradient on its weight's device."""
    for part in vars(agent).values():
        for weight in part.parameters() if hasattr(part, "parameters") else []:
            weight.grad = weight.detach().clone()


@for_scripts(lambda script: not (script.jax or script.tensor))  # test_ppo_tensor.py has its own.
def test_a_torch_update_stays_on_its_device_with_one_transfer_an_array_and_no_wait(script, monkeypatch):
    from torch._subclasses.fake_tensor import FakeTensorMode

    torch, updates = script.torch, spy(monkeypatch, script.Agent, "update")
    created = spy(monkeypatch, script.Agent, "__init__")
    script.run(total_timesteps=64, **script.known({"gradient_steps": 2, "renorm_warmup": 0}))
    ((_, args, spaces), _), ((_, *inputs), _) = created[0], updates[0]

    # Fake tensors raise where an operation mixes devices, or where the host reads a value and so waits for it.
    monkeypatch.setattr(script.module, "set_up_torch", lambda *_: torch.device("cuda", 0))
    monkeypatch.setattr(torch.nn.Module, "to", move_fake_module)
    monkeypatch.setattr(torch.Tensor, "backward", lambda _: fill_gradients(agent))
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # Its LSTM needs a driver.
    monkeypatch.setattr(torch.nn.LSTM, "flatten_parameters", lambda _: None)
    steps = []  # Adam's kernel has no fake form, so its inputs are looked at instead.
    monkeypatch.setattr(torch, "_fused_adam_", lambda *tensors, **_: steps.append([*itertools.chain(*tensors)]))
    with FakeTensorMode(allow_non_fake_inputs=True):
        agent = script.Agent(args, spaces)
        transfers, batches = spy(monkeypatch, torch.Tensor, "to"), spy(monkeypatch, script.module, "to_device")
        metrics = agent.update(*inputs)
    metrics = metrics[0] if isinstance(metrics, tuple) else metrics  # Some also give priorities or returns.
    metrics.pop("charts/multiplier", None)  # The host works that out.
    assert {tensor.device.type for tensor in itertools.chain(metrics.values(), *steps)} == {"cuda"}
    assert len(steps) >= 2
    # Outside a CUDA graph, torch warns of an optimiser that is ready for one.
    optimizers = [part for part in vars(agent).values() if isinstance(part, torch.optim.Optimizer)]
    assert not any(group.get("capturable") for optimizer in optimizers for group in optimizer.param_groups)
    crossings = [moved for (tensor, *_), moved in transfers if tensor.is_cpu != moved.is_cpu]
    assert len(batches) == script.transfers(args)
    assert len(crossings) == sum(
        len(getattr(array, "entries", [array])) for (arrays, _), _ in batches for array in arrays
    )
