"""T steps of N envs, in columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rllib_ugtc.core.advantages.estimators import AdvantageEstimate, Transitions


@dataclass
class Rollout:
    observations: Tensor  # [T + 1, N, features], raw; after an episode's end, the next one's first
    actions: Tensor  # [T, N, dimensions], as the policy drew them
    steps: Transitions
    # The last observation of each truncated episode, ordered by env and then by time, so that
    # joining rollouts side by side is a concatenation.
    final_observations: Tensor  # [truncations, features]
    running_returns: Tensor  # [T, N]: the episode's rewards so far, the older ones discounted
    log_probs: Tensor | None = None  # [T, N], under the policy that acted
    estimate: AdvantageEstimate | None = None

    def __len__(self) -> int:
        return self.steps.rewards.numel()

    def reached(self, along: Tensor, final: Tensor) -> Tensor:
        """Something known of each observation [..., T + 1, N] and of each final one
        [..., truncations], for the state that each step led to: [..., T, N]."""
        return along[..., 1:, :].mT.masked_scatter(self.steps.truncated.T, final).mT

    def to(self, device: torch.device) -> Rollout:
        """In one transfer."""
        if self.observations.device == device:
            return self
        flat: list[Tensor] = []
        widest = self.observations.dtype
        map_columns(lambda _, column: flat.append(column.flatten().to(widest)), self)
        parts = iter(torch.cat(flat).to(device, non_blocking=True).split(list(map(len, flat))))
        return map_columns(lambda _, like: next(parts).view(like.shape).to(like.dtype), self)

    def __reduce__(self) -> tuple[Callable[..., Rollout], tuple[Any, ...]]:
        # Arrays cross Ray's object store as plain buffers; tensors would go through torch.save.
        arrays = map_columns(lambda _, column: column.numpy(), self)
        return _from_arrays, tuple(vars(arrays).values())


def _from_arrays(*columns: Any) -> Rollout:
    return map_columns(lambda _, array: torch.tensor(array), Rollout(*columns))


def map_columns(function: Callable[..., Any], *records: Any, name: str = "") -> Any:
    """Call `function(name, *columns)` on each column of like records, nested ones included."""
    first = records[0]
    if not is_dataclass(first):
        return None if first is None else function(name, *records)
    mapped = {
        field.name: map_columns(
            function, *(getattr(r, field.name) for r in records), name=field.name
        )
        for field in fields(first)
    }
    return replace(first, **mapped)  # type: ignore[type-var]


def join(rollouts: Sequence[Rollout]) -> Rollout:
    """Rollouts of one length, side by side: as if one runner had stepped all their envs."""
    if len(rollouts) == 1:
        return rollouts[0]
    env_axis = {"final_observations": 0, "observations": 1, "actions": 1}
    return map_columns(lambda name, *parts: torch.cat(parts, env_axis.get(name, -1)), *rollouts)
