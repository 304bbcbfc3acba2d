"""How long the dashboard takes to open a run of a million events, cold, in Chromium."""

import json
import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, sync_playwright

EVENTS, ROUNDS, BOUND = 1_000_000, 5, 2.0
EVAL_EVERY, FAULT_EVERY, SPIKE = 200, 100_100, 654_321  # steps
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def events() -> Iterator[dict[str, Any]]:
    """A long run that logs every step, at full precision, and loses a worker now and then."""
    noise, now, step = random.Random(0), time.time() - 86400, 0

    def event(kind: str, **fields: Any) -> dict[str, Any]:
        return {"time": now, "event": kind, **fields}

    def metrics(spread: float) -> dict[str, float]:
        loss = (0.2 + 2 / (1 + step / 5e4)) * noise.lognormvariate(0, spread)
        return {"loss": 9.0 if step == SPIKE else loss, "accuracy": math.exp(-loss / 2)}

    yield event("attempt", number=1)
    for role, index in ("driver", 0), *(("worker", each) for each in range(4)):
        yield event("actor", role=role, index=index, pid=4000 + index, node="10.0.0.1")
    yield event("plan", steps=EVENTS, rows=10**6, batch_size=256, shards=4)
    yield event("regroup", step=0, workers=4)
    yield event("state", state="running")
    while True:
        step, now = step + 1, now + noise.uniform(0.04, 0.06)
        yield event("step", step=step, metrics=metrics(0.1) | {"learning_rate": 1 / (1e3 + step)})
        if step % EVAL_EVERY == 0:
            seconds = {"data": 0.4, "compute": 7.5, "exchange": 1.5, "waiting": noise.random()}
            memory = {"peak_memory": 9 * 10**8, "peak_gpu_memory": 0}
            yield event("timing", step=step, steps=EVAL_EVERY, seconds=seconds, **memory)
            yield event("eval", step=step, rows=10**4, metrics=metrics(0.02))
            yield event("checkpoint", step=step, best=None)
        if step % FAULT_EVERY == 0:
            worker = {"role": "worker", "index": noise.randrange(4)}
            yield event("fault", **worker, reason="its process died")
            yield event("actor", **worker, pid=step, node="10.0.0.1")
            yield event("regroup", step=step, workers=4)


def write_run(folder: Path) -> None:
    folder.mkdir()
    (folder / "run.json").write_text(json.dumps({"format": 1, "id": "long", "created": 0}))
    with (folder / "events.jsonl").open("w") as file:
        for _, event in zip(range(EVENTS - 1), events(), strict=False):
            file.write(json.dumps(event) + "\n")
        file.write(json.dumps({"time": event["time"], "event": "state", "state": "paused"}) + "\n")


def open_cold(browser: Browser, runs: str) -> float:
    """With a new server and an empty browser cache: from asking for the page to its curves."""
    command = [sys.executable, "-m", "orchestrator.cli", "dashboard", "--port", "0", runs]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            page = browser.new_page()
            assert server.stdout
            url, began = server.stdout.readline().decode().strip(), time.monotonic()
            page.goto(f"{url}#/run?run=long")
            page.evaluate(PAINTED)
            seconds = time.monotonic() - began
            ticks = page.locator("[data-chart=loss] .tick.y").all_text_contents()
            assert max(map(float, ticks)) >= 8, f"the spike is not on the chart: {ticks}"
            page.close()
            return seconds
        finally:
            server.terminate()


PAINTED = """async () => {
  const frame = () => new Promise(requestAnimationFrame);
  while (!document.querySelector("[data-chart=loss] path.line")) await frame();
  await frame();
}"""


def main() -> None:
    with tempfile.TemporaryDirectory() as runs, sync_playwright() as playwright:
        write_run(Path(runs, "long"))
        size = os.path.getsize(Path(runs, "long/events.jsonl"))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        times = sorted(open_cold(browser, runs) for _ in range(ROUNDS))
    median = statistics.median(times)
    print(f"{EVENTS:,} events, {size / 1e6:.0f} MB: {median:.2f} s", end=" ")
    print(f"(the median of {ROUNDS}, from {times[0]:.2f} to {times[-1]:.2f})")
    if median >= BOUND:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
