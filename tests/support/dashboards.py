"""A dashboard in this process, a browser on it, and run folders whose events a test writes itself.

This is both imported and named as a plugin, so: PYTEST_DONT_REWRITE
"""

import http.client
import json
import shutil
import threading
import time
from contextlib import contextmanager
from urllib.parse import urlencode, urlsplit

import pytest

from orchestrator.dashboard.server import Server
from orchestrator.references import child
from orchestrator.runs import events
from orchestrator.runs.folder import RunFolder
from tests.support.commands import eventually

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
PHONE = {"viewport": {"width": 375, "height": 720}, "has_touch": True, "is_mobile": True}


class Client:
    def __init__(self, url):
        self.url = url

    def request(self, path, method="GET", **headers):
        """The path is sent as it is, and no redirect is followed."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=30)
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def ask(self, what, **query):
        return self.request(f"/api/{what}?{urlencode(query)}")

    def get(self, what, **query):
        response = self.ask(what, **query)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def once(self, condition, what, **query):
        """The first answer that meets the condition."""
        return eventually(lambda: condition(answer := self.get(what, **query)) and answer, 20)


@contextmanager
def serving(location):
    server = Server(str(location))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield Client(server.url)
    finally:
        server.stop()
        thread.join()


class Script:
    """A run's folder, with a second between events."""

    def __init__(self, runs, name, job="train: {steps: 100}\n", age=3600):
        """Its first event was `age` seconds ago."""
        self.folder = RunFolder(child(str(runs), name))
        self.time = time.time() - age
        self.store = self.folder.store
        self.store.write("job.yaml", job.encode())
        about = {"format": 1, "id": f"{name}-id", "created": self.time}
        self.store.write("run.json", json.dumps(about).encode())

    def say(self, kind, **fields):
        return self._write([(kind, fields)])

    def begin(self, steps=100, **plan):
        self.say("state", state="pending", submitted=True)
        self.say("plan", steps=steps, rows=1000, shards=2, **plan)
        return self.say("state", state="running")

    def train(self, steps, metrics=lambda step: {"loss": 1 / step}):
        return self._write([("step", {"step": s, "metrics": metrics(s)}) for s in steps])

    def evaluate(self, step, metrics):
        return self.say("eval", step=step, rows=10, metrics=metrics)

    def start_workers(self, count):
        fields = {"role": "worker", "pid": 1, "node": "10.0.0.7"}
        self._write([("actor", fields | {"index": index}) for index in range(count)])
        return self.say("regroup", step=0, workers=count, members=list(range(count)))

    def lose_worker(self, index, reason="its process died", **fields):
        self.say("fault", role="worker", index=index, reason=reason, **fields)
        return self.say("state", state="recovering").say("state", state="running")

    def wait(self, seconds):
        self.time += seconds
        return self

    @contextmanager
    def live(self):
        assert self.folder.lease.acquire()
        try:
            yield self
        finally:
            self.folder.lease.release()

    def end(self, state="succeeded", reason=None):
        return self.say("state", state=state, reason=reason)

    def _write(self, batch):
        made = [
            events.event(kind, time=self.time + 1 + i, **fields)
            for i, (kind, fields) in enumerate(batch)
        ]
        events.write(self.store, made)
        self.time += len(batch)
        return self


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: while it is open, this thread can run no other event loop."""
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs `chromium` on the PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="module")
def shared_dashboard(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my runs")
    with serving(folder) as client:
        yield folder, client


@pytest.fixture
def shown_runs(shared_dashboard):
    """The folder that `page` and `phone` show. Each test finds it empty."""
    folder, client = shared_dashboard
    yield folder
    for run in folder.iterdir():
        shutil.rmtree(run)
    client.once(lambda listing: not listing["runs"] and not listing["damaged"], "runs")


@pytest.fixture
def page(browser, shared_dashboard, shown_runs):
    with browsing(browser, shared_dashboard[1].url) as page:
        yield page


@pytest.fixture
def phone(browser, shared_dashboard, shown_runs):
    with browsing(browser, shared_dashboard[1].url, **PHONE) as page:
        yield page


@contextmanager
def browsing(browser, url, **options):
    """A page that may raise no error, and load nothing from elsewhere."""
    origin = url.partition("?")[0]
    errors = []
    requests = []
    with browser.new_context(base_url=origin, reduced_motion="reduce", **options) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        yield page
    assert not [error for error in errors if "Failed to load resource" not in error], errors
    assert all(each.startswith(origin) for each in requests), requests


def chart(page, title):
    return page.locator(f'[data-chart="{title}"]')


def tile(page, name):
    return page.locator(f'[data-tile="{name}"] .value')


def follow(page, link):
    page.get_by_role("link", name=link, exact=True).click()


def overflow(page):
    """By how many pixels the page, or a tile's content, is too wide."""
    boxes = page.locator("html, .tile")
    return max(boxes.evaluate_all("all => all.map(box => box.scrollWidth - box.clientWidth)"))
