"""One buffer for many parameters, so that an optimiser's step is a single call."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Flat(NamedTuple):
    values: Tensor
    gradient: Tensor

    def of(self, *modules: nn.Module | None) -> Flat:
        """The stretch that holds these modules' parameters, which must be neighbours."""
        own = [p for module in modules if module for p in module.parameters() if p.grad is not None]
        start = min((p.storage_offset() for p in own), default=0) - self.values.storage_offset()
        span = slice(start, start + sum(p.numel() for p in own))
        assert all(p.storage_offset() - self.values.storage_offset() < span.stop for p in own)
        return Flat(self.values[span], self.gradient[span])


def flatten(parameters: Iterable[nn.Parameter]) -> Flat:
    """Move parameters and their gradients into one buffer each, leaving views in their place."""
    parameters = list(parameters)
    values = torch.cat([parameter.detach().flatten() for parameter in parameters])
    flat = Flat(values, torch.zeros_like(values))
    start = 0
    for parameter in parameters:
        span = slice(start, start + parameter.numel())
        parameter.data = flat.values[span].view(parameter.shape)
        parameter.grad = flat.gradient[span].view(parameter.shape)
        start = span.stop
    return flat
