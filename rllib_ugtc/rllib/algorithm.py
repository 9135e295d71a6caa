"""The one training loop, which the command, Python and Tune all run."""

import copy
import logging
import time
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import ray
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.utils import force_list
from ray.tune import PlacementGroupFactory

from rllib_ugtc.agent import Agent
from rllib_ugtc.core.diagnostics import Diagnostics
from rllib_ugtc.core.kernels import torch_threads
from rllib_ugtc.core.rollout import join
from rllib_ugtc.envs.stepper import Stepper
from rllib_ugtc.errors import InputError
from rllib_ugtc.evaluation import Evaluator, Score
from rllib_ugtc.rllib import instance, results
from rllib_ugtc.rllib.checkpoints import Checkpointing, check_fit
from rllib_ugtc.rllib.config import UGTCConfig
from rllib_ugtc.rllib.learners import RemoteLearners
from rllib_ugtc.rllib.module import UGTCRLModule, module_spec
from rllib_ugtc.rllib.sampling import RemoteSampling
from rllib_ugtc.runs import checkpoint
from rllib_ugtc.runs.checkpoint import Arrays, Checkpoint
from rllib_ugtc.runs.folder import RunFolder
from rllib_ugtc.runs.progress import Progress
from rllib_ugtc.runs.recorder import Recorder

AUTO_EVALUATIONS = 10
_EVIDENCE = "evidence."  # the part of the trainer's state that a loaded agent needs too


