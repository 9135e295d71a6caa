"""Memory after a run of some length, against that after ten times as long."""

import gc
import json
import sys

import psutil
import pytest
from helpers import SMALL, python, running
from toy_envs import AnySpaces, unit_box

from rllib_ugtc import UGTCConfig
from rllib_ugtc.rllib import episodes

USUAL = 30  # iterations
# What the rest may add. The interpreter's caches take some hundreds of blocks as they fill.
BLOCKS, BYTES = 1000, 2 << 20


class Endless(AnySpaces):
    def __init__(self):
        super().__init__(unit_box(256), unit_box(1))

    def step(self, action):
        return self.np_random.random(256, "float32"), 1.0, False, False, {}


def hook(*, metrics_logger, **_):
    metrics_logger.log_value("calls", 1, window=10)


def hoard(*, samples, kept=[], **_):  # noqa: B006
    kept += samples


ENDLESS = {"env": Endless, "evaluation_max_episode_steps": 8}
CASES = {
    "episodes that end": {"method": "ugtc-lt-a2c", "env": "CartPole-v1", "inner_steps": 1},
    "episodes that never end": ENDLESS | {"method": "a2c"},
    "a replay": ENDLESS | {"method": "td3", "replay_capacity": 256, "updates_per_step": 1 / 32},
    "callbacks": ENDLESS
    | {"method": "a2c", "callbacks_on_episode_end": hook, "callbacks_on_sample_end": hook},
    "a leak": ENDLESS | {"method": "a2c", "callbacks_on_sample_end": hoard},
}


def measure(root):
    """In a process of its own, where no earlier test has left memory free for a leak to fill."""
    episodes.MAX_KEPT_STEPS, growth = 64, {}
    for name, case in CASES.items():
        settings = SMALL | {"run_dir": f"{root}/{name}", "evaluation_interval": 10}
        settings |= {"evaluation_duration": 1, "minibatch_size": 32}
        if name == "a replay":
            settings["num_steps_sampled_before_learning_starts"] = 0
        config, sizes = UGTCConfig(preset=False).update_from_dict(settings | case), []
        with running(config.build_algo()) as algorithm:
            for iterations in (USUAL, 9 * USUAL):
                for number in range(iterations):
                    algorithm.train()
                    if number % 10 == 0:
                        algorithm.recorder.save(algorithm.progress)
                gc.collect()
                sizes.append((sys.getallocatedblocks(), psutil.Process().memory_info().rss))
        growth[name] = [late - early for early, late in zip(*sizes, strict=True)]
    print(json.dumps(growth))


@pytest.fixture(scope="module")
def growth(tmp_path_factory):
    code = "import sys, test_memory; test_memory.measure(sys.argv[1])"
    return json.loads(python(code, tmp_path_factory.mktemp("memory")).stdout)


@pytest.mark.parametrize("name", [name for name in CASES if name != "a leak"])
def test_memory_is_flat(growth, name):
    blocks, resident = growth[name]
    assert blocks < BLOCKS
    assert resident < BYTES


def test_both_measures_notice_a_leak(growth):
    blocks, resident = growth["a leak"]
    assert blocks > 2 * BLOCKS
    assert resident > 2 * BYTES
