"""The importance weight w = p(R | x, psi) / p(R | x), in its stable form.

As a product over a batch the ratio degenerates, so each function here works with means of logs,
which makes w the geometric mean of the transitions' ratios.
"""

import math

import torch
from torch import Tensor

LIMIT = 10.0


def log_likelihood(errors: Tensor, variance: Tensor) -> Tensor:
    """Mean log Normal(R | V, sigma^2), from errors [..., critics, n] and variances [critics]."""
    return -0.5 * (errors.square().mean(-1) / variance + (2 * math.pi * variance).log())


def monte_carlo_evidence(log_likelihoods: Tensor, size: int) -> Tensor:
    """log p(R | x) / n: the batch's marginal likelihood, as a mean over [samples, critics]."""
    return ((size * log_likelihoods.double()).logsumexp(0) - math.log(len(log_likelihoods))) / size


def kernel_evidence(
    inputs: Tensor, returns: Tensor, known_inputs: Tensor, known_returns: Tensor
) -> Tensor:
    """log p(R | x) / n by a Nadaraya-Watson density, fitted on another batch (`known`).

    Inputs are [n, features], returns [critics, n]. Bandwidths follow Scott's rule.
    """
    count, features = known_inputs.shape
    shrink = count ** (-1 / (features + 5))
    reach = known_inputs.std(0, correction=0).clamp_min(1e-3) * shrink
    nearness = (-0.5 * torch.cdist(inputs / reach, known_inputs / reach).square()).log_softmax(1)
    width = known_returns.std(1, correction=0).clamp_min(1e-3)[:, None, None] * shrink
    gaps = (returns[:, :, None] - known_returns[:, None]) / width
    logs = nearness - 0.5 * gaps.square() - (width * math.sqrt(2 * math.pi)).log()
    return logs.logsumexp(2).mean(1)


def importance_weight(log_likelihood: Tensor, evidence: Tensor) -> Tensor:
    """w [critics], from the two mean logs; truncated, as in truncated importance sampling."""
    return (log_likelihood - evidence).exp().clamp(1 / LIMIT, LIMIT).to(log_likelihood.dtype)
