"""Run folders on a disk, on S3 and on GCS: one suite for the three. And a disk that fills."""

import gzip
import hashlib
import io
import json
import os
import random
import signal
import subprocess
import threading
import uuid
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import orchestrator as orch
from orchestrator.api.dry_run import drive_inline, run_inline
from orchestrator.cli import main
from orchestrator.errors import JobError, OrchError
from orchestrator.formats.discovery import expand
from orchestrator.references import child
from orchestrator.runs.checkpoints import Checkpoint
from orchestrator.runs.events import EVENTS, Tail
from orchestrator.runs.folder import RunFolder
from orchestrator.storage import object_store
from orchestrator.storage.buckets import gcs as gcs_bucket
from orchestrator.storage.buckets import s3 as s3_bucket
from orchestrator.storage.object_store import Appender, ObjectStore
from orchestrator.storage.store import open_store
from tests.support.commands import events_of
from tests.support.dashboards import Script, serving
from tests.support.inline import ROWS, linear
from tests.support.stores import BUCKET, LOSE_ANSWER
from tests.support.trial import Trial
from workers.worker import Worker

pytest_plugins = ["tests.support.stores"]


@pytest.fixture
def short_waits(monkeypatch):
    monkeypatch.setattr(ObjectStore, "pace", 0.02)
    monkeypatch.setattr(object_store, "_FIRST_PAUSE", 0.01)


def test_files_are_read_listed_and_deleted_alike(location):
    store, noise = open_store(location), random.Random(0).randbytes(3000) + b"\r\n"
    assert (store.read("a"), store.names(), store.files("in"), store.size("a")) == (None, [], [], 0)
    files = {"a": noise, "in/empty": b"", "in/deep/é +%20#.gz": b"odd", "inner": b"beside"}
    for name, data in files.items():
        store.write(name, data)
    assert {name: store.read(name) for name in files} == files
    assert [store.read("inner", offset) for offset in (2, 6, 9)] == [b"side", b"", b""]
    assert (store.names(), store.names("in")) == (["a", "in", "inner"], ["deep", "empty"])
    assert store.files("in") == ["in/deep/é +%20#.gz", "in/empty"]
    for name in "in", "a", "never there":
        store.delete(name)
    assert store.names() == ["inner"]


def test_a_large_file_goes_in_parts(server, uri, monkeypatch):
    for module in s3_bucket, gcs_bucket:
        monkeypatch.setattr(module, "PART", 5 * 2**20)
    store, data = open_store(uri), random.Random(0).randbytes(9 * 2**20)
    store.write("large", data)
    assert sum(request.startswith("PUT") for request in server.requests) == 2
    assert store.read("large") == data
    store.delete("large")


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
    assert tail.lines() == []  # a read at the very end


def test_a_reader_misses_nothing_when_segments_are_joined_under_it(server, uri):
    store = open_store(uri)
    for line in b"a\n", b"b\n", b"c\n":
        store.append("log", line)

    def seal_once(request):
        if request.is_about(f"{2:016}"):
            server.reset()
            store.seal()

    server.meddle = seal_once
    assert store.read_appended("log") == b"a\nb\nc\n"
    assert store.names() == ["log"]


def test_a_segment_that_outlives_its_join_hides_nothing(uri):
    """A write that timed out may land later, and a batch of deletes may be done in part."""
    store = open_store(uri)
    store.append("log", b"a\n")
    store.append("log", b"b\n")
    store.seal()
    store.write(f"segments/log/{0:016}", b"a\n")
    assert store.read_appended("log") == b"a\nb\n"
    store.append("log", b"c\n")
    assert store.read_appended("log") == b"a\nb\nc\n"
    store.seal()
    assert store.read("log") == b"a\nb\nc\n"


def test_an_appender_joins_its_own_segments_with_those_that_it_found(server, uri, monkeypatch):
    monkeypatch.setattr(object_store, "_MOST_SEGMENTS", 4)
    store = open_store(uri)
    store.append("log", b"before ")
    appender = Appender(store, "log")
    for number in range(9):
        appender.append(b"%d" % number)
    assert store.read("log") == b"before 0123456"
    assert store.read_appended("log") == b"before 012345678"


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
    assert folder.store.names("checkpoints") == ["step-1", "step-3", "step-4", "step-5"]


