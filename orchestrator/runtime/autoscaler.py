"""What Ray's autoscaler is doing about a job's demand, in words."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path

from orchestrator.runtime.ray_private import AutoscalerState, GcsClient
from orchestrator.runtime.resources import Resources

_RECENT = 120  # seconds for which a failure is shown. While it lasts, the autoscaler repeats it.
_LOG_TAIL = 1 << 20  # bytes


class Autoscaler:
    def __init__(self, gcs: GcsClient) -> None:
        self._gcs = gcs
        self._log = Path(gcs.head_session_folder(), "logs", "monitor.log")

    def news(self, bundle: Resources) -> str:
        return describe(self._gcs.autoscaler_state(), bundle, self._log, time.time())


def describe(state: AutoscalerState, bundle: Resources, log: Path, now: float) -> str:
    """An empty string if there is nothing to say.

    The words hold no time, count or id, since each change of a run's reason is an event.
    """
    recent = {
        failure.node_type: failure
        for failure in state.failures
        if failure.time > max(now - _RECENT, state.last_joined.get(failure.node_type, 0))
    }
    failing = sorted(recent.keys() - state.booting)
    if failing:
        node_type = failing[0]
        cause = _cause_in_log(log, node_type) or _cause_in_status(recent[node_type].reason)
        cause = cause or f"{log} on the head has the cause"
        return f"the autoscaler can't start a node of type {node_type}: {cause:.400}".rstrip(".")
    if starting := sorted(state.requested | state.booting):
        return f"the autoscaler is starting nodes of type {' and '.join(starting)}"
    if dict(bundle) in state.infeasible:
        return "the autoscaler can add no node for them: its types are too small, or at their limit"
    return ""


def _cause_in_status(reason: str) -> str:
    """Only KubeRay's provider puts a cause there, after the id of the request."""
    return " ".join(re.sub(r"^.*? with request id \S*:", "", reason).split())


def _cause_in_log(log: Path, node_type: str) -> str:
    """A cloud's own error, such as a quota, reaches only the autoscaler's log."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_TAIL))
            text = file.read().decode(errors="replace")
    except OSError:  # the driver is not on the head
        return ""
    causes = re.findall(rf"Failed to launch \d+ nodes of type {re.escape(node_type)}: (.+)", text)
    return causes[-1].strip() if causes else ""
