"""`orch stats`: one streaming pass over a job's sources, with nothing written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import chdir
from typing import Any

from orchestrator.bundle.code import Code
from orchestrator.formats import coco, columns
from orchestrator.formats.discovery import expand
from orchestrator.formats.files import File
from orchestrator.protocols import Setup
from orchestrator.references import is_function
from orchestrator.spec.data import Data
from orchestrator.spec.job import Spec
from workers.data import masks
from workers.data.defaults import DefaultColumns
from workers.data.prepare import Preparer
from workers.data.selection import Selection
from workers.data.statistics import gathered
from workers.failures import reports_errors


@reports_errors
def survey(spec: Spec, code: Code, call: Callable[..., Any]) -> dict[str, Any]:
    """Column statistics of the training and evaluation rows. `data.missing` is not applied."""
    data = spec.data
    found = {}
    defaults = DefaultColumns(Setup(spec, code, attempt="", cores=1))
    with chdir(code.folder), code.imported() as load:
        preparer = Preparer(
            lambda function: call(spec, load, function), "", lambda _: None, code.folder
        )
        data = masks.by_content(preparer, data, code)
        # COCO's classes are counted even if they are no label, since a transform takes them.
        counted = [coco.CLASSES] if _coco_files(data.train[:1], data) else []

        def choose(available: Sequence[str], origin: str) -> list[str]:
            chosen = columns.columns_to_read(data, code, available, origin)
            return [*chosen, *(n for n in counted if n in available and n not in chosen)]

        selection = Selection(choose, [], data, hide=defaults.hide)
        for key, sources in data.sources().items():
            notes = defaults.warnings() if key == "train" else []
            named = preparer.chunks(sources, selection, None, notes.append)
            chunks = (chunk for _, chunk in named)
            statistics = gathered(chunks, [*(data.label or []), *counted])
            described = {name: each.described() for name, each in statistics.items()}
            if counted and coco.CLASSES in described:
                _add_empty_classes(described[coco.CLASSES], _coco_files(sources, data))
            found[key] = {"rows": next(iter(statistics.values())).rows, "columns": described}
            if notes:
                found[key]["notes"] = notes
    return found


def _coco_files(sources: list[str], data: Data) -> list[File]:
    paths = [source for source in sources if not is_function(source)]
    return [file for file in expand(paths, encoding=data.encoding) if file.kind == "coco"]


def _add_empty_classes(column: dict[str, Any], files: list[File]) -> None:
    """Give a count of 0 to each category that the files list, but that has no object."""
    counts = {name: 0 for file in files for name in coco.CocoReader(file).class_names}
    counts |= column.get("classes", {})
    column["classes"] = dict(sorted(counts.items()))
