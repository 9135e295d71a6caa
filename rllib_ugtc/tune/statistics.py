"""Estimates over seeds, with intervals that hold their level on as few as three.

Scores come as one array of seeds for each task. Tasks are fixed and seeds are random, so an
interval speaks of more seeds on these tasks, not of other tasks.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit  # scipy.stats takes a second longer to import

LEVEL = 0.95
RESAMPLES = 2000


class Estimate(NamedTuple):
    """A value and its interval, whose ends are NaN where the seeds are too few to give one."""

    value: float
    low: float = math.nan
    high: float = math.nan


def mean_band(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean of `values` [seeds, ...] over seeds, and the ends of Student's t interval."""
    seeds, centre = len(values), values.mean(axis=0)
    reach = math.nan
    if seeds > 1:
        reach = stdtrit(seeds - 1, (1 + LEVEL) / 2) * values.std(axis=0, ddof=1) / math.sqrt(seeds)
    return centre, centre - reach, centre + reach


def mean(scores: ArrayLike) -> Estimate:
    return Estimate(*map(float, mean_band(np.asarray(scores, dtype=float))))


def interquartile_mean(tasks: Sequence[np.ndarray]) -> Estimate:
    """The mean of the middle half of all scores, every task weighing the same.

    The interval is value ± (t · error + |bias|), both from a stratified bootstrap. Percentiles of
    the resamples would be too narrow: they ignore that the spread is itself estimated, and never
    reach beyond the seeds at hand.
    """
    value, seeds = float(_middle_mean(tasks)), min(map(len, tasks))
    if seeds < 2:
        return Estimate(value)
    resampled = stratified_bootstrap(tasks)
    error = max(
        resampled.std(ddof=1) * math.sqrt(seeds / (seeds - 1)),  # resampling shrinks it by that
        # The plain mean's error: in a small sample, trimming can hide most of the spread.
        math.sqrt(sum(scores.var(ddof=1) / len(scores) for scores in tasks)) / len(tasks),
    )
    t = stdtrit(_degrees_of_freedom(tasks), (1 + LEVEL) / 2)
    reach = float(t * error + abs(resampled.mean() - value))
    return Estimate(value, value - reach, value + reach)


def stratified_bootstrap(tasks: Sequence[np.ndarray]) -> np.ndarray:
    """Interquartile means [RESAMPLES] of seeds redrawn within each task, the same on each call."""
    generator = np.random.default_rng(0)
    return _middle_mean([generator.choice(np.sort(s), (RESAMPLES, len(s))) for s in tasks])


def probability_of_improvement(
    ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]
) -> Estimate:
    """The chance that a run of ours beats one of theirs on a task drawn evenly; a tie is half.

    On one task it is the Mann-Whitney U / (n m), whose variance is at most p (1 - p) / min(n, m)
    for any two distributions (Birnbaum and Klose). The interval is Wilson's at that bound, so it
    keeps its width when every run of ours wins, where a bootstrap's shrinks to a point.
    """
    pairs = list(zip(ours, theirs, strict=True))
    value = float(np.mean([(np.sign(a[:, None] - b).mean() + 1) / 2 for a, b in pairs]))
    seeds = np.array([min(len(a), len(b)) for a, b in pairs])
    if seeds.min() < 2:
        return Estimate(value)
    slack = float(ndtri((1 + LEVEL) / 2) ** 2 * np.mean(1 / seeds) / len(pairs))  # z² / count
    centre = (value + slack / 2) / (1 + slack)
    reach = math.sqrt(slack * value * (1 - value) + slack**2 / 4) / (1 + slack)
    return Estimate(value, max(centre - reach, 0.0), min(centre + reach, 1.0))


def _middle_mean(tasks: Sequence[np.ndarray]) -> np.ndarray:
    """Over the last axis. With equal seeds on each task, SciPy's `trim_mean(pooled, 0.25)`."""
    pooled = np.concatenate(tasks, axis=-1)
    counts = np.array([scores.shape[-1] for scores in tasks])
    order = pooled.argsort(axis=-1)
    weights = np.repeat(1 / counts / len(tasks), counts)[order]
    cut = counts.sum() // 4 / counts.sum()
    kept = np.diff(weights.cumsum(axis=-1).clip(cut, 1 - cut), prepend=cut)
    return (np.take_along_axis(pooled, order, axis=-1) * kept).sum(axis=-1) / (1 - 2 * cut)


def _degrees_of_freedom(tasks: Sequence[np.ndarray]) -> float:
    """Welch and Satterthwaite's, on scores clipped to their quartiles as in Yuen's test."""
    pooled = np.sort(np.concatenate(tasks))
    low, high = pooled[len(pooled) // 4], pooled[-1 - len(pooled) // 4]
    counts = np.array([len(scores) for scores in tasks])
    variances = np.array([scores.clip(low, high).var(ddof=1) for scores in tasks]) / counts
    if not variances.any():
        return float(counts.min() - 1)
    shares = variances / variances.sum()
    return float(1 / (shares**2 / (counts - 1)).sum())
