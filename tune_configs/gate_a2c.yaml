# Does the paper's gate saturate under A2C too?
methods: [a2c, ugtc-a2c]
envs: [CartPole-v1, SlipperyGrid-v0]
seeds: 5
settings: {evaluation_duration: 100, evaluation_interval: 0}
variants:
  plain: {}
  paper: {gate_momentum: 0.99}