def test_pruning_keeps_only_the_segments_that_a_checkpoint_lists(location):
    checkpoints = (folder := RunFolder(location)).checkpoints
    for step, names in (1, "ab"), (2, "bc"), (10, "cd"):
        checkpoints.write_segments(dict.fromkeys(names, b"x"))
        checkpoints.write(Checkpoint(step, {}, {"state": b"x"}, [(0, name) for name in names]))
    checkpoints.prune(keep=2, spared=[])
    assert checkpoints.steps() == [2, 10]
    assert folder.store.names("checkpoints/segments") == ["b", "c", "d"]


def test_the_objects_that_mark_folders_are_not_files(s3):
    """Arrow leaves one wherever it deletes, so released runs on S3 have them."""
    store = open_store(s3.uri(root := uuid.uuid4().hex))
    for marker in "", "control/", "segments/", "segments/log/":
        assert s3.forward("PUT", f"/{BUCKET}/{root}/{marker}")[0] == 200
    store.append("log", b"line\n")
    assert store.names("control") == store.files("control") == []
    store.seal()
    assert (store.names(), store.read("log")) == (["control", "log"], b"line\n")


def test_an_s3_server_that_deletes_only_one_object_at_a_time_will_do(s3):
    store = open_store(s3.uri(uuid.uuid4().hex))
    s3.meddle = lambda request: 501 if request.path.endswith("?delete") else None
    for name in "in/a", "in/b", "out":
        store.write(name, b"x")
    store.delete("in")
    assert store.names() == ["out"]


def test_a_checkpoint_takes_few_requests(server, uri):
    checkpoints = RunFolder(uri).checkpoints
    for step in range(1, 5):
        server.reset()
        checkpoints.write(Checkpoint(step, {}, {"state": b"x"}))
        checkpoints.prune(keep=3, spared=[])
    assert len(server.requests) == 13


def test_a_run_is_paused_resumed_pruned_and_listed(location, gcs, short_waits, train):
    location = gcs.bypassed(location)  # Arrow reads the run's own rows from there
    sections = {"train": {"steps": 6, "batch_size": 10, "shards": 2}}
    sections["checkpoint"] = {"every": 1, "keep": 2}
    job = orch.Job(model=lambda: linear(), data={"train": ROWS, "label": "y"}, **sections)
    folder, run_steps = RunFolder(child(location, "one")), Worker.run

    def wait_at_3(worker, until, *rest):
        if worker.step == 3:
            folder.pause()
        return run_steps(worker, min(until, 3), *rest)

    with mock.patch.object(Worker, "run", wait_at_3):
        paused = run_inline(job, folder.location).status()
    assert (paused["state"], [c["step"] for c in paused["checkpoints"]]) == ("paused", [2, 3])
    run = drive_inline(folder, folder.spec())
    assert [event["step"] for event in events_of(run, "restore")] == [3]
    assert not events_of(run, "rollback")
    assert run.wait().weights_sha256 == train(**sections).wait().weights_sha256
    assert folder.store.names("checkpoints") == ["step-5", "step-6"]
    assert run.wait().load_model().count_params() == 4
    assert [each.output for each in orch.list_runs(location)] == [folder.location]


def test_a_run_is_followed_to_its_end(location, short_waits):
    script = Script(location, "a").begin()
    script.store.seal()
    assert script.folder.lease.acquire()
    batches = orch.get_run(script.folder.location).follow()
    assert (len(next(batches)), next(batches)) == (3, [])
    script.train([1, 2])
    assert ([event["step"] for event in next(batches)], next(batches)) == ([1, 2], [])
    script.end().store.seal()
    script.folder.lease.release()
    assert [[event["state"] for event in batch] for batch in batches] == [["succeeded"]]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("run.json", b'{"format": 1, "id": "b'),
        ("run.json", b'{"format": 1}'),
        ("run.json", b'{"format": 1, "id": "b", "created": "noon"}'),
        ("run.json", b"\xff\x00"),
        ("run.json", b"[]"),
        (EVENTS, b"\x00\x00\x00\n"),
        (EVENTS, b"7\n"),
        (EVENTS, b'{"time": 1, "event": "step"}\n'),
    ],
)
def test_a_damaged_run_is_named_and_hides_no_other(tmp_path, name, damage):
    for run in "abc":
        Script(tmp_path, run).begin().train([1]).end()
    (tmp_path / "b" / name).write_bytes(damage)
    listed = CliRunner().invoke(main, ["list", str(tmp_path)])
    assert listed.exit_code == 0 and listed.stdout.count("succeeded") == 2
    with pytest.raises(JobError, match=f"{tmp_path}/b.*{name} is damaged") as error:
        orch.get_run(tmp_path / "b").status()
    with pytest.warns(match="run.json") if name == "run.json" else nullcontext():
        assert {"a-id", "c-id"} <= {run.id for run in orch.list_runs(tmp_path)}
    assert str(error.value) in listed.output


