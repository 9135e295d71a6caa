"""An agent as an ONNX file: the env's observations in, its actions out."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from rllib_ugtc.agent.agent import Agent
from rllib_ugtc.core.advantages.critics import GatedCritics
from rllib_ugtc.core.models.q_model import QModel
from rllib_ugtc.core.networks.encoder import behind
from rllib_ugtc.envs.spaces import Leaf
from rllib_ugtc.errors import InputError, needs_extra
from rllib_ugtc.runs.files import replacing
from rllib_ugtc.settings.kinds import class_name

OPSET = 18
FAR = 10_000  # deviations from 0, where float32's steps are a thousandth of one


class _Program(nn.Module):
    """The agent's own model, between tensor forms of its two codecs."""

    def __init__(self, agent: Agent, critics: bool) -> None:
        super().__init__()
        self.model, self.critics = agent.model, critics
        self.leaves, self.codec = agent.observation_codec.leaves, agent.action_codec

    def forward(self, *parts: Tensor) -> dict[str, Tensor]:
        model = self.model
        encoded = map(_encode, self.leaves, parts, strict=True)
        observations = torch.cat(list(map(model.observations.raw, encoded)), 1)
        actions = model.act(observations)
        outputs = {"action": self._decode(actions)}
        if self.critics and isinstance(model, QModel):
            pairs = model.critic_inputs(model.points(observations, actions))
            q_values = behind(model.q_encoder, model.q).forward(pairs).outputs[:, 0]
            outputs["q_values"] = model.returns.restore(q_values).T
        if self.critics and model.critics:
            critics = behind(model.value_encoder, model.critics.network)
            values = critics.forward(model.inputs(observations)).outputs[:, 0]
            outputs["values"] = model.returns.restore(values).T
            if isinstance(model.critics, GatedCritics):
                outputs["gate"] = model.critics.gate(values)[0]
        return outputs

    def _decode(self, actions: Tensor) -> Tensor:
        codec = self.codec
        if codec.choices:
            actions = actions + torch.tensor(codec.start)
        else:
            radius, middle, low, high = map(
                torch.tensor, (codec.radius, codec.middle, codec.low, codec.high)
            )
            actions = (actions * radius + middle).clamp(low, high)
        return actions.to(getattr(torch, codec.dtype.name)).reshape(-1, *codec.shape)


def _encode(leaf: Leaf, part: Tensor) -> Tensor:
    flat = part.reshape(part.shape[0], -1)
    if leaf.counts is None:
        return flat
    column = np.repeat(np.arange(len(leaf.counts)), leaf.counts)  # that each one-hot feature reads
    wanted = np.arange(leaf.size) + (leaf.start - leaf.offsets)[column]
    return (flat[:, torch.tensor(column)] == torch.tensor(wanted, dtype=flat.dtype)).float()


def _input_types(agent: Agent) -> list[torch.dtype]:
    """float32, but for an array with a feature that this would blur."""
    normalizer = agent.model.observations
    far = (normalizer.shift.abs() > FAR * normalizer.scale) & (not normalizer.clips)
    sizes = [leaf.size for leaf in agent.observation_codec.leaves]
    return [torch.float64 if own.any() else torch.float32 for own in far.split(sizes)]


def _input_names(leaves: list[Leaf]) -> list[str]:
    """Keys joined by dots. Where that gives two arrays one name, keys with a dot are quoted."""

    def names(spelled: Callable[[str], str]) -> list[str]:
        return [".".join(["observation", *(spelled(str(k)) for k in leaf.path)]) for leaf in leaves]

    plain = names(str)
    return plain if len(set(plain)) == len(plain) else names(lambda k: repr(k) if "." in k else k)


def _unexportable(agent: Agent, cause: str) -> InputError:
    name = class_name(agent.settings.encoder)
    return InputError(f"torch.export cannot follow the forward of encoder={name}: {cause}")


def export(agent: Agent, path: Path, *, critics: bool = False) -> tuple[list[str], list[str]]:
    """Write the file, and give the names of its inputs and its outputs."""
    needs_extra("onnx", "onnxscript")
    program, leaves = _Program(agent, critics).eval(), agent.observation_codec.leaves
    kinds = zip(leaves, _input_types(agent), strict=True)
    examples = tuple(torch.zeros(2, *leaf.shape, dtype=dtype) for leaf, dtype in kinds)
    inputs = _input_names(leaves)
    outputs = list(program(*examples))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it reports that torchvision is absent
    try:
        with warnings.catch_warnings(action="ignore"):
            exported = torch.onnx.export(
                program,
                examples,
                input_names=inputs,
                output_names=outputs,
                dynamic_shapes=(({0: torch.export.Dim("batch")},) * len(leaves),),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        if agent.model.encoder is None:
            raise
        raise _unexportable(agent, str(error.__cause__ or error).partition("\n")[0]) from error
    assert exported is not None
    if any(
        value.shape and isinstance(value.shape[0], int) for value in exported.model.graph.inputs
    ):
        raise _unexportable(agent, "it fixes the batch's size; write x.shape[0] in place of len(x)")
    for node in exported.model.graph:  # each would name this machine's paths, in a stack trace
        node.metadata_props.clear()
    with replacing(path) as draft:
        draft.write_bytes(exported.model_proto.SerializeToString())
    return inputs, outputs
