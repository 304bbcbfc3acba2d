"""The pages of several runs, in Chromium: the list, a comparison, a sweep and a script."""

import re
import shutil
from itertools import pairwise
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.support.dashboards import Script, chart, follow, overflow, tile

pytest_plugins = ["tests.support.dashboards"]
pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"


def names(page):
    return page.locator("tbody a.name")


def drag(plot, start, end):
    plot.drag_to(plot, source_position={"x": start, "y": 50}, target_position={"x": end, "y": 50})


def test_the_list_finds_the_best_run_and_labels_every_score(page, shown_runs):
    for name, accuracies in {"a": [0.7, 0.8], "peaked": [0.9, 0.5], "c": [0.6, 0.6]}.items():
        run = Script(shown_runs, name).begin()
        for step, accuracy in enumerate(accuracies, 1):
            others = dict.fromkeys(["auc", "mae", "recall"], 0.5)
            run.evaluate(step, {"loss": 1 - accuracy, "accuracy": accuracy} | others)
        run.end()
    Script(shown_runs, "unscored").begin().train([1], lambda _: {"accuracy": 0.99}).end()
    page.goto("/")
    expect(page.locator("th", has_text="best eval")).to_have_count(5)
    for column, order in [
        ("loss last eval", ["a", "c", "peaked", "unscored"]),
        ("accuracy best eval", ["peaked", "a", "c", "unscored"]),
        ("accuracy best eval", ["c", "a", "peaked", "unscored"]),
    ]:
        page.locator("th", has_text=column).get_by_role("link").click()
        expect(names(page)).to_have_text(order)

    page.get_by_label("Filter metrics").fill("accuracy")
    labels = page.locator("th small")
    expect(labels).to_have_text(["best eval", "last eval", "last train"])
    scores = page.locator("tr", has_text="peaked").locator("td.number")
    expect(scores).to_contain_text(["0.9 step 1", "0.5 step 2"])
    expect(page.locator(".leader")).to_have_text("0.9")
    expect(page.locator("tbody tr").last.locator("td.number").nth(2)).to_have_text("0.99 step 1")


def test_back_and_a_reload_keep_the_filter_the_ticks_and_the_scroll(page, shown_runs):
    for number in range(24):
        Script(shown_runs, f"wide-{number}").begin().end("paused" if number else "cancelled")
    page.goto("/")
    page.get_by_label("Filter runs").fill("PAUSED wide")
    expect(names(page)).to_have_count(23)
    for number in 1, 2, 3:
        page.get_by_label(f"Compare wide-{number}", exact=True).check()
    scrolled = page.evaluate("scrollY")
    assert scrolled > 300
    follow(page, "wide-2")
    expect(page.locator("h1")).to_have_text("wide-2")

    for come_back in page.go_back, page.reload:
        come_back()
        expect(page.locator(":checked")).to_have_count(3)
        expect(page.get_by_label("Filter runs")).to_have_value("PAUSED wide")
        assert page.evaluate("scrollY") == scrolled

    shutil.rmtree(shown_runs / "wide-3")
    expect(page.get_by_role("link", name="Compare 2 runs")).to_be_attached()
    assert "wide-3" not in page.url


def test_a_damaged_run_is_named_above_the_others(page, shown_runs):
    Script(shown_runs, "whole").begin().end()
    Script(shown_runs, MARKUP).store.write("run.json", b"{")
    page.goto("/")
    expect(page.locator(".notice")).to_contain_text(f"{MARKUP} is not a run")
    expect(page.get_by_role("link", name="whole", exact=True)).to_be_visible()


def test_runs_overlay_and_zoom_together(page, shown_runs):
    for name, rate in {"fast": 0.1, "slow": 0.01, "other": 1}.items():
        run = Script(shown_runs, name, job=f"seed: 0\nhparams: {{lr: {rate}}}").begin(2000)
        run.train(range(1, 2001), lambda step, rate=rate: {"loss": 1 / (step * rate)}).end()
    page.goto("/")
    page.get_by_label("Compare fast").check()
    page.get_by_label("Filter runs").fill("slo")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_label("Compare slow").check()
    follow(page, "Compare 2 runs")

    loss = chart(page, "loss, in training")
    expect(loss.locator(".line")).to_have_count(2)
    expect(page.locator("tbody").last.locator("td")).to_have_text(["hparams.lr", "0.1", "0.01"])
    follow(page, "Log scale")
    expect(loss.locator(".tick.y")).to_have_text(["0.01", "0.1", "1", "10", "100"])

    drag(loss.locator("orch-plot"), 200, 300)
    expect(page).to_have_url(re.compile(r"steps=\d+-\d+"))
    expect(loss.locator(".tick.y").last).not_to_have_text("100")
    follow(page, "Zoom out")
    expect(loss.locator(".tick.y").last).to_have_text("100")


