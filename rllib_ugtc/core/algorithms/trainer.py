"""What the on-policy and the off-policy update share."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from rllib_ugtc.core import seeding
from rllib_ugtc.core.acceleration.data_parallel import DataParallel
from rllib_ugtc.core.acceleration.graphs import Graphed
from rllib_ugtc.core.algorithms.diagnostics import Diagnostics
from rllib_ugtc.core.algorithms.optimizers import Optimizer
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.core.intervals.beliefs import Evidence
from rllib_ugtc.core.intervals.return_table import Bookkeeper
from rllib_ugtc.core.models.value_model import ValueModel
from rllib_ugtc.core.networks.encoder import Encoder, trained_parameters
from rllib_ugtc.core.networks.flat import Flat, flatten
from rllib_ugtc.core.networks.mlp import StackedMLP
from rllib_ugtc.core.sgmcmc.chain import Chain
from rllib_ugtc.core.specs import Rates, UpdateSpec

_LATER = ("evidence.", "bookkeeper.")  # written only once the weights have passed their check


def critic_updater(
    network: StackedMLP,
    flat: Flat,
    spec: UpdateSpec,
    parallel: DataParallel,
    epsilon: float = 1e-5,
    encoder: Encoder | None = None,
) -> Chain | Optimizer:
    """Chains for these critics or, if the method has none, an optimiser for their encoder too."""
    if spec.chain:
        return Chain(network, flat.of(network), spec.chain, parallel)
    return Optimizer(spec.optimizer, flat.of(encoder, network), spec.grad_clip, epsilon)


class Trainer(nn.Module):
    """Trains a model, on the device where it is. `state_dict()` is what training adds to it."""

    model: ValueModel
    evidence_gamma: Tensor  # the discount of the evidence's returns; on the CPU

    def __init__(self, model: ValueModel, spec: UpdateSpec, parallel: DataParallel) -> None:
        super().__init__()
        vars(self)["model"] = model  # not a submodule: its weights are saved apart
        self.spec, self.parallel = spec, parallel
        self.flat = flatten(trained_parameters(model))
        self.device = self.flat.values.device
        self._live: list[Tensor] = []
        self._normalize = Graphed(self._update_normalizers, self.device.type == "cpu")
        self.evidence: Evidence | None = None
        if spec.kept_samples:
            self.evidence = Evidence(model, spec.kept_samples).to(self.device)
            self.bookkeeper = Bookkeeper(self.evidence.ledger, spec.total_envs, model.features).to(
                self.device
            )
            self.register_buffer(
                "evidence_gamma", torch.tensor(model.spec.gamma, dtype=torch.float64)
            )

    @torch.inference_mode()
    @np.errstate(all="ignore")  # a tape calls NumPy, and `_check_finite` tells of any overflow
    def update(self, rollout: Rollout, rates: Rates, iteration: int) -> Diagnostics:
        """Learn from one rollout. All randomness follows from the seed and `iteration`."""
        self._remember()
        if self.model.encoder is None:
            return self._update(rollout, rates, iteration)
        # Dropout draws from torch's global generator.
        counters = iteration, self.parallel.rank
        with seeding.GlobalStreams(
            seeding.seeds(self.spec.seed, seeding.Stream.UPDATE, *counters, 0)[0]
        ):
            return self._update(rollout, rates, iteration)

    def _update(self, rollout: Rollout, rates: Rates, iteration: int) -> Diagnostics:
        raise NotImplementedError

    def _graphed[Result](self, step: Callable[..., Result]) -> Graphed[Result]:
        """A collective call is left out of graphs, as it would tie the learners' captures together,
        and so is an encoder's code."""
        return Graphed(step, enabled=self.parallel.size == 1 and self.model.encoder is None)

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
            raise FloatingPointError(
                f"the loss became NaN or infinite in iteration {iteration + 1}, and the weights "
                f"were left as they were before it; {self._mend()}"
            )

    def _mend(self) -> str:
        return "lower critic_lr or lr" if self.spec.chain else "lower lr, or set grad_clip"

    def _share_buffers(self) -> None:
        """Each learner's encoders have seen their own share of each batch, as in BatchNorm's
        statistics. From here on all have the mean."""
        if self.parallel.size > 1:
            for part in (*self.model.modules(), *self.modules()):
                for buffer in part.buffers() if isinstance(part, Encoder) else ():
                    if buffer.is_floating_point():
                        self.parallel.sum_(buffer.div_(self.parallel.size))

    def _keep_evidence(
        self, rollout: Rollout, values: Tensor, next_values: Tensor, iteration: int
    ) -> dict[str, Tensor]:
        """`values` and `next_values` are the agent's, [T, N]. Gives the pool's diagnostics."""
        assert self.evidence
        model, pool = self.model, self.evidence.pool
        if self.evidence_gamma != model.spec.gamma:  # as population-based training may have it
            self.evidence.clear()
            self.bookkeeper.owed.zero_()
            self.evidence_gamma.fill_(model.spec.gamma)
        points = model.points(
            rollout.observations[:-1].flatten(0, 1), rollout.actions.flatten(0, 1)
        )
        self.bookkeeper.enter(model, rollout, points, values, next_values, iteration + 1)
        pool.offer(model, points, iteration + 1)
        return {"pool_width": pool.width, "pool_effective_size": pool.effective_size}
