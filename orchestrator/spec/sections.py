"""The base class of a job's sections, the types of their values, and errors for wrong values."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from orchestrator.errors import JobError, nearest

F = TypeVar("F", bound=Callable[..., Any])

TEXT = {"type": "string"}  # as a JSON Schema
_SIZE = TEXT | {"pattern": r"^(0|\d+\.?\d* *[KMGTkmgt][Ii]?[Bb]?)$"}
_FLAG_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_IS_NO_KEY = re.compile(r"<\w+>|\[key\]")  # what pydantic adds to the location of an error
_UNIT_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}


def written_as(*forms: dict[str, Any] | Callable[[Any], Any]) -> Callable[[F], F]:
    """Tell `schema.py` which other forms of a value the parsing function accepts.

    A form is a JSON Schema, or a function that makes one from the schema of the parsed value.
    """

    def mark(function: F) -> F:
        def schemas(parsed: Any) -> list[Any]:
            return [form(parsed) if callable(form) else form for form in forms]

        vars(function)["written_as"] = schemas
        return function

    return mark


def one_item(parsed: dict[str, Any]) -> Any:
    """The form of a list that is written as its only item."""
    return parsed["items"]


def _to_int(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value  # accepts 1e4


@written_as({"type": "number"})
def _to_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value  # a column may be called 0


@written_as(
    {"enum": [spell(word) for word in _FLAG_WORDS for spell in (str, str.title, str.upper)]}
)
def _to_flag(value: Any) -> Any:
    return _FLAG_WORDS.get(value.lower(), value) if isinstance(value, str) else value


@written_as(_SIZE)
def _parse_bytes(value: Any) -> Any:
    if size := re.fullmatch(r"(\d+\.?\d*) *([KMGT])(I?)B?", str(value).upper()):
        number, prefix, is_binary = size.groups()
        base = 1024 if is_binary else 1000
        return int(float(number) * base ** " KMGT".index(prefix))
    if type(value) not in (int, float) or value < 1e6:
        raise ValueError("Input should be a size with its unit, like 4GB or 512MiB")
    return value


@written_as(_SIZE)
def _parse_limit(value: Any) -> Any:
    if value in (0, "0"):
        return 0
    if (size := _parse_bytes(value)) < 1e6:
        raise ValueError("Input should be 0, or at least 1MB")
    return size


@written_as(TEXT | {"pattern": r"^(\d+\.?\d* *(d|h|m|min|s) *)+$"})
def _parse_duration(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    part = r"(\d+\.?\d*) *(d|h|m(?:in)?|s) *"
    if not re.fullmatch(f"({part})+", value):
        raise ValueError("Input should be a number of seconds, or a time like 90m or 1h30m")
    return sum(float(count) * _UNIT_SECONDS[unit[0]] for count, unit in re.findall(part, value))


def _check_plain(value: Any) -> Any:
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_plain(item)
    elif value is not None and type(value) not in (str, int, float, bool):
        raise ValueError("Input should be made of numbers, text, lists and mappings")
    return value


@written_as(one_item)
def _to_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


@written_as(TEXT, {"type": "object"})
def _parse_wrapper(value: Any) -> Any:
    value = {value: {}} if isinstance(value, str) else value
    if not isinstance(value, dict) or len(value) != 1:
        raise ValueError("Input should be a wrapper's name, or `Name: {argument: value}`")
    return {name: {} if arguments is None else arguments for name, arguments in value.items()}


@written_as(TEXT)
def _parse_named(value: Any) -> Any:
    value = {"name": value} if isinstance(value, str) else value
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("Input should be a name, or a mapping with `name` and its arguments")
    return value


Values = dict[str, Any]
Rules = list[tuple[object, str, str]]  # each is (true if broken, the key at fault, the message)

Integer = Annotated[int, Field(gt=-(2**63), lt=2**63), BeforeValidator(_to_int)]
Whole = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_to_int)]
Count = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_to_int)]
Few = Annotated[int, Field(ge=1, le=4096), BeforeValidator(_to_int)]
Positive = Annotated[float, Field(gt=0)]
Seconds = Positive
Duration = Annotated[Seconds, BeforeValidator(_parse_duration)]
Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_to_text)]
Texts = Annotated[list[Text], Field(min_length=1), BeforeValidator(_to_list)]
Flag = Annotated[bool, BeforeValidator(_to_flag)]
Mode = Literal["min", "max"]
Words = Annotated[str, BeforeValidator(_to_text)]  # text that may be empty
Bytes = Annotated[Count, BeforeValidator(_parse_bytes)]
BytesOrZero = Annotated[Whole, BeforeValidator(_parse_limit)]
Plain = Annotated[Any, AfterValidator(_check_plain)]
Named = Annotated[dict[str, Plain], BeforeValidator(_parse_named)]
Wrapper = Annotated[dict[Text, dict[str, Plain]], BeforeValidator(_parse_wrapper)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, serialize_by_alias=True
    )

    @model_validator(mode="before")
    @classmethod
    def _blank_means_default(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {k: v for k, v in values.items() if v is not None or k not in _fields(cls)}


S = TypeVar("S", bound=Section)


def checked(section: type[S], values: Mapping[str, Any], prefix: str = "") -> S:
    """Validate `values` as a section. A `JobError` names the key at fault, after `prefix`."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise _explain(error, section, prefix) from None


