"""Whole updates against Stable-Baselines3's, from the same weights and the same steps."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import trained
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.logger import Logger
from toy_envs import AnySpaces, unit_box

from benchmarks.synthetic import RATES, Exercise
from rllib_ugtc.core import seeding

LENGTH, ENVS, WIDTH = 12, 4, 16
ACTIONS = {
    "Discrete": spaces.Discrete(3),
    "MultiDiscrete": spaces.MultiDiscrete([3, 3]),
    "Box": unit_box(2),
    "gSDE": unit_box(2),
}
SHARED = {
    "num_envs_per_env_runner": ENVS,
    "rollout_fragment_length": LENGTH,
    "fcnet_hiddens": [WIDTH, WIDTH],
    "normalize_observations": False,
    "normalize_returns": False,
    "gamma": 0.9,
    "lambda_": 0.8,
    "lr": 0.01,
    "entropy_coeff": 0.03,
    "vf_loss_coeff": 0.4,
    "grad_clip": 0.5,
    "log_std_init": -1,
    "target_kl": None,
}


def pairs(model, policy):
    """Each of our parameters, viewed in the shape of its twin in Stable-Baselines3."""
    hidden = policy.mlp_extractor
    yield from encoder_pairs(model.encoder, policy.features_extractor)
    for ours, theirs in (
        (model.actor, [*hidden.policy_net[::2], policy.action_net]),
        (model.critics.network, [*hidden.value_net[::2], policy.value_net]),
    ):
        for (weight, bias), linear in zip(ours.layers, theirs, strict=True):
            yield weight[0], linear.weight
            yield bias[0, :, 0], linear.bias
    for log_std in model.distribution.parameters():
        yield log_std.T.squeeze(0), policy.log_std


def extractor(settings):
    """Stable-Baselines3's arguments for our encoder."""
    if settings.get("encoder", "mlp") == "mlp":
        return {}
    return {
        "features_extractor_class": settings["encoder"],
        "features_extractor_kwargs": settings.get("encoder_config", {}),
    }


def encoder_pairs(encoder, theirs):
    own = encoder.module.state_dict().values() if encoder else ()
    return zip(own, theirs.state_dict().values(), strict=True)


def twin(kind, actions, model, settings, **options):
    peer = kind(
        "MlpPolicy",
        AnySpaces(unit_box(3), ACTIONS[actions]),
        learning_rate=0.01,
        ent_coef=0.03,
        vf_coef=0.4,
        max_grad_norm=0.5,
        use_sde=actions == "gSDE",
        policy_kwargs={"net_arch": [WIDTH, WIDTH]} | extractor(settings),
        device="cpu",
        **options,
    )
    peer.set_logger(Logger(None, []))
    for ours, theirs in pairs(model, peer.policy):
        theirs.data.copy_(ours)
    return peer


@torch.no_grad()
def refill(peer, rollout):
    """Give the peer our steps. Log-probabilities, values and advantages are its own."""
    policy, steps = peer.policy, rollout.steps
    policy.set_training_mode(False)
    spaces_ = peer.observation_space, peer.action_space
    buffer = peer.rollout_buffer = peer.rollout_buffer_class(
        LENGTH, *spaces_, "cpu", gae_lambda=0.8, gamma=0.9, n_envs=ENVS
    )
    rewards = steps.rewards.clone()
    rewards.T[steps.truncated.T] += 0.9 * policy.predict_values(rollout.final_observations)[:, 0]
    ended = np.zeros(ENVS, bool)
    for t, actions in enumerate(rollout.actions):
        seen = rollout.observations[t]
        values, log_probs, _ = policy.evaluate_actions(seen, actions.squeeze(1))
        buffer.add(seen.numpy(), actions.numpy(), rewards[t].numpy(), ended, values, log_probs)
        ended = (steps.terminated[t] | steps.truncated[t]).numpy()
    buffer.compute_returns_and_advantage(policy.predict_values(rollout.observations[-1]), ended)
    return buffer


def race(monkeypatch, method, actions, settings, options, prepare=lambda buffer, iteration: None):
    """Two iterations on both sides. Gives the largest gap in any weight, our figures, the peer."""
    env_config = {"observations": unit_box(3), "actions": ACTIONS[actions]}
    settings = SHARED | settings | {"env_config": env_config, "use_sde": actions == "gSDE"}
    with trained(0, method, AnySpaces, **settings) as ours:
        model, samples = ours.get_module().model, []
        peer = twin({"ppo": PPO, "a2c": A2C}[method], actions, model, settings, **options)
        collect = ours.env_runner.collect

        def recorded(*arguments):
            samples.append(collect(*arguments))
            return samples[-1]

        monkeypatch.setattr(ours.env_runner, "collect", recorded)
        for iteration in range(2):
            figures = ours.train()["learners"]["default_policy"]
            prepare(refill(peer, samples[-1].rollout), iteration)
            peer.train()
        return max((a - b).abs().max().item() for a, b in pairs(model, peer.policy)), figures, peer


