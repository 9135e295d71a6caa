"""Off-policy updates against Stable-Baselines3's and autograd's, on the same numbers."""

import numpy as np
import pytest
import torch
from helpers import same, weights
from stable_baselines3 import DDPG, SAC, TD3
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from test_off_policy import learning, trainer_of
from test_updates import encoder_pairs, extractor
from torch.distributions import Normal
from toy_envs import AnySpaces, Follow, unit_box

BATCH, WIDTH = 24, 16
SPACES = {"observations": unit_box(3), "actions": unit_box(2)}
SHARED = {
    "env_config": SPACES,
    "minibatch_size": BATCH,
    "fcnet_hiddens": [WIDTH, WIDTH],
    "fcnet_activation": "relu",
    "normalize_observations": False,
    "normalize_returns": False,
    "grad_clip": None,
    "gamma": 0.9,
    "tau": 0.1,
    "lr": 0.003,
}
OURS = {
    "sac": {"initial_alpha": 0.3},
    "td3": {"policy_delay": 2, "target_noise": 0.4, "target_noise_clip": 0.5},
    "ddpg": {},
}
THEIRS = {
    "sac": (SAC, {"ent_coef": "auto_0.3"}),
    "td3": (TD3, {"policy_delay": 2, "target_policy_noise": 0.4, "target_noise_clip": 0.5}),
    "ddpg": (DDPG, {}),
}


class Mortal(AnySpaces):
    """Half of its episodes end in a terminal state, and half at a time limit."""

    def step(self, action):
        observation, reward, _, over, info = super().step(action)
        dies = over and observation[0] > 0
        return observation, reward, dies, over and not dies, info


def stacked(network, members):
    for member, linears in enumerate(members):
        for (weight, bias), linear in zip(network.layers, linears, strict=True):
            yield weight[member], linear.weight
            yield bias[member, :, 0], linear.bias


def pairs(trainer, peer):
    """Each of our parameters, targets included, viewed as its twin in Stable-Baselines3."""
    model = trainer.model
    yield from encoder_pairs(model.encoder, peer.actor.features_extractor)
    yield from encoder_pairs(model.q_encoder, peer.critic.features_extractor)
    yield from encoder_pairs(trainer.target_q_encoder, peer.critic_target.features_extractor)
    for ours, theirs in ((model.q, peer.critic), (trainer.target_q, peer.critic_target)):
        yield from stacked(ours, [network[::2] for network in theirs.q_networks])
    if not isinstance(peer, SAC):
        yield from stacked(model.actor, [peer.actor.mu[::2]])
        yield from encoder_pairs(trainer.target_encoder, peer.actor_target.features_extractor)
        yield from stacked(trainer.target_actor, [peer.actor_target.mu[::2]])
        return
    linears = [*peer.actor.latent_pi[::2], peer.actor.mu, peer.actor.log_std]
    *hidden, (weight, bias) = model.actor.layers
    layers = [*hidden, *zip(weight.chunk(2, 1), bias.chunk(2, 1), strict=True)]
    for (weight, bias), linear in zip(layers, linears, strict=True):
        yield weight[0], linear.weight
        yield bias[0, :, 0], linear.bias
    yield model.distribution.log_alpha[None], peer.log_ent_coef


def roughen(trainer):
    """A fresh actor's outputs are all near 0, and targets equal their networks: both hide slips."""
    generator = torch.Generator().manual_seed(0)
    target_actor = getattr(trainer, "target_actor", None)
    for module in filter(None, (trainer.model.actor, target_actor, trainer.target_q)):
        for parameter in module.parameters():
            parameter.add_(0.12 * torch.randn(parameter.shape, generator=generator))