def enforce(rules: Rules, prefix: str = "") -> None:
    """Raise a `JobError` for the first rule that is broken. It names the key, after `prefix`."""
    for is_broken, key, message in rules:
        if is_broken:
            raise JobError(message, prefix + key)


def _explain(error: ValidationError, root: type[Section], prefix: str) -> JobError:
    """Turn the most useful of pydantic's errors into a `JobError`.

    A misspelt key is reported both as unknown and as missing, so unknown keys come first, and then
    the most deeply nested errors.
    """
    found = min(error.errors(), key=lambda e: (e["type"] != "extra_forbidden", -len(e["loc"])))
    location = [str(part) for part in found["loc"] if not _IS_NO_KEY.fullmatch(str(part))]
    if location[:2] == ["cluster", "workers"]:  # a union: pydantic names the branch that it tried
        del location[2:3]
    key = prefix + ".".join(location[:2] if location[:1] == ["hparams"] else location)
    if found["type"] == "extra_forbidden":
        return JobError(
            _unknown_key_message(key, _section_at(root, location[:-1]), root, prefix), key
        )
    if found["type"] == "missing":
        return JobError("this key is required.", key)
    wanted = re.sub(r"^(Value error, )?\w+ should", "this should", found["msg"])
    wanted = wanted.replace("a valid ", "a ").replace("a int", "an int")
    wanted = re.sub(r" after validation, not \d+", "", wanted)
    if found["type"] in ("model_type", "dict_type"):
        wanted = "this should be a mapping of keys to values"
    given = re.sub(r"://\S*@", "://***@", repr(found["input"]))  # a URL may hold a password
    return JobError(f"{wanted}, not {given:.60}.", key)


def _unknown_key_message(key: str, owner: type[Section], root: type[Section], prefix: str) -> str:
    name = key.rpartition(".")[2]
    elsewhere = [prefix + other for other in _dotted_keys(root) if other.rpartition(".")[2] == name]
    if elsewhere and key.count(".") < 2:  # deeper down, a typo is likelier than a misplaced key
        shallowest = min(other.count(".") for other in elsewhere)
        offered = [repr(other) for other in elsewhere if other.count(".") == shallowest]
        return f"unknown key. Did you mean {' or '.join(offered)}?"
    return f"unknown key. {nearest(name, _fields(owner))}"


def _fields(section: type[Section]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in section.model_fields.items()}


def _section_at(section: type[Section], location: list[str]) -> type[Section]:
    """The section at a location, which may pass through lists and mappings of sections."""
    if not location:
        return section
    inner, is_item = next(_nested_sections(_fields(section)[location[0]]))
    consumed = 2 if is_item else 1  # the key, and then the item's index or name
    return _section_at(inner, location[consumed:])


def _nested_sections(kind: Any, is_item: bool = False) -> Iterator[tuple[type[Section], bool]]:
    """Yield each section in a type annotation, and whether it is an item of a list or a dict."""
    if isinstance(kind, type) and not get_origin(kind) and issubclass(kind, Section):
        yield kind, is_item
    for part in get_args(kind):
        yield from _nested_sections(part, is_item or get_origin(kind) in (list, dict))


def _dotted_keys(section: type[Section]) -> Iterator[str]:
    for name, kind in _fields(section).items():
        yield name
        for inner, is_item in _nested_sections(kind):
            if not is_item:
                yield from (f"{name}.{key}" for key in _dotted_keys(inner))
