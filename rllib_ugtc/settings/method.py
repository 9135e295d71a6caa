"""A method is a backbone with optional parts: `[ugtc-]BACKBONE`."""

from dataclasses import dataclass
from itertools import product

from rllib_ugtc.errors import unknown

BACKBONES = {"ppo": "Proximal policy optimisation", "a2c": "Advantage actor-critic"}


@dataclass(frozen=True)
class Method:
    backbone: str
    ugtc: bool = False

    def __str__(self) -> str:
        return "ugtc-" * self.ugtc + self.backbone

    @property
    def traits(self) -> frozenset[str]:
        """The words by which a setting says which methods it belongs to."""
        return frozenset({self.backbone, "ugtc" if self.ugtc else "gae"})

    @property
    def description(self) -> str:
        return BACKBONES[self.backbone] + ", with uncertainty-gated advantages" * self.ugtc

    @staticmethod
    def parse(name: object) -> "Method":
        key = str(name).strip().lower().replace("_", "-")
        if key not in METHODS:
            raise unknown("method", name, METHODS, "`ugtc list` shows them all.")
        return METHODS[key]


METHODS = {
    str(method): method for method in (Method(*p) for p in product(BACKBONES, (False, True)))
}
