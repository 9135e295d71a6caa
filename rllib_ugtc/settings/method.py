"""A method is a backbone with optional parts: `[ugtc-][lt-]BACKBONE`."""

from dataclasses import dataclass
from itertools import product

from rllib_ugtc.errors import unknown

BACKBONES = {
    "ppo": "Proximal policy optimisation",
    "a2c": "Advantage actor-critic",
    "sac": "Soft actor-critic",
    "td3": "Twin delayed DDPG",
    "ddpg": "Deep deterministic policy gradient",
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
        family = ["on_policy"] if self.backbone in ("ppo", "a2c") else ["off_policy"]
        family += ["deterministic"] * (self.backbone in ("td3", "ddpg"))
        parts = "ugtc" if self.ugtc else "gae", "lt" if self.lt else "optimized"
        return frozenset({self.backbone, *family, *parts})

    @property
    def description(self) -> str:
        parts = ["uncertainty-gated advantages"] * self.ugtc + ["a sampled critic"] * self.lt
        return BACKBONES[self.backbone] + ", with " * bool(parts) + " and ".join(parts)

    @staticmethod
    def parse(name: object) -> "Method":
        key = str(name).strip().lower().replace("_", "-")
        if key not in METHODS:
            raise unknown("method", name, METHODS, "`ugtc list` shows them all.")
        return METHODS[key]


_ALL = [Method(*parts) for parts in product(BACKBONES, (False, True), (False, True))]
METHODS = {str(method): method for method in _ALL}
