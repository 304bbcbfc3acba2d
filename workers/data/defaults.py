"""Which columns are features when the job names none.

By default, Hive partition columns are features, and a pandas index is not. But a model may have
been written for the columns as they are stored in the files: with the index, and without the
partitions. If the default columns don't fit the model, it gets the stored ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from orchestrator.errors import JobError, listed
from orchestrator.formats import columns, libsvm, readers, webdataset
from orchestrator.formats.columns import Header
from orchestrator.formats.discovery import expand
from orchestrator.protocols import Setup
from orchestrator.references import is_function
from workers.data.summary import Summary

T = TypeVar("T")


@dataclass(frozen=True)
class _SecondTry(Setup):
    """A setup that asks for the stored columns."""

    misfit: str = ""  # the error that the default columns caused


class DefaultColumns:
    def __init__(self, setup: Setup, headers: Callable[[], list[Header]] | None = None) -> None:
        """`headers` gives those of the training files, if they are known without reading any."""
        self._headers = headers or self._first_headers
        self._setup = setup
        self._data = setup.spec.data
        self._misfit = setup.misfit if isinstance(setup, _SecondTry) else ""
        self._as_stored = bool(self._misfit or self._data.features) or setup.run_format == 1

    def hide(self, header: Header) -> Sequence[str]:
        """The columns of a training file that are not to be read."""
        if self._trained_on is not None:
            optional = self._not_named_in_job([*header.index, *header.partitions])
            return [name for name in optional if name not in self._trained_on]
        return self._not_named_in_job(header.partitions if self._as_stored else header.index)

    @property
    def added(self) -> list[str]:
        """The partitions that are read although the job doesn't name them."""
        return [] if self._as_stored else self._optional.partitions

    @property
    def has_choice(self) -> bool:
        if self._as_stored or self._setup.summary is not None or self._data.stream:
            return False
        return bool(self._optional.index or self._optional.partitions)

    def warnings(self) -> list[str]:
        if self._as_stored and not self._misfit:
            return []
        # Nobody expects a tar shard's keys, or libsvm's query ids, to be a feature.
        keys = webdataset.KEY, libsvm.QUERY
        index = listed(repr(name) for name in self._optional.index if name not in keys)
        partitions = listed(map(repr, self._optional.partitions))
        if not self._misfit:
            notes = []
            if index:
                notes.append(
                    f"{index} is a pandas index, so it is left out. To use it, set data.features."
                )
            if partitions:
                notes.append(
                    f"the partition column {partitions}, from the folders' names, is a feature. To "
                    "choose the columns yourself, set data.exclude or data.features."
                )
            return notes
        choices = []
        if index:
            choices.append(f"the pandas index {index} is a feature")
        if partitions:
            choices.append(f"the partition column {partitions} is left out")
        return [
            f"{' and '.join(choices)}, since the job only works that way. To choose the columns "
            f"yourself, set data.features. The other way fails with: {self._misfit}"
        ]

    @cached_property
    def _trained_on(self) -> set[str] | None:
        summary = self._setup.summary
        return None if summary is None else set(Summary.from_files(summary).sample)

    @cached_property
    def _optional(self) -> Header:
        """Index and partition columns that the job doesn't name."""
        index: dict[str, None] = {}
        partitions: dict[str, None] = {}
        for header in self._headers():
            index |= dict.fromkeys(self._not_named_in_job(header.index))
            partitions |= dict.fromkeys(self._not_named_in_job(header.partitions))
        return Header([*index, *partitions], list(index), list(partitions))

    def _first_headers(self) -> list[Header]:
        """The header of each source's first file."""
        sources = [source for source in self._data.train if not is_function(source)]
        return [readers.header(expand([s], encoding=self._data.encoding)[0]) for s in sources]

    def _not_named_in_job(self, names: Sequence[str]) -> list[str]:
        return columns.not_named(self._data, self._setup.code, names)


def with_fitting_columns(build: Callable[[Setup], T], setup: Setup) -> T:
    """Build a task on the default columns or, if they don't fit its model, on the stored ones."""
    try:
        return build(setup)
    except (JobError, LookupError, TypeError, ValueError) as error:
        # All workers must choose the same columns, so one worker's I/O error must not decide it.
        if isinstance(error.__context__, OSError) or not DefaultColumns(setup).has_choice:
            raise
        misfit = error
    reason = " ".join(str(misfit).split())[:300] or repr(misfit)
    try:
        return build(_SecondTry(**vars(setup), misfit=reason))
    except (JobError, LookupError, TypeError, ValueError) as error:
        if isinstance(error.__context__, OSError):
            raise
        raise misfit from misfit.__cause__
