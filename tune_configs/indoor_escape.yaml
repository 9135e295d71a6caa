# Sampled critics against their backbones where the true values are known, so that each lt- run's
# intervals are checked as well. The budget is the preset's.
methods: [a2c, lt-a2c, ugtc-a2c, ugtc-lt-a2c, ppo, lt-ppo, ugtc-ppo, ugtc-lt-ppo]
envs: [IndoorEscape-v0]
seeds: 10
calibrate: true