def test_the_time_axis_is_training_time_and_zooms_by_it(page, shown_runs):
    for name, (start_up, stride) in {"quick": (0, 10), "late": (600, 1)}.items():
        run = Script(shown_runs, name).say("state", state="preparing").wait(start_up)
        run.say("state", state="running").train(range(stride, 120 * stride + 1, stride)).end()
    page.goto("/#/compare?run=quick&run=late&by_time=1")
    loss = chart(page, "loss, in training")
    expect(loss.locator(".tick.x").last).to_have_text("2:00")

    drag(loss.locator("orch-plot"), 300, 400)
    expect(page).to_have_url(re.compile("seconds="))
    first, second = loss.locator(".line").all()
    expect(first).to_have_attribute("d", re.compile(r"^M[^L]*(L[^L]*){15,30}$"))
    spans = [(line.bounding_box()["x"], line.bounding_box()["width"]) for line in (first, second)]
    assert spans[0] == pytest.approx(spans[1], abs=2)


def test_agents_of_different_paces_zoom_to_the_same_environment_steps(page, shown_runs):
    for name, units in {"a": 10, "b": 100}.items():
        run = Script(shown_runs, name).begin(pace={"steps": 1, "units": units, "lead": 0})
        run.train(range(1, 1000 // units + 1)).end()
    page.goto("/#/compare?run=a&run=b&env_steps=200-600")
    lines = chart(page, "loss, in training").locator(".line")
    expect(lines).to_have_count(2)
    assert [line.get_attribute("d").count("L") for line in lines.all()] == [40, 4]
    expect(page.get_by_role("cell", name="1,000 env steps")).to_have_count(2)


def test_ten_runs_and_their_close_rates_are_told_apart(page, shown_runs):
    rates = [f"0.00100000{number}" for number in range(1, 10)] + ["0.001"]
    for number, rate in enumerate(rates):
        Script(shown_runs, f"{number}", job=f"lr: {rate}").begin().train([1, 2]).end()
    page.goto("/#/compare?" + "&".join(f"run={number}" for number in range(10)))
    expect(page.locator("td.setting")).to_have_text(rates)
    lines = chart(page, "loss, in training").locator(".line")
    styles = lines.evaluate_all(
        "all => all.map(line => getComputedStyle(line)).map(s => s.stroke + s.strokeDasharray)"
    )
    assert len(set(styles)) == 10


def test_an_open_job_tab_and_comparison_take_up_new_settings(page, shown_runs):
    Script(shown_runs, "other", job="lr: 0.1").begin().end()
    run = Script(shown_runs, "a", job="lr: 0.01").begin().train([1, 2]).end("paused")
    page.goto("/#/compare?run=a&run=other")
    expect(page.locator("td.setting")).to_have_text(["0.01", "0.1"])
    job_tab = page.context.new_page()
    job_tab.goto("/#/run?run=a&tab=job")
    expect(job_tab.locator(".listing")).to_have_text("lr: 0.01")

    run.store.write("job.yaml", b"lr: 0.001")
    run.begin().say("settings", step=2, changes={"lr": {"from": 0.01, "to": 0.001}}).end()
    expect(job_tab.locator(".listing")).to_have_text("lr: 0.001")
    expect(page.locator("td.setting")).to_have_text(["0.001 0.01 until step 2", "0.1"])


def test_a_comparison_has_the_rate_and_the_schedule_that_a_resume_set(page, shown_runs):
    job = "train: {optimizer: {learning_rate: 0.1}, schedule: {decay: cosine}}"
    changes = {
        "a": {"train.optimizer.learning_rate": {"from": None, "to": 0.5}},
        "b": {"train.schedule": {"from": {"decay": "cosine"}, "to": {"decay": "linear"}}},
    }
    for name, own in changes.items():
        run = Script(shown_runs, name, job=job).begin().train([1, 2])
        run.say("settings", step=2, changes=own).train([3]).end()
    page.goto("/#/compare?run=a&run=b")
    rates = ["0.5 unset until step 2", "0.1"]
    schedules = ["{decay: cosine}", "{decay: linear} {decay: cosine} until step 2"]
    expect(page.locator("td.setting")).to_have_text(rates + schedules)

    plot = chart(page, "loss, in training").locator("orch-plot")
    for key in "End", "ArrowUp":
        plot.press(key)
    for name in changes:
        expect(page.get_by_text(f"{name}: Settings changed at step 2")).to_be_visible()


def test_the_metrics_that_most_runs_were_evaluated_on_come_first(page, shown_runs):
    Script(shown_runs, "agent").begin().evaluate(1, {"return_mean": 9}).end()
    for name in "ab":
        Script(shown_runs, name).begin().train([1]).evaluate(1, {"clean/loss": 0.5}).end()
    page.goto("/")
    titles = page.locator("th:has(small) span")
    expect(titles).to_have_text(["clean/loss"] * 2 + ["return_mean"] * 2 + ["loss"])


def test_a_sweep_ranks_its_trials_and_leads_to_them(page, shown_runs):
    sweep = Script(shown_runs, "sweep").say("plan", steps=3, metric="accuracy", mode="max")
    for number, (state, value) in enumerate(
        [("succeeded", 0.5), ("succeeded", 0.9), ("failed", None)]
    ):
        Script(shown_runs, f"sweep/trials/{number}").begin().train([1, 2]).end(state)
        params = {"hparams.lr": 0.1**number, "hparams.hidden": [8] * number}
        ended = {"state": state, "value": value, "metrics": {}, "weights_sha256": None}
        sweep.say("trial", trial=number, params=params, scores=[0.1, value], **ended)
    sweep.end()

    page.goto("/#/run?run=sweep")
    expect(page.locator("tbody .name")).to_have_text(["trial 1", "trial 0", "trial 2"])
    expect(tile(page, "Best eval accuracy")).to_have_text("0.9")
    expect(page.locator(".tiles")).to_contain_text("end of trial 1")
    expect(page.locator("orch-parallel .line")).to_have_count(2)
    follow(page, "Compare them")
    expect(chart(page, "loss, in training").locator(".line")).to_have_count(3)
    follow(page, "sweep/1")
    expect(page).to_have_url(re.compile(quote("sweep/1", safe="")))
    expect(chart(page, "loss")).to_be_visible()


def test_a_sweeps_clock_and_its_running_trial_are_live(page, shown_runs):
    sweep = Script(shown_runs, "sweep", age=100).say("plan", steps=3, metric="loss", mode="min")
    sweep.say("state", state="running")
    sweep.say("trial", trial=0, state="running", params={"lr": 0.1}, value=None, scores=[])
    trial = Script(shown_runs, "sweep/trials/0", age=10).begin().train([10])
    with sweep.live(), trial.live():
        page.goto("/#/run?run=sweep")
        clock = page.locator('[data-tile="Time left"] .detail')
        expect(clock).to_have_text(re.compile(r"[12] min \d+ s so far"))
        expect(page.locator("tbody")).to_contain_text("step 10 of 100")
        before = clock.text_content()
        trial.train([20]).evaluate(20, {"loss": 0.25})
        expect(page.locator("tbody")).to_contain_text("step 20 of 1000.25 so far")
        expect(clock).not_to_have_text(before)


def test_eight_swept_settings_and_many_trials_fit_a_phone(phone, shown_runs):
    sweep = Script(shown_runs, "sweep").say("plan", steps=40, metric="loss", mode="min")
    for number in range(40):
        params = {f"train.optimizer.long_setting_{i}": 1e-3 + number * 1e-9 for i in range(8)}
        ended = {"state": "succeeded", "value": number, "metrics": {}, "weights_sha256": None}
        sweep.say("trial", trial=number, params=params, scores=[number], **ended)
    sweep.end()
    phone.goto("/#/run?run=sweep")
    headings = phone.locator("orch-parallel .heading", has_text="long_setting")
    expect(headings).to_have_count(8)
    boxes = [heading.bounding_box() for heading in headings.all()]
    assert all(a["x"] + a["width"] < b["x"] for a, b in pairwise(boxes))
    assert len(set(phone.locator("td:nth-child(4)").all_text_contents())) == 40
    expect(phone.locator(".lane")).to_have_count(1)
    assert overflow(phone) == 0


def test_a_script_shows_its_fits_together(page, shown_runs):
    script = Script(shown_runs, "train")
    script.folder.amend(id="train", script="")
    for number, state in enumerate(["succeeded", "paused"], 1):
        fit = Script(shown_runs, f"train/fit-{number}").begin().train([1]).lose_worker(0).train([2])
        fit.end(state)
        fit.folder.amend(id=f"train-fit-{number}", fit=number)
    script.end("paused")

    page.goto("/#/run?run=train")
    expect(page.locator("tbody .name")).to_have_text(["fit 1", "fit 2"])
    expect(page.locator("tbody .badge")).to_have_text(["succeeded", "paused"])
    expect(tile(page, "Faults survived")).to_have_text("2")
    expect(chart(page, "loss, in training").locator(".line")).to_have_count(2)
    follow(page, "fit 2")
    expect(chart(page, "loss")).to_be_visible()
    follow(page, "train")
    expect(tile(page, "Fits")).to_have_text("1of 2")
