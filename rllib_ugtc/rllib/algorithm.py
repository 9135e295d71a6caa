"""The one training loop, which the command, Python and Tune all run."""

import copy
import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils import deep_update
from ray.tune import PlacementGroupFactory

from rllib_ugtc.agent.agent import Agent, to_arrays
from rllib_ugtc.core.acceleration.kernels import torch_threads
from rllib_ugtc.core.algorithms.diagnostics import Diagnostics
from rllib_ugtc.core.data.rollout import join
from rllib_ugtc.errors import InputError
from rllib_ugtc.rllib import checkpoints, instance, results
from rllib_ugtc.rllib.cluster.resources import check_supply
from rllib_ugtc.rllib.config import UGTCConfig
from rllib_ugtc.rllib.hooks import Hooks
from rllib_ugtc.rllib.inference import Inference
from rllib_ugtc.rllib.module import UGTCRLModule
from rllib_ugtc.rllib.workers import Workers
from rllib_ugtc.runs import checkpoint
from rllib_ugtc.runs.checkpoint import CONFIG, Arrays, Checkpoint
from rllib_ugtc.runs.folder import RunFolder, is_run, read_config
from rllib_ugtc.runs.progress import Progress
from rllib_ugtc.runs.recorder import Recorder
from rllib_ugtc.runs.redaction import check_secrets_given
from rllib_ugtc.sampling.evaluation import ENDLESS, Score, shortfall, spared_length

AUTO_EVALUATIONS = 10
_LOSSES = ("policy_loss", "vf_loss", "qf_loss")
_EPISODE_SETTINGS = {"env", "env_config", "wrappers", "evaluation_max_episode_steps"}


