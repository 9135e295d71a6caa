"""Scores and users' names, as they are shown."""

import math


def format_score(mean: float, spread: float | None = None) -> str:
    """`mean ± spread` with three significant digits or more, at any scale of reward."""
    numbers = [mean] if spread is None else [mean, spread]
    size = max(map(abs, numbers))
    if size == 0 or 10 <= size < 1e9:
        form = "z.1f"
    elif 1e-3 <= size < 10:
        form = f"z.{2 - math.floor(math.log10(size))}f"
    else:
        form = ".3g"
    return " ± ".join(format(number, form) for number in numbers)


def printable(text: object) -> str:
    """With escapes, as in `\\x1b`, for all that a terminal would obey and not show."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
