# Does the gate help, or only the extra critics and the choice of λ? Three controls keep UGTC's
# critics and spoil the gate; three more are plain GAE across the range of UGTC's two λs. `paper`
# has the paper's slow average of the disagreement, and `split` gives each slow critic its own data.
methods: [ppo, ugtc-ppo]
envs: [HopperBulletEnv-v0]
seeds: 5
steps: 300k  # by 1M, all are near the same ceiling
settings: {evaluation_interval: 0, lambda_slow: 0.99}  # the paper's, for the gate to have a choice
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
