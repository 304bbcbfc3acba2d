"""A shard's results while they are still being computed. Reading a part waits for that part."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orchestrator.formats.arrays import Array
from workers.backend.memory import on_host


@dataclass(frozen=True)
class Streamed:
    """A flat buffer. Its end is ready first, since the backward pass starts at the last layer."""

    length: int
    dtype: np.dtype[Any]
    read: Callable[[slice], Array]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, span: slice) -> Array:
        return self.read(span)


def readable(value: Any) -> Any:
    """Something that gives NumPy's slices: a `Streamed` as it is, and anything else as an array."""
    return value if isinstance(value, Streamed) else on_host(value)


def awaited(value: Any) -> Any:
    """The sparse gradients of a streamed shard are futures."""
    return value.result() if isinstance(value, Future) else value


def add_when_read(add: Callable[..., Any], left: Any, right: Any) -> Any:
    """`add(left, right)`. If either is `Streamed`, each span is added only when it is read."""
    for term in left, right:
        if isinstance(term, Streamed):
            return replace(term, read=lambda span: add(readable(left)[span], readable(right)[span]))
    return add(left, right)
