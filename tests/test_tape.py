"""A step replayed from a tape does what the step itself does."""

import math
import pickle
import sys
from functools import cache

import pytest
import torch
from helpers import python, same, trained, weights_after

from rllib_ugtc.core.acceleration import graphs, tape
from rllib_ugtc.core.acceleration.graphs import Graphed
from rllib_ugtc.core.networks.mlp import StackedMLP

WIDE = {"fcnet_hiddens": [200, 128], "minibatch_size": 128, "rollout_fragment_length": 33}
REPLAY = {"num_steps_sampled_before_learning_starts": 100, "updates_per_step": 0.25}


@pytest.mark.parametrize(
    ("method", "env", "settings"),
    [
        ("ugtc-ppo", "CartPole-v1", WIDE),
        ("ppo", "Pendulum-v1", WIDE | {"use_sde": True, "bfloat16": False}),
        ("ppo", "Pendulum-v1", {"optimizer": "sgd", "fcnet_activation": "elu"}),
        ("a2c", "Taxi-v3", {}),
        ("ugtc-lt-ppo", "IndoorEscape-v0", {"importance_weight": "monte_carlo"}),
        ("lt-a2c", "CartPole-v1", {"sampler": "sgld", "preconditioned": False, "critic_lr": 1e-5}),
        ("ugtc-sac", "Pendulum-v1", WIDE | REPLAY),
        ("ugtc-td3", "Pendulum-v1", REPLAY),
        ("lt-sac", "Pendulum-v1", REPLAY | {"optimism": 1, "q_subset": 1}),
    ],
)
def test_training_ends_bit_for_bit_as_it_does_without_tapes(
    monkeypatch, caplog, method, env, settings
):
    tapes = []

    def record(*given):
        tapes.append(tape.Tape(*given))
        return tapes[-1]

    monkeypatch.setattr(graphs, "_tape_class", lambda: record)
    taped = weights_after(6, method, env, **settings)
    count = len(tapes)
    monkeypatch.setattr(graphs, "WARM_UP_CALLS", math.inf)
    assert same(taped, weights_after(6, method, env, **settings))
    assert len(tapes) == count >= 3 and "eagerly" not in caplog.text


@pytest.mark.parametrize("inference", [False, True])
def test_a_replay_reads_its_inputs_and_the_state_anew_and_skips_the_python(inference):
    state, runs = torch.zeros(3), []

    def step(x):
        runs.append(x)
        early = (2 * x).T.contiguous()  # outlives the temporaries that follow
        for _ in range(3):
            x = torch.zeros_like(x).add_(x.double().float() + 1)
        return early.T + x + state.add_(1), x[0]

    graphed = Graphed(step)
    with torch.inference_mode(inference):
        for call in range(1, 8):
            x = torch.arange(6.0).view(2, 3) * call
            total, row = graphed(x)
            assert torch.equal(total, 3 * x + 3 + call) and torch.equal(row, x[0] + 3)
    assert len(runs) == graphs.WARM_UP_CALLS + 2  # to record it, and to check it


UNFIT = {
    "branch": lambda x: x if x.sum() > 5 else -x,
    "tolist": lambda x: x * x.tolist()[0],
    "numpy": lambda x: x * torch.from_numpy(x.numpy() + 1),
    "fresh constant": lambda x: torch.tensor(0.0).add_(x.sum()),
    "mask": lambda x: x[x > 3].sum() / len(x[x > 3].add(1)) if len(x[x > 3]) else x.sum(),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", UNFIT)
def test_a_step_that_a_tape_would_get_wrong_runs_eagerly_and_once_a_call(name, inference, caplog):
    def totals(wrap):
        state = torch.zeros(2)
        step = wrap(lambda x: state.add_(UNFIT[name](x)).clone())
        with torch.inference_mode(inference):
            return [step(torch.tensor([call, call + 1.0])).tolist() for call in range(8)]

    assert totals(Graphed) == totals(lambda step: step)
    assert caplog.text.count("runs eagerly") == 1


def broken_kernels(monkeypatch):
    monkeypatch.setattr(tape, "_bind", lambda op, args, *_: lambda: None)


@pytest.mark.parametrize(
    "damage",
    [
        lambda patch: patch.setitem(sys.modules, tape.__name__, None),
        lambda patch: patch.delattr(tape.OpOverload, "decompose"),
        lambda patch: patch.setattr(tape, "_writing_twin", None),
        broken_kernels,
    ],
    ids=["import", "recording", "binding", "replay"],
)
def test_training_ends_the_same_on_a_torch_that_breaks_the_tape(damage, monkeypatch, caplog):
    expected = weights_after(6, "ugtc-lt-ppo", "Pendulum-v1")
    assert "eagerly" not in caplog.text
    monkeypatch.setattr(graphs, "_tape_class", cache(graphs._tape_class.__wrapped__))
    damage(monkeypatch)
    assert same(expected, weights_after(6, "ugtc-lt-ppo", "Pendulum-v1"))
    assert "eagerly" in caplog.text


def test_a_huge_input_is_not_kept():
    graphed, huge = Graphed(torch.sum), torch.ones(graphs.MAX_INPUT + 1)
    assert [float(graphed(huge)) for _ in range(5)] == [len(huge)] * 5
    assert not graphed.recordings


def test_recording_does_not_import_the_compiler():
    python(
        "import sys, torch; from rllib_ugtc.core.acceleration.tape import Tape;"
        "Tape(torch.exp, [torch.ones(2)]); assert 'torch._dynamo' not in sys.modules"
    )


def test_a_copy_records_anew():
    graphed = Graphed(torch.exp)
    first = [graphed(torch.zeros(2)) for _ in range(5)][-1]
    assert pickle.loads(pickle.dumps(graphed))(torch.ones(2)).gt(2).all() and first.eq(1).all()


def test_rounds_of_unequal_length_share_the_chains_tape(monkeypatch):
    settings = {"num_steps_sampled_before_learning_starts": 0, "rollout_fragment_length": 5}
    with trained(3, "lt-td3", "Pendulum-v1", **settings) as algorithm:  # 16 updates, then 4
        monkeypatch.setattr(graphs, "_tape_class", None)
        assert algorithm.train()["training_iteration"] == 4


def test_torchs_export_sees_the_tanh_that_numpy_computes():
    class Outputs(StackedMLP):
        def forward(self, inputs):
            return super().forward(inputs).outputs

    network = Outputs(1, (3, 8, 1), "tanh", 1.0).requires_grad_(False)
    inputs = torch.linspace(-3, 3, 6).view(3, 2)
    exported = torch.export.export(network, (-inputs,)).module()
    torch.testing.assert_close(exported(inputs), network(inputs))
