"""RLlib's episode callbacks, and the metrics that they log."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import running, same, small_config, trained, weights, weights_after
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from toy_envs import Clock, Constant

from rllib_ugtc import InputError
from rllib_ugtc.envs.batches import CartPoles
from rllib_ugtc.rllib import episodes
from rllib_ugtc.rllib.hooks import RUNNER_HOOKS


class Talking(Clock):
    def step(self, action):
        return *super().step(action)[:4], {"time": self.time}


def recording(calls):
    """A function for each hook, which notes what it is shown."""

    def note(hook, *, env_runner, metrics_logger, episode=None, samples=(), **more):
        seen = [hook, sorted(more), more.get("env_index"), [len(each) for each in samples]]
        if episode is not None and episode.is_reset:
            seen += [episode.t, episode.get_observations(-1).tolist(), episode.get_infos(-1)]
            seen += [episode.get_return(), bool(episode.is_truncated)]
            seen += [more["env"].envs[0].unwrapped.length]
        calls.append(seen + [len(chunk) for chunk in more.get("prev_episode_chunks", [])])

    return {hook: lambda hook=hook, **given: note(hook, **given) for hook in RUNNER_HOOKS}


def as_class(functions):
    return type("Watcher", (RLlibCallback,), {k: staticmethod(f) for k, f in functions.items()})


@pytest.mark.parametrize("form", ["class", "functions"])
def test_hooks_see_what_stock_rllibs_runner_shows_them(form):
    ours, theirs, env_config = [], [], {"length": 11}
    config = small_config(env=Talking, env_config=env_config, num_envs_per_env_runner=1)
    if form == "class":
        config.callbacks(as_class(recording(ours)))
    else:
        config.callbacks(**recording(ours))
    stock = PPOConfig().environment(Talking, env_config=env_config).callbacks(**recording(theirs))
    runner = SingleAgentEnvRunner(config=stock.env_runners(num_env_runners=0))
    with running(config.build_algo()) as algorithm, running(runner):
        for _ in range(3):
            algorithm.train()
            runner.sample(num_timesteps=8)
    assert {call[0] for call in ours} == set(RUNNER_HOOKS)
    assert ours == theirs


def log_ends(*, episode, metrics_logger, env_runner, **_):
    metrics_logger.log_value("last_time", episode.get_infos(-1)["time"], reduce="max")
    metrics_logger.log_value(("ends", str(env_runner.worker_index)), 1, reduce="sum")
    metrics_logger.log_value("all_ends", 1, reduce="lifetime_sum")
    metrics_logger.log_value("judged", env_runner.config.in_evaluation, window=5)


def test_custom_metrics_reach_the_results_and_on_train_result():
    shown = []
    config = small_config(env=Talking, evaluation_interval=2, evaluation_duration=2)
    config.callbacks(
        on_episode_end=log_ends,
        on_train_result=lambda *, result, **_: shown.append(result["env_runners"]["ends"]["0"]),
    )
    with running(config.build_algo()) as algorithm:
        first, second = algorithm.train(), algorithm.train()
    ends = [result["env_runners"]["num_episodes"] for result in (first, second)]
    assert shown == [result["env_runners"]["ends"]["0"] for result in (first, second)] == ends
    training, evaluation = second["env_runners"], second["evaluation"]["env_runners"]
    assert (training["last_time"], training["all_ends"], training["judged"]) == (6, sum(ends), 0)
    assert (evaluation["last_time"], evaluation["judged"]) == (8, 1)


def test_watching_changes_nothing_that_is_learned():
    task = {"env": "Pendulum-v1", "env_config": {"max_episode_steps": 5}}
    watched = weights_after(3, **task, callbacks_class=Idle)
    assert same(watched, weights_after(3, **task))


class Idle(RLlibCallback):
    def on_episode_step(self, **_):
        pass


def test_only_a_runners_hook_takes_episode_mode():
    with trained(0, callbacks_on_train_result=print) as algorithm:
        assert isinstance(algorithm.env_runner.env, CartPoles)
    with trained(0, callbacks_class=Idle) as algorithm:
        assert isinstance(algorithm.env_runner.env, gym.vector.SyncVectorEnv)


def test_rewards_that_a_hook_rewrites_are_learned_from_and_not_reported():
    def triple(*, samples, **_):
        for episode in samples:
            episode.set_rewards(new_data=3 * episode.get_rewards())

    with trained(1, env=Constant, callbacks_on_sample_end=triple) as algorithm:
        assert algorithm.train()["env_runners"]["episode_return_mean"] == 4
        assert same(weights(algorithm), weights_after(2, env=Constant, env_config={"reward": 3}))


def test_any_other_change_to_a_sample_is_refused():
    def blank(*, samples, **_):
        samples[0].set_observations(new_data=np.ones(1, np.float32), at_indices=0)

    with (
        trained(0, env=Constant, callbacks_on_sample_end=blank) as algorithm,
        pytest.raises(InputError, match="on_sample_end changes the episodes"),
    ):
        algorithm.train()


@pytest.mark.parametrize("callbacks", [RLlibCallback, Idle])
def test_a_curriculum_can_rebuild_the_envs(callbacks):
    def harder(runner):
        runner.config.environment(env_config={"length": 8})
        runner.make_env()

    with trained(1, env=Constant, env_config={"length": 2}, callbacks_class=callbacks) as algorithm:
        algorithm.env_runner_group.foreach_env_runner(harder)
        assert algorithm.train()["env_runners"]["episode_len_max"] == 8


def test_an_episode_that_evaluation_cuts_ends_for_the_hooks_too():
    ends = []
    settings = {"evaluation_max_episode_steps": 7, "evaluation_duration": 2}
    config = small_config(env=Constant, env_config={"ending": None}, **settings)
    config.callbacks(on_episode_end=lambda *, episode, **_: ends.append(episode.t))
    with running(config.build_algo()) as algorithm:
        algorithm.evaluate()
    assert ends == [7, 7]


def test_in_evaluation_hooks_see_only_the_episodes_that_are_scored():
    ends, sampled = [], []
    config = small_config(
        env=Clock, env_config={"length": -39, "stride": 10}, evaluation_duration=3
    )
    config.callbacks(
        on_episode_end=lambda *, episode, **_: ends.append(episode.t),
        on_sample_end=lambda *, samples, **_: sampled.extend(map(len, samples)),
    )
    with running(config.build_algo()) as algorithm:
        algorithm.evaluate()
    assert ends == sampled == [1, 11, 21]


def test_a_very_long_episode_keeps_only_its_last_chunks(monkeypatch):
    kept = []
    monkeypatch.setattr(episodes, "MAX_KEPT_STEPS", 16)
    config = small_config(env=Constant, env_config={"length": 44}, num_envs_per_env_runner=1)
    config.callbacks(
        on_episode_end=lambda *, prev_episode_chunks, **_: kept.extend(prev_episode_chunks)
    )
    with running(config.build_algo()) as algorithm:
        for _ in range(6):
            algorithm.train()
    assert [chunk.t for chunk in kept] == [32, 40]
