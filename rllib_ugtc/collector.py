"""Steps envs with a policy into the columns of a rollout."""

import numpy as np
import torch

from rllib_ugtc.core import seeding
from rllib_ugtc.core.advantages import Transitions
from rllib_ugtc.core.model import Model
from rllib_ugtc.core.policy import Policy
from rllib_ugtc.core.rollout import Rollout
from rllib_ugtc.envs.stepper import Stepper
from rllib_ugtc.evaluation import seed_globals
from rllib_ugtc.settings.schema import Settings


class Collector:
    def __init__(self, stepper: Stepper, settings: Settings, worker: int = 0) -> None:
        self.stepper, self.settings, self.worker = stepper, settings, worker
        self.running_returns = np.zeros(stepper.count)
        self.started = False

    def collect(self, model: Policy, iteration: int) -> Rollout:
        stepper, settings = self.stepper, self.settings
        if not self.started:
            self._start(iteration)
        length, count = settings.rollout_fragment_length, stepper.count
        observations = np.empty((length + 1, *stepper.observations.shape), np.float32)
        actions = np.empty((length, count, stepper.action_codec.size), np.float32)
        rewards, running_returns = np.empty((2, length, count), np.float32)
        terminated, truncated = np.zeros((2, length, count), bool)
        finals: list[list[np.ndarray]] = [[] for _ in range(count)]

        generator = seeding.generator(settings.seed, seeding.Stream.ACTIONS, self.worker, iteration)
        running, gamma = self.running_returns, settings.gamma
        with torch.inference_mode():
            for t, noise in enumerate(model.distribution.noise(length, count, generator)):
                observations[t] = stepper.observations
                actions[t] = drawn = model.act(torch.from_numpy(observations[t]), noise).numpy()
                step = stepper.step(drawn)
                rewards[t] = step.rewards
                running *= gamma
                running += step.rewards
                running_returns[t] = running
                if step.ended is not None:
                    terminated[t], truncated[t] = step.terminated, step.truncated
                    running[step.ended] = 0
                    for env in np.flatnonzero(step.truncated):
                        finals[env].append(step.reached[env].copy())
        observations[length] = stepper.observations

        final = np.array([row for rows in finals for row in rows], np.float32)
        rollout = Rollout(
            torch.from_numpy(observations),
            torch.from_numpy(actions),
            Transitions(*map(torch.from_numpy, (rewards, terminated, truncated))),
            torch.from_numpy(final.reshape(-1, observations.shape[2])),
            torch.from_numpy(running_returns),
        )
        if isinstance(model, Model):
            rollout.log_probs = model.log_probs(rollout)
        return rollout

    def _start(self, iteration: int) -> None:
        seed, counters = self.settings.seed, (self.worker, iteration)
        seed_globals(seeding.seeds(seed, seeding.Stream.GLOBAL, *counters)[0])
        self.stepper.reset(
            seeding.seeds(seed, seeding.Stream.ENVS, *counters, count=self.stepper.count)
        )
        self.running_returns[:] = 0
        self.started = True
