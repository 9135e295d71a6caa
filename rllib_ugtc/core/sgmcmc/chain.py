"""Latent Trajectory: each critic of a stack is moved by its own Markov chain."""

import torch
from torch import Tensor, nn

from rllib_ugtc.core.acceleration.data_parallel import DataParallel
from rllib_ugtc.core.acceleration.graphs import Graphed
from rllib_ugtc.core.acceleration.kernels import Rounding
from rllib_ugtc.core.networks.flat import Flat
from rllib_ugtc.core.networks.mlp import StackedMLP
from rllib_ugtc.core.sgmcmc import importance
from rllib_ugtc.core.sgmcmc.samplers import Sampler
from rllib_ugtc.core.specs import ChainSpec

AUXILIARY_CRITICS = 4
KERNEL_POINTS = 256


class Chain(nn.Module):
    """`flat` is the slice that holds `network`. Returns are in the network's own units."""

    variance: Tensor  # sigma^2 of each critic: a running mean of its squared residuals
    auxiliary: Tensor  # the latest samples, for the Monte Carlo importance weight
    known_inputs: Tensor  # a subsample of the previous batch, for the kernel density
    known_returns: Tensor

    def __init__(
        self, network: StackedMLP, flat: Flat, spec: ChainSpec, parallel: DataParallel
    ) -> None:
        super().__init__()
        vars(self)["network"] = network  # not a submodule: its weights are saved apart
        self.network: StackedMLP
        self.flat, self.spec, self.parallel = flat, spec, parallel
        new, members = flat.values.new_zeros, network.members
        # [parameters]: the critic that each belongs to.
        self.owner = torch.cat(
            [torch.arange(members).repeat_interleave(p[0].numel()) for p in network.parameters()]
        ).to(flat.values.device)
        self.sampler = Sampler(flat, spec)
        self.register_buffer("variance", new(members))
        if spec.importance_weight == "monte_carlo":
            self.register_buffer("auxiliary", flat.values.repeat(AUXILIARY_CRITICS, 1))
        if spec.importance_weight == "kernel":
            self.register_buffer("known_inputs", new(KERNEL_POINTS, network.sizes[0]))
            self.register_buffer("known_returns", new(members, KERNEL_POINTS))
        self._rows = new(0)
        self._take_step = Graphed(self._step)

    def advance(
        self,
        inputs: Tensor,
        returns: Tensor,
        errors: Tensor,
        lr: float,
        generator: torch.Generator,
        emphasis: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Take `inner_steps` passes over inputs [n, features] and returns [critics, n].

        `errors` are the residuals: the returns less the critics' predictions. `emphasis` [n] are
        sample weights. Gives the chain's diagnostics.
        """
        spec, count, device = self.spec, len(inputs), inputs.device
        ordinal = self.sampler.batches + 1  # of this batch, from 1
        if spec.noise_scale is None:
            share = ordinal.reciprocal().clamp_min_(0.05)
            self.variance.lerp_(errors.square().mean(1).clamp_min_(1e-8), share)
        else:
            self.variance.fill_(spec.noise_scale**2)
        weight = self._weight(inputs, returns, generator)
        emphasis = inputs.new_ones(count) if emphasis is None else emphasis
        rows = torch.cat([inputs, returns.T, emphasis[:, None]], 1)
        if len(self._rows) < count:
            self._rows, self._take_step = rows, Graphed(self._step, enabled=self.parallel.size == 1)
        self._rows[:count] = rows  # kept in place, as `Graphed` needs

        size = min(spec.minibatch_size or count, count)
        orders = [torch.randperm(count, generator=generator) for _ in range(spec.inner_steps)]
        passes = [order.split(size) for order in torch.stack(orders).to(device, non_blocking=True)]
        self.sampler.begin(
            lr,
            self.variance[self.owner],
            weight[self.owner],
            size=size,
            count=len(passes) * len(passes[0]),
            seen=ordinal * count,
        )
        noise = self.noise_source(generator)
        for minibatches in passes:
            for minibatch in minibatches:
                draw = torch.randn(len(self.owner), generator=noise, device=noise.device)
                self._take_step(minibatch, draw.to(device))
            if spec.importance_weight == "monte_carlo":
                self.auxiliary.copy_(torch.cat([self.auxiliary[1:], self.flat.values[None]]))
        self.sampler.end()
        return {
            "chain_step_size": self.sampler.step_size[:: len(self.owner) // 1000 + 1].median(),
            "chain_weight": weight,
            "chain_batch_noise": self.sampler.batch_noise_share(),
        }

    def noise_source(self, generator: torch.Generator) -> torch.Generator:
        """A generator on the chain's device, seeded from the iteration's own."""
        seed = int(torch.randint(1 << 62, (), generator=generator))
        return torch.Generator(self.owner.device).manual_seed(seed)

    def _step(self, minibatch: Tensor, noise: Tensor) -> None:
        columns, features = (
            self._rows.index_select(0, self.parallel.share(minibatch)).T,
            self.network.sizes[0],
        )
        inputs, returns, weights = columns[:features], columns[features:-1], columns[-1]
        rounding = Rounding.GRADIENTS.allowed(self.spec.bfloat16)
        self.network.regress(inputs, returns, weights / len(minibatch), rounding)
        self.parallel.sum_(self.flat.gradient)
        self.sampler.step(noise)

    def _weight(self, inputs: Tensor, returns: Tensor, generator: torch.Generator) -> Tensor:
        def fit() -> Tensor:
            return importance.log_likelihood(
                returns - self.network.predict(inputs.T)[:, 0], self.variance
            )

        if self.spec.importance_weight == "monte_carlo":
            # The last auxiliary critic is the current one, so the loop also puts it back.
            self.auxiliary[-1] = self.flat.values
            fits = []
            for sample in self.auxiliary:
                self.flat.values.copy_(sample)
                fits.append(fit())
            evidence = importance.monte_carlo_evidence(torch.stack(fits), len(inputs))
            return importance.importance_weight(fits[-1], evidence)
        weight = torch.ones_like(self.variance)
        if self.spec.importance_weight == "kernel":
            chosen = torch.randint(len(inputs), (KERNEL_POINTS,), generator=generator)
            inputs, returns = inputs[chosen], returns[:, chosen]
            if self.sampler.batches:
                known = self.known_inputs, self.known_returns
                evidence = importance.kernel_evidence(inputs, returns, *known)
                weight = importance.importance_weight(fit(), evidence)
            self.known_inputs.copy_(inputs)
            self.known_returns.copy_(returns)
        return weight
