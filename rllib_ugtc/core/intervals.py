"""Intervals for the value of the current policy, from the pool and the ledger together.

The pool gives a value everywhere, and a spread. The ledger measures, in each cell, how far the
pool's mean lies from the returns that followed. An interval is centred on the pool's mean plus
that measured error, as far as it is trusted, and its variance has three parts:

- what is left of the doubt about the cell's error, which shrinks with the cell's visits;
- the change of value with the policy, over the time that the ledger covers;
- the change of the error between the cell's anchor and the observation.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rllib_ugtc.core.ledger import Ledger, nearest
from rllib_ugtc.core.policy import Policy
from rllib_ugtc.core.pool import Pool

MIN_BLOCKS = 3
GROUPS = 4
# A cell's own scatter is too noisy to stand alone: that of all cells counts as this many blocks.
POOLED_BLOCKS = 20


class Evidence(nn.Module):
    """What a run keeps for its intervals."""

    def __init__(self, model: Policy, pool_size: int) -> None:
        super().__init__()
        self.pool = Pool(model, pool_size)
        self.ledger = Ledger(model.judges()[0].sizes[0])

    def suffices(self) -> bool:
        return len(self.ledger.recent_blocks()) >= MIN_BLOCKS


class Errors(NamedTuple):
    """The pool's error at each cell's anchor, as the ledger measures it."""

    mean: Tensor
    noise: Tensor  # the variance of that mean
    drift: Tensor  # what to add for the policy's change
    drift_variance: Tensor


def measure_errors(visits: Tensor, totals: Tensor, squares: Tensor, times: Tensor) -> Errors:
    """From the ledger's [blocks, cells], with the pool's values already taken from `totals`.

    `times` [blocks] are the blocks' middles, counted from now. Returns within an episode are
    far from independent, so all noise is judged by the scatter among blocks.
    """
    count = visits.sum(0)
    mean = totals.sum(0) / count
    age = (visits * times[:, None]).sum(0) / count
    offsets = times[:, None] - age
    leverage = (visits * offsets.square()).sum(0) + 1e-6
    slope = (offsets * (totals - visits * mean)).sum(0) / leverage
    scatter = (totals - visits * (mean + slope * offsets)).square().sum(0)

    # `per_visit` is the variance that one visit adds to a cell's total. The line took two degrees
    # of freedom, and a cell with few visits has few to begin with.
    freedom = ((visits > 0).sum(0) - 2).clamp_min(0)
    own = scatter / count * (freedom + 2) / freedom.clamp_min(1)
    shape = (squares.sum(0) + (squares.sum(0) / count).mean()) / (count + 1) + 1e-30
    pooled = shape * (freedom * own / shape).sum() / freedom.sum() if freedom.any() else shape
    per_visit = (freedom * own + POOLED_BLOCKS * pooled) / (freedom + POOLED_BLOCKS) + 1e-30

    slope_noise = per_visit / leverage
    spanning = leverage > 1e-4
    steepness = _excess_variance(slope * spanning, slope_noise, torch.ones_like(slope))
    trust = steepness / (steepness + slope_noise)
    drift = -age * trust * slope
    return Errors(mean, per_visit / count, drift, age.square() * trust * slope_noise)


def _excess_variance(measured: Tensor, noise: Tensor, shape: Tensor) -> Tensor:
    """The c in measured ~ Normal(0, c * shape + noise): its posterior mean, from a prior that is
    flat in its square root. Where the data say little, that errs on the wide side."""
    top = (measured.square() / shape).max() + 1e-30
    candidates = top * torch.logspace(-10, 0, 101, dtype=top.dtype, device=top.device)
    variances = candidates[:, None] * shape + noise
    fits = (measured.square() / variances + variances.log()).sum(1)
    return (0.5 * (candidates.log() - fits)).softmax(0) @ candidates


def _inflation(errors: Tensor, noise: Tensor, spread: Tensor, visits: Tensor) -> Tensor:
    """For each cell, by how much the pool's `spread` understates `errors`.

    Cells are judged with others that are about as often visited: rare ones are fitted worst.
    """
    factors = torch.ones_like(errors)
    for group in visits.argsort(stable=True).tensor_split(max(min(GROUPS, len(visits) // 8), 1)):
        factors[group] = _excess_variance(errors[group], noise[group], spread[group])
    return factors


class Beliefs:
    """Means and standard deviations of values, for evidence that no longer changes."""

    def __init__(self, model: Policy, evidence: Evidence) -> None:
        self.model, self.pool, ledger = model, evidence.pool, evidence.ledger
        blocks = ledger.recent_blocks()
        cells = ledger.visits[blocks].sum(0) > 0
        visits, totals, squares = (
            table[blocks][:, cells] for table in (ledger.visits, ledger.totals, ledger.squares)
        )
        self.anchors = model.point_inputs(ledger.anchors[cells]).T
        self.samples = samples = self.pool.values(ledger.anchors[cells]).double()
        lengths, counts = visits.sum(1), visits.sum(0)
        times = (lengths.cumsum(0) - lengths / 2) / lengths.sum() - 1
        errors = measure_errors(visits, totals - visits * samples.mean(0), squares, times)

        # The pool has learned from these same returns, so a small measured error proves little:
        # its spread is only ever widened.
        spread = samples.var(0) + 1e-30
        doubt = spread * _inflation(errors.mean, errors.noise, spread, counts).clamp_min(1)
        doubt = doubt.maximum(errors.mean.square() - errors.noise)  # errors have heavy tails
        trust = doubt / (doubt + errors.noise)
        self.shift = trust * errors.mean + errors.drift
        self.variance = trust * errors.noise + errors.drift_variance

        # How fast the error changes from place to place shows between neighbouring anchors.
        other = torch.cdist(self.anchors, self.anchors).fill_diagonal_(torch.inf).argmin(1)
        gaps, noise = errors.mean - errors.mean[other], errors.noise + errors.noise[other]
        apart = (samples - samples[:, other]).var(0) + 1e-30
        self.roughness = _inflation(gaps, noise, apart, counts).clamp_min(1)

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        samples = self.pool.values(points).double()
        cells = nearest(self.model.point_inputs(points).T, self.anchors)
        apart = (samples - self.samples[:, cells]).var(0)
        variance = self.variance[cells] + self.roughness[cells] * apart
        return samples.mean(0) + self.shift[cells], variance.sqrt()
