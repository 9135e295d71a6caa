"""`attach`: our critics inside RLlib's own PPO."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import loop_gae, running, same
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.core import Columns
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.examples.envs.classes.action_mask_env import ActionMaskEnv
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole
from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule
from ray.rllib.examples.rl_modules.classes.random_rlm import RandomRLModule
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rllib_ugtc import InputError, UGTCConfig, attach
from rllib_ugtc.core.algorithms.policy_gradient import PolicyGradient
from rllib_ugtc.core.models.critic_model import CriticModel
from rllib_ugtc.envs.tabular.env import grid_env
from rllib_ugtc.rllib.instance import connect, shut_down
from rllib_ugtc.rllib.stock import CriticLearner, CriticRLModule, with_critics
from rllib_ugtc.rllib.stock.connector import ESTIMATE

ID = "default_policy"


@pytest.fixture(scope="module")
def cluster():
    started = connect(cpus=4)
    yield
    if started:
        shut_down()


def ppo(env="CartPole-v1", batch=200, envs=4, **training):
    training = {"num_epochs": 2, "minibatch_size": 100, "lr": 1e-3} | training
    return (
        PPOConfig()
        .environment(env)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=envs)
        .training(train_batch_size_per_learner=batch, **training)
        .rl_module(model_config={"fcnet_hiddens": [32]})
        .debugging(seed=0)
    )


def two_policies(config):
    return config.environment(MultiAgentCartPole, env_config={"num_agents": 2}).multi_agent(
        policies={"p0", "p1"}, policy_mapping_fn=lambda agent, *_, **__: f"p{agent}"
    )


def parts(config):
    """An env runner and a Learner with the same weights, which need no Ray instance."""
    runner = SingleAgentEnvRunner(config=config)
    learner = config.build_learner(env=None, spaces=runner.get_spaces())
    runner.module.set_state(learner.module[ID].get_state())
    return runner, learner


def update(learner, episodes):
    """Gives the train batch as PPO's loss saw it."""
    seen = {}

    def watch(*, batch, **kwargs):
        seen.update(batch)
        return type(learner).compute_loss_for_module(learner, batch=batch, **kwargs)

    learner.compute_loss_for_module = watch
    learner.update(episodes=copy.deepcopy(episodes))
    return seen


def advantages(batch):
    return batch[Columns.ADVANTAGES][batch[Columns.LOSS_MASK]]


def warmed_up(config):
    runner, learner = parts(config)
    update(learner, runner.sample())
    runner.module.set_state(learner.module[ID].get_state())
    return runner, learner


def episodes_of(rollout):
    """The fast path's rollout as RLlib's episodes, one env after another."""
    finals, steps = iter(rollout.final_observations), rollout.steps
    length, envs = steps.rewards.shape
    for env in range(envs):
        start = 0
        for t in range(length):
            terminated, truncated = bool(steps.terminated[t, env]), bool(steps.truncated[t, env])
            if terminated or truncated or t == length - 1:
                last = next(finals) if truncated else rollout.observations[t + 1, env]
                span, count = slice(start, t + 1), t + 1 - start
                yield SingleAgentEpisode(
                    observations=[x.numpy() for x in (*rollout.observations[span, env], last)],
                    actions=[0] * count,
                    rewards=steps.rewards[span, env].tolist(),
                    terminated=terminated,
                    truncated=truncated and not terminated,
                    extra_model_outputs={
                        Columns.ACTION_LOGP: [np.float32(-0.7)] * count,
                        Columns.ACTION_DIST_INPUTS: [np.zeros(2, np.float32)] * count,
                    },
                    len_lookback_buffer=0,
                ).to_numpy()
                start = t + 1


