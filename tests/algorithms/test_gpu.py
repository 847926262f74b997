"""Tests that need an NVIDIA GPU. benchmark/speed/gpu.py runs them, and then times every script."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from harness import ALL_SCRIPTS, ROOT, SCRIPTS, child_environment, for_scripts, load_copy, named, repeatable_curves
from numpy.testing import assert_allclose
from test_compilation import EDITS_THAT_BREAK_THE_GRAPH, assert_same_curves
from test_learning import learned_value

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")]


def every_path(scripts):
    paths = [
        pytest.param(script, flags, id=script.name + "-compiled" * ("compile" in flags))
        for script in scripts
        for flags in ([{}] if script.jax else [{"cuda": True}, {"cuda": True, "compile": True}])
    ]
    return pytest.mark.parametrize(("script", "flags"), paths)


@pytest.fixture(autouse=True)
def on_the_gpu(script):
    """With the settings that users have, which allow TF32."""
    if script.jax:
        if script.module.jax.default_backend() != "gpu":
            pytest.skip("JAX sees no GPU: it needs the cuda extra, and pytest -m gpu. See docs/guides/gpu.md")
    else:
        if not script.torch.cuda.is_available():
            pytest.skip("torch sees no GPU: it needs a CUDA build, and a driver for it. See docs/guides/gpu.md")
        script.torch.compiler.reset()


@pytest.fixture
def full_precision(script, monkeypatch):
    """TF32 keeps three digits. That can flip one greedy action, after which two runs have nothing to compare."""
    if script.jax:
        with script.module.jax.default_matmul_precision("highest"):
            yield
    else:
        monkeypatch.setattr(script.torch.backends.cudnn, "allow_tf32", False)
        yield


@pytest.fixture
def shared_noise(script, monkeypatch):
    """ppo_tensor draws on its device, and a GPU's generator has another stream than a CPU's."""
    if script.tensor:
        torch = script.torch

        def on_the_host(draw):
            def drawing(shape, generator, device):
                twin = twins.setdefault(generator, torch.Generator().manual_seed(generator.initial_seed()))
                return draw(shape, generator=twin).to(device)

            return drawing

        twins = {}
        for name in "rand", "randperm":
            monkeypatch.setattr(torch, name, on_the_host(getattr(torch, name)))


def run_on_the_cpu(script, **flags):
    if not script.jax:
        return script.run(**flags, cuda=False)
    with script.module.jax.default_device("cpu"):
        return script.run(**flags)


@every_path(ALL_SCRIPTS)
@pytest.mark.usefixtures("full_precision", "shared_noise")
def test_the_gpu_gives_the_cpus_curves(script, flags):
    # A CUDA graph is replayed from the third update on. If it froze its batch or noise, the curves would part there.
    found = repeatable_curves(script.run(total_timesteps=256, **flags)["run_dir"])
    expected = repeatable_curves(run_on_the_cpu(script, total_timesteps=256)["run_dir"])
    assert found.keys() == expected.keys()
    for tag in found:
        assert_allclose(found[tag], expected[tag], rtol=5e-3, atol=1e-4, err_msg=tag)


@for_scripts(lambda script: not (script.jax and script.atari), ALL_SCRIPTS)
@pytest.mark.filterwarnings("error:.*capturable")
def test_equal_seeds_give_equal_runs_on_the_gpu(script):
    flags = script.known({"total_timesteps": 256, "cuda": True})
    first, second = (repeatable_curves(script.run(**flags)["run_dir"]) for _ in range(2))
    assert first == second


@named("dqn_atari_jax", "ppo_atari_xla_jax")
def test_jaxs_convolutions_repeat_too_with_the_flag_that_the_manual_gives(script):
    flag = "--xla_gpu_deterministic_ops=true"
    assert f"XLA_FLAGS={flag}" in (ROOT / "docs/guides/gpu.md").read_text("utf-8")
    variables = child_environment(XLA_FLAGS=flag, JAX_ENABLE_COMPILATION_CACHE="false")
    for folder in "first", "second":
        words = script.command(total_timesteps=256, run_dir=folder)
        subprocess.run([sys.executable, script.path, *words], env=variables, check=True)
    assert repeatable_curves("first") == repeatable_curves("second")


@every_path(SCRIPTS)
def test_the_gpu_learns_a_probes_true_value(script, flags):
    assert_allclose(learned_value(script, **flags), 10, atol=0.4)


@named("pqn")  # Its first rates are 0.
@pytest.mark.parametrize("edits", EDITS_THAT_BREAK_THE_GRAPH.values(), ids=list(EDITS_THAT_BREAK_THE_GRAPH))
def test_a_step_that_is_no_single_graph_learns_the_same_on_the_gpu(script, edits):
    copy = load_copy(script, "mine.py", edits)
    runs = [copy.train(copy.Args(**script.flags(cuda=True, compile=compiles))) for compiles in (True, False)]
    assert_same_curves(*runs)


@named("ppo", "dqn_atari", "sac", "ppo_tensor", "ppo_jax", "dqn_atari_jax", "sac_jax", "ppo_pure_jax")
def test_a_run_goes_on_from_a_gpu_to_a_cpu_and_back(script):
    # Each load checks that the agent gives the outputs that it was saved with.
    flags = {"run_dir": "run", "eval_episodes": 1, "eval_max_steps": 20}
    script.run(total_timesteps=128, **flags, **script.known({"cuda": True}))
    run_on_the_cpu(script, total_timesteps=256, **flags)
    result = script.run(total_timesteps=384, **flags, **script.known({"cuda": True, "compile": True}))
    assert result["global_step"] >= 384
    assert np.isfinite(result["eval_returns"]).all()
