"""Any batch-first torch module as a network, with autograd behind its pullback.

Such a module always runs eagerly. A tape or a CUDA graph would skip its Python.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from rllib_ugtc.core.acceleration.kernels import Rounding
from rllib_ugtc.core.networks.protocol import Network, Pass


class Encoder(Network):
    """Turns the first `inputs` rows into `size` features. Further rows, such as actions, follow
    them unchanged. The module is in training mode for gradient steps, and for nothing else."""

    members = 1

    def __init__(
        self,
        module: nn.Module,
        unflatten: Callable[[Tensor], Any],
        inputs: int,
        size: int,
        rebuild: Callable[[], Encoder],
    ) -> None:
        """`unflatten` makes the module's argument of [batch, inputs], and `rebuild` a twin."""
        super().__init__()
        self.rebuild = rebuild
        module.eval()  # an overridden `train` may return nothing
        self.module, self.unflatten, self.inputs, self.size = module, unflatten, inputs, size
        self.trained = [parameter for parameter in module.parameters() if parameter.requires_grad]

    def forward(
        self, inputs: Tensor, rounding: Rounding = Rounding.NONE, *, train: bool = False
    ) -> Pass:
        self._set_mode(train)
        # BatchNorm has no statistics of a single step.
        parts = self.module.modules() if train and inputs.shape[1] == 1 else ()
        paused = [part.eval() for part in parts if isinstance(part, _BatchNorm) and part.training]
        features = self._call(inputs, train)
        for part in paused:
            part.train()

        def pullback(at_outputs: Tensor, inputs_from: int | None = None) -> Tensor | None:
            if train:
                self._backward(features, at_outputs[0, : self.size].T)
            if inputs_from is None:
                return None
            assert inputs_from >= self.inputs, "nothing is trained through an encoder's inputs"
            return at_outputs[0, inputs_from - self.inputs + self.size :]

        outputs = self._joined(features, inputs)[None]
        return Pass(outputs, outputs, pullback)

    def twin(self) -> Encoder:
        """Built anew, as a deep copy's lambdas and hooks would still reach this module."""
        twin = self.rebuild().to(next(iter(self.state_dict().values()), torch.empty(0)).device)
        twin.load_state_dict(self.state_dict())
        return twin

    def changing(self) -> dict[str, Tensor]:
        """All that training can change, by name."""
        own = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        return own | dict(self.module.named_buffers())

    def predict_with(self, tensors: dict[str, Tensor], inputs: Tensor) -> Tensor:
        """Features [size, batch], with other values for what is `changing`."""
        self._set_mode(False)
        live = self.changing()
        own = {name: live[name].detach().clone() for name in tensors}
        try:
            for name, value in tensors.items():
                live[name].data.copy_(value)
            return self._joined(self._call(inputs), inputs).clone()
        finally:
            for name, value in own.items():
                live[name].data.copy_(value)

    def _set_mode(self, training: bool) -> None:
        if self.module.training != training:
            self.module.train(training)

    def _call(self, inputs: Tensor, train: bool = False) -> Tensor:
        # Outside inference mode and on a copy, as the module may keep, or write to, what it gets.
        exporting = torch.compiler.is_exporting()
        places = [] if exporting else [p.data for p in self.trained]
        with (
            nullcontext() if exporting else torch.inference_mode(False),
            torch.set_grad_enabled(train),
        ):
            batch = inputs[: self.inputs].T.clone(memory_format=torch.contiguous_format)
            features = self.module(self.unflatten(batch))
            # `weight.data = ...`, or cuDNN's RNNs, would take it out of the flat buffer.
            for parameter, place in zip(self.trained, places, strict=False):
                if parameter.data_ptr() != place.data_ptr():
                    parameter.data = place.copy_(parameter.data)
            return features

    def _joined(self, features: Tensor, inputs: Tensor) -> Tensor:
        rows = features.detach().T
        return torch.cat([rows, inputs[self.inputs :]]) if len(inputs) > self.inputs else rows

    def _backward(self, features: Tensor, at_features: Tensor) -> None:
        gradients = [p.grad for p in self.trained if p.grad is not None]
        if gradients:
            torch._foreach_zero_(gradients)
        if gradients and features.requires_grad:
            with torch.inference_mode(
                False
            ):  # gradients add up in place, and so in the flat buffer
                features.backward(at_features.clone(), inputs=self.trained)


class Encoded(Network):
    """A network that reads an encoder's features."""

    def __init__(self, encoder: Encoder, head: Network) -> None:
        super().__init__()
        self.encoder, self.head, self.members = encoder, head, head.members

    def forward(
        self, inputs: Tensor, rounding: Rounding = Rounding.NONE, *, train: bool = False
    ) -> Pass:
        first = self.encoder.forward(inputs, train=train)
        second = self.head.forward(first.outputs[0], rounding, train=train)

        def pullback(at_outputs: Tensor, inputs_from: int | None = None) -> Tensor | None:
            at_features = second.pullback(at_outputs, 0)
            assert at_features is not None
            return first.pullback(at_features[None], inputs_from)

        return second._replace(pullback=pullback)


def behind(encoder: Encoder | None, head: Network) -> Network:
    return Encoded(encoder, head) if encoder else head


def encode(encoder: Encoder | None, inputs: Tensor) -> Tensor:
    return encoder.predict(inputs)[0] if encoder else inputs


def trained_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """All but those that an encoder's author froze."""
    encoders = [module for module in model.modules() if isinstance(module, Encoder)]
    frozen = {p for encoder in encoders for p in encoder.parameters() if not p.requires_grad}
    return (parameter for parameter in model.parameters() if parameter not in frozen)