class UGTC(checkpoints.Checkpointing, Inference, Algorithm):
    """Every method, as one RLlib Algorithm. Build it with `UGTCConfig(...).build_algo()`."""

    module: UGTCRLModule  # this process's view of the current weights, on the CPU

    def __init__(self, config: Any = None, env: Any = None, **kwargs: Any) -> None:
        self._exits = ExitStack()
        try:
            with nullcontext() if ray.is_initialized() else instance.no_address_lookup():
                Algorithm.__init__(self, config, env, **kwargs)
        except BaseException:
            self._exits.close()
            raise

    @classmethod
    def get_default_config(cls) -> UGTCConfig:
        return UGTCConfig()

    @classmethod
    def default_resource_request(cls, config: Any) -> PlacementGroupFactory:
        config = UGTCConfig().update_from_dict(config)
        config.validate()
        placement = config.placement()
        if ray.is_initialized():
            check_supply(placement.bundles)
        return placement

    def setup(self, config: UGTCConfig) -> None:
        self._clock = time.monotonic()
        self.settings = config.settings
        check_secrets_given(self.settings)
        path = None if config.run_dir is None else Path(config.run_dir).expanduser().absolute()
        if path and config.resume and is_run(path) and (path / CONFIG).is_file():
            with suppress(InputError):  # the checkpoint has the same to say
                self._configure(
                    config := checkpoints.inheriting(config, read_config(path / CONFIG))
                )
        self._call = Hooks(config, algorithm=self)
        self.callbacks = self._call.objects
        logging.getLogger("ray.rllib").setLevel(config.log_level)
        self.progress = Progress()
        self.recorder: Recorder | None = None
        self.changes: dict[str, tuple[Any, Any]] = {}  # of settings, from the restored checkpoint's
        self.episodes_restored = False
        self._whole = True  # false during an update, and after one that was broken off
        self.is_stepping_envs = False  # meanwhile, an interruption loses nothing that was learned
        self._worker_exits = self._exits.enter_context(ExitStack())
        self._start_workers(config)
        self._resolved = config.resolved()
        self._extended = config.runs_users_code
        if path:
            folder = RunFolder(path, self.settings, resume=config.resume)
            self._exits.callback(folder.close)
            if config.resume and checkpoint.series(path):
                self.restore_from_path(path)
            self.recorder = Recorder(folder, self.snapshot, self.progress.env_steps)
            if self.progress.env_steps < self.settings.steps:  # or it may never train again
                self.recorder.begin(self.progress)
        self._call("on_algorithm_init", metrics_logger=self.metrics)

    def _start_workers(self, config: UGTCConfig) -> None:
        with torch_threads(self.settings.num_threads):
            self._workers = workers = Workers(config, self._worker_exits)
        self.env_runner_group, self.learner_group = workers.runners, workers.learners
        self.module, self._remote = workers.module, workers.remote

    def _configure(self, config: UGTCConfig) -> None:
        config.freeze()
        self.config, self.settings, self._resolved = config, config.settings, config.resolved()

    def step(self) -> dict[str, Any]:
        settings, progress = self.settings, self.progress
        self._check_whole()
        self._catch_up()
        episodes_before = progress.episodes
        try:
            with torch_threads(settings.num_threads):  # idle threads spin, on the runners' cores
                diagnostics, timers = self.training_step()
        except BaseException:
            self._workers.set_envs({})  # they are past the last rollout that was learned from
            raise
        score = self._record(diagnostics)
        spent = progress.env_steps >= settings.steps
        if spent and self.recorder and self.recorder.summary is None:
            self.finish()
        if self._storage and progress.ends_budget(settings) and "steps" not in self.config.given:
            logging.getLogger(__name__).warning(
                "this trial has had its default budget of %d steps, and goes on until the Tuner "
                "stops it; if it should have ended, check the keys of `stop`, or set steps",
                settings.steps,
            )
        return results.training(
            settings,
            progress,
            diagnostics,
            score,
            timers=timers,
            episodes=progress.episodes - episodes_before,
            restarts=self._remote.restarts if self._remote else 0,
            # A preset's budget paces the schedules, but must not overrule a Tuner's `stop`.
            done=spent and "steps" in self.config.given,
        )

    def _record(self, diagnostics: Diagnostics) -> Score | None:
        """End an iteration: evaluate if that is due, and write its row."""
        score, progress = None, self.progress
        if self._evaluation_due():
            progress.unrecorded = asdict(diagnostics) if self.recorder else None
            score = self._evaluate()
        progress.unrecorded = None
        self._tick()
        if self.recorder and score:
            length, is_cut = int(score.lengths.max()), bool(score.cut)
            self.recorder.record(
                progress, diagnostics, score.as_dict(), length=length, is_cut=is_cut
            )
        elif self.recorder:
            self.recorder.record(progress, diagnostics, None)
        return score

    def _catch_up(self) -> None:
        """Bring the folder to the state in memory, with any evaluation that was broken off."""
        if self.recorder:
            self.recorder.follow(self.progress)
            if self.progress.unrecorded:
                self._record(Diagnostics(**self.progress.unrecorded))
                self.recorder.save(self.progress, again=True)
        self.progress.unrecorded = None

    def training_step(self) -> tuple[Diagnostics, dict[str, float]]:
        """Sample one rollout on every runner, then learn from them all."""
        progress, start = self.progress, time.perf_counter()
        with self._stepping_envs():
            samples = self._workers.collect(progress.iteration)
        sampled = time.perf_counter()

        rollout = join([sample.rollout for sample in samples])
        self._whole = bool(self.settings.num_learners)  # their group holds the last whole state
        try:
            diagnostics = self._workers.learn(rollout, progress)
        except FloatingPointError:
            self._whole = True  # the trainer has undone its update
            raise
        self._whole = False
        for name in _LOSSES:  # a clipped gradient can leave the weights finite
            if not math.isfinite(loss := diagnostics.scalars.get(name, 0.0)):
                raise FloatingPointError(
                    f"{name} is {loss} in iteration {progress.iteration + 1}, and nothing of that "
                    "iteration was saved; lower lr, or set normalize_returns"
                )

        for sample in samples:
            progress.add_episodes(sample.episodes.returns, sample.episodes.lengths)
        if self._extended:
            self.metrics.aggregate([sample.metrics for sample in samples], key="env_runners")
        progress.iteration += 1
        progress.env_steps += len(rollout)
        self._whole, end = True, time.perf_counter()
        progress.train_seconds += end - start
        timers = {
            "env_runner_sampling_timer": sampled - start,
            "learner_update_timer": end - sampled,
        }
        return diagnostics, timers

    def evaluate(self) -> dict[str, Any]:
        """Score the policy on `evaluation_duration` episodes."""
        return results.evaluation(self._evaluate())

    def finish(self) -> dict[str, Any]:
        """Complete the run folder, and return its summary. Reaching `steps` calls this."""
        if self.recorder is None:
            raise InputError("there is no run folder to finish; set run_dir")
        self._catch_up()
        self.recorder.save(self.progress)
        score = self._evaluate(fresh=True)
        self._tick()
        figures, returns = score.as_dict(), self.progress.returns
        if hint := shortfall(self.settings, figures["return_mean"], figures["return_std"], returns):
            logging.getLogger(__name__).warning("%s", hint)
        return self.recorder.conclude(self.progress, figures)

    def cleanup(self) -> None:
        with self._exits:
            if self.recorder and self._whole:
                self.recorder.save(self.progress)
                if self.recorder.outdated(self.progress):  # training went on past `steps`
                    self.finish()

    def snapshot(self, *, brief: bool = False) -> Checkpoint:
        """`brief` leaves out the replay and the envs."""
        self._check_whole()
        agent, workers = self.module.agent, self._workers
        return Checkpoint(
            self.settings,
            agent.observation_codec.description,
            agent.action_codec.description,
            asdict(self.progress),
            workers.get_state(brief=brief),
            workers.connectors,
            workers.extensions,
        )

    def restore_snapshot(self, saved: Checkpoint) -> None:
        checkpoints.check_users_code(saved, self._workers.connectors, self._workers.extensions)
        config = checkpoints.inheriting(self.config, saved.settings.as_dict())
        settings, agent, model = config.settings, self.module.agent, self.module.get_state()
        if config is not self.config:
            spaces = agent.observation_codec.description, agent.action_codec.description
            model = to_arrays(Agent(settings, *spaces).model)
        checkpoints.check_spaces(saved, agent)
        checkpoints.check_fit(saved, settings, model)
        groups = checkpoints.usable_groups(saved, settings)
        if self.recorder:  # a restore only to look at a policy must cost the folder nothing
            if self._whole:
                self.recorder.save(self.progress)
            self.recorder.leave()
        if config is not self.config:
            self._worker_exits.close()
            self._configure(config)
            self._start_workers(config)
            if self.recorder:
                self.recorder.folder.settings = settings
        self._workers.set_state(groups)
        checkpoints.warn_of_raised_rates(saved, settings)
        self.changes = checkpoints.changed_settings(saved.settings, self.settings)
        self.episodes_restored = "envs" in groups
        self.progress = Progress(**copy.deepcopy(saved.progress))
        if self.changes.keys() & _EPISODE_SETTINGS:
            self.progress.evaluation_cut = None
        self._iteration, self._whole = self.progress.iteration, True
        self._call("on_checkpoint_loaded")

    def agent(self) -> Agent:
        """A copy of the current policy, as `load_agent` would give it after a save."""
        return Agent.of(self.snapshot(brief=True))

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> UGTCRLModule | None:
        return self.module if module_id == DEFAULT_MODULE_ID else None

    def set_weights(self, weights: dict[str, Arrays]) -> None:
        self._workers.set_weights(weights[DEFAULT_MODULE_ID])

    def log_result(self, result: dict[str, Any]) -> None:
        if self._extended:
            deep_update(result, self.metrics.peek(), new_keys_allowed=True)
            self._call("on_train_result", metrics_logger=self.metrics, result=result)
            deep_update(result, self.metrics.compile(), new_keys_allowed=True)

    def get_auto_filled_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # Algorithm's own version deep-copies the whole config in every iteration.
        filled = super(Algorithm, self).get_auto_filled_metrics(*args, **kwargs)
        return filled | {"config": dict(self._resolved)}

    def _check_whole(self) -> None:
        if not self._whole:
            raise RuntimeError("an update was broken off half done; restore a checkpoint first")

    def _evaluation_due(self) -> bool:
        settings, progress = self.settings, self.progress
        interval = settings.evaluation_interval
        if interval == "auto":
            interval = -(-settings.iterations // AUTO_EVALUATIONS) if self.recorder else None
        if not interval:
            return False
        return progress.iteration % interval == 0 or progress.ends_budget(settings)

    def _evaluate(self, *, fresh: bool = False) -> Score:
        self._call("on_evaluate_start", metrics_logger=self.metrics)
        progress = self.progress
        cut = progress.evaluation_cut
        if cut and cut < min(ENDLESS, min(progress.lengths, default=0)):
            cut = None  # it would hide the end of every episode
        longest = spared_length(self.settings, progress)
        with torch_threads(self.settings.num_threads), self._stepping_envs():
            score = self._workers.evaluate(fresh=fresh, longest=longest, cut_at=cut)
        if not fresh:
            progress.evaluation_cut = score.cut or cut
        figures = results.evaluation(score)
        self._call("on_evaluate_end", metrics_logger=self.metrics, evaluation_metrics=figures)
        return score

    @contextmanager
    def _stepping_envs(self) -> Iterator[None]:
        try:
            self.is_stepping_envs = True
            yield
        finally:
            self.is_stepping_envs = False

    def _tick(self) -> None:
        before, self._clock = self._clock, time.monotonic()
        self.progress.wall_seconds += self._clock - before

    def _setup_logdir(self) -> None:
        if self._storage:  # under Tune; otherwise Ray would leave a folder in ~/ray_results
            super()._setup_logdir()

    @staticmethod
    def _get_env_id_and_creator(env: Any, config: UGTCConfig) -> tuple[Any, None]:
        return env, None  # `setup` finds the env, as an EnvSource
