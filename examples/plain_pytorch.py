"""`UGTCModule` in place of the critic and GAE, in a plain PyTorch PPO loop on CartPole."""

import argparse

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from rllib_ugtc import UGTCModule

ENVS, LENGTH, EPOCHS, MINIBATCH, CLIP = 8, 64, 8, 256, 0.2


@torch.no_grad()
def collect(envs: gym.vector.VectorEnv, actor: nn.Module, obs: Tensor) -> tuple[Tensor, ...]:
    """The observations to go on from, and then the rollout's columns, each [LENGTH, ENVS, ...]."""
    rows = []
    for _ in range(LENGTH):
        policy = Categorical(logits=actor(obs))
        actions = policy.sample()
        next_obs, rewards, terminated, truncated, _ = envs.step(actions.numpy())
        dones = terminated | truncated
        outcome = map(torch.tensor, (next_obs, rewards, dones, truncated & ~terminated))
        rows.append((obs, actions, policy.log_prob(actions), *outcome))
        obs = torch.tensor(
            envs.reset(options={"reset_mask": dones})[0] if dones.any() else next_obs
        )
    return obs, *map(torch.stack, zip(*rows, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60_000, help="default: %(default)s")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)  # more only slow networks this small
    # Without autoreset, `next_obs` at an episode's end is that episode's own last observation.
    manual = {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}
    wrappers = [gym.wrappers.RecordEpisodeStatistics]
    envs = gym.make_vec("CartPole-v1", ENVS, "sync", vector_kwargs=manual, wrappers=wrappers)
    actor = nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)
    )
    ugtc = UGTCModule(obs_dim=4, gate_momentum=0)
    optimizer = torch.optim.Adam([*actor.parameters(), *ugtc.parameters()], lr=1e-3)

    latest = torch.tensor(envs.reset(seed=0)[0])
    for _ in range(0, arguments.steps, ENVS * LENGTH):
        latest, obs, actions, log_probs, next_obs, rewards, dones, truncated = collect(
            envs, actor, latest
        )
        advantages = ugtc.compute_advantages(
            obs=obs,
            next_obs=next_obs,
            rewards=rewards,
            dones=dones,
            truncated=truncated,
            gamma=0.98,
        )
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        obs, actions, log_probs, advantages = (
            column.flatten(0, 1) for column in (obs, actions, log_probs, advantages)
        )
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(obs)).split(MINIBATCH):
                policy = Categorical(logits=actor(obs[rows]))
                ratio = (policy.log_prob(actions[rows]) - log_probs[rows]).exp()
                clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
                gain = torch.minimum(ratio * advantages[rows], clipped * advantages[rows])
                optimizer.zero_grad()
                (0.5 * ugtc.critic_loss(rows) - gain.mean()).backward()
                optimizer.step()

    returns = [episodes[-1] for episodes in envs.get_attr("return_queue") if episodes]
    print(f"Final return {np.mean(returns):.1f}")
    envs.close()


if __name__ == "__main__":
    main()
