"""The dashboard in Chromium: against a live run, and against folders written for the purpose."""

import re
import shutil
import signal
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from orchestrator.errors import OrchError
from orchestrator.storage.store import DiskStore
from tests.support.dashboards import Script, serving

pytestmark = pytest.mark.slow

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs `chromium` on the PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser, tmp_path):
    """Of a dashboard over `tmp_path`. It may raise no error, and load nothing from elsewhere."""
    with serving(tmp_path) as client, browser.new_context(base_url=client.url) as context:
        page, errors, requests = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        yield page
        assert not [error for error in errors if "Failed to load resource" not in error]
        assert all(url.startswith(client.url) for url in requests)


def chart(page, title):
    return page.locator(f'[data-chart="{title}"]')


def tile(page, name):
    return page.locator(f'[data-tile="{name}"] .value')


def follow(page, link):
    page.get_by_role("link", name=link, exact=True).click()


def test_a_live_run_that_loses_a_worker(page, trial):
    page.goto("/")
    expect(page.get_by_text("No runs yet")).to_be_visible()
    trial.orch(*trial.submit(), "--detach")
    follow(page, "run")
    page.evaluate("window.wasNeverReloaded = true")
    trial.running(workers=2)

    expect(page.locator(".title .badge")).to_have_text("running")
    expect(tile(page, "Time left")).to_have_text(re.compile(r"\d+ s"))
    curve = chart(page, "loss").locator(".c0 .line")
    with page.expect_response(re.compile("cursor=")) as poll:
        expect(curve).not_to_have_attribute("d", curve.get_attribute("d"))
    assert not poll.value.json()["whole"]
    expect(page.locator("[data-lane=checkpoints] ~ .mark.checkpoint").first).to_be_visible()

    trial.signal(signal.SIGKILL, "worker", 1)
    expect(tile(page, "Faults survived")).to_have_text("1")
    expect(page.locator(".crossing.regroup").nth(1)).to_be_attached()
    expect(page.locator(".lane .name")).to_have_text(
        ["run", "driver", "worker 0", "worker 1", "checkpoints"]
    )
    page.locator(".mark.fault").hover()
    expect(page.get_by_role("tooltip")).to_contain_text("Lost worker 1")

    trial.handle.pause()
    step = trial.handle.wait(120).step
    expect(page.locator(".title .badge")).to_have_text("paused")
    expect(tile(page, "Step")).to_have_text(f"{step}of 1,000")
    expect(chart(page, "Throughput")).to_contain_text("rows/s")
    expect(chart(page, "Step time").locator(".area")).to_have_count(4)
    for tab, text in {
        "checkpoints": f"checkpoints/step-{step}",
        "events": "lost worker 1",
        "logs": "threads",
        "job": "batch_size: 48",
    }.items():
        follow(page, tab)
        expect(page.locator("main")).to_contain_text(text)
    assert page.evaluate("window.wasNeverReloaded")


def test_names_logs_and_tracebacks_stay_text(page, tmp_path):
    name, traceback = f"{MARKUP} #&?%", f"Traceback:\n  {MARKUP}\nValueError: {MARKUP}"
    run = Script(tmp_path, name, job=f"name: {MARKUP}").begin()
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


def test_returns_replay_and_staleness(page, tmp_path):
    def metrics(step):
        played = {"return_mean": step if step % 2 else None, "replay_fill": step / 40}
        return played | {"staleness": 1.5, "staleness_max": 3}

    run = Script(tmp_path, "a").begin(
        20, env_steps=300, pace={"steps": 2, "units": 20, "lead": 100}
    )
    run.train(range(1, 21), metrics)
    run.say("eval", step=20, rows=5, metrics={"return_mean": 475, "env_steps": 300}).end()
    page.goto("/#/run?run=a")
    expect(tile(page, "Env step")).to_have_text("300of 300")
    for title, legend in {
        "return_mean": ["exploring19", "greedy475"],
        "Throughput": ["env steps/s10"],
        "Staleness, in steps": ["max3", "mean1.5"],
        "Replay fill": ["full50%"],
    }.items():
        expect(chart(page, title).locator(".legend span")).to_have_text(legend)


def test_a_pause_takes_no_room_on_the_timeline(page, tmp_path):
    run = Script(tmp_path, "a").begin().train(range(1, 21)).end("paused")
    run.time += 7 * 86400
    run.begin().train(range(21, 41)).end()
    page.goto("/#/run?run=a")
    expect(page.locator("orch-timeline .tick").last).to_have_text("0:45")


