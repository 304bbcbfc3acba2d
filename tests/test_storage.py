"""Run folders on a real S3 server, and on a disk that really fills."""

import json
import os
import signal
import subprocess
import time
import uuid

import numpy as np
import pytest

import orchestrator as orch
from orchestrator.core import object_store, timed_lease
from orchestrator.core.checkpoints import Checkpoint
from orchestrator.core.errors import OrchError
from orchestrator.core.events import Tail
from orchestrator.core.folder import RunFolder
from orchestrator.core.store import open_store
from tests.commands import events_of
from tests.trial import Trial


@pytest.fixture(scope="module")
def s3():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
            patch.setenv(name, "testing")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        import boto3

        client = boto3.client("s3")
        client.create_bucket(Bucket="bucket")
        yield client
    server.stop()
    object_store._filesystem.cache_clear()  # a later server has another port


@pytest.fixture(params=["disk", "s3"])
def location(request, tmp_path):
    if request.param == "disk":
        return str(tmp_path / "run")
    request.getfixturevalue("s3")
    return f"s3://bucket/{uuid.uuid4().hex}"


def test_a_reader_sees_each_appended_line_once_whoever_wrote_it(location, monkeypatch):
    monkeypatch.setattr(object_store, "_MOST_SEGMENTS", 3)
    writers, reader = [open_store(location) for _ in range(2)], open_store(location)
    tail, seen = Tail(reader, "logs/a.log"), []
    for number in range(12):
        writers[number % 2].append("logs/a.log", b"%d\n" % number)
        seen += tail.lines() if number % 5 else []
        assert reader.names("logs") == ["a.log"]
    writers[0].seal()
    assert (
        seen + tail.lines() == reader.read("logs/a.log").decode().split() == [*map(str, range(12))]
    )


def test_a_checkpoint_exists_once_its_manifest_does(location):
    folder = RunFolder(location)
    for step in 1, 2, 3, 4:
        folder.checkpoints.write(Checkpoint(step, {}, {"state": b"%d" % step}))
    folder.store.write("checkpoints/step-5/state", b"cut short by a kill")
    folder.store.write("checkpoints/step-4/state", b"rot")
    skipped = []
    assert folder.checkpoints.latest(lambda step, _: skipped.append(step)).files == {"state": b"3"}
    assert skipped == [4]
    folder.checkpoints.prune(keep=2, spared=[1])
    assert folder.checkpoints.steps() == [1, 3, 4]


def test_a_lease_has_one_holder(location, monkeypatch):
    monkeypatch.setattr(timed_lease, "_SETTLING", 0)
    first, second = (RunFolder(location).lease for _ in range(2))
    assert first.acquire() and second.is_held() and not second.acquire()
    first.release()
    assert not second.is_held() and second.acquire()
    second.release()


def test_another_machines_lease_goes_stale_and_its_holder_learns_that(s3, monkeypatch):
    monkeypatch.setattr(timed_lease, "_SETTLING", 0)
    monkeypatch.setattr(timed_lease, "_RENEWAL", 0)
    theirs, ours = (RunFolder("s3://bucket/leased") for _ in range(2))
    assert theirs.lease.acquire()
    lease = json.loads(ours.store.read("lease")) | {"machine": "another"}
    for age, held in (0, True), (timed_lease.STALE + 1, False):
        ours.store.write("lease", json.dumps(lease | {"time": time.time() - age}).encode())
        assert ours.lease.is_held() == held
    assert ours.lease.acquire() and not theirs.lease.renew()


def test_a_store_that_fails_is_tried_again_and_never_taken_for_damage(s3, monkeypatch):
    monkeypatch.setattr(object_store, "PAUSES", (0, 0))
    folder = RunFolder("s3://bucket/flaky")
    folder.checkpoints.write(Checkpoint(1, {}, {"state": b"good"}))
    real, failures = folder.store._system, [2]

    class Flaky:
        def __getattr__(self, name):
            if name.startswith("open") and failures[0]:
                failures[0] -= 1
                raise OSError("AWS Error SLOW_DOWN")
            return getattr(real, name)

    folder.store._system = Flaky()
    folder.checkpoints.write(Checkpoint(2, {}, {"state": b"later"}))
    for act in (
        lambda: folder.checkpoints.write(Checkpoint(3, {}, {"state": b"lost"})),
        lambda: folder.checkpoints.latest(lambda *_: pytest.fail("taken for damage")),
    ):
        failures[0] = 3
        with pytest.raises(OrchError, match="SLOW_DOWN"):
            act()
    assert folder.checkpoints.steps() == [1, 2]


def test_a_run_on_s3_is_steered_recovered_and_used(s3, tmp_path, horovod, undisturbed):
    with Trial(tmp_path) as trial:
        trial.output = "s3://bucket/runs/one"
        trial.set("slow")
        trial.orch(*trial.submit("cluster.workers=1", "checkpoint.every=500"), "--detach")
        trial.running()
        assert "still live" in trial.orch("resume", trial.output, exits=2).stderr
        paused = trial.json("pause", trial.output)
        assert (paused["state"], paused["checkpoints"][-1]["step"]) == ("paused", paused["step"])
        trial.orch("resume", trial.output, "--detach")
        trial.running()
        trial.signal(signal.SIGKILL, "driver", 0)
        assert trial.finish()["weights_sha256"] == undisturbed["weights_sha256"]
        assert events_of(trial.handle, "rollback")[0]["step"] == paused["step"]
        assert "threads" in trial.orch("logs", trial.output).stdout

        stored = s3.get_object(Bucket="bucket", Key="runs/one/events.jsonl")["Body"].read()
        assert [*map(json.loads, stored.splitlines())] == orch.get_run(trial.output).events()
        np.savez(tmp_path / "new.npz", x=np.zeros((3, 8)))
        s3.upload_file(str(tmp_path / "new.npz"), "bucket", "data/new.npz")
        assert (
            trial.json("predict", trial.output, "s3://bucket/data/*.npz", "-o", "p.csv")["rows"]
            == 3
        )


def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(tmp_path, undisturbed):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]).returncode:
        pytest.skip("needs the right to mount a file system")
    try:
        with Trial(tmp_path) as trial:
            trial.output = str(disk / "run")
            trial.set("slow")
            trial.orch(*trial.submit("cluster.workers=1", "checkpoint.keep=1"), "--detach")
            while not trial.running()["checkpoints"]:
                pass
            subprocess.run(["dd", "if=/dev/zero", f"of={disk}/ballast"], capture_output=True)
            assert "the disk is full" in trial.orch("wait", trial.output, exits=1).stderr
            assert trial.handle.folder.checkpoints.latest(lambda *_: pytest.fail("damaged"))
            os.remove(disk / "ballast")
            trial.orch("resume", trial.output, "--detach")
            assert trial.finish()["weights_sha256"] == undisturbed["weights_sha256"]
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
