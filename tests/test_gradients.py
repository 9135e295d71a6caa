"""The written-out forward and backward passes, against autograd and `torch.distributions`."""

from typing import get_args

import pytest
import torch
from helpers import same, weights_after
from torch import distributions
from torch.testing import assert_close

from rllib_ugtc.core.acceleration import kernels
from rllib_ugtc.core.acceleration.kernels import Rounding
from rllib_ugtc.core.distributions.categorical import Categorical
from rllib_ugtc.core.distributions.gaussian import Gaussian, StateDependentGaussian
from rllib_ugtc.core.networks.flat import flatten
from rllib_ugtc.core.networks.mlp import StackedMLP
from rllib_ugtc.core.specs import Activation

WIDTH = 6
DISTRIBUTIONS = {
    "one choice": lambda: Categorical([4]),
    "equal choices": lambda: Categorical([3, 3]),
    "unequal choices": lambda: Categorical([2, 5, 1]),
    "gaussian": lambda: Gaussian(3, -0.5),
    "gsde": lambda: StateDependentGaussian(3, -1.0, WIDTH, hold=1),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network(members, sizes, activation):
    stacked = StackedMLP(members, sizes, activation, 1.0, None).requires_grad_(False)
    flat = flatten(stacked.parameters())
    flat.values.add_(0.05 * torch.randn_like(flat.values))
    flat.gradient.fill_(7)  # what an earlier step left must be overwritten
    return stacked


def plain_forward(layers, activation, inputs):
    """Each member on its own, through `torch.nn.functional`."""
    outputs = []
    for member in range(len(layers[0][0])):
        x = inputs.T
        for depth, (weight, bias) in enumerate(layers):
            x = getattr(torch.nn.functional, activation)(x) if depth else x
            x = torch.nn.functional.linear(x, weight[member], bias[member, :, 0])
        outputs.append(x.T)
    return torch.stack(outputs)


@pytest.mark.parametrize("activation", get_args(Activation))
@pytest.mark.parametrize(
    ("members", "sizes", "batch", "wide"),
    [
        (1, (3, 5, 2), 1, False),
        (4, (7, 64, 32, 16, 1), 50, False),
        (1, (22, 256, 256, 6), 128, True),
        (3, (64, 256, 128, 1), 256, True),
        (1, (22, 254, 254, 6), 127, False),
    ],
)
def test_the_backward_pass_equals_autograd(activation, members, sizes, batch, wide):
    stacked = network(members, sizes, activation)
    inputs = torch.randn(batch, sizes[0]).T
    at_outputs = torch.randn(members, sizes[-1], batch) / batch
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        outputs, _, pullback = stacked(inputs, train=True)
        pullback(at_outputs)
    through_onednn = any("mkldnn::" in event.name for event in profile.events())
    assert through_onednn == (wide and torch.backends.mkldnn.is_available())

    layers = [[p.detach().double().requires_grad_() for p in layer] for layer in stacked.layers]
    expected = plain_forward(layers, activation, inputs.double())
    expected.backward(at_outputs.double())
    assert_close(outputs, expected.float(), atol=2e-5, rtol=1e-4)
    for own, reference in zip(stacked.layers, layers, strict=True):
        for found, wanted in zip(own, reference, strict=True):
            assert_close(found.grad, wanted.grad.float(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("activation", get_args(Activation))
def test_autograd_also_works_through_wide_layers(activation):
    stacked, inputs = network(2, (64, 256, 128, 1), activation), torch.randn(64, 256)
    stacked(inputs, train=True).pullback(torch.full((2, 1, 256), 1 / 512))
    written = [parameter.grad.clone() for parameter in stacked.parameters()]
    stacked.requires_grad_()
    found = torch.autograd.grad(stacked.predict(inputs).mean(), list(stacked.parameters()))
    assert_close(list(found), written, atol=2e-5, rtol=1e-4)


def test_a_long_batch_gives_the_same_outputs_in_pieces():
    stacked, inputs = network(2, (3, 8, 2), "tanh"), 30 * torch.randn(3, 2500)
    assert_close(stacked.predict(inputs), plain_forward(stacked.layers, "tanh", inputs))


def test_members_start_orthogonal_and_unlike_each_other():
    hidden, output = StackedMLP(3, (8, 8, 2), "tanh", 0.01, None).weights
    assert_close(hidden @ hidden.mT, 2 * torch.eye(8).expand(3, -1, -1))
    assert_close(output.norm(dim=2), torch.full((3, 2), 0.01))
    assert torch.pdist(hidden.flatten(1)).min() > 1


def prepared(name, batch):
    distribution = DISTRIBUTIONS[name]().requires_grad_(False)
    for parameter in distribution.parameters():
        parameter.add_(0.3 * torch.randn_like(parameter))
        parameter.grad = torch.full_like(parameter, 7)
    return distribution, torch.randn(distribution.size, batch), torch.randn(WIDTH, batch)


def laws(name, outputs, latent, log_std=None):
    """One `torch.distributions` object for each action dimension."""
    if log_std is None:
        choices = {"one choice": [4], "equal choices": [3, 3], "unequal choices": [2, 5, 1]}[name]
        blocks = zip(outputs.split(max(choices)), choices, strict=True)
        return [distributions.Categorical(logits=block[:count].T) for block, count in blocks]
    std = log_std.exp()
    if name == "gsde":
        std = (std.square() @ latent.square() + 1e-6).sqrt()
    return [distributions.Normal(*pair) for pair in zip(outputs, std, strict=True)]


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_densities_and_their_gradients_equal_torch_distributions(name):
    distribution, outputs, latent = prepared(name, 40)
    leaves = [x.detach().clone().requires_grad_() for x in (outputs, *distribution.parameters())]
    reference = laws(name, leaves[0], latent, *leaves[1:])
    actions = torch.stack([law.sample() for law in reference])
    log_probs = sum(law.log_prob(a) for law, a in zip(reference, actions, strict=True))
    entropy = sum(law.entropy() for law in reference)
    at_log_probs, at_entropy = torch.randn(40), torch.tensor(0.3)
    (at_log_probs * log_probs + at_entropy * entropy).sum().backward()

    found, backward = distribution.log_prob(outputs, latent, actions.float())
    gradients = [backward(at_log_probs, at_entropy), *(p.grad for p in distribution.parameters())]
    assert_close(found, log_probs)
    assert_close(distribution.entropy(outputs, latent), entropy)
    assert_close(distribution.mode(outputs), torch.stack([law.mode for law in reference]))
    assert_close(gradients, [leaf.grad for leaf in leaves], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("noise_factor", [1, 1.3], ids=["as drawn", "control"])
def test_draws_follow_the_density(name, noise_factor):
    count = 40_000
    distribution, outputs, latent = prepared(name, 1)
    reference = laws(name, outputs, latent, *distribution.parameters())
    noise = next(distribution.noise(1, count, torch.Generator().manual_seed(1))) * noise_factor
    draws = distribution.sample(outputs.repeat(1, count), latent.repeat(1, count), noise)
    distance = 0
    for law, drawn in zip(reference, draws, strict=True):
        if drawn.is_floating_point():
            gap = law.cdf(drawn.sort().values) - torch.linspace(0, 1, count)
        else:
            gap = drawn.bincount(minlength=law.probs.numel()) / count - law.probs[0]
        distance = max(distance, gap.abs().max().item())
    assert (distance < 0.01) == (noise_factor == 1)


def test_gsde_holds_its_noise_for_the_steps_asked():
    noise = list(StateDependentGaussian(2, 0.0, WIDTH, hold=3).noise(8, 2, None))
    redrawn = [t for t in range(1, len(noise)) if not torch.equal(noise[t], noise[t - 1])]
    assert (len(noise), redrawn) == (8, [3, 6])
    assert not torch.equal(noise[0][..., 0], noise[0][..., 1])


@pytest.mark.parametrize("rounding", [Rounding.GRADIENTS, Rounding.ALL])
def test_bfloat16_moves_a_gradient_by_little_and_outputs_only_when_asked(monkeypatch, rounding):
    monkeypatch.setattr(kernels, "HAS_BFLOAT16", True)  # any processor can emulate it
    stacked, inputs = network(2, (22, 256, 256, 6), "tanh"), torch.randn(22, 128)
    at_outputs, results = torch.randn(2, 6, 128), []
    for each in (Rounding.NONE, rounding):
        outputs, _, pullback = stacked(inputs, each, train=True)
        pullback(at_outputs)
        slopes = [parameter.grad.flatten() for parameter in stacked.parameters()]
        results.append((outputs, torch.cat(slopes)))
    outputs, gradient = ((new - old).norm() / old.norm() for old, new in zip(*results, strict=True))
    assert 1e-4 < gradient < 1e-2
    assert 1e-4 < outputs < 1e-2 if rounding is Rounding.ALL else outputs == 0


@pytest.mark.parametrize("method", ["ppo", "lt-ppo", "sac"])
def test_the_setting_turns_bfloat16_off(monkeypatch, method):
    settings = {"fcnet_hiddens": [256, 256], "minibatch_size": 64, "rollout_fragment_length": 16}
    if method == "sac":
        settings |= {"num_steps_sampled_before_learning_starts": 60}
    ends = []
    for has_it, wanted in ((False, True), (True, False), (True, True)):
        monkeypatch.setattr(kernels, "HAS_BFLOAT16", has_it)
        ends.append(weights_after(1, method, "Pendulum-v1", bfloat16=wanted, **settings))
    assert [same(ends[0], end) for end in ends[1:]] == [True, False]
