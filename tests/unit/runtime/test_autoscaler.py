"""What a waiting run says of the autoscaler, and which jobs may wait for it."""

from dataclasses import replace

import pytest

from orchestrator.errors import JobError
from orchestrator.runtime import launcher, ray_private, resources
from orchestrator.runtime.autoscaler import describe
from orchestrator.runtime.ray_private import AutoscalerState, LaunchFailure

GPU = {"GPU": 1, "CPU": 1}
QUIET = AutoscalerState(set(), set(), [], {}, [])
REASON = "launch failed with Failed to launch 1 nodes of type gpu with request id 1-a: "
FAILING = replace(QUIET, requested={"gpu"}, failures=[LaunchFailure("gpu", 990, REASON)])
CANT = "the autoscaler can't start a node of type gpu: "
STARTING = "the autoscaler is starting nodes of type gpu"
LOG = """
INFO Failed to launch 2 nodes of type gpu: an older error
INFO Failed to launch 1 nodes of type gpu: no quota.
INFO Failed to launch 1 nodes of type gpu-large: another type's error
"""


@pytest.mark.parametrize(
    ("state", "wanted"),
    [
        (QUIET, ""),
        (FAILING, CANT + "no quota"),
        (replace(FAILING, last_joined={"gpu": 980}), CANT + "no quota"),
        (replace(FAILING, last_joined={"gpu": 995}), STARTING),
        (replace(FAILING, booting={"gpu"}), STARTING),
        (replace(FAILING, failures=[LaunchFailure("gpu", 1, REASON)]), STARTING),
        (replace(QUIET, infeasible=[{"CPU": 64}]), ""),
        (replace(QUIET, infeasible=[GPU]), "the autoscaler can add no node for them: its types "
                                           "are too small, or at their limit"),
    ],
)  # fmt: skip
def test_the_words_for_each_state(state, wanted, tmp_path):
    (tmp_path / "monitor.log").write_text(LOG)
    assert describe(state, GPU, tmp_path / "monitor.log", 1000) == wanted


def test_without_the_log_the_cause_is_the_reported_one_or_else_its_place_is_named(tmp_path):
    log = tmp_path / "monitor.log"
    assert describe(FAILING, GPU, log, 1000) == f"{CANT}{log} on the head has the cause"
    state = replace(QUIET, failures=[LaunchFailure("gpu", 990, f"{REASON}403: Forbidden")])
    assert describe(state, GPU, log, 1000) == f"{CANT}403: Forbidden"


def test_with_no_worker_yet_a_job_waits_on_kuberay_and_is_refused_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ray_private, "autoscaler_node_types", list)
    with pytest.raises(JobError, match="asked for 4 GPU"):
        resources.check_room(GPU, 4, launcher.nodes_to_come([{}]))
    monkeypatch.setenv("RAY_USAGE_STATS_KUBERAY_IN_USE", "1")
    resources.check_room(GPU, 4, launcher.nodes_to_come([{}]))
