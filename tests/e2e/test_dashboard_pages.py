"""A run's page in Chromium: its figures, its timeline and its tabs."""

import re
import time

import pytest
from playwright.sync_api import expect

from orchestrator.dashboard import server
from orchestrator.driver.recorder import Recorder
from orchestrator.errors import OrchError
from orchestrator.protocols import Report, Usage
from orchestrator.runs.folder import STEP
from orchestrator.storage.object_store import ObjectStore
from orchestrator.storage.store import DiskStore
from tests.support.dashboards import Script, browsing, chart, follow, overflow, serving, tile

pytest_plugins = ["tests.support.dashboards", "tests.support.stores"]
pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"
FRAMES = 'Traceback (most recent call last):\n  File "model.py", line 3, in call\n    f(x)\n'
KERAS_ERROR = (
    f"{FRAMES}ValueError: Exception encountered when calling Block.call().\n\n"
    "the shapes differ\n\nArguments received by Block.call():\n  • training=True"
)
HEADLINES = {
    KERAS_ERROR: "ValueError: the shapes differ (in Block.call())",
    f"{FRAMES}KeyError: 'a'\n\nDuring handling...\n\n{FRAMES}mine.Stop: one\ntwo": "mine.Stop: one",
    f'{FRAMES}TypeError: in user code:\n\n    File "m.py", line 1, in f  *\n        g()\n\n'
    "    TypeError: no g": "TypeError: no g",
    f"no trial succeeded. The first: {FRAMES}OSError: full": "OSError: full",
    "the script raised ValueError: bad\n  • training=True": "the script raised ValueError: bad",
    "the loss became NaN at step 12.\nIt began at step 11.": "the loss became NaN at step 12.",
}


def test_a_live_run_that_loses_a_worker(page, shown_runs):
    page.goto("/")
    hint = f"orch submit job.yaml --output '{shown_runs}/first'"
    expect(page.locator(".empty code")).to_have_text(hint)
    with Script(shown_runs, "run", age=30).live() as run:
        run.begin(1000, batch_size=48).start_workers(2).train(range(10, 210, 10))
        follow(page, "run")
        page.evaluate("window.wasNeverReloaded = true")
        expect(tile(page, "Time left")).to_have_text("1 min 20 s")
        expect(tile(page, "Throughput")).to_have_text("480rows/s")

        with page.expect_response(re.compile("cursor=")) as poll:
            run.lose_worker(1, step=207).train([210])
        assert not poll.value.json()["whole"]
        expect(tile(page, "Faults survived")).to_have_text("1")
        expect(chart(page, "loss").locator(".legend")).to_contain_text("at step 210")
        page.locator(".mark.fault").hover()
        expect(page.get_by_role("tooltip")).to_contain_text("Lost worker 1 at step 207")

        run.store.write("checkpoints/step-210/manifest.json", b"{}")
        run.evaluate(210, {"loss": 0.5}).say("checkpoint", step=210, best=None).end("paused")
    expect(page.locator(".title .badge")).to_have_text("paused")
    follow(page, "checkpoints")
    expect(page.locator("th").nth(1)).to_have_text("loss eval")
    expect(page.locator("tbody")).to_contain_text("checkpoints/step-210")
    assert page.evaluate("window.wasNeverReloaded")


def test_a_hung_run_has_a_warning_and_no_pace_until_it_moves(page, shown_runs):
    run = Script(shown_runs, "hung", age=625).begin(batch_size=256).train(range(1, 21))
    with run.live():
        page.goto("/")
        expect(page.locator("tbody")).to_contain_text("no progress for 10 min")
        expect(page.locator("tbody")).not_to_contain_text("left")
        follow(page, "hung")
        expect(page.locator(".notice h2")).to_contain_text("No progress for 10 min")
        expect(tile(page, "Throughput")).not_to_contain_text("256")
        expect(tile(page, "Time left")).to_have_text("\N{EN DASH}")

        run.store.write(STEP, b"21")
        expect(page.locator(".notice")).to_have_count(0)


