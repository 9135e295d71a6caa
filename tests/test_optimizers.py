"""The flat optimisers against `torch.optim`."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from rllib_ugtc.core.algorithms.optimizers import Optimizer
from rllib_ugtc.core.networks.flat import Flat

REFERENCES = {
    "adam": partial(torch.optim.Adam, eps=1e-5),
    "rmsprop": partial(torch.optim.RMSprop, alpha=0.99, eps=1e-5),
    "sgd": torch.optim.SGD,
}


def gradients():
    """Tiny and large ones, for both the epsilon and the clip to matter."""
    noise = torch.randn(12, 37, generator=torch.Generator().manual_seed(0))
    return noise * torch.tensor([1e-5, 0.0, 1e-2, 10.0]).repeat(3)[:, None]


def descend(optimizer, gradients, lr=0.01):
    for gradient in gradients:
        optimizer.flat.gradient.copy_(gradient)
        optimizer.step(torch.tensor(lr))
    return optimizer.flat.values


def fresh(name, clip=None):
    return Optimizer(name, Flat(torch.ones(37), torch.zeros(37)), clip)


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize("clip", [None, 0.5])
def test_steps_equal_torch_optims(name, clip):
    ours, parameter = fresh(name, clip), torch.ones(37, requires_grad=True)
    theirs = REFERENCES[name]([parameter], lr=1)
    for step, gradient in enumerate(gradients()):
        lr = theirs.param_groups[0]["lr"] = 0.01 / (1 + step)
        parameter.grad = gradient.clone()
        if clip:
            torch.nn.utils.clip_grad_norm_(parameter, clip)
        theirs.step()
        assert_close(descend(ours, [gradient], lr), parameter.detach(), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", REFERENCES)
def test_the_state_dict_continues_the_descent(name):
    first, second = fresh(name), fresh(name)
    second.flat.values.copy_(descend(first, gradients()[:5]))
    second.load_state_dict(first.state_dict())
    assert torch.equal(descend(second, gradients()[5:]), descend(fresh(name), gradients()))
