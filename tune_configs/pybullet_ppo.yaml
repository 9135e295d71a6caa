# Does PPO with its presets reach Stable-Baselines3's published scores, and how soon? On the other
# two tasks it does so within the budget of pybullet.yaml.
methods: ppo
envs: [HalfCheetahBulletEnv-v0, Walker2DBulletEnv-v0]
seeds: 3
settings: {evaluation_interval: 0}
