"""What sampled Q networks allow: REDQ's subset minimum, OAC's optimism and SUNRISE's weights."""

import math
from collections import Counter
from itertools import combinations

import pytest
import torch
from test_off_policy import learning, trainer_of
from test_off_policy_oracle import SHARED, Mortal, differentiable, roughen

from rllib_ugtc.core.algorithms.losses import backup_weights


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def ready(method, **settings):
    """A trainer whose replay holds its warm-up, and which has not learned yet."""
    with learning(1, method, Mortal, **SHARED | settings) as algorithm:
        return trainer_of(algorithm), algorithm.settings.rates(0)


def regressions(monkeypatch, trainer, rates, updates):
    """Run updates, and give what the Q chain was handed: inputs, targets and their weights."""
    calls, advance = [], trainer.q_updater.advance

    def recorded(inputs, returns, errors, lr, generator, emphasis=None):
        calls.append((inputs, returns, emphasis))
        return advance(inputs, returns, errors, lr, generator, emphasis)

    monkeypatch.setattr(trainer.q_updater, "advance", recorded)
    trainer._round(range(updates), rates, {}, seeded(), seeded(1))
    return calls[0]


@pytest.mark.parametrize("size", [1, 2, 4, None])
def test_redq_aims_at_the_lowest_of_a_fresh_random_subset(monkeypatch, size):
    trainer, rates = ready("lt-td3", num_q_networks=4, q_subset=size, minibatch_size=8)
    trainer.target_q.weights[-1].zero_()
    trainer.target_q.biases[-1].copy_(torch.tensor([3.0, 1.0, 4.0, 2.0]).view(4, 1, 1))
    batches, _, _ = trainer.draw(300, seeded())
    _, targets, _ = regressions(monkeypatch, trainer, rates, 300)
    assert (targets == targets[0]).all()
    rewards, discounts = batches[:, -2], batches[:, -1]
    ahead = (targets[0].view(300, 8) - rewards).sum(1) / discounts.sum(1)
    torch.testing.assert_close(ahead, ahead.round())
    found = Counter(ahead.round().tolist())
    minima = [min(subset) for subset in combinations((1, 2, 3, 4), size or 4)]
    assert set(found) == set(minima)
    for value, count in found.items():
        assert count / 300 == pytest.approx(minima.count(value) / len(minima), abs=0.08)


@pytest.mark.parametrize("method", ["lt-sac", "lt-td3"])
def test_oac_shifts_exploration_up_the_upper_bound_by_its_kl_budget(method):
    settings = {"num_q_networks": 3, "fcnet_activation": "tanh"}
    trainer, _ = ready(method, optimism=2.0, optimism_kl=0.3, **settings)
    plain, _ = ready(method, optimism=0.0, **settings)
    for each in (trainer, plain):
        roughen(each)
    model, observations = trainer.model, torch.randn(50, 3, generator=seeded())
    noise = 0.3 * torch.randn(2, 50, generator=seeded(1))
    _, q = differentiable(model.q)
    outputs = model.policy(observations.T)[0]

    def actions(noise):
        if method == "lt-sac":
            return (outputs[:2] + outputs[2:].exp() * noise).tanh()
        return (outputs.tanh() + 0.1 * noise).clamp(-1, 1)

    def shift(optimism):
        """A move of the noise by d costs a KL divergence of |d|^2 / 2."""
        origin = torch.zeros(2, 50, requires_grad=True)
        values = q(torch.cat([observations.T, actions(origin)]))[:, 0]
        (values.mean(0) + optimism * values.std(0)).sum().backward()
        return math.sqrt(2 * 0.3) * origin.grad / origin.grad.norm(dim=0)

    explored = model.act(observations, noise).T
    torch.testing.assert_close(explored, actions(noise + shift(2.0)), atol=1e-4, rtol=0)
    assert (explored - actions(noise + shift(0.0))).abs().max() > 0.01
    torch.testing.assert_close(plain.model.act(observations, noise).T, actions(noise))
    assert torch.equal(model.act(observations), plain.model.act(observations))


def test_oac_explores_plainly_where_q_is_flat():
    trainer, _ = ready("lt-sac", optimism=2.0)
    plain, _ = ready("lt-sac")
    trainer.model.q.weights[-1].zero_()
    observations, noise = torch.ones(5, 3), torch.randn(2, 5, generator=seeded())
    assert torch.equal(*(each.model.act(observations, noise) for each in (trainer, plain)))


def test_sunrises_weights_fall_from_one_to_a_half_as_targets_disagree():
    values = torch.tensor([[1.0, 1.0, 1.0], [1.0, 1.2, 900.0], [1.0, 1.4, -900.0]])
    expected = [1, 0.5 + 1 / (1 + math.exp(10 * 0.2)), 0.5]
    assert backup_weights(values, 10.0).tolist() == pytest.approx(expected, 1e-5)


def test_sunrise_weighs_each_backup_by_the_spread_at_its_next_state(monkeypatch):
    trainer, rates = ready("lt-td3", num_q_networks=3, backup_sharpness=3.0, target_noise=0.0)
    roughen(trainer)
    batches, _, _ = trainer.draw(4, seeded())
    reached = torch.cat(list(batches[:, 5:8]), 1)
    ahead = trainer.target_q.predict(
        torch.cat([reached, trainer.target_actor.predict(reached)[0].tanh()])
    )[:, 0]
    inputs, _, emphasis = regressions(monkeypatch, trainer, rates, 4)
    assert torch.equal(inputs.T, torch.cat(list(batches[:, :5]), 1))
    torch.testing.assert_close(emphasis, torch.sigmoid(-3 * ahead.std(0)) + 0.5)
    assert emphasis.std() > 0.02


@pytest.mark.parametrize(("doubted", "settles_at"), [(0.5, 1 / 3), (1.0, 0.0)])
def test_a_backup_that_is_weighted_down_pulls_the_chain_less(doubted, settles_at):
    trainer, _ = ready("lt-td3", minibatch_size=32, inner_steps=5, noise_gain=0.0)
    chain, inputs = trainer.q_updater, torch.zeros(32, 5)
    returns = torch.tensor([1.0, -1.0]).repeat(2, 16)
    emphasis = torch.tensor([1.0, doubted]).repeat(16)
    for seed in range(60):
        chain.advance(inputs, returns, returns, 0.01, seeded(seed), emphasis)
    assert chain.network.predict(inputs[:1].T).flatten().tolist() == pytest.approx(
        [settles_at] * 2, abs=0.05
    )
