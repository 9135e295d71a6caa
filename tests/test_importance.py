"""The importance weight against SciPy and plain loops, and its stability."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import logsumexp
from scipy.stats import gmean, norm

from rllib_ugtc.core.acceleration.data_parallel import ALONE
from rllib_ugtc.core.networks.flat import flatten
from rllib_ugtc.core.networks.mlp import StackedMLP
from rllib_ugtc.core.sgmcmc import importance
from rllib_ugtc.core.sgmcmc.chain import Chain
from rllib_ugtc.settings.resolve import resolve

ESTIMATORS = ["monte_carlo", "kernel"]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def chain_of(estimator, **settings):
    spec = resolve({"method": "lt-ppo"}, preset=False).chain
    fixed = {"inner_steps": 2, "minibatch_size": None, "pseudo_population": 10_000}
    spec = replace(spec, importance_weight=estimator, **fixed | settings)
    network = StackedMLP(2, (2, 8, 1), "tanh", 1.0, torch.Generator().manual_seed(0))
    return Chain(network.requires_grad_(False), flatten(network.parameters()), spec, ALONE)


def advance(chain, inputs, returns, lr=0.01, seed=0):
    errors = returns - chain.network.predict(inputs.T)[:, 0]
    generator = torch.Generator().manual_seed(seed)
    return chain.advance(inputs, returns, errors, lr, generator)["chain_weight"]


def batch(size, seed):
    inputs = normal(size, 2, seed=seed)
    return inputs, inputs[:, 0].sin() + 0.3 * normal(2, size, seed=seed + 1000)


def test_the_likelihood_is_scipys():
    errors, variance = normal(3, 2, 50), torch.tensor([0.5, 2.0])
    expected = norm.logpdf(errors, scale=variance.sqrt()[:, None]).mean(-1)
    np.testing.assert_allclose(importance.log_likelihood(errors, variance), expected, rtol=1e-5)


def test_the_monte_carlo_weight_is_the_nth_root_of_the_papers_ratio():
    errors = normal(4, 1, 6)
    likelihoods = norm.pdf(errors[:, 0]).prod(1)
    fits = importance.log_likelihood(errors, torch.ones(1))
    weight = importance.importance_weight(fits[-1], importance.monte_carlo_evidence(fits, 6))
    assert weight.item() == pytest.approx((likelihoods[-1] / likelihoods.mean()) ** (1 / 6), 1e-5)


def test_the_monte_carlo_evidence_survives_a_batch_whose_likelihood_underflows():
    errors = 3 * normal(4, 1, 4096)
    assert not norm.pdf(errors[:, 0]).prod(1).any()
    fits = importance.log_likelihood(errors, torch.ones(1))
    expected = logsumexp(norm.logpdf(errors[:, 0]).sum(1), b=1 / 4) / 4096
    assert importance.monte_carlo_evidence(fits, 4096).item() == pytest.approx(expected, 1e-5)


def test_the_kernel_evidence_is_a_nadaraya_watson_density():
    (inputs, returns), (known_inputs, known_returns) = batch(7, 0), batch(40, 1)
    shrink = 40 ** (-1 / 7)  # Scott's rule in the three dimensions of (x, R)
    reach, expected = known_inputs.numpy().std(0) * shrink, []
    for own, known in zip(returns.numpy(), known_returns.numpy(), strict=True):
        densities = []
        for x, r in zip(inputs.numpy(), own, strict=True):
            nearness = norm.pdf(x, known_inputs, reach).prod(1)
            densities.append(np.average(norm.pdf(r, known, known.std() * shrink), weights=nearness))
        expected.append(np.log(gmean(densities)))
    found = importance.kernel_evidence(inputs, returns, known_inputs, known_returns)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize("size", [1, 32, 4096])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_weights_stay_moderate_at_any_batch_size(estimator, size):
    chain = chain_of(estimator)
    weights = torch.stack([advance(chain, *batch(size, seed), seed=seed) for seed in range(25)])
    assert chain.flat.values.isfinite().all() and weights.isfinite().all()
    assert (weights != 1).any()
    if size > 1:
        assert 0.4 < weights[10:].min() <= weights[10:].max() < 2.5


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_weights_stay_bounded_when_returns_are_constant_and_then_leap(estimator):
    chain, inputs = chain_of(estimator), torch.zeros(64, 2)
    for level in (0.0, 0.0, 1e4, 0.0):
        weights = advance(chain, inputs, torch.full((2, 64), level))
        assert ((weights >= 1 / importance.LIMIT) & (weights <= importance.LIMIT)).all()
    assert chain.flat.values.isfinite().all()


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_critic_that_has_gone_astray_gets_a_lower_weight_and_its_neighbour_does_not(estimator):
    chain = chain_of(estimator, noise_scale=0.3)
    for seed in range(40):
        advance(chain, *batch(256, seed), seed=seed)
    chain.network.biases[-1][0] += 0.5
    astray, sound = advance(chain, *batch(256, 99))
    assert astray < 0.5 and sound > 0.8


def test_weighing_against_auxiliary_critics_leaves_the_current_one_in_place():
    chain = chain_of("monte_carlo", preconditioned=False, sampler="sgld")
    advance(chain, *batch(64, 0), lr=1e-3)
    before = chain.flat.values.clone()
    assert not torch.equal(chain.auxiliary[0], before)
    advance(chain, *batch(64, 1), lr=0.0)
    assert torch.equal(chain.flat.values, before)


def test_the_weight_scales_the_papers_drift():
    settings = {"preconditioned": False, "sampler": "sgld", "inner_steps": 1, "noise_gain": 0.0}
    moves = {}
    for estimator in ("none", "kernel"):
        chain = chain_of(estimator, **settings)
        advance(chain, *batch(64, 0), lr=0.0)
        before = chain.flat.values.clone()
        weights = advance(chain, *batch(64, 1), lr=1e-3)
        moves[estimator] = chain.flat.values - before
    assert (weights - 1).abs().min() > 0.05
    torch.testing.assert_close(moves["kernel"], weights[chain.owner] * moves["none"])
