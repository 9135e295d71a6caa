"""Advantage estimators, as pure functions. Time is the second-to-last axis: [..., T, N]."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rllib_ugtc.core.specs import GateSpec


@dataclass
class Transitions:
    """What an estimator needs besides values. Each is [T, N]."""

    rewards: Tensor
    terminated: Tensor  # the next state is terminal, and worth 0
    truncated: Tensor  # the episode was cut short, and bootstraps from the next state's value


@dataclass
class AdvantageEstimate:
    """An estimator's result, in reward units."""

    advantages: Tensor  # [T, N]
    values: Tensor  # [critics, T, N]
    targets: Tensor  # [critics, T, N]: the lambda-return on which each critic regresses
    gate: Tensor | None = None  # [T, N]
    disagreement: Tensor | None = None  # [T, N], in the critics' own units


def discounted_sums(terms: Tensor, continues: Tensor, decay: float) -> Tensor:
    """x[t] = terms[t] + decay * continues[t] * x[t + 1], with nothing after the last step.

    A parallel scan: each pass doubles the terms summed, so a few large calls replace T small ones.
    Passes stop once `decay` has put all further terms far below the rounding error.
    """
    steps = terms.shape[-2]
    horizon = steps if decay >= 1 else min(steps, math.log(1e-16) / math.log(max(decay, 1e-16)))
    sums, carry = terms.clone(), continues[:-1].to(terms.dtype)
    span = 1
    while span < horizon:
        # carry[t] says whether the episode goes on from t to t + span.
        sums[..., :-span, :].add_(carry * sums[..., span:, :], alpha=decay**span)
        carry = carry[:-span] * carry[span:]
        span *= 2
    return sums


def gae(
    steps: Transitions, values: Tensor, next_values: Tensor, gamma: float, lambda_: float
) -> Tensor:
    """Generalised advantage estimation (Schulman et al., 2016), from values [..., T, N].

    delta[t] = r[t] + gamma * V(s'[t]) * (1 - terminated[t]) - V(s[t])
    A[t] = delta[t] + gamma * lambda * A[t + 1], unless the episode ends at t in either way.
    """
    bootstrap = next_values.masked_fill(steps.terminated, 0)
    errors = torch.add(steps.rewards, bootstrap, alpha=gamma) - values
    return discounted_sums(errors, ~(steps.terminated | steps.truncated), gamma * lambda_)


def scaled_advantages(estimate: AdvantageEstimate, unit: Tensor, standardize: bool) -> Tensor:
    """For the policy's loss, [T * N]: in the critics' `unit`, or of mean 0 and deviation 1."""
    advantages = estimate.advantages.flatten() / unit
    if standardize and len(advantages) > 1:
        return (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    return advantages


def ensemble_disagreement(values: Tensor) -> Tensor:
    """The standard deviation (sigma) over the first axis. `torch.std` is far slower there."""
    return (values - values.mean(0)).square().sum(0).div(len(values) - 1).sqrt()


def uncertainty_gate(disagreement: Tensor, typical: Tensor, sharpness: float) -> Tensor:
    """Trust in the long-horizon advantage: near 1 where the ensemble agrees more than usual.

    u = sigmoid(-sharpness * (disagreement / typical - 1)), elementwise.
    """
    return torch.sigmoid(-sharpness * (disagreement / (typical + 1e-8) - 1))


def controlled_gate(gate: Tensor, spec: GateSpec, generator: torch.Generator | None) -> Tensor:
    """The gate itself, or an ablation that keeps the four critics and removes its information."""
    match spec.gate:
        case "uncertainty":
            return gate
        case "constant":
            return torch.full_like(gate, spec.gate_constant)
        case "inverted":
            return 1 - gate
        case "shuffled":
            order = torch.randperm(gate.numel(), generator=generator).to(gate.device)
            return gate.flatten()[order].view_as(gate)


def single_horizon(
    steps: Transitions, values: Tensor, next_values: Tensor, gamma: float, lambda_: float
) -> AdvantageEstimate:
    """GAE on the mean of critics [critics, T, N], which all regress on its lambda-return."""
    mean = values.mean(0)
    advantages = gae(steps, mean, next_values.mean(0), gamma, lambda_)
    return AdvantageEstimate(advantages, values, (advantages + mean).expand_as(values))


def blend(
    fast: AdvantageEstimate, slow: AdvantageEstimate, gate: Tensor, disagreement: Tensor
) -> AdvantageEstimate:
    """UGTC (Dalar, 2026): A = u * A_slow + (1 - u) * A_fast. Each critic keeps its own target."""
    return AdvantageEstimate(
        advantages=torch.lerp(fast.advantages, slow.advantages, gate),
        values=torch.cat([fast.values, slow.values]),
        targets=torch.cat([fast.targets, slow.targets]),
        gate=gate,
        disagreement=disagreement,
    )