@pytest.mark.parametrize("method", ["ugtc", "lt", "ugtc-lt"])
def test_the_advantages_equal_the_fast_paths_on_the_same_episodes(method, monkeypatch):
    """The fast path's third rollout, from its critics. A chain is held still: the two paths draw
    other minibatches and noise. So are the normalisers, whose order of rows differs."""
    still = {"critic_lr": 1e-12} if "lt" in method else {}
    seen, load = {}, PolicyGradient._load
    real_update = PolicyGradient.update

    def watch_update(self, rollout, *arguments):
        seen.update(rollout=rollout, state=copy.deepcopy(self.model.state_dict()))
        return real_update(self, rollout, *arguments)

    def watch_load(self, *arguments):
        load(self, *arguments)
        seen["advantages"] = self._columns[:, 0].clone()

    monkeypatch.setattr(PolicyGradient, "update", watch_update)
    monkeypatch.setattr(PolicyGradient, "_load", watch_load)
    fast = UGTCConfig(f"{method}-ppo", preset=False).environment("CartPole-v1")
    sizes = {"num_envs_per_env_runner": 4, "rollout_fragment_length": 50}
    fast.update_from_dict({"env_config": {"max_episode_steps": 20}, "gamma": 0.9, "lr": 1e-4})
    fast.update_from_dict(sizes | still)
    with running(fast.build_algo()) as algorithm:
        algorithm.train()
        algorithm.train()
        monkeypatch.setattr(
            "rllib_ugtc.core.networks.normalizer.Normalizer.update", lambda *_: None
        )
        algorithm.train()
    rollout = seen["rollout"]
    assert rollout.steps.terminated.any() and rollout.steps.truncated.any()
    expected = seen["advantages"].view(50, 4).T.flatten()

    def stock(episodes):
        _, learner = parts(attach(ppo(gamma=0.9, lambda_=0.95), method, **still))
        model = learner.module[ID].critic_model
        model.load_state_dict({name: seen["state"][name] for name in model.state_dict()})
        return advantages(update(learner, episodes))

    episodes = list(episodes_of(rollout))
    torch.testing.assert_close(stock(episodes), expected, atol=1e-4, rtol=0)
    for episode in episodes:  # the control: time limits that do not bootstrap
        episode.is_terminated, episode.is_truncated = episode.is_done, False
    assert not torch.allclose(stock(episodes), expected, atol=1e-2)


def test_the_env_runners_compute_the_advantages_that_the_learner_would(monkeypatch):
    config = attach(ppo().environment(env_config={"max_episode_steps": 15}), "ugtc")
    runner, learner = warmed_up(config)
    episodes, before = runner.sample(), learner.get_state()
    bare = copy.deepcopy(episodes)
    for episode in bare:
        del episode.extra_model_outputs[ESTIMATE]
    expected = advantages(update(learner, bare))
    learner.set_state(before | {"weights_seq_no": 0})
    monkeypatch.setattr(CriticModel, "estimate", None)
    torch.testing.assert_close(advantages(update(learner, episodes)), expected)


def test_rewards_that_change_after_sampling_are_the_ones_that_count():
    runner, learner = warmed_up(attach(ppo(), "ugtc", normalize_advantages=False))
    episodes = runner.sample()
    for episode in episodes:
        episode.set_rewards(new_data=episode.get_rewards() - 100)
    assert advantages(update(learner, episodes)).max() < 0


