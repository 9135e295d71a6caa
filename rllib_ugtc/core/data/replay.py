"""A ring of transitions that serves single ones and contiguous windows."""

from typing import NamedTuple

import torch
from torch import Tensor

from rllib_ugtc.core.advantages.estimators import Transitions
from rllib_ugtc.core.data.rollout import Rollout


class Sample(NamedTuple):
    """Transitions with any leading shape. Observations are raw."""

    observations: Tensor
    actions: Tensor
    next_observations: Tensor
    steps: Transitions


def row_width(features: int, actions: int) -> int:
    return 2 * features + actions + 3


class Replay:
    """Rows are [time, env, numbers], so that a window is a run of one env's rows."""

    def __init__(
        self, capacity: int, envs: int, features: int, actions: int, device: torch.device
    ) -> None:
        self.widths = [features, actions, features, 1, 1, 1]
        length = -(-capacity // envs)
        self.rows = torch.empty(length, envs, row_width(features, actions), device=device)
        self.written = 0  # steps of each env, ever

    @property
    def held(self) -> int:
        return min(self.written, len(self.rows))

    def add(self, rollout: Rollout) -> None:
        steps, observations, length = rollout.steps, rollout.observations, len(self.rows)
        if self.written:  # episodes start afresh when a runner is replaced
            newest = self.rows[(self.written - 1) % length]
            before = self._sample(newest)
            broken = (before.next_observations != observations[0]).any(1) & ~before.steps.terminated
            newest[:, -1].masked_fill_(broken, 1)
        reached = rollout.reached(observations.permute(2, 0, 1), rollout.final_observations.T)
        flags = torch.stack([steps.rewards, steps.terminated, steps.truncated], -1)
        rows = torch.cat([observations[:-1], rollout.actions, reached.permute(1, 2, 0), flags], -1)
        times = torch.arange(self.written, self.written + len(rows), device=rows.device)
        self.rows[times[-length:] % length] = rows[-length:]
        self.written += len(rows)

    def transitions(self, shape: tuple[int, ...], generator: torch.Generator) -> Sample:
        places = torch.randint(self.held * self.rows.shape[1], shape, generator=generator)
        places = places.flatten().to(self.rows.device, non_blocking=True)
        rows = self.rows.flatten(0, 1).index_select(0, places)
        return self._sample(rows.view(*shape, -1))

    def windows(self, length: int, count: int, generator: torch.Generator) -> tuple[Sample, Tensor]:
        """`count` windows side by side, as [length, count], and which of their steps are real.

        A window stops at its episode's end or at the newest row, where it counts as truncated.
        The rest of it repeats that last step, and is not real.
        """
        starts = torch.randint(
            self.written - self.held, self.written, (count,), generator=generator
        )
        envs = torch.randint(self.rows.shape[1], (count,), generator=generator)
        times = (starts + torch.arange(length)[:, None]).clamp_max_(self.written - 1)
        envs, times = (part.to(self.rows.device, non_blocking=True) for part in (envs, times))
        rows = self.rows[times % len(self.rows), envs]
        rows[..., -1].masked_fill_((times == self.written - 1) & (rows[..., -2] == 0), 1)
        ends = rows[..., -2:].any(-1)
        real = ends.cumsum(0) - ends.long() == 0
        last = real.cumsum(0) - 1
        return self._sample(rows.gather(0, last[..., None].expand_as(rows))), real

    def state(self) -> dict[str, Tensor]:
        return {"rows": self.rows[: self.held], "written": torch.tensor(self.written)}

    def load(self, state: dict[str, Tensor]) -> None:
        """Into a ring of another capacity, the newest rows go, in order."""
        rows, self.written = state["rows"], int(state["written"])
        if len(rows) != self.held:
            rows = rows.roll(-self.written % len(rows), 0)[-len(self.rows) :]
            self.written = len(rows)
        self.rows[: len(rows)] = rows

    def _sample(self, rows: Tensor) -> Sample:
        observations, actions, reached, *flags = rows.split_with_sizes(self.widths, -1)
        rewards, terminated, truncated = (flag[..., 0] for flag in flags)
        return Sample(
            observations, actions, reached, Transitions(rewards, terminated > 0, truncated > 0)
        )
