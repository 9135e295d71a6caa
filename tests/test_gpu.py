"""A GPU learns what the CPU does. Needs only torch: `pytest --noconftest tests/test_gpu.py`."""

import warnings
from functools import partial

import pytest
import torch

from benchmarks.synthetic import RATES, Exercise
from rllib_ugtc.core.advantages.plugin import UGTCModule
from rllib_ugtc.core.data.rollout import map_columns
from rllib_ugtc.core.sgmcmc.chain import Chain

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SMALL = {"length": 20, "total_envs": 4, "minibatch_size": 32, "num_epochs": 3, "inner_steps": 2}
CASES = [
    ("ppo", {}),
    ("ppo", {"use_sde": True, "optimizer": "rmsprop", "fcnet_activation": "elu"}),
    ("ugtc-ppo", {"action_choices": (3, 2), "action_size": 2}),
    ("lt-ppo", {"importance_weight": "kernel", "sampler": "sgld"}),
    ("ugtc-lt-ppo", {}),
    ("ugtc-lt-ppo", {"importance_weight": "monte_carlo"}),
    ("sac", {"length": 5}),
    ("ugtc-td3", {"length": 5}),
    ("ugtc-lt-sac", {"length": 5, "q_subset": 1, "backup_sharpness": 1.0}),
]


@pytest.fixture
def same_noise(monkeypatch):
    """Chains draw their noise on their own device; have them all draw it on the CPU."""
    monkeypatch.setattr(Chain, "noise_source", lambda _, generator: generator)


def learn(method, device, changes):
    """The weights' movement over enough updates that every step is replayed from its graph."""
    exercise = Exercise(method, device, **SMALL | changes)
    start = exercise.trainer.flat.values.to("cpu", copy=True)
    for iteration in range(5):
        diagnostics = exercise.trainer.update(exercise.rollout(iteration), RATES, iteration)
    return exercise.trainer.flat.values.cpu() - start, diagnostics.scalars


def distance(moved, reference):
    return float((moved - reference).norm() / reference.norm())


@pytest.mark.parametrize(("method", "changes"), CASES)
def test_the_exercises_move_the_weights_and_repeat_on_the_cpu(method, changes):
    (first, _), (second, _) = (learn(method, "cpu", changes) for _ in range(2))
    assert first.norm() > 0
    assert torch.equal(first, second)


def test_a_rollout_arrives_whole_from_its_one_transfer():
    rollout = Exercise("ugtc-ppo", "cpu").rollout(0)
    moved = rollout.to(torch.device("cuda" if torch.cuda.is_available() else "cpu:0"))
    assert moved is not rollout and len(rollout.final_observations)
    same = partial(torch.testing.assert_close, rtol=0, atol=0, check_device=False)
    map_columns(lambda _, *pair: same(*pair), moved, rollout)


@needs_gpu
@pytest.mark.parametrize(("method", "changes"), CASES)
def test_updates_and_chains_match_the_cpus_given_the_same_noise(same_noise, method, changes):
    (cpu, cpu_figures), (gpu, gpu_figures) = (learn(method, d, changes) for d in ("cpu", "cuda"))
    print(f"{method}: {distance(gpu, cpu):.1e}")
    assert distance(gpu, cpu) < 1e-3
    assert gpu_figures == pytest.approx(cpu_figures, rel=0.01, abs=1e-4)


@needs_gpu
def test_a_chain_with_other_noise_does_not_match():
    cpu, gpu, again = (learn("ugtc-lt-ppo", d, {})[0] for d in ("cpu", "cuda", "cuda"))
    assert distance(gpu, cpu) > 0.05
    assert torch.equal(gpu, again)


@needs_gpu
@pytest.mark.parametrize("method", ["ppo", "ugtc-lt-ppo", "sac", "ugtc-td3", "ugtc-lt-sac"])
def test_more_gradient_steps_bring_no_more_waiting_for_the_device(method):
    def waits(repeats):
        work = {"num_epochs": repeats, "inner_steps": repeats, "updates_per_step": repeats}
        exercise = Exercise(method, "cuda", **SMALL | work)
        for iteration in range(6):
            rollout = exercise.rollout(iteration)
            with warnings.catch_warnings(record=True, action="always") as caught:
                torch.cuda.set_sync_debug_mode("warn")
                exercise.trainer.update(rollout, RATES, iteration)
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(warning.message) for warning in caught)

    few, many = waits(1), waits(4)
    print(f"{method}: {few} waits")
    assert 0 < few == many


@needs_gpu
def test_the_plug_in_matches_the_cpus():
    torch.manual_seed(0)
    plugin, observations = UGTCModule(5), torch.randn(65, 3, 5)
    rollout = observations[:-1], observations[1:], torch.randn(64, 3), torch.rand(64, 3) < 0.1
    expected = plugin.eval().compute_advantages(*rollout)
    torch.testing.assert_close(
        plugin.cuda().compute_advantages(*rollout).cpu(), expected, atol=1e-4, rtol=1e-4
    )
    assert plugin.update(epochs=1) > plugin.update(epochs=20)
