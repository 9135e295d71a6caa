"""UGTC and the sampled critic inside RLlib's own PPO: an RLModule, a connector and a Learner."""

from rllib_ugtc.rllib.stock.config import attach, with_critics
from rllib_ugtc.rllib.stock.connector import AdvantageConnector, estimate_on_env_runner
from rllib_ugtc.rllib.stock.learner import CriticLearner
from rllib_ugtc.rllib.stock.module import CriticRLModule

__all__ = [
    "AdvantageConnector",
    "CriticLearner",
    "CriticRLModule",
    "attach",
    "estimate_on_env_runner",
    "with_critics",
]
