"""A sweep file, read and checked."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    field_validator,
)

from rllib_ugtc.errors import InputError, needs_extra, refuse, unknown
from rllib_ugtc.runs.formatting import printable
from rllib_ugtc.settings.kinds import Float, Int, Listed
from rllib_ugtc.settings.method import METHODS, Method
from rllib_ugtc.settings.reading import number, read_mapping
from rllib_ugtc.settings.resolve import (
    MAPPINGS,
    asks_nothing,
    name_fault,
    reason_of,
    setting_of,
    unpacked,
)
from rllib_ugtc.settings.schema import Role, Settings, with_role
from rllib_ugtc.tune.space import Dimension

MAX_TRIALS = 10_000

# What can change in the middle of a run, as no array's shape and no counter depends on it.
MUTABLE = with_role(Role.MUTABLE)
_OWN_KEYS = {"method": "methods", "env": "envs", "seed": "seeds"}
_NEEDS = {"rungs": "asha", "reduction_factor": "asha"} | {
    "generations": "pbt",
    "quantile_fraction": "pbt",
}

Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Values = Annotated[
    dict[str, Any],
    BeforeValidator(lambda value: {} if value is None else value),
    AfterValidator(unpacked),
]


class SweepFile(BaseModel):
    methods: Annotated[list[str], Listed] = []
    envs: Annotated[list[str], Listed, Field(min_length=1)]
    seeds: Annotated[list[Annotated[Int, Field(ge=0)]], Field(min_length=1)] = [0]
    steps: Annotated[Int, Field(ge=1)] | None = None
    settings: Values = {}
    variants: dict[str, Values] = {}
    search: dict[str, Dimension] = {}
    num_samples: Int = Field(10, ge=1)
    search_alg: Annotated[Literal["random", "optuna"], Lower] = "random"
    search_seed: Int = Field(0, ge=0)
    scheduler: Annotated[Literal["asha", "pbt"] | None, Lower] = None
    rungs: Int = Field(3, ge=2, le=10)
    reduction_factor: Int = Field(3, ge=2, le=100)
    generations: Int = Field(10, ge=2, le=1000)
    quantile_fraction: Float = Field(0.25, gt=0, le=0.5)
    calibrate: bool = False
    max_concurrent_trials: Int = Field(MAX_TRIALS, ge=1)
    max_failures: Int = Field(2, ge=0)

    @field_validator("methods")
    @classmethod
    def _canonical(cls, names: list[str]) -> list[str]:
        return [str(Method.parse(name)) for name in names]

    @field_validator("seeds", mode="before")
    @classmethod
    def _counted(cls, typed: Any) -> Any:
        if isinstance(typed, list):
            return typed
        if type(count := number(typed)) is not int or not 1 <= count <= MAX_TRIALS:
            raise InputError(
                f"{typed!r} is neither a count from 1 to {MAX_TRIALS:,} nor a list such as [0, 7]"
            )
        return list(range(count))

    @field_validator("methods", "envs", "seeds")
    @classmethod
    def _distinct(cls, items: list[Any]) -> list[Any]:
        seen = set()
        for item in items:
            if item in seen:
                raise InputError(f"{item} is listed twice; keep one of them")
            seen.add(item)
        return items

    @field_validator("variants", mode="before")
    @classmethod
    def _labelled(cls, typed: Any) -> Any:
        return {printable(k): v for k, v in typed.items()} if isinstance(typed, dict) else typed

    @field_validator("search", mode="before")
    @classmethod
    def _dimensions(cls, typed: Any) -> Any:
        if not isinstance(typed, dict):
            return typed
        parsed = {}
        for name, values in typed.items():
            with blaming(name):
                parsed[str(name)] = Dimension.parse(values, literal=setting_of(name) in MAPPINGS)
        return parsed

    @staticmethod
    def read(path: Path) -> SweepFile:
        typed = {
            key: value
            for key, value in read_mapping(path, names_under="variants").items()
            if value is not None
        }
        with blaming(path):
            return SweepFile.parse(typed)

    @staticmethod
    def parse(typed: dict[str, Any]) -> SweepFile:
        for key in typed:
            if key in SweepFile.model_fields:
                continue
            if key in Settings.model_fields and key not in _OWN_KEYS:
                raise InputError(f"{key} is a setting; put it under `settings:`")
            raise unknown("key", key, SweepFile.model_fields)
        if "envs" not in typed:
            raise InputError("envs is missing; add a line such as `envs: [CartPole-v1]`")
        try:
            file = SweepFile(**typed)
        except ValidationError as error:
            raise _explained(error) from None
        file._check_names()
        file._check_search()
        return file

    @property
    def common(self) -> dict[str, Any]:
        """The settings that all trials share, each where it belongs to the method."""
        return self.settings | ({"steps": self.steps} if self.steps else {})

    @property
    def drawn(self) -> list[str]:
        return [name for name, dimension in self.search.items() if dimension.kind != "grid"]

    @property
    def stages(self) -> list[float]:
        """The shares of the budget at which a scheduler compares settings, and then 1."""
        if self.scheduler == "asha":
            return [float(self.reduction_factor) ** -k for k in reversed(range(self.rungs))]
        count = self.generations if self.scheduler == "pbt" else 1
        return [(k + 1) / count for k in range(count)]

    def methods_of(self, variant: dict[str, Any]) -> list[str]:
        return [str(Method.parse(variant["method"]))] if "method" in variant else self.methods

    def _check_names(self) -> None:
        methods, faults = list(self.methods), list[str]()
        for label, variant in self.variants.items():
            with blaming(f"variants: {label}"):
                if not (own := self.methods_of(variant)):
                    raise InputError("it has no method; give it one, or add `methods:`")
                for name in variant.keys() & self.search.keys():
                    raise InputError(f"{name} is under search too; keep one of them")
            values = {name: value for name, value in variant.items() if name != "method"}
            faults += _faults(f"variants: {label}", values, own)
            methods += own
        if not methods:
            raise InputError("methods is missing; add a line such as `methods: [ppo, ugtc-ppo]`")
        refuse(
            [
                *faults,
                *_faults("settings", self.settings, methods),
                *_faults("search", self.search, methods),
            ]
        )
        if self.steps and "steps" in self.settings:
            raise InputError("steps is under settings too; keep one of them")
        for name in self.search.keys() & self.common.keys():
            raise InputError(f"search: {name} is also given a fixed value; keep one of them")
        if self.calibrate and not any(Method.parse(method).lt for method in methods):
            raise InputError("calibrate: only lt- methods are calibrated; add one, or remove it")

    def _check_search(self) -> None:
        given, optuna = self.model_fields_set, self.search_alg == "optuna"
        for key in given & _NEEDS.keys():
            if self.scheduler != _NEEDS[key]:
                raise InputError(f"{key} needs `scheduler: {_NEEDS[key]}`; add that, or remove it")
        if not self.drawn:
            for key in sorted(given & {"num_samples", "search_alg", "search_seed"}):
                raise InputError(
                    f"{key} needs a distribution under search, such as "
                    "`lr: {loguniform: [1e-4, 1e-2]}`; add one, or remove it"
                )
        if self.scheduler and not self.search:
            raise InputError("scheduler needs settings to compare; add `search:`, or remove it")
        if self.scheduler and "steps" in self.search:
            raise InputError("search: a scheduler compares at equal steps; use variants for steps")
        if optuna and self.scheduler == "pbt":
            raise InputError("search_alg: pbt chooses its own settings; remove one of the two")
        for name, dimension in self.search.items():
            if dimension.kind == "grid" and (optuna or self.scheduler == "pbt"):
                raise InputError(
                    f"search: {name}: {'optuna' if optuna else 'pbt'} takes no grid; write "
                    "{choice: [...]}, or use variants"
                )
            if self.scheduler == "pbt" and name not in MUTABLE:
                raise InputError(
                    f"search: pbt cannot change {name} during a run; use variants for it. "
                    f"It can change {', '.join(MUTABLE)}"
                )
        if self.scheduler == "pbt" and self.num_samples < 2:
            raise InputError("num_samples: pbt needs a population of 2 or more; raise it")
        if optuna:
            needs_extra("optuna", "optuna")


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Puts `place` in front of the message of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{printable(place)}: {error}") from None


def _faults(place: str, values: dict[str, Any], methods: list[str]) -> Iterator[str]:
    """What is wrong with the names of settings that are meant for any of `methods`."""
    parts = [METHODS[method] for method in methods]
    for name, value in values.items():
        if name in _OWN_KEYS:
            yield f"{place}: {name} does not go here; list it under `{_OWN_KEYS[name]}:`"
        elif (fault := name_fault(setting_of(name), parts)) and not all(
            asks_nothing(name, value, method) for method in parts
        ):
            yield f"{place}: {fault}"


def _explained(error: ValidationError) -> InputError:
    first = error.errors()[0]
    key = ": ".join(str(part) for part in first["loc"] if not isinstance(part, int))
    if isinstance(cause := first.get("ctx", {}).get("error"), InputError):
        return InputError(f"{key}: {cause}")
    reason = {
        "dict_type": "must be lines of the form `name: value`",
        "too_short": "must list one or more",
    }.get(first["type"], reason_of(error))
    return InputError(f"{key}: {first['input']!r:.80} {reason}")
