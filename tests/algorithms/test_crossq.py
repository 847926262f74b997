"""CrossQ: batch renormalisation and the joint pass, against values worked out by hand."""

import numpy as np
import pytest
import torch
from harness import Script, spy, to_numpy
from numpy.testing import assert_allclose
from scipy import stats

CROSSQ = Script("crossq")
# In each column the batch's mean is 3, and its deviation is 2 once the layer's epsilon is added.
SPREAD = (4 - 1e-3) ** 0.5
BATCH = np.array([[3 - SPREAD] * 3, [3 + SPREAD] * 3])


def layer():
    """Its running deviations are 4, 0.5 and 10. So only the first column's correction is not clipped."""
    norm = CROSSQ.BatchRenorm(3)
    norm.mean.copy_(torch.tensor([1.0, 0, 103]))
    norm.variance.copy_(torch.tensor([16, 0.25, 100]) - 1e-3)
    return norm


@pytest.mark.parametrize(
    ("statistics", "ratios", "shifts"),
    [
        ("batch", [1, 1, 1], [0, 0, 0]),
        ("corrected batch", [0.5, 3, 1 / 3], [0.5, 5, -5]),
        ("running", [0.5, 4, 0.2], [0.5, 6, -10]),
    ],
)
def test_renormalised_values(statistics, ratios, shifts):
    norm = layer()
    torch.nn.init.constant_(norm.weight, 2)
    torch.nn.init.constant_(norm.bias, 7)
    expected = 2 * (np.outer([-SPREAD / 2, SPREAD / 2], ratios) + shifts) + 7
    assert_allclose(to_numpy(norm(CROSSQ.array(BATCH), statistics)), expected, atol=1e-5)
    # A hundredth of the way to the batch's mean, and to its unbiased variance.
    share = 0 if statistics == "running" else 0.01
    assert_allclose(norm.mean, (1 - share) * np.array([1, 0, 103]) + share * 3, rtol=1e-6)
    assert_allclose(norm.variance[0], (1 - share) * 15.999 + share * 2 * SPREAD**2, rtol=1e-6)


def test_the_corrections_carry_no_gradient():
    # Moving the whole batch changes the outputs only through d. With a gradient through d, each slope would be 1/4.
    inputs = CROSSQ.array(BATCH).requires_grad_()
    layer()(inputs, "corrected batch").sum().backward()
    assert_allclose(inputs.grad, 0, atol=1e-6)


def test_each_network_is_corrected_after_its_own_warm_up_even_across_a_resume(monkeypatch):
    critic_passes = spy(monkeypatch, CROSSQ.Agent, "critic_loss")
    actor_passes = spy(monkeypatch, CROSSQ.Agent, "actor_loss")
    for total_timesteps in 64, 128:
        CROSSQ.run(renorm_warmup=5, total_timesteps=total_timesteps, run_dir="run")
    assert [arguments[-1] for arguments, _ in critic_passes] == ["batch"] * 5 + ["corrected batch"] * 19
    assert [arguments[-1] for arguments, _ in actor_passes] == ["batch"] * 5 + ["corrected batch"] * 3


def by_hand(network, inputs, in_batch):
    for index, (norm, linear) in enumerate(zip(network.norms, network.layers)):
        inputs = inputs.clip(min=0) if index else inputs
        mean, variance = (inputs.mean(0), inputs.var(0)) if in_batch else to_numpy((norm.mean, norm.variance))
        inputs = (inputs - mean) / np.sqrt(variance + 1e-3) * to_numpy(norm.weight) + to_numpy(norm.bias)
        inputs = inputs @ to_numpy(linear.weight).T + to_numpy(linear.bias)
    return inputs


def test_both_halves_share_one_batch_and_all_other_passes_use_the_running_statistics():
    agent = CROSSQ.trained(learning_rate=0.01, alpha=0.3, autotune=False, gamma=0.9, norm_reward=False)
    generator = np.random.default_rng(0)
    observations = generator.normal(0, 1, (8, 3))
    following = generator.normal(2, 1, (8, 3))  # Far from the first half, so that separate passes would show.
    actions, noise = generator.uniform(-1, 1, (2, 8, 1))
    rewards = np.arange(8.0)
    terminated = np.arange(8) < 2

    def policy(rows, in_batch):
        means, log_stds = np.split(by_hand(agent.actor.layers, rows, in_batch), 2, -1)
        deviations = np.exp(log_stds.clip(max=2))
        unsquashed = means + deviations * noise
        log_densities = stats.norm.logpdf(unsquashed, means, deviations) + 2 * np.log(np.cosh(unsquashed))
        return np.hstack([rows, np.tanh(unsquashed)]), log_densities[:, 0]

    def critics(pairs, in_batch):
        return np.array([by_hand(member, pairs, in_batch)[:, 0] for member in agent.critic.members])

    next_pairs, log_densities = policy(following, in_batch=False)
    values = critics(np.vstack([np.hstack([observations, actions]), next_pairs]), in_batch=True)
    errors = values[:, :8] - rewards - 0.9 * ~terminated * (values[:, 8:].min(0) - 0.3 * log_densities)
    batch = CROSSQ.Transitions(*map(CROSSQ.array, [observations, actions, rewards, following, terminated, None]))
    loss, _ = agent.critic_loss(batch, CROSSQ.array(noise), "batch")
    assert loss.item() == pytest.approx((errors**2).mean(-1).sum(), rel=1e-4)
    loss.backward()  # The last bias moves Q(s', a') too, but the target carries no gradient.
    slopes = [member.layers[-1].bias.grad.item() for member in agent.critic.members]
    assert_allclose(slopes, 2 * errors.mean(-1), rtol=1e-4)

    pairs, log_densities = policy(observations, in_batch=True)
    expected = (0.3 * log_densities - critics(pairs, in_batch=False).min(0)).mean()
    loss, _ = agent.actor_loss(batch.observations, CROSSQ.array(noise), "batch")
    assert loss.item() == pytest.approx(expected, rel=1e-4)


def test_with_scaled_rewards_the_noise_of_a_batch_is_smaller_than_a_reward():
    # A steady reward is scaled to about 1 - gamma. One row's value must move by less than that with its batch.
    agent = CROSSQ.Agent(CROSSQ.Args(cuda=False, torch_threads=1), CROSSQ.spaces(3, 1))
    batches = np.random.default_rng(0).normal(size=(20, 256, 4))
    batches[:, 0] = batches[0, 0]
    values = [to_numpy(agent.critic(rows[:, :3], rows[:, 3:], "batch"))[:, 0] for rows in CROSSQ.array(batches)]
    assert 0 < np.std(values, 0).max() < 0.01 / 3
