"""What a sweep consists of: arms, their candidate settings, and a trial for each seed."""

import json
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import product
from statistics import fmean
from typing import Any

import numpy as np

from rllib_ugtc.envs.source import EnvSource
from rllib_ugtc.errors import InputError
from rllib_ugtc.runs.formatting import printable
from rllib_ugtc.runs.redaction import redacted
from rllib_ugtc.settings.method import Method
from rllib_ugtc.settings.resolve import merged, resolve, setting_of
from rllib_ugtc.settings.schema import Settings, applies
from rllib_ugtc.tune.space import Dimension
from rllib_ugtc.tune.sweep_file import MAX_TRIALS, SweepFile, blaming

# An evaluation can take as long as 10,000 steps of training, so short trials get fewer.
STEPS_PER_EVALUATION = 200_000
MAX_EVALUATIONS = 10


@dataclass(eq=False)
class Trial:
    """One run folder."""

    candidate: Candidate = field(repr=False)
    seed: int
    score: float | None = None  # at the end of its candidate's present stage
    error: str | None = None
    started: bool = False
    env_steps: int = 0

    @property
    def folder(self) -> str:
        return f"{self.candidate.folder}/seed{self.seed}"

    @property
    def settings(self) -> Settings:
        return self.candidate.settings.model_copy(update={"seed": self.seed})

    @property
    def is_settled(self) -> bool:
        return self.score is not None or self.error is not None

    @property
    def is_done(self) -> bool:
        """At its budget, or at a rung beyond which ASHA has not promoted it."""
        goes_on = self.candidate.arm.file.scheduler == "pbt" and not self.candidate.is_last_stage
        return self.score is not None and not goes_on


@dataclass(eq=False)
class Candidate:
    """One choice of the searched settings, on every seed."""

    arm: Arm = field(repr=False)
    values: dict[str, Any]
    number: int | None = None  # of the draw; a point of a grid has none
    history: list[float | None] = field(default_factory=list)  # its mean at each stage passed
    lineage: list[dict[str, Any]] = field(default_factory=list)  # what PBT did to it
    donor: str | None = None  # the folder whose runs PBT has yet to copy over its own

    def __post_init__(self) -> None:
        self.trials = [Trial(self, seed) for seed in self.arm.file.seeds]
        self._settings: Settings | None = None

    @property
    def settings(self) -> Settings:
        self._settings = self._settings or self.arm.resolve(self.values)
        return self._settings

    @property
    def stage(self) -> int:
        return len(self.history)

    @property
    def is_last_stage(self) -> bool:
        return self.stage == len(self.arm.stages) - 1

    @property
    def until(self) -> int:
        """The env steps at which its present stage ends."""
        return max(round(self.arm.stages[self.stage] * self.settings.steps), 1)

    @property
    def is_settled(self) -> bool:
        return all(trial.is_settled for trial in self.trials)

    @property
    def scores(self) -> list[float]:
        return [trial.score for trial in self.trials if trial.score is not None]

    def mean(self, stage: int | None = None) -> float | None:
        """Its score, over all seeds or not at all, at a stage or at the present one."""
        if stage is not None and stage != self.stage:
            return self.history[stage] if stage < self.stage else None
        return fmean(self.scores) if len(self.scores) == len(self.trials) else None

    def promote(self, values: dict[str, Any] | None = None) -> None:
        self.history.append(self.mean())
        for trial in self.trials:
            trial.score = trial.error = None
        if values is not None:
            self.values = values
            self.forget_settings()

    def forget_settings(self) -> None:
        self._settings = None

    @property
    def description(self) -> str:
        return ("" if self.number is None else f"#{self.number} ") + self.arm.describe(self.values)

    @property
    def label(self) -> str:
        # PBT's values do not last, so they cannot name a member.
        passing = self.values and self.arm.file.scheduler == "pbt"
        return f"{self.arm.label} {f'#{self.number}' if passing else self.description}".strip()

    @property
    def folder(self) -> str:
        arm = self.arm
        grid = {name: value for name, value in self.values.items() if name in arm.grid}
        number = "" if self.number is None else f"draw{self.number}"
        parts = [arm.method, arm.label, *(arm.describe({n: grid[n]}) for n in sorted(grid)), number]
        name = "_".join(_file_name(part) for part in parts if part)
        return f"{_file_name(arm.env.replace(':', '.'))}/{_file_name(name, 120)}"