def test_a_recurrent_modules_padded_batch_gets_gae_on_each_episode():
    config = attach(ppo(gamma=0.9, lambda_=0.7), "lt", normalize_advantages=False)
    config.rl_module(model_config={"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 6})
    runner, learner = warmed_up(config)
    episodes = runner.sample()
    batch, module, expected = update(learner, episodes), learner.module[ID], []
    for episode in episodes:
        values = module.compute_values({Columns.OBS: episode.get_observations()})[:, None]
        last = (np.arange(len(episode)) == len(episode) - 1)[:, None]
        ends = last & episode.is_terminated, last & (not episode.is_terminated)
        rewards = episode.get_rewards()[:, None]
        expected.append(loop_gae(rewards, values[:-1], values[1:], *ends, 0.9, 0.7)[:, 0])
    found = advantages(batch) * module.critic_model.returns.scale
    assert batch[Columns.LOSS_MASK].ndim == 2
    np.testing.assert_allclose(found, np.concatenate(expected), atol=1e-4)


class Structured(gym.Env):
    """One step, which pays the number of its cue."""

    observation_space = gym.spaces.Dict(
        {"cue": gym.spaces.Discrete(4), "noise": gym.spaces.Box(-1, 1, (2,))}
    )
    action_space = gym.spaces.Discrete(3)

    def __init__(self, config=None):
        self.observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        self.now = self.observation_space.sample()
        return self.now, {}

    def step(self, action):
        return self.now, float(self.now["cue"]), True, False, {}


class ActorOnly(TorchRLModule):
    motto = "no value head"

    def setup(self):
        self.logits = torch.nn.Embedding(4, 3)

    def _forward(self, batch, **_):
        return {Columns.ACTION_DIST_INPUTS: self.logits(batch[Columns.OBS]["cue"].long())}


@pytest.mark.parametrize("own_module", [True, False])
def test_the_critics_read_dict_and_discrete_observations(own_module):
    config = ppo(Structured, batch=100, lr=1e-2, num_epochs=30)
    if own_module:
        config.rl_module(rl_module_spec=RLModuleSpec(ActorOnly))
    attach(config, "ugtc")
    if not own_module:
        config.env_runners(env_to_module_connector=lambda *_, **__: FlattenObservations())
    runner, learner = parts(config)
    for _ in range(3):
        episodes = runner.sample()
        batch = update(learner, episodes)
        runner.module.set_state(learner.module[ID].get_state())
    errors = (runner.module.compute_values(batch) - batch[Columns.REWARDS])[batch["loss_mask"]]
    assert errors.abs().max() < 0.3
    assert not own_module or runner.module.motto == ActorOnly.motto


def test_rllibs_module_for_action_masks_trains():
    spaces = {"action_space": gym.spaces.Discrete(40), "observation_space": gym.spaces.Box(-1, 1)}
    config = ppo(ActionMaskEnv).environment(env_config=spaces)  # it asserts that actions are legal
    config.rl_module(rl_module_spec=RLModuleSpec(ActionMaskingTorchRLModule))
    runner, learner = warmed_up(attach(config, "ugtc"))
    assert advantages(update(learner, runner.sample())).std() == pytest.approx(1)


class WithSquares(ConnectorV2):
    """Like frame stacking, it leaves the episodes as they are, so both pipelines need it."""

    def __init__(self, learner):
        super().__init__()
        self.learner = learner

    def recompute_output_observation_space(self, *_):
        return gym.spaces.Box(-np.inf, np.inf, (8,))

    def __call__(self, *, batch, episodes, **_):
        for episode in episodes:
            seen = episode.get_observations(slice(0, len(episode)) if self.learner else -1)
            both = np.concatenate([seen, seen**2], -1)
            if self.learner:
                self.add_n_batch_items(batch, Columns.OBS, both, len(both), episode)
            else:
                self.add_batch_item(batch, Columns.OBS, both, episode)
        return batch


def test_the_critics_read_what_the_users_connectors_make():
    config = attach(ppo(), "ugtc-lt")
    config.env_runners(env_to_module_connector=lambda *_, **__: WithSquares(False))
    config.learners(learner_connector=lambda *_: WithSquares(True))
    _, learner = warmed_up(config)
    normalizer = learner.module[ID].critic_model.observations
    mean_square = normalizer.variance[:4] + normalizer.mean[:4] ** 2
    torch.testing.assert_close(normalizer.mean[4:], mean_square, rtol=0.05, atol=0)


def test_the_parts_work_by_hand_and_with_the_users_learner_and_callback():
    class Counting(PPOTorchLearner):
        losses = 0

        def compute_loss_for_module(self, **kwargs):
            self.losses += 1
            return super().compute_loss_for_module(**kwargs)

    samples = []
    attached = ppo().learners(learner_class=Counting)
    attached.callbacks(on_sample_end=lambda **_: samples.append(1))
    by_hand = ppo().rl_module(rl_module_spec=with_critics(None, "ugtc", ensemble_size=2))
    by_hand.learners(learner_class=CriticLearner)
    (_, one), (_, other) = map(warmed_up, (attach(attached, ensemble_size=2), by_hand))
    assert one.losses == len(samples) == 1
    assert same(one.module[ID].get_state(), other.module[ID].get_state())


def test_a_stock_modules_weights_load_into_the_wrapped_one():
    (_, stock), (_, ours) = parts(ppo().debugging(seed=1)), parts(attach(ppo()))
    ours.module[ID].set_state(stock.module[ID].get_state())
    assert same(ours.module[ID].wrapped.get_state(), stock.module[ID].get_state())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: attach(UGTCConfig()), "needs RLlib's PPOConfig"),
        (lambda: attach(ppo(), "ugct"), "did you mean 'ugtc'"),
        (lambda: attach(ppo(), gamma=0.9), "gamma=0.9 .* on the PPOConfig"),
        (lambda: attach(ppo(), lambda_slwo=0.9), "did you mean 'lambda_slow'"),
        (lambda: attach(ppo(), lambda_slow=2), "lambda_slow=2 must"),
        (lambda: attach(ppo(), "ugtc", friction=0.5), "friction belongs to lt-ppo"),
        (lambda: attach(ppo(), fcnet_hiddens=[8]), "set ugtc_hiddens"),
        (lambda: parts(attach(ppo()).rl_module(rl_module_spec=RLModuleSpec())), "attach after"),
        (lambda: parts(attach(ppo()))[0].module.value_interval([0] * 4), "attach ugtc-lt"),
        (lambda: parts(attach(ppo(), "lt"))[0].module.value_interval([0] * 4), "for longer"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


def test_a_learner_that_would_leave_the_critics_untrained_is_refused(cluster):
    with pytest.raises(InputError, match="PPOTorchLearner was set after attach"):
        attach(ppo()).learners(learner_class=PPOTorchLearner).build_algo()


def last_result(config, iterations):
    with running(config.build_algo()) as algorithm:
        return [algorithm.train() for _ in range(iterations)][-1]


def test_it_learns_cartpole(cluster):
    """Acting at random scores 22."""
    config = attach(ppo(batch=1000, envs=16, num_epochs=5, minibatch_size=250, lr=5e-3), "ugtc")
    assert last_result(config, 7)["env_runners"]["episode_return_mean"] > 70


def test_two_policies_learn_each_with_its_own_critics(cluster):
    config = attach(ppo(batch=600, envs=8, num_epochs=5, minibatch_size=200, lr=5e-3), "ugtc-lt")
    result = last_result(two_policies(config), 8)
    assert min(result["env_runners"]["module_episode_returns_mean"].values()) > 45
    first, second = (result["learners"][name] for name in ("p0", "p1"))
    assert all(first[name] != second[name] for name in ("gate_mean", "chain_step_size"))


@pytest.mark.parametrize("frozen", [None, RLModuleSpec(), RLModuleSpec(RandomRLModule)])
def test_a_policy_that_is_not_trained_is_left_alone(frozen, cluster):
    config = two_policies(ppo(batch=100)).multi_agent(policies_to_train=["p0"])
    if frozen:
        config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs={"p1": frozen}))
    with running(attach(config, "ugtc-lt").build_algo()) as algorithm:
        before = copy.deepcopy(algorithm.learner_group.get_weights())
        algorithm.train()
        after = algorithm.learner_group.get_weights()
        assert isinstance(algorithm.get_module("p1"), CriticRLModule) == (frozen is None)
    assert same(before["p1"], after["p1"]) and not same(before["p0"], after["p0"])


