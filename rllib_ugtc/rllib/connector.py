"""The connector that computes advantages, on the rollout worker."""

from typing import Any

from ray.rllib.connectors.connector_v2 import ConnectorV2

from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.core.models.actor_critic import Model
from rllib_ugtc.rllib.module import UGTCRLModule


class AdvantageConnector(ConnectorV2):
    """One stacked critic pass, the gate and both advantages, once for a whole rollout."""

    def __call__(
        self, *, rl_module: UGTCRLModule, batch: Rollout, shared_data: dict[str, Any], **_: Any
    ) -> Rollout:
        if isinstance(rl_module.model, Model):  # off-policy, they come from the replay instead
            batch.estimate = rl_module.model.estimate(batch, shared_data["generator"])
        return batch
