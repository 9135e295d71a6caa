"""A ring of transitions that serves single ones and contiguous windows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rllib_ugtc.core.advantages.estimators import Transitions
from rllib_ugtc.core.data.rollout import Rollout

FAR = 1000  # times a feature's median deviation
PIECE = 1 << 22  # numbers


class Sample(NamedTuple):
    """Transitions with any leading shape. Observations are raw."""

    observations: Tensor
    actions: Tensor
    next_observations: Tensor
    steps: Transitions


def row_width(features: int, actions: int) -> int:
    return 2 * features + actions + 3


def _origin(observations: Tensor) -> Tensor | None:
    middle = observations.median(0).values
    far = middle.abs() > FAR * (observations - middle).abs().median(0).values
    # A constant that float32 holds with room to spare, such as a one-hot's 1, needs none.
    far &= (middle.abs() > FAR) | (middle != middle.float())
    return middle * far if observations.dtype == torch.float64 and far.any() else None


class Replay:
    """Rows are [time, env, numbers], so that a window is a run of one env's rows.

    They are float32. A feature that lies so far from 0 that this would blur it is stored as its
    distance from an `origin`, which the first rollout sets.
    """

    def __init__(
        self,
        capacity: int,
        envs: int,
        features: int,
        actions: int,
        device: torch.device,
        expected: int | None = None,
    ) -> None:
        """Room is made for the `expected` number of transitions, and for more if they come."""
        self.widths = [features, actions, features, 1, 1, 1]
        self.length = -(-capacity // envs)  # of the ring
        room = min(self.length, -(-(expected or capacity) // envs))
        self.rows = torch.empty(room, envs, row_width(features, actions), device=device)
        self.written = 0  # steps of each env, ever
        self.origin: Tensor | None = None

    @property
    def held(self) -> int:
        return min(self.written, len(self.rows))

    def add(self, rollout: Rollout) -> None:
        self._make_room(self.written + len(rollout.actions))
        steps, length = rollout.steps, len(self.rows)
        observations, finals = rollout.observations, rollout.final_observations
        if not self.written:
            self.origin = _origin(observations.flatten(0, 1))
        if self.origin is not None:
            observations, finals = observations - self.origin, finals - self.origin
        observations, finals = observations.float(), finals.float()
        if self.written:  # episodes start afresh when a runner is replaced
            newest = self.rows[(self.written - 1) % length]
            _, _, reached, _, terminated, _ = newest.split_with_sizes(self.widths, -1)
            broken = (reached != observations[0]).any(1) & (terminated[:, 0] == 0)
            newest[:, -1].masked_fill_(broken, 1)
        reached = rollout.reached(observations.permute(2, 0, 1), finals.T)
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
        origin = {} if self.origin is None else {"origin": self.origin}
        return {"rows": self.rows[: self.held], "written": torch.tensor(self.written)} | origin

    def load(self, state: Mapping[str, Any]) -> None:
        """From arrays. Into a ring of another capacity, the newest rows go, in order.

        Rows are read in pieces, so that they may come straight from a file.
        """
        rows, written = state["rows"], int(state["written"])
        saved, self.written = len(rows), 0
        self._make_room(saved)
        count, first = min(saved, self.length), 0
        if saved != min(written, self.length):
            first, written = (written - count) % saved, count
        size, place = max(PIECE // self.rows[0].numel(), 1), 0
        while place < count:
            start = (first + place) % saved
            piece = torch.asarray(rows[start : start + min(size, count - place)], copy=True)
            self.rows[place : place + len(piece)] = piece
            place += len(piece)
        self.written, origin = written, state.get("origin")
        self.origin = (
            None if origin is None else torch.asarray(origin, copy=True).to(self.rows.device)
        )

    def _make_room(self, needed: int) -> None:
        if len(self.rows) < min(needed, self.length):
            room = min(max(needed, 2 * len(self.rows)), self.length)
            held, self.rows = (
                self.rows[: self.held],
                self.rows.new_empty(room, *self.rows.shape[1:]),
            )
            self.rows[: len(held)] = held

    def _sample(self, rows: Tensor) -> Sample:
        observations, actions, reached, *flags = rows.split_with_sizes(self.widths, -1)
        if self.origin is not None:
            observations, reached = observations + self.origin, reached + self.origin
        rewards, terminated, truncated = (flag[..., 0] for flag in flags)
        return Sample(
            observations, actions, reached, Transitions(rewards, terminated > 0, truncated > 0)
        )
