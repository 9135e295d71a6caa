"""The samplers against a conjugate Gaussian posterior, and against `posteriors`."""

import warnings
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import scipy.linalg
import torch

from rllib_ugtc.core.acceleration.data_parallel import ALONE
from rllib_ugtc.core.networks.flat import Flat, flatten
from rllib_ugtc.core.networks.mlp import StackedMLP
from rllib_ugtc.core.sgmcmc.chain import Chain
from rllib_ugtc.core.sgmcmc.samplers import Sampler
from rllib_ugtc.settings.resolve import resolve

with warnings.catch_warnings(action="ignore"):
    from posteriors.sgmcmc import sghmc, sgld

DEFAULTS = resolve({"method": "lt-ppo"}, preset=False)

# A linear critic: two slopes and a bias, on inputs that are correlated and off centre.
TRUTH = torch.tensor([0.10, -0.06, 0.08])
MIXING, CENTRE = torch.tensor([[1.0, 0.5], [0.0, 1.2]]), torch.tensor([0.3, -0.2])
NOISE, PRIOR_STD, CHAINS = 0.8, 0.012, 128


class Recovery(NamedTuple):
    miss: float  # of the mean, in posterior standard deviations
    ratios: np.ndarray  # of sampled to true variance, along the axes where they differ most
    variance: float  # summed over the parameters

    @property
    def good(self):
        return self.miss < 0.25 and 0.8 < self.ratios.min() <= self.ratios.max() < 1.25


def posterior(population, prior_std):
    moments = torch.block_diag(MIXING.T @ MIXING, torch.zeros(1, 1))
    centre = torch.cat([CENTRE, torch.ones(1)])
    information = (moments + centre.outer(centre)).double() * population / NOISE**2
    covariance = (information + torch.eye(3) / prior_std**2).inverse()
    return (covariance @ information @ TRUTH.double()).numpy(), covariance.numpy()


