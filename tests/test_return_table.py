"""The ledger against whole Monte Carlo returns, computed one at a time."""

from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from rllib_ugtc.core.advantages.estimators import Transitions
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.core.intervals import return_table as books
from rllib_ugtc.core.intervals.pool import WINDOW
from rllib_ugtc.core.intervals.return_table import Bookkeeper, ReturnTable, nearest

STATES, ENVS, LENGTH = 5, 3, 24


def critic(value, gamma):
    """As much of a model as the bookkeeper reads. Observations are single numbers."""
    spec = SimpleNamespace(gamma=gamma)
    return SimpleNamespace(spec=spec, critic_inputs=lambda p: p.T, value=lambda p: value(p[..., 0]))


def experience(seed, ending, length=LENGTH):
    random = np.random.default_rng(seed)
    ended = random.random((length, ENVS)) < ending
    terminated = ended & (random.random(ended.shape) < 0.5)
    states = random.integers(STATES, size=(length + 1, ENVS))
    reached = np.where(ended, random.integers(STATES, size=ended.shape), states[1:])
    rewards = random.normal(size=ended.shape)
    return SimpleNamespace(
        **{
            name: torch.tensor(column, dtype=torch.bool if column.dtype == bool else torch.float32)
            for name, column in {
                "states": states,
                "reached": reached,
                "rewards": rewards,
                "terminated": terminated,
                "truncated": ended & ~terminated,
            }.items()
        }
    )


def enter(keeper, model, data, start, stop, iteration):
    seen, span = data.states[start : stop + 1, :, None], slice(start, stop)
    steps = Transitions(data.rewards[span], data.terminated[span], data.truncated[span])
    rollout = Rollout(seen, seen[:-1], steps, torch.empty(0), steps.rewards)
    values = model.value(seen[:-1]), model.value(data.reached[span, :, None])
    keeper.enter(model, rollout, seen[:-1].flatten(0, 1), *values, iteration)


def whole_returns(data, gamma, guess, start=0, stop=LENGTH):
    """Totals by state. `guess(t, state)` stands for what follows a time limit, or the last step."""
    totals = Counter()
    for env in range(ENVS):
        for first in range(start, stop):
            total, weight = 0.0, 1.0
            for t in range(first, stop):
                total, weight = total + weight * data.rewards[t, env].item(), weight * gamma
                if data.terminated[t, env]:
                    break
                if data.truncated[t, env] or t == stop - 1:
                    total += weight * guess(t, data.reached[t, env]).item()
                    break
            totals[data.states[first, env].item()] += total
    return totals


def by_state(ledger, table):
    taken = ledger.placed_at > 0
    return dict(zip(ledger.anchors[taken, 0].tolist(), table.sum(0)[taken].tolist(), strict=True))


def keeper_of(envs=ENVS):
    return Bookkeeper(ReturnTable(1), envs, 1)


@settings(max_examples=40)
@given(
    cuts=st.sets(st.integers(1, LENGTH - 1), max_size=LENGTH),
    gamma=st.sampled_from([0.0, 0.9, 1.0]),
    ending=st.sampled_from([0.0, 0.15, 0.6]),
    seed=st.integers(0, 1000),
)
def test_totals_are_whole_returns_however_rollouts_cut_them_and_critics_change(
    cuts, gamma, ending, seed
):
    data, keeper, edges = experience(seed, ending), keeper_of(), [0, *sorted(cuts), LENGTH]
    tables = 5 * torch.randn(len(edges), STATES, generator=torch.Generator().manual_seed(seed))
    for index, span in enumerate(pairwise(edges)):
        model = critic(lambda states, table=tables[index]: table[states.long()], gamma)
        enter(keeper, model, data, *span, iteration=100 + index)

    def guess(t, state):
        return tables[np.searchsorted(edges, t, "right") - 1, int(state)]

    ledger = keeper.ledger
    expected = whole_returns(data, gamma, guess)
    assert by_state(ledger, ledger.totals) == pytest.approx(expected, abs=1e-3)
    assert by_state(ledger, ledger.visits) == Counter(data.states[:-1].flatten().tolist())

    # The weight of the guesses at time limits is the return of a reward of gamma at each.
    data.rewards = gamma * data.truncated
    at_limits = sum(whole_returns(data, gamma, lambda *_: torch.zeros(())).values())
    assert ledger.guessed.sum() == pytest.approx(at_limits, abs=1e-3)