@pytest.mark.parametrize("actions", ACTIONS)
def test_one_ppo_step_equals_stable_baselines3s(monkeypatch, actions):
    settings = {"num_epochs": 1, "minibatch_size": None}
    options = {"n_epochs": 1, "n_steps": 48, "batch_size": 48}
    gap, figures, peer = race(monkeypatch, "ppo", actions, settings, options)
    assert gap < 2e-5
    theirs = peer.logger.name_to_value
    # Ours is read with the widths that the step left, and theirs with those that it found.
    assert figures["entropy"] == pytest.approx(-theirs["train/entropy_loss"], abs=0.025)
    assert figures["vf_loss"] == pytest.approx(theirs["train/value_loss"], rel=1e-3)
    explained = theirs["train/explained_variance"]
    assert figures["vf_explained_var"] == pytest.approx(explained, abs=1e-4)


@pytest.mark.parametrize(
    ("actions", "their_clip"), [*((name, 0.05) for name in ACTIONS), ("Box", 0.06)]
)
def test_ppo_over_epochs_and_uneven_minibatches_equals_stable_baselines3s(
    monkeypatch, actions, their_clip
):
    def prepare(buffer, iteration):
        # We normalise once per rollout, and number the steps by time where the peer does by env.
        advantages = buffer.advantages
        buffer.advantages = (advantages - advantages.mean()) / advantages.std(ddof=1)
        generator = seeding.generator(0, seeding.Stream.UPDATE, iteration)

        def permutation(size):
            order = torch.randperm(size, generator=generator).numpy()
            return order % ENVS * LENGTH + order // ENVS

        monkeypatch.setattr(np.random, "permutation", permutation)

    settings = {"num_epochs": 3, "minibatch_size": 20, "clip_param": 0.05}
    options = {"n_epochs": 3, "n_steps": 40, "batch_size": 20, "clip_range": their_clip}
    options["normalize_advantage"] = False
    gap, _, peer = race(monkeypatch, "ppo", actions, settings, options, prepare)
    assert peer.logger.name_to_value["train/clip_fraction"] > 0.1
    assert gap < 5e-5 if their_clip == 0.05 else gap > 1e-3


@pytest.mark.parametrize("actions", ACTIONS)
def test_a2c_equals_stable_baselines3s(monkeypatch, actions):
    gap, _, _ = race(monkeypatch, "a2c", actions, {"num_epochs": 1}, {})
    assert gap < 2e-4  # RMSprop's first step moves each weight by 0.1


def test_the_comparison_notices_another_value_weight(monkeypatch):
    gap, _, _ = race(monkeypatch, "a2c", "Box", {"num_epochs": 1, "vf_loss_coeff": 0.5}, {})
    assert gap > 2e-3


def test_each_of_ugtcs_critics_steps_towards_its_own_target():
    settings = {"optimizer": "sgd", "lr": 0.1, "grad_clip": None, "num_epochs": 1}
    settings |= {"normalize_observations": False, "normalize_returns": False}
    with trained(0, **settings) as idle, trained(1, **settings) as stepped:
        rollout, critics = idle.env_runner.sample(), idle.get_module().model.critics
        parameters = list(critics.requires_grad_().parameters())
        errors = critics(rollout.observations[:-1].flatten(0, 1).T.float())
        errors = errors - rollout.estimate.targets.flatten(1)
        slopes = torch.autograd.grad(0.5 * errors.square().mean(1).sum(), parameters)
        expected = [p.detach() - 0.1 * slope for p, slope in zip(parameters, slopes, strict=True)]
        found = list(stepped.get_module().model.critics.parameters())
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("split", "moved"), [(True, [1, 0, 1, 0]), (False, [1, 1, 1, 1])])
def test_a_split_ensemble_learns_each_env_with_one_member(split, moved):
    settings = {"total_envs": 3, "length": 8, "num_epochs": 1, "minibatch_size": None}
    settings |= {"grad_clip": None, "normalize_returns": False, "optimizer": "sgd"}
    ends = []
    for bonus in (0, 1):
        exercise = Exercise("ugtc-ppo", "cpu", split_ensemble=split, **settings)
        rollout = exercise.rollout(0)
        rollout.steps.rewards[:, 1] += bonus
        exercise.trainer.update(rollout, RATES, 0)
        ends.append(exercise.model.critics.network.weights[0])
    assert (ends[0] != ends[1]).flatten(1).any(1).tolist() == moved
