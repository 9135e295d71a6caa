# Does PPO with its presets reach Stable-Baselines3's published scores, and how soon?
methods: ppo
envs: [HalfCheetahBulletEnv-v0, HopperBulletEnv-v0, ReacherBulletEnv-v0, Walker2DBulletEnv-v0]
seeds: 5
settings: {evaluation_interval: 0}