def test_a_failure_is_headlined_by_its_exception_and_is_whole_in_the_tabs(page, shown_runs):
    for number, reason in enumerate(HEADLINES):
        run = Script(shown_runs, f"run-{number}").begin().end("failed", reason)
        run.store.append("logs/worker-0.log", b"hello")
        run.store.append("logs/failure.log", reason.encode())
    page.goto("/#/?sort=name")
    expect(page.locator(".reason")).to_have_text(list(HEADLINES.values()))
    follow(page, "run-0")
    expect(page.locator(".failure h2")).to_have_text(HEADLINES[KERAS_ERROR])
    follow(page, "events")
    expect(page.locator("tbody pre")).to_have_text(KERAS_ERROR)
    follow(page, "logs")
    expect(page.locator(".listing")).to_have_text(KERAS_ERROR)


def test_colour_codes_and_redrawn_lines_show_as_on_a_terminal(page, shown_runs):
    bold = KERAS_ERROR.replace("the shapes differ", "\x1b[1mthe shapes differ\x1b[0m")
    Script(shown_runs, "a").begin().say("print", text="1/2\r\x1b[32m2/2").end("failed", bold)
    page.goto("/")
    expect(page.locator(".reason")).to_have_text(HEADLINES[KERAS_ERROR])
    page.goto("/#/run?run=a&tab=events")
    expect(page.locator("pre")).to_have_text([KERAS_ERROR] * 2)
    expect(page.locator("tr:has([data-event=print]) .prose")).to_have_text("2/2")


def test_prints_do_not_crowd_out_the_other_events(page, shown_runs):
    run = Script(shown_runs, "a").begin().lose_worker(0)
    for number in range(600):
        run.say("print", text=f"line {number}")
    run.end()
    assert "line 499" not in page.request.get("/api/run?run=a").text()
    page.goto("/#/run?run=a&tab=events")
    expect(page.locator("[data-event=fault]")).to_have_count(1)
    expect(page.locator("[data-event=print]")).to_have_count(100)
    expect(page.locator(".footnote")).to_contain_text("The rest are in Logs")


def test_faults_that_end_a_run_are_not_survived_and_are_drawn_at_their_step(page, shown_runs):
    run = Script(shown_runs, "a").begin().start_workers(2).train([10])
    run.lose_worker(0).train([20, 50])  # as an older run records it, with no step
    run.lose_worker(1, step=100).lose_worker(1, step=100).end("failed", "gave up")
    page.goto("/#/run?run=a")
    expect(tile(page, "Faults survived")).to_have_text("1of 3")
    expect(page.locator("[data-list=fleet] .name").last).to_contain_text("at about step 10")
    loss = chart(page, "loss")
    tick = loss.locator(".tick.x", has_text="100").get_attribute("x")
    expect(loss.locator(".event-line.fault circle").last).to_have_attribute("cx", tick)


