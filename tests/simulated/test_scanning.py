"""One worker scans a job's streams, and all the others get its result."""

from orchestrator.errors import JobError
from tests.support.simulation import World, weights_at

STREAM = {"train": "rows.parquet", "eval": "eval.parquet", "stream": True}


def scanner_of(world):
    return next((worker for worker in world.placed if worker.doing == "scan"), None)


def test_neither_a_replacement_nor_a_new_driver_scans_again():
    world = World(data=STREAM, eval={"sidecar": True}, cluster={"workers": 3})
    world.reach(3).placed[0].kill()
    world.reach(8).start(again=True)
    assert world.finish().weights_sha256 == str(weights_at(20))
    assert world.scans == 1
    assert {each.given_scan for each in world.workers if hasattr(each, "given_scan")} == {b"scan 1"}


def test_a_scan_whose_worker_dies_is_made_again():
    world = World(data=STREAM)
    scanner_of(world.until(lambda: scanner_of(world))).kill()
    assert world.finish().weights_sha256 == str(weights_at(20))
    assert world.scans == 1 and len(world.events("fault")) == 1


def test_a_scan_that_is_refused_fails_the_run():
    def refuse(what, worker):
        raise JobError(f"the {what} was refused")

    world = World(data=STREAM)
    world.hook = refuse
    history = world.finish()
    assert (history.state, history.reason) == ("failed", "the scan was refused")
