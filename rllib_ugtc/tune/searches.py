"""ASHA, population-based training and Optuna, each over candidates' means across seeds.

Tune's own classes rank single trials, so that one lucky seed would win, and keep their state in
pickles. These read only what `sweep.json` and the run folders hold.
"""

import math
import warnings

from rllib_ugtc.tune.plan import Arm, Candidate


def halve(arm: Arm) -> list[Candidate]:
    """ASHA: promote the best 1 / reduction_factor of those that have reached each rung so far."""
    promoted = []
    for rung in range(len(arm.stages) - 1):
        means = {c: mean for c in arm.candidates if (mean := c.mean(rung)) is not None}
        quota = len(means) // arm.file.reduction_factor
        if not arm.to_propose and all(c.is_settled for c in arm.candidates if c.stage <= rung):
            quota = max(quota, 1)  # no more will come, and one must reach the full budget
        for candidate in sorted(means, key=means.__getitem__, reverse=True)[:quota]:
            if candidate.stage == rung:
                candidate.promote()
                promoted.append(candidate)
    return promoted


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
