"""Acting on the workers' audits: dropping a corrupt worker, and knowing how far back to go.

`workers/updaters/audit.py` computes the shards again, and finds who is at fault.
"""

from __future__ import annotations

from collections import Counter
from concurrent.futures import Future

from orchestrator.driver.pool import Member
from orchestrator.driver.provisioner import Provisioner
from orchestrator.driver.recorder import Recorder
from orchestrator.errors import JobError, OrchError, RunFailed, listed
from orchestrator.protocols import Dispute, Report
from orchestrator.runs.checkpoints import Checkpoints
from orchestrator.spec.keys import Cluster as Settings

_STRIKES = 2  # corrupt workers on one node, after which its others are left out too


class Audits:
    def __init__(self, settings: Settings, provisioner: Provisioner, recorder: Recorder) -> None:
        self.cleared = 0  # every worker that took a step up to this one has passed an audit since
        self.has_failed = False  # the checkpoints after `cleared` have yet to be discarded
        self.error: OrchError | None = None  # it ends the run, once they have been
        self._settings = settings
        self._provisioner = provisioner
        self._recorder = recorder
        self._discarding: Future[None] | None = None
        self._has_started = False
        self._diverged_at = 0  # every step up to this one is audited
        self._suspects: list[Member] = []  # of a dispute that no third worker could decide
        self._strikes = Counter[str]()  # by node
        self._failures = Counter[int]()  # by the step that was cleared

    def start_from(self, step: int) -> None:
        """None of today's workers had a part in the checkpoint that a driver begins with."""
        self.cleared = min(self.cleared, step) if self._has_started else step
        self._has_started = True

    def share_from(self, step: int) -> float:
        """The share of the steps to audit, in a stretch that begins there."""
        return 1.0 if step < self._diverged_at else self._settings.audit or 0.0

    def is_in_doubt(self, step: int) -> bool:
        return bool(self._settings.audit) and step > self.cleared

    def review(self, group: list[Member], reports: list[Report]) -> bool:
        """Act on what that group has returned from training. True if its state is spoiled."""
        if passed := max((report.audited for report in reports), default=0):
            self._blame_the_replaced(group)
            self.cleared = passed
        if dispute := next((report.dispute for report in reports if report.dispute), None):
            self.has_failed = True
            self.error = self._reason_to_give_up(dispute, group)
            if not self.error:
                self._settle(dispute, group)
        elif diverged := [report.step for report in reports if report.has_diverged]:
            self.has_failed = True
            self._doubt_steps_to(diverged[0] + 1)
        return self.has_failed

    def discard_spoiled(self, checkpoints: Checkpoints) -> None:
        """Call this at each tick while `has_failed`, before anything else can stop the run."""
        if self._discarding is None:
            self._discarding = self._recorder.link.fetch(checkpoints.discard_after, self.cleared)
        if not self._discarding.done():
            return
        self._discarding.result()
        self._discarding = None
        self.has_failed = False
        if self.error:
            raise self.error

    def _doubt_steps_to(self, step: int) -> None:
        """Once the weights are NaN, all workers agree. So only earlier steps can show a fault."""
        self._diverged_at = step
        message = (
            f"a loss is not finite at step {step}. To tell whether a worker is at fault, the steps "
            "since the last checkpoint are taken again, and each is audited."
        )
        self._recorder.record("warning", message=message)

    def _reason_to_give_up(self, dispute: Dispute, group: list[Member]) -> OrchError | None:
        self._failures[self.cleared] += 1
        names = listed(_named(group[rank]) for rank in dispute.outvoted + dispute.undecided)
        what = f"an audit at step {dispute.step} found other results on {names}"
        if caveats := self._recorder.history.caveats:
            return JobError(
                f"{what}. It can't tell whether hardware is at fault, since the run is not "
                f"reproducible: {caveats[0]} Fix that, or resume with cluster.audit set to 0.",
                "cluster.audit",
            )
        if self._failures[self.cleared] >= self._settings.max_tries:
            return RunFailed(
                f"{what}, and so have {self._settings.max_tries - 1} before it, with other "
                "workers. The hardware is faulty, or the step is not deterministic. Spoiled "
                "checkpoints are deleted, and earlier ones are kept."
            )
        return None

    def _settle(self, dispute: Dispute, group: list[Member]) -> None:
        """With no majority, all but one suspect are replaced, and the next audit decides."""
        corrupt = [group[rank] for rank in dispute.outvoted]
        suspects = [group[rank] for rank in dispute.undecided]
        if not corrupt:
            corrupt = [member for member in suspects if member in self._suspects]
        self._suspects = [] if corrupt else suspects
        for member in corrupt:
            self._convict(member, f"an audit at step {dispute.step} found its results corrupt")
        if not corrupt:
            reason = f"its results and {suspects[0]}'s differed, and no third worker could decide"
            self._provisioner.dismiss(suspects[1:], reason=reason)

    def _blame_the_replaced(self, group: list[Member]) -> None:
        """The suspect that stayed has now agreed with a new worker."""
        suspects, self._suspects = self._suspects, []
        if len(suspects) == 2 and suspects[0] in group:
            reason = f"its results were corrupt, since {suspects[0]} agrees with another worker"
            self._strike(suspects[1])
            # Its replacement has the same index, and is in the group.
            self._recorder.record(
                "fault", role="worker", index=suspects[1].index, reason=reason, is_replaced=True
            )

    def _convict(self, member: Member, reason: str) -> None:
        if not member.lost:
            member.pool.drop(member, reason)
        self._strike(member)

    def _strike(self, member: Member) -> None:
        if self.cleared:
            message = (
                f"{_named(member)} had passed its audits so far. If its fault comes and goes, it "
                f"may have spoiled a step up to {self.cleared} too: `orch verify` checks those."
            )
            self._recorder.record("warning", message=message)
        self._strikes[member.node] += 1
        has_other_nodes = any(other.node != member.node for other in member.pool.ready)
        if self._strikes[member.node] >= _STRIKES and has_other_nodes:
            self._provisioner.faulty_nodes.add(member.node)
            message = (
                f"the node {member.node} is left out, since several of its workers were corrupt."
            )
            self._recorder.record("warning", message=message)


def _named(member: Member) -> str:
    return f"{member} ({member.node})"
