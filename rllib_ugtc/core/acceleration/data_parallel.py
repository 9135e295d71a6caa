"""How several learners share the work of one update."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class DataParallel:
    """Every learner holds the whole rollout and draws the same minibatches. Each computes the
    gradient on its share of a minibatch, and the sum of those is the only thing exchanged."""

    rank: int = 0
    size: int = 1

    def share(self, batch: Tensor) -> Tensor:
        return batch if self.size == 1 else batch[..., self.rank :: self.size]

    def sum_(self, tensor: Tensor) -> None:
        if self.size > 1:
            torch.distributed.all_reduce(tensor)


ALONE = DataParallel()
