"""An Algorithm's runners and learners, each in this process or remote, and their state."""

from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

import ray
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.env.env_runner_group import EnvRunnerGroup

from rllib_ugtc.agent.agent import Agent
from rllib_ugtc.core.algorithms.diagnostics import Diagnostics
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.envs.copies import Room, Survey, build_within
from rllib_ugtc.envs.isolation import Isolation
from rllib_ugtc.envs.normalizing import statistics_of
from rllib_ugtc.envs.state import members_of
from rllib_ugtc.envs.watchdog import Watchdog
from rllib_ugtc.rllib import instance
from rllib_ugtc.rllib.cluster.calls import LOST, fetch
from rllib_ugtc.rllib.cluster.session import RaySession
from rllib_ugtc.rllib.config import UGTCConfig
from rllib_ugtc.rllib.episodes import EpisodeBatch, build_evaluator, stand_in
from rllib_ugtc.rllib.learner import check_gpu
from rllib_ugtc.rllib.learner_group import RemoteLearners
from rllib_ugtc.rllib.module import UGTCRLModule, module_spec
from rllib_ugtc.rllib.runner import SampleResult
from rllib_ugtc.rllib.sampling import RemoteSampling
from rllib_ugtc.runs.checkpoint import Arrays
from rllib_ugtc.runs.progress import Progress
from rllib_ugtc.sampling.evaluation import Evaluator, Score, useful_copies

_EVIDENCE = "evidence."  # the part of the trainer's state that a loaded agent needs too


def _may_be_refused(envs: Any, count: int) -> bool:
    """If not, the survey waits for the first evaluation, and a run without one is spared it."""
    return count > 1 or any(map(statistics_of, members_of(envs)))