def test_checkpoints_restore_everything(cluster, tmp_path):
    def continued(algorithm):
        algorithm.learner_group.update(episodes=copy.deepcopy(episodes))
        state = algorithm.learner_group.get_state()["learner"]
        return state["rl_module"][ID] | state["critic_updates"][ID]

    config = attach(ppo(batch=100, use_kl_loss=False), "ugtc-lt")  # RLlib saves no KL coefficient
    with running(config.build_algo()) as algorithm:
        for _ in range(8):
            algorithm.train()
        algorithm.save_to_path(tmp_path)
        saved, episodes = algorithm.get_module().get_state(), algorithm.env_runner.sample()
        interval, expected = algorithm.get_module().value_interval([0] * 4), continued(algorithm)
    assert saved["rllib_ugtc.model.returns.mean"].dtype == np.float64
    module = RLModule.from_checkpoint(tmp_path / "learner_group/learner/rl_module" / ID)
    assert module.value_interval([0] * 4) == interval
    with running(Algorithm.from_checkpoint(tmp_path)) as restored:
        assert same(restored.get_module().get_state(), saved)
        assert same(continued(restored), expected)


def test_remote_runners_feed_two_learners_that_keep_the_same_critics(cluster):
    config = attach(ppo(batch=150, envs=1), "ugtc-lt").debugging(seed=None)
    config.env_runners(num_env_runners=1).learners(num_learners=2)
    with running(config.build_algo()) as algorithm:
        for _ in range(3):
            result = algorithm.train()
        states = algorithm.learner_group.foreach_learner(lambda x: x.module[ID].get_state())
        first, second = (state.get() for state in states)
        (episodes,) = algorithm.env_runner_group.foreach_env_runner(
            "sample", local_env_runner=False
        )
    assert same(first, second) and first["rllib_ugtc.model.returns.count"] == 900
    assert all(ESTIMATE in episode.extra_model_outputs for episode in episodes)
    assert 0 < result["learners"][ID]["gate_mean"] < 1


