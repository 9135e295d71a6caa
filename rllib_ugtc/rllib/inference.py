"""The calls by which scripts for RLlib's old API stack ask an Algorithm for actions."""

from typing import Any, NoReturn

from ray.rllib.core import DEFAULT_MODULE_ID

from rllib_ugtc.errors import InputError
from rllib_ugtc.rllib.module import UGTCRLModule

# These change nothing for a policy without memory, whose actions lie within the bounds.
_UNREAD = ("prev_action", "prev_reward", "info", "timestep", "episode", "clip_action")
_INSTEAD = "use algo.agent().act(observation), or load_agent(path).act(observation) after saving"


class Inference:
    module: UGTCRLModule

    def compute_single_action(
        self,
        observation: Any = None,
        state: Any = None,
        *,
        explore: bool | None = None,
        policy_id: str = DEFAULT_MODULE_ID,
        **others: Any,
    ) -> Any:
        """The env's action for its observation. As in RLlib, it is drawn unless `explore=False`."""
        wishes = {
            "state": bool(state),
            "policy_id": policy_id != DEFAULT_MODULE_ID,
            "unsquash_action=False": others.pop("unsquash_action", None) is False,
        } | {name: bool(value) for name, value in others.items() if name not in _UNREAD}
        if asked := [name for name, wished in wishes.items() if wished]:
            raise InputError(f"compute_single_action takes no {', '.join(asked)} here; {_INSTEAD}")
        return self.module.agent.act(observation, explore is None or explore)

    def compute_actions(self, observations: dict[Any, Any], **options: Any) -> dict[Any, Any]:
        return {
            key: self.compute_single_action(one, **options) for key, one in observations.items()
        }

    def get_policy(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"RLlib's new API stack has no Policy; {_INSTEAD}")
