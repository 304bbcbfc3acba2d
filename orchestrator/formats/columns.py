"""Which columns a job reads, and whether a source has them."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from orchestrator.bundle.code import Code
from orchestrator.errors import JobError, listed, nearest
from orchestrator.spec.data import Data


@dataclass(frozen=True)
class Header:
    """The columns of a file."""

    names: list[str]
    index: list[str] = field(default_factory=list)  # columns that were a data frame's index
    partitions: list[str] = field(default_factory=list)  # columns that come from folder names

    @property
    def stored(self) -> list[str]:
        """The columns that are in the file itself."""
        return [name for name in self.names if name not in self.partitions]


def spellings(wanted: Iterable[str], available: Sequence[str]) -> dict[str, str]:
    """Map each wanted name that a source has to the source's own name for that column.

    A name with no exact match takes the column that differs from it only in case and in word
    separators, provided that there is just one such column.
    """
    names = list(wanted)
    present = set(available)
    found = {name: name for name in names if name in present}
    for name in names:
        if name in present:
            continue
        alike = _similar_names(name, available)
        if len(alike) == 1 and alike[0] not in found.values():
            found[name] = alike[0]
    return found


def respelled(available: Sequence[str], wanted: Iterable[str]) -> list[str]:
    """Return a source's column names, with each wanted column spelled as the caller spells it."""
    names = {
        source_name: job_name for job_name, source_name in spellings(wanted, available).items()
    }
    return [names.get(name, name) for name in available]


def not_named(data: Data, code: Code, names: Sequence[str]) -> list[str]:
    """Return the columns among `names` that neither the job nor its transform names."""
    asked = spellings(_named_by_job(data), names).values()
    return [n for n in names if n not in asked and not transform_names(data, code, n)]


def columns_to_read(data: Data, code: Code, available: Sequence[str], origin: str) -> list[str]:
    """Return the columns that the job needs from its training rows, in the source's order."""
    # A transform may read `Price` and make `price`, so a column that it names keeps its name.
    matches = spellings(_named_by_job(data), available).items()
    wanted = [
        job_name
        for job_name, source_name in matches
        if not transform_names(data, code, source_name)
    ]
    available = respelled(available, wanted)
    present = set(available)
    for key in "label", "weight", "features":
        for index, name in enumerate(getattr(data, key) or []):
            is_mask = name.endswith("_mask") and name.removesuffix("_mask") in present
            if name not in present and not is_mask and not transform_names(data, code, name):
                raise no_such_column(name, available, origin, f"data.{key}", index)
    for key, name in data.named().items():
        if name not in present:
            raise no_such_column(name, available, origin, f"data.{key}")
    kept = [name for name in available if name not in (data.exclude or [])]
    if data.features is None and not data.transform and set(kept) <= set(data.targets):
        raise JobError(
            f"{origin} has no column left to be a feature. For a model that reconstructs its "
            "input, name the label in data.features too.",
            "data.train",
        )
    used = kept
    if data.features is not None and not data.transform:
        used = [*data.features, *data.targets]
    # A column X_mask that the source lacks is derived from X, so X must be read.
    used += [name.removesuffix("_mask") for name in used if name not in present]
    needed = {*used, *data.splitting}
    return [name for name in available if name in needed]


def require(needed: Sequence[str], available: Sequence[str], origin: str, key: str | None) -> None:
    """Raise a `JobError` if the source lacks one of the needed columns."""
    present = spellings(needed, available)
    if missing := [name for name in needed if name not in present]:
        raise no_such_column(missing[0], [n for n in available if n not in needed], origin, key)


def no_such_column(
    name: str, available: Sequence[str], origin: str, key: str | None, index: int = 0
) -> JobError:
    advice = nearest(name, available)
    if len(alike := _similar_names(name, available)) > 1:
        advice = f"Several columns match, so name one exactly: {listed(map(repr, alike))}."
    message = f"{origin} has no column {name!r}. {advice}".strip()
    return JobError(message, f"{key}.{index}" if index else key)


def transform_names(data: Data, code: Code, name: str) -> bool:
    """Return whether the job has a transform, and its code mentions this column name."""
    return bool(data.transform) and _mentions(code, name)


def _named_by_job(data: Data) -> list[str]:
    return [*(data.features or []), *data.targets, *data.named().values()]


def _similar_names(name: str, available: Sequence[str]) -> list[str]:
    return [each for each in available if _normalize_name(each) == _normalize_name(name)]


@lru_cache(1 << 16)
def _normalize_name(name: str) -> str:
    """Normalize a column name for loose matching.

    `Body Mass`, `BODY_MASS` and `bodyMass` give the same result, but `x_1_1` and `x_11` don't.
    """
    words = re.sub(r"[\s_.-]+", " ", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"(?<!\d) | (?!\d)", "", words)


def _mentions(code: Code, name: str) -> bool:
    """Return whether the code has this name as a string or as a keyword argument.

    A transform may create a column that the source lacks. If the code never mentions the name,
    the name is a typo instead. With no code to search, any name is accepted.
    """
    if not code.files:
        return True
    in_pickle = re.escape(name.encode())
    in_source = rb"""["']%b["']|\b%b=""" % (in_pickle, in_pickle)
    return any(
        re.search(in_pickle if file.endswith(".pkl") else in_source, text)
        for file, text in code.files.items()
    )
