# Tunes the backbone and UGTC with equal effort. Optuna proposes 27 settings for each, and ASHA
# takes the best third of them from a ninth of the budget to a third, and then again to the end.
methods: [ppo, ugtc-ppo]
envs: [HopperBulletEnv-v0]
seeds: 3
steps: 1M
search:
  lr: {loguniform: [3e-5, 1e-3]}
  num_epochs: {randint: [3, 16]}
  minibatch_size: {choice: [128, 256, 512]}
  lambda_: {uniform: [0.8, 0.99]}
  gate_sharpness: {loguniform: [1, 20]}
num_samples: 27
search_alg: optuna
scheduler: asha
