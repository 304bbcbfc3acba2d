"""`orch stats`: one streaming pass over a job's sources, with nothing written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import chdir
from typing import Any

from orchestrator.bundle.code import Code
from orchestrator.formats import coco, columns
from orchestrator.formats.discovery import expand
from orchestrator.protocols import Setup
from orchestrator.references import is_function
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
        counted = _counted_anyway(data.train)

        def choose(available: Sequence[str], origin: str) -> list[str]:
            chosen = columns.columns_to_read(data, code, available, origin)
            return [*chosen, *(n for n in counted if n in available and n not in chosen)]

        selection = Selection(choose, [], data, hide=defaults.hide)
        for key in "train", "eval":
            if sources := getattr(data, key):
                notes = defaults.warnings() if key == "train" else []
                named = preparer.chunks(sources, selection, None, notes.append)
                chunks = (chunk for _, chunk in named)
                statistics = gathered(chunks, [*(data.label or []), *counted])
                described = {name: each.described() for name, each in statistics.items()}
                found[key] = {"rows": next(iter(statistics.values())).rows, "columns": described}
                if notes:
                    found[key]["notes"] = notes
    return found


def _counted_anyway(sources: list[str]) -> list[str]:
    """The columns whose classes are counted even if they are no label. A transform takes COCO's."""
    is_coco = not is_function(sources[0]) and expand(sources[:1])[0].kind == "coco"
    return [coco.CLASSES] if is_coco else []
