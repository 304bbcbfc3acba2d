"""Reading a run's charts in Chromium, with a mouse, a finger and the keyboard."""

import math
import re

import pytest
from playwright.sync_api import expect

from tests.support.dashboards import Script, chart, follow, tile

pytest_plugins = ["tests.support.dashboards"]
pytestmark = pytest.mark.slow


def spiky_run(runs):
    run = Script(runs, "a", age=30_000).begin(20_000)
    run.train(range(1, 20_001), lambda step: {"loss": 87.65 if step == 12_345 else 1 / step}).end()


def position_of(plot, step):
    """Where a step is on a plot whose axis goes from 0 to 20,000."""
    first, *_, last = (float(tick.get_attribute("x")) for tick in plot.locator(".tick.x").all())
    return first + (last - first) * step / 20_000


def test_a_spike_reads_as_its_own_step_and_value(page, shown_runs):
    spiky_run(shown_runs)
    tooltip = page.get_by_role("tooltip")
    plot = chart(page, "loss").locator("orch-plot")
    for option, average in {"": "mean of 3", "&smooth=1": "smoothed"}.items():
        page.goto(f"/#/run?run=a{option}")
        expect(chart(page, "loss").locator(".footnote")).to_contain_text("the band")
        for height in 35, 140:
            plot.hover(position={"x": position_of(plot, 12_345) + 2, "y": height})
            expect(tooltip.locator("strong")).to_have_text("step 12,345")
            expect(tooltip.locator("b").first).to_have_text("87.65")
            expect(tooltip.locator(".row").last).to_contain_text(average)


def test_a_tap_shows_a_value_until_the_next_one(phone, shown_runs):
    spiky_run(shown_runs)
    phone.goto("/#/run?run=a")
    plot = chart(phone, "loss").locator("orch-plot")
    expect(plot.locator(".tick.x").last).to_have_text("20K")
    plot.tap(position={"x": position_of(plot, 12_345), "y": 60})
    tooltip = phone.get_by_role("tooltip")
    expect(tooltip).to_contain_text("87.65")
    box = tooltip.bounding_box()
    assert 0 <= box["x"] <= 375 - box["width"]
    chart(phone, "loss").locator("h3").tap()
    expect(tooltip).to_be_hidden()


def test_the_keyboard_reads_and_zooms(page, shown_runs):
    run = Script(shown_runs, "a").begin().train(range(1, 101), lambda step: {"loss": 2 * step})
    run.evaluate(50, {"loss": 7}).end()
    page.goto("/#/run?run=a")
    tooltip = page.get_by_role("tooltip")
    page.get_by_role("link", name="Training time").focus()
    page.keyboard.press("Tab")
    for key, text in [
        ("ArrowLeft", "step 100train200eval, at step 507"),
        ("ArrowLeft", "step 99train198"),
        ("PageUp", "step 89train178"),
        ("ArrowDown", "step 50eval7train100"),
    ]:
        page.keyboard.press(key)
        expect(tooltip).to_contain_text(text)
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("steps=45-55"))

    page.locator("orch-timeline").press("Home")
    expect(tooltip).to_contain_text("pending")


def test_a_nan_is_shown_and_marked_and_a_zero_leaves_the_axis_logarithmic(page, shown_runs):
    losses = {1: 100, 2: 0, 3: math.inf, 4: 1, 5: 0.01, 6: math.nan}
    run = Script(shown_runs, "a").begin().train(losses, lambda step: {"loss": losses[step]})
    run.end("failed", "the loss became NaN")
    page.goto("/")
    expect(page.locator("td .alarm")).to_have_text("NaN")
    follow(page, "a")
    loss = chart(page, "loss")
    expect(tile(page, "Last train loss")).to_have_text("NaN")
    expect(loss.locator(".legend b")).to_have_text("NaN")
    expect(loss.locator(".not-finite")).to_have_count(2)
    follow(page, "Log scale")
    expect(loss.locator(".tick.y")).to_have_text(["0.01", "0.1", "1", "10", "100"])
    expect(loss.locator(".footnote")).to_contain_text("Values of 0 or less")


def test_evaluation_sets_share_a_chart_and_metrics_can_be_filtered(page, shown_runs):
    run = Script(shown_runs, "a").begin().train([1, 2, 4])
    run.evaluate(2, {"clean/loss": 0.3, "noisy/loss": 0.6, "noisy/accuracy": 0.7})
    best = {"step": 2, "metric": "noisy/accuracy", "value": 0.7}
    run.say("checkpoint", step=2, best=best).end()
    page.goto("/#/run?run=a")
    expect(tile(page, "Best eval noisy/accuracy")).to_have_text("0.7")
    expect(chart(page, "loss").locator(".legend span")).to_have_text(
        ["train0.25at step 4", "eval clean0.3at step 2", "eval noisy0.6at step 2"]
    )
    page.get_by_label("Filter metrics").press_sequentially("acc through")
    expect(page.locator("[data-chart] h3")).to_have_text(["accuracy", "Throughput"])


def test_returns_replay_and_staleness(page, shown_runs):
    def metrics(step):
        played = {"replay_fill": step / 40} | ({"return_mean": step} if step % 2 else {})
        return played | {"staleness": 1.5, "staleness_max": 3}

    run = Script(shown_runs, "a").begin(
        20, env_steps=300, pace={"steps": 2, "units": 20, "lead": 100}
    )
    run.train(range(1, 21), metrics)
    run.say("eval", step=20, rows=5, metrics={"return_mean": 475, "env_steps": 300}).end()
    page.goto("/#/run?run=a")
    expect(tile(page, "Env step")).to_have_text("300of 300")
    expect(tile(page, "Throughput")).to_have_text("10env steps/s")
    expect(page.locator(".not-finite")).to_have_count(0)  # a step may end no episode
    for title, legend in {
        "return_mean": ["exploring19at env step 280", "greedy475at env step 300"],
        "Staleness, in steps": ["max3", "mean1.5"],
        "Replay fill": ["full50%"],
    }.items():
        expect(chart(page, title).locator(".legend span")).to_contain_text(legend)

    page.goto("/")
    expect(page.locator("td.number small")).to_have_text(
        ["env step 300", "env step 300", "env step 280"]
    )
