"""Envs, in batches. A batch is a Gymnasium `VectorEnv` that never resets by itself.

Whoever steps it sees each episode's true last observation, then calls
`reset(options={"reset_mask": ended})`. Gymnasium's default autoreset would put a false transition
after every episode.
"""
