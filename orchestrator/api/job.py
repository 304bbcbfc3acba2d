"""A job: its settings, checked, with the code and the data that they point at."""

from __future__ import annotations

import copy
import math
import os
import re
import tempfile
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from orchestrator.api import presets, sources
from orchestrator.bundle import inclusion, pickling, requirements
from orchestrator.bundle.code import Code
from orchestrator.bundle.snapshot import snapshot
from orchestrator.errors import JobError
from orchestrator.protocols import RUN_FORMAT
from orchestrator.references import IN_RUN, absolute, is_function
from orchestrator.runs.folder import RunFolder
from orchestrator.runtime import classes
from orchestrator.spec import jobfile
from orchestrator.spec.job import Spec
from orchestrator.spec.jobfile import Overrides, Settings
from orchestrator.spec.keys import Shipping
from orchestrator.spec.schedules import Schedule
from orchestrator.spec.sections import Values

_ROWS = re.compile(r"(data|problems\.\d+)\.(train|eval)|data\.eval\.[^.]*[^.\d][^.]*")
_FUNCTIONS = re.compile(
    rf"model|data\.transform|{_ROWS.pattern}|rl\.(env|network|agent|wrappers\.\d+)"
    r"|train\.(callbacks|objective|(schedule|schedules\.\w+)\.decay)"
)