class Workers:
    """All that this starts, it leaves to `exits` to stop."""

    module: UGTCRLModule  # this process's view of the current weights, on the CPU

    def __init__(self, config: UGTCConfig, exits: ExitStack) -> None:
        self.config, self.source, self._exits = config.for_workers(), config.env_source(), exits
        self.settings = settings = config.settings
        if not settings.num_learners:
            check_gpu(settings)
        self._watchdog = exits.enter_context(closing(Watchdog(settings.sample_timeout_s)))
        self._surveys = exits.enter_context(ExitStack())  # their copies are the last to be closed
        self._room: Room | None = None  # for evaluation's envs in this process, once it is known
        own, actors = config.bundles()
        self.local: Any = None  # the runner, unless they are remote
        self.remote: RemoteSampling | None = None
        if settings.num_env_runners:
            envs = self._probe()
            session = exits.enter_context(closing(RaySession(own, actors)))
            self.remote = RemoteSampling(self.source, self.config, session)
            exits.callback(self.remote.stop)
            self.runners = self.remote.group
        else:
            with instance.no_config_upload():
                self.runners = EnvRunnerGroup(env_creator=self.source, config=self.config)
            exits.callback(self.runners.stop)
            self.local = self.runners.local_env_runner
            envs = self.local.collector.stepper.envs
            if _may_be_refused(envs, envs.num_envs):
                self._room = self._room_beside_local()
            if actors:
                session = exits.enter_context(closing(RaySession(own, actors)))
        self.connectors: list[str] = []  # between the env and the policy
        self.extensions: list[str] = list(self.config.hooks)  # the rest of the user's code
        if isinstance(envs, EpisodeBatch):
            pipelines = envs.pipelines
            self.connectors = [type(c).__name__ for c in pipelines.inward + pipelines.outward]
            self.extensions += [type(c).__name__ for c in pipelines.learning]

        spec = module_spec(settings, envs.single_observation_space, envs.single_action_space)
        self.learners = (
            RemoteLearners(self.config, spec, session)
            if settings.num_learners
            else LearnerGroup(config=self.config, module_spec=spec)
        )
        exits.callback(self.learners.shutdown)
        if self.remote:
            self.remote.await_start()

        # A learner on this process's CPU lends its own module, and nothing needs copying.
        self._shared = not (settings.num_learners or settings.num_gpus_per_learner)
        learner: Any = self.learners._learner
        self.module = learner.module[DEFAULT_MODULE_ID] if self._shared else spec.build()
        if self.local:
            self.local.module = self.module
        self._evaluator: Evaluator | None = None
        self._unsent: Arrays | None = {}  # where remote envs are to go on from, if not from here

    def collect(self, iteration: int) -> list[SampleResult]:
        if self.remote is None:
            with self._watchdog.watching(self.local.collector.stepper):
                return [self.local.collect(iteration)]
        if self._unsent is not None:
            self.remote.set_envs(self._unsent)
            self._unsent = None
        return self.remote.collect(iteration, self.module.get_state())

    def learn(self, rollout: Rollout, progress: Progress) -> Diagnostics:
        result, *_ = self.learners.update(
            batch=rollout,
            timesteps={"num_env_steps_sampled_lifetime": progress.env_steps},
            iteration=progress.iteration,
            return_state=not self._shared,
        )
        if result.weights:
            self.module.set_state(result.weights)
        return result.diagnostics

    def evaluate(self, **options: Any) -> Score:
        """On envs of its own where there is room for them, and else on a runner's."""
        if self._evaluator is None:
            self._evaluator = self._own_evaluator()
        if self._evaluator:
            with self._watchdog.watching(self._evaluator):
                return self._evaluator.score(self.module.model, **options)
        if self.remote:
            return self.remote.evaluate(self.module.get_state(), **options)
        with self._watchdog.watching(self.local.evaluator()):
            return self.local.evaluate(**options)

    def get_state(self, *, brief: bool) -> dict[str, Arrays]:
        """A checkpoint's groups. `brief` leaves out the replay and the envs."""
        training = dict(self.learners.get_state("learner/optimizer")["learner"]["optimizer"])
        kept = [name for name in training if name.startswith(_EVIDENCE)]
        groups = {
            "model": self.module.get_state(),
            "evidence": {name.removeprefix(_EVIDENCE): training.pop(name) for name in kept},
            "training": training,
        }
        if self.local and self.local.pipelines:
            groups["connectors"] = self.local.pipelines.get_state()
        if not brief:
            groups["envs"] = self._get_envs()
            if self.settings.replay:
                groups["replay"] = (self.learners._learner or self.learners).get_replay()
        return {name: arrays for name, arrays in groups.items() if arrays}

    def set_state(self, groups: dict[str, Arrays]) -> None:
        evidence = {_EVIDENCE + name: a for name, a in groups.get("evidence", {}).items()}
        training, replay = groups["training"] | evidence, groups.get("replay", {})
        self.set_weights(groups["model"], optimizer=training, replay=replay)
        if self.local and self.local.pipelines:
            self.local.pipelines.set_state(groups.get("connectors", {}))
        self.set_envs(groups.get("envs", {}))

    def set_weights(self, weights: Arrays, **more: Arrays) -> None:
        self.learners.set_state({"learner": {"rl_module": {DEFAULT_MODULE_ID: weights}, **more}})
        self.module.set_state(weights)

    def set_envs(self, state: Arrays) -> None:
        """A runner that has no part in `state` starts new episodes."""
        if self.local:
            self.local.set_envs(state)
        else:
            self._unsent = state

    def _get_envs(self) -> Arrays:
        if self.remote is None:
            return self.local.get_envs()
        if self._unsent is not None:
            return self._unsent
        state: Arrays = {}
        if not self.settings.overlap_sampling:  # or they would be a rollout ahead
            calls = [actor.get_envs.remote() for actor in self.remote.actors.values()]
            timeout = self.settings.sample_timeout_s
            for call in ray.wait(calls, num_returns=len(calls), timeout=timeout)[0]:
                with suppress(*LOST):
                    state |= fetch(call)
        return state

    def _own_evaluator(self) -> Evaluator | None:
        if self._room is None:
            self._room = self._room_beside_local() if self.local else self._survey([])
        build = partial(build_evaluator, self.source, self.config, self.module, self.local)
        wanted = useful_copies(self.source, self.settings.evaluation_duration)
        evaluator = build_within(self._room, wanted, build)
        if evaluator is None:
            self._room = Room.NONE
        else:
            self._exits.callback(evaluator.close)
        return evaluator

    def _room_beside_local(self) -> Room:
        state, envs = self.local.get_envs(), self.local.collector.stepper.envs
        room = self._survey(members_of(envs), envs.num_envs)
        if room is not Room.SHARED:
            return room
        self.local.make_env()  # the survey's copies have closed the world that they share
        self.local.set_envs(state)
        return Room.NONE

    def _survey(self, beside: list[Any], together: int = 1) -> Room:
        survey = Survey(self.source, self.settings.num_envs_per_env_runner, beside)
        self._surveys.callback(survey.close)
        with self._watchdog.watching(survey):
            return survey.room_beside(together)

    def _probe(self) -> Any:
        """One env, closed again. A mistake shows here at once, and as itself; from an actor it
        would do neither."""
        envs: Any
        with Isolation(0):
            if self.config.needs_episodes:
                unseen = {
                    "callbacks_class": RLlibCallback,
                    "callbacks_on_environment_created": None,
                }
                envs = EpisodeBatch(
                    self.source, self.source.several(1), stand_in(self.config, **unseen)
                )
            else:
                envs = self.source.batch(1)
            envs.close()
        Agent.untrained(self.settings, envs.single_observation_space, envs.single_action_space)
        if _may_be_refused(envs, count := self.settings.num_envs_per_env_runner):
            with self._surveys:  # the runners may need what their copies hold
                self._survey([], count)
        return envs
