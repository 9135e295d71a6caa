"""What the on-policy and the off-policy update share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from rllib_ugtc.core.diagnostics import Diagnostics
from rllib_ugtc.core.intervals import Evidence
from rllib_ugtc.core.ledger import Bookkeeper
from rllib_ugtc.core.networks import Flat, flatten
from rllib_ugtc.core.policy import Policy
from rllib_ugtc.core.rollout import Rollout
from rllib_ugtc.core.specs import Rates, UpdateSpec
from rllib_ugtc.core.team import Team


class Trainer(nn.Module):
    """Trains a model, on the device where it is. `state_dict()` is what training adds to it."""

    def __init__(self, model: Policy, spec: UpdateSpec, team: Team) -> None:
        super().__init__()
        vars(self)["model"] = model  # not a submodule: its weights are saved apart
        self.spec, self.team = spec, team
        self.flat = flatten(model.parameters())
        self.device = self.flat.values.device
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

    @contextmanager
    def _guarded(self, iteration: int) -> Iterator[None]:
        """Undo the block's changes to the weights, and raise, unless they are all finite."""
        before = self.flat.values.clone()
        yield
        if not math.isfinite(self.flat.values.sum()):
            self.flat.values.copy_(before)
            raise FloatingPointError(
                f"the loss became NaN or infinite in iteration {iteration + 1}, and the weights "
                "were left as they were before it; lower lr, or set grad_clip"
            )

    def _keep_evidence(
        self, model: Policy, rollout: Rollout, values: Tensor, next_values: Tensor, iteration: int
    ) -> dict[str, Tensor]:
        """`values` and `next_values` are the agent's, [T, N]. Gives the pool's diagnostics."""
        assert self.evidence
        pool = self.evidence.pool
        points = model.points(
            rollout.observations[:-1].flatten(0, 1), rollout.actions.flatten(0, 1)
        )
        self.bookkeeper.enter(model, rollout, points, values, next_values, iteration + 1)
        pool.offer(model, points, iteration + 1)
        return {"pool_width": pool.width, "pool_effective_size": pool.effective_size}