def test_the_dashboard_names_damaged_runs_beside_the_others(location):
    for run in "abc":
        Script(location, run, job="train: [" if run == "c" else "{}").begin().end()
    open_store(location).write("b/run.json", b"{")
    with serving(location) as client:
        listing = client.once(lambda listing: listing["runs"], "runs")
        assert [run["name"] for run in listing["runs"]] == ["a", "c"]
        assert ["/b" in problem for problem in listing["damaged"]] == [True]
        assert "c/job.yaml is damaged" in client.ask("job", run="c").text


@pytest.mark.parametrize(
    ("job", "message"),
    [(b"a: [", " is damaged"), (b"", " is damaged"), (b"\xff", " is damaged"), (b"mo: 1", ": mo")],
)
def test_a_damaged_job_is_named_by_what_needs_it(tmp_path, job, message):
    script = Script(tmp_path, "a").begin().end("paused")
    script.store.write("job.yaml", job)
    assert orch.list_runs(tmp_path)[0].status()["state"] == "paused"
    with pytest.raises(JobError, match=f"{tmp_path}/a/job.yaml{message}"):
        script.folder.spec()


def test_a_damaged_event_is_never_passed_over(tmp_path):
    script = Script(tmp_path, "a").begin()
    script.store.append(EVENTS, b"garbage\n")
    run = orch.get_run(script.end().folder.location)
    for _ in range(2):
        with pytest.raises(JobError, match="line 4 is not an event"):
            run.status()
    script.store.write(EVENTS, script.store.read(EVENTS).replace(b"garbage\n", b""))
    assert run.status()["state"] == "succeeded"


def test_a_zip_archive_is_read_from_its_end(uri):
    rows = np.random.default_rng(0).normal(size=(200_000, 2))  # several requests' worth
    np.savez(archive := io.BytesIO(), x=rows)
    open_store(uri).write("rows.npz", archive.getvalue())
    (file,) = expand([child(uri, "*.npz")])
    np.testing.assert_array_equal(np.load(file.open())["x"], rows)
    assert file.stamp()["sha256"] == hashlib.sha256(archive.getvalue()).hexdigest()


def test_data_sources_are_listed_and_read(server, uri):
    store = open_store(uri := server.bypassed(uri))
    store.write("text/a.csv.gz", gzip.compress(b"x\n1\n"))
    assert [file.stream().read() for file in expand([child(uri, "text")])] == [b"x\n1\n"]
    for name, values in ("data/a.parquet", [1, 2]), ("data/more/b.parquet", [3]):
        pq.write_table(pa.table({"x": values}), sink := pa.BufferOutputStream())
        store.write(name, sink.getvalue().to_pybytes())
    tables = [pq.read_table(file.open()) for file in expand([child(uri, "data")])]
    assert pa.concat_tables(tables)["x"].to_pylist() == [1, 2, 3]


def test_reading_data_from_a_failing_gcs_is_given_up(gcs, monkeypatch):
    monkeypatch.setattr(object_store, "PATIENCE", 1)
    object_store._filesystem.cache_clear()
    gcs.meddle = lambda _: 503
    with pytest.raises(JobError, match="can't list"):
        expand([gcs.uri("data")])
    object_store._filesystem.cache_clear()


# Stores that fail


def test_a_store_that_fails_is_tried_again_and_never_taken_for_damage(
    server, uri, short_waits, monkeypatch
):
    folder = RunFolder(uri)
    folder.checkpoints.write(Checkpoint(1, {}, {"state": b"good"}))
    server.fail(2)
    folder.checkpoints.write(Checkpoint(2, {}, {"state": b"later"}))
    monkeypatch.setattr(object_store, "PATIENCE", 0.05)
    server.meddle = lambda request: 503 if request.is_about("state") else None
    for act in (
        lambda: folder.checkpoints.write(Checkpoint(3, {}, {"state": b"lost"})),
        lambda: folder.checkpoints.latest(lambda *_: pytest.fail("taken for damage")),
    ):
        with pytest.raises(OrchError, match=r"step-\d/state, after 0.05 s: .*503"):
            act()
    assert folder.checkpoints.steps() == [1, 2]


def test_an_append_whose_answer_is_lost_lands_once(server, uri, short_waits):
    store = open_store(uri)
    server.fail(1, LOSE_ANSWER, when=lambda request: request.is_write)
    for line in b"a\n", b"b\n":
        store.append("log", line)
    assert store.read_appended("log") == b"a\nb\n"


