"""ASHA, population-based training and Optuna, each over candidates' means across seeds.

Tune's own classes rank single trials, so that one lucky seed would win, and keep their state in
pickles. These read only what `sweep.json` and the run folders hold.
"""

import math
import warnings
from bisect import bisect_left, insort
from heapq import heappop, heappush

from rllib_ugtc.tune.plan import Arm, Candidate


class Halving:
    """ASHA: promote the best 1 / reduction_factor of those that have reached each rung so far.

    Each rung is kept in order, so that a result costs a binary search and no sort.
    """

    def __init__(self, arm: Arm) -> None:
        self.arm = arm
        rungs = range(len(arm.stages) - 1)
        # (-mean, place in the arm), so that the best and then the earliest comes first.
        self._reached: list[list[tuple[float, int]]] = [[] for _ in rungs]
        self._resting: list[list[tuple[float, int]]] = [[] for _ in rungs]  # heaps; not promoted
        self._running: list[set[Candidate]] = [set() for _ in arm.stages]
        self._places: dict[Candidate, int] = {}

    def decide(self, changed: Candidate | None = None) -> list[Candidate]:
        """Those to promote, now that a trial of `changed` has ended."""
        arm, promoted = self.arm, []
        for candidate in arm.candidates[len(self._places) :]:
            place = self._places[candidate] = len(self._places)
            for reached, mean in zip(self._reached, candidate.history, strict=False):
                if mean is not None:
                    insort(reached, (-mean, place))
            self._running[candidate.stage].add(candidate)
            self._settle(candidate)
        if changed:
            self._settle(changed)
        for rung, (reached, resting) in enumerate(zip(self._reached, self._resting, strict=True)):
            quota = len(reached) // arm.file.reduction_factor
            if not arm.to_propose and not any(self._running[: rung + 1]):
                quota = max(quota, 1)  # no more will come, and one must reach the full budget
            while resting and bisect_left(reached, resting[0]) < quota:
                candidate = arm.candidates[heappop(resting)[1]]
                candidate.promote()
                self._running[rung + 1].add(candidate)
                promoted.append(candidate)
        return promoted

    def _settle(self, candidate: Candidate) -> None:
        if candidate in (running := self._running[candidate.stage]) and candidate.is_settled:
            running.remove(candidate)
            if not candidate.is_last_stage and (mean := candidate.mean()) is not None:
                insort(self._reached[candidate.stage], key := (-mean, self._places[candidate]))
                heappush(self._resting[candidate.stage], key)


def evolve(arm: Arm) -> list[Candidate]:
    """PBT: once a generation is over, its worst members become perturbed copies of its best."""
    members = arm.candidates
    if members[0].is_last_stage or not all(member.is_settled for member in members):
        return []
    if not (ranking := arm.ranking()):
        return []
    count = min(math.ceil(arm.file.quantile_fraction * len(members)), len(members) // 2)
    best, kept = ranking[:count], ranking[: len(members) - count]
    for member in members:
        if member not in kept:
            random = arm.random("generation", member.stage, member.number)
            donor = best[random.integers(len(best))]
            values = {n: d.perturb(donor.values[n], random) for n, d in arm.drawn.items()}
            member.lineage.append(
                {"generation": member.stage + 1, "copied": donor.number, "settings": values}
            )
            member.donor = donor.folder
            member.promote(values)
    for member in kept:
        member.promote()
    return members


def propose(arm: Arm) -> Candidate | None:
    """Optuna's next candidate, unless so many are under way that it would choose blindly."""
    unheard = sum(not c.stage and not c.is_settled for c in arm.candidates)
    if not arm.to_propose or unheard >= max(arm.draws // 4, 2):
        return None
    import optuna
    from ray.tune.search.optuna import OptunaSearch

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = OptunaSearch.convert_search_space({n: d.domain() for n, d in arm.drawn.items()})
    number, states = len(arm.candidates), optuna.trial.TrialState
    with warnings.catch_warnings(action="ignore"):
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=min(max(arm.draws // 3, 2), 10),
            seed=int(arm.random("optuna", number).integers(2**32)),
        )
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for candidate in arm.candidates:
            means = {k: m for k in range(len(arm.stages)) if (m := candidate.mean(k)) is not None}
            final = means.get(len(arm.stages) - 1)
            if means:  # Optuna ranks pruned trials by how far they came, then by their score
                study.add_trial(
                    optuna.trial.create_trial(
                        state=states.PRUNED if final is None else states.COMPLETE,
                        value=final,
                        intermediate_values=means,
                        params={n: d.encode(candidate.values[n]) for n, d in arm.drawn.items()},
                        distributions=space,
                    )
                )
        raw = study.ask(space).params
    candidate = Candidate(arm, {n: d.decode(raw[n]) for n, d in arm.drawn.items()}, number)
    arm.candidates.append(candidate)
    return candidate
