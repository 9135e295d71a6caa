"""A step replayed from a tape does what the step itself does."""

import math
import pickle

import pytest
import torch
from helpers import python, same, trained, weights_after

from rllib_ugtc.core import graphs
from rllib_ugtc.core.graphs import Graphed
from rllib_ugtc.core.networks import StackedMLP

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
def test_training_ends_bit_for_bit_as_it_does_without_tapes(monkeypatch, method, env, settings):
    tapes, tape = [], graphs.Tape
    monkeypatch.setattr(graphs, "Tape", lambda *given: tapes.append(tape(*given)) or tapes[-1])
    taped = weights_after(6, method, env, **settings)
    count = len(tapes)
    monkeypatch.setattr(graphs, "WARM_UP_CALLS", math.inf)
    assert same(taped, weights_after(6, method, env, **settings))
    assert len(tapes) == count >= 3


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
    assert len(runs) == graphs.WARM_UP_CALLS + 1


def test_a_step_that_branches_on_a_value_is_refused(monkeypatch):
    monkeypatch.setattr(graphs, "WARM_UP_CALLS", 0)
    with pytest.raises(RuntimeError, match="must not read a tensor's value"):
        Graphed(lambda x: x if x.sum() > 0 else -x)(torch.ones(2))


def test_a_huge_input_is_not_kept():
    graphed, huge = Graphed(torch.sum), torch.ones(graphs.MAX_INPUT + 1)
    assert [float(graphed(huge)) for _ in range(5)] == [len(huge)] * 5
    assert not graphed.recordings


def test_recording_does_not_import_the_compiler():
    python(
        "import sys, torch; from rllib_ugtc.core.tape import Tape;"
        "Tape(torch.exp, [torch.ones(2)]); assert 'torch._dynamo' not in sys.modules"
    )


def test_a_copy_records_anew():
    graphed = Graphed(torch.exp)
    first = [graphed(torch.zeros(2)) for _ in range(4)][-1]
    assert pickle.loads(pickle.dumps(graphed))(torch.ones(2)).gt(2).all() and first.eq(1).all()


def test_rounds_of_unequal_length_share_the_chains_tape(monkeypatch):
    settings = {"num_steps_sampled_before_learning_starts": 0, "rollout_fragment_length": 5}
    with trained(3, "lt-td3", "Pendulum-v1", **settings) as algorithm:  # 16 updates, then 4
        monkeypatch.setattr(graphs, "Tape", None)
        assert algorithm.train()["training_iteration"] == 4


@pytest.mark.filterwarnings("ignore")
def test_torchs_tracer_sees_the_tanh_that_numpy_computes():
    network = StackedMLP(1, (3, 8, 1), "tanh", 1.0).requires_grad_(False)
    inputs = torch.linspace(-3, 3, 6).view(3, 2)
    torch.testing.assert_close(torch.jit.trace(network, -inputs)(inputs), network(inputs))