def test_stragglers_shards_notices_audits_and_new_settings_are_marked(page, shown_runs):
    worker = {"role": "worker", "index": 2}
    run = Script(shown_runs, "a", age=70).begin().start_workers(3).train(range(1, 11))
    changes = {"train.optimizer.learning_rate": {"from": 0.01, "to": 0.001}}
    run.end("paused").begin().say("settings", step=10, changes=changes).start_workers(3)
    run.train(range(11, 21)).say("retire", role="worker", index=0, step=20, reason="a spot notice")
    run.say("retire", role="worker", index=3, step=20)  # merely not needed
    run.lose_worker(1, "an audit at step 20 found its results corrupt", step=20)
    run.train(range(21, 31)).say("straggler", slowness=3.0, node="n", **worker)
    run.say("rebalance", step=30, shards=[5, 5, 2], members=[0, 1, 2])
    with run.live():
        page.goto("/#/run?run=a")
        workers = page.locator('[data-tile="Workers"]')
        expect(workers).to_contain_text("worker 2 is 3\N{MULTIPLICATION SIGN} as slow")
        expect(page.locator(".notice h2")).to_have_text("An audit caught worker 1 at step 20")
        expect(page.locator("[data-list=fleet] tbody tr")).to_have_count(3)
        for look, text in {
            "stall": "3 times as slow",
            "rebalance": "worker 2 holds 2; workers 0, 1 hold 5 each",
            "leaving": "a spot notice",
            "audit": "found its results corrupt",
            "resumed": "Resumed after",
            "settings": "train.optimizer.learning_rate: 0.01 → 0.001",
        }.items():
            page.locator(f".mark.{look}").hover()
            expect(page.get_by_role("tooltip")).to_contain_text(text)
        chart(page, "loss").locator(".event-line.settings circle").hover()
        expect(page.get_by_role("tooltip")).to_contain_text("Settings changed at step 10")

        run.say("straggler", slowness=None, node="n", **worker)
        expect(workers).not_to_contain_text("slow")


def test_passed_audits_are_counted_and_add_no_events(page, shown_runs):
    def train_to(step, **audits):
        usage = Usage(20, {"compute": 1.0}, 0, 0)
        recorder = Recorder(run.folder, time.monotonic)
        report = Report(pid=1, step=step, activity="", logged=[], usage=usage, **audits)
        recorder.record_reports([report, report])
        recorder.flush(now=True)

    run = Script(shown_runs, "a", age=3).begin()
    audits = page.locator('[data-tile="Audits passed"] dd')
    with run.live():
        train_to(20)
        page.goto("/#/run?run=a&tab=events")
        expect(tile(page, "Step")).to_be_visible()
        expect(audits).to_have_count(0)

        train_to(40, audits_passed=3, audited=40)
        train_to(60, audits_passed=2, audited=60)
        expect(audits).to_have_text(["5or more", "last recorded at step 60"])
        run.say("rollback", step=40)
        train_to(50, audits_passed=1, audited=50)
        run.end()
    expect(audits).to_have_text(["4", "last at step 50"])
    expect(page.locator("[data-event]")).to_have_text(
        ["state", "rollback", "state", "plan", "state"]
    )


def test_a_huge_run_stays_readable_on_a_phone(phone, shown_runs):
    name = "long" * 20
    run = Script(shown_runs, name).begin(10**7, batch_size=4096).start_workers(64)
    for step in range(25_000, 10**7 + 1, 25_000):
        run.train([step]).say("checkpoint", step=step, best=None)
    run.end("failed", KERAS_ERROR)
    phone.goto("/")
    expect(phone.locator("tbody tr")).to_have_count(1)
    assert overflow(phone) == 0

    follow(phone, name)
    lanes = phone.locator(".lane .name")
    expect(lanes).to_have_text(["run", "64 workers", "checkpoints"])
    assert overflow(phone) == 0
    diamonds = phone.locator(".mark.checkpoint")
    assert 10 < diamonds.count() < 25
    diamonds.nth(3).tap()
    expect(phone.get_by_role("tooltip")).to_contain_text(re.compile(r"\d\d close together"))
    follow(phone, "Show all 64 lanes")
    expect(lanes).to_have_count(66)

    follow(phone, "events")
    expect(phone.locator("tbody pre")).to_be_visible()
    assert phone.locator("td.prose").first.bounding_box()["width"] > 300
    assert overflow(phone) == 0


def test_logs_are_in_order_and_a_progress_bar_takes_one_line(page, shown_runs):
    with Script(shown_runs, "a").begin().live() as run:
        for index in 1, 2, 10:
            run.store.append(f"logs/worker-{index}.log", b"begun\r\n10%\r\b\b\b20%\r")
        page.goto("/#/run?run=a&tab=logs")
        expect(page.locator(".logs nav a")).to_have_text([f"worker-{i}.log" for i in (1, 2, 10)])
        expect(page.locator(".listing")).to_have_text("begun 20%")
        run.store.append("logs/worker-1.log", b"100%\ndone\n")
        expect(page.locator(".listing")).to_have_text("begun 100% done")


