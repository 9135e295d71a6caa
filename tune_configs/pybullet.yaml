# Every on-policy method on four PyBullet tasks, each with its preset's settings and budget.
methods: [a2c, lt-a2c, ugtc-a2c, ugtc-lt-a2c, ppo, lt-ppo, ugtc-ppo, ugtc-lt-ppo]
envs: [HalfCheetahBulletEnv-v0, HopperBulletEnv-v0, ReacherBulletEnv-v0, Walker2DBulletEnv-v0]
seeds: 5
