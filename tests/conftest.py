import gc
import os
import shutil
import sys

import pytest
from hypothesis import settings

from orchestrator import machine
from tests.support.commands import events_of
from tests.support.trial import Trial
from workers.backend import device

device.prefer_onednn()  # as a worker does: runs in this process are compared with theirs, by bits
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests run in two processes. Those that share a costly fixture go to the same one."""
    assert "ray" not in sys.modules, "no test file may import Ray, before its settings are made"
    for item in items:
        shared = [name for name in ("pool", "undisturbed") if name in item.fixturenames]
        item.add_marker(pytest.mark.xdist_group([*shared, item.path.stem][0]))


def pytest_runtest_logfinish():
    """Free what a test has left, and spare later collections from scanning what remains.

    `fit` leaves `tf.data` iterators in cycles. Freeing one can block for as long as it has lived.
    """
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Atari's bindings would report the frozen objects as leaks


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """A fresh data cache, beside the machine's own Horovod build."""
    cache = tmp_path_factory.mktemp("cache")
    (cache / "horovod").symlink_to(machine.cache("horovod"))
    os.environ["ORCH_CACHE"] = str(cache)
    os.environ.pop("RAY_ADDRESS", None)
    yield cache
    shutil.rmtree(cache)


@pytest.fixture(scope="session")
def horovod(private_cache):
    """Built before any test that has a time limit needs it."""
    from workers.comm import build

    return build.ensure(lambda _: None)


@pytest.fixture
def trial(tmp_path, horovod):
    with Trial(tmp_path) as trial:
        trial.set("slow")
        yield trial


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    with Trial(tmp_path_factory.mktemp("undisturbed")) as trial:
        status = trial.json(*trial.submit("cluster.workers=1"))
        status["losses"] = [event["metrics"] for event in events_of(trial.handle, "step")]
        return status


@pytest.fixture
def train(tmp_path):
    from tests.support.inline import Trainer

    return Trainer(tmp_path)


@pytest.fixture
def turns(monkeypatch):
    """The loop is tried after two steps. This lists how many steps each of its calls took."""
    from workers.programs import looping, step_loop

    taken, call = [], step_loop.StepLoop.__call__

    def counted(loop, stacked):
        taken.append(len(rows := call(loop, stacked)))
        return rows

    monkeypatch.setattr(step_loop.StepLoop, "__call__", counted)
    for name, value in {"_TRIAL_SECONDS": 0, "_TRIAL_STEPS": 2, "_LONGEST_TURN": 1e3}.items():
        monkeypatch.setattr(looping, name, value)
    return taken
