"""onnxruntime, given an exported file, does what the loaded agent does."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from helpers import TESTS, sets, trained, ugtc
from test_spaces import ACTIONS, OBSERVATIONS, samples
from toy_envs import AnySpaces

from rllib_ugtc import errors, load_agent
from rllib_ugtc.agent.export import export

assert_close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def agent_for(observations, actions, method="ugtc-ppo", **settings):
    config = {"observations": observations, "actions": actions}
    with trained(2, method, AnySpaces, env_config=config, lr=0.02, **settings) as algorithm:
        agent = algorithm.agent()
    torch.manual_seed(0)
    agent.model.actor.weights[-1].normal_()  # so that actions vary, and some reach their bounds
    return agent


def run(file, batch):
    """Every output, from inputs that are found in `batch` by their names alone."""
    session, feed = onnxruntime.InferenceSession(file), {}
    for name in (given.name for given in session.get_inputs()):
        part = batch
        for key in name.split(".")[1:]:
            part = part[int(key) if isinstance(part, tuple) else key]
        feed[name] = np.asarray(part, np.float32)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


# Each kind of observation, and each kind of action, is met once.
@pytest.mark.parametrize(("seen", "done"), list(zip(OBSERVATIONS, ACTIONS, strict=True)))
def test_actions_are_the_agents_in_every_space(seen, done, tmp_path):
    agent = agent_for(OBSERVATIONS[seen], ACTIONS[done])
    assert export(agent, tmp_path / "a.onnx")[1] == ["action"]
    for count in (1, 50):
        batch = samples(OBSERVATIONS[seen], count)[1]
        found = run(tmp_path / "a.onnx", batch)["action"]
        assert_close(found, agent.act(batch), strict=True)
    assert len(np.unique(found, axis=0)) > 1


@pytest.mark.parametrize(
    ("method", "settings", "outputs"),
    [
        ("ppo", {"use_sde": True, "fcnet_activation": "elu"}, ["values"]),
        ("ugtc-lt-ppo", {"fcnet_hiddens": [256, 256]}, ["values", "gate"]),
        ("td3", {}, ["q_values"]),
        (
            "ugtc-sac",
            {"num_steps_sampled_before_learning_starts": 16},
            ["q_values", "values", "gate"],
        ),
    ],
)
def test_critics_and_the_gate_are_further_outputs(method, settings, outputs, tmp_path):
    space = spaces.Box(50, 90, (3,))
    agent, batch = (
        agent_for(space, ACTIONS["asymmetric"], method, **settings),
        samples(space, 2000)[1],
    )
    export(agent, tmp_path / "a.onnx", critics=True)
    found = run(tmp_path / "a.onnx", batch)
    assert list(found) == ["action", *outputs]
    assert_close(found["action"], agent.act(batch), atol=1e-3)
    own = found["q_values"] if "q_values" in found else found["values"][:, "ugtc" in method :]
    assert_close(own.mean(1), agent.value(batch), atol=1e-4)
    if "gate" in found:
        sigma = found["values"][:, 1:].std(1, ddof=1) / float(agent.model.returns.scale)
        typical = float(agent.model.critics.typical_disagreement)
        assert_close(found["gate"], 1 / (1 + np.exp(5 * (sigma / typical - 1))), atol=1e-3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "run"
    assert ugtc("train", "ppo", "Pendulum-v1", "--steps", 64, "--out", path, *sets()).status == 0
    return path


def test_the_command_writes_one_file_that_names_no_path(folder, tmp_path):
    outcome = ugtc("export", folder, file := tmp_path / "new" / "policy.onnx", "--best")
    assert (outcome.status, outcome.err) == (0, "") and "observation" in outcome.out
    assert list(file.parent.iterdir()) == [file]
    assert str(TESTS.parent).encode() not in file.read_bytes()
    batch = np.float32([[1, 0, 3]])
    assert_close(run(file, batch)["action"], load_agent(folder, best=True).act(batch))


def test_mistakes_are_named_and_overwrite_nothing(folder, tmp_path, monkeypatch):
    before = (folder / "config.yaml").read_bytes()
    assert "must end in .onnx" in ugtc("export", folder, folder / "config.yaml").err
    assert (folder / "config.yaml").read_bytes() == before
    assert ugtc("export", tmp_path, tmp_path / "a.onnx").status == 2
    monkeypatch.setattr(errors, "find_spec", lambda _: None)
    assert "pip install 'rllib-ugtc[onnx]'" in ugtc("export", folder, tmp_path / "a.onnx").err
    assert not list(tmp_path.iterdir())
