"""The returns that really followed recent observations, tallied by place and by time.

A critic's samples cannot show an error that they all share. The return table can. Places are the
cells around up to ANCHORS observations; with no more distinct observations than that, each has its
own.
"""

import torch
from torch import Tensor, nn

from rllib_ugtc.core.advantages.estimators import discounted_sums, gae
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.core.intervals.pool import WINDOW, recent_places
from rllib_ugtc.core.models.value_model import ValueModel

ANCHORS = 1024
BLOCKS = 16
MAX_ANCHOR_NUMBERS = 1 << 22
MAX_ENVS = 1024


class ReturnTable(nn.Module):
    anchors: Tensor  # [cells, features], raw
    placed_at: Tensor  # [cells]: the iteration, from 1; 0 while a cell is vacant
    opened_at: Tensor  # [blocks]: likewise
    guessed: Tensor  # [blocks]: how many returns' worth the critic stood in for, at time limits
    # Each is [blocks, cells].
    visits: Tensor
    totals: Tensor  # of returns, each carried to the anchor along the critic's slope
    squares: Tensor  # of the critic's errors, up to each rollout's end

    def __init__(self, features: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        cells = min(ANCHORS, MAX_ANCHOR_NUMBERS // features)
        self.register_buffer("anchors", torch.zeros(cells, features, dtype=dtype))
        self.register_buffer("placed_at", torch.zeros(cells, dtype=torch.int64))
        self.register_buffer("opened_at", torch.zeros(BLOCKS, dtype=torch.int64))
        self.register_buffer("guessed", torch.zeros(BLOCKS, dtype=torch.float64))
        for name in ("visits", "totals", "squares"):
            self.register_buffer(name, torch.zeros(BLOCKS, cells, dtype=torch.float64))

    def recent_blocks(self) -> Tensor:
        return recent_places(self.opened_at)


def nearest(points: Tensor, anchors: Tensor) -> Tensor:
    """For each of `points` [n, features], the index of the closest of `anchors`."""
    centre = anchors.mean(0)  # far from the origin, rounding would swamp the distances
    points, anchors = points - centre, anchors - centre
    lengths = anchors.square().sum(1)
    pieces = [
        torch.addmm(lengths, p, anchors.T, alpha=-2).min(1).indices for p in points.split(256)
    ]
    return torch.cat(pieces)


class Bookkeeper(nn.Module):
    """Enters rollouts in a return table.

    A return that a rollout's end cuts off is entered with the critic's guess for the rest, and
    later rollouts correct that guess. So totals are of whole returns, however short rollouts are.
    """

    owed: Tensor  # [envs, cells]: the discounted weight of visits whose episodes go on
    guess: Tensor  # [envs]: the value that stood for the rest of those episodes
    last_seen: Tensor  # [envs, features]

    def __init__(self, ledger: ReturnTable, envs: int, features: int) -> None:
        super().__init__()
        vars(self)["ledger"] = ledger  # not a submodule: it is saved with the pool
        self.ledger: ReturnTable
        envs, cells = min(envs, MAX_ENVS), len(ledger.anchors)
        self.register_buffer("owed", torch.zeros(envs, cells, dtype=torch.float64))
        self.register_buffer("guess", torch.zeros(envs))
        self.register_buffer("last_seen", ledger.anchors.new_zeros(envs, features))

    def enter(
        self,
        model: ValueModel,
        rollout: Rollout,
        points: Tensor,
        values: Tensor,
        next_values: Tensor,
        iteration: int,
    ) -> None:
        """`points` are [T * N, features], and both values the agent's. Iterations count from 1."""
        ledger, gamma, envs = self.ledger, model.spec.gamma, len(self.guess)
        errors = gae(rollout.steps, values, next_values, gamma, 1.0)[:, :envs]
        continues = ~(rollout.steps.terminated | rollout.steps.truncated)[:, :envs]
        points = points.view(*values.shape, -1)[:, :envs].flatten(0, 1)
        observations, values = (
            rollout.observations[:, :envs].to(self.last_seen.dtype),
            values[:, :envs],
        )
        block, fresh = self._block(iteration)
        cells = self._cells(model, points, iteration, recycle=fresh)

        # Episodes start afresh when a runner is replaced; what was owed to the old ones lapses.
        self.owed *= (observations[0] == self.last_seen).all(1, keepdim=True)
        # A correction goes with its cell's latest visit, and so leaves the table when that does.
        correction = (errors[0] + values[0] - self.guess).double() @ self.owed
        when, latest = ((ledger.visits > 0) * ledger.opened_at[:, None]).max(0, keepdim=True)
        ledger.totals.scatter_add_(0, latest, correction * (when > 0))

        visited, where = cells.unique(return_inverse=True)
        at_anchors = model.value(ledger.anchors[visited])
        flat = errors.flatten().double()
        ledger.visits[block].index_add_(0, cells, torch.ones_like(flat))
        ledger.totals[block].index_add_(0, cells, flat + at_anchors[where])
        ledger.squares[block].index_add_(0, cells, flat.square())

        cut = discounted_sums(gamma * rollout.steps.truncated[:, :envs].double(), continues, gamma)
        ledger.guessed[block] += cut.sum() + cut[0] @ self.owed.sum(1)
        reach = torch.zeros_like(errors, dtype=torch.float64)
        reach[-1] = gamma * continues[-1]
        reach = discounted_sums(reach, continues, gamma)  # the guess's weight in each return
        self.owed.mul_(reach[0, :, None]).scatter_add_(1, cells.view_as(reach).T, reach.T)
        self.guess.copy_(next_values[-1, :envs])
        self.last_seen.copy_(observations[-1])

    def _block(self, iteration: int) -> tuple[int, bool]:
        """The block to write to, and whether it is new. Blocks lengthen as the run does."""
        ledger, times = self.ledger, self.ledger.opened_at.tolist()
        if iteration - max(times) < WINDOW * iteration / (BLOCKS - 2):
            return times.index(max(times)), False
        block = times.index(min(times))
        ledger.opened_at[block] = iteration
        ledger.visits[block] = ledger.totals[block] = ledger.squares[block] = 0
        ledger.guessed[block] = 0
        return block, True

    def _cells(self, model: ValueModel, points: Tensor, iteration: int, recycle: bool) -> Tensor:
        """Each point's cell, after unseen ones have taken what cells are to be had."""
        ledger, inputs = self.ledger, model.critic_inputs(points).T

        def locate() -> tuple[Tensor, Tensor]:
            anchors = model.critic_inputs(ledger.anchors[: max(int(taken.sum()), 1)]).T
            cells = nearest(inputs, anchors)
            return cells, (inputs != anchors[cells]).any(1) | ~taken[cells]

        taken = ledger.placed_at > 0  # always the first so many
        cells, unseen = locate()
        free = ~taken
        if recycle and taken.all():  # the policy has moved on from cells that it hardly visits
            visits = ledger.visits.sum(0)
            free = (visits < 0.1 * visits.mean()) & (ledger.placed_at < (1 - WINDOW) * iteration)
        if not (free.any() and unseen.any()):
            return cells
        candidates = points[unseen].unique(dim=0)
        places = free.nonzero()[: len(candidates), 0]
        spread = torch.arange(len(places), device=places.device) * len(candidates) // len(places)
        ledger.anchors[places], ledger.placed_at[places] = candidates[spread], iteration
        for table in (ledger.visits, ledger.totals, ledger.squares, self.owed):
            table[:, places] = 0
        taken = ledger.placed_at > 0
        return locate()[0]
