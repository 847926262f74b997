"""Compiled updates give the same numbers as eager ones, and are not compiled again and again."""

import subprocess
import sys
from pathlib import Path

import pytest
from harness import (
    ALL_SCRIPTS,
    PPO,
    SCRIPTS,
    Script,
    child_environment,
    defining,
    for_scripts,
    heights,
    load_copy,
    named,
    repeatable_curves,
    spy,
)
from numpy.testing import assert_allclose

EDITS_THAT_BREAK_THE_GRAPH = {
    "weight decay": {"fused=True": "fused=True, weight_decay=5"},
    "another optimiser": {"torch.optim.Adam(": "torch.optim.SGD("},
    "a print": {"        loss.backward()": "        print(loss)\n        loss.backward()"},
    "a branch on a value": {"        loss.backward()": "        (loss if loss > 0 else -loss).backward()"},
}


def after_updates(script, monkeypatch, count, action):
    original, calls = script.Agent.update, []

    def update(*arguments):
        calls.append(None)
        if len(calls) == count + 1:
            action()
        return original(*arguments)

    monkeypatch.setattr(script.Agent, "update", update)
    return calls


@pytest.fixture
def graphs(script, monkeypatch):
    """What --compile traces, which is what a script's code can break. Inductor would add minutes."""
    torch, traced = script.torch, []

    def backend(graph, _inputs):
        traced.append(graph.code)

        def run(*inputs):
            # A CUDA graph may write only into tensors that stay where they are, as weights and moments do.
            moving = [tensor for tensor in inputs if isinstance(tensor, torch.Tensor) and not stays_in_place(tensor)]
            versions = [tensor._version for tensor in moving]
            outputs = graph(*inputs)
            assert "autograd.grad" not in graph.code or [tensor._version for tensor in moving] == versions
            return outputs

        return run

    def stays_in_place(tensor):
        return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")

    original = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, options=None, **rest: original(function, backend=backend, **rest)
    )
    torch.compiler.reset()
    yield traced
    torch.compiler.set_stance("default")


def assert_same_curves(found, expected):
    found, expected = (repeatable_curves(result["run_dir"]) for result in (found, expected))
    assert found.keys() == expected.keys()
    for tag in expected:
        assert_allclose(heights(found[tag]), heights(expected[tag]), rtol=1e-3, atol=1e-5, err_msg=tag)


@pytest.mark.filterwarnings("ignore::UserWarning")
@for_scripts(lambda script: not script.jax, ALL_SCRIPTS)
@pytest.mark.slow
def test_compile_changes_no_number_and_follows_the_schedule_without_recompiling(script, graphs, monkeypatch):
    flags = {"total_timesteps": 160, "num_envs": 8, **script.known({"num_steps": 4, "tau": 0.1})}
    eager = script.run(**flags)
    calls = after_updates(script, monkeypatch, 3, lambda: script.torch.compiler.set_stance("fail_on_recompile"))
    assert_same_curves(script.run(**flags, compile=True), eager)
    assert len(calls) > 3 and graphs
    if not (script.recurrent or script.tensor):  # Each graph is a whole step.
        assert all("autograd.grad" in code and "lerp_" in code for code in graphs)


@named("dqn")
@pytest.mark.slow
def test_a_run_goes_on_with_its_moments_when_compile_is_turned_on_and_off(script, graphs):
    def in_three_parts(folder, *compiled):
        for part, compiles in enumerate(compiled, 1):
            result = script.run(total_timesteps=64 * part, run_dir=folder, compile=compiles, learning_rate=0.02)
        return result

    assert_same_curves(in_three_parts("mixed", False, True, False), in_three_parts("eager", False, False, False))
    assert graphs


@named("pqn")  # Its first rates are 0.
@pytest.mark.parametrize("edits", EDITS_THAT_BREAK_THE_GRAPH.values(), ids=list(EDITS_THAT_BREAK_THE_GRAPH))
@pytest.mark.slow
def test_a_step_that_is_no_single_graph_still_learns_the_same(script, edits, graphs):
    copy = load_copy(script, "mine.py", edits)
    assert_same_curves(*(copy.train(copy.Args(**script.flags(compile=compiles))) for compiles in (True, False)))
    assert graphs


@pytest.mark.slow
def test_the_program_that_a_cpu_compiles_gives_the_eager_numbers(capfd):
    script = Script("dqn")
    script.torch.compiler.reset()
    flags = {"learning_rate": 0.02, "max_grad_norm": 0.1}
    assert_same_curves(script.run(**flags, compile=True), script.run(**flags))
    assert "fallback" not in capfd.readouterr().err


@pytest.mark.slow
def test_without_a_compiler_the_flag_is_refused_in_one_line_before_any_folder():
    words = [sys.executable, PPO.path, "--compile"]
    done = subprocess.run(words, env=child_environment(CXX="no-such-compiler"), capture_output=True, text=True)
    assert done.stderr == "error: --compile needs a C++ compiler. Install one, such as g++, or drop the flag.\n"
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(script, id=script.name, marks=[pytest.mark.smoke] * (script.xla or not script.atari))
        for script in SCRIPTS
        if script.jax and not script.pure  # Those call a program that was compiled ahead, which can't compile again.
    ],
)
@pytest.mark.slow
def test_jax_compiles_once_donates_its_state_and_transfers_once_a_batch(script, monkeypatch, caplog):
    jax, update, transfers = script.module.jax, script.Agent.update, []

    def guarded(*arguments):
        with jax.transfer_guard("disallow"), pytest.MonkeyPatch.context() as patch:  # It allows explicit ones.
            transfers.append(spy(patch, jax, "device_put"))
            return update(*arguments)

    monkeypatch.setattr(script.Agent, "update", guarded)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # So that `to_device` takes a GPU's path.
    created, held = spy(monkeypatch, script.Agent, "__init__"), []

    def start_watching():
        (agent, *_), _ = created[0]
        held.extend(jax.tree.leaves(agent.learner))
        caplog.clear()

    calls = after_updates(script, monkeypatch, 1, start_watching)
    with jax.log_compiles():
        # A checkpoint's fingerprint has a program of its own.
        script.run(save_model=False, **script.known({"target_network_frequency": 4}))
    assert len(calls) > 3
    assert len(transfers[-1]) == script.transfers(script.args())
    assert "Compiling" not in caplog.text
    assert held and all(array.is_deleted() for array in held)


@pytest.mark.smoke
@pytest.mark.parametrize("count", [1, 3])
@defining("scan_updates")
def test_atari_updates_are_in_no_loop_on_a_cpu(script, count):
    # Inside a loop, even one of a single step, XLA's convolution gradients take ten times as long.
    jax = script.module.jax
    if jax.default_backend() != "cpu":
        pytest.skip("a GPU keeps the loop")
    total = jax.jit(lambda numbers: script.scan_updates(lambda carry, number: (carry + number, None), 0, numbers)[0])
    assert total(script.jnp.arange(1, count + 1)) == count * (count + 1) // 2
    assert "while" not in total.lower(script.jnp.arange(count)).as_text()
