"""The private names of Ray and torch that the package leans on. These fail first on an upgrade."""

import ast
import inspect
import pkgutil
import re
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
import ray
import torch
from helpers import trained
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.tune.registry import ENV_CREATOR, _global_registry, register_env
from torch.testing import assert_close

import rllib_ugtc

SOURCES = [file.read_text("utf-8") for file in Path(rllib_ugtc.__file__).parent.rglob("*.py")]


def private_names():
    """Private Ray and torch names that the package imports, or reaches by a dotted path."""
    names = set()
    for node in (node for source in SOURCES for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute):
            names.add(ast.unparse(node))
    # What follows `_global_node` exists only while an instance runs.
    names = {re.sub(r"(?<=_global_node)\..*", "", name) for name in names}
    return sorted(n for n in names if re.fullmatch(r"(ray|torch)[\w.]*\._[a-z][\w.]*", n))


def member(owner, name):
    return (
        getattr(owner, name) if hasattr(owner, name) else import_module(f"{owner.__name__}.{name}")
    )


def test_every_private_name_exists():
    names = private_names()
    assert {"torch._fused_adam_", "ray.tune.registry._global_registry"} <= set(names)
    for name in names:
        first, *rest = name.split(".")
        reduce(member, rest, import_module(first))


@pytest.mark.parametrize(
    ("place", "text"),
    [
        # Methods that the package overrides, and which Ray must go on calling.
        ("tune:Trainable.__init__", "self._setup_logdir()"),
        ("rllib.algorithms.algorithm:Algorithm.__init__", "self._get_env_id_and_creator("),
        ("rllib.core.learner.torch.torch_learner:TorchLearner.build", "_make_modules_ddp_if"),
        ("rllib.core.learner.learner:Learner.get_state", "self._get_optimizer_state()"),
        ("rllib.core.learner.learner:Learner.set_state", "self._set_optimizer_state("),
        ("rllib.core.rl_module.rl_module:RLModule._forward_inference", "self._forward("),
        ("rllib.core.rl_module.rl_module:RLModule.forward_exploration", "._forward_exploration("),
        # Attributes that the package reads or writes.
        ("tune:Trainable.__init__", "self._storage ="),
        ("tune:Trainable.train", "self._iteration += 1"),
        ("rllib.core.learner.learner:Learner.__init__", "self._learner_index"),
        ("rllib.core.learner.learner_group:LearnerGroup.__init__", "self._learner ="),
        ("rllib.core.learner.learner_group:LearnerGroup.__init__", "self._workers ="),
        ("rllib.core.learner.learner_group:LearnerGroup.__init__", "self._worker_manager ="),
        ("rllib.core.learner.learner_group:LearnerGroup.__init__", "self._ts_dropped ="),
        ("rllib.core.learner.learner_group:LearnerGroup.__del__", "self._is_shut_down"),
        ("rllib.env.env_runner_group:EnvRunnerGroup.__init__", "self._worker_manager ="),
        ("rllib.algorithms.algorithm_config:AlgorithmConfig.freeze", "self._is_frozen"),
        ("job_config:JobConfig.__init__", "_py_driver_sys_path"),
        ("_private.node:Node", "def get_session_dir_path("),
        # Calls that the package replaces, to keep Ray off the network and quiet.
        ("rllib.env.env_runner_group:EnvRunnerGroup.__init__", "ray.put("),
        ("tune:Trainable.__init__", "ray.util.get_node_ip_address()"),
        ("_private.node:Node.start_api_server", "services.start_api_server("),
        ("_private.services:start_api_server", "(\n    include_dashboard"),
        ("_private.node:Node.start_head_processes", "self.start_monitor()"),
        ("_private.node:Node._kill_process_impl", "process.terminate()"),
        ("_private.worker:connect", "target=listen_error_messages"),
        ("_private.services:get_node_ip_address", "ray_constants.ENABLE_RAY_CLUSTER"),
        ("_private.ray_constants", "RAY_ENABLE_UV_RUN_RUNTIME_ENV ="),
        ("_private.accelerators:TPUAcceleratorManager", "def get_current_node_num_accelerators("),
        ("_private.auto_init_hook", "RAY_ENABLE_AUTO_CONNECT"),
        ("_common.deprecation", "logging.getLogger(__name__)"),
    ],
)
def test_ray_still_goes_through_the_seam(place, text):
    assert text in inspect.getsource(pkgutil.resolve_name(f"ray.{place}"))


def test_tunes_registry_works_without_an_instance():
    register_env("contract", dict)
    assert _global_registry.contains(ENV_CREATOR, "contract")
    assert _global_registry.get(ENV_CREATOR, "contract") is dict
    assert not ray.is_initialized()


def test_a_config_translates_old_keys_and_takes_a_learner_class():
    config = AlgorithmConfig()
    config._learner_class = TorchLearner
    assert config.learner_class is TorchLearner
    assert config._translate_special_keys("lambda", warn_deprecated=False) == "lambda_"


def test_the_seams_into_ray_are_closed_again_after_a_build():
    def seams():
        return ray.util.get_node_ip_address, ray.rllib.env.env_runner_group.ray

    before = seams()
    with trained(1):
        assert seams() == before


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN here")
@pytest.mark.parametrize("transposed", [False, True])
def test_onednns_linear_is_a_matmul_at_any_stride(transposed):
    a, b = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0))
    a, b = (a.T, b.T) if transposed else (a, b)
    found = torch.ops.mkldnn._linear_pointwise.default(a, b, None, "none", [], "")
    assert_close(found, a @ b.T, atol=1e-4, rtol=1e-4)
