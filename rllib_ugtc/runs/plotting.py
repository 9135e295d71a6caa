"""Figures in one style, with no display and nothing written to the home folder."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rllib_ugtc.runs.overrides import environment

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@contextmanager
def figure(width: float, height: float) -> Iterator[Figure]:
    """A figure of that many inches. Draw and save it inside the block."""
    if "matplotlib" not in sys.modules and "MPLCONFIGDIR" not in os.environ:
        # Its first import writes a font cache and a settings folder under the home folder.
        logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)
        with (
            tempfile.TemporaryDirectory() as scratch,
            environment(MPLCONFIGDIR=scratch),
        ):
            import matplotlib.figure
    import matplotlib.figure

    style = {
        "axes.grid": True,
        "axes.spines.right": False,
        "axes.spines.top": False,
        "grid.alpha": 0.25,
        "legend.frameon": False,
        "savefig.dpi": 120,
        "text.parse_math": False,  # a `$` in a user's name stays a `$`
    }
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        yield matplotlib.figure.Figure((width, height), layout="constrained")
