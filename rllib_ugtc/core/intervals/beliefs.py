"""Intervals for the value of the current policy, from the pool and the return table together.

The pool gives a value everywhere, and a spread. The return table measures, in each cell, how far
the pool's mean lies from the returns that followed. An interval is centred on the pool's mean plus
that measured error, as far as it is trusted, and its variance has four parts:

- what is left of the doubt about the cell's error, which shrinks with the cell's visits;
- the error that time limits keep the return table from seeing;
- the change of value with the policy, over the time that the return table covers;
- the change of the error between the cell's anchor and the observation, if the two differ.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rllib_ugtc.core.intervals.pool import Pool
from rllib_ugtc.core.intervals.return_table import ReturnTable, nearest
from rllib_ugtc.core.models.value_model import ValueModel

MIN_BLOCKS = 3
GROUPS = 4
NEIGHBOURS = 4
# The pool has learned from the same returns, so a small measured error proves little: the doubt
# about its mean is never put below this share of its variance.
LEAST_DOUBT = 0.1
# A cell's own scatter is too noisy to stand alone: that of all cells counts as this many blocks.
POOLED_BLOCKS = 20


class Evidence(nn.Module):
    """What a run keeps for its intervals."""

    def __init__(self, model: ValueModel, pool_size: int) -> None:
        super().__init__()
        self.pool = Pool(model, pool_size)
        self.ledger = ReturnTable(model.point_size, model.observations.shift.dtype)

    def clear(self) -> None:
        self.pool.drawn_at.zero_()
        for table in self.ledger.buffers():
            table.zero_()

    def suffices(self) -> bool:
        return len(self.ledger.recent_blocks()) >= MIN_BLOCKS


class Errors(NamedTuple):
    """The pool's error at each cell's anchor, as the return table measures it."""

    mean: Tensor
    noise: Tensor  # the variance of that mean
    drift: Tensor  # what to add for the policy's change, and for an error that all cells share
    drift_variance: Tensor
    scatter: Tensor  # the mean square of one return's distance from the critic
    redundancy: Tensor  # how many successive visits are worth one independent return


def measure_errors(visits: Tensor, totals: Tensor, squares: Tensor, times: Tensor) -> Errors:
    """From the return table's [blocks, cells], with the pool's values already taken from `totals`.

    `times` [blocks] are the blocks' middles, counted from now. Returns within an episode are
    far from independent, so all noise is judged by the scatter among blocks.
    """
    count = visits.sum(0)
    mean = totals.sum(0) / count
    age = (visits * times[:, None]).sum(0) / count
    offsets = times[:, None] - age
    leverage = (visits * offsets.square()).sum(0) + 1e-6
    spanning = (visits > 0).sum(0) > 1
    slope = (offsets * (totals - visits * mean)).sum(0) / leverage * spanning
    scatter = (totals - visits * (mean + slope * offsets)).square().sum(0)

    # `per_visit` is the variance that one visit adds to a cell's total. The line took two degrees
    # of freedom, and a cell with few visits has few to begin with.
    freedom = ((visits > 0).sum(0) - 2).clamp_min(0)
    own = scatter / count * (freedom + 2) / freedom.clamp_min(1)
    shape = (squares.sum(0) + (squares.sum(0) / count).mean()) / (count + 1) + 1e-30
    ratio = (freedom * own / shape).sum() / freedom.sum() if freedom.any() else shape.new_ones(())
    pooled = shape * ratio
    whole = totals.sum(1) - visits.sum(1) * totals.sum() / count.sum()
    redundancy = whole.var() * len(whole) / (squares.sum() + 1e-30)
    per_visit = (freedom * own + POOLED_BLOCKS * pooled) / (freedom + POOLED_BLOCKS) + 1e-30

    slope_noise = per_visit / leverage
    steepness = _excess_variance(slope, slope_noise, torch.ones_like(slope), 0)
    trust = steepness / (steepness + slope_noise)
    drift = -age * trust * slope
    return Errors(
        mean, per_visit / count, drift, age.square() * trust * slope_noise, shape, redundancy
    )


def measure_q_errors(visits: Tensor, totals: Tensor, squares: Tensor, times: Tensor) -> Errors:
    """Likewise for Q networks, which the lowest of several targets and SAC's entropy bonus move
    all alike. Cell by cell that is lost in the noise, so it is measured over all cells together,
    as is the drift. What is left to each cell is small more often than not.

    The luck that successive visits share is in the common error's noise, so the `redundancy` left
    to the cells is nil.
    """
    whole = [table.sum(1, keepdim=True) for table in (visits, totals, squares)]
    common = measure_errors(whole[0], whole[1], whole[2], times)
    own = measure_errors(visits, totals - visits * whole[1] / whole[0].clamp_min(1), squares, times)
    return own._replace(
        drift=common.mean + common.drift, drift_variance=common.noise + common.drift_variance
    )


def _excess_variance(measured: Tensor, noise: Tensor, shape: Tensor, lean: float) -> Tensor:
    """The c in measured ~ Normal(0, c * shape + noise): its posterior mean, from a prior that is
    flat in c^lean. Where the data say little, a `lean` of 0 errs toward 0 and a half errs wide."""
    top = (measured.square() / shape).max() + 1e-30
    candidates = top * torch.logspace(-10, 0, 101, dtype=top.dtype, device=top.device)
    variances = candidates[:, None] * shape + noise
    fits = (measured.square() / variances + variances.log()).sum(1)
    return (lean * candidates.log() - 0.5 * fits).softmax(0) @ candidates


def _inflation(
    errors: Tensor, noise: Tensor, spread: Tensor, visits: Tensor, lean: float
) -> Tensor:
    """For each cell, by how much the pool's `spread` understates `errors`.

    Cells are judged with others that are about as often visited: rare ones are fitted worst.
    """
    factors = torch.ones_like(errors)
    for group in visits.argsort(stable=True).tensor_split(max(min(GROUPS, len(visits) // 8), 1)):
        factors[group] = _excess_variance(errors[group], noise[group], spread[group], lean)
    return factors


class Beliefs:
    """Means and standard deviations of values, for evidence that no longer changes."""

    def __init__(self, model: ValueModel, evidence: Evidence, population: int) -> None:
        self.model, self.pool, ledger = model, evidence.pool, evidence.ledger
        blocks = ledger.recent_blocks()
        cells = ledger.visits[blocks].sum(0) > 0
        visits, totals, squares = (
            table[blocks][:, cells] for table in (ledger.visits, ledger.totals, ledger.squares)
        )
        self.anchors = model.critic_inputs(ledger.anchors[cells]).T
        self.samples = samples = self.pool.values(ledger.anchors[cells]).double()
        lengths, counts = visits.sum(1), visits.sum(0)
        times = (lengths.cumsum(0) - lengths / 2) / lengths.sum() - 1
        totals = totals - visits * samples.mean(0)
        measure, lean = (measure_q_errors, 0.0) if model.spec.q else (measure_errors, 0.5)
        errors = measure(visits, totals, squares, times)

        spread = samples.var(0) + 1e-30
        inflation = _inflation(errors.mean, errors.noise, spread, counts, lean).clamp_min(
            LEAST_DOUBT
        )
        # Errors have heavy tails: one beyond what noise reaches in this many cells is believed.
        outlier = errors.mean.square() - 2 * math.log(len(counts) + 1) * errors.noise
        doubt = (inflation * spread).maximum(outlier)
        trust = doubt / (doubt + errors.noise)
        self.shift = trust * errors.mean + errors.drift
        # The luck of these returns is in the pool too, where they cannot show it. Its spread is
        # that of `population` independent returns, and the return table holds so many.
        worth = lengths.sum() / errors.redundancy.clamp_min(1)
        luck = (spread * population / worth).minimum(errors.noise)
        self.variance = luck.lerp(errors.noise, trust) + errors.drift_variance
        # At time limits the returns lean on the critic, which hides that share of its error.
        guessed = (ledger.guessed[blocks].sum() / lengths.sum()).clamp_max(0.9)
        shown = totals.sum() / counts.sum()
        self.variance += (shown * guessed / (1 - guessed)).square()

        # How fast the error changes from place to place shows between neighbouring anchors.
        distances = torch.cdist(self.anchors, self.anchors).fill_diagonal_(torch.inf)
        reach, neighbours = distances.topk(max(min(NEIGHBOURS, len(counts) - 1), 1), largest=False)
        self.reach, other = reach[:, 0], neighbours[:, 0]
        gaps, noise = errors.mean - errors.mean[other], errors.noise + errors.noise[other]
        apart = (samples - samples[:, other]).var(0) + 1e-30
        # Between close anchors it is lost in the noise, and the errors' own size bounds it.
        bound = 10 * inflation.clamp_min(1)
        self.roughness = _inflation(gaps, noise, apart, counts, lean).minimum(bound).clamp_min(1)

        # An error that changes sign within a cell leaves no trace in its mean. It can be no larger
        # than the returns' scatter, nor much larger than the change of value across the cell.
        means = samples.mean(0)
        change = (means[neighbours] - means[:, None]).square().mean(1)
        self.unresolved = 2 / (1 / (change + 1e-30) + 1 / errors.scatter)  # their harmonic mean

    def interval(self, points: Tensor, level: float) -> tuple[Tensor, Tensor, Tensor]:
        """The value, and the ends of its central interval."""
        value, deviation = self(points)
        reach = NormalDist().inv_cdf(0.5 + level / 2) * deviation
        return value, value - reach, value + reach

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        samples, inputs = self.pool.values(points).double(), self.model.critic_inputs(points).T
        cells = nearest(inputs, self.anchors)
        apart = (samples - self.samples[:, cells]).var(0)
        away = (
            2 * (inputs - self.anchors[cells]).norm(dim=1) / (self.reach[cells] + 1e-30)
        ).clamp_max(1)
        variance = (
            self.variance[cells] + self.roughness[cells] * apart + away * self.unresolved[cells]
        )
        return samples.mean(0) + self.shift[cells], variance.sqrt()
