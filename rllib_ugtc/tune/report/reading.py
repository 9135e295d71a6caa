"""Finds the runs in a folder and reads them. A bad file is a remark on its run, never an error."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
from pydantic import ValidationError

from rllib_ugtc.errors import InputError
from rllib_ugtc.runs.folder import CALIBRATION, CONFIG, SUMMARY
from rllib_ugtc.runs.formatting import printable
from rllib_ugtc.runs.logs import TABLE, parse_table
from rllib_ugtc.runs.redaction import REDACTED, redacted, secrets_in
from rllib_ugtc.runs.versions import completed
from rllib_ugtc.settings.reading import parse_yaml
from rllib_ugtc.tune.manifest import MANIFEST, parse_manifest
from rllib_ugtc.tune.report.folder import Folder
from rllib_ugtc.tune.report.run import Calibration, Identity, Listing, Run, Status, Summary
from rllib_ugtc.tune.stages import ERROR

CURVES = ("env_steps", "wall_seconds", "episode_return_mean", "eval_return_mean", "gate_mean")
SHORTEST_SECRET = 6  # a shorter one would be found in ordinary words
LONGEST_REMARK = 220

_FAULTS = (OSError, ValueError, RecursionError, pa.ArrowException)


def read_trials(folder: Folder) -> tuple[list[Run], list[str]]:
    """Every trial that is listed or found, in the order of their folders, and any warnings."""
    files = folder.files
    trials: dict[PurePosixPath, Run] = {}
    sweeps, warnings = set(), []
    for path in sorted(path for path in files if path.name == MANIFEST):
        try:
            trials |= {trial.folder: trial for trial in _listed(folder, path)}
            sweeps.add(path.parent)
        except InputError:
            raise
        except _FAULTS as error:
            warnings.append(f"{_fault(path, error)}, so trials may be missing without a mention.")

    for place in {path.parent for path in files if path.name in (CONFIG, SUMMARY, TABLE)}:
        if place not in trials and place / MANIFEST not in files:
            trials[place] = Run(place)
    if not trials:
        raise InputError(
            f"{folder.location} does not exist or holds no runs; give a folder that `ugtc sweep` "
            "or `ugtc train` wrote, or one above it"
        )

    ordered = [trials[place] for place in sorted(trials)]
    with ThreadPoolExecutor(16) as pool:  # hides an object store's delay
        list(pool.map(lambda trial: _fill(trial, folder), ordered))
    for trial in ordered:
        if trial.sweep is None and sweeps.intersection(trial.folder.parents):
            trial.set_aside(Status.UNLISTED, f"{MANIFEST} does not list it")
    _censor(ordered)
    return ordered, warnings


def _censor(runs: list[Run]) -> None:
    """Take secrets and control characters out of all that a report shows. An env's error, or a
    label that an earlier release made, may quote a secret."""
    found = {str(value) for run in runs for _, value in secrets_in([run.config, run.chosen])}
    secrets = sorted((s for s in found if len(s) >= SHORTEST_SECRET), key=len, reverse=True)

    def shown(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, REDACTED)
        return printable(text)

    for run in runs:
        run.config, run.chosen = redacted(run.config), redacted(run.chosen)
        run.method, run.env, run.variant = map(shown, (run.method, run.env, run.variant))
        run.folder = PurePosixPath(shown(str(run.folder)))
        run.remarks = [shown(remark)[:LONGEST_REMARK] for remark in run.remarks]


def _listed(folder: Folder, path: PurePosixPath) -> list[Run]:
    content = parse_manifest(folder.read(path), folder.locate(str(path)))
    trials = []
    for entry in Listing.model_validate(content).trials:
        place = path.parent / entry.folder
        trials.append(Run(place, path.parent, variant=entry.variant, chosen=entry.settings))
        trials[-1].identify(entry)
    return trials


def _fill(trial: Run, folder: Folder) -> None:
    def holds(name: str) -> bool:
        return trial.folder / name in folder.files

    def load[T](name: str, parse: Callable[[bytes], T]) -> T | None:
        try:
            return parse(folder.read(trial.folder / name)) if holds(name) else None
        except _FAULTS as error:
            trial.remarks.append(_fault(name, error))
            return None

    trial.config = load(CONFIG, _config)
    trial.summary = summary = load(SUMMARY, Summary.model_validate_json)
    metrics = load(TABLE, lambda data: parse_table(data, CURVES))
    trial.metrics = metrics if metrics and len(metrics["env_steps"]) else {}
    trial.calibration = load(CALIBRATION, Calibration.model_validate_json)
    if trial.sweep is None and (source := summary or trial.config):
        trial.identify(Identity.model_validate(source, from_attributes=True))

    if failure := load(ERROR, _last_line):
        trial.remarks.append(f"failed with {failure}")
    # A trial that fails between a scheduler's stages still holds the summary of the last one.
    if not holds(SUMMARY) or (failure and summary and summary.env_steps < summary.steps):
        steps, _ = trial.series("env_steps", "env_steps")
        reached = f"reached {steps[-1]:,.0f} steps" if len(steps) else "logged no steps"
        trial.set_aside(Status.MISSING, reached)
    elif summary is None:
        trial.status = Status.DAMAGED
    elif (summary.method, summary.seed) != (trial.method, trial.seed):
        trial.set_aside(Status.DAMAGED, f"holds seed {summary.seed} of {summary.method} instead")
    elif trial.sweep is None and trial.config is None:
        trial.set_aside(Status.DAMAGED, f"without {CONFIG}, its settings are unknown")
    elif summary.env_steps < summary.steps:
        trial.set_aside(Status.STOPPED, f"at {summary.env_steps:,} of {summary.steps:,} steps")
    else:
        trial.status = Status.FINISHED
        if not holds(TABLE):
            trial.remarks.append(f"no {TABLE}, so no curves")


def _last_line(data: bytes) -> str:
    return data.decode(errors="replace").strip().rpartition("\n")[2]


def _config(data: bytes) -> dict[str, Any]:
    config = parse_yaml(data, CONFIG)
    Identity.model_validate(config)
    return completed({str(name): value for name, value in config.items()})


def _fault(name: object, error: Exception) -> str:
    reason = str(error).partition("\n")[0][:100]
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        reason = ": ".join([*map(str, first["loc"]), first["msg"]])
    return f"{name} is damaged ({reason})"
