"""Noticing slow workers: moving shards away from them, naming them, and swapping them for spares.

Three things keep shards from going back and forth. A worker's speed is the median of several
windows. A move must promise, twice in a row, to save a good part of the step. And each move doubles
the wait before the next.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from statistics import median

from orchestrator.driver.balance import Balance, slowness_of
from orchestrator.driver.event_log import EventLog
from orchestrator.driver.pool import Member
from orchestrator.protocols import ShardTime

_WINDOW_SECONDS = 1.0  # at least
_WINDOW_TURNS = 2  # at least
_WINDOWS = 3
_LEAST_GAIN = 0.1  # of a step's time
_FIRST_REST = 4.0  # seconds after a move, in which there is no other
_LONGEST_REST = 600.0
_CALM_RESTS = 8  # if no move is needed for this many rests, the next rest is short again
_SLOW = 1.5  # times the median worker's time. A straggler stays one until it is back at the median.
_NEWS = 1.3  # a straggler's slowness is recorded again once it has changed by this factor
_FIRST_PATIENCE = 30.0  # seconds before a straggler is swapped. It doubles with each swap.


class Stragglers:
    def __init__(self, balance: Balance, log: EventLog, clock: Callable[[], float]) -> None:
        self.wants_move = False  # the running stretch should end, so that `counts_for` can act
        self._balance = balance
        self._log = log
        self._clock = clock
        self._counts: dict[Member, int] = {}  # of the group's workers, in the order of their ranks
        self._slowness: dict[Member, float] = {}
        self._slow_since: dict[Member, float] = {}
        self._named: dict[Member, float] = {}  # each straggler's slowness, as it was last recorded
        self._marks: dict[Member, ShardTime] = {}  # at the start of the window
        self._marked_at = clock()
        # Of each window: the seconds of a turn, and each worker's seconds for one unit of load.
        self._windows: deque[tuple[float, list[float]]] = deque(maxlen=_WINDOWS)
        self._calls_for_move = 0  # in a row. The first may come from a window that was partly slow.
        self._moved_at = -_CALM_RESTS * _LONGEST_REST
        self._rest = 0.0
        self._patience = _FIRST_PATIENCE

    def counts_for(self, group: list[Member], step: int) -> tuple[int, ...]:
        """Call this as a stretch begins. Returns each rank's count, or nothing if they are even."""
        even = self._balance.even(len(group))
        is_regrouped = list(self._counts) != group
        if is_regrouped:
            self._forget_all_but(group)
        if is_regrouped or self.wants_move:
            before = even if is_regrouped else list(self._counts.values())
            counts = self._balance.best([self._slowness.get(member, 1.0) for member in group])
            self._begin(dict(zip(group, counts, strict=True)))
            if counts != before:
                self._record_move(step)
        counts = list(self._counts.values())
        return () if counts == even else tuple(counts)

    def watch(self) -> None:
        """Call this at each tick while the group trains."""
        if len(self._counts) < 2 or not self._end_window() or len(self._windows) < _WINDOWS:
            return
        turn_seconds = median(seconds for seconds, _ in self._windows)
        by_rank = zip(*(costs for _, costs in self._windows), strict=True)
        costs = list(map(median, by_rank))
        slowness = slowness_of(costs)
        self._slowness = dict(zip(self._counts, slowness, strict=True))
        self._name_stragglers(costs, turn_seconds)

        counts, best = list(self._counts.values()), self._balance.best(slowness)
        gain = self._balance.time_of(counts, costs) - self._balance.time_of(best, costs)
        is_worth_it = gain >= _LEAST_GAIN * turn_seconds or set(slowness) == {1.0}
        is_rested = self._clock() - self._moved_at >= self._rest
        self._calls_for_move = self._calls_for_move + 1 if best != counts and is_worth_it else 0
        self.wants_move = self._calls_for_move >= 2 and is_rested

    def swap(self, has_spare: Callable[[], bool]) -> None:
        """Have a worker that has stayed slow leave, if another can take its place at once."""
        now = self._clock()
        lasting = [m for m, since in self._slow_since.items() if now - since >= self._patience]
        if lasting and not any(member.is_leaving for member in self._counts) and has_spare():
            slowest = max(lasting, key=self._slowness.__getitem__)
            slowest.pool.send_away(
                slowest, f"it stayed {self._slowness[slowest]:.1f} times as slow"
            )
            self._patience *= 2  # its replacement may be on the same slow node

    def _forget_all_but(self, group: list[Member]) -> None:
        kept = group if len(group) > 1 else []  # a lone worker has none to be slower than
        self._slowness = {m: slow for m, slow in self._slowness.items() if m in kept}
        for member in [member for member in self._slow_since if member not in kept]:
            self._clear(member)

    def _begin(self, counts: dict[Member, int]) -> None:
        self.wants_move = False
        self._calls_for_move = 0
        self._counts = counts
        self._windows.clear()
        self._marks = {}
        self._marked_at = self._clock()

    def _record_move(self, step: int) -> None:
        now = self._clock()
        was_calm = now - self._moved_at > _CALM_RESTS * self._rest
        self._rest = _FIRST_REST if was_calm else min(2 * self._rest, _LONGEST_REST)
        self._moved_at = now
        held = sorted((member.index, count) for member, count in self._counts.items())
        members, shards = map(list, zip(*held, strict=True))
        self._log.record("rebalance", step=step, shards=shards, members=members)

    def _end_window(self) -> bool:
        """The first window after a change is left out, since new shards' rows are loaded in it."""
        if self._clock() - self._marked_at < _WINDOW_SECONDS:
            return False
        now = {m: m.report.shard_time if m.report else ShardTime() for m in self._counts}
        spans = [_since(mark, now[member]) for member, mark in self._marks.items()]
        if any(0 <= span.turns < _WINDOW_TURNS for span in spans):
            return False
        self._marks = now
        self._marked_at = self._clock()
        if not spans or any(span.turns < 0 for span in spans):  # a worker was built anew
            return False
        loads = map(self._balance.load, self._counts.values())
        costs = [s.on_shards / s.turns / load for s, load in zip(spans, loads, strict=True)]
        self._windows.append((median(span.in_all / span.turns for span in spans), costs))
        return True

    def _name_stragglers(self, costs: list[float], turn_seconds: float) -> None:
        """A worker is a straggler only if, with an even share, it would hold the others up."""
        load = self._balance.load(min(self._balance.even(len(costs))))
        for (member, slow), cost in zip(self._slowness.items(), costs, strict=True):
            is_slow = slow >= _SLOW and load * (cost - cost / slow) >= _LEAST_GAIN * turn_seconds
            named = self._named.get(member, 1.0)
            if is_slow and max(slow / named, named / slow) >= _NEWS:
                self._slow_since.setdefault(member, self._clock())
                self._named[member] = slow
                self._record_slowness(member, round(slow, 1))
            elif slow <= 1 and member in self._slow_since:
                self._clear(member)

    def _clear(self, member: Member) -> None:
        del self._slow_since[member], self._named[member]
        if not member.lost:
            self._record_slowness(member, None)

    def _record_slowness(self, member: Member, slowness: float | None) -> None:
        self._log.record(
            "straggler", role=member.role, index=member.index, node=member.node, slowness=slowness
        )


def _since(mark: ShardTime, now: ShardTime) -> ShardTime:
    return ShardTime(
        now.turns - mark.turns, now.on_shards - mark.on_shards, now.in_all - mark.in_all
    )
