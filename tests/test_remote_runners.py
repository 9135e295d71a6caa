"""Sampling in other processes: what is computed there, and with which weights."""

import os
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import ray
import torch
from helpers import trained, weights, weights_after
from toy_envs import Elsewhere

from rllib_ugtc.core.algorithms.policy_gradient import PolicyGradient
from rllib_ugtc.core.models.actor_critic import Model
from rllib_ugtc.rllib import instance


@pytest.fixture(scope="module", autouse=True)
def private_instance():
    instance.start_private(num_cpus=2)
    yield
    ray.shutdown()


@pytest.fixture(scope="module")
def lessons(private_instance, tmp_path_factory):
    """What the learner met in four iterations. Before the last, the first's state came back."""

    class KnownOnlyHere(Elsewhere):
        pass

    met, calls, estimate, update = [], [], Model.estimate, PolicyGradient.update

    def counted(model, *arguments):
        calls.append(model)
        return estimate(model, *arguments)

    def watched(trainer, rollout, *arguments):
        model = trainer.model
        own, log_probs = estimate(model, rollout), model.log_probs(rollout)
        result = update(trainer, rollout, *arguments)
        moments = model.observations.shift.item(), model.observations.scale.item()
        met.append(
            SimpleNamespace(
                rollout=rollout, own=own, log_probs=log_probs, moments=moments, calls=len(calls)
            )
        )
        return result

    gym.register("KnownOnlyHere-v0", KnownOnlyHere, kwargs={"forbidden": os.getpid()})
    with (
        pytest.MonkeyPatch.context() as patch,
        trained(0, env="KnownOnlyHere-v0", num_env_runners=2, lr=0.02) as algorithm,
    ):
        patch.setattr(Model, "estimate", counted)
        patch.setattr(PolicyGradient, "update", watched)
        algorithm.train()
        first = algorithm.save_to_path(tmp_path_factory.mktemp("first"))
        algorithm.train()
        algorithm.train()
        algorithm.restore_from_path(first)
        algorithm.train()
    del gym.registry["KnownOnlyHere-v0"]
    return met


def test_an_env_registered_only_here_runs_on_the_workers_with_seeds_of_their_own(lessons):
    starts = lessons[0].rollout.observations[0].flatten().tolist()
    assert len(set(starts)) == 2 * 4


def test_advantages_are_computed_in_the_runners_processes(lessons):
    # The learner redoes only the first rollout's, which were made before returns had a scale.
    assert [result.calls for result in lessons] == [1, 1, 1, 1]
    for result in lessons[1:]:
        torch.testing.assert_close(
            vars(result.rollout.estimate), vars(result.own), atol=1e-3, rtol=0
        )


def test_runners_act_with_the_learners_weights_even_after_an_older_checkpoint(lessons):
    for result in lessons:
        torch.testing.assert_close(result.rollout.log_probs, result.log_probs)


def test_one_normaliser_counts_each_runners_observations_once(lessons):
    seen = torch.cat([result.rollout.observations[:-1] for result in lessons[:3]]).numpy()
    assert lessons[2].moments == pytest.approx((seen.mean(), seen.std()), abs=1e-6)


def test_one_remote_runner_learns_what_one_process_does():
    expected = weights_after(3, lr=0.01)
    with trained(3, lr=0.01, num_env_runners=1) as algorithm:
        for name, array in weights(algorithm).items():
            np.testing.assert_allclose(array, expected[name], atol=1e-5, err_msg=name)
    assert ray.is_initialized()  # an instance that was there before is not the run's to stop
