"""Which trial runs next, given what has ended so far."""

from collections import deque

from rllib_ugtc.errors import InputError
from rllib_ugtc.tune import searches
from rllib_ugtc.tune.manifest import Manifest
from rllib_ugtc.tune.plan import Arm, Trial
from rllib_ugtc.tune.stages import Leg, Standing


class Planner:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.file, self.arms = manifest, manifest.file, manifest.arms
        self.failures: dict[str, str] = {}  # the error, by folder
        self.running: set[Trial] = set()
        for arm in self.arms:
            self._schedule(arm)
        waiting = [trial for arm in self.arms for trial in arm.trials if not trial.is_settled]
        # A seed of every method first, so that half a sweep already compares them; but a search
        # needs all the seeds of a setting before it can say anything.
        self._waiting = deque(
            waiting if self.file.search else sorted(waiting, key=lambda trial: trial.seed)
        )

    @property
    def is_over(self) -> bool:
        return not (self.running or self._waiting or any(arm.to_propose for arm in self.arms))

    def take(self) -> tuple[Trial, Leg] | None:
        """A leg to start, or None if there is none for now."""
        while len(self.running) < self.file.max_concurrent_trials and (
            self._waiting or self._propose()
        ):
            trial = self._waiting.popleft()
            try:
                leg = Leg.of(trial)
            except InputError as error:  # the search chose settings that contradict each other
                self.record(trial, Standing(0, error=str(error)))
                continue
            self.running.add(trial)
            return trial, leg
        return None

    def record(self, trial: Trial, standing: Standing) -> None:
        trial.env_steps = max(standing.env_steps, trial.env_steps if standing.error else 0)
        trial.score, trial.error = standing.score, standing.error
        if not trial.is_settled:
            return
        trial.started = False
        self.running.discard(trial)
        if trial.error:
            self.failures[trial.folder] = trial.error
        if promoted := self._schedule(trial.candidate.arm):
            self.manifest.save()
            self._waiting.extendleft(reversed(promoted))

    def _schedule(self, arm: Arm) -> list[Trial]:
        if len(arm.stages) == 1:
            return []
        decide = searches.evolve if self.file.scheduler == "pbt" else searches.halve
        return [trial for candidate in decide(arm) for trial in candidate.trials]

    def _propose(self) -> bool:
        for arm in sorted(self.arms, key=lambda arm: len(arm.candidates)):
            if candidate := searches.propose(arm):
                self.manifest.save()
                self._waiting.extend(candidate.trials)
                return True
        return False