def test_runs_overlay_and_zoom_together(page, tmp_path):
    for name, rate in {"fast": 0.1, "slow": 0.01, "other": 1}.items():
        run = Script(tmp_path, name, job=f"seed: 0\nhparams: {{lr: {rate}}}").begin(2000)
        run.train(range(1, 2001), lambda step, rate=rate: {"loss": 1 / (step * rate)}).end()
    page.goto("/")
    page.get_by_label("Compare fast").check()
    page.get_by_label("Filter").fill("slo")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_label("Compare slow").check()
    follow(page, "Compare 2 runs")

    loss = chart(page, "loss, in training")
    expect(loss.locator(".line")).to_have_count(2)
    expect(page.locator("tbody").last.locator("td")).to_have_text(["hparams.lr", "0.1", "0.01"])
    follow(page, "Log scale")
    expect(loss.locator(".tick.y")).to_have_text(["0.01", "0.1", "1", "10", "100"])

    plot = loss.locator("orch-plot")
    plot.drag_to(plot, source_position={"x": 200, "y": 50}, target_position={"x": 300, "y": 50})
    expect(page).to_have_url(re.compile(r"steps=\d+-\d+"))
    expect(loss.locator(".tick.y").last).not_to_have_text("100")
    follow(page, "Zoom out")
    expect(loss.locator(".tick.y").last).to_have_text("100")


def test_a_sweep_ranks_its_trials_and_leads_to_them(page, tmp_path):
    sweep = Script(tmp_path, "sweep").say("plan", steps=3, metric="accuracy", mode="max")
    for number, (state, value) in enumerate(
        [("succeeded", 0.5), ("succeeded", 0.9), ("failed", None)]
    ):
        Script(tmp_path, f"sweep/trials/{number}").begin().train([1, 2]).end(state)
        params = {"hparams.lr": 0.1**number, "hparams.hidden": [8] * number}
        ended = {"state": state, "value": value, "metrics": {}, "weights_sha256": None}
        sweep.say("trial", trial=number, params=params, scores=[0.1, value], **ended)
    sweep.end()

    page.goto("/#/run?run=sweep")
    expect(page.locator("tbody .name")).to_have_text(["trial 1", "trial 0", "trial 2"])
    expect(tile(page, "Best accuracy")).to_have_text("0.9")
    expect(page.locator("orch-parallel .line")).to_have_count(2)
    follow(page, "Compare them")
    expect(chart(page, "loss, in training").locator(".line")).to_have_count(3)
    follow(page, "sweep/1")
    expect(page).to_have_url(re.compile(quote("sweep/1", safe="")))
    expect(chart(page, "loss")).to_be_visible()


def test_a_script_leads_to_its_fits(page, tmp_path):
    script = Script(tmp_path, "train")
    script.folder.amend(id="train", script="")
    for number, state in enumerate(["succeeded", "paused"], 1):
        fit = Script(tmp_path, f"train/fit-{number}").begin().train([1, 2])
        fit.end(state)
        fit.folder.amend(id=f"train-fit-{number}", fit=number)
    script.end("paused")

    page.goto("/#/run?run=train")
    expect(page.locator("tbody .name")).to_have_text(["train-fit-1", "train-fit-2"])
    expect(page.locator("tbody .badge")).to_have_text(["succeeded", "paused"])
    follow(page, "train-fit-2")
    expect(chart(page, "loss")).to_be_visible()


def test_a_run_out_of_reach_says_so_and_keeps_what_was_read(page, tmp_path, monkeypatch):
    def gone(*_):
        raise OrchError("the cluster is gone.")

    run = Script(tmp_path, "a").begin().train([1, 2])
    assert run.folder.lease.acquire()
    page.goto("/#/compare?run=a&run=missing")
    expect(page.locator("tbody .badge")).to_have_text(["running", "unreachable"])
    expect(page.locator("tbody")).to_contain_text("There is no such run.")

    monkeypatch.setattr(DiskStore, "read_appended", gone)
    follow(page, "a")
    expect(page.locator(".notice")).to_contain_text("the cluster is gone.")
    expect(chart(page, "loss")).to_be_visible()
    run.folder.lease.release()


def test_a_damaged_run_is_named_above_the_others(page, tmp_path):
    Script(tmp_path, "whole").begin().end()
    Script(tmp_path, MARKUP).store.write("run.json", b"{")
    page.goto("/")
    expect(page.locator(".notice")).to_contain_text(f"{MARKUP} is not a run")
    expect(page.get_by_role("link", name="whole", exact=True)).to_be_visible()


def test_a_straggler_is_named_while_it_is_slow(page, tmp_path):
    worker = {"role": "worker", "index": 2, "node": "10.0.0.7"}
    run = Script(tmp_path, "slow").begin().say("actor", pid=1, **worker).train(range(1, 9))
    run.say("straggler", slowness=3.0, **worker)
    assert run.folder.lease.acquire()
    page.goto("/")
    follow(page, "slow")
    workers = page.locator('[data-tile="Workers"]')
    expect(workers).to_contain_text("worker 2 is 3\N{MULTIPLICATION SIGN} as slow")
    expect(page.locator('[data-lane="worker 2"] ~ .mark.stall')).to_be_visible()
    run.say("straggler", slowness=None, **worker)
    expect(workers).not_to_contain_text("slow")
    run.folder.lease.release()
