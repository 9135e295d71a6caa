"""Runs a planner's stages as Tune trials, on actors that are kept from one stage to the next."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayActorError
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rllib_ugtc.errors import InputError
from rllib_ugtc.rllib import instance
from rllib_ugtc.rllib.cluster.resources import check_supply
from rllib_ugtc.rllib.config import UGTCConfig
from rllib_ugtc.runs.files import WriteError
from rllib_ugtc.runs.overrides import environment
from rllib_ugtc.runs.signals import unblock_for_children
from rllib_ugtc.tune.plan import Arm, Trial
from rllib_ugtc.tune.planner import Planner
from rllib_ugtc.tune.stages import Stage, Standing, Training, headline
from rllib_ugtc.tune.storage import Storage, check_shared

RESULT_SECONDS = 1.0  # Tune takes milliseconds over a result, and so may a whole iteration
IDLE_SECONDS = 60.0  # a new actor spends seconds on imports, so one without work is kept this long
PROBE_SECONDS = 15.0
LEAST_PENDING = 8  # what an autoscaler sees of the demand, while the cluster is small

_TUNE_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # which prints a banner even at verbose=0
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # users' envs open files by relative paths
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # the run folders are the state
}


@dataclass(frozen=True)
class Assignment:
    stage: Stage
    location: str
    token: str
    resources: tune.PlacementGroupFactory


class StageTrainable(tune.Trainable):
    """Reports a stage's error as a result, so that its actor lives on. Tune retries lost actors."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Assignment]) -> tune.PlacementGroupFactory:
        return config["assignment"].resources

    def setup(self, config: dict[str, Assignment]) -> None:
        unblock_for_children()
        self.assignment = config["assignment"]
        self.training: Training | None = None

    def reset_config(self, new_config: dict[str, Assignment]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def step(self) -> dict[str, Standing]:
        job = self.assignment
        try:
            if self.training is None:
                check_shared(job.location, job.token, self._local_ip)  # the node may be new
                self.training = Training(job.stage, Storage(job.location, job.token))
            return {"standing": self.training.advance(RESULT_SECONDS)}
        except RayActorError:
            raise
        except Exception as error:
            failed = self.training.fail(error) if self.training else Standing(0, error=str(error))
            return {"standing": failed}

    def cleanup(self) -> None:
        if self.training:
            self.training.close()


@contextmanager
def cluster(arms: list[Arm], storage: Storage) -> Iterator[str]:
    """A Ray instance that can run every trial and sees the storage. Yields the storage's token."""
    needs = {repr(bundles): bundles for bundles in _needs(arms)}.values()
    fresh = instance.connect(max(needs, key=lambda need: sum(b.get("CPU", 0) for b in need)))
    try:
        for bundles in needs:
            check_supply(bundles)
        token = storage.mark()
        _probe(storage, token)
        yield token
    finally:
        if fresh:
            instance.shut_down()


def execute(planner: Planner, token: str, interrupted: Event, show: Callable[[], None]) -> None:
    """Until the planner has no more stages, or until `interrupted` and all that run are saved."""
    stages = _Stages(planner, token, interrupted)
    pending = max(int(ray.cluster_resources().get("CPU", 0)), LEAST_PENDING)
    if any(arm.uses_optuna for arm in planner.arms):
        pending = max(pending // 4, 2)  # a setting chosen ahead of time is chosen knowing less
    with (
        environment(**_TUNE_SETTINGS, TUNE_MAX_PENDING_TRIALS_PG=str(pending)),
        _silenced("ray.tune", "ray.air", "ray.train"),
        tempfile.TemporaryDirectory(prefix="ugtc_") as scratch,
    ):
        tune.run(
            StageTrainable,
            name="sweep",
            storage_path=scratch,
            search_alg=stages,
            scheduler=_Keeper(stages),
            callbacks=[_Watcher(stages, show)],
            num_samples=-1,
            reuse_actors=True,
            max_failures=planner.file.max_failures,
            raise_on_failed_trial=False,
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
        )
    if stages.write_error:
        raise stages.write_error


class _Stages(tune.search.Searcher):
    def __init__(self, planner: Planner, token: str, interrupted: Event) -> None:
        super().__init__()
        self.planner, self.token, self.interrupted = planner, token, interrupted
        self.trials: dict[str, Trial] = {}  # by Tune's id
        self.write_error: WriteError | None = None

    @property
    def is_over(self) -> bool:
        return self.interrupted.is_set() or self.planner.is_over

    def suggest(self, trial_id: str) -> Any:
        taken = None
        with self._stopping_if_unwritable():
            taken = None if self.is_over else self.planner.take()
        if not taken:
            return self.FINISHED if self.is_over else None
        self.trials[trial_id], stage = taken
        resources = UGTCConfig.of(stage.settings).placement()
        location = self.planner.manifest.storage.location
        return {"assignment": Assignment(stage, location, self.token, resources)}

    def record(self, trial_id: str, standing: Standing) -> None:
        with self._stopping_if_unwritable():
            self.planner.record(trial := self.trials[trial_id], standing)
            if trial.is_settled:
                self.planner.manifest.storage.check_held()

    @contextmanager
    def _stopping_if_unwritable(self) -> Iterator[None]:
        """As when the folder was moved. Raised inside Tune, it would end the trials unsaved."""
        try:
            yield
        except WriteError as error:
            self.write_error = error
            self.interrupted.set()

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        """The planner has already heard, from `_Keeper` or `_Watcher`."""


class _Keeper(FIFOScheduler):
    """Holds a finished stage's actor until another stage wants it. Tune alone would end the actor
    whenever a search waits for results."""

    def __init__(self, stages: _Stages) -> None:
        super().__init__()
        self.stages = stages
        self.idle: list[tuple[float, TuneTrial]] = []

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: dict) -> str:
        standing = result["standing"]
        self.stages.record(trial.trial_id, standing)
        if standing.score is None and standing.error is None:
            return self.STOP if self.stages.interrupted.is_set() else self.CONTINUE
        self.idle.append((time.monotonic(), trial))
        return self.NOOP

    def choose_trial_to_run(self, tune_controller: Any) -> TuneTrial | None:
        pending = [t for t in tune_controller.get_live_trials() if t.status == TuneTrial.PENDING]
        # One at a time, as Tune keeps only as many actors as it already has trials for.
        if self.idle and (
            self.stages.is_over
            or any(trial.temporary_state.ray_actor is None for trial in pending)
            or time.monotonic() - self.idle[0][0] > IDLE_SECONDS
        ):
            tune_controller.stop_trial(self.idle.pop(0)[1])
        if self.stages.interrupted.is_set():
            for trial in pending:
                tune_controller.stop_trial(trial)
            return None
        return min(pending, key=lambda trial: int(trial.experiment_tag.split("_")[0]), default=None)


class _Watcher(tune.Callback):
    def __init__(self, stages: _Stages, show: Callable[[], None]) -> None:
        self.stages, self.show = stages, show

    def on_trial_start(self, trial: TuneTrial, **_: Any) -> None:
        self.stages.trials[trial.trial_id].started = True

    def on_trial_error(self, trial: TuneTrial, **_: Any) -> None:
        # Tune retries and then reports only what `StageTrainable.step` does not catch.
        error = trial.get_pickled_error()
        lost = error is None or isinstance(error, RayActorError)
        reason = "a process died: it crashed, ran out of memory or lost its node"
        reason = reason if lost else headline(error)
        self.stages.record(trial.trial_id, Standing(0, error=reason))

    def on_step_end(self, **_: Any) -> None:
        self.show()


def _needs(arms: list[Arm]) -> Iterator[list[dict[str, float]]]:
    for arm in arms:
        for settings in [*arm.extremes(), *(candidate.settings for candidate in arm.candidates)]:
            own, actors = UGTCConfig.of(settings).bundles()
            yield [own, *actors]


def _probe(storage: Storage, token: str) -> None:
    """Ask every node that could run a trial. One that is slow to answer is asked by its trials."""
    here = None if storage.is_uri else ray.get_runtime_context().get_node_id()
    ask = ray.remote(num_cpus=0)(check_shared)
    calls = [
        ask.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote(storage.location, token, node["NodeManagerAddress"])
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU") and node["NodeID"] != here
    ]
    answered, _ = (
        ray.wait(calls, num_returns=len(calls), timeout=PROBE_SECONDS) if calls else ([], [])
    )
    for call in answered:
        try:
            ray.get(call)
        except InputError as error:
            raise getattr(error, "cause", error) from None


@contextmanager
def _silenced(*names: str) -> Iterator[None]:
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
