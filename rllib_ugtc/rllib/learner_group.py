"""Remote learners: started together, joined in one process group, and rebuilt when one dies."""

import logging
import os
import socket
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import ray
import torch.distributed
from ray.exceptions import RayTaskError
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core import COMPONENT_LEARNER, COMPONENT_OPTIMIZER, COMPONENT_RL_MODULE
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.actor_manager import FaultTolerantActorManager

from rllib_ugtc.core.data.rollout import Rollout
from rllib_ugtc.rllib import instance
from rllib_ugtc.rllib.cluster.calls import LOST, abandon, fate, fetch
from rllib_ugtc.rllib.cluster.session import RaySession, patience
from rllib_ugtc.rllib.learner import UpdateResult, check_gpu
from rllib_ugtc.runs.checkpoint import Arrays
from rllib_ugtc.settings.schema import Settings

ATTEMPTS = 3
ROLL_CALL_SECONDS = 5

State = dict[str, Any]


class RemoteLearners(LearnerGroup):
    """A LearnerGroup that holds the newest state itself, so that a lost learner costs no work.
    Only a replay, too large to fetch after every update, goes back to where it was last saved.

    RLlib's own starts its actors through Ray Train, whose process group listens on every address,
    sends the batch once to each learner, and cannot outlive any of them.
    """

    _is_shut_down = True  # so that the finaliser never calls into Ray

    def __init__(self, config: AlgorithmConfig, spec: RLModuleSpec, session: RaySession) -> None:
        self.config, self._module_spec, self._lease = config, spec, session
        self._settings: Settings = config.settings
        self._learner, self._ts_dropped = None, 0
        self._workers: list[Any] = []
        self._unread: list[Any] = []  # calls
        self._state: State = {}
        self._replay: Arrays = {}
        try:
            self._start()
            self._state = self._on_each(_state)[0]
        except BaseException:
            self.shutdown()
            raise

    def update(self, *, batch: Rollout, **arguments: Any) -> list[UpdateResult]:
        """One update on `batch`, of which the object store gets one copy for all learners."""
        result, self._state = self._on_each(_update, ray.put(batch), arguments)[0]
        return [result]

    def get_state(self, *_: Any, **__: Any) -> State:
        return {COMPONENT_LEARNER: self._state}

    def get_replay(self) -> Arrays:
        """The first learner's; if that one is lost, the last that was seen."""
        if self._workers:
            with suppress(*LOST):
                self._replay = fetch(self._workers[0].get_replay.remote())
        return self._replay

    def set_state(self, state: State) -> None:
        given = state[COMPONENT_LEARNER]
        self._state = self._on_each(_set_state, ray.put(given))[0]
        self._replay = given.get("replay") or self._replay

    def shutdown(self) -> None:
        workers, self._workers = self._workers, []
        unread, self._unread = self._unread, []
        if self._lease.alive:
            for worker in workers:
                ray.kill(worker)
            abandon(unread)

    def _start(self) -> None:
        settings = self._settings
        first = settings.num_env_runners
        self._workers = [
            ray.remote(self.config.learner_class)
            .options(**self._lease.actor_options(first + rank))
            .remote(config=self.config, module_spec=self._module_spec)
            for rank in range(settings.num_learners)
        ]
        self._worker_manager = FaultTolerantActorManager(self._workers)
        calls = [worker.apply.remote(_introduce, rank) for rank, worker in enumerate(self._workers)]
        self._lease.await_start(calls, "the learners", settings)
        nodes = [fetch(call) for call in calls]
        if len(nodes) > 1:
            host = self._workers[0].apply.remote(_host_meeting, len(set(nodes)) == 1)
            self._call(_join, host)
        self._call(_build, ray.put(self._state | {"replay": self._replay}))

    def _on_each(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Call every learner. If one is lost, start them all anew from the state held here."""
        attempt = 0
        while True:
            attempt += 1
            try:
                if not self._workers:
                    self._start()
                return self._call(function, *arguments)
            except Exception as error:
                fate = self._fate(error)
                self.shutdown()  # the others may be waiting in an all-reduce
                if fate is None:
                    raise
                if attempt == ATTEMPTS:
                    raise RuntimeError(f"a learner {fate}, {ATTEMPTS} times in a row") from error
                logging.getLogger(__name__).warning("a learner %s; restarting the learners", fate)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        calls = [worker.apply.remote(function, *arguments) for worker in self._workers]
        results, self._unread = {}, calls
        while self._unread:  # in order of arrival: after one's error, the others may never return
            (call,), self._unread = ray.wait(self._unread)
            results[call] = fetch(call)
        return [results[call] for call in calls]

    def _fate(self, error: Exception) -> str | None:
        """What became of a learner, if the loss of one is behind the error."""
        if isinstance(error, LOST):
            return fate(error)
        # A survivor's broken all-reduce may be reported before the death that caused it.
        if not (isinstance(error, RuntimeError) and isinstance(error.__cause__, RayTaskError)):
            return None
        calls = [worker.apply.remote(bool) for worker in self._workers]
        answered, silent = ray.wait(calls, num_returns=len(calls), timeout=ROLL_CALL_SECONDS)
        self._unread += calls
        try:
            ray.get(answered)
        except LOST as loss:
            return fate(loss)
        return "stopped answering" if silent else None


# What follows runs in the learners' processes.


class Meeting(NamedTuple):
    """Where the learners exchange addresses: in a file, or on a port of the first one's node."""

    place: str
    port: int | None = None


def _introduce(learner: Learner, rank: int) -> str:
    check_gpu(learner.config.settings)
    learner._learner_index = rank
    return ray.get_runtime_context().get_node_id()


def _host_meeting(learner: Learner, one_node: bool) -> Meeting:
    if one_node:  # a TCPStore would ask the name server about each of its clients
        session = ray._private.worker._global_node.get_session_dir_path()
        return Meeting(str(Path(session, f"learners_{uuid.uuid4().hex}")))
    address = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)  # torch's binds every address
    port = listener.getsockname()[1]
    learner.meeting_host = torch.distributed.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return Meeting(address, port)


def _join(learner: Learner, meeting: Meeting) -> None:
    settings: Settings = learner.config.settings
    store: torch.distributed.Store
    if meeting.port is None:
        store = torch.distributed.FileStore(meeting.place, settings.num_learners)
    else:
        store = torch.distributed.TCPStore(meeting.place, meeting.port)
    # Left alone, both libraries listen wherever the host's name leads.
    if interface := instance.node_interface():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    torch.distributed.init_process_group(
        # NCCL refuses two ranks on one GPU.
        "cpu:gloo,cuda:nccl" if settings.num_gpus_per_learner == 1 else "gloo",
        store=store,
        rank=learner._learner_index,
        world_size=settings.num_learners,
        timeout=timedelta(seconds=patience(settings)),
    )


def _build(learner: Learner, state: State) -> None:
    learner.build()
    learner.set_state(state)


def _update(
    learner: Learner, rollout: Rollout, arguments: dict[str, Any]
) -> tuple[UpdateResult, State] | None:
    result = learner.update(training_data=TrainingData(batch=rollout), **arguments)
    return None if learner._learner_index else (result, _state(learner))


def _set_state(learner: Learner, state: State) -> State:
    learner.set_state(state)
    return _state(learner)


def _state(learner: Learner) -> State:
    """The first learner speaks for all."""
    components = [COMPONENT_RL_MODULE, COMPONENT_OPTIMIZER]
    return {} if learner._learner_index else learner.get_state(components)
