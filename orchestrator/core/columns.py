"""Which columns a job reads, and whether a source has them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from orchestrator.core.code import Code
from orchestrator.core.data import Data
from orchestrator.core.errors import JobError, nearest


def columns_to_read(data: Data, code: Code, available: Sequence[str], origin: str) -> list[str]:
    """The columns that the job needs of its training rows, in the source's order."""
    present = set(available)
    for key in "label", "weight", "features":
        for index, name in enumerate(getattr(data, key) or []):
            is_mask = name.endswith("_mask") and name.removesuffix("_mask") in present
            if (
                name not in present
                and not is_mask
                and not (data.transform and _mentions(code, name))
            ):
                raise no_such_column(name, available, origin, f"data.{key}", index)
    for key, name in data.named().items():
        if name not in present:
            raise no_such_column(name, available, origin, f"data.{key}")
    kept = [name for name in available if name not in (data.exclude or [])]
    if data.features is None and not data.transform and set(kept) <= set(data.targets):
        raise JobError(
            f"{origin} has no column left to be a feature. For a model that learns to give its "
            "input back, name the label in data.features too.",
            "data.train",
        )
    used = kept if data.features is None or data.transform else [*data.features, *data.targets]
    used += [name.removesuffix("_mask") for name in used if name not in present]
    return [name for name in available if name in {*used, *data.splitting}]


def require(needed: Sequence[str], available: Sequence[str], origin: str, key: str | None) -> None:
    present = set(available)
    if missing := [name for name in needed if name not in present]:
        raise no_such_column(missing[0], [n for n in available if n not in needed], origin, key)


def no_such_column(
    name: str, available: Sequence[str], origin: str, key: str | None, index: int = 0
) -> JobError:
    message = f"{origin} has no column {name!r}. {nearest(name, available)}".strip()
    return JobError(message, f"{key}.{index}" if index else key)


def _mentions(code: Code, name: str) -> bool:
    """A transform may make a column. Unless its code spells the name, that is a typo instead."""
    spelt = re.escape(name.encode())
    return not code.files or any(
        re.search(
            spelt if file.endswith(".pkl") else rb"""["']%b["']|\b%b=""" % (spelt, spelt), text
        )
        for file, text in code.files.items()
    )