def test_a_run_on_s3_is_followed_behind_a_token(browser, s3, monkeypatch):
    monkeypatch.setattr(ObjectStore, "pace", 0.02)
    monkeypatch.setenv(server.TOKEN, "sésame; 芝麻")
    uri = s3.uri("dashboard")
    run = Script(uri, "a", age=10).begin().train([1, 2])
    run.store.append("logs/driver.log", b"hello\n")
    with serving(uri) as client, browsing(browser, client.url) as page:
        with run.live():
            assert page.goto("/").status == 401
            page.goto(client.url)
            assert "token" not in page.url
            follow(page, "a")
            expect(page.locator(".title .badge")).to_have_text("running")
            run.train([4]).end()
        expect(chart(page, "loss").locator(".legend b")).to_have_text("0.25")
        for tab, text in {"logs": "hello", "job": "steps: 100"}.items():
            follow(page, tab)
            expect(page.locator(".listing")).to_contain_text(text)


def test_a_page_whose_server_is_gone_says_how_old_it_is(page, shown_runs):
    with Script(shown_runs, "a").begin().live():
        page.goto("/#/run?run=a")
        expect(page.locator(".title .badge")).to_have_text("running")
        page.context.set_offline(True)
        expect(page.get_by_role("status")).to_contain_text("This page is as of")


def test_names_logs_and_tracebacks_stay_text(page, shown_runs):
    name, traceback = f"{MARKUP} #&?%", f"Traceback:\n  {MARKUP}\nValueError: {MARKUP}"
    run = Script(shown_runs, name, job=f"name: {MARKUP}").begin()
    run.say("actor", role=MARKUP, index=0, pid=1, node=MARKUP).say("note", message=MARKUP)
    run.train([1, 2], lambda step: {MARKUP: step, "__proto__": 1}).end("failed", traceback)
    run.store.append(f"logs/{MARKUP}", f"\x1b[31m{MARKUP}\x1b[0m".encode())

    page.goto("/")
    follow(page, name)
    expect(page.locator(".failure pre")).to_have_text(traceback)
    expect(page.locator(".card h3")).to_contain_text([MARKUP, "__proto__"])
    for tab, where in {"events": "tbody", "job": ".listing", "logs": ".listing"}.items():
        follow(page, tab)
        expect(page.locator(where)).to_contain_text(MARKUP)
        expect(page.locator("main img")).to_have_count(0)
    expect(page.locator(".listing")).to_have_text(MARKUP)


def test_a_pause_takes_no_room_on_the_timeline(page, shown_runs):
    run = Script(shown_runs, "a").begin().train(range(1, 21)).end("paused")
    run.time += 7 * 86400
    run.begin().train(range(21, 41)).end()
    page.goto("/#/run?run=a")
    expect(page.locator("orch-timeline .tick").last).to_have_text("0:45")


def test_a_run_out_of_reach_says_so_and_keeps_what_was_read(page, shown_runs, monkeypatch):
    def gone(*_):
        raise OrchError("the cluster is gone.")

    run = Script(shown_runs, "a", age=10).begin().train([1, 2])
    assert run.folder.lease.acquire()
    page.goto("/#/compare?run=a&run=missing")
    expect(page.locator("tbody .badge")).to_have_text(["running", "unreachable"])
    expect(page.locator("tbody")).to_contain_text("There is no such run.")

    monkeypatch.setattr(DiskStore, "read_appended", gone)
    follow(page, "a")
    expect(page.locator(".notice")).to_contain_text("is gone. This page is as of")
    expect(chart(page, "loss")).to_be_visible()
    run.folder.lease.release()