def race(monkeypatch, method, updates, **changes):
    """The largest gap in any weight after `updates` on both sides, and the largest move."""
    settings = SHARED | OURS[method] | changes
    settings |= {"num_steps_sampled_before_learning_starts": 16 - updates}
    kind, options = THEIRS[method]
    peer = kind(
        "MlpPolicy",
        Mortal(**SPACES),
        learning_rate=0.003,
        gamma=0.9,
        tau=0.1,
        buffer_size=1,
        policy_kwargs={"net_arch": [WIDTH, WIDTH]} | extractor(settings),
        device="cpu",
        **options,
    )
    peer.set_logger(Logger(None, []))
    with learning(0, method, Mortal, **settings) as algorithm:
        trainer, drawn = trainer_of(algorithm), []
        roughen(trainer)
        start = [theirs.data.copy_(ours).clone() for ours, theirs in pairs(trainer, peer)]
        draw = trainer.draw
        monkeypatch.setattr(trainer, "draw", lambda *a: drawn.append(draw(*a)) or drawn[-1])
        algorithm.train()

    batches, noises, _ = map(torch.clone, *drawn, strict=False)  # out of inference mode
    assert len(batches) == updates and set((batches[:, -1] > 0).flatten().tolist()) == {False, True}
    for batch, (for_next, for_own) in zip(batches, noises.mT, strict=True):
        seen, actions, reached, rewards, discounts = batch.T.split([3, 2, 3, 1, 1], 1)
        sample = ReplayBufferSamples(seen, actions, reached, (discounts == 0).float(), rewards)
        with monkeypatch.context() as patch:
            queue = [for_next, for_own]
            patch.setattr(peer.replay_buffer, "sample", lambda *_, s=sample, **__: s)
            patch.setattr(Normal, "rsample", lambda d, q=queue: d.loc + d.scale * q.pop())
            patch.setattr(torch.Tensor, "normal_", lambda _, mean, std, n=for_next: std * n)
            peer.train(gradient_steps=1, batch_size=BATCH)
    both = list(pairs(trainer, peer))
    gap = max((ours - theirs).abs().max().item() for ours, theirs in both)
    move = max((ours - old).abs().max().item() for (ours, _), old in zip(both, start, strict=True))
    return gap, move


@pytest.mark.parametrize("updates", [1, 2, 7])
@pytest.mark.parametrize("method", OURS)
def test_updates_equal_stable_baselines3s(monkeypatch, method, updates):
    gap, move = race(monkeypatch, method, updates)
    assert gap < 1e-5 and move > 2e-3


@pytest.mark.parametrize(
    ("method", "change"),
    [
        ("sac", {"gamma": 0.85}),
        ("sac", {"target_entropy": 5}),
        ("td3", {"target_noise_clip": 0.4}),
        ("td3", {"policy_delay": 3}),
        ("ddpg", {"tau": 0.11}),
    ],
    ids=str,
)
def test_the_comparison_notices_another_setting(monkeypatch, method, change):
    assert race(monkeypatch, method, 7, **change)[0] > 2e-4


def differentiable(network):
    """Leaves that copy a stack's parameters, and the stack in plain torch on those."""
    leaves = [parameter.clone().requires_grad_() for parameter in network.parameters()]
    activation, depth = getattr(torch.nn.functional, network.activation), len(network.layers)

    def forward(x):
        for layer in range(depth):
            x = leaves[layer] @ (activation(x) if layer else x) + leaves[depth + layer]
        return x

    return leaves, forward