def test_the_figures_reach_tune_and_tensorboard(cluster, tmp_path):
    run = tune.RunConfig(storage_path=str(tmp_path), stop={"training_iteration": 2}, verbose=0)
    (result,) = tune.Tuner("PPO", param_space=attach(ppo(), "ugtc-lt"), run_config=run).fit()
    events = EventAccumulator(result.path).Reload()
    for name in ("gate_mean", "disagreement", "chain_step_size", "vf_loss"):
        logged = events.Scalars(f"ray/tune/learners/{ID}/{name}")[-1].value
        assert logged == pytest.approx(result.metrics["learners"][ID][name]) and logged > 0


def test_the_intervals_cover_the_exact_values_of_a_grid():
    gamma, env = 0.9, grid_env(side=4, slip=0.2, reward_std=1.0)
    config = ppo("rllib_ugtc.envs:IndoorEscape-v0", batch=400, envs=4, gamma=gamma, lambda_=0.95)
    config.environment(env_config={"side": 4, "slip": 0.2, "reward_std": 1.0})
    runner, learner = parts(attach(config, "lt"))
    for _ in range(40):
        learner.update(episodes=runner.sample())
        runner.module.set_state(learner.module[ID].get_state())
    mdp, live = env.mdp, ~env.mdp.terminal
    logits = runner.module.forward_inference({Columns.OBS: torch.tensor(mdp.features)})
    policy = logits[Columns.ACTION_DIST_INPUTS].softmax(1).numpy()

    def coverage(truth):
        _, low, high = runner.module.value_interval(mdp.features[live])
        return np.mean((low < truth[live]) & (truth[live] < high))

    assert coverage(mdp.values(policy, gamma)) >= 0.8
    assert coverage(mdp.values(policy, 0.87)) < 0.5  # the control: they are narrow enough to miss
