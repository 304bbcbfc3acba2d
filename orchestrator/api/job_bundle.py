"""A checked job with its code and tables, which can be started on any machine."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING

from orchestrator.bundle import shipment
from orchestrator.bundle.code import Code
from orchestrator.bundle.shipment import ARCHIVE, Shipment
from orchestrator.errors import JobError
from orchestrator.protocols import RUN_FORMAT, Files
from orchestrator.references import is_uri
from orchestrator.remote import wire
from orchestrator.runs.folder import GIVEN, RunFolder
from orchestrator.spec import jobfile
from orchestrator.spec.job import Spec
from orchestrator.spec.sections import Values

if TYPE_CHECKING:
    from orchestrator.api.job import Job


@dataclass(frozen=True)
class JobBundle:
    spec: Spec
    code: Code
    places: dict[str, str]  # where each key was set
    given: Values  # the settings before any default, from which a sweep makes its trials
    tables: Mapping[str, bytes]  # by their names in the run
    archive: bytes = b""  # of the code and the local data, if the job is sent to a cluster
    sources: list[str] = field(default_factory=list)  # the sources of rows that the archive has

    @classmethod
    def of(cls, job: Job, run_format: int = RUN_FORMAT) -> JobBundle:
        code = job.validate(run_format=run_format)
        return cls(job.spec, code, job.places, job.given, job.tables(run_format))

    @classmethod
    def to_send(cls, job: Job, run_format: int = RUN_FORMAT) -> JobBundle:
        code = job.validate(open_uris=False, run_format=run_format)
        bundle = cls(job.spec, code, job.places, job.given, job.tables(run_format))
        _refuse_local_streams(job)
        uploads = bundle.uploads(run_format)
        sizes = {source: sum(files.values()) for source, files in uploads.items()}
        wire.check_size(sizes | {name: len(data) for name, data in bundle.tables.items()})
        paths = (path for files in uploads.values() for path in files)
        archive = shipment.pack(paths, bundle.code.paths())
        return replace(bundle, archive=archive, sources=list(uploads))

    def uploads(self, run_format: int = RUN_FORMAT) -> dict[str, dict[str, int]]:
        """For each source on this machine's disk, the size of each of its files."""
        from orchestrator.formats import inventory

        spec, folder = self.spec, self.code.folder
        return {
            source: {
                path: os.path.getsize(path)
                for path in inventory.files_of(source, spec, folder, run_format)
            }
            for source in filter(inventory.is_local, spec.sources().values())
        }

    def shipment(self, folder: RunFolder) -> Shipment | None:
        return Shipment.of(self.archive, self.sources, folder.location) if self.archive else None

    def create_run(self, folder: RunFolder, id_: str, spec: Spec) -> None:
        """Write a new run folder. Any files there belong to a run that never took a step."""
        for name in set(folder.store.names()) & folder.CONTENTS:
            folder.store.delete(name)
        asked = self.spec.train
        chosen = [f"train.{key}" for key in ("shards", "threads") if getattr(asked, key) is None]
        folder.create(id_, spec, self.code, self.places, chosen)
        for name, data in self.tables.items():
            folder.store.write(name, data)
        if spec.sweep:
            folder.store.write(GIVEN, jobfile.dump(self.given).encode())
        if shipped := self.shipment(folder):
            folder.store.write(ARCHIVE, self.archive)
            shipped.write(folder.store)

    def packed(self) -> Files:
        about = {"code": asdict(replace(self.code, files={})), "places": self.places,
                 "sources": self.sources}  # fmt: skip
        return {
            "about": json.dumps(about).encode(),
            "spec": jobfile.dump(self.spec.values()).encode(),
            "given": jobfile.dump(self.given).encode(),
            "archive": self.archive,
            **{f"code/{name}": text for name, text in self.code.files.items()},
            **{f"tables/{name}": data for name, data in self.tables.items()},
        }

    @classmethod
    def unpacked(cls, files: Mapping[str, bytes]) -> JobBundle:
        def under(folder: str) -> Files:
            return {k.removeprefix(folder): v for k, v in files.items() if k.startswith(folder)}

        about = json.loads(files["about"])
        spec, given = (jobfile.load(files[name].decode()) for name in ("spec", "given"))
        code = Code(**about["code"] | {"files": under("code/")})
        return cls(Spec.parse(spec), code, about["places"], given, under("tables/"),
                   files["archive"], about["sources"])  # fmt: skip


def _refuse_local_streams(job: Job) -> None:
    data = job.spec.data
    for index, source in enumerate(data.train if data.stream else []):
        if not is_uri(source):
            message = (
                "a stream is read in place, and the cluster can't see this machine's disk. Put the "
                "files in a bucket, or name a disk that all its nodes mount as file:///PATH."
            )
            raise JobError(message, f"data.train.{index}").located(job.places)
