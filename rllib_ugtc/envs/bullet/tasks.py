"""Batched PyBullet tasks: the physics of `pybullet_envs_gymnasium` without its Python overhead."""

from gymnasium.vector import VectorEnv

from rllib_ugtc.envs.quiet import quiet

# Each with the fewest envs that are worth a process of their own.
BULLET_TASKS = {
    "HalfCheetahBulletEnv-v0": 4,
    "HopperBulletEnv-v0": 4,
    "ReacherBulletEnv-v0": 32,
    "Walker2DBulletEnv-v0": 4,
}


def make_bullet(env_id: str, num_envs: int) -> VectorEnv:
    """`num_envs` copies of one of `BULLET_TASKS`, with its time limit and no autoreset.

    Each copy follows `gymnasium.make(env_id)` from that env's second reset on. Its first episode is
    left out because it is unlike the rest: the floor is not yet counted among the robot's parts.
    A seeded reset also drops cached contact points, through which the reference's previous episode
    now and then alters the next.
    """
    if env_id not in BULLET_TASKS:
        choices = ", ".join(sorted(BULLET_TASKS))
        raise ValueError(f"env_id={env_id!r} has no batched version; choose one of {choices}")
    if num_envs < 1:
        raise ValueError(f"num_envs={num_envs} leaves nothing to step; ask for at least 1")
    with quiet():
        from rllib_ugtc.envs.bullet.locomotion import CheetahBatch, WalkerBatch
        from rllib_ugtc.envs.bullet.reacher import ReacherBatch

        if env_id == "ReacherBulletEnv-v0":
            return ReacherBatch(env_id, num_envs)
        if env_id == "HalfCheetahBulletEnv-v0":
            return CheetahBatch(env_id, num_envs)
        return WalkerBatch(env_id, num_envs)