@cache
def recover(lr, batch, batches, start=0.0, **settings):
    """Run many chains as one stack, on fresh batches, and judge the later half of their samples."""
    spec = replace(DEFAULTS.chain, **{"prior_std": PRIOR_STD} | settings)
    generator = torch.Generator().manual_seed(0)
    network = StackedMLP(CHAINS, (2, 1), "tanh").requires_grad_(False)
    chain = Chain(network, flatten(network.parameters()), spec, ALONE)
    ((slopes, bias),) = network.layers
    chain.flat.values.fill_(start)
    samples = []
    for _ in range(batches):
        inputs = torch.randn(batch, 2, generator=generator) @ MIXING + CENTRE
        # Each chain reads the same noise at another offset: far cheaper than drawing its own.
        noise = torch.randn(batch + CHAINS - 1, generator=generator).unfold(0, batch, 1)
        returns = inputs @ TRUTH[:2] + TRUTH[2] + NOISE * noise
        errors = returns - torch.addmm(bias[:, 0], slopes[:, 0], inputs.T)
        chain.advance(inputs, returns, errors, lr, generator)
        samples.append(torch.cat([slopes[:, 0], bias[:, 0]], 1))
    kept = torch.cat(samples[batches // 2 :]).double().numpy()
    mean, covariance = posterior(spec.pseudo_population, spec.prior_std)
    gap, found = kept.mean(0) - mean, np.cov(kept.T)
    miss = np.sqrt(gap @ np.linalg.solve(covariance, gap))
    return Recovery(miss, scipy.linalg.eigvalsh(found, covariance), np.trace(found))


def by_default(**settings):
    return recover(DEFAULTS.critic_lr, DEFAULTS.rollout_steps, 200, **settings)


def as_written(**settings):
    """The paper's step leaves the batches' noise in, so it must be small for this population."""
    fixed = {"pseudo_population": 10_000, "inner_steps": 2, "minibatch_size": None, "friction": 0.1}
    return recover(4e-6, 2048, 400, preconditioned=False, noise_scale=NOISE, **fixed | settings)


def test_the_prior_and_the_correlations_both_matter_here():
    mean, covariance = posterior(DEFAULTS.pseudo_population, PRIOR_STD)
    deviations = np.sqrt(covariance.diagonal())
    assert np.abs((mean - TRUTH.numpy()) / deviations).max() > 2
    assert abs(covariance[0, 1]) / deviations[:2].prod() > 0.15


def test_the_default_sampler_with_its_default_steps_recovers_the_posterior():
    assert by_default().good, by_default()


def test_the_default_sampler_recovers_it_from_a_hundred_deviations_away():
    found = by_default(start=1.0, prior_std=DEFAULTS.prior_std)
    assert found.good, found


@pytest.mark.parametrize("rule", [by_default, as_written])
@pytest.mark.parametrize("sampler", ["sgld", "sghmc"])
def test_each_sampler_recovers_the_posterior(rule, sampler):
    found = rule() if (rule, sampler) == (by_default, DEFAULTS.sampler) else rule(sampler=sampler)
    assert found.good, found


def test_the_default_rule_holds_on_whole_batches():
    found = recover(DEFAULTS.critic_lr, 1024, 400, minibatch_size=None)
    assert found.good, found


@pytest.mark.parametrize(
    ("rule", "gain"),
    [(by_default, 0), (by_default, 0.7), (by_default, 1.4), (as_written, 0), (as_written, 1.4)],
)
def test_the_same_check_fails_without_the_right_noise(rule, gain):
    found = rule(noise_gain=gain)
    assert not found.good
    assert found.ratios.mean() == pytest.approx(gain**2, abs=0.3)


def test_the_variance_falls_as_one_over_the_pseudo_population():
    small, large = (by_default(pseudo_population=n, prior_std=1.0) for n in (2_500, 10_000))
    assert small.good and large.good, (small, large)
    assert small.variance / large.variance == pytest.approx(4, rel=0.1)


class Problem:
    """A nonlinear regression, with our sampler on it and the log posterior as the paper has it."""

    epsilon, size, population, sigma, prior_std, friction = 0.01, 16, 50, 0.7, 0.6, 0.3

    def __init__(self, sampler, weight=1.0):
        generator = torch.Generator().manual_seed(0)
        self.inputs, self.returns, self.start = (
            torch.randn(shape, generator=generator, dtype=torch.float64)
            for shape in ((self.size, 4), (self.size,), (4,))
        )
        spec = replace(
            DEFAULTS.chain,
            sampler=sampler,
            preconditioned=False,
            friction=self.friction,
            pseudo_population=self.population,
            prior_std=self.prior_std,
            noise_gain=1.0,
        )
        self.weight, self.temperature = weight, self.size / self.population
        self.sampler = Sampler(Flat(self.start.clone(), torch.zeros_like(self.start)), spec)
        variance, weight = self.start.new_tensor([self.sigma**2, weight])
        self.sampler.begin(self.epsilon, variance, weight, size=self.size, count=1, seen=self.size)

    def errors(self, parameters):
        return self.returns - (self.inputs @ parameters).tanh()

    def log_posterior(self, parameters, _):
        likelihood = -0.5 * (self.errors(parameters) / self.sigma).square().sum()
        prior = -0.5 * (parameters / self.prior_std).square().sum()
        return self.weight * (likelihood + self.temperature * prior), torch.zeros(())

    def step(self, seed):
        """Leaves torch's global stream where `posteriors` will draw the same noise."""
        values, gradient = self.sampler.flat
        gradient.copy_(torch.func.grad(lambda p: self.errors(p).square().mean() / 2)(values))
        torch.manual_seed(seed)
        self.sampler.step(torch.randn_like(values))
        torch.manual_seed(seed)
        return values.clone()


@pytest.mark.parametrize("weight", [1.0, 0.6])
def test_the_papers_sgld_step_equals_that_of_posteriors(weight):
    problem = Problem("sgld", weight)
    peer = sgld.build(problem.log_posterior, problem.epsilon / 2, temperature=problem.temperature)
    state = peer.init(problem.start)
    for seed in range(10):
        ours = problem.step(seed)
        state, _ = peer.update(state, None)
        torch.testing.assert_close(ours, state.params)
    assert (ours - problem.start).norm() > 0.1


def test_the_papers_sghmc_step_equals_that_of_posteriors_with_the_momentum_moved_first():
    problem = Problem("sghmc")
    lr = (problem.friction * problem.epsilon / 2) ** 0.5
    peer = sghmc.build(
        problem.log_posterior, lr, alpha=problem.friction / lr, temperature=problem.temperature
    )
    position, momenta = problem.start, torch.zeros_like(problem.start)
    for seed in range(10):
        ours = problem.step(seed)
        euler, _ = peer.update(sghmc.SGHMCState(position, momenta), None)
        momenta = euler.momenta
        position = peer.update(sghmc.SGHMCState(position, momenta), None)[0].params
        torch.testing.assert_close(problem.sampler.momentum, lr * momenta)
        torch.testing.assert_close(ours, position)
        assert not torch.allclose(ours, euler.params, atol=1e-3)
