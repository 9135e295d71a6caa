"""What the on-policy and the off-policy update share."""

import math

import torch
from torch import Tensor, nn

from rllib_ugtc.core.acceleration.data_parallel import DataParallel
from rllib_ugtc.core.acceleration.graphs import Graphed
from rllib_ugtc.core.algorithms.diagnostics import Diagnostics
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.core.intervals.beliefs import Evidence
from rllib_ugtc.core.intervals.return_table import Bookkeeper
from rllib_ugtc.core.models.policy import Policy
from rllib_ugtc.core.networks.mlp import Flat, flatten
from rllib_ugtc.core.specs import Rates, UpdateSpec

_LATER = ("evidence.", "bookkeeper.")  # written only once the weights have passed their check


class Trainer(nn.Module):
    """Trains a model, on the device where it is. `state_dict()` is what training adds to it."""

    model: Policy

    def __init__(self, model: Policy, spec: UpdateSpec, parallel: DataParallel) -> None:
        super().__init__()
        vars(self)["model"] = model  # not a submodule: its weights are saved apart
        self.spec, self.parallel = spec, parallel
        self.flat = flatten(model.parameters())
        self.device = self.flat.values.device
        self._live: list[Tensor] = []
        self._normalize = Graphed(self._update_normalizers, self.device.type == "cpu")
        self.evidence: Evidence | None = None
        if spec.kept_samples:
            self.evidence = Evidence(model, spec.kept_samples).to(self.device)
            self.bookkeeper = Bookkeeper(
                self.evidence.ledger, spec.total_envs, model.actor.sizes[0]
            ).to(self.device)

    def update(self, rollout: Rollout, rates: Rates, iteration: int) -> Diagnostics:
        """Learn from one rollout. All randomness follows from the seed and `iteration`."""
        raise NotImplementedError

    @staticmethod
    def _without_last(flat: Flat, module: nn.Module) -> tuple[Flat, Flat]:
        """A buffer, split before the parameters of `module`, which are its last."""
        return flat.split(-sum(parameter.numel() for parameter in module.parameters()))

    def _update_normalizers(self, observations: Tensor, returns: Tensor) -> None:
        self.model.observations.update(observations)
        self.model.returns.update(returns)

    def _remember(self) -> None:
        """Copy what an update changes before its loss is known to be finite."""
        if not self._live:
            own = [t for name, t in self.state_dict().items() if not name.startswith(_LATER)]
            self._live = [self.flat.values, *self.model.buffers(), *own]
            self._before = [torch.empty_like(tensor) for tensor in self._live]
        torch._foreach_copy_(self._before, self._live)

    def _check_finite(self, iteration: int) -> None:
        """Go back to the remembered state, and raise, unless the weights are all finite."""
        if not math.isfinite(self.flat.values.sum()):
            torch._foreach_copy_(self._live, self._before)
            mend = "lower critic_lr or lr" if self.spec.chain else "lower lr, or set grad_clip"
            raise FloatingPointError(
                f"the loss became NaN or infinite in iteration {iteration + 1}, and the weights "
                f"were left as they were before it; {mend}"
            )

    def _keep_evidence(
        self, rollout: Rollout, values: Tensor, next_values: Tensor, iteration: int
    ) -> dict[str, Tensor]:
        """`values` and `next_values` are the agent's, [T, N]. Gives the pool's diagnostics."""
        assert self.evidence
        model, pool = self.model, self.evidence.pool
        points = model.points(
            rollout.observations[:-1].flatten(0, 1), rollout.actions.flatten(0, 1)
        )
        self.bookkeeper.enter(model, rollout, points, values, next_values, iteration + 1)
        pool.offer(model, points, iteration + 1)
        return {"pool_width": pool.width, "pool_effective_size": pool.effective_size}