@pytest.mark.parametrize("activation", ["tanh", "relu", "elu"])
@pytest.mark.parametrize("method", ["ugtc-sac", "ugtc-td3"])
def test_the_actors_written_out_gradient_is_autograds(method, activation):
    settings = SHARED | {"fcnet_activation": activation, "advantage_weight": 0.7, "lr": 0.0}
    settings |= {"initial_alpha": 0.3} if "sac" in method else {"advantage_width": 0.4}
    with learning(1, method, Mortal, num_q_networks=3, **settings) as algorithm:
        trainer, generator = trainer_of(algorithm), torch.Generator().manual_seed(0)
    roughen(trainer)
    model, ((batch,), ((_, noise),), _) = trainer.model, trainer.draw(1, generator)
    advice = torch.rand(6, 10, generator=generator)
    advice[3:5] = 2 * advice[3:5] - 1
    advice[3, 0], advice[4, 1] = 1, -1  # stored actions on the bounds
    (leaves, actor), (_, q) = differentiable(model.actor), differentiable(model.q)

    def policy(inputs):
        outputs = actor(inputs)[0]
        if "sac" in method:
            return Normal(outputs[:2], outputs[2:].exp())
        return Normal(outputs.tanh(), 0.4)

    own, stored = policy(batch[:3]), advice[3:5]
    if "sac" in method:
        raw = own.loc + own.scale * noise
        log_probs = (own.log_prob(raw) - (1 - raw.tanh().square() + 1e-6).log()).sum(0)
        values = q(torch.cat([batch[:3], raw.tanh()]))[:, 0].amin(0)
        loss, stored = (0.3 * log_probs - values).mean(), stored.clamp(-0.999, 0.999).atanh()
    else:
        values = q(torch.cat([batch[:3], own.loc]))[0, 0]
        loss = -values.mean()
    pull = (advice[5] * policy(advice[:3]).log_prob(stored).sum(0)).mean()
    (loss - 0.7 * values.detach().abs().mean() * pull).backward()

    trainer._actor_step(batch, noise, advice)
    found = [parameter.grad for parameter in model.actor.parameters()]
    torch.testing.assert_close(found, [leaf.grad for leaf in leaves], rtol=1e-3, atol=1e-5)
    if "sac" in method:
        expected = -(log_probs - 2).mean().item()
        assert model.distribution.log_alpha.grad.item() == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("method", ["sac", "td3"])
def test_the_q_networks_written_out_gradient_is_autograds(method):
    with learning(1, method, Mortal, **SHARED | OURS[method] | {"lr": 0.0}) as algorithm:
        trainer = trainer_of(algorithm)
    (batch,), ((noise, _),), (subset,) = trainer.draw(1, torch.Generator().manual_seed(0))
    leaves, q = differentiable(trainer.model.q)
    errors = q(batch[:5])[:, 0] - trainer._bellman_targets(batch, noise, subset)[0]
    (errors.square().mean(1).sum() / (2 if method == "sac" else 1)).backward()
    trainer._q_step(batch, noise, subset)
    found = [parameter.grad for parameter in trainer.model.q.parameters()]
    torch.testing.assert_close(found, [leaf.grad for leaf in leaves], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("backbone", ["sac", "td3", "ddpg", "lt-sac", "lt-td3"])
def test_without_its_weight_ugtc_leaves_the_backbone_exactly_as_it_is(backbone):
    def after(method, **settings):
        with learning(4, method, **settings) as algorithm:
            return {k: v for k, v in weights(algorithm).items() if "critics" not in k}

    plain = after(backbone)
    assert same(plain, after(f"ugtc-{backbone}", advantage_weight=0))
    assert not same(plain, after(f"ugtc-{backbone}", advantage_weight=0.01))


@pytest.mark.parametrize("method", ["ugtc-sac", "ugtc-td3"])
@pytest.mark.parametrize(("weight", "sign"), [(1.0, 1), (1.0, -1), (0.0, 1)])
def test_its_weight_moves_the_actor_toward_stored_actions_of_positive_advantage(
    method, weight, sign
):
    """Q is held flat, so that only the advantages can say which way is better."""
    settings = {"advantage_weight": weight, "gamma": 0.0, "env_config": {"scale": sign}}
    settings |= {"num_steps_sampled_before_learning_starts": 160}
    settings |= {"initial_alpha": 1e-6} if "sac" in method else {}
    x = np.full((1, 1), 0.5, np.float32)
    with learning(10, method, Follow, **settings) as algorithm:
        trainer = trainer_of(algorithm)
        trainer.model.q.weights[-1].zero_()
        trainer.model.q.biases[-1].fill_(1)
        trainer.q_updater.step = lambda lr: None
        before = algorithm.agent().act(x).item()
        for _ in range(5):
            algorithm.train()
        moved = algorithm.agent().act(x).item() - before
    assert before == pytest.approx(6, abs=0.2)  # the best action here is 8
    assert sign * moved > 0.7 if weight else abs(moved) < 0.3
