"""Steps envs with a policy into the columns of a rollout."""

import logging
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch

from rllib_ugtc.core import seeding
from rllib_ugtc.core.advantages.estimators import Transitions
from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.core.models.actor_critic import Model
from rllib_ugtc.core.models.policy import Policy
from rllib_ugtc.envs.isolation import Isolation
from rllib_ugtc.envs.state import NoStateError
from rllib_ugtc.envs.stepper import Stepper
from rllib_ugtc.runs.checkpoint import Arrays
from rllib_ugtc.runs.packing import pack, unpack
from rllib_ugtc.settings.schema import Settings


class Collector:
    def __init__(
        self,
        stepper: Stepper,
        settings: Settings,
        worker: int = 0,
        revised_rewards: Callable[[], np.ndarray] | None = None,
    ) -> None:
        """`revised_rewards` is called after each rollout, for the rewards [T, N] to learn from."""
        self.stepper, self.settings, self.worker = stepper, settings, worker
        self.revised_rewards = revised_rewards
        self.runs_users_code = revised_rewards is not None or not stepper.known_code
        self.carried = np.zeros(stepper.count)  # each episode's rewards so far, discounted
        self.started = False
        self._saved: Arrays = {}  # where the next start leads
        self._isolation: Isolation

    def collect(self, model: Policy, iteration: int) -> Rollout:
        stepper, settings = self.stepper, self.settings
        if not self.started:
            self._start(iteration)
        length, count = settings.rollout_fragment_length, stepper.count
        observations = np.empty(
            (length + 1, *stepper.observations.shape), stepper.observations.dtype
        )
        actions = np.empty((length, count, stepper.action_codec.size), np.float32)
        rewards = np.empty((length, count))
        terminated, truncated = np.zeros((2, length, count), bool)
        finals: list[list[np.ndarray]] = [[] for _ in range(count)]

        generator = seeding.generator(settings.seed, seeding.Stream.ACTIONS, self.worker, iteration)
        act = model.acting()
        # An env may need autograd and the global generators. Where none is known to, that saves 5%.
        guarded = self.runs_users_code or model.encoder is not None
        inference = torch.inference_mode() if guarded else nullcontext()
        with self._isolation if guarded else torch.inference_mode():
            for t, noise in enumerate(model.distribution.noise(length, count, generator)):
                observations[t] = stepper.observations
                with inference:
                    drawn = act(torch.from_numpy(observations[t]), noise).numpy()
                actions[t] = drawn
                step = stepper.step(drawn)
                rewards[t] = step.rewards
                if step.ended is not None:
                    terminated[t], truncated[t] = step.terminated, step.truncated
                    for env in step.truncated.nonzero()[0]:
                        finals[env].append(step.reached[env].copy())
            if self.revised_rewards:
                rewards = self.revised_rewards()
                stepper.check("revised reward", np.abs(rewards).max(0))
        observations[length] = stepper.observations

        running_returns = np.empty((length, count), np.float32)
        for t, decay in enumerate(settings.gamma * ~(terminated | truncated)):
            running_returns[t] = running = self.carried + rewards[t]
            self.carried = running * decay
        final = np.array([row for rows in finals for row in rows], observations.dtype)
        rollout = Rollout(
            torch.from_numpy(observations),
            torch.from_numpy(actions),
            Transitions(
                *map(torch.from_numpy, (rewards.astype(np.float32), terminated, truncated))
            ),
            torch.from_numpy(final.reshape(-1, observations.shape[2])),
            torch.from_numpy(running_returns),
        )
        if isinstance(model, Model):
            rollout.log_probs = model.log_probs(rollout)
        return rollout

    def get_state(self) -> Arrays:
        """All it takes to go on in mid-episode. Empty if the envs do not offer their state."""
        if not self.started:
            return self._saved
        try:
            return pack((self.stepper.get_state(), self.carried, self._isolation.get_state()))
        except NoStateError:
            return {}
        except Exception as error:  # the rest of the checkpoint is worth far more
            self._warn("save", error)
            return {}

    def set_state(self, state: Arrays) -> None:
        """The next rollout goes on from there or, if it is empty, starts new episodes."""
        self._saved, self.started = state, False

    def _start(self, iteration: int) -> None:
        self._reset(iteration)
        if self._saved:
            try:
                stepper, self.carried, streams = unpack(self._saved)
                with self._isolation:
                    self.stepper.set_state(stepper)
                self._isolation.set_state(streams)
            except Exception as error:  # the env's code may have changed since
                self._warn("restore", error)
                self._reset(iteration)
        self._saved, self.started = {}, True

    def _reset(self, iteration: int) -> None:
        seed, counters = self.settings.seed, (self.worker, iteration)
        (own,) = seeding.seeds(seed, seeding.Stream.GLOBAL, *counters)
        self._isolation = Isolation(own, self.stepper.envs)
        with self._isolation:
            self.stepper.reset(
                seeding.seeds(seed, seeding.Stream.ENVS, *counters, count=self.stepper.count)
            )
        self.carried = np.zeros(self.stepper.count)

    def _warn(self, verb: str, error: Exception) -> None:
        logging.getLogger(__name__).warning(
            "cannot %s the state of %s (%r), so its episodes start afresh on resuming",
            verb, self.stepper.name, error,
        )  # fmt: skip
