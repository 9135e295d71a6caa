"""Are a run's value intervals honest, and how narrow are they?"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from rllib_ugtc.agent.calibration.pictures import draw_calibration, draw_maps
from rllib_ugtc.agent.calibration.scores import score
from rllib_ugtc.agent.calibration.truth import true_values
from rllib_ugtc.agent.saved import SavedRun
from rllib_ugtc.runs import checkpoint
from rllib_ugtc.runs.files import write_text
from rllib_ugtc.runs.folder import CALIBRATION, CALIBRATION_PICTURE, MAPS


def calibrate(
    run: str | os.PathLike[str], changes: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Assess a run's latest agent, and leave the figures and pictures in its folder."""
    saved = SavedRun(run, changes)
    agent, source, folder = saved.agent(), saved.env(), Path(run).expanduser()
    home = checkpoint.run_folder_of(folder)
    if home and (folder.is_dir() or [folder.name] == [f.name for f in checkpoint.series(home)[:1]]):
        folder = home  # of the run's latest policy, so reports should find them
    elif not folder.is_dir():
        folder = folder.parent
    beliefs, settings = agent.beliefs, agent.settings
    truth = true_values(agent, source)
    means, deviations = beliefs(torch.from_numpy(truth.points))
    result = score(means.numpy(), deviations.numpy(), truth)
    title = f"{settings.method} on {settings.env}"
    pictures = [draw_calibration(result, title, folder / CALIBRATION_PICTURE)]
    if truth.mdp and truth.mdp.side:
        pictures.append(draw_maps(agent, truth.mdp, title, folder / MAPS))
    write_text(folder / CALIBRATION, json.dumps(result, indent=2) + "\n")
    return result | {"pictures": [str(picture) for picture in pictures]}
