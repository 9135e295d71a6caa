# Checks an installation or a cluster: eight short trials, under a minute on two cores.
methods: [ppo, ugtc-ppo]
envs: [CartPole-v1, Pendulum-v1]
seeds: 2
steps: 20k
