"""The `data` section of a job: where its rows are, and what each column is for."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from orchestrator.references import IN_RUN, is_function
from orchestrator.spec.media import AudioFormat, ImageFormat
from orchestrator.spec.schedules import DECAYS, Schedule
from orchestrator.spec.sections import (
    BytesOrZero,
    Count,
    Flag,
    Rules,
    Section,
    Text,
    Texts,
    Weight,
    one_item,
    written_as,
)

CATEGORIES = ("category", "one_hot")
_MISSING_RULES = ("error", "drop", "mean", "zero", "keep")
_DTYPE_ALIASES = {"str": "string", "text": "string", "categorical": "category", "int32": "int",
           "int64": "int", "float32": "float", "float64": "float"}  # fmt: skip


def eval_key(name: str) -> str:
    """The key of an evaluation set, within the `data` section."""
    return f"eval.{name}" if name else "eval"


def _check_missing_rule(value: Any) -> Any:
    for each in value.values() if isinstance(value, dict) else [value]:
        if each not in _MISSING_RULES and type(each) not in (int, float):
            raise ValueError(
                f"Input should be {', '.join(_MISSING_RULES)} or a number; or one for each column"
            )
    return value


@written_as({"type": "array"})
def _key_by_class_name(value: Any) -> Any:
    """Key per-class values by the class as text. A list is for the classes 0, 1, 2 and so on."""
    if isinstance(value, dict):
        return {str(key): each for key, each in value.items()}
    if isinstance(value, list):
        return {str(index): each for index, each in enumerate(value)}
    return value


def _text_codec(name: str) -> str:
    try:
        "".encode(name)  # also refuses the codecs that are not for text, such as base64
    except (LookupError, ValueError):
        raise ValueError(
            "Input should be a text encoding that Python knows, such as cp1251 or shift_jis"
        ) from None
    return name


@written_as(one_item)
def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _distinct_columns(mapping: dict[str, Any]) -> list[Any]:
    """List the columns in a mapping's values, in order. They are unchecked, so maybe unhashable."""
    columns = []
    for value in mapping.values():
        for name in value if isinstance(value, list) else [value]:
            if name not in columns:
                columns.append(name)
    return columns


@written_as({"enum": list(_DTYPE_ALIASES)})
def _from_dtype_alias(name: Any) -> Any:
    return _DTYPE_ALIASES.get(name, name) if isinstance(name, str) else name


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool) or str(value).lower() in ("yes", "no", "on", "off")


def _check_set_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w-]{0,99}", name):
        raise ValueError("Input should be a set's name, of letters, digits, _ and -")
    return name


Dtype = Annotated[
    Literal["string", "category", "one_hot", "int", "float"],
    BeforeValidator(_from_dtype_alias),
]


class Image(ImageFormat):
    columns: Texts | None = None  # by default, those that hold images or their paths
    # Columns whose pixels are class ids. By default, this is inferred from the loss and the files.
    masks: Annotated[list[Text], BeforeValidator(_as_list)] | None = None


class Audio(AudioFormat):
    columns: Texts | None = None  # by default, those that hold audio files or their paths


Chance = Annotated[
    Annotated[Weight, Tag("<number>")] | Annotated[Schedule, Tag("<schedule>")],
    Discriminator(lambda v: "<number>" if isinstance(v, int | float) else "<schedule>"),
]
Balance = Annotated[
    Annotated[Flag, Tag("<flag>")] | Annotated[dict[str, Chance], Tag("<classes>")],
    Discriminator(lambda v: "<classes>" if isinstance(v, dict) else "<flag>"),
    BeforeValidator(_key_by_class_name),
]
ClassWeight = Annotated[
    Annotated[Literal["balanced"], Tag("<word>")] | Annotated[dict[str, Weight], Tag("<classes>")],
    Discriminator(lambda v: "<classes>" if isinstance(v, dict) else "<word>"),
    BeforeValidator(_key_by_class_name),
]
Length = Annotated[Count, Field(le=1 << 24)]
MaxLength = Annotated[
    Annotated[Length, Tag("<number>")] | Annotated[dict[str, Length], Tag("<columns>")],
    Discriminator(lambda v: "<columns>" if isinstance(v, dict) else "<number>"),
]
FlagOrColumns = Annotated[
    Annotated[Flag, Tag("<flag>")] | Annotated[Texts, Tag("<columns>")],
    Discriminator(lambda v: "<flag>" if _is_flag(v) else "<columns>"),
]
NamedSets = Annotated[
    dict[Annotated[Text, AfterValidator(_check_set_name)], Texts],
    Field(min_length=1, max_length=64),
]
EvalSources = Annotated[
    Annotated[Texts, Tag("<sources>")] | Annotated[NamedSets, Tag("<sets>")],
    Discriminator(lambda v: "<sets>" if isinstance(v, dict) else "<sources>"),
]