def test_a_store_that_never_answers_is_given_up(server, uri, short_waits, monkeypatch):
    monkeypatch.setattr(object_store, "PATIENCE", 0.05)
    monkeypatch.setattr(object_store, "_bucket", object_store._bucket.__wrapped__)
    monkeypatch.setattr(s3_bucket, "TIMEOUT", 0.05)
    monkeypatch.setitem(gcs_bucket._NO_RETRY, "timeout", 0.05)
    store, over = open_store(uri), threading.Event()
    server.meddle = lambda _: over.wait() and 503
    try:
        for act in store.read, store.names, store.delete, lambda name: store.write(name, b"x"):
            with pytest.raises(OrchError, match=r"timed out|timeout"):
                act("a")
    finally:
        over.set()


def test_a_refusal_is_not_tried_again(server, uri):
    server.meddle = lambda request: 403 if request.is_about("secret") else None
    with pytest.raises(OrchError, match="Check the credentials"):
        open_store(uri).read("secret")
    assert sum("secret" in request for request in server.requests) == 1
    with pytest.raises(JobError, match="there is no bucket 'absent'"):
        orch.list_runs(uri.replace(BUCKET, "absent"))


# URIs and credentials


def signers(server, uri):
    """The `Authorization` of a write by a new process's client."""
    found = []
    server.meddle = lambda request: found.append(request.headers.get("Authorization"))
    object_store._bucket.cache_clear()
    open_store(uri).write("a", b"x")
    object_store._bucket.cache_clear()
    return found


def test_s3_takes_credentials_from_variables_from_a_profile_or_none(s3, tmp_path, monkeypatch):
    (profiles := tmp_path / "credentials").write_text(
        "[work]\naws_access_key_id = from-profile\naws_secret_access_key = x\n"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(profiles))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    uri = f"s3://{BUCKET}/{uuid.uuid4().hex}?endpoint_override={s3.host}&scheme=http&region=far-1"
    (signed,) = signers(s3, f"{uri}&allow_bucket_creation=true")
    assert "Credential=testing/" in signed and "/far-1/s3/" in signed
    assert signers(s3, child(uri.replace("://", "://anonymous@"), "open")) == [None]
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.delenv(name)
    assert signers(s3, child(uri, "public")) == [None]
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert "Credential=from-profile/" in signers(s3, uri)[0]


def test_gcs_takes_a_service_account_or_the_address_of_an_emulator(gcs, tmp_path, monkeypatch):
    from cryptography.hazmat.primitives import serialization as pem
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048)
    text = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    account = {"type": "service_account", "project_id": "p", "client_email": "a@example.com",
               "private_key": text.decode(), "token_uri": f"http://{gcs.host}/token"}  # fmt: skip
    (file := tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
    token = 200, {}, b'{"access_token": "granted", "expires_in": 3600}'
    answer = gcs.answer
    monkeypatch.setattr(gcs, "answer", lambda it: token if it.path == "/token" else answer(it))
    uri = f"gcs://{BUCKET}/{uuid.uuid4().hex}"
    assert signers(gcs, f"{uri}?endpoint_override={gcs.host}&scheme=http")[-1].startswith("Bearer ")
    monkeypatch.setenv("CLOUD_STORAGE_EMULATOR_ENDPOINT", f"http://{gcs.host}")
    assert set(signers(gcs, uri)) == {None}


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("s3://key:secret@bucket/a", "must not hold a secret"),
        ("s3://bucket/a?regin=x", "Did you mean 'region'"),
        ("s3:///a", "names no bucket"),
        ("gs://me@bucket/a", "only user"),
        ("gs://anonymous@bucket/a?retry_limit_seconds=soon", "whole number"),
        ("ftp://host/a", "Use a path"),
    ],
)
def test_a_uri_that_cannot_work_is_refused(uri, message):
    with pytest.raises(JobError, match=message):
        open_store(uri)


# Real processes


@pytest.mark.slow
def test_a_run_on_an_object_store_is_steered_recovered_and_used(
    server, uri, tmp_path, horovod, undisturbed
):
    with Trial(tmp_path) as trial:
        trial.output = child(uri, "one")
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

        stored = open_store(trial.output).read(EVENTS)
        assert [*map(json.loads, stored.splitlines())] == orch.get_run(trial.output).events()
        np.savez(tmp_path / "new.npz", x=np.zeros((3, 8)))
        open_store(uri).write("data/new.npz", (tmp_path / "new.npz").read_bytes())
        rows = child(uri, "data/*.npz")
        assert trial.json("predict", trial.output, rows, "-o", "p.csv")["rows"] == 3


@pytest.mark.slow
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