class Job:
    """Takes the sections of a job file as keywords.

    Wherever a file has FILE:FUNCTION, this takes a function too; and a source may be a table, a
    data frame or a dict of arrays. Paths are relative to the working directory.
    """

    def __init__(self, **sections: Any) -> None:
        self._load(Settings(_plain(sections)), Path.cwd(), has_tables=True)

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], overrides: Overrides = ()) -> Self:
        """`overrides` is like `{"train.epochs": 5}`, or `["train.epochs=5"]`."""
        path = Path(path, "job.yaml") if os.path.isdir(path) else Path(path)
        folder = Path(os.path.abspath(path)).parent
        settings = jobfile.read(path).override(overrides)
        if settings.values.get("name") is None:
            name = folder.name if path.stem == "job" else path.stem
            settings.values["name"] = name[:100] or "job"
        job = cls.__new__(cls)
        job._load(settings, folder, has_tables=False)
        return job

    def validate(self, *, open_uris: bool = True, run_format: int = RUN_FORMAT) -> Code:
        """Check the code, the paths and the columns, running none of it. Returns the code.

        An environment that needs no code of the user's is made, to check its spaces. Without
        `open_uris`, data at a URI is left to the workers, who may be the only ones to reach it.
        `run_format` is that of the run which the job goes on with, and selects how files are read.
        """
        with self._located():
            spec = self.spec
            functions = {k: name for k, name in spec.functions().items() if name[-4:] != ".pkl"}
            pickles = {f"{key}.pkl": pickling.dumps(f, key) for key, f in self._functions.items()}
            if spec.rl and not is_function(spec.rl.env) and ":" in spec.rl.env:
                functions["rl.env"] = spec.rl.env  # Gymnasium's MODULE:ID
            code = snapshot(
                self.folder, functions, pickles, *self._shipping(), bool(spec.environment.pip)
            )
            sources.check(spec, code, self._tables, open_uris, run_format)
            self._read_pretrained(run_format)
            is_own = any(re.match(r"rl\.(env|wrap)", key) for key in functions | pickles)
            if spec.rl and not is_own and not spec.environment.pip:
                classes.named("check_environment")(spec, code)
            return code

    def stats(self) -> dict[str, Any]:
        """What `orch stats --json` prints: of each source, its rows and each column's figures."""
        if self.spec.kind != "data":
            raise JobError("only a job with a data section has columns to describe.")
        code = self.validate()
        with self._located(), tempfile.TemporaryDirectory(prefix="orch-") as scratch:
            folder = RunFolder(scratch)
            for name, data in self.tables().items():
                folder.store.write(name, data)
            found: dict[str, Any] = classes.named("survey")(
                self.spec.located(folder.locate),
                code,
                lambda *given: classes.named("call_source")(*given),
            )
            return found

    def without_sweep(self) -> Self:
        job = copy.copy(self)
        job.spec = self.spec.model_copy(update={"sweep": None})
        return job

    def tables(self, run_format: int = RUN_FORMAT) -> Mapping[str, bytes]:
        """What a run keeps beside the code, by name: rows given as objects, and `init_from`."""
        import pyarrow as pa

        files: dict[str, bytes] = {}
        for reference, table in self._tables.items():
            with pa.ipc.new_file(sink := pa.BufferOutputStream(), table.schema) as writer:
                writer.write_table(table.unify_dictionaries(), max_chunksize=16384)
            files[reference.removeprefix(IN_RUN)] = sink.getvalue().to_pybytes()
        pretrained: Any = self._read_pretrained(run_format)  # ChainMap only writes to the first
        return ChainMap(files, pretrained)

    def __repr__(self) -> str:
        return f"Job({', '.join(f'{k}={v!r}' for k, v in self.spec.values().items())})"

    def _shipping(self) -> tuple[list[str], list[str]]:
        """The patterns to include, and those to exclude. The job's own data is never code."""
        spec, asked = self.spec, self.spec.code or Shipping()
        data = [os.path.relpath(s, self.folder) for s in spec.sources().values() if s[0] == "/"]
        files = [path for path in data if os.path.isfile(self.folder / path)]
        return (
            [*(asked.include or []), *requirements.wheels(spec.environment.pip or [])],
            [*(asked.exclude or []), *map(inclusion.exactly, files)],
        )

    def _read_pretrained(self, run_format: int) -> Mapping[str, bytes]:
        """Read `init_from` only once, since the run that it names may still be training."""
        if not (source := self.spec.init_from):
            return {}
        if run_format not in self._pretrained:
            from orchestrator.formats import pretrained

            # A run of format 1 kept only the layers, and the same job must give the same file.
            files = pretrained.packed(source, with_summary=run_format > 1)
            self._pretrained[run_format] = files
        return self._pretrained[run_format]

    def _load(self, settings: Settings, folder: Path, has_tables: bool) -> None:
        self.folder, self.places, self._has_tables = folder, settings.places, has_tables
        self._functions: dict[str, Callable[..., Any]] = {}  # by job key
        self._tables: dict[str, Any] = {}
        self._pretrained: dict[int, Mapping[str, bytes]] = {}  # by run format
        with self._located():
            presets.resolve(settings.values, folder)
            requirements.resolve(settings.values, folder)
            # The settings, with no default filled in.
            self.given: Values = self._extract_objects(settings.values, "")
            self.spec = parsed(self.given, folder)
            for key, each in (self.spec.sweep.space if self.spec.sweep else {}).items():
                for value in each.corners:
                    self._check_sweep_value(key, value)
                if each.kind in ("uniform", "log_uniform"):  # its ends may happen to be integers
                    inside = each.corners[0] + (each.corners[1] - each.corners[0]) / math.pi
                    self._check_sweep_value(key, inside, " For whole numbers, use int_uniform.")

    def _check_sweep_value(self, key: str, value: Any, advice: str = "") -> None:
        """Check that the job is valid with this one value from a sweep's range."""
        values = Settings(self.given).override({key: value, "sweep": None}).values
        try:
            if key.count(".") == 1 and key.startswith("hparams."):  # for the names of its set
                presets.resolve(values, self.folder)
            parsed(self._extract_objects(values, ""), self.folder)
        except JobError as error:
            message = f"with {value!r:.40}: {error.located({})}{advice}"
            raise JobError(message, f"sweep.space.{key}") from None

    def _extract_objects(self, value: Any, key: str, section: Any = None) -> Any:
        """Move functions and tables out of the settings, and leave references in their place."""
        if callable(value) and _FUNCTIONS.fullmatch(key):
            self._functions[key] = value
            return f"{IN_RUN}code/{key}.pkl"
        if self._has_tables and _ROWS.fullmatch(key) and _is_table(value, key, section):
            import pyarrow as pa

            from orchestrator.formats.datasets import tables_of, unused_weights

            for warning in unused_weights(value, key, section or {}):
                warnings.warn(warning, stacklevel=2)
            reference = f"{IN_RUN}data/{key.removeprefix('data.')}.arrow"
            self._tables[reference] = pa.concat_tables(
                tables_of(value, key), promote_options="permissive"
            )
            return reference
        if isinstance(value, dict):
            return {
                k: self._extract_objects(v, f"{key}.{k}".lstrip("."), value)
                for k, v in value.items()
            }
        if isinstance(value, list):
            return [self._extract_objects(item, f"{key}.{i}") for i, item in enumerate(value)]
        return value

    @contextmanager
    def _located(self) -> Iterator[None]:
        try:
            yield
        except JobError as error:
            raise error.located(self.places) from None


