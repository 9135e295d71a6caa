"""Checkpoints: whole or absent, versioned, free of pickle, and open to RLlib's own doors."""

import pickle
import shutil
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import running, same, trained, weights
from ray.rllib.algorithms.algorithm import Algorithm
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from toy_envs import Constant

from rllib_ugtc import UGTC, InputError, load_agent
from rllib_ugtc.runs import checkpoint, stored_array

assert_close = partial(np.testing.assert_allclose, atol=1e-5)

STATES = np.random.default_rng(0).normal(size=(20, 3))
PENDULUM = {"env": "Pendulum-v1", "lr": 0.01, "evaluation_interval": None}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run folder, and the policy's actions after each of its five iterations."""
    run, actions = tmp_path_factory.mktemp("checkpoints") / "run", []
    with trained(0, **PENDULUM, run_dir=run, checkpoint_seconds=1e-9) as algorithm:
        for _ in range(5):
            algorithm.train()
            actions.append(algorithm.get_module().agent.act(STATES))
    return run, actions


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "run")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def rewrite_header(file, **changes):
    with safe_open(file, "numpy") as opened:
        header = opened.metadata()
    save_file(load_file(file), file, header | changes)


def test_only_the_newest_are_kept_and_each_holds_its_own_policy(original):
    run, actions = original
    files = sorted((run / "checkpoints").iterdir())
    assert len(files) == 3
    for file, expected in zip(files, actions[2:], strict=True):
        assert_close(load_agent(file).act(STATES), expected)
    assert_close(load_agent(str(run)).act(STATES), actions[-1])


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-100],
    "zeroed": lambda data: bytes(len(data)),
    "a setting changed": lambda data: data.replace(b"tanh", b"relu"),
    "numbers changed": lambda data: data[: len(data) // 4].ljust(len(data), b"\0"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_gives_way_to_the_one_before(original, run, damage, caplog):
    newest = checkpoint.series(run)[0]
    newest.write_bytes(DAMAGE[damage](newest.read_bytes()))
    assert_close(load_agent(run).act(STATES), original[1][-2])
    assert newest.name in caplog.text
    with pytest.raises(InputError, match="damaged"):
        load_agent(newest)


def test_a_later_format_is_refused_and_not_passed_over(run):
    later = checkpoint.FORMAT_VERSION + 1
    rewrite_header(checkpoint.series(run)[0], format_version=str(later))
    with pytest.raises(InputError, match=f"format version {later}.*upgrade"):
        load_agent(run)


def test_what_is_missing_is_named(run, tmp_path):
    with pytest.raises(InputError, match="nowhere does not exist"):
        load_agent(tmp_path / "nowhere")
    with pytest.raises(InputError, match="holds no checkpoint"):
        load_agent(tmp_path)
    with pytest.raises(InputError, match="holds no best checkpoint"):
        load_agent(run, best=True)
    with pytest.raises(InputError, match="is no checkpoint"):
        load_agent(run / "config.yaml")


def test_the_checkpoints_folder_of_a_run_loads_too(original):
    run, actions = original
    assert_close(load_agent(run / "checkpoints").act(STATES), actions[-1])


def test_a_failed_write_leaves_the_earlier_checkpoint_whole(tmp_path, monkeypatch):
    def fill_the_disk(arrays, file, header):
        Path(file).write_bytes(b"half of it")
        during.update(contents(tmp_path))
        raise OSError("No space left on device")

    with trained(1, **PENDULUM) as algorithm:
        algorithm.save_to_path(tmp_path)
        before, during = contents(tmp_path), {}
        algorithm.train()
        monkeypatch.setattr(checkpoint, "save_file", fill_the_disk)
        with pytest.raises(OSError, match="No space"):
            algorithm.save_to_path(tmp_path)
    assert during.items() > before.items()
    assert contents(tmp_path) == before


def test_loading_needs_only_the_safetensors_file_and_runs_no_pickle(tmp_path, monkeypatch):
    with trained(1, **PENDULUM) as algorithm:
        algorithm.save_to_path(tmp_path)
        expected = weights(algorithm)
    for file in contents(tmp_path):
        if file.suffix != ".safetensors":
            file.write_text("no pickle")
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    assert same(load_agent(tmp_path).model.state_dict(), expected)
    with running(UGTC.from_checkpoint(tmp_path)) as restored:
        assert same(weights(restored), expected)


@pytest.mark.parametrize("door", [UGTC, Algorithm])
@pytest.mark.parametrize("as_uri", [False, True])
def test_from_checkpoint_brings_back_all_state(door, as_uri, tmp_path):
    with trained(2, **PENDULUM) as algorithm:
        path = algorithm.save_to_path(tmp_path.as_uri() if as_uri else tmp_path)
        expected = algorithm.get_state()
    with running(door.from_checkpoint(path)) as restored:
        found = restored.get_state()
        assert found["settings"] == expected["settings"]
        assert found["progress"] == expected["progress"]
        assert all(same(found["arrays"][g], arrays) for g, arrays in expected["arrays"].items())
        result = restored.train()
    assert (result["training_iteration"], result["timesteps_total"]) == (3, 96)


def test_an_env_class_comes_back_with_its_checkpoint(tmp_path):
    with trained(1, env=Constant, env_config={"length": 2}) as algorithm:
        algorithm.save_to_path(tmp_path)
    with running(UGTC.from_checkpoint(tmp_path)) as restored:
        assert restored.evaluate()["env_runners"]["episode_return_mean"] == 2


def test_trainables_save_and_restore_work(tmp_path):
    with trained(1, **PENDULUM) as algorithm:
        saved, expected = algorithm.save(str(tmp_path)), weights(algorithm)
        algorithm.train()
        algorithm.restore(saved)
        assert same(weights(algorithm), expected)
        assert algorithm.train()["training_iteration"] == 2


def test_an_older_checkpoint_reaches_the_runner_and_repeats_its_future(tmp_path):
    with trained(1, **PENDULUM) as algorithm:
        algorithm.save_to_path(tmp_path)
        old, futures = weights(algorithm), []
        for _ in range(2):
            algorithm.train()
            algorithm.restore_from_path(tmp_path)
            assert same(algorithm.env_runner.module.get_state(), old)
            algorithm.train()
            futures.append(weights(algorithm))
    assert same(*futures)


@pytest.mark.parametrize("lr", [0, 0.01])
def test_a_restored_optimiser_obeys_the_new_settings(original, lr):
    with trained(0, **PENDULUM | {"lr": lr}) as algorithm:
        algorithm.restore_from_path(original[0])
        before = weights(algorithm)["actor.weights.0"]
        algorithm.train()
        assert np.array_equal(weights(algorithm)["actor.weights.0"], before) == (lr == 0)


@pytest.mark.parametrize(
    "other",
    [
        {"method": "ppo"},
        {"fcnet_hiddens": [8]},
        {"env": "CartPole-v1"},
        {"fcnet_activation": "relu"},
    ],
    ids=str,
)
def test_a_checkpoint_of_another_network_is_refused(original, other):
    with trained(0, **PENDULUM | other) as algorithm:
        before = weights(algorithm)
        with pytest.raises(InputError, match="does not fit"):
            algorithm.restore_from_path(original[0])
        assert same(weights(algorithm), before)


def test_weights_pass_between_algorithms():
    with trained(2, **PENDULUM) as source, trained(0, **PENDULUM) as target:
        target.set_weights(source.get_weights())
        assert same(weights(target), weights(source))
        assert target.evaluate() == source.evaluate()


def test_a_replay_is_restored_in_pieces_and_never_held_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_array, "PIECE_BYTES", 1 << 16)
    with trained(1, "sac", "Pendulum-v1", minibatch_size=8) as algorithm:
        saved = algorithm.snapshot()
        width = saved.arrays["replay"]["rows"].shape[1:]
        rows = np.random.default_rng(0).random((50_000, *width), np.float32)
        saved.arrays["replay"] |= {"rows": rows, "written": np.array(len(rows))}
        checkpoint.save(saved, file := tmp_path / "file")
        algorithm.restore_from_path(file)
        assert np.array_equal(algorithm.snapshot().arrays["replay"]["rows"], rows)
    tracemalloc.start()
    try:
        stored = checkpoint.load(file, groups=["replay"], stream_replay=True).arrays["replay"]
        assert tracemalloc.get_traced_memory()[1] < rows.nbytes / 4
    finally:
        tracemalloc.stop()
    file.unlink()
    assert np.array_equal(pickle.loads(pickle.dumps(stored["rows"])), rows)


class Widening(torch.nn.Linear):
    def __init__(self, observation_space, width=4, gain=1, token=None):
        super().__init__(observation_space.shape[0], width)


def test_an_encoder_is_imported_or_given_again_and_must_be_built_alike(tmp_path):
    class Moved(Widening):
        pass

    given = {"encoder": Widening, "encoder_config": {"gain": 2, "token": "first"}}
    with trained(1, **PENDULUM | given) as algorithm:
        algorithm.save_to_path(tmp_path)
        expected = weights(algorithm)
    for more in ({}, {"encoder": Moved}):
        again = UGTC.from_checkpoint(tmp_path, encoder_config={"token": "second"}, **more)
        with running(again):
            assert same(weights(again), expected)
    with pytest.raises(InputError, match="does not fit: encoder_config"):
        UGTC.from_checkpoint(tmp_path, encoder_config={"token": "second", "gain": 3})
