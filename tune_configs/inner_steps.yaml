# How the chain's passes over each rollout bear on return and calibration. a2c has no such
# setting, so it runs once for each seed, as the baseline.
methods: [a2c, lt-a2c]
envs: [IndoorEscape-v0]
seeds: 10
calibrate: true
search:
  inner_steps: [1, 2, 5, 10, 20]