def parsed(values: Values, folder: Path) -> Spec:
    """Check the settings, and make every path absolute."""

    def function(name: str) -> str:
        return absolute(name, folder) if is_function(name) else name

    def moved(schedule: Schedule) -> Schedule:
        return schedule.model_copy(update={"decay": function(schedule.decay)})

    if "script" in values:
        raise JobError("a job has no script. To run one, use `orch run SCRIPT`.", "script")
    spec = Spec.parse(values).located(lambda source: absolute(source, folder))
    rl, train, storage = spec.rl, spec.train, spec.cluster.storage
    named = {
        "data.transform": spec.data.transform,
        "train.callbacks": train.callbacks,
        "train.objective": train.objective,
    }
    if rl:
        named |= {"rl.network": rl.network, "rl.agent": rl.agent}
    for key, name in named.items():
        if name and not is_function(name):
            raise JobError(f"write FILE:FUNCTION, like model.py:build, not {name!r}.", key)

    spec = spec.replace("cluster", storage=storage and absolute(storage, folder)).replace(
        "train",
        callbacks=train.callbacks and function(train.callbacks),
        objective=train.objective and function(train.objective),
        schedule=train.schedule and moved(train.schedule),
        schedules=train.schedules and {name: moved(s) for name, s in train.schedules.items()},
    )
    if train.rate_changes:
        changes = [
            change.model_copy(update={"schedule": change.schedule and moved(change.schedule)})
            for change in train.rate_changes
        ]
        spec = spec.replace("train", rate_changes=changes)
    if spec.init_from:
        spec = spec.replace("init_from", path=absolute(spec.init_from.path, folder))
    if rl:
        wrappers = [{function(name): given for name, given in w.items()} for w in rl.wrappers]
        own = {k: function(name) for k in ("env", "network", "agent") if (name := getattr(rl, k))}
        return spec.replace("rl", wrappers=wrappers, **own)
    spec = spec.replace("data", transform=spec.data.transform and function(spec.data.transform))
    return spec.model_copy(update={"model": function(spec.model)})


def _is_table(rows: Any, key: str, section: Values) -> bool:
    """A dict may also be a problem's pair of text files, or named evaluation sets."""
    if isinstance(rows, dict) and key.startswith("problems"):
        return "target" in section and not any(isinstance(each, str) for each in rows.values())
    if isinstance(rows, dict) and key == "data.eval":
        return not any(map(_is_source, rows.values()))
    return not isinstance(rows, str | list | None)


def _is_source(value: Any) -> bool:
    """Is this a file's name, a function, a table or a dataset, and so no mere column?"""
    is_table = isinstance(value, dict) or hasattr(value, "columns")
    return is_table or isinstance(value, str) or callable(value) or hasattr(value, "element_spec")


def _plain(value: Any) -> Any:
    """Python's near-equivalents of YAML's values: tuples, paths, and NumPy's numbers."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if getattr(value, "shape", None) == () else value
