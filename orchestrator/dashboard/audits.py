"""The audits that a run has passed, as its `timing` events count them."""

from __future__ import annotations

from orchestrator.dashboard.parsing import Points


class PassedAudits:
    def __init__(self) -> None:
        self._stretches: list[tuple[int, int]] = []  # each one's last audited step, and its count

    def extend(self, timings: Points) -> None:
        steps = timings.usage.get("last_audited", ())
        counts = timings.usage.get("audits_passed", ())
        for step, count in zip(steps, counts, strict=False):
            if count:
                self._stretches.append((int(step), int(count)))

    def roll_back(self, step: int) -> None:
        while self._stretches and self._stretches[-1][0] > step:
            self._stretches.pop()

    def summary(self) -> dict[str, int] | None:
        if not self._stretches:
            return None
        last_step, _ = self._stretches[-1]
        return {"passed": sum(count for _, count in self._stretches), "last_step": last_step}
