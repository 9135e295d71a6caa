"""The replay ring: what it holds, its windows, and their advantages."""

import numpy as np
import pytest
import torch
from helpers import loop_ugtc
from hypothesis import given, settings
from hypothesis import strategies as st
from test_off_policy import learning, trainer_of
from toy_envs import AnySpaces, unit_box

from rllib_ugtc.core.advantages.estimators import Transitions
from rllib_ugtc.core.data.replay import Replay
from rllib_ugtc.core.data.rollout import Rollout

CPU = torch.device("cpu")


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


class Tape:
    """Envs that show (env, episode, time), take their time as the action, and are paid for both."""

    def __init__(self, envs, ending=0.2, seed=0):
        self.envs, self.ending, self.random = envs, ending, np.random.default_rng(seed)
        self.time, self.episodes = 0, np.zeros(envs)
        self.ends = {}  # by env and time

    def observe(self):
        return np.stack([np.arange(self.envs), self.episodes, np.full(self.envs, self.time)], 1)

    def restart(self):
        """As when a runner is replaced: no step says that the episodes ended."""
        self.episodes += 1
        for env in range(self.envs):
            self.ends.setdefault((env, self.time - 1), "truncated")

    def rollout(self, length):
        observations, finals = [self.observe()], [[] for _ in range(self.envs)]
        ended = self.random.random((length, self.envs)) < self.ending
        terminated = ended & (self.random.random(ended.shape) < 0.5)
        for t in range(length):
            self.time += 1
            for env in np.flatnonzero(ended[t]):
                self.ends[env, self.time - 1] = "terminated" if terminated[t, env] else "truncated"
                if not terminated[t, env]:
                    finals[env].append(self.observe()[env])
            self.episodes += ended[t]
            observations.append(self.observe())
        seen = torch.tensor(np.array(observations), dtype=torch.float32)
        rewards = seen[:-1, :, 2] + seen[:-1, :, 0] / 8
        steps = Transitions(rewards, torch.tensor(terminated), torch.tensor(ended & ~terminated))
        final = torch.tensor(np.array([r for rows in finals for r in rows]), dtype=torch.float32)
        return Rollout(seen, seen[:-1, :, 2:], steps, final.view(-1, 3), rewards)


def filled(tape, rows, *lengths):
    replay = Replay(rows * tape.envs, tape.envs, 3, 1, CPU)
    for length in lengths:
        replay.add(tape.rollout(length))
    return replay


def places(replay):
    """Every (env, time) that the replay serves."""
    seen = replay.transitions((2000,), seeded()).observations
    return {(env, time) for env, _, time in seen.long().tolist()}


def check_windows(replay, tape, length):
    windows, real = replay.windows(length, 30, seeded())
    seen, reached = windows.observations.long().tolist(), windows.next_observations.long().tolist()
    terminated, truncated = windows.steps.terminated.tolist(), windows.steps.truncated.tolist()
    for column in range(30):
        env, episode, start = seen[0][column]
        assert tape.time - len(replay.rows) <= start < tape.time
        time, over = start - 1, False
        for t in range(length):
            assert real[t, column] == (not over)
            time += not over
            ending = tape.ends.get((env, time), "truncated" if time == tape.time - 1 else None)
            over = ending is not None
            assert seen[t][column] == [env, episode, time]
            assert terminated[t][column] == (ending == "terminated")
            assert truncated[t][column] == (ending == "truncated")
            assert ending == "terminated" or reached[t][column] == [env, episode, time + 1]
    assert torch.equal(windows.actions[..., 0], windows.observations[..., 2])


@settings(max_examples=80)
@given(
    envs=st.integers(1, 4),
    rows=st.integers(1, 20),
    rollouts=st.lists(st.tuples(st.integers(1, 25), st.booleans()), min_size=1, max_size=5),
    length=st.integers(1, 12),
    ending=st.sampled_from([0.0, 0.1, 0.5, 1.0]),
    seed=st.integers(0, 1000),
)
def test_no_window_crosses_an_episodes_end_another_env_or_the_write_position(
    envs, rows, rollouts, length, ending, seed
):
    tape = Tape(envs, ending, seed)
    replay = filled(tape, rows)
    for steps, restarted in rollouts:
        if restarted:
            tape.restart()
        replay.add(tape.rollout(steps))
        check_windows(replay, tape, length)


