"""A sweep's state as one table: live on a terminal, and at the end in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean, stdev

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table

from rllib_ugtc.runs.formatting import format_score, printable
from rllib_ugtc.tune.plan import Arm

REFRESH_SECONDS = 1.0
LOG_SECONDS = 30.0


def console(*, stderr: bool = False) -> Console:
    """Users' names are never markup, and a log's lines are never wrapped."""
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = 400
    return made


def table(arms: list[Arm]) -> Table:
    """A row for each arm. Its return is the mean ± sd over seeds; in a search, of the best."""
    searching = any(arm.space for arm in arms)
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for name in ("env", "method"):
        grid.add_column(name, overflow="fold")
    for name in ("done", "running", "failed", "return"):
        grid.add_column(name, justify="right", no_wrap=True)
    if searching:
        grid.add_column("best setting", overflow="fold")
    for arm in arms:
        done, total, running, failed = counts([arm])
        best = next(iter(arm.ranking() if arm.space else arm.candidates), None)
        cells = [f"{done}/{total}", str(running or ""), str(failed or "")]
        cells.append(_spread(best.scores) if best else "")
        if searching:
            cells.append(best.description if best else "")
        grid.add_row(printable(arm.env), f"{arm.method} {arm.label}".strip(), *cells)
    return grid


@contextmanager
def progress(arms: list[Arm]) -> Iterator[Callable[[], None]]:
    """Yields a function to call often, which shows the state on stderr when that is due."""
    screen = console(stderr=True)
    interval = REFRESH_SECONDS if screen.is_terminal else LOG_SECONDS
    start = time.monotonic()
    shown = start - interval * screen.is_terminal

    def show() -> None:
        nonlocal shown
        if time.monotonic() - shown < interval:
            return
        shown = time.monotonic()
        done, total, running, failed = counts(arms)
        steps = sum(trial.env_steps for arm in arms for trial in arm.trials)
        line = (
            f"{timedelta(seconds=round(shown - start))}  {done}/{total} done, {running} running, "
            f"{failed} failed, {steps:,} steps"
        )
        if screen.is_terminal:
            live.update(Group(line, table(arms)), refresh=True)
        else:
            screen.print(line)

    live = Live(console=screen, auto_refresh=False, transient=True, redirect_stdout=False)
    if screen.is_terminal:
        with live:
            yield show
    else:
        yield show


def counts(arms: list[Arm]) -> tuple[int, int, int, int]:
    """Trials that are done, in all, running and failed."""
    trials = [trial for arm in arms for trial in arm.trials]
    return (
        sum(trial.is_done for trial in trials),
        len(trials) + sum(arm.to_propose * len(arm.file.seeds) for arm in arms),
        sum(trial.started for trial in trials),
        sum(trial.error is not None for trial in trials),
    )


def _spread(scores: list[float]) -> str:
    if not scores:
        return ""
    return format_score(fmean(scores), stdev(scores) if scores[1:] else None)
