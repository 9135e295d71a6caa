"""The results of `train()` and `evaluate()`, under RLlib's usual keys."""

import inspect
from typing import Any

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.tune.experiment import Trial
from ray.tune.result import AUTO_RESULT_KEYS
from ray.tune.utils import flatten_dict

from rllib_ugtc.core.algorithms.diagnostics import Diagnostics
from rllib_ugtc.errors import unknown
from rllib_ugtc.runs.logs import COLUMNS
from rllib_ugtc.runs.progress import Progress, episode_figures
from rllib_ugtc.sampling.evaluation import Score
from rllib_ugtc.settings.schema import Settings


def evaluation(score: Score) -> dict[str, Any]:
    figures = episode_figures(score.returns.tolist(), score.lengths.tolist())
    extra = {"episode_return_std": float(score.returns.std()), "num_episodes": len(score.returns)}
    return {"env_runners": score.custom | figures | extra}


def training(
    settings: Settings,
    progress: Progress,
    diagnostics: Diagnostics,
    score: Score | None,
    *,
    timers: dict[str, float],
    episodes: int,
    restarts: int,
    done: bool,
) -> dict[str, Any]:
    return {
        "env_runners": {
            **episode_figures(progress.returns, progress.lengths),
            "num_episodes": episodes,
            "num_episodes_lifetime": progress.episodes,
            "num_env_steps_sampled": settings.rollout_steps,
            "num_env_steps_sampled_lifetime": progress.env_steps,
        },
        "learners": {
            DEFAULT_MODULE_ID: diagnostics.scalars,
            "__all_modules__": {"num_env_steps_trained_lifetime": progress.env_steps},
        },
        **({"evaluation": evaluation(score)} if score else {}),
        "timers": timers,
        "fault_tolerance": {"num_remote_worker_restarts": restarts},
        "num_env_steps_sampled_lifetime": progress.env_steps,
        "timesteps_total": progress.env_steps,  # puts Tune's own TensorBoard events on env steps
        "train_seconds": progress.train_seconds,
        "done": done,
    }


def check_stop_criteria() -> None:
    """Refuse a Tuner's `stop` key that no result has: Tune would warn, then run for ever.

    Tune shows a trainable none of its run config, so this looks for the trial among the callers.
    """
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trial):
        frame = frame.f_back
    if frame is None:
        return
    diagnostics = Diagnostics(dict.fromkeys(COLUMNS, 0.0), None)
    score = Score(np.zeros(1), np.zeros(1))
    example = training(
        Settings(), Progress(), diagnostics, score, timers={}, episodes=0, restarts=0, done=False
    )
    known = [*flatten_dict(example), *AUTO_RESULT_KEYS]
    for key in frame.f_locals["self"].stopping_criterion:
        if key not in known and not key.startswith("timers/"):
            raise unknown("stop key", key, known)
