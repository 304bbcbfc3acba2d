"""What the dashboard's server reads, what it sends, and whom it answers."""

import math
import os
import shutil
import signal
import socket
import sys
import threading
from urllib.parse import urlsplit

import pytest

import orchestrator as orch
from orchestrator.dashboard import files, parsing, reader, series, server
from orchestrator.dashboard.journal import Journal
from orchestrator.dashboard.progress import ProgressWatch
from orchestrator.errors import JobError, OrchError
from orchestrator.runs.events import EVENTS, encode, event
from orchestrator.runs.folder import STEP
from orchestrator.storage.object_store import ObjectStore
from orchestrator.storage.store import DiskStore
from tests.support.commands import ORCH, Shell
from tests.support.dashboards import Client, Script, serving

pytest_plugins = ["tests.support.stores"]


@pytest.fixture
def runs(tmp_path):
    (tmp_path / "runs").mkdir()
    return tmp_path / "runs"


@pytest.fixture
def client(runs):
    with serving(runs) as client:
        yield client


def losses(answer, part="mean"):
    return answer["series"]["step"]["values"]["loss"][part]


def states(listing):
    return {run["name"]: run["state"] for run in listing["runs"]}


@pytest.mark.parametrize("chunk", [100, 10**6])
def test_it_agrees_with_status(runs, client, monkeypatch, chunk):
    monkeypatch.setattr(parsing, "_CHUNK", chunk)
    run = Script(runs, "a").begin().train(range(1, 11))
    run.say("eval", step=10, rows=5, metrics={"loss": 0.5, "per_class": [1, 2]})
    run.say("fault", role="worker", index=1, reason="it died").train(range(11, 21))
    for step in 15, 20:
        memory = {"peak_memory": 1000 - step, "peak_gpu_memory": 0}
        run.say("timing", step=step, steps=step, seconds={"data": 1, "compute": 3}, **memory)
    run.say("export", step=20, weights_sha256="abc").end()

    shown, status = client.get("run", run="a")["run"], orch.get_run(runs / "a").status()
    for key in "id", "state", "step", "steps", "metrics", "recoveries", "weights_sha256", "output":
        assert shown[key] == status[key], key
    assert shown["step_time"] == pytest.approx(status["step_time"])
    assert shown["peak_memory"] == status["peak_memory"]


def test_a_run_is_live_only_while_its_lease_is_held(runs, client):
    run = Script(runs, "a", age=43).begin(steps=100).train(range(1, 41))
    assert run.folder.lease.acquire()
    shown = client.get("run", run="a")["run"]
    assert (shown["state"], shown["left"]) == ("running", pytest.approx(60))

    run.folder.lease.release()
    shown = client.once(lambda answer: answer["run"]["state"] == "failed", "run", run="a")["run"]
    assert shown["reason"] == orch.get_run(runs / "a").status()["reason"]

    run.store.delete("run.json")  # as when a cluster's head is replaced
    client.once(lambda answer: answer["run"]["state"] == "unreachable", "run", run="a")


def test_a_poll_reads_and_sends_only_what_is_new(runs, client, monkeypatch):
    run = Script(runs, "a").begin().train(range(1, 51))
    first, size, reads = client.get("run", run="a"), run.store.size(EVENTS), []
    read = DiskStore.read
    monkeypatch.setattr(DiskStore, "read", lambda *given: reads.append(given[1:]) or read(*given))
    run.train([51, 52]).say("note", message="hello")

    answer = client.once(lambda answer: answer["events"], "run", run="a", cursor=first["cursor"])
    assert not answer["whole"]
    assert answer["series"]["step"]["step"] == [51, 52]
    assert [event["text"] for event in answer["events"]] == ["hello"]
    assert min(offset for name, offset in reads if name == EVENTS) == size

    nothing = client.get("run", run="a", cursor=answer["cursor"])
    assert nothing["events"] == nothing["series"]["step"]["step"] == []


def test_a_rollback_takes_points_back(runs, client):
    run = Script(runs, "a").begin().train(range(1, 7))
    cursor = client.get("run", run="a")["cursor"]
    run.say("rollback", step=3).train([4], lambda _: {"loss": 7})
    answer = client.once(lambda answer: answer["run"]["step"] == 4, "run", run="a", cursor=cursor)
    assert answer["whole"]
    assert losses(answer) == [1, 1 / 2, 1 / 3, 7]


