"""Soft actor-critic (Haarnoja et al., 2018), with the entropy's weight tuned on the way."""

import torch
from torch import Tensor

from rllib_ugtc.core.algorithms.off_policy import OffPolicy
from rllib_ugtc.core.distributions.squashed import SquashedGaussian
from rllib_ugtc.core.networks.protocol import Network


class SAC(OffPolicy):
    """It looks ahead with its own actor, and climbs the lowest Q."""

    q_loss_weight = 1

    @property
    def _policy(self) -> SquashedGaussian:
        assert isinstance(self.model.distribution, SquashedGaussian)
        return self.model.distribution

    def alpha(self) -> Tensor:
        return self._policy.log_alpha.exp()

    def climbed(self) -> list[Network]:
        return self.q_head.parts

    def look_ahead(self, next_inputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor | None]:
        outputs = self._actor.forward(next_inputs, self._rounding).outputs[0]
        return self._policy.draw(outputs, noise)[:2]

    def tune_alpha(self, log_probs: Tensor) -> None:
        """alpha rises while the entropy is below its target."""
        target = self.settings.target_entropy
        shortfall = log_probs + (-self._policy.dimensions if target is None else target)
        torch.mul(shortfall.sum(), -1 / self.batch_size, out=self._policy.log_alpha.grad)

    def figures(self, entropy: Tensor | None) -> dict[str, Tensor]:
        return ({} if entropy is None else {"entropy": entropy}) | {"alpha": self.alpha()}

    def entropy_value(self, observations: Tensor, generator: torch.Generator) -> Tensor | float:
        model, gamma = self.model, self.model.spec.gamma
        if gamma == 1:
            return 0.0
        outputs, _ = model.policy(model.inputs(observations))
        noise = torch.randn(self._policy.dimensions, len(observations), generator=generator)
        bonus = -self._policy.draw(outputs, noise.to(self.device))[1].mean() * self.alpha()
        return model.returns.scale * bonus * gamma / (1 - gamma)
