"""The results of `train()` and `evaluate()`, under RLlib's usual keys."""

from typing import Any

from ray.rllib.core import DEFAULT_MODULE_ID

from rllib_ugtc.core.algorithms.diagnostics import Diagnostics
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
