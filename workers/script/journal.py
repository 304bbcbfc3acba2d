"""The journal of a `fit`: the orders that its workers carry out, and their answers.

Orders are only ever appended, since a worker may already be waiting for its peers in any of them.
The journal begins with a snapshot of the variables. So if every worker is lost, new ones load that
snapshot and carry out the same orders again, and the script notices only a delay.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from orchestrator.channel import Channel
from workers.shipped.messages import (
    Answers,
    Follow,
    Load,
    Order,
    Orders,
    Preparation,
    Read,
    ShippedGraph,
    ShippedStep,
    Step,
    Values,
)

_CHECK_SECONDS = 0.1  # between checks that the run is still going, while the script waits


class Journal:
    """The script's thread appends and waits. Each worker is served by threads of its own."""

    def __init__(self) -> None:
        self.snapshot: Values = {}
        self._start = 1  # the position of the first order. A worker with no state is at 0.
        self._orders: list[Order] = []
        self._answers: Answers = {}
        self._step: ShippedStep | None = None
        self._graphs: list[ShippedGraph] = []
        self._warmup_step: Step | None = None
        self._is_closed = False
        lock = threading.Lock()
        self._has_orders = threading.Condition(lock)
        self._has_answers = threading.Condition(lock)

    # For the script

    def open(
        self, step: ShippedStep, graphs: list[ShippedGraph], snapshot: Values, warmup_step: Step
    ) -> None:
        """`graphs` may grow later. A new worker takes the `warmup_step` before it joins."""
        with self._has_orders:
            self._step = step
            self._graphs = graphs
            self.snapshot = snapshot
            self._warmup_step = warmup_step
            self._has_orders.notify_all()

    def append(self, orders: list[Order]) -> range:
        """Returns their positions."""
        with self._has_orders:
            first = self._start + len(self._orders)
            self._orders += orders
            self._has_orders.notify_all()
        return range(first, first + len(orders))

    def answer(self, position: int, check: Callable[[], None]) -> Any:
        """Wait for the answer to that order. `check` raises if none will come."""
        while True:
            with self._has_answers:
                if self._has_answers.wait_for(lambda: position in self._answers, _CHECK_SECONDS):
                    return self._answers[position]
            check()

    def begin_at(self, position: int, snapshot: Values) -> None:
        """Forget the earlier orders. `snapshot` is the state after them."""
        with self._has_orders:
            del self._orders[: position - self._start]
            self._start = position
            self._answers = {}
            self.snapshot = snapshot

    def close(self) -> None:
        with self._has_orders:
            self._is_closed = True
            self._has_orders.notify_all()

    # For the workers

    def serve(self, channel: Channel) -> None:
        request = channel.receive()
        with self._has_orders:
            self._has_orders.wait_for(lambda: self._step or self._is_closed)
        if not (self._step and self._warmup_step):
            return
        if not isinstance(request, Follow):
            warmup_orders: list[Order] = [Load(self.snapshot), self._warmup_step]
            channel.send(Preparation(self._step, self._graphs.copy(), warmup_orders))
            return
        has_left = threading.Event()
        arguments = channel, request, has_left
        threading.Thread(target=self._send_orders, args=arguments, daemon=True).start()
        try:
            while True:
                self._take(channel.receive())
        finally:
            with self._has_orders:
                has_left.set()
                self._has_orders.notify_all()

    def _take(self, answers: Answers) -> None:
        if not answers:  # an idle worker has been interrupted
            self.append([Read()])
        with self._has_answers:
            self._answers |= {p: answer for p, answer in answers.items() if p >= self._start}
            self._has_answers.notify_all()

    def _send_orders(self, channel: Channel, request: Follow, has_left: threading.Event) -> None:
        known_graphs = request.known_graphs
        with self._has_orders:
            position, orders = self._first_orders(request.position)
        with suppress(OSError):
            while position + len(orders) >= self._start and not has_left.is_set():
                if orders:
                    graphs = self._graphs[known_graphs:]
                    own = [o.for_worker(request.held) if isinstance(o, Step) else o for o in orders]
                    channel.send(Orders(position, own, graphs))
                    known_graphs += len(graphs)
                    position += len(orders)
                orders = self._orders_from(position, has_left)
        channel.close()

    def _orders_from(self, position: int, has_left: threading.Event) -> list[Order]:
        with self._has_orders:
            self._has_orders.wait_for(
                lambda: self._start + len(self._orders) > position or has_left.is_set()
            )
            return self._orders[position - self._start :] if position >= self._start else []

    def _first_orders(self, position: int) -> tuple[int, list[Order]]:
        """The position from which a reconnecting worker resumes, and any `Load` to begin with."""
        passed = enumerate(self._orders[: max(0, position - self._start)], self._start)
        lost = [(p, order) for p, order in passed if _has_answer(order) and p not in self._answers]
        if position < self._start or any(isinstance(order, Step) for _, order in lost):
            return self._start - 1, [Load(self.snapshot)]
        # The script appends nothing while it waits for a `Read`, so the state is still the same.
        return lost[0][0] if lost else position, []


def _has_answer(order: Order) -> bool:
    return isinstance(order, Step) or (isinstance(order, Read) and bool(order.variables))