@pytest.mark.parametrize("lengths", [(3,), (4, 4), (5, 5, 3), (30,)], ids=str)
def test_transitions_are_the_newest_ones_and_each_is_whole(lengths):
    tape = Tape(3)
    replay = filled(tape, 8, *lengths)
    times = range(max(tape.time - 8, 0), tape.time)
    assert places(replay) == {(env, time) for env in range(3) for time in times}
    seen, actions, reached, steps = replay.transitions((200,), seeded())
    assert torch.equal(actions[:, 0], seen[:, 2])
    assert torch.equal(steps.rewards, seen[:, 2] + seen[:, 0] / 8)
    assert ((reached - seen)[~steps.terminated] == torch.tensor([0, 0, 1])).all()


@pytest.mark.parametrize("rows", [3, 8, 11, 13, 40])
@pytest.mark.parametrize("written", [5, 8, 13, 16])
def test_a_saved_replay_loads_into_any_capacity_and_goes_on(written, rows):
    tape = Tape(2, ending=0.1)
    saved, replay = filled(tape, 8, written).state(), filled(tape, rows)
    replay.load(saved)
    for more in (0, 2, 7):
        if more:
            replay.add(tape.rollout(more))
        oldest = max(written - 8, tape.time - rows, 0)
        assert places(replay) == {(env, t) for env in range(2) for t in range(oldest, tape.time)}
        check_windows(replay, tape, 6)


def test_a_replay_of_the_same_capacity_draws_the_same_after_loading():
    replay, twin = filled(Tape(2), 8, 13), filled(Tape(2), 8)
    twin.load(replay.state())
    assert torch.equal(*(r.transitions((50,), seeded()).observations for r in (replay, twin)))


@pytest.mark.parametrize("length", [1, 4, 12])
def test_window_advantages_are_the_papers_on_each_windows_own_steps(length):
    env_config = {"observations": unit_box(3), "actions": unit_box(1)}
    options = {"env_config": env_config, "advantage_window": length, "gamma": 0.9}
    with learning(0, "ugtc-td3", AnySpaces, **options) as algorithm:
        trainer, rates = trainer_of(algorithm), algorithm.settings.rates(0)
    model, replay = trainer.model, filled(Tape(3), 400, 400)
    seen = replay.transitions((500,), seeded())
    model.observations.update(seen.observations)
    model.returns.update(seen.steps.rewards / 100)
    model.critics.typical_disagreement.fill_(0.4)

    def values(observations):
        return model.returns.restore(model.critics(model.inputs(observations)))[..., None]

    windows, real = replay.windows(length, 6, seeded())
    expected, steps = [], windows.steps
    for column, count in enumerate(real.sum(0).tolist()):
        own = slice(count), slice(column, column + 1)
        advantages, _ = loop_ugtc(
            steps.rewards[own],
            values(windows.observations[:count, column]),
            values(windows.next_observations[:count, column]),
            steps.terminated[own],
            steps.truncated[own],
            gamma=0.9,
            typical=0.4 * model.returns.scale.item(),
        )
        inputs = model.inputs(windows.observations[:count, column]).T
        expected += zip(inputs, windows.actions[:count, column], advantages[:, 0], strict=True)

    columns, estimate = trainer.advisor.advise(model, replay, 6 * length, rates, seeded())
    found, matched = estimate.advantages[0], set()
    for column, advantage in zip(columns.T, found.tolist(), strict=True):
        matches = {
            index
            for index, (inputs, action, value) in enumerate(expected)
            if torch.equal(column[:4], torch.cat([inputs, action]))
            and advantage == pytest.approx(value, rel=1e-4)
        }
        assert matches
        matched |= matches
    assert len(matched) == len(expected)
    torch.testing.assert_close(columns[-1], ((found - found.mean()) / found.std(False)).relu())
