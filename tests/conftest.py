import os
import shutil

import pytest
from hypothesis import settings

from orchestrator.core import machine

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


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
    from workers.collective import build

    return build.ensure(lambda _: None)
