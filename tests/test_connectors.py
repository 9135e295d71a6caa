"""Users' ConnectorV2s. Each learns exactly as the Gymnasium wrapper that does the same."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import running, same, small_config, trained, ugtc, weights, weights_after
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import (
    FlattenObservations,
    MeanStdFilter,
    PrevActionsPrevRewards,
)
from ray.rllib.connectors.env_to_module.observation_preprocessor import (
    SingleAgentObservationPreprocessor,
)
from ray.rllib.examples.connectors.classes.count_based_curiosity import CountBasedCuriosity
from toy_envs import Constant, Follow, unit_box

from rllib_ugtc import UGTC, InputError, load_agent

SHORT = {"env": "CartPole-v1", "env_config": {"max_episode_steps": 13}}


def with_square(observation):
    return np.concatenate([observation, observation**2])


class Squares(SingleAgentObservationPreprocessor):
    def recompute_output_observation_space(self, *_):
        return unit_box(2)

    def preprocess(self, observation, episode):
        return with_square(observation)


class SquaresInBatch(Squares):
    """Leaves the episodes alone."""

    def __call__(self, *, batch, episodes, **_):
        for episode in episodes:
            self.add_batch_item(batch, "obs", with_square(episode.get_observations(-1)), episode)
        return batch


class SquaresForLearner(ConnectorV2):
    def __call__(self, *, batch, episodes, **_):
        for episode in episodes:
            items = list(map(with_square, episode.get_observations(slice(0, len(episode)))))
            self.add_n_batch_items(batch, "obs", items, len(episode), episode)
        return batch


class Mirror(ConnectorV2):
    def __call__(self, *, batch, **_):
        self.foreach_batch_item_change_in_place(batch, "actions", lambda action, *_: 1 - action)
        return batch


class Doubled(ConnectorV2):
    def __call__(self, *, batch, episodes, **_):
        for episode in episodes:
            episode.set_rewards(new_data=2 * episode.get_rewards())
        return batch


class DoubledInBatch(ConnectorV2):
    def __call__(self, *, batch, episodes, **_):
        for e in episodes:
            self.add_n_batch_items(batch, "rewards", 2 * e.get_rewards(), len(e), e)
        return batch


def making(*kinds):
    return lambda *_: [kind() for kind in kinds]


def squared(_):
    return gym.wrappers.TransformObservation(Follow(), with_square, unit_box(2))


def mirrored(_):
    return gym.wrappers.TransformAction(gym.make("CartPole-v1"), lambda a: 1 - a, None)


@pytest.mark.parametrize(
    ("env", "connectors", "wrapped"),
    [
        (Follow, {"env_to_module_connector": making(Squares)}, squared),
        (Follow, {"env_to_module_connector": making(SquaresInBatch)}, squared),
        (
            Follow,
            {
                "env_to_module_connector": making(SquaresInBatch),
                "learner_connector": making(SquaresForLearner),
            },
            squared,
        ),
        ("CartPole-v1", {"module_to_env_connector": making(Mirror)}, mirrored),
    ],
    ids=["in the episodes", "in the batch", "with a learner's twin", "actions"],
)
def test_a_connector_trains_and_evaluates_as_its_wrapper_does(env, connectors, wrapped):
    with trained(3, env=env, **connectors) as ours, trained(3, env=wrapped) as theirs:
        assert same(weights(ours), weights(theirs))
        assert ours.evaluate() == theirs.evaluate()


@pytest.mark.parametrize("connector", [Doubled, DoubledInBatch])
def test_a_learner_connectors_rewards_are_learned_from(connector):
    found = weights_after(3, env=Follow, learner_connector=making(connector))
    assert same(found, weights_after(3, env=Follow, env_config={"scale": 2}))
    assert not same(found, weights_after(3, env=Follow))


def test_they_reach_the_replay_too():
    config = small_config("ppo", Follow, learner_connector=making(Doubled)).to_dict()
    del config["num_epochs"]
    replays = []
    for changes in ({}, {"_learner_connector": None, "env_config": {"scale": 2}}):
        with running(UGTC(config | {"method": "sac"} | changes)) as algorithm:
            algorithm.train()
            replays.append(algorithm.snapshot().arrays["replay"])
    assert same(*replays)


@pytest.mark.parametrize(("column", "value"), [("actions", 0.5), ("actions_for_env", 8)])
def test_box_actions_are_within_one_and_those_for_the_env_in_its_units(column, value):
    taken = set()

    class Fixed(ConnectorV2):
        def __call__(self, *, batch, episodes, **_):
            assert all(abs(actions[0]) <= 1 for actions in batch["actions"].values())
            return batch | {column: {(e.id_,): [np.float32([value])] for e in episodes}}

    class Noting(Follow):
        def step(self, action):
            taken.add(action.item())
            return super().step(action)

    with trained(0, env=Noting, module_to_env_connector=making(Fixed)) as algorithm:
        taken.clear()
        algorithm.train()
    assert taken == {8}


def with_history(*_):
    return [PrevActionsPrevRewards(n_prev_rewards=3, n_prev_actions=1), FlattenObservations()]


def test_rllibs_own_connectors_look_back_across_rollouts_and_checkpoints(tmp_path):
    config = small_config(**SHORT).training(learner_connector=making(CountBasedCuriosity))
    config.env_runners(env_to_module_connector=with_history, episode_lookback_horizon=3)
    with running(config.build_algo()) as algorithm:
        algorithm.train()
        algorithm.save_to_path(tmp_path)
        expected = algorithm.env_runner.collect(1).rollout.observations
    assert expected.shape[2] == 4 + 3 + 2
    assert expected[0, :, -3:].sum() == 4 * 3  # the rewards from before the rollout
    with running(Algorithm.from_checkpoint(str(tmp_path))) as restored:
        assert (restored.env_runner.collect(1).rollout.observations == expected).all()


class Counting(SingleAgentObservationPreprocessor):
    """Shows how many observations training has seen."""

    count = 0

    def __call__(self, *, explore, **others):
        self.explore = explore
        return super().__call__(explore=explore, **others)

    def preprocess(self, observation, episode):
        self.count += self.explore
        return np.float32([self.count])

    def get_state(self, *_, **__):
        return {"count": self.count}

    def set_state(self, state):
        self.count = state["count"]


def test_a_connectors_state_reaches_checkpoints_and_evaluation(tmp_path):
    judged = set()

    def note(*, episode, env_runner, **_):
        if env_runner.config.in_evaluation:
            judged.add(episode.get_observations(-1).item())

    code = {"env_to_module_connector": making(Counting), "callbacks_on_episode_step": note}
    with trained(1, env=Constant, **code) as algorithm:
        algorithm.save_to_path(tmp_path)
    with running(UGTC.from_checkpoint(tmp_path, **code)) as restored:
        restored.evaluate()
    assert judged == {4 * (8 + 3)}  # each env's steps and resets


def test_a_policy_never_acts_without_its_connectors_unasked(tmp_path):
    with trained(1, env=Follow, env_to_module_connector=making(Squares), run_dir=tmp_path) as run:
        expected = run.get_module().agent.act([0.5, 0.25])
        with pytest.raises(InputError, match="Squares"):
            run.agent()
    for door in (load_agent, UGTC.from_checkpoint):
        with pytest.raises(InputError, match="Squares"):
            door(tmp_path)
    for command in ("evaluate", "resume"):
        status, _, err = ugtc(command, tmp_path)
        assert (status, "Squares" in err) == (2, True)
    assert load_agent(tmp_path, without_connectors=True).act([0.5, 0.25]) == expected


def test_going_on_without_a_learner_connector_is_told(tmp_path, caplog):
    with trained(1, env=Follow, learner_connector=making(Doubled)) as algorithm:
        algorithm.save_to_path(tmp_path)
    assert Follow.action_space.contains(load_agent(tmp_path).act([0.5]))
    UGTC.from_checkpoint(tmp_path).stop()
    assert "trained with Doubled, and this run goes on without" in caplog.text


class Masking(ConnectorV2):
    def __call__(self, *, batch, **_):
        return batch | {"action_mask": []}


class Forgetful(ConnectorV2):
    def __call__(self, **_):
        pass


class Ending(ConnectorV2):
    def __call__(self, *, batch, episodes, **_):
        episodes[0].is_terminated = True
        return batch


class Rebinning(Mirror):
    def recompute_output_action_space(self, *_):
        return gym.spaces.Discrete(5)


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"env_to_module_connector": making(MeanStdFilter)}, "MeanStdFilter.*normalize_obs"),
        ({"env_to_module_connector": making(Masking)}, "Masking writes the column 'action_mask'"),
        ({"env_to_module_connector": making(Counting), "num_env_runners": 1}, "Counting has a st"),
        ({"module_to_env_connector": making(Rebinning)}, "Rebinning changes the action space"),
        ({"module_to_env_connector": making(Forgetful)}, "Forgetful returned None"),
        ({"learner_connector": making(Ending)}, "Ending changes the episodes"),
        ({"learner_connector": making(SquaresForLearner)}, "SquaresForLearner gives other obs"),
    ],
)
def test_what_would_have_no_effect_is_refused_by_name(settings, told):
    with pytest.raises(InputError, match=told):
        weights_after(1, env=Follow, **settings)