def test_nothing_is_owed_to_episodes_that_a_replaced_runner_dropped():
    first, second, keeper = experience(0, 0.1), experience(1, 0.1), keeper_of()
    second.states[0] = (first.states[-1] + 1) % STATES
    model, expected = critic(lambda states: states - 2, 0.9), Counter()
    for iteration, data in enumerate((first, second), start=100):
        enter(keeper, model, data, 0, LENGTH, iteration)
        expected.update(whole_returns(data, 0.9, lambda _, state: state - 2))
    assert by_state(keeper.ledger, keeper.ledger.totals) == pytest.approx(expected, abs=1e-3)


def test_the_recent_blocks_span_the_last_part_of_the_run():
    data, keeper, model = experience(0, 0.1), keeper_of(), critic(torch.zeros_like, 0.9)
    for iteration in range(1, 601):
        enter(keeper, model, data, 0, 1, iteration)
        if iteration % 200 == 0:
            blocks = keeper.ledger.recent_blocks()
            covered = keeper.ledger.visits[blocks].sum() / ENVS / iteration
            assert covered == pytest.approx(WINDOW, rel=0.15)
            assert len(blocks) > books.BLOCKS / 2
            assert (keeper.ledger.opened_at[blocks].diff() > 0).all()


def test_returns_are_carried_to_the_anchor_along_the_critics_slope(monkeypatch):
    monkeypatch.setattr(books, "ANCHORS", 4)
    data, keeper = experience(0, 0.0), keeper_of()
    data.states = torch.rand(LENGTH + 1, ENVS, generator=torch.Generator().manual_seed(0))
    data.rewards = 3 * data.states[:-1] + 0.5
    enter(keeper, critic(lambda x: 3 * x, 0.0), data, 0, LENGTH, 1)
    ledger = keeper.ledger
    means = ledger.totals.sum(0) / ledger.visits.sum(0)
    torch.testing.assert_close(means.float(), 3 * ledger.anchors[:, 0] + 0.5)


def test_cells_follow_the_policy_when_it_moves_on(monkeypatch):
    monkeypatch.setattr(books, "ANCHORS", 16)
    data, keeper, model = experience(0, 0.0), keeper_of(), critic(torch.zeros_like, 0.0)
    generator = torch.Generator().manual_seed(0)
    for iteration in range(1, 80):
        data.states = torch.rand(LENGTH + 1, ENVS, generator=generator) + 10 * (iteration > 20)
        data.rewards = torch.full_like(data.rewards, 7.0 * (iteration > 20))
        enter(keeper, model, data, 0, LENGTH, iteration)
    ledger = keeper.ledger
    assert (ledger.anchors > 10).sum() >= 14
    torch.testing.assert_close(ledger.totals, 7 * ledger.visits)


def test_nearest_is_scipys():
    generator = torch.Generator().manual_seed(0)
    points, anchors = (torch.randn(count, 3, generator=generator) for count in (600, 40))
    assert nearest(points, anchors).tolist() == cdist(points, anchors).argmin(1).tolist()


def test_each_observation_is_its_own_nearest_far_from_the_origin():
    """As observations lie when they are not normalised."""
    anchors = 1000 + torch.arange(50.0)[:, None] / 10
    assert nearest(anchors, anchors).tolist() == list(range(50))


def test_a_late_correction_stands_in_a_block_where_its_cell_was_visited():
    data, keeper = experience(0, 0.0), keeper_of()
    data.states[1:] = data.reached[:] = 1
    data.states[0] = 0
    for t in range(LENGTH):  # each of these early iterations opens a block
        enter(keeper, critic(lambda states: states, 0.99), data, t, t + 1, iteration=t + 1)
        assert keeper.ledger.totals[keeper.ledger.visits == 0].abs().max() == 0
