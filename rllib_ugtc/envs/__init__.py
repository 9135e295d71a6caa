"""Envs, in batches. A batch is a Gymnasium `VectorEnv` that never resets by itself.

Whoever steps it sees each episode's true last observation, then calls
`reset(options={"reset_mask": ended})`. Gymnasium's default autoreset would put a false transition
after every episode.
"""

import gymnasium as gym

_NOISY = {"side": 6, "slip": 0.2, "reward_std": 1.0, "one_hot": True}
_SPARSE = {"side": 8, "slip": 0.1, "step_reward": 0.0, "goal_reward": 1.0, "reward_std": 0.0}

for _name, _kind, _arguments in (
    ("IndoorEscape-v0", "grid", {}),
    ("SlipperyGrid-v0", "grid", _NOISY),
    ("SparseGrid-v0", "grid", _SPARSE),
    ("RandomMDP-v0", "random", {}),
):
    gym.register(
        _name,
        entry_point=f"{__name__}.tabular.env:{_kind}_env",
        vector_entry_point=f"{__name__}.tabular.env:{_kind}_batch",
        max_episode_steps=200,
        kwargs=_arguments,
    )
