# The UGTC paper's quick start, beside its backbone. Needs the `mujoco` extra.
methods: [ppo, ugtc-ppo]
envs: Hopper-v5
seeds: 3
settings: {evaluation_interval: 0}
