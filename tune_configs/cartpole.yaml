# Every PPO variant should reach 500 on every seed.
methods: [ppo, ugtc-ppo, lt-ppo, ugtc-lt-ppo]
envs: CartPole-v1
seeds: 5
