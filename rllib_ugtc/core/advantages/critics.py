"""State-value networks, stacked, together with the advantage estimator that reads them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rllib_ugtc.core.advantages.estimators import (
    AdvantageEstimate,
    Transitions,
    blend,
    controlled_gate,
    ensemble_disagreement,
    single_horizon,
    uncertainty_gate,
)
from rllib_ugtc.core.networks.mlp import StackedMLP
from rllib_ugtc.core.specs import Activation, GateSpec


class Critics(nn.Module):
    """One critic, read by GAE."""

    def __init__(
        self,
        inputs: int,
        hiddens: Sequence[int],
        activation: Activation,
        lambda_: float,
        generator: torch.Generator | None,
        members: int = 1,
    ) -> None:
        super().__init__()
        self.lambda_ = lambda_
        self.network = StackedMLP(members, (inputs, *hiddens, 1), activation, 1.0, generator)

    def forward(self, inputs: Tensor) -> Tensor:
        """[features, batch] to [critics, batch]."""
        return self.network.predict(inputs)[:, 0]

    def long_horizon[Rows: (Tensor, range)](self, per_critic: Rows) -> Rows:
        """The rows of the critics whose mean is the agent's value."""
        return per_critic

    def shares(self, values: Tensor) -> Tensor:
        """Weights of mean 1, [critics, T, N], that split a rollout among the long-horizon critics.

        Each gets one contiguous block, as successive steps are strongly autocorrelated.
        """
        weights = torch.ones_like(values)
        members, length, envs = (parted := self.long_horizon(weights)).shape
        place = torch.arange(envs * length, device=values.device).view(envs, length).T
        owner = place * members // place.numel()
        parted.zero_().scatter_(0, owner[None], members)
        return weights

    def estimate(
        self,
        steps: Transitions,
        values: Tensor,
        next_values: Tensor,
        gamma: float,
        unit: Tensor | float = 1.0,
        generator: torch.Generator | None = None,
    ) -> AdvantageEstimate:
        """From values [critics, T, N] in reward units. `unit` is the return normaliser's scale."""
        return single_horizon(steps, values, next_values, gamma, self.lambda_)

    def track(self, estimate: AdvantageEstimate) -> None:
        """Update any running statistics with one training iteration's estimate."""


class GatedCritics(Critics):
    """UGTC: the fast critic first, then the slow ensemble."""

    typical_disagreement: Tensor  # its exponential moving average; 0 until a batch has been seen

    def __init__(
        self, inputs: int, activation: Activation, spec: GateSpec, generator: torch.Generator | None
    ) -> None:
        members = 1 + spec.ensemble_size
        super().__init__(
            inputs, spec.ugtc_hiddens, activation, spec.lambda_slow, generator, members
        )
        self.spec = spec
        self.register_buffer("typical_disagreement", torch.zeros(()))

    def long_horizon[Rows: (Tensor, range)](self, per_critic: Rows) -> Rows:
        return per_critic[1:]

    def estimate(
        self,
        steps: Transitions,
        values: Tensor,
        next_values: Tensor,
        gamma: float,
        unit: Tensor | float = 1.0,
        generator: torch.Generator | None = None,
    ) -> AdvantageEstimate:
        spec = self.spec
        fast = single_horizon(steps, values[:1], next_values[:1], gamma, spec.lambda_fast)
        slow = single_horizon(steps, values[1:], next_values[1:], gamma, spec.lambda_slow)
        gate, disagreement = self.gate(values, unit)
        return blend(fast, slow, controlled_gate(gate, spec, generator), disagreement)

    def gate(self, values: Tensor, unit: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
        """The gate before any ablation, and the disagreement behind it."""
        disagreement = ensemble_disagreement(self.long_horizon(values)) / unit
        typical = self._typical(disagreement)
        return uncertainty_gate(disagreement, typical, self.spec.gate_sharpness), disagreement

    def track(self, estimate: AdvantageEstimate) -> None:
        assert estimate.disagreement is not None
        latest, typical = estimate.disagreement.mean(), self._typical(estimate.disagreement)
        self.typical_disagreement.copy_(latest.lerp(typical, self.spec.gate_momentum))

    def _typical(self, disagreement: Tensor) -> Tensor:
        # Any constant initial average would saturate the gate for hundreds of iterations.
        typical = self.typical_disagreement
        return torch.where(typical > 0, typical, disagreement.mean())
