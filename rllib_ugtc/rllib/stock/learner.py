"""PPO's Learner, which also trains the critics of each `CriticRLModule`."""

import copy
import zlib
from typing import Any

import torch
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.connectors.learner import GeneralAdvantageEstimation
from ray.rllib.core import COMPONENT_OPTIMIZER
from ray.rllib.core.rl_module.apis import SelfSupervisedLossAPI
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME
from ray.rllib.utils.schedules.scheduler import Scheduler

from rllib_ugtc.agent.agent import load_arrays, to_arrays
from rllib_ugtc.core.algorithms.critic_update import CriticUpdate
from rllib_ugtc.core.specs import Rates, UpdateSpec, pick
from rllib_ugtc.errors import InputError
from rllib_ugtc.rllib.stock.connector import AdvantageConnector, Estimated, write_estimate
from rllib_ugtc.rllib.stock.fragments import Fragments, pack, unpack
from rllib_ugtc.rllib.stock.module import CriticRLModule
from rllib_ugtc.settings.kinds import value_at

CRITIC_UPDATES = "critic_updates"  # in the state: each module's optimiser or chain
MINIBATCH_SIZE = 256  # the critics', where PPO takes whole batches


class CriticLearner(PPOTorchLearner):
    """Before PPO's epochs, an optimiser or a chain moves the critics. PPO's loss then has no
    value term. Several learners exchange their fragments, and all make the same critic update.
    """

    def build(self) -> None:
        self.critic_updates: dict[str, CriticUpdate] = {}
        self._figures: dict[str, dict[str, float]] = {}
        # A wrapped module's own value head gets no gradient.
        self.config.torch_ddp_kwargs |= {"find_unused_parameters": True}
        super().build()
        self.advantages = self._replace_gae()
        for module_id in self.module.keys():  # noqa: SIM118 (a MultiRLModule is no dict)
            if self.should_module_be_updated(module_id):
                self._check_has_critics(module_id)

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        super().configure_optimizers_for_module(module_id=module_id, config=config)
        module = self.module[module_id].unwrapped()
        if not isinstance(module, CriticRLModule) or module_id in self.critic_updates:
            return
        module.set_discounts(self.config.gamma, self.config.lambda_)
        module.set_critic_state(self._from_all_learners(module.get_critic_state())[0])
        # Each learner takes a minibatch of PPO's size, as it does for the policy.
        size = (config.minibatch_size or MINIBATCH_SIZE) * (config.num_learners or 1)
        settings = module.settings.model_copy(
            update={"minibatch_size": size, "num_epochs": config.num_epochs}
        )
        seed = zlib.crc32(f"{config.seed} {module_id}".encode())
        spec = pick(UpdateSpec, settings, seed=seed, total_envs=1)
        self.critic_updates[module_id] = CriticUpdate(module.critic_model, spec, module.evidence)

    def remove_module(self, module_id: str, **kwargs: Any) -> Any:
        self.critic_updates.pop(module_id, None)
        return super().remove_module(module_id, **kwargs)

    def before_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        super().before_gradient_based_update(timesteps=timesteps)
        latest, self.advantages.latest = self.advantages.latest, {}
        own = {
            module_id: (part.fragments, pack(part.estimate))
            for module_id, part in latest.items()
            if self.should_module_be_updated(module_id, None)
        }
        shards = self._from_all_learners(own)
        env_steps = timesteps.get(NUM_ENV_STEPS_SAMPLED_LIFETIME, 0)
        self._figures = {
            module_id: self._update_critics(module_id, latest[module_id], shards, env_steps)
            for module_id in own
            if all(module_id in shard for shard in shards)  # or RLlib drops it from this update
        }

    def compute_loss_for_module(self, *, module_id: str, config: Any, **kwargs: Any) -> Any:
        self._check_has_critics(module_id)
        config = copy.copy(config)
        vars(config)["use_critic"] = False
        return super().compute_loss_for_module(module_id=module_id, config=config, **kwargs)

    def after_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        super().after_gradient_based_update(timesteps=timesteps)
        for module_id, figures in self._figures.items():  # last, as PPO logs a value loss of 0
            unclipped = {"vf_loss_unclipped": figures["vf_loss"]}
            self.metrics.log_dict(figures | unclipped, key=module_id, window=1)

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        state = super().get_state(*args, **kwargs)
        if COMPONENT_OPTIMIZER in state:
            state[CRITIC_UPDATES] = {k: to_arrays(v) for k, v in self.critic_updates.items()}
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        for module_id, arrays in state.get(CRITIC_UPDATES, {}).items():
            if module_id in self.critic_updates:
                load_arrays(self.critic_updates[module_id], arrays)

    def _update_critics(
        self, module_id: str, own: Estimated, shards: list[dict[str, Any]], env_steps: int
    ) -> dict[str, float]:
        """Learn from all learners' fragments, and revise this one's advantages."""
        module, update = self.module[module_id].unwrapped(), self.critic_updates[module_id]
        fragments, columns = zip(*(shard[module_id] for shard in shards), strict=True)
        rollout = Fragments.join(fragments).rollout(self.advantages.gamma)
        rollout.estimate = unpack(torch.cat(columns), len(own.estimate.values))

        settings, iteration = module.settings, int(update.iterations)
        lr = Scheduler(self.config.get_config_for_module(module_id).lr, framework="torch")
        critic_lr = value_at(settings.critic_lr, env_steps, settings.steps, iteration)
        rates = Rates(float(lr.update(env_steps)), None, 0.0, critic_lr)
        estimate, diagnostics = update.learn(rollout, rates)
        module.beliefs = None

        rank = torch.distributed.get_rank() if len(shards) > 1 else 0
        start = sum(map(len, columns[:rank]))
        write_estimate(module, own.batch, estimate, slice(start, start + len(columns[rank])))
        return diagnostics.scalars

    def _from_all_learners[Value](self, value: Value) -> list[Value]:
        values = [value] * (self.config.num_learners or 1)
        if len(values) > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def _replace_gae(self) -> AdvantageConnector:
        connectors = self._learner_connector.connectors
        for place, connector in enumerate(connectors):
            if isinstance(connector, GeneralAdvantageEstimation):
                connectors[place] = AdvantageConnector(
                    gamma=connector.gamma, lambda_=connector.lambda_
                )
        if found := [each for each in connectors if isinstance(each, AdvantageConnector)]:
            return found[-1]
        raise InputError(
            "add_default_connectors_to_learner_pipeline=False leaves nothing that computes "
            "advantages; end your learner_connector with AdvantageConnector"
        )

    def _check_has_critics(self, module_id: str) -> None:
        module = self.module[module_id].unwrapped()
        if isinstance(module, torch.nn.Module) and not isinstance(
            module, CriticRLModule | SelfSupervisedLossAPI
        ):
            raise InputError(
                f"the module {module_id!r} is to be trained, but {type(module).__name__} has no "
                "critics of ours; call attach after rl_module(rl_module_spec=...) and "
                "multi_agent(...), or wrap its spec in with_critics"
            )
