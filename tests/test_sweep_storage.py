"""A sweep's storage, on disk and on pyarrow's in-memory stand-in for an object store."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from rllib_ugtc.errors import InputError
from rllib_ugtc.tune.storage import LEASE_SECONDS, LOCK, Mirror, Storage, check_shared


@pytest.fixture(params=["{}/a é", "file://{}/a", "mock:///a"])
def storage(request, tmp_path):
    return Storage(request.param.format(tmp_path))


def test_copy_replaces_a_folder(storage):
    assert storage.read("absent") is None and storage.names("absent") == []
    for name in ("one/a", "one/deep/b.gz", "two/c"):
        storage.write(name, name.encode())
    storage.copy("one", "two")
    assert storage.names("two") == ["a", "deep/b.gz"]
    assert storage.read("two/deep/b.gz") == b"one/deep/b.gz"


def test_only_one_sweep_holds_it(storage):
    with storage.hold(), pytest.raises(InputError, match="another sweep"), storage.hold():
        pass
    with storage.hold():
        pass


def test_a_killed_sweeps_lease_runs_out():
    storage = Storage("mock:///a")
    storage.write(LOCK, json.dumps({"owner": "x", "time": time.time() - LEASE_SECONDS}).encode())
    with storage.hold():
        assert json.loads(storage.read(LOCK))["owner"] != "x"


def test_a_mirror_sends_changes_and_the_seal_last(storage, tmp_path, monkeypatch):
    for name in ("kept", "old", "seal"):
        storage.write(f"run/{name}", b"1")
    mirror = Mirror(storage, "run", local := tmp_path / "local")
    (local / "old").unlink()
    (local / "sub").mkdir()
    for name in ("seal", "sub/new", "zzz", ".lock"):
        (local / name).write_bytes(b"22")
    sent, write = [], storage.write

    def spy(name, content):
        sent.append((name, storage.read("run/seal")))
        write(name, content)

    monkeypatch.setattr(storage, "write", spy)
    mirror.push("seal")
    assert sent == [("run/zzz", None), ("run/sub/new", None), ("run/seal", None)]
    assert storage.names("run") == ["kept", "seal", "sub/new", "zzz"]


def test_a_folder_left_by_an_earlier_sweep_does_not_pass_for_shared(tmp_path):
    earlier, token = (Storage(str(tmp_path)).mark() for _ in range(2))
    check_shared(str(tmp_path), token, "n")
    with pytest.raises(InputError, match="node n does not see"):
        check_shared(str(tmp_path), earlier, "n")


def test_a_place_that_cannot_be_used_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write"), Storage(f"{tmp_path}/file").hold():
        pass
    with pytest.raises(InputError, match="cannot use nowhere://"):
        Storage("nowhere://x")


class Watched:
    """A file system that calls `watch` with the name and the path of each operation."""

    def __init__(self, files, watch):
        self.files, self.watch = files, watch

    def __getattr__(self, name):
        def call(path, **options):
            self.watch(name, path)
            return getattr(self.files, name)(path, **options)

        return call


@pytest.mark.parametrize("seed", range(12))
def test_of_sweeps_that_start_together_on_an_object_store_one_wins(seed, monkeypatch):
    monkeypatch.setattr("rllib_ugtc.tune.storage.POLL_SECONDS", 0.001)
    (shared := Storage("mock:///a")).write("made", b"")
    dice, decided, winners = random.Random(seed), threading.Barrier(3), []

    def contend():
        own = Storage("mock:///a")
        own._files = Watched(shared._files, lambda *_: time.sleep(dice.random() * 0.003))
        with ExitStack() as held:
            with suppress(InputError):
                held.enter_context(own.hold())
                winners.append(own)
            decided.wait(60)

    with ThreadPoolExecutor(3) as pool:
        for call in [pool.submit(contend) for _ in range(3)]:
            call.result()
    assert len(winners) == 1


def test_nothing_above_the_sweeps_folder_is_touched():
    storage, made = Storage("mock:///bucket/team/sweep"), []
    storage._files.create_dir("bucket/team")
    storage._files = Watched(
        storage._files, lambda name, p: name == "create_dir" and made.append(p)
    )
    for name in ("env/run/a", "env/run/b", "c"):
        storage.write(name, b"1")
    assert made == [f"bucket/team/sweep{below}" for below in ("", "/env", "/env/run")]


@pytest.mark.parametrize("place", ["{}/a", "mock:///a"])
def test_a_sweep_that_lost_its_folder_writes_nothing_into_the_next_ones(place, tmp_path):
    first, second = (Storage(place.format(tmp_path)) for _ in range(2))
    second._files = first._files
    with first.hold():
        second.remove(LOCK)
        with second.hold(), pytest.raises(OSError, match="deleted"):
            first.write("sweep.json", b"the first's")
    assert second.read("sweep.json") is None
