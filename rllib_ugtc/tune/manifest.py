"""`sweep.json`, and picking a sweep up from it and from its run folders."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from rllib_ugtc.errors import InputError
from rllib_ugtc.runs import checkpoint, versions
from rllib_ugtc.runs.folder import CONFIG
from rllib_ugtc.runs.redaction import redacted
from rllib_ugtc.settings.reading import parse_yaml
from rllib_ugtc.settings.schema import Role, with_role
from rllib_ugtc.tune.plan import Arm, Candidate, Trial
from rllib_ugtc.tune.stages import Stage
from rllib_ugtc.tune.storage import Storage
from rllib_ugtc.tune.sweep_file import SweepFile

MANIFEST = "sweep.json"
FORMAT_VERSION = 1
PROMOTIONS = "promotions.json"  # in a candidate's folder

# These say where and how safely a trial runs, not what it learns, so they may change on the way.
INCIDENTAL = frozenset(with_role(Role.INCIDENTAL))
_STATE = ("values", "number", "history", "lineage", "donor")
_MEND = "change it back, or give another --out"


def parse_manifest(text: bytes, where: str) -> dict[str, Any]:
    """A damaged file is a ValueError, and a newer one an InputError."""
    content = json.loads(text)
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise ValueError("it has no format_version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{where} was written by a newer release, in format {version}; upgrade rllib-ugtc"
        )
    return content


class Manifest:
    def __init__(self, storage: Storage, file: SweepFile, arms: list[Arm]) -> None:
        self.storage, self.file, self.arms = storage, file, arms
        self.left_out = 0  # trials of an earlier version of the file
        self.run_format = versions.FORMAT_VERSION  # of the runs with which the sweep began
        self._searches: dict[str, list[dict[str, Any]]] = {}

    def restore(self) -> None:
        """Bring the arms to where the storage says they are. Refuses to mix settings."""
        earlier = self._read()
        self._searches = earlier.get("searches", {})
        self.run_format = earlier.get("run_format", 1) if earlier else self.run_format
        rules = self._rules()
        for key in rules | earlier.get("rules", {}) if earlier else ():
            if (before := earlier.get("rules", {}).get(key)) != rules.get(key):
                raise InputError(
                    f"{key} was {json.dumps(before)} when {self.storage.location} began, and is "
                    f"now {json.dumps(rules.get(key))}; {_MEND}"
                )
        for arm in self.arms:
            if self.run_format == 1:  # so that trials yet to run compare with the finished ones
                arm.inherited = versions.format_1_values(arm.method)
                for candidate in arm.candidates:
                    candidate.forget_settings()
            known = {candidate.folder: candidate for candidate in arm.candidates}
            saved = (Candidate(arm, **state) for state in self._searches.get(arm.name, []))
            arm.candidates = list((known | {c.folder: c for c in saved}).values())
        trials = [trial for arm in self.arms for trial in arm.trials]
        with ThreadPoolExecutor(16) as pool:  # each read from an object store is a round trip
            if earlier and self.file.scheduler == "asha":
                list(pool.map(self._recall, [c for arm in self.arms for c in arm.candidates]))
            list(pool.map(self._inspect, trials))
        listed = {entry["folder"] for entry in earlier.get("trials", [])}
        self.left_out = len(listed - {trial.folder for trial in trials})

    def save(self) -> None:
        """Record the trials, and carry out the copies that PBT has decided on."""
        self._write()  # first, so that a copy cut short is made again
        copies = [c for arm in self.arms for c in arm.candidates if c.donor]
        for candidate in copies:
            for trial in candidate.trials:
                self.storage.copy(f"{candidate.donor}/seed{trial.seed}", trial.folder)
            candidate.donor = None
        if copies:
            self._write()

    def save_promotion(self, candidate: Candidate) -> None:
        """In a file of its own, as writing the whole manifest for each would be quadratic."""
        history = json.dumps(candidate.history).encode()
        self.storage.write(f"{candidate.folder}/{PROMOTIONS}", history)

    def _recall(self, candidate: Candidate) -> None:
        with suppress(ValueError):
            history = json.loads(self.storage.read(f"{candidate.folder}/{PROMOTIONS}") or "[]")
            candidate.history = max(candidate.history, history, key=len)

    def _write(self) -> None:
        if self._rules():
            self._searches |= {
                arm.name: [{key: getattr(c, key) for key in _STATE} for c in arm.candidates]
                for arm in self.arms
            }
        trials = [
            {
                "folder": trial.folder,
                "method": arm.method,
                "env": arm.env,
                "seed": trial.seed,
                "variant": trial.candidate.label,
                "settings": redacted(arm.variant | trial.candidate.values),
            }
            for arm in self.arms
            for trial in arm.trials
        ]
        content = {
            "format_version": FORMAT_VERSION,
            "run_format": self.run_format,
            "trials": trials,
        }
        content |= {"rules": self._rules(), "searches": self._searches}
        self.storage.write(MANIFEST, json.dumps(content, indent=1).encode())

    def _read(self) -> dict[str, Any]:
        where = self.storage.location
        if (text := self.storage.read(MANIFEST)) is None:
            if self.storage.read(CONFIG) is not None and self.storage.names(checkpoint.FOLDER):
                raise InputError(f"{where} is the folder of a single run; give another --out")
            return {}
        try:
            return parse_manifest(text, f"{where}/{MANIFEST}")
        except InputError:
            raise
        except ValueError:
            raise InputError(
                f"{where}/{MANIFEST} is damaged; delete it, or give another --out"
            ) from None

    def _rules(self) -> dict[str, Any]:
        """What a search's past decisions rest on. Grids and random draws make none."""
        file = self.file
        if not file.scheduler and file.search_alg == "random":
            return {}
        keys = ["scheduler", "search_alg", "search_seed"]
        if file.scheduler == "asha":
            keys += ["rungs", "reduction_factor"]
        if file.scheduler == "pbt":
            keys += ["generations", "quantile_fraction", "num_samples", "seeds"]
        search = {f"search: {name}": asdict(dimension) for name, dimension in file.search.items()}
        return {key: getattr(file, key) for key in keys} | search

    def _inspect(self, trial: Trial) -> None:
        if trial.candidate.donor or not (text := self.storage.read(f"{trial.folder}/{CONFIG}")):
            return
        where = f"{self.storage.location}/{trial.folder}"
        there = redacted(versions.completed(parse_yaml(text, f"{where}/{CONFIG}") or {}))
        free = INCIDENTAL | set(self.file.search if self.file.scheduler == "pbt" else ())
        for name, value in redacted(trial.settings.as_dict()).items():
            if name not in free and there.get(name, value) != value:
                raise InputError(
                    f"{name} is now {value!r}, but {where} was run with {there[name]!r}; {_MEND}"
                )
        standing = Stage.of(trial).standing(
            lambda name: self.storage.read(f"{trial.folder}/{name}")
        )
        trial.env_steps, trial.score = standing.env_steps, standing.score