class Data(Section):
    train: Texts = Field(default_factory=list)
    eval: EvalSources | None = None
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    stratify: FlagOrColumns | None = None
    group: Text | None = None
    encoding: Annotated[Text, AfterValidator(_text_codec)] | None = None  # of text files
    stream: Flag | None = None
    cache_limit: BytesOrZero | None = None

    label: Texts | None = None
    outputs: dict[str, Texts] | None = None  # each output's label columns, if their names differ
    features: Texts | None = None
    inputs: dict[str, Texts] | None = None
    exclude: Texts | None = None
    weight: Texts | None = None

    dtypes: dict[str, Dtype] | None = None
    missing: Annotated[Any, AfterValidator(_check_missing_rule)] = None
    max_length: MaxLength | None = None
    image: Image | None = None
    audio: Audio | None = None
    normalize: FlagOrColumns | None = None

    shuffle: Flag = True
    drop_remainder: Flag = False
    class_weight: ClassWeight | None = None
    balance: Balance | None = None
    transform: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _derive_columns_from_mappings(cls, values: Any) -> Any:
        """Fill in `label` from `outputs`, and `features` from `inputs`, unless they are given."""
        if not isinstance(values, dict):
            return values
        if isinstance(values.get("label"), dict):
            values = values | {"outputs": values["label"], "label": None}
        for mapping_key, columns_key in ("outputs", "label"), ("inputs", "features"):
            mapping = values.get(mapping_key)
            if isinstance(mapping, dict) and not values.get(columns_key):
                values = values | {columns_key: _distinct_columns(mapping)}
        return {
            key: value
            for key, value in values.items()
            if value is not None or key not in cls.model_fields
        }

    @property
    def has_eval(self) -> bool:
        return self.eval is not None or self.eval_fraction is not None

    @property
    def eval_sets(self) -> dict[str, list[str]]:
        """The sources of each evaluation set, by its name. A plain `data.eval` has the name ""."""
        if isinstance(self.eval, dict):
            return self.eval
        return {"": self.eval} if self.eval else {}

    @property
    def first_set_prefix(self) -> str:
        """What the metrics of the first evaluation set begin with, like "clean/"."""
        return f"{next(iter(self.eval))}/" if isinstance(self.eval, dict) else ""

    def sources(self) -> dict[str, list[str]]:
        """Each list of sources, by its key in this section: train, and eval or eval.NAME."""
        found = {"train": self.train} if self.train else {}
        return found | {eval_key(name): sources for name, sources in self.eval_sets.items()}

    def located(self, locate: Callable[[str], str]) -> Self:
        """A copy with that function applied to each source."""
        moved: dict[str, Any] = {"train": list(map(locate, self.train))} if self.train else {}
        if sets := {name: list(map(locate, each)) for name, each in self.eval_sets.items()}:
            moved["eval"] = sets.get("", sets)
        return self.model_copy(update=moved)

    @property
    def has_media(self) -> bool:
        return bool(self.image or self.audio)

    @property
    def targets(self) -> list[str]:
        """The columns that only the loss and the metrics see."""
        return [*(self.label or []), *(self.weight or [])]

    @property
    def strata(self) -> list[str]:
        """The columns by which the evaluation split is stratified."""
        if self.stratify is True:
            return self.label or []
        return self.stratify or []

    @property
    def splitting(self) -> list[str]:
        """The columns that decide which rows are held out for evaluation."""
        groups = [self.group] if self.group else []
        return [*self.strata, *groups]

    def missing_in(self, column: str) -> str | float:
        """Return the rule for missing values in a column.

        A rule for all columns never fills in a label or a weight, as that would invent targets.
        """
        rules = self.missing if isinstance(self.missing, dict) else {"*": self.missing}
        rule: str | float | None = rules.get("*")
        if rule is None or (column in self.targets and rule != "drop"):
            rule = "error"
        return rules.get(column, rule)  # type: ignore[no-any-return]

    def max_length_of(self, column: str) -> int | None:
        if isinstance(self.max_length, dict):
            return self.max_length.get(column, self.max_length.get("*"))
        return self.max_length

    def named(self) -> dict[str, str]:
        """Return the columns that must be in the files themselves, by the key that names each."""
        lists: dict[str, object] = {
            "exclude": self.exclude,
            "stratify": self.stratify,
            "normalize": self.normalize,
        }
        if self.image:
            lists |= {"image.columns": self.image.columns, "image.masks": self.image.masks}
        if self.audio:
            lists["audio.columns"] = self.audio.columns
        columns: dict[str, str] = {}
        for key, names in lists.items():
            if isinstance(names, list):
                columns |= {f"{key}.{index}": name for index, name in enumerate(names)}
        mappings = {"dtypes": self.dtypes, "missing": self.missing, "max_length": self.max_length}
        for key, by_column in mappings.items():
            if isinstance(by_column, dict):
                columns |= {f"{key}.{name}": name for name in by_column if name != "*"}
        if self.group:
            columns["group"] = self.group
        return columns

    def schedules(self) -> dict[str, Schedule]:
        """Return the schedules in `balance`, by class."""
        chances = self.balance if isinstance(self.balance, dict) else {}
        return {name: each for name, each in chances.items() if isinstance(each, Schedule)}

    def rules(self) -> Rules:
        one_label = "this uses the classes of one column. Name just one in data.label."
        no_split = "this chooses the rows that data.eval_fraction holds out, which is not set."
        used = {*(self.features or []), *self.targets}
        mapped = [("inputs", self.inputs, self.features), ("outputs", self.outputs, self.label)]
        return [
            (self.eval and self.eval_fraction, "data.eval_fraction", "set this or data.eval."),
            (self.stratify and not self.eval_fraction, "data.stratify", no_split),
            (self.group and not self.eval_fraction, "data.group", no_split),
            (self.stratify and self.group, "data.group", "set this or data.stratify."),
            (self.stratify and not self.strata, "data.stratify", "name a column, or data.label."),
            (self.class_weight and len(self.label or []) != 1, "data.class_weight", one_label),
            (self.balance and len(self.label or []) != 1, "data.balance", one_label),
            (self.balance and not self.shuffle, "data.shuffle",
             "data.balance draws at random, so this must be true."),
            *((name in used, "data.exclude", f"{name!r} is also a feature, a label or a weight.")
              for name in self.exclude or []),
            *((given and {n for each in given.values() for n in each} != {*(names or [])},
               f"data.{key}", "this names the columns, so leave data.features or data.label out.")
              for key, given, names in mapped),
            *((each.decay not in DECAYS, f"data.balance.{name}", "use a built-in decay here.")
              for name, each in self.schedules().items()),
            (self.cache_limit is not None and not self.stream, "data.cache_limit",
             "this limits the disk that data.stream uses, which is not set."),
            *(self._stream_rules() if self.stream else []),
        ]  # fmt: skip

    def _stream_rules(self) -> Rules:
        missing = self.missing.values() if isinstance(self.missing, dict) else [self.missing]
        every_row = "this needs a pass over every row first, so it can't be used with data.stream."
        own_split = f"{every_row} Save the rows to hold out in files of their own, for data.eval."
        return [
            *((is_function(source) or source.startswith(IN_RUN), f"data.train.{index}",
               "only files can be streamed. Save the rows as Parquet, or leave data.stream out.")
              for index, source in enumerate(self.train)),
            (self.audio, "data.audio",
             "audio is padded to its longest row, which a stream doesn't know. Leave data.stream "
             "out, or save the features as Parquet."),
            (self.stratify, "data.stratify", own_split),
            (self.group, "data.group", own_split),
            (self.balance, "data.balance",
             "this draws single rows from anywhere, which a stream can't. Use data.class_weight."),
            ("drop" in missing, "data.missing",
             "a stream's order needs the count of its rows, so none can be dropped. Fill the gaps, "
             "or remove those rows from the files."),
        ]  # fmt: skip