def test_downsampling_keeps_a_spike_and_a_zoom_finds_its_step(runs, client):
    Script(runs, "a").begin().train(range(1, 5001), lambda s: {"loss": 9 if s == 1234 else 1})
    answer = client.get("run", run="a")
    assert len(losses(answer)) == series.BUCKETS
    assert (min(losses(answer, "low")), max(losses(answer, "high"))) == (1, 9)
    assert losses(answer, "high_step")[losses(answer, "high").index(9)] == 1234
    assert losses(client.get("run", run="a", steps="1233-1235")) == [1, 9, 1]
    assert losses(client.get("run", run="a", seconds="1232.5-1235.5")) == [1, 9, 1]
    assert losses(client.get("run", run="a", steps="9000-9001")) == []


def test_a_value_that_is_not_finite_is_told_from_one_that_is_absent(runs, client):
    def metrics(step):
        rare = {"rare": 2} if step == 7 else {}
        return {"loss": math.nan if step == 1234 else 1, "broken": None} | rare

    Script(runs, "a").begin().train(range(1, 5001), metrics).end()
    answer = client.get("run", run="a")
    values = answer["series"]["step"]["values"]
    assert set(values["loss"]["nan_step"]) == {None, 1234}
    assert set(values["loss"]["mean"]) == {1}
    assert set(values["rare"]["nan_step"]) == {None}
    assert answer["run"]["scores"]["train"] == {
        "loss": {"value": 1, "step": 5000},
        "rare": {"value": 2, "step": 7},
        "broken": {"value": None, "step": 5000},
    }


def test_the_best_score_follows_the_metrics_name_or_the_jobs_own_mode(runs, client):
    run = Script(runs, "a").begin()
    for step, value in {1: 5, 2: 9, 3: 1, 4: math.nan, 5: 99}.items():
        run.evaluate(step, dict.fromkeys(["true/loss", "accuracy", "custom", "unknown"], value))
    run.say("rollback", step=4)
    run.say("restore", step=4, best={"step": 2, "metric": "custom", "value": 9}).end()
    assert client.get("run", run="a")["run"]["scores"]["best"] == {
        "true/loss": {"value": 1, "step": 3, "mode": "min"},
        "accuracy": {"value": 9, "step": 2, "mode": "max"},
        "custom": {"value": 9, "step": 2, "mode": "max"},
    }


@pytest.mark.parametrize(("current_step", "has_stalled"), [(20, True), (620, False)])
def test_a_run_between_two_logged_steps_has_not_stalled(runs, client, current_step, has_stalled):
    run = Script(runs, "a", age=623).begin(steps=1000).train(range(1, 21))
    run.store.write(STEP, b"%d" % current_step)
    with run.live():
        shown = client.get("run", run="a")["run"]
    assert bool(shown["stalled"]) == (shown["left"] is None) == has_stalled


def test_steps_that_were_taken_while_nobody_looked_are_not_recent(runs):
    run = Script(runs, "a").begin().train([1, 2])
    journal = Journal()
    journal.add(run.store.read(EVENTS))
    watch = ProgressWatch(journal)
    assert watch.measure("running", 2, run.time)["stalled"] is None
    assert watch.measure("running", 12, run.time + 610)["stalled"] == pytest.approx(600)
    assert watch.measure("running", 13, run.time + 611)["stalled"] is None


@pytest.mark.parametrize(
    ("fault_steps", "last_logged", "survived"),
    [([12], 10, 0), ([12], 20, 1), ([12, 12, 12], 10, 0), ([12, 15, 15], 10, 1), ([None], 10, 0)],
)
def test_a_failed_run_survived_only_the_faults_that_it_got_past(
    runs, client, fault_steps, last_logged, survived
):
    run = Script(runs, "a").begin().train([5, 10])
    for step in fault_steps:
        run.lose_worker(1, step=step)
    run.train(range(20, last_logged + 1)).end("failed", "it gave up")
    shown = client.get("run", run="a")["run"]
    assert (shown["recoveries"], shown["faults"]) == (survived, len(fault_steps))
    assert orch.get_run(runs / "a").status()["recoveries"] == survived


def test_a_run_whose_read_hangs_is_no_longer_shown_as_running(runs, client, monkeypatch):
    repaired = threading.Event()
    with Script(runs, "a").begin().live():
        assert client.get("run", run="a")["run"]["state"] == "running"
        monkeypatch.setattr(reader, "_SLOW_READ", 0.1)
        monkeypatch.setattr(DiskStore, "read_appended", lambda *_: repaired.wait(30) and b"")
        client.once(lambda answer: answer["run"]["state"] == "unreachable", "run", run="a")
        repaired.set()


