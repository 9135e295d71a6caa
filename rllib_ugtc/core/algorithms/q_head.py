"""The Q networks in training: their targets, and the optimiser or the chains that move them."""

import copy

import torch
from torch import Tensor

from rllib_ugtc.core.acceleration.data_parallel import DataParallel
from rllib_ugtc.core.acceleration.kernels import Rounding
from rllib_ugtc.core.algorithms.optimizers import Optimizer
from rllib_ugtc.core.algorithms.trainer import critic_updater
from rllib_ugtc.core.models.q_model import QModel
from rllib_ugtc.core.networks.encoder import Encoder, behind, encode, trained_parameters
from rllib_ugtc.core.networks.flat import Flat, flatten
from rllib_ugtc.core.networks.mlp import StackedMLP
from rllib_ugtc.core.networks.protocol import Network
from rllib_ugtc.core.sgmcmc.chain import Chain
from rllib_ugtc.core.specs import UpdateSpec

EPSILON = 1e-8


class Target:
    """A copy of a network and of its encoder that follows them slowly (Polyak averaging)."""

    def __init__(self, encoder: Encoder | None, head: StackedMLP, flat: Flat) -> None:
        self.encoder, self.head = encoder and encoder.twin(), copy.deepcopy(head)
        self.network = behind(self.encoder, self.head)
        self._values = flatten(trained_parameters(self.network)).values
        self._live_encoder, self._live_values = encoder, flat.of(encoder, head).values

    def follow(self, tau: float) -> None:
        self._values.lerp_(self._live_values, tau)
        if self.encoder and self._live_encoder:  # such as BatchNorm's, which are averages already
            for own, live in zip(self.encoder.buffers(), self._live_encoder.buffers(), strict=True):
                own.copy_(live)


class QHead:
    """Pairs are [features + dimensions, steps]: network inputs, then actions."""

    def __init__(self, model: QModel, flat: Flat, spec: UpdateSpec, parallel: DataParallel) -> None:
        assert spec.minibatch_size
        self.model, self.parallel = model, parallel
        encoder, size = model.q_encoder, spec.minibatch_size
        self.updater = critic_updater(model.q, flat, spec, parallel, EPSILON, encoder)
        self.optimizer = self.updater if isinstance(self.updater, Optimizer) else None
        if self.optimizer is None and encoder and encoder.trained:  # chains move only the heads
            self.optimizer = Optimizer(spec.optimizer, flat.of(encoder), spec.grad_clip, EPSILON)
        self.target = Target(encoder, model.q, flat)
        self.parts = _parts(encoder, model.q, size)
        self._target_parts = _parts(self.target.encoder, self.target.head, size)
        self._rounding = Rounding.ALL.allowed(spec.bfloat16)

    def target_values(self, pairs: Tensor) -> Tensor:
        """[networks, steps]."""
        passes = (part.forward(pairs, self._rounding) for part in self._target_parts)
        return torch.cat([each.outputs[:, 0] for each in passes])

    def descend(self, pairs: Tensor, targets: Tensor, weight: float, lr: Tensor) -> Tensor:
        """One step of the optimiser on weight * sum(errors^2) / 2. Gives the squared errors."""
        assert self.optimizer
        errors = [part.regress(pairs, targets, weight, self._rounding)[0] for part in self.parts]
        self.parallel.sum_(self.optimizer.flat.gradient)
        self.optimizer.step(lr)
        return torch.cat(errors).square()

    def sample(
        self,
        pairs: Tensor,
        targets: Tensor,
        weights: Tensor | None,
        lr: float,
        generator: torch.Generator,
    ) -> dict[str, Tensor]:
        """Advance the chains over pairs [batches, features + dimensions, steps]."""
        assert isinstance(self.updater, Chain)
        model, encoder = self.model, self.model.q_encoder
        inputs = encode(encoder, pairs.mT.flatten(0, 1).T).T
        first = behind(encoder, model.q).predict(pairs[0])[:, 0]
        errors = targets[:, : pairs.shape[2]] - first
        targets = targets.expand(model.q.members, -1)
        figures = self.updater.advance(inputs, targets, errors, lr, generator, weights)
        return figures | {"qf_loss": errors.square()}


def _parts(encoder: Encoder | None, head: StackedMLP, batch: int) -> list[Network]:
    return [behind(encoder, head)] if encoder else [*head.parts(batch)]
