# SAC and TD3, with and without UGTC, on a PyBullet task.
methods: [sac, ugtc-sac, td3, ugtc-td3]
envs: [HopperBulletEnv-v0]
seeds: 3
settings: {evaluation_interval: 0}
