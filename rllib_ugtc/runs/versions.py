"""The format of a run's files, and how runs of earlier formats go on as they began."""

from collections.abc import Container, Mapping
from typing import Any

from rllib_ugtc.settings.method import METHODS
from rllib_ugtc.settings.schema import FORMAT_1_VALUES, applies

FORMAT_VERSION = 2
# Settings that format 1 had too, with another default.
_FORMER_DEFAULTS = {"evaluation_max_episode_steps": 10_000}


def format_1_values(method: object) -> dict[str, Any]:
    """What runs of format 1 have for this method's settings that are new, or have a new default."""
    parts = METHODS.get(str(method))
    values = _FORMER_DEFAULTS | FORMAT_1_VALUES
    return {name: v for name, v in values.items() if parts and applies(name, parts)}


def completed(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A run's saved settings, with those that did not exist when it began."""
    added = format_1_values(saved.get("method"))
    return dict(saved) | {name: value for name, value in added.items() if name not in saved}


def inherited(saved: Mapping[str, Any], given: Container[str]) -> dict[str, Any]:
    """The format-1 values that a run still has. They hold unless the user gives others."""
    values = format_1_values(saved.get("method")).items()
    return {name: v for name, v in values if name not in given and saved.get(name, v) == v}
