"""What a command loads, caches and takes of the machine, by default."""

import os
import pstats
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from harness import PPO, Script, need_libraries, repeatable_curves

from plainrl.plumbing.cores import usable_cores
from plainrl.plumbing.pools import make_pool


def python(code, **variables):
    ours = {name: value for name, value in os.environ.items() if "_CACHE" not in name} | variables
    return subprocess.run([sys.executable, "-c", code], env=ours, capture_output=True, text=True, check=True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the cache's place is Linux's")
def test_compiled_programs_are_kept_and_a_damaged_or_unwritable_cache_does_no_harm():
    def run(name, cache):
        words = Script("dqn_jax").command(run_dir=name)
        code = f"from plainrl import dqn_jax; dqn_jax.main({words})"
        errors = python(code, XDG_CACHE_HOME=str(Path(cache).absolute())).stderr
        assert "cache" not in errors
        return repeatable_curves(name)

    first = run("first", "home")
    entries = sorted(Path("home/plainrl/jax").glob("*-cache"), key=lambda path: path.stat().st_size)
    assert len(entries) > 2
    entries[-1].write_bytes(entries[-1].read_bytes()[:100])  # As a kill would leave it.
    assert run("again", "home") == first
    assert set(Path("home/plainrl/jax").glob("*-cache")) == set(entries)
    Path("file").touch()  # Not even root can make a folder in this.
    assert run("unwritable", "file") == first


def test_a_run_loads_no_library_that_it_does_not_use():
    unused = {"plainrl.extras", "imageio", "envpool", "wandb", "jax"}
    code = f"import sys; from plainrl import ppo; ppo.main({PPO.command()}); print({unused} & set(sys.modules))"
    assert python(code).stdout.endswith("set()\n")


@pytest.mark.parametrize(
    ("name", "flags", "variables", "threads"),
    [
        ("dqn_jax", {}, {}, "1"),
        ("sac_jax", {"hidden_sizes": (256, 256)}, {}, str(min(2, usable_cores()))),
        ("ppo_pure_jax", {"num_envs": 64, "num_seeds": 4}, {}, "1"),
        ("ppo_pure_jax", {}, {}, "1"),
        ("ppo_pure_jax", {"num_envs": 64}, {}, "1"),  # 1,024 x 64^2 is a fifth slower with two.
        ("sac_jax", {}, {"PJRT_NPROC": "3"}, "3"),
        ("sac_jax", {"hidden_sizes": (1024, 1024)}, {}, None),
        ("ppo_pure_jax", {"num_envs": 4096}, {}, None),
        ("ppo_pure_jax", {"encoder": "cnn"}, {}, None),
    ],
)
def test_jax_gets_few_threads_for_small_networks_alone(name, flags, variables, threads, monkeypatch):
    script = Script(name)
    args = script.Args(**flags)
    monkeypatch.setattr(os, "environ", dict(variables))
    script.set_up_command(args)
    assert os.environ.get("PJRT_NPROC") == threads


@pytest.mark.parametrize(
    ("env_id", "count", "most"), [("CartPole-v1", 16, 1), ("CartPole-v1", 300, 2), ("Ant-v5", 2, 2)]
)
def test_envpool_gets_few_threads_for_light_envs(env_id, count, most):
    need_libraries("EGL", "OpenGL")
    assert make_pool(env_id, list(range(count)), {}).config["num_threads"] == min(most, usable_cores())


@pytest.mark.parametrize(
    ("name", "flags", "inputs", "threads"),
    [
        ("td3", {}, 17, 1),  # 128 x 128^2 is half of 2^22.
        ("td3", {"batch_size": 256, "hidden_sizes": (64, 256)}, 17, 4),
        ("td3", {"batch_size": 256, "hidden_sizes": (256,), "torch_threads": 3}, 17, 3),
        ("crossq", {}, 17, 2),  # Its critics are 256 wide.
        ("simba", {"critic_width": 512}, 17, 8),
        ("ppo", {}, 4, 1),
        ("ppo", {"hidden_sizes": (256,), "num_minibatches": 16}, 4, 2),  # Minibatches of 16 x 128 / 16.
        ("dqn", {}, 3 * 84 * 84, 8),
    ],
)
def test_torch_gets_more_threads_for_a_larger_update_up_to_its_cores(name, flags, inputs, threads, monkeypatch):
    script = Script(name)
    monkeypatch.setattr(script.module, "MOST_THREADS", 8)
    script.set_up_torch(script.Args(**flags), inputs)
    found = script.torch.get_num_threads()
    script.torch.set_num_threads(1)
    assert found == threads


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="Needs two cores on Linux.")
@pytest.mark.parametrize(
    ("command", "pool_threads", "gathered"), [(True, 1, True), (True, 2, False), (False, 1, False)]
)
def test_threads_that_take_turns_share_a_core_until_the_run_ends(command, pool_threads, gathered, monkeypatch):
    need_libraries("EGL", "OpenGL")
    script = Script("ppo_xla_jax")
    args = script.args(env_kwargs={"num_threads": pool_threads})
    monkeypatch.setattr(os, "environ", {})
    if command:
        script.set_up_command(args)
    cores = os.sched_getaffinity(0)

    def others():
        threads = {thread.id for thread in psutil.Process().threads()} - {os.getpid()}
        return {frozenset(os.sched_getaffinity(thread)) for thread in threads}

    with script.Envs(args, 2, "training") as envs:
        envs.episodes(script.Report(np.ones((1, 2), bool), np.ones((1, 2)), np.zeros((1, 2), bool), {}))
        assert [len(allowed) for allowed in others()] == [1 if gathered else len(cores)]
        assert os.sched_getaffinity(0) == cores
    assert others() == {frozenset(cores)}


@pytest.mark.slow
def test_a_copy_runs_under_cprofile_with_its_own_envs():
    extension = "def extend_envs(base):\n    class Mine(base):\n        def step(self, actions):\n"
    extension += "            return super().step(actions)\n\n    return Mine\n\n\n"
    upper, lower = PPO.path.read_text("utf-8").split("# ---- Plumbing for")
    Path("mine.py").write_text(f"{upper}{extension}# ---- Plumbing for{lower}", "utf-8")
    words = PPO.command(total_timesteps=64, num_envs=2, num_steps=16, eval_episodes=0)
    subprocess.run([sys.executable, "-m", "cProfile", "-o", "profile", "mine.py", *words], check=True)
    calls = {(line, name): row[0] for (_, line, name), row in pstats.Stats("profile").stats.items()}
    assert calls[upper.count("\n") + 3, "step"] == 64 / 2
