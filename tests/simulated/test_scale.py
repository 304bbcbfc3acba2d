"""What grows with the number of workers, in counts and not in seconds."""

import cProfile
import pstats
from operator import is_

from orchestrator.driver.pool import Member
from tests.support.crowd import Crowd


def calls_for_each(workers):
    crowd = Crowd(workers, epoch=8)
    with cProfile.Profile() as profile:
        crowd.driver.run()
    history = crowd.folder.history()
    assert (history.state, history.recoveries) == ("succeeded", 1)
    return pstats.Stats(profile).total_calls / workers


def test_the_drivers_work_for_each_worker_stays_flat_through_a_fault(monkeypatch):
    monkeypatch.setattr(Member, "__eq__", lambda *both: is_(*both))  # so searches of lists count
    assert calls_for_each(200) < 1.3 * calls_for_each(20)
