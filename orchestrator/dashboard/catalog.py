"""The runs under one location.

A name from a request is only ever looked up in this catalog, and never turned into a path.
"""

from __future__ import annotations

import re

from orchestrator.api.finding import get_run, survey
from orchestrator.api.run import Run
from orchestrator.dashboard.background import Refresher
from orchestrator.dashboard.confined import confine
from orchestrator.dashboard.reader import RunReader
from orchestrator.errors import JobError
from orchestrator.runs.folder import RunFolder

_SHORT_WAIT = 0.5  # seconds that a request waits for a read, before it answers with older data
_FIRST_WAIT = 5  # seconds that a request waits if there is no older data
_SLOW_REFRESH = 5  # seconds between reads of things that seldom change, such as an ended run


class RunCatalog:
    def __init__(self, location: str) -> None:
        self._root = RunFolder(location)
        self.location = self._root.location
        self.damaged: list[str] = []  # what is wrong with each run that can't be opened
        self._runs: dict[str, RunReader] = {}
        self._trials: dict[tuple[RunReader, int], RunReader] = {}
        self._listing = Refresher(self._list)

    @property
    def problem(self) -> str | None:
        """Why the list of runs may be incomplete, or None."""
        return self._listing.problem if self._listing.has_answered else "it is slow to answer."

    def all(self) -> list[RunReader]:
        _refresh_and_wait(self._listing, self._root.store.pace)
        readers = list(self._runs.values())
        _refresh_together(readers)
        return readers

    def find(self, name: str) -> RunReader | None:
        """Look up a run by its name, or a trial by "SWEEP/NUMBER"."""
        run, is_trial, number = name.partition("/")
        is_known = run in self._runs
        self._listing.start(_SLOW_REFRESH if is_known else 0)
        self._listing.wait(0 if is_known else _FIRST_WAIT)
        if (reader := self._runs.get(run)) is None or not is_trial:
            return reader
        return self._trial(reader, int(number)) if re.fullmatch(r"[0-9]{1,9}", number) else None

    def name_of(self, run_id: str) -> str | None:
        return next((name for name, each in self._runs.items() if each.about["id"] == run_id), None)

    def fits_of(self, script: RunReader) -> list[RunReader]:
        _refresh_and_wait(self._listing, self._root.store.pace)
        readers = [each for each in self._runs.values() if each.script_id == script.about["id"]]
        _refresh_together(readers)
        return sorted(readers, key=lambda each: each.about["fit"])

    def trials_of(self, sweep: RunReader, numbers: list[int]) -> dict[int, RunReader]:
        """Return those of the trials that have a folder yet."""
        trials = {number: reader for number in numbers if (reader := self._trial(sweep, number))}
        _refresh_together(list(trials.values()))
        return trials

    def refresh(self, reader: RunReader) -> None:
        _refresh_and_wait(reader.refresher, reader.folder.store.pace)

    def _list(self) -> None:
        found: dict[str, RunReader] = {}
        runs, self.damaged = survey(self.location)
        for run in runs or _as_single_run(self.location):
            is_ambiguous = _folder_name(run) in found or run.folder.is_fit
            name = run.id if is_ambiguous else _folder_name(run)
            if folder := confine(run.folder, self.location):
                fresh = RunReader(name, folder, run.folder.about)
                known = self._runs.get(name)
                found[name] = known if known and known.source == fresh.source else fresh
        self._runs = found
        kept = set(found.values())
        self._trials = {
            (sweep, number): trial
            for (sweep, number), trial in self._trials.copy().items()
            if sweep in kept
        }

    def _trial(self, sweep: RunReader, number: int) -> RunReader | None:
        if not sweep.has_trial(number):
            self.refresh(sweep)
        if (sweep, number) not in self._trials and sweep.has_trial(number):
            folder = confine(sweep.folder.trial(number), sweep.folder.location)
            if folder and folder.exists():
                self._trials[sweep, number] = RunReader(
                    f"{sweep.name}/{number}", folder, folder.about
                )
        return self._trials.get((sweep, number))


def _refresh_together(readers: list[RunReader]) -> None:
    for reader in readers:
        reader.refresher.start(_SLOW_REFRESH if reader.has_ended else reader.folder.store.pace)
    for reader in readers:
        reader.refresher.wait(_SHORT_WAIT)


def _refresh_and_wait(refresher: Refresher, max_age: float) -> None:
    refresher.start(max_age)
    refresher.wait(_SHORT_WAIT if refresher.has_answered else _FIRST_WAIT)


def _as_single_run(location: str) -> list[Run]:
    """The location may be one run's own folder, and not a folder of runs."""
    try:
        return [get_run(location)]
    except JobError:
        return []


def _folder_name(run: Run) -> str:
    path = run.output.partition("?")[0] if "://" in run.output else run.output
    return path.rstrip("/").rpartition("/")[2]
