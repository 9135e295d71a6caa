"""The Learner: the only writer of weights, normalisers and the gate's average."""

import socket
import warnings
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from rllib_ugtc.agent.agent import load_arrays, to_arrays
from rllib_ugtc.core.acceleration.data_parallel import ALONE, DataParallel
from rllib_ugtc.core.acceleration.kernels import torch_threads
from rllib_ugtc.core.algorithms.diagnostics import Diagnostics
from rllib_ugtc.core.algorithms.off_policy import OffPolicy
from rllib_ugtc.core.algorithms.policy_gradient import PolicyGradient
from rllib_ugtc.core.algorithms.sac import SAC
from rllib_ugtc.core.algorithms.td3 import TD3
from rllib_ugtc.core.algorithms.trainer import Trainer
from rllib_ugtc.core.data.replay import row_width
from rllib_ugtc.core.models.q_model import QModel
from rllib_ugtc.core.specs import UpdateSpec, pick
from rllib_ugtc.errors import InputError
from rllib_ugtc.runs.checkpoint import Arrays
from rllib_ugtc.settings.schema import Settings


def check_gpu(settings: Settings) -> None:
    """To be called in the process that is to learn."""
    if (share := settings.num_gpus_per_learner) and not torch.cuda.is_available():
        raise InputError(
            f"num_gpus_per_learner={share:g}, but torch finds no GPU on {socket.gethostname()}; "
            "set it to 0, or install a CUDA build of torch there"
        )


def trainer_class(settings: Settings) -> type[Trainer]:
    return {"ppo": PolicyGradient, "a2c": PolicyGradient, "sac": SAC}.get(
        settings.parts.backbone, TD3
    )


@dataclass
class UpdateResult:
    diagnostics: Diagnostics
    weights: Arrays | None


class UGTCLearner(TorchLearner):
    def configure_optimizers(self) -> None:
        self.settings: Settings = self.config.settings
        parallel = ALONE
        if self.settings.num_learners > 1:
            parallel = DataParallel(
                torch.distributed.get_rank(), torch.distributed.get_world_size()
            )
        model = self.module[DEFAULT_MODULE_ID].model
        spec = pick(UpdateSpec, self.settings)
        if spec.replay:
            check_replay_fits(self.settings, model, self._device)
        self.trainer = trainer_class(self.settings)(model, spec, parallel)

    def update(
        self,
        *,
        training_data: Any,
        timesteps: dict[str, int],
        iteration: int,
        return_state: bool = False,
        **_: Any,
    ) -> UpdateResult:
        rates = self.settings.rates(timesteps["num_env_steps_sampled_lifetime"])
        with torch_threads(self.settings.num_threads):
            diagnostics = self.trainer.update(training_data.batch, rates, iteration)
        diagnostics.scalars["lr"] = rates.lr
        weights = self.module[DEFAULT_MODULE_ID].get_state() if return_state else None
        return UpdateResult(diagnostics, weights)

    def get_replay(self) -> Arrays:
        """Apart from the rest of the state, as it is large. On a CPU this is no copy."""
        state = self.trainer.replay.state() if isinstance(self.trainer, OffPolicy) else {}
        return {name: tensor.cpu().numpy() for name, tensor in state.items()}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if isinstance(self.trainer, OffPolicy) and state.get("replay"):
            with warnings.catch_warnings(
                action="ignore"
            ):  # the arrays are read-only, and only read
                self.trainer.replay.load(
                    {k: torch.from_numpy(v) for k, v in state["replay"].items()}
                )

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


def check_replay_fits(settings: Settings, model: QModel, device: torch.device) -> None:
    row = 4 * row_width(model.features, model.distribution.dimensions)
    free = (
        torch.cuda.mem_get_info(device)[0]
        if device.type == "cuda"
        else psutil.virtual_memory().available
    )
    if (needed := settings.replay_capacity * row) > free:
        raise InputError(
            f"replay_capacity={settings.replay_capacity:,} needs {needed / 2**30:,.1f} GiB, and "
            f"{free / 2**30:,.1f} GiB are free; lower it to {free // row // 2:,} or less"
        )
