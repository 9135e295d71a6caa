"""The figures that an update reports."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rllib_ugtc.core.advantages.critics import Critics
from rllib_ugtc.core.advantages.estimators import AdvantageEstimate

GATE_BINS = 20


@dataclass
class Diagnostics:
    scalars: dict[str, float]
    gate_histogram: list[int] | None  # counts in GATE_BINS equal bins from 0 to 1


def describe(
    critics: Critics | None, unit: Tensor, estimate: AdvantageEstimate | None, **figures: Tensor
) -> Diagnostics:
    """The mean of each of `figures`, and how well the critics foresaw the estimate's returns."""
    histogram = None
    if critics and estimate:
        errors = estimate.targets - estimate.values
        figures["vf_loss"] = (errors / unit).square()
        spread = critics.long_horizon(estimate.targets)[0].var(correction=0)
        unexplained = critics.long_horizon(errors).mean(0).var(correction=0)
        figures["vf_explained_var"] = torch.where(spread > 0, 1 - unexplained / spread, 0.0)
        if estimate.gate is not None and estimate.disagreement is not None:
            figures |= {"gate_mean": estimate.gate, "disagreement": estimate.disagreement}
            histogram = torch.histc(estimate.gate, GATE_BINS, 0, 1).long().tolist()
    scalars = [figure.mean() if figure.ndim else figure for figure in figures.values()]
    means = torch.stack(scalars).tolist() if figures else []
    return Diagnostics(dict(zip(figures, means, strict=True)), histogram)
