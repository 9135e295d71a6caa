"""The Learner: the only writer of weights, normalisers and the gate's average."""

import pkgutil
import socket
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from rllib_ugtc.agent.agent import load_arrays, to_arrays
from rllib_ugtc.core.acceleration.data_parallel import ALONE, DataParallel
from rllib_ugtc.core.acceleration.kernels import torch_threads
from rllib_ugtc.core.algorithms.diagnostics import Diagnostics
from rllib_ugtc.core.algorithms.off_policy import OffPolicy
from rllib_ugtc.core.algorithms.trainer import Trainer
from rllib_ugtc.core.specs import UpdateSpec, pick
from rllib_ugtc.errors import InputError
from rllib_ugtc.rllib.memory import check_memory
from rllib_ugtc.runs.checkpoint import Arrays
from rllib_ugtc.settings.method import BACKBONES
from rllib_ugtc.settings.schema import Settings


def check_gpu(settings: Settings) -> None:
    """To be called in the process that is to learn."""
    if (share := settings.num_gpus_per_learner) and not torch.cuda.is_available():
        raise InputError(
            f"num_gpus_per_learner={share:g}, but torch finds no GPU on {socket.gethostname()}; "
            "set it to 0, or install a CUDA build of torch there"
        )


@dataclass
class UpdateResult:
    diagnostics: Diagnostics
    weights: Arrays | None


class UGTCLearner(TorchLearner):
    def build(self) -> None:
        """TorchLearner's own asks Ray for the GPU, which would start an instance."""
        if ray.is_initialized() or not self.config.num_gpus_per_learner:
            return super().build()
        if (index := self.config.local_gpu_idx) >= (count := torch.cuda.device_count()):
            raise InputError(f"local_gpu_idx={index}, but torch finds {count} GPUs, counted from 0")
        self._device = torch.device("cuda", index)
        return Learner.build(self)

    def configure_optimizers(self) -> None:
        self.settings: Settings = self.config.settings
        parallel = ALONE
        if self.settings.num_learners > 1:
            parallel = DataParallel(
                torch.distributed.get_rank(), torch.distributed.get_world_size()
            )
        model = self.module[DEFAULT_MODULE_ID].model
        check_memory(self.settings, model, self._device)
        named = BACKBONES[self.settings.parts.backbone].trainer
        kind = pkgutil.resolve_name(f"rllib_ugtc.core.algorithms.{named}")
        self.trainer: Trainer = kind(model, pick(UpdateSpec, self.settings), parallel)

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
            self.trainer.replay.load(state["replay"])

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