@dataclass(eq=False)
class Arm:
    """A method and a named variant on one env. Only an arm's own candidates are ever compared."""

    file: SweepFile = field(repr=False)
    method: str
    env: str
    label: str
    variant: dict[str, Any]
    candidates: list[Candidate] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.inherited: dict[str, Any] = {}  # defaults of the release under which the sweep began
        self.space: dict[str, Dimension] = _belonging(self.file.search, self.method)
        self.grid = {n: d.arguments for n, d in self.space.items() if d.kind == "grid"}
        self.drawn = {n: d for n, d in self.space.items() if n not in self.grid}
        self.stages = self.file.stages if self.space else [1.0]
        self.draws = self.file.num_samples if self.drawn else 1

    @property
    def name(self) -> str:
        return " ".join(filter(None, [self.method, self.label, "on", self.env]))

    @property
    def uses_optuna(self) -> bool:
        return bool(self.drawn) and self.file.search_alg == "optuna"

    @property
    def to_propose(self) -> int:
        return max(self.draws - len(self.candidates), 0) if self.uses_optuna else 0

    @property
    def trials(self) -> list[Trial]:
        return [trial for candidate in self.candidates for trial in candidate.trials]

    def ranking(self) -> list[Candidate]:
        """The candidates with a score on every seed: the furthest trained, then the best, first."""
        scored = [c for c in self.candidates if c.mean() is not None]
        return sorted(scored, key=lambda c: (c.stage, c.mean()), reverse=True)

    def random(self, *purpose: object) -> np.random.Generator:
        """A stream that adding methods, envs, settings or draws to the file does not move."""
        return np.random.default_rng([self.file.search_seed, zlib.crc32(repr(purpose).encode())])

    def resolve(self, values: dict[str, Any]) -> Settings:
        layers = {
            "settings": _belonging(self.file.common, self.method),
            f"variants: {self.label}": self.variant,
            "search": values,
        }
        given = merged(self.inherited, {"method": self.method, "env": self.env}, *layers.values())
        sources = {setting_of(name): source for source, layer in layers.items() for name in layer}
        settings = resolve(
            given, sources=sources, shared={*self.file.common, *values, *self.inherited}
        )
        if "evaluation_interval" in given:
            return settings
        count = min(settings.steps // STEPS_PER_EVALUATION, MAX_EVALUATIONS)
        interval = math.ceil(settings.iterations / count) if count else None
        return settings.model_copy(update={"evaluation_interval": interval})

    def describe(self, values: dict[str, Any]) -> str:
        """A value that holds a secret goes by its place in the search's list."""
        words = []
        for name, value in redacted(values).items():
            if value is not values[name] and values[name] in (listed := self.space[name].arguments):
                text = f"#{listed.index(values[name])}"
            else:
                text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
            words.append(f"{name}={text}")
        return printable(" ".join(words))

    def extremes(self) -> list[Settings]:
        """With each searched setting at each of its limits in turn."""
        first = {name: dimension.probes[0] for name, dimension in self.space.items()}
        return [self.resolve(first | {n: v}) for n, d in self.space.items() for v in d.probes]

    def populate(self) -> None:
        """Add the candidates that are known before anything has run."""
        seen = set()
        for number in range(0 if self.uses_optuna else self.draws):
            draw = {n: d.draw(self.random(n, number)) for n, d in self.drawn.items()}
            if repr(draw) in seen and self.file.scheduler != "pbt":
                continue
            seen.add(repr(draw))
            for point in product(*self.grid.values()):
                values = dict(zip(self.grid, point, strict=True)) | draw
                self.candidates.append(Candidate(self, values, number if self.drawn else None))


def plan(file: SweepFile) -> list[Arm]:
    """The arms of a sweep, with every setting and env checked."""
    arms, trials = [], 0
    for env in file.envs:
        for method, label, variant in _variants(file):
            arms.append(arm := Arm(file, method, env, label, variant))
            trials += len(file.seeds) * arm.draws * math.prod(map(len, arm.grid.values()))
            if trials > MAX_TRIALS:
                raise InputError(
                    f"this is more than the limit of {MAX_TRIALS:,} trials; lower seeds or "
                    "num_samples, shorten a list, or split the sweep"
                )
    folders: dict[str, Candidate] = {}
    cases: dict[str, dict[str, Settings]] = {}
    for arm in arms:
        checked = arm.extremes()
        arm.populate()
        for candidate in arm.candidates:
            checked.append(candidate.settings)
            if (other := folders.setdefault(candidate.folder, candidate)) is not candidate:
                raise InputError(
                    f"variants: '{other.label}' and '{candidate.label}' would share the folder "
                    f"{candidate.folder}; rename one"
                )
        for s in checked:
            task, agent = (s.env, s.env_config, s.wrappers), (s.method, s.use_sde, s.encoder)
            cases.setdefault(repr(task), {})[repr(agent)] = s
    with blaming("envs"):
        for on_one_env in cases.values():
            _check_env(list(on_one_env.values()))
    return arms


def _check_env(cases: list[Settings]) -> None:
    """Build the env that they share, and an agent of each for it."""
    from rllib_ugtc.agent.agent import Agent  # the report imports this module, and needs no torch

    with closing(EnvSource.of(cases[0]).batch(1)) as envs:
        for settings in cases:
            Agent.untrained(settings, envs.single_observation_space, envs.single_action_space)


def _variants(file: SweepFile) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each method with each variant, once. A variant that leaves a method as it is has no label."""
    variants = list(file.variants.items())
    if all("method" in variant for _, variant in variants):
        variants.insert(0, ("", {}))
    rows: dict[str, dict[str, tuple[str, dict[str, Any]]]] = {}
    for label, variant in variants:
        for method in file.methods_of(variant):
            own = _belonging({n: v for n, v in variant.items() if n != "method"}, method)
            row = (label if own else "", own)
            rows.setdefault(method, {}).setdefault(repr(sorted(own.items())), row)
    return ((method, *row) for method, found in rows.items() for row in found.values())


def _belonging(values: dict[str, Any], method: str) -> dict[str, Any]:
    parts = Method.parse(method)
    own = {name for name in Settings.model_fields if applies(name, parts)}
    return {name: value for name, value in values.items() if setting_of(name) in own}


def _file_name(text: str, limit: int = 60) -> str:
    """`text` if it is safe as a folder's name; otherwise a likeness of it with a checksum."""
    safe = re.sub(r"[^A-Za-z0-9_.=,+-]+|^\.", "-", text)
    if safe == text and len(text) <= limit:
        return text
    return f"{safe[:limit].strip('-')}-{zlib.crc32(text.encode()):08x}"
