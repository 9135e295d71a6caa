"""Which settings belong to the critics, where all others belong to RLlib's PPO."""

from collections.abc import Mapping
from typing import Any

from rllib_ugtc.errors import InputError, unknown
from rllib_ugtc.settings.resolve import resolve
from rllib_ugtc.settings.schema import Settings, declared

METHODS = ("ugtc", "lt", "ugtc-lt")

CRITIC_SETTINGS = (
    *(n for n in Settings.model_fields if declared(n)["group"] in ("UGTC", "Latent Trajectory")),
    "fcnet_hiddens",
    "fcnet_activation",
    "normalize_advantages",
    "normalize_observations",
    "normalize_returns",
    "observation_outliers",
    "bfloat16",
    "steps",  # what a percentage in a schedule of critic_lr is of
)


def critic_settings(method: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The checked settings with their defaults, as plain data that `resolve` accepts."""
    name = str(method).lower().replace("_", "-").removesuffix("-ppo")
    if name not in METHODS:
        raise unknown("method", method, METHODS, f"Stock PPO takes {', '.join(METHODS)}.")
    for key, value in given.items():
        if key in Settings.model_fields and key not in CRITIC_SETTINGS:
            raise InputError(
                f"{key}={value!r} is not a setting of the critics; set it, or its counterpart, "
                "on the PPOConfig"
            )
    if "fcnet_hiddens" in given and "ugtc" in name:
        raise InputError(
            f"fcnet_hiddens={given['fcnet_hiddens']!r} would size no network of {name}; set "
            "ugtc_hiddens for the critics, or the PPOConfig's model_config for the policy"
        )
    settings = resolve({**given, "method": f"{name}-ppo"}, preset=False).as_dict()
    return {key: value for key, value in settings.items() if key in ("method", *CRITIC_SETTINGS)}
