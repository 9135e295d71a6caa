# The controls of gate_controls.yaml on two cheap tasks.
# SlipperyGrid's rewards are noisy.
methods: [ppo, ugtc-ppo]
envs: [Pendulum-v1, SlipperyGrid-v0]
seeds: 20
steps: 50k
settings: {evaluation_duration: 100, evaluation_interval: 0}
variants:
  plain: {}
  paper: {gate_momentum: 0.99}
  split: {split_ensemble: true}
  constant: {gate: constant, gate_constant: 0.5}
  shuffled: {gate: shuffled}
  inverted: {gate: inverted}
  lambda=0.80: {lambda_: 0.80}
  lambda=0.95: {lambda_: 0.95}
  lambda=0.99: {lambda_: 0.99}
