"""Training's progress on stderr: a bar on a terminal, and ten plain lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import rich.progress
from rich.console import Console

from rllib_ugtc.runs.formatting import format_score, printable
from rllib_ugtc.runs.progress import Progress
from rllib_ugtc.settings.schema import Settings

LINES = 10
REFRESH_SECONDS = 0.2


@contextmanager
def progress_bar(settings: Settings, progress: Progress) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each iteration."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    total = settings.iterations * settings.rollout_steps
    console.print(
        f"{settings.method} on {printable(settings.env)}, seed {settings.seed}, {total:,} steps"
    )
    bar = rich.progress.Progress(
        rich.progress.BarColumn(bar_width=None),
        rich.progress.TextColumn("{task.description}"),
        console=console,
        auto_refresh=False,
        disable=not console.is_terminal,
    )
    task = bar.add_task("", total=total, completed=progress.env_steps)
    first_steps, start = progress.env_steps, time.monotonic()
    shown_steps, shown_time = first_steps, 0.0

    def show() -> None:
        nonlocal shown_steps, shown_time
        steps, now = progress.env_steps, time.monotonic()
        if console.is_terminal:
            due = now - shown_time >= REFRESH_SECONDS or steps >= total
        else:
            due = steps * LINES // total > shown_steps * LINES // total
        if not due:
            return
        shown_steps, shown_time = steps, now
        left = timedelta(
            seconds=round(max(total - steps, 0) * (now - start) / (steps - first_steps))
        )
        score = (
            format_score(sum(progress.returns) / len(progress.returns)) if progress.returns else "-"
        )
        speed = steps / progress.train_seconds
        text = f"{steps / total:4.0%}  return {score:>8}  {speed:7,.0f} steps/s  {left} left"
        if console.is_terminal:
            bar.update(task, completed=steps, description=text, refresh=True)
        else:
            console.print(text)

    if console.is_terminal:
        with bar:
            yield show
    else:
        yield show
