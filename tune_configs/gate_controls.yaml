# Does the gate help, or only the extra critics and the choice of λ? Three controls keep UGTC's
# critics and spoil the gate; three more are plain GAE across the range of UGTC's two λs.
methods: [ppo, ugtc-ppo]
envs: [HopperBulletEnv-v0]
seeds: 5
steps: 1M
variants:
  plain: {}
  constant: {gate: constant, gate_constant: 0.5}
  shuffled: {gate: shuffled}
  inverted: {gate: inverted}
  lambda=0.80: {lambda_: 0.80}
  lambda=0.95: {lambda_: 0.95}
  lambda=0.99: {lambda_: 0.99}
