"""A method is a backbone with optional parts: `[ugtc-][lt-]BACKBONE`."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from rllib_ugtc.errors import unknown


class Backbone(NamedTuple):
    title: str
    family: tuple[str, ...]  # the traits that choose its objective
    trainer: str  # module:Class, in rllib_ugtc.core.algorithms


BACKBONES = {
    "ppo": Backbone(
        "Proximal policy optimisation", ("on_policy",), "policy_gradient:PolicyGradient"
    ),
    "a2c": Backbone("Advantage actor-critic", ("on_policy",), "policy_gradient:PolicyGradient"),
    "sac": Backbone("Soft actor-critic", ("off_policy", "stochastic"), "sac:SAC"),
    "td3": Backbone("Twin delayed DDPG", ("off_policy", "deterministic"), "td3:TD3"),
    "ddpg": Backbone(
        "Deep deterministic policy gradient", ("off_policy", "deterministic"), "td3:TD3"
    ),
}


@dataclass(frozen=True)
class Method:
    backbone: str
    lt: bool = False
    ugtc: bool = False

    def __str__(self) -> str:
        return "ugtc-" * self.ugtc + "lt-" * self.lt + self.backbone

    @property
    def traits(self) -> frozenset[str]:
        """The words by which a setting says which methods it belongs to."""
        parts = "ugtc" if self.ugtc else "gae", "lt" if self.lt else "optimized"
        return frozenset({*BACKBONES[self.backbone].family, *parts})

    @property
    def description(self) -> str:
        parts = ["uncertainty-gated advantages"] * self.ugtc + ["a sampled critic"] * self.lt
        return BACKBONES[self.backbone].title + ", with " * bool(parts) + " and ".join(parts)

    @staticmethod
    def parse(name: object) -> Method:
        key = str(name).strip().lower().replace("_", "-")
        if key not in METHODS:
            raise unknown("method", name, METHODS, "`ugtc list` shows them all.")
        return METHODS[key]


_ALL = [Method(*parts) for parts in product(BACKBONES, (False, True), (False, True))]
METHODS = {str(method): method for method in _ALL}
