"""TD3 (Fujimoto et al., 2018), with DDPG as its case of one Q network and no smoothing."""

from torch import Tensor

from rllib_ugtc.core.acceleration.data_parallel import ALONE, DataParallel
from rllib_ugtc.core.algorithms.losses import smoothed_actions
from rllib_ugtc.core.algorithms.off_policy import OffPolicy
from rllib_ugtc.core.algorithms.q_head import Target
from rllib_ugtc.core.models.q_model import QModel
from rllib_ugtc.core.networks.encoder import behind
from rllib_ugtc.core.networks.protocol import Network
from rllib_ugtc.core.specs import UpdateSpec


class TD3(OffPolicy):
    """It looks ahead with a target actor, and climbs the first Q."""

    q_loss_weight = 2

    def __init__(self, model: QModel, spec: UpdateSpec, parallel: DataParallel = ALONE) -> None:
        super().__init__(model, spec, parallel)
        self._target = Target(model.encoder, model.actor, self.flat)
        self._targets.append(self._target)
        self.target_actor, self.target_encoder = self._target.head, self._target.encoder
        self._first_q = [behind(model.q_encoder, model.q.member(0))]

    def climbed(self) -> list[Network]:
        return self._first_q

    def look_ahead(self, next_inputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor | None]:
        outputs = self._target.network.forward(next_inputs, self._rounding).outputs[0]
        actions, settings = self.model.distribution.mode(outputs), self.settings
        width, limit = settings.target_noise, settings.target_noise_clip
        return smoothed_actions(actions, noise, width, limit), None
