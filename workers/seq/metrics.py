"""The metrics of a sequence job, from sums that shards and steps add to."""

from __future__ import annotations

import math

from orchestrator.formats.arrays import Array
from orchestrator.protocols import Metrics

# The vector of sums holds the total loss, and then these for each problem. "surprise" is the
# negative log-likelihood, "right" counts correct tokens, and "places" counts positions.
SUMS = ("loss", "surprise", "tokens", "right", "top5", "rows", "right_rows", "padding", "places")


def sum_names(has_experts: bool) -> tuple[str, ...]:
    return (*SUMS, "balance") if has_experts else SUMS


class TokenMetrics:
    def __init__(self, problems: list[str], has_experts: bool = False) -> None:
        self._problems = problems
        self._names = sum_names(has_experts)
        self.size = 1 + len(problems) * len(self._names)

    def losses(self, sums: Array) -> dict[int, float]:
        """The loss per token of each problem that had any tokens."""
        rows = enumerate(sums[1:].reshape(-1, len(self._names)))
        return {problem: self._means(totals)["loss"] for problem, totals in rows if totals.any()}

    def metrics(self, sums: Array) -> Metrics:
        """The metrics over all tokens, and as PROBLEM/METRIC for each problem that had any."""
        rows = sums[1:].reshape(-1, len(self._names))
        metrics = self._means(rows.sum(0))
        for problem, totals in zip(self._problems, rows, strict=True):
            if totals.any():
                metrics |= {f"{problem}/{name}": v for name, v in self._means(totals).items()}
        return metrics

    def _means(self, sums: Array) -> Metrics:
        totals = dict(zip(self._names, sums.tolist(), strict=True))

        def ratio(part: str, whole: str) -> float:
            return float(totals[part] / totals[whole]) if totals[whole] else math.nan

        of_experts = {"balance_loss": ratio("balance", "tokens")} if "balance" in totals else {}
        return {
            "loss": ratio("loss", "tokens"),
            "accuracy": ratio("right", "tokens"),
            "top5_accuracy": ratio("top5", "tokens"),
            "sequence_accuracy": ratio("right_rows", "rows"),
            "perplexity": math.exp(min(ratio("surprise", "tokens"), 700)),
            "padding": ratio("padding", "places"),
            **of_experts,
        }
