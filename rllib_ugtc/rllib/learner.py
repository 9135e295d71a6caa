"""The Learner: the only writer of weights, normalisers and the gate's average."""

from dataclasses import dataclass
from typing import Any

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from rllib_ugtc.agent import load_arrays, to_arrays
from rllib_ugtc.core.diagnostics import Diagnostics
from rllib_ugtc.core.kernels import torch_threads
from rllib_ugtc.core.policy_gradient import PolicyGradient
from rllib_ugtc.core.specs import UpdateSpec, pick
from rllib_ugtc.core.team import ALONE, Team
from rllib_ugtc.runs.checkpoint import Arrays
from rllib_ugtc.settings.schema import Settings


@dataclass
class Lesson:
    diagnostics: Diagnostics
    weights: Arrays | None


class UGTCLearner(TorchLearner):
    def configure_optimizers(self) -> None:
        self.settings: Settings = self.config.settings
        team = ALONE
        if self.settings.num_learners > 1:
            team = Team(torch.distributed.get_rank(), torch.distributed.get_world_size())
        model = self.module[DEFAULT_MODULE_ID].model
        self.trainer = PolicyGradient(model, pick(UpdateSpec, self.settings), team)

    def update(
        self,
        *,
        training_data: Any,
        timesteps: dict[str, int],
        iteration: int,
        return_state: bool = False,
        **_: Any,
    ) -> Lesson:
        rates = self.settings.rates(timesteps["num_env_steps_sampled_lifetime"])
        with torch_threads(self.settings.num_threads):
            diagnostics = self.trainer.update(training_data.batch, rates, iteration)
        diagnostics.scalars["lr"] = rates.lr
        weights = self.module[DEFAULT_MODULE_ID].get_state() if return_state else None
        return Lesson(diagnostics, weights)

    def compute_loss_for_module(self, **_: Any) -> Any:
        raise NotImplementedError("the gradients are written out in rllib_ugtc.core")

    def _make_modules_ddp_if_necessary(self) -> None:
        """No DDP wrapper: the trainer all-reduces its one flat gradient."""

    def _get_optimizer_state(self) -> Arrays:
        return to_arrays(self.trainer)

    def _set_optimizer_state(self, state: Arrays) -> None:
        # What is kept for each env lapses when the number of envs has changed.
        own = to_arrays(self.trainer)
        load_arrays(self.trainer, own | {k: v for k, v in state.items() if v.shape == own[k].shape})
