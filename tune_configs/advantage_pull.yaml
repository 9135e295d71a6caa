# How hard, how wide and over what window should off-policy UGTC pull toward stored actions? The
# budget is short, so that the score shows the speed of learning. A weight of 0 is the backbone.
methods: [ugtc-sac, ugtc-td3]
envs: [Pendulum-v1]
seeds: [100, 101, 102, 103, 104, 105, 106, 107]
steps: 4k
variants:
  η=0: {advantage_weight: 0}
  η=0.003: {advantage_weight: 0.003}
  η=0.01: {advantage_weight: 0.01}
  η=0.03: {advantage_weight: 0.03}
  η=0.3: {advantage_weight: 0.3}
  η=0.03 window=4: {advantage_weight: 0.03, advantage_window: 4}
  η=0.03 window=64: {advantage_weight: 0.03, advantage_window: 64}
  η=0.03 width=0.1: {method: ugtc-td3, advantage_weight: 0.03, advantage_width: 0.1}
  η=0.03 width=1: {method: ugtc-td3, advantage_weight: 0.03, advantage_width: 1}
