"""A user's torch module as the encoder."""

import copy
import sys

import numpy as np
import onnxruntime
import pytest
import test_off_policy_oracle as off_policy
import test_updates as on_policy
import torch
from gymnasium import spaces
from helpers import running, same, sets, small_config, trained, ugtc, weights
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor
from torch import nn
from torch.testing import assert_close
from toy_encoders import Everything, Extractor, Idioms, PlainPython, Witness
from toy_envs import AnySpaces

from rllib_ugtc import UGTC, InputError, load_agent
from rllib_ugtc.agent.export import export
from rllib_ugtc.core.networks.encoder import Encoder
from rllib_ugtc.core.networks.flat import flatten
from rllib_ugtc.core.networks.mlp import StackedMLP
from rllib_ugtc.settings.method import METHODS

REPLAY = {
    "num_steps_sampled_before_learning_starts": 16,
    "updates_per_step": 0.125,
    "minibatch_size": 16,
}


def settings_for(method, encoder=Everything, **more):
    replay = REPLAY if "off_policy" in METHODS[method].traits else {}
    return replay | {"encoder": encoder} | more


def test_our_mlp_through_the_adapter_gives_the_written_out_gradients():
    generator = torch.Generator().manual_seed(0)
    ours = StackedMLP(1, (5, 7, 6, 3), "tanh", 1.0, generator).requires_grad_(False)

    class BatchFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = copy.deepcopy(ours).requires_grad_()

        def forward(self, batch):
            return self.network.predict(batch.T)[0].T

    adapted = Encoder(BatchFirst(), lambda batch: batch, 5, 3, rebuild=None)
    flats = [flatten(network.parameters()) for network in (ours, adapted)]
    for _ in range(2):  # a second pass overwrites the gradient, and does not add to it
        inputs, at_outputs = (
            torch.randn(5, 9, generator=generator),
            torch.randn(1, 3, 9, generator=generator),
        )
        with torch.inference_mode():
            passes = [network(inputs, train=True) for network in (ours, adapted)]
            for each in passes:
                each.pullback(at_outputs.clone())
        assert_close(passes[0].outputs, passes[1].outputs)
        assert_close(flats[0].gradient, flats[1].gradient)
        assert flats[0].gradient.abs().min() > 0


@pytest.mark.parametrize(
    ("actions", "batch_norm"), [("Discrete", False), ("Box", True), ("gSDE", False)]
)
def test_ppo_equals_stable_baselines3s_with_the_same_extractor(monkeypatch, actions, batch_norm):
    settings = {"num_epochs": 5, "minibatch_size": None}
    settings |= {"encoder": Extractor, "encoder_config": {"batch_norm": batch_norm}}
    options = {"n_epochs": 5, "n_steps": 48, "batch_size": 48}
    assert on_policy.race(monkeypatch, "ppo", actions, settings, options)[0] < 1e-4


def test_that_comparison_notices_an_encoder_that_does_not_learn(monkeypatch):
    monkeypatch.setattr(Encoder, "_backward", lambda *_: None)
    settings = {"num_epochs": 1, "minibatch_size": None, "encoder": Extractor}
    options = {"n_epochs": 1, "n_steps": 48, "batch_size": 48}
    assert on_policy.race(monkeypatch, "ppo", "Box", settings, options)[0] > 1e-3


@pytest.mark.parametrize("method", ["sac", "td3", "ddpg"])
def test_off_policy_updates_equal_stable_baselines3s_with_the_same_extractor(monkeypatch, method):
    gap, move = off_policy.race(monkeypatch, method, 7, encoder=Extractor)
    assert gap < 5e-5 and move > 2e-3


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_its_encoders_and_resumes_exactly(method, tmp_path):
    state = torch.get_rng_state()
    with trained(0, method, "Pendulum-v1", **settings_for(method)) as algorithm:
        start = weights(algorithm)
        for iteration in range(6):
            algorithm.train()
            if iteration == 2:
                algorithm.save_to_path(tmp_path)
        end = weights(algorithm)
    own = [name for name in start if "encoder." in name]
    still = {name for name in own if np.array_equal(start[name], end[name])}
    assert still == {name for name in own if ".frozen." in name or ".unused." in name}
    assert any(name.startswith("q_encoder.") for name in own) == bool(algorithm.settings.q)
    with running(UGTC.from_checkpoint(tmp_path, encoder=Everything)) as resumed:
        for _ in range(3):
            resumed.train()
        assert same(weights(resumed), end)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("method", ["ugtc-lt-ppo", "ugtc-lt-sac"])
