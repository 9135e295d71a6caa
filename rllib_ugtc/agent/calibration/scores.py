"""Coverage, width, interval score and MSE of normal intervals against the truth."""

from statistics import NormalDist
from typing import Any

import numpy as np

from rllib_ugtc.agent.calibration.truth import Truth

LEVELS = (0.5, 0.8, 0.9, 0.95, 0.99)
HEADLINE = 0.95


def score(means: np.ndarray, deviations: np.ndarray, truth: Truth) -> dict[str, Any]:
    """Where the truth is itself an estimate, its variance is added to the interval's before a
    miss is counted, and taken from the MSE. The width is always the interval's own."""
    misses = np.abs(means - truth.values)
    levels = []
    for level in LEVELS:
        quantile = NormalDist().inv_cdf(0.5 + level / 2)
        beyond = np.maximum(misses - quantile * np.hypot(deviations, truth.errors), 0)
        width = 2 * quantile * deviations.mean()
        levels.append(
            {
                "level": level,
                "coverage": float((beyond == 0).mean()),
                "width": float(width),
                # Gneiting and Raftery's score: the width, plus a price for each miss.
                "interval_score": float(width + 2 / (1 - level) * beyond.mean()),
            }
        )
    policy_mse = max(float(np.mean(misses**2 - truth.errors**2)), 0.0)
    result = levels[LEVELS.index(HEADLINE)] | {"mse": policy_mse, "policy_mse": policy_mse}
    if truth.optimal_values is not None:
        result |= {"mse": float(np.mean((means - truth.optimal_values) ** 2)), "kl": truth.kl}  # type: ignore[dict-item]
    return result | {
        "reference": "exact" if truth.mdp else "monte_carlo",
        "reference_error": float(np.sqrt(np.mean(truth.errors**2))),
        "states": len(means),
        "levels": levels,
    }