class UGTC(Checkpointing, Algorithm):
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
        if not (config.has_callbacks or config.callbacks_on_train_result):  # they may add keys
            results.check_stop_criteria()
        own, actors = config.bundles()
        if ray.is_initialized():
            instance.check_supply([own, *actors])
        return PlacementGroupFactory([own, *actors], strategy=config.placement_strategy)

    def setup(self, config: UGTCConfig) -> None:
        self._clock = time.monotonic()
        self.settings, self.source = config.settings, config.env_source()
        self.callbacks = [callbacks() for callbacks in force_list(config.callbacks_class)]
        logging.getLogger("ray.rllib").setLevel(config.log_level)
        self.progress = Progress()
        self.recorder: Recorder | None = None
        self._evaluator: Evaluator | None = None
        self._whole = True  # false while an iteration is under way, and after one has failed
        with torch_threads(self.settings.num_threads):
            self._start_workers(config)
        if config.run_dir is not None:
            path = Path(config.run_dir).expanduser().absolute()
            folder = RunFolder(path, self.settings, resume=config.resume)
            self._exits.callback(folder.close)
            if config.resume and checkpoint.series(path):
                self.restore_from_path(path)
            self.recorder = Recorder(folder, self.snapshot)
            self.recorder.begin(self.progress)
        self._call("on_algorithm_init", metrics_logger=self.metrics)

    def _start_workers(self, config: UGTCConfig) -> None:
        settings, workers = self.settings, config.for_workers()
        if settings.num_gpus_per_learner and not (
            settings.num_learners or torch.cuda.is_available()
        ):
            raise InputError(
                f"num_gpus_per_learner={settings.num_gpus_per_learner:g}, but torch finds no GPU "
                "here; set it to 0, or install a CUDA build of torch"
            )
        own, actors = config.bundles()
        if actors:
            # A mistake shows here at once, and as itself; from an actor it would do neither.
            probe = Stepper(self.source, 1)
            probe.close()
            Agent(settings, probe.observation_codec.description, probe.action_codec.description)
            lease = instance.Lease(own, actors)
            self._exits.callback(lease.close)

        self._remote: RemoteSampling | None = None
        if settings.num_env_runners:
            self._remote = RemoteSampling(self.source, workers, lease)
            self._exits.callback(self._remote.stop)
            self.env_runner_group = self._remote.group
            spaces = probe.envs.single_observation_space, probe.envs.single_action_space
        else:
            with instance.no_config_upload():
                self.env_runner_group = EnvRunnerGroup(env_creator=self.source, config=workers)
            self._exits.callback(self.env_runner_group.stop)
            spaces = self.env_runner_group.get_spaces()[DEFAULT_MODULE_ID]
        spec = module_spec(settings, *spaces)
        self.learner_group = (
            RemoteLearners(workers, spec, lease)
            if settings.num_learners
            else LearnerGroup(config=workers, module_spec=spec)
        )
        self._exits.callback(self.learner_group.shutdown)
        if self._remote:
            self._remote.await_start()

        # A learner on this process's CPU lends its own module, and nothing needs copying.
        self._shared = not (settings.num_learners or settings.num_gpus_per_learner)
        self.module = (
            self.learner_group._learner.module[DEFAULT_MODULE_ID] if self._shared else spec.build()
        )
        if self.env_runner:
            self.env_runner.module = self.module

    def step(self) -> dict[str, Any]:
        settings, progress = self.settings, self.progress
        episodes_before, self._whole = progress.episodes, False
        diagnostics, timers = self.training_step()
        self._whole = True
        score = self._evaluate() if self._evaluation_due() else None
        self._tick()
        spent = progress.env_steps >= settings.steps
        if self.recorder:
            self.recorder.record(progress, diagnostics, score)
            if spent and self.recorder.summary is None:
                self.finish()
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

    def training_step(self) -> tuple[Diagnostics, dict[str, float]]:
        """Sample one rollout on every runner, then learn from them all."""
        progress, start = self.progress, time.perf_counter()
        if self._remote:
            harvests = self._remote.collect(progress.iteration, self.module.get_state())
        else:
            harvests = [self.env_runner.collect(progress.iteration)]
        sampled = time.perf_counter()

        rollout = join([harvest.rollout for harvest in harvests])
        lesson, *_ = self.learner_group.update(
            batch=rollout,
            timesteps={"num_env_steps_sampled_lifetime": progress.env_steps},
            iteration=progress.iteration,
            return_state=not self._shared,
        )
        if lesson.weights:
            self.module.set_state(lesson.weights)

        for harvest in harvests:
            progress.add_episodes(harvest.episodes.returns, harvest.episodes.lengths)
        progress.iteration += 1
        progress.env_steps += len(rollout)
        end = time.perf_counter()
        progress.train_seconds += end - start
        timers = {
            "env_runner_sampling_timer": sampled - start,
            "learner_update_timer": end - sampled,
        }
        return lesson.diagnostics, timers

    def evaluate(self) -> dict[str, Any]:
        """Score the most likely actions on `evaluation_duration` episodes."""
        return results.evaluation(self._evaluate())

    def finish(self) -> dict[str, Any]:
        """Complete the run folder, and return its summary. Reaching `steps` calls this."""
        if self.recorder is None:
            raise InputError("there is no run folder to finish; set run_dir")
        self.recorder.save(self.progress)
        score = self._evaluate(fresh=True)
        self._tick()
        return self.recorder.conclude(self.progress, score)

    def cleanup(self) -> None:
        with self._exits:
            if self.recorder and self._whole:
                self.recorder.save(self.progress)

    def snapshot(self, *, replay: bool = True) -> Checkpoint:
        training = dict(self.learner_group.get_state("learner/optimizer")["learner"]["optimizer"])
        arrays = {"model": self.module.get_state(), "training": training}
        if kept := [name for name in training if name.startswith(_EVIDENCE)]:
            arrays["evidence"] = {name.removeprefix(_EVIDENCE): training.pop(name) for name in kept}
        if replay and self.settings.replay:
            group = self.learner_group
            arrays["replay"] = (group._learner or group).get_replay()
        agent = self.module.agent
        return Checkpoint(
            self.settings,
            agent.observation_codec.description,
            agent.action_codec.description,
            asdict(self.progress),
            arrays,
        )

    def restore_snapshot(self, saved: Checkpoint) -> None:
        check_fit(saved, self.settings, self.module.get_state())
        evidence = {_EVIDENCE + name: a for name, a in saved.arrays.get("evidence", {}).items()}
        training, replay = saved.arrays["training"] | evidence, saved.arrays.get("replay", {})
        self._set_state(saved.arrays["model"], optimizer=training, replay=replay)
        self.progress = Progress(**copy.deepcopy(saved.progress))
        self._iteration, self._whole = self.progress.iteration, True
        if self._remote:
            self._remote.restart_episodes()
        else:
            self.env_runner.restart_episodes()
        if self.recorder:
            self.recorder.begin(self.progress)
        self._call("on_checkpoint_loaded")

    def agent(self) -> Agent:
        """A copy of the current policy, as `load_agent` would give it after a save."""
        return Agent.of(self.snapshot(replay=False))

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> UGTCRLModule | None:
        return self.module if module_id == DEFAULT_MODULE_ID else None

    def set_weights(self, weights: dict[str, Arrays]) -> None:
        self._set_state(weights[DEFAULT_MODULE_ID])

    def log_result(self, result: dict[str, Any]) -> None:
        if self.config.callbacks_on_train_result or self.config.has_callbacks:
            self._call("on_train_result", metrics_logger=self.metrics, result=result)
            result.update(self.metrics.compile())

    def get_auto_filled_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # Algorithm's own version deep-copies the whole config in every iteration.
        filled = super(Algorithm, self).get_auto_filled_metrics(*args, **kwargs)
        return filled | {"config": dict(self.settings)}

    def _set_state(self, weights: Arrays, **more: Arrays) -> None:
        self.learner_group.set_state(
            {"learner": {"rl_module": {DEFAULT_MODULE_ID: weights}, **more}}
        )
        self.module.set_state(weights)

    def _evaluation_due(self) -> bool:
        interval, total = self.settings.evaluation_interval, self.settings.iterations
        if interval == "auto":
            interval = -(-total // AUTO_EVALUATIONS) if self.recorder else None
        done = self.progress.iteration
        return bool(interval) and (done % interval == 0 or done == total)  # type: ignore[operator]

    def _evaluate(self, *, fresh: bool = False) -> Score:
        self._call("on_evaluate_start", metrics_logger=self.metrics)
        if self._evaluator is None:
            self._evaluator = Evaluator(
                self.source, self.settings, self.settings.evaluation_duration
            )
            self._exits.callback(self._evaluator.close)
        with torch_threads(self.settings.num_threads):
            score = self._evaluator.score(self.module.model, fresh=fresh)
        figures = results.evaluation(score)
        self._call("on_evaluate_end", metrics_logger=self.metrics, evaluation_metrics=figures)
        return score

    def _tick(self) -> None:
        before, self._clock = self._clock, time.monotonic()
        self.progress.wall_seconds += self._clock - before

    def _call(self, hook: str, **arguments: Any) -> None:
        functions = getattr(self.config, f"callbacks_{hook}")
        make_callback(hook, self.callbacks, functions, kwargs={"algorithm": self, **arguments})

    def _setup_logdir(self) -> None:
        if self._storage:  # under Tune; otherwise Ray would leave a folder in ~/ray_results
            super()._setup_logdir()

    @staticmethod
    def _get_env_id_and_creator(env: Any, config: UGTCConfig) -> tuple[Any, None]:
        return env, None  # `setup` finds the env, as an EnvSource
