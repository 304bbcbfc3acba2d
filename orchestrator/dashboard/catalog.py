"""The runs under one location. A name is only ever looked up here, never made into a path."""

from __future__ import annotations

import time

from orchestrator.api.finding import get_run, list_runs
from orchestrator.api.run import Run
from orchestrator.core.folder import RunFolder
from orchestrator.dashboard.background import Refresher
from orchestrator.dashboard.confined import confine
from orchestrator.dashboard.reader import Reader

_GLANCE = 0.5  # seconds that the list waits for slow runs, before it shows what it last knew
_PATIENCE = 5  # seconds that a page waits, when it has nothing else to show
_SETTLED = 5  # seconds between looks at what seldom changes


class Catalog:
    def __init__(self, location: str) -> None:
        self._root = RunFolder(location)
        self._runs: dict[str, Reader] = {}
        self._trials: dict[tuple[Reader, int], Reader] = {}
        self.listing = Refresher(self._list)

    @property
    def location(self) -> str:
        return self._root.location

    def all(self) -> list[Reader]:
        self.listing.start(max(1, self._root.store.pace))
        self.listing.wait(_GLANCE if self._runs else _PATIENCE)
        readers, deadline = list(self._runs.values()), time.monotonic() + _GLANCE
        for reader in readers:
            reader.refresher.start(_SETTLED if reader.has_ended else reader.folder.store.pace)
        for reader in readers:
            reader.refresher.wait(deadline - time.monotonic())
        return readers

    def find(self, name: str) -> Reader | None:
        """A run by its name, or a trial by "SWEEP/NUMBER"."""
        run, is_trial, number = name.partition("/")
        is_known = run in self._runs
        self.listing.start(_SETTLED if is_known else 0)
        self.listing.wait(0 if is_known else _PATIENCE)
        if (reader := self._runs.get(run)) is None or not is_trial:
            return reader
        return self._trial(reader, int(number)) if number.isdecimal() else None

    def refresh(self, reader: Reader) -> None:
        reader.refresher.start(reader.folder.store.pace)
        reader.refresher.wait(_PATIENCE)

    def _list(self) -> None:
        runs = [get_run(self.location)] if self._root.exists() else list_runs(self.location)
        self._runs = {reader.name: reader for run in runs if (reader := self._reader(run))}
        listed = set(self._runs.values())
        self._trials = {key: it for key, it in self._trials.copy().items() if key[0] in listed}

    def _reader(self, run: Run) -> Reader | None:
        name = run.output.partition("?")[0] if "://" in run.output else run.output
        name = name.rstrip("/").rpartition("/")[2]
        known = self._runs.get(name)
        if known and known.about == run.folder.about:  # or another run has taken its place
            return known
        folder = confine(run.folder, self.location)
        return folder and Reader(name, folder, run.folder.about)

    def _trial(self, sweep: Reader, number: int) -> Reader | None:
        if not sweep.has_trial(number):
            self.refresh(sweep)
        if (sweep, number) not in self._trials and sweep.has_trial(number):
            folder = confine(sweep.folder.trial(number), sweep.folder.location)
            if folder and folder.exists():
                self._trials[sweep, number] = Reader(f"{sweep.name}/{number}", folder, folder.about)
        return self._trials.get((sweep, number))
