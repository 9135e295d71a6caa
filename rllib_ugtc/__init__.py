"""Uncertainty-gated advantages and sampled critics on Ray RLlib."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rllib_ugtc.agent.agent import Agent, load_agent
    from rllib_ugtc.core.advantages.plugin import UGTCModule
    from rllib_ugtc.errors import InputError
    from rllib_ugtc.rllib.algorithm import UGTC
    from rllib_ugtc.rllib.config import UGTCConfig
    from rllib_ugtc.rllib.stock import attach

__all__ = ["UGTC", "Agent", "InputError", "UGTCConfig", "UGTCModule", "attach", "load_agent"]

# Each name is imported on first use, so that only those who train pay for importing Ray.
_HOMES = {
    "Agent": "agent.agent",
    "load_agent": "agent.agent",
    "UGTCModule": "core.advantages.plugin",
    "InputError": "errors",
    "UGTC": "rllib.algorithm",
    "UGTCConfig": "rllib.config",
    "attach": "rllib.stock",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


if "gymnasium" in sys.modules:  # `core` must load without it
    import_module(f"{__name__}.envs")  # registers IndoorEscape-v0 and the other MDPs