def test_damaged_lines_are_left_out_and_a_torn_one_waits(runs, client):
    run = Script(runs, "a").begin().train([1])
    for line in (
        b"", b"\xff\x00", b"[1]", b'{"event": "step"', b'{"time": 1, "event": "state"}',
        b'{"time": 1, "event": "step", "step": "two", "metrics": {}}',
    ):  # fmt: skip
        run.store.append(EVENTS, line + b"\n")
    run.train([2], lambda _: {"loss": float("nan")}).train([4])
    run.store.append(EVENTS, b'{"time": 1, "event": "step", "step": 5, "metr')
    assert losses(client.get("run", run="a")) == [1, None, 1 / 4]

    run.store.append(EVENTS, b'ics": {"loss": 3}}\n')
    client.once(lambda answer: losses(answer) == [1, None, 1 / 4, 3], "run", run="a")


def test_a_log_is_followed_from_its_tail(runs, client, monkeypatch):
    monkeypatch.setattr(files, "LOG_TAIL", 12)
    store = Script(runs, "a").store
    store.append("logs/w.log", b"first line\nsecond\nthird\n" + "é".encode()[:1])
    tail = client.get("log", run="a", log="w.log")
    assert (tail["text"], tail["skipped"]) == ("third\n", True)

    store.append("logs/w.log", "é".encode()[1:])
    more = client.get("log", run="a", log="w.log", offset=tail["offset"])
    assert (more["text"], more["skipped"]) == ("é", False)


def test_runs_come_and_go_and_are_replaced(runs, client):
    assert client.get("runs")["runs"] == []
    Script(runs, "a").begin().train([1, 2]).end("cancelled")
    client.once(lambda listing: states(listing) == {"a": "cancelled"}, "runs")
    shutil.rmtree(runs / "a")
    Script(runs, "a").end()
    client.once(lambda listing: states(listing) == {"a": "succeeded"}, "runs")
    shutil.rmtree(runs / "a")
    client.once(lambda listing: not listing["runs"], "runs")


def test_a_run_that_fails_or_hangs_spoils_no_other(runs, client, monkeypatch):
    for name in "gone", "hung", "fine":
        Script(runs, name).begin().end()
    repaired, read = threading.Event(), DiskStore.read_appended

    def unreliable(store, *given):
        if store.location.endswith("gone") and not repaired.is_set():
            raise OrchError("the cluster is gone.")
        if store.location.endswith("hung"):
            repaired.wait(30)
        return read(store, *given)

    monkeypatch.setattr(DiskStore, "read_appended", unreliable)
    expected = {"gone": "unreachable", "hung": "loading", "fine": "succeeded"}
    client.once(lambda listing: states(listing) == expected, "runs")
    assert client.get("run", run="gone")["run"]["reason"] == "the cluster is gone."

    repaired.set()
    client.once(lambda listing: set(states(listing).values()) == {"succeeded"}, "runs")


def test_runs_in_an_object_store(uri, monkeypatch):
    monkeypatch.setattr(ObjectStore, "pace", 0.02)
    run = Script(uri, "a").begin().train([1, 2])
    run.store.append("logs/driver.log", b"hello\n")
    with serving(uri) as client:
        cursor = client.once(losses, "run", run="a")["cursor"]
        run.train([4]).end()
        assert losses(client.once(losses, "run", run="a", cursor=cursor)) == [1 / 4]
        client.once(lambda listing: states(listing) == {"a": "succeeded"}, "runs")
        assert client.get("log", run="a", log="driver.log")["text"] == "hello\n"
        assert client.get("job", run="a")["settings"] == {"train.steps": 100}


def test_no_name_or_link_leads_outside_the_runs(tmp_path, runs, client):
    Script(tmp_path, "private", job="private: 1").store.write("logs/a.log", b"private")
    run = Script(runs, "a").begin()
    run.say("trial", trial=0, state="running", params={}, value=None, scores=[])
    run.store.write("logs/own.log", b"")
    (runs / "a/job.yaml").unlink()
    (runs / "a/trials").mkdir()
    links = {"b": "", "a/trials/0": "", "a/job.yaml": "job.yaml", "a/logs/a.log": "logs/a.log"}
    for link, target in links.items():
        (runs / link).symlink_to(tmp_path / "private" / target)
    os.mkfifo(runs / "a/logs/pipe")

    assert list(states(client.get("runs"))) == ["a"]
    assert client.get("job", run="a")["text"] == ""
    assert client.get("logs", run="a")["names"] == ["own.log"]
    for name in "b", "a/0", "../private", "a/../../private", str(tmp_path / "private"), "", "\0":
        assert client.ask("job", run=name).status == 404, name
    for name in "a.log", "pipe", "../run.json", "../../../private/job.yaml", "":
        assert client.ask("log", run="a", log=name).status == 404, name
    for path in "/../app.py", "/%2e%2e/app.py", "/styles/..%2f..%2fapp.py":
        assert client.request(path).status == 404, path


