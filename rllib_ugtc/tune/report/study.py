"""Trials gathered by task and entry, and what may be compared with what."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rllib_ugtc.tune.report.pooling import grouped, separate
from rllib_ugtc.tune.report.run import Entry, Run, Status, Summary

LEADERS = 8  # lines that one chart can tell apart
FEW_SEEDS = 10


@dataclass
class Cell:
    """One entry on one task."""

    entry: Entry
    trials: list[Run]

    @cached_property
    def finished(self) -> list[Run]:
        return [trial for trial in self.trials if trial.status == Status.FINISHED]

    @cached_property
    def summaries(self) -> list[Summary]:
        return [trial.summary for trial in self.finished if trial.summary]

    @cached_property
    def scores(self) -> np.ndarray:
        return np.array([summary.eval_return_mean for summary in self.summaries])


@dataclass
class Task:
    name: str
    cells: list[Cell]  # the highest mean first; those without a finished run last

    @cached_property
    def scored(self) -> dict[Entry, Cell]:
        return {cell.entry: cell for cell in self.cells if cell.finished}

    @cached_property
    def scale(self) -> tuple[float, float]:
        """The returns that count as 0 and 1.

        Starting from the untrained return keeps 499 against 500 from becoming 0 against 1.
        """
        cells = self.scored.values()
        scores = np.concatenate([cell.scores for cell in cells])
        curves = [
            t.series("env_steps", "episode_return_mean")[1] for c in cells for t in c.finished
        ]
        starts = [curve[0] for curve in curves if len(curve)]
        untrained = np.median(starts) if starts else np.inf
        return float(min(scores.min(), untrained)), float(scores.max())

    def normalised(self, entry: Entry) -> np.ndarray:
        low, high = self.scale
        return (self.scored[entry].scores - low) / (high - low)

    def baseline(self, cell: Cell) -> tuple[Cell, bool] | None:
        """The backbone's runs to set against `cell`, and whether they were picked for their score.

        That is the variant of the same name, else the one that shares most of `cell`'s settings
        and has no others, else the best.
        """
        backbone, chosen = cell.entry.backbone, cell.trials[0].chosen
        rivals = [c for c in self.scored.values() if c.entry.method == backbone and c is not cell]

        def fits(rival: Cell) -> bool:
            theirs = rival.trials[0].chosen
            shared = bool(theirs) and theirs.items() <= chosen.items()
            return shared or rival.entry.variant in ("", cell.entry.variant)

        def closeness(rival: Cell) -> tuple[bool, int]:
            return rival.entry.variant == cell.entry.variant, len(rival.trials[0].chosen)

        if fitting := list(filter(fits, rivals)):
            return max(fitting, key=closeness), False
        return (rivals[0], len(rivals) > 1) if rivals and cell.entry.method != backbone else None


def leaders(ranked: list[Entry]) -> set[Entry]:
    """The entries to show first: each method's best, then the next best while there is room."""
    best = {entries[0] for entries in grouped(ranked, lambda entry: entry.method).values()}
    others = [entry for entry in ranked if entry not in best]
    return best.union(others[: max(LEADERS - len(best), 0)])


class Study:
    def __init__(self, trials: list[Run], warnings: list[str]) -> None:
        separate(trials)
        self.trials = trials
        self.counts = Counter(trial.status for trial in trials)
        meant = [t for t in trials if t.method and t.status != Status.UNLISTED]
        self.tasks = []
        for name, runs in sorted(grouped(meant, lambda trial: trial.env).items()):
            cells = [Cell(*pair) for pair in sorted(grouped(runs, lambda t: t.entry).items())]
            cells.sort(key=lambda cell: -cell.scores.mean() if cell.finished else np.inf)
            self.tasks.append(Task(name, cells))
        self.entries = sorted({entry for task in self.tasks for entry in task.scored})
        self.seeds = [len(cell.finished) for task in self.tasks for cell in task.scored.values()]
        self.warnings = warnings + self._cautions()

    @property
    def headline(self) -> str:
        parts = [f"{self.counts[Status.FINISHED]} of {counted(len(self.trials), 'trial')} finished"]
        if self.seeds:
            methods = len({entry.method for entry in self.entries})
            parts += [counted(len(self.tasks), "task"), counted(methods, "method")]
            if len(self.entries) > methods:
                parts[-1] += f" in {len(self.entries)} variants"
            parts.append(f"{span(self.seeds)} seed{'s' * (max(self.seeds) > 1)} each")
        return " · ".join(parts)

    def _cautions(self) -> list[str]:
        cautions = []
        aside = [f"{self.counts[s]} {s}" for s in Status if s != Status.FINISHED and self.counts[s]]
        if aside:
            cautions.append(f"Left out of every statistic, and named below: {', '.join(aside)}.")
        cells = [cell for task in self.tasks for cell in task.scored.values()]
        if any(trial.status == Status.STOPPED for cell in cells for trial in cell.trials):
            cautions.append(
                "A scheduler stops the weaker runs, so the seeds that finished flatter an entry "
                "that had others stopped."
            )
        if 1 in self.seeds:
            cautions.append("One seed gives no interval, and says little about a method.")
        if any(1 < seeds < FEW_SEEDS for seeds in self.seeds):
            cautions.append(
                f"With fewer than {FEW_SEEDS} seeds, an interval is too narrow if a method "
                "sometimes fails outright and none of these runs did."
            )
        if any(len(task.scored) > LEADERS for task in self.tasks):
            cautions.append(
                "The best of many entries owes some of its lead to luck, and no interval corrects "
                "for that. Confirm it on fresh seeds."
            )
        for task in self.tasks:
            budgets = {s.steps for cell in task.scored.values() for s in cell.summaries}
            if len(budgets) > 1:
                cautions.append(f"Budgets differ on {task.name}: {span(list(budgets))} steps.")
        return cautions


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def span(counts: list[int]) -> str:
    low, high = min(counts), max(counts)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"
