"""Which trial runs next, given what has ended so far."""

from collections import deque

from rllib_ugtc.errors import InputError
from rllib_ugtc.tune import searches
from rllib_ugtc.tune.manifest import Manifest
from rllib_ugtc.tune.plan import Arm, Candidate, Trial
from rllib_ugtc.tune.stages import Stage, Standing


class Planner:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.file, self.arms = manifest, manifest.file, manifest.arms
        self.failures: dict[str, str] = {}  # the error, by folder
        self.running: set[Trial] = set()
        self._halvings = {arm: searches.Halving(arm) for arm in self.arms}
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

    def take(self) -> tuple[Trial, Stage] | None:
        """A stage to start, or None if there is none for now."""
        while len(self.running) < self.file.max_concurrent_trials and (
            self._waiting or self._propose()
        ):
            trial = self._waiting.popleft()
            try:
                stage = Stage.of(trial)
            except InputError as error:  # the search chose settings that contradict each other
                self.record(trial, Standing(0, error=str(error)))
                continue
            self.running.add(trial)
            return trial, stage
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
        promoted = self._schedule(trial.candidate.arm, trial.candidate)
        self._waiting.extendleft(reversed([t for candidate in promoted for t in candidate.trials]))
        if self.file.scheduler == "asha":
            for candidate in promoted:
                self.manifest.save_promotion(candidate)
            if self.is_over:
                self.manifest.save()
        elif promoted:
            self.manifest.save()

    def _schedule(self, arm: Arm, changed: Candidate | None = None) -> list[Candidate]:
        if len(arm.stages) == 1:
            return []
        if self.file.scheduler == "pbt":
            return searches.evolve(arm)
        return self._halvings[arm].decide(changed)

    def _propose(self) -> bool:
        for arm in sorted(self.arms, key=lambda arm: len(arm.candidates)):
            if candidate := searches.propose(arm):
                self.manifest.save()
                self._waiting.extend(candidate.trials)
                return True
        return False