def test_its_python_runs_at_every_call_and_it_is_in_training_mode_only_for_gradients(method):
    with trained(6, method, "Pendulum-v1", **settings_for(method, PlainPython)) as algorithm:
        algorithm.evaluate()
        model = algorithm.get_module().model
        modes = model.encoder.module.modes
        assert set(modes) == {(False, False), (True, True)} and len(modes) > 6 * 8 + 200
        observations = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
        inputs = model.inputs(observations)
        features = model.encoder.module(inputs.T.clone()).detach()
        outputs = model.actor.predict(features.T)[0]
        for _ in range(6):
            assert_close(model.acting()(observations), model.distribution.mode(outputs).T)
            model.acting()(-observations)


@pytest.mark.parametrize("method", ["lt-ppo", "lt-td3"])
def test_common_idioms_train_every_parameter(method):
    given = settings_for(method, Idioms, encoder_config={"backbone": nn.Linear(3, 8)})
    given |= {"minibatch_size": 31}  # on-policy, that leaves a minibatch of one step
    with trained(0, method, "Pendulum-v1", **given) as algorithm:
        start, model = weights(algorithm), algorithm.get_module().model
        for _ in range(9):
            algorithm.train()
        end, trainer = weights(algorithm), algorithm.learner_group._learner.trainer
    assert not [
        name for name, _ in model.named_parameters() if np.array_equal(start[name], end[name])
    ]
    if model.spec.q:  # the target lags, though a lambda leads to its layers
        inputs = torch.ones(3, 2)
        assert not torch.equal(
            trainer.target_encoder.predict(inputs), model.encoder.predict(inputs)
        )


@pytest.mark.parametrize(
    ("fault", "cause"), [("len", "fixes the batch"), ("branch", "cannot follow")]
)
def test_what_onnx_cannot_hold_is_refused(fault, cause, tmp_path):
    with trained(
        0, "ppo", encoder="toy_encoders:Wrong", encoder_config={"fault": fault}
    ) as algorithm:
        agent = algorithm.agent()
    with pytest.raises(InputError, match=cause):
        export(agent, tmp_path / "a.onnx")


def test_indices_are_never_standardised_into_an_embedding():
    env_config = {"observations": spaces.Box(0, 9, (2,), np.int64), "actions": spaces.Discrete(2)}
    given = {
        "env_config": env_config,
        "encoder": "toy_encoders:Wrong",
        "encoder_config": {"fault": "embeds"},
    }
    with pytest.raises(InputError, match="normalize_observations=false"):
        small_config("ppo", AnySpaces, **given).build_algo()
    with trained(2, "ppo", AnySpaces, normalize_observations=False, **given) as algorithm:
        assert algorithm.progress.iteration == 2


def test_dropout_alone_does_not_end_ppos_updates():
    with trained(
        4, "ppo", "Pendulum-v1", encoder=Everything, lr=1e-12, target_kl=1e-6
    ) as algorithm:
        assert algorithm.train()["learners"]["default_policy"]["step_scale"] == 1


SPACES = {
    "matrix": spaces.Box(-1, 1, (2, 3), np.float64),
    "choice": spaces.Discrete(3),
    "choices": spaces.MultiDiscrete([2, 3]),
    "flags": spaces.MultiBinary(4),
    "picture": spaces.Box(0, 255, (5, 4, 3), np.uint8),
}


@pytest.mark.parametrize("kind", [spaces.Dict, lambda parts: spaces.Tuple(parts.values())])
def test_it_gets_what_a_stable_baselines3_extractor_gets(kind):
    space = kind(SPACES)
    space.seed(0)
    env_config = {"observations": space, "actions": spaces.Discrete(2)}
    given = {"encoder": Witness, "env_config": env_config, "normalize_observations": False}
    with trained(1, "ppo", AnySpaces, **given) as algorithm:
        agent = algorithm.agent()
    agent.act(observation := space.sample())
    witness = agent.model.encoder.module
    named = (
        observation
        if isinstance(observation, dict)
        else {str(i): x for i, x in enumerate(observation)}
    )
    assert witness.seen.keys() == named.keys() == witness.space.keys()
    for key, part in named.items():
        batch = torch.as_tensor(part)[None]
        batch = batch.permute(0, 3, 1, 2) if batch.ndim == 4 else batch
        assert_close(witness.seen[key], preprocess_obs(batch, witness.space[key]).float())


def test_stable_baselines3s_own_extractor_for_dictionaries_fits():
    space = spaces.Dict({name: part for name, part in SPACES.items() if name != "picture"})
    env_config = {"observations": space, "actions": spaces.Discrete(2)}
    with trained(
        2, "ppo", AnySpaces, encoder=CombinedExtractor, env_config=env_config
    ) as algorithm:
        assert algorithm.get_module().model.actor.sizes[0] == 6 + 3 + 5 + 4


