"""A job: its settings, checked, with the code and the data that they point at."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from orchestrator.api.snapshot import snapshot
from orchestrator.core import columns, jobfile, pickling
from orchestrator.core.code import Code
from orchestrator.core.errors import JobError
from orchestrator.core.jobfile import Overrides, Settings
from orchestrator.core.references import IN_RUN, absolute, is_function
from orchestrator.core.spec import Spec
from orchestrator.runtime import classes


class Job:
    """Takes the sections of a job file as keywords.

    `model`, `data.transform` and the sources may also be functions, and the sources may be
    tables, data frames or dicts of arrays. So may `rl.env`, `rl.network` and `rl.wrappers` be
    functions. Paths are relative to the working directory.
    """

    def __init__(self, **sections: Any) -> None:
        self._functions: dict[str, Callable[..., Any]] = {}  # by job key
        self._tables: dict[str, Any] = {}
        values = _plain(sections)
        if callable(sections.get("model")):
            values["model"] = self._refer("model", sections["model"])
        if isinstance(data := sections.get("data"), Mapping):
            for key in {"train", "eval", "transform"} & set(data):
                values["data"][key] = self._refer(f"data.{key}", data[key])
        if isinstance(rl := values.get("rl"), dict):
            for key in filter(lambda key: callable(rl.get(key)), ["env", "network"]):
                rl[key] = self._refer(f"rl.{key}", rl[key])
            for index, each in enumerate(
                rl["wrappers"] if type(rl.get("wrappers")) is list else []
            ):
                if callable(each):
                    rl["wrappers"][index] = self._refer(f"rl.wrappers.{index}", each)
        self._adopt(Settings(values), Path.cwd())

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], overrides: Overrides = ()) -> Self:
        """`overrides` is like `{"train.epochs": 5}`, or `["train.epochs=5"]`."""
        path = Path(path, "job.yaml") if os.path.isdir(path) else Path(path)
        folder = Path(os.path.abspath(path)).parent
        settings = jobfile.read(path).override(overrides)
        if settings.values.get("name") is None:
            settings.values["name"] = (folder.name if path.stem == "job" else path.stem)[
                :100
            ] or "job"
        job = cls.__new__(cls)
        job._functions, job._tables = {}, {}
        job._adopt(settings, folder)
        return job

    def validate(self) -> Code:
        """Check the code, the paths and the columns, running none of it. Returns the code.

        An environment that needs no code of the user's is made, to check its spaces.
        """
        with self._located():
            spec = self.spec
            named = {"model": spec.model, "data.transform": spec.data.transform or ""}
            for key in "train", "eval":
                named |= {f"data.{key}.{i}": s for i, s in enumerate(getattr(spec.data, key) or [])}
            named |= spec.rl.functions() if spec.rl else {}
            functions = {k: r for k, r in named.items() if is_function(r) and r[-4:] != ".pkl"}
            pickles = {f"{key}.pkl": pickling.dumps(f, key) for key, f in self._functions.items()}
            if spec.rl and not is_function(spec.rl.env) and ":" in spec.rl.env:
                functions["rl.env"] = spec.rl.env  # Gymnasium's MODULE:ID
            code = snapshot(self.folder, functions, pickles)
            self._check_columns(code)
            if spec.rl and {*functions, *self._functions} <= {"rl.network"}:
                classes.named("check_environment")(spec, code)
            return code

    def tables(self) -> dict[str, bytes]:
        """The rows that were given as objects, as Arrow files, by their name in the run folder."""
        import pyarrow as pa

        files = {}
        for reference, table in self._tables.items():
            with pa.ipc.new_file(sink := pa.BufferOutputStream(), table.schema) as writer:
                writer.write_table(table.unify_dictionaries(), max_chunksize=16384)
            files[reference.removeprefix(IN_RUN)] = sink.getvalue().to_pybytes()
        return files

    def __repr__(self) -> str:
        return f"Job({', '.join(f'{k}={v!r}' for k, v in self.spec.values().items())})"

    def _refer(self, key: str, value: Any) -> Any:
        """Set an object aside, and return how the settings refer to it."""
        if value is None or isinstance(value, str | os.PathLike | list | tuple):
            return _plain(value)
        if callable(value):
            self._functions[key] = value
            return f"{IN_RUN}code/{key}.pkl"
        from orchestrator.core.tables.arrays import to_table

        reference = f"{IN_RUN}data/{key.removeprefix('data.')}.arrow"
        self._tables[reference] = to_table(value, key)
        return reference

    def _adopt(self, settings: Settings, folder: Path) -> None:
        self.folder, self.places = folder, settings.places
        with self._located():
            spec = Spec.parse(settings.values)
            functions = {"model": spec.model, "data.transform": spec.data.transform}
            for key, reference in (functions | {"rl.network": spec.rl and spec.rl.network}).items():
                if reference and not is_function(reference):
                    raise JobError(
                        f"write FILE:FUNCTION, like model.py:build, not {reference!r}.", key
                    )
        self.spec = _anchored(spec, folder)

    def _check_columns(self, code: Code) -> None:
        needed: list[str] | None = None
        for key in "train", "eval":
            for origin, names in self._headers(key):
                needed = needed or columns.columns_to_read(self.spec.data, code, names, origin)
                columns.require(needed, names, origin, f"data.{key}")

    def _headers(self, key: str) -> Iterator[tuple[str, list[str]]]:
        """The columns of each source's first files. The workers check the rest, and functions."""
        from orchestrator.core.tables.files import expand
        from orchestrator.core.tables.readers import column_names

        for index, source in enumerate(getattr(self.spec.data, key) or []):
            try:
                if source in self._tables:
                    yield "the table", self._tables[source].column_names
                elif not is_function(source):
                    yield from [(file.name, column_names(file)) for file in expand([source])[:8]]
            except JobError as error:
                raise JobError(str(error), f"data.{key}.{index}") from None

    @contextmanager
    def _located(self) -> Iterator[None]:
        try:
            yield
        except JobError as error:
            raise error.located(self.places) from None


def _anchored(spec: Spec, folder: Path) -> Spec:
    """With every path made absolute."""

    def function(name: str) -> str:
        return absolute(name, folder) if is_function(name) else name

    data, rl, storage = spec.data, spec.rl, spec.cluster.storage
    spec = spec.replace("cluster", storage=storage and absolute(storage, folder))
    if rl:
        wrappers = [{function(name): given for name, given in w.items()} for w in rl.wrappers]
        network = rl.network and function(rl.network)
        return spec.replace("rl", env=function(rl.env), network=network, wrappers=wrappers)
    return spec.model_copy(update={"model": function(spec.model)}).replace(
        "data",
        train=[absolute(source, folder) for source in data.train],
        eval=data.eval and [absolute(source, folder) for source in data.eval],
        transform=data.transform and function(data.transform),
    )


def _plain(value: Any) -> Any:
    """Python's near-equivalents of YAML's values: tuples, paths, and NumPy's numbers."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if getattr(value, "shape", None) == () else value
