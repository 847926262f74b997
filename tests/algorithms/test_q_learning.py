"""What sets DQN, C51 and SARSA apart from each other."""

import numpy as np
import pytest
from harness import curves, for_scripts, heights, named, spy, to_numpy
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

sarsa_twins = for_scripts(lambda script: script.algorithm == "sarsa")
dqn_twins = for_scripts(lambda script: script.general and script.algorithm == "dqn")
dqn_and_sarsa = for_scripts(lambda script: script.general and script.algorithm in ("dqn", "sarsa"))


def at_fixed_epsilon(script, probe):
    speed = {"num_steps": 16, "trace_lambda": 0, "target_network_frequency": 64, "train_frequency": 16}
    flags = {
        "start_e": 0.5,
        "end_e": 0.5,
        "gamma": 0.9,
        "learning_rate": 0.01,
        "num_envs": 16,
        "total_timesteps": 12_000,
        "norm_obs": False,
        "norm_reward": False,
    }
    return script.trained(probe, **flags, **script.known(speed))


@dqn_and_sarsa
def test_sarsa_values_the_exploring_policy_and_dqn_the_greedy_one(script):
    # At epsilon 0.5 the paying action is taken three times in four.
    first = {"sarsa": 0.9 * 0.75, "dqn": 0.9}[script.algorithm]
    values = script.forward(at_fixed_epsilon(script, "Gamble"), "network", np.eye(3)[:2])
    assert_allclose(values, [[first, first], [0, 1]], atol=0.08)


@named("dqn", "sarsa")
def test_sarsa_takes_the_safe_path_and_dqn_the_short_one(script):
    # The ledge is worth 0.9 to a greedy walker, and 0.9 * (0.75 - 0.25 * 2) to one who explores.
    ledge, path = {"sarsa": (0.225, 1), "dqn": (0.9, 0)}[script.algorithm]
    agent, start = at_fixed_epsilon(script, "Cliff"), np.eye(5, dtype=np.float32)[:1]
    assert_allclose(script.forward(agent, "network", start), [[ledge, 0.9**3]], atol=0.1)
    assert agent.act(start) == [path]


@sarsa_twins
def test_the_target_uses_the_action_that_is_then_taken_across_batches_too(script, monkeypatch):
    updates = spy(monkeypatch, script.Agent, "update")
    script.run(start_e=1, end_e=1, num_steps=3, total_timesteps=600, env_kwargs={"max_episode_steps": 14})
    steps = script.Transitions(*map(np.concatenate, zip(*(rollout[:6] for (_, rollout, *_), _ in updates))))
    targeted = np.concatenate([next_actions for (_, _, next_actions, _), _ in updates])
    goes_on = ~(steps.terminated | steps.truncated)[:-1]
    assert len(targeted) == 150
    assert_array_equal(targeted[:-1][goes_on], steps.actions[1:][goes_on])


@sarsa_twins
def test_at_a_time_limit_the_targets_action_is_drawn_for_the_final_observation(script, monkeypatch):
    updates, acts = spy(monkeypatch, script.Agent, "update"), spy(monkeypatch, script.Agent, "act")
    script.run(start_e=1, end_e=1, total_timesteps=320, env_kwargs={"max_episode_steps": 4}, save_model=False)
    drawn_for = {observations.tobytes(): actions for (_, observations, _), actions in acts}
    for (_, rollout, next_actions, _), _ in updates:
        assert rollout.truncated[3].all()
        assert_array_equal(next_actions[3], drawn_for[rollout.next_observations[3].tobytes()])
    assert any((next_actions[3] != rollout.actions[4]).any() for (_, rollout, next_actions, _), _ in updates)


@dqn_twins
@pytest.mark.parametrize("double_q", [False, True])
def test_the_loss_takes_its_target_from_the_target_network(script, double_q, monkeypatch):
    samples = spy(monkeypatch, script.ReplayBuffer, "sample")
    flags = {"huber_delta": 1, "gamma": 0.99, "learning_rate": 0.05, "target_network_frequency": 1000}
    agent = script.trained(double_q=double_q, **flags)
    batch = script.Transitions(*(field[0] for field in samples[-1][1]))
    # Spread wide, so that the two networks prefer different actions somewhere.
    batch = batch._replace(next_observations=np.random.default_rng(0).standard_normal((32, 4), np.float32))
    untrained = script.Agent(agent.args, agent.spaces)
    target, online = (script.forward(owner, "network", batch.next_observations) for owner in (untrained, agent))
    assert (target.argmax(-1) != online.argmax(-1)).any()
    rows = np.arange(32)
    next_values = target[rows, online.argmax(-1)] if double_q else target.max(-1)
    errors = script.forward(agent, "network", batch.observations)[rows, batch.actions] - batch.rewards
    errors -= np.where(batch.terminated, 0, 0.99 * next_values)
    weights = (agent.learner["network"], agent.learner["target"]) if script.jax else ()
    loss, _ = agent.loss(*weights, script.Transitions(*map(script.array, batch)))
    assert to_numpy(loss) == pytest.approx(np.where(abs(errors) < 1, errors**2 / 2, abs(errors) - 0.5).mean(), rel=1e-4)


@dqn_twins
@pytest.mark.parametrize("tau", [1.0, 0.25])
def test_the_target_moves_by_tau(script, tau):
    from jax import tree

    agent = script.trained(tau=tau, target_network_frequency=1000)
    before = tree.map(np.copy, agent.state()["learner"])
    agent.sync_target()
    after = agent.state()["learner"]
    assert_equal(after["network"], before["network"])
    for new, old, online in zip(*map(tree.leaves, (after["target"], before["target"], before["network"]))):
        assert (old != online).any()
        assert_allclose(new, (1 - tau) * old + tau * online, atol=1e-7)


@named("c51", "c51_jax")
def test_adams_first_step_follows_its_epsilon(script):
    from jax import tree

    def first_step(epsilon):
        flags = {"learning_starts": 32, "train_frequency": 4, "total_timesteps": 36, "gradient_steps": 1}
        agent = script.trained(adam_epsilon=epsilon, learning_rate=1, anneal_lr=False, **flags)
        assert agent.updates == 1
        untrained = script.Agent(agent.args, agent.spaces)
        after, before = (tree.leaves(owner.state()["learner"]["network"]) for owner in (agent, untrained))
        return np.concatenate([(old - new).ravel() for old, new in zip(before, after)])

    # The step is g / (|g| + epsilon), so one epsilon's gives the gradient, and that gives another's.
    step = first_step(1.0)
    gradient = step / (1 - abs(step))
    assert abs(gradient).max() > 0.01
    assert_allclose(first_step(0.01), gradient / (abs(gradient) + 0.01), atol=1e-4)


@named("dqn", "c51", "sarsa")
def test_epsilon_follows_its_flags(script, monkeypatch):
    steps = spy(monkeypatch, script.Envs, "step")
    flags = {"start_e": 0.9, "end_e": 0.2, "exploration_fraction": 0.25, "learning_rate": 0, "total_timesteps": 4000}
    rare = script.known({"num_steps": 25, "log_frequency": 100, "train_frequency": 1000})
    logged = curves(script.run("Loop", **flags, **rare)["run_dir"])["charts/epsilon"]
    assert_allclose(heights(logged), [max(0.2, 0.9 - 0.7 * step / 1000) for step, _ in logged], atol=0.003)
    late_actions = np.array([actions for (_, actions), _ in steps[250:]])
    assert np.bincount(late_actions.flat).min() / late_actions.size == pytest.approx(0.1, abs=0.02)
