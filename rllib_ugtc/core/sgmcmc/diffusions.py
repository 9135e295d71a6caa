"""Discretised diffusions, as pure functions. `sampler: NAME` selects the function of that name.

Each gives the next momentum, which is also the change of the parameters. All tensors are
[parameters]: the last `momentum`, the `force` g, the `step_size` h, the `heat` (2 T, less what the
gradient's own noise supplies), and standard normal `noise`.
"""

from torch import Tensor

from rllib_ugtc.core.specs import ChainSpec


def sgld(
    momentum: Tensor, force: Tensor, step_size: Tensor, heat: Tensor, noise: Tensor, spec: ChainSpec
) -> Tensor:
    """Stochastic-gradient Langevin dynamics (Welling and Teh, 2011).

    m = h g + sqrt(2 h T) noise
    """
    return (force * step_size).addcmul_((heat * step_size).sqrt_(), noise, value=spec.noise_gain)


def sghmc(
    momentum: Tensor, force: Tensor, step_size: Tensor, heat: Tensor, noise: Tensor, spec: ChainSpec
) -> Tensor:
    """Stochastic-gradient Hamiltonian Monte Carlo (Chen, Fox and Guestrin, 2014), with friction a.

    m = (1 - a) m + a (h g + sqrt(2 h T) noise)

    Their learning rate is a h, so that h means the same here as in SGLD, which is the case a = 1.
    """
    return momentum.lerp(sgld(momentum, force, step_size, heat, noise, spec), spec.friction)