def test_it_only_reads_and_refuses_nonsense(runs, client):
    Script(runs, "a").begin().train([1]).end()

    def snapshot():
        return {path: path.stat().st_mtime_ns for path in runs.rglob("*")}

    before = snapshot()
    for what in "runs", "run", "job", "logs":
        client.get(what, run="a")
        for method in "POST", "PUT", "DELETE":
            assert client.request(f"/api/{what}?run=a", method).status == 405
    assert snapshot() == before
    assert client.ask("run", run="a", cursor="x.-1").status == 400
    assert client.ask("log", run="a", offset="-1").status == 400


def test_with_no_token_it_answers_only_to_loopback_names(client):
    assert client.url.startswith("http://127.0.0.1:")
    for host, status in {"localhost:9": 200, "[::1]:9": 200, "rebound.invalid": 403}.items():
        assert client.request("/api/runs", Host=host).status == status


def test_any_other_address_has_a_token(runs, monkeypatch):
    assert [server.token_for(address) for address in ("127.0.0.1", "::1")] == [None, None]
    assert len({server.token_for(address) for address in ("0.0.0.0", "::", "127.0.0.1")}) == 3

    monkeypatch.setenv(server.TOKEN, "sesame")
    with serving(runs) as client:
        assert client.url.endswith("/?token=sesame")
        for path in "/", "/main.js", "/api/runs", "/api/runs?token=wrong", "/?token=%C3%A9":
            assert client.request(path).status == 401, path
        assert client.request("/api/runs", Authorization="Bearer sesame").status == 200
        cookie = client.request("/?token=sesame").headers["Set-Cookie"]
        assert "HttpOnly" in cookie
        assert client.request("/api/runs", Cookie=cookie.partition(";")[0]).status == 200


@pytest.mark.parametrize("token", ["sésame", "芝麻", 'a; b="%41"'])
def test_a_token_may_have_any_printable_character(runs, monkeypatch, token):
    monkeypatch.setenv(server.TOKEN, token)
    with serving(runs) as client:
        cookie = client.request(f"/?{urlsplit(client.url).query}").headers["Set-Cookie"]
        assert client.request("/api/runs", Cookie=cookie.partition(";")[0]).status == 200
        assert client.request("/api/runs", Authorization=f"Bearer {token}".encode()).status == 200
        assert client.request("/api/runs", Authorization="Bearer é".encode()).status == 401


def test_a_token_that_is_not_text_is_refused(monkeypatch):
    monkeypatch.setenv(server.TOKEN, os.fsdecode(b"\xff"))
    with pytest.raises(JobError, match="not UTF-8"):
        server.token_for("127.0.0.1")


def test_the_command_prints_its_url_and_stops_at_ctrl_c(tmp_path, runs):
    Script(runs, "a").end()
    with Shell(tmp_path) as shell, shell.start(ORCH, "dashboard", "runs/a", "--port=0") as process:
        try:
            client = Client(process.stdout.readline().strip())
            client.once(lambda listing: states(listing) == {"a": "succeeded"}, "runs")
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
        assert "Traceback" not in process.stderr.read()


def test_the_command_says_what_is_wrong(tmp_path):
    shell = Shell(tmp_path)
    assert "nowhere" in shell.orch("dashboard", "nowhere", exits=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "--port 0" in shell.orch("dashboard", f"--port={port}", exits=2).stderr


def test_other_commands_do_not_import_the_server(tmp_path):
    code = "import sys, orchestrator.cli; print({'starlette', 'uvicorn'} & set(sys.modules))"
    assert Shell(tmp_path).run(sys.executable, "-c", code).stdout == "set()\n"


def test_a_print_does_not_make_the_checkpoints_be_listed_again():
    journal = Journal()
    before = journal.checkpoint_version
    journal.add(b'{"time": 1, "event": "print", "text": "hello"}\n')
    assert journal.offset > 0
    assert journal.checkpoint_version == before


def test_old_prints_are_not_parsed_and_take_no_training_time_away():
    def attempt(steps, began):
        yield event("attempt", time=began, number=1)
        yield event("state", time=began, state="running")
        for second, step in enumerate(steps, began + 1):
            yield event("step", time=second, step=step, metrics={"loss": 1.0})
            yield event("print", time=second + 0.5, text=f"line {step}")

    text = encode([*attempt(range(1, 1001), 0), *attempt(range(1001, 2001), 5000)])
    assert len(list(parsing.parse(text))) < 4 * parsing.MOST_PRINTS

    journal = Journal()
    journal.add(text)
    assert journal.series["step"].step.tolist() == list(range(1, 2001))
    assert journal.history.ran == 2 * 1000.5
    shown = journal.since("", series.Zoom())["events"]
    prints = [each["text"] for each in shown if each["event"] == "print"]
    assert prints == [f"line {step}" for step in range(1901, 2001)]
