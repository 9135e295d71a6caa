"""Decides which runs are seeds of one thing."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from typing import Any

from rllib_ugtc.errors import InputError
from rllib_ugtc.settings.resolve import resolve
from rllib_ugtc.tune.manifest import INCIDENTAL
from rllib_ugtc.tune.report.run import Run, Status

# Runs that differ only in these are seeds of one thing.
IGNORED = INCIDENTAL | {"seed", "evaluation_interval"}


def grouped[Item, Key: Hashable](
    items: Iterable[Item], key: Callable[[Item], Key]
) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def separate(trials: list[Run]) -> None:
    """Give runs with different settings different variants, and set aside repeated seeds."""
    known = [t for t in trials if t.config is not None and t.status != Status.UNLISTED]
    for runs in grouped(known, lambda trial: trial.entry).values():
        # One sweep's labels stand: population-based training changes settings within a variant.
        if runs[0].sweep is None or len({trial.sweep for trial in runs}) > 1:
            _label(runs)

    finished = [trial for trial in trials if trial.status == Status.FINISHED]
    for first, *repeats in grouped(finished, lambda t: (t.entry, t.env, t.seed)).values():
        for trial in repeats:
            trial.set_aside(Status.REPEATED, f"same settings and seed as {first.folder}")


def _label(runs: list[Run]) -> None:
    """Name each run by the settings that vary within a task, where it departs from the preset.

    Leaving out the preset's values lets a variant keep its name on tasks whose presets differ.
    """
    varying = set()
    for peers in grouped(runs, lambda trial: trial.env).values():
        departures = [_departures(trial) for trial in peers]
        for name in set().union(*departures):
            if len({_text(found[name]) if name in found else None for found in departures}) > 1:
                varying.add(name)
    for trial in runs:
        own = {name: value for name, value in _departures(trial).items() if name in varying}
        words = [f"{name}={_text(own[name])}" for name in sorted(own)]
        trial.variant = ", ".join(filter(None, [trial.variant, *words]))
        trial.chosen = trial.chosen | own


def _departures(trial: Run) -> dict[str, Any]:
    usual = _preset(trial.method, trial.env)
    return {
        name: value
        for name, value in (trial.config or {}).items()
        if name not in IGNORED and (name not in usual or usual[name] != value)
    }


@cache
def _preset(method: str, env: str) -> dict[str, Any]:
    try:
        return resolve({"method": method, "env": env}).as_dict()
    except InputError:  # a method of another release
        return {}


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{k}: {_text(v)}" for k, v in value.items())) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_text, value)) + "]"
    return json.dumps(value) if isinstance(value, bool | None) else str(value)
