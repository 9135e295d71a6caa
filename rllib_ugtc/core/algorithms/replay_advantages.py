"""UGTC off-policy: advantages of stored actions, from contiguous windows of the replay."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rllib_ugtc.core.acceleration.data_parallel import DataParallel
from rllib_ugtc.core.acceleration.graphs import Graphed
from rllib_ugtc.core.acceleration.kernels import Rounding
from rllib_ugtc.core.advantages.critics import GatedCritics
from rllib_ugtc.core.advantages.estimators import AdvantageEstimate
from rllib_ugtc.core.algorithms.optimizers import Optimizer
from rllib_ugtc.core.algorithms.trainer import critic_updater
from rllib_ugtc.core.data.replay import Replay
from rllib_ugtc.core.models.q_model import QModel
from rllib_ugtc.core.networks.encoder import encode
from rllib_ugtc.core.networks.flat import Flat
from rllib_ugtc.core.networks.mlp import StackedMLP
from rllib_ugtc.core.sgmcmc.chain import Chain
from rllib_ugtc.core.specs import Rates, UpdateSpec


class Advice(NamedTuple):
    # [features + dimensions + 1, steps]: network inputs, stored actions, and max(A, 0) for the
    # normalised advantage A.
    columns: Tensor
    estimate: AdvantageEstimate  # of the real steps, as [1, steps]


class ReplayAdvantages(nn.Module):
    """Trains the value critics, whose parameters lie in `flat`, on the windows that it draws."""

    def __init__(
        self, critics: GatedCritics, flat: Flat, spec: UpdateSpec, parallel: DataParallel
    ) -> None:
        super().__init__()
        self.spec, self.parallel = spec, parallel
        self.updater = critic_updater(critics.network, flat, spec, parallel)
        self._take_step = Graphed(partial(self._step, critics.network), parallel.size == 1)

    def advise(
        self, model: QModel, replay: Replay, steps: int, rates: Rates, generator: torch.Generator
    ) -> Advice:
        """About `steps` stored steps, in random order."""
        assert model.critics and self.spec.replay
        critics, length = model.critics, self.spec.replay.advantage_window
        windows, real = replay.windows(length, -(-steps // length), generator)
        # Within a window each step leads to the next, so only its last needs a value of its own.
        last = windows.next_observations[-1]
        inputs = model.inputs(torch.cat([windows.observations.flatten(0, 1), last]))
        features = encode(model.q_encoder, inputs)
        values = model.returns.restore(critics(features)).view(-1, length + 1, len(last))
        ends = windows.steps.terminated | windows.steps.truncated
        next_values = torch.where(ends, values[:, -1:], values[:, 1:])
        gamma, unit = model.spec.gamma, model.returns.scale
        whole = critics.estimate(windows.steps, values[:, :-1], next_values, gamma, unit, generator)

        # Steps that are not real give their places to real ones, so that shapes never change.
        places = real.flatten().byte().argsort(descending=True, stable=True)
        order = torch.randperm(real.numel(), generator=generator).to(real.device, non_blocking=True)
        chosen = places[order % real.sum()]
        estimate = AdvantageEstimate(
            *(part.flatten(-2)[..., None, chosen] for part in vars(whole).values())
        )
        inputs = inputs[:, chosen]
        self._fit(
            model, features[:, chosen] if model.q_encoder else inputs, estimate, rates, generator
        )

        advantages = estimate.advantages / unit
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
        actions = windows.actions.flatten(0, 1)[chosen].T
        return Advice(torch.cat([inputs, actions, advantages.clamp_min_(0)]), estimate)

    def _fit(
        self,
        model: QModel,
        inputs: Tensor,
        estimate: AdvantageEstimate,
        rates: Rates,
        generator: torch.Generator,
    ) -> None:
        assert self.spec.minibatch_size
        targets = model.returns.standardize(estimate.targets[:, 0])
        if isinstance(self.updater, Chain):
            errors = targets - model.returns.standardize(estimate.values[:, 0])
            self.updater.advance(inputs.T, targets, errors, rates.critic_lr, generator)
            return
        lr, size = inputs.new_full((), rates.lr), self.spec.minibatch_size
        for x, y in zip(inputs.split(size, 1), targets.split(size, 1), strict=True):
            self._take_step(x, y, lr)

    def _step(self, network: StackedMLP, inputs: Tensor, targets: Tensor, lr: Tensor) -> None:
        assert isinstance(self.updater, Optimizer)
        share, rounding = self.parallel.share, Rounding.GRADIENTS.allowed(self.spec.bfloat16)
        network.regress(share(inputs), share(targets), 1 / targets.shape[1], rounding)
        self.parallel.sum_(self.updater.flat.gradient)
        self.updater.step(lr)
