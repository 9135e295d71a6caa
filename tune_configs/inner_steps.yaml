# What the chain's passes over each rollout buy, and what they cost in time.
methods: lt-ppo
envs: Walker2DBulletEnv-v0
seeds: 3
steps: 1M
settings: {evaluation_interval: 0}
search:
  inner_steps: [1, 5, 10, 20]
