# The on-policy methods on four PyBullet tasks, with their presets and one budget.
methods: [ppo, ugtc-ppo, lt-ppo, ugtc-lt-ppo, a2c, lt-a2c]
envs: [HalfCheetahBulletEnv-v0, HopperBulletEnv-v0, ReacherBulletEnv-v0, Walker2DBulletEnv-v0]
seeds: 5
steps: 1M
settings: {evaluation_interval: 0}
