"""Known answers for DQN, C51 and SARSA."""

import numpy as np
import pytest
from harness import defining
from numpy.testing import assert_allclose


@defining("linear_schedule")
def test_epsilon_falls_to_its_floor_and_stays(script):
    assert [script.linear_schedule(1, 0.1, 100, step) for step in (0, 50, 100, 900)] == pytest.approx(
        [1, 0.55, 0.1, 0.1]
    )
    assert script.linear_schedule(1, 0.1, 0, 0) == 0.1


@defining("chosen")
def test_chosen(script):
    assert_allclose(script.maths("chosen", [[1.0, 2, 3], [4, 5, 6]], [2, 0]), [3, 4])


@defining("q_learning_target")
def test_q_learning_target(script):
    rewards, terminated, values = [1.0, 2], [False, True], [[10.0, 20], [30, 40]]
    assert_allclose(script.maths("q_learning_target", rewards, terminated, values, values, 0.9), [19, 2])
    assert_allclose(script.maths("q_learning_target", rewards, terminated, values, [[5.0, 0], [5, 0]], 0.9), [10, 2])


@defining("huber_loss")
def test_huber_loss(script):
    assert_allclose(script.maths("huber_loss", [-3, -1, 0, 0.5, 2], 1), [2.5, 0.5, 0, 0.125, 1.5])
    assert_allclose(script.maths("huber_loss", [-30.0, 4], 10), [250, 8])


@defining("dueling_values")
def test_dueling_values(script):
    assert_allclose(script.maths("dueling_values", [[10.0, 1, 2, 6], [0, 5, 5, 5]]), [[8, 9, 13], [0, 0, 0]])


@defining("categorical_target")
@pytest.mark.parametrize(
    ("reward", "masses"), [(3, {13: 1}), (1000, {20: 1}), (-10, {0: 1}), (2.25, {12: 0.75, 13: 0.25})]
)
def test_a_terminal_reward_lands_on_its_atoms(script, reward, masses):
    logits = np.random.default_rng(0).normal(size=(1, 2, 21))
    found = script.maths("categorical_target", [float(reward)], [True], logits, 0.9, -10.0, 10.0)
    assert_allclose(found, [[masses.get(atom, 0) for atom in range(21)]], atol=1e-6)


@defining("categorical_target")
def test_the_target_is_the_greedy_actions_distribution_moved(script):
    # On atoms 0, 2 and 4 the means are 1.2 and 2.6. The second action's atoms move to 1, 2 and 3.
    logits = np.log([[[0.6, 0.2, 0.2], [0.1, 0.5, 0.4]]])
    assert_allclose(script.maths("expected_values", logits, 0.0, 4.0), [[1.2, 2.6]], rtol=1e-6)
    assert_allclose(script.maths("chosen_logits", logits, [1]), logits[:, 1], rtol=1e-6)
    found = script.maths("categorical_target", [1.0], [False], logits, 0.5, 0.0, 4.0)
    assert_allclose(found, [[0.05, 0.05 + 0.5 + 0.2, 0.2]], rtol=1e-6)


@defining("project_distribution")
@pytest.mark.parametrize(("count", "v_min", "v_max"), [(2, 0.0, 1.0), (51, -10.0, 10.0), (101, -0.3, 7.1)])
def test_projection_keeps_the_mass_and_the_clipped_mean(script, count, v_min, v_max):
    generator, atoms = np.random.default_rng(count), np.linspace(v_min, v_max, count)
    probabilities = generator.dirichlet(np.ones(count), 60)
    returns = np.vstack(
        [
            generator.uniform(v_min, v_max, (20, count)),
            generator.choice(atoms, (20, count)),
            generator.normal(0, 30, (20, count)),
        ]
    )
    found = script.maths("project_distribution", probabilities, returns, v_min, v_max)
    clipped = returns.clip(v_min, v_max)
    assert found.min() >= 0
    assert_allclose(found.sum(-1), 1, atol=1e-6)
    assert_allclose(found @ atoms, (probabilities * clipped).sum(-1), atol=1e-5)
    nearness = (1 - abs(clipped[:, :, None] - atoms) / (atoms[1] - atoms[0])).clip(0, 1)  # The paper's equation 7.
    assert_allclose(found, np.einsum("bj,bji->bi", probabilities, nearness), atol=1e-5)

    if not script.jax:  # On a GPU, torch takes another path to the same numbers.
        elsewhere = type("Elsewhere", (script.torch.Tensor,), {"is_cpu": False, "scatter_add": None})
        inputs = (script.array(array).as_subclass(elsewhere) for array in (probabilities, returns))
        assert_allclose(script.maths("project_distribution", *inputs, v_min, v_max), found, atol=1e-6)


@defining("cross_entropy")
def test_cross_entropy_is_exact_for_tiny_probabilities(script):
    found = script.maths("cross_entropy", [[0.25, 0.75], [0.5, 0.5]], [[0, np.log(4)], [0, -200]])
    assert_allclose(found, [-0.25 * np.log(0.2) - 0.75 * np.log(0.8), 100], rtol=1e-6)


@defining("lambda_returns")
@pytest.mark.parametrize(
    ("trace_lambda", "expected"),
    [
        (0.0, [[10, 10, 10], [20, 2, 20], [30, 30, 30]]),
        (0.5, [[1 + 0.45 * 34.5, 1 + 0.45 * 12, 1 + 0.45 * 30], [2 + 0.45 * 50, 2, 20], [30, 30, 30]]),
        (1.0, [[1 + 0.9 * 29, 1 + 0.9 * 2, 19], [29, 2, 20], [30, 30, 30]]),
    ],
)
def test_lambda_returns(script, trace_lambda, expected):
    # Three envs differ only in the middle step: it goes on, terminates, or is truncated.
    rewards = np.repeat([[1.0], [2], [3]], 3, 1)
    terminated, truncated = np.zeros((2, 3, 3), bool)
    terminated[1, 1] = truncated[1, 2] = True
    found = script.maths("lambda_returns", rewards, 10 * rewards, terminated, truncated, 0.9, trace_lambda)
    assert_allclose(found, expected, rtol=1e-6)