@pytest.mark.parametrize("method", ["ugtc-lt-ppo", "lt-td3"])
def test_a_saved_agent_acts_gives_intervals_and_exports(method, tmp_path):
    with trained(12, method, "Pendulum-v1", **settings_for(method)) as algorithm:
        algorithm.save_to_path(tmp_path)
        live = algorithm.agent()
    with pytest.raises(InputError, match=r"toy_encoders:Everything.*encoder=Class"):
        load_agent(tmp_path)
    with pytest.raises(InputError, match="do not fit"):
        load_agent(tmp_path, encoder=Everything, encoder_config={"width": 4})
    agent = load_agent(tmp_path, encoder=Everything)
    observations = np.random.default_rng(0).uniform(-1, 1, (5, 3)).astype(np.float32)
    assert np.array_equal(agent.act(observations), live.act(observations))
    value, low, high = agent.value_interval(observations)
    assert (low < value).all() and (value < high).all()
    if agent.settings.parts.ugtc:
        return

    # The newest sample is the live critic, behind the encoder as it was then.
    pool, points = agent.beliefs.pool, agent.model.points(torch.from_numpy(observations))
    before = pool.values(points)
    agent.model.q_encoder.module.tokens.weight.data.add_(1)
    assert torch.equal(before, pool.values(points)) and before.std(0).min() > 0

    export(live, tmp_path / "a.onnx", critics=True)
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    for batch in (observations, observations[:1]):
        actions, values = session.run(None, {"observation": batch})
        np.testing.assert_allclose(actions, live.act(batch), atol=1e-5)
        np.testing.assert_allclose(values.mean(1), live.value(batch), rtol=1e-4, atol=1e-4)


def test_the_commands_take_a_named_encoder(tmp_path):
    run, given = tmp_path / "run", sets(encoder="toy_encoders:Everything", evaluation_duration=1)
    assert ugtc("train", "ppo", "CartPole-v1", "--steps", 64, "--out", run, *given).status == 0
    for command in (
        ["evaluate", run],
        ["resume", run, "--steps", 96],
        ["export", run, tmp_path / "a.onnx"],
    ):
        outcome = ugtc(*command)
        assert outcome.status == 0, outcome.err


def test_loading_imports_nothing_that_the_checkpoint_names(tmp_path, monkeypatch):
    with trained(1, "ppo", encoder="toy_encoders:Extractor") as algorithm:
        algorithm.save_to_path(tmp_path)
    monkeypatch.delitem(sys.modules, "toy_encoders")
    assert load_agent(tmp_path, encoder=Extractor).act([0, 0, 0, 0]) in (0, 1)
    assert "toy_encoders" not in sys.modules


@pytest.mark.parametrize(
    ("encoder", "config", "cause"),
    [
        ("toy_encoders:Missing", {}, "cannot import encoder=toy_encoders:Missing"),
        ("no_such_module:Net", {}, "no_such_module"),
        ("toy_envs:AnySpaces", {}, "no subclass of torch.nn.Module"),
        ("toy_encoders:Extractor", {"width": 3}, "width"),
        ("toy_encoders:Wrong", {"fault": "squeezed"}, "returns float32 [3] for float32 [3, 4]"),
        ("toy_encoders:Wrong", {"fault": "pooled"}, "returns float32 [1, 4]"),
        ("toy_encoders:Wrong", {"fault": "constructor"}, "fails to be built: AttributeError"),
        ("toy_encoders:Wrong", {"fault": "double"}, "its weight is torch.float64"),
        ("toy_encoders:Wrong", {"fault": "cached"}, "shared with another copy"),
        ("toy_encoders:Wrong", {"fault": "pair"}, "returns a tuple"),
        ("toy_encoders:Wrong", {"fault": "raises"}, "fails on a batch of float32 [3, 4]"),
    ],
)
def test_a_wrong_encoder_is_named(encoder, config, cause, tmp_path):
    given = sets(encoder=encoder, encoder_config=config)
    outcome = ugtc("train", "ppo", "CartPole-v1", "--out", tmp_path / "run", *given)
    assert outcome.status == 2 and cause in outcome.err and not (tmp_path / "run").exists()


def test_remote_runners_and_learners_take_it_and_resume_exactly(tmp_path):
    remote = {"num_env_runners": 1, "num_learners": 2, "num_cpus_per_learner": 0.5}
    with running(
        small_config("lt-ppo", "Pendulum-v1", encoder=Everything, **remote).build_algo()
    ) as algorithm:
        algorithm.train()
        algorithm.save_to_path(tmp_path)
        saved = weights(algorithm)
        algorithm.train()
        expected = weights(algorithm)
        algorithm.restore_from_path(tmp_path)
        algorithm.train()
        assert same(weights(algorithm), expected) and not same(saved, expected)
