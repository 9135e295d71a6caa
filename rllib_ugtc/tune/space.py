"""The values that a search may give one setting: a grid, or one of Tune's distributions."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rllib_ugtc.errors import InputError, unknown
from rllib_ugtc.settings.reading import number

_RANGES = ("uniform", "loguniform", "randint", "lograndint")
KINDS = ("grid", "grid_search", "choice", *_RANGES, *(f"q{kind}" for kind in _RANGES))
RESAMPLE_PROBABILITY = 0.25


@dataclass(frozen=True)
class Dimension:
    kind: str
    arguments: list[Any]  # the values of a grid or a choice; else low, high and perhaps a step

    @staticmethod
    def parse(typed: Any, *, literal: bool = False) -> Dimension:
        """From `[a, b]`, which is a grid, or from `{kind: arguments}`.

        With `literal`, listed text such as `2M` stays text.
        """
        if not isinstance(typed, dict):
            typed = {"grid": typed}
        if len(typed) != 1:
            raise InputError("give a list, or one distribution such as {loguniform: [1e-4, 1e-2]}")
        ((kind, arguments),) = typed.items()
        if kind not in KINDS:
            raise unknown("distribution", kind, KINDS, f"There are {', '.join(KINDS)}.")
        arguments = arguments if isinstance(arguments, list) else [arguments]
        dimension = Dimension(kind.removesuffix("_search"), arguments)
        if not (literal and dimension.is_listed):
            dimension = Dimension(dimension.kind, list(map(number, arguments)))
        dimension._check()
        return dimension

    @property
    def is_listed(self) -> bool:
        return self.kind in ("grid", "choice")

    @property
    def probes(self) -> list[Any]:
        """Values such that a setting which takes them all takes any draw."""
        if self.is_listed:
            return self.arguments
        low, high = self._bounds
        return [low, high, self._snap(low + (high - low) / math.pi)]

    def domain(self) -> Any:
        """As Tune's object. A choice is among indices, as its values may be lists."""
        from ray import tune

        if self.is_listed:
            return tune.choice(list(range(len(self.arguments))))
        return getattr(tune, self.kind)(*self.arguments)

    def decode(self, raw: Any) -> Any:
        """The setting's value for a draw from `domain`."""
        return self.arguments[raw] if self.is_listed else self._snap(raw)

    def encode(self, value: Any) -> Any:
        return self.arguments.index(value) if self.is_listed else value

    def draw(self, random: np.random.Generator) -> Any:
        return self.decode(self.domain().sample(random_state=random))

    def perturb(self, value: Any, random: np.random.Generator) -> Any:
        """A new draw, or else a neighbour of `value`, never outside the range."""
        if random.random() < RESAMPLE_PROBABILITY:
            return self.draw(random)
        sign = int(random.choice([-1, 1]))
        if self.is_listed:
            return self.arguments[min(max(self.encode(value) + sign, 0), len(self.arguments) - 1)]
        low, high = self._bounds
        distance = 0.2 * value if "log" in self.kind else 0.1 * (high - low)
        return self._snap(value + sign * max(distance, self._step))

    @property
    def _step(self) -> float:
        return self.arguments[2] if self.kind.startswith("q") else int("int" in self.kind)

    @property
    def _bounds(self) -> tuple[float, float]:
        low, high = self.arguments[:2]
        return low, high - (self.kind in ("randint", "lograndint"))  # as in Tune

    def _snap(self, value: float) -> float:
        """On the step, within the range, and with few enough digits to type again."""
        step, (low, high) = self._step, self._bounds
        value = round(value / step) * step if step else float(f"{value:.4g}")
        value = min(max(value, low), high)
        return int(value) if "int" in self.kind else float(f"{value:.12g}")

    def _check(self) -> None:
        kind, arguments = self.kind, self.arguments
        if self.is_listed:
            if not arguments:
                raise InputError("the list is empty; give one or more values")
            if len(set(map(repr, arguments))) < len(arguments):
                raise InputError("a value is repeated; keep one of them")
            return
        form = ["low", "high", "step"][: 2 + kind.startswith("q")]
        types, what = ((int,), "whole numbers") if "int" in kind else ((int, float), "numbers")
        if len(arguments) != len(form) or not all(
            type(argument) in types and abs(argument) < 1e18 for argument in arguments
        ):
            raise InputError(f"{kind} takes [{', '.join(form)}] as {what}, not {arguments}")
        low, high, *steps = arguments
        if low >= high:
            raise InputError(f"{kind}'s low of {low} must be below its high of {high}")
        if "log" in kind and low <= 0:
            raise InputError(f"{kind}'s low of {low} must be above 0")
        for step in steps:
            if step <= 0 or not all(math.isclose(x / step, round(x / step)) for x in (low, high)):
                raise InputError(f"{kind}'s step of {step} must be above 0 and divide both bounds")
