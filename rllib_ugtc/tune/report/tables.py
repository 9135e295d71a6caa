"""The report's tables, built once for the page, the Markdown and the CSV files."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from rllib_ugtc.tune import statistics
from rllib_ugtc.tune.report.pooling import grouped
from rllib_ugtc.tune.report.run import Entry, Run, Status
from rllib_ugtc.tune.report.study import Cell, Study, Task, leaders, span
from rllib_ugtc.tune.statistics import Estimate

Value = str | int | float | Estimate | None

SHOWN_PROBLEMS = 12
BEST_VARIANT = "the best variant on each task"


@dataclass
class Row:
    values: dict[str, Value]  # by the column's name in the CSV file
    folded: bool = False  # the page shows it on request


@dataclass
class Table:
    name: str
    title: str
    caption: str
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    plotted: str = ""  # the column that the page also draws
    axis: tuple[float, ...] = ()  # values that the drawing spans, besides the data
    mark: float | None = None  # where it has a line of reference

    def add(self, entry: Entry, env: str | None, *, folded: bool = False, **values: Value) -> None:
        where: dict[str, Value] = {} if env is None else {"env": env}
        self.rows.append(Row(where | entry._asdict() | values, folded))

    def rank(self) -> None:
        """Put the highest estimates first, and fold all but the leaders."""

        def estimate(row: Row) -> float:
            value = row.values[self.plotted]
            assert isinstance(value, Estimate)
            return value.value

        self.rows.sort(key=estimate, reverse=True)
        entries = [
            Entry(str(row.values["method"]), str(row.values["variant"])) for row in self.rows
        ]
        shown = leaders(entries)
        for row, entry in zip(self.rows, entries, strict=True):
            row.folded = entry not in shown


def tabulate(study: Study) -> dict[str, Table]:
    builders = (_problems, _aggregate, _improvement, _scores, _calibration, _scales, _trials)
    return {table.name: table for table in (build(study) for build in builders)}


def _scores(study: Study) -> Table:
    table = Table(
        "scores",
        "Final scores",
        "The final policy's return on fresh episodes: the mean over seeds, with a 95% Student's t "
        "interval, and the standard deviation among seeds.",
        plotted="return_mean",
    )
    for task in study.tasks:
        shown = leaders([cell.entry for cell in task.cells])
        for cell in task.cells:
            scores, summaries = cell.scores, cell.summaries
            aside = Counter(t.status for t in cell.trials if t.status != Status.FINISHED)
            steps = _average(summary.env_steps for summary in summaries)
            table.add(
                cell.entry,
                task.name,
                folded=cell.entry not in shown,
                seeds=len(scores),
                return_mean=statistics.mean(scores) if len(scores) else None,
                return_std=float(scores.std(ddof=1)) if len(scores) > 1 else None,
                env_steps=None if steps is None else round(steps),
                wall_seconds=_average(summary.wall_seconds for summary in summaries),
                left_out=", ".join(f"{count} {status}" for status, count in aside.items()),
            )
    return table


def _aggregate(study: Study) -> Table:
    table = Table(
        "aggregate",
        "Interquartile mean across tasks",
        "The mean of the middle half of the normalised scores, with a 95% interval from a "
        "stratified bootstrap. On each task, 1 is the best run here and 0 is the untrained return "
        "or the worst run, whichever is lower, so the figures compare only within this report.",
        plotted="iqm",
        axis=(0, 1),
    )
    tasks = []
    for task in study.tasks:
        if task.scored and task.scale[0] < task.scale[1]:
            tasks.append(task)
        elif study.entries:
            reason = "all runs score the same" if task.scored else "no run finished"
            table.notes.append(f"{task.name} is left out: {reason}.")
    complete, partial = _across(tasks)
    for entry, scores in complete.items():
        seeds, iqm = span([len(s) for s in scores]), statistics.interquartile_mean(scores)
        table.add(entry, None, tasks=len(tasks), seeds=seeds, iqm=iqm)
    if partial:
        more = f" and {len(partial) - 3} more" * (len(partial) > 3)
        names = "; ".join(map(str, partial[:3]))
        table.notes.append(f"Not finished on every task, so without a row: {names}{more}.")
    table.rank()
    return table


def _across(tasks: list[Task]) -> tuple[dict[Entry, list[np.ndarray]], list[Entry]]:
    """Normalised scores of the entries that finished every task, and the entries that did not.

    A search may end on different settings for each task. Then their best stand for the method.
    """
    entries = sorted({entry for task in tasks for entry in task.scored})
    complete = {
        entry: [task.normalised(entry) for task in tasks]
        for entry in entries
        if all(entry in task.scored for task in tasks)
    }
    partial = [entry for entry in entries if entry not in complete]
    for method in sorted(
        {entry.method for entry in partial} - {entry.method for entry in complete}
    ):
        best = [
            next((entry for entry in task.scored if entry.method == method), None) for task in tasks
        ]
        if all(best):
            scores = [
                task.normalised(entry) for task, entry in zip(tasks, best, strict=True) if entry
            ]
            complete[Entry(method, BEST_VARIANT)] = scores
    return complete, partial


def _improvement(study: Study) -> Table:
    table = Table(
        "improvement",
        "Probability of improvement over the backbone",
        "The chance that one run scores above one run of its backbone, averaged over the tasks "
        "that both finished, with a conservative 95% interval. An interval that holds 0.5 leaves "
        "open which is better.",
        plotted="probability",
        axis=(0, 1),
        mark=0.5,
    )
    matches: list[tuple[Cell, Cell, bool]] = [
        (cell, *found)
        for task in study.tasks
        for cell in task.scored.values()
        if (found := task.baseline(cell))
    ]
    for entry, own in sorted(grouped(matches, lambda match: match[0].entry).items()):
        ours, theirs, picked = zip(*own, strict=True)
        baseline = "; ".join(sorted({str(cell.entry) for cell in theirs}))
        table.add(
            entry,
            None,
            baseline=str(Entry(entry.backbone, BEST_VARIANT)) if all(picked) else baseline,
            tasks=len(own),
            seeds=span([len(cell.scores) for cell in ours + theirs]),
            probability=statistics.probability_of_improvement(
                [cell.scores for cell in ours], [cell.scores for cell in theirs]
            ),
        )
    table.rank()
    return table


def _calibration(study: Study) -> Table:
    table = Table(
        "calibration",
        "Calibration",
        "How often the critic's 95% value intervals hold the true value, and how wide they are, in "
        "reward units. Any coverage can be had with enough width, so read the two together. Means "
        "over seeds, with 95% Student's t intervals.",
    )
    for task in study.tasks:
        shown = leaders(list(task.scored))
        for cell in task.scored.values():
            if found := [trial.calibration for trial in cell.finished if trial.calibration]:
                coverage = statistics.mean([each.coverage for each in found])
                table.add(
                    cell.entry,
                    task.name,
                    folded=cell.entry not in shown,
                    seeds=len(found),
                    coverage=Estimate(*np.clip(coverage, 0, 1).tolist()),
                    width=statistics.mean([each.width for each in found]),
                    interval_score=_average(each.interval_score for each in found),
                    mse=_average(each.mse for each in found),
                    kl=_average(each.kl for each in found),
                )
    return table


def _scales(study: Study) -> Table:
    rows = [
        Row({"env": task.name, "return_at_0": task.scale[0], "return_at_1": task.scale[1]})
        for task in study.tasks
        if task.scored
    ]
    return Table("scales", "Normalisation", "The returns that count as 0 and as 1.", rows)


def _problems(study: Study) -> Table:
    table = Table(
        "problems",
        "Missing and set-aside trials",
        "Only finished trials enter the statistics. A missing one has failed, is still running or "
        "never began. One listed here as finished has a score, but another of its files is flawed.",
    )
    order = list(Status)
    flawed = sorted((t for t in study.trials if t.remarks), key=lambda t: order.index(t.status))
    for index, trial in enumerate(flawed):
        _add_trial(table, trial, folded=index >= SHOWN_PROBLEMS)
    return table


def _trials(study: Study) -> Table:
    table = Table("trials", "Trials", "Every trial, finished or not.")
    names = ("env_steps", "train_seconds", "wall_seconds", "eval_return_mean")
    for trial in study.trials:
        figures = {name: getattr(trial.summary, name, None) for name in names}
        _add_trial(table, trial, False, **figures)
    return table


def _add_trial(table: Table, trial: Run, folded: bool, **values: Value) -> None:
    table.add(
        trial.entry,
        trial.env,
        folded=folded,
        seed=trial.seed,
        status=str(trial.status),
        **values,
        folder=str(trial.folder),
        remarks="; ".join(trial.remarks),
    )


def _average(values: Iterable[float | None]) -> float | None:
    """None unless every seed has the figure, so that the row's count of seeds holds for it."""
    every = list(values)
    known = [value for value in every if value is not None]
    return sum(known) / len(known) if known and len(known) == len(every) else None
