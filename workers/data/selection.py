"""Which columns to take from a source, and what for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from orchestrator.errors import JobError
from orchestrator.formats.columns import Header
from orchestrator.spec.data import Data


@dataclass(frozen=True)
class Selection:
    choose: Callable[[Sequence[str], str], list[str]]  # given a source's columns, and its name
    complete: Sequence[str] | None  # the columns to which `data.missing` applies; None for all
    data: Data = field(default_factory=Data)
    may_drop: bool = True
    # Columns that are text in the training rows. In other rows, they might look like numbers.
    known_text: Sequence[str] = ()
    known_lists: Sequence[str] = ()  # columns whose lists differ in length in the training rows
    # Gives the columns of a file that `choose` is not offered, as they aren't features by default.
    hide: Callable[[Header], Sequence[str]] = lambda header: ()
    # The files were given to `eval` or `predict`, so the current format's rules list them.
    is_inference: bool = False
    is_training: bool = False
    eval_set: str = ""  # the name of the evaluation set, if it has one

    @property
    def shuffles(self) -> bool:
        return self.is_training and self.data.shuffle

    def columns_in(self, header: Header, origin: str) -> list[str]:
        hidden = self.hide(header)
        return self.choose([name for name in header.names if name not in hidden], origin)


def same_columns(before: list[str], names: list[str], origin: str) -> list[str]:
    """Refuse a file whose columns differ from those before it. Returns the first file's."""
    if before and (odd := sorted(set(before) ^ set(names))):
        has = "has" if odd[0] in names else "lacks"
        raise JobError(f"{origin} {has} a column {odd[0]!r}, unlike the files before it.")
    return before or names
